"""Jacobians and Hessians of the steps of a path: the chain rule through the integrator and the quadrature.

`linearize_steps` runs a `DerivativeProgram` in forward mode. `quadratize_steps` then runs it in reverse,
and adds each function's Hessian, weighted by its adjoint and pulled back to the step's variables.
"""

from typing import NamedTuple

import numpy as np

from ..backend.jit import kernel, linked_stage, stage
from ..backend.lanes import LANES, Lanes, fma, keep_alive, select_if_less, zeros
from ..backend.linking import call_address
from ..backend.tiles import get_tile_pointer, view_aligned_tile
from ..backend.transposition import transpose_block
from ..backend.vector_memory import ROW_WIDTH, FlatPointer, get_array_pointer
from ..core.arrays import Array
from .derivative_program import (
    ADVANCE,
    COST,
    DYNAMICS,
    INCREMENT,
    DerivativeProgram,
    Derivatives,
    DerivativeWorkspace,
    Instruction,
    Record,
    compute_derivative_memory_size,
    get_dual_rows,
    get_hessian_rows,
    get_record,
    linearize,
    load_at,
    quadratize,
    read_instruction,
    skip_rows,
    store_at,
)
from .finite_differences import difference_stage
from .stepwise import count_stepwise_rows
from .workspace import Model

START, END, CHANGE = range(3)


class _Scratch(NamedTuple):
    steps: FlatPointer  # the step of each lane
    z: FlatPointer
    start: FlatPointer  # the dual rows of the point at the step's start
    state: FlatPointer  # dual rows; in the reverse pass, the state's adjoint
    stages: FlatPointer  # likewise
    adjoint: FlatPointer  # of an instruction's x
    product: FlatPointer  # (point rows, variables): a Hessian times the point's derivatives
    rest: FlatPointer  # a Hessian's nonzeros, or the finite differences' steps and samples


def count_scratch_rows(
    n_point_rows: int, n_variables: int, n_integrated: int, n_stages: int
) -> int:
    """Those of `_Scratch`, without its `rest`."""
    width = n_variables + 1
    return 1 + width * (1 + 2 * n_point_rows + (1 + n_stages) * n_integrated) + n_integrated


@stage
def _get_scratch(program: DerivativeProgram, memory: FlatPointer) -> _Scratch:
    _, n_point_rows, width = program.affine_maps.shape
    start = skip_rows(memory, 1 + width)
    state = skip_rows(start, n_point_rows * width)
    stages = skip_rows(state, program.n_integrated * width)
    adjoint = skip_rows(stages, (program.coefficients.shape[1] - 3) * program.n_integrated * width)
    product = skip_rows(adjoint, program.n_integrated)
    rest = skip_rows(product, n_point_rows * width)
    return _Scratch(memory, skip_rows(memory, 1), start, state, stages, adjoint, product, rest)


@stage
def _clear_rows(rows: FlatPointer, count: int) -> None:
    zero = zeros(load_at(rows, 0))
    for i in range(count):
        store_at(rows, i, zero)


@stage
def _copy_rows(source: FlatPointer, target: FlatPointer, count: int) -> None:
    for i in range(count):
        store_at(target, i, load_at(source, i))


@stage
def _add_scaled_rows(source: FlatPointer, factor: Lanes, target: FlatPointer, count: int) -> None:
    for i in range(count):
        store_at(target, i, fma(load_at(source, i), factor, load_at(target, i)))


@stage
def _add_at(rows: FlatPointer, index: int, value: Lanes) -> None:
    store_at(rows, index, load_at(rows, index) + value)


@stage
def _apply_affine_map(
    program: DerivativeProgram,
    which: int,
    row: int,
    z: FlatPointer,
    dual_row: FlatPointer,
    has_derivatives: bool,
) -> None:
    """Write a dual row or, if it `has_derivatives` already, only its value."""
    _, n_point_rows, width = program.affine_maps.shape
    coefficients = get_array_pointer(program.affine_maps, (which * n_point_rows + row) * width)
    zero = zeros(load_at(z, 0))
    for j in range(0 if has_derivatives else width - 1):
        store_at(dual_row, j, zero + coefficients[j])
    value = zero + coefficients[width - 1]
    for j in range(
        row if program.is_identity else 0, row + 1 if program.is_identity else width - 1
    ):
        if coefficients[j] != 0:
            value = fma(load_at(z, j), coefficients[j], value)
    store_at(dual_row, width - 1, value)


@stage
def _mask_steps(instruction: Instruction, steps: Lanes, value: Lanes) -> Lanes:
    """Zero in the lanes whose steps the instruction does not apply in, even if `value` is NaN there."""
    masked = select_if_less(steps, instruction.last_step, value, 0)
    return select_if_less(steps, instruction.first_step, 0, masked)


@stage
def _combine_stages(
    program: DerivativeProgram,
    index: int,
    n_stages: int,
    state: FlatPointer,
    stages: FlatPointer,
    target: FlatPointer,
) -> None:
    """The dual rows of an instruction's x."""
    size = program.n_integrated * program.affine_maps.shape[2]
    weights = get_array_pointer(program.coefficients, index * program.coefficients.shape[1] + 2)
    if weights[0] == 0:  # Discrete dynamics replace the state.
        _copy_rows(stages, target, size)
        return
    for i in range(size):
        total = load_at(state, i)
        for s in range(n_stages):
            total = fma(load_at(stages, s * size + i), weights[1 + s], total)
        store_at(target, i, total)


@stage
def _evaluate_function(
    program: DerivativeProgram,
    work: DerivativeWorkspace,
    index: int,
    record: Record,
    scratch: _Scratch,
    first: int,
    last: int,
) -> None:
    """Fill the record's values and Jacobian, for the steps from `first` up to `last`."""
    instruction = read_instruction(program, index)
    offset = program.coefficients[index, 0]
    n_results = instruction.n_outputs + instruction.jacobian_size
    if instruction.jacobian_address:
        steps = load_at(scratch.steps, 0)
        store_at(record.time, 0, (steps + (instruction.step_shift + offset)) * program.dt)
        arguments = 0.0, record.time, instruction.args_address, record.values, ROW_WIDTH
        call_address(instruction.jacobian_address, arguments)
        if instruction.operation == COST:
            for i in range(n_results):
                scaled = load_at(record.values, i) * program.coefficients[index, 1]
                store_at(record.values, i, _mask_steps(instruction, steps, scaled))
        return
    _clear_rows(record.values, n_results)
    _clear_rows(record.second_derivatives, instruction.n_outputs * instruction.hessian_size)
    _, n_point_rows, width = program.affine_maps.shape
    for row in range(n_point_rows):
        size = 0.0
        for j in range(width - 1):
            size += abs(program.affine_maps[START, row, j]) * work.difference_steps[j]
        scratch.rest[row] = size if size > 0 else 1.0
    for step in range(max(first, instruction.first_step), min(last, instruction.last_step)):
        difference_stage(program, work, instruction, record, step, offset, scratch.rest)


@stage
def _linearize_group(
    program: DerivativeProgram, work: DerivativeWorkspace, group: FlatPointer, first: int, last: int
) -> None:
    _, n_point_rows, width = program.affine_maps.shape
    scratch = _get_scratch(program, work.memory)
    indices = program.indices
    n = len(program.state_rows)
    state_size = program.n_integrated * width
    for lane in range(ROW_WIDTH):
        step = min(first + lane, last - 1)
        scratch.steps[lane] = step
        for j in range(n + program.n_channels):
            scratch.z[j * ROW_WIDTH + lane] = work.points[step * work.stride + j]
    for row in range(n_point_rows):
        _apply_affine_map(
            program, START, row, scratch.z, skip_rows(scratch.start, row * width), first > 0
        )
    # Where the integrated state is the whole next state, it is advanced in place in the results.
    state = scratch.start
    next_state = group if program.is_identity else scratch.state
    _clear_rows(skip_rows(group, n * width), program.n_columns * width)

    for index in range(len(program.instructions)):
        instruction = read_instruction(program, index)
        if instruction.last_step <= first or last <= instruction.first_step:
            continue
        stage_rows = skip_rows(scratch.stages, instruction.stage_index * state_size)
        if instruction.operation == ADVANCE:
            _combine_stages(
                program, index, instruction.stage_index, state, scratch.stages, next_state
            )
            state = next_state
            continue
        if instruction.operation == INCREMENT:
            for row in range(program.n_integrated):
                _apply_affine_map(
                    program, CHANGE, row, scratch.z, skip_rows(stage_rows, row * width), False
                )
            continue

        record = get_record(program, instruction, group)
        point = scratch.start if instruction.is_at_start else record.dual_point
        if not instruction.is_at_start:
            _combine_stages(program, index, instruction.stage_index, state, scratch.stages, point)
            for row in range(program.n_integrated, n_point_rows):
                which = END if instruction.step_shift else START
                _apply_affine_map(
                    program, which, row, scratch.z, skip_rows(point, row * width), False
                )
        for row in range(n_point_rows):
            store_at(record.point, row, load_at(point, row * width + width - 1))
        _evaluate_function(program, work, index, record, scratch, first, last)

        # A differenced stage has applied the gain of its own term, but not a quadrature node's weight.
        gain = 1.0 if instruction.jacobian_address else program.coefficients[index, 1]
        target = skip_rows(group, n * width)
        if instruction.operation == DYNAMICS:
            target = stage_rows
            _clear_rows(target, state_size)
        for output in range(instruction.n_outputs):
            row = indices[instruction.columns + output]
            _add_at(target, row * width + width - 1, load_at(record.values, output) * gain)
        for entry in range(instruction.jacobian_size):
            output = indices[instruction.jacobian_pattern + 2 * entry]
            row = indices[instruction.jacobian_pattern + 2 * entry + 1]
            dual_row = skip_rows(target, indices[instruction.columns + output] * width)
            partial = load_at(record.jacobian, entry) * gain
            if program.is_identity and (instruction.is_at_start or row >= program.n_integrated):
                _add_at(dual_row, row, partial)
            else:
                _add_scaled_rows(skip_rows(point, row * width), partial, dual_row, width - 1)

    for i in range(0 if program.is_identity else n):
        row = program.state_rows[i]
        if row < program.n_integrated:
            _copy_rows(skip_rows(scratch.state, row * width), skip_rows(group, i * width), width)
        else:
            _apply_affine_map(program, END, row, scratch.z, skip_rows(group, i * width), False)


@linked_stage
def linearize_steps(
    program: DerivativeProgram, work: DerivativeWorkspace, first: int, last: int
) -> None:
    """The next state and the columns of each step up to `last`, with their Jacobians."""
    for start in range(0, last, ROW_WIDTH):
        group = skip_rows(
            work.memory, program.scratch_size + start // ROW_WIDTH * program.group_size
        )
        _linearize_group(program, work, group, start, min(start + ROW_WIDTH, last))


@stage
def _evaluate_hessian(
    program: DerivativeProgram, index: int, record: Record, scratch: _Scratch
) -> None:
    """The nonzeros of the Hessian of multipliers · outputs, by the point."""
    instruction = read_instruction(program, index)
    gain = program.coefficients[index, 1]
    if instruction.jacobian_address:
        arguments = 0.0, record.multipliers, instruction.args_address, scratch.rest, ROW_WIDTH
        call_address(instruction.hessian_address, arguments)
        for entry in range(instruction.hessian_size if instruction.operation == COST else 0):
            scaled = load_at(scratch.rest, entry) * gain
            store_at(
                scratch.rest, entry, _mask_steps(instruction, load_at(scratch.steps, 0), scaled)
            )
        return
    _clear_rows(scratch.rest, instruction.hessian_size)
    for output in range(instruction.n_outputs):
        rows = skip_rows(record.second_derivatives, output * instruction.hessian_size)
        _add_scaled_rows(
            rows, load_at(record.multipliers, output) * gain, scratch.rest, instruction.hessian_size
        )


@stage
def _pull_back_hessian(
    program: DerivativeProgram,
    instruction: Instruction,
    point: FlatPointer,
    scratch: _Scratch,
    hessian: FlatPointer,
) -> None:
    """Add Sᵀ H S to the lower triangle, where S is the point's derivative by the variables."""
    indices = program.indices
    width = program.affine_maps.shape[2]
    size = width - 1
    if program.is_identity and instruction.is_at_start:
        for entry in range(instruction.hessian_size):
            i = indices[instruction.hessian_pattern + 2 * entry]
            j = indices[instruction.hessian_pattern + 2 * entry + 1]
            _add_at(hessian, i * size + j, load_at(scratch.rest, entry))
        return
    for k in range(instruction.n_curved_rows):
        _clear_rows(skip_rows(scratch.product, indices[instruction.curved_rows + k] * size), size)
    for entry in range(instruction.hessian_size):
        i = indices[instruction.hessian_pattern + 2 * entry]
        j = indices[instruction.hessian_pattern + 2 * entry + 1]
        value = load_at(scratch.rest, entry)
        _add_scaled_rows(
            skip_rows(point, j * width), value, skip_rows(scratch.product, i * size), size
        )
        if i != j:
            _add_scaled_rows(
                skip_rows(point, i * width), value, skip_rows(scratch.product, j * size), size
            )
    for k in range(instruction.n_curved_rows):
        row = indices[instruction.curved_rows + k]
        is_unit_row = program.is_identity and row >= program.n_integrated
        for a in range(row if is_unit_row else 0, row + 1 if is_unit_row else size):
            product = skip_rows(scratch.product, row * size)
            _add_scaled_rows(
                product, load_at(point, row * width + a), skip_rows(hessian, a * size), a + 1
            )


@stage
def _quadratize_group(
    program: DerivativeProgram, work: DerivativeWorkspace, group: FlatPointer, first: int, last: int
) -> None:
    width = program.affine_maps.shape[2]
    scratch = _get_scratch(program, work.memory)
    indices = program.indices
    n = len(program.state_rows)
    n_integrated = program.n_integrated
    hessian = skip_rows(group, (n + program.n_columns) * width)
    zero = zeros(load_at(group, 0))
    _clear_rows(hessian, (width - 1) ** 2)
    _clear_rows(scratch.state, n_integrated)
    for lane in range(ROW_WIDTH):
        step = min(first + lane, last - 1)
        scratch.steps[lane] = step
        for i in range(n):
            if program.state_rows[i] < n_integrated:
                scratch.state[program.state_rows[i] * ROW_WIDTH + lane] = work.costates[
                    step * work.stride + i
                ]

    for index in range(len(program.instructions) - 1, -1, -1):
        instruction = read_instruction(program, index)
        if (
            instruction.last_step <= first
            or last <= instruction.first_step
            or instruction.operation == INCREMENT
        ):
            continue
        if instruction.operation == ADVANCE:
            _copy_rows(scratch.state, scratch.adjoint, n_integrated)
            _clear_rows(scratch.state, n_integrated)
            _clear_rows(scratch.stages, instruction.stage_index * n_integrated)
        else:
            record = get_record(program, instruction, group)
            for output in range(instruction.n_outputs):
                column = indices[instruction.columns + output]
                if instruction.operation == DYNAMICS:
                    multiplier = load_at(
                        scratch.stages, instruction.stage_index * n_integrated + output
                    )
                elif column < program.n_cost_columns:
                    multiplier = zero + work.weights[column]
                else:
                    multiplier = load_at(group, (n + column + 1) * width - 1)
                store_at(record.multipliers, output, multiplier)
            if instruction.hessian_size:
                _evaluate_hessian(program, index, record, scratch)
                point = scratch.start if instruction.is_at_start else record.dual_point
                _pull_back_hessian(program, instruction, point, scratch, hessian)
            if instruction.is_at_start:
                continue
            gain = 1.0 if instruction.jacobian_address else program.coefficients[index, 1]
            _clear_rows(scratch.adjoint, n_integrated)
            for entry in range(instruction.jacobian_size):
                output = indices[instruction.jacobian_pattern + 2 * entry]
                row = indices[instruction.jacobian_pattern + 2 * entry + 1]
                if row < n_integrated:
                    partial = load_at(record.jacobian, entry) * gain
                    _add_at(scratch.adjoint, row, partial * load_at(record.multipliers, output))
        _add_scaled_rows(
            scratch.adjoint, zero + program.coefficients[index, 2], scratch.state, n_integrated
        )
        for s in range(instruction.stage_index):
            stage_adjoint = skip_rows(scratch.stages, s * n_integrated)
            _add_scaled_rows(
                scratch.adjoint,
                zero + program.coefficients[index, 3 + s],
                stage_adjoint,
                n_integrated,
            )


@linked_stage
def quadratize_steps(
    program: DerivativeProgram, work: DerivativeWorkspace, first: int, last: int
) -> None:
    """Each step's Hessian of weights · columns + costate · next state, after `linearize_steps`."""
    for start in range(0, last, ROW_WIDTH):
        group = skip_rows(
            work.memory, program.scratch_size + start // ROW_WIDTH * program.group_size
        )
        _quadratize_group(program, work, group, start, min(start + ROW_WIDTH, last))


@kernel
def count_path_memory(model: Model, derivatives: Derivatives) -> int:
    return (count_stepwise_rows(model) + 1) * LANES + compute_derivative_memory_size(
        derivatives, model.n_total
    )


@kernel
def differentiate_path(
    model: Model, derivatives: Derivatives, memory: Array, points: Array, difference_steps: Array,
    weights: Array, costates: Array, dual_rows: Array, hessians: Array,
) -> None:  # fmt: skip
    """Linearize into `dual_rows`, unless it is empty: (steps, outputs × (variables + 1)), both padded.

    Then, for each row of `weights` (W, columns) and of `costates` (W, steps, stride), write `hessians`
    (W, steps, variables, variables). `memory` keeps the linearization between calls.
    """
    size = derivatives.n_variables
    n_steps = len(points)
    results = get_tile_pointer(view_aligned_tile(memory, count_stepwise_rows(model), 1), 0)
    unit_weights = np.ones(model.n_columns)
    for k in range(-1 if len(dual_rows) else 0, len(weights)):
        work = DerivativeWorkspace(
            get_array_pointer(points, 0),
            get_array_pointer(costates, max(k, 0) * points.size),
            points.shape[1],
            get_array_pointer(difference_steps, 0),
            get_array_pointer(unit_weights, 0)
            if k < 0
            else get_array_pointer(weights, k * model.n_columns),
            len(derivatives.stages) - 1,
            results,
            view_aligned_tile(memory, 0, 0),
        )
        if k < 0:
            linearize(derivatives, work, n_steps)
            count = derivatives.n_outputs * (size + 1)
            for t in range(0, n_steps, ROW_WIDTH):
                source = get_dual_rows(derivatives, results, t)
                for i in range(0, count, ROW_WIDTH):
                    target = get_array_pointer(dual_rows, t * dual_rows.shape[1] + i)
                    transpose_block(skip_rows(source, i), count - i, target, dual_rows.shape[1])
            continue
        quadratize(derivatives, work, n_steps)
        for t in range(n_steps):
            source = get_hessian_rows(derivatives, results, t)
            for i in range(size):
                for j in range(i + 1):
                    hessians[k, t, i, j] = hessians[k, t, j, i] = source[(i * size + j) * ROW_WIDTH]
    keep_alive(unit_weights)
