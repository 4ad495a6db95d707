"""Polynomial patches of sums of Gaussians, with a bound on each patch's error."""

from typing import NamedTuple

import numpy as np

from ..backend.elementary_functions import get_gaussian_scale
from ..backend.jit import kernel, stage
from ..backend.lanes import (
    LANES,
    Lanes,
    add_gaussian,
    fma,
    get_lane_indices,
    keep_alive,
    lane_min,
    maximum,
    select_if_less,
    zeros,
)
from ..backend.parallel import Threads, try_run_parallel
from ..backend.polynomial_patches import CHANNELS, DEGREE, MIN_FLOAT32_DEGREE
from ..backend.tiles import Tile, get_tile_pointer, view_aligned_tile
from ..backend.vector_memory import (
    cast_pointer_like,
    get_array_pointer,
    get_strip_width,
    load_strip,
    store_vector,
    to_float32_pointer,
)
from ..core.arrays import Array
from .gaussians import compute_exponent

# One node more than the patches need: the coefficients that are dropped bound the error.
N_NODES = DEGREE + 2
GAUSSIAN_SCALE = get_gaussian_scale(False)
UNDERFLOW_THRESHOLD = 1e-20


class LookupJob(NamedTuple):
    """Cell (i, j) spans [i, i + 1] × [j, j + 1]. The lanes run along j."""

    gaussians: Array  # rows as in `GaussianSumParams.table`, in units of cells
    signs: Array  # each Gaussian's factor, at most 1 in magnitude
    support_bounds: Array  # (G, 4): the minimum and maximum i, then j, of each Gaussian's support
    feature_offsets: Array  # (F + 1,): each feature's rows
    row_order: Array  # (I,): the rows of cells, interleaved to balance the threads' loads
    nodes: Array  # (N_NODES,) in [0, 1]
    chebyshev_transform: Array  # (N_NODES, N_NODES): coefficients from values at the nodes
    monomial_transform: Array  # (N_NODES, N_NODES): monomial from Chebyshev coefficients
    coefficient_indices: Array  # (N_NODES, N_NODES): `get_coefficient_index` of each term
    patches: Array  # (blocks of features, I, J, cell size), initially zero
    error_bounds: Array  # (I, F): the largest bound in a row of cells
    max_values: Array  # (I, F): the largest value


@stage
def _transform_axis(matrix: Array, source: Tile, out: Tile) -> None:
    """out = (matrix @ source)ᵀ, so that applying it twice transforms both axes."""
    for a in range(N_NODES):
        for b in range(N_NODES):
            total = zeros(out)
            for k in range(N_NODES):
                total = fma(matrix[a, k], source[k, b], total)
            out[b, a] = total


@stage
def _evaluate_at_nodes(
    job: LookupJob, feature: int, i: int, first: int, nodes: Tile, values: Tile
) -> bool:
    """Evaluate a feature at the `nodes` of a strip of cells; return whether any Gaussian overlaps it."""
    has_overlap = False
    size = N_NODES * N_NODES * LANES
    points = get_tile_pointer(nodes, 0)
    sums = get_tile_pointer(values, 0)
    for k in range(N_NODES * N_NODES):
        values[k] = 0
    for g in range(job.feature_offsets[feature], job.feature_offsets[feature + 1]):
        support = job.support_bounds[g]
        if (
            support[0] <= i + 1
            and i <= support[1]
            and support[2] <= first + LANES
            and first <= support[3]
        ):
            has_overlap = True
            entry = get_array_pointer(job.gaussians, g * job.gaussians.shape[1])
            for k in range(0, size, get_strip_width(points)):
                exponent = compute_exponent(
                    entry, cast_pointer_like(points, points, k), size, 2, None
                )
                value = add_gaussian(zeros(exponent), exponent)
                store_vector(
                    sums, k, fma(job.signs[g] * GAUSSIAN_SCALE, value, load_strip(sums, k))
                )
    return has_overlap


@stage
def _bound_rounding_error(terms: Tile) -> Lanes:
    """Bound the float32 rounding error of the high terms, and zero those that would underflow."""
    bound = zeros(terms) + N_NODES * N_NODES * UNDERFLOW_THRESHOLD
    for a in range(DEGREE + 1):
        for b in range(max(0, MIN_FLOAT32_DEGREE - a), DEGREE + 1 - a):
            magnitude = abs(terms[a, b])
            terms[a, b] = select_if_less(magnitude, UNDERFLOW_THRESHOLD, 0, terms[a, b])
            # Each factor u or v is rounded, and so is each partial product: three times the degree.
            bound = fma(magnitude, 3 * (a + b) * 2.0**-24, bound)
    return bound


@stage
def _store_coefficients(terms: Tile, lane: int, indices: Array, cell: Array, channel: int) -> None:
    float32_cell = to_float32_pointer(get_array_pointer(cell, 0))
    for a in range(DEGREE + 1):
        for b in range(DEGREE + 1 - a):
            if a + b < MIN_FLOAT32_DEGREE:
                cell[indices[a, b] + channel] = get_tile_pointer(terms, (a, b))[lane]
            else:
                float32_cell[indices[a, b] + channel] = get_tile_pointer(terms, (a, b))[lane]


@kernel
def tabulate_rows(job: LookupJob, first_item: int, last_item: int, threads: Threads) -> None:
    if try_run_parallel(threads, (job,), first_item, last_item, ()):
        return
    memory = np.empty((4 * N_NODES * N_NODES + 1) * LANES)
    n_columns = job.patches.shape[2]
    values = view_aligned_tile(memory, 0, N_NODES)
    scratch = view_aligned_tile(memory, N_NODES * N_NODES, N_NODES)
    nodes = view_aligned_tile(memory, 2 * N_NODES * N_NODES, N_NODES)
    for item in range(first_item, last_item):
        i = job.row_order[item]
        for first in range(0, n_columns, LANES):
            for a in range(N_NODES):
                for b in range(N_NODES):
                    nodes[a, b] = i + job.nodes[a]
                    nodes[N_NODES + a, b] = get_lane_indices(nodes) + (first + job.nodes[b])
            for f in range(len(job.feature_offsets) - 1):
                if not _evaluate_at_nodes(job, f, i, first, nodes, values):
                    continue
                truncation_error = max_value = zeros(values)
                for k in range(N_NODES * N_NODES):
                    max_value = maximum(abs(values[k]), max_value)
                _transform_axis(job.chebyshev_transform, values, scratch)
                _transform_axis(job.chebyshev_transform, scratch, values)
                for a in range(N_NODES):
                    for b in range(DEGREE + 1 - a, N_NODES):
                        truncation_error = truncation_error + abs(values[a, b])
                        values[a, b] = 0
                _transform_axis(job.monomial_transform, values, scratch)
                _transform_axis(job.monomial_transform, scratch, values)
                error = truncation_error + _bound_rounding_error(values)
                job.error_bounds[i, f] = max(job.error_bounds[i, f], -lane_min(-error))
                job.max_values[i, f] = max(job.max_values[i, f], -lane_min(-max_value))
                for lane in range(min(LANES, n_columns - first)):
                    _store_coefficients(
                        values,
                        lane,
                        job.coefficient_indices,
                        job.patches[f // CHANNELS, i, first + lane],
                        f % CHANNELS,
                    )
    keep_alive(memory)
