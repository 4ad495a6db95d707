"""Sufficient statistics of recordings for paths on a policy's time grid, of a size independent of rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from ..core import validation
from ..core.arrays import Array, replace_negligible_spreads
from ..demos.demo import Demo
from ..demos.noise_estimation import estimate_noise_variances

# The minimum sensor noise, as a fraction of its column's standard deviation.
MIN_RELATIVE_NOISE = 1e-4


@dataclass(frozen=True, eq=False)
class Observations(validation.Frozen):
    """For n demos of D columns. A path is linearly interpolated between its N + 1 points.

    With Δ = path − `centres`, a column's sum of squared residuals is
    `residual_squares` − 2 `weighted_residuals`·Δ + ΔᵀTΔ, where the tridiagonal Gram matrix T consists of
    `gram_diagonal` and `gram_off_diagonal`.
    """

    centres: Array  # (n, N + 1, D)
    weighted_residuals: Array
    gram_diagonal: Array
    gram_off_diagonal: Array  # (n, N, D)
    residual_squares: Array  # (n, D)
    counts: Array
    jitters: Array  # (n, D): the white noise estimated from third differences, as a sum of squares

    @classmethod
    def from_demos(cls, demos: Sequence[Demo], recorded: Array) -> Observations:
        n_demos, n_points, n_columns = recorded.shape
        centres = np.nan_to_num(recorded)
        demo_indices = np.repeat(np.arange(n_demos), [len(demo.positions) for demo in demos])
        phases, values = (
            np.concatenate([getattr(d, n) for d in demos]) for n in ("phases", "positions")
        )
        sums = np.zeros((3, n_demos * n_points, n_columns))
        totals = np.zeros((3, n_demos, n_columns))
        for c in range(n_columns):
            is_observed = ~np.isnan(values[:, c])
            observed_demos = demo_indices[is_observed]
            grid_positions = phases[is_observed] * (n_points - 1)
            observed_values = values[is_observed, c]
            left_indices = np.minimum(grid_positions.astype(int), n_points - 2)
            fractions = grid_positions - left_indices
            cells = observed_demos * n_points + left_indices
            flat_centres = centres[..., c].ravel()
            residuals = (
                observed_values
                - flat_centres[cells]
                - fractions * (flat_centres[cells + 1] - flat_centres[cells])
            )
            for weight, cell in ((1 - fractions, cells), (fractions, cells + 1)):
                sums[0, :, c] += np.bincount(cell, weight * residuals, len(flat_centres))
                sums[1, :, c] += np.bincount(cell, weight**2, len(flat_centres))
            sums[2, :, c] = np.bincount(cells, fractions * (1 - fractions), len(flat_centres))
            totals[:2, :, c] = (
                np.bincount(observed_demos, residuals**2, n_demos),
                np.bincount(observed_demos, None, n_demos),
            )
            totals[2, :, c] = (
                estimate_noise_variances(observed_demos, grid_positions, observed_values, n_demos)
                * totals[1, :, c]
            )
        weighted_residuals, diagonal, off_diagonal = sums.reshape(3, *recorded.shape)
        return cls(centres, weighted_residuals, diagonal, off_diagonal[:, :-1], *totals)

    @classmethod
    def from_exact_paths(cls, paths: Array) -> Observations:
        """Of paths (n, N + 1, D) that were observed at every point, without noise."""
        zeros = np.zeros_like(paths[:, 0])
        _, n_points, _ = paths.shape
        return cls(
            paths, 0 * paths, np.ones_like(paths), 0 * paths[:, 1:], zeros, zeros + n_points, zeros
        )

    def mask_demos(self, mask: Array) -> Observations:
        """A copy in which the demos where `mask` is false have no observations."""
        statistics = [getattr(self, field.name) for field in fields(self)][1:]
        return Observations(self.centres, *((statistic.T * mask).T for statistic in statistics))

    def __getitem__(self, indices: Array | slice) -> Observations:
        return Observations(*(getattr(self, field.name)[indices] for field in fields(self)))

    @property
    def coordinate_deviations(self) -> Array:
        """(D,): each column's RMS distance from its demo's mean, or the largest one for a constant column."""
        deviations = np.sqrt(self.centres.var(axis=1).mean(axis=0))
        return replace_negligible_spreads(deviations, np.abs(self.centres).max(axis=(0, 1)))

    def _multiply_tridiagonal(self, offsets: Array) -> Array:
        """T × offsets (n, N + 1, D, ·)."""
        product = self.gram_diagonal[..., None] * offsets
        off_diagonal = self.gram_off_diagonal[..., None]
        product[:, :-1] += off_diagonal * offsets[:, 1:]
        product[:, 1:] += off_diagonal * offsets[:, :-1]
        return product

    def compute_misfits(self, paths: Array) -> Array:
        """(n, K, D): the sums of squared residuals of paths (n, K, N + 1, D)."""
        offsets = paths - self.centres[:, None]
        linear_terms = self.gram_diagonal[:, None] * offsets - 2 * self.weighted_residuals[:, None]
        if self.gram_off_diagonal.any():
            linear_terms[:, :, :-1] += 2 * self.gram_off_diagonal[:, None] * offsets[:, :, 1:]
        return np.maximum(
            self.residual_squares[:, None] + np.einsum("nktc,nktc->nkc", linear_terms, offsets), 0
        )

    def linearize_misfits(self, paths: Array, jacobians: Array) -> tuple[Array, Array, Array]:
        """Each column's JᵀTJ, JᵀT × residual and misfit, for the paths' Jacobians J (n, N + 1, D, Z)."""
        weighted_residuals = (
            self.weighted_residuals
            - self._multiply_tridiagonal((paths - self.centres)[..., None])[..., 0]
        )
        column_jacobians = jacobians.swapaxes(1, 2)
        grams = column_jacobians.mT @ self._multiply_tridiagonal(jacobians).swapaxes(1, 2)
        return (
            grams,
            (weighted_residuals.swapaxes(1, 2)[:, :, None] @ column_jacobians)[:, :, 0],
            self.compute_misfits(paths[:, None])[:, 0],
        )
