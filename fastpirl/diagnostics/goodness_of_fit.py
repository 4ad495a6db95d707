"""P-values of the residual patterns that a misspecified cost leaves."""

from collections.abc import Iterable

import numpy as np

from ..core.arrays import Array

# Below this p-value, the summary says that the demos contradict the model.
MIN_P_VALUE = 0.01
# Below this one, a fit that takes the demos as optimal has not converged.
MIN_CONVERGED_P_VALUE = 1e-3
# Directions in which the recordings show less than this fraction of the largest variance are left out.
MIN_RELATIVE_VARIANCE = 1e-3


def compute_whiteness_p_value(series: Iterable[Array]) -> float:
    """That of the lag-1 autocorrelation of standardised residuals, which is zero for sensor noise."""
    from scipy.special import ndtr

    product, count = np.array([(r[1:] @ r[:-1], len(r[1:])) for r in series]).sum(axis=0)
    return float(ndtr(-product / np.sqrt(max(count, 1))))


def compute_mean_deviation_p_value(deviations: Array, covariances: Array) -> float:
    """That of the demos' summed `deviations` (n, P) from their optima, which have `covariances` (n, P, P).

    Under the model, deviations are independent with zero mean. A wrong cost makes them systematic.
    """
    from scipy.special import chdtrc

    total = covariances.sum(axis=0)
    scales = np.sqrt(np.maximum(total.diagonal(), 1e-300))
    variances, directions = np.linalg.eigh(total / scales / scales[:, None])
    is_kept = variances > MIN_RELATIVE_VARIANCE * variances[-1]
    components = (deviations.sum(axis=0) / scales) @ directions[:, is_kept]
    return float(chdtrc(max(is_kept.sum(), 1), (components**2 / variances[is_kept]).sum()))
