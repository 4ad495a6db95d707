"""One round of importance sampling over all tasks, in bounded memory."""

from collections.abc import Iterator

import numpy as np

from ...core.arrays import Array
from ...diagnostics.standard_errors import DemoDerivatives
from ...model.features.gaussian_lookup import Accuracy
from ..inverse_problem import InverseProblem
from ..sample_cache import MAX_CACHED_ELEMENTS, cache_items
from ..sampled_likelihood import ELEMENTS_PER_BLOCK, SampleBlock, SampledLikelihood
from .mixture_kernels import MixtureComponents
from .proposal import MixtureProposals, ProposalDraws

# A demo gets a mixture component if, as a sample, it would have this fraction of its task's weight.
UNCOVERED_DEMO_THRESHOLD = 0.2


class ImportanceSample:
    """`sample_counts[t]` draws for each task t. Tasks with equal counts are drawn in batches."""

    def __init__(
        self,
        inverse: InverseProblem,
        proposals: MixtureProposals,
        sample_counts: Array,
        stream: int,
        n_columns: int,
        accuracy: Accuracy,
    ) -> None:
        self.inverse = inverse
        self.proposals = proposals
        self.sample_counts = sample_counts
        self.stream = stream
        self.n_columns = n_columns
        self.accuracy = accuracy
        n_parameters = inverse.problem.n_parameters
        total_samples = int(sample_counts.sum())
        self.block_size = max(
            ELEMENTS_PER_BLOCK // (n_parameters + n_columns), 120 * proposals.rank
        )
        self.demo_mean_columns = inverse.mean_columns[:, :n_columns]
        self._batches: list[Array] = []
        for size in np.unique(sample_counts):
            task_indices = np.flatnonzero(sample_counts == size)
            max_batch_size = max(1, self.block_size // size)
            self._batches += np.split(
                task_indices, range(max_batch_size, len(task_indices), max_batch_size)
            )
        self._is_caching_draws = (
            total_samples * (n_parameters + n_columns + 8) <= MAX_CACHED_ELEMENTS
        )
        self._first_blocks: dict[int, tuple[ProposalDraws, Array]] = {}
        self.likelihood = SampledLikelihood(
            inverse.demo_counts, cache_items(self._generate_blocks, total_samples * (n_columns + 1))
        )

    def _draw_block(self, tasks: Array, first: int) -> tuple[ProposalDraws, Array]:
        """A block of a batch's draws, and their columns minus the demos' mean."""
        count = min(self.block_size, int(self.sample_counts[tasks[0]]) - first)
        draws, thetas = self.proposals.draw_samples(
            tasks, self.inverse.seed, self.stream, first, count
        )
        columns = self.inverse.evaluate_batched_columns(tasks, thetas, self.accuracy)
        block = draws, columns[..., : self.n_columns] - self.demo_mean_columns[tasks, None]
        if first == 0 and self._is_caching_draws:
            self._first_blocks[tasks[0]] = block
        return block

    def _generate_blocks(self) -> Iterator[SampleBlock]:
        for tasks in self._batches:
            size = self.sample_counts[tasks[0]]
            for first in range(0, size, self.block_size):
                draws, rows = self._draw_block(tasks, first)
                yield SampleBlock.from_samples(
                    tasks.tolist(), list(rows), list(-draws.log_density - np.log(size))
                )

    def compute_log_intensities(self, tasks: Array, thetas: Array) -> Array:
        """ln(sample count × proposal density), at each θ in its task."""
        return self.proposals.compute_log_densities(tasks, thetas) + np.log(
            self.sample_counts[tasks]
        )

    def compute_weight_fractions(
        self, tasks: Array, thetas: Array, columns: Array, eta: Array
    ) -> Array:
        """The fraction of its task's importance weight that each path would have as an extra sample."""
        log_odds = np.einsum(
            "nj,j->n", columns[:, : self.n_columns] - self.demo_mean_columns[tasks], eta
        )
        log_odds += (
            self.compute_log_intensities(tasks, thetas)
            + self.likelihood.compute_moments(eta).log_mass[tasks]
        )
        return np.exp(-np.logaddexp(0, log_odds))

    def compute_uncovered_fraction(self, eta: Array) -> float:
        """The fraction of demos in regions of high model density that the samples do not cover."""
        return float(self.compute_weight_fractions(*self.inverse.stacked_demos, eta).mean())

    def compute_demo_derivatives(self, eta: Array) -> DemoDerivatives:
        moments = self.likelihood.compute_moments(eta)
        demos = self.inverse.stacked_demos
        scores = (
            demos.columns[:, : self.n_columns]
            - (self.demo_mean_columns + moments.means)[demos.task_indices]
        )
        return self.inverse.build_demo_derivatives(scores, moments.covariances)

    def refit_proposals(self, eta: Array) -> MixtureProposals:
        updates = []
        for tasks in self._batches:
            draws, rows = self._first_blocks.get(tasks[0]) or self._draw_block(tasks, 0)
            updates.append(
                self.proposals.compute_em_update(draws, draws.compute_log_weights(rows, eta))
            )
        components = MixtureComponents(*map(np.concatenate, zip(*updates, strict=True)))
        return self.proposals.replace_components(np.concatenate(self._batches), components)

    def find_uncovered_demos(self, eta: Array) -> tuple[Array, Array]:
        """The tasks with an uncovered demo, and the θ of the least covered demo in each."""
        demos = self.inverse.stacked_demos
        fractions = self.compute_weight_fractions(*demos, eta)
        uncovered_indices = np.argsort(-fractions, kind="stable")[
            : (fractions > UNCOVERED_DEMO_THRESHOLD).sum()
        ]
        tasks, first_indices = np.unique(demos.task_indices[uncovered_indices], return_index=True)
        return tasks, demos.thetas[uncovered_indices[first_indices]]
