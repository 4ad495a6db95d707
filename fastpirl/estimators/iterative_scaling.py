"""Iterative scaling (eq. 10 and 11), with a step size, a prior, bounds and acceleration."""

import numpy as np

from ..core.arrays import Array
from ..optimize.newton import (
    LinearConstraints,
    Objective,
    Optimum,
    QuadraticModel,
    add_gaussian_prior,
    compute_newton_step,
    minimize,
)
from .sampled_likelihood import SampleBlock, SampledLikelihood

MAX_STEPS = 100
TOLERANCE = 1e-11


def compute_log_ratio(model_mean: Array, observed_mean: Array) -> Array:
    """Eq. 10: Δβₙ = ln(E_β[Φₙ]/Φₙ(τ*)), for features that are not negative."""
    return np.log(model_mean / observed_mean)


def compute_model_mean(observed_mean: Array, gradient: Array) -> Array:
    """Eq. 11: E_β[Φₙ] = Σₖ P(τₖ | β) Φₙ(τₖ). The gradient of −ln L is Φₙ(τ*) − E_β[Φₙ]."""
    return np.maximum(observed_mean - gradient, 0)


class IterativeScalingUpdate:
    """Eq. 10 on features shifted and scaled into [0, 1], with Darroch and Ratcliff's step 1/C."""

    def __init__(self, block: SampleBlock, counts: Array, deviations: Array) -> None:
        min_values = np.minimum.reduceat(block.rows, block.row_offsets[:-1])
        shifted = block.rows - np.repeat(min_values, np.diff(block.row_offsets), axis=0)
        self.feature_ranges = np.where(shifted.any(axis=0), shifted.max(axis=0), 1.0)
        self.max_feature_sum = max(float((shifted / self.feature_ranges).sum(axis=1).max()), 1.0)
        self.observed_sums = -counts @ min_values / self.feature_ranges
        self.prior_precisions = (deviations * self.feature_ranges) ** -2.0

    def compute_step(self, eta: Array, gradient: Array) -> Array:
        """The δ with Cδ = ln(expected/(observed + (η + δ)/σ²)): eq. 10 under a prior (Chen and Rosenfeld).

        Newton's method solves for it, starting from the step of eq. 10 where that is defined.
        """
        scaled_gradient = gradient / self.feature_ranges
        observed = self.observed_sums + self.prior_precisions * eta * self.feature_ranges
        expected = compute_model_mean(observed, scaled_gradient)
        step = np.zeros(len(eta))
        is_defined = np.minimum(expected, observed) > self.prior_precisions
        step[is_defined] = (
            compute_log_ratio(expected[is_defined], observed[is_defined]) / self.max_feature_sum
        )
        for _ in range(8):
            relative_change = np.expm1(-self.max_feature_sum * step)
            residual = scaled_gradient - expected * relative_change + self.prior_precisions * step
            newton_step = residual / (
                self.max_feature_sum * expected * (1 + relative_change) + self.prior_precisions
            )
            step -= np.minimum(newton_step, 1 / self.max_feature_sum)
            if np.all(np.abs(newton_step) <= 1e-6 * np.abs(step)):
                break
        return step / self.feature_ranges


def _run_line_search(
    objective: Objective, eta: Array, model: QuadraticModel, direction: Array, bounds: Array
) -> tuple[Array, QuadraticModel]:
    """A line search over step lengths 4ᵏ, with each trial point projected onto the bounds."""
    best = eta, model
    for factor in (4.0, 0.25):
        step_length = 1.0 if factor > 1 else factor
        for _ in range(25):
            point = np.clip(eta + step_length * direction, *bounds)
            trial = objective(point)
            assert trial is not None
            if trial.value < best[1].value:
                best = point, trial
                if factor < 1 or trial.gradient @ (point - eta) > 0.5 * model.gradient @ (
                    point - eta
                ):
                    return best
            elif factor > 1:
                break
            step_length *= factor
        if best[0] is not eta:
            break
    return best


def maximize_sampled_likelihood(
    block: SampleBlock, counts: Array, deviations: Array, start: Array, bounds: Array
) -> Optimum:
    """Maximise eq. 9 under a Gaussian prior, within `bounds` (2, F).

    With dozens of features iterative scaling can converge slowly, and Newton's method then finishes.
    """
    objective = add_gaussian_prior(
        SampledLikelihood(counts, lambda: [block]).evaluate_negative_log, deviations
    )
    scaling_optimum = run_iterative_scaling(
        objective, IterativeScalingUpdate(block, counts, deviations), start, bounds
    )
    if scaling_optimum.converged:
        return scaling_optimum
    optimum = minimize(
        objective,
        scaling_optimum.point,
        LinearConstraints.from_bounds(*bounds),
        tolerance=TOLERANCE,
    )
    return optimum._replace(point=np.clip(optimum.point, *bounds))


def run_iterative_scaling(
    objective: Objective, scaling: IterativeScalingUpdate, start: Array, bounds: Array
) -> Optimum:
    """Eq. 10 and 11, for at most `MAX_STEPS`.

    Plain scaling takes tens of thousands of steps, so each step gets a quasi-Newton correction that
    is learned from the earlier ones (Jamshidian and Jennrich's QN2, 1997). The loop stops if the line search
    finds no decrease.
    """
    eta = np.clip(start, *bounds)
    constraints = LinearConstraints.from_bounds(*bounds)
    model = objective(eta)
    assert model is not None
    scaling_step = scaling.compute_step(eta, model.gradient)
    correction = np.zeros((len(eta), len(eta)))
    is_free = np.ones(len(eta), dtype=bool)
    for iteration in range(MAX_STEPS):
        # The Hessian is used only in this stopping test, on the Newton decrement.
        if iteration % 4 == 0 and _compute_newton_decrement(model, eta, constraints) < TOLERANCE:
            return Optimum(eta, model, True)
        is_active = np.where(model.gradient > 0, eta <= bounds[0], eta >= bounds[1])
        if (is_active == is_free).any():
            is_free = ~is_active
            correction = 0 * correction
        direction = is_free * scaling_step - correction @ model.gradient
        point, new_model = _run_line_search(objective, eta, model, direction, bounds)
        if point is eta:
            break
        new_scaling_step = scaling.compute_step(point, new_model.gradient)
        step = point - eta
        gradient_change = is_free * (new_model.gradient - model.gradient)
        if (curvature := step @ gradient_change) > 0:
            corrected_change = correction @ gradient_change - is_free * (
                new_scaling_step - scaling_step
            )
            cross_term = np.outer(step, corrected_change)
            rank_one_term = (1 + gradient_change @ corrected_change / curvature) * np.outer(
                step, step
            )
            correction = correction + (rank_one_term - cross_term - cross_term.T) / curvature
        eta = point
        model = new_model
        scaling_step = new_scaling_step
    return Optimum(eta, model, _compute_newton_decrement(model, eta, constraints) < TOLERANCE)


def _compute_newton_decrement(
    model: QuadraticModel, eta: Array, constraints: LinearConstraints
) -> float:
    return -float(model.gradient @ compute_newton_step(model, eta, constraints))
