"""Limited-memory BFGS for many independent runs, advanced one trial point at a time."""

import math
from typing import NamedTuple

from ..backend.jit import kernel, noinline_stage, stage
from ..core.arrays import Array

RUNNING, CONVERGED, STOPPED = range(3)
RELATIVE_COST_TOLERANCE = 1e-13


class LbfgsState(NamedTuple):
    """n runs in P dimensions. The next trial point of run k is `points[k] + steps[k]`."""

    points: Array  # (n, P)
    costs: Array  # (n,): infinite until the first trial
    gradients: Array  # (n, P)
    steps: Array  # (n, P)
    predicted_decreases: Array  # (n,): the decrease in cost that the quasi-Newton model predicts
    step_scales: Array  # (n,): the multiplier on the quasi-Newton step
    statuses: Array  # (n,)
    step_history: Array  # (n, memory, P): a ring buffer of past steps
    gradient_differences: Array  # (n, memory, P): the gradient change over each step
    curvatures: Array  # (n, 2, memory): the inner products sᵀy, and scratch
    history_counts: Array  # (n,): entries written to the ring buffers
    length_scale: float  # the characteristic distance over which the cost varies
    tolerance: float  # on the decrease, relative to the cost


@stage
def _dot(a: Array, b: Array) -> float:
    even = odd = 0.0
    for i in range(len(a) // 2):
        even = even + a[2 * i] * b[2 * i]
        odd = odd + a[2 * i + 1] * b[2 * i + 1]
    return even + odd + (a[-1] * b[-1] if len(a) % 2 else 0.0)


@stage
def _add_scaled(out: Array, factor: float, values: Array) -> None:
    for i in range(len(out)):
        out[i] += factor * values[i]


@noinline_stage
def _apply_two_loop_recursion(
    step_history: Array,
    gradient_differences: Array,
    curvatures: Array,
    count: int,
    gradient: Array,
    out: Array,
) -> None:
    """out = −H⁻¹ gradient, by the two-loop recursion (Nocedal and Wright, algorithm 7.4).

    The ring buffers are as in `LbfgsState`.
    """
    history_size = len(step_history)
    products = curvatures[0]
    alphas = curvatures[1]
    scale = 1.0
    for i in range(len(out)):
        out[i] = -gradient[i]
    for index in range(count - 1, max(0, count - history_size) - 1, -1):
        m = index % history_size
        alphas[m] = _dot(step_history[m], out) / products[m]
        _add_scaled(out, -alphas[m], gradient_differences[m])
    if count:
        m = (count - 1) % history_size
        scale = products[m] / _dot(gradient_differences[m], gradient_differences[m])
    for i in range(len(out)):
        out[i] *= scale
    for index in range(max(0, count - history_size), count):
        m = index % history_size
        _add_scaled(
            out, alphas[m] - _dot(gradient_differences[m], out) / products[m], step_history[m]
        )


@stage
def _compute_next_step(state: LbfgsState, k: int) -> None:
    step = state.steps[k]
    count = state.history_counts[k]
    _apply_two_loop_recursion(
        state.step_history[k],
        state.gradient_differences[k],
        state.curvatures[k],
        count,
        state.gradients[k],
        step,
    )
    state.predicted_decreases[k] = -0.5 * _dot(step, state.gradients[k])
    # A first step stays near its start, so that the starts explore different basins.
    max_length = state.length_scale * (4.0 if count else 0.25)
    scale = state.step_scales[k] * max_length / max(math.sqrt(_dot(step, step)), max_length)
    for i in range(len(step)):
        step[i] *= scale


@stage
def _store_curvature_pair(state: LbfgsState, k: int, gradient: Array) -> None:
    """Add the last step to the ring buffers, if it satisfies the curvature condition."""
    step = state.steps[k]
    gradient_difference = state.gradients[k]
    for i in range(len(step)):
        gradient_difference[i] = gradient[i] - gradient_difference[i]
    curvature = _dot(step, gradient_difference)
    if curvature > 1e-10 * math.sqrt(
        _dot(step, step) * _dot(gradient_difference, gradient_difference)
    ):
        m = state.history_counts[k] % state.step_history.shape[1]
        for i in range(len(step)):
            state.step_history[k, m, i] = step[i]
            state.gradient_differences[k, m, i] = gradient_difference[i]
        state.curvatures[k, 0, m] = curvature
        state.history_counts[k] += 1


@noinline_stage
def process_trial(state: LbfgsState, k: int, length: float, cost: float, gradient: Array) -> None:
    """Accept or reject the trial point at `length` times run k's step, and compute the next step."""
    step = state.steps[k]
    decrease = state.costs[k] - cost
    is_first = state.costs[k] == math.inf
    for i in range(len(step)):
        step[i] *= length
        gradient[i] = gradient[i] if abs(gradient[i]) < 1e150 else 0.0
    linear_decrease = -_dot(step, state.gradients[k])
    step_scale = state.step_scales[k]
    tolerance = state.tolerance * (abs(state.costs[k]) + 1e-6 * state.length_scale**2)
    if decrease > 0:
        _store_curvature_pair(state, k, gradient)
        for i in range(len(step)):
            state.points[k, i] = state.points[k, i] + step[i]
            state.gradients[k, i] = gradient[i]
        state.costs[k] = cost
    if is_first:
        state.statuses[k] = RUNNING if decrease > 0 else STOPPED
    elif decrease > tolerance:
        is_step_too_short = -_dot(step, gradient) > 0.9 * linear_decrease
        state.step_scales[k] = (
            min(4 * step_scale, 64) if is_step_too_short else min(1, 30 * step_scale)
        )
    elif state.predicted_decreases[k] <= tolerance or step_scale < 1e-5:
        state.statuses[k] = (
            CONVERGED if state.predicted_decreases[k] <= 1e5 * tolerance else STOPPED
        )
    else:
        # Backtrack by quadratic interpolation along the step.
        minimizer = (
            0.5 * linear_decrease / (linear_decrease - decrease)
            if decrease < linear_decrease
            else 0.0
        )
        state.step_scales[k] = step_scale * length * min(max(minimizer, 0.1), 0.5)
        if state.step_scales[k] < 1e-3:
            state.history_counts[k] = 0
    _compute_next_step(state, k)


# Entry points for Python. Kernels call the stages directly, which avoids compiling these too.
@kernel
def compute_lbfgs_direction(
    step_history: Array,
    gradient_differences: Array,
    curvatures: Array,
    count: int,
    gradient: Array,
    out: Array,
) -> None:
    _apply_two_loop_recursion(step_history, gradient_differences, curvatures, count, gradient, out)


@kernel
def advance_lbfgs(state: LbfgsState, k: int, length: float, cost: float, gradient: Array) -> None:
    process_trial(state, k, length, cost, gradient)
