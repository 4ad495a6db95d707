"""Planning under a learned cost and path constraints, with collision checking."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from ..core import validation
from ..core.arrays import Array
from ..core.iteration import iterate_method, run_to_completion
from ..demos.orientations import OrientationTransform
from ..model.features.obstacles import Obstacles
from ..model.problem import Problem
from ..solvers.selection import select_solver
from ..solvers.solution import ForwardProblem, Solution
from ..solvers.whitened_cost import WhitenedCost
from .constraints import ConstrainedProblem, PathConstraints
from .request import MovementRequest

WEIGHT_INCREASE_FACTOR = 4.0
MAX_WEIGHT_INCREASES = 14
# Random SQP restarts for a path that collides only after the bounds or the speed limit are enforced.
N_COLLISION_RESTARTS = 6


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan(Solution):
    """The result of `Fit.plan`: a `Solution` that has been checked against the obstacles.

    Its `converged` is false if the path collides or violates a constraint.

    Attributes
    ----------
    algorithm : str
        That of the last solve, as in `Solution`, followed by "+slsqp" if sequential quadratic
        programming then moved the path to satisfy `bounds` or `max_speed`.
    clearance : float
        The minimum signed distance to an obstacle, between the steps too; infinite if there are none.
    n_raises : int
        How often the obstacle weight was raised, by a factor of at least 4, to clear the path.
    unmet : tuple of str
        The constraints that are violated, such as "max_speed" or "via[0]".
    weights : (F,)
        The weights used, after any increases. The other attributes are those of `Solution`.

    Examples
    --------
    >>> import fastpirl as fp
    >>> demos = fp.read_demos("data/reaches.csv")
    >>> fit = fp.learn(fp.Problem.from_demos(demos), demos)
    >>> plan = fit.plan([0, 0], [1, 0], obstacles=fp.read_obstacles("data/moved.csv"))
    >>> plan.clearance > 0
    True
    """

    clearance: float
    n_raises: int
    unmet: tuple[str, ...] = ()
    gauge: Array | None = field(default=None, repr=False)

    def _to_output_coordinates(self, path: Array) -> Array:
        return path if self.gauge is None else OrientationTransform(*self.gauge).to_user(path)

    def at_rate(self, rate: float) -> tuple[Array, Array, Array]:
        """Resample the plan at `rate` samples per second, with a continuous velocity.

        The curve is the quadratic B-spline whose control points are the path's points, so it stays in
        the convex hull of neighbouring points. That preserves the endpoints and their velocities, the
        bounds and the speed limit. A point moves by its acceleration × step² / 8.

        Returns
        -------
        times : (T,)
            From 0 to the first sample at or after the duration.
        positions, velocities : (T, D)
        """
        from scipy.interpolate import BSpline

        duration = self.times[-1]
        rate = validation.validate_positive("rate", rate)
        validation.validate_memory_size(
            "the samples", 8 * duration * rate * self.path.shape[1], "lower the rate"
        )
        times = np.arange(np.ceil(duration * rate - 1e-9) + 1) / rate
        # Linear extrapolation by one point makes the spline interpolate each end and its velocity.
        control_points = np.pad(self.path, ((1, 1), (0, 0)), "reflect", reflect_type="odd")
        knots = (np.arange(len(control_points) + 3) - 2.5) * duration / (len(self.path) - 1)
        spline = BSpline(knots, control_points, 2)
        positions, velocities = (spline(np.minimum(times, duration), order) for order in (0, 1))
        orientations = self.problem.orientations
        for columns in () if orientations is None else orientations.quaternion_columns:
            # Project each quaternion onto the unit sphere, and its velocity onto the tangent space.
            norms = np.linalg.norm(positions[:, columns], axis=1, keepdims=True)
            positions[:, columns] /= norms
            radial = (velocities[:, columns] * positions[:, columns]).sum(axis=1, keepdims=True)
            velocities[:, columns] = (
                velocities[:, columns] - radial * positions[:, columns]
            ) / norms
        return times, positions, velocities


class _Planner:
    def __init__(self, task: ForwardProblem, constraints: PathConstraints, thetas: Array) -> None:
        self.task = task
        self.constraints = constraints
        self.initial_thetas = thetas
        self.obstacle_slices = [
            (f, columns) for f, columns in task.problem.feature_slices if isinstance(f, Obstacles)
        ]
        self.is_calibrated = any(feature.is_calibrated for feature in task.problem.features)
        margins = [f.margin or task.problem.policy.scale / 20 for f, _ in self.obstacle_slices]
        self.target_clearance = self.is_calibrated * min(margins, default=0.0) / 2

    def compute_clearance(self, path: Array, times: Array) -> float:
        return min(
            (f.clearance(path[:, : f.n_coordinates], times) for f, _ in self.obstacle_slices),
            default=np.inf,
        )

    def find_colliding_waypoints(self) -> list[str]:
        """The names of the start, goal and via-points that lie inside an obstacle."""
        policy = self.task.problem.policy
        points: list[tuple[str, Array | None, float]] = [
            ("start", policy.start, 0.0),
            ("goal", policy.goal, policy.duration),
        ]
        points += [
            (name, value, float(coefficients @ policy.times))
            for name, coefficients, value in self.constraints.equalities
            if name.startswith("via")
        ]
        return [
            name
            for name, point, time in points
            if point is not None and self.compute_clearance(point[None], np.array([time])) <= 0
        ]

    def _enforce_inequalities(self, constrained: ConstrainedProblem, theta: Array) -> Array:
        """θ refined by SQP. An infeasible speed limit is dropped; infeasible bounds leave θ unchanged."""
        for with_speed in (True, False)[: 1 + (self.constraints.speed_gains is not None)]:
            names = {"bounds", "max_speed"} if with_speed else {"bounds"}
            if names.isdisjoint(constrained.find_violations(theta)):
                break
            if names.isdisjoint(
                constrained.find_violations(
                    refined := constrained.refine_with_sqp(theta, with_speed)
                )
            ):
                return refined
        return theta

    def _search_collision_free_theta(self, constrained: ConstrainedProblem, theta: Array) -> Array:
        whitened = constrained.whitened_cost
        times = self.task.problem.policy.times
        starts = constrained.project_onto_equalities(
            whitened.to_thetas(whitened.sample_starts(self.task.seed, 0, N_COLLISION_RESTARTS))
        )
        candidates = [theta, *(constrained.refine_with_sqp(start) for start in starts)]
        return min(
            candidates,
            key=lambda candidate: (
                len(constrained.find_violations(candidate)),
                self.compute_clearance(constrained.compute_path(candidate), times) <= 0,
                whitened.compute_theta_costs(candidate),
            ),
        )

    def solve_constrained_problem(self) -> tuple[dict[str, Any], dict[str, float]]:
        """The fields of a `Solution`, and the violation of each constraint that it does not meet."""
        task = self.task
        constrained = None
        if self.constraints.has_constraints:
            constrained = ConstrainedProblem(task.problem, task.column_weights, self.constraints)
            if self.constraints.equalities and not constrained.whitened_cost.is_quadratic:
                task = task._replace(
                    problem=constrained.build_penalized_problem(),
                    column_weights=np.append(1, task.column_weights),
                )
        thetas = (
            self.initial_thetas
            if constrained is None
            else constrained.project_onto_equalities(self.initial_thetas)
        )
        best = run_to_completion(
            iterate_method(select_solver("multistart", task.problem, {"theta": thetas}), task)
        )
        solution_fields = {field.name: getattr(best, field.name) for field in fields(best)}
        if constrained is None:
            if not best.state.get("violation") or best.problem.constraint_model is None:
                return solution_fields, {}
            violations = best.problem.constraint_model.find_main_violations(best.theta)
            return solution_fields, {label: distance for label, (distance, _) in violations.items()}
        projected = constrained.project_onto_equalities(best.theta)
        theta = self._enforce_inequalities(constrained, projected)
        times = task.problem.policy.times
        if theta is not projected and self.compute_clearance(
            constrained.compute_path(theta), times
        ) <= 0 < self.compute_clearance(constrained.compute_path(projected), times):
            theta = self._search_collision_free_theta(constrained, theta)
        if theta is not projected:
            solution_fields["algorithm"] += "+slsqp"
        solution_fields.update(
            problem=self.task.problem,
            weights=self.task.column_weights[:-1].copy(),
            state={},
            theta=theta,
            cost=float(constrained.whitened_cost.compute_theta_costs(theta)),
        )
        return solution_fields, constrained.find_violations(theta)

    def increase_obstacle_weights(self, theta: Array, cost: float) -> None:
        problem = self.task.problem
        weights = self.task.column_weights.copy()
        if self.is_calibrated:
            # The reference path has zero cost, so use the cost of a detour by one margin as the scale.
            cost = max(cost, WhitenedCost(problem, weights, 1).length_scale ** 2 / 50)
        for _, columns in self.obstacle_slices:
            feature_value = max(problem.feature_values(theta)[columns][0], 1e-3)
            weights[columns] = np.maximum(
                WEIGHT_INCREASE_FACTOR * weights[columns],
                0.1 * max(abs(cost), 1e-3) / feature_value,
            )
        self.task = self.task._replace(column_weights=weights)


def build_column_weights(problem: Problem, named_weights: dict[str, float]) -> Array:
    """The weights in column order, then 1 for the known cost. A feature with no learned weight gets 0."""
    return np.array([*(named_weights.get(name, 0.0) for name in problem.names), 1.0])


def plan_movement(
    request: MovementRequest,
    named_weights: dict[str, float],
    raise_weight: bool,
    seed: int,
    threads: int | None,
) -> Plan:
    problem = request.build_problem()
    constraints = request.build_constraints(
        problem, weights := build_column_weights(problem, named_weights)
    )
    if request.is_duration_adjustable and constraints.speed_gains is not None:
        # Slowing the whole movement keeps its shape.
        constrained = ConstrainedProblem(problem, weights, constraints._replace(equalities=()))
        if (
            peak_ratio := constrained.compute_peak_speed_ratio(constrained.whitened_cost.centre)
        ) > 1:
            request.duration *= peak_ratio
            constraints = request.build_constraints(problem := request.build_problem(), weights)
    planner = _Planner(
        ForwardProblem(problem, weights, seed, threads), constraints, request.initial_thetas
    )
    colliding_waypoints = planner.find_colliding_waypoints()
    clearance = -np.inf
    for n_raises in range(MAX_WEIGHT_INCREASES + 1):
        solution_fields, violations = planner.solve_constrained_problem()
        previous_clearance = clearance
        clearance = (
            planner.compute_clearance(problem.path(solution_fields["theta"]), problem.policy.times)
            if planner.obstacle_slices
            else np.inf
        )
        # After an increase, continue until the clearance reaches its target or grows by less than 20%.
        is_clear = clearance > 0 and (
            n_raises == 0
            or clearance >= planner.target_clearance
            or clearance < 1.2 * previous_clearance
        )
        if is_clear or colliding_waypoints or not raise_weight or n_raises == MAX_WEIGHT_INCREASES:
            break
        planner.increase_obstacle_weights(solution_fields["theta"], solution_fields["cost"])
    failures = [
        f"The plan cannot meet {name}: the violation is {violation:.3g}."
        for name, violation in violations.items()
    ]
    if clearance <= 0:
        cause = (
            f"The {colliding_waypoints[0]} lies inside an obstacle."
            if colliding_waypoints
            else "No clear path was found."
        )
        failures.append(f"The path collides, to a depth of {-clearance:.3g}. {cause}")
    if failures:
        solution_fields.update(converged=False, message=" ".join(failures))
    elif n_raises:
        solution_fields["message"] += " The obstacle weight was raised to clear the path."
    transform = None if problem.orientations is None else np.array(request.orientation_transform)
    return Plan(
        **solution_fields,
        clearance=clearance,
        n_raises=n_raises,
        unmet=tuple(violations),
        gauge=transform,
    )
