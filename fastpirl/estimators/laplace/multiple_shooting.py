"""Latent paths under any dynamics and smooth features.

The likelihood is a ratio of two integrals over paths. The sensors are linearised at the mode of the
one that holds the recording, and the cost is expanded at the mode of the other: the optimum.
"""

from collections.abc import Sequence

import numpy as np

from ...core.arrays import Array, matvec
from ...model.problem import Problem
from ..saturation import compute_free_projector, has_control_bounds
from ..tasks import FittedDemos, Task
from .linear_model import LinearGaussianModel, Posterior, compute_whitening_matrix
from .path_models import LatentPathModel, LikelihoodParameters
from .smoother import KNOWN_THETA_DEVIATION, build_theta_precisions
from .trajectories import GAUSS_NEWTON, LINEAR, NEWTON, Trajectories

MAX_ACTIVE_SET_ITERATIONS = 10
# The least curvature, as a share of that along each parameter.
MIN_RELATIVE_CURVATURE = 1e-10
# Of an unobserved state's start, as a share of how much that state varies.
MIN_RELATIVE_START_DEVIATION = 0.2


class MultipleShootingModel(LatentPathModel):
    """Until `separate` is called the cost is expanded at the demos, by Gauss-Newton.

    That keeps each demo's mode while the weights are poor. Away from an optimum, the dynamics'
    curvature would make the expansion indefinite.
    """

    def __init__(
        self, problem: Problem, demos: FittedDemos, tasks: Sequence[Task], is_recorded: bool = False
    ) -> None:
        super().__init__(problem, demos, tasks, is_recorded)
        seen = self.observations
        is_noisy = self.is_noisy[:, None]
        self.latent = self.optima = Trajectories(
            self.problems, demos.thetas, problem.policy.goal is None and is_noisy.any()
        )
        if demos.misfits is not None:
            # An unstable system's rollout leaves the path that the smoother found.
            misfits = seen.compute_misfits(self.latent.to_paths(self.latent.states)[:, None])[:, 0]
            self.latent.set_observed_states(
                seen, self.is_noisy & ~(misfits <= 2 * demos.misfits).all(axis=1)
            )
        n_free = self.latent.n_free_states
        states = self.latent.states
        # An unobserved state starts near its problem's start, within about as much as it ever varies.
        own_starts = np.array([demos.get_scene(problem, k).policy.start for k in range(len(demos))])
        self.nominal_starts = np.where((seen.counts > 0) | ~is_noisy, demos.starts, own_starts)[
            :, :n_free
        ]
        departures = np.sqrt(
            ((states[..., :n_free] - self.nominal_starts[:, None]) ** 2).mean(axis=(0, 1))
        )
        departures = np.maximum(departures, 1e-3 * self.latent.min_ranges[:n_free])
        self.is_unobserved = is_noisy & (seen.counts[:, :n_free] == 0)
        self.start_prior_deviations = departures * np.where(
            self.is_unobserved, 1, np.where(is_noisy, 10, KNOWN_THETA_DEVIATION)
        )
        self.min_start_deviations = MIN_RELATIVE_START_DEVIATION * departures
        self.path_expansion = self.cost_expansion = self.latent.compute_expansion(GAUSS_NEWTON)
        self.active_bound_signs = np.zeros(
            demos.thetas.shape
        )  # −1 or 1 where a latent control is held at a bound
        self.free_projector: Array | None = None
        if has_control_bounds(problem.policy):
            own = zip(self.problems, demos.thetas, self.is_theta_known, strict=True)
            self.free_projector = np.array(
                [
                    compute_free_projector(p.policy, theta) if is_known else np.eye(len(theta))
                    for p, theta, is_known in own
                ]
            )[:, None]

    @property
    def thetas(self) -> Array:
        return self.latent.thetas

    @property
    def offsets(self) -> Array:
        """(n, Z): from where the cost is expanded to the latent paths."""
        return np.asarray(self.latent.decision_variables - self.optima.decision_variables)

    def build_problems(self, points: Array, which: Array) -> list[Problem]:
        """The problems of the demos `which`, from the starts in `points` (n, Z) if those are latent."""
        starts = points[:, self.thetas.shape[1] :]
        return [
            self.problems[k].between(starts[k]) if starts.size else self.problems[k] for k in which
        ]

    def _compute_cost_hessians(self, weights: Array) -> Array:
        return np.asarray(np.einsum("j,njab->nab", weights, self.cost_expansion.hessians))

    def _compute_hessian_regularization(self, weights: Array, free: Array | None) -> Array:
        """What turns each downward curvature of the cost upwards."""
        size = self.thetas.shape[1]
        hessians = self._compute_cost_hessians(weights)[:, None, :size, :size]
        scales = np.sqrt(np.abs(np.einsum("nkaa->nka", hessians)))
        scales = np.maximum(scales, 1e-6 * scales.max() or 1.0)
        scales = scales[..., None] * scales[..., None, :]
        if free is not None:
            hessians = free @ hessians @ free + (np.eye(size) - free) * scales.mean()
        try:
            np.linalg.cholesky(hessians / scales - MIN_RELATIVE_CURVATURE * np.eye(size))
        except np.linalg.LinAlgError:
            values, vectors = np.linalg.eigh(hessians / scales)
            lifts = np.maximum(np.abs(values), MIN_RELATIVE_CURVATURE) - values
            return np.asarray((vectors * lifts[..., None, :]) @ vectors.mT * scales)
        return np.zeros((1, 1, size, size))

    def _solve_active_set(
        self, model: LinearGaussianModel, at: LikelihoodParameters
    ) -> LinearGaussianModel:
        """With the controls that bounds hold in each demo's optimum, by primal-dual active sets."""
        size = self.thetas.shape[1]
        bounds = np.array([p.policy.parameter_bounds for p in self.problems])
        low, high = bounds.swapaxes(0, 1) - self.thetas
        hessians = self._compute_cost_hessians(at.weights)
        slopes = at.weights @ model.gradients[:, 0]
        for _ in range(MAX_ACTIVE_SET_ITERATIONS):
            free = self.free_projector * (self.active_bound_signs == 0)[:, None, None]
            steps = np.where(
                self.active_bound_signs > 0, high, np.where(self.active_bound_signs < 0, low, 0)
            )
            model = model._replace(
                free_projector=free,
                active_bound_steps=np.pad(steps, ((0, 0), (0, self.latent.n_free_states)))[:, None],
                hessian_regularization=self._compute_hessian_regularization(at.weights, free),
            )
            optima = Posterior(model, *at).optimal_steps[:, 0]
            pushes = -(slopes + matvec(hessians, optima))[:, :size]
            crossed = np.sign(optima[:, :size] - np.clip(optima[:, :size], low, high))
            old = self.active_bound_signs
            self.active_bound_signs = np.where(
                self.active_bound_signs,
                self.active_bound_signs * (self.active_bound_signs * pushes > 0),
                crossed,
            )
            self.active_bound_signs[self.is_theta_known] = 0
            if (old == self.active_bound_signs).all():
                break
        return model

    def build_linear_model(self, at: LikelihoodParameters) -> LinearGaussianModel:
        size = self.thetas.shape[1]
        model = LinearGaussianModel(
            (
                self.cost_expansion.gradients
                + matvec(self.cost_expansion.hessians, self.offsets[:, None])
            )[:, None],
            self.cost_expansion.hessians[:, None],
            self._compute_hessian_regularization(at.weights, self.free_projector),
            *self.latent.linearize_observations(self.path_expansion, self.observations),
            build_theta_precisions(self.first_problem, self.is_theta_known, size),
            (self.nominal_starts - self.latent.decision_variables[:, size:])[:, None],
            self.start_prior_deviations[:, None],
            self.free_projector,
        )
        is_held = (
            self.first_problem.policy.parameter_bounds is not None and not self.is_theta_known.all()
        )
        return self._solve_active_set(model, at) if is_held else model

    def _update_optima(self, steps: Array) -> Array:
        moved = self.optima.apply_steps(self.cost_expansion, steps, is_relaxed=False)
        self.cost_expansion = self.optima.compute_expansion(NEWTON)
        return moved

    def start_tracking_optima(self, posterior: Posterior) -> None:
        """From now on, follow each demo's optimum too."""
        self.optima = self.latent.copy()
        self._update_optima(posterior.optimal_steps[:, 0])

    def _refit_start_prior(self, posterior: Posterior) -> None:
        """One step of MacKay's evidence maximisation, for each state that is not observed."""
        b = posterior.n_block_parameters
        spreads = self.start_prior_deviations
        gaps = (
            self.latent.decision_variables[:, b:]
            + posterior.mean_steps[:, 0, b:]
            - self.nominal_starts
        )
        freedom = 1 - (posterior.inverse_cholesky[:, 0, :, b:] ** 2).sum(axis=1)
        own = np.sqrt(
            (self.is_unobserved * gaps**2).sum(axis=0)
            / np.maximum((self.is_unobserved * freedom).sum(axis=0), 1e-9)
        )
        self.start_prior_deviations = np.where(
            self.is_unobserved, np.maximum(own, self.min_start_deviations), spreads
        )

    def update_linearization(self, posterior: Posterior) -> Array:
        is_one = self.optima is self.latent
        b = posterior.n_block_parameters
        moved = np.zeros(len(self.demos))
        targets = self.latent.decision_variables + posterior.optimal_steps[:, 0]
        if self.is_noisy.any():
            self._refit_start_prior(posterior)
            moved = self.latent.apply_steps(
                self.path_expansion, posterior.mean_steps[:, 0] * self.is_noisy[:, None]
            )
            self.path_expansion = self.latent.compute_expansion(GAUSS_NEWTON if is_one else LINEAR)
        if is_one:
            self.cost_expansion = self.path_expansion
            return moved
        # The optima keep to the starts that the latent paths have reached.
        shortfalls = (targets - self.latent.decision_variables)[
            :, b:
        ] / posterior.model.start_prior_deviations[:, 0]
        targets -= matvec(posterior.prior_factor[:, 0, :, b:], shortfalls)
        return np.maximum(moved, self._update_optima(targets - self.optima.decision_variables))

    def estimate_temperature(self, weights: Array) -> float:
        """The λ at which the median demo is as far above its optimum as a typical draw."""
        size = self.thetas.shape[1]
        hessians = self._compute_cost_hessians(weights)[
            :, None, :size, :size
        ] + self._compute_hessian_regularization(weights, self.free_projector)
        slopes = matvec(
            compute_whitening_matrix(hessians, self.free_projector),
            (weights @ self.cost_expansion.gradients)[:, None, :size],
        )
        return float(np.median((slopes**2).mean(axis=2)))
