"""Features of many random paths."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..compiler.discretization import select_resolution_for
from ..compiler.resolution import Resolution
from ..compiler.simulator import EMPTY_MATRIX, EMPTY_TRACES
from ..core import validation
from ..core.arrays import Array
from ..core.executors import map_ordered
from ..core.iteration import UNFINISHED_MESSAGE
from ..core.progress import track_progress
from ..core.results import Result
from ..kernels.batch import Batch
from ..model.features.gaussian_lookup import Accuracy, validate_accuracy
from ..model.problem import Problem
from .noise import compute_noise_factors, validate_initial_theta, validate_optional_array

ELEMENTS_PER_BLOCK = 2**19


@dataclass(frozen=True, eq=False, kw_only=True)
class Sampling(validation.Frozen):
    """Options of `sample`: θ ~ N(theta, Σ), and `paths` keeps the paths too.

    `noise`, `error_bound` and `dtype` are as in `PI2`. With no `noise`, each control has its own scale
    if `scales_each_control`; otherwise, as in files that lack that key, all share `noise_scale`.
    """

    n_samples: int
    theta: Array | None = None
    noise: Array | float | None = None
    paths: bool = False
    error_bound: float = 1e-9
    dtype: str = "float64"
    scales_each_control: bool = False

    def __post_init__(self) -> None:
        self._set_fields(
            n_samples=validation.validate_integer("n_samples", self.n_samples, 1, 2**48),
            theta=validate_optional_array("theta", self.theta),
            noise=validate_optional_array("noise", self.noise),
            paths=bool(self.paths),
            **validate_accuracy(self.error_bound, self.dtype),
        )


class Sampler:
    """Draws any range of a run's samples."""

    def __init__(self, problem: Problem, options: Sampling, seed: int) -> None:
        self.problem = problem
        self.options = options
        self.seed = seed
        self.mean = validate_initial_theta(problem, options.theta)
        has_shared_scale = options.noise is None and not options.scales_each_control
        noise = problem.noise_scale if has_shared_scale else options.noise
        factors = compute_noise_factors(problem, noise)
        if all(
            np.count_nonzero(factor) == np.count_nonzero(factor.diagonal()) for factor in factors
        ):
            self.factor = np.multiply.outer(*(factor.diagonal() for factor in factors)).reshape(
                -1, 1
            )
        else:
            self.factor = np.kron(*factors)

    @cached_property
    def resolution(self) -> Resolution:
        """The problem's own, unless its trial rollouts were weaker than these samples need."""
        problem = self.problem
        default = problem.simulator.resolution
        if problem.discretization.trial_scale == problem.noise_scale:
            return default
        with suppress(RuntimeError):  # A user's function raised; sampling will report it.
            needed = select_resolution_for(problem.simulator, self.sample_thetas(0, 8))
            return Resolution.from_counts(
                max(default.substeps, needed.substeps),
                max(len(default.offsets), len(needed.offsets)),
            )
        return default

    def get_sample_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one sample of each array."""
        policy = self.problem.policy
        paths = {"paths": (policy.n_steps + 1, len(policy.start))} if self.options.paths else {}
        return {"features": (len(self.problem.names),), "known_costs": (), **paths}

    @property
    def block_size(self) -> int:
        """The number of samples written at a time. Stored files count invalid samples by block."""
        return max(1, ELEMENTS_PER_BLOCK // self.elements_per_sample)

    @property
    def elements_per_sample(self) -> int:
        return sum(math.prod(shape) for shape in self.get_sample_shapes().values())

    def iterate_block_ranges(self, first: int) -> Iterator[tuple[int, int]]:
        """The first sample and the size of each block from `first` on."""
        total = self.options.n_samples
        return (
            (offset, min(self.block_size, total - offset))
            for offset in range(first, total, self.block_size)
        )

    def sample_block(self, first: int, count: int, threads: int | None = None) -> dict[str, Any]:
        options = self.options
        accuracy = Accuracy(options.n_samples, options.error_bound, options.dtype, None, threads)
        simulator = self.problem.build_approximate_simulator(accuracy)
        simulator = simulator.get_at_resolution(self.resolution)
        columns = np.empty((count, simulator.model.n_columns))
        paths = (
            np.empty((count, *self.get_sample_shapes()["paths"]))
            if self.options.paths
            else EMPTY_TRACES
        )
        simulator.fill_batch(
            Batch(EMPTY_MATRIX, columns, paths, self.mean, self.factor, self.seed, 0, first),
            threads,
        )
        block = {"features": columns[:, :-1], "known_costs": columns[:, -1]}
        if self.options.paths:
            block["paths"] = np.add(paths, simulator.origin, out=paths)
        return block

    def iterate_blocks(
        self, threads: int | None, executor: Executor | None, progress: bool, first: int
    ) -> Iterable[dict[str, Any]]:
        """The blocks from sample `first` on, computed in this process or by `executor`."""
        blocks: Iterable[dict[str, Any]] = (
            self.sample_block(*block_range, threads)
            for block_range in self.iterate_block_ranges(first)
        )
        if executor is not None:
            blocks = map_ordered(
                executor, self.sample_block, self.iterate_block_ranges(first), threads or 1
            )
        return track_progress(
            blocks, progress, "blocks", -((first - self.options.n_samples) // self.block_size)
        )

    def concatenate_blocks(self, blocks: Iterable[dict[str, Any]]) -> dict[str, Any]:
        arrays = {
            array_name: np.empty((self.options.n_samples, *shape))
            for array_name, shape in self.get_sample_shapes().items()
        }
        for (first, size), block in zip(self.iterate_block_ranges(0), blocks, strict=True):
            for name, rows in block.items():
                arrays[name][first : first + size] = rows
        return arrays

    def sample_thetas(self, first: int, count: int) -> Array:
        thetas = np.empty((count, len(self.mean)))
        columns = np.empty((count, self.problem.simulator.model.n_columns))
        batch = Batch(thetas, columns, EMPTY_TRACES, self.mean, self.factor, self.seed, 0, first)
        self.problem.simulator.fill_batch(batch, 1)
        return thetas

    def build_result(self, arrays: dict[str, Any], n_invalid: int, first_invalid: int) -> "Samples":
        sample_count = len(arrays["known_costs"])
        message = "Done."
        if n_invalid:
            cause = self.problem.describe_invalid_cost(self.sample_thetas(first_invalid, 1)[0])
            message = f"{n_invalid:,} samples are not finite; in the first, {cause}."
        finished = sample_count == self.options.n_samples
        return Samples(
            problem=self.problem,
            options=self.options,
            seed=self.seed,
            n_samples=sample_count,
            n_invalid=n_invalid,
            converged=finished and n_invalid < sample_count,
            finished=finished,
            message=message if finished else UNFINISHED_MESSAGE,
            **arrays,
        )


def find_invalid_samples(block: dict[str, Array]) -> tuple[int, int]:
    """How many samples are not finite, and the index of the first."""
    with np.errstate(invalid="ignore", over="ignore"):
        invalid = ~np.isfinite(np.einsum("kf->k", block["features"]) + block["known_costs"])
    return int(invalid.sum()), int(invalid.argmax())


@dataclass(frozen=True, eq=False, kw_only=True)
class Samples(Result):
    """The result of `sample`: noise-free rollouts of K random parameter vectors.

    Attributes
    ----------
    features : (K, F)
    known_costs : (K,)
        The control, terminal and via-point costs that are not learned.
    paths : (K, n_steps + 1, D) or None
    n_samples : int
        K; fewer than requested if the run is not `finished`.
    n_invalid : int
        Samples with a feature or a cost that is not finite.
    problem, options, seed
        What was sampled.
    converged, finished, message
        `converged` means that the run has finished, and that some sample is finite.

    Examples
    --------
    >>> import fastpirl as fp
    >>> problem, weights = fp.paper_problem()
    >>> batch = fp.sample(problem, 1000)
    >>> costs = batch.features @ weights + batch.known_costs
    >>> print(abs(problem.cost(batch.theta(costs.argmin()), weights) - costs.min()) < 1e-6)
    True
    """

    problem: Problem = field(repr=False)
    options: Sampling = field(repr=False)
    seed: int
    n_samples: int
    n_invalid: int
    features: Array = field(repr=False)
    known_costs: Array = field(repr=False)
    paths: Array | None = field(default=None, repr=False)

    def theta(self, index: int) -> Array:
        """The parameters (P,) of one sample, regenerated from the seed."""
        index = validation.validate_integer("index", index, 0, self.options.n_samples - 1)
        return Sampler(self.problem, self.options, self.seed).sample_thetas(index, 1)[0]

    def path(self, index: int) -> Array:
        """The path (n_steps + 1, D) of one sample, regenerated from the seed."""
        resolution = Sampler(self.problem, self.options, self.seed).resolution
        simulator = self.problem.simulator.get_at_resolution(resolution)
        return simulator.compute_paths(self.theta(index)[None])[0]
