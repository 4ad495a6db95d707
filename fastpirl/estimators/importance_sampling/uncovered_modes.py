"""Modes that the proposals do not cover, found by forward solves and included by a variational bound.

The proposals stay near the modes that they have found. With many features, a step in η can create a
deeper mode elsewhere. For any distribution q, ln Z ≥ entropy(q) − η·E_q[Φ]. So a Gaussian q in such a
mode acts as one more sample, and the bound holds at every η.
"""

from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from ...solvers.lbfgs import run_multistart_lbfgs
from ...solvers.noise import derive_seed, draw_normals
from ...solvers.whitened_cost import WhitenedCost
from ..gaussian import apply_affine_transform
from ..sampled_likelihood import SampleBlock
from .importance_sample import ImportanceSample
from .mode_covariance import compute_laplace_factor

N_PROBES = 4
# Starts of one search over all tasks, and the minimum for each task.
TOTAL_STARTS = 64
MIN_STARTS_PER_TASK = 8
FIRST_STREAM = 2**31 + 1


class UncoveredModes(NamedTuple):
    """R Gaussians, each in a mode of one task's cost."""

    tasks: Array  # (R,)
    rows: Array  # (R, n_columns): the mean Φ, minus that of the task's demos
    entropies: Array  # (R,)
    probes: Array  # (R, N_PROBES, P): typical draws, in antithetic pairs

    @classmethod
    def create_empty(cls, n_columns: int, n_parameters: int) -> "UncoveredModes":
        return cls(
            np.zeros(0, int),
            np.zeros((0, n_columns)),
            np.zeros(0),
            np.zeros((0, N_PROBES, n_parameters)),
        )

    def select_subset(self, mask: Array) -> "UncoveredModes":
        return UncoveredModes(*(field[mask] for field in self))

    def build_sample_blocks(self, sample: ImportanceSample) -> list[SampleBlock]:
        """As samples, each weighted by the fraction of its mode that `sample` does not cover."""
        if not len(self.tasks):
            return []
        tasks = np.repeat(self.tasks, N_PROBES)
        probes = np.concatenate(self.probes)
        log_expected_counts = (
            sample.compute_log_intensities(tasks, probes).reshape(-1, N_PROBES)
            + self.entropies[:, None]
        )
        log_uncovered_fractions = np.logaddexp.reduce(
            -np.logaddexp(0, log_expected_counts), axis=1
        ) - np.log(N_PROBES)
        masks_by_task = {task: self.tasks == task for task in np.unique(self.tasks).tolist()}
        rows, log_weights = (
            [x[mask] for mask in masks_by_task.values()]
            for x in (self.rows, self.entropies + log_uncovered_fractions)
        )
        return [SampleBlock.from_samples(list(masks_by_task), rows, log_weights)]

    def compute_max_log_mass_ratio(self, sample: ImportanceSample, eta: Array) -> float:
        """The maximum over the modes of ln(its mass / its task's sampled mass)."""
        log_masses = self.entropies - np.einsum("rj,j->r", self.rows, eta)
        log_ratios = log_masses - sample.likelihood.compute_moments(eta).log_mass[self.tasks]
        return float(log_ratios.max(initial=-np.inf))


def search_uncovered_modes(
    modes: UncoveredModes, sample: ImportanceSample, eta: Array, search_index: int
) -> UncoveredModes:
    """`modes`, plus each pilot task's lowest-cost mode under η if `sample` does not cover it."""
    inverse = sample.inverse
    weights = np.append(eta, 1)[: inverse.n_weights + 1]
    n_starts = max(TOTAL_STARTS // len(inverse.pilot_task_indices), MIN_STARTS_PER_TASK)
    for index in inverse.pilot_task_indices:
        task = inverse.tasks[index]
        seed = derive_seed(inverse.seed, index)
        whitened = WhitenedCost(task.problem, weights, inverse.threads)
        mode_starts = whitened.from_thetas(modes.probes[modes.tasks == index].mean(axis=1))
        random_starts = whitened.sample_starts(seed, FIRST_STREAM + search_index, n_starts)
        minimum = run_multistart_lbfgs(
            whitened, np.vstack([random_starts, mode_starts[-n_starts:]])
        )
        theta = whitened.to_thetas(minimum.point)
        if np.isfinite(minimum.cost):
            columns = inverse.evaluate_columns(task, theta[None])
            if (
                sample.compute_weight_fractions(np.array([index]), theta[None], columns, eta)[0]
                * len(task.thetas)
                > 0.01
            ):
                modes = _append_mode(modes, sample, index, whitened, theta)
        inverse.n_rollouts += whitened.n_rollouts
    return modes


def _append_mode(
    modes: UncoveredModes,
    sample: ImportanceSample,
    index: int,
    whitened: WhitenedCost,
    theta: Array,
) -> UncoveredModes:
    inverse = sample.inverse
    n_parameters = len(theta)
    factor = compute_laplace_factor(
        whitened, theta, sample.proposals.compute_dominant_theta_factor(index)
    )
    # Antithetic pairs along orthogonal directions give the exact mean of a cubic.
    directions = np.linalg.qr(draw_normals(inverse.seed, FIRST_STREAM, n_parameters, n_parameters))[
        0
    ] * np.sqrt(n_parameters)
    thetas = apply_affine_transform(
        np.stack([directions, -directions], axis=1).reshape(-1, n_parameters), factor, theta
    )
    row = inverse.evaluate_columns(inverse.tasks[index], thetas).mean(axis=0)[: sample.n_columns]
    if not (np.abs(row) < 1e100).all():
        return modes
    entropy = np.linalg.slogdet(factor)[1] + n_parameters / 2 * np.log(2 * np.pi * np.e)
    new_mode = (
        index,
        row - sample.demo_mean_columns[index],
        entropy,
        np.resize(thetas, (N_PROBES, n_parameters)),
    )
    # A mode that is found again must not count twice.
    z_scores = np.linalg.solve(factor, (modes.probes.mean(axis=1) - theta).T)
    other_modes = modes.select_subset((modes.tasks != index) | ((z_scores**2).sum(axis=0) > 9))
    return UncoveredModes(
        *(
            np.append(array, [entry], axis=0)
            for array, entry in zip(other_modes, new_mode, strict=True)
        )
    )
