"""Soft value iteration and the forward pass of an MDP under fixed costs, in bounded memory."""

import math
from collections.abc import Callable, Iterator
from itertools import count

import numpy as np
import scipy.sparse as sp

from ..backend.lanes import LANES
from ..backend.launch import launch_kernel
from ..backend.tiles import allocate_aligned_zeros
from ..core import validation
from ..core.arrays import Array
from ..estimators.feasibility import DivergenceError
from . import stationary
from .kernels import bellman
from .kernels.bellman import UNREACHABLE_VALUE, Sweep
from .model import MDP, Visits, Weights

# Above this many values, only every √horizon-th step is stored and the rest are recomputed
# (checkpointing).
MAX_STORED_VALUES = 2**26
# With no horizon, value iteration runs in blocks of this many steps until it converges.
STEPS_PER_BLOCK = 32
# With a discount, soft policy iteration replaces value iteration after this many blocks.
MAX_SWEEP_BLOCKS = 12
MAX_NEWTON_STEPS = 100
# Threads help only if a step takes several times longer than waking them.
MIN_PARALLEL_STEP_WORK = 15_000

# Returns a segment's `source_keys` and `source_flows`.
SourceFunction = Callable[[Sweep], tuple[Array, Array]]


class SoftValueIteration:
    """The constructor runs the backward pass. `initial_values` (S,) is V at step 0."""

    def __init__(self, world: MDP, costs: Array, threads: int | None = None) -> None:
        self.world = world
        table = world.packed_transitions
        final_values = world.compute_final_values(costs)
        costs = world.tile_costs(costs)
        self.uses_linear_solver = False
        self.n_padded_states = len(costs) * LANES
        self.work_per_step = (
            0.1 * table.probabilities.size + 0.5 * table.successors.size + 0.5 * costs.size
        )
        self.threads = (
            validation.validate_threads(threads)
            if self.work_per_step > MIN_PARALLEL_STEP_WORK
            else 1
        )
        self.sweep = Sweep(
            costs, world.discount, world.model == "paths", np.zeros((0, 0)), 0, 0, False, np.zeros(0),
            np.zeros((0, 0, 0)), np.zeros((0, 0, 0)), np.zeros(0, np.int64), np.zeros((0, 0)),
        )  # fmt: skip
        if world.horizon is None:
            self.values = self._solve_fixed_point(final_values)[None]
        else:
            fits_in_memory = (world.horizon + 1) * self.n_padded_states <= MAX_STORED_VALUES
            self.segment_length = (
                world.horizon if fits_in_memory else math.isqrt(world.horizon - 1) + 1
            )
            validation.validate_memory_size(
                "the values",
                (2 - fits_in_memory) * self.segment_length * self.n_padded_states,
                "shorten the horizon",
            )
            self.values = allocate_aligned_zeros(self.segment_length + 1, self.n_padded_states)
            self._checkpoints = {}
            for first_step in reversed(range(0, world.horizon, self.segment_length)):
                self._checkpoints[first_step] = final_values
                final_values = self._run_backward_pass(
                    final_values, min(self.segment_length, world.horizon - first_step)
                ).copy()
            self._loaded_segment_start = 0
        initial_values = self.values[0] if world.horizon is None else final_values
        self.initial_values = initial_values[: world.n_states]

    @classmethod
    def from_weights(
        cls, world: MDP, weights: Weights, threads: int | None = None
    ) -> "SoftValueIteration":
        return cls(
            world, validation.validate_type("world", world, MDP).compute_costs(weights), threads
        )

    def _launch_sweep(self, sweep: Sweep, forward: bool) -> None:
        arguments = self.world.packed_transitions, sweep, forward, 0, self.n_padded_states // LANES
        launch_kernel(bellman.run_pass, arguments, sweep.n_steps, self.work_per_step, self.threads)

    def _run_backward_pass(self, final_values: Array, n_steps: int) -> Array:
        self.values[n_steps - 1] = final_values
        self._launch_sweep(self.sweep._replace(values=self.values, n_steps=n_steps), False)
        return self.values[-1]

    def _solve_fixed_point(self, values: Array) -> Array:
        self.values = allocate_aligned_zeros(STEPS_PER_BLOCK + 1, self.n_padded_states)
        max_increases = []
        for _ in range((4 * self.n_padded_states + 200_000) // STEPS_PER_BLOCK):
            previous_values = values
            values = self._run_backward_pass(values, STEPS_PER_BLOCK).copy()
            change = values - previous_values
            magnitudes = np.where(values > UNREACHABLE_VALUE / 2, np.abs(values), 0)
            if (np.abs(change) <= 1e-14 * (1 + magnitudes)).all():
                return values
            max_increases.append(change.max())
            if len(max_increases) == MAX_SWEEP_BLOCKS and self.world.discount < 1:
                return self._solve_by_newton(values)
            if (
                len(max_increases) > 16
                and 1e-9 < 0.9999 * max_increases[-17] < max_increases[-1] < 1e100
                and self.world.discount == 1
            ):
                break
        raise DivergenceError(
            "the sum over paths diverges, or some episodes never end: raise the costs, or give a "
            "horizon or a discount"
        )

    def _compute_stationary_model(self, values: Array, adjoint: bool) -> tuple[sp.csr_array, Array]:
        """The transition matrix and the policy under `values`."""
        world = self.world
        states = np.arange(self.world.n_states)
        policy = np.exp(
            self.compute_log_policy(self.sweep._replace(values=values[None]), 0 * states, states)
        )
        return stationary.build_transition_matrix(
            world, values if adjoint and self.sweep.is_tilted else None
        ), policy

    def _solve_by_newton(self, values: Array) -> Array:
        """Newton's method on V = T(V), which is soft policy iteration: V += (I − γP)⁻¹(T(V) − V)."""
        n = self.world.n_states
        self.uses_linear_solver = True
        for _ in range(MAX_NEWTON_STEPS):
            next_values = self._run_backward_pass(values, 1).copy()
            is_reachable = next_values[:n] > UNREACHABLE_VALUE / 2
            residuals = np.where(is_reachable, (next_values - values)[:n], 0)
            magnitudes = np.abs(next_values[:n][is_reachable])
            is_reachability_fixed = (is_reachable == (values[:n] > UNREACHABLE_VALUE / 2)).all()
            tolerance = 4e-15 * (1 + magnitudes.max(initial=0))
            if is_reachability_fixed and np.abs(residuals).max() <= tolerance:
                return next_values
            if is_reachability_fixed:
                transitions, policy = self._compute_stationary_model(values, adjoint=True)
                policy *= is_reachable[:, None]
                next_values[:n] = values[:n] + stationary.solve_discounted_sum(
                    self.world, transitions, policy, residuals, False
                )
            values = (
                next_values if is_reachability_fixed else self._propagate_reachability(next_values)
            )
        raise DivergenceError(
            f"soft policy iteration did not converge in {MAX_NEWTON_STEPS} steps at "
            f"discount={self.world.discount}; lower the discount, or give a horizon"
        )

    def _propagate_reachability(self, values: Array) -> Array:
        """Run value iteration until the set of states that reach a terminal state stops growing."""
        while True:
            reachable_count = (values > UNREACHABLE_VALUE / 2).sum()
            values = self._run_backward_pass(values, STEPS_PER_BLOCK).copy()
            if (values > UNREACHABLE_VALUE / 2).sum() <= reachable_count:
                return values

    def _solve_visit_counts(
        self, start: Array, adjoint: bool, sources: SourceFunction | None
    ) -> Visits:
        transitions, policy = self._compute_stationary_model(self.values[0], adjoint)
        source_flows = np.zeros_like(policy)
        if sources is not None:
            np.add.at(source_flows, *sources(next(self.iterate_segments())))
        arrivals = start + self.world.discount * (source_flows.ravel() @ transitions)
        visits = stationary.solve_discounted_sum(self.world, transitions, policy, arrivals, True)
        return Visits(visits[:, None] * policy + source_flows)

    def iterate_segments(self) -> Iterator[Sweep]:
        """Consecutive ranges of steps with their values; an infinite iterator if there is no horizon."""
        horizon = self.world.horizon
        for first_step in (
            count(0, STEPS_PER_BLOCK) if horizon is None else range(0, horizon, self.segment_length)
        ):
            n_steps = (
                STEPS_PER_BLOCK
                if horizon is None
                else min(self.segment_length, horizon - first_step)
            )
            if horizon is not None and self._loaded_segment_start != first_step:
                self._run_backward_pass(self._checkpoints[first_step], n_steps)
                self._loaded_segment_start = first_step
            yield self.sweep._replace(values=self.values, n_steps=n_steps, first_step=first_step)

    def compute_log_policy(self, segment: Sweep, steps: Array, states: Array) -> Array:
        """(n, A): ln π(a | s) for each of `states` at its step, which must lie in `segment`."""
        log_policy = np.empty((len(states), self.world.n_actions))
        rows = np.minimum(steps - segment.first_step, len(segment.values) - 1)
        bellman.compute_log_policy(
            self.world.packed_transitions, segment, rows, np.array(states, np.int64), log_policy
        )
        return log_policy

    def validate_start_states(self, start: Array) -> None:
        if (is_unreachable := (start > 0) & (self.initial_values < UNREACHABLE_VALUE / 2)).any():
            raise ValueError(
                f"state {is_unreachable.argmax()} cannot reach a terminal state, as model='paths' requires"
            )

    def run_forward_pass(
        self, start: Array, adjoint: bool = False, sources: SourceFunction | None = None
    ) -> Visits:
        """Discounted visits. `sources(segment)` returns the keys and flows of source terms.

        With no horizon, all the sources are at step 0.
        """
        if self.uses_linear_solver:
            return self._solve_visit_counts(start, adjoint, sources)
        table = self.world.packed_transitions
        world = self.world
        flows = allocate_aligned_zeros(2, len(table.successors) + 1, LANES)
        visits = allocate_aligned_zeros(*self.sweep.costs.shape)
        padded_start = np.append(start, np.zeros(self.n_padded_states - len(start)))
        max_total_flow = float(np.abs(start).sum())
        for segment in self.iterate_segments():
            segment = segment._replace(
                is_adjoint=adjoint, start=padded_start, flows=flows, visits=visits
            )
            if sources is not None:
                keys, source_flows = sources(segment)
                segment = segment._replace(source_keys=keys, source_flows=source_flows)
                max_total_flow = max(max_total_flow, float(np.abs(source_flows).sum()))
            self._launch_sweep(segment, True)
            if world.horizon is None:
                if np.abs(flows).sum() <= 1e-15 * max_total_flow:
                    break
                if segment.first_step >= MAX_SWEEP_BLOCKS * STEPS_PER_BLOCK and world.discount < 1:
                    return self._solve_visit_counts(start, adjoint, sources)
                if segment.first_step > 4 * self.n_padded_states + 10**6:
                    raise DivergenceError(
                        "the expected visits diverge: some episodes never end; give a horizon"
                    )
        by_action = visits.transpose(0, 2, 1).reshape(self.n_padded_states, -1)[: world.n_states]
        if not world.has_final_arrival:
            return Visits(by_action)
        last_flows = flows[(segment.first_step + segment.n_steps - 1) % 2, :-1]
        arrivals = np.bincount(table.successors.ravel(), last_flows.ravel(), world.n_states)
        return Visits(by_action, arrivals)
