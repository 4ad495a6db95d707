"""Sums over all routes by sparse Gaussian elimination, and their exact derivatives.

With M the turns' weights, I − M = (I − L) P (I − U), where L and U are strictly triangular and
non-negative. Links are numbered in elimination order. Adjacent rows have similar sparsity patterns,
so they are eliminated together, as a panel.
"""

from typing import NamedTuple

from ...backend.jit import kernel, stage
from ...backend.panels import PANEL_WIDTH, load_panel, store_panel
from ...core.arrays import Array
from .extended_float import (
    ONE,
    ZERO,
    add_extended,
    divide_by_extended,
    from_log,
    multiply_extended,
    normalize_extended,
    scale_extended,
    to_float,
)
from .panels import (
    CSRMatrix,
    add_scaled_row,
    backpropagate_scaled_row,
    get_entry,
    get_lane,
    get_lanes,
    set_entry,
    set_lane,
    set_lanes,
)

# A pivot is 1 minus the total weight of the cycles through its link. Below this it is rounding error.
MIN_PIVOT = 1e-10


class LUFactors(NamedTuple):
    """Lᵀ, U and 1/P, with their flows."""

    lower: CSRMatrix
    upper: CSRMatrix
    inverse_pivots: Array
    pivot_flows: Array


@stage
def clear_panel(links: Array, panel: Array, slots: Array) -> None:
    """Assign a slot to each of `links`, and zero those slots of `panel`."""
    for slot in range(len(links)):
        slots[links[slot]] = slot
        set_lanes(panel, slot, ZERO)


@kernel
def compute_lu_factors(
    costs: Array,
    turns: CSRMatrix,
    factors: LUFactors,
    panel_offsets: Array,
    links: Array,
    cursors: Array,
    panel: Array,
    slots: Array,
) -> int:
    """Fill the values of `turns` and `factors`; return the first link with no positive pivot, or −1.

    Panel p has links[panel_offsets[p] : panel_offsets[p + 1]]. `cursors` start at Lᵀ's row offsets.
    """
    lower, upper, inverse_pivots, _ = factors
    for p in range(len(panel_offsets) - 1):
        first = p * PANEL_WIDTH
        panel_links = links[panel_offsets[p] : panel_offsets[p + 1]]
        last = min(first + PANEL_WIDTH, len(slots))
        clear_panel(panel_links, panel, slots)
        for i in range(first, last):
            for e in range(turns.row_offsets[i], turns.row_offsets[i + 1]):
                weight = from_log(-costs[e])
                set_entry(turns.values, e, weight)
                set_lane(panel, slots[turns.columns[e]], i - first, weight)
        for slot in range(len(panel_links)):
            k = panel_links[slot]
            if k >= last:
                break
            if k >= first:
                pivot = 1 - to_float(get_lane(panel, slot, k - first))
                if not pivot > MIN_PIVOT:
                    return k
                inverse_pivots[k] = inverse = 1 / pivot
                for e in range(upper.row_offsets[k], upper.row_offsets[k + 1]):
                    value = get_lane(panel, slots[upper.columns[e]], k - first)
                    set_entry(upper.values, e, normalize_extended(scale_extended(value, inverse)))
            # The lanes of finished rows are updated too, but never read again.
            multiplier = normalize_extended(get_lanes(panel, slot))
            e = cursors[k]
            set_lanes(
                panel, slot, normalize_extended(scale_extended(multiplier, inverse_pivots[k]))
            )
            while e < lower.row_offsets[k + 1] and lower.columns[e] < last:
                set_entry(lower.values, e, get_lane(panel, slot, lower.columns[e] - first))
                e += 1
            if e > cursors[k]:
                add_scaled_row(upper, k, multiplier, panel, slots)
            cursors[k] = e
    return -1


@kernel
def backpropagate_factorization(
    turns: CSRMatrix,
    factors: LUFactors,
    panel_offsets: Array,
    links: Array,
    cursors: Array,
    adjoints: Array,
    slots: Array,
    flows: Array,
) -> None:
    """Reverse mode of `compute_lu_factors`: from the flows of L, U and 1/P to those of the turns.

    `cursors` start at the ends of Lᵀ's rows. The panel `adjoints` holds the derivatives of f with
    respect to the rows being eliminated.
    """
    lower, upper, inverse_pivots, pivot_flows = factors
    for p in range(len(panel_offsets) - 2, -1, -1):
        first = p * PANEL_WIDTH
        panel_links = links[panel_offsets[p] : panel_offsets[p + 1]]
        last = min(first + PANEL_WIDTH, len(slots))
        clear_panel(panel_links, adjoints, slots)
        for slot in range(len(panel_links) - 1, -1, -1):
            k = panel_links[slot]
            if k >= last:
                continue
            e = cursors[k]
            inverse = inverse_pivots[k]
            set_lanes(adjoints, slot, ZERO)
            store_panel(flows, 0, 0.0)
            while e > lower.row_offsets[k] and lower.columns[e - 1] >= first:
                e -= 1
                set_lane(adjoints, slot, lower.columns[e] - first, get_entry(lower.values, e))
                flows[0, lower.columns[e] - first] = lower.flows[e]
                pivot_flows[k] += lower.flows[e]
            if e < cursors[k]:
                multiplier = scale_extended(get_lanes(adjoints, slot), 1 / inverse)
                backpropagate_scaled_row(
                    upper, k, multiplier, load_panel(flows, 0), adjoints, slots
                )
            cursors[k] = e
            if k >= first:
                flow = pivot_flows[k]
                for f in range(upper.row_offsets[k], upper.row_offsets[k + 1]):
                    flow += upper.flows[f]
                    adjoint = divide_by_extended(
                        upper.flows[f] * inverse, get_entry(upper.values, f)
                    )
                    set_lane(adjoints, slots[upper.columns[f]], k - first, adjoint)
                set_lane(adjoints, slot, k - first, divide_by_extended(flow * inverse, ONE))
        for i in range(first, last):
            for f in range(turns.row_offsets[i], turns.row_offsets[i + 1]):
                adjoint = get_lane(adjoints, slots[turns.columns[f]], i - first)
                turns.flows[f] = to_float(multiply_extended(get_entry(turns.values, f), adjoint))


@kernel
def solve_factored_system(
    forward_factor: CSRMatrix, backward_factor: CSRMatrix, inverse_pivots: Array, vector: Array
) -> None:
    """Multiply `vector` (extended floats) in place by (I − M)⁻¹, by forward and back substitution.

    The factors (Lᵀ, U) multiply from the left, and (U, Lᵀ) from the right.
    """
    for k in range(len(vector)):
        if vector[k, 0] > 0:
            value = normalize_extended(get_entry(vector, k))
            set_entry(vector, k, value)
            for e in range(forward_factor.row_offsets[k], forward_factor.row_offsets[k + 1]):
                j = forward_factor.columns[e]
                set_entry(
                    vector,
                    j,
                    add_extended(
                        get_entry(vector, j),
                        multiply_extended(value, get_entry(forward_factor.values, e)),
                    ),
                )
    for k in range(len(vector) - 1, -1, -1):
        total = scale_extended(get_entry(vector, k), inverse_pivots[k])
        for e in range(backward_factor.row_offsets[k], backward_factor.row_offsets[k + 1]):
            total = add_extended(
                total,
                multiply_extended(
                    get_entry(backward_factor.values, e),
                    get_entry(vector, backward_factor.columns[e]),
                ),
            )
        set_entry(vector, k, normalize_extended(total))
