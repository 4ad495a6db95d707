"""Single steps of a model, from states and controls that are given."""

from typing import NamedTuple

import numpy as np

from ..backend.callbacks import LANE_GROUP_SIZE
from ..backend.jit import kernel, stage
from ..backend.lanes import LANES, keep_alive
from ..backend.tiles import get_tile_pointer, reshape_tile, view_aligned_tile
from ..core.arrays import Array
from .workspace import Model, Workspace, build_noise_free_workspace, rebind_workspace, run_stages


class StepModel(NamedTuple):
    stages: Array
    rows: Array  # in the trace, of z = (state, control)
    # Only their lengths count: n and U. A tuple's is known to the compiler, which then unrolls the
    # small matrices; an array's is not.
    states: tuple[int, ...] | Array
    controls: tuple[int, ...] | Array


@stage
def count_stepwise_rows(model: Model) -> int:
    """The rows of lanes that `build_stepwise_workspace` takes."""
    return 2 * model.n_rows + model.n_columns + 2 + model.n_scratch_rows + 1


@stage
def build_stepwise_workspace(model: Model, memory: Array, weights: Array) -> Workspace:
    """Its trace holds one step and the next, and all steps add to the same step costs."""
    window = view_aligned_tile(memory, 0, model.n_rows)
    totals = reshape_tile(window, 2 * model.n_rows, 1)
    costs = reshape_tile(totals, model.n_columns, 0)
    scratch = reshape_tile(totals, model.n_columns + 2, model.n_channels)
    work = build_noise_free_workspace(model, memory, weights, 0)
    return rebind_workspace(work, 0, window, totals, costs, scratch, 0.0, work.position_gradients)


@stage
def simulate_step(
    model: Model, step_model: StepModel, work: Workspace, t: int, n_lanes: int
) -> None:
    """From `work.trace[0]` to `work.trace[1]`. The last step also adds the terminal costs."""
    is_last = t + 1 == model.n_total
    if is_last:
        for i in range(len(step_model.states), len(step_model.rows)):
            work.trace[1, step_model.rows[i]] = work.trace[0, step_model.rows[i]]
    trace = reshape_tile(work.trace, -t * model.n_rows, model.n_rows)
    step_work = rebind_workspace(
        work,
        n_lanes,
        trace,
        work.totals,
        work.step_costs,
        work.scratch,
        0.0,
        work.position_gradients,
    )
    run_stages(step_model.stages, step_work, t, t + 1 + is_last)


@kernel
def simulate_perturbed_steps(
    model: Model,
    step_model: StepModel,
    steps: Array,
    points: Array,
    perturbations: Array,
    out: Array,
) -> None:
    """out[k, s] is the next state and the columns, from z = points[s] + perturbations[k] at `steps[s]`."""
    memory = np.zeros(count_stepwise_rows(model) * LANES)
    unweighted = np.zeros(model.n_columns)
    work = build_stepwise_workspace(model, memory, unweighted)
    for first in range(0, len(perturbations), LANES):
        count = min(LANES, len(perturbations) - first)
        for s in range(len(steps)):
            for i in range(len(step_model.rows)):
                for lane in range(-(-count // LANE_GROUP_SIZE) * LANE_GROUP_SIZE):
                    get_tile_pointer(work.trace, step_model.rows[i])[lane] = (
                        points[s, i] + perturbations[first + min(lane, count - 1), i]
                    )
            for column in range(model.n_columns):
                work.totals[column] = 0
            simulate_step(model, step_model, work, steps[s], count)
            for lane in range(count):
                for i in range(len(step_model.states)):
                    out[first + lane, s, i] = get_tile_pointer(work.trace, (1, step_model.rows[i]))[
                        lane
                    ]
                for column in range(model.n_columns):
                    out[first + lane, s, len(step_model.states) + column] = get_tile_pointer(
                        work.totals, column
                    )[lane]
    keep_alive(memory)
    keep_alive(unweighted)
