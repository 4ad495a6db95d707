"""First and second derivatives of a built-in feature, or of a function that Numba compiled.

One step is differenced at a time, with a lane for each point of the stencil: + and − each variable's
step, the center, then the sum of each pair's steps.
"""

from ..backend.jit import linked_stage, noinline_stage, stage
from ..backend.lanes import LANES
from ..backend.linking import call_address, copy_to_stack
from ..backend.tiles import get_tile_pointer, reshape_tile
from ..backend.vector_memory import ROW_WIDTH, FlatPointer, cast_pointer_like
from .derivative_program import DerivativeProgram, DerivativeWorkspace, Instruction, Record
from .rollout import DynamicsParams, evaluate_callback
from .workspace import Workspace


@linked_stage
def evaluate_dynamics(params: DynamicsParams, work: Workspace, first: int, last: int) -> None:
    """Write the dynamics' values to the totals, so that they are differenced as a cost's columns are."""
    point = get_tile_pointer(work.trace, 0)
    time = (first + work.offset) * work.dt
    evaluate_callback(
        params.callback, params.args, work, time, point, get_tile_pointer(work.totals, 0)
    )


@stage
def _build_point_workspace(
    program: DerivativeProgram, work: DerivativeWorkspace, n_lanes: int, offset: float
) -> Workspace:
    """Its trace has one point, which every step reads. Its totals fit in the trace's second step."""
    point = reshape_tile(work.stepwise_memory, 0, 0)
    totals = reshape_tile(point, program.n_rows, 1)
    step_costs = reshape_tile(totals, program.n_rows + program.n_columns, 0)
    scratch = reshape_tile(step_costs, 2, program.n_channels)
    return Workspace(
        program.n_steps, program.n_total, program.dt, program.n_channels, n_lanes, work.weights, scratch,
        point, totals, step_costs, scratch, scratch, 0, offset, 1, scratch, scratch, work.weights,
    )  # fmt: skip


@stage
def _perturb_row(
    program: DerivativeProgram, point: FlatPointer, row: int, lane: int, change: float
) -> None:
    if row < program.n_rows:
        point[row * LANES + lane] += change
    else:
        program.args[row - program.n_rows] += change


@noinline_stage
def difference_stage(
    program: DerivativeProgram,
    work: DerivativeWorkspace,
    instruction: Instruction,
    record: Record,
    step: int,
    offset: float,
    row_steps: FlatPointer,
) -> None:
    """Fill one lane of the record. `row_steps` is each point row's step, followed by scratch memory."""
    indices = program.indices
    pattern = instruction.hessian_pattern
    n_point_rows = program.affine_maps.shape[1]
    k = instruction.n_curved_rows
    n_pairs = instruction.hessian_size - k if work.is_second_order else 0
    n_points = 2 * k + 1 + n_pairs
    samples = cast_pointer_like(row_steps, row_steps, n_point_rows + len(program.args))
    saved_args = cast_pointer_like(row_steps, row_steps, n_point_rows)
    point = get_tile_pointer(work.stepwise_memory, 0)
    lane = step % ROW_WIDTH
    # All lanes share the args, so a stencil that moves them is evaluated point by point.
    batch_size = 1 if len(program.args) else LANES
    for first in range(0, n_points, batch_size):
        count = min(batch_size, n_points - first)
        stage_work = _build_point_workspace(program, work, count, offset)
        for row in range(min(n_point_rows, program.n_rows)):
            stage_work.trace[row] = record.point[row * ROW_WIDTH + lane]
        for i in range(len(program.args)):
            saved_args[i] = program.args[i]
        for p in range(first, first + count):
            if p < 2 * k:
                row = indices[pattern + 2 * (p if p < k else p - k)]
                _perturb_row(
                    program, point, row, p - first, row_steps[row] if p < k else -row_steps[row]
                )
            elif p > 2 * k:
                for side in range(2):
                    row = indices[pattern + 2 * (p - k - 1) + side]
                    _perturb_row(program, point, row, p - first, row_steps[row])
        for output in range(instruction.n_outputs):
            stage_work.totals[indices[instruction.columns + output]] = 0
        t = step + instruction.step_shift
        stage_address = program.stages[instruction.stage_row, 0]
        stage_data = program.stages[instruction.stage_row, 1]
        call_address(stage_address, (stage_data, copy_to_stack(stage_work), t, t + 1))
        for i in range(len(program.args)):
            program.args[i] = saved_args[i]
        for output in range(instruction.n_outputs):
            totals = get_tile_pointer(stage_work.totals, indices[instruction.columns + output])
            for p in range(count):
                samples[output * n_points + first + p] = totals[p]

    for output in range(instruction.n_outputs):
        values = cast_pointer_like(samples, samples, output * n_points)
        second = cast_pointer_like(
            samples, record.second_derivatives, output * instruction.hessian_size * ROW_WIDTH + lane
        )
        center = values[2 * k]
        record.values[output * ROW_WIDTH + lane] = center
        for i in range(k):
            size = row_steps[indices[pattern + 2 * i]]
            record.jacobian[(output * k + i) * ROW_WIDTH + lane] = (values[i] - values[k + i]) / (
                2 * size
            )
            second[i * ROW_WIDTH] = ((values[i] - center) + (values[k + i] - center)) / (
                size * size
            )
        pair = k
        for i in range(k if n_pairs else 0):
            for j in range(i):
                area = row_steps[indices[pattern + 2 * i]] * row_steps[indices[pattern + 2 * j]]
                second[pair * ROW_WIDTH] = (
                    (values[k + 1 + pair] - values[i]) - (values[j] - center)
                ) / area
                pair += 1
