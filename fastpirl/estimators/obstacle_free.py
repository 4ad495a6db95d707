"""Removes obstacle avoidance from the reference path of recordings. Only `learn` has the scenes for it."""

from functools import partial

import numpy as np

from ..core.arrays import Array
from ..model.features.avoidance import SceneDemo, separate_avoidance
from ..model.features.obstacles import Obstacles
from ..model.features.reference_deviation import ReferenceDeviation
from ..model.policies.shape_basis import get_shape_basis
from .base_fit import BaseFit
from .inverse_problem import InverseProblem
from .tasks import Task


def _compute_obstacle_costs(inverse: InverseProblem, task: Task, thetas: Array) -> Array:
    columns = [span.start for f, span in task.problem.feature_slices if isinstance(f, Obstacles)]
    return np.asarray(inverse.evaluate_columns(task, thetas)[:, columns].sum(axis=1))


def _fit_reference(inverse: InverseProblem) -> ReferenceDeviation | None:
    problem = inverse.problem
    reference_deviation = problem.reference_deviation
    if (
        reference_deviation is None
        or problem.has_obstacle_free_reference
        or problem.obstacles is None
    ):
        return None
    shape_basis = get_shape_basis(problem.policy.n_steps, problem.policy.n_bases)
    endpoints = np.hstack([inverse.demos.starts, inverse.demos.goals])
    demos = [
        SceneDemo(
            endpoints[index],
            inverse.demos.durations[index],
            inverse.demos.thetas[index],
            partial(_compute_obstacle_costs, inverse, task),
        )
        for task in inverse.tasks
        for index in task.demo_indices
    ]
    return separate_avoidance(reference_deviation, shape_basis, demos)


def use_obstacle_free_reference(inverse: InverseProblem, last: BaseFit | None) -> InverseProblem:
    """`inverse` with the obstacle-free reference in every scene. A resumed run reuses that of `last`."""
    reference_deviation = _fit_reference(inverse) if last is None else last.reference_deviation
    if (problem := inverse.problem.replace_reference(reference_deviation)) is inverse.problem:
        return inverse
    demos = inverse.demos.replace_reference(reference_deviation)
    return InverseProblem(problem, demos, inverse.seed, inverse.threads)
