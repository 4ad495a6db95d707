"""Eq. 6: the cost-to-go of a path, and its control, squared-error and user-defined terms."""

import math
from typing import NamedTuple

from ..backend.jit import linked_stage, stage
from ..backend.lanes import fma, get_lane_indices, lane_sum, select_if_less, zeros
from ..backend.tiles import Tile, get_tile_pointer
from ..core.arrays import Array
from .rollout import compute_policy_output, evaluate_callback
from .workspace import Workspace, accumulate_cost


class ControlCostParams(NamedTuple):
    """A step's control cost is gain × uᵀ metric u."""

    band: Array
    support: Array
    row: int  # of the policy's output in the trace
    column: int
    gain: Array  # (N,)
    metric: Array  # (U, U)
    parameter_metric: Array  # (B, B): a step's ½θᵀRθ; empty unless that is the control cost


class SquaredErrorParams(NamedTuple):
    """gain × Σ ‖trace[step, row:] − target‖², over the steps from `first` on."""

    column: int
    is_control: int
    row: int
    first: int
    gain: float
    targets: Array  # (steps, W)
    n_basis: int


class UserFeatureParams(NamedTuple):
    callback: int
    args: Array
    columns: Array  # that each value adds to
    first: int
    last: int
    gain: float


@linked_stage
def add_control_cost(params: ControlCostParams, work: Workspace, first: int, last: int) -> None:
    """Eq. 6's ½(θ + Mε)ᵀR(θ + Mε), without forming M.

    With a = gᵀR⁻¹g and u = gᵀθ + ξ: (θ + Mε)ᵀR(θ + Mε) = θᵀRθ + (u² − (gᵀθ)²)/a.
    The projected cost is u²/a alone.
    """
    n = work.n_channels
    metric = params.parameter_metric
    theta = work.theta
    parameter_cost = zeros(theta)
    for i in range(len(metric)):
        for j in range(len(metric)):
            if metric[i, j] != 0:
                for c in range(n):
                    parameter_cost = fma(metric[i, j] * theta[c, i], theta[c, j], parameter_cost)
    for t in range(first, min(last, work.n_steps)):
        value = zeros(theta)
        for c in range(n):
            for d in range(n):
                if params.metric[c, d] != 0:
                    scaled = params.metric[c, d] * work.trace[t, params.row + c]
                    value = fma(scaled, work.trace[t, params.row + d], value)
        if len(metric):
            noise_free = zeros(theta)
            for c in range(n):
                nominal = compute_policy_output(params, theta, t, c)
                noise_free = fma(nominal, nominal, noise_free)
            value -= noise_free
        accumulate_cost(work, t, params.column, fma(value, params.gain[t], parameter_cost), 1)


@stage
def _accumulate_squared_error(
    params: SquaredErrorParams, work: Workspace, first: int, last: int
) -> None:
    for t in range(max(first, params.first), min(last, params.first + len(params.targets))):
        value = zeros(work.trace)
        for i in range(params.targets.shape[1]):
            residual = work.trace[t, params.row + i] - params.targets[t - params.first, i]
            value = fma(residual, residual, value)
        accumulate_cost(work, t, params.column, value * params.gain, params.is_control)


@linked_stage
def add_squared_error(params: SquaredErrorParams, work: Workspace, first: int, last: int) -> None:
    _accumulate_squared_error(params, work, first, last)


@stage
def backpropagate_gradient(
    work: Workspace, n_basis: int, row: int, trace_gradients: Tile, steps: range, width: int
) -> None:
    """Add to ∂cost/∂θ by the chain rule.

    `trace_gradients[step, channel]` is the derivative of the cost with respect to that channel's `row`.
    """
    first = row * (work.n_total + 1)
    for c in range(width):
        for b in range(n_basis):
            total = work.gradient[c, b]
            for t in steps:
                total = fma(
                    work.trace_jacobian[(first + t) * n_basis + b], trace_gradients[t, c], total
                )
            work.gradient[c, b] = total


@linked_stage
def add_squared_error_with_gradient(
    params: SquaredErrorParams, work: Workspace, first: int, last: int
) -> None:
    _accumulate_squared_error(params, work, first, last)
    steps = range(params.first, params.first + len(params.targets))
    width = params.targets.shape[1]
    gain = 2 * work.weights[params.column] * params.gain
    for t in steps:
        for i in range(width):
            work.scratch[t, i] = (
                work.trace[t, params.row + i] - params.targets[t - params.first, i]
            ) * gain
    backpropagate_gradient(
        work, params.n_basis, params.row // work.n_channels, work.scratch, steps, width
    )


@linked_stage
def add_user_features(params: UserFeatureParams, work: Workspace, first: int, last: int) -> None:
    for t in range(max(first, params.first), min(last, params.last)):
        point = get_tile_pointer(work.trace, (t, 0))
        values = get_tile_pointer(work.scratch, 0)
        evaluate_callback(
            params.callback, params.args, work, (t + work.offset) * work.dt, point, values
        )
        for k in range(len(params.columns)):
            accumulate_cost(work, t, params.columns[k], work.scratch[k] * params.gain)


@stage
def compute_cost_to_go(work: Workspace, own_control: bool, out: Tile) -> int:
    """Eq. 6: S(τᵢ) = φ_N + Σ_{j ≥ i} q_j + ½ Σ_{j > i} (θ + M_j ε_j)ᵀR(θ + M_j ε_j).

    It is written to `out[i, U]`, and includes step i's control cost if `own_control`. It is infinite for
    unused lanes and for samples whose cost is not finite. Returns the number of the latter.
    """
    costs = work.step_costs
    total = zeros(out)
    cost_to_go = zeros(out)
    for i in range(2 * work.n_total + 2):
        total += costs[i]
    is_active = select_if_less(get_lane_indices(out), work.n_lanes, 1, 0)
    is_valid = select_if_less(abs(total), math.inf, is_active, 0)
    for t in range(work.n_total, -1, -1):
        without_control = cost_to_go + costs[t, 0]
        cost_to_go = without_control + costs[t, 1]
        if t < work.n_steps:
            out[t, work.n_channels] = select_if_less(
                is_valid, 0.5, math.inf, cost_to_go if own_control else without_control
            )
    return int(lane_sum(is_active - is_valid))
