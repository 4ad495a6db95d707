"""Turn effects: an additive cost for each turn under a Gaussian prior, fitted with the weights."""

from functools import partial
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..diagnostics.standard_errors import DemoDerivatives
from ..estimators.feasibility import negate_log_likelihood
from ..estimators.quasi_newton import (
    GradientObjective,
    LbfgsResult,
    PerDemoObjective,
    build_estimate_fields,
    compute_finite_difference,
    minimize_lbfgs,
)
from ..optimize.newton import Optimum, QuadraticModel, compute_covariance, compute_inverse_sqrt
from .likelihood import Trips

PRIOR_STD_CANDIDATES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
MIN_TRIPS_FOR_HOLDOUT = 10


class EffectsPosterior:
    """−ln posterior of weights and effects, in coordinates (a, b, e) that precondition L-BFGS.

    `a` changes the weights alone, and is scaled by the likelihood's curvature. `b` trades weights against
    effects at constant turn costs, and is scaled by the prior's curvature. `e` changes single effects.
    """

    def __init__(
        self,
        trips: Trips,
        initial_parameters: tuple[Array, Array],
        covariance_factor: Array,
        weight_prior_stds: Array,
        effect_prior_std: float,
    ) -> None:
        self.trips = trips
        self.initial_parameters = initial_parameters
        self.weight_prior_stds = weight_prior_stds
        self.effect_prior_std = effect_prior_std
        self.features = trips.network.features
        self.weight_preconditioner = covariance_factor
        gram = np.einsum("ti,tj->ij", self.features, self.features)
        self.null_space_preconditioner = compute_inverse_sqrt(
            gram / effect_prior_std**2 + np.diag(weight_prior_stds**-2.0)
        )
        self.effect_preconditioner = 1 / np.sqrt(0.1 * trips.turn_counts + effect_prior_std**-2)
        self.n_variables = 2 * len(covariance_factor) + len(self.effect_preconditioner)
        self.loss = negate_log_likelihood(self._evaluate_log_posterior)

    def to_parameters(self, point: Array) -> tuple[Array, Array]:
        a, b, e = np.split(
            point, [len(self.weight_preconditioner), 2 * len(self.weight_preconditioner)]
        )
        null_space_part = self.null_space_preconditioner @ b
        effects = (
            self.initial_parameters[1]
            + self.effect_preconditioner * e
            - np.einsum("tf,f->t", self.features, null_space_part)
        )
        weights = self.initial_parameters[0] + self.weight_preconditioner @ a + null_space_part
        return weights, effects

    def transform_gradient(self, weight_gradient: Array, effect_gradient: Array) -> Array:
        null_space_part = weight_gradient - np.einsum("t,tf->f", effect_gradient, self.features)
        return np.concatenate(
            [
                weight_gradient @ self.weight_preconditioner,
                null_space_part @ self.null_space_preconditioner,
                self.effect_preconditioner * effect_gradient,
            ]
        )

    def _evaluate_log_posterior(self, point: Array) -> tuple[float, Array]:
        weights, effects = self.to_parameters(point)
        value, cost_gradient = self.trips.compute_log_likelihood(
            np.einsum("tf,f->t", self.features, weights) + effects
        )
        value -= 0.5 * float(
            ((weights / self.weight_prior_stds) ** 2).sum()
            + (effects**2).sum() / self.effect_prior_std**2
        )
        weight_gradient = (
            np.einsum("t,tf->f", cost_gradient, self.features) - weights / self.weight_prior_stds**2
        )
        return value, self.transform_gradient(
            weight_gradient, cost_gradient - effects / self.effect_prior_std**2
        )

    def find_mode(self, max_iter: int, tolerance: float) -> LbfgsResult:
        return minimize_lbfgs(self.loss, np.zeros(self.n_variables), max_iter, tolerance)

    def _evaluate_trip_terms(self, point: Array) -> tuple[Array, Array]:
        return self.trips.compute_trip_log_likelihoods(
            self.trips.network.turn_costs(*self.to_parameters(point))
        )

    def estimate_uncertainty(self, point: Array) -> tuple[Array, Array]:
        """The weights' marginal covariance, and each trip's influence (n, F) on them.

        Both come from columns of the inverse Hessian, by conjugate gradients.
        """
        from scipy.sparse.linalg import LinearOperator, cg

        def compute_directional_derivative(
            objective: GradientObjective | PerDemoObjective,
            value_and_gradient: tuple[float | Array, Array] | None,
            output_index: int,
            vector: Array,
        ) -> Array:
            step_size = 1e-5 / max(float(np.abs(vector).max()), 1e-300)
            step = step_size * vector
            differences = compute_finite_difference(objective, point, value_and_gradient, step)
            return differences[output_index] / step_size

        trip_terms = negate_log_likelihood(self._evaluate_trip_terms)
        hessian_matvec = partial(compute_directional_derivative, self.loss, self.loss(point), 1)
        compute_influence = partial(
            compute_directional_derivative, trip_terms, trip_terms(point), 0
        )

        hessian = LinearOperator((self.n_variables,) * 2, hessian_matvec, dtype=float)
        right_hand_sides = np.array(
            [
                self.transform_gradient(axis, 0 * self.effect_preconditioner)
                for axis in np.eye(len(self.weight_preconditioner))
            ]
        )
        solutions = np.array(
            [
                cg(hessian, right_hand_side, rtol=0.03, maxiter=60)[0]
                for right_hand_side in right_hand_sides
            ]
        )
        # The error of this form is second order in the residual of the conjugate gradients.
        linear_term = np.einsum("ik,jk->ij", right_hand_sides, solutions)
        quadratic_term = np.einsum(
            "ik,jk->ij", solutions, np.array([hessian_matvec(x) for x in solutions])
        )
        influences = np.column_stack([compute_influence(x) for x in solutions])
        return linear_term + linear_term.T - quadratic_term, influences


def _select_prior_std(
    trips: Trips,
    initial_parameters: tuple[Array, Array],
    covariance_factor: Array,
    weight_prior_stds: Array,
    max_iter: int,
) -> tuple[float, tuple[Array, Array]]:
    """Increase the effects' prior standard deviation while the likelihood of a 20% holdout rises."""
    if len(trips) < MIN_TRIPS_FOR_HOLDOUT:
        raise ValueError(
            f"turn_effects=True needs at least {MIN_TRIPS_FOR_HOLDOUT} trips, got {len(trips)}; "
            "set turn_effects to the prior's standard deviation"
        )
    # Sorted first, so that the split does not depend on the order of the trips.
    sorted_trips = sorted((trips[i] for i in range(len(trips))), key=np.ndarray.tolist)
    order = np.random.default_rng(0).permutation(len(sorted_trips))
    network = trips.network
    validation_trips, training_trips = (
        Trips(network, [sorted_trips[i] for i in indices])
        for indices in np.split(order, [len(order) // 5])
    )
    best = -np.inf, PRIOR_STD_CANDIDATES[0], initial_parameters
    for effect_prior_std in PRIOR_STD_CANDIDATES:
        posterior = EffectsPosterior(
            training_trips, best[2], covariance_factor, weight_prior_stds, effect_prior_std
        )
        parameters = posterior.to_parameters(posterior.find_mode(max_iter, 0.02).point)
        validation_loss = negate_log_likelihood(validation_trips.compute_log_likelihood)(
            network.turn_costs(*parameters)
        )
        if validation_loss is None or -validation_loss[0] <= best[0]:
            break
        best = -validation_loss[0], effect_prior_std, parameters
    return best[1:]


def fit_effects(
    trips: Trips,
    base_fields: dict[str, Any],
    scales: Array,
    effect_prior_std: float | None,
    prior: float,
    max_iter: int,
    groups: Array | None,
) -> dict[str, Any]:
    """The fields of a fit with turn effects, starting from `base_fields` of the fit without them."""
    initial_parameters = (base_fields["weights"], 0 * trips.turn_counts)
    weight_prior_stds = prior / scales
    covariance_factor = np.linalg.inv(compute_inverse_sqrt(base_fields["covariance"])).T
    if effect_prior_std is None:
        effect_prior_std, initial_parameters = _select_prior_std(
            trips, initial_parameters, covariance_factor, weight_prior_stds, max_iter
        )
    posterior = EffectsPosterior(
        trips, initial_parameters, covariance_factor, weight_prior_stds, effect_prior_std
    )
    result = posterior.find_mode(max_iter, 1e-4)
    weights, effects = posterior.to_parameters(result.point)
    # The standard errors come from the profile posterior, which is maximised over the effects.
    covariance, influences = posterior.estimate_uncertainty(result.point)
    hessian = compute_covariance(covariance * scales * scales[:, None])
    optimum = Optimum(
        weights * scales, QuadraticModel(result.value, 0 * scales, hessian), result.converged
    )
    trip_derivatives = DemoDerivatives(influences * scales @ hessian, None, groups)
    fields = build_estimate_fields(
        optimum, scales, prior, trips.network.names, by_demo=trip_derivatives
    )
    return fields | {
        "weights": weights,
        "effects": effects,
        "effect_spread": effect_prior_std,
        "history": result.history,
    }
