"""Single entries G[o, d] of G = (I − M)⁻¹, and their flows, for a panel of destinations at a time.

Column d of G is z = (I − U)⁻¹P⁻¹y, where y = (I − L)⁻¹e_d. y is non-zero only on the path from d to
the root of the elimination tree, and z[o] depends only on the path from o, so both solves are sparse.
"""

from typing import NamedTuple

from ...backend.jit import kernel, stage
from ...backend.lanes import lane_sum
from ...backend.panels import PANEL_WIDTH, load_panel, store_panel
from ...core.arrays import Array
from .elimination import LUFactors, clear_panel
from .extended_float import (
    ONE,
    divide_by_extended,
    multiply_extended,
    normalize_extended,
    scale_extended,
    to_float,
    to_log,
)
from .panels import (
    accumulate_row_dot,
    add_scaled_row,
    backpropagate_row_dot,
    backpropagate_scaled_row,
    get_lane,
    get_lanes,
    set_lane,
    set_lanes,
)


class PairBatch(NamedTuple):
    """The link pairs of one kernel call. Panel p has those in panel_offsets[p] : panel_offsets[p + 1]."""

    panel_offsets: Array
    pair_indices: Array  # each pair's index in the caller's arrays
    origins: Array
    destinations: Array
    destination_ranks: Array  # of each pair's destination among the distinct ones


class Workspace(NamedTuple):
    """Buffers for the panels y and z, their flows and links. `is_visited` is false between panels."""

    y: Array
    z: Array
    flows: Array
    slots: Array
    links: Array
    is_visited: Array


@stage
def _add_path(link: int, parents: Array, workspace: Workspace, stack_top: int) -> int:
    """Push the unvisited links from `link` to the root in topological order; return the new top."""
    count = 0
    while link >= 0 and not workspace.is_visited[link]:
        workspace.links[count] = link
        workspace.is_visited[link] = True
        link = parents[link]
        count = count + 1
    for t in range(count):
        workspace.links[stack_top - 1 - t] = workspace.links[count - 1 - t]
    return stack_top - count


@kernel
def compute_inverse_entries(
    factors: LUFactors,
    parents: Array,
    batch: PairBatch,
    coefficients: Array,
    workspace: Workspace,
    log_entries: Array,
) -> None:
    """Set `log_entries` to ln G of the batch's pairs; accumulate the flows of Σ coefficients × ln G."""
    lower, upper, inverse_pivots, pivot_flows = factors
    y, z, flows, slots, _, is_visited = workspace
    for p in range(len(batch.panel_offsets) - 1):
        low = batch.panel_offsets[p]
        high = batch.panel_offsets[p + 1]
        stack_top = len(parents)
        has_flows = False
        for pair in range(low, high):
            stack_top = _add_path(batch.destinations[pair], parents, workspace, stack_top)
        destination_path_size = len(parents) - stack_top
        for pair in range(low, high):
            stack_top = _add_path(batch.origins[pair], parents, workspace, stack_top)
        links = workspace.links[stack_top:]
        size = len(links)
        clear_panel(links, y, slots)
        for pair in range(low, high):
            set_lane(
                y, slots[batch.destinations[pair]], batch.destination_ranks[pair] % PANEL_WIDTH, ONE
            )
        for slot in range(size - destination_path_size, size):
            value = normalize_extended(get_lanes(y, slot))
            set_lanes(y, slot, value)
            if lane_sum(value[0]) > 0:
                add_scaled_row(lower, links[slot], value, y, slots)
        for slot in range(size - 1, -1, -1):
            k = links[slot]
            total = accumulate_row_dot(
                upper, k, scale_extended(get_lanes(y, slot), inverse_pivots[k]), z, slots
            )
            set_lanes(z, slot, normalize_extended(total))
            store_panel(flows, slot, 0.0)
            is_visited[k] = False
        for pair in range(low, high):
            slot = slots[batch.origins[pair]]
            lane = batch.destination_ranks[pair] % PANEL_WIDTH
            log_entries[batch.pair_indices[pair]] = to_log(get_lane(z, slot, lane))
            flows[slot, lane] += coefficients[batch.pair_indices[pair]]
            has_flows |= coefficients[batch.pair_indices[pair]] != 0
        if not has_flows:
            continue
        for slot in range(size):
            k = links[slot]
            adjoint = divide_by_extended(load_panel(flows, slot), get_lanes(z, slot))
            if lane_sum(abs(adjoint[0])) > 0:
                backpropagate_row_dot(upper, k, adjoint, z, flows, slots)
            # From here on, the slot holds the flow of y.
            flow = to_float(
                multiply_extended(adjoint, scale_extended(get_lanes(y, slot), inverse_pivots[k]))
            )
            store_panel(flows, slot, flow)
            pivot_flows[k] += lane_sum(flow)
        for slot in range(size - 1, size - destination_path_size - 1, -1):
            value = get_lanes(y, slot)
            if lane_sum(value[0]) > 0:
                backpropagate_scaled_row(
                    lower, links[slot], value, load_panel(flows, slot), y, slots
                )
