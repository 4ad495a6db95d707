"""What DDP and Newton's method share: a step's quadratic model, and rollouts with a trial in each lane.

With z = (x, u), the model is of Q(z) = cost(z) + V(next state). The rows of small matrices are padded
to `width`.
"""

from typing import NamedTuple

from ..backend.jit import noinline_stage, stage
from ..backend.lanes import LANES, fma, maximum, minimum, zeros
from ..backend.tiles import get_tile_pointer, view_aligned_tile
from ..backend.transposition import transpose_block
from ..backend.vector_memory import (
    ROW_WIDTH,
    FlatPointer,
    cast_pointer_like,
    get_array_pointer,
    load_row,
    store_vector,
)
from ..core.arrays import Array
from .augmented_lagrangian import (
    ConstraintBuffers,
    add_penalty_gradient,
    add_penalty_hessian,
    measure_constraints,
)
from .derivative_program import (
    FINITE_DIFFERENCE_STEP,
    Derivatives,
    DerivativeWorkspace,
    compute_derivative_memory_size,
    get_dual_rows,
    get_hessian_rows,
    linearize,
    load_at,
    quadratize,
    skip_rows,
    store_at,
)
from .stepwise import StepModel, count_stepwise_rows, simulate_step
from .workspace import Model, Workspace

# A variable's range is at least this fraction of its magnitude, so that differences exceed rounding.
MIN_RELATIVE_RANGE = 1e-6
MIN_SPARSE_SIZE = 20


class SecondOrderParams(NamedTuple):
    """A weighted problem, for single steps."""

    step_model: StepModel
    derivatives: Derivatives
    weights: Array  # (F + 1 + C,); zero for the constraints
    initial_state: Array  # (n,)
    bounds: Array  # (2, U)
    min_ranges: Array  # of each entry of z
    control_hessian: Array  # of the control cost, over one step's controls or else over θ
    damping_metric: Array  # of the same shape: what the damping multiplies
    min_damping: float
    typical_cost: float
    tolerance: float  # the relative decrease that the last step predicts
    accurate_step_tolerance: float  # the same, for a step that achieves its prediction
    constraint_bounds: Array  # see `ConstraintBuffers`
    step_lengths: Array  # (ROW_WIDTH,): of the line search


class SweepBuffers(NamedTuple):
    n_states: int
    n_controls: int
    size: int  # of z
    width: int
    path: FlatPointer  # (M + 1, width)
    trials: FlatPointer  # (M + 1, size, ROW_WIDTH)
    ranges: FlatPointer  # (width,): of each entry of z along the path
    difference_steps: FlatPointer  # (width,)
    merits: FlatPointer  # (ROW_WIDTH,): of the trials
    costates: FlatPointer  # (M, width)
    defects: FlatPointer  # (M, width): see `multiple_shooting`
    jacobians: (
        FlatPointer  # (M, n + 1, width): of the next state, then the weighted cost's gradient
    )
    step_hessians: FlatPointer  # (M, size, width): of the weighted cost + costate · next state
    product: FlatPointer  # (n, width)
    hessian: FlatPointer  # (size, width) of Q; between steps, that of V is in its corner
    gradient: FlatPointer  # (width,), likewise
    derivative_memory: FlatPointer
    constraints: ConstraintBuffers
    scratch: FlatPointer  # for the solver


@stage
def pad_to_row_width(count: int) -> int:
    return (count + ROW_WIDTH - 1) & -ROW_WIDTH


@stage
def _count_constraint_memory(params: SecondOrderParams) -> int:
    count, _, n_steps = params.constraint_bounds.shape
    return int(count * (n_steps * (2 + ROW_WIDTH) + ROW_WIDTH))


@stage
def compute_sweep_size(model: Model, params: SecondOrderParams) -> int:
    """The numbers that a stepwise workspace and `SweepBuffers` take, without their `scratch`."""
    size = len(params.step_model.rows)
    width = pad_to_row_width(size)
    per_step = width * (len(params.step_model.states) + size + 4) + size * ROW_WIDTH
    return (
        (count_stepwise_rows(model) + 1) * LANES
        + (model.n_total + ROW_WIDTH) * per_step
        + (2 * size + 5) * width
        + _count_constraint_memory(params)
        + compute_derivative_memory_size(params.derivatives, model.n_total)
    )


@stage
def advance_pointer(pointer: FlatPointer, count: int) -> FlatPointer:
    return cast_pointer_like(pointer, pointer, count)


@stage
def build_sweep_buffers(model: Model, params: SecondOrderParams, memory: Array) -> SweepBuffers:
    n = len(params.step_model.states)
    size = n + len(params.step_model.controls)
    width = pad_to_row_width(size)
    n_rows = model.n_total + ROW_WIDTH
    path = get_tile_pointer(view_aligned_tile(memory, count_stepwise_rows(model), 1), 0)
    trials = advance_pointer(path, n_rows * width)
    ranges = advance_pointer(trials, n_rows * size * ROW_WIDTH)
    merits = advance_pointer(ranges, 2 * width)
    costates = advance_pointer(merits, width)
    defects = advance_pointer(costates, n_rows * width)
    jacobians = advance_pointer(defects, n_rows * width)
    step_hessians = advance_pointer(jacobians, n_rows * (n + 1) * width)
    product = advance_pointer(step_hessians, n_rows * size * width)
    hessian = advance_pointer(product, size * width)
    derivative_memory = advance_pointer(hessian, (size + 2) * width)
    duals = advance_pointer(
        derivative_memory, compute_derivative_memory_size(params.derivatives, model.n_total)
    )
    count, _, n_steps = params.constraint_bounds.shape
    values = advance_pointer(duals, count * (n_steps + ROW_WIDTH))
    constraints = ConstraintBuffers(
        count, n_steps, size, get_array_pointer(params.constraint_bounds, 0), duals, values,
        advance_pointer(values, count * n_steps),
    )  # fmt: skip
    return SweepBuffers(
        n, size - n, size, width, path, trials, ranges, advance_pointer(ranges, width), merits, costates,
        defects, jacobians, step_hessians, product, hessian, advance_pointer(hessian, size * width),
        derivative_memory, constraints, advance_pointer(duals, _count_constraint_memory(params)),
    )  # fmt: skip


@stage
def get_trial_row(params: SecondOrderParams, work: Workspace, i: int) -> FlatPointer:
    """Entry i of z, for the step that is about to be taken."""
    return get_tile_pointer(work.trace, params.step_model.rows[i])


@stage
def advance_trials(
    model: Model, params: SecondOrderParams, work: Workspace, sweep: SweepBuffers, t: int
) -> None:
    """Record the trials' z at step t, and take that step."""
    for i in range(sweep.size):
        store_at(sweep.trials, t * sweep.size + i, load_row(get_trial_row(params, work, i), 0))
    constraints = sweep.constraints
    first_column = model.n_columns - constraints.n_columns
    for c in range(constraints.n_columns):
        work.totals[first_column + c] = 0
    simulate_step(model, params.step_model, work, t, ROW_WIDTH)
    for c in range(constraints.n_columns):
        value = load_row(get_tile_pointer(work.totals, first_column + c), 0)
        store_at(constraints.trials, c * constraints.n_steps + t, value)
    for i in range(sweep.n_states):
        state = load_row(get_trial_row(params, work, i), model.n_rows * LANES)
        store_vector(get_trial_row(params, work, i), 0, state)
        if t + 1 == model.n_total:
            store_at(sweep.trials, (t + 1) * sweep.size + i, state)


@stage
def take_trial(model: Model, sweep: SweepBuffers, lane: int) -> None:
    """Make the trial in `lane` the path."""
    for t in range(model.n_total + 1):
        for i in range(sweep.size):
            sweep.path[t * sweep.width + i] = sweep.trials[(t * sweep.size + i) * ROW_WIDTH + lane]
    constraints = sweep.constraints
    for c in range(constraints.n_columns):
        for entry in range(c * constraints.n_steps, c * constraints.n_steps + model.n_total):
            constraints.values[entry] = constraints.trials[entry * ROW_WIDTH + lane]


@stage
def _build_derivative_workspace(
    params: SecondOrderParams, work: Workspace, sweep: SweepBuffers
) -> DerivativeWorkspace:
    return DerivativeWorkspace(
        sweep.path, sweep.costates, sweep.width, sweep.difference_steps,
        get_array_pointer(params.weights, 0), 1, sweep.derivative_memory, work.trace,
    )  # fmt: skip


@stage
def get_jacobian(sweep: SweepBuffers, t: int) -> FlatPointer:
    return advance_pointer(sweep.jacobians, t * (sweep.n_states + 1) * sweep.width)


@stage
def _get_constraint_rows(params: SecondOrderParams, sweep: SweepBuffers, t: int) -> FlatPointer:
    rows = get_dual_rows(params.derivatives, sweep.derivative_memory, t)
    return skip_rows(
        rows, (params.derivatives.n_outputs - sweep.constraints.n_columns) * (sweep.size + 1)
    )


@stage
def linearize_path(
    model: Model, params: SecondOrderParams, work: Workspace, sweep: SweepBuffers, cost: float
) -> float:
    """Fill `ranges` and `jacobians`, and return merit − cost."""
    n = sweep.n_states
    size = sweep.size
    for k in range(0, sweep.width, ROW_WIDTH):
        low = high = load_row(sweep.path, k)
        for t in range(1, model.n_total):
            z = load_row(sweep.path, t * sweep.width + k)
            low = minimum(z, low)
            high = maximum(z, high)
        store_vector(sweep.ranges, k, maximum(high - low, abs(high) * MIN_RELATIVE_RANGE))
    for i in range(size):
        sweep.difference_steps[i] = FINITE_DIFFERENCE_STEP * max(
            sweep.ranges[i], params.min_ranges[i]
        )
    linearize(params.derivatives, _build_derivative_workspace(params, work, sweep), model.n_total)
    constraints = sweep.constraints
    penalties = 0.0
    if constraints.n_columns:
        penalties = measure_constraints(
            constraints, _get_constraint_rows(params, sweep, 0), params.derivatives.group_size,
            sweep.ranges, get_array_pointer(params.min_ranges, 0), abs(cost), params.typical_cost,
        )  # fmt: skip
    for i in range(size):
        sweep.ranges[i] = max(sweep.ranges[i], params.min_ranges[i])
    for t in range(0, model.n_total, ROW_WIDTH):
        rows = get_dual_rows(params.derivatives, sweep.derivative_memory, t)
        columns = skip_rows(rows, n * (size + 1))
        for j in range(size):
            total = load_at(columns, j) * params.weights[0]
            for column in range(1, model.n_columns - constraints.n_columns):
                total = fma(
                    load_at(columns, column * (size + 1) + j), params.weights[column], total
                )
            store_at(columns, j, total)
        if constraints.n_columns:
            add_penalty_gradient(constraints, t, _get_constraint_rows(params, sweep, t), columns)
        for i in range(n + 1):
            for k in range(0, sweep.width, ROW_WIDTH):
                target = advance_pointer(get_jacobian(sweep, t), i * sweep.width + k)
                transpose_block(
                    skip_rows(rows, i * (size + 1) + k), size - k, target, (n + 1) * sweep.width
                )
    return penalties


@stage
def backpropagate_step(sweep: SweepBuffers, t: int, costate: FlatPointer, out: FlatPointer) -> None:
    """The gradient by z of the weighted cost + costate · next state. `out` must not be `costate`."""
    jacobian = get_jacobian(sweep, t)
    for k in range(0, sweep.width, ROW_WIDTH):
        total = load_row(jacobian, sweep.n_states * sweep.width + k)
        for i in range(sweep.n_states):
            total = fma(costate[i], load_row(jacobian, i * sweep.width + k), total)
        store_vector(out, k, total)


@stage
def quadratize_path(
    model: Model, params: SecondOrderParams, work: Workspace, sweep: SweepBuffers
) -> None:
    """Fill `step_hessians`, given `costates`."""
    size = sweep.size
    quadratize(params.derivatives, _build_derivative_workspace(params, work, sweep), model.n_total)
    for t in range(0, model.n_total, ROW_WIDTH):
        rows = get_hessian_rows(params.derivatives, sweep.derivative_memory, t)
        if sweep.constraints.n_columns:
            add_penalty_hessian(sweep.constraints, t, _get_constraint_rows(params, sweep, t), rows)
        for i in range(size):
            for j in range(i + 1, size):
                store_at(rows, i * size + j, load_at(rows, j * size + i))
            for k in range(0, sweep.width, ROW_WIDTH):
                target = advance_pointer(sweep.step_hessians, (t * size + i) * sweep.width + k)
                transpose_block(skip_rows(rows, i * size + k), size - k, target, size * sweep.width)


@stage
def clear_value_function(sweep: SweepBuffers) -> None:
    zero = zeros(load_row(sweep.path, 0))
    for k in range(0, sweep.width, ROW_WIDTH):
        store_vector(sweep.gradient, k, zero)
        for i in range(sweep.n_states):
            store_vector(sweep.hessian, i * sweep.width + k, zero)


@noinline_stage
def _try_sparse_matmul(
    left: FlatPointer, row_stride: int, column_stride: int, right: FlatPointer, width: int, inner: int,
    out: FlatPointer, n_rows: int,
) -> bool:  # fmt: skip
    """As `matmul`, if most of `left` is zero, as it is for many independent channels."""
    n_nonzeros = 0
    for r in range(n_rows):
        for k in range(inner):
            n_nonzeros += left[r * row_stride + k * column_stride] != 0
    if 4 * n_nonzeros > n_rows * inner:
        return False
    for r in range(n_rows):
        for c in range(r * width, (r + 1) * width, ROW_WIDTH):
            store_vector(out, c, zeros(load_row(right, 0)))
        for k in range(inner):
            factor = left[r * row_stride + k * column_stride]
            for c in range(0, width if factor != 0 else 0, ROW_WIDTH):
                total = fma(factor, load_row(right, k * width + c), load_row(out, r * width + c))
                store_vector(out, r * width + c, total)
    return True


@stage
def matmul(
    left: FlatPointer, row_stride: int, column_stride: int, right: FlatPointer, width: int, inner: int,
    out: FlatPointer, n_rows: int,
) -> None:  # fmt: skip
    """out[r] = Σₖ left[r × row_stride + k × column_stride] × right[k], for rows of `width` numbers."""
    if inner >= MIN_SPARSE_SIZE and _try_sparse_matmul(
        left, row_stride, column_stride, right, width, inner, out, n_rows
    ):
        return
    for c in range(0, width, ROW_WIDTH):
        # Four rows at a time share the loads, and hide the latency of each sum.
        for r0 in range(0, n_rows, 4):
            r1 = min(r0 + 1, n_rows - 1)
            r2 = min(r0 + 2, n_rows - 1)
            r3 = min(r0 + 3, n_rows - 1)
            sum0 = sum1 = sum2 = sum3 = zeros(load_row(right, 0))
            for k in range(inner):
                row = load_row(right, k * width + c)
                column = advance_pointer(left, k * column_stride)
                sum0 = fma(column[r0 * row_stride], row, sum0)
                sum1 = fma(column[r1 * row_stride], row, sum1)
                sum2 = fma(column[r2 * row_stride], row, sum2)
                sum3 = fma(column[r3 * row_stride], row, sum3)
            store_vector(out, r0 * width + c, sum0)
            store_vector(out, r1 * width + c, sum1)
            store_vector(out, r2 * width + c, sum2)
            store_vector(out, r3 * width + c, sum3)


@stage
def expand_q_function(sweep: SweepBuffers, t: int) -> None:
    """Turn the gradient and Hessian of V after step t into those of Q."""
    n = sweep.n_states
    size = sweep.size
    width = sweep.width
    jacobian = get_jacobian(sweep, t)
    backpropagate_step(sweep, t, sweep.gradient, sweep.product)
    for k in range(0, width, ROW_WIDTH):
        store_vector(sweep.gradient, k, load_row(sweep.product, k))
    matmul(sweep.hessian, width, 1, jacobian, width, n, sweep.product, n)
    matmul(jacobian, 1, width, sweep.product, width, n, sweep.hessian, size)
    for k in range(0, size * width, ROW_WIDTH):
        store_vector(
            sweep.hessian,
            k,
            load_row(sweep.hessian, k) + load_row(sweep.step_hessians, t * size * width + k),
        )
    # Unstable dynamics would amplify the asymmetry that rounding leaves.
    if t & 7 == 0:
        for i in range(size):
            for j in range(i):
                sweep.hessian[i * width + j] = sweep.hessian[j * width + i]
