"""Sampling of movements from a fit, under equality constraints."""

from collections.abc import Callable

import numpy as np

from ..core import validation
from ..core.arrays import Array
from ..demos.demo import Demo
from ..estimators.importance_sampling.distribution import PathDistribution
from ..model.policies.shape_basis import get_shape_basis
from ..model.problem import Problem
from .constraints import ConstrainedProblem, PathConstraints
from .request import MovementRequest


def draw_movements(
    request: MovementRequest,
    eta: Array,
    distribution: Callable[[Problem], PathDistribution],
    count: int,
) -> list[Demo]:
    problem = request.build_problem()
    policy = problem.policy
    constraints = request.build_constraints(problem, eta)
    validation.validate_memory_size(
        "the paths", 2 * count * policy.n_steps * len(policy.start), "draw fewer"
    )
    if explicit_equalities := tuple(
        equality
        for equality in constraints.equalities
        if equality.name not in request.zero_velocity_names
    ):
        constrained = ConstrainedProblem(problem, eta, PathConstraints(explicit_equalities))
        thetas = constrained.project_onto_equalities(
            distribution(
                problem
                if constrained.whitened_cost.is_quadratic
                else constrained.build_penalized_problem()
            ).draw_thetas(count)
        )
    else:
        thetas = distribution(problem).draw_thetas(count)
    if request.zero_velocity_names:
        # Same projection as for the reference. Conditioning on zero velocity would shrink the variance.
        is_at_rest = (
            "start_velocity" in request.zero_velocity_names,
            "goal_velocity" in request.zero_velocity_names,
        )
        shapes = get_shape_basis(policy.n_steps, policy.n_bases)
        channels = thetas.reshape(count, len(policy.start), -1)
        thetas = shapes.enforce_zero_end_velocity(
            channels, policy.goal - policy.start, is_at_rest
        ).reshape(count, -1)
    if explicit_equalities:
        thetas = (
            constrained := ConstrainedProblem(problem, eta, constraints)
        ).project_onto_equalities(thetas)
        if violations := constrained.find_violations(thetas[0]):
            raise ValueError(f"no path can meet {' and '.join(violations)}")
    paths = request.to_user_coordinates(problem.path(thetas))
    times = request.start_time + policy.times
    goal = None if policy.goal is None else request.to_user_coordinates(np.asarray(policy.goal))
    return [
        Demo(path, times, goal=goal, theta=theta) for path, theta in zip(paths, thetas, strict=True)
    ]
