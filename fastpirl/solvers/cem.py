"""The cross-entropy method (Rubinstein 1999), with a standard deviation for each parameter."""

from dataclasses import dataclass

import numpy as np

from ..core import validation
from ..core.arrays import Array
from ..kernels.population import Population
from .population import PopulationSolver


@dataclass(frozen=True, eq=False, kw_only=True)
class CEM(PopulationSolver):
    """θ and the standard deviations are refitted to the fraction `elite` of samples with the lowest cost."""

    name = "cem"
    elite: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        if validation.validate_positive("elite", self.elite) > 1:
            raise ValueError(f"elite must be a fraction of the samples in (0, 1], not {self.elite}")

    def set_sample_weights(self, population: Population, revision: int) -> None:
        rank = max(1, round(self.elite * self.n_samples) - 1)
        population.sample_weights[:] = population.costs
        population.sample_weights.partition(rank)
        np.less_equal(
            population.costs,
            min(population.sample_weights[rank], np.finfo(float).max),
            out=population.sample_weights,
        )

    def adapt_deviations(self, deviations: Array, sample_deviations: Array) -> None:
        # They are measured about the previous mean, as in CMA-ES, to prevent premature convergence.
        sample_deviations -= deviations
        sample_deviations *= 0.5
        deviations += sample_deviations
