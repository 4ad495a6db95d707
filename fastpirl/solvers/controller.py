"""A receding-horizon controller."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from ..compiler.step_error import StepErrorMonitor
from ..compiler.user_functions import UserFunction
from ..core import validation
from ..core.arrays import Array
from ..core.iteration import iterate_method, run_to_completion
from ..model.features.obstacles import Obstacles
from ..model.policies.system import System
from ..model.problem import Problem
from .ddp import find_second_order_limitation, supports_second_order
from .feedback import PlanFeedback
from .mutable_problem import MutableProblem
from .replanners import Replanner, ReplannerState, SecondOrderReplanner, build_replanner
from .selection import select_solver
from .solution import ForwardProblem, build_nonfinite_cost_error

# L-BFGS is excluded: it would have to rebuild its curvature estimate in every tick.
SECOND_ORDER_METHODS = ("multistart", "ddp")
METHODS = (*SECOND_ORDER_METHODS, "mppi", "cem", "pi2")
# The defaults for replanning that differ from those of `solve`. PI² does better with many small batches.
REPLAN_DEFAULTS: dict[str, dict[str, int]] = {
    "multistart": {"max_iter": 3},
    "ddp": {"max_iter": 3},
    "pi2": {"n_samples": 64},
}
# With constraints, a tick iterates until they hold, up to this limit.
MAX_CONSTRAINED_ITERATIONS = 200
# The other attributes of a Controller hold addresses, and are built again from these.
PICKLED_ATTRIBUTES = ("_initial_solver", "_solver", "_task", "_step_count", "_last_state", "cost")


class Controller:
    """A receding-horizon controller: each `step` replans from a new state, and gives the first control.

    The first step is a full `solve`. Later ones start from the last plan, shifted by one step, in
    preallocated memory. A function's `t` counts from the start of the horizon, so pass a clock in `args`.
    Moving obstacles advance by one time step in each tick. The problem is built again if a value that
    its functions read has changed, or if the default integrator needs more substeps. A pickled or
    deep-copied controller continues with the same controls.

    Parameters
    ----------
    problem : Problem
        Of a `System`, whose duration is the horizon and whose time step is the tick.
    weights : (F,) or dict
    method : {"multistart", "ddp", "mppi", "cem", "pi2"}, default "multistart"
        "multistart" and "ddp" both replan by DDP, or by Newton's method for bases. They differ in the
        first step, which "ddp" solves once, with no search. Only they accept constraints.
    max_iter : int, optional
        Iterations in each tick: at most 3 of DDP (200 with constraints), 1 of MPPI or the
        cross-entropy method, and 100 of PI², with 64 samples each.
    seed : int, default 0
    threads : int, optional
    **options
        The method's other options, as in `solve`. With no `noise`, its level adapts from tick to tick,
        and feedback moves the last plan to the new state before sampling.

    Attributes
    ----------
    theta : (P,)
        The latest plan.
    cost : float
        Its cost or, for a sampling method, the lowest cost among the samples.
    max_violation : float
        That of the latest plan, as in `Solution`. If a tick cannot satisfy the constraints, as after a
        disturbance, `step` warns with their names and returns the control of the closest plan.

    Examples
    --------
    >>> import fastpirl as fp
    >>> def cart(t, x, u, args):
    ...     return x[1], u[0]
    >>> def errors(t, x, u, args):
    ...     return (x[0] - args[0]) ** 2, x[1] ** 2
    >>> system = fp.System(cart, [0, 0], n_controls=1, duration=1, n_steps=20)
    >>> controller = fp.Controller(fp.Problem(system, fp.Features(errors, args=[0])), [10, 1])
    >>> position = speed = 0
    >>> for tick in range(100):
    ...     (force,) = controller.step([position, speed], args={errors: [2.0]})
    ...     position, speed = position + 0.05 * speed, speed + 0.05 * force
    >>> print(round(position, 2))
    2.0
    """

    def __init__(
        self,
        problem: Problem,
        weights: ArrayLike | Mapping[str, float],
        *,
        method: str = "multistart",
        max_iter: int | None = None,
        seed: int = 0,
        threads: int | None = None,
        **options: Any,
    ) -> None:
        problem = validation.validate_type("problem", problem, Problem).rebuild_if_stale()
        validation.validate_type("a Controller's policy", problem.policy, System, "a System")
        validation.validate_choice("a Controller's method", method, METHODS)
        if method in SECOND_ORDER_METHODS and (limitation := find_second_order_limitation(problem)):
            raise ValueError(f'in a Controller, method="{method}" {limitation}; use method="mppi"')
        self._initial_solver = select_solver(method, problem, options)
        replan_options = REPLAN_DEFAULTS.get(method, {"max_iter": 1}) | options
        if problem.constraint_model is not None:
            replan_options["max_iter"] = MAX_CONSTRAINED_ITERATIONS
        if max_iter is not None:
            replan_options["max_iter"] = max_iter
        self._solver = select_solver(method, problem, replan_options)
        self._task = ForwardProblem(
            problem,
            problem.build_column_weights(weights),
            validation.validate_seed(seed),
            validation.validate_threads(threads),
        )
        self._replanner: Replanner | None = None
        self._last_state = problem.policy.start
        self._step_count = 0
        self.cost = math.nan
        self._bind_problem(MutableProblem(replace(problem)))

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in PICKLED_ATTRIBUTES}
        state["updates"] = self._mutable.get_updates()
        if self._replanner is not None:
            state["plan"] = self._replanner.theta, self._replanner.get_state()
        if self._monitor is not None:
            state["monitor"] = self._monitor.memo
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in PICKLED_ATTRIBUTES})
        self._replanner = None
        self._bind_problem(MutableProblem(replace(self._task.problem)))
        if "plan" in state:
            self._start_replanner(*state["plan"])
        if self._monitor is not None:
            self._monitor.memo = state["monitor"]
        self._mutable.apply_updates(state["updates"])

    @property
    def theta(self) -> Array:
        """(P,): the latest plan."""
        if self._replanner is None:
            raise RuntimeError("theta is undefined before the first call of step")
        return np.array(self._replanner.theta)

    @property
    def max_violation(self) -> float:
        """The largest distance of a constraint or a bounded state from its bounds, in the latest plan."""
        constraints = self._task.problem.constraint_model
        return max(constraints.compute_violations(self.theta).values())[0] if constraints else 0.0

    def _bind_problem(self, mutable: MutableProblem) -> None:
        self._mutable = mutable
        self._monitor: StepErrorMonitor | None = None
        self._feedback: PlanFeedback | None = None
        self._task = self._task._replace(problem=mutable.problem)
        policy = cast(System, mutable.problem.policy)
        self._first_step_basis = policy.band[0][0, : policy.band[1][0, 1]]
        self._bounds = policy.bounds
        self._error_context = mutable.problem.simulator.attribute_user_errors()

    def _advance_plan(self, theta: Array, state: Array) -> None:
        """Turn the last tick's plan into the warm start from `state`, in place."""
        policy = cast(System, self._task.problem.policy)
        controls = policy.compute_outputs(theta)
        if self._feedback is not None:
            self._feedback.compute_gains(self._last_state, controls)
        # Holding the last control would integrate a sampling method's errors, so it appends zero.
        last = controls[-1] if self._solver.name in SECOND_ORDER_METHODS else 0.0
        controls[:-1] = controls[1:]
        controls[-1] = last
        if self._feedback is not None:
            self._feedback.correct_plan(state, controls)
        theta[:] = policy.fit_parameters(controls)

    def _start_replanner(self, theta: Array, state: ReplannerState | None = None) -> Replanner:
        problem = self._task.problem
        self._replanner = build_replanner(self._task, self._solver, theta, state)
        if self._solver.name in SECOND_ORDER_METHODS:
            self._mutable.start_arrays.append(problem.step_structure.initial_state)
        elif getattr(self._solver, "noise", None) is None and supports_second_order(problem):
            self._feedback = PlanFeedback(self._task)
        if problem.simulator.motion.substeps is None:
            self._monitor = StepErrorMonitor(problem.simulator, problem.discretization.trial_scale)
        return self._replanner

    def _update_problem(self, state: Array, obstacles: Obstacles | None) -> MutableProblem | None:
        """Write any new obstacles in place. Return a rebuilt problem if this tick needs one."""
        mutable = self._mutable
        if obstacles is not None and not mutable.write_obstacles(obstacles, self._step_count):
            return mutable.rebuild(state, self._step_count, obstacles)
        if self._replanner is None or not mutable.is_code_current():
            return mutable.rebuild(state, self._step_count)
        if self._monitor is not None and not self._monitor.is_accurate(state):
            rebuilt = mutable.rebuild(state, self._step_count)
            substeps = mutable.problem.simulator.resolution.substeps
            if rebuilt.problem.simulator.resolution.substeps > substeps:
                return rebuilt
            self._monitor.accept_errors()
        return None

    def step(
        self,
        state: ArrayLike,
        *,
        args: Mapping[UserFunction, Any] | None = None,
        obstacles: Obstacles | None = None,
    ) -> Array:
        """Plan from `state` (n_states,).

        Parameters
        ----------
        state : (n_states,)
        args : dict, optional
            New args, by function, which persist. Of named args, a subset may be given.
        obstacles : Obstacles, optional
            Replaces the problem's from now on. Any `times` count from this tick. A different number
            of obstacles or margin rebuilds the problem.

        Returns
        -------
        (U,)
            The control to hold until the next step, within its bounds.
        """
        state = validation.validate_array("state", state, len(self._mutable.start_arrays[0]))
        if args is not None:
            for function, values in validation.validate_type(
                "args", args, Mapping, "a dict by function"
            ).items():
                self._mutable.write_args(function, values)
        rebuilt = self._update_problem(state, obstacles)
        replanner = self._replanner
        is_first_tick = replanner is None
        if rebuilt is not None:
            self._bind_problem(rebuilt)
        if replanner is None:
            replanner = self._start_replanner(
                run_to_completion(iterate_method(self._initial_solver, self._task)).theta
            )
        elif rebuilt is not None:
            replanner = self._start_replanner(replanner.theta)
        self._mutable.write_start(state, self._step_count)
        with self._error_context:
            if not is_first_tick:
                self._advance_plan(replanner.theta, state)
            self.cost = replanner.improve_plan(self._step_count)
        self._step_count += 1
        self._last_state = state
        if not math.isfinite(self.cost):
            raise build_nonfinite_cost_error(self._task.problem, replanner.theta)
        if isinstance(replanner, SecondOrderReplanner) and (
            violations := replanner.describe_violations()
        ):
            warnings.warn(f"the plan is infeasible: {violations}", RuntimeWarning, stacklevel=2)
        rows = replanner.theta.reshape(len(self._bounds[0]), -1)
        control = rows[:, : len(self._first_step_basis)] @ self._first_step_basis
        return np.minimum(
            np.maximum(control, self._bounds[0], out=control), self._bounds[1], out=control
        )
