"""Outlier detection: the ratio of a residual to the median, a threshold on it, and a weight from it.

Callers supply non-negative residuals, such as squared gradients, excess costs or step lengths.
"""

from typing import NamedTuple

import numpy as np

from ..core.arrays import Array

# The standard deviation of a Gaussian, as a multiple of its median absolute deviation.
MAD_TO_STANDARD_DEVIATION = 1.4826
# The degrees of freedom of the gamma prior on each demo's precision.
PRIOR_DEGREES_OF_FREEDOM = 4


class Threshold(NamedTuple):
    """The limit max(`min_ratio`, exp(`n_deviations` × s)) on the ratio to the median.

    s is the robust standard deviation of the log ratios (Hampel's identifier). It needs three positive
    ratios; with fewer, a threshold that uses it is infinite.
    """

    min_ratio: float
    n_deviations: float = 0.0

    def compute_limit(self, ratios: Array) -> float:
        if not self.n_deviations:
            return self.min_ratio
        if len(ratios) < 3:
            return np.inf
        log_ratios = np.log(ratios)
        deviation = MAD_TO_STANDARD_DEVIATION * np.median(
            np.abs(log_ratios - np.median(log_ratios))
        )
        return max(self.min_ratio, float(np.exp(self.n_deviations * deviation)))


MEDIAN_THRESHOLD = Threshold(1.0)
SCREENING_THRESHOLD = Threshold(3.0, 3.0)
OUTLIER_THRESHOLD = Threshold(50.0, 4.0)


def compute_median_ratios(
    residuals: Array, reference: Array | None = None, min_median: float = 0.0
) -> Array:
    """`residuals` divided by max(median of `reference`, `min_median`), along the first axis.

    `reference` defaults to `residuals`. If it is empty, the ratios are 0, so none is an outlier.
    """
    reference = residuals if reference is None else reference
    median = np.median(reference, axis=0) if len(reference) else np.inf
    with np.errstate(over="ignore"):
        return np.asarray(residuals / np.maximum(median, max(min_median, 1e-300)))


def compute_outlier_mask(ratios: Array, threshold: Threshold = OUTLIER_THRESHOLD) -> Array:
    """True where a ratio exceeds the threshold."""
    return ratios > threshold.compute_limit(ratios)


def compute_robust_weights(ratios: Array, threshold: Threshold) -> Array:
    """min(1, threshold / ratio), for iteratively reweighted least squares."""
    return np.asarray(1 / np.maximum(ratios / threshold.compute_limit(ratios), 1))


def compute_variance_ratios(squares: Array, dof: Array, min_variance: float) -> Array:
    """Median ratios of variances, from sums of `squares` with `dof` degrees of freedom each.

    A gamma prior on each precision shrinks the ratios with few degrees of freedom towards 1.
    """
    has_dof = dof > 1e-12
    ratios = compute_median_ratios(squares, squares[has_dof] / dof[has_dof], min_variance)
    return np.asarray((ratios + PRIOR_DEGREES_OF_FREEDOM) / (dof + PRIOR_DEGREES_OF_FREEDOM))


def compute_leverage_weights(informations: Array) -> Array:
    """(n,): Mallows weights that limit each demo's `informations` (n, F) to the median of each column.

    A demo with a different objective has large feature gradients. Without these weights it can drive a
    cost weight to zero, where its residual looks normal. Columns whose median is zero are ignored.
    """
    ratios = compute_median_ratios(informations[:, np.median(informations, axis=0) > 0])
    return compute_robust_weights(ratios.max(axis=1, initial=0.0), MEDIAN_THRESHOLD)
