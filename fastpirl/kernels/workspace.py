"""The kernels' representation of a problem, and the scratch memory of one tile of samples.

N is the number of steps, M ≥ N includes the settling steps, U counts the policy's channels and B
its basis functions. A sample's parameters are U rows of B, flattened.
"""

from __future__ import annotations

from typing import NamedTuple, NoReturn

from ..backend.jit import stage
from ..backend.lanes import LANES, Lanes, fma
from ..backend.linking import build_named_tuple_type, call_address, copy_to_stack
from ..backend.tiles import Tile, view_aligned_tile
from ..backend.vector_memory import FlatPointer, get_array_pointer
from ..core.arrays import Array


class Model(NamedTuple):
    """A list of stages: first those that fill the trace, then one for each cost term.

    Costs are summed into *columns*: the F features, then the known cost. At each step the *trace*
    holds the state, the input that users' functions see, the DMP's position, velocity and
    acceleration where those are not the state, and the policy's output.
    """

    n_steps: int
    n_total: int
    dt: float
    n_columns: int
    n_channels: int
    n_basis: int
    n_rows: int  # of the trace at one step
    n_scratch_rows: int
    origin: Array  # (D,): the origin of the trace's positions
    stages: Array  # (n, 2): the address of each, and of its data

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model holds memory addresses of this process; pickle its problem instead"
        )


class Workspace(NamedTuple):
    """What a stage reads and writes. Only the first `n_lanes` samples are valid.

    It holds pointers and no arrays, since stages are compiled without reference counting.
    """

    n_steps: int
    n_total: int
    dt: float
    n_channels: int
    n_lanes: int
    weights: FlatPointer  # (F + 1,), on the columns
    theta: Tile  # [channel, basis]
    trace: Tile  # [step, row]
    totals: Tile  # [column]
    step_costs: Tile  # [step, 0] of the state and [step, 1] of the control, weighted
    scratch: Tile  # [step, channel] or [i], temporary storage for any stage
    noise: Tile  # [step, channel]: ξ, added to the policy's output in the first `n_noisy` steps
    n_noisy: int
    offset: float  # the time of the trace's points within the step, as a fraction from 0 to 1
    is_stepwise: int  # whether the first state and the policy's output are in the trace already
    # Stages that compute gradients add to one of these.
    position_gradients: Tile  # [step, channel]: ∂cost/∂position
    gradient: Tile  # [channel, basis]: ∂cost/∂θ
    trace_jacobian: FlatPointer  # (rows of a channel, M + 1, B): the Jacobian ∂trace/∂θ


WORKSPACE_TYPE = build_named_tuple_type(Workspace)


@stage
def _compute_buffer_offsets(model: Model) -> tuple[int, int, int, int, int, int]:
    gradient = model.n_channels * model.n_basis
    position_gradients = 2 * gradient
    trace = position_gradients + model.n_channels * (model.n_steps + 1)
    totals = trace + (model.n_total + 1) * model.n_rows
    step_costs = totals + model.n_columns
    return (
        gradient,
        position_gradients,
        trace,
        totals,
        step_costs,
        step_costs + 2 * (model.n_total + 1),
    )


@stage
def compute_workspace_size(model: Model) -> int:
    """The size of the array for `build_workspace`, which the kernel allocates and keeps alive."""
    return (_compute_buffer_offsets(model)[-1] + model.n_scratch_rows + 1) * LANES


@stage
def build_workspace(
    model: Model,
    memory: Array,
    weights: Array,
    count: int,
    noise: Tile,
    n_noisy: int,
    trace_jacobian: Array,
) -> Workspace:
    gradient, position_gradients, trace, totals, step_costs, scratch = _compute_buffer_offsets(
        model
    )
    return Workspace(
        model.n_steps, model.n_total, model.dt, model.n_channels, count, get_array_pointer(weights, 0),
        view_aligned_tile(memory, 0, model.n_basis),
        view_aligned_tile(memory, trace, model.n_rows),
        view_aligned_tile(memory, totals, 1),
        view_aligned_tile(memory, step_costs, 2),
        view_aligned_tile(memory, scratch, model.n_channels),
        noise, n_noisy, 0.0, 0,
        view_aligned_tile(memory, position_gradients, model.n_channels),
        view_aligned_tile(memory, gradient, model.n_basis),
        get_array_pointer(trace_jacobian, 0),
    )  # fmt: skip


@stage
def build_noise_free_workspace(
    model: Model, memory: Array, weights: Array, count: int
) -> Workspace:
    """A workspace with no noise and no gradient."""
    return build_workspace(
        model, memory, weights, count, view_aligned_tile(memory, 0, 1), 0, weights
    )


@stage
def rebind_workspace(
    work: Workspace,
    n_lanes: int,
    trace: Tile,
    totals: Tile,
    step_costs: Tile,
    scratch: Tile,
    offset: float,
    position_gradients: Tile,
) -> Workspace:
    """A stepwise, noise-free copy of `work` that points to the given buffers."""
    return Workspace(
        work.n_steps, work.n_total, work.dt, work.n_channels, n_lanes, work.weights, work.theta,
        trace, totals, step_costs, scratch, work.noise, 0, offset, 1,
        position_gradients, work.gradient, work.trace_jacobian,
    )  # fmt: skip


@stage
def run_stages(stages: Array, work: Workspace, first: int, last: int) -> None:
    """Call each stage in order on the steps in `range(first, last)`."""
    work_pointer = copy_to_stack(work)
    for s in range(len(stages)):
        call_address(stages[s, 0], (stages[s, 1], work_pointer, first, last))


@stage
def clear_step_costs(work: Workspace) -> None:
    for i in range(2 * work.n_total + 2):
        work.step_costs[i] = 0


@stage
def simulate_tile(model: Model, work: Workspace) -> None:
    """Roll a tile out, and fill its column totals and its weighted step costs."""
    for column in range(model.n_columns):
        work.totals[column] = 0
    clear_step_costs(work)
    run_stages(model.stages, work, 0, model.n_total + 1)


@stage
def accumulate_cost(
    work: Workspace, step: int, column: int, value: Lanes, is_control: int = 0
) -> None:
    """Add to a column's total, and to the step's state or control cost."""
    work.totals[column] += value
    work.step_costs[step, is_control] = fma(
        work.weights[column], value, work.step_costs[step, is_control]
    )
