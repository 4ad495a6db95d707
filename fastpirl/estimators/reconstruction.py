"""Estimates the start, goal and θ of each recording, independently of the weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..demos.demo import Demo
from ..model.policies.dmp_fitting import compute_dmp_paths
from ..model.problem import Problem
from .feedback_expansion import FeedbackExpansion, has_diverged, supports_feedback_expansion
from .laplace.smoother import smooth_recordings
from .observations import Observations
from .tracking import is_large_robot, track_recordings

# A path reproduces its recording if the RMS residual is below this fraction of a column's deviation.
EXACT_FIT_TOLERANCE = 3e-6


class Reconstruction(NamedTuple):
    starts: Array
    goals: Array
    durations: Array
    thetas: Array
    is_noisy: Array | None = None
    is_latent: Array | None = None
    observations: Observations | None = None
    misfits: Array | None = None


def _compute_initial_estimate(
    scene: Problem, demo: Demo, recorded: Array
) -> tuple[Array, Array, Array | None]:
    """(start, goal, θ). θ is None if it needs the smoother. A System's goal is its last state, unused."""
    policy = scene.policy
    simulator = scene.simulator
    offset = simulator.motion.initial[: len(policy.start)] + simulator.origin - policy.start
    start = recorded[0, : len(offset)] - offset
    final_state = recorded[-1, : len(offset)]
    if policy.goal is not None and np.isnan(start).any():
        raise ValueError(f"demo {demo.name} lacks a coordinate; only a System's can be inferred")
    start = np.where(np.isnan(start), policy.start, start)
    if demo.theta is not None and demo.theta.shape == (scene.n_parameters,):
        return start, final_state if demo.goal is None else demo.goal, demo.theta
    return policy.fit_demo(demo, start, scene.plant)


def _simulate_paths(scenes: Sequence[Problem], estimate: Reconstruction) -> Array:
    first_scene = scenes[0]
    if first_scene.policy.goal is not None and (
        first_scene.plant is None or first_scene.plant.is_exact_tracker
    ):
        paths = np.empty((len(scenes), first_scene.policy.n_steps + 1, estimate.starts.shape[1]))
        for indices in _group_indices(scenes):
            paths[indices] = compute_dmp_paths(
                scenes[indices[0]].policy,
                estimate.starts[indices],
                estimate.goals[indices],
                estimate.thetas[indices],
            )
        return paths
    problems = _build_demo_problems(scenes, estimate)
    return np.array(
        [
            problem.simulator.compute_paths(theta[None], 1)[0]
            for problem, theta in zip(problems, estimate.thetas, strict=True)
        ]
    )


def _group_indices(keys: Sequence[object]) -> list[list[int]]:
    indices_by_key: dict[object, list[int]] = {}
    for index, key in enumerate(keys):
        indices_by_key.setdefault(key, []).append(index)
    return list(indices_by_key.values())


def _build_demo_problems(scenes: Sequence[Problem], estimate: Reconstruction) -> list[Problem]:
    goals = estimate.goals if scenes[0].policy.goal is not None else estimate.goals[:, :0]
    keys = list(
        zip(scenes, map(tuple, estimate.starts), map(tuple, goals), estimate.durations, strict=True)
    )
    problems = {
        (scene, start, goal, duration): scene.between(start, goal or None, duration=duration)
        for scene, start, goal, duration in dict.fromkeys(keys)
    }
    return [problems[key] for key in keys]


def _stabilize_thetas(
    scenes: Sequence[Problem], estimate: Reconstruction, indices: Array, paths: Array
) -> None:
    """Correct each θ whose rollout an unstable system takes away from its smoothed path."""
    problems = _build_demo_problems(scenes, estimate)
    for k, path in zip(indices, paths, strict=True):
        if has_diverged(problems[k].simulator.compute_paths(estimate.thetas[k, None], 1)[0], path):
            theta = FeedbackExpansion(problems[k], estimate.thetas[k], path).track_states()
            estimate.thetas[k] = np.where(np.isfinite(theta).all(), theta, estimate.thetas[k])


def reconstruct_demos(
    scenes: Sequence[Problem], demos: Sequence[Demo], recorded: Array
) -> Reconstruction:
    """Fit every demo. Its own `theta` is kept only if it gives its path; recorded controls always are."""
    first_scene = scenes[0]
    starts, goals, initial_thetas = zip(
        *map(_compute_initial_estimate, scenes, demos, recorded), strict=True
    )
    estimate = Reconstruction(
        np.array(starts),
        np.array(goals),
        np.array([d.duration or s.policy.duration for s, d in zip(scenes, demos, strict=True)]),
        np.array(
            [
                np.zeros(first_scene.n_parameters) if theta is None else theta
                for theta in initial_thetas
            ]
        ),
    )
    if len(first_scene.policy.start) == 0:
        return estimate
    paths = _simulate_paths(scenes, estimate)
    if all(
        theta is not None and d.theta is theta and d.positions.shape == recorded.shape[1:]
        for d, theta in zip(demos, initial_thetas, strict=True)
    ):
        tolerance = EXACT_FIT_TOLERANCE / 3 * np.ptp(recorded, axis=1).mean(axis=0)
        if (np.abs(paths - recorded) <= tolerance).all():
            return estimate
    observations = Observations.from_demos(demos, recorded)

    misfits = np.empty(observations.counts.shape)

    def update_misfits(paths: Array, indices: Array | slice = slice(None)) -> Array:
        """Recompute the selected `misfits`, and return which demos exceed the tolerance."""
        with np.errstate(invalid="ignore", over="ignore"):
            misfits[indices] = observations[indices].compute_misfits(paths[:, None])[:, 0]
        tolerances = (EXACT_FIT_TOLERANCE * observations.coordinate_deviations) ** 2
        return np.asarray(~(misfits <= observations.counts * tolerances).all(axis=1))

    has_given_theta = np.array(
        [
            theta is not None and theta is d.theta
            for d, theta in zip(demos, initial_thetas, strict=True)
        ]
    )
    has_controls = np.array([demo.controls is not None for demo in demos]) & (
        first_scene.policy.goal is None
    )
    is_noisy = update_misfits(paths)
    needs_smoother = np.array([theta is None for theta in initial_thetas])
    if (is_refitted := has_given_theta & is_noisy).any():
        for k in np.flatnonzero(is_refitted).tolist():
            estimate.starts[k], estimate.goals[k], theta = scenes[k].policy.fit_demo(
                demos[k], estimate.starts[k], scenes[k].plant
            )
            needs_smoother[k] = theta is None
            estimate.thetas[k] = 0 if theta is None else theta
        has_given_theta = has_given_theta & ~is_refitted
        is_noisy = update_misfits(_simulate_paths(scenes, estimate))
    is_determined = observations.counts.min(axis=1) > first_scene.policy.n_bases + 3
    if (indices := np.flatnonzero(needs_smoother | (has_controls & is_noisy))).size:
        problems = _build_demo_problems(scenes, estimate)
        problems = [problems[k] for k in indices]
        thetas = estimate.thetas[indices]
        if is_large_robot(first_scene):
            smoothed = track_recordings(problems, observations[indices])
        else:
            smoothed = smooth_recordings(
                problems, thetas, has_controls[indices], observations[indices]
            )
        estimate.thetas[indices] = np.where(has_controls[indices, None], thetas, smoothed.thetas)
        is_determined[indices] = smoothed.is_determined
        if first_scene.policy.goal is None:
            estimate.starts[indices] = smoothed.paths[:, 0]
            estimate.goals[indices] = smoothed.paths[:, -1]
        is_noisy = update_misfits(smoothed.paths, indices)
        if supports_feedback_expansion(first_scene):
            _stabilize_thetas(
                scenes,
                estimate,
                indices[~has_controls[indices]],
                smoothed.paths[~has_controls[indices]],
            )
    is_latent = ~has_controls & ~has_given_theta & (is_noisy | ~is_determined)
    if not (is_noisy := is_noisy | is_latent).any():
        return estimate
    return estimate._replace(
        is_noisy=is_noisy, is_latent=is_latent, observations=observations, misfits=misfits
    )
