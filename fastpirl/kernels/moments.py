"""Weighted moments and affine maps of many samples.

BLAS could do these, but its sums depend on its thread count, and its idle threads busy-wait on the
cores that the rollouts need.
"""

import math

import numpy as np

from ..backend.elementary_functions import LOG2_E
from ..backend.jit import kernel, stage
from ..backend.lanes import LANES, Lanes, add_exp2, fma, keep_alive, lane_sum, zeros
from ..backend.tiles import Tile, view_aligned_tile, view_tile
from ..core.arrays import Array
from .batch import read_rows
from .noise import write_rows

TILES_PER_CHUNK = 8


@stage
def _accumulate_moments(
    values: Tile, weights: Tile, n_tiles: int, mean: Array, second_moment: Array
) -> None:
    for i in range(len(mean)):
        total = zeros(values)
        for tile in range(n_tiles):
            weights[TILES_PER_CHUNK + tile] = weights[tile] * values[tile, i]
            total += weights[TILES_PER_CHUNK + tile]
        mean[i] += lane_sum(total)
        for j in range(i + 1):
            total = zeros(values)
            for tile in range(n_tiles):
                total = fma(weights[TILES_PER_CHUNK + tile], values[tile, j], total)
            second_moment[i, j] += lane_sum(total)


@kernel
def add_moments(
    groups: Array, offsets: Array, rows: Array, log_weights: Array, power: int, eta: Array,
    log_mass: Array, log_squares: Array, means: Array, second_moments: Array,
) -> None:  # fmt: skip
    """Add rows `offsets[g]:offsets[g + 1]` to the moments of `groups[g]`.

    A row's weight is w = exp(log weight − row · η)^power; an empty `eta` means η = 0. The moments
    are ln Σw, ln Σw², the mean row and the mean outer product.
    """
    width = rows.shape[1]
    memory = np.empty((TILES_PER_CHUNK * (width + 2) + 1) * LANES)
    scores = np.empty(len(rows) + LANES)
    mean = np.empty(width)
    second_moment = np.empty((width, width))
    weights = view_aligned_tile(memory, 0, 1)
    values = view_aligned_tile(memory, 2 * TILES_PER_CHUNK, width)
    for g in range(len(offsets) - 1):
        first = offsets[g]
        count = offsets[g + 1] - offsets[g]
        max_score = -1e300
        for k in range(count):
            score = log_weights[first + k]
            for i in range(len(eta)):
                score -= rows[first + k, i] * eta[i]
            scores[k] = power * score
            max_score = max(max_score, power * score)
        for k in range(count, count + LANES):
            scores[k] = -math.inf
        mean.fill(0)
        second_moment.fill(0)
        total = zeros(weights)
        squares = zeros(weights)
        n_tiles = -(-count // LANES)
        for chunk in range(0, n_tiles, TILES_PER_CHUNK):
            n_chunk_tiles = min(TILES_PER_CHUNK, n_tiles - chunk)
            for tile in range(n_chunk_tiles):
                weight = add_exp2(
                    zeros(total), (view_tile(scores, 0, 1)[chunk + tile] - max_score) * LOG2_E
                )
                weights[tile] = weight
                total = total + weight
                squares = fma(weight, weight, squares)
                target = view_aligned_tile(memory, 2 * TILES_PER_CHUNK + tile * width, 1)
                read_rows(rows, first + (chunk + tile) * LANES, target)
            _accumulate_moments(values, weights, n_chunk_tiles, mean, second_moment)
        mass = max(lane_sum(total), 1e-300)
        group = groups[g]
        batch_log_mass = max_score + math.log(mass)
        batch_log_squares = 2 * max_score + math.log(max(lane_sum(squares), 1e-300))
        log_mass[group] = np.logaddexp(log_mass[group], batch_log_mass)
        log_squares[group] = np.logaddexp(log_squares[group], batch_log_squares)
        fraction = math.exp(batch_log_mass - log_mass[group])
        for i in range(width):
            means[group, i] += fraction * (mean[i] / mass - means[group, i])
            for j in range(i + 1):
                second_moments[group, i, j] += fraction * (
                    second_moment[i, j] / mass - second_moments[group, i, j]
                )
                second_moments[group, j, i] = second_moments[group, i, j]
    keep_alive(memory)
    keep_alive(scores)


@kernel
def sum_moments(
    counts: Array,
    log_mass: Array,
    means: Array,
    second_moments: Array,
    gradient: Array,
    hessian: Array,
) -> float:
    """Σ counts × ln Σw over the groups, with its gradient and Hessian in η."""
    value = 0.0
    gradient.fill(0)
    hessian.fill(0)
    for g in range(len(counts)):
        value += counts[g] * log_mass[g]
        for i in range(len(gradient)):
            gradient[i] -= counts[g] * means[g, i]
            # Where one sample has all the weight, rounding could leave a variance below zero.
            hessian[i, i] += 1e-14 * counts[g] * second_moments[g, i, i]
            for j in range(len(gradient)):
                hessian[i, j] += counts[g] * (second_moments[g, i, j] - means[g, i] * means[g, j])
    return value


@stage
def _compute_row_product(
    matrix: Array, row: int, spans: Array, offset: float, values: Tile
) -> Lanes:
    total = zeros(values) + offset
    for j in range(spans[row, 0], spans[row, 1]):
        total = fma(matrix[row, j], values[j], total)
    return total


@kernel
def apply_affine_map(
    rows: Array, matrix: Array, offset: Array, group_size: int, out: Array
) -> None:
    """y = matrix @ row + offset, skipping leading and trailing zeros of the matrix.

    `out` gets y or, if `group_size` is positive, the sum of squares of each `group_size` entries of y.
    """
    n_rows, n_columns = matrix.shape
    spans = np.zeros((n_rows, 2), dtype=np.int64)
    for i in range(n_rows):
        for j in range(n_columns):
            if matrix[i, j] != 0:
                spans[i, 0] = spans[i, 0] if spans[i, 1] else j
                spans[i, 1] = j + 1
    memory = np.empty((n_columns + n_rows + 1) * LANES)
    values = view_aligned_tile(memory, 0, 1)
    results = view_aligned_tile(memory, n_columns, 1)
    for first in range(0, len(rows), LANES):
        read_rows(rows, first, values)
        for k in range(out.shape[1]):
            if group_size:
                total = zeros(values)
                for i in range(k * group_size, (k + 1) * group_size):
                    entry = _compute_row_product(matrix, i, spans, offset[i], values)
                    total = fma(entry, entry, total)
            else:
                total = _compute_row_product(matrix, k, spans, offset[k], values)
            results[k] = total
        write_rows(results, out, first)
    keep_alive(memory)
