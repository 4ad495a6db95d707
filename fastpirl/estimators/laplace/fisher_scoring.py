"""Fisher scoring of the weights, the temperature and the sensors' noise, on the recordings' likelihood."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...core.arrays import Array, matvec
from ...diagnostics import outliers
from ...diagnostics.standard_errors import DemoDerivatives, compute_uncertainty_fields
from ...optimize.newton import (
    LinearConstraints,
    Optimum,
    QuadraticModel,
    add_gaussian_prior,
    compute_inverse_sqrt,
    compute_newton_step,
    minimize,
)
from ..observations import MIN_RELATIVE_NOISE
from ..parameterization import NaturalParameterization
from .correction import LaplaceCorrection
from .linear_model import FREEDOM_RESOLUTION, LinearGaussianModel, Posterior, ScoreStatistics
from .path_models import LatentPathModel, LikelihoodParameters

# The least temperature and a low one, as shares of the Gaussian model's.
MIN_RELATIVE_TEMPERATURE = 1e-8
LOW_RELATIVE_TEMPERATURE = 1e-2
# The most by which a variance changes on one linear model of a system.
MAX_VARIANCE_RATIO = 30.0
# On the first linear model. The weights must be about right before a path leaves its recording.
INITIAL_NEWTON_STEPS = 6
# As a share of a column's spread.
MIN_RELATIVE_JITTER = 0.01
# Squared lengths, in standard deviations, of a step that is negligible.
STEP_TOLERANCE = 0.01
COARSE_STEP_TOLERANCE = 0.3


class FisherScoring:
    """The unknowns are the weights, λ if a cost is known, and the variances of the observed columns."""

    def __init__(
        self, paths: LatentPathModel, prior: NaturalParameterization, start: LikelihoodParameters
    ) -> None:
        self.path_model = paths
        self.parameterization = prior
        self.n_weights = prior.n_weights
        self.parameter_vector = np.concatenate(
            [start.weights, [start.temperature], start.variances]
        )
        self.is_observed = paths.observations.counts.any(axis=0)
        is_weighted = np.ones(self.n_weights, bool)
        if paths.is_linear:
            is_weighted = np.isin(np.arange(self.n_weights), paths.first_problem.quadratic.columns)
        self.is_free = np.concatenate(
            [is_weighted, [False, prior.has_known_cost], self.is_observed]
        )
        self.is_variance = (np.arange(len(self.parameter_vector)) > self.n_weights)[self.is_free]
        hottest = 1e6 / prior.inverse_temperature
        spreads = paths.observations.coordinate_deviations
        self.lower_bounds = np.concatenate(
            [
                prior.weight_bounds[0],
                [1, MIN_RELATIVE_TEMPERATURE / prior.inverse_temperature],
                (MIN_RELATIVE_NOISE * spreads) ** 2,
            ]
        )
        self.upper_bounds = np.concatenate([prior.weight_bounds[1], [1, hottest], np.inf * spreads])
        self.parameter_vector[self.is_free] = np.clip(
            self.parameter_vector, self.lower_bounds, self.upper_bounds
        )[self.is_free]
        self.demo_weights = np.ones(len(paths.thetas))
        self.is_initializing = False
        self.correction: LaplaceCorrection | None = None
        self.n_steps = 0
        self._cache_key = (None, b"")

    @property
    def parameters(self) -> LikelihoodParameters:
        return self._unpack_parameters(self.parameter_vector[self.is_free])

    @property
    def is_at_min_temperature(self) -> bool:
        return self.parameterization.has_known_cost and bool(
            self.parameters.temperature < 1.01 * self.lower_bounds[self.n_weights + 1]
        )

    @property
    def efficiency(self) -> float:
        """The median share of a demo's draws that is effective."""
        return (
            1.0
            if self.correction is None
            else float(np.median(self.correction.efficiencies[self.demo_weights > 0]))
        )

    def _unpack_parameters(self, point: Array) -> LikelihoodParameters:
        whole = self.parameter_vector.copy()
        whole[self.is_free] = point
        return LikelihoodParameters(
            whole[: self.n_weights + 1],
            float(whole[self.n_weights + 1]),
            whole[self.n_weights + 2 :],
        )

    def _compute_prior_deviations(self) -> Array:
        """The prior on η, carried to the weights at the Gaussian model's temperature or a higher one."""
        prior = self.parameterization
        temperature = self.parameters.temperature
        eta = np.append(self.parameters.weights[:-1], 1)[: prior.n_columns] / temperature
        own = (
            temperature
            * prior.compute_prior_deviations(eta, prior.initial_shrinkage)[: self.n_weights]
        )
        return np.append(own, np.full(len(self.parameter_vector) - self.n_weights, np.inf))[
            self.is_free
        ]

    def _compute_gradient_changes(self, columns: Array) -> Array:
        """What a change of each demo's mean columns does to its gradient."""
        weights, temperature, variances = self.parameters
        by_temperature = -columns @ weights[:, None] / temperature
        return (
            np.hstack([columns, by_temperature, np.zeros((len(columns), len(variances)))])[
                :, self.is_free
            ]
            / temperature
        )

    def _evaluate_posterior(self, model: LinearGaussianModel, point: Array) -> bool:
        if self._cache_key[0] is not model or self._cache_key[1] != point.tobytes():
            try:
                self.posterior = Posterior(model, *self._unpack_parameters(point))
            except np.linalg.LinAlgError:
                return False
            self.scores = ScoreStatistics(self.posterior)
            self._cache_key = (model, point.tobytes())  # type: ignore[assignment]
        return True

    def _build_quadratic_model(
        self, model: LinearGaussianModel, point: Array, tilt: Array
    ) -> QuadraticModel | None:
        if (point[self.is_variance] <= 0).any() or not self._evaluate_posterior(model, point):
            return None
        scores = self.scores
        free = self.is_free
        hessian = np.einsum("n,nij->ij", self.demo_weights, scores.informations)
        gains = np.ones(len(hessian))
        expected = self.demo_weights @ scores.expected_information + 1e-300
        # Rescale to the expected diagonal. With zero residuals the observed information is rounding
        # error, and its correlations must not be amplified.
        observed = hessian.diagonal()[self.n_weights + 1 :]
        gains[self.n_weights + 1 :] = np.sqrt(
            expected / np.maximum(observed, FREEDOM_RESOLUTION * expected + 1e-300)
        )
        hessian = hessian * gains * gains[:, None]
        np.fill_diagonal(hessian[self.n_weights + 1 :, self.n_weights + 1 :], expected)
        return QuadraticModel(
            float(self.demo_weights @ self.posterior.deviances / 2 + tilt @ point),
            (self.demo_weights @ scores.gradients)[free] + tilt,
            hessian[np.ix_(free, free)],
        )

    def _build_box_constraints(self, point: Array, stride: float = np.inf) -> LinearConstraints:
        with np.errstate(invalid="ignore"):
            low, high = (
                np.where(self.is_variance, point * stride**power, power * np.inf)
                for power in (-1, 1)
            )
        if self.parameterization.has_known_cost and not self.path_model.is_linear:
            # λ may leave its floor in one step, since the likelihood is linear in it there.
            high[self.n_weights] = max(
                high[self.n_weights],
                LOW_RELATIVE_TEMPERATURE / self.parameterization.inverse_temperature,
            )
        return LinearConstraints.from_bounds(
            np.maximum(low, self.lower_bounds[self.is_free]),
            np.minimum(high, self.upper_bounds[self.is_free]),
        )

    def compute_variance_ratios(self) -> list[Array]:
        """Each demo's temperature, then its noise variance in each column, as ratios to the median."""
        scores = self.scores
        demo_count = len(self.demo_weights)
        floors = (
            self.lower_bounds[self.n_weights + 1 :] / self.parameter_vector[self.n_weights + 1 :]
        )
        model_squares, model_dof = (
            part.sum(axis=(1, 2)) for part in (scores.model_squares, scores.model_dof)
        )
        ratios = [
            outliers.compute_variance_ratios(
                model_squares, model_dof, floors[0] * self.parameterization.has_known_cost
            )
        ]
        if self.path_model.is_linear:
            # These residuals hold detail that the bases lack, and that is no fault of the demo.
            observations = self.path_model.observations
            return ratios + list(
                map(
                    outliers.compute_variance_ratios,
                    observations.jitters.T,
                    observations.counts.T,
                    (MIN_RELATIVE_JITTER * observations.coordinate_deviations) ** 2,
                )
            )
        squares, dof = (
            part.reshape(demo_count, -1).T for part in (scores.sensor_squares, scores.sensor_dof)
        )
        return ratios + list(map(outliers.compute_variance_ratios, squares, dof, floors[1:]))

    def take_step(self, is_screening: bool = False) -> float:
        """Score on the paths' linear model, then move them. Return the squared length of both steps."""
        paths = self.path_model
        point = self.parameter_vector[self.is_free]
        model = paths.build_linear_model(self.parameters)
        if not self._evaluate_posterior(model, point):
            raise np.linalg.LinAlgError(
                "the cost has no minimum near the demos: its Hessian is not positive definite"
            )
        if is_screening:
            self.demo_weights = np.min(
                [
                    outliers.compute_robust_weights(ratios, outliers.SCREENING_THRESHOLD)
                    for ratios in self.compute_variance_ratios()
                ],
                axis=0,
            )
        if self.is_initializing:
            self.demo_weights *= outliers.compute_leverage_weights(
                np.einsum("nii->ni", self.scores.informations)[:, : self.n_weights]
            )
        tilt = (
            0 * point
            if self.correction is None
            else self.demo_weights @ self._compute_gradient_changes(self.correction.means)
        )
        objective = add_gaussian_prior(
            lambda trial: self._build_quadratic_model(model, trial, tilt),
            self._compute_prior_deviations(),
        )
        first: Any = objective(point)
        length = -float(
            first.gradient @ compute_newton_step(first, point, self._build_box_constraints(point))
        )
        self.optimum: Optimum = minimize(
            objective,
            point,
            self._build_box_constraints(point, MAX_VARIANCE_RATIO),
            INITIAL_NEWTON_STEPS if self.n_steps == 0 else 1 + (length > 10),
            STEP_TOLERANCE / 100,
        )
        self.parameter_vector[self.is_free] = np.clip(
            self.optimum.point, self.lower_bounds[self.is_free], self.upper_bounds[self.is_free]
        )
        self._evaluate_posterior(model, self.optimum.point)
        self.n_steps += 1
        # The Newton decrement overestimates progress where the likelihood is monotonic in a weight.
        length = (
            min(length, 2 * (first.value - self.optimum.quadratic_model.value))
            if length < 4
            else length
        )
        if paths.is_linear:
            return length
        steps = self.posterior.mean_steps
        counted = self.demo_weights / self.demo_weights.sum()
        sensed = paths.is_noisy * (matvec(self.posterior.observation_precision, steps) * steps).sum(
            axis=(1, 2)
        )
        return length + float(
            counted @ (0.1 * sensed + 100 * paths.update_linearization(self.posterior) ** 2)
        )

    @contextmanager
    def use_initialization_settings(self, as_optimal: bool) -> Iterator[None]:
        """With no demo of great leverage and, if `as_optimal`, by bilevel least squares with no rewards."""
        lowest = self.lower_bounds.copy()
        highest = self.upper_bounds.copy()
        n = self.n_weights
        if as_optimal:
            self.lower_bounds[:n] = np.minimum(np.maximum(lowest[:n], 0), highest[:n])
            self.parameter_vector[n + 1] = lowest[n + 1]
            self.upper_bounds[n + 1] = 1.001 * lowest[n + 1]
        self.is_initializing = True
        yield
        self.lower_bounds = lowest
        self.upper_bounds = highest
        self.is_initializing = False

    def update_posterior(self) -> None:
        """Bring `posterior` and `scores` to where the paths now are."""
        self._evaluate_posterior(
            self.path_model.build_linear_model(self.parameters), self.parameter_vector[self.is_free]
        )

    def iterate_until_converged(
        self, most: int, tolerance: float = STEP_TOLERANCE, is_screening: bool = False
    ) -> bool:
        return any(self.take_step(is_screening) < tolerance for _ in range(most))

    def _compute_information_matrices(self) -> Array:
        """Of the demos that count. A column fitted exactly has no observed information on its noise."""
        kept = self.demo_weights > 0
        own = np.arange(self.n_weights + 1, len(self.parameter_vector))
        found = self.scores.informations[kept]
        found[:, own, own] = np.maximum(found[:, own, own], self.scores.expected_information[kept])
        return found

    def compute_noise_schur_correction(self) -> tuple[Array, Array]:
        """What a refit of σ takes up of the demos' gradients by η, and of their mean Hessian."""
        is_noise = self.is_free & (self.parameter_vector > 1.01 * self.lower_bounds)
        is_noise[: self.n_weights + 2] = False
        rows = self._compute_information_matrices().mean(axis=0)[is_noise]
        root = compute_inverse_sqrt(rows[:, is_noise])
        across = self.parameters.temperature * root.T @ rows[:, : self.n_weights + 1]
        return self.scores.gradients[self.demo_weights > 0][
            :, is_noise
        ] @ root @ across, across.T @ across

    def build_fit_fields(self, groups: Array | None) -> dict[str, Any]:
        """The fields of a fit, from the demos that count."""
        free = self.is_free
        kept = self.demo_weights > 0
        point = self.optimum.point
        gradients = self.scores.gradients[:, free]
        noise = None
        if self.correction is not None:
            gradients = gradients + self._compute_gradient_changes(self.correction.means)
            errors = self._compute_gradient_changes(self.correction.errors)[kept]
            noise = errors.T @ errors
        informations = self._compute_information_matrices()[:, free][:, :, free]
        deviations = self._compute_prior_deviations()
        optimum = self.optimum._replace(
            quadratic_model=self.optimum.quadratic_model._replace(
                hessian=informations.sum(axis=0) + np.diag(deviations**-2.0)
            )
        )
        fields = compute_uncertainty_fields(
            optimum,
            np.where(
                np.pad(
                    self.parameterization.has_shrinkage_prior[: self.n_weights],
                    (0, len(point) - self.n_weights),
                ),
                np.inf,
                deviations,
            ),
            self.path_model.first_problem.names,
            jacobian=np.eye(self.parameterization.n_columns, len(point)),
            gradient_noise=np.zeros((len(point),) * 2) if noise is None else noise,
            by_demo=DemoDerivatives(
                gradients[kept], informations, None if groups is None else groups[kept]
            ),
            constraints=self._build_box_constraints(point),
            box=self.parameterization.weight_bounds,
        )
        return fields | {
            "weights": self.parameters.weights[:-1],
            "temperature": self.parameters.temperature,
        }
