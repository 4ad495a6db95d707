"""Sparse transitions, rearranged into the tiles that the Bellman kernels read."""

import numpy as np

from ...backend.jit import kernel
from ...backend.lanes import LANES
from ...backend.tiles import allocate_aligned_zeros
from ...core.arrays import Array
from .bellman import PackedTransitions


@kernel
def _fill_tiles(
    row_offsets: Array,
    targets: Array,
    probabilities: Array,
    table: PackedTransitions,
    write_contents: bool,
) -> None:
    """Fill the offset arrays of `table` and, if `write_contents`, its slots and entries."""
    n = table.n_actions
    n_states = (len(row_offsets) - 1) // n
    last_predecessor = np.full(n_states, -1)
    slot_by_state = np.zeros(n_states, np.int64)
    entry_by_slot = np.full(n_states, -1)
    n_entries = 0
    for tile in range(len(table.slot_offsets) - 1):
        low = tile * LANES
        high = min((tile + 1) * LANES, n_states)
        first = table.slot_offsets[tile]
        slot_count = 0
        offset = row_offsets[low * n]
        slots = np.empty(row_offsets[high * n] - offset, np.int64)
        for state in range(low, high):
            count = 0
            for k in range(row_offsets[state * n], row_offsets[(state + 1) * n]):
                if last_predecessor[targets[k]] != state:
                    last_predecessor[targets[k]] = state
                    slot_by_state[targets[k]] = count
                    if write_contents:
                        table.successors[first + count, state - low] = targets[k]
                    count += 1
                slots[k - offset] = slot_by_state[targets[k]]
            slot_count = max(slot_count, count)
        table.slot_offsets[tile + 1] = first + slot_count
        for action in range(n):
            first_entry = n_entries
            for state in range(low, high):
                for k in range(
                    row_offsets[state * n + action], row_offsets[state * n + action + 1]
                ):
                    slot = slots[k - offset]
                    if entry_by_slot[slot] < first_entry:
                        entry_by_slot[slot] = n_entries
                        n_entries = n_entries + 1
                    if write_contents:
                        table.entry_slots[entry_by_slot[slot]] = slot
                        table.probabilities[entry_by_slot[slot], state - low] = probabilities[k]
            table.entry_offsets[tile * n + action + 1] = n_entries


@kernel
def _invert_successors(
    successors: Array, source_offsets: Array, counts: Array, sources: Array
) -> None:
    """Count the slots that lead to each state and, unless `sources` is empty, list them there."""
    for flat_index, state in enumerate(successors.ravel()):
        if state >= 0:
            if len(sources):
                sources[source_offsets[state // LANES] + counts[state], state % LANES] = flat_index
            counts[state] += 1


def pack_transitions(
    row_offsets: Array, targets: Array, probabilities: Array, n_actions: int
) -> PackedTransitions:
    """Convert a CSR matrix whose row state × n_actions + action holds the probabilities."""
    n_tiles = -(-(len(row_offsets) - 1) // (n_actions * LANES))
    empty_lanes = np.zeros((0, LANES), np.int32)
    slot_offsets, source_offsets = np.zeros((2, n_tiles + 1), np.int64)
    entry_offsets = np.zeros(n_tiles * n_actions + 1, np.int64)
    empty_slots = np.zeros(0, np.int32)
    table = PackedTransitions(
        n_actions,
        slot_offsets,
        empty_lanes,
        entry_offsets,
        empty_slots,
        np.zeros((0, LANES)),
        source_offsets,
        empty_lanes,
        0,
    )
    _fill_tiles(row_offsets, targets, probabilities, table, False)
    table = table._replace(
        successors=np.full((slot_offsets[-1], LANES), -1, np.int32),
        entry_slots=np.zeros(entry_offsets[-1], np.int32),
        probabilities=allocate_aligned_zeros(entry_offsets[-1], LANES),
        max_slot_count=int(np.diff(slot_offsets).max()),
    )
    _fill_tiles(row_offsets, targets, probabilities, table, True)
    counts = np.zeros(n_tiles * LANES, np.int64)
    _invert_successors(table.successors, source_offsets, counts, empty_lanes)
    source_offsets[1:] = counts.reshape(-1, LANES).max(axis=1).cumsum()
    # Padding entries index an extra slot past the end, whose flow is always zero.
    sources = np.full((source_offsets[-1], LANES), table.successors.size, np.int32)
    _invert_successors(table.successors, source_offsets, 0 * counts, sources)
    np.maximum(table.successors, 0, out=table.successors)
    return table._replace(sources=sources)
