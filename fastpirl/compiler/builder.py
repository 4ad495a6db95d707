"""The builder that collects a policy's motion and a problem's cost terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..backend.jit import CompiledFunction
from ..backend.linking import BoundStage
from ..core.arrays import Array, matvec
from ..kernels.parameter_cost import (
    ParameterResidualParams,
    add_parameter_cost,
    add_parameter_cost_with_gradient,
)
from ..kernels.path_cost import (
    ControlCostParams,
    SquaredErrorParams,
    UserFeatureParams,
    add_control_cost,
    add_squared_error,
    add_squared_error_with_gradient,
    add_user_features,
)
from ..kernels.workspace import WORKSPACE_TYPE
from .front_ends import Callback
from .protocols import AccuracyProtocol, PlantProtocol, PolicyProtocol, SimulatorProtocol
from .terms import CostTerm, QuadraticForm
from .user_functions import UserCode


class ModelBuilder:
    """Collects the cost terms, which features pass to `add_term`.

    Kernels measure positions from `origin`, so that a scene with large coordinates loses no precision.
    Users' functions need absolute positions, so the origin is zero if `code` holds any. `accuracy` sets
    which approximations are allowed.
    """

    def __init__(
        self,
        policy: PolicyProtocol,
        plant: PlantProtocol | None = None,
        code: UserCode | None = None,
        accuracy: AccuracyProtocol | None = None,
    ) -> None:
        self.policy = policy
        self.code = code or UserCode(())
        self.accuracy = accuracy
        self.origin = np.zeros_like(policy.start) if code else policy.start
        self.position_widths = policy.position_widths
        self.terms: list[CostTerm] = []
        # The columns of each `ExternalFeatures`, and the function that computes them from the commands.
        self.external_features: list[tuple[slice, Callable[[Array], Array]]] = []
        self.n_constraint_columns = 0  # these are the last columns
        self._bound_stages: dict[tuple[CompiledFunction, int], tuple[BoundStage, Any]] = {}
        self.motion = policy.build_motion(plant, self.origin, self.code)

    def add_term(self, term: CostTerm) -> None:
        self.terms.append(term)

    def add_function_term(
        self,
        callback: Callback,
        args: Array,
        columns: Sequence[int],
        steps: range,
        is_running: bool = False,
        owner: Any = None,
    ) -> None:
        """Add each of a function's values to its column at `steps`; as a time integral if `is_running`."""
        gain = self.policy.time_step if is_running else 1.0
        params = UserFeatureParams(
            callback.address, args, np.array(columns), steps.start, steps.stop, gain
        )
        self.add_term(
            CostTerm(
                add_user_features,
                params,
                columns,
                0,
                is_running=is_running,
                n_scratch_rows=len(columns),
                owner=owner,
                callback=callback,
                steps=steps,
            )
        )

    def bind_stage(self, function: CompiledFunction, data: Any) -> BoundStage:
        """Bind a stage to its data. The binding is cached for all simulators of this builder."""
        if (key := (function, id(data))) not in self._bound_stages:
            self._bound_stages[key] = BoundStage(function, data, WORKSPACE_TYPE), data
        return self._bound_stages[key][0]

    def to_kernel_frame(self, description: str, points: Array) -> Array:
        """Translate `points` (..., D) to the kernels' frame. `description` names them in errors."""
        n_coordinates = points.shape[-1]
        if n_coordinates not in self.position_widths:
            raise ValueError(
                f"{description} are {n_coordinates}-D, but the path is {len(self.origin)}-D"
            )
        return points - self.origin[:n_coordinates]

    def add_squared_error(
        self,
        column: int,
        order: int,
        steps: range,
        gain: float,
        target: Array,
        is_control: bool = False,
        offset: int = 0,
    ) -> None:
        """gain × Σ ‖position, velocity or acceleration − target‖²; target is (W,) or (steps, W).

        The target's coordinates begin at `offset`.
        """
        targets = np.empty((len(steps), np.shape(target)[-1]))
        row = self.motion.derivative_rows[order] + offset
        targets[:] = target
        data = SquaredErrorParams(
            column, is_control, row, steps.start, float(gain), targets, self.policy.n_bases
        )
        quadratic_form = (
            partial(_compute_squared_error_quadratic, data) if self.motion.is_affine else None
        )
        work = 0.1 * len(steps) * (2 + targets.shape[1])
        self.add_term(
            CostTerm(
                add_squared_error,
                data,
                [column],
                work,
                add_squared_error_with_gradient,
                quadratic_form=quadratic_form,
                steps=steps,
                rows=range(row, row + targets.shape[1]),
            )
        )

    def add_parameter_cost(self, column: int, factors: Array, targets: Array) -> None:
        """Σ over the channels of ‖factors[c] θ[c] − targets[c]‖², for a path that is affine in θ."""
        data = ParameterResidualParams(
            column, np.array(factors, order="C"), np.array(targets, order="C")
        )
        term = CostTerm(
            add_parameter_cost, data, [column], 0.1 * factors.size, add_parameter_cost_with_gradient
        )
        self.add_term(
            term._replace(
                quadratic_form=partial(_compute_parameter_quadratic, data),
                is_stepwise=False,
            )
        )

    def add_control_term(
        self, column: int, gain: Array, metric: Array, parameter_metric: Array
    ) -> None:
        policy = self.policy
        row = len(self.motion.initial) - self.policy.n_channels
        data = ControlCostParams(*policy.band, row, column, gain, metric, parameter_metric)
        quadratic_form = partial(_compute_control_quadratic, data)
        # The gradient kernel computes this term's gradient from its Hessian.
        self.add_term(
            CostTerm(
                add_control_cost,
                data,
                [column],
                0,
                add_control_cost,
                quadratic_form=quadratic_form,
                is_control_cost=True,
            )
        )


def _compute_squared_error_quadratic(
    params: SquaredErrorParams, simulator: SimulatorProtocol
) -> QuadraticForm:
    nominal, responses = simulator.affine_trace
    n = simulator.model.n_channels
    response = responses[:, :, params.row // n]
    steps = slice(params.first, params.first + len(params.targets))
    gains = np.zeros(len(nominal))
    residuals = np.array(nominal[:, params.row : params.row + n])
    gains[steps] = params.gain
    residuals[steps] -= params.targets
    hessian = (2 * (response * gains) @ response.T)[None]
    return (
        hessian,
        2 * ((response * gains) @ residuals).T.ravel(),
        gains @ (residuals**2).sum(axis=1),
    )


def _compute_parameter_quadratic(
    params: ParameterResidualParams, simulator: SimulatorProtocol
) -> QuadraticForm:
    transposed_factors = params.factors.mT
    return (
        2 * transposed_factors @ params.factors,
        -2 * matvec(transposed_factors, params.targets).ravel(),
        float((params.targets**2).sum()),
    )


def _compute_control_quadratic(
    params: ControlCostParams, simulator: SimulatorProtocol
) -> QuadraticForm:
    policy = simulator.policy
    if len(params.parameter_metric):
        hessian = 2 * len(params.gain) * params.parameter_metric
    else:
        basis = policy.basis[: len(params.gain)]
        n_coupled_channels = policy.block_size // policy.n_bases
        hessian = np.kron(
            params.metric[:n_coupled_channels, :n_coupled_channels],
            2 * (basis.T * params.gain) @ basis,
        )
    return hessian[None], np.zeros(policy.n_parameters), 0.0
