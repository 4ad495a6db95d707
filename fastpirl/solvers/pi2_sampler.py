"""The noisy rollouts of PI², and their weighted sums, in bounded memory.

`kernels.pi2_update` defines records and accumulators.
"""

import math

import numpy as np

from ..backend.lanes import LANES
from ..backend.launch import MIN_PARALLEL_WORK, launch_kernel
from ..compiler.simulator import EMPTY_TRACES, count_tiles
from ..core import validation
from ..core.arrays import Array
from ..kernels import pi2_update as kernels
from ..model.features.gaussian_lookup import Accuracy
from .noise import adapt_noise_level, compute_noise_factors
from .pi2_options import PI2Options
from .solution import ForwardProblem

# The first rollouts of an iteration are recorded, to find the range of the costs.
N_PILOT_SAMPLES = 1024
ACCUMULATORS_PER_LAUNCH = 1024
EMPTY_RECORDS = np.zeros((0, 0, 0, 0))
EMPTY_ACCUMULATORS = np.zeros((0, 0, 0))


class PI2Sampler:
    """The buffers and the per-step coefficients of one PI² run."""

    def __init__(self, task: ForwardProblem, options: PI2Options, record_all: bool = False) -> None:
        problem, column_weights, seed, threads = task
        policy = task.problem.policy
        total_rollouts = options.n_samples * options.max_iter
        accuracy = Accuracy(
            total_rollouts, options.error_bound, options.dtype, column_weights, threads
        )
        self.simulator = problem.build_approximate_simulator(accuracy)
        self.exact_simulator = problem.simulator
        self.options = options
        self.threads = threads
        # If not None, the adaptive fraction of the noise that replaces the annealing schedule.
        self.noise_level: float | None = None
        self.noise_gain = 1.0  # multiplies the annealing schedule
        record_all |= bool(self.exact_simulator.builder.external_features)
        self.column_weights = column_weights
        self.seed = seed
        n_steps = policy.n_steps
        width = policy.n_channels + 1
        self.basis = policy.basis[:n_steps]
        activations = policy.activations[:n_steps]
        self.mixing, across_bases = compute_noise_factors(problem, options.noise)
        self.is_mixed = bool(np.count_nonzero(self.mixing) > len(self.mixing))
        mixed, directions, divisor = policy.compute_step_noise(
            problem.R, across_bases, options.noise is not None
        )
        if options.noise_on == "all":
            self.draw_indices = np.arange(n_steps)
            self.gain = np.linalg.norm(mixed, axis=1) / divisor
        else:
            self.draw_indices = np.maximum.accumulate(activations.argmax(axis=1))
            deviations = np.linalg.norm(across_bases, axis=1)
            self.gain = (self.basis * deviations)[np.arange(n_steps), self.draw_indices] / divisor
        # Mε = R⁻¹g ξ/(gᵀR⁻¹g), averaged over the steps with weights (N − i) ψ_b(i).
        step_weights = activations * np.arange(n_steps, 0, -1)[:, None]
        step_weights = step_weights / np.maximum(step_weights.sum(axis=0), 1e-300)
        if options.average == "plain":
            step_weights = np.full_like(step_weights, min(1, step_weights.shape[1] / n_steps))
        self.update_projection = np.ascontiguousarray(
            step_weights * directions / (directions * self.basis).sum(1)[:, None]
        )
        self.n_recorded = (
            options.n_samples
            if options.reuse or record_all
            else min(options.n_samples, N_PILOT_SAMPLES)
        )
        # A costly job gets an even number of equal tiles, to balance the threads' load.
        tile_count = count_tiles(self.n_recorded)
        tile_count += (
            tile_count
            % 2
            * (self.n_recorded * self.simulator.work_per_rollout >= MIN_PARALLEL_WORK)
        )
        self.tile_size = -(-self.n_recorded // tile_count)
        shape = (-(-self.n_recorded // self.tile_size), n_steps, width, LANES)
        validation.validate_memory_size(
            "the recorded rollouts", math.prod(shape), "use fewer steps or samples"
        )
        self.records = np.zeros(shape)
        self.invalid_counts = np.zeros(max(shape[0], ACCUMULATORS_PER_LAUNCH), int)
        self.inverse_temperature = np.empty(n_steps)
        self.accumulator = np.empty((n_steps, width + 1))

    def get_tile_and_lane(self, samples: Array) -> tuple[Array, Array]:
        """The tile and lane of recorded samples."""
        return np.divmod(samples, self.tile_size)

    def compute_cost(self, theta: Array) -> float:
        return float(self.exact_simulator.compute_costs(theta[None], self.column_weights, 1)[0])

    def record_rollouts(
        self, theta: Array, iteration: int, n_samples: int, traces: Array = EMPTY_TRACES
    ) -> kernels.ExplorationJob:
        """Fill the records with an iteration's first rollouts, and return their job."""
        options = self.options
        scale = self.noise_level or self.noise_gain * (
            1 + (options.anneal - 1) * min(iteration / max(options.max_iter - 1, 1), 1)
        )
        job = kernels.ExplorationJob(
            theta.copy(), self.column_weights, self.draw_indices, self.gain, self.mixing, self.is_mixed,
            scale, bool(options.own_control), self.seed, iteration, 0, n_samples,
            self.records, traces, self.tile_size, self.inverse_temperature, EMPTY_ACCUMULATORS,
            self.invalid_counts,
        )  # fmt: skip
        tile_count = -(-min(n_samples, self.n_recorded) // self.tile_size)
        self.invalid_counts[tile_count : len(self.records)] = 0
        self.records[tile_count:, :, -1] = np.inf
        self.simulator.run_kernel(
            kernels.run_noisy_rollouts, job, tile_count, self.tile_size, self.threads
        )
        return job

    def sample_rollouts(
        self, theta: Array, iteration: int, n_samples: int, reused_records: Array | None
    ) -> int:
        """Accumulate new rollouts and `reused_records`; return the number with a non-finite cost."""
        traces = (
            self.simulator.allocate_traces(n_samples)
            if self.exact_simulator.builder.external_features
            else EMPTY_TRACES
        )
        job = self.record_rollouts(theta, iteration, n_samples, traces)
        n_invalid = sum(self.invalid_counts[: len(self.records)].tolist())
        if len(traces):
            with np.errstate(invalid="ignore", over="ignore"):
                n_invalid = self.add_costs(
                    (self.simulator.compute_external_columns(traces) @ self.column_weights)[:, None]
                )
        if reused_records is not None:
            tile, lane = self.get_tile_and_lane(n_samples + np.arange(len(reused_records)))
            self.records[tile, :, :, lane] = reused_records
        self.accumulate_records()
        return n_invalid + (self._stream_rollouts(job) if n_samples > self.n_recorded else 0)

    def add_costs(self, costs: Array) -> int:
        """Add external costs (K, 1 or steps) to the first records; return how many are then not finite."""
        is_finite = np.isfinite(costs).all(axis=1, keepdims=True)
        costs_to_go = np.where(is_finite, costs, np.inf)[:, ::-1].cumsum(axis=1)[:, ::-1][
            :, : len(self.basis)
        ]
        tile, lane = self.get_tile_and_lane(np.arange(len(costs)))
        self.records[tile, :, -1, lane] += costs_to_go
        return int(np.isinf(self.records[tile, 0, -1, lane]).sum())

    def accumulate_records(self) -> None:
        temperature = float(self.options.temperature or 0)
        arguments = self.records, temperature, self.inverse_temperature, self.accumulator
        launch_kernel(
            kernels.accumulate_records,
            arguments,
            len(self.accumulator),
            self.records[:, 0].size / 2,
            self.threads,
        )

    def _stream_rollouts(self, job: kernels.ExplorationJob) -> int:
        """Accumulate the rollouts after the first `N_PILOT_SAMPLES`, without storing them."""
        tile_count = count_tiles(job.n_samples - N_PILOT_SAMPLES)
        # The grouping sets the order of the sums, so it must not depend on the threads.
        tiles_per_group = int(
            np.clip(min(tile_count // 128, 1e6 // self.simulator.work_per_rollout), 1, 16)
        )
        max_groups = min(
            ACCUMULATORS_PER_LAUNCH,
            -(-tile_count // tiles_per_group),
            max(2, 2**21 // self.accumulator.size),
        )
        accumulators = np.empty((max_groups, *self.accumulator.shape))
        n_invalid = 0
        job = job._replace(
            records=EMPTY_RECORDS, item_size=tiles_per_group * LANES, accumulators=accumulators
        )
        for tile in range(0, tile_count, max_groups * tiles_per_group):
            group_count = min(max_groups, -(-(tile_count - tile) // tiles_per_group))
            job = job._replace(first_sample=N_PILOT_SAMPLES + tile * LANES)
            self.simulator.run_kernel(
                kernels.run_noisy_rollouts, job, group_count, job.item_size, self.threads
            )
            kernels.merge_accumulators(
                accumulators[:group_count], self.inverse_temperature, self.accumulator
            )
            n_invalid += int(self.invalid_counts[:group_count].sum())
        return n_invalid

    def update_theta(self, theta: Array) -> Array:
        updated = np.empty(len(theta))
        kernels.apply_pi2_update(
            theta.copy(),
            self.accumulator,
            self.inverse_temperature,
            self.update_projection,
            self.options.average == "plain",
            updated,
        )
        return updated

    def accept_update(self, cost: float, previous_cost: float) -> bool:
        """Whether to accept an update. If `noise_level` is set, adapt it and require a lower cost."""
        if self.noise_level is None:
            return True
        self.noise_level = adapt_noise_level(self.noise_level, cost < previous_cost)
        return cost < previous_cost

    def select_reused_records(self, old_theta: Array, new_theta: Array) -> Array:
        """The lowest-cost half of the records (n, N, U + 1), re-expressed as rollouts around `new_theta`."""
        costs = self.records[:, 0, -1, : self.tile_size].ravel()[: self.options.n_samples]
        tile, lane = self.get_tile_and_lane(np.argsort(costs, kind="stable")[: len(costs) // 2])
        reused_records = self.records[tile, :, :, lane]
        reused_records[:, :, :-1] += (
            self.basis @ (old_theta - new_theta).reshape(len(self.mixing), -1).T
        )
        change = self._compute_null_space_cost(new_theta) - self._compute_null_space_cost(old_theta)
        reused_records[:, :, -1] += np.cumsum(change[::-1])[::-1] - (
            0 if self.options.own_control else change
        )
        return reused_records

    def _compute_null_space_cost(self, theta: Array) -> Array:
        """Each step's part of ½θᵀRθ in the null space of gᵀ, which the noise does not change."""
        control_data = next(
            (term.data for term in self.exact_simulator.terms if term.is_control_cost), None
        )
        if control_data is None or len(control_data.parameter_metric) == 0:
            return np.zeros(len(self.basis))
        rows = theta.reshape(len(self.mixing), -1)
        range_space_cost = control_data.gain * ((self.basis @ rows.T) ** 2).sum(axis=1)
        return self.column_weights[control_data.column] * (
            (rows @ control_data.parameter_metric * rows).sum() - range_space_cost
        )
