"""Fill-reducing elimination orders."""

import numpy as np
import scipy.sparse as sp

from ..core.arrays import Array
from .kernels.dissection import bisect_recursively


def order_by_minimum_degree(from_link: Array, to_link: Array, n_links: int) -> Array:
    """Each link's index in SuperLU's minimum-degree order."""
    from scipy.sparse.linalg import spilu

    adjacency = sp.csc_array((np.ones(len(from_link)), (from_link, to_link)), (n_links, n_links))
    diagonally_dominant = sp.csc_array(sp.eye_array(n_links) * 1e9 + adjacency)
    diagonally_dominant.indices = diagonally_dominant.indices.astype(np.intc)
    diagonally_dominant.indptr = diagonally_dominant.indptr.astype(np.intc)
    # An incomplete factorisation that drops everything costs little more than the ordering.
    options = {
        "permc_spec": "MMD_AT_PLUS_A",
        "diag_pivot_thresh": 0,
        "options": {"SymmetricMode": True},
    }
    return spilu(diagonally_dominant, drop_tol=0.5, fill_factor=1, **options).perm_c.astype(
        np.int64
    )


def _build_adjacency_matrix(rows: Array, columns: Array, n: int) -> sp.csr_array:
    edge_indices = rows.astype(np.intc), columns.astype(np.intc)
    return sp.csr_array((np.ones(len(rows)), edge_indices), (n, n))


def _find_junctions(from_link: Array, to_link: Array, n_links: int) -> tuple[int, Array]:
    """The number of junctions, and those at the links' starts and ends (2, n_links), from the turns."""
    from scipy.sparse.csgraph import connected_components

    count, labels = connected_components(
        _build_adjacency_matrix(from_link + n_links, to_link, 2 * n_links), False
    )
    return count, labels.reshape(2, n_links)


def _compute_landmark_embedding(graph: sp.csr_array) -> Array:
    """A position in the complex plane for each junction, from its hop distances to four landmarks."""
    from scipy.sparse.csgraph import connected_components, dijkstra

    components = connected_components(graph, False)[1]
    last_indices = np.bincount(components).cumsum() - 1

    def compute_distances_from_argmax(score: Array) -> Array:
        landmarks = np.lexsort([score, components])[last_indices]
        return dijkstra(graph, False, landmarks, unweighted=True, min_only=True)

    a = compute_distances_from_argmax(compute_distances_from_argmax(components))
    c = compute_distances_from_argmax(a)
    off_axis_score = 2 * np.minimum(a, c)
    b = compute_distances_from_argmax(
        off_axis_score + compute_distances_from_argmax(off_axis_score)
    )
    d = compute_distances_from_argmax(off_axis_score + b)
    # The offset separates the connected components in every ordering.
    return a - c + 1j * (b - d) + components * len(components) * (12 + 6j)


def _compute_aligned_positions(ends: Array, geometry: Array, n: int) -> Array:
    """Each junction's position, rotated so that most streets run along the axes."""
    points = (geometry @ [1, 1j]).T
    positions = np.empty(n, complex)
    positions[ends] = points
    bearing = np.angle(np.exp(4j * np.angle(points[1] - points[0])).sum()) / 4
    return positions * np.exp(-1j * bearing)


def order_by_nested_dissection(
    from_link: Array, to_link: Array, n_links: int, geometry: Array | None
) -> Array:
    """Each link's index in an order in which every separator follows the two parts that it splits."""
    n, ends = _find_junctions(from_link, to_link, n_links)
    embeddings = [_compute_landmark_embedding(_build_adjacency_matrix(ends[0], ends[1], n))]
    if geometry is not None:
        embeddings.append(_compute_aligned_positions(ends, geometry, n))
    rotated = [
        embedding * direction for embedding in embeddings for direction in (1, 1 + 1j, 1j, 1j - 1)
    ]
    orderings = np.array([np.argsort(embedding, kind="stable") for embedding in rotated])
    order = np.argsort(ends.ravel(), kind="stable")
    cut_indices = np.full(n_links, n)
    row_offsets = np.append(0, np.bincount(ends.ravel()).cumsum())
    bisect_recursively(
        row_offsets, ends[::-1].ravel()[order], order % n_links, orderings, cut_indices
    )
    # Adjacent links that cross a cut in one direction have similar patterns, so their panels are dense.
    starts, stops = np.argsort(orderings[0])[ends]
    return np.argsort(np.lexsort([starts, starts < stops, -cut_indices]))
