"""Model predictive path integral control (Williams, Aldrich and Theodorou 2017)."""

import math
from dataclasses import dataclass

from ..core import validation
from ..kernels.population import Population, compute_softmin_weights
from .population import PopulationSolver


@dataclass(frozen=True, eq=False, kw_only=True)
class MPPI(PopulationSolver):
    """θ becomes the mean of the samples under weights ∝ exp(−cost/λ).

    λ is `temperature`. By default it is chosen for an effective sample size of √n_samples.
    """

    name = "mppi"
    temperature: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature is not None:
            validation.validate_positive("temperature", self.temperature)

    def set_sample_weights(self, population: Population, revision: int) -> None:
        temperature = float(self.temperature or 0)
        compute_softmin_weights(population, temperature, math.sqrt(self.n_samples), revision == 0)
