"""A cost that is a sum of squares in the parameters, and not a sum over the steps."""

from typing import NamedTuple

from ..backend.jit import linked_stage, stage
from ..backend.lanes import Lanes, fma, zeros
from ..core.arrays import Array
from .workspace import Workspace, accumulate_cost


class ParameterResidualParams(NamedTuple):
    """Σ over the channels of ‖factors[c] θ[c] − targets[c]‖²."""

    column: int
    factors: Array  # (U, R, B)
    targets: Array  # (U, R)


@stage
def _compute_residual(params: ParameterResidualParams, work: Workspace, c: int, r: int) -> Lanes:
    total = zeros(work.theta) - params.targets[c, r]
    for b in range(params.factors.shape[2]):
        total = fma(params.factors[c, r, b], work.theta[c, b], total)
    return total


@linked_stage
def add_parameter_cost(
    params: ParameterResidualParams, work: Workspace, first: int, last: int
) -> None:
    for c in range(work.n_channels * (first == 0)):
        for r in range(params.factors.shape[1]):
            residual = _compute_residual(params, work, c, r)
            accumulate_cost(work, 0, params.column, residual * residual)


@linked_stage
def add_parameter_cost_with_gradient(
    params: ParameterResidualParams, work: Workspace, first: int, last: int
) -> None:
    for c in range(work.n_channels * (first == 0)):
        for r in range(params.factors.shape[1]):
            residual = _compute_residual(params, work, c, r)
            accumulate_cost(work, 0, params.column, residual * residual)
            residual_gradient = residual * (2 * work.weights[params.column])
            for b in range(params.factors.shape[2]):
                work.gradient[c, b] = fma(
                    params.factors[c, r, b], residual_gradient, work.gradient[c, b]
                )
