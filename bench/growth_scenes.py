"""Learning problems with one adjustable size. Each builder returns the arguments of `learn`."""

from dataclasses import replace

import numpy as np
from mcmc_reference import known_gaussian

import fastpirl as fp


def draw_demos(problem, weights, count, seed):
    """Demos by importance resampling of draws from the Gaussian of the known cost."""
    mean, factor = known_gaussian(problem, 1.0)
    rng = np.random.default_rng(seed)
    thetas = mean + rng.standard_normal((max(500, 50 * count), len(mean))) @ factor.T
    keys = rng.gumbel(size=len(thetas)) - problem.feature_values(thetas) @ weights
    resampled = thetas[np.argsort(-keys)[:count]]
    policy = problem.policy
    return [fp.Demo(problem.path(t), policy.times, goal=policy.goal, theta=t) for t in resampled]


def build_gaussian_scene(seed, n_basis=10, n_features=6, n_dims=2, n_demos=100):
    """One scene of isotropic Gaussians near the straight path, five in each feature."""
    rng = np.random.default_rng(seed)
    means = rng.random((n_features, 5, 1)) + rng.normal(0, 0.2, (n_features, 5, n_dims))
    features = fp.GaussianSums(
        means, np.tile(0.01 * n_dims * np.eye(n_dims), (n_features, 5, 1, 1))
    )
    dmp = fp.DMP(np.zeros(n_dims), np.ones(n_dims), n_basis=n_basis, n_steps=200)
    problem = fp.Problem(dmp, features, control_cost="parameters", R=0.4 / n_basis)
    return problem, draw_demos(
        problem, rng.uniform(2, 10, n_features) * 6 / n_features, n_demos, seed
    )


def build_sphere_scene(seed, n_dims):
    """Spherical obstacles, whose evaluation time is linear in `n_dims`; a Gaussian's is quadratic."""
    rng = np.random.default_rng(seed)
    centres = rng.random((6, 5, 1)) + rng.normal(0, 0.2, (6, 5, n_dims))
    features = [fp.Obstacles(group, radii=0.05, margin=0.1 * n_dims**0.5) for group in centres]
    problem = replace(build_gaussian_scene(seed, n_dims=n_dims, n_demos=1)[0], features=features)
    return problem, draw_demos(problem, rng.uniform(2, 10, 6), 100, seed)


def generate_walks(seed, count):
    """Curved paths of 17 points, each with its own start and goal."""
    rng = np.random.default_rng(seed)
    phase = np.linspace(0, 1, 17)[:, None]
    starts, goals = rng.normal([[[0, 0]], [[4, 0]]], 0.4, (2, count, 2))[:, :, None]
    waves = np.sin(np.pi * phase * np.arange(1, 9)) / np.arange(1, 9) ** 2
    paths = starts + phase * (goals - starts) + waves @ rng.normal(0, 0.3, (count, 8, 2))
    return [fp.Demo(path, 4 * phase[:, 0]) for path in paths]


def build_recordings(seed, count):
    demos = generate_walks(seed, count)
    return fp.Problem.from_demos(demos, n_steps=16, n_basis=8), demos


def build_recorded_scenes(seed, count):
    """Each walk has one obstacle, beside its midpoint."""
    problem, demos = build_recordings(seed, count)
    rng = np.random.default_rng(seed + 1)
    offsets = rng.choice([-1, 1], count) * rng.uniform(0.4, 1, count)
    centres = [
        [demo.positions[8] + [0, offset]] for demo, offset in zip(demos, offsets, strict=True)
    ]
    return [problem.with_obstacles(fp.Obstacles(p, radii=0.2, margin=0.2)) for p in centres], demos


def build_sampled_scenes(seed, count):
    """A DMP with its own obstacles and Gaussians for each demo; the true weights are 8 and 5."""
    rng = np.random.default_rng(seed)
    dmp = fp.DMP([0, 0], [1, 1], n_steps=16, n_basis=8)
    problems = [
        fp.Problem(
            dmp,
            fp.Obstacles(rng.random((2, 2)), radii=0.1, margin=0.1)
            + fp.GaussianSums(rng.random((1, 3, 2)), np.tile(0.04 * np.eye(2), (1, 3, 1, 1))),
        )
        for _ in range(count)
    ]
    return problems, [draw_demos(p, [8, 5], 1, seed + 1 + k)[0] for k, p in enumerate(problems)]
