"""Symmetric solves and a box-constrained QP, on flat matrices whose rows are `stride` apart."""

import math
from typing import NamedTuple

from ..backend.jit import stage
from ..backend.vector_memory import FlatPointer


@stage
def factorize_ldl(matrix: FlatPointer, stride: int, size: int) -> bool:
    """L D Lᵀ in place, with 1/D on the diagonal; false if the matrix is not positive definite."""
    for i in range(size):
        pivot = matrix[i * stride + i]
        for j in range(i):
            total = matrix[i * stride + j]
            for k in range(j):
                total -= matrix[i * stride + k] * matrix[j * stride + k]
            matrix[i * stride + j] = total
        for j in range(i):
            scaled = matrix[i * stride + j] * matrix[j * stride + j]
            pivot = pivot - scaled * matrix[i * stride + j]
            matrix[i * stride + j] = scaled
        if not 0 < pivot < math.inf:
            return False
        matrix[i * stride + i] = 1 / pivot
    return True


@stage
def solve_ldl(factor: FlatPointer, stride: int, size: int, values: FlatPointer) -> None:
    for i in range(size):
        total = values[i]
        for k in range(i):
            total -= factor[i * stride + k] * values[k]
        values[i] = total
    for i in range(size - 1, -1, -1):
        total = values[i] * factor[i * stride + i]
        for k in range(i + 1, size):
            total -= factor[k * stride + i] * values[k]
        values[i] = total


class BoxQP(NamedTuple):
    """min ½ kᵀHk + gradient·k between `lower` ≤ 0 and `upper` ≥ 0."""

    size: int
    hessian: FlatPointer
    stride: int
    gradient: FlatPointer
    lower: FlatPointer
    upper: FlatPointer
    step: FlatPointer  # k
    is_free: FlatPointer  # 0 where a bound is active
    factor: FlatPointer  # (size, size): LDLᵀ of H, with the identity in the active rows and columns
    direction: FlatPointer


@stage
def _compute_gradient_entry(qp: BoxQP, i: int) -> float:
    total = qp.gradient[i]
    for j in range(qp.size):
        total += qp.hessian[i * qp.stride + j] * qp.step[j]
    return total


@stage
def solve_box_qp(qp: BoxQP) -> bool:
    """Solve by the active-set method; false if H is not positive definite on the free variables."""
    m = qp.size
    for i in range(m):
        is_active = qp.lower[i] == 0 if qp.gradient[i] > 0 else qp.upper[i] == 0
        qp.step[i] = 0
        qp.is_free[i] = not is_active
    for iteration in range(4 * m + 4):
        for i in range(m):
            qp.direction[i] = (
                -(_compute_gradient_entry(qp, i) if iteration else qp.gradient[i]) * qp.is_free[i]
            )
            for j in range(i + 1):
                are_both_free = qp.is_free[i] * qp.is_free[j]
                qp.factor[i * m + j] = qp.hessian[i * qp.stride + j] if are_both_free else i == j
        if not factorize_ldl(qp.factor, m, m):
            return False
        solve_ldl(qp.factor, m, m, qp.direction)
        step_length = 1.0
        blocking_index = -1
        for i in range(m):
            slack = (qp.upper[i] if qp.direction[i] > 0 else qp.lower[i]) - qp.step[i]
            if step_length * abs(qp.direction[i]) > abs(slack):
                step_length = slack / qp.direction[i]
                blocking_index = i
        for i in range(m):
            qp.step[i] += step_length * qp.direction[i]
        if blocking_index >= 0:
            qp.step[blocking_index] = (
                qp.upper[blocking_index]
                if qp.direction[blocking_index] > 0
                else qp.lower[blocking_index]
            )
            qp.is_free[blocking_index] = 0
            continue
        max_violation = 0.0
        released_index = -1
        for i in range(m):
            if not qp.is_free[i] and qp.lower[i] < qp.upper[i]:
                violation = _compute_gradient_entry(qp, i) * (
                    1 if qp.step[i] == qp.upper[i] else -1
                )
                if violation > max_violation:
                    max_violation = violation
                    released_index = i
        if released_index < 0:
            return True
        qp.is_free[released_index] = 1
    return False
