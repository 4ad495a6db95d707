"""DDP from states that do not follow the dynamics: feasibility-driven DDP (Mastalli et al. 2020).

A *defect* is the state that a step reaches, less the next state of the path. A step of length α scales
every defect by 1 − α, and its rollout follows the path under feedback. So an unstable system never
runs open loop. The first full step makes the path a rollout, from which plain DDP continues.
"""

import math

from ..backend.jit import noinline_stage, stage
from ..backend.lanes import fma, lane_sum, zeros
from ..backend.vector_memory import ROW_WIDTH, FlatPointer, get_array_pointer, load_row
from ..core.arrays import Array
from .derivative_program import get_dual_rows
from .quadratic_expansion import (
    SecondOrderParams,
    SweepBuffers,
    advance_pointer,
    build_sweep_buffers,
    get_jacobian,
    take_trial,
)
from .riccati import (
    get_gain_row,
    run_backward_pass,
    run_forward_pass,
    run_linearization,
    run_quadratization,
    store_controls,
)
from .step_acceptance import (
    DAMPING_GROWTH,
    MAX_DAMPING,
    compute_trial_merits,
)
from .stepwise import build_stepwise_workspace
from .workspace import Model

# A trial is accepted if it achieves this fraction of a predicted decrease of the cost. Closing the
# defects may raise the cost instead, by at most this multiple of the predicted increase.
MIN_DECREASE_RATIO = 0.1
MAX_INCREASE_RATIO = 2.0
# A rollout whose cost is within this fraction of the constant path's stays near a stable equilibrium.
EQUILIBRIUM_TOLERANCE = 0.01


@stage
def _measure_path(
    model: Model, params: SecondOrderParams, sweep: SweepBuffers
) -> tuple[float, bool]:
    """Fill the defects from the linearization. Returns the path's cost, and whether it has a defect."""
    n = sweep.n_states
    dual_stride = (sweep.size + 1) * ROW_WIDTH
    cost = 0.0
    has_defect = False
    for t in range(model.n_total):
        dual_rows = get_dual_rows(params.derivatives, sweep.derivative_memory, t)
        values = advance_pointer(dual_rows, sweep.size * ROW_WIDTH)
        z = advance_pointer(sweep.path, t * sweep.width)
        # The terminal cost reads the state that the last step reaches, so that step has no defect.
        for i in range(n if t + 1 < model.n_total else 0):
            sweep.defects[t * sweep.width + i] = values[i * dual_stride] - z[sweep.width + i]
            has_defect |= sweep.defects[t * sweep.width + i] != 0
        for column in range(model.n_columns - sweep.constraints.n_columns):
            cost += params.weights[column] * values[(n + column) * dual_stride]
        for c in range(sweep.n_controls):
            for d in range(sweep.n_controls):
                cost += 0.5 * z[n + c] * params.control_hessian[c, d] * z[n + d]
    return cost, has_defect


@stage
def _compute_dot_product(left: FlatPointer, right: FlatPointer, width: int) -> float:
    total = zeros(load_row(left, 0))
    for k in range(0, width, ROW_WIDTH):
        total = fma(load_row(left, k), load_row(right, k), total)
    return float(lane_sum(total))


@stage
def _predict_cost_change(
    model: Model, params: SecondOrderParams, sweep: SweepBuffers
) -> tuple[float, float]:
    """(a, b) such that the model's cost changes by α a + α² b in a step of length α."""
    n = sweep.n_states
    width = sweep.width
    change = sweep.product
    next_change = sweep.gradient
    linear = 0.0
    quadratic = 0.0
    for i in range(width):
        change[i] = 0
    for t in range(model.n_total):
        jacobian = get_jacobian(sweep, t)
        for c in range(sweep.n_controls):
            gains = get_gain_row(model, sweep, t, c)
            change[n + c] = gains[n]
            for i in range(n):
                change[n + c] += gains[i] * change[i]
        for i in range(sweep.size):
            linear += jacobian[n * width + i] * change[i]
            row = advance_pointer(sweep.step_hessians, (t * sweep.size + i) * width)
            quadratic += 0.5 * change[i] * _compute_dot_product(row, change, width)
        for c in range(sweep.n_controls):
            for d in range(sweep.n_controls):
                scaled = change[n + c] * params.control_hessian[c, d]
                linear += scaled * sweep.path[t * width + n + d]
                quadratic += 0.5 * scaled * change[n + d]
        for i in range(n):
            row = advance_pointer(jacobian, i * width)
            next_change[i] = sweep.defects[t * width + i] + _compute_dot_product(row, change, width)
        for i in range(n):
            change[i] = next_change[i]
    return linear, quadratic


@noinline_stage
def close_defects(
    model: Model,
    params: SecondOrderParams,
    memory: Array,
    states: Array,
    theta: Array,
    max_iter: int,
) -> int:
    """Replace `theta` by controls whose rollout is near `states` (M, n), and return the number of sweeps.

    A single row of `states` is held throughout. `theta` stays as it is if its own rollout stays near
    that state, or if the defects do not close in `max_iter` iterations.
    """
    work = build_stepwise_workspace(model, memory, params.weights)
    sweep = build_sweep_buffers(model, params, memory)
    n = sweep.n_states
    for t in range(model.n_total):
        for i in range(n):
            sweep.path[t * sweep.width + i] = states[min(t, len(states) - 1), i]
        for c in range(sweep.n_controls):
            u = min(max(theta[c * model.n_total + t], params.bounds[0, c]), params.bounds[1, c])
            sweep.path[t * sweep.width + n + c] = u
    step_lengths = load_row(get_array_pointer(params.step_lengths, 0), 0)
    damping = 0.0
    length = 1.0
    cost = 0.0
    n_sweeps = 0
    while n_sweeps < max_iter and damping <= MAX_DAMPING:
        if length > 0:
            penalties = run_linearization(model, params, memory, params.typical_cost)
            cost, has_defect = _measure_path(model, params, sweep)
            cost += penalties
            if not (has_defect and abs(cost) < math.inf):
                break
            if len(states) == 1 and n_sweeps == 0:
                zero = zeros(step_lengths)
                run_forward_pass(model, params, memory, zero, zero, False)
                compute_trial_merits(model, work, sweep)
                if abs(sweep.merits[0] - cost) <= EQUILIBRIUM_TOLERANCE * abs(cost):
                    break
            run_quadratization(model, params, memory)  # The costates are zero: Gauss-Newton.
        n_sweeps += 1
        length = 0.0
        best = 0
        if run_backward_pass(model, params, memory, damping, abs(cost), True) >= 0:
            linear, quadratic = _predict_cost_change(model, params, sweep)
            run_forward_pass(model, params, memory, step_lengths, zeros(step_lengths) + 1, True)
            compute_trial_merits(model, work, sweep)
            for lane in range(ROW_WIDTH):
                trial = params.step_lengths[lane]
                predicted = trial * (linear + trial * quadratic)
                allowed = predicted * (MIN_DECREASE_RATIO if predicted < 0 else MAX_INCREASE_RATIO)
                if length < trial <= 1 and sweep.merits[lane] - cost <= allowed:
                    length = trial
                    best = lane
        if length > 0:
            take_trial(model, sweep, best)
        if length == 1:
            store_controls(model, sweep, theta)
            break
        if length < 0.02:
            damping = max(1.0, DAMPING_GROWTH * damping)
        elif length >= 0.5:
            damping /= DAMPING_GROWTH
    return n_sweeps
