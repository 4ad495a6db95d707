"""From the natural parameters η = (w, 1)/λ to weights: the prior, the bounds and the error bars."""

from functools import cached_property
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..diagnostics.standard_errors import DemoDerivatives, compute_uncertainty_fields
from ..optimize.newton import LinearConstraints, Optimum, compute_covariance
from .feedback_expansion import supports_feedback_expansion
from .inverse_problem import BoundsLike, InverseProblem
from .kkt import compute_gradient_grams, solve_stationarity

# Bounds on the inverse temperature, as multiples of the Gaussian model's. Exactly optimal demos
# drive it to the upper bound, where the bias on the weights is a few parts in a thousand.
MIN_INVERSE_TEMPERATURE_RATIO = 1e-6
MAX_INVERSE_TEMPERATURE_RATIO = 2e3


def estimate_weight_scales(inverse: InverseProblem) -> Array:
    """(F,): the approximate weights at which each feature's gradient at the demos equals the known cost's.

    A System's random paths diverge, so `column_deviations` alone underestimate the weights' scales.
    The result is 0 for a DMP.
    """
    if inverse.problem.simulator.motion.is_affine:
        return np.zeros(inverse.n_weights)
    typical_values = np.median(
        np.abs(np.concatenate([task.columns for task in inverse.tasks])), axis=0
    )
    # A quadratic's squared gradient is its value times its curvature; the deviation approximates that.
    squared_gradients = (
        np.maximum(typical_values, 1e-8 * inverse.column_deviations) * inverse.column_deviations
    )
    scales = np.sqrt(squared_gradients[-1] / squared_gradients[:-1])
    # Features whose gradients cancel have much larger weights, which the demos' stationarity shows.
    if supports_feedback_expansion(inverse.problem):
        gram = compute_gradient_grams(inverse).sum(axis=0)
        if np.isfinite(gram).all():
            scales = np.maximum(scales, solve_stationarity(inverse, gram, None))
    return np.asarray(scales)


class NaturalParameterization:
    """η has F entries, and one more for the known cost if there is one."""

    def __init__(self, inverse: InverseProblem, prior: float, bounds: BoundsLike) -> None:
        self.inverse = inverse
        self.prior_scale = prior
        self.has_known_cost = inverse.problem.has_known_cost
        self.n_weights = inverse.n_weights
        self.n_columns = self.n_weights + self.has_known_cost
        self.weight_bounds = inverse.resolve_bounds(bounds)
        self.inverse_temperature = float(inverse.reference_eta[-1])
        self.has_shrinkage_prior = np.append(inverse.has_shrinkage_prior, False)[: self.n_columns]

    @cached_property
    def _weight_scales(self) -> Array:
        return estimate_weight_scales(self.inverse)

    @property
    def initial_eta(self) -> Array:
        return self.clip_to_bounds(self.inverse.reference_eta[: self.n_columns])

    def clip_to_bounds(self, eta: Array) -> Array:
        inverse_temperature = eta[-1] if self.has_known_cost else 1.0
        weights = np.clip(eta[: self.n_weights] / inverse_temperature, *self.weight_bounds)
        return np.append(weights, 1)[: self.n_columns] * min(
            inverse_temperature, MAX_INVERSE_TEMPERATURE_RATIO * self.inverse_temperature
        )

    @property
    def initial_shrinkage(self) -> float:
        deviations = self.inverse.column_deviations[: self.n_columns][self.has_shrinkage_prior]
        return 1 / float(np.median(deviations)) if len(deviations) else 1.0

    @property
    def constraints(self) -> LinearConstraints:
        bounds = LinearConstraints.from_bounds(*self.weight_bounds)
        if not self.has_known_cost:
            return bounds
        # A bound on w = η_j/η_known is linear in η.
        known_cost_row = np.eye(self.n_columns)[-1]
        rows = np.vstack(
            [
                np.column_stack([bounds.matrix, -bounds.lower_bounds]),
                known_cost_row,
                -known_cost_row,
            ]
        )
        lower_bounds = np.append(
            0 * bounds.lower_bounds,
            [
                MIN_INVERSE_TEMPERATURE_RATIO * self.inverse_temperature,
                -MAX_INVERSE_TEMPERATURE_RATIO * self.inverse_temperature,
            ],
        )
        return LinearConstraints(rows, lower_bounds)

    def compute_prior_deviations(self, eta: Array, shrinkage: float) -> Array:
        """The prior's deviations on η. They grow as λ falls, so that the prior on the weights is fixed."""
        temperature_ratio = (
            max(1.0, eta[-1] / self.inverse_temperature) if self.has_known_cost else 1.0
        )
        deviations = (
            temperature_ratio * self.prior_scale / self.inverse.column_deviations[: self.n_columns]
        )
        if self.has_known_cost:
            deviations[:-1] = np.maximum(
                deviations[:-1], self.prior_scale * self._weight_scales * eta[-1]
            )
            deviations[-1] = 1e3 * MAX_INVERSE_TEMPERATURE_RATIO * self.inverse_temperature
        return np.where(self.has_shrinkage_prior, shrinkage, deviations)

    def update_shrinkage(self, optimum: Optimum, shrinkage: float) -> float:
        """One step of MacKay's evidence maximisation for the width of the shared prior."""
        if not self.has_shrinkage_prior.any():
            return shrinkage
        variances = compute_covariance(optimum.quadratic_model.hessian).diagonal()[
            self.has_shrinkage_prior
        ]
        n_effective_parameters = max(float((1 - variances / shrinkage**2).sum()), 1e-3)
        estimate = np.sqrt(
            (optimum.point[self.has_shrinkage_prior] ** 2).sum() / n_effective_parameters
        )
        return float(
            np.clip(estimate, max(shrinkage / 1.5, 0.01 * self.initial_shrinkage), 2 * shrinkage)
        )

    def is_at_min_temperature(self, eta: Array) -> bool:
        return self.has_known_cost and bool(
            eta[-1] > 0.999 * MAX_INVERSE_TEMPERATURE_RATIO * self.inverse_temperature
        )

    def build_fit_fields(
        self,
        optimum: Optimum,
        deviations: Array,
        gradient_noise: Array | None,
        demo_derivatives: DemoDerivatives | None = None,
    ) -> dict[str, Any]:
        """The fields of a fit, with errors propagated from η to the weights by the delta method."""
        eta = optimum.point
        temperature = 1 / float(eta[-1]) if self.has_known_cost else 1.0
        weights = np.clip(temperature * eta[: self.n_weights], *self.weight_bounds)
        jacobian = temperature * np.eye(self.n_columns)
        if self.has_known_cost:
            jacobian[:, -1] = -temperature * np.append(weights, temperature)
        uncertainty_fields = compute_uncertainty_fields(
            optimum,
            # Weights under a learned prior are shrunk on purpose, so they are not flagged as unidentified.
            np.where(self.has_shrinkage_prior, np.inf, deviations),
            self.inverse.problem.names,
            jacobian=jacobian,
            gradient_noise=0 * jacobian if gradient_noise is None else gradient_noise,
            by_demo=demo_derivatives,
            constraints=self.constraints,
            box=self.weight_bounds,
        )
        return uncertainty_fields | {"weights": weights, "temperature": temperature}
