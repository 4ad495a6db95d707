"""The arguments of `Fit.plan` and `Fit.draw`, converted to a problem and constraints in model coordinates."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from ..demos.orientations import OrientationTransform
from ..estimators.tasks import FittedDemos
from ..model.features.obstacles import Obstacles
from ..model.features.reference_deviation import ReferenceDeviation
from ..model.policies.system import System
from ..model.problem import Problem
from ..solvers.whitened_cost import WhitenedCost
from .constraints import EqualityConstraint, PathConstraints

N_NEAREST_DEMOS = 4
Bounds = Sequence[ArrayLike | None] | Array  # (lower, upper)


class MovementRequest:
    """A validated request for one movement.

    `duration=None` means the duration of `scene` if `is_own_scene`, and else one estimated from the demos.
    """

    def __init__(
        self,
        scene: Problem,
        demos: FittedDemos,
        start: ArrayLike | None,
        goal: ArrayLike | None,
        *,
        duration: float | None,
        start_time: float,
        is_own_scene: bool = False,
        start_velocity: ArrayLike | None = None,
        goal_velocity: ArrayLike | None = None,
        via: Sequence[tuple[float, ArrayLike]] | None = None,
        bounds: Bounds | None = None,
        max_speed: ArrayLike | None = None,
    ) -> None:
        policy = scene.policy
        orientations = scene.orientations
        n_coordinates = len(policy.start)
        self.scene = scene
        self.start = validation.validate_array(
            "start", policy.start if start is None else start, n_coordinates
        )
        self.goal = policy.replace_boundary_conditions(self.start, goal, policy.duration).goal
        self.orientation_transform = OrientationTransform(
            np.ones(n_coordinates), np.zeros(n_coordinates)
        )
        if orientations is not None:
            start = orientations.validate_point("start", self.start)
            self.orientation_transform, self.goal = orientations.align_endpoints(
                start, orientations.validate_point("goal", self.goal)
            )
            self.start = self.orientation_transform.to_model(start)
        self.start_time = float(validation.validate_array("start_time", [start_time], 1)[0])
        self.boundary_velocities = {
            name: self.orientation_transform.signs
            * validation.validate_broadcast(name, value, n_coordinates)
            for name, value in (
                ("start_velocity", start_velocity),
                ("goal_velocity", goal_velocity),
            )
            if value is not None
        }
        self.via = validation.validate_type(
            "via", () if via is None else via, list | tuple, "a list of (time, point)"
        )
        self.bounds = self._validate_bounds(bounds)
        self.speed_gains = self._compute_speed_gains(max_speed)
        if self.bounds is not None and isinstance(policy, System):
            state_bounds = validation.validate_bounds(policy.state_bounds, n_coordinates)
            box = (
                np.maximum(self.bounds[0], state_bounds[0]),
                np.minimum(self.bounds[1], state_bounds[1]),
            )
            self.scene = replace(scene, policy=replace(policy, state_bounds=box))
            self.bounds = None
        if self.boundary_velocities or self.via or self.bounds is not None or max_speed is not None:
            scene.refuse_constraints("a plan with velocities, via, bounds or max_speed")
            if not scene.simulator.motion.is_affine:
                raise ValueError(
                    "velocities, via and max_speed need a DMP, and so do bounds with a plant; "
                    "give a System a start and constraints"
                )
        # The end velocities that default to zero because the demos are at rest there.
        self.zero_velocity_names: list[str] = []
        self.features = list(scene.features)
        self.reference_deviation = None
        for k, feature in enumerate(scene.features):
            if isinstance(feature, ReferenceDeviation):
                self.features[k] = self.reference_deviation = self._adapt_reference_to_start(
                    feature
                )
        distances = np.linalg.norm((demos.starts - self.start) / scene.relative_scales, axis=1)
        if self.goal is not None:
            goal_offsets = (demos.goals - self.goal) / scene.relative_scales
            distances = np.hypot(distances, np.linalg.norm(goal_offsets, axis=1))
        nearest = np.argsort(distances, kind="stable")[:N_NEAREST_DEMOS]
        self.initial_thetas = demos.thetas[nearest]
        self.is_duration_adjustable = duration is None and not self.via
        if duration is None and is_own_scene:
            duration = policy.duration
        elif duration is None:
            duration = (
                self.reference_deviation.estimate_duration(self.start, self.goal)
                if self.reference_deviation
                else demos.durations[nearest[0]]
            )
        self.duration = validation.validate_positive("duration", duration)

    def _adapt_reference_to_start(self, reference: ReferenceDeviation) -> ReferenceDeviation:
        velocity = self.boundary_velocities.get("start_velocity")
        if reference.is_at_rest[0] and velocity is not None and velocity.any():
            reference = reference.trim_to_matching_phase(
                self.scene.policy.replace_boundary_conditions(self.start, self.goal, 1.0), velocity
            )
        for name, is_at_rest in zip(
            ("start_velocity", "goal_velocity"), reference.is_at_rest, strict=True
        ):
            if is_at_rest and name not in self.boundary_velocities:
                self.boundary_velocities[name] = np.zeros(len(self.start))
                self.zero_velocity_names.append(name)
        return reference

    def _validate_bounds(self, bounds: Bounds | None) -> Array | None:
        if bounds is None:
            return None
        box = validation.validate_bounds(bounds, len(self.start))
        orientations = self.scene.orientations
        if orientations is not None and (np.abs(box[:, orientations.quaternion_columns]) < 1).any():
            raise ValueError(
                f"a quaternion has no bounds; give −inf and inf in its columns, got {box.tolist()}"
            )
        if orientations is not None:
            box[:, orientations.quaternion_columns] = [[[-np.inf]], [[np.inf]]]
        return np.asarray(box - self.orientation_transform.angle_offsets)

    def _compute_speed_gains(self, max_speed: ArrayLike | None) -> Array | None:
        if max_speed is None:
            return None
        limits = validation.validate_broadcast(
            "max_speed", max_speed, len(self.start), finite=False
        )
        if not (limits > 0).all():
            raise ValueError(f"max_speed must be positive, not {max_speed!r}")
        gains = np.diag(1 / limits) if np.ndim(max_speed) else self.scene.is_position[None] / limits
        return gains[gains.any(axis=1)] if gains.any() else None

    def validate_obstacle_times(self) -> None:
        if any(
            isinstance(f, Obstacles) and f.is_outside_interval(self.start_time, self.duration)
            for f in self.features
        ):
            raise ValueError(
                f"the obstacles' times do not overlap a movement that begins at {self.start_time:g}; "
                "give start_time on the same clock as the obstacles' times"
            )

    def build_problem(self) -> Problem:
        """The problem for this movement, with obstacle times relative to `start_time`."""
        features = [
            feature.restrict_to_interval(self.start_time, self.duration)
            for feature in self.features
        ]
        return self.scene.between(self.start, self.goal, duration=self.duration, features=features)

    def _build_via_constraint(
        self, problem: Problem, index: int, via_point: tuple[float, ArrayLike], weights: Array
    ) -> EqualityConstraint:
        name = f"via[{index}]"
        policy = problem.policy
        orientations = problem.orientations
        if not isinstance(via_point, list | tuple) or len(via_point) != 2:
            raise ValueError(f"{name} must be (time, point), not {via_point!r}")
        time = float(validation.validate_array(f"{name}'s time", [via_point[0]], 1)[0])
        if not -1e-9 <= (phase := (time - self.start_time) / self.duration) <= 1 + 1e-9:
            raise ValueError(
                f"{name} is at time {time:g}, but the movement runs from {self.start_time:g} to "
                f"{self.start_time + self.duration:g}; change duration or start_time"
            )
        coefficients = np.maximum(
            1 - np.abs(np.arange(policy.n_steps + 1) - np.clip(phase, 0, 1) * policy.n_steps), 0
        )
        point = validation.validate_array(f"{name}'s point", via_point[1], len(self.start))
        if orientations is not None:
            nominal_path = problem.path(WhitenedCost(problem, weights, 1).centre)
            point = orientations.find_nearest_equivalent(
                orientations.validate_point(f"{name}'s point", point), coefficients @ nominal_path
            )
        return EqualityConstraint(name, coefficients, point)

    def build_constraints(self, problem: Problem, weights: Array) -> PathConstraints:
        """The path constraints. An end velocity is the finite difference over the first or last step."""
        equalities = []
        policy = problem.policy
        for name, velocity in self.boundary_velocities.items():
            coefficients = np.zeros(policy.n_steps + 1)
            step_index = 0 if name == "start_velocity" else policy.n_steps - 1
            coefficients[step_index : step_index + 2] = -1 / policy.time_step, 1 / policy.time_step
            equalities.append(EqualityConstraint(name, coefficients, velocity))
        equalities += [
            self._build_via_constraint(problem, index, via_point, weights)
            for index, via_point in enumerate(self.via)
        ]
        return PathConstraints(tuple(equalities), self.bounds, self.speed_gains)

    def to_user_coordinates(self, paths: Array) -> Array:
        """`paths` (..., D) with unit quaternions, in the user's quaternion signs and angle offsets."""
        orientations = self.scene.orientations
        return (
            paths
            if orientations is None
            else self.orientation_transform.to_user(orientations.normalize_quaternions(paths))
        )
