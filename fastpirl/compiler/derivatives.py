"""The derivatives of a problem's steps, by the state, the control and optionally the args.

This module writes a step as a `DerivativeProgram`. A traced function contributes exact derivatives, and
any other function or built-in feature central finite differences.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backend.linking import BoundStage, build_address_table
from ..backend.vector_memory import ROW_WIDTH
from ..core import validation
from ..core.arrays import Array, to_writable
from ..kernels.derivative_program import (
    ADVANCE,
    COST,
    DERIVATIVE_WORKSPACE_TYPE,
    DYNAMICS,
    FINITE_DIFFERENCE_STEP,
    INCREMENT,
    DerivativeProgram,
    Derivatives,
    Instruction,
)
from ..kernels.derivatives import (
    count_path_memory,
    count_scratch_rows,
    differentiate_path,
    linearize_steps,
    quadratize_steps,
)
from ..kernels.finite_differences import evaluate_dynamics
from ..kernels.path_cost import add_control_cost
from ..kernels.rollout import DynamicsParams, run_dmp, run_point_mass
from ..kernels.stepwise import StepModel, simulate_perturbed_steps
from .front_ends import Callback
from .resolution import TABLEAUS
from .simulator import Simulator
from .terms import CostTerm

# An affine map is read off its values at this distance, beside which its constant term's rounding vanishes.
PROBE_DISTANCE = 2.0**60


class Function(NamedTuple):
    """A function of the point: the dynamics, or one cost term."""

    stage: Any  # it evaluates the function for finite differences
    params: Any
    callback: Callback | None
    columns: Sequence[int]
    rows: Sequence[int]  # the point rows that it reads
    is_separable: bool = False  # whether it has no mixed second derivative
    gain: float = 1.0  # what the stage multiplies the callback's values by


def _compute_affine_maps(simulator: Simulator, n_point_rows: int) -> Array:
    """(3, point rows, z + 1): see `DerivativeProgram.affine_maps`."""
    z_rows = simulator.step_model.rows.tolist()
    start = np.zeros((n_point_rows, len(z_rows) + 1))
    start[z_rows, range(len(z_rows))] = 1
    stages = [stage for stage in simulator.motion.stages if stage[0] in (run_dmp, run_point_mass)]
    if not stages:
        return np.array([start, start, 0 * start])
    other_rows = [row for row in range(n_point_rows) if row not in z_rows]
    rows = np.array(z_rows + other_rows)
    step_model = StepModel(simulator.link_stages(stages), rows, np.zeros(len(rows)), np.zeros(0))
    probes = PROBE_DISTANCE * np.eye(len(z_rows) + 1, len(rows))
    probes[-1] = 0
    images = np.empty((len(probes), 1, len(rows) + simulator.model.n_columns))
    last_step = np.array([simulator.model.n_total - 1])
    simulate_perturbed_steps(simulator.model, step_model, last_step, probes[-1:], probes, images)
    end = np.empty_like(start)
    end[rows] = images[:, 0, : len(rows)].T
    end[:, :-1] = (end[:, :-1] - end[:, -1:]) / PROBE_DISTANCE
    # After the last step, the rows that are not in z still hold their values at its start.
    start[other_rows] = end[other_rows]
    return np.array([start, end, end - start])


class _ProgramBuilder:
    def __init__(
        self, simulator: Simulator, order: int, includes_args: bool, has_dynamics_hessian: bool
    ) -> None:
        self.simulator = simulator
        self.order = order
        self.includes_args = includes_args
        self.has_dynamics_hessian = has_dynamics_hessian
        motion = simulator.motion
        self.n_visible = motion.n_states + motion.n_inputs
        self.is_identity = simulator.step_model.rows.tolist() == list(range(self.n_visible))
        self.n_rows = self.n_visible if self.is_identity else simulator.model.n_rows
        self.dynamics = self._describe_dynamics()
        self.terms = [term for term in simulator.terms if term.value_stage is not add_control_cost]
        functions = [self.dynamics, *map(self._describe_term, self.terms)]
        arrays = [f.params.args for f in functions if f and f.callback and includes_args]
        self.args = np.concatenate([np.zeros(0), *arrays])
        self.n_variables = len(simulator.step_model.rows) + len(self.args)
        self.n_outputs = len(motion.state_rows) + simulator.model.n_columns
        self.group_size = self.n_outputs * (self.n_variables + 1) + self.n_variables**2 * (
            order == 2
        )
        self.rest_size = self.n_rows + 2 * len(self.args)
        self.instructions: list[Instruction] = []
        self.coefficients: list[list[float]] = []
        self.indices: list[int] = []
        self.stages: list[BoundStage] = []
        self.references: list[Any] = []
        self._n_bound_args = 0

    def _describe_dynamics(self) -> Function | None:
        motion = self.simulator.motion
        if (dynamics := motion.dynamics) is None:
            return None
        params = DynamicsParams(dynamics.callback.address, motion.n_states, dynamics.args)
        return Function(
            evaluate_dynamics,
            params,
            dynamics.callback,
            range(motion.n_states),
            range(self.n_visible),
        )

    def _describe_term(self, term: CostTerm) -> Function:
        rows = term.rows or range(term.width if term.is_positional else self.n_visible)
        gain = term.data.gain if term.callback else 1.0
        return Function(
            term.value_stage,
            term.data,
            term.callback,
            term.columns,
            rows,
            term.rows is not None,
            gain,
        )

    def _add_indices(self, values: Any) -> int:
        offset = len(self.indices)
        self.indices += np.ravel(values).astype(int).tolist()
        return offset

    def add_function(self, function: Function, has_hessian: bool = True) -> Instruction:
        """The fields that all of a function's instructions share."""
        params = function.params
        rows = list(function.rows)
        if self.includes_args and function.callback:
            first = self._n_bound_args
            self._n_bound_args += len(params.args)
            params = params._replace(args=self.args[first : self._n_bound_args])
            rows += range(self.n_rows + first, self.n_rows + self._n_bound_args)
        point_rows = np.array(rows, int)
        is_traced = function.callback is not None and function.callback.graph is not None
        # A stage's outputs that share a column are differenced as their sum.
        columns = function.columns if is_traced else sorted(set(function.columns))
        n_outputs = len(columns)
        addresses = [0, 0, 0, 0]
        if function.callback and is_traced:
            jacobian = function.callback.get_derivative_code(1, self.includes_args)
            jacobian_pattern = np.column_stack(
                [jacobian.pattern[:, 0], point_rows[jacobian.pattern[:, 1]]]
            )
            hessian_pattern = np.zeros((0, 2), int)
            addresses[:3] = jacobian.code.address, 0, params.args.ctypes.data
            if has_hessian and self.order == 2:
                hessian = function.callback.get_derivative_code(2, self.includes_args)
                hessian_pattern = point_rows[hessian.pattern]
                addresses[1] = hessian.code.address
            self.references += [function.callback, params.args]
        else:
            jacobian_pattern = np.array(
                [(output, row) for output in range(n_outputs) for row in rows]
            )
            pairs = np.column_stack(np.tril_indices(0 if function.is_separable else len(rows), -1))
            hessian_pattern = np.vstack([np.column_stack([point_rows] * 2), point_rows[pairs]])
            addresses[3] = len(self.stages)
            self.stages.append(self.simulator.builder.bind_stage(function.stage, params))
            n_samples = n_outputs * (len(rows) + len(hessian_pattern) + 1)
            self.rest_size = max(
                self.rest_size, -(-(self.n_rows + 2 * len(self.args) + n_samples) // ROW_WIDTH)
            )
        self.rest_size = max(self.rest_size, len(hessian_pattern))
        curved_rows = np.unique(hessian_pattern)
        return Instruction(
            COST, 0, 0, 0, self.simulator.model.n_total, 0, 0, n_outputs, *addresses,  # type: ignore[call-arg]
            self._add_indices(columns),
            self._add_indices(jacobian_pattern), len(jacobian_pattern),
            self._add_indices(hessian_pattern), len(hessian_pattern),
            self._add_indices(curved_rows), len(curved_rows),
        )  # fmt: skip

    def add_instruction(
        self,
        template: Instruction,
        offset: float,
        gain: float,
        weights: Sequence[float],
        state_weight: float = 1.0,
    ) -> None:
        """`weights` are those of the stages that are set already, so a new stage follows them."""
        is_at_start = not (offset > 0 or template.step_shift or any(weights))
        self.instructions.append(
            template._replace(
                stage_index=len(weights), is_at_start=is_at_start, record=self.group_size
            )
        )
        self.coefficients.append([offset, gain, state_weight, *weights])
        if template.operation in (DYNAMICS, COST):
            n_point_rows = self.n_rows + len(self.args)
            self.group_size += 2 * template.n_outputs + 1 + n_point_rows + template.jacobian_size
            self.group_size += 0 if is_at_start else n_point_rows * (self.n_variables + 1)
            self.group_size += (
                0 if template.jacobian_address else template.n_outputs * template.hessian_size
            )

    def add_step(self) -> None:
        """The same arithmetic as the rollout's stages."""
        simulator = self.simulator
        n_steps, n_total, dt = simulator.model[:3]
        dynamics = self.dynamics and self.add_function(
            self.dynamics, self.has_dynamics_hessian
        )._replace(operation=DYNAMICS)
        at_nodes: list[tuple[Instruction, float]] = []
        at_end: list[tuple[Instruction, float]] = []
        offsets = simulator.resolution.offsets
        for term in self.terms:
            function = self._describe_term(term)
            template = self.add_function(function)
            gain = function.gain if template.jacobian_address else 1.0
            steps = term.steps or range(n_total + 1)
            template = template._replace(first_step=steps.start, last_step=min(steps.stop, n_total))
            if offsets and (term.is_running or term.is_positional):
                at_nodes.append(
                    (template._replace(last_step=min(steps.stop, n_steps)), gain / len(offsets))
                )
                continue
            if steps.start < n_total:
                self.add_instruction(template, 0.0, gain, [])
            if n_total in steps:
                at_end.append(
                    (
                        template._replace(first_step=n_total - 1, last_step=n_total, step_shift=1),
                        gain,
                    )
                )

        def add_node(offset: float, weights: Sequence[float]) -> None:
            for template, gain in at_nodes:
                self.add_instruction(template, offset, gain, weights)

        plain = Instruction(ADVANCE, 0, 0, 0, n_total, *[0] * 14)
        method = simulator.motion.dynamics and simulator.motion.dynamics.method
        if dynamics is None or method not in TABLEAUS:
            # One stage, and a path that is straight between the steps.
            self.add_instruction(dynamics or plain._replace(operation=INCREMENT), 0.0, 1.0, [])
            weight = dt if method == "euler" else 1.0
            for offset in offsets:
                add_node(offset, [offset * weight])
            self.add_instruction(
                plain, 1.0, 1.0, [weight], state_weight=float(method != "discrete")
            )
        else:
            self._add_runge_kutta_substeps(dynamics, plain, TABLEAUS[method], add_node)
        for template, gain in at_end:
            self.add_instruction(template, 0.0, gain, [])

    def _add_runge_kutta_substeps(
        self, dynamics: Instruction, advance: Instruction, tableau: Array, add_node: Any
    ) -> None:
        substeps, offsets = self.simulator.resolution
        weights = tableau[:, 1:] * (self.simulator.model.dt / substeps)
        n_stages = len(tableau) - 1
        for substep in range(substeps):
            for s in range(n_stages):
                self.add_instruction(
                    dynamics, (substep + tableau[s, 0]) / substeps, 1.0, weights[s, :s].tolist()
                )
            for offset in offsets:
                a = offset * substeps - substep
                if (a > 0 or substep == 0) and a <= 1:
                    # The cubic Hermite curve through the substep's ends.
                    hermite = a * a * (3 - 2 * a) * weights[-1]
                    hermite[[0, -1]] += np.array([a * (1 - a) ** 2, a * a * (a - 1)]) * (
                        self.simulator.model.dt / substeps
                    )
                    add_node(offset, hermite.tolist())
            self.add_instruction(advance, 1.0, 1.0, weights[-1].tolist())

    def build_derivatives(self) -> Derivatives:
        self.add_step()
        simulator = self.simulator
        model = simulator.model
        n_z = self.n_variables - len(self.args)
        maps = np.zeros((3, self.n_rows + len(self.args), self.n_variables + 1))
        maps[:, : self.n_rows, [*range(n_z), -1]] = _compute_affine_maps(simulator, self.n_rows)
        maps[:2, self.n_rows :, n_z:-1] = np.eye(len(self.args))
        width = max(map(len, self.coefficients))
        coefficients = np.array([row + [0.0] * (width - len(row)) for row in self.coefficients])
        n_integrated = simulator.motion.n_states
        scratch_size = (
            count_scratch_rows(maps.shape[1], self.n_variables, n_integrated, width - 3)
            + self.rest_size
        )
        validation.validate_memory_size(
            "the steps' derivatives",
            self.group_size * (model.n_total + ROW_WIDTH),
            "use fewer steps or substeps",
        )
        program = DerivativeProgram(
            *model[:5], self.n_rows, n_integrated, model.n_columns - simulator.builder.n_constraint_columns,
            int(self.is_identity),
            np.array(self.instructions, np.int64), coefficients, np.array(self.indices, np.int64),
            np.array(simulator.motion.state_rows, np.int64), maps,
            build_address_table(self.stages, self.references), self.args, scratch_size, self.group_size,
        )  # fmt: skip
        passes = [linearize_steps, quadratize_steps][: self.order]
        stages = build_address_table(
            [BoundStage(stage, program, DERIVATIVE_WORKSPACE_TYPE) for stage in passes]
        )
        reads_costates = any(i.operation == DYNAMICS and i.hessian_size for i in self.instructions)
        return Derivatives(
            stages, self.n_outputs, self.n_variables, scratch_size, self.group_size, reads_costates
        )


class StepDerivatives:
    """The derivatives of each step's next state and columns. The control cost is left out.

    The variables are the state and the control and, with `includes_args`, the args of the dynamics and
    then of each function of the features. `order` is 1 for Jacobians alone. Without
    `has_dynamics_hessian`, the Hessians leave out a traced dynamics' curvature, as Gauss-Newton does.
    """

    def __init__(
        self,
        simulator: Simulator,
        order: int = 2,
        includes_args: bool = False,
        has_dynamics_hessian: bool = True,
    ) -> None:
        builder = _ProgramBuilder(simulator, order, includes_args, has_dynamics_hessian)
        self.simulator = simulator
        self.kernel_data = builder.build_derivatives()
        self._args_steps = FINITE_DIFFERENCE_STEP * np.where(
            builder.args == 0, 1, abs(builder.args)
        )

    def linearize(self, points: Array, difference_steps: Array) -> "Linearization":
        """At `points` (steps, z), with the finite-difference step of each entry of z."""
        return Linearization(self, points, np.concatenate([difference_steps, self._args_steps]))


class Linearization:
    """One path's steps.

    Attributes
    ----------
    values : (steps, n + columns)
        The next state, then the step's part of each column.
    jacobians : (steps, n + columns, variables)
    """

    def __init__(
        self, derivatives: StepDerivatives, points: Array, difference_steps: Array
    ) -> None:
        self._simulator = derivatives.simulator
        model = self._simulator.model
        self._data = data = derivatives.kernel_data
        self._points = to_writable(points)
        self._arguments = (
            model,
            data,
            np.empty(count_path_memory(model, data)),
            self._points,
            difference_steps,
        )
        shape = len(points), data.n_outputs, data.n_variables + 1
        padded = np.empty(
            [-(-size // ROW_WIDTH) * ROW_WIDTH for size in (shape[0], shape[1] * shape[2])]
        )
        self._run_kernel(np.zeros((0, 0)), np.zeros((0, 0, 0)), padded, np.zeros((0, 0, 0, 0)))
        dual_rows = padded[: shape[0], : shape[1] * shape[2]].reshape(shape)
        self.values = dual_rows[..., -1]
        self.jacobians = dual_rows[..., :-1]

    def _run_kernel(self, *arrays: Array) -> None:
        with self._simulator.attribute_user_errors():
            differentiate_path(*self._arguments, *arrays)

    def quadratize(self, weights: Array, costates: Array) -> Array:
        """(W, steps, variables, variables): Hessians of weights · columns + costates · next state.

        `weights` is (W, columns), and `costates` (W, steps, n).
        """
        assert len(self._data.stages) == 2, "Hessians need order=2"
        padded = np.zeros((len(weights), *self._points.shape))
        padded[..., : costates.shape[-1]] = costates
        size = self._data.n_variables
        hessians = np.empty((*padded.shape[:2], size, size))
        self._run_kernel(to_writable(weights), padded, np.zeros((0, 0)), hessians)
        return hessians
