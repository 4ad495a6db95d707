"""Rollouts of many problems of one shape, in one launch."""

from collections.abc import Sequence

import numpy as np

from ..backend.lanes import LANES
from ..backend.launch import launch_kernel
from ..core.arrays import Array, to_writable
from ..kernels.batch import SceneBatch, evaluate_scenes
from .simulator import Simulator, count_tiles


def evaluate_scene_batch(
    simulators: Sequence[Simulator], thetas: Array, threads: int | None, return_paths: bool = False
) -> tuple[Array, Array]:
    """The columns (n, K, F + 1) of `thetas` (n, K, P) in n scenes, and the paths if `return_paths`."""
    first = simulators[0]
    n_scenes, n_samples = thetas.shape[:2]
    columns = np.empty((n_scenes, n_samples, first.model.n_columns))
    paths = np.empty(
        (n_scenes, n_samples * return_paths, first.model.n_steps + 1, len(first.origin))
    )
    if any(
        s.builder.external_features
        or s.model[:2] != first.model[:2]
        or s.code.cache_keys != first.code.cache_keys
        for s in simulators
    ):
        for k, simulator in enumerate(simulators):
            columns[k] = simulator.compute_columns(thetas[k], threads)
            if return_paths:
                paths[k] = simulator.compute_paths(thetas[k], threads)
        return columns, paths
    tables = [simulator.model.stages for simulator in simulators]
    time_steps = np.array([simulator.model.dt for simulator in simulators])
    job = SceneBatch(
        np.concatenate(tables),
        np.cumsum([0, *map(len, tables)]),
        time_steps,
        to_writable(thetas),
        columns,
        paths,
    )
    model = first.model._replace(
        n_scratch_rows=max(simulator.model.n_scratch_rows for simulator in simulators)
    )
    with first.attribute_user_errors():
        launch_kernel(
            evaluate_scenes,
            (model, job),
            n_scenes * count_tiles(n_samples),
            first.work_per_rollout * min(n_samples, LANES),
            threads,
        )
    paths += np.array([simulator.origin for simulator in simulators])[:, None, None]
    return columns, paths
