"""Differential dynamic programming with bounded controls (Jacobson and Mayne 1970; Tassa, Mansard
and Todorov 2014), for a system with a control at each step.
"""

import numpy as np

from ..backend.jit import kernel, stage
from ..backend.lanes import keep_alive, select_if_less, zeros
from ..backend.parallel import Threads, try_run_parallel
from ..backend.vector_memory import (
    ROW_WIDTH,
    get_array_pointer,
    load_row,
    store_vector,
)
from ..core.arrays import Array
from .lbfgs import RUNNING
from .multiple_shooting import close_defects
from .quadratic_expansion import (
    SecondOrderParams,
    SweepBuffers,
    build_sweep_buffers,
)
from .riccati import (
    compute_costates,
    compute_ddp_memory_size,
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


@stage
def _differentiate_path(
    model: Model,
    params: SecondOrderParams,
    scratch: Array,
    has_gains: bool,
    damping: float,
    cost: float,
) -> float:
    """Fill the steps' Jacobians and Hessians, and return merit − cost.

    The costates need feedback gains. The first come from the Gauss-Newton model, whose costates are zero.
    """
    penalties = run_linearization(model, params, scratch, cost)
    if params.derivatives.reads_costates:
        if not has_gains:
            run_quadratization(model, params, scratch)
            merit = cost + abs(penalties)
            while (
                damping <= MAX_DAMPING
                and run_backward_pass(model, params, scratch, damping, merit, False) < 0
            ):
                damping = max(1.0, DAMPING_GROWTH * damping)
        compute_costates(model, params, build_sweep_buffers(model, params, scratch))
    run_quadratization(model, params, scratch)
    return penalties


@stage
def _load_controls(model: Model, sweep: SweepBuffers, theta: Array, keeps_gains: bool) -> None:
    """Set the controls to θ's. Gains that are kept move one step earlier, with their path."""
    for t in range(model.n_total):
        later = min(t + 1, model.n_total - 1)
        for k in range(0, sweep.width, ROW_WIDTH):
            state = load_row(sweep.path, (t + 1) * sweep.width + k)
            store_vector(sweep.path, t * sweep.width + k, state if keeps_gains else zeros(state))
            for c in range(sweep.n_controls):
                gains = load_row(get_gain_row(model, sweep, later, c), k)
                store_vector(
                    get_gain_row(model, sweep, t, c), k, gains if keeps_gains else zeros(gains)
                )
        for c in range(sweep.n_controls):
            sweep.path[t * sweep.width + sweep.n_states + c] = theta[c * model.n_total + t]


@kernel
def run_ddp(
    model: Model, params: SecondOrderParams, state: SecondOrderState, indices: Array, max_iter: int,
    persistent: Array, is_warm: bool, guess: Array, first: int, last: int, threads: Threads,
) -> None:  # fmt: skip
    """Run up to `max_iter` iterations from each of the starts `indices[first:last]`.

    `persistent` is memory that lasts between calls, or empty. If `is_warm`, it holds the gains of a
    solution that began one step earlier, and the first rollout also tries that feedback.

    With a `guess` of the states, it only runs `close_defects`. One kernel compiles faster than two.
    """
    if try_run_parallel(
        threads,
        (model, params, state, indices, max_iter, persistent, is_warm, guess),
        first,
        last,
        (),
    ):
        return
    memory = persistent if len(persistent) else np.zeros(compute_ddp_memory_size(model, params))
    work = build_stepwise_workspace(model, memory, params.weights)
    sweep = build_sweep_buffers(model, params, memory)
    step_lengths = load_row(get_array_pointer(params.step_lengths, 0), 0)
    for k in indices[first:last]:
        _load_controls(model, sweep, state.thetas[k], is_warm)
        if len(guess):
            copy_duals(state, k, sweep, False)
            state.sweep_counts[k] += close_defects(
                model, params, memory, guess, state.thetas[k], max_iter
            )
            continue
        run_forward_pass(
            model, params, memory, zeros(step_lengths), select_if_less(step_lengths, 1, 0, 1), False
        )
        if not accept_first_rollout(model, work, sweep, state, k):
            continue
        has_gains = is_warm
        is_stale = True
        for iteration in range(max_iter):
            if state.statuses[k] != RUNNING:
                break
            damping = state.dampings[k]
            if is_stale:
                state.merits[k] = state.costs[k] + _differentiate_path(
                    model, params, memory, has_gains, damping, abs(state.costs[k])
                )
            has_gains = True
            is_stale = False
            predicted = -1.0
            while predicted < 0 and state.statuses[k] == RUNNING:
                predicted = run_backward_pass(
                    model, params, memory, state.dampings[k], abs(state.merits[k]), False
                )
                state.sweep_counts[k] += 1
                if predicted < 0:
                    increase_damping(state, k)
            if predicted >= 0 and needs_line_search(
                params, state, k, predicted, state.dampings[k] > damping
            ):
                run_forward_pass(
                    model, params, memory, step_lengths, zeros(step_lengths) + 1, False
                )
                is_stale = accept_step(model, params, work, sweep, state, k, predicted)[1]
            if len(state.iterates):
                store_controls(model, sweep, state.thetas[k])
                record_iterate(state, k, iteration)
        store_controls(model, sweep, state.thetas[k])
        copy_duals(state, k, sweep, True)
    keep_alive(memory)


@kernel
def read_gains(model: Model, params: SecondOrderParams, memory: Array, out: Array) -> None:
    """Copy K (M, U, n) from the memory of `run_ddp`."""
    sweep = build_sweep_buffers(model, params, memory)
    for t in range(model.n_total):
        for c in range(sweep.n_controls):
            for i in range(sweep.n_states):
                out[t, c, i] = get_gain_row(model, sweep, t, c)[i]
