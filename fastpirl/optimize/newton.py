"""Newton's method for convex objectives, under linear constraints and on a limited domain."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array


class QuadraticModel(NamedTuple):
    """An objective's value, gradient and Hessian at one point."""

    value: float
    gradient: Array
    hessian: Array


# None marks a point outside the domain, from which the line search backtracks.
Objective = Callable[[Array], QuadraticModel | None]


class LinearConstraints(NamedTuple):
    """matrix @ x ≥ lower_bounds."""

    matrix: Array
    lower_bounds: Array

    @classmethod
    def from_bounds(cls, lower: Array, upper: Array) -> "LinearConstraints":
        identity = np.eye(len(lower))
        lower_bounds = np.concatenate([lower, -upper])
        is_finite = np.isfinite(lower_bounds)
        return cls(np.vstack([identity, -identity])[is_finite], lower_bounds[is_finite])


class Optimum(NamedTuple):
    point: Array
    quadratic_model: QuadraticModel
    converged: bool


def compute_inverse_sqrt(matrix: Array) -> Array:
    """S with S Sᵀ = matrix⁻¹, for a positive semi-definite matrix with axes in any units."""
    scale = 1 / np.sqrt(np.maximum(matrix.diagonal(), 1e-300))
    eigenvalues, eigenvectors = np.linalg.eigh(matrix * scale * scale[:, None])
    return scale[:, None] * eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-14))


def compute_newton_step(
    model: QuadraticModel, point: Array, constraints: LinearConstraints | None
) -> Array:
    """The step from `point` that minimises the quadratic `model` subject to `constraints`."""
    inverse_sqrt = compute_inverse_sqrt(model.hessian)
    step = -inverse_sqrt @ (inverse_sqrt.T @ model.gradient)
    if constraints is None:
        return step
    violations = constraints.lower_bounds - constraints.matrix @ (point + step)
    if (violations <= 0).all():
        return step
    from scipy.optimize import nnls

    # The least-distance problem of Lawson and Hanson, chapter 23, solved through its dual.
    rows = constraints.matrix @ inverse_sqrt
    row_norms = np.linalg.norm(rows, axis=1)
    max_violation = (violations / row_norms).max()
    system = np.vstack([rows.T, violations / max_violation]) / row_norms
    residual = system @ nnls(system, np.eye(len(system))[-1], maxiter=50 * len(row_norms))[0]
    return step + max_violation * inverse_sqrt @ residual[:-1] / max(1 - residual[-1], 1e-300)


def minimize(
    objective: Objective,
    start: Array,
    constraints: LinearConstraints | None = None,
    max_iter: int = 200,
    tolerance: float = 1e-9,
) -> Optimum:
    """Damped Newton's method from a feasible `start`, until the squared Newton decrement ≤ `tolerance`."""
    point = start
    model = objective(start)
    if model is None:
        raise ValueError("the likelihood is not finite at the starting weights")
    step_length = 1.0
    for _ in range(max_iter):
        step = compute_newton_step(model, point, constraints)
        decrement = -float(model.gradient @ step)
        if decrement <= tolerance:
            return Optimum(point, model, True)
        rounding_error = 1e-13 * abs(model.value)
        # Backtrack from a multiple of the last step length, since successive steps are about equally
        # short near the domain's boundary or under high curvature.
        step_lengths = min(1, 16 * step_length) * 0.5 ** np.arange(50)
        trial: QuadraticModel | None = model
        for step_length in step_lengths:
            is_at_boundary = trial is None
            trial = objective(point + step_length * step)
            if (
                trial is not None
                and trial.value <= model.value - 1e-4 * step_length * decrement + rounding_error
            ):
                break
        else:
            return Optimum(point, model, decrement <= 1e-6)
        reduction = model.value - trial.value
        point = point + step_length * step
        model = trial
        if reduction <= 0 and decrement <= 1e-6 + 10 * rounding_error:
            return Optimum(point, model, True)
        if is_at_boundary and reduction < tolerance:
            break
    return Optimum(point, model, False)


def add_gaussian_prior(objective: Objective, deviations: Array) -> Objective:
    """`objective` plus the negative log density of independent zero-mean Gaussians with `deviations`."""
    precisions = deviations**-2.0
    prior_hessian = np.diag(precisions)

    def evaluate_penalized(point: Array) -> QuadraticModel | None:
        if (model := objective(point)) is None:
            return None
        return QuadraticModel(
            model.value + 0.5 * float(precisions @ point**2),
            model.gradient + precisions * point,
            model.hessian + prior_hessian,
        )

    return evaluate_penalized


def compute_covariance(hessian: Array) -> Array:
    root = compute_inverse_sqrt(hessian)
    return root @ root.T
