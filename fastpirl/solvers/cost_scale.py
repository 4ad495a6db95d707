"""A scale for cost differences that is invariant to constant offsets of the features."""

import numpy as np

from ..core.arrays import Array
from .noise import compute_parameter_scales, draw_normals
from .solution import ForwardProblem

N_TRIALS = 128


def estimate_reducible_cost(task: ForwardProblem, theta: Array) -> float:
    """The sum, over the weighted features, of the largest decrease from θ among trial rollouts.

    It takes `N_TRIALS` rollouts: θ, zero, and fixed perturbations of θ over three decades.
    """
    problem = task.problem
    draws = draw_normals(0, 0, N_TRIALS - 2, len(theta))
    smooth_draws = problem.policy.smooth_noise(draws)
    perturbations = (
        np.geomspace(1e-3, 1, len(draws))[:, None]
        * (draws if smooth_draws is None else smooth_draws)
        * compute_parameter_scales(problem)
    )
    thetas = np.vstack([theta, 0 * theta, theta + perturbations])
    with np.errstate(invalid="ignore", over="ignore"):
        costs = problem.simulator.compute_columns(thetas, task.threads) * task.column_weights
    is_finite = np.isfinite(costs).all(axis=1)
    if not is_finite[0]:
        return np.inf
    return float((costs[0] - costs[is_finite].min(axis=0)).sum())
