"""Inverses of many small triangular matrices, which NumPy has no routine for."""

from ..backend.jit import kernel
from ..core.arrays import Array


@kernel
def invert_lower_triangular(factors: Array) -> None:
    """Replace each lower triangular matrix of (m, n, n) by its inverse."""
    for factor in factors:
        for i in range(len(factor)):
            row = factor[i]
            inverse_pivot = 1 / factor[i, i]
            for k in range(i):
                inverse_row = factor[k]
                multiplier = -inverse_pivot * row[k]
                for j in range(k):
                    row[j] += multiplier * inverse_row[j]
                row[k] = multiplier * inverse_row[k]
            row[i] = inverse_pivot
