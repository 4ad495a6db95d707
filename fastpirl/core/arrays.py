"""The array type of all annotations, and the one layout that kernels are compiled for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def to_writable(values: Array) -> Array:
    """`values`, copied unless C-contiguous and writable. Any other layout makes Numba compile again."""
    return values if values.flags.carray else np.array(values, order="C")


def build_block_diagonal(blocks: Array, size: int) -> Array:
    """Matrices (..., size, size) from their diagonal blocks (..., k, b, b). A single block is repeated."""
    width = blocks.shape[-1]
    matrices = np.zeros((*blocks.shape[:-3], size, size))
    for k, first in enumerate(range(0, size, width)):
        matrices[..., first : first + width, first : first + width] = blocks[
            ..., k % blocks.shape[-3], :, :
        ]
    return matrices


def replace_negligible_spreads(spreads: Array, magnitudes: Array) -> Array:
    """`spreads` (D,), where those at the rounding error of `magnitudes` are replaced by the largest other.

    Each coordinate is compared with its own magnitude, since the others may be in other units.
    """
    is_significant = spreads > 1e-13 * magnitudes
    return np.where(is_significant, spreads, spreads[is_significant].max(initial=0) or 1.0)


def matvec(matrices: Array, vectors: Array) -> Array:
    """The products of stacked matrices (..., m, n) and vectors (..., n)."""
    return np.asarray((matrices @ vectors[..., None])[..., 0])


def block_matvec(blocks: Array, vectors: Array) -> Array:
    """The products of a block-diagonal matrix (k, b, b) with vectors (..., P)."""
    parts = vectors.reshape(
        *vectors.shape[:-1], vectors.shape[-1] // blocks.shape[-1], blocks.shape[-1]
    )
    return np.asarray(np.einsum("...cj,cij->...ci", parts, blocks)).reshape(vectors.shape)


def interpolate_columns(query_points: Array, sample_points: Array, values: Array) -> Array:
    """Interpolate each column of `values` (T, D) linearly at `query_points`, skipping NaN entries."""
    columns = np.full((len(query_points), values.shape[1]), np.nan)
    for column, samples, is_observed in zip(columns.T, values.T, ~np.isnan(values.T), strict=True):
        if is_observed.any():
            column[:] = np.interp(query_points, sample_points[is_observed], samples[is_observed])
    return columns
