"""Conversion of map-matched trips to routes. Arrays hold the concatenated rows of all trips."""

import numpy as np

from ..core.arrays import Array
from .gmns import REVERSE_SUFFIX
from .network import Network


def find_run_starts(values: Array, trip_indices: Array) -> Array:
    """The rows that do not repeat the row before them in their trip."""
    return np.flatnonzero(np.append(True, (np.diff(values) != 0) | (np.diff(trip_indices) != 0)))


def find_connecting_links(network: Network, tails: Array, heads: Array) -> Array:
    """The shortest link from each node of `tails` to that of `heads`, or −1. Closed links come last."""
    assert network.link_nodes is not None and network.node_ids is not None
    n = len(network.node_ids)
    keys = network.link_nodes @ [n, 1]
    query_keys = tails * n + heads
    turn_counts = np.bincount(np.append(network.from_link, network.to_link), minlength=len(keys))
    lengths = np.zeros(len(keys)) if network.lengths is None else network.lengths
    order = np.lexsort([lengths, turn_counts == 0, keys])
    links = order[np.minimum(np.searchsorted(keys[order], query_keys), len(keys) - 1)]
    return np.where(keys[links] == query_keys, links, -1)


def orient_two_way_links(network: Network, links: Array, trip_indices: Array) -> Array:
    """`links` with the two-way links oriented to minimise the gap count, by the Viterbi algorithm."""
    ids = network.link_ids or ()
    reverse_links = np.array(
        [k for k, link_id in enumerate(ids) if link_id.endswith(REVERSE_SUFFIX)], int
    )
    if len(reverse_links) == 0 or len(links) == 0:
        return links
    forward_links = network.find_link_indices(
        [ids[k].removesuffix(REVERSE_SUFFIX) for k in reverse_links]
    )
    opposite_links = np.arange(len(ids))
    opposite_links[forward_links[forward_links >= 0]] = reverse_links[forward_links >= 0]
    candidates = np.column_stack([links, opposite_links[links]])
    is_gap = network.turns(candidates[:-1, :, None], candidates[1:, None, :]) < 0
    is_gap[np.diff(trip_indices) != 0] = False
    forward_gaps = 0
    backward_gaps = 0
    backpointers = []
    for (ff, fb), (bf, bb) in is_gap.tolist():
        backpointers.append(
            (backward_gaps + bf < forward_gaps + ff, backward_gaps + bb < forward_gaps + fb)
        )
        next_forward_gaps = min(forward_gaps + ff, backward_gaps + bf)
        backward_gaps = min(forward_gaps + fb, backward_gaps + bb)
        forward_gaps = next_forward_gaps
    is_reversed = [backward_gaps < forward_gaps]
    for backpointer in reversed(backpointers):
        is_reversed.append(backpointer[is_reversed[-1]])
    return np.where(is_reversed[::-1], candidates[:, 1], candidates[:, 0])


def find_trip_gaps(network: Network, links: Array, trip_indices: Array) -> Array:
    """Which rows hold a link that does not follow the one before it in their trip."""
    return np.append(
        False, (network.turns(links[:-1], links[1:]) < 0) & (np.diff(trip_indices) == 0)
    )
