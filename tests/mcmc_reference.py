"""Demos drawn from p ∝ exp(−cost/λ) by a sampler that shares nothing with the estimator.

Sequential Monte Carlo with tempering and preconditioned Crank-Nicolson moves. Resampling gives each
mode its mass, and the MCMC moves after the last stage decorrelate the draws.
"""

import numpy as np

import fastpirl as fp

PAIRS = [([0, 0], [1, 1]), ([1, 0], [0, 1]), ([0, 0.5], [1, 0.5]), ([0.5, 1], [0.5, 0])]


def known_gaussian(problem, temperature):
    """Mean and covariance root of exp(−known cost/λ), from differences of `problem.cost`."""
    n_parameters = problem.n_parameters
    zero_weights = np.zeros(len(problem.names))
    axes = 10 * np.eye(n_parameters + 1, n_parameters, -1)
    costs = problem.cost((axes[:, None] + axes).reshape(-1, n_parameters), zero_weights).reshape(
        n_parameters + 1, -1
    )
    hessian = costs[1:, 1:] - costs[1:, :1] - costs[:1, 1:] + costs[0, 0]
    mean = -10 * np.linalg.solve(hessian, costs[1:, 0] - costs[0, 0] - hessian.diagonal() / 2)
    return mean, 10 * np.linalg.cholesky(temperature * np.linalg.inv(hessian))


def draw_thetas(problem, weights, count, rng, temperature=1.0, moves=150):
    mean, factor = known_gaussian(problem, temperature)

    def compute_energy(z):
        return (
            problem.feature_values(mean + np.einsum("kj,ij->ki", z, factor)) @ weights / temperature
        )

    def run_pcn_moves(z, energies, exponent, n_moves):
        for _ in range(n_moves):
            step_size = rng.choice([0.15, 0.3, 0.6, 1.0], (len(z), 1))
            proposed = np.sqrt(1 - step_size**2) * z + step_size * rng.standard_normal(z.shape)
            proposed_energies = compute_energy(proposed)
            is_accepted = np.log(rng.random(len(z))) < exponent * (energies - proposed_energies)
            z = np.where(is_accepted[:, None], proposed, z)
            energies = np.where(is_accepted, proposed_energies, energies)
        return z, energies

    z = rng.standard_normal((max(1500, 5 * count), len(mean)))
    n_stages = 12
    energies = compute_energy(z)
    for stage in range(1, n_stages + 1):
        particle_weights = np.exp((energies.min() - energies) / n_stages)
        indices = rng.choice(
            len(z),
            count if stage == n_stages else len(z),
            p=particle_weights / particle_weights.sum(),
        )
        z, energies = run_pcn_moves(
            z[indices], energies[indices], stage / n_stages, moves if stage == n_stages else 12
        )
    return mean + z @ factor.T


def draw_demos(problem, weights, count, seed, pairs=PAIRS, temperature=1.0):
    """Paths as arrays, cycling through the (start, goal) `pairs`."""
    rng = np.random.default_rng(seed)
    groups = []
    for pair in pairs:
        task = problem.between(*pair)
        groups.append(task.path(draw_thetas(task, weights, count // len(pairs), rng, temperature)))
    return list(np.stack(groups, axis=1).reshape(-1, *groups[0].shape[1:]))


def arm_scene(seed, width=7):
    """Like the paper's scene, with Gaussians wide enough that paths reach them in `width` dimensions."""
    rng = np.random.default_rng(seed)
    axes = rng.uniform(0.25, 0.45, (6, 15, 1, width))
    rotations = np.linalg.qr(rng.standard_normal((6, 15, width, width)))[0]
    features = fp.GaussianSums(
        rng.random((6, 15, width)), (rotations * axes**2) @ rotations.swapaxes(-1, -2)
    )
    pairs = [(start, 1 - start) for start in 0.2 + 0.6 * (rng.random((4, width)) < 0.5)]
    return fp.Problem(fp.DMP(*pairs[0]), features), rng.uniform(2, 10, 6), pairs
