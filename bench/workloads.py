"""Problems and demos that several benchmarks share, built with the public API."""

from dataclasses import replace
from functools import cache
from itertools import cycle

import numpy as np
import pandas as pd
from support import EXAMPLES, SEED

import fastpirl as fp

WEIGHTS = np.full(6, 5.0)


@cache
def build_gaussian_problem(n_gaussians, n_dims):
    """A DMP across the unit cube, with six features of `n_gaussians` full-covariance Gaussians."""
    rng = np.random.default_rng(SEED)
    shape = 6, n_gaussians
    means = rng.uniform(-0.1, 1.1, (*shape, n_dims))
    # The widths grow with `n_dims`, so that paths still intersect the Gaussians.
    widths = rng.uniform(0.05, 0.15, (*shape, 1, n_dims)) * n_dims / 2
    rotations = np.linalg.qr(rng.standard_normal((*shape, n_dims, n_dims)))[0]
    covariances = (rotations * widths**2) @ rotations.swapaxes(-1, -2)
    policy = fp.DMP(np.zeros(n_dims), np.ones(n_dims))
    return fp.Problem(policy, fp.GaussianSums(means, covariances))


def build_twin_problem(problem):
    """`problem` with the means of its Gaussians moved by one unit in the last place."""
    (gaussians,) = problem.features
    return replace(problem, features=replace(gaussians, means=np.nextafter(gaussians.means, 2)))


def build_uncached_job(function, problem, *args, **options):
    """A job that calls `function` and builds any lookup table anew each time.

    fastpirl caches only the latest table, so alternating between twin problems always misses.
    """
    problems = cycle([problem, build_twin_problem(problem)])
    return lambda: function(next(problems), *args, **options)


def write_reaches(path, n_demos):
    """Write a CSV file of `n_demos` randomly shifted copies of the example reaches."""
    table = pd.read_csv(EXAMPLES / "reaches.csv")
    rng = np.random.default_rng(SEED)
    demos = [table[table.demo == i % 12].assign(demo=i) for i in range(n_demos)]
    shifted = [demo + np.append([0, 0], rng.normal(0, 0.01, 2)) for demo in demos]
    pd.concat(shifted).round(4).to_csv(path, index=False)
    return path
