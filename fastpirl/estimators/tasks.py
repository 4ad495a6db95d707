"""Demos, fitted by the policy and grouped by the scene, start, goal and duration that they share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from ..core import validation
from ..core.arrays import Array
from ..model.features.feature import Feature
from ..model.features.reference_deviation import ReferenceDeviation
from ..model.problem import Problem
from .observations import Observations


class Task(NamedTuple):
    """Demos that share one partition function."""

    problem: Problem
    thetas: Array  # (n, P)
    columns: Array  # (n, F + 1)
    demo_indices: Array  # (n,): their indices among all the demos


class ResidualStatistics(NamedTuple):
    """Each column's RMS."""

    residuals: Array
    jitters: Array
    coordinate_deviations: Array


@dataclass(frozen=True, eq=False)
class FittedDemos(validation.Frozen):
    """n demos as the policy reproduces them, and as they were recorded.

    Attributes
    ----------
    starts, goals : (n, D)
    durations : (n,)
    thetas : (n, P)
    recorded : (n, n_steps + 1, D)
        The recordings, interpolated to the policy's steps; NaN in a column that was not observed.

    Each of the others is None where it does not apply.

    scenes : tuple of Problem, scene_indices : (n,)
        The distinct problems, and the index of each demo's.
    start_times : (n,)
        Relative to the time origin of the moving obstacles.
    groups : (n,)
        The group labels, encoded as integers.
    subset_indices : (n,)
        The demos' indices in the list that was given, if some were left out.
    n_dropouts : (n,)
    is_noisy, is_latent : (n,)
        Whether the recording differs from the policy's path, and whether θ is inferred from it.
    is_segment : (n,)
    observations : Observations
    misfits : (n, D)
        The sums of squared residuals of the paths that `thetas` give.
    """

    names: tuple[str, ...]
    starts: Array
    goals: Array
    durations: Array
    thetas: Array
    recorded: Array
    scenes: tuple[Problem, ...] | None = None
    scene_indices: Array | None = None
    start_times: Array | None = None
    groups: Array | None = None
    subset_indices: Array | None = None
    n_dropouts: Array | None = None
    is_noisy: Array | None = None
    is_latent: Array | None = None
    observations: Observations | None = None
    misfits: Array | None = None
    is_segment: Array | None = None

    def __len__(self) -> int:
        return len(self.thetas)

    @property
    def input_indices(self) -> Array:
        """(n,): each demo's index in the list that was given."""
        return np.arange(len(self)) if self.subset_indices is None else self.subset_indices

    def compute_residual_statistics(self, mask: Array) -> ResidualStatistics:
        """The statistics of the demos where `mask` is true; NaN in a column that none observes."""
        observations = (self.observations or Observations.from_exact_paths(self.recorded))[mask]
        counts = np.where(observations.counts.any(axis=0), observations.counts.sum(axis=0), np.nan)
        misfits = 0 * observations.counts if self.misfits is None else self.misfits[mask]
        residuals, jitters = np.sqrt(
            [misfits.sum(axis=0), observations.jitters.sum(axis=0)] / counts
        )
        return ResidualStatistics(residuals, jitters, observations.coordinate_deviations)

    def select_subset(self, indices: Array) -> FittedDemos:
        """The demos at `indices`."""
        arrays = {
            f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("names", "scenes")
        }
        subsets: Any = {name: value[indices] for name, value in arrays.items() if value is not None}
        names = tuple(self.names[k] for k in indices)
        return replace(
            self, **subsets | {"names": names, "subset_indices": self.input_indices[indices]}
        )

    def replace_reference(self, reference_deviation: ReferenceDeviation | None) -> FittedDemos:
        """With `Problem.replace_reference` applied to each scene."""
        if self.scenes is None:
            return self
        return replace(
            self,
            scenes=tuple(scene.replace_reference(reference_deviation) for scene in self.scenes),
        )

    def get_scene(self, problem: Problem, index: int) -> Problem:
        return (
            problem
            if self.scenes is None or self.scene_indices is None
            else self.scenes[self.scene_indices[index]]
        )

    def _build_held_out_features(self, problem: Problem, index: int) -> list[Feature]:
        endpoints = np.concatenate([self.starts[index], self.goals[index]])
        return [
            f.exclude_demo(self.thetas[index], endpoints)
            for f in self.get_scene(problem, index).features
        ]

    def build_demo_problem(
        self, problem: Problem, index: int, features: Sequence[Feature] | None = None
    ) -> Problem:
        """A demo's own problem, with the demo left out of any feature that is built from the demos."""
        features = self._build_held_out_features(problem, index) if features is None else features
        if self.start_times is not None:
            features = [
                f.restrict_to_interval(self.start_times[index], self.durations[index])
                for f in features
            ]
        scene = self.get_scene(problem, index)
        start = self.starts[index]
        duration = self.durations[index]
        policy: Any = scene.policy
        goal: Any = None if policy.goal is None else self.goals[index]
        has_same_ends = np.array_equal(start, policy.start) and np.array_equal(goal, policy.goal)
        if has_same_ends and duration == policy.duration and tuple(features) == scene.features:
            return scene.rebuild_if_stale()
        return scene.between(start, goal, duration=duration, features=features)

    def build_tasks(self, problem: Problem) -> list[Task]:
        """In an order that does not depend on the order of the demos."""
        endpoints = np.hstack([self.starts, self.goals])
        relative_endpoints = self.starts - problem.policy.start
        if problem.policy.goal is not None:
            scales = problem.policy.scale * problem.relative_scales
            relative_endpoints = (endpoints - np.tile(problem.policy.start, 2)) / np.tile(scales, 2)
        start_times = np.zeros(len(self)) if self.start_times is None else self.start_times
        keys = np.column_stack(
            [relative_endpoints.round(6), np.log(self.durations).round(9), start_times]
        )
        groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for i in np.lexsort(np.hstack([keys, self.thetas]).T[::-1]):
            features = tuple(self._build_held_out_features(problem, i))
            groups[(*keys[i], self.get_scene(problem, i), features)].append(i)
        tasks = []
        for key, demo_indices in groups.items():
            task_problem = self.build_demo_problem(problem, demo_indices[0], key[-1])
            columns = task_problem.simulator.compute_columns(self.thetas[demo_indices])
            if not np.isfinite(columns).all():
                index = demo_indices[np.isfinite(columns).all(axis=1).argmin()]
                reason = task_problem.describe_invalid_cost(self.thetas[index])
                raise ValueError(f"on demo {self.names[index]}, {reason}")
            tasks.append(
                Task(task_problem, self.thetas[demo_indices], columns, np.array(demo_indices))
            )
        return tasks
