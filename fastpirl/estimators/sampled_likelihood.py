"""The likelihood of demos under p ∝ exp(−η·Φ), with each partition function a sum over samples."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..kernels.moments import add_moments, sum_moments
from ..optimize.newton import QuadraticModel

EMPTY_ETA = np.zeros(0)
ELEMENTS_PER_BLOCK = 2**20


class WeightedMoments(NamedTuple):
    """For each of G groups of weighted rows: ln Σw, ln Σw², the mean row and outer product."""

    log_mass: Array
    log_squared_weight_sum: Array
    means: Array
    second_moments: Array

    @classmethod
    def create_empty(cls, n_groups: int, n_columns: int) -> "WeightedMoments":
        log_sums = np.full((2, n_groups), -np.inf)
        return cls(
            log_sums[0],
            log_sums[1],
            np.zeros((n_groups, n_columns)),
            np.zeros((n_groups, n_columns, n_columns)),
        )

    @property
    def ess(self) -> Array:
        return np.exp(np.minimum(2 * self.log_mass - self.log_squared_weight_sum, 700))

    @property
    def covariances(self) -> Array:
        return self.second_moments - self.means[:, :, None] * self.means[:, None]


def compute_weighted_moments(rows: Array, log_weights: Array) -> WeightedMoments:
    """The weighted moments of one group of rows."""
    moments = WeightedMoments.create_empty(1, rows.shape[1])
    add_moments(
        np.zeros(1, int), np.array([0, len(rows)]), rows, log_weights, 1, EMPTY_ETA, *moments
    )
    return moments


class SampleBlock(NamedTuple):
    """Samples of several tasks. A row is a sample's Φ minus the mean Φ of its task's demos."""

    task_indices: Array  # (G,), each task at most once
    row_offsets: Array  # (G + 1,)
    rows: Array
    log_weights: Array  # −ln of the density that drew each sample, and of the sample count

    @classmethod
    def from_samples(
        cls, tasks: Sequence[int], rows: Sequence[Array], log_weights: Sequence[Array]
    ) -> "SampleBlock":
        """Samples with a feature that is not finite get no weight."""
        all_rows = np.ascontiguousarray(np.concatenate(rows))
        all_log_weights = np.concatenate(log_weights)
        is_invalid = ~(np.einsum("kj,kj->k", all_rows, all_rows) < 1e200)
        all_rows[is_invalid] = 0
        all_log_weights[is_invalid] = -np.inf
        return cls(np.array(tasks), np.cumsum([0, *map(len, rows)]), all_rows, all_log_weights)


class SampledLikelihood:
    """−ln L = Σ over tasks of (demos) × ln Σₖ wₖ exp(−η·(Φₖ − Φ̄)); eq. 9 if all wₖ are equal.

    Its gradient is the difference of the feature means, and its Hessian their covariance.
    `blocks` is called for each evaluation, so the samples need not fit in memory.
    """

    def __init__(self, counts: Array, blocks: Callable[[], Iterable[SampleBlock]]) -> None:
        self.demo_counts = counts
        self.blocks = blocks
        self._cached_moments: tuple[tuple[bytes, int], WeightedMoments] | None = None

    def compute_moments(self, eta: Array, power: int = 1) -> WeightedMoments:
        """Each task's moments, with the samples' weights raised to `power`."""
        key = eta.tobytes(), power
        if self._cached_moments is not None and self._cached_moments[0] == key:
            return self._cached_moments[1]
        moments = WeightedMoments.create_empty(len(self.demo_counts), len(eta))
        eta_copy = np.array(eta, float)
        for block in self.blocks():
            add_moments(*block, power, eta_copy, *moments)
        self._cached_moments = key, moments
        return moments

    def evaluate_negative_log(
        self, eta: Array, extra_blocks: Iterable[SampleBlock] = ()
    ) -> QuadraticModel:
        """−ln of eq. 9: P(τ* | β, Ω) = exp(−βᵀΦ(τ*)/λ)/Σₖ exp(−βᵀΦ(τₖ)/λ), with η = β/λ.

        `extra_blocks` add to each partition function, but not to the cached `compute_moments`.
        """
        moments = self.compute_moments(eta)
        for block in extra_blocks:
            moments = WeightedMoments(*map(np.array, moments))
            add_moments(*block, 1, np.array(eta, float), *moments)
        gradient = np.empty(len(eta))
        hessian = np.empty((len(eta), len(eta)))
        value = sum_moments(
            self.demo_counts,
            moments.log_mass,
            moments.means,
            moments.second_moments,
            gradient,
            hessian,
        )
        return QuadraticModel(value, gradient, hessian)

    def compute_gradient_covariance(self, eta: Array) -> Array:
        """The Monte Carlo covariance of the gradient, by the delta method."""
        moments = self.compute_moments(eta)
        squared_moments = self.compute_moments(eta, power=2)
        mean_differences = squared_moments.means - moments.means
        second_moments = (
            squared_moments.covariances + mean_differences[:, :, None] * mean_differences[:, None]
        )
        return np.einsum(
            "g,gij->ij", self.demo_counts**2 / np.maximum(moments.ess, 1), second_moments
        )
