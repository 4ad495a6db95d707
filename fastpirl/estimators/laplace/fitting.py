"""Maximum likelihood for recordings, by Laplace's approximation around each demo's latent path."""

from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import Array, matvec
from ...diagnostics import outliers
from ...diagnostics.goodness_of_fit import compute_mean_deviation_p_value
from ..inverse_problem import InverseProblem, LatentPathCorrection
from ..kkt import compute_gradient_grams, estimate_robust_weights
from ..outlier_detection import build_subset_problem, find_min_costs
from ..parameterization import NaturalParameterization
from ..tasks import Task
from .correction import compute_laplace_correction
from .fisher_scoring import COARSE_STEP_TOLERANCE, FisherScoring
from .linear_model import compute_column_moments
from .multiple_shooting import MultipleShootingModel
from .path_models import LatentPathModel, LikelihoodParameters

MAX_SCORING_STEPS = 40
MAX_INITIALIZATION_STEPS = 8
MAX_CORRECTION_STEPS = 12
# The squared length of a step, in standard deviations, at which the rough start has done its part.
INITIALIZATION_TOLERANCE = 100
TOTAL_DRAWS = 8192
MIN_DRAWS_PER_DEMO = 32
MAX_DRAWS_PER_DEMO = 512
MIN_SAMPLING_EFFICIENCY = 0.1
# A recording that shows less than this share of its path's randomness needs no correction.
MIN_OBSERVED_FRACTION = 0.05
# The demos whose optima are compared with those of a search, and the saving that counts.
MAX_SEARCHED_DEMOS = 24
MIN_RELATIVE_COST_REDUCTION = 0.01

NOT_CONVERGED_MESSAGE = (
    "The weights did not converge. Check that the features can explain the demos, and that max_iter "
    f"is at least {MAX_SCORING_STEPS}; more has no effect."
)
POOR_APPROXIMATION_MESSAGE = (
    "The demos are too far from optimal for the Laplace approximation, so the weights and their "
    "standard errors may be wrong. Check the features, or set n_basis."
)
LOCAL_OPTIMA_MESSAGE = (
    "The weights make the demos locally optimal, but at least half have a cheaper path elsewhere. "
    "A feature may be missing."
)


def estimate_sensor_variances(paths: LatentPathModel) -> Array:
    """A first guess: what the first fit leaves over, or what the rows' jitter shows if that is more."""
    seen = paths.observations
    misfits = paths.demos.misfits
    squares = np.maximum(0 if misfits is None else misfits, seen.jitters / 4)
    return (
        np.median(squares / np.maximum(seen.counts, 1), axis=0)
        + (1e-5 * seen.coordinate_deviations) ** 2
    )


def _should_start_at_min_temperature(
    paths: LatentPathModel, prior: NaturalParameterization
) -> bool:
    """Far from an optimum, a quadratic expansion misleads: it favours weights that flatten the cost."""
    return prior.has_known_cost and not paths.is_linear and not paths.is_theta_known.any()


def _compute_initial_bounds(paths: LatentPathModel, prior: NaturalParameterization) -> Array:
    low, high = prior.weight_bounds
    return (
        np.array([np.minimum(np.maximum(low, 0), high), high])
        if _should_start_at_min_temperature(paths, prior)
        else prior.weight_bounds
    )


def _compute_initial_parameters(
    paths: LatentPathModel, prior: NaturalParameterization, earlier: Any
) -> LikelihoodParameters:
    """Inverse KKT starts in the demos' own mode, which small first weights would lose."""
    inverse = prior.inverse
    variances = estimate_sensor_variances(paths)
    eta = prior.initial_eta
    if earlier is not None and len(earlier) == prior.n_columns:
        eta = prior.clip_to_bounds(earlier)
    elif (
        isinstance(paths, MultipleShootingModel)
        and np.isfinite(grams := compute_gradient_grams(inverse)).all()
    ):
        weights = estimate_robust_weights(inverse, grams, _compute_initial_bounds(paths, prior))[0]
        temperature = paths.estimate_temperature(weights)
        if prior.has_known_cost:
            return LikelihoodParameters(weights, temperature, variances)
        eta = prior.clip_to_bounds(
            weights[:-1]
            / max(temperature, 1e-6 * np.abs(weights[:-1] * inverse.column_deviations[:-1]).max())
        )
    temperature = 1 / eta[-1] if prior.has_known_cost else 1.0
    return LikelihoodParameters(
        np.append(temperature * eta[: prior.n_weights], 1), temperature, variances
    )


class LaplaceFit(NamedTuple):
    scoring: FisherScoring
    failure_reason: str | None

    @property
    def is_outlier(self) -> Array:
        return self.scoring.demo_weights == 0

    @property
    def noise(self) -> Array:
        own = np.sqrt(self.scoring.parameters.variances)
        return (
            np.where(self.scoring.is_observed, own, np.nan)
            if self.scoring.path_model.is_noisy.any()
            else 0 * own
        )

    @property
    def goodness_of_fit(self) -> float | None:
        """None unless a System's paths are inferred from noisy recordings."""
        scoring = self.scoring
        paths = scoring.path_model
        is_used = ~paths.is_theta_known & ~self.is_outlier
        if paths.is_linear or not is_used.any():
            return None
        axes = scoring.posterior.whitening_matrix[is_used, 0].mT
        return compute_mean_deviation_p_value(
            matvec(axes, scoring.posterior.whitened_mean[is_used, 0]),
            axes @ scoring.scores.whitened_mean_covariances[is_used, 0] @ axes.mT,
        )

    @property
    def state(self) -> dict[str, Array]:
        """η for a warm start and, where they have moved, each demo's θ and start."""
        paths = self.scoring.path_model
        weights, temperature, _ = self.scoring.parameters
        state = {"eta": weights[: self.scoring.parameterization.n_columns] / temperature}
        if isinstance(paths, MultipleShootingModel) and paths.latent.n_free_states:
            state |= {"thetas": paths.thetas, "starts": paths.latent.states[:, 0]}
        return state

    def build_imputed_problem(self, inverse: InverseProblem) -> InverseProblem:
        """For the sampler: the demos that count, with the posterior means of their θ and their columns."""
        scoring = self.scoring
        kept = np.flatnonzero(~self.is_outlier)
        paths = scoring.path_model
        posterior = scoring.posterior
        demos = inverse.demos
        if not paths.is_noisy.any():
            return build_subset_problem(inverse, kept, inverse.tasks)
        thetas = paths.thetas + paths.is_linear * posterior.mean_steps[
            ..., : posterior.n_block_parameters
        ].reshape(len(demos), -1)
        extras, covariances = compute_column_moments(posterior, scoring.scores.covariances)
        tasks = [
            Task(
                problem,
                thetas[own],
                problem.simulator.compute_columns(thetas[own]) + extras[own],
                own,
            )
            for problem, _, _, own in inverse.tasks
        ]
        found = build_subset_problem(inverse, kept, tasks)
        scores, informations = scoring.compute_noise_schur_correction()
        found.latent_correction = LatentPathCorrection(
            scores, informations + (covariances * paths.is_noisy[:, None, None])[kept]
        )
        return found


def _find_suboptimal_mode_demos(
    scoring: FisherScoring, inverse: InverseProblem
) -> tuple[Array, int]:
    """Of an even sample of the demos, those for which a search finds a cheaper mode; and its size."""
    paths: Any = scoring.path_model
    weights, temperature, _ = scoring.parameters
    which = np.flatnonzero(scoring.demo_weights)
    which = which[:: -(-len(which) // MAX_SEARCHED_DEMOS)]
    problems = paths.build_problems(paths.optima.decision_variables, which)
    thetas = paths.optima.thetas[which]
    own = paths.cost_expansion.values[which] @ weights
    least = find_min_costs(problems, weights, thetas, inverse.seed, inverse.threads)
    return which[
        own - least > 2 * thetas.shape[1] * temperature + MIN_RELATIVE_COST_REDUCTION * np.abs(own)
    ], len(which)


def _apply_laplace_correction(
    scoring: FisherScoring, inverse: InverseProblem, n_samples: int | None
) -> str | None:
    paths: Any = scoring.path_model
    n_draws = n_samples or int(
        np.clip(TOTAL_DRAWS // len(paths.thetas), MIN_DRAWS_PER_DEMO, MAX_DRAWS_PER_DEMO)
    )
    for _ in range(MAX_CORRECTION_STEPS):
        scoring.correction = compute_laplace_correction(
            paths, scoring.posterior, n_draws, inverse.seed, inverse.threads
        )
        inverse.n_rollouts += 2 * n_draws * len(paths.thetas)
        if scoring.efficiency < MIN_SAMPLING_EFFICIENCY / 10:
            scoring.correction = scoring.correction._replace(means=0 * scoring.correction.means)
            return POOR_APPROXIMATION_MESSAGE
        if scoring.take_step() < COARSE_STEP_TOLERANCE:
            return (
                None
                if scoring.efficiency >= MIN_SAMPLING_EFFICIENCY
                else POOR_APPROXIMATION_MESSAGE
            )
        scoring.update_posterior()
    return POOR_APPROXIMATION_MESSAGE


def fit_laplace_approximation(
    kind: type[LatentPathModel], prior: NaturalParameterization, options: Any
) -> LaplaceFit:
    """First with suspect demos counting for less, then with the outliers left out and the others alike."""
    inverse = prior.inverse
    most = min(options.max_iter, MAX_SCORING_STEPS)
    paths = kind(inverse.problem, inverse.demos, inverse.tasks)
    scoring = FisherScoring(
        paths, prior, _compute_initial_parameters(paths, prior, (options.start or {}).get("eta"))
    )
    if isinstance(paths, MultipleShootingModel):
        with scoring.use_initialization_settings(_should_start_at_min_temperature(paths, prior)):
            scoring.iterate_until_converged(
                min(most, MAX_INITIALIZATION_STEPS), INITIALIZATION_TOLERANCE, is_screening=True
            )
            scoring.update_posterior()
        paths.start_tracking_optima(scoring.posterior)
    scoring.iterate_until_converged(most // 2, COARSE_STEP_TOLERANCE, is_screening=True)
    scoring.demo_weights = 1.0 - np.any(
        [outliers.compute_outlier_mask(ratios) for ratios in scoring.compute_variance_ratios()],
        axis=0,
    )
    if not scoring.iterate_until_converged(most):
        return LaplaceFit(scoring, NOT_CONVERGED_MESSAGE)
    if paths.is_linear:
        return LaplaceFit(scoring, None)
    elsewhere, n_searched = _find_suboptimal_mode_demos(scoring, inverse)
    if 2 * len(elsewhere) >= n_searched:
        return LaplaceFit(scoring, LOCAL_OPTIMA_MESSAGE)
    scoring.demo_weights[elsewhere] = 0
    if len(elsewhere) and not scoring.iterate_until_converged(most):
        return LaplaceFit(scoring, NOT_CONVERGED_MESSAGE)
    scoring.update_posterior()
    is_random = (
        not scoring.is_at_min_temperature
        and scoring.scores.model_dof.mean() > MIN_OBSERVED_FRACTION
    )
    return LaplaceFit(
        scoring,
        _apply_laplace_correction(scoring, inverse, options.n_samples) if is_random else None,
    )
