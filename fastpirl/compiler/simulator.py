"""The simulator, which runs the batch kernels on a problem's stages."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from ..backend.jit import CompiledFunction
from ..backend.lanes import LANES
from ..backend.launch import launch_kernel
from ..backend.linking import build_address_table
from ..core.arrays import Array, to_writable
from ..kernels.batch import Batch, evaluate_batch, evaluate_position_costs
from ..kernels.integration import (
    IntegrationParams,
    count_runge_kutta_scratch_rows,
    count_segment_scratch_rows,
    integrate_runge_kutta,
    integrate_segment_costs,
    integrate_segment_gradients,
)
from ..kernels.path_cost import add_control_cost
from ..kernels.rollout import clip_controls
from ..kernels.stepwise import StepModel, simulate_perturbed_steps
from ..kernels.workspace import Model
from .builder import ModelBuilder
from .quadratic import QuadraticColumns
from .resolution import TABLEAUS, Resolution
from .terms import CostTerm
from .user_functions import UserErrorContext

EMPTY_MATRIX = np.zeros((0, 0))
EMPTY_TRACES = np.zeros((0, 0, 0))
EMPTY_VECTOR = np.zeros(0)
DEFAULT_RESOLUTION = Resolution()
# The maximum number of trace elements for one call of an external simulator.
MAX_ELEMENTS_PER_CALL = 2**22


def count_tiles(n_samples: int) -> int:
    return -(-n_samples // LANES)


class Simulator:
    """Noise-free rollouts of a compiled problem."""

    def __init__(
        self, builder: ModelBuilder, n_columns: int = 1, resolution: Resolution = DEFAULT_RESOLUTION
    ) -> None:
        self.builder = builder
        self.resolution = resolution
        self._simulators_by_resolution = dict[Resolution, Simulator]()
        self.policy = builder.policy
        self.motion = builder.motion
        self.origin = builder.origin
        self.terms = builder.terms
        self.control_term = next((term for term in self.terms if term.is_control_cost), None)
        self.code = builder.code
        self.running_terms = [term for term in self.terms if term.is_running or term.is_positional]
        policy = self.policy
        motion = self.motion
        n_rows = len(self.motion.initial)
        n_scratch_rows = policy.n_channels * max(policy.n_total + 1, policy.n_bases) + n_rows + 4
        n_scratch_rows = max([n_scratch_rows, *(term.n_scratch_rows for term in self.terms)])
        self._quadrature_terms = self.running_terms if resolution.offsets else []
        self._motion_stages = list(motion.stages)
        calls_per_step = 1
        if motion.continuous_dynamics or self._quadrature_terms:
            user_callback, args, method = motion.continuous_dynamics or (None, EMPTY_VECTOR, "rk4")
            callback = user_callback.address if user_callback else 0
            integration_params = IntegrationParams(
                np.array(resolution.offsets, float),
                self.link_stages((t.value_stage, t.data) for t in self._quadrature_terms),
                n_columns,
                motion.n_states,
                motion.n_states + motion.n_inputs,
                callback,
                args,
                resolution.substeps,
                TABLEAUS[method],
            )
            self._motion_stages.append(
                (
                    integrate_runge_kutta
                    if motion.continuous_dynamics
                    else integrate_segment_costs,
                    integration_params,
                )
            )
            n_scratch_rows += (
                count_runge_kutta_scratch_rows(integration_params)
                if motion.continuous_dynamics
                else count_segment_scratch_rows(
                    integration_params, policy.n_steps, policy.n_channels
                )
            )
            calls_per_step = len(resolution.offsets) + bool(
                motion.continuous_dynamics
            ) * resolution.substeps * len(integration_params.tableau)
        self.work_per_rollout = 40.0 + policy.n_total * (
            policy.n_channels + 3 * len(self.code) * calls_per_step
        )
        self.work_per_rollout += sum(t.work_per_rollout for t in self.terms) + sum(
            t.work_per_rollout for t in self._quadrature_terms
        ) * (len(resolution.offsets) - 1)
        self.model = Model(
            policy.n_steps,
            policy.n_total,
            policy.time_step,
            n_columns,
            policy.n_channels,
            policy.n_bases,
            n_rows,
            n_scratch_rows,
            np.array(self.origin),
            self.link_stages(self.get_stages()),
        )
        # Problems of one kind take the same time per unit of work; see `launch_kernel`.
        self._timing_key = (
            getattr(builder.accuracy, "dtype", "float64"),
            *(snapshot.fingerprint for snapshot in self.code.values()),
        )

    def get_at_resolution(self, resolution: Resolution) -> Simulator:
        """The same problem at another resolution."""
        if resolution != self.resolution and resolution not in self._simulators_by_resolution:
            self._simulators_by_resolution[resolution] = Simulator(
                self.builder, self.model.n_columns, resolution
            )
        return self._simulators_by_resolution.get(resolution, self)

    @property
    def _stepwise_terms(self) -> list[CostTerm]:
        return [
            term
            for term in self.terms
            if not any(term is nested for nested in self._quadrature_terms)
        ]

    @property
    def dynamics_stage(self) -> tuple[CompiledFunction, Any]:
        """The stage that calls a user's dynamics."""
        return self._motion_stages[-1]

    def get_stages(self) -> list[tuple[CompiledFunction, Any]]:
        return [
            *self._motion_stages,
            *((term.value_stage, term.data) for term in self._stepwise_terms),
        ]

    def link_stages(self, stages: Iterable[tuple[CompiledFunction, Any]]) -> Array:
        return build_address_table([self.builder.bind_stage(*stage) for stage in stages], self.code)

    @property
    def is_stepwise(self) -> bool:
        """Whether every cost is a sum over steps that the kernels evaluate."""
        return not self.builder.external_features and all(term.is_stepwise for term in self.terms)

    @cached_property
    def step_model(self) -> StepModel:
        """The model of single steps from given states and controls, without the control cost."""
        stages = [
            (f, data) for f, data in self.get_stages() if f not in (clip_controls, add_control_cost)
        ]
        rows = [
            *self.motion.state_rows,
            *range(self.motion.control_row, self.motion.control_row + self.model.n_channels),
        ]
        return StepModel(
            self.link_stages(stages),
            np.array(rows),
            np.zeros(len(self.motion.state_rows)),
            np.zeros(self.model.n_channels),
        )

    def simulate_single_steps(
        self, points: Array, perturbations: Array | None = None, steps: Array | None = None
    ) -> Array:
        """(K, steps, ·): the next state and the columns, at `points` plus each of K `perturbations`."""
        steps = np.arange(self.model.n_total) if steps is None else steps
        step_model = self.step_model
        perturbations = (
            np.zeros((1, len(step_model.rows))) if perturbations is None else perturbations
        )
        out = np.empty(
            (len(perturbations), len(steps), len(step_model.states) + self.model.n_columns)
        )
        with self.attribute_user_errors():
            simulate_perturbed_steps(
                self.model, step_model, steps, to_writable(points), to_writable(perturbations), out
            )
        return out

    @cached_property
    def quadratic(self) -> QuadraticColumns:
        return QuadraticColumns(self)

    @cached_property
    def affine_trace(self) -> tuple[Array, Array]:
        """The trace at θ = 0, and its derivative (B, M + 1, rows per channel) by each parameter."""
        # The channels do not interact, so one rollout probes a basis function in all of them.
        probe = self.policy.compute_noise_scale(None)
        n = self.model.n_channels
        n_basis = self.model.n_basis
        traces = self.compute_traces(np.tile(probe * np.eye(n_basis + 1, n_basis, -1), n))
        return traces[0], (traces[1:, :, ::n] - traces[0, :, ::n]) / probe

    @cached_property
    def gradient_stages(self) -> tuple[Model, Array, int] | None:
        """The model of analytic gradients, the finite-difference stages, and their stencil width.

        The finite-difference stages are the positional terms that have no `gradient_stage`.
        None if the gradient needs finite differences of complete rollouts.
        """
        is_differentiable = (
            all(t.gradient_stage or t.is_positional for t in self.terms)
            and not self.builder.external_features
        )
        if not (self.motion.is_affine and is_differentiable):
            return None
        stages = [
            *self.motion.stages,
            *((t.gradient_stage or t.value_stage, t.data) for t in self._stepwise_terms),
        ]
        finite_difference_stages = [
            (t.value_stage, t.data) for t in self.terms if t.gradient_stage is None
        ]
        if self._quadrature_terms:
            integration_params = self._motion_stages[-1][1]
            quadrature_stages = self.link_stages(
                (t.gradient_stage or t.value_stage, t.data) for t in self._quadrature_terms
            )
            stages.insert(
                len(self.motion.stages),
                (
                    integrate_segment_gradients,
                    integration_params._replace(stages=quadrature_stages),
                ),
            )
            if finite_difference_stages:
                finite_difference_stages = [
                    (
                        integrate_segment_costs,
                        integration_params._replace(
                            stages=self.link_stages(finite_difference_stages)
                        ),
                    )
                ]
        model = self.model._replace(stages=self.link_stages(stages))
        return model, self.link_stages(finite_difference_stages), 1 + bool(self._quadrature_terms)

    def attribute_user_errors(self) -> UserErrorContext:
        return UserErrorContext(self.code)

    def run_kernel(
        self, kernel: CompiledFunction, job: Any, n_items: int, item_size: int, threads: int | None
    ) -> None:
        """Launch a kernel on `n_items` items of `item_size` samples each."""
        work = self.work_per_rollout * item_size
        grain = LANES if item_size == 1 else 1
        with self.attribute_user_errors():
            launch_kernel(
                kernel, (self.model, job), n_items, work, threads, grain, self._timing_key
            )

    def allocate_traces(self, n_samples: int) -> Array:
        return np.empty((n_samples, self.model.n_total + 1, self.model.n_rows))

    def compute_external_columns(self, traces: Array) -> Array:
        """(K, F + 1): the features from external simulators, and zero for the other columns."""
        columns = np.zeros((len(traces), self.model.n_columns))
        commands = self.policy.extract_commands(self, traces)
        for column_slice, simulate in self.builder.external_features:
            columns[:, column_slice] = simulate(commands)
        return columns

    def fill_batch(self, batch: Batch, threads: int | None) -> None:
        if not self.builder.external_features:
            self.run_kernel(evaluate_batch, batch, len(batch.columns), 1, threads)
            return
        chunk_size = max(1, MAX_ELEMENTS_PER_CALL // self.allocate_traces(1).size)
        for first in range(0, len(batch.columns), chunk_size):
            thetas, columns, output_traces = (
                rows[first : first + chunk_size] for rows in batch[:3]
            )
            traces = self.allocate_traces(len(columns))
            chunk = Batch(thetas, columns, traces, *batch[3:-1], batch.first_sample + first)
            self.run_kernel(evaluate_batch, chunk, len(columns), 1, threads)
            output_traces[:] = traces[
                : len(output_traces), : output_traces.shape[1], : output_traces.shape[2]
            ]
            columns += self.compute_external_columns(traces)

    def _build_batch(self, thetas: Array, traces: Array) -> Batch:
        if thetas.shape[1:] != (self.model.n_channels * self.model.n_basis,):
            n_parameters = self.model.n_channels * self.model.n_basis
            raise ValueError(f"thetas must have shape (K, {n_parameters}), not {thetas.shape}")
        return Batch(
            to_writable(thetas),
            np.empty((len(thetas), self.model.n_columns)),
            traces,
            EMPTY_VECTOR,
            EMPTY_MATRIX,
            0,
            0,
            0,
        )

    def compute_columns(self, thetas: Array, threads: int | None = None) -> Array:
        """(K, F + 1): the features of each row of `thetas`, then its known cost."""
        self.fill_batch(batch := self._build_batch(thetas, EMPTY_TRACES), threads)
        return batch.columns

    def compute_costs(
        self, thetas: Array, column_weights: Array, threads: int | None = None
    ) -> Array:
        """(K,): total costs; infinite where they are not finite."""
        with np.errstate(invalid="ignore", over="ignore"):
            costs = np.einsum("kj,j->k", self.compute_columns(thetas, threads), column_weights)
        costs[~np.isfinite(costs)] = np.inf
        return costs

    def compute_columns_and_trace(self, theta: Array) -> tuple[Array, Array]:
        self.fill_batch(batch := self._build_batch(theta[None], self.allocate_traces(1)), 1)
        return batch.columns[0], batch.traces[0]

    def compute_cost_and_trace(self, theta: Array, column_weights: Array) -> tuple[float, Array]:
        columns, trace = self.compute_columns_and_trace(theta)
        cost = float(np.einsum("kj,j->k", columns[None], column_weights)[0])
        return cost if math.isfinite(cost) else math.inf, trace

    def compute_position_costs(self, points: Array, column_weights: Array) -> Array:
        """(K,): the mean cost per second at each of `points` (K, D), from the positional terms."""
        columns = np.empty((len(points), self.model.n_columns))
        stages = self.link_stages(
            (term.value_stage, term.data) for term in self.terms if term.is_positional
        )
        evaluate_position_costs(
            self.model._replace(stages=stages), to_writable(points - self.origin), columns
        )
        return np.einsum("kj,j->k", columns, column_weights) / self.policy.duration

    def compute_traces(self, thetas: Array, threads: int | None = None) -> Array:
        """(K, steps + 1, rows) in the kernels' frame, the settling steps included."""
        traces = self.allocate_traces(len(thetas))
        self.run_kernel(evaluate_batch, self._build_batch(thetas, traces), len(thetas), 1, threads)
        return traces

    def compute_paths(self, thetas: Array, threads: int | None = None) -> Array:
        """(K, n_steps + 1, D)."""
        paths = np.empty((len(thetas), self.model.n_steps + 1, len(self.origin)))
        self.run_kernel(evaluate_batch, self._build_batch(thetas, paths), len(thetas), 1, threads)
        if self.origin.any():
            paths += self.origin
        return paths
