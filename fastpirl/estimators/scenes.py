"""The scene of each demo: the problem in which it was recorded."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from ..core import validation
from ..model.problem import Problem


def _get_problem_signature(problem: Problem) -> dict[str, Any]:
    """The properties that two problems must share to use the same weights and the same layout of θ."""
    policy = problem.policy
    return {
        "feature names": problem.names,
        "kind of policy": type(policy).__name__ + " (pinned)" * policy.is_pinned,
        "plant": type(problem.plant).__name__,
        "number of coordinates": len(policy.start),
        "numbers of steps and parameters": (policy.n_total, problem.n_parameters),
        "known cost": (problem.has_known_cost, problem.control_cost),
        "kinds of feature": [type(feature).__name__ for feature in problem.features],
    }


def validate_scene(problem: Problem, scene: Problem, name: str = "problem") -> Problem:
    """`scene`, if the weights of `problem` apply to it."""
    scene = validation.validate_type(name, scene, Problem).rebuild_if_stale()
    if scene is not problem:
        for (property_name, expected), actual in zip(
            _get_problem_signature(problem).items(),
            _get_problem_signature(scene).values(),
            strict=True,
        ):
            if expected != actual:
                raise ValueError(
                    f"{name} must have the same {property_name} as the others: {expected}, not {actual}"
                )
    return scene


def get_first_problem(problems: Problem | Sequence[Problem]) -> Problem:
    first = problems[0] if isinstance(problems, list | tuple) and problems else problems
    expected = "a Problem, or a list with one for each demo"
    return validation.validate_type("problem", first, Problem, expected).rebuild_if_stale()


def _compute_content_key(value: Any) -> Any:
    """A key that is equal for models with equal fields."""
    if is_dataclass(value):
        return type(value), *(
            _compute_content_key(getattr(value, field.name)) for field in fields(value)
        )
    if isinstance(value, list | tuple | dict):
        return tuple(map(_compute_content_key, value.items() if isinstance(value, dict) else value))
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def _copy_system_args(system: Any, other: Any) -> Any:
    functions = getattr(system, "functions", ())
    has_same_functions = functions and functions == getattr(other, "functions", ())
    return replace(system, args=other.args) if has_same_functions else system


def _merge_solution_scene(
    problem: Problem, solution_problem: Problem, cache: dict[Any, Problem]
) -> Problem:
    """`problem` with the args, obstacles, maps and via-points of `solution_problem`."""
    solution_features = {feature.names: feature for feature in solution_problem.features}
    time_scale = problem.policy.duration / solution_problem.policy.duration
    via_points = [
        (time * time_scale, *rest)
        for time, *rest in solution_problem.via_points
        if problem.has_known_cost
    ]
    changes = {
        "features": [
            f.select_scene_feature(solution_features.get(f.names, f)) for f in problem.features
        ],
        "policy": _copy_system_args(problem.policy, solution_problem.policy),
        "plant": _copy_system_args(problem.plant, solution_problem.plant),
        "via_points": via_points or problem.via_points,
    }
    cache.setdefault(_compute_content_key([getattr(problem, name) for name in changes]), problem)
    if (key := _compute_content_key(list(changes.values()))) not in cache:
        cache[key] = replace(problem, **changes)
    return cache[key]


def resolve_scenes(problem: Problem, problems: Any, demos: Sequence[Any]) -> list[Problem]:
    """A problem for each demo: from the list `problems`, or else a Solution's own problem."""
    if isinstance(problems, list | tuple):
        if len(problems) != len(demos):
            raise ValueError(
                f"there are {len(problems)} problems for {len(demos)} demos; give one for each"
            )
        indices = {scene: k for k, scene in enumerate(problems) if isinstance(scene, Problem)}
        validated = {
            scene: validate_scene(problem, scene, f"problem {k}") for scene, k in indices.items()
        }
        return [
            validated[validation.validate_type("each problem", scene, Problem)]
            for scene in problems
        ]
    shared_scene = validate_scene(problem, problem if problems is None else problems)
    cache = dict[Any, Problem]()
    return [
        _merge_solution_scene(shared_scene, demo.problem, cache)
        if getattr(demo, "problem", shared_scene) is not shared_scene
        else shared_scene
        for demo in demos
    ]
