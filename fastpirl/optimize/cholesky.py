"""Cholesky factors of many small matrices."""

import numpy as np

from ..core.arrays import Array
from ..kernels.triangular import invert_lower_triangular


def compute_inverse_cholesky(matrices: Array) -> tuple[Array, Array]:
    """L⁻¹ and ln det L for each matrix L Lᵀ of (..., n, n); `LinAlgError` if one is not positive definite."""
    factors = np.ascontiguousarray(np.linalg.cholesky(matrices))
    log_determinants = np.log(np.einsum("...ii->...i", factors)).sum(axis=-1)
    if not np.isfinite(log_determinants).all():
        raise np.linalg.LinAlgError("matrices must be finite, got NaN or infinity")
    invert_lower_triangular(factors.reshape(-1, *factors.shape[-2:]))
    return factors, log_determinants
