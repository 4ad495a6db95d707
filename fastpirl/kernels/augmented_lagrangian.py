"""Constraints lower ≤ g ≤ upper, by the method of multipliers (Hestenes, Powell and Rockafellar).

Each constraint value is one of the model's last C columns, so the rollout and derivative kernels evaluate
it as they do a cost. With multiplier λ and penalty ρ, its *excess* e is the distance of g + λ/ρ beyond
the bounds. The *merit* is the cost plus ½ρe² − ½λ²/ρ for each column and step, and the next λ is ρe.
"""

import math
from typing import NamedTuple

from ..backend.jit import noinline_stage, stage
from ..backend.lanes import Lanes, fma, lane_min, lane_sum, maximum, minimum, select_if_less, zeros
from ..backend.vector_memory import (
    ROW_WIDTH,
    FlatPointer,
    cast_pointer_like,
    load_row,
    store_vector,
)
from .derivative_program import load_at, skip_rows, store_at

# A column's duals are its multiplier at each step, then these. PENALTY is RELATIVE_PENALTY times the
# cost over SCALE², or 0 until the next linearization has measured SCALE. RESIDUAL is relative to SCALE.
PENALTY, RELATIVE_PENALTY, SCALE, RESIDUAL = range(4)
MIN_RANGE_FRACTION = 1e-4
NEGLIGIBLE_COST_FRACTION = 1e-16
MAX_RELATIVE_PENALTY = 1e16
# A penalty grows by this factor unless a dual step cuts its residual to this fraction.
PENALTY_GROWTH = 10.0
MIN_RESIDUAL_REDUCTION = 0.05


class ConstraintBuffers(NamedTuple):
    n_columns: int  # C
    n_steps: int  # M, padded to whole rows
    size: int  # of z
    bounds: FlatPointer  # (C, 2, n_steps); infinite where a column does not apply
    duals: FlatPointer  # (C, n_steps + ROW_WIDTH)
    values: FlatPointer  # (C, n_steps), along the path
    trials: FlatPointer  # (C, n_steps, ROW_WIDTH): the values along the line search's trials


@stage
def _get_multipliers(constraints: ConstraintBuffers, c: int) -> FlatPointer:
    duals = constraints.duals
    return cast_pointer_like(duals, duals, c * (constraints.n_steps + ROW_WIDTH))


@stage
def _get_statistics(constraints: ConstraintBuffers, c: int) -> FlatPointer:
    return cast_pointer_like(
        constraints.duals, _get_multipliers(constraints, c), constraints.n_steps
    )


@stage
def _compute_excess(value: Lanes, shift: Lanes, lower: Lanes, upper: Lanes) -> Lanes:
    return maximum((value - upper) + shift, 0) + minimum((value - lower) + shift, 0)


@stage
def _load_excess(constraints: ConstraintBuffers, c: int, t: int) -> tuple[Lanes, Lanes]:
    """The excess and λ/ρ of the steps from `t` on, along the path."""
    n_steps = constraints.n_steps
    shift = load_row(_get_multipliers(constraints, c), t) / _get_statistics(constraints, c)[PENALTY]
    lower = load_row(constraints.bounds, 2 * c * n_steps + t)
    upper = load_row(constraints.bounds, (2 * c + 1) * n_steps + t)
    return _compute_excess(
        load_row(constraints.values, c * n_steps + t), shift, lower, upper
    ), shift


@stage
def _get_max_lane(lanes: Lanes) -> float:
    return -lane_min(0 - lanes)


@stage
def _set_penalty(
    constraints: ConstraintBuffers, c: int, dual_rows: FlatPointer, group_size: int,
    path_ranges: FlatPointer, min_ranges: FlatPointer, cost: float, typical_cost: float,
) -> None:  # fmt: skip
    """A column's scale is its change across the ranges of z, at the steps where it is active if any is.

    An active column's scale and cost come from the path, so that they follow the units of any problem.
    """
    n_steps = constraints.n_steps
    statistics = _get_statistics(constraints, c)
    zero = zeros(load_row(path_ranges, 0))
    squared_scale = active_squared_scale = multiplier_sum = zero
    for t in range(0, n_steps, ROW_WIDTH):
        rows = skip_rows(dual_rows, t // ROW_WIDTH * group_size)
        lower = load_row(constraints.bounds, 2 * c * n_steps + t)
        upper = load_row(constraints.bounds, (2 * c + 1) * n_steps + t)
        violation = _compute_excess(load_at(rows, constraints.size), zero, lower, upper)
        squares = active_squares = violation * violation
        for j in range(constraints.size):
            squared_derivative = load_at(rows, j) * load_at(rows, j)
            squares = fma(squared_derivative, max(path_ranges[j], min_ranges[j]) ** 2, squares)
            active_range = max(path_ranges[j], MIN_RANGE_FRACTION * min_ranges[j])
            active_squares = fma(squared_derivative, active_range**2, active_squares)
        multipliers = abs(load_row(_get_multipliers(constraints, c), t))
        multiplier_sum += multipliers
        active_squares = select_if_less(zero, abs(violation) + multipliers, active_squares, 0)
        squared_scale = maximum(squares, squared_scale)
        active_squared_scale = maximum(active_squares, active_squared_scale)
    scale = math.sqrt(_get_max_lane(active_squared_scale) or _get_max_lane(squared_scale))
    statistics[SCALE] = scale if 1e-100 < scale < 1e100 else 1.0
    # The multipliers estimate what the constraint costs. Before there are any, a path may cost nothing.
    price = min(lane_sum(multiplier_sum) * statistics[SCALE], typical_cost)
    if price == 0 and cost < NEGLIGIBLE_COST_FRACTION * typical_cost:
        is_active = _get_max_lane(active_squared_scale) > 0
        price = typical_cost * (1.0 if is_active else NEGLIGIBLE_COST_FRACTION)
    statistics[PENALTY] = statistics[RELATIVE_PENALTY] * max(cost, price) / statistics[SCALE] ** 2


@noinline_stage
def measure_constraints(
    constraints: ConstraintBuffers, dual_rows: FlatPointer, group_size: int,
    path_ranges: FlatPointer, min_ranges: FlatPointer, cost: float, typical_cost: float,
) -> float:  # fmt: skip
    """Read the values from a linearization, and set any penalty that is 0. Returns merit − cost.

    `dual_rows` is that of the first constraint in the first group of steps.
    """
    total = 0.0
    for c in range(constraints.n_columns):
        statistics = _get_statistics(constraints, c)
        rows = skip_rows(dual_rows, c * (constraints.size + 1))
        if statistics[PENALTY] == 0:
            _set_penalty(
                constraints, c, rows, group_size, path_ranges, min_ranges, cost, typical_cost
            )
        for t in range(0, constraints.n_steps, ROW_WIDTH):
            value = load_at(rows, t // ROW_WIDTH * group_size + constraints.size)
            store_vector(constraints.values, c * constraints.n_steps + t, value)
            excess, shift = _load_excess(constraints, c, t)
            total += 0.5 * statistics[PENALTY] * lane_sum((excess - shift) * (excess + shift))
    return total


@noinline_stage
def add_penalty_gradient(
    constraints: ConstraintBuffers, t: int, dual_rows: FlatPointer, gradient: FlatPointer
) -> None:
    """For the steps from `t` on. Each value in `dual_rows` becomes ρe, the weight of its Hessian."""
    size = constraints.size
    for c in range(constraints.n_columns):
        rows = skip_rows(dual_rows, c * (size + 1))
        multiplier = _load_excess(constraints, c, t)[0] * _get_statistics(constraints, c)[PENALTY]
        store_at(rows, size, multiplier)
        for j in range(size if lane_sum(abs(multiplier)) != 0 else 0):
            store_at(gradient, j, fma(load_at(rows, j), multiplier, load_at(gradient, j)))


@noinline_stage
def add_penalty_hessian(
    constraints: ConstraintBuffers, t: int, dual_rows: FlatPointer, hessian: FlatPointer
) -> None:
    """Add ρ ∇g ∇gᵀ of each active constraint to the lower triangle, for the steps from `t` on."""
    size = constraints.size
    n_steps = constraints.n_steps
    for c in range(constraints.n_columns):
        rows = skip_rows(dual_rows, c * (size + 1))
        penalty = _get_statistics(constraints, c)[PENALTY]
        lower = load_row(constraints.bounds, 2 * c * n_steps + t)
        upper = load_row(constraints.bounds, (2 * c + 1) * n_steps + t)
        curvature = select_if_less(
            zeros(lower),
            abs(load_at(rows, size)),
            penalty,
            select_if_less(lower, upper, 0, penalty),
        )
        for i in range(size if lane_sum(curvature) > 0 else 0):
            scaled = load_at(rows, i) * curvature
            for j in range(i + 1 if lane_sum(abs(scaled)) != 0 else 0):
                entry = i * size + j
                store_at(hessian, entry, fma(scaled, load_at(rows, j), load_at(hessian, entry)))


@noinline_stage
def sum_trial_penalties(constraints: ConstraintBuffers, n_steps: int) -> Lanes:
    """Each trial's merit − cost."""
    zero = zeros(load_row(constraints.trials, 0))
    total = zero
    for c in range(constraints.n_columns):
        penalty = _get_statistics(constraints, c)[PENALTY]
        multipliers = _get_multipliers(constraints, c)
        inverse = 1 / penalty if penalty > 0 else 0.0
        squares = zero
        for t in range(n_steps):
            shift = zero + multipliers[t] * inverse
            excess = _compute_excess(
                load_at(constraints.trials, c * constraints.n_steps + t),
                shift,
                zero + constraints.bounds[2 * c * constraints.n_steps + t],
                zero + constraints.bounds[(2 * c + 1) * constraints.n_steps + t],
            )
            squares = fma(excess - shift, excess + shift, squares)
        total = fma(squares, 0.5 * penalty, total)
    return total


@noinline_stage
def compute_dual_ascent(constraints: ConstraintBuffers) -> float:
    """The increase of the merit that the next multipliers would cause, to first order."""
    total = 0.0
    for c in range(constraints.n_columns):
        for t in range(0, constraints.n_steps, ROW_WIDTH):
            excess, shift = _load_excess(constraints, c, t)
            change = excess - shift
            total += _get_statistics(constraints, c)[PENALTY] * lane_sum(change * change)
    return total


@noinline_stage
def update_multipliers(constraints: ConstraintBuffers, tolerance: float) -> tuple[float, bool]:
    """Take the dual step, and raise the penalty of each column whose residual falls too slowly.

    The residual is the change of λ/ρ, which bounds both the violation and the complementarity error.
    Returns the largest one, and whether a penalty has reached its limit.
    """
    max_residual = 0.0
    is_at_limit = False
    for c in range(constraints.n_columns):
        statistics = _get_statistics(constraints, c)
        residual = 0.0
        for t in range(0, constraints.n_steps, ROW_WIDTH):
            excess, shift = _load_excess(constraints, c, t)
            residual = max(residual, _get_max_lane(abs(excess - shift)) / statistics[SCALE])
            store_vector(_get_multipliers(constraints, c), t, excess * statistics[PENALTY])
        if residual > max(tolerance, MIN_RESIDUAL_REDUCTION * statistics[RESIDUAL]):
            statistics[RELATIVE_PENALTY] *= PENALTY_GROWTH
            is_at_limit |= statistics[RELATIVE_PENALTY] > MAX_RELATIVE_PENALTY
        statistics[RESIDUAL] = residual
        statistics[PENALTY] = 0
        max_residual = max(max_residual, residual)
    return max_residual, is_at_limit
