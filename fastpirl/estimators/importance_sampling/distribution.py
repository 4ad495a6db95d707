"""The learned model as a distribution over paths: its partition function, and draws from it."""

import warnings

import numpy as np

from ...core.arrays import Array
from ...model.problem import Problem
from ...solvers.lbfgs import run_multistart_lbfgs
from ...solvers.noise import draw_normals
from ...solvers.whitened_cost import WhitenedCost
from ..gaussian import apply_affine_transform, compute_base_gaussian
from ..sampled_likelihood import compute_weighted_moments
from .mode_covariance import compute_refined_laplace_factor
from .proposal import (
    MixtureProposals,
    ProposalDraws,
    compute_adaptation_sample_count,
)
from .whitening import WhiteningTransforms

MAX_ROUNDS = 400
FINAL_ADAPTATION_ROUNDS = 4
N_STARTS = 64
MAX_BLOCK_SIZE = 20_000
CANDIDATES_PER_DRAW = 20
MIN_BLOCK_SIZE = 4000
SINGLE_TASK_INDEX = np.zeros(1, int)


def _compute_ess(log_weights: Array) -> float:
    return float(
        compute_weighted_moments(np.zeros((log_weights.size, 1)), log_weights.ravel()).ess[0]
    )


class PathDistribution:
    """p(θ) ∝ exp(−η·Φ(θ)) for one task. Unless it is Gaussian, a proposal is tempered towards it.

    `reference` is the η at which the tempering starts; it has weight on quadratic costs only.
    """

    def __init__(
        self, problem: Problem, eta: Array, reference: Array, seed: int, threads: int | None
    ) -> None:
        self.problem = problem
        self.eta = eta
        self.seed = seed
        self.threads = threads
        self.is_gaussian = bool(problem.quadratic.is_exact[eta != 0].all())
        if not self.is_gaussian:
            self.proposal = MixtureProposals.create_initial(
                WhiteningTransforms([problem], reference), threads
            )
            self._try_best_mode(self._temper_proposal(reference))

    def _temper_proposal(self, reference: Array) -> float:
        """Adapt the proposal while tempering from `reference` to η; return the last estimate of ln Z."""
        eta = self.eta
        count = compute_adaptation_sample_count(self.problem.n_parameters, 1)
        progress = 0.0
        stable_rounds = 0
        for stream in range(1, MAX_ROUNDS):
            draws, _, columns = self._sample_proposal(stream, 0, count)
            log_weights = draws.compute_log_weights(
                columns, reference + progress * (eta - reference)
            )
            min_ess = 0.5 * _compute_ess(log_weights)
            for step in (1 - progress) * 0.7 ** np.arange(60):
                next_log_weights = draws.compute_log_weights(
                    columns, reference + (progress + step) * (eta - reference)
                )
                if _compute_ess(next_log_weights) >= min_ess:
                    break
            if min_ess < 0.015 * count:
                next_log_weights = log_weights
                step = 0.0
            self.proposal = self.proposal.replace_components(
                SINGLE_TASK_INDEX, self.proposal.compute_em_update(draws, next_log_weights)
            )
            progress += step
            if (stable_rounds := stable_rounds + (progress > 1 - 1e-12)) == FINAL_ADAPTATION_ROUNDS:
                break
        return float(
            np.logaddexp.reduce(draws.compute_log_weights(columns, eta)[0]) - np.log(count)
        )

    def _try_best_mode(self, log_mass: float) -> None:
        """Tempering can miss a narrow mode. Move the proposal to the global minimum if it has more mass."""
        whitened = WhitenedCost(self.problem, self.eta, self.threads)
        tempered_proposal = self.proposal
        minimum = run_multistart_lbfgs(
            whitened, whitened.sample_starts(self.seed, MAX_ROUNDS, N_STARTS)
        )
        if minimum.cost == np.inf:
            return
        theta = whitened.to_thetas(minimum.point)
        log_density = tempered_proposal.compute_log_densities(SINGLE_TASK_INDEX, theta[None])[0]
        if -minimum.cost - log_density > log_mass + np.log(MAX_BLOCK_SIZE / 100):
            self.proposal = tempered_proposal.centre_on_gaussians(
                SINGLE_TASK_INDEX,
                theta[None],
                compute_refined_laplace_factor(whitened, theta)[None],
            )
            if self._temper_proposal(self.eta) < log_mass + 1:
                self.proposal = tempered_proposal

    def _sample_proposal(
        self, stream: int, first: int, count: int
    ) -> tuple[ProposalDraws, Array, Array]:
        draws, (thetas,) = self.proposal.draw_samples(
            SINGLE_TASK_INDEX, self.seed, stream, first, count
        )
        return draws, thetas, self.problem.simulator.compute_columns(thetas, self.threads)[None]

    def _draw_weighted_block(self, index: int, size: int = MAX_BLOCK_SIZE) -> tuple[Array, Array]:
        draws, thetas, columns = self._sample_proposal(0, index * size, size)
        log_weights = draws.compute_log_weights(columns, self.eta)[0]
        if not np.isfinite(log_weights).any():
            raise ValueError(
                f"no path has a usable cost: {self.problem.describe_invalid_cost(thetas[0])}"
            )
        if index == 0 and (ess := _compute_ess(log_weights)) < 0.005 * size:
            warnings.warn(
                f"importance sampling is unreliable: the effective sample size is {ess:.0f} of {size}",
                stacklevel=4,
            )
        return thetas, log_weights

    def compute_log_partition(self) -> float:
        if not self.is_gaussian:
            return float(
                np.logaddexp.reduce(self._draw_weighted_block(0)[1]) - np.log(MAX_BLOCK_SIZE)
            )
        mean, factor = compute_base_gaussian(self.problem, self.eta)
        min_cost = self.problem.simulator.compute_costs(mean[None], self.eta)[0]
        return float(len(mean) / 2 * np.log(2 * np.pi) + np.linalg.slogdet(factor)[1] - min_cost)

    def draw_thetas(self, count: int) -> Array:
        """(count, P), by sampling importance resampling with enough candidates that duplicates are rare."""
        if self.is_gaussian:
            mean, factor = compute_base_gaussian(self.problem, self.eta)
            return apply_affine_transform(
                draw_normals(self.seed, 0, count, len(mean)), factor, mean
            )
        rng = np.random.default_rng(self.seed)
        index = 0
        blocks: list[Array] = []
        block_size = int(np.clip(2 * CANDIDATES_PER_DRAW * count, MIN_BLOCK_SIZE, MAX_BLOCK_SIZE))
        while (n_remaining := count - sum(map(len, blocks))) > 0:
            thetas, log_weights = self._draw_weighted_block(index, block_size)
            n_draws = min(n_remaining, max(1, int(_compute_ess(log_weights) / CANDIDATES_PER_DRAW)))
            weights = np.exp(log_weights - log_weights.max())
            blocks.append(thetas[rng.choice(block_size, n_draws, p=weights / weights.sum())])
            index += 1
        return np.concatenate(blocks)
