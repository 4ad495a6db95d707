"""`np.linalg` for small matrices of symbols."""

import functools
import math
from typing import Any

import numpy as np

from .arrays import to_object_array, to_symbol_arrays
from .symbols import UntraceableError, select_value

# The cofactor expansion takes n × 2ⁿ operations.
MAX_DETERMINANT_SIZE = 10


def _to_square_matrix(matrix: Any) -> Any:
    matrix = to_object_array(matrix)
    if matrix.ndim != 2 or len(matrix) != len(matrix.T):
        raise UntraceableError(f"np.linalg is traced for one square matrix, not {matrix.shape}")
    return matrix


def solve_system(a: Any, b: Any) -> Any:
    """Gaussian elimination with partial pivoting, in which a row exchange is a select."""
    size = len(_to_square_matrix(a))
    rows = np.column_stack([to_object_array(a), to_object_array(b)]).tolist()
    for k in range(size):
        for i in range(k + 1, size):
            is_larger = abs(rows[i][k]) > abs(rows[k][k])
            for j in range(k, len(rows[k])):
                pivot_entry = rows[k][j]
                rows[k][j] = select_value(is_larger, rows[i][j], pivot_entry)
                rows[i][j] = select_value(is_larger, pivot_entry, rows[i][j])
        reciprocal = 1 / rows[k][k]
        for j in range(k + 1, len(rows[k])):
            rows[k][j] *= reciprocal
            for i in range(k + 1, size):
                rows[i][j] -= rows[i][k] * rows[k][j]
    for k in reversed(range(size)):
        for i in range(k):
            for j in range(size, len(rows[k])):
                rows[i][j] -= rows[i][k] * rows[k][j]
    return to_object_array(rows)[:, size:].reshape(np.shape(b))


def invert_matrix(a: Any) -> Any:
    return solve_system(a, np.eye(len(a)))


def compute_determinant(a: Any) -> Any:
    """By cofactors, which have derivatives at a singular matrix too."""
    matrix = _to_square_matrix(a)
    if len(matrix) > MAX_DETERMINANT_SIZE:
        raise UntraceableError(f"np.linalg.det has over {MAX_DETERMINANT_SIZE} rows")

    @functools.cache
    def compute_minor(columns: tuple[int, ...]) -> Any:
        if not columns:
            return 1.0
        return sum(
            (-1) ** i
            * matrix[-len(columns), column]
            * compute_minor(columns[:i] + columns[i + 1 :])
            for i, column in enumerate(columns)
        )

    return compute_minor(tuple(range(len(matrix))))


def factorize_cholesky(a: Any) -> Any:
    matrix = _to_square_matrix(a)
    factor = np.full(matrix.shape, 0.0, object)
    for i in range(len(matrix)):
        for j in range(i + 1):
            remainder = matrix[i, j] - sum(factor[i, :j] * factor[j, :j])
            factor[i, j] = np.sqrt(remainder) if i == j else remainder / factor[j, j]
    return factor


def compute_norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    values = to_symbol_arrays(to_object_array(x))
    is_matrix_norm = np.size(range(values.ndim) if axis is None else axis) > 1
    if ord in (None, "fro") or (ord == 2 and not is_matrix_norm):
        return np.sqrt((values * values).sum(axis, keepdims=keepdims))
    if is_matrix_norm:
        raise UntraceableError(f"the matrix norm with ord={ord!r} has no graph operation")
    if ord == math.inf:
        return abs(values).max(axis, keepdims=keepdims)
    return (abs(values) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)
