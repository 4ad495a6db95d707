"""A population of parameter vectors around a mean, for MPPI and the cross-entropy method."""

import math
from typing import NamedTuple

import numpy as np

from ..backend.elementary_functions import LOG2_E
from ..backend.jit import kernel, stage
from ..backend.lanes import (
    LANES,
    add_exp2,
    fma,
    get_lane_indices,
    keep_alive,
    lane_min,
    lane_sum,
    maximum,
    minimum,
    select_if_less,
    zeros,
)
from ..backend.parallel import Threads, try_run_parallel
from ..backend.tiles import view_tile
from ..core.arrays import Array
from .batch import write_traces
from .noise import fill_normals
from .workspace import Model, build_noise_free_workspace, compute_workspace_size, simulate_tile


class Population(NamedTuple):
    """Sample 0 is the mean itself. The others add noise, times the deviations."""

    mean: Array  # (P,)
    deviations: Array  # (P,)
    bounds: Array  # (2, P)
    # The noise is `shape` (P, ·) @ normals or, if that is empty, a first-order autoregression along time.
    shape: Array
    correlation: float
    weights: Array  # (F + 1,)
    seed: int
    stream: Array  # (1,)
    n_samples: int
    samples: Array  # (tiles, P, LANES)
    costs: Array  # (tiles × LANES,): infinite for invalid samples and unused lanes
    sample_weights: Array  # like `costs`: each sample's weight in the update
    traces: Array  # (samples, steps, rows) to fill, or empty
    memory: Array  # scratch that serial calls reuse, or empty


@kernel
def compute_population_memory_size(model: Model) -> int:
    return compute_workspace_size(model)


@kernel
def draw_population(
    model: Model, population: Population, first: int, last: int, threads: Threads
) -> None:
    """Fill a range of the tiles of `samples` and `costs`."""
    if try_run_parallel(threads, (model, population), first, last, ()):
        return
    can_reuse_memory = len(population.memory) and last - first == len(population.samples)
    memory = population.memory if can_reuse_memory else np.empty(compute_workspace_size(model))
    size = len(population.mean)
    innovation_scale = math.sqrt(1 - population.correlation**2)
    for tile in range(first, last):
        count = min(LANES, population.n_samples - tile * LANES)
        samples = view_tile(population.samples, tile * size, 1)
        work = build_noise_free_workspace(model, memory, population.weights, count)
        fill_normals(
            work.scratch,
            population.shape.shape[1] or size,
            population.seed,
            population.stream[0],
            tile * LANES,
        )
        is_noisy = select_if_less(get_lane_indices(samples), 0 if tile else 1, 0, 1)
        for start in range(0, size, model.n_basis):
            noise = work.scratch[start]
            for p in range(start, start + model.n_basis):
                if len(population.shape):
                    noise = zeros(samples)
                    for k in range(population.shape.shape[1]):
                        noise = fma(population.shape[p, k], work.scratch[k], noise)
                elif p > start:
                    noise = fma(noise, population.correlation, work.scratch[p] * innovation_scale)
                value = fma(noise * is_noisy, population.deviations[p], population.mean[p])
                samples[p] = work.theta[p] = minimum(
                    maximum(value, population.bounds[0, p]), population.bounds[1, p]
                )
        simulate_tile(model, work)
        write_traces(work.trace, population.traces, tile * LANES, count)
        cost = zeros(samples)
        for column in range(model.n_columns):
            cost = fma(population.weights[column], work.totals[column], cost)
        cost = select_if_less(abs(cost), math.inf, cost, math.inf)
        view_tile(population.costs, 0, 1)[tile] = select_if_less(
            get_lane_indices(samples), count, cost, math.inf
        )
    keep_alive(memory)


@stage
def _apply_softmin(population: Population, min_cost: float, inverse_temperature: float) -> float:
    """Set the sample weights to exp(−(cost − min_cost)/λ), and return their effective sample size."""
    costs = view_tile(population.costs, 0, 1)
    sample_weights = view_tile(population.sample_weights, 0, 1)
    total = squares = zeros(costs)
    for tile in range(len(population.samples)):
        weight = add_exp2(zeros(costs), (costs[tile] - min_cost) * (-LOG2_E * inverse_temperature))
        sample_weights[tile] = weight = select_if_less(costs[tile], math.inf, weight, 0)
        total = total + weight
        squares = fma(weight, weight, squares)
    return lane_sum(total) ** 2 / lane_sum(squares)


@kernel
def compute_softmin_weights(
    population: Population, temperature: float, target_ess: float, uses_absolute_cost: bool
) -> None:
    """MPPI's sample weights. `temperature=0` selects the λ whose effective sample size is `target_ess`.

    λ is found by bisection, in units of the difference between the two lowest costs or, if
    `uses_absolute_cost`, of the lowest cost.
    """
    costs = view_tile(population.costs, 0, 1)
    min_cost = math.inf
    for tile in range(len(population.samples)):
        min_cost = min(min_cost, lane_min(costs[tile]))
    cost_gap = math.inf
    for tile in range(len(population.samples)):
        excess = costs[tile] - min_cost
        cost_gap = min(cost_gap, lane_min(select_if_less(-excess, 0, excess, math.inf)))
    cost_scale = cost_gap if cost_gap < math.inf else 1.0
    low = -10.0  # log₂(λ / cost_scale)
    if uses_absolute_cost:
        cost_scale = abs(min_cost) + 1e-100
        low = -40.0
    high = low + 60
    low_ess = 0.0  # the effective sample sizes at `low` and `high`
    high_ess = float(population.n_samples)
    for _ in range(0 if temperature else 9):
        middle = (low + high) / 2
        ess = _apply_softmin(population, min_cost, 2**-middle / cost_scale)
        if ess > target_ess:
            high = middle
            high_ess = ess
        else:
            low = middle
            low_ess = ess
    if not uses_absolute_cost:
        # Without this interpolation, λ would be proportional to `cost_gap`, and amplify its rounding error.
        high = low + (high - low) * (target_ess - low_ess) / (high_ess - low_ess)
    _apply_softmin(population, min_cost, 1 / temperature if temperature else 2**-high / cost_scale)


@kernel
def refit_distribution(population: Population, deviations: Array) -> None:
    """Set the mean to the weighted sample mean, and `deviations` to the RMS deviation from the old mean."""
    size = len(population.mean)
    sample_weights = view_tile(population.sample_weights, 0, 1)
    total = zeros(sample_weights)
    for tile in range(len(population.samples)):
        total += sample_weights[tile]
    if not lane_sum(total) > 0:
        return
    scale = 1 / lane_sum(total)
    samples = view_tile(population.samples, 0, size)
    for p in range(size):
        first_moment = second_moment = zeros(sample_weights)
        for tile in range(len(population.samples)):
            deviation = samples[tile, p] - population.mean[p]
            first_moment = fma(deviation, sample_weights[tile], first_moment)
            second_moment = fma(deviation * deviation, sample_weights[tile], second_moment)
        population.mean[p] += lane_sum(first_moment) * scale
        deviations[p] = math.sqrt(lane_sum(second_moment) * scale)
