"""L-BFGS with analytic gradients, for built-in costs on paths that are affine in the parameters.

The cost is differentiated with respect to each step of the path, and the chain rule through the
path's constant Jacobian then gives the gradient in the parameters. That costs about two rollouts.
"""

import math
from typing import NamedTuple

import numpy as np

from ..backend.jit import kernel, stage
from ..backend.lanes import LANES, fma, keep_alive, select_if_less, zeros
from ..backend.parallel import Threads, try_run_parallel
from ..backend.tiles import Tile, get_tile_pointer, view_aligned_tile
from ..core.arrays import Array
from .lbfgs import RUNNING, LbfgsState, process_trial
from .path_cost import backpropagate_gradient
from .workspace import (
    Model,
    Workspace,
    build_workspace,
    clear_step_costs,
    compute_workspace_size,
    run_stages,
    simulate_tile,
)


class GradientData(NamedTuple):
    """The cost under `weights`, as a function of z in θ = centre + axes @ z, channel by channel."""

    weights: Array  # (F + 1,)
    centre: Array  # (P,)
    axes: Array  # (U or 1, B, B), symmetric
    trace_jacobian: Array  # flat, as in `Workspace`
    finite_difference_stages: Array  # the stages that read only the position and have no gradient
    stencil_width: int  # 1 if those read a step's own position, and 2 if they read its segment
    control_hessian: Array  # (1, B, B): the Hessian of one channel's weighted control cost
    difference_step: float  # the finite-difference step in position


@stage
def _add_product(blocks: Array, values: Tile, out: Tile, size: int) -> None:
    """out += block @ values for each channel's slice of `size` entries. A single block is repeated."""
    width = blocks.shape[1]
    for first in range(0, size, width):
        k = min(first // width, len(blocks) - 1)
        for i in range(width):
            total = out[first + i]
            for j in range(width):
                total = fma(blocks[k, i, j], values[first + j], total)
            out[first + i] = total


@stage
def _add_finite_difference_gradient(data: GradientData, work: Workspace) -> None:
    """Add central differences with respect to the positions.

    A step's cost reads only `stencil_width` positions, so positions that far apart are perturbed together.
    """
    n_points = work.n_steps + data.stencil_width - 1
    for k in range(work.n_channels * data.stencil_width):
        i = k // data.stencil_width
        steps = range(k % data.stencil_width, n_points, data.stencil_width)
        for shift, coefficient in ((1.0, 0.5), (-2.0, -0.5), (1.0, 0.0)):
            for t in steps:
                work.trace[t, i] += shift * data.difference_step
            if coefficient:
                clear_step_costs(work)
                run_stages(data.finite_difference_stages, work, 0, work.n_steps)
                for t in steps:
                    for step in range(max(t + 1 - data.stencil_width, 0), t + 1):
                        work.position_gradients[t, i] += work.step_costs[step, 0] * (
                            coefficient / data.difference_step
                        )


@stage
def _evaluate_cost_and_gradient(
    model: Model, data: GradientData, work: Workspace, points: Tile
) -> None:
    """Replace each sample's z in `points` by the gradient there, followed by the cost."""
    size = len(data.centre)
    for i in range(size):
        work.theta[i] = data.centre[i]
        work.gradient[i] = 0
    _add_product(data.axes, points, work.theta, size)
    for i in range((model.n_steps + 1) * model.n_channels):
        work.position_gradients[i] = 0
    simulate_tile(model, work)
    cost = zeros(points)
    for column in range(model.n_columns):
        cost = fma(data.weights[column], work.totals[column], cost)
    points[size] = select_if_less(abs(cost), math.inf, cost, math.inf)
    if len(data.finite_difference_stages):
        _add_finite_difference_gradient(data, work)
    backpropagate_gradient(
        work, model.n_basis, 0, work.position_gradients, range(model.n_steps + 1), model.n_channels
    )
    _add_product(data.control_hessian, work.theta, work.gradient, size)
    for i in range(size):
        points[i] = 0
    _add_product(data.axes, work.gradient, points, size)


@kernel
def run_lbfgs(
    model: Model, data: GradientData, state: LbfgsState, run_indices: Array, remaining_trials: Array,
    first: int, last: int, threads: Threads,
) -> None:  # fmt: skip
    """Advance each run k of `run_indices[first:last]` by up to `remaining_trials[k]` trial points.

    `remaining_trials` is decremented in place.
    """
    if try_run_parallel(
        threads, (model, data, state, run_indices, remaining_trials), first, last, ()
    ):
        return
    size = len(data.centre)
    memory = np.empty(compute_workspace_size(model))
    point_memory = np.zeros((size + 2) * LANES)
    lane_runs = np.empty(LANES, np.int64)
    gradient = np.empty(size)
    points = view_aligned_tile(point_memory, 0, 1)
    values = get_tile_pointer(points, 0)
    while True:
        count = 0
        for item in range(first, last):
            k = run_indices[item]
            if count < LANES and remaining_trials[k] > 0 and state.statuses[k] == RUNNING:
                for i in range(size):
                    values[i * LANES + count] = state.points[k, i] + state.steps[k, i]
                lane_runs[count] = k
                count = count + 1
                remaining_trials[k] = remaining_trials[k] - 1
        if count == 0:
            break
        for lane in range(count, LANES):
            for i in range(size):
                values[i * LANES + lane] = values[i * LANES]
        work = build_workspace(model, memory, data.weights, count, points, 0, data.trace_jacobian)
        _evaluate_cost_and_gradient(model, data, work, points)
        for lane in range(count):
            for i in range(size):
                gradient[i] = values[i * LANES + lane]
            process_trial(state, lane_runs[lane], 1.0, values[size * LANES + lane], gradient)
    keep_alive(memory)
    keep_alive(point_memory)
