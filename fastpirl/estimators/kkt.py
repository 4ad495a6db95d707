"""Inverse KKT: weights under which the demos are stationary (Englert, Vien and Toussaint 2017)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compiler.parameter_gradients import compute_column_gradients
from ..core.arrays import Array
from ..core.iteration import Run
from ..diagnostics import outliers
from ..optimize.newton import LinearConstraints, QuadraticModel, compute_newton_step
from ..solvers.noise import draw_normals
from .base_fit import BaseFit
from .feedback_expansion import supports_feedback_expansion
from .gaussian import compute_base_gaussian
from .inverse_problem import Estimator, InverseProblem
from .sampled_likelihood import ELEMENTS_PER_BLOCK
from .saturation import compute_free_projector, has_control_bounds
from .tasks import Task

FINITE_DIFFERENCE_STEP = 1e-4
# A squared cost gradient below this fraction of the sum of its terms' squares is rounding error.
STATIONARITY_TOLERANCE = 1e-8
MAX_IRLS_ITERATIONS = 30


def _compute_directional_derivatives(
    inverse: InverseProblem, task: Task, thetas: Array, directions: Array
) -> Array:
    """(K, directions, F + 1) at `thetas` (K, P), along `directions` (K or 1, directions, P)."""
    simulator = task.problem.simulator
    if simulator.code and simulator.is_stepwise:
        inverse.n_rollouts += len(thetas)
        return directions @ compute_column_gradients(simulator, task.problem.step_structure, thetas)
    forward, backward = (
        inverse.evaluate_columns(
            task, (thetas[:, None] + step * directions).reshape(-1, thetas.shape[1])
        )
        for step in (FINITE_DIFFERENCE_STEP, -FINITE_DIFFERENCE_STEP)
    )
    return (forward - backward).reshape(len(thetas), directions.shape[1], -1) / (
        2 * FINITE_DIFFERENCE_STEP
    )


def compute_gradient_grams(inverse: InverseProblem, max_directions: int | None = None) -> Array:
    """(n, F + 1, F + 1): each demo's Gram matrix of the columns' gradients.

    Directions in which a control is saturated are projected out. With `max_directions`, only that many
    random directions are used.
    """
    grams = np.empty((len(inverse.demos), inverse.n_weights + 1, inverse.n_weights + 1))
    n_parameters = inverse.problem.n_parameters
    projection = None
    if max_directions is not None and max_directions < n_parameters:
        projection = draw_normals(0, 0, max_directions, n_parameters) / np.sqrt(n_parameters)
    for task in inverse.tasks:
        if supports_feedback_expansion(task.problem):
            for position, index in enumerate(task.demo_indices):
                is_segment = (
                    inverse.demos.is_segment is not None and inverse.demos.is_segment[index]
                )
                with np.errstate(invalid="ignore", over="ignore"):
                    gradients = inverse.expand_demo(task, position).compute_column_gradients(
                        bool(is_segment)
                    )
                    grams[index] = gradients.T @ gradients
            continue
        policy = task.problem.policy
        directions = compute_base_gaussian(task.problem, inverse.reference_eta)[1].T
        directions = directions if projection is None else projection @ directions
        batch_size = max(1, ELEMENTS_PER_BLOCK // directions.size)
        for offset in range(0, len(task.thetas), batch_size):
            thetas = task.thetas[offset : offset + batch_size]
            free_directions = directions[None]
            if has_control_bounds(policy):
                free_directions = np.array(
                    [directions @ compute_free_projector(policy, theta) for theta in thetas]
                )
            with np.errstate(invalid="ignore", over="ignore"):
                gradients = _compute_directional_derivatives(inverse, task, thetas, free_directions)
                grams[task.demo_indices[offset : offset + batch_size]] = np.einsum(
                    "npi,npj->nij", gradients, gradients
                )
    return grams


def solve_stationarity(inverse: InverseProblem, gram: Array, bounds: Any) -> Array:
    """The weights that minimise (w, 1)ᵀ gram (w, 1). Without a known cost, their scaled sum is 1."""
    scales = inverse.column_deviations[:-1] * inverse.reference_eta[-1]
    squares = gram.diagonal()[:-1]
    if inverse.problem.simulator.motion.is_affine:
        ridges = 1e-12 * (squares / scales**2).max(initial=1e-100) * scales**2
    else:
        # Relative to each column's own gradient, so that it moves no weight that the demos identify.
        ridges = 1e-13 * np.where(squares > 0, squares, scales**2)
    hessian = gram[:-1, :-1] + np.diag(ridges)
    constraints = LinearConstraints.from_bounds(*inverse.resolve_bounds(bounds, 0))
    if not inverse.problem.has_known_cost:
        constraints = LinearConstraints(
            np.vstack([constraints.matrix, scales]), np.append(constraints.lower_bounds, 1)
        )
    weights = compute_newton_step(
        QuadraticModel(0, gram[:-1, -1], hessian), 0 * scales, constraints
    )
    return np.clip(weights, *inverse.resolve_bounds(bounds, 0))


def estimate_robust_weights(
    inverse: InverseProblem, grams: Array, bounds: Any
) -> tuple[Array, Array, bool]:
    """Inverse KKT by iteratively reweighted least squares.

    Returns the column weights, each demo's squared cost gradient as a ratio to the median, and whether
    the weights are determined: most demos are stationary under them and under no other weights.
    """
    squared_norms = np.einsum("nii->ni", grams)
    leverage_weights = outliers.compute_leverage_weights(squared_norms)
    demo_weights = leverage_weights
    dof = np.full(len(grams), inverse.problem.n_parameters)
    for _ in range(MAX_IRLS_ITERATIONS):
        weights = np.append(
            solve_stationarity(inverse, np.einsum("n,nij->ij", demo_weights, grams), bounds), 1
        )
        squares = np.maximum(grams @ weights @ weights, 0)
        min_square = STATIONARITY_TOLERANCE * np.median(squared_norms @ weights**2)
        ratios = outliers.compute_variance_ratios(squares, dof, min_square / dof[0])
        previous_weights = demo_weights
        demo_weights = leverage_weights * outliers.compute_robust_weights(
            ratios, outliers.MEDIAN_THRESHOLD
        )
        if np.allclose(previous_weights, demo_weights, 0.05, 0):
            break
    gram = np.einsum("n,nij->ij", demo_weights, grams)[:-1, :-1]
    scale = np.sqrt(np.maximum(gram.diagonal(), 1e-300))
    # The residual that a relative weight error of 1 would cause along the least determined direction.
    min_curvature = (
        np.linalg.eigvalsh(gram / scale / scale[:, None])[0] * ((scale * weights[:-1]) ** 2).mean()
    )
    return weights, ratios, bool(demo_weights @ squares + min_square < 1e-4 * min_curvature)


@dataclass(frozen=True, eq=False, kw_only=True)
class InverseKKT(Estimator):
    """`method="kkt"`: the weights that minimise the squared norm of the cost's gradient at the demos."""

    name = "kkt"
    bounds: Any = None

    def start_run(self, inverse: InverseProblem, last: BaseFit | None) -> Run:
        if not np.isfinite(gram := compute_gradient_grams(inverse).sum(axis=0)).all():
            raise ValueError(
                "inverse KKT needs features that are finite and smooth around the demos"
            )
        weights = solve_stationarity(inverse, gram, self.bounds)
        unidentified = tuple(np.array(inverse.problem.names)[gram.diagonal()[:-1] == 0].tolist())
        is_finite = bool(np.isfinite(weights).all())
        return inverse.build_single_step_run(
            self.name, weights, is_finite, unidentified=unidentified
        )
