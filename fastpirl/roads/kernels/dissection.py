"""Nested dissection of the junction graph by recursive edge bisection."""

import numpy as np

from ...backend.jit import kernel
from ...core.arrays import Array


@kernel
def bisect_recursively(
    row_offsets: Array, neighbours: Array, links: Array, orderings: Array, cut_indices: Array
) -> None:
    """Bisect the junctions recursively, at the minimum ratio cut near the middle of any ordering.

    Each row of `orderings` lists all junctions, and is permuted in place into the order of the parts.
    `cut_indices[link]` is set to the index of the cut that the link crosses, numbered in preorder.
    """
    n = orderings.shape[1]
    cut_count = 0
    stack_size = 1
    positions = np.empty(n, np.int64)
    scratch = np.empty(n, np.int64)
    stack_lows = np.empty(n, np.int64)
    stack_highs = np.empty(n, np.int64)
    stack_lows[0] = 0
    stack_highs[0] = n
    while stack_size:
        stack_size -= 1
        low = stack_lows[stack_size]
        high = stack_highs[stack_size]
        if high - low < 2:
            continue
        min_score = np.inf
        best_ordering = 0
        middle = 0
        min_part_size = max(1, (high - low) // 4)
        for s in range(len(orderings)):
            for t in range(low, high):
                positions[orderings[s, t]] = t
            cut_size = 0
            for t in range(low, high - min_part_size):
                for e in range(row_offsets[orderings[s, t]], row_offsets[orderings[s, t] + 1]):
                    neighbour_position = positions[neighbours[e]]
                    cut_size += (t < neighbour_position < high) - (low <= neighbour_position < t)
                score = (cut_size + 0.1) / ((t + 1 - low) * (high - t - 1))
                if t + 1 - low >= min_part_size and score < min_score:
                    min_score = score
                    best_ordering = s
                    middle = t + 1
        for t in range(low, high):
            positions[orderings[best_ordering, t]] = t
        for t in range(low, middle):
            for e in range(
                row_offsets[orderings[best_ordering, t]],
                row_offsets[orderings[best_ordering, t] + 1],
            ):
                if middle <= positions[neighbours[e]] < high:
                    cut_indices[links[e]] = cut_count
        for s in range(len(orderings)):
            left = low
            right = middle
            for t in range(low, high):
                is_left = positions[orderings[s, t]] < middle
                scratch[left if is_left else right] = orderings[s, t]
                left = left + is_left
                right = right + (not is_left)
            for t in range(low, high):
                orderings[s, t] = scratch[t]
        stack_lows[stack_size + 1] = low
        stack_highs[stack_size + 1] = middle
        stack_lows[stack_size] = middle
        cut_count = cut_count + 1
        stack_size = stack_size + 2
