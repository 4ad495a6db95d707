"""The data that the derivative kernels work on: one step of a problem, as a list of instructions.

The variables are z = (state, control), and optionally the functions' args. Each of the `ROW_WIDTH` lanes
holds another step of one path, and offsets count rows of such lanes. A *dual row* is a quantity's
derivative by each variable, then its value.

The *point* is what the functions read: the integrated state x, then rows that are affine in z. An
instruction forms x = state_weight × state + Σ stage_weights[s] × stage[s], as a Runge-Kutta method
does, and applies its operation there. It keeps what the reverse pass needs in its *record*.
"""

from __future__ import annotations

from typing import NamedTuple

from ..backend.jit import stage
from ..backend.lanes import Lanes
from ..backend.linking import build_named_tuple_type, call_address, copy_to_stack
from ..backend.tiles import Tile
from ..backend.vector_memory import (
    ROW_WIDTH,
    FlatPointer,
    cast_pointer_like,
    get_array_pointer,
    load_row,
    store_vector,
)
from ..core.arrays import Array

# DYNAMICS and INCREMENT set a stage: to a function's value, or to the change of x under an affine motion.
# COST adds to columns. ADVANCE makes x the new state.
DYNAMICS, INCREMENT, COST, ADVANCE = range(4)
# The finite-difference step, as a fraction of a variable's range.
FINITE_DIFFERENCE_STEP = 3e-5


class Instruction(NamedTuple):
    operation: int
    stage_index: int  # the stage that it sets, and the number of stages that its x reads
    is_at_start: int  # whether the point is the step's start, whose derivatives are constant
    first_step: int  # it applies in the steps from this one up to `last_step`
    last_step: int
    step_shift: int  # 1 for a terminal cost, which reads the point after the last step
    record: int
    n_outputs: int
    # A traced function's derivative code and args. With no such code, `stage_row` is differenced.
    jacobian_address: int
    hessian_address: int
    args_address: int
    stage_row: int
    # Offsets into `DerivativeProgram.indices`, and lengths.
    columns: int
    jacobian_pattern: int  # pairs (output, point row)
    jacobian_size: int
    hessian_pattern: int  # pairs of point rows; for finite differences, the diagonal comes first
    hessian_size: int
    curved_rows: int  # the distinct point rows of that pattern
    n_curved_rows: int


class DerivativeProgram(NamedTuple):
    """For a `linked_stage`. The first six fields are those of the `Model`."""

    n_steps: int
    n_total: int
    dt: float
    n_columns: int
    n_channels: int
    n_rows: int
    n_integrated: int  # the rows of x
    # Any later columns are constraints, whose Hessians are weighted by their dual rows' values.
    n_cost_columns: int
    is_identity: int  # whether the point is z itself
    instructions: Array  # (I, fields of Instruction)
    coefficients: (
        Array  # (I, 3 + stages): the time as a fraction of the step, the gain, the weights
    )
    indices: Array
    state_rows: Array  # (n,): the point rows that make the next state
    # (3, point rows, variables + 1): the point at the start; at the end, but for x; the change of x.
    affine_maps: Array
    stages: Array  # the table of the differenced stages
    args: Array  # what those read as their args, if the args are variables
    scratch_size: int
    group_size: int  # the rows of memory for each `ROW_WIDTH` steps


class DerivativeWorkspace(NamedTuple):
    points: FlatPointer  # (steps, stride): z
    costates: FlatPointer  # (steps, stride): the multiplier of each step's next state
    stride: int
    difference_steps: FlatPointer  # for each variable
    weights: FlatPointer  # of the columns
    is_second_order: int  # whether `quadratize_steps` will follow `linearize_steps`
    memory: FlatPointer  # `compute_derivative_memory_size` numbers
    stepwise_memory: Tile  # that of `build_stepwise_workspace`


DERIVATIVE_WORKSPACE_TYPE = build_named_tuple_type(DerivativeWorkspace)


class Derivatives(NamedTuple):
    """The addresses of `linearize_steps` and `quadratize_steps`, and the layout of their results.

    For each group of steps, memory holds a dual row for each entry of the next state and each column,
    then the Hessian's lower triangle, row by row in a square.
    """

    stages: Array
    n_outputs: int
    n_variables: int
    scratch_size: int
    group_size: int
    reads_costates: bool  # false if the Hessians have no part from the dynamics


@stage
def load_at(rows: FlatPointer, index: int) -> Lanes:
    return load_row(rows, index * ROW_WIDTH)


@stage
def store_at(rows: FlatPointer, index: int, value: Lanes) -> None:
    store_vector(rows, index * ROW_WIDTH, value)


@stage
def skip_rows(rows: FlatPointer, count: int) -> FlatPointer:
    return cast_pointer_like(rows, rows, count * ROW_WIDTH)


@stage
def read_instruction(program: DerivativeProgram, index: int) -> Instruction:
    row = get_array_pointer(program.instructions, index * program.instructions.shape[1])
    return Instruction(
        row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7], row[8], row[9],
        row[10], row[11], row[12], row[13], row[14], row[15], row[16], row[17], row[18],
    )  # fmt: skip


class Record(NamedTuple):
    """In this order in memory, so that a traced function's inputs are adjacent, and its outputs too."""

    multipliers: FlatPointer
    time: FlatPointer
    point: FlatPointer
    values: FlatPointer
    jacobian: FlatPointer
    dual_point: FlatPointer  # absent at the step's start
    second_derivatives: FlatPointer  # (outputs, hessian_size), from finite differences only


@stage
def get_record(program: DerivativeProgram, instruction: Instruction, group: FlatPointer) -> Record:
    _, n_point_rows, width = program.affine_maps.shape
    multipliers = skip_rows(group, instruction.record)
    time = skip_rows(multipliers, instruction.n_outputs)
    values = skip_rows(time, 1 + n_point_rows)
    jacobian = skip_rows(values, instruction.n_outputs)
    dual_point = skip_rows(jacobian, instruction.jacobian_size)
    second_derivatives = skip_rows(
        dual_point, 0 if instruction.is_at_start else n_point_rows * width
    )
    return Record(
        multipliers, time, skip_rows(time, 1), values, jacobian, dual_point, second_derivatives
    )


@stage
def compute_derivative_memory_size(derivatives: Derivatives, n_steps: int) -> int:
    n_groups = -(-n_steps // ROW_WIDTH)
    return (derivatives.scratch_size + n_groups * derivatives.group_size) * ROW_WIDTH


@stage
def get_dual_rows(derivatives: Derivatives, memory: FlatPointer, step: int) -> FlatPointer:
    """One step's results. Its entries are `ROW_WIDTH` apart."""
    group = derivatives.scratch_size + step // ROW_WIDTH * derivatives.group_size
    return cast_pointer_like(memory, memory, group * ROW_WIDTH + step % ROW_WIDTH)


@stage
def get_hessian_rows(derivatives: Derivatives, memory: FlatPointer, step: int) -> FlatPointer:
    size = derivatives.n_outputs * (derivatives.n_variables + 1)
    return skip_rows(get_dual_rows(derivatives, memory, step), size)


@stage
def linearize(derivatives: Derivatives, work: DerivativeWorkspace, n_steps: int) -> None:
    call_address(
        derivatives.stages[0, 0], (derivatives.stages[0, 1], copy_to_stack(work), 0, n_steps)
    )


@stage
def quadratize(derivatives: Derivatives, work: DerivativeWorkspace, n_steps: int) -> None:
    call_address(
        derivatives.stages[1, 0], (derivatives.stages[1, 1], copy_to_stack(work), 0, n_steps)
    )
