"""The result of a forward solve."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from ..compiler.discretization import MAX_SUBSTEPS
from ..compiler.discretization_check import check_discretization
from ..core import validation
from ..core.arrays import Array
from ..core.iteration import Method, TerminationStatus
from ..core.results import Result
from ..demos.demo import Demo
from ..model.policies.system import System
from ..model.problem import Problem
from .ddp import SecondOrderOptimizer, supports_second_order


@dataclass(frozen=True, eq=False, kw_only=True)
class Solution(Result):
    """The result of `solve`: the best parameters found, with their path.

    Attributes
    ----------
    theta : (P,)
    cost : float
        Noise-free, and equal to `problem.cost(theta, weights)`.
    problem : Problem
        The one that was solved. If the default integrator's substeps were too few for this path, it is
        a copy with more.
    weights : (F,)
    n_rollouts, n_invalid : int
        The number of rollouts, and of those with a non-finite cost, which were given no weight.
    algorithm : str
        What ran: "ddp", "newton", "lbfgs", "closed_form" (a quadratic cost), "pi2", "mppi", "cem",
        "multistart/ddp", "multistart/newton" or "multistart/lbfgs". The last three end in "+lbfgs" or
        "+evolution_strategy" if that refined the result. None if loaded from a file that lacks it.
    converged : bool
    message : str
        How the run ended, and what to do next.
    finished : bool
        Whether this is the run's last iteration.
    history : mapping
        Arrays by name, such as "cost" and "n_rollouts", with a row for each iteration.

    Examples
    --------
    >>> import fastpirl as fp
    >>> best = fp.solve(*fp.paper_problem())
    >>> best.theta.shape, best.path.shape, best.states.shape, best.controls.shape
    ((20,), (101, 2), (101, 4), (100, 2))
    """

    problem: Problem = field(repr=False)
    weights: Array = field(repr=False)
    theta: Array = field(repr=False)
    cost: float
    n_rollouts: int
    n_invalid: int = 0

    @cached_property
    def _trace(self) -> Array:
        simulator = self.problem.simulator
        trace = simulator.compute_traces(self.theta[None])[0, : self.problem.policy.n_steps + 1]
        trace[:, : len(simulator.origin)] += simulator.origin
        if (orientations := self.problem.orientations) is not None:
            trace[:, : len(simulator.origin)] = self._to_output_coordinates(
                orientations.normalize_quaternions(trace[:, : len(simulator.origin)])
            )
        trace.flags.writeable = False
        return trace

    def _to_output_coordinates(self, path: Array) -> Array:
        return path

    def __getstate__(self) -> dict[str, Any]:
        # Another process may hold other values in the globals that users' functions read.
        return super().__getstate__() | ({"_trace": self._trace} if self.problem.code else {})

    @property
    def times(self) -> Array:
        """(n_steps + 1,): the time of each point of the path, from 0 to the duration."""
        return self.problem.policy.times

    @property
    def path(self) -> Array:
        """(n_steps + 1, D): a DMP's positions, or a System's states."""
        return self._trace[:, : len(self.problem.policy.start)]

    @property
    def states(self) -> Array:
        """(n_steps + 1, ·): the x that user functions see; for a DMP, position and velocity."""
        return self._trace[:, : self.problem.simulator.motion.n_states]

    @property
    def controls(self) -> Array:
        """(n_steps, ·): the u that user functions see; for a DMP, the acceleration."""
        motion = self.problem.simulator.motion
        return self._trace[:-1, motion.n_states : motion.n_states + motion.n_inputs]

    @cached_property
    def gains(self) -> Array | None:
        """(n_steps, U, n_states): near the path, u = controls[i] + gains[i] @ (x − states[i]).

        A control at its bound has no gain. None unless each step of a `System` has its own control.
        """
        if not (self.problem.policy.has_step_controls and supports_second_order(self.problem)):
            return None
        optimizer = SecondOrderOptimizer(self.problem, np.append(self.weights, 1))
        return optimizer.compute_feedback_gains(self.theta, self.state.get("duals"))

    @cached_property
    def max_violation(self) -> float:
        """The largest distance of a constraint or a bounded state from its bounds, in its own units."""
        if (constraints := self.problem.constraint_model) is None:
            return 0.0
        return max(constraints.compute_violations(self.theta).values())[0]

    def shifted(self, n_steps: int = 1) -> Array:
        """A System's controls from step `n_steps` on, with the last one held.

        Returns
        -------
        (P,) array
            Their parameters, as a warm start for receding-horizon control.
        """
        return self.problem.policy.shift_parameters(
            self.theta, validation.validate_integer("n_steps", n_steps, 0)
        )

    def as_demo(self) -> Demo:
        """The path as a `Demo`, with its times, goal and θ."""
        samples = self.path if self.path.size else np.vstack([self.controls, self.controls[-1]])
        return Demo(samples, self.times, goal=self.problem.policy.goal, theta=self.theta)


class ForwardProblem(NamedTuple):
    problem: Problem
    column_weights: Array  # (F + 1,): the weights, then 1 for the known cost
    seed: int = 0
    threads: int | None = None

    def build_solution(self, *, algorithm: str, **fields: Any) -> Solution:
        weights = self.column_weights[:-1].copy()
        return Solution(problem=self.problem, weights=weights, algorithm=algorithm, **fields)

    def check_discretization(self, theta: Array, message: str) -> TerminationStatus:
        """Converged with `message`, unless θ's path or cost differs on a finer time grid."""
        return check_discretization(self.problem.simulator, theta, self.column_weights, message)

    def describe_infeasibility(self, theta: Array) -> TerminationStatus:
        assert self.problem.constraint_model
        violations = self.problem.constraint_model.describe_violations(theta)
        return TerminationStatus(
            False,
            f"The constraints are not satisfied: {violations}. Relax them, or pass another initial guess.",
        )

    @property
    def has_automatic_substeps(self) -> bool:
        return (
            isinstance(self.problem.policy, System)
            and self.problem.simulator.motion.substeps is None
        )

    def refine_time_grid(self) -> "ForwardProblem | None":
        """The task with more substeps for its System, or None at the limit."""
        resolution = self.problem.simulator.resolution
        if resolution.substeps >= MAX_SUBSTEPS:
            return None
        substeps = min(resolution.suggested_substeps, MAX_SUBSTEPS)
        policy = replace(cast(System, self.problem.policy), substeps=substeps)
        return self._replace(problem=replace(self.problem, policy=policy))

    def resume_from(self, last: Solution | None) -> "ForwardProblem":
        """The task with the substeps of `last`, if `refine_time_grid` has raised them."""
        if last is None or not self.has_automatic_substeps:
            return self
        substeps = cast(System, last.problem.policy).substeps
        policy = replace(cast(System, self.problem.policy), substeps=substeps)
        return self._replace(problem=replace(self.problem, policy=policy)) if substeps else self


class Solver(Method[ForwardProblem, Solution]):
    """The options of a method of `solve`."""


def build_nonfinite_cost_error(problem: Problem, theta: Array) -> ValueError:
    return ValueError(
        f"no rollout has a finite cost: {problem.describe_invalid_cost(theta)}. If other parameters "
        "avoid that, pass them as theta, or give a sampling method a larger noise"
    )


def compute_validated_cost(task: ForwardProblem, theta: Array) -> float:
    """The exact cost. Raise if the dynamics give a non-finite state, even one that no feature reads."""
    simulator = task.problem.simulator
    cost, trace = simulator.compute_cost_and_trace(theta, task.column_weights)
    if (
        simulator.code
        and not np.isfinite(trace[: simulator.model.n_steps + 1, : len(simulator.origin)]).all()
    ):
        raise ValueError(task.problem.describe_invalid_cost(theta))
    return cost
