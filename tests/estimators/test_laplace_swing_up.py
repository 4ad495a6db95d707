"""Laplace's method on a pendulum swing-up, whose cost has several local minima."""

import control_tasks
import numpy as np
import pytest

import fastpirl as fp

WEIGHTS = np.array([5, 0.1])
TEMPERATURE = 0.003
N_STEPS = 30


def build_problem(start_angle):
    dynamics, features, _ = control_tasks.build_pendulum_functions(fp.math)
    system = fp.System(
        dynamics, [start_angle, 0], n_controls=1, duration=2, n_steps=N_STEPS, integrator="euler"
    )
    return fp.Problem(system, fp.Features(features), R=0.02)


def draw_demos(problem, mode, rng, count=4):
    """Draws from exp(−cost / TEMPERATURE) near `mode`, by preconditioned Crank-Nicolson steps."""

    def compute_costs(thetas):
        return problem.cost(thetas.reshape(-1, N_STEPS), WEIGHTS).reshape(thetas.shape[:-1])

    def compute_potentials(whitened):
        return compute_costs(mode + whitened @ factor.T) / TEMPERATURE - (whitened**2).sum(1) / 2

    steps = 1e-3 * np.eye(N_STEPS)
    signs = [(a, b) for a in (1, -1) for b in (1, -1)]
    hessian = sum(a * b * compute_costs(mode + a * steps[:, None] + b * steps) for a, b in signs)
    factor = np.linalg.cholesky(TEMPERATURE * np.linalg.inv(hessian / 4e-6))
    whitened = np.zeros((count, N_STEPS))
    for _ in range(200):
        proposed = np.sqrt(0.75) * whitened + 0.5 * rng.normal(size=whitened.shape)
        log_ratios = compute_potentials(whitened) - compute_potentials(proposed)
        is_accepted = np.log(rng.random(count)) < log_ratios
        whitened[is_accepted] = proposed[is_accepted]
    thetas = mode + whitened @ factor.T
    return [fp.Demo(problem.path(theta), problem.policy.times, theta=theta) for theta in thetas]


@pytest.fixture(scope="module")
def optima():
    problems = [build_problem(start_angle) for start_angle in (0.71, 0.7)]
    return [(p, fp.solve(p, WEIGHTS, n_starts=512, seed=5).theta) for p in problems]


@pytest.mark.parametrize("seed", range(6))
def test_swing_up_weights_are_recovered_from_model_draws(optima, seed):
    """The tracked optima must stay in the demos' mode, even while the weights are far from the truth."""
    rng = np.random.default_rng(seed)
    demos = [demo for problem, mode in optima for demo in draw_demos(problem, mode, rng)]
    fit = fp.learn(build_problem(0.1), demos)
    assert fit.converged, fit.message
    assert (np.abs(fit.weights - WEIGHTS) < 4 * fit.stderr).all()
    assert (fit.stderr < 0.3 * WEIGHTS).all()
