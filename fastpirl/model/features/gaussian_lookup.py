"""Lookup tables of polynomial patches for sums of Gaussians, where they save time within an error bound."""

import hashlib
import itertools
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import DTypeLike

from ...backend.launch import launch_kernel
from ...backend.polynomial_patches import (
    CELL_SIZES,
    CHANNELS,
    DEGREE,
    FEATURES,
    MIN_FLOAT32_DEGREE,
    WEIGHTED,
    get_coefficient_index,
)
from ...backend.tiles import allocate_aligned_zeros
from ...compiler.builder import ModelBuilder
from ...compiler.protocols import AccuracyProtocol
from ...core import validation
from ...core.arrays import Array
from ...kernels.gaussians import build_gaussian_rows
from ...kernels.tabulation import N_NODES, LookupJob, tabulate_rows
from .grid_cost import build_lookup_term

# Estimated nanoseconds for: one exact Gaussian; a lookup of separate features; a lookup of their
# weighted sum; building a cell, as a fixed part and a part for each Gaussian.
EXACT_GAUSSIAN_NS = 0.2
FEATURE_LOOKUP_NS = 9.5
WEIGHTED_LOOKUP_NS = 4.0
CELL_BUILD_NS = 2700.0
CELL_BUILD_NS_PER_GAUSSIAN = 10.0
MAX_CELLS = 30_000
MIN_TOLERANCE = 1e-12
MIN_TABULATION_SAVING_NS = 1e7
MONOMIAL_EXPONENTS = [(i, j) for i in range(DEGREE + 1) for j in range(DEGREE + 1 - i)]


class GaussianParameters(Protocol):
    """The members of `GaussianSums` that tabulation reads."""

    @property
    def means(self) -> Array: ...
    @property
    def covariances(self) -> Array: ...
    @property
    def amplitudes(self) -> Array: ...
    @property
    def whitening_matrices(self) -> Array: ...


class Accuracy(NamedTuple):
    """The approximations of Gaussians that a run of `n_rollouts` allows.

    With `column_weights` (F + 1,), only the weighted sum of the features is needed.
    """

    n_rollouts: int = 0
    tolerance: float = 0.0
    dtype: str = "float64"
    column_weights: Array | None = None
    threads: int | None = None


def validate_accuracy(tolerance: float, dtype: DTypeLike) -> dict[str, Any]:
    if validation.validate_positive("error_bound", tolerance, or_zero=True) > 1e-3:
        raise ValueError(f"error_bound must be at most 1e-3, not {tolerance}")
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    return {
        "error_bound": float(tolerance),
        "dtype": validation.validate_choice("dtype", name, ("float64", "float32")),
    }


class LookupTable:
    """A table of the Gaussians marked in `is_tabulated` (F, G), over the union of their supports.

    Each feature is divided by its entry of `feature_scales`, so that any amplitudes fit in float32.
    """

    def __init__(
        self,
        feature: GaussianParameters,
        is_tabulated: Array,
        spacing: float,
        tolerance: float,
        threads: int | None,
    ) -> None:
        low, high = (corner[is_tabulated] for corner in _compute_support_boxes(feature, tolerance))
        self.is_tabulated = is_tabulated
        self.spacing = spacing
        self.lower_corner = low.min(axis=0)
        self.shape = np.ceil((high.max(axis=0) - self.lower_corner) / spacing).astype(int)
        n_features = len(is_tabulated)
        self.feature_scales = np.abs(feature.amplitudes).max(axis=1)
        peaks = (
            feature.amplitudes / np.where(self.feature_scales, self.feature_scales, 1)[:, None]
        )[is_tabulated]
        means = (feature.means[is_tabulated] - self.lower_corner) / spacing
        whitening_matrices = feature.whitening_matrices[is_tabulated] * spacing
        nodes = chebyshev.chebpts1(N_NODES)
        powers = np.zeros((N_NODES, N_NODES))
        for k in range(N_NODES):
            powers[: k + 1, k] = chebyshev.cheb2poly(np.eye(k + 1)[k])
        self.coefficients = allocate_aligned_zeros(
            -(-n_features // CHANNELS), *self.shape, CELL_SIZES[FEATURES]
        )
        indices = np.zeros((N_NODES, N_NODES), np.int64)
        for power in MONOMIAL_EXPONENTS:
            indices[power] = get_coefficient_index(*power)
        job = LookupJob(
            build_gaussian_rows(means, whitening_matrices, np.ones(len(means))),
            np.array(peaks),
            ((np.stack([low, high], axis=2) - self.lower_corner[:, None]) / spacing).reshape(-1, 4),
            np.append(0, is_tabulated.sum(axis=1).cumsum()),
            np.argsort(np.arange(self.shape[0]) * 0.618034 % 1),
            (nodes + 1) / 2,
            np.linalg.inv(chebyshev.chebvander(nodes, N_NODES - 1)),
            powers,
            indices,
            self.coefficients,
            np.zeros((self.shape[0], n_features)),
            np.zeros((self.shape[0], n_features)),
        )
        work = self.shape[1] * (CELL_BUILD_NS + CELL_BUILD_NS_PER_GAUSSIAN * len(means)) / 2
        launch_kernel(tabulate_rows, (job,), int(self.shape[0]), work, threads)
        # A feature's peak is its largest amplitude, or less where amplitudes of both signs cancel.
        scales = np.minimum(job.max_values.max(axis=0), 1)
        self.max_relative_error = float(
            (job.error_bounds.max(axis=0) / np.maximum(scales, 1e-300)).max()
        )

    def add_terms(self, builder: ModelBuilder, column: int, column_weights: Array | None) -> None:
        """Add the lookups. If the weights are known, one weighted sum goes into the known cost's column."""
        grid_geometry = self.lower_corner, self.spacing, self.shape
        if column_weights is not None:
            weighted_table = self.build_weighted_table(
                column_weights[column : column + len(self.is_tabulated)]
            )
            builder.add_term(
                build_lookup_term(
                    builder, [len(column_weights) - 1], WEIGHTED, weighted_table, *grid_geometry
                )
            )
            return
        for first, patches in zip(itertools.count(0, CHANNELS), self.coefficients):
            feature_scales = self.feature_scales[first : first + CHANNELS]
            columns = range(column + first, column + first + len(feature_scales))
            builder.add_term(
                build_lookup_term(
                    builder, columns, FEATURES, patches, *grid_geometry, feature_scales
                )
            )

    def build_weighted_table(self, weights: Array) -> Array:
        """The table of the features' weighted sum, in the kernels' WEIGHTED layout."""
        padded = np.pad(weights * self.feature_scales, (0, -len(weights) % CHANNELS)).reshape(
            -1, CHANNELS
        )
        table = allocate_aligned_zeros(*self.shape, CELL_SIZES[WEIGHTED])
        for dtype, is_float32 in ((np.float64, False), (np.float32, True)):
            powers = [
                (i, j) for i, j in MONOMIAL_EXPONENTS if (i + j >= MIN_FLOAT32_DEGREE) == is_float32
            ]
            rows = np.array([get_coefficient_index(*power) // CHANNELS for power in powers])
            terms: Array = self.coefficients.view(dtype).reshape(
                *self.coefficients.shape[:3], -1, CHANNELS
            )
            sums = np.einsum("bijtc,bc->ijt", terms[:, :, :, rows.min() : rows.max() + 1], padded)
            indices = [
                CHANNELS * (i + (DEGREE + 1) * (j >= CHANNELS)) + j % CHANNELS for i, j in powers
            ]
            table[:, :, indices] = sums[:, :, rows - rows.min()]
        return table


def _compute_support_boxes(feature: GaussianParameters, tolerance: float) -> tuple[Array, Array]:
    """Boxes outside which all of a feature's Gaussians together stay under a tenth of the tolerance."""
    radius = np.sqrt(2 * np.log(10 * feature.means.shape[1] / tolerance))
    half_widths = radius * np.sqrt(np.einsum("fgii->fgi", feature.covariances))
    return feature.means - half_widths, feature.means + half_widths


_table_cache: dict[bytes, LookupTable | None] = {}


def select_lookup_table(
    feature: GaussianParameters, n_steps: int, accuracy: AccuracyProtocol
) -> LookupTable | None:
    """A lookup table for a `GaussianSums`, if one saves time. Its narrowest Gaussians may be left out.

    The choice depends on the feature and the number of rollouts alone.
    """
    n_points = accuracy.n_rollouts * n_steps
    tolerance = accuracy.tolerance
    n_blocks = -(-len(feature.means) // CHANNELS)
    n_gaussians = feature.amplitudes.size
    ns_per_gaussian = EXACT_GAUSSIAN_NS / (2.5 if accuracy.dtype == "float32" else 1)
    ns_per_lookup = (
        FEATURE_LOOKUP_NS * n_blocks if accuracy.column_weights is None else WEIGHTED_LOOKUP_NS
    )
    if (
        feature.means.shape[2] != 2
        or tolerance < MIN_TOLERANCE
        or n_points * (n_gaussians * ns_per_gaussian - ns_per_lookup) < MIN_TABULATION_SAVING_NS
    ):
        return None
    widths = np.sqrt(np.linalg.eigvalsh(feature.covariances)[..., 0])
    order = np.argsort(widths, axis=None, kind="stable")
    low, high = (
        corner.reshape(-1, 2)[order[::-1]] for corner in _compute_support_boxes(feature, tolerance)
    )
    extents = (np.maximum.accumulate(high) - np.minimum.accumulate(low))[::-1]
    # A patch's truncation error grows with the number of Gaussians that overlap it, and as the
    # tenth power of its size. Its rounding error grows as the sixth power.
    tolerance_ratio = tolerance / 1e-9 / max(1, widths.shape[1] / 20) ** 0.3
    spacings = widths.ravel()[order] * min(
        1, 0.65 * tolerance_ratio**0.1, 0.66 * tolerance_ratio ** (1 / MIN_FLOAT32_DEGREE)
    )
    cell_counts = (extents / spacings[:, None] + 1).prod(axis=1)
    exact_counts = np.arange(n_gaussians)
    estimated_ns = cell_counts * (
        CELL_BUILD_NS * n_blocks + CELL_BUILD_NS_PER_GAUSSIAN * (n_gaussians - exact_counts)
    ) + n_points * (ns_per_lookup + ns_per_gaussian * exact_counts)
    best_index = int(np.where(cell_counts * n_blocks <= MAX_CELLS, estimated_ns, np.inf).argmin())
    if (
        cell_counts[best_index] * n_blocks > MAX_CELLS
        or estimated_ns[best_index] > 0.88 * n_points * n_gaussians * ns_per_gaussian
    ):
        return None
    arrays = (
        feature.means,
        feature.covariances,
        feature.amplitudes,
        np.array([best_index, tolerance, n_blocks, *widths.shape]),
    )
    key = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()
    if (table := _table_cache.get(key, False)) is False:
        is_tabulated = (np.argsort(order) >= best_index).reshape(widths.shape)
        table = _build_refined_table(
            feature, is_tabulated, spacings[best_index], tolerance, accuracy.threads
        )
        _table_cache.clear()
        _table_cache[key] = table
    return table  # type: ignore[return-value]


def _build_refined_table(
    feature: GaussianParameters,
    is_tabulated: Array,
    spacing: float,
    tolerance: float,
    threads: int | None,
) -> LookupTable | None:
    for _ in range(3):
        table = LookupTable(feature, is_tabulated, spacing, tolerance, threads)
        if table.max_relative_error <= 0.75 * tolerance:
            return table
        spacing_factor = (0.6 * tolerance / table.max_relative_error) ** (1 / DEGREE)
        if table.coefficients[..., 0].size > 2 * MAX_CELLS * spacing_factor**2:
            break
        spacing *= spacing_factor
    return None
