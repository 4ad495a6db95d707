"""Draws, densities and weighted moments of many tasks' Gaussian mixtures, each in one launch."""

from typing import NamedTuple

import numpy as np

from ...backend.jit import kernel, stage
from ...backend.lanes import LANES, fma, keep_alive, lane_sum, zeros
from ...backend.parallel import Threads, try_run_parallel
from ...backend.tiles import Tile, get_tile_pointer, view_aligned_tile, view_tile
from ...core.arrays import Array
from ...kernels.batch import read_rows
from ...kernels.moments import TILES_PER_CHUNK
from ...kernels.noise import fill_normals, write_rows


class MixtureComponents(NamedTuple):
    """K Gaussians for each of T tasks.

    A covariance's Cholesky factor is diagonal past its first R columns, so a draw costs P × R.
    """

    shares: Array  # (T, K): the mixture weights. The field names are keys of the stored state.
    means: Array  # (T, K, P)
    factors: Array  # (T, K, P, R): those columns
    tails: Array  # (T, K, P − R): the rest of the diagonal


class MixtureSamplingJob(NamedTuple):
    """n draws for each of G tasks."""

    task_indices: Array  # (G,)
    component_offsets: Array  # (G, K + 1): the draws of each component
    first_samples: Array  # (G,)
    seed: int
    stream: int
    centres: Array  # (T, P)
    axes: Array  # (T, P, P)
    points: Array  # (G, n, P)
    thetas: Array  # (G, n, P): centre + axes @ point


@stage
def _apply_affine_transform(
    offset: Array, matrix: Array, is_lower: bool, values: Tile, out: Tile
) -> None:
    for i in range(len(offset)):
        total = zeros(out) + offset[i]
        for j in range(min(i + 1, matrix.shape[1]) if is_lower else matrix.shape[1]):
            total = fma(matrix[i, j], values[j], total)
        out[i] = total


@kernel
def draw_points(
    components: MixtureComponents, job: MixtureSamplingJob, first: int, last: int, threads: Threads
) -> None:
    """An item is one component of one task."""
    if try_run_parallel(threads, (components, job), first, last, ()):
        return
    _, n_components, size, rank = components.factors.shape
    memory = np.empty((2 * size + 5) * LANES)
    points = view_aligned_tile(memory, 0, 1)
    scratch = view_aligned_tile(memory, size, 1)
    for item in range(first, last):
        g, k = divmod(item, n_components)
        task = job.task_indices[g]
        end = job.component_offsets[g, k + 1]
        for row in range(job.component_offsets[g, k], end, LANES):
            fill_normals(scratch, size, job.seed, job.stream, job.first_samples[g] + row)
            _apply_affine_transform(
                components.means[task, k], components.factors[task, k], True, scratch, points
            )
            for i in range(rank, size):
                points[i] = fma(components.tails[task, k, i - rank], scratch[i], points[i])
            _apply_affine_transform(job.centres[task], job.axes[task], False, points, scratch)
            write_rows(points, job.points[g, :end], row)
            write_rows(scratch, job.thetas[g, :end], row)
    keep_alive(memory)


@kernel
def compute_component_log_densities(
    components: MixtureComponents, tasks: Array, log_normalizers: Array, points: Array, out: Array,
    first: int, last: int, threads: Threads,
) -> None:  # fmt: skip
    """out (K, G, n) = log_normalizers (G, K) − ½ (Mahalanobis distance)². An item is one tile."""
    if try_run_parallel(
        threads, (components, tasks, log_normalizers, points, out), first, last, ()
    ):
        return
    _, n_components, size, rank = components.factors.shape
    n = points.shape[1]
    memory = np.empty((2 * size + 2) * LANES)
    inputs = view_aligned_tile(memory, 0, 1)
    whitened = view_aligned_tile(memory, size, 1)
    for item in range(first, last):
        g, tile = divmod(item, -(-n // LANES))
        read_rows(points[g], tile * LANES, inputs)
        for k in range(n_components):
            task = tasks[g]
            squares = zeros(inputs)
            factor = components.factors[task, k]
            for i in range(size):
                residual = inputs[i] - components.means[task, k, i]
                for j in range(min(i, rank)):
                    residual = fma(-factor[i, j], whitened[j], residual)
                residual = residual * (
                    1 / (factor[i, i] if i < rank else components.tails[task, k, i - rank])
                )
                whitened[i] = residual
                squares = fma(residual, residual, squares)
            whitened[size] = squares * -0.5 + log_normalizers[g, k]
            values = get_tile_pointer(whitened, size)
            for lane in range(min(LANES, n - tile * LANES)):
                out[k, g, tile * LANES + lane] = values[lane]
    keep_alive(memory)


@stage
def _accumulate_tile_moments(
    offsets: Tile, weights: Tile, weighted: Tile, n_tiles: int, sums: Array
) -> None:
    rank = sums.shape[1] - 2
    for i in range(len(sums)):
        total = zeros(offsets)
        squares = zeros(offsets)
        for tile in range(n_tiles):
            weighted[tile] = weights[tile] * offsets[tile, i]
            total = total + weighted[tile]
            squares = fma(weighted[tile], offsets[tile, i], squares)
        sums[i, rank] += lane_sum(squares)
        sums[i, rank + 1] += lane_sum(total)
        for j in range(min(i + 1, rank)):
            total = zeros(offsets)
            for tile in range(n_tiles):
                total = fma(weighted[tile], offsets[tile, j], total)
            sums[i, j] += lane_sum(total)


@kernel
def accumulate_weighted_moments(
    points: Array, weights: Array, centres: Array, sums: Array,
    first: int, last: int, threads: Threads,
) -> None:  # fmt: skip
    """Add to `sums` (G, K, P, R + 2) the moments of `points` about each of `centres` (G, K, P).

    They are the lower part of the outer products' first R columns, the squares, and the offsets.
    `weights` (K, G, ·) are padded with zeros to whole tiles. An item is one task.
    """
    if try_run_parallel(threads, (points, weights, centres, sums), first, last, ()):
        return
    size = points.shape[2]
    n_tiles = weights.shape[2] // LANES
    memory = np.empty((TILES_PER_CHUNK * (2 * size + 1) + 1) * LANES)
    inputs = view_aligned_tile(memory, 0, size)
    offsets = view_aligned_tile(memory, TILES_PER_CHUNK * size, size)
    weighted = view_aligned_tile(memory, 2 * TILES_PER_CHUNK * size, 1)
    for g in range(first, last):
        for chunk in range(0, n_tiles, TILES_PER_CHUNK):
            n_chunk_tiles = min(TILES_PER_CHUNK, n_tiles - chunk)
            for tile in range(n_chunk_tiles):
                read_rows(
                    points[g], (chunk + tile) * LANES, view_aligned_tile(memory, tile * size, 1)
                )
            for k in range(len(weights)):
                for tile in range(n_chunk_tiles):
                    for i in range(size):
                        offsets[tile, i] = inputs[tile, i] - centres[g, k, i]
                _accumulate_tile_moments(
                    offsets, view_tile(weights[k, g], chunk, 1), weighted, n_chunk_tiles, sums[g, k]
                )
    keep_alive(memory)


@kernel
def factorize_covariances(columns: Array, variances: Array, ess: Array) -> None:
    """Turn M covariances' first columns (M, P, R) into their Cholesky factors', in place.

    `variances` (M, P) become the factors' diagonals. Each row keeps only the leading entries that
    are significant for `ess` (M,) draws, by a penalised likelihood like Akaike's criterion.
    """
    _, size, rank = columns.shape
    for m in range(len(columns)):
        factor = columns[m]
        diagonal = variances[m]
        for i in range(size):
            residual_variance = diagonal[i]
            for j in range(min(i, rank)):
                entry = factor[i, j]
                for k in range(j):
                    entry -= factor[i, k] * factor[j, k]
                # Rounding can make a near-singular covariance indefinite, so clip to the row's variance.
                max_entry = np.sqrt(max(residual_variance, 0.0))
                factor[i, j] = min(max(entry / diagonal[j], -max_entry), max_entry)
                residual_variance -= factor[i, j] ** 2
            diagonal[i] = np.sqrt(max(residual_variance, 1e-12 * diagonal[i]))
        for i in range(size):
            gain = 0.0
            max_gain = 0.0
            n_significant = 0
            variance = diagonal[i] ** 2
            for j in range(min(i, rank)):
                gain += 0.5 * ess[m] * factor[i, j] ** 2 / variance - 1.2
                if gain > max_gain:
                    max_gain = gain
                    n_significant = j + 1
            for j in range(n_significant, rank):
                variance += factor[i, j] ** 2 if j < i else 0.0
                factor[i, j] = 0
            diagonal[i] = np.sqrt(variance)
            if i < rank:
                factor[i, i] = diagonal[i]
