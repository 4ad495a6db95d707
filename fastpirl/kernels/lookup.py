"""Evaluation of lookup tables of polynomial patches, in constant time for each point."""

from typing import NamedTuple

from ..backend.jit import linked_stage, noinline_stage, stage
from ..backend.lanes import LANES, Lanes, floor, fma, minimum, select_if_less, zeros
from ..backend.polynomial_patches import (
    CELL_SIZES,
    CHANNELS,
    CUBIC,
    WEIGHTED,
    accumulate_cubic_patch,
    accumulate_feature_patch,
    accumulate_weighted_patch,
)
from ..backend.tiles import Tile, get_tile_pointer
from ..backend.vector_memory import FlatPointer
from ..core.arrays import Array
from .workspace import Workspace, accumulate_cost

STEPS_PER_BLOCK = 6  # steps evaluated at a time
LOOKUP_SCRATCH_ROWS = 5 * STEPS_PER_BLOCK


class LookupParams(NamedTuple):
    column: int
    kind: int  # FEATURES, WEIGHTED or CUBIC
    patches: Array
    shape: Array  # (3,): the cells along each axis; the last is 0 in 2-D
    lower_corner: Array  # (D,)
    cells_per_unit: Array  # (D,): cells per unit of length
    gains: Array  # the scale factor of each output column


@stage
def _locate_on_axis(params: LookupParams, axis: int, position: Lanes) -> tuple[Lanes, Lanes]:
    """The cell along an axis, and the coordinate within it. Outside points are clamped."""
    coordinate = (position - params.lower_corner[axis]) * params.cells_per_unit[axis]
    coordinate = minimum(select_if_less(0, coordinate, coordinate, 0), params.shape[axis])
    cell = minimum(floor(coordinate), params.shape[axis] - 1)
    # position × 0 is NaN for a position that is not finite, which clamping would otherwise hide.
    return cell, fma(position, 0, fma(coordinate - cell, 2, -1))


@stage
def _find_cell(params: LookupParams, trace: Tile, step: int, out: Tile, first: int) -> None:
    """From `out[first]` on, write the table offset of the step's cell, then u and v."""
    i, out[first + 1] = _locate_on_axis(params, 0, trace[step, 0])
    j, out[first + 2] = _locate_on_axis(params, 1, trace[step, 1])
    if params.shape[2]:
        i = fma(_locate_on_axis(params, 2, trace[step, 2])[0], params.shape[0], i)
    out[first] = fma(i, params.shape[1], j) * CELL_SIZES[params.kind]


@noinline_stage
def _accumulate_block(
    patches: Array, cells: FlatPointer, n_steps: int, count: int, sums: FlatPointer
) -> None:
    # For cache locality: consecutive steps of a sample often share a cell, as do nearby samples.
    for lane in range(count):
        for k in range(lane, 3 * n_steps * LANES, 3 * LANES):
            accumulate_feature_patch(
                patches, cells[k], cells[k + LANES], cells[k + 2 * LANES], sums, lane * CHANNELS
            )


@linked_stage
def add_lookup_features(params: LookupParams, work: Workspace, first: int, last: int) -> None:
    """Add to the column totals but not the step costs, since runs that use these tables have no weights."""
    scratch = work.scratch
    sums = get_tile_pointer(work.scratch, 0)
    for c in range(CHANNELS):
        scratch[c] = 0
    for begin in range(first, min(last, work.n_steps), STEPS_PER_BLOCK):
        n_steps = min(STEPS_PER_BLOCK, min(last, work.n_steps) - begin)
        for t in range(n_steps):
            _find_cell(params, work.trace, begin + t, scratch, CHANNELS + 3 * t)
        _accumulate_block(
            params.patches, get_tile_pointer(scratch, CHANNELS), n_steps, work.n_lanes, sums
        )
    for c in range(len(params.gains)):
        totals = get_tile_pointer(work.totals, params.column + c)
        for lane in range(work.n_lanes):
            totals[lane] += params.gains[c] * sums[lane * CHANNELS + c]


@linked_stage
def add_lookup_field(params: LookupParams, work: Workspace, first: int, last: int) -> None:
    scratch = work.scratch
    flat = get_tile_pointer(work.scratch, 0)
    last = min(last, work.n_steps)
    layer_stride = CELL_SIZES[CUBIC] * params.shape[0] * params.shape[1]
    is_3d = params.shape[2] > 0
    for begin in range(first, last, STEPS_PER_BLOCK):
        n_steps = min(STEPS_PER_BLOCK, last - begin)
        # Each step has five entries: its cell, u, v, and the values in its layer and the next.
        for t in range(n_steps):
            _find_cell(params, work.trace, begin + t, scratch, 5 * t)
            scratch[5 * t + 3] = scratch[5 * t + 4] = zeros(scratch)
        for t in range(n_steps):
            for k in range(5 * t * LANES, 5 * t * LANES + work.n_lanes):
                u = flat[k + LANES]
                v = flat[k + 2 * LANES]
                if params.kind == WEIGHTED:
                    accumulate_weighted_patch(params.patches, flat[k], u, v, flat, k + 3 * LANES)
                else:
                    accumulate_cubic_patch(params.patches, flat[k], u, v, flat, k + 3 * LANES)
                    if is_3d:
                        accumulate_cubic_patch(
                            params.patches, flat[k] + layer_stride, u, v, flat, k + 4 * LANES
                        )
        for t in range(n_steps):
            value = scratch[5 * t + 3]
            if is_3d:
                height = _locate_on_axis(params, 2, work.trace[begin + t, 2])[1]
                value = fma(fma(height, 0.5, 0.5), scratch[5 * t + 4] - value, value)
            accumulate_cost(work, begin + t, params.column, value * params.gains[0])
