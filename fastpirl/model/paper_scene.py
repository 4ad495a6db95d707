"""Random scenes like that of the paper's section IV."""

import numpy as np

from ..core import validation
from ..core.arrays import Array
from .features.gaussian_sums import GaussianSums
from .policies.dmp import DMP
from .policies.point_mass import PointMass
from .problem import Problem


def paper_problem(
    seed: int = 0, *, n_gaussians: int = 15, n_basis: int = 10, n_steps: int = 100
) -> tuple[Problem, Array]:
    """Make a random scene like the paper's.

    A point mass follows a DMP from (0, 0) to (1, 1) in 1 s, among six sums of Gaussians.

    Parameters
    ----------
    seed : int, default 0
    n_gaussians : int, default 15
        The number of Gaussians in each feature.
    n_basis : int, default 10
        The number of basis functions for each of the two dimensions.
    n_steps : int, default 100

    Returns
    -------
    problem : Problem
    weights : (6,)
        The true weights, uniform between 2 and 10.

    References
    ----------
    Aghasadeghi and Bretl (2011), "Maximum entropy inverse reinforcement learning in continuous
    state spaces with path integrals", section IV.

    Examples
    --------
    >>> import fastpirl as fp
    >>> problem, weights = fp.paper_problem(seed=1)
    >>> problem.n_parameters, weights.shape
    (20, (6,))
    """
    rng = np.random.default_rng(validation.validate_seed(seed))
    shape = (6, validation.validate_integer("n_gaussians", n_gaussians, 1, 100_000))
    means = rng.uniform(-0.1, 1.1, (*shape, 2))
    axis_stds = rng.uniform(0.05, 0.15, (*shape, 1, 2))
    angles = rng.uniform(0, np.pi, shape)
    cos = np.cos(angles)
    sin = np.sin(angles)
    covariance_factors = np.stack([cos, -sin, sin, cos], axis=-1).reshape(*shape, 2, 2) * axis_stds
    dmp = DMP(np.zeros(2), np.ones(2), n_steps=n_steps, n_basis=n_basis, integrator="euler")
    features = GaussianSums(means, covariance_factors @ covariance_factors.swapaxes(-1, -2))
    return Problem(dmp, features, plant=PointMass()), rng.uniform(2, 10, 6)
