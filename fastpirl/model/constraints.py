"""Hard constraints on a problem's states and controls."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..backend.callbacks import CallbackSignature, call_callback
from ..backend.vector_memory import ROW_WIDTH
from ..compiler.builder import ModelBuilder
from ..compiler.front_ends import CHECK_SCALES, Callback, compile_graph
from ..compiler.simulator import Simulator
from ..compiler.user_functions import (
    UserFunction,
    flatten_args,
    get_function_name,
    validate_args,
    validate_function,
)
from ..core import validation
from ..core.arrays import Array
from ..core.expression_graph import Graph


@dataclass(frozen=True, eq=False)
class Constraint(validation.Frozen):
    """The hard constraint lower ≤ function(t, x, u, args) ≤ upper.

    It holds at every step after the start, where the last state is paired with the last control. A value
    that depends on u also holds at the start, so that the first control is constrained like the others.

    Parameters
    ----------
    function : function
        It returns a number, a tuple or a vector, and is compiled as a `System`'s dynamics are.
    lower : float or array, default −inf
    upper : float or array, default 0
        One number, or one for each value. Equal bounds make an equality.
    terminal : bool, default False
        Apply it only to the last state.
    args : array or dict, optional
        Numbers that can change without a new compilation, as in `System`.

    Examples
    --------
    >>> import fastpirl as fp
    >>> def cart(t, x, u, args):
    ...     return x[1], u[0]
    >>> def miss(t, x, u, args):
    ...     return x[0] - 1, x[1]
    >>> system = fp.System(cart, [0, 0], n_controls=1, state_bounds=(None, [float("inf"), 1.2]))
    >>> problem = fp.Problem(system, constraints=[fp.Constraint(miss, lower=0, terminal=True)])
    >>> best = fp.solve(problem, [])
    >>> print(best.path[-1, 0].round(6), best.path[:, 1].max().round(6), best.max_violation < 1e-6)
    1.0 1.2 True
    """

    function: UserFunction
    _: KW_ONLY
    lower: Any = -np.inf
    upper: Any = 0.0
    terminal: bool = False
    args: Any = ()

    def __post_init__(self) -> None:
        validation.validate_type("terminal", self.terminal, bool | np.bool_, "True or False")
        lower = validation.validate_vector("lower", -np.inf if self.lower is None else self.lower)
        upper = validation.validate_vector("upper", np.inf if self.upper is None else self.upper)
        self._set_fields(
            function=validate_function("a Constraint's function", self.function),
            lower=lower,
            upper=upper,
            terminal=bool(self.terminal),
            args=validate_args(self.args),
        )
        self.broadcast_bounds(max(len(lower), len(upper)))

    @property
    def functions(self) -> list[UserFunction]:
        """The user's functions: `function` alone."""
        return [self.function]

    def broadcast_bounds(self, n_values: int) -> Array:
        """(2, n_values): the lower and the upper bound of each value."""
        sides = [side[0] if len(side) == 1 else side for side in (self.lower, self.upper)]
        name = f"bounds of the constraint {get_function_name(self.function)}"
        return validation.validate_bounds(sides, n_values, name)


def to_constraint_tuple(constraints: Any) -> tuple[Constraint, ...]:
    constraints = [constraints] if isinstance(constraints, Constraint) else constraints
    constraints = () if constraints is None else constraints
    validation.validate_type("constraints", constraints, list | tuple, "a list of Constraint")
    return tuple(validation.validate_type("each constraint", c, Constraint) for c in constraints)


@lru_cache(maxsize=16)
def _compile_state_selector(indices: tuple[int, ...], n_states: int, n_inputs: int) -> Callback:
    graph = Graph(tuple(("point", index) for index in indices), tuple(range(len(indices))))
    return compile_graph(graph, CallbackSignature(n_states, n_inputs, (0,)), "tracing")


class ConstraintBlock(NamedTuple):
    """The values of one function, or the bounded states."""

    callback: Callback
    args: Array
    bounds: Array  # (2, values)
    labels: list[str]
    is_terminal: bool


def _find_control_dependence(block: ConstraintBlock, builder: ModelBuilder) -> Array:
    """Boolean (values,): whether the first control changes the value at the start."""
    motion = builder.motion
    draws = np.random.default_rng(0).normal(size=(len(CHECK_SCALES), motion.n_inputs))
    controls = np.array(CHECK_SCALES)[:, None] * draws
    values = [
        call_callback(
            block.callback.address,
            len(block.labels),
            0.0,
            np.append(motion.initial[: motion.n_states], u),
            block.args,
        )
        for u in (*controls, *-controls)
    ]
    return np.asarray(np.fmax.reduce(values) > np.fmin.reduce(values))


class ConstraintModel:
    """A problem's constraints as C more columns of its simulator; see `kernels.augmented_lagrangian`.

    A running constraint has one set of columns for the steps, and another for the last state.

    Attributes
    ----------
    blocks : list of ConstraintBlock
        First those of `constraints`, in order.
    bounds : (C, 2, steps padded to whole rows)
    is_running : (C,)
    """

    def __init__(
        self, simulator: Simulator, constraints: Sequence[Constraint], state_bounds: Array | None
    ) -> None:
        self._base = simulator
        motion = simulator.motion
        sizes = motion.n_states, motion.n_inputs
        self.blocks = []
        for constraint in constraints:
            snapshot = simulator.code[constraint.function]
            callback = snapshot.get_callback(*sizes, constraint.args)
            count = callback.n_outputs
            labels = [snapshot.name + f"[{i}]" * (count > 1) for i in range(count)]
            bounds = constraint.broadcast_bounds(count)
            args = flatten_args(constraint.args)
            self.blocks.append(ConstraintBlock(callback, args, bounds, labels, constraint.terminal))
        if state_bounds is not None:
            indices = np.flatnonzero(np.isfinite(state_bounds).any(axis=0)).tolist()
            callback = _compile_state_selector(tuple(indices), *sizes)
            labels = [f"state_bounds[{index}]" for index in indices]
            bounds = state_bounds[:, indices]
            self.blocks.append(ConstraintBlock(callback, np.zeros(0), bounds, labels, False))

        n_steps, n_total = simulator.model[:2]
        self._builder = builder = copy.copy(simulator.builder)
        builder.terms = list(builder.terms)
        self._labels: list[str] = []
        unbounded = np.outer([-np.inf, np.inf], np.ones(-(-n_total // ROW_WIDTH) * ROW_WIDTH))
        column_bounds = []
        is_running = []
        for block in self.blocks:
            count = len(block.labels)
            for steps in (range(n_steps, n_steps + 1), range(n_steps))[: 2 - block.is_terminal]:
                first = simulator.model.n_columns + len(self._labels)
                columns = range(first, first + count)
                builder.add_function_term(block.callback, block.args, columns, steps)
                bounds = np.tile(unbounded, (count, 1, 1))
                # Without settling steps, the last state's values belong to the step that reaches it.
                bounds[..., min(steps.start, n_total - 1) : min(steps.stop, n_total)] = (
                    block.bounds.T[..., None]
                )
                if steps.start == 0:
                    bounds[~_find_control_dependence(block, builder), :, 0] = -np.inf, np.inf
                column_bounds.append(bounds)
                self._labels += block.labels
                is_running += [steps.start == 0] * count
        builder.n_constraint_columns = len(self._labels)
        self.bounds = np.concatenate(column_bounds)
        self.is_running = np.array(is_running)

    @cached_property
    def simulator(self) -> Simulator:
        base = self._base
        return Simulator(self._builder, base.model.n_columns + len(self._labels), base.resolution)

    def compute_violations(self, theta: Array) -> dict[str, tuple[float, float]]:
        """By label, the largest distance of a value from its bounds along θ's path, and its time."""
        simulator = self.simulator
        points = self._base.compute_traces(theta[None], 1)[0, :-1][:, simulator.step_model.rows]
        values = simulator.simulate_single_steps(points)[0, :, -len(self._labels) :].T
        lower, upper = self.bounds[..., : len(points)].swapaxes(0, 1)
        with np.errstate(invalid="ignore"):
            distances = np.nan_to_num(np.maximum(lower - values, values - upper), nan=np.inf)
        distances[np.isinf(lower) & np.isinf(upper)] = 0
        policy = simulator.policy
        times = np.where(
            self.is_running, distances.argmax(axis=1) * policy.time_step, policy.duration
        )
        violations: dict[str, tuple[float, float]] = {}
        for label, distance, time in zip(self._labels, distances.max(axis=1), times, strict=True):
            violations[label] = max(
                violations.get(label, (0.0, 0.0)), (float(distance), float(time))
            )
        return violations

    def find_main_violations(self, theta: Array) -> dict[str, tuple[float, float]]:
        """Those of `compute_violations` that are not negligible beside the largest, in decreasing order."""
        violations = sorted(self.compute_violations(theta).items(), key=lambda item: -item[1][0])
        return {label: v for label, v in violations if 0 < v[0] >= 1e-3 * violations[0][1][0]}

    def describe_violations(self, theta: Array) -> str:
        """For a message: the three largest violations."""
        violations = list(self.find_main_violations(theta).items())[:3]
        return ", ".join(
            f"{label} is violated by {distance:.3g} at t={time:.4g}"
            for label, (distance, time) in violations
        )
