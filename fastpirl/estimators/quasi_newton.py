"""Maximum likelihood by L-BFGS, for objectives that are finite only on part of the space."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..core import validation
from ..core.arrays import Array
from ..core.results import History
from ..diagnostics.standard_errors import (
    DemoDerivatives,
    compute_uncertainty_fields,
    format_unidentified_warning,
)
from ..kernels import lbfgs
from ..optimize.newton import Optimum, QuadraticModel, compute_covariance

# The value and the gradient; None outside the domain.
GradientObjective = Callable[[Array], tuple[float, Array] | None]
# The same, with the value split into a term for each demo.
PerDemoObjective = Callable[[Array], tuple[Array, Array] | None]
MAX_COVARIANCE_DIMENSION = 1024


class LbfgsResult(NamedTuple):
    point: Array
    value: float
    converged: bool
    history: History


def minimize_lbfgs(
    objective: GradientObjective, start: Array, max_iter: int, tolerance: float = 1e-7
) -> LbfgsResult:
    """L-BFGS with a line search that backtracks from infeasible points. Coordinates need similar scales.

    SciPy's L-BFGS reports success at a wrong point after one infeasible step.
    """
    evaluation = objective(start)
    point = start
    history = History()
    if evaluation is None:
        raise ValueError("the likelihood is not finite at the starting weights")
    value, gradient = evaluation
    memory_size = int(np.clip(2**24 // len(start), 8, 40))
    steps, gradient_changes = np.empty((2, memory_size, len(start)))
    curvatures = np.empty((2, memory_size))
    direction = np.empty(len(start))
    update_count = 0
    stable_count = 0
    for _ in range(validation.validate_integer("max_iter", max_iter)):
        lbfgs.compute_lbfgs_direction(
            steps, gradient_changes, curvatures, update_count, np.array(gradient), direction
        )
        predicted_decrease = -float((direction * gradient).sum())
        history = history.append_row(objective=value)
        stable_count = (stable_count + 1) * (predicted_decrease <= tolerance)
        if stable_count == 3 or predicted_decrease <= 1e-15 * abs(value):
            return LbfgsResult(point, value, True, history)
        step_length = 1.0 if update_count else min(1, 1 / float(np.abs(direction).max()))
        for _ in range(60):
            evaluation = objective(point + step_length * direction)
            if evaluation is not None and evaluation[
                0
            ] <= value - 1e-4 * step_length * predicted_decrease + 1e-14 * abs(value):
                break
            step_length *= 0.4
        else:
            return LbfgsResult(point, value, predicted_decrease <= 1e3 * tolerance, history)
        step = step_length * direction
        gradient_change = evaluation[1] - gradient
        if (curvature := (step * gradient_change).sum()) > 0:
            slot = update_count % memory_size
            update_count = update_count + 1
            steps[slot] = step
            gradient_changes[slot] = gradient_change
            curvatures[0, slot] = curvature
        point = point + step
        value, gradient = evaluation
    return LbfgsResult(point, value, False, history)


def compute_finite_difference(
    objective: GradientObjective | PerDemoObjective,
    point: Array,
    baseline: tuple[float | Array, Array] | None,
    step: Array,
) -> tuple[Any, Array]:
    """The change of the value and gradient from `baseline` over `step`; backward if forward is infeasible."""
    assert baseline is not None, "point must be feasible"
    for sign in (1, -1):
        if (evaluation := objective(point + sign * step)) is not None:
            return sign * (evaluation[0] - baseline[0]), sign * (evaluation[1] - baseline[1])
    raise ValueError(
        "the likelihood diverges on both sides of the fitted weights, so there are no error bars"
    )


def _approximate_posterior(
    objective: GradientObjective | PerDemoObjective,
    point: Array,
    scales: Array,
    prior: float,
    step_size: float = 1e-6,
) -> tuple[QuadraticModel, Array]:
    """The quadratic model of the penalised objective, and the per-demo scores, by finite differences."""
    weights = point / scales
    baseline = objective(weights)
    assert baseline is not None
    value_changes, gradient_changes = zip(
        *(
            compute_finite_difference(objective, weights, baseline, step)
            for step in np.diag(step_size / scales)
        ),
        strict=True,
    )
    hessian = np.array(gradient_changes) / (step_size * scales)
    # Floor the eigenvalues: rounding and noise can give a flat direction negative curvature.
    eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
    hessian = (eigenvectors * (np.maximum(eigenvalues, 0) + prior**-2)) @ eigenvectors.T
    return QuadraticModel(0.0, baseline[1] / scales + point / prior**2, hessian), np.transpose(
        value_changes
    ) / step_size


def build_penalized_objective(
    objective: GradientObjective, scales: Array, prior: float
) -> GradientObjective:
    """`objective` as a function of weights × `scales`, plus a Gaussian prior of deviation `prior`."""

    def evaluate_penalized(point: Array) -> tuple[float, Array] | None:
        if (evaluation := objective(point / scales)) is None:
            return None
        value, gradient = evaluation
        return value + 0.5 * float(point @ point) / prior**2, gradient / scales + point / prior**2

    return evaluate_penalized


def build_estimate_fields(
    optimum: Optimum,
    scales: Array,
    prior: float,
    names: tuple[str, ...],
    **uncertainty_options: Any,
) -> dict[str, Any]:
    """The fields of an `Estimate`, from an `optimum` in weights × `scales`.

    `uncertainty_options` are passed to `compute_uncertainty_fields`.
    """
    deviations = np.full(len(names), prior)
    converged = optimum.converged
    fields = compute_uncertainty_fields(
        optimum, deviations, names, jacobian=np.diag(1 / scales), **uncertainty_options
    )
    return fields | _build_status_fields(
        converged, format_unidentified_warning(fields["unidentified"])
    )


def _build_status_fields(converged: bool, warning: str) -> dict[str, Any]:
    not_converged = "The optimiser did not reach the maximum; raise max_iter."
    return {
        "converged": converged,
        "message": ("Converged." if converged else not_converged) + warning,
    }


def maximize_likelihood(
    objective: GradientObjective,
    start: Array,
    scales: Array,
    names: tuple[str, ...],
    prior: float,
    max_iter: int,
    *,
    terms: PerDemoObjective | None = None,
    groups: Array | None = None,
    score_variance: GradientObjective | None = None,
) -> dict[str, Any]:
    """The fields of an estimate. `objective` is −ln L, and `scales` the features' typical sizes.

    `terms` is the objective by demo, for a jackknife over the `groups`.
    If the objective is not a true likelihood, the Hessian of `score_variance` gives the variance of its
    gradient, for a sandwich estimate of the covariance.
    """
    posterior = build_penalized_objective(
        objective, scales, validation.validate_positive("prior", prior)
    )
    result = minimize_lbfgs(posterior, start * scales, max_iter)
    fields: dict[str, Any] = {
        "names": names,
        "weights": result.point / scales,
        "history": result.history,
    }
    if len(names) > MAX_COVARIANCE_DIMENSION:
        return fields | _build_status_fields(result.converged, " Too many weights for error bars.")
    model, scores = _approximate_posterior(terms or objective, result.point, scales, prior)
    # Converged means within 0.1 standard errors of the maximum.
    is_near_maximum = bool(
        model.gradient @ compute_covariance(model.hessian) @ model.gradient < 1e-2
    )
    uncertainty_options: dict[str, Any] = {
        "by_demo": terms and DemoDerivatives(scores, None, groups)
    }
    if score_variance is not None:
        variance = _approximate_posterior(score_variance, result.point, scales, prior)[0]
        uncertainty_options["score_variance"] = variance.hessian
    optimum = Optimum(result.point, model, result.converged and is_near_maximum)
    return fields | build_estimate_fields(optimum, scales, prior, names, **uncertainty_options)
