"""Noise-free rollouts of many parameter vectors, given or drawn from a Gaussian."""

from typing import NamedTuple

import numpy as np

from ..backend.jit import kernel, stage
from ..backend.lanes import LANES, fma, keep_alive, zeros
from ..backend.parallel import Threads, try_run_parallel
from ..backend.tiles import Tile, get_tile_pointer
from ..core.arrays import Array
from .noise import fill_normals, write_rows
from .workspace import Model, build_noise_free_workspace, compute_workspace_size, simulate_tile


class Batch(NamedTuple):
    """Inputs and outputs for K samples. An output with no rows is not written."""

    thetas: Array  # (K, P): read if `mean` is empty, else an output
    columns: Array  # (K, F + 1)
    traces: Array  # (K, steps, rows): the leading steps and rows of each trace
    mean: Array  # (P,)
    factor: Array  # (P, P) lower triangular, or (P, 1) for a diagonal one
    seed: int
    stream: int
    first_sample: int


@stage
def read_rows(rows: Array, first: int, tile: Tile) -> None:
    """Copy `rows` from `first` on into a tile, repeating the last row as padding."""
    values = get_tile_pointer(tile, 0)
    for lane in range(LANES):
        row = min(first + lane, len(rows) - 1)
        for i in range(rows.shape[1]):
            values[i * LANES + lane] = rows[row, i]


@stage
def apply_covariance_factor(mean: Array, factor: Array, normals: Tile, out: Tile) -> None:
    """out = mean + factor @ normals."""
    for i in range(len(mean)):
        value = zeros(out) + mean[i]
        if factor.shape[1] == 1:
            value = fma(factor[i, 0], normals[i], value)
        else:
            for j in range(i + 1):
                value = fma(factor[i, j], normals[j], value)
        out[i] = value


@stage
def write_traces(trace: Tile, out: Array, first: int, count: int) -> None:
    for lane in range(min(count, len(out) - first)):
        for t in range(out.shape[1]):
            values = get_tile_pointer(trace, (t, 0))
            for row in range(out.shape[2]):
                out[first + lane, t, row] = values[row * LANES + lane]


@kernel
def evaluate_batch(
    model: Model, batch: Batch, first_row: int, last_row: int, threads: Threads
) -> None:
    if try_run_parallel(threads, (model, batch), first_row, last_row, ()):
        return
    memory = np.empty(compute_workspace_size(model))
    zero_weights = np.zeros(model.n_columns)
    for first in range(first_row, last_row, LANES):
        work = build_noise_free_workspace(model, memory, zero_weights, min(LANES, last_row - first))
        if len(batch.mean):
            sample = batch.first_sample + first
            fill_normals(work.scratch, len(batch.mean), batch.seed, batch.stream, sample)
            apply_covariance_factor(batch.mean, batch.factor, work.scratch, work.theta)
            write_rows(work.theta, batch.thetas[:last_row], first)
        else:
            read_rows(batch.thetas[:last_row], first, work.theta)
        simulate_tile(model, work)
        write_rows(work.totals, batch.columns[:last_row], first)
        write_traces(work.trace, batch.traces, first, work.n_lanes)
    keep_alive(memory)
    keep_alive(zero_weights)


@kernel
def evaluate_position_costs(model: Model, points: Array, columns: Array) -> None:
    """The cost columns of a constant path at each of `points`, for a model with only cost stages."""
    memory = np.empty(compute_workspace_size(model))
    zero_weights = np.zeros(model.n_columns)
    for first in range(0, len(points), LANES):
        work = build_noise_free_workspace(
            model, memory, zero_weights, min(LANES, len(points) - first)
        )
        read_rows(points, first, work.trace)
        for t in range(model.n_steps):
            for i in range(points.shape[1]):
                work.trace[t + 1, i] = work.trace[0, i]
        simulate_tile(model, work)
        write_rows(work.totals, columns, first)
    keep_alive(memory)
    keep_alive(zero_weights)


class SceneBatch(NamedTuple):
    """K samples for each of n models that differ only in their stages and time steps."""

    stages: Array  # the models' address tables, concatenated
    stage_offsets: Array  # (n + 1,) in `stages`
    time_steps: Array  # (n,)
    thetas: Array  # (n, K, P)
    columns: Array  # (n, K, F + 1)
    traces: Array  # (n, K or 0, steps, rows)


@kernel
def evaluate_scenes(
    model: Model, scenes: SceneBatch, first: int, last: int, threads: Threads
) -> None:
    """Evaluate the tiles from `first` to `last`, which are numbered consecutively across all scenes."""
    if try_run_parallel(threads, (model, scenes), first, last, ()):
        return
    memory = np.empty(compute_workspace_size(model))
    zero_weights = np.zeros(model.n_columns)
    n_samples = scenes.thetas.shape[1]
    for tile in range(first, last):
        k, row = divmod(tile, -(-n_samples // LANES))
        stages = scenes.stages[scenes.stage_offsets[k] : scenes.stage_offsets[k + 1]]
        scene = Model(
            model.n_steps, model.n_total, scenes.time_steps[k], model.n_columns, model.n_channels,
            model.n_basis, model.n_rows, model.n_scratch_rows, model.origin, stages,
        )  # fmt: skip
        work = build_noise_free_workspace(
            scene, memory, zero_weights, min(LANES, n_samples - row * LANES)
        )
        read_rows(scenes.thetas[k], row * LANES, work.theta)
        simulate_tile(scene, work)
        write_rows(work.totals, scenes.columns[k], row * LANES)
        write_traces(work.trace, scenes.traces[k], row * LANES, work.n_lanes)
    keep_alive(memory)
    keep_alive(zero_weights)
