"""One iteration of per-step PI²: noisy rollouts, eq. 6's cost-to-go and eq. 7's weighted mean.

A *record* holds a tile's rollouts as (N, U + 1, LANES): each step's noise ξ, then its cost-to-go.
An *accumulator* sums records as (N, U + 2): Σ wξ, Σ w, and the minimum cost, which w is relative to.
Accumulators merge in a fixed order, so any number of samples takes one pass and constant memory.
"""

import math
from typing import NamedTuple

import numpy as np

from ..backend.elementary_functions import LOG2_E
from ..backend.jit import kernel, stage
from ..backend.lanes import (
    LANES,
    add_exp2,
    fma,
    keep_alive,
    lane_min,
    lane_sum,
    select_if_less,
    zeros,
)
from ..backend.parallel import Threads, try_run_parallel
from ..backend.tiles import Tile, view_aligned_tile, view_tile
from ..core.arrays import Array
from .batch import write_traces
from .noise import fill_normals
from .path_cost import compute_cost_to_go
from .workspace import (
    Model,
    Workspace,
    build_noise_free_workspace,
    build_workspace,
    compute_workspace_size,
    simulate_tile,
)


class ExplorationJob(NamedTuple):
    """Rollouts around `theta`, with ξ at step t = scale × gain[t] × mixing @ normals[draw_indices[t]]."""

    theta: Array  # (P,)
    weights: Array  # (F + 1,)
    draw_indices: Array  # (N,), never decreasing
    gain: Array  # (N,)
    mixing: Array  # (U, U) lower triangular
    is_mixed: bool  # whether `mixing` has off-diagonal entries
    scale: float
    own_control: bool  # whether a step's cost-to-go includes its own control cost
    seed: int
    stream: int
    first_sample: int
    n_samples: int  # those from this index on get no weight
    records: Array  # (tiles, N, U + 1, LANES) to fill, or empty to use `accumulators`
    traces: Array  # (samples, steps, rows) to fill, or empty
    item_size: int  # the samples per record or accumulator
    inverse_temperature: Array  # (N,): 1/λ
    accumulators: Array  # (items, N, U + 2)
    invalid_counts: Array  # (items,): samples whose cost was not finite


@stage
def _draw_noise(
    model: Model, job: ExplorationJob, work: Workspace, sample: int, record: Tile
) -> None:
    n = model.n_channels
    fill_normals(work.scratch, (job.draw_indices[-1] + 1) * n, job.seed, job.stream, sample)
    for t in range(model.n_steps):
        for c in range(n):
            value = zeros(work.scratch)
            for d in range(0 if job.is_mixed else c, c + 1):
                value = fma(job.mixing[c, d], work.scratch[job.draw_indices[t], d], value)
            record[t, c] = value * (job.scale * job.gain[t])


@stage
def _clear_accumulator(sums: Tile, accumulator: Array) -> None:
    n_steps = accumulator.shape[0]
    n = accumulator.shape[1] - 2
    for t in range(n_steps):
        accumulator[t, n + 1] = math.inf
        for c in range(n + 1):
            sums[t, c] = 0


@stage
def _accumulate_record(
    record: Tile, inverse_temperature: Array, sums: Tile, accumulator: Array
) -> None:
    """Add a tile to the sums over P(τᵢ) ∝ exp(−S(τᵢ)/λ), rescaled when the minimum S decreases."""
    n = accumulator.shape[1] - 2
    for t in range(len(accumulator)):
        cost = record[t, n]
        min_cost = accumulator[t, n + 1]
        tile_min_cost = lane_min(cost)
        if tile_min_cost < min_cost:
            if min_cost < math.inf:
                rescale_factor = math.exp((tile_min_cost - min_cost) * inverse_temperature[t])
                for c in range(n + 1):
                    sums[t, c] *= rescale_factor
            accumulator[t, n + 1] = min_cost = tile_min_cost
        weight = add_exp2(zeros(cost), (cost - min_cost) * (-LOG2_E * inverse_temperature[t]))
        weight = select_if_less(cost, math.inf, weight, 0)
        sums[t, n] += weight
        for c in range(n):
            sums[t, c] = fma(weight, record[t, c], sums[t, c])


@stage
def _sum_lanes(sums: Tile, accumulator: Array) -> None:
    for t in range(len(accumulator)):
        for c in range(accumulator.shape[1] - 1):
            accumulator[t, c] = lane_sum(sums[t, c])


@kernel
def run_noisy_rollouts(
    model: Model, job: ExplorationJob, first: int, last: int, threads: Threads
) -> None:
    """Fill a range of the records or, if there are none, of the accumulators."""
    if try_run_parallel(threads, (model, job), first, last, ()):
        return
    width = model.n_channels + 1
    size = model.n_steps * width
    memory = np.empty(compute_workspace_size(model))
    record_memory = np.empty((2 * size + 1) * LANES)
    theta = build_noise_free_workspace(model, memory, job.weights, 0).theta
    sums = view_aligned_tile(record_memory, size, width)
    for i in range(len(job.theta)):
        theta[i] = job.theta[i]
    is_streaming = len(job.records) == 0
    for item in range(first, last):
        if is_streaming:
            record = view_aligned_tile(record_memory, 0, width)
            _clear_accumulator(sums, job.accumulators[item])
        else:
            record = view_tile(job.records, item * size, width)
        job.invalid_counts[item] = 0
        begin = job.first_sample + item * job.item_size
        end = min(begin + job.item_size, job.n_samples)
        for sample in range(begin, end, LANES):
            count = min(LANES, end - sample)
            work = build_workspace(
                model, memory, job.weights, count, record, model.n_steps, job.weights
            )
            _draw_noise(model, job, work, sample, record)
            simulate_tile(model, work)
            write_traces(work.trace, job.traces, sample, count)
            job.invalid_counts[item] += compute_cost_to_go(work, job.own_control, record)
            if is_streaming:
                _accumulate_record(record, job.inverse_temperature, sums, job.accumulators[item])
        if is_streaming:
            _sum_lanes(sums, job.accumulators[item])
    keep_alive(memory)
    keep_alive(record_memory)


@kernel
def accumulate_records(
    records: Array,
    temperature: float,
    inverse_temperature: Array,
    accumulator: Array,
    first: int,
    last: int,
    threads: Threads,
) -> None:
    """Set 1/λ and accumulate `records` for a range of steps. `temperature=0` sets 1/λ = 10/(max − min)."""
    if try_run_parallel(
        threads, (records, temperature, inverse_temperature, accumulator), first, last, ()
    ):
        return
    n_tiles, n_steps, width = records.shape[:3]
    memory = np.empty(((last - first) * width + 1) * LANES)
    sums = view_aligned_tile(memory, 0, width)
    accumulator_slice = accumulator[first:last]
    for t in range(first, last):
        min_cost = math.inf
        max_cost = -math.inf
        for tile in range(n_tiles):
            cost = view_tile(records, tile * n_steps * width, width)[t, width - 1]
            min_cost = min(min_cost, lane_min(cost))
            max_cost = max(max_cost, -lane_min(select_if_less(cost, math.inf, -cost, math.inf)))
        # Costs that differ by rounding alone carry no information, and must not move θ.
        is_informative = max_cost - min_cost > 1e-14 * abs(max_cost)
        inverse_temperature[t] = 1 / temperature if temperature else 10 / (max_cost - min_cost)
        inverse_temperature[t] = inverse_temperature[t] if is_informative else 0.0
    _clear_accumulator(sums, accumulator_slice)
    for tile in range(n_tiles):
        _accumulate_record(
            view_tile(records, (tile * n_steps + first) * width, width),
            inverse_temperature[first:],
            sums,
            accumulator_slice,
        )
    _sum_lanes(sums, accumulator_slice)
    keep_alive(memory)


@kernel
def merge_accumulators(accumulators: Array, inverse_temperature: Array, total: Array) -> None:
    n = total.shape[1] - 2
    for k in range(len(accumulators)):
        for t in range(len(total)):
            total_min_cost = total[t, n + 1]
            other_min_cost = accumulators[k, t, n + 1]
            if other_min_cost == math.inf:
                continue
            min_cost = min(total_min_cost, other_min_cost)
            total_factor = (
                math.exp((min_cost - total_min_cost) * inverse_temperature[t])
                if total_min_cost < math.inf
                else 0.0
            )
            other_factor = math.exp((min_cost - other_min_cost) * inverse_temperature[t])
            for c in range(n + 1):
                total[t, c] = total_factor * total[t, c] + other_factor * accumulators[k, t, c]
            total[t, n + 1] = min_cost


@kernel
def apply_pi2_update(
    theta: Array,
    accumulator: Array,
    inverse_temperature: Array,
    projection: Array,
    equalize_temperature: bool,
    out: Array,
) -> None:
    """Eq. 7: δθᵢ = Σₖ P(τᵢₖ) Mᵢ εᵢₖ, averaged over the steps i and added to θ.

    `accumulator` holds Σₖ P ξ, where ξ = gᵀε. `projection` (N, B) is R⁻¹g/(gᵀR⁻¹g) times each step's
    weight in the time average. `equalize_temperature` multiplies step i's mean by λᵢ/λ₀.
    """
    n = accumulator.shape[1] - 2
    n_basis = projection.shape[1]
    for i in range(len(theta)):
        out[i] = theta[i]
    for t in range(len(accumulator)):
        if inverse_temperature[t] > 0:
            for c in range(n):
                mean = (
                    accumulator[t, c]
                    / accumulator[t, n]
                    * (
                        inverse_temperature[0] / inverse_temperature[t]
                        if equalize_temperature
                        else 1.0
                    )
                )
                for b in range(n_basis):
                    out[c * n_basis + b] += projection[t, b] * mean
