"""The passes of DDP with bounded controls: the backward Riccati recursion, and the rollouts under its gains.

The gains are (M, U, width) at the start of the sweep's `scratch`: a row of K, then k at index n.
"""

import math

from ..backend.jit import kernel, noinline_stage, stage
from ..backend.lanes import Lanes, fma, maximum, minimum, zeros
from ..backend.tiles import get_tile_pointer
from ..backend.vector_memory import (
    ROW_WIDTH,
    FlatPointer,
    load_row,
    store_vector,
)
from ..core.arrays import Array
from .quadratic_expansion import (
    SecondOrderParams,
    SweepBuffers,
    advance_pointer,
    advance_trials,
    backpropagate_step,
    build_sweep_buffers,
    clear_value_function,
    compute_sweep_size,
    expand_q_function,
    get_trial_row,
    linearize_path,
    pad_to_row_width,
    quadratize_path,
)
from .small_matrices import BoxQP, solve_box_qp
from .stepwise import build_stepwise_workspace
from .workspace import Model

STATE_DAMPING = 0.03


@kernel
def compute_ddp_memory_size(model: Model, params: SecondOrderParams) -> int:
    m = model.n_channels
    return (
        compute_sweep_size(model, params)
        + model.n_total * m * pad_to_row_width(len(params.step_model.rows))
        + m * (m + 5)
        + 2 * ROW_WIDTH
    )


@stage
def get_gain_row(model: Model, sweep: SweepBuffers, t: int, c: int) -> FlatPointer:
    return advance_pointer(sweep.scratch, (t * sweep.n_controls + c) * sweep.width)


@stage
def _build_box_qp(model: Model, sweep: SweepBuffers) -> BoxQP:
    n = sweep.n_states
    m = sweep.n_controls
    lower = get_gain_row(model, sweep, model.n_total, 0)
    upper = advance_pointer(lower, m)
    step = advance_pointer(lower, 2 * m)
    is_free = advance_pointer(lower, 3 * m)
    hessian = advance_pointer(sweep.hessian, n * sweep.width + n)
    slope = advance_pointer(sweep.gradient, n)
    move = advance_pointer(lower, 4 * m)
    factor = advance_pointer(lower, 5 * m)
    return BoxQP(m, hessian, sweep.width, slope, lower, upper, step, is_free, factor, move)


@stage
def _eliminate_controls(model: Model, sweep: SweepBuffers, qp: BoxQP, t: int) -> None:
    """K = −Quu⁻¹ Qux for the free controls; then Vxx = Qxx + Qxu K and Vx = Qx + Qxu k."""
    n = sweep.n_states
    m = qp.size
    width = sweep.width
    gains = get_gain_row(model, sweep, t, 0)
    for c in range(0, pad_to_row_width(n), ROW_WIDTH):
        gradient = load_row(sweep.gradient, c)
        for i in range(m):
            mixed = load_row(sweep.hessian, (n + i) * width + c)
            gradient = fma(qp.step[i], mixed, gradient)
            total = mixed * -qp.is_free[i]
            for j in range(i):
                total = fma(-qp.factor[i * m + j], load_row(gains, j * width + c), total)
            store_vector(gains, i * width + c, total)
        store_vector(sweep.gradient, c, gradient)
        for i in range(m - 1, -1, -1):
            total = load_row(gains, i * width + c) * qp.factor[i * m + i]
            for j in range(i + 1, m):
                total = fma(-qp.factor[j * m + i], load_row(gains, j * width + c), total)
            store_vector(gains, i * width + c, total)
        for r in range(n):
            total = load_row(sweep.hessian, r * width + c)
            for i in range(m):
                total = fma(
                    sweep.hessian[(n + i) * width + r], load_row(gains, i * width + c), total
                )
            store_vector(sweep.hessian, r * width + c, total)
    for i in range(m):
        gains[i * width + n] = qp.step[i]


@stage
def compute_costates(model: Model, params: SecondOrderParams, sweep: SweepBuffers) -> None:
    """The gradient of the cost-to-go under the current feedback: λ = Qx + Kᵀ Qu.

    It is DDP's Vx but for the lag of K. Without feedback, it would diverge for an unstable system.
    """
    n = sweep.n_states
    for t in range(model.n_total - 1, 0, -1):
        backpropagate_step(
            sweep, t, advance_pointer(sweep.costates, t * sweep.width), sweep.gradient
        )
        u = advance_pointer(sweep.path, t * sweep.width + n)
        for k in range(0, n, ROW_WIDTH):
            costate = load_row(sweep.gradient, k)
            for c in range(sweep.n_controls):
                partial = sweep.gradient[n + c]
                for d in range(sweep.n_controls):
                    partial += params.control_hessian[c, d] * u[d]
                costate = fma(partial, load_row(get_gain_row(model, sweep, t, c), k), costate)
            store_vector(sweep.costates, (t - 1) * sweep.width + k, costate)


@noinline_stage
def run_backward_pass(
    model: Model,
    params: SecondOrderParams,
    scratch: Array,
    damping: float,
    cost: float,
    has_defects: bool,
) -> float:
    """The Riccati recursion. Returns the predicted decrease, or −1 where the model has no minimum."""
    sweep = build_sweep_buffers(model, params, scratch)
    n = sweep.n_states
    m = sweep.n_controls
    qp = _build_box_qp(model, sweep)
    predicted = 0.0
    clear_value_function(sweep)
    # Damping only the controls would also weaken the feedback that an unstable system needs. So
    # moving a state across its range is penalized by a fraction of the cost too.
    state_regularization = damping * STATE_DAMPING * cost / model.n_total
    for t in range(model.n_total - 1, -1, -1):
        if has_defects:
            # The model of V is about the path's next state, and the step reaches it plus the defect.
            for k in range(0, n, ROW_WIDTH):
                gradient = load_row(sweep.gradient, k)
                for i in range(n):
                    row = load_row(sweep.hessian, i * sweep.width + k)
                    gradient = fma(sweep.defects[t * sweep.width + i], row, gradient)
                store_vector(sweep.gradient, k, gradient)
        expand_q_function(sweep, t)
        u = advance_pointer(sweep.path, t * sweep.width + n)
        for i in range(n if damping else 0):
            sweep.hessian[i * sweep.width + i] += state_regularization / sweep.ranges[i] ** 2
        for i in range(m):
            qp.lower[i] = params.bounds[0, i] - u[i]
            qp.upper[i] = params.bounds[1, i] - u[i]
            for j in range(m):
                qp.gradient[i] += params.control_hessian[i, j] * u[j]
                qp.hessian[i * qp.stride + j] += (
                    params.control_hessian[i, j]
                    + (damping + params.min_damping) * params.damping_metric[i, j]
                )
        if not solve_box_qp(qp):
            return -1.0
        for i in range(m):
            curvature = 0.0
            for j in range(m):
                curvature += qp.hessian[i * qp.stride + j] * qp.step[j]
            predicted -= qp.step[i] * (qp.gradient[i] + 0.5 * curvature)
        _eliminate_controls(model, sweep, qp, t)
    return abs(predicted) if abs(predicted) < math.inf else -1.0


@noinline_stage
def run_linearization(
    model: Model, params: SecondOrderParams, scratch: Array, cost: float
) -> float:
    """`linearize_path`, compiled once for all of its callers. The costates become zero."""
    work = build_stepwise_workspace(model, scratch, params.weights)
    sweep = build_sweep_buffers(model, params, scratch)
    for k in range(0, model.n_total * sweep.width * params.derivatives.reads_costates, ROW_WIDTH):
        store_vector(sweep.costates, k, zeros(load_row(sweep.path, 0)))
    return linearize_path(model, params, work, sweep, cost)


@noinline_stage
def run_quadratization(model: Model, params: SecondOrderParams, scratch: Array) -> None:
    """`quadratize_path`, compiled once for all of its callers."""
    work = build_stepwise_workspace(model, scratch, params.weights)
    quadratize_path(model, params, work, build_sweep_buffers(model, params, scratch))


@noinline_stage
def run_forward_pass(
    model: Model,
    params: SecondOrderParams,
    scratch: Array,
    step_lengths: Lanes,
    feedback: Lanes,
    has_defects: bool,
) -> None:
    """Trials of u = ū + length × k + feedback × K (x − x̄). Their costs end in the step costs."""
    work = build_stepwise_workspace(model, scratch, params.weights)
    sweep = build_sweep_buffers(model, params, scratch)
    n = sweep.n_states
    m = sweep.n_controls
    control_cost = zeros(step_lengths)
    work.step_costs[0] = 0
    for i in range(n):
        work.trace[params.step_model.rows[i]] = params.initial_state[i]
    for t in range(model.n_total):
        z = advance_pointer(sweep.path, t * sweep.width)
        for c in range(m):
            gains = get_gain_row(model, sweep, t, c)
            change = zeros(step_lengths)
            for i in range(n):
                change = fma(gains[i], load_row(get_trial_row(params, work, i), 0) - z[i], change)
            u = fma(change, feedback, fma(step_lengths, gains[n], z[n + c]))
            u = minimum(maximum(u, params.bounds[0, c]), params.bounds[1, c])
            store_vector(get_trial_row(params, work, n + c), 0, u)
            for d in range(c + 1):
                coefficient = params.control_hessian[c, d] * (0.5 if c == d else 1.0)
                control_cost = fma(
                    u * coefficient, load_row(get_trial_row(params, work, n + d), 0), control_cost
                )
        advance_trials(model, params, work, sweep, t)
        for i in range(n if has_defects else 0):
            state = get_trial_row(params, work, i)
            store_vector(
                state,
                0,
                fma(step_lengths - 1, sweep.defects[t * sweep.width + i], load_row(state, 0)),
            )
    store_vector(
        get_tile_pointer(work.step_costs, 0),
        0,
        load_row(get_tile_pointer(work.step_costs, 0), 0) + control_cost,
    )


@stage
def store_controls(model: Model, sweep: SweepBuffers, theta: Array) -> None:
    for t in range(model.n_total):
        for c in range(sweep.n_controls):
            theta[c * model.n_total + t] = sweep.path[t * sweep.width + sweep.n_states + c]
