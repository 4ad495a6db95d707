"""The set Ω of sampled paths, grown by forward solves under the current cost."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np

from ..core.arrays import Array
from ..core.iteration import iterate_method, run_to_completion
from ..solvers.multistart import Multistart
from ..solvers.noise import derive_seed
from ..solvers.pi2 import PI2
from ..solvers.sampling import Sampler, Sampling
from ..solvers.solution import ForwardProblem
from .base_fit import BaseFit
from .inverse_problem import InverseProblem
from .sample_cache import cache_items

SOLVERS = ("multistart", "pi2")
# The `noise`, as a fraction of `noise_scale`, and the `average` of successive PI² solves.
PI2_SCHEDULE = ((1.0, "activation"), (0.2, "plain"), (0.05, "plain"))


MAX_ACTIVE_SAMPLES = 4096


def _compute_costs(columns: Array, column_weights: Array) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        costs = np.einsum("...j,j->...", columns, column_weights)
    return np.where(np.isfinite(costs), costs, np.inf)


class CandidateSet:
    """The same number of paths for every task: random ones, then one for each forward solve.

    `columns` (tasks, K, F + 1) holds the active (lowest-cost) random paths, then the added optima.
    """

    def __init__(
        self, inverse: InverseProblem, n_samples: int, solver: str, last: BaseFit | None
    ) -> None:
        state = last and last.state
        self.inverse = inverse
        self.solver = solver
        self.n_samples = n_samples
        n_tasks = len(inverse.tasks)
        n_columns = inverse.n_weights + 1
        self.samplers = [
            Sampler(task.problem, Sampling(n_samples=n_samples), inverse.seed)
            for task in inverse.tasks
        ]
        self._cached_blocks = cache_items(self._generate_blocks, n_tasks * n_samples * n_columns)
        state_widths = {"thetas": inverse.problem.n_parameters, "columns": n_columns}
        self.state = {
            key: state[key] if state else np.zeros((n_tasks, 0, size))
            for key, size in state_widths.items()
        }
        inverse.n_rollouts = last.n_rollouts if last else inverse.n_rollouts + n_tasks * n_samples
        self.select_active_samples(state["focus"] if state else np.eye(n_columns)[-1])

    def _generate_blocks(self) -> Iterator[tuple[int, Array]]:
        """Yield (task index, block of columns) for the random paths."""
        for index, sampler in enumerate(self.samplers):
            for first, count in sampler.iterate_block_ranges(0):
                block = sampler.sample_block(
                    index * self.n_samples + first, count, self.inverse.threads
                )
                yield index, np.column_stack([block["features"], block["known_costs"]])

    def select_active_samples(self, column_weights: Array) -> None:
        """Keep each task's `MAX_ACTIVE_SAMPLES` lowest-cost random paths; the rest have negligible weight."""
        active_samples = []
        self.state = self.state | {"focus": column_weights}
        for _, blocks in groupby(self._cached_blocks(), itemgetter(0)):
            indices = np.zeros(0, int)
            columns = np.zeros((0, len(column_weights)))
            offset = 0
            for _, block in blocks:
                indices = np.append(indices, offset + np.arange(len(block)))
                columns = np.vstack([columns, block])
                offset += len(block)
                if len(indices) > MAX_ACTIVE_SAMPLES:
                    lowest_cost_indices = np.sort(
                        np.argpartition(
                            _compute_costs(columns, column_weights), MAX_ACTIVE_SAMPLES
                        )[:MAX_ACTIVE_SAMPLES]
                    )
                    indices = indices[lowest_cost_indices]
                    columns = columns[lowest_cost_indices]
            active_samples.append((indices, columns))
        self._active_indices, self._active_columns = map(
            np.array, zip(*active_samples, strict=True)
        )

    @property
    def columns(self) -> Array:
        return np.concatenate([self._active_columns, self.state["columns"]], axis=1)

    def _get_theta(self, task_index: int, path_index: int) -> Array:
        if path_index >= self._active_indices.shape[1]:
            return self.state["thetas"][task_index, path_index - self._active_indices.shape[1]]
        return self.samplers[task_index].sample_thetas(
            task_index * self.n_samples + int(self._active_indices[task_index, path_index]), 1
        )[0]

    def _evaluate_columns(self, thetas: Array) -> Array:
        return np.array(
            [
                self.inverse.evaluate_columns(*pair)
                for pair in zip(self.inverse.tasks, thetas, strict=True)
            ]
        )

    def find_min_cost_indices(self, column_weights: Array) -> tuple[Array, Array]:
        """An index into `columns` that picks each task's best path under `column_weights` (F + 1,)."""
        return np.arange(len(self._active_indices)), _compute_costs(
            self.columns, column_weights
        ).argmin(axis=1)

    def compute_column_differences(self, column_weights: Array) -> Array:
        """(tasks, F + 1): the columns of each task's lowest-cost path, minus the mean of its demos'."""
        demo_means = np.array([task.columns.mean(axis=0) for task in self.inverse.tasks])
        return self.columns[self.find_min_cost_indices(column_weights)] - demo_means

    def add_optimum(self, column_weights: Array, iteration: int) -> None:
        """Solve each task, starting from its best candidate and never from a demo."""
        inverse = self.inverse
        optimal_thetas = []
        seed = derive_seed(inverse.seed, iteration)
        for task, theta in zip(
            inverse.tasks,
            map(self._get_theta, *self.find_min_cost_indices(column_weights)),
            strict=True,
        ):
            options: PI2 | Multistart = Multistart(theta=theta, n_starts=8, max_iter=1)
            if self.solver == "pi2":
                # PI²'s step size is proportional to its noise, so the noise cycles from large to small.
                noise_fraction, average = PI2_SCHEDULE[iteration % len(PI2_SCHEDULE)]
                options = PI2(
                    theta=theta,
                    noise=noise_fraction * task.problem.noise_scale,
                    average=average,
                    n_samples=1024,
                    max_iter=40,
                    anneal=0.02,
                )
            solution = run_to_completion(
                iterate_method(
                    options, ForwardProblem(task.problem, column_weights, seed, inverse.threads)
                )
            )
            inverse.n_rollouts += solution.n_rollouts
            optimal_thetas.append(solution.theta[None])
        new_state = {
            "thetas": np.array(optimal_thetas),
            "columns": self._evaluate_columns(np.array(optimal_thetas)),
        }
        self.state = self.state | {
            name: np.concatenate([self.state[name], new_state[name]], axis=1) for name in new_state
        }
