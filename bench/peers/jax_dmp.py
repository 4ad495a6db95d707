"""DMP rollouts and solves in JAX, in float64, with paths and exponents as matrix products."""

from collections.abc import Callable
from functools import cache, reduce

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

import fastpirl as fp

jax.config.update("jax_enable_x64", True)


def _build_planar_rollouts(
    means: np.ndarray, covariances: np.ndarray, n_samples: int, chunk_size: int
) -> Callable[[], object]:
    """A job that draws DMP rollouts (2-D, 10 bases, 100 steps) and integrates six features.

    The DMP is affine in its parameters, so paths are one matrix product, and so
    are the exponents. `chunk_size` rollouts at a time keeps the work in cache.
    """
    n_steps = 100
    n_basis = 10
    dt = 0.01
    phase = np.exp(-4 * dt * np.arange(n_steps))[:, None]
    centres = np.exp(-4 * np.linspace(0, 1, n_basis))
    kernels = np.exp(-0.5 * ((phase - centres) / (0.55 * np.gradient(centres))) ** 2)
    basis = phase * kernels / kernels.sum(1, keepdims=True)

    def integrate_dmp(forcing: np.ndarray, goal: float) -> np.ndarray:
        y = 0 * forcing[0]
        v = 0 * forcing[0]
        path = []
        for f in forcing:
            y, v = y + dt * v, v + dt * (12 * (3 * (goal - y) - v) + f)
            path.append(y)
        return np.array(path)

    response = integrate_dmp(basis, 0.0)
    unforced_path = integrate_dmp(np.zeros(n_steps), 1.0)
    mx, my = means.reshape(-1, 2).T
    precision = np.linalg.inv(covariances.reshape(-1, 2, 2))
    a = -0.5 * precision[:, 0, 0]
    b = -precision[:, 0, 1]
    c = -0.5 * precision[:, 1, 1]
    exponents = np.stack(
        [a, b, c, -2 * a * mx - b * my, -2 * c * my - b * mx, a * mx**2 + b * mx * my + c * my**2]
    )
    summation = np.kron(np.eye(6), np.ones((means.shape[1], 1))) * dt

    def compute_features(theta):
        x, y = (theta @ response.T + unforced_path).swapaxes(0, 1)
        monomials = jnp.stack([x * x, x * y, y * y, x, y, jnp.ones_like(x)], -1)
        values = jnp.exp(monomials.reshape(-1, 6) @ exponents) @ summation
        return values.reshape(chunk_size, n_steps, 6).sum(1)

    @jax.jit
    def run_rollouts(key):
        theta = 15 * jax.random.normal(key, (n_samples // chunk_size, chunk_size, 2, n_basis))
        return jax.lax.map(compute_features, theta)

    return lambda: run_rollouts(jax.random.key(0)).block_until_ready()


def _build_gaussian_integrals(feature, n_steps):
    n_features, n_gaussians, n_dims = feature.means.shape
    means = feature.means.reshape(-1, n_dims)
    precisions = np.linalg.inv(feature.covariances).reshape(-1, n_dims, n_dims)
    pairs = list(zip(*np.triu_indices(n_dims), strict=True))
    linear = np.einsum("gij,gj->ig", precisions, means)
    quadratic = [-precisions[:, i, j] * (0.5 if i == j else 1) for i, j in pairs]
    exponents = np.vstack([*quadratic, *linear, -0.5 * (linear * means.T).sum(axis=0)])
    summation = np.kron(np.eye(n_features), np.ones((n_gaussians, 1))) / n_steps

    def compute_integrals(x):
        monomials = jnp.stack([*(x[i] * x[j] for i, j in pairs), *x, jnp.ones_like(x[0])], -1)
        values = jnp.exp(monomials.reshape(-1, len(exponents)) @ exponents) @ summation
        return values.reshape(-1, n_steps, n_features).sum(1)

    return compute_integrals


def _build_obstacle_integrals(feature, margin):
    def compute_integrals(x):
        axis_distances = [
            abs(y[..., None] - feature.centres[:, i]) - feature.sizes[:, i] / 2
            for i, y in enumerate(x)
        ]
        outside = jnp.sqrt(
            sum(jnp.maximum(distance, 0) ** 2 for distance in axis_distances) + 1e-300
        )
        z = (outside + jnp.minimum(reduce(jnp.maximum, axis_distances), 0) - feature.radii) / margin
        return (jnp.exp(-jnp.maximum(z, 0)) - jnp.minimum(z, 0)).sum(2).mean(1)[:, None]

    return compute_integrals


def _get_last_feature_columns(problem):
    return [problem.names.index(name) for name in problem.features[-1].names]


def build_feature_function(problem):
    """θ (K, P) → the columns of the last feature, Gaussians or obstacles; checked against fastpirl."""
    feature = problem.features[-1]
    unforced_path = problem.path(np.zeros(problem.n_parameters))[:-1]
    n_steps, n_dims = unforced_path.shape
    n_basis = problem.n_parameters // n_dims
    response = (problem.path(np.eye(n_basis, problem.n_parameters))[:, :-1] - unforced_path)[..., 0]
    if isinstance(feature, fp.Obstacles):
        integrals = _build_obstacle_integrals(feature, feature.margin or problem.policy.scale / 20)
    else:
        integrals = _build_gaussian_integrals(feature, n_steps)

    def compute_features(thetas):
        paths = thetas.reshape(-1, n_dims, n_basis) @ response + unforced_path.T
        return integrals(paths.swapaxes(0, 1))

    thetas = np.random.default_rng(0).normal(0, problem.noise_scale, (2, problem.n_parameters))
    expected = problem.feature_values(thetas)[:, _get_last_feature_columns(problem)]
    assert np.allclose(compute_features(thetas), expected, atol=1e-9)
    return compute_features


@cache
def _compile_rollouts(problem, n_samples, chunk_size):
    feature = problem.features[-1]
    if isinstance(feature, fp.GaussianSums) and feature.means.shape[-1] == 2:
        return _build_planar_rollouts(feature.means, feature.covariances, n_samples, chunk_size)
    features = build_feature_function(problem)
    shape = n_samples // chunk_size, chunk_size, problem.n_parameters
    run = jax.jit(
        lambda key: jax.lax.map(features, problem.noise_scale * jax.random.normal(key, shape))
    )
    return lambda: run(jax.random.key(0)).block_until_ready()


def build_rollout_job(problem, n_samples, chunk_size):
    """A job, and the fraction of `n_samples` that it draws. JAX's throughput is constant in the count."""
    feature = problem.features[-1]
    is_expensive = isinstance(feature, fp.GaussianSums) and feature.means.shape[1] > 100
    count = min(n_samples, 1024 if is_expensive else 10_240)
    chunk_size = min(chunk_size, count)
    count -= count % chunk_size
    return _compile_rollouts(problem, count, chunk_size), count / n_samples


def build_multistart_job(cost, starts):
    """A job that runs SciPy's L-BFGS-B on JAX's gradient of `cost` from each of `starts`."""
    value_and_grad = jax.jit(jax.value_and_grad(cost))

    def evaluate_objective(z):
        value, gradient = value_and_grad(z)
        return float(value), np.asarray(gradient)

    return lambda: min(
        minimize(evaluate_objective, z, jac=True, method="L-BFGS-B").fun for z in starts
    )


def build_solve_job(problem, weights, n_starts=16):
    """Multistart L-BFGS-B, in coordinates whitened by the costs other than the last feature's.

    Those costs are quadratic, so finite differences of `problem.cost` give their exact Hessian.
    """
    features = build_feature_function(problem)
    columns = _get_last_feature_columns(problem)
    quadratic_weights = np.array(weights, float)
    quadratic_weights[columns] = 0
    n = problem.n_parameters
    step = problem.noise_scale
    offsets = step * np.eye(n + 1, n, -1)
    costs = problem.cost((offsets[:, None] + offsets).reshape(-1, n), quadratic_weights)
    costs = costs.reshape(n + 1, n + 1)
    hessian = costs[1:, 1:] - costs[1:, :1] - costs[:1, 1:] + costs[0, 0]
    gradient = costs[1:, 0] - costs[0, 0] - hessian.diagonal() / 2
    mean = -step * np.linalg.solve(hessian, gradient)
    factor = step * np.linalg.cholesky(np.linalg.inv(hessian))
    feature_weights = weights[columns]
    starts = np.random.default_rng(0).normal(size=(n_starts, n))
    return build_multistart_job(
        lambda z: features(mean + factor @ z)[0] @ feature_weights + z @ z / 2, starts
    )
