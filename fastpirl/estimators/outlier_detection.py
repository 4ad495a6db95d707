"""Outlier detection for demos whose θ is known, before importance sampling."""

from collections.abc import Sequence

import numpy as np

from ..core.arrays import Array
from ..diagnostics import outliers
from ..model.problem import Problem
from ..solvers.single_round import run_local_search
from ..solvers.solution import ForwardProblem
from .inverse_problem import InverseProblem
from .kkt import STATIONARITY_TOLERANCE, compute_gradient_grams, estimate_robust_weights
from .tasks import Task

# How many tasks are solved, besides those with a suspect demo: the first if inverse KKT determines the
# weights, and otherwise the second, which only estimates the median excess cost.
MAX_SEARCHED_TASKS = 24
N_BASELINE_TASKS = 5
N_STARTS = 32
# An optimal demo's excess cost is zero, so the spread of its logarithm is not used.
EXCESS_COST_THRESHOLD = outliers.Threshold(outliers.OUTLIER_THRESHOLD.min_ratio)


def build_subset_problem(
    inverse: InverseProblem, indices: Array, tasks: Sequence[Task]
) -> InverseProblem:
    """The inverse problem restricted to the demos at the sorted `indices`. `tasks` cover all demos."""
    is_selected = np.bincount(indices, minlength=len(inverse.demos)) > 0
    subset_tasks = [
        Task(problem, thetas[mask], columns[mask], np.searchsorted(indices, demo_indices[mask]))
        for problem, thetas, columns, demo_indices in tasks
        if (mask := is_selected[demo_indices]).any()
    ]
    demos = inverse.demos.select_subset(indices)
    return InverseProblem(inverse.problem, demos, inverse.seed, inverse.threads, subset_tasks)


def find_min_costs(
    problems: Sequence[Problem],
    column_weights: Array,
    thetas: Array,
    seed: int,
    threads: int | None,
) -> Array:
    """Each problem's lowest cost after one multistart round from its θ and `N_STARTS` random starts."""
    tasks = (ForwardProblem(problem, column_weights, seed, threads) for problem in problems)
    return np.array(
        [run_local_search(*pair, N_STARTS).cost for pair in zip(tasks, thetas, strict=True)]
    )


def detect_outlier_demos(inverse: InverseProblem, bounds: Array) -> Array:
    """(n,) mask of the outliers; all false unless they are a minority.

    A demo with a large cost gradient is a suspect, and is an outlier if its excess over the minimum cost
    is large too. If inverse KKT determines the weights, the excess cost alone decides.
    """
    demo_count = len(inverse.demos)
    is_outlier = np.zeros(demo_count, bool)
    n_directions = 6 if demo_count >= 8 * inverse.n_weights else 16 + inverse.n_weights
    if demo_count < 3:
        return is_outlier
    grams = compute_gradient_grams(inverse, n_directions)
    if not np.isfinite(grams).all():
        return is_outlier
    weights, gradient_ratios, is_determined = estimate_robust_weights(inverse, grams, bounds)
    is_suspect = outliers.compute_outlier_mask(gradient_ratios)
    if not (is_determined or is_suspect.any()):
        return is_outlier
    stride = -(-len(inverse.tasks) // (MAX_SEARCHED_TASKS if is_determined else N_BASELINE_TASKS))
    tasks = [
        task
        for k, task in enumerate(inverse.tasks)
        if k % stride == 0 or is_suspect[task.demo_indices].any()
    ]
    task_costs = [task.columns @ weights for task in tasks]
    starts = [task.thetas[costs.argmin()] for task, costs in zip(tasks, task_costs, strict=True)]
    min_costs = find_min_costs(
        [task.problem for task in tasks], weights, np.array(starts), inverse.seed, inverse.threads
    )
    excess_costs = np.maximum(
        np.concatenate(task_costs) - np.repeat(min_costs, list(map(len, task_costs))), 0
    )
    indices = np.concatenate([task.demo_indices for task in tasks])
    rounding_error = 1e3 * STATIONARITY_TOLERANCE * np.abs(min_costs).mean()
    excess_ratios = outliers.compute_median_ratios(
        excess_costs, excess_costs[~is_suspect[indices]], rounding_error
    )
    has_excess_cost = outliers.compute_outlier_mask(excess_ratios, EXCESS_COST_THRESHOLD)
    is_outlier[indices] = has_excess_cost & (is_determined | is_suspect[indices])
    return is_outlier & (2 * is_outlier.sum() < demo_count)
