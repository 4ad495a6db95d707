"""The loop of MPPI and the cross-entropy method: sample around a mean, weight the samples, refit."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend.lanes import LANES
from ..backend.tiles import allocate_aligned_zeros
from ..compiler.simulator import count_tiles
from ..core import validation
from ..core.arrays import Array
from ..core.iteration import TerminationStatus
from ..core.results import History
from ..kernels.population import (
    Population,
    compute_population_memory_size,
    draw_population,
    refit_distribution,
)
from .cost_scale import N_TRIALS, estimate_reducible_cost
from .curvature import InverseHessianNoise, build_cosine_basis
from .noise import (
    adapt_noise_level,
    compute_noise_factors,
    validate_initial_theta,
    validate_optional_array,
)
from .optimality_check import check_local_optimality
from .solution import (
    ForwardProblem,
    Solution,
    Solver,
    build_nonfinite_cost_error,
    compute_validated_cost,
)

# With no noise given, its shape is estimated again after this many iterations.
NOISE_SHAPE_UPDATE_INTERVAL = 10
# An estimate takes a rollout for each pair of axes, which for more than this outweighs the samples.
MAX_FREQUENTLY_ESTIMATED_AXES = 200
# At its full level, that noise adds this multiple of the reducible cost, which trials underestimate.
NOISE_HEADROOM = 4.0
# The run ends early once that noise has shrunk to this fraction.
CONVERGED_NOISE_FRACTION = 1e-3
# The version of the sample-weighting rule. A resumed run keeps its stored one, or 0 if none is stored.
WEIGHTING_REVISION = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class PopulationSolver(Solver):
    """The options that both methods have; `solve` describes them."""

    n_samples: int = 1024
    max_iter: int = 300
    theta: Array | None = None
    noise: Array | float | None = None
    smoothness: float = 0.1

    def __post_init__(self) -> None:
        self._set_fields(
            n_samples=validation.validate_integer("n_samples", self.n_samples, 4, 2**31),
            max_iter=validation.validate_integer("max_iter", self.max_iter, 1, 2**31),
            theta=validate_optional_array("theta", self.theta),
            noise=validate_optional_array("noise", self.noise),
        )
        validation.validate_positive("smoothness", self.smoothness, or_zero=True)

    def set_sample_weights(self, population: Population, revision: int) -> None:
        """Set the samples' weights from their costs, by the weighting rule of that `revision`."""
        raise NotImplementedError

    def adapt_deviations(self, deviations: Array, sample_deviations: Array) -> None:
        """Update user-specified standard deviations in place, from those of the weighted samples."""

    def start_run(self, task: ForwardProblem, last: Solution | None) -> PopulationRun:
        return PopulationRun(self, task, last)


class PopulationRun:
    def __init__(
        self, options: PopulationSolver, task: ForwardProblem, last: Solution | None
    ) -> None:
        problem = task.problem
        policy = task.problem.policy
        self.options = options
        self.task = task
        if isinstance(options.noise, np.ndarray) and options.noise.ndim > 1:
            raise ValueError(
                f"for method {options.name!r}, noise must be a number or have shape "
                f"({policy.n_channels},), not {options.noise.shape}"
            )
        across_channels, across_bases = compute_noise_factors(problem, options.noise)
        deviations = np.outer(
            *(np.linalg.norm(factor, axis=1) for factor in (across_channels, across_bases))
        )
        size = problem.n_parameters
        tile_count = count_tiles(options.n_samples)
        self.axes = (
            build_cosine_basis(policy, options.smoothness)
            if options.noise is None
            else np.zeros((0, 0))
        )
        self.initial_deviations = np.ones(size) if options.noise is None else deviations.ravel()
        validation.validate_memory_size("the samples", tile_count * LANES * size, "lower n_samples")
        state = (
            last.state
            if last
            else {
                "mean": validate_initial_theta(problem, options.theta),
                "deviations": self.initial_deviations,
                "shape": self.axes,
            }
        )
        bounds = policy.parameter_bounds
        simulator = problem.simulator
        self.population = Population(
            np.array(state["mean"]), np.array(state["deviations"]),
            np.outer([-np.inf, np.inf], np.ones(size)) if bounds is None else bounds,
            np.array(state["shape"]),
            math.exp(-1 / (options.smoothness * policy.n_bases)) if options.smoothness else 0.0,
            task.column_weights, task.seed, np.zeros(1, int), options.n_samples,
            allocate_aligned_zeros(tile_count, size, LANES),
            allocate_aligned_zeros(tile_count * LANES), allocate_aligned_zeros(tile_count * LANES),
            simulator.allocate_traces(options.n_samples * bool(simulator.builder.external_features)),
            np.empty(compute_population_memory_size(simulator.model)),
        )  # fmt: skip
        self.mean_population = self.population._replace(
            n_samples=1, samples=allocate_aligned_zeros(1, size, LANES),
            costs=allocate_aligned_zeros(LANES), shape=np.zeros((size, 1)), traces=self.population.traces[:1],
        )  # fmt: skip
        self.revision = int(last.state.get("revision", 0)) if last else WEIGHTING_REVISION
        self.sample_deviations = np.zeros(size)
        self.best_theta = last.theta if last else self.population.mean.copy()
        self.best_cost = last.cost if last else np.inf
        self.n_rollouts = last.n_rollouts if last else 0
        self.n_invalid = last.n_invalid if last else 0

    def _is_shape_update_due(self, iteration: int) -> bool:
        """At every interval or, for many axes, at intervals 1, 4, 16, …"""
        index, remainder = divmod(iteration, NOISE_SHAPE_UPDATE_INTERVAL)
        if self.axes.shape[1] <= MAX_FREQUENTLY_ESTIMATED_AXES or index == 0:
            return remainder == 0
        return remainder == 0 and math.log2(index) % 2 == 0

    def update_noise_shape(self) -> None:
        if len(self.axes):
            noise_shape = InverseHessianNoise(self.task, self.population.mean, self.axes)
            cost_scale = estimate_reducible_cost(self.task, self.population.mean)
            self.population.shape[:] = noise_shape.compute_covariance_factor(
                NOISE_HEADROOM * cost_scale
            )
            self.n_rollouts += noise_shape.n_rollouts + N_TRIALS

    def sample_population(self, population: Population) -> None:
        simulator = self.task.problem.simulator
        simulator.run_kernel(
            draw_population, population, len(population.samples), LANES, self.task.threads
        )
        if len(population.traces):
            with np.errstate(invalid="ignore", over="ignore"):
                costs = (
                    population.costs[: population.n_samples]
                    + simulator.compute_external_columns(population.traces) @ population.weights
                )
            population.costs[: population.n_samples] = np.where(np.isfinite(costs), costs, np.inf)

    def advance_generation(self, stream: int) -> None:
        population = self.population
        population.stream[0] = stream
        self.sample_population(population)
        self.options.set_sample_weights(population, self.revision)
        refit_distribution(population, self.sample_deviations)
        if not len(self.axes):
            return self.options.adapt_deviations(population.deviations, self.sample_deviations)
        is_better = self.compute_cost_at_mean() < population.costs[0]
        population.deviations[:] = adapt_noise_level(population.deviations[0], is_better)
        if not is_better:
            tile, lane = divmod(int(population.costs.argmin()), LANES)
            population.mean[:] = population.samples[tile, :, lane]

    def compute_cost_at_mean(self) -> float:
        self.sample_population(self.mean_population)
        return float(self.mean_population.costs[0])

    def step(self, history: History) -> dict[str, Any]:
        population = self.population
        previous_mean = self.population.mean.copy()
        if self._is_shape_update_due(history.n_rows):
            self.update_noise_shape()
        self.advance_generation(history.n_rows)
        if (
            n_invalid := int(np.isinf(population.costs[: population.n_samples]).sum())
        ) == population.n_samples:
            raise build_nonfinite_cost_error(self.task.problem, previous_mean)
        cost = self.compute_cost_at_mean()
        # The mean can be worse than the best sample, as where samples pass an obstacle on both sides.
        tile, lane = divmod(int(population.costs.argmin()), LANES)
        for theta, candidate_cost in (
            (population.samples[tile, :, lane], float(population.costs.min())),
            (population.mean, cost),
        ):
            if candidate_cost < self.best_cost:
                self.best_theta = theta.copy()
                self.best_cost = candidate_cost
        self.n_rollouts = self.n_rollouts + population.n_samples + 1
        self.n_invalid = self.n_invalid + n_invalid
        return {"cost": cost, "best_cost": self.best_cost, "n_rollouts": self.n_rollouts}

    def check_termination(self, history: History, is_last: bool) -> TerminationStatus | None:
        if not (
            is_last or (len(self.axes) and self.population.deviations[0] < CONVERGED_NOISE_FRACTION)
        ):
            return None
        self.best_cost = compute_validated_cost(self.task, self.best_theta)
        return check_local_optimality(
            self.task, self.best_theta, self.best_cost, self.options.name.upper()
        )

    def build_result(self, **progress: Any) -> Solution:
        state = {
            name: getattr(self.population, name).copy() for name in ("mean", "deviations", "shape")
        }
        state["revision"] = self.revision
        counts = {"n_rollouts": self.n_rollouts, "n_invalid": self.n_invalid}
        return self.task.build_solution(
            algorithm=self.options.name,
            theta=self.best_theta,
            cost=self.best_cost,
            state=state,
            **counts,
            **progress,
        )
