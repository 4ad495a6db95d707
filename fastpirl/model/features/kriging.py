"""Weights for averaging the demos that lie near a target."""

import numpy as np

from ...core.arrays import Array

NUGGETS = np.geomspace(0.1, 100, 6)
BANDWIDTHS = np.array([0.3, 1.0])
N_SMOOTHERS = len(NUGGETS) + len(BANDWIDTHS)
N_NEIGHBOURS = 40


def compute_smoothing_weights(
    points: Array, outlier_scores: Array, target: Array, excluded_indices: list[int]
) -> tuple[Array, Array]:
    """The indices (K,) of the `points` (n, E) nearest to `target`, and their weights (N_SMOOTHERS, K).

    The rows are ordinary kriging with a linear variogram, one per nugget, and then Gaussian kernels.
    A point's nugget grows with its entry of `outlier_scores` (n,), and its kernel weight falls.
    """
    distances = np.sqrt(np.einsum("ne,ne->n", offsets := points - target, offsets))
    distances[excluded_indices] = np.inf
    n_neighbours = min(N_NEIGHBOURS, len(points) - len(excluded_indices))
    # Ties with the farthest neighbour are included, so that the order of the points does not matter.
    neighbour_indices = np.flatnonzero(
        distances <= np.partition(distances, n_neighbours - 1)[n_neighbours - 1] + 1e-9
    )
    n_neighbours = len(neighbour_indices)
    neighbour_offsets = offsets[neighbour_indices]
    distances = distances[neighbour_indices]
    if n_neighbours > 4 * N_NEIGHBOURS:
        return neighbour_indices, np.full((N_SMOOTHERS, n_neighbours), 1 / n_neighbours)
    system = np.ones((len(NUGGETS), n_neighbours + 1, n_neighbours + 1))
    pair_distances = np.sqrt(
        np.einsum(
            "ije,ije->ij",
            pair_offsets := neighbour_offsets[:, None] - neighbour_offsets,
            pair_offsets,
        )
    )
    system[:, :-1, :-1] = (
        NUGGETS[:, None, None] * np.diag(outlier_scores[neighbour_indices]) - pair_distances
    )
    system[:, -1, -1] = 0
    kriging_weights = np.linalg.solve(system, np.append(-distances, 1)[:, None])[:, :-1, 0]
    kernel_weights = np.exp((distances.min() ** 2 - distances**2) / (2 * BANDWIDTHS[:, None] ** 2))
    kernel_weights /= outlier_scores[neighbour_indices]
    return neighbour_indices, np.vstack(
        [kriging_weights, kernel_weights / kernel_weights.sum(axis=1, keepdims=True)]
    )
