"""The records that describe a policy's motion and a feature's cost terms to the kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..backend.jit import CompiledFunction
from ..core.arrays import Array
from .front_ends import Callback

# The Hessian's diagonal blocks (k, b, b), or one if all are equal; the gradient and the value at θ = 0.
QuadraticForm = tuple[Array, Array, float]


class UserDynamics(NamedTuple):
    callback: Callback
    args: Array
    method: str  # "euler", "discrete", or a key of `resolution.TABLEAUS`


class Motion(NamedTuple):
    """The stages and the row layout with which a policy and its plant fill the trace."""

    stages: list[tuple[CompiledFunction, Any]]  # each with its data
    initial: Array  # the first step of the trace
    n_states: int  # the leading rows, which users' functions see as x
    n_inputs: int  # the next rows, which they see as u
    derivative_rows: tuple[int, ...]  # where the position, the velocity and the acceleration begin
    state_rows: Sequence[int]  # the rows that carry over from one step to the next
    control_row: int  # where the policy's output acts, after any clipping
    is_affine: bool  # whether the trace is affine in θ, channel by channel
    # Substeps per step: None selects them automatically, and 0 disables integration within a step.
    substeps: int | None = 0
    dynamics: UserDynamics | None = None

    @property
    def continuous_dynamics(self) -> UserDynamics | None:
        """Dynamics for a Runge-Kutta method. The simulator adds their stage once it has a resolution."""
        is_stage = self.dynamics is None or self.dynamics.method in ("euler", "discrete")
        return None if is_stage else self.dynamics


class CostTerm(NamedTuple):
    """One part of the cost. The defaults assume no structure: no gradient, and not quadratic."""

    value_stage: CompiledFunction  # a `linked_stage` that adds to its columns
    data: Any  # the stage's parameters, a named tuple
    columns: Sequence[int]
    work_per_rollout: float  # estimated nanoseconds per rollout
    # A stage that also adds its derivatives. Without one, they come from finite differences.
    gradient_stage: CompiledFunction | None = None
    # Whether each step's cost reads that step's position alone.
    is_positional: bool = False
    # For a term of one column that is quadratic in θ: its quadratic form, from a `SimulatorProtocol`.
    quadratic_form: Callable[[Any], QuadraticForm] | None = None
    is_running: bool = False  # a time integral over x and u; implied by `is_positional`
    # The maximum distance between position samples that resolves a positional term.
    # If None, the node count of a running term is selected from trial rollouts.
    max_sample_spacing: float | None = None
    width: int = 0  # the number of coordinates that a positional term reads
    owner: Any = None  # a feature whose data a `Controller` may replace
    n_scratch_rows: int = 0  # the rows of `Workspace.scratch` that it needs
    is_control_cost: bool = False
    # Whether it is a sum over steps, each of which depends only on that step's state and control.
    is_stepwise: bool = True
    # For its derivatives. A term with no `callback` is differenced.
    callback: Callback | None = None
    steps: range | None = None  # those that it applies at; by default all
    rows: range | None = (
        None  # set by a term that is a sum of functions of single rows of the trace
    )
