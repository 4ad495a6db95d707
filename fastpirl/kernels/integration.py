"""Integration between time steps: Runge-Kutta substeps, and quadrature of the running costs.

The terms that are integrals over time are run once for each node, on a trace that holds that node alone.
For a piecewise linear path, one call evaluates the same node of every step.
"""

from typing import NamedTuple

from ..backend.jit import linked_stage, stage
from ..backend.lanes import Lanes, fma, zeros
from ..backend.tiles import Tile, get_tile_pointer, reshape_tile
from ..core.arrays import Array
from .rollout import evaluate_callback
from .workspace import Workspace, rebind_workspace, run_stages


class IntegrationParams(NamedTuple):
    offsets: Array  # the nodes, of equal weight, as increasing fractions of a step
    stages: Array  # the running terms
    n_columns: int
    n_states: int
    n_rows: int  # the states and the inputs, which are held over a step
    # The remaining fields apply only to a user's system.
    callback: int
    args: Array
    substeps: int
    # Butcher tableau (S + 1, S + 1). Row s is the time of stage s, then its weights on the stages
    # before. The last row gives the next state, and the last stage must lie at the step's end.
    tableau: Array


def count_segment_scratch_rows(params: IntegrationParams, n_steps: int, n_channels: int) -> int:
    return params.n_columns + (n_steps + 1) * (2 + params.n_rows + n_channels)


def count_runge_kutta_scratch_rows(params: IntegrationParams) -> int:
    return params.n_columns + 2 + params.n_rows + (len(params.tableau) + 1) * params.n_states


@stage
def _initialize_scratch(params: IntegrationParams, work: Workspace) -> tuple[Tile, Tile]:
    """A trace of one point, and the memory after it. The totals and the step costs come first."""
    for i in range(params.n_columns + 2):
        work.scratch[i] = 0
    point = reshape_tile(work.scratch, params.n_columns + 2, 0)
    return point, reshape_tile(point, params.n_rows, params.n_states)


@stage
def _accumulate_node_cost(
    params: IntegrationParams, work: Workspace, t: int, offset: float, point: Tile, scratch: Tile
) -> None:
    costs = reshape_tile(work.scratch, params.n_columns, 0)
    run_stages(
        params.stages,
        rebind_workspace(
            work, work.n_lanes, point, work.scratch, costs, scratch, offset, work.position_gradients
        ),
        t,
        t + 1,
    )
    work.step_costs[t, 0] = fma(costs[0], 1 / len(params.offsets), work.step_costs[t, 0])
    costs[0] = 0


@stage
def _add_totals(params: IntegrationParams, work: Workspace) -> None:
    for column in range(params.n_columns if len(params.offsets) else 0):
        work.totals[column] = fma(
            work.scratch[column], 1 / len(params.offsets), work.totals[column]
        )


@stage
def _integrate_segments(
    params: IntegrationParams, work: Workspace, first: int, last: int, n_gradients: int
) -> None:
    last = min(last, work.n_steps)
    node_weight = 1 / len(params.offsets)
    width = work.n_channels
    costs = reshape_tile(work.scratch, params.n_columns, 2)
    nodes = reshape_tile(costs, 2 * (work.n_steps + 1), params.n_rows)
    node_gradients = reshape_tile(nodes, params.n_rows * (work.n_steps + 1), width)
    scratch = reshape_tile(node_gradients, width * (work.n_steps + 1), width)
    for column in range(params.n_columns):
        work.scratch[column] = 0
    for offset in params.offsets:
        for t in range(first, last):
            costs[t, 0] = 0
            for i in range(params.n_states):
                nodes[t, i] = fma(work.trace[t + 1, i] - work.trace[t, i], offset, work.trace[t, i])
            for i in range(params.n_states, params.n_rows):
                nodes[t, i] = work.trace[t, i]
            for i in range(n_gradients):
                node_gradients[t, i] = 0
        node_workspace = rebind_workspace(
            work, work.n_lanes, nodes, work.scratch, costs, scratch, offset, node_gradients
        )
        run_stages(params.stages, node_workspace, first, max(first, last))
        for t in range(first, last):
            work.step_costs[t, 0] = fma(costs[t, 0], node_weight, work.step_costs[t, 0])
            for i in range(n_gradients):
                work.position_gradients[t, i] = fma(
                    node_gradients[t, i], node_weight * (1 - offset), work.position_gradients[t, i]
                )
                work.position_gradients[t + 1, i] = fma(
                    node_gradients[t, i], node_weight * offset, work.position_gradients[t + 1, i]
                )
    _add_totals(params, work)


@linked_stage
def integrate_segment_costs(
    params: IntegrationParams, work: Workspace, first: int, last: int
) -> None:
    """The running costs of a piecewise linear path."""
    _integrate_segments(params, work, first, last, 0)


@linked_stage
def integrate_segment_gradients(
    params: IntegrationParams, work: Workspace, first: int, last: int
) -> None:
    """As `integrate_segment_costs`, and distribute each node's gradient to its segment's endpoints."""
    _integrate_segments(params, work, first, last, work.n_channels)


@stage
def _combine_stage_derivatives(
    weights: Array, count: int, step: float, state: Tile, derivatives: Tile, i: int
) -> Lanes:
    total = zeros(state)
    for s in range(count):
        total = fma(weights[1 + s], derivatives[s, i], total)
    return fma(total, step, state[i])


@linked_stage
def integrate_runge_kutta(
    params: IntegrationParams, work: Workspace, first: int, last: int
) -> None:
    """Substeps of an explicit Runge-Kutta method. Nodes lie on each substep's cubic Hermite curve."""
    n = params.n_states
    n_stages = len(params.tableau) - 1
    step = work.dt / params.substeps
    point, state = _initialize_scratch(params, work)
    derivatives = reshape_tile(state, n, n)
    end = reshape_tile(state, (n_stages + 1) * n, n)
    scratch = reshape_tile(end, n, work.n_channels)
    for t in range(first, min(last, work.n_total)):
        for i in range(params.n_rows):
            point[i] = work.trace[t, i]
        for i in range(n):
            end[i] = point[i]
        node = 0 if t < work.n_steps else len(params.offsets)
        for substep in range(params.substeps):
            for i in range(n):
                state[i] = end[i]
            for s in range(n_stages):
                for i in range(n):
                    point[i] = _combine_stage_derivatives(
                        params.tableau[s], s, step, state, derivatives, i
                    )
                time = t * work.dt + (substep + params.tableau[s, 0]) * step
                evaluate_callback(
                    params.callback,
                    params.args,
                    work,
                    time,
                    get_tile_pointer(point, 0),
                    get_tile_pointer(derivatives, (s, 0)),
                )
            for i in range(n):
                end[i] = _combine_stage_derivatives(
                    params.tableau[n_stages], n_stages, step, state, derivatives, i
                )
            while (
                node < len(params.offsets) and params.offsets[node] * params.substeps <= substep + 1
            ):
                a = params.offsets[node] * params.substeps - substep
                for i in range(n):
                    tangent_term = fma(
                        derivatives[0, i],
                        step * a * (1 - a) ** 2,
                        derivatives[n_stages - 1, i] * (step * a * a * (a - 1)),
                    )
                    point[i] = fma(end[i] - state[i], a * a * (3 - 2 * a), state[i] + tangent_term)
                _accumulate_node_cost(params, work, t, params.offsets[node], point, scratch)
                node += 1
        for i in range(n):
            work.trace[t + 1, i] = end[i]
    _add_totals(params, work)
