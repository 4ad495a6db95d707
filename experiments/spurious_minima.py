"""Whether a cost learned with many features has a minimum far below the demos' cost.

python experiments/spurious_minima.py [first seed] [scenes]
"""

import sys

import numpy as np

import fastpirl as fp


def build_scene(seed):
    """A problem with up to 26 features, and for each of its tasks, parameters near the optimum."""
    rng = np.random.default_rng(seed)
    choices = [1, 2, 2, 3, 7], [2, 8, 12, 16, 24], [1, 3, 10], [4, 10, 15]
    n_dims, n_features, n_gaussians, n_basis = map(rng.choice, choices)
    shape = n_features, n_gaussians
    axes = rng.uniform(0.05, 0.15, (*shape, 1, n_dims)) * max(n_dims / 2, 1)
    rotations = np.linalg.qr(rng.standard_normal((*shape, n_dims, n_dims)))[0]
    means = rng.uniform(-0.1, 1.1, (*shape, n_dims))
    features = fp.GaussianSums(means, (rotations * axes**2) @ rotations.swapaxes(-1, -2))
    weights = rng.uniform(2, 10, n_features) * 60 / (n_features * n_gaussians + 20)
    learned = [(), (), ("control",), ("control", "terminal")][rng.integers(4)]
    dmp = fp.DMP(np.zeros(n_dims), np.ones(n_dims), n_basis=n_basis, n_steps=50)
    problem = fp.Problem(dmp, features, learned=learned)
    tasks = []
    n_tasks, n_demos, noise = map(rng.choice, ([1, 1, 3], [1, 4, 15], [0, 0.5, 3]))
    for _ in range(n_tasks):
        task = problem.between(rng.normal(0, 0.15, n_dims), rng.normal(1, 0.15, n_dims))
        optimum = fp.solve(task, np.append(weights, np.ones(len(learned))))
        tasks.append((task, optimum.theta + noise * rng.normal(size=(n_demos, n_dims * n_basis))))
    return problem, tasks


def evaluate_scene(seed):
    """Whether the fit converged, and the demos' excess cost / (temperature × n_parameters).

    Equipartition gives ½.
    """
    problem, tasks = build_scene(seed)
    demos = [
        fp.Demo(task.path(theta), task.policy.times, goal=task.policy.goal, theta=theta)
        for task, thetas in tasks
        for theta in thetas
    ]
    fit = fp.learn(problem, demos)
    excess = [
        task.cost(thetas, fit.weights).mean()
        - fp.solve(task, fit.weights, n_starts=256, seed=9).cost
        for task, thetas in tasks
    ]
    return fit.converged, np.mean(excess) / fit.temperature / problem.n_parameters


if __name__ == "__main__":
    first_seed, count = map(int, [*sys.argv[1:], *["3000", "150"][len(sys.argv) - 1 :]])
    results = [evaluate_scene(seed) for seed in range(first_seed, first_seed + count)]
    excess = np.array([excess for converged, excess in results if converged])
    print(f"{len(excess)} of {count} converged; the excess is over 1.5 in {(excess > 1.5).sum()}")
