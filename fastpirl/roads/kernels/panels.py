"""Panels of `PANEL_WIDTH` sparse vectors of extended floats, and their products with a factor's row.

A panel is an array (slots, 2, PANEL_WIDTH), one vector per lane, over the union of their non-zero
links; `slots` maps a link to its index in the panel. The *adjoint* of x is ∂f/∂x, and its *flow* is
x ∂f/∂x. Flows are expected counts, so they fit in ordinary floats.
"""

from typing import NamedTuple

from ...backend.jit import stage
from ...backend.lanes import Lanes, lane_sum
from ...backend.panels import load_panel, store_panel
from ...core.arrays import Array
from .extended_float import (
    ExtendedFloat,
    add_extended,
    divide_by_extended,
    multiply_extended,
    to_float,
)


class CSRMatrix(NamedTuple):
    """A CSR matrix. `values` (·, 2) are extended floats, and `flows` are ∂f/∂ ln values.

    The indices are unsigned, so Numba omits its negative-index check from the inner loops.
    """

    row_offsets: Array
    columns: Array
    values: Array
    flows: Array


@stage
def get_entry(values: Array, e: int) -> ExtendedFloat:
    return values[e, 0], values[e, 1]


@stage
def set_entry(values: Array, e: int, value: ExtendedFloat) -> None:
    values[e, 0] = value[0]
    values[e, 1] = value[1]


@stage
def get_lanes(panel: Array, slot: int) -> ExtendedFloat:
    return load_panel(panel, 2 * slot), load_panel(panel, 2 * slot + 1)


@stage
def set_lanes(panel: Array, slot: int, value: ExtendedFloat) -> None:
    store_panel(panel, 2 * slot, value[0])
    store_panel(panel, 2 * slot + 1, value[1])


@stage
def get_lane(panel: Array, slot: int, lane: int) -> ExtendedFloat:
    return panel[slot, 0, lane], panel[slot, 1, lane]


@stage
def set_lane(panel: Array, slot: int, lane: int, value: ExtendedFloat) -> None:
    panel[slot, 0, lane] = value[0]
    panel[slot, 1, lane] = value[1]


@stage
def add_scaled_row(
    factor: CSRMatrix, k: int, value: ExtendedFloat, panel: Array, slots: Array
) -> None:
    """panel += value × row k."""
    for e in range(factor.row_offsets[k], factor.row_offsets[k + 1]):
        slot = slots[factor.columns[e]]
        set_lanes(
            panel,
            slot,
            add_extended(
                get_lanes(panel, slot), multiply_extended(value, get_entry(factor.values, e))
            ),
        )


@stage
def backpropagate_scaled_row(
    factor: CSRMatrix, k: int, value: ExtendedFloat, flow: Lanes, adjoints: Array, slots: Array
) -> None:
    """Reverse mode of `add_scaled_row`: add to row k's flows, and store the adjoint of `value`.

    `flow` is the value's flow from its other uses.
    """
    for e in range(factor.row_offsets[k], factor.row_offsets[k + 1]):
        adjoint = get_lanes(adjoints, slots[factor.columns[e]])
        entry_flow = to_float(
            multiply_extended(multiply_extended(value, get_entry(factor.values, e)), adjoint)
        )
        factor.flows[e] += lane_sum(entry_flow)
        flow += entry_flow
    set_lanes(adjoints, slots[k], divide_by_extended(flow, value))


@stage
def accumulate_row_dot(
    factor: CSRMatrix, k: int, total: ExtendedFloat, panel: Array, slots: Array
) -> ExtendedFloat:
    """total + row k · panel."""
    for e in range(factor.row_offsets[k], factor.row_offsets[k + 1]):
        total = add_extended(
            total,
            multiply_extended(
                get_lanes(panel, slots[factor.columns[e]]), get_entry(factor.values, e)
            ),
        )
    return total


@stage
def backpropagate_row_dot(
    factor: CSRMatrix, k: int, adjoint: ExtendedFloat, panel: Array, flows: Array, slots: Array
) -> None:
    """Reverse mode of `accumulate_row_dot`: add to the flows of row k and of `panel`."""
    for e in range(factor.row_offsets[k], factor.row_offsets[k + 1]):
        slot = slots[factor.columns[e]]
        entry_flow = to_float(
            multiply_extended(
                multiply_extended(adjoint, get_entry(factor.values, e)), get_lanes(panel, slot)
            )
        )
        factor.flows[e] += lane_sum(entry_flow)
        store_panel(flows, slot, load_panel(flows, slot) + entry_flow)
