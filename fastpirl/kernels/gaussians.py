"""Exact sums of Gaussians along a tile's paths, and their gradients, in the precision of their table.

The positions of the samples in use are first packed into one buffer per coordinate, in step
order. So unused lanes cost nothing, and a sample's result does not depend on the others.
"""

import math
from typing import NamedTuple

import numpy as np

from ..backend.jit import linked_stage, noinline_stage, stage
from ..backend.lanes import LANES, Lanes, add_gaussian, cast_like, fma, zeros
from ..backend.tiles import get_tile_pointer
from ..backend.vector_memory import (
    MAX_STRIP_WIDTH,
    FlatPointer,
    cast_pointer_like,
    get_array_pointer,
    get_strip_width,
    load_lanes,
    load_strip,
    store_vector,
)
from ..core.arrays import Array
from .workspace import Workspace

# The entries of a field, which is a sum of Gaussians of one sign over a range of steps.
COLUMN, FIRST, LAST, BEGIN, END = range(5)
# Wider quadratic forms are not unrolled, which would only make them slow to compile.
MAX_UNROLLED_DIMENSIONS = 8


class GaussianSumParams(NamedTuple):
    fields: Array  # (fields, 5)
    quadrature_weights: Array  # (fields, N): each step's weight in the integral
    table: Array  # log₂ amplitude, then for each coordinate an offset and a row of the whitener
    scale: float  # `get_gaussian_scale` for the table's precision
    # One entry for each coordinate. The length of a tuple is known to the compiler, which then
    # unrolls the quadratic form; an array's is not.
    axes: tuple[int, ...] | Array


def build_gaussian_rows(
    means: Array, whiteners: Array, amplitudes: Array, is_diagonal: bool = False
) -> Array:
    """Rows of `GaussianSumParams.table`, for lower triangular whiteners. `is_diagonal` omits the zeros."""
    width = means.shape[1]
    whiteners = whiteners * np.sqrt(0.5 / np.log(2))
    offsets = -np.einsum("gij,gj->gi", whiteners, means)
    entries = np.concatenate([offsets[:, :, None], whiteners], axis=2)
    is_stored = (np.eye if is_diagonal else np.tri)(width, width + 1, 1, dtype=bool)
    is_stored[:, 0] = True
    return np.ascontiguousarray(np.column_stack([np.log2(amplitudes), entries[:, is_stored]]))


@stage
def compute_exponent(
    entry: FlatPointer, points: FlatPointer, stride: int, width: int, whitened: FlatPointer | None
) -> Lanes:
    """log₂ of a Gaussian at a strip of points. Two rows of its whitener share each load."""
    first = load_strip(points, 0)
    size = get_strip_width(points)
    total = cast_like(first, entry[0])
    k = 1
    if width % 2:
        row = fma(entry[2], first, entry[1])
        total = fma(-row, row, total)
        k = 3
        if whitened is not None:
            store_vector(whitened, 0, row)
    for i in range(width % 2, width, 2):
        m = k + i + 2
        row = fma(entry[k + 1], first, entry[k])
        next_row = fma(entry[m + 1], first, entry[m])
        for j in range(1, i + 1):
            point = load_strip(points, j * stride)
            row = fma(entry[k + 1 + j], point, row)
            next_row = fma(entry[m + 1 + j], point, next_row)
        next_row = fma(entry[m + i + 2], load_strip(points, (i + 1) * stride), next_row)
        total = fma(-next_row, next_row, fma(-row, row, total))
        k = m + i + 3
        if whitened is not None:
            store_vector(whitened, i * size, row)
            store_vector(whitened, (i + 1) * size, next_row)
    return total


@stage
def _sum_strip(table: Array, field: Array, points: FlatPointer, stride: int, width: int) -> Lanes:
    total = zeros(load_strip(points, 0))
    row = table.shape[1]
    # Software pipelining: each exponent is computed while the previous exponential is evaluated.
    exponent = compute_exponent(
        get_array_pointer(table, field[FIRST] * row), points, stride, width, None
    )
    for g in range(field[FIRST] + 1, field[LAST]):
        next_exponent = compute_exponent(
            get_array_pointer(table, g * row), points, stride, width, None
        )
        total = add_gaussian(total, exponent)
        exponent = next_exponent
    return add_gaussian(total, exponent)


@stage
def _compute_strip_gradient(
    table: Array, field: Array, points: FlatPointer, stride: int, width: int, scratch: FlatPointer
) -> Lanes:
    """As `_sum_strip`. `scratch` gets the derivative along each coordinate, divided by −2 ln 2."""
    total = zeros(load_strip(points, 0))
    size = get_strip_width(points)
    whitened = cast_pointer_like(points, scratch, width * size)
    for j in range(width):
        store_vector(scratch, j * size, total)
    for g in range(field[FIRST], field[LAST]):
        entry = get_array_pointer(table, g * table.shape[1])
        value = add_gaussian(zeros(total), compute_exponent(entry, points, stride, width, whitened))
        total += value
        for j in range(width):
            derivative = entry[j * (j + 5) // 2 + 2] * load_strip(whitened, j * size)
            for i in range(j + 1, width):
                derivative = fma(
                    entry[i * (i + 3) // 2 + 2 + j], load_strip(whitened, i * size), derivative
                )
            store_vector(scratch, j * size, fma(derivative, value, load_strip(scratch, j * size)))
    return total


@stage
def _is_diagonal(params: GaussianSumParams) -> bool:
    return (
        len(params.axes) > MAX_UNROLLED_DIMENSIONS
        and params.table.shape[1] == 2 * len(params.axes) + 1
    )


@noinline_stage
def _evaluate_diagonal_field(
    params: GaussianSumParams,
    field: Array,
    points: FlatPointer,
    stride: int,
    offsets: range,
    out: FlatPointer,
    with_gradient: bool,
) -> None:
    """Evaluate a field with diagonal whiteners, and optionally its gradient, in O(dimensions)."""
    width = len(params.axes)
    for k in offsets:
        total = zeros(load_strip(points, k))
        for j in range(width * with_gradient):
            store_vector(out, (j + 1) * stride + k, total)
        for g in range(field[FIRST], field[LAST]):
            entry = get_array_pointer(params.table, g * params.table.shape[1])
            exponent = cast_like(total, entry[0])
            for j in range(width):
                row = fma(entry[2 * j + 2], load_strip(points, j * stride + k), entry[2 * j + 1])
                exponent = fma(-row, row, exponent)
            value = add_gaussian(zeros(total), exponent)
            total += value
            for j in range(width * with_gradient):
                row = fma(entry[2 * j + 2], load_strip(points, j * stride + k), entry[2 * j + 1])
                offset = (j + 1) * stride + k
                store_vector(
                    out, offset, fma(entry[2 * j + 2] * row, value, load_strip(out, offset))
                )
        store_vector(out, k, total)


@noinline_stage
def _evaluate_field(
    params: GaussianSumParams,
    field: Array,
    points: FlatPointer,
    stride: int,
    offsets: range,
    out: FlatPointer,
) -> None:
    """Fill the first buffer of `out` with a field's values."""
    if _is_diagonal(params):
        _evaluate_diagonal_field(params, field, points, stride, offsets, out, False)
        return
    for k in offsets:
        store_vector(
            out,
            k,
            _sum_strip(
                params.table, field, cast_pointer_like(points, points, k), stride, len(params.axes)
            ),
        )


@noinline_stage
def _evaluate_field_gradient(
    params: GaussianSumParams,
    field: Array,
    points: FlatPointer,
    stride: int,
    offsets: range,
    out: FlatPointer,
) -> None:
    """As `_evaluate_field`, and fill the following buffers of `out` with the field's derivatives."""
    if _is_diagonal(params):
        _evaluate_diagonal_field(params, field, points, stride, offsets, out, True)
        return
    width = len(params.axes)
    scratch = cast_pointer_like(out, out, (width + 1) * stride)
    for k in offsets:
        strip = cast_pointer_like(points, points, k)
        store_vector(
            out, k, _compute_strip_gradient(params.table, field, strip, stride, width, scratch)
        )
        for j in range(width):
            store_vector(
                out, (j + 1) * stride + k, load_strip(scratch, j * get_strip_width(points))
            )


def count_gaussian_scratch_rows(n_steps: int, width: int) -> int:
    """The scratch rows for the buffers of positions, values and gradients."""
    return (2 * width + 1) * (n_steps + 3 * MAX_STRIP_WIDTH // LANES)


@stage
def _pack_positions(
    params: GaussianSumParams, work: Workspace, first: int, last: int
) -> tuple[FlatPointer, int, FlatPointer]:
    """Pack the positions. Returns their buffers, the stride between those, and the next free buffer."""
    count = work.n_lanes
    points = cast_pointer_like(params.table, get_tile_pointer(work.scratch, 0), 0)
    stride = ((last - first) * count // MAX_STRIP_WIDTH + 2) * MAX_STRIP_WIDTH
    for i in range(len(params.axes)):
        for t in range(first, last):
            store_vector(points, i * stride + (t - first) * count, work.trace[t, i])
        for k in range(0, MAX_STRIP_WIDTH, LANES):
            store_vector(points, i * stride + (last - first) * count + k, zeros(work.trace))
    return points, stride, cast_pointer_like(points, points, len(params.axes) * stride)


@stage
def _get_strip_offsets(points: FlatPointer, begin: int, end: int) -> range:
    return range(
        begin // get_strip_width(points) * get_strip_width(points), end, get_strip_width(points)
    )


@linked_stage
def add_gaussians(params: GaussianSumParams, work: Workspace, first: int, last: int) -> None:
    count = work.n_lanes
    last = min(last, work.n_steps)
    points, stride, values = _pack_positions(params, work, first, last)
    for f in range(len(params.fields)):
        field = params.fields[f]
        total = zeros(work.trace)
        begin = max(first, field[BEGIN])
        end = min(last, field[END])
        _evaluate_field(
            params,
            field,
            points,
            stride,
            _get_strip_offsets(points, (begin - first) * count, (end - first) * count),
            values,
        )
        weight = work.weights[field[COLUMN]] * params.scale
        for t in range(begin, end):
            value = cast_like(total, load_lanes(values, (t - first) * count))
            total = fma(value, params.quadrature_weights[f, t], total)
            gain = weight * params.quadrature_weights[f, t]
            if gain != 0:
                work.step_costs[t, 0] = fma(value, gain, work.step_costs[t, 0])
        work.totals[field[COLUMN]] += total * params.scale


@linked_stage
def add_gaussians_with_gradient(
    params: GaussianSumParams, work: Workspace, first: int, last: int
) -> None:
    count = work.n_lanes
    points, stride, values = _pack_positions(params, work, 0, work.n_steps)
    for f in range(len(params.fields)):
        field = params.fields[f]
        total = zeros(work.trace)
        _evaluate_field_gradient(
            params,
            field,
            points,
            stride,
            _get_strip_offsets(points, field[BEGIN] * count, field[END] * count),
            values,
        )
        weight = work.weights[field[COLUMN]] * params.scale
        for t in range(field[BEGIN], field[END]):
            total = fma(load_lanes(values, t * count), params.quadrature_weights[f, t], total)
            gain = -2 * math.log(2) * (weight * params.quadrature_weights[f, t])
            for i in range(len(params.axes)):
                derivative = load_lanes(values, (i + 1) * stride + t * count)
                work.position_gradients[t, i] = fma(derivative, gain, work.position_gradients[t, i])
        work.totals[field[COLUMN]] += total * params.scale
