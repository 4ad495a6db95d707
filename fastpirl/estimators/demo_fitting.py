"""Conversion of the demos that a caller passes to `FittedDemos`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from ..demos.coercion import select_valid_demos, to_demo_list
from ..demos.demo import Demo
from ..demos.orientations import preprocess_demo
from ..model.features.obstacles import Obstacles
from ..model.problem import Problem
from .bilevel_run import Recordings, estimate_dynamics_args
from .inverse_dynamics import apply_dynamics
from .reconstruction import reconstruct_demos
from .scenes import resolve_scenes
from .tasks import FittedDemos
from .unknown_args import UnknownArgs, substitute_args


def _validate_obstacle_times(scenes: Sequence[Problem], demos: Sequence[Demo]) -> bool:
    """Whether any obstacles move. Raises if their times overlap those of no demo."""
    is_outside = [
        feature.is_outside_interval(demo.start_time, demo.duration or scene.policy.duration)
        for scene, demo in zip(scenes, demos, strict=True)
        for feature in scene.features
        if isinstance(feature, Obstacles) and feature.times is not None
    ]
    if is_outside and all(is_outside):
        raise ValueError(
            "the obstacles' times overlap those of no demo; use the same time origin for both"
        )
    return bool(is_outside)


def _to_array_if_nonzero(values: Sequence[int]) -> Array | None:
    return np.array(values) if np.any(values) else None


def fit_demos(
    problem: Problem,
    demos: Any,
    problems: Problem | Sequence[Problem] | None = None,
    groups: ArrayLike | None = None,
) -> tuple[FittedDemos, Recordings]:
    """Validate and preprocess the `demos` argument of `learn`, and fit the policy to each demo.

    The fitted demos' scenes have first estimates in place of any `Parameter`.
    """
    policy = problem.policy
    input_demos = to_demo_list(demos)
    scenes = resolve_scenes(problem, problems, input_demos)
    valid_demos = select_valid_demos(input_demos, len(policy.start) or policy.n_channels)
    valid_indices = list(valid_demos)
    scenes = [scenes[k] for k in valid_demos]
    for demo in valid_demos.values():
        if problem.coordinates and demo.coordinates not in (None, problem.coordinates):
            raise ValueError(
                f"demo {demo.name} has the coordinates {demo.coordinates}, "
                f"but the problem has {problem.coordinates}"
            )
    unknown = UnknownArgs([problem, *dict.fromkeys(scenes)])
    initial_args = estimate_dynamics_args(scenes, list(valid_demos.values()), unknown)
    recordings = Recordings(problem, scenes, [], unknown, initial_args)
    values = unknown.unpack_vector(initial_args)
    substituted = {scene: substitute_args(scene, values) for scene in dict.fromkeys(scenes)}
    has_scenes = list(substituted) != [problem] or len(unknown) > 0
    scenes = [substituted[scene] for scene in scenes]
    preprocessed = [
        preprocess_demo(demo, problem.orientations, policy.is_pinned)
        if len(policy.start)
        else (demo, 0)
        for demo in valid_demos.values()
    ]
    preprocessed = [
        apply_dynamics(scene, demo, *masked, is_model_known=not len(unknown))
        for scene, demo, masked in zip(scenes, valid_demos.values(), preprocessed, strict=True)
    ]
    demos = [demo for demo, _ in preprocessed]
    has_moving_obstacles = _validate_obstacle_times(scenes, demos)
    recorded = np.array([demo.at(np.linspace(0, 1, policy.n_steps + 1)) for demo in demos])
    reconstruction = reconstruct_demos(scenes, demos, recorded)
    indices_by_scene = {scene: k for k, scene in enumerate(dict.fromkeys(scenes))}
    fitted = FittedDemos(
        tuple(str(demo.name) for demo in demos),
        recorded=recorded,
        **reconstruction._asdict(),
        scenes=tuple(indices_by_scene) if has_scenes else None,
        scene_indices=np.array([indices_by_scene[scene] for scene in scenes])
        if has_scenes
        else None,
        start_times=np.array([demo.start_time for demo in demos]) if has_moving_obstacles else None,
        groups=None
        if groups is None
        else validation.validate_groups(groups, len(input_demos))[valid_indices],
        subset_indices=np.array(valid_indices) if len(valid_indices) < len(input_demos) else None,
        is_segment=_to_array_if_nonzero([demo.is_segment for demo in demos]),
        n_dropouts=_to_array_if_nonzero([count for _, count in preprocessed]),
    )
    return fitted, recordings._replace(demos=demos)
