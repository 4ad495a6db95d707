"""Newton's method on the parameters of basis functions, with the exact Hessian from one backward sweep.

The sweep carries V's mixed derivative by x and θ beside its Hessian by x. Each channel's parameters
are padded to whole rows. A clipped control has a kink at its bound, which is rounded off.
"""

import math
from typing import NamedTuple

import numpy as np

from ..backend.jit import kernel, noinline_stage, stage
from ..backend.lanes import Lanes, fma, keep_alive, maximum, minimum, zeros
from ..backend.parallel import Threads, try_run_parallel
from ..backend.tiles import get_tile_pointer
from ..backend.vector_memory import (
    ROW_WIDTH,
    FlatPointer,
    get_array_pointer,
    load_row,
    store_vector,
)
from ..core.arrays import Array
from .lbfgs import RUNNING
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
    get_jacobian,
    get_trial_row,
    linearize_path,
    matmul,
    pad_to_row_width,
    quadratize_path,
)
from .small_matrices import factorize_ldl, solve_ldl
from .step_acceptance import (
    SecondOrderState,
    accept_first_rollout,
    accept_step,
    copy_duals,
    increase_damping,
    needs_line_search,
    record_iterate,
)
from .stepwise import build_stepwise_workspace
from .workspace import Model


class BasisParams(NamedTuple):
    rows: Array  # (M, padded B): the basis functions
    support: Array  # (M, 2)
    initial_state_jacobian: (
        Array  # (n, padded P): the first state's change with θ; empty if there is none
    )
    smoothing_widths: Array  # (U,): half the width over which each kink is rounded off


class _NewtonBuffers(NamedTuple):
    padded_size: int  # padded P
    value_mixed_hessian: FlatPointer  # (n, span): ∂²V/∂x∂θ
    q_mixed_hessian: FlatPointer  # (size, span): the same for Q
    half_hessian: FlatPointer  # (span, span): with its transpose, the Hessian
    gradient: FlatPointer  # (span,)
    total_gradient: FlatPointer  # (P,): the gradient without padding, and with the control cost
    trials: FlatPointer  # (P, ROW)
    direction: FlatPointer  # (P,)
    factor: FlatPointer  # (P, P)


@kernel
def compute_newton_memory_size(model: Model, params: SecondOrderParams) -> int:
    span = model.n_channels * pad_to_row_width(model.n_basis)
    return (
        compute_sweep_size(model, params)
        + span * (2 * len(params.step_model.rows) + 2 * span + ROW_WIDTH + 3)
        + ROW_WIDTH
    )


@stage
def _build_newton_buffers(model: Model, sweep: SweepBuffers) -> _NewtonBuffers:
    span = sweep.n_controls * pad_to_row_width(model.n_basis)
    half = advance_pointer(sweep.scratch, 2 * sweep.size * span)
    gradient = advance_pointer(half, span * span)
    trials = advance_pointer(gradient, 2 * span)
    direction = advance_pointer(trials, span * ROW_WIDTH)
    return _NewtonBuffers(
        span, sweep.scratch, advance_pointer(sweep.scratch, sweep.size * span), half, gradient,
        advance_pointer(gradient, span),
        trials, direction, advance_pointer(direction, span),
    )  # fmt: skip


@stage
def _get_padded_index(model: Model, p: int) -> int:
    return p // model.n_basis * pad_to_row_width(model.n_basis) + p % model.n_basis


@stage
def _apply_smooth_clip(u: Lanes, low: float, high: float, smoothing_width: float) -> Lanes:
    above = maximum(smoothing_width - abs(u - high), 0)
    below = maximum(smoothing_width - abs(u - low), 0)
    return fma(
        below * below - above * above, 0.25 / smoothing_width, minimum(maximum(u, low), high)
    )


@noinline_stage
def _run_forward_pass(
    model: Model,
    params: SecondOrderParams,
    bases: BasisParams,
    scratch: Array,
    theta: Array,
    step_lengths: Lanes,
) -> None:
    """Trials of θ + length × direction. Their costs end in the step costs."""
    work = build_stepwise_workspace(model, scratch, params.weights)
    sweep = build_sweep_buffers(model, params, scratch)
    memory = _build_newton_buffers(model, sweep)
    n = sweep.n_states
    control_cost = zeros(step_lengths)
    for p in range(len(theta)):
        trial = fma(step_lengths, memory.direction[p], theta[p])
        cross_term = zeros(step_lengths)
        store_vector(memory.trials, p * ROW_WIDTH, trial)
        for q in range(p):
            cross_term = fma(
                params.control_hessian[p, q], load_row(memory.trials, q * ROW_WIDTH), cross_term
            )
        control_cost = fma(
            fma(trial, 0.5 * params.control_hessian[p, p], cross_term), trial, control_cost
        )
    for i in range(n):
        state = zeros(step_lengths) + params.initial_state[i]
        for p in range(len(theta) if len(bases.initial_state_jacobian) else 0):
            state = fma(
                bases.initial_state_jacobian[i, _get_padded_index(model, p)],
                load_row(memory.trials, p * ROW_WIDTH),
                state,
            )
        store_vector(get_trial_row(params, work, i), 0, state)
    work.step_costs[0] = 0
    for t in range(model.n_total):
        for c in range(sweep.n_controls):
            u = zeros(step_lengths)
            values = get_array_pointer(bases.rows, t * bases.rows.shape[1])
            for b in range(bases.support[t, 0], bases.support[t, 1]):
                u = fma(values[b], load_row(memory.trials, (c * model.n_basis + b) * ROW_WIDTH), u)
            store_vector(
                get_trial_row(params, work, n + c),
                0,
                _apply_smooth_clip(
                    u, params.bounds[0, c], params.bounds[1, c], bases.smoothing_widths[c]
                ),
            )
        advance_trials(model, params, work, sweep, t)
    store_vector(
        get_tile_pointer(work.step_costs, 0),
        0,
        load_row(get_tile_pointer(work.step_costs, 0), 0) + control_cost,
    )


@stage
def _backpropagate_clipping(
    model: Model,
    params: SecondOrderParams,
    bases: BasisParams,
    sweep: SweepBuffers,
    theta: Array,
    t: int,
) -> None:
    """Turn Q's derivatives by the clipped controls into those by the policy's output."""
    n = sweep.n_states
    width = sweep.width
    for c in range(sweep.n_controls):
        low = params.bounds[0, c]
        high = params.bounds[1, c]
        smoothing_width = bases.smoothing_widths[c]
        if low + smoothing_width < sweep.path[t * width + n + c] < high - smoothing_width:
            continue
        u = 0.0
        for b in range(bases.support[t, 0], bases.support[t, 1]):
            u += bases.rows[t, b] * theta[c * model.n_basis + b]
        derivative = min(max(0.5 + min(high - u, u - low) / (2 * smoothing_width), 0.0), 1.0)
        for i in range(sweep.size):
            sweep.hessian[(n + c) * width + i] *= derivative
            sweep.hessian[i * width + n + c] *= derivative
        if 0 < derivative < 1:
            second_derivative = (0.5 if u - low < high - u else -0.5) / smoothing_width
            sweep.hessian[(n + c) * width + n + c] += second_derivative * sweep.gradient[n + c]
        sweep.gradient[n + c] *= derivative
        for i in range(n):
            get_jacobian(sweep, t)[i * width + n + c] *= derivative


@noinline_stage
def _compute_derivatives(
    model: Model,
    params: SecondOrderParams,
    bases: BasisParams,
    scratch: Array,
    theta: Array,
    cost: float,
) -> float:
    """Fill the gradient and half the Hessian, without the control cost. Returns merit − cost."""
    work = build_stepwise_workspace(model, scratch, params.weights)
    sweep = build_sweep_buffers(model, params, scratch)
    memory = _build_newton_buffers(model, sweep)
    n = sweep.n_states
    width = sweep.width
    block = bases.rows.shape[1]
    padded_size = memory.padded_size
    zero = zeros(load_row(sweep.path, 0))
    for k in range(0, padded_size * (2 * sweep.size + padded_size + 1), ROW_WIDTH):
        store_vector(sweep.scratch, k, zero)
    penalties = linearize_path(model, params, work, sweep, cost)
    for k in range(0, width, ROW_WIDTH):
        store_vector(sweep.costates, (model.n_total - 1) * width + k, zero)
    for t in range(model.n_total - 1, 0, -1):
        costate = advance_pointer(sweep.costates, t * width)
        backpropagate_step(sweep, t, costate, advance_pointer(costate, -width))
    quadratize_path(model, params, work, sweep)
    clear_value_function(sweep)
    for t in range(model.n_total - 1, -1, -1):
        expand_q_function(sweep, t)
        _backpropagate_clipping(model, params, bases, sweep, theta, t)
        matmul(
            get_jacobian(sweep, t),
            1,
            width,
            memory.value_mixed_hessian,
            padded_size,
            n,
            memory.q_mixed_hessian,
            sweep.size,
        )
        values = get_array_pointer(bases.rows, t * block)
        for d in range(sweep.n_controls):
            by_control = advance_pointer(sweep.hessian, (n + d) * width)
            for k in range(0, block, ROW_WIDTH):
                g = load_row(values, k)
                offset = d * block + k
                store_vector(
                    memory.gradient,
                    offset,
                    fma(g, sweep.gradient[n + d], load_row(memory.gradient, offset)),
                )
                for i in range(n):
                    store_vector(
                        memory.value_mixed_hessian,
                        i * padded_size + offset,
                        fma(
                            g,
                            by_control[i],
                            load_row(memory.q_mixed_hessian, i * padded_size + offset),
                        ),
                    )
                for c in range(sweep.n_controls):
                    row = fma(
                        g,
                        0.5 * by_control[n + c],
                        load_row(memory.q_mixed_hessian, (n + c) * padded_size + offset),
                    )
                    for b in range(bases.support[t, 0], bases.support[t, 1]):
                        entry = (c * block + b) * padded_size + offset
                        store_vector(
                            memory.half_hessian,
                            entry,
                            fma(row, values[b], load_row(memory.half_hessian, entry)),
                        )
    for i in range(len(bases.initial_state_jacobian)):
        for q in range(padded_size):
            row = memory.value_mixed_hessian[i * padded_size + q]
            for j in range(n):
                row += 0.5 * sweep.hessian[i * width + j] * bases.initial_state_jacobian[j, q]
            for p in range(padded_size):
                memory.half_hessian[p * padded_size + q] += bases.initial_state_jacobian[i, p] * row
            memory.gradient[q] += bases.initial_state_jacobian[i, q] * sweep.gradient[i]
    return penalties


@noinline_stage
def _compute_newton_direction(
    model: Model, params: SecondOrderParams, sweep: SweepBuffers, theta: Array, damping: float
) -> float:
    """Set the damped Newton direction. Returns its predicted decrease, or −1 if the model has no minimum."""
    memory = _build_newton_buffers(model, sweep)
    size = len(theta)
    gradient = memory.total_gradient
    for p in range(size):
        i = _get_padded_index(model, p)
        gradient[p] = memory.gradient[i]
        for c in range(sweep.n_controls):
            for b in range(model.n_basis):
                q = c * model.n_basis + b
                j = c * pad_to_row_width(model.n_basis) + b
                added_curvature = (
                    params.control_hessian[p, q]
                    + (damping + params.min_damping) * params.damping_metric[p, q]
                )
                memory.factor[p * size + q] = (
                    memory.half_hessian[i * memory.padded_size + j]
                    + memory.half_hessian[j * memory.padded_size + i]
                    + added_curvature
                )
                gradient[p] += params.control_hessian[p, q] * theta[q]
        memory.direction[p] = -gradient[p]
    if not factorize_ldl(memory.factor, size, size):
        return -1.0
    solve_ldl(memory.factor, size, size, memory.direction)
    predicted = 0.0
    for p in range(size):
        predicted -= 0.5 * gradient[p] * memory.direction[p]
    return abs(predicted) if abs(predicted) < math.inf else -1.0


@kernel
def run_newton(
    model: Model, params: SecondOrderParams, bases: BasisParams, state: SecondOrderState, indices: Array,
    max_iter: int, persistent: Array, first: int, last: int, threads: Threads,
) -> None:  # fmt: skip
    """Run up to `max_iter` iterations from each start. The arguments are those of `run_ddp`."""
    if try_run_parallel(
        threads, (model, params, bases, state, indices, max_iter, persistent), first, last, ()
    ):
        return
    memory = persistent if len(persistent) else np.zeros(compute_newton_memory_size(model, params))
    work = build_stepwise_workspace(model, memory, params.weights)
    sweep = build_sweep_buffers(model, params, memory)
    step_lengths = load_row(get_array_pointer(params.step_lengths, 0), 0)
    direction = _build_newton_buffers(model, sweep).direction
    for k in indices[first:last]:
        theta = state.thetas[k]
        for p in range(len(theta)):
            direction[p] = 0
        _run_forward_pass(model, params, bases, memory, theta, step_lengths)
        if not accept_first_rollout(model, work, sweep, state, k):
            continue
        is_stale = True
        for iteration in range(max_iter):
            if state.statuses[k] != RUNNING:
                break
            if is_stale:
                state.merits[k] = state.costs[k] + _compute_derivatives(
                    model, params, bases, memory, theta, state.costs[k]
                )
            state.sweep_counts[k] += 1
            is_stale = False
            predicted = -1.0
            damping = state.dampings[k]
            while predicted < 0 and state.statuses[k] == RUNNING:
                predicted = _compute_newton_direction(
                    model, params, sweep, theta, state.dampings[k]
                )
                if predicted < 0:
                    increase_damping(state, k)
            if predicted >= 0 and needs_line_search(
                params, state, k, predicted, state.dampings[k] > damping
            ):
                _run_forward_pass(model, params, bases, memory, theta, step_lengths)
                lane, is_stale = accept_step(model, params, work, sweep, state, k, predicted)
                for p in range(len(theta) if lane >= 0 else 0):
                    theta[p] += params.step_lengths[lane] * direction[p]
            if len(state.iterates):
                record_iterate(state, k, iteration)
        copy_duals(state, k, sweep, True)
    keep_alive(memory)
