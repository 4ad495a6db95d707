"""The demos' latent paths, as a linear model around their present estimate."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import Array, matvec
from ...model.policies.dmp_fitting import compute_dmp_paths, get_response_matrix
from ...model.problem import Problem
from ..observations import Observations
from ..tasks import FittedDemos, Task
from .linear_model import LinearGaussianModel, Posterior
from .smoother import build_theta_precisions


class LikelihoodParameters(NamedTuple):
    weights: Array  # (F + 1,)
    temperature: float
    variances: Array  # (D,)


class LatentPathModel:
    """Exact demos have a known θ and start, and are not observed again."""

    is_linear = False

    def __init__(
        self, problem: Problem, demos: FittedDemos, tasks: Sequence[Task], is_recorded: bool = False
    ) -> None:
        """With `is_recorded`, exact demos are taken as recordings too."""
        count = len(demos)
        self.problems: list[Any] = [None] * count
        for task in tasks:
            for member in task.demo_indices:
                self.problems[member] = task.problem
        self.demos = demos
        self.first_problem = tasks[0].problem
        self.is_noisy, self.is_theta_known = (
            np.full(count, is_recorded) | (False if flags is None else flags)
            for flags in (demos.is_noisy, demos.is_latent)
        )
        self.is_theta_known = ~self.is_theta_known
        whole = demos.observations or Observations.from_exact_paths(demos.recorded)
        self.observations = whole.mask_demos(self.is_noisy)

    @property
    def thetas(self) -> Array:
        raise NotImplementedError

    def build_linear_model(self, at: LikelihoodParameters) -> LinearGaussianModel:
        raise NotImplementedError

    def update_linearization(self, posterior: Posterior) -> Array:
        """Expand anew at the posterior's modes, and return how far each demo's had to go."""
        return np.zeros(len(self.demos))


class LinearDmpModel(LatentPathModel):
    """A DMP under its quadratic costs alone. Its coordinates are independent, and the model is exact.

    A pinned DMP's ends are recorded points, so their errors are unknowns too.
    """

    is_linear = True

    @property
    def thetas(self) -> Array:
        return self.demos.thetas

    @cached_property
    def _linear_model(self) -> LinearGaussianModel:
        demos = self.demos
        policy = self.first_problem.policy
        seen = self.observations
        count, width = demos.starts.shape
        b = policy.n_bases
        n_ends = 2 * policy.is_pinned
        parts = [problem.quadratic for problem in self.problems]
        n_columns = len(self.first_problem.names) + 1
        is_shared = all(
            np.allclose(part.hessians, parts[0].hessians, 1e-9, 0) for part in dict.fromkeys(parts)
        )
        blocks = np.array([part.hessians for part in (parts[:1] if is_shared else parts)]).swapaxes(
            1, 2
        )
        hessians = np.zeros((*blocks.shape[:2], n_columns, b + n_ends, b + n_ends))
        hessians[:, :, parts[0].columns, :b, :b] = blocks
        slopes = np.zeros((count, width, n_columns, b + n_ends))
        own = (
            np.array([part.gradients for part in parts]).reshape(count, -1, width, b).swapaxes(1, 2)
        )
        slopes[:, :, parts[0].columns, :b] = own + matvec(
            blocks, demos.thetas.reshape(count, width, 1, b)
        )
        table = get_response_matrix(policy)
        jacobian = np.hstack([table[:, :-1], 1 - table[:, -1:], table[:, -1:]])[:, : b + n_ends]
        paths = compute_dmp_paths(policy, demos.starts, demos.goals, demos.thetas)
        grams, pulls, squares = seen.linearize_misfits(paths, jacobian[None, :, None])
        return LinearGaussianModel(
            slopes,
            hessians,
            np.zeros((1, 1, b, b)),
            *(part[:, :, None] for part in (grams, pulls, squares, seen.counts)),  # type: ignore[call-arg]
            build_theta_precisions(self.first_problem, self.is_theta_known, b)
            / self.first_problem.relative_scales[:, None, None] ** 2,
            np.zeros((1, 1, n_ends)),
            np.tile(10 * seen.coordinate_deviations[:, None], (1, 1, n_ends)),
        )

    def build_linear_model(self, at: LikelihoodParameters) -> LinearGaussianModel:
        return self._linear_model
