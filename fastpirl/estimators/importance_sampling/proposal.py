"""The importance sampler's proposals: for each task, a Gaussian mixture adapted to the model."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...backend.lanes import LANES
from ...backend.launch import launch_kernel
from ...compiler.simulator import count_tiles
from ...core.arrays import Array, to_writable
from .mixture_kernels import (
    MixtureComponents,
    MixtureSamplingJob,
    accumulate_weighted_moments,
    compute_component_log_densities,
    draw_points,
    factorize_covariances,
)
from .whitening import WhiteningTransforms

N_COMPONENTS = 4
# Correlations are learned with this many leading axes of the whitened coordinates.
MAX_RANK = 32
DEFENSIVE_MIXTURE_WEIGHT = 0.1
MIN_MIXTURE_WEIGHT = 0.04
# The samples of a task are numbered from its index times this.
TASK_STRIDE = 2**40
# The effective sample size of an exact covariance: `factorize_covariances` truncates none of its rows.
EXACT_COVARIANCE_ESS = 1e100


class ProposalDraws(NamedTuple):
    """n draws for each of G tasks."""

    task_indices: Array  # (G,)
    points: Array  # (G, n, P)
    component_log_densities: Array  # (K + 1, G, n): ln(mixture weight × density)
    log_density: Array  # (G, n), of θ

    def compute_log_weights(self, columns: Array, eta: Array) -> Array:
        """ln(exp(−η·Φ)/density); −∞ where Φ is not finite."""
        with np.errstate(invalid="ignore", over="ignore"):
            log_weights = -np.einsum("gkj,j->gk", columns, eta) - self.log_density
        return np.where(np.abs(log_weights) < 1e100, log_weights, -np.inf)


def _compute_covariances(factors: Array, tails: Array) -> tuple[Array, Array]:
    """The covariances' first R columns, and their diagonals."""
    rank = factors.shape[-1]
    variances = np.einsum("...ij,...ij->...i", factors, factors)
    variances[..., rank:] += tails**2
    return factors @ factors[..., :rank, :].mT, variances


def _compute_cholesky_factors(
    columns: Array, variances: Array, ess: Array | float
) -> tuple[Array, Array]:
    """The inverse of `_compute_covariances`. It overwrites its arguments."""
    columns = to_writable(columns)
    variances = to_writable(variances)
    size, rank = columns.shape[-2:]
    counts = np.full(variances.shape[:-1], ess).ravel()
    factorize_covariances(columns.reshape(-1, size, rank), variances.reshape(-1, size), counts)
    return columns, np.array(variances[..., rank:])


def _build_initial_offsets(size: int) -> Array:
    """(K, P): the components start apart along the leading axes, so that they can find separate modes."""
    offsets = np.zeros((N_COMPONENTS, size))
    offsets[:, :2] = 0.6 * np.array([[1, 1], [-1, -1], [1, -1], [-1, 1]])[:, :size]
    return offsets


class MixtureProposals:
    """For each task, K fitted components and a wider defensive one that bounds the importance weights."""

    def __init__(
        self, transforms: WhiteningTransforms, components: MixtureComponents, threads: int | None
    ) -> None:
        self.transforms = transforms
        self.components = components
        self.threads = threads
        self.n_parameters, self.rank = components.factors.shape[2:]

    @classmethod
    def create_initial(
        cls, transforms: WhiteningTransforms, threads: int | None
    ) -> MixtureProposals:
        """At the mode and curvature of the quadratic costs."""
        count, size = transforms.centres.shape
        rank = min(transforms.centres.shape[1], MAX_RANK)
        components = MixtureComponents(
            np.full((count, N_COMPONENTS), 1 / N_COMPONENTS),
            np.tile(_build_initial_offsets(size), (count, 1, 1)),
            np.tile(np.eye(size, rank), (count, N_COMPONENTS, 1, 1)),
            np.ones((count, N_COMPONENTS, size - rank)),
        )
        return cls(transforms, components, threads)

    def replace_components(self, tasks: Array, replacements: MixtureComponents) -> MixtureProposals:
        components = MixtureComponents(*map(np.array, self.components))
        for array, replacement in zip(components, replacements, strict=True):
            array[tasks] = replacement
        return MixtureProposals(self.transforms, components, self.threads)

    def centre_on_gaussians(self, tasks: Array, thetas: Array, axes: Array) -> MixtureProposals:
        """A copy with the mixtures of `tasks` at the means `thetas`, with the covariance factors `axes`."""
        whitened_factors = self.transforms.inverse_axes[tasks] @ axes
        columns = whitened_factors @ whitened_factors[:, : self.rank].mT
        factors, tails = _compute_cholesky_factors(
            columns, (whitened_factors**2).sum(axis=2), EXACT_COVARIANCE_ESS
        )
        means = (
            self.transforms.whiten_thetas(tasks, thetas)[:, None]
            + _build_initial_offsets(self.rank) @ factors.mT
        )
        mixture_weights = np.full(N_COMPONENTS, 1 / N_COMPONENTS)
        return self.replace_components(
            tasks, MixtureComponents(mixture_weights, means, factors[:, None], tails[:, None])
        )

    @cached_property
    def _defensive_mixture(self) -> MixtureComponents:
        mixture_weights, means, factors, tails = self.components
        mean = np.einsum("tk,tki->ti", mixture_weights, means)
        offsets = means - mean[:, None]
        columns, variances = _compute_covariances(factors, tails)
        columns = np.einsum("tk,tkij->tij", mixture_weights, columns)
        columns += (offsets * mixture_weights[..., None]).mT @ offsets[..., : self.rank]
        factor, tail = _compute_cholesky_factors(
            columns,
            np.einsum("tk,tki->ti", mixture_weights, variances + offsets**2),
            EXACT_COVARIANCE_ESS,
        )
        inflation_factors = np.where(
            np.arange(self.n_parameters) < self.transforms.n_leading_axes,
            1.7,
            1 + 0.5 / np.sqrt(self.n_parameters),
        )
        defensive_component = (
            np.full(len(mean), DEFENSIVE_MIXTURE_WEIGHT),
            mean,
            factor * inflation_factors[: self.rank],
            tail * inflation_factors[self.rank :],
        )
        fitted = self.components._replace(shares=(1 - DEFENSIVE_MIXTURE_WEIGHT) * mixture_weights)
        return MixtureComponents(
            *(
                np.append(a, b[:, None], axis=1)
                for a, b in zip(fitted, defensive_component, strict=True)
            )
        )

    @cached_property
    def _log_normalizers(self) -> Array:
        """(T, K + 1): the components' log densities at their means."""
        diagonals = np.append(
            np.einsum("tkii->tki", self._defensive_mixture.factors[:, :, : self.rank]),
            self._defensive_mixture.tails,
            axis=2,
        )
        return np.asarray(
            -np.log(diagonals).sum(axis=2) - self.n_parameters / 2 * np.log(2 * np.pi)
        )

    def _build_dominant_factor(self, task: int) -> Array:
        """(P, P): the Cholesky factor of the component with the largest mixture weight."""
        k = self.components.shares[task].argmax()
        tail_columns = np.eye(self.n_parameters)[:, self.rank :] * self.components.tails[task, k]
        return np.hstack([self.components.factors[task, k], tail_columns])

    def compute_dominant_theta_factor(self, task: int) -> Array:
        """A factor of that component's covariance in θ."""
        return np.asarray(self.transforms.axes[task] @ self._build_dominant_factor(task))

    def _evaluate_points(
        self, tasks: Array, points: Array, mixture_weights: Array
    ) -> ProposalDraws:
        log_normalizers = self._log_normalizers[tasks] + np.log(np.maximum(mixture_weights, 1e-300))
        terms = np.empty((N_COMPONENTS + 1, *points.shape[:2]))
        count = len(tasks) * count_tiles(points.shape[1])
        work = 6.0 * self.n_parameters * (self.rank + 8)
        launch_kernel(
            compute_component_log_densities,
            (self._defensive_mixture, tasks, log_normalizers, points, terms),
            count,
            work,
            self.threads,
        )
        return ProposalDraws(
            tasks,
            points,
            terms,
            np.logaddexp.reduce(terms) - self.transforms.log_determinants[tasks, None],
        )

    def compute_log_densities(self, tasks: Array, thetas: Array) -> Array:
        """(n,): of `thetas` (n, P), each under the proposal of its entry in `tasks`."""
        points = self.transforms.whiten_thetas(tasks, thetas).reshape(
            len(thetas), 1, self.n_parameters
        )
        return self._evaluate_points(
            to_writable(tasks), points, self._defensive_mixture.shares[tasks]
        ).log_density[:, 0]

    def draw_samples(
        self, tasks: Array, seed: int, stream: int, first: int, count: int
    ) -> tuple[ProposalDraws, Array]:
        """Draws and their θ. Sampling is stratified by component, which lowers the variance."""
        component_offsets = np.zeros((len(tasks), N_COMPONENTS + 2), int)
        component_offsets[:, 1:] = np.round(
            self._defensive_mixture.shares[tasks].cumsum(axis=1) * count
        )
        points, thetas = (np.empty((len(tasks), count, self.n_parameters)) for _ in range(2))
        job = MixtureSamplingJob(
            tasks, component_offsets, tasks * TASK_STRIDE + first, seed, stream,
            self.transforms.centres, self.transforms.axes, points, thetas,
        )  # fmt: skip
        work = 0.01 * count * self.n_parameters * (self.n_parameters + 100)
        launch_kernel(
            draw_points,
            (self._defensive_mixture, job),
            len(tasks) * (N_COMPONENTS + 1),
            work,
            self.threads,
            kind=None,
        )
        return self._evaluate_points(tasks, points, np.diff(component_offsets) / count), thetas

    def compute_em_update(self, draws: ProposalDraws, log_weights: Array) -> MixtureComponents:
        """One weighted EM step for `draws.task_indices`, with the largest importance weights clipped."""
        previous = MixtureComponents(*(part[draws.task_indices] for part in self.components))
        count, n = log_weights.shape
        n_valid = np.isfinite(log_weights).sum(axis=1)
        ranks = n - 1 - (np.sqrt(n_valid) / 3).astype(int)
        clipped = np.minimum(log_weights, np.sort(log_weights)[np.arange(count), ranks, None])
        clipped[n_valid == 0] = 0
        log_responsibilities = draws.component_log_densities[:-1] + (
            clipped - np.logaddexp.reduce(draws.component_log_densities[:-1])
        )
        max_logs = log_responsibilities.max(axis=2)
        weights = np.zeros((N_COMPONENTS, count, count_tiles(n) * LANES))
        np.exp(log_responsibilities - max_logs[..., None], out=weights[..., :n])
        masses = weights.sum(axis=2)
        weights /= masses[..., None]
        sums = np.zeros((count, N_COMPONENTS, self.n_parameters, self.rank + 2))
        work = 0.1 * n * self.n_parameters * (self.rank + 8)
        launch_kernel(
            accumulate_weighted_moments,
            (draws.points, weights, previous.means, sums),
            count,
            work,
            self.threads,
        )
        shifts = sums[..., -1]
        ess = 1 / np.einsum("kgn,kgn->gk", weights, weights)
        # The previous component acts as a prior of a few draws, which regularises an estimate of low ESS.
        step_size = (ess / (ess + 5 + self.rank / 2) * (n_valid > 0)[:, None])[..., None]
        columns, variances = _compute_covariances(previous.factors, previous.tails)
        columns += step_size[..., None] * (
            sums[..., :-2] - shifts[..., None] * shifts[..., None, : self.rank] - columns
        )
        variances += step_size * (sums[..., -2] - shifts**2 - variances)
        log_masses = max_logs + np.log(masses)
        mixture_weights = np.maximum(
            np.exp(log_masses - np.logaddexp.reduce(log_masses)), MIN_MIXTURE_WEIGHT
        )
        return MixtureComponents(
            (mixture_weights / mixture_weights.sum(axis=0)).T,
            previous.means + step_size * shifts,
            *_compute_cholesky_factors(columns, variances, ess),
        )

    def relocate_components(self, tasks: Array, thetas: Array) -> MixtureProposals:
        """A copy with each task's lowest-weight component moved to its entry in `thetas`."""
        components = MixtureComponents(*(part[tasks] for part in self.components))
        for task, point, mixture_weights, means, factors, tails in zip(
            tasks, self.transforms.whiten_thetas(tasks, thetas), *components, strict=True
        ):
            min_index = mixture_weights.argmin()
            max_index = mixture_weights.argmax()
            factor = self._build_dominant_factor(task)
            # Move along the leading axes and those with large z-scores; the rest is sampling noise.
            z_scores = np.linalg.solve(factor, point - means[max_index])
            is_significant = (np.abs(z_scores) > 2.5) | (
                np.arange(self.n_parameters) < self.transforms.n_leading_axes
            )
            means[min_index] = means[max_index] + factor @ (z_scores * is_significant)
            factors[min_index] = factors[max_index]
            tails[min_index] = tails[max_index]
            mixture_weights[min_index] = 1 / N_COMPONENTS
            mixture_weights /= mixture_weights.sum()
        return self.replace_components(tasks, components)


def compute_adaptation_sample_count(n_parameters: int, n_tasks: int) -> int:
    """The samples for each task in a round that only adapts the proposals."""
    rank = min(n_parameters, MAX_RANK)
    target_count = max(512, int(np.clip(24_000 / n_tasks, 40 * rank, 120 * rank)))
    return min(target_count, max(256, 100_000 // n_tasks))
