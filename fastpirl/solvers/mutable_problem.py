"""A private copy of a problem, whose args and obstacles a `Controller` updates in place."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from ..compiler.user_functions import (
    UserFunction,
    flatten_args,
    get_args_shape,
    get_function_name,
    to_bound_method,
    validate_args,
)
from ..core import validation
from ..core.arrays import Array
from ..core.fingerprints import NamedDependencies
from ..model.features.obstacles import ObstacleData, Obstacles
from ..model.policies.system import System
from ..model.problem import Problem

# Tracks are interpolated for this many ticks at a time.
TICKS_PER_BLOCK = 256
# The index of the policy among the parts of a problem. The features follow, then the constraints.
POLICY_INDEX = -1


class Updates(NamedTuple):
    args: dict[int, Any]  # by the index of a feature or a constraint, or POLICY_INDEX
    obstacles: Obstacles | None  # replaces the first `Obstacles`
    start_ticks: dict[int, int]


class _TrackWindow:
    """Writes the part of the obstacles' tracks that the horizon covers into the kernels' array."""

    def __init__(self, obstacles: Obstacles, tracks: Array, system: System) -> None:
        self._obstacles = obstacles
        self._tracks = tracks
        self._system = system
        self._block_index = -1

    def write_tracks(self, elapsed_ticks: int) -> None:
        block_index, offset = divmod(elapsed_ticks, TICKS_PER_BLOCK)
        n_steps = self._system.n_steps
        if block_index != self._block_index:
            steps = block_index * TICKS_PER_BLOCK + np.arange(TICKS_PER_BLOCK + n_steps)
            # A System's kernels work in absolute coordinates, so the origin is zero.
            self._block = self._obstacles.sample_tracks(steps * self._system.time_step, 0.0)
            self._block_index = block_index
        self._tracks[:] = self._block[:, offset : offset + n_steps]


class MutableProblem:
    """`problem` is the problem as it was compiled. Its kernels read the updates made since.

    `start_ticks` gives, by feature index, the tick at which the clock of `Obstacles` is zero.
    """

    def __init__(self, problem: Problem, start_ticks: dict[int, int] | None = None) -> None:
        self.problem = problem
        self._start_ticks = dict(start_ticks or {})
        self._system = cast(System, problem.policy)
        self._new_args: dict[int, Any] = {}
        self._new_obstacles: Obstacles | None = None
        self._dependencies = [NamedDependencies(function) for function in problem.code]
        simulator = problem.simulator
        builder = simulator.builder
        initial = builder.bind_stage(*simulator.motion.stages[0]).data.initial
        self.start_arrays = [initial[: len(self._system.start)]]
        self._args_arrays: dict[UserFunction, list[tuple[int, Array]]] = defaultdict(list)
        self._args_arrays[self._system.dynamics].append(
            (POLICY_INDEX, builder.bind_stage(*simulator.dynamics_stage).data.args)
        )
        self._obstacle_data: dict[int, ObstacleData] = {}
        self._windows: dict[int, _TrackWindow] = {}
        for index, (feature, columns) in enumerate(problem.feature_slices):
            for term in simulator.terms:
                if term.owner is not feature or not columns.start <= term.columns[0] < columns.stop:
                    continue
                data = builder.bind_stage(term.value_stage, term.data).data
                if isinstance(feature, Obstacles):
                    self._obstacle_data[index] = data
                    self._register_tracks(index, feature)
                for function in feature.functions:
                    self._args_arrays[function].append((index, data.args))
        self._parts = (*problem.features, *problem.constraints)
        for index, constraint in enumerate(problem.constraints):
            assert problem.constraint_model
            array = problem.constraint_model.blocks[index].args
            self._args_arrays[constraint.function].append((len(problem.features) + index, array))

    def get_updates(self) -> Updates:
        return Updates(dict(self._new_args), self._new_obstacles, dict(self._start_ticks))

    def apply_updates(self, updates: Updates) -> None:
        """Repeat the updates of another `MutableProblem` of the same problem."""
        self._new_args = dict(updates.args)
        for arrays in self._args_arrays.values():
            for index, array in arrays:
                array[:] = flatten_args(self._get_args(index))
        if updates.obstacles is not None:
            self.write_obstacles(updates.obstacles, 0)
        self._start_ticks = dict(updates.start_ticks)

    def _register_tracks(self, index: int, obstacles: Obstacles) -> None:
        self._start_ticks.setdefault(index, 0)
        if obstacles.times is not None:
            self._windows[index] = _TrackWindow(
                obstacles, self._obstacle_data[index].tracks, self._system
            )

    def _get_args(self, index: int) -> Any:
        part = self._system if index == POLICY_INDEX else self._parts[index]
        return self._new_args.get(index, part.args)

    def is_code_current(self) -> bool:
        """Whether the globals, closures and attributes that the functions read are unchanged."""
        return all(map(NamedDependencies.is_current, self._dependencies))

    def write_args(self, function: UserFunction, values: Any) -> None:
        if (arrays := self._args_arrays.get(to_bound_method(function))) is None:
            raise ValueError(
                f"args names {get_function_name(function)}, which is not one of the problem's functions"
            )
        values = validate_args(values)
        for index, array in arrays:
            old = self._get_args(index)
            new = old | values if isinstance(values, dict) and isinstance(old, dict) else values
            if get_args_shape(new) != get_args_shape(old):
                raise ValueError(
                    f"the args of {get_function_name(function)} must have the shape {get_args_shape(old)}, "
                    f"not {get_args_shape(new)}"
                )
            self._new_args[index] = new
            array[:] = flatten_args(new)

    def write_obstacles(self, obstacles: Obstacles, tick: int) -> bool:
        """Replace the first `Obstacles`. Return False, with no change, if that needs `rebuild`."""
        validation.validate_type("obstacles", obstacles, Obstacles)
        if (old := self.problem.obstacles) is None:
            raise ValueError(
                "obstacles= needs a problem with Obstacles to replace; add some, with a weight"
            )
        if obstacles.margin not in (None, old.margin):
            return False
        new = replace(obstacles.reorder_coordinates(self.problem.coordinates), margin=old.margin)
        new_data = new.build_kernel_data(self.problem.simulator.builder, 0)
        index = min(self._obstacle_data)
        target = self._obstacle_data[index]
        if (new_data.table.shape, new_data.tracks.shape) != (
            target.table.shape,
            target.tracks.shape,
        ):
            return False
        target.table[:] = new_data.table
        self._new_obstacles = new
        self._start_ticks[index] = tick
        self._register_tracks(index, new)
        return True

    def write_start(self, state: Array, tick: int) -> None:
        """Start the horizon at `state`, and at the time of `tick` on the obstacles' tracks."""
        for array in self.start_arrays:
            array[:] = state
        for index, window in self._windows.items():
            window.write_tracks(tick - self._start_ticks[index])

    def rebuild(
        self, state: Array, tick: int, obstacles: Obstacles | None = None
    ) -> "MutableProblem":
        """Build the problem again from `state`, with all updates and any new `obstacles`."""
        parts = [
            replace(part, args=self._new_args[index]) if index in self._new_args else part
            for index, part in enumerate(self._parts)
        ]
        features = parts[: len(self.problem.features)]
        start_ticks = dict(self._start_ticks)
        if obstacles is not None:
            start_ticks[min(self._obstacle_data)] = tick
        if (latest := obstacles or self._new_obstacles) is not None:
            old = features[min(self._obstacle_data)]
            features[min(self._obstacle_data)] = replace(
                latest.reorder_coordinates(self.problem.coordinates),
                margin=latest.margin or old.margin,
                names=old.names,
            )
        system = replace(self._system, start=state, args=self._get_args(POLICY_INDEX))
        problem = replace(
            self.problem, policy=system, features=features, constraints=parts[len(features) :]
        )
        return MutableProblem(problem, start_ticks)
