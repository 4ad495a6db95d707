"""Local sampling around each demo (Kalakrishnan, Pastor, Righetti and Schaal 2013)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..core import validation
from ..core.iteration import Run
from ..optimize.newton import add_gaussian_prior, minimize
from ..solvers.noise import draw_normals
from .base_fit import BaseFit
from .gaussian import apply_affine_transform, compute_base_gaussian
from .inverse_problem import BoundsLike, Estimator, InverseProblem
from .parameterization import NaturalParameterization
from .sample_cache import cache_items
from .sampled_likelihood import ELEMENTS_PER_BLOCK, SampleBlock, SampledLikelihood


@dataclass(frozen=True, eq=False, kw_only=True)
class LocalSampling(Estimator):
    """`method="local"`: each demo against `n_samples` paths around it (Kalakrishnan et al. 2013).

    `noise` is their standard deviation, as a fraction of that of the best Gaussian model.
    """

    name = "local"
    n_samples: int = 500
    noise: float = 0.5
    prior: float = 100.0
    bounds: BoundsLike = None

    def __post_init__(self) -> None:
        self._set_fields(n_samples=validation.validate_integer("n_samples", self.n_samples))
        validation.validate_positive("noise", self.noise)
        validation.validate_positive("prior", self.prior)

    def _generate_blocks(self, inverse: InverseProblem, n_columns: int) -> Iterator[SampleBlock]:
        n_parameters = inverse.problem.n_parameters
        factors = (
            compute_base_gaussian(task.problem, inverse.reference_eta)[1] for task in inverse.tasks
        )
        demos = (
            (task, self.noise * factor, *demo)
            for task, factor in zip(inverse.tasks, factors, strict=True)
            for demo in zip(task.thetas, task.columns, strict=True)
        )
        for index, (task, factor, theta, demo_columns) in enumerate(demos):
            # The centre is drawn too, so that the demo is no more central than any sample.
            shift = draw_normals(inverse.seed, index, 1, n_parameters)
            yield SampleBlock.from_samples(
                [index], [np.zeros((1, n_columns))], [0.5 * (shift**2).sum(axis=1)]
            )
            for first in range(0, self.n_samples, block_size := ELEMENTS_PER_BLOCK // n_parameters):
                draws = draw_normals(
                    inverse.seed,
                    index,
                    min(block_size, self.n_samples - first),
                    n_parameters,
                    first + 1,
                )
                thetas = apply_affine_transform(draws + shift, factor, theta)
                columns = inverse.evaluate_columns(task, thetas)
                yield SampleBlock.from_samples(
                    [index],
                    [(columns - demo_columns)[:, :n_columns]],
                    [0.5 * (draws**2).sum(axis=1)],
                )

    def start_run(self, inverse: InverseProblem, last: BaseFit | None) -> Run:
        parameterization = NaturalParameterization(inverse, self.prior, self.bounds)
        n_demos = len(inverse.demos)
        n_elements = n_demos * self.n_samples * (parameterization.n_columns + 1)
        blocks = cache_items(
            lambda: self._generate_blocks(inverse, parameterization.n_columns), n_elements
        )
        likelihood = SampledLikelihood(np.ones(n_demos), blocks)
        eta = parameterization.initial_eta
        for _ in range(3):
            deviations = parameterization.compute_prior_deviations(
                eta, parameterization.initial_shrinkage
            )
            optimum = minimize(
                add_gaussian_prior(likelihood.evaluate_negative_log, deviations),
                eta,
                parameterization.constraints,
            )
            eta = optimum.point
        fit_fields = parameterization.build_fit_fields(optimum, deviations, None)
        return inverse.build_single_step_run(
            self.name,
            fit_fields["weights"],
            optimum.converged,
            temperature=fit_fields["temperature"],
        )
