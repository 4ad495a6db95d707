"""Sparsity patterns of the LU factors of I − M. Links are numbered in elimination order."""

import heapq

import numpy as np

from ...backend.jit import kernel
from ...backend.panels import PANEL_WIDTH
from ...core.arrays import Array


@kernel
def build_elimination_tree(row_offsets: Array, columns: Array) -> Array:
    """Each link's parent, from a symmetric pattern (Liu 1986). Roots have parent −1."""
    n = len(row_offsets) - 1
    parents = np.empty(n, np.int64)
    ancestors = np.empty(n, np.int64)
    for i in range(n):
        parents[i] = ancestors[i] = -1
        for e in range(row_offsets[i], row_offsets[i + 1]):
            k = np.int64(columns[e])
            while -1 < k < i:
                ancestor = ancestors[k]
                ancestors[k] = i
                if ancestor == -1:
                    parents[k] = i
                k = ancestor
    return parents


@kernel
def compute_postorder(parents: Array) -> Array:
    """Each link's index in a postorder of the tree, which has equal fill and contiguous subtrees."""
    n = len(parents)
    # The last entry stands for the parent of the roots.
    subtree_sizes = np.zeros(n + 1, np.int64)
    next_indices = np.empty(n + 1, np.int64)
    indices = np.empty(n, np.int64)
    for i in range(n):
        subtree_sizes[i] += 1
        subtree_sizes[parents[i]] += subtree_sizes[i]
    next_indices[n] = n
    for i in range(n - 1, -1, -1):
        indices[i] = next_indices[i] = next_indices[parents[i]] - 1
        next_indices[parents[i]] -= subtree_sizes[i]
    return indices


@kernel
def _ensure_capacity(array: Array, size: int) -> Array:
    if size <= len(array):
        return array
    resized = np.empty(2 * size, np.uint32)
    for i in range(len(array)):
        resized[i] = array[i]
    return resized


@kernel
def compute_fill_pattern(
    row_offsets: Array, columns: Array, max_steps: int, upper_offsets: Array, panel_offsets: Array
) -> tuple[Array, Array, Array, int]:
    """Symbolic elimination of `PANEL_WIDTH` rows at a time, one bit per row; stops after `max_steps`.

    Returns the column indices of U; each panel's links, those up to its last row first and ascending;
    for each of those links, a bit mask of the rows with an entry of L there; and the step count.
    """
    n = len(row_offsets) - 1
    n_steps = 0
    n_upper = 0
    n_links = 0
    row_masks = np.zeros(n, np.int64)
    trailing_links = np.empty(n, np.int64)
    pending = [0][:0]
    upper = np.empty(n, np.uint32)
    links = np.empty(n, np.uint32)
    masks = np.empty(n, np.uint32)
    for first in range(0, n, PANEL_WIDTH):
        last = min(first + PANEL_WIDTH, n)
        n_trailing = 0
        upper = _ensure_capacity(upper, n_upper + PANEL_WIDTH * n)
        links = _ensure_capacity(links, n_links + n)
        masks = _ensure_capacity(masks, n_links + n)
        for i in range(first, last):
            row_masks[i] = 1 << (i - first)
            heapq.heappush(pending, i)
        next_row = first
        while len(pending):
            if next_row < last:
                source = columns
                low = row_offsets[next_row]
                high = row_offsets[next_row + 1]
                mask = 1 << (next_row - first)
                next_row = next_row + 1
            else:
                k = heapq.heappop(pending)
                mask = row_masks[k]
                if k >= first:
                    for t in range(k + 1 - last, n_trailing):
                        j = last + t if t < 0 else trailing_links[t]
                        upper[n_upper] = j
                        n_upper += row_masks[j] >> (k - first) & 1
                    upper_offsets[k + 1] = n_upper
                    mask = mask & -2 << (k - first)
                links[n_links] = k
                masks[n_links] = mask
                row_masks[k] = 0
                n_links = n_links + 1
                source = upper
                low = upper_offsets[k]
                high = upper_offsets[k + 1 if mask else k]
            for e in range(low, high):
                j = np.int64(source[e]).item()
                n_steps = n_steps + 1
                if row_masks[j] == 0:
                    if j < first:
                        heapq.heappush(pending, j)
                    else:
                        trailing_links[n_trailing] = j
                        n_trailing = n_trailing + 1
                row_masks[j] |= mask
        for t in range(n_trailing):
            links[n_links] = trailing_links[t]
            masks[n_links] = 0
            n_links = n_links + 1
            row_masks[trailing_links[t]] = 0
        panel_offsets[first // PANEL_WIDTH + 1] = n_links
        if n_steps > max_steps:
            break
    return upper[:n_upper], links[:n_links], masks[:n_links], n_steps


@kernel
def build_lower_csc_pattern(
    panel_offsets: Array, links: Array, masks: Array, n: int
) -> tuple[Array, Array]:
    """The pattern of Lᵀ, with ascending columns, from the panels of `compute_fill_pattern`."""
    row_offsets = np.zeros(n + 2, np.int64)
    for t in range(len(links)):
        for lane in range(PANEL_WIDTH):
            row_offsets[links[t] + 2] += masks[t] >> lane & 1
    for k in range(n):
        row_offsets[k + 2] += row_offsets[k + 1]
    rows = np.empty(row_offsets[-1], np.uint32)
    for p in range(len(panel_offsets) - 1):
        for t in range(panel_offsets[p], panel_offsets[p + 1]):
            for lane in range(PANEL_WIDTH):
                if masks[t] >> lane & 1:
                    rows[row_offsets[links[t] + 1]] = p * PANEL_WIDTH + lane
                    row_offsets[links[t] + 1] += 1
    return row_offsets[:-1], rows
