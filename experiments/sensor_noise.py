"""Weight recovery from noisy lane changes that CasADi optimised.

python experiments/sensor_noise.py [first seed] [fits] [cases]
"""

import math
import sys
import time
from functools import cache

import casadi as ca
import numpy as np
from lane_changes import DT, N_STEPS, NOISE, WEIGHTS, R, define_car, generate_lane_changes

import fastpirl as fp

DYNAMICS, FEATURES = define_car(math)
LIMITS = np.array([1.5, 0.1])  # on the acceleration and the steering, where they saturate
MISLABELLED_DEMOS = (2, 7)
CASES = "given missing triple positions wrong_lanes warm hot saturated"


def build_problem(args, bounds=None):
    system = fp.System(
        DYNAMICS, [0, 0, 0, 12, 0, 0], n_controls=2, n_steps=N_STEPS, duration=N_STEPS * DT,
        integrator="euler", bounds=bounds,
    )  # fmt: skip
    return fp.Problem(system, fp.Features(FEATURES, args=args, names=["lane", "speed", "yaw"]), R=R)


@cache
def build_casadi_model():
    """The optimiser, and functions of (controls, params): the path, the cost and gradient, the Hessian."""
    dynamics, features = define_car(ca)
    params = ca.SX.sym("given", 8)
    controls = ca.SX.sym("u", 2 * N_STEPS)
    states = [params[:6]]
    cost = 0
    for u in ca.vertsplit(controls, 2):
        point = 0, ca.vertsplit(states[-1]), ca.vertsplit(u), ca.vertsplit(params[6:])
        cost += DT * (ca.dot(WEIGHTS, ca.vertcat(*features(*point))) + ca.dot(R, u * u) / 2)
        states.append(states[-1] + DT * ca.vertcat(*dynamics(*point)))
    solver_options = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes", "tol": 1e-10}}
    outputs = (
        [ca.horzcat(*states).T],
        [cost, ca.gradient(cost, controls)],
        ca.hessian(cost, controls)[:1],
    )
    solver = ca.nlpsol("best", "ipopt", {"x": controls, "p": params, "f": cost}, solver_options)
    return solver, *(
        ca.Function("f", [controls, params], list(expressions)) for expressions in outputs
    )


def sample_controls(params, temperature, rng):
    """Controls from exp(−cost/λ), by Hamiltonian Monte Carlo in the optimum's whitened coordinates."""
    solver, _, cost_and_gradient, hessian = build_casadi_model()
    optimum = solver(x0=0, p=params)["x"].full().ravel()
    factor = np.linalg.cholesky(temperature * np.linalg.inv(hessian(optimum, params).full()))

    def compute_potential(point):
        cost, gradient = cost_and_gradient(optimum + factor @ point, params)
        return float(cost) / temperature, gradient.full().ravel() @ factor / temperature

    point = np.zeros(len(optimum))
    potential, current_gradient = compute_potential(point)
    for _ in range(60):
        momentum = rng.normal(size=len(point))
        step = rng.uniform(0.05, 0.3)
        trial = point
        trial_gradient = current_gradient
        initial_hamiltonian = potential + momentum @ momentum / 2
        for _ in range(8):
            momentum = momentum - step / 2 * trial_gradient
            trial_potential, trial_gradient = compute_potential(trial := trial + step * momentum)
            momentum = momentum - step / 2 * trial_gradient
        if np.log(rng.random()) < initial_hamiltonian - trial_potential - momentum @ momentum / 2:
            point = trial
            potential = trial_potential
            current_gradient = trial_gradient
    return optimum + factor @ point


@cache
def generate_true_paths(kind, seed):
    solver, path, *_ = build_casadi_model()
    paths = []
    rng = np.random.default_rng([seed, 1])
    for states, args in generate_lane_changes(seed, noise=0):
        params = np.r_[states[0], args]
        limits = np.tile(LIMITS, N_STEPS)
        if kind == "saturated":
            states = path(solver(x0=0, p=params, lbx=-limits, ubx=limits)["x"], params).full()
        elif kind is not None:
            states = path(
                sample_controls(params, {"warm": 0.002, "hot": 0.02}[kind], rng), params
            ).full()
        paths.append((states, args))
    return paths


def build_recordings(case, seed):
    rng = np.random.default_rng([seed, 2])
    problems = []
    demos = []
    for k, (states, args) in enumerate(
        generate_true_paths(case if case in ("warm", "hot", "saturated") else None, seed)
    ):
        observed = states + (3 if case == "triple" else 1) * NOISE * rng.normal(size=states.shape)
        if case == "missing":
            observed[rng.random(len(observed)) < 1 / 3] = np.nan
        if case == "wrong_lanes" and k in MISLABELLED_DEMOS:
            args = args + np.array([rng.choice([-1, 1]) * rng.uniform(1, 3.5), 0])
        problems.append(build_problem(args, (-LIMITS, LIMITS) if case == "saturated" else None))
        demos.append(fp.Demo(observed[:, :2], observed=[0, 1]) if case == "positions" else observed)
    return problems, demos


def main(first_seed=1000, count=30, cases=CASES):
    fp.learn(*build_recordings("given", 0))
    print("case          median error  cover  converged  their cover  outliers right  seconds")
    for case in cases.replace(",", " ").split():
        rows = []
        for seed in range(int(first_seed), int(first_seed) + int(count)):
            problems, demos = build_recordings(case, seed)
            start_time = time.perf_counter()
            fit = fp.learn(problems, demos)
            low, high = fit.intervals().T
            rows.append([
                np.linalg.norm(fit.weights - WEIGHTS) / np.linalg.norm(WEIGHTS),
                np.mean((low <= WEIGHTS) & (high >= WEIGHTS)),
                fit.converged,
                fit.outliers == MISLABELLED_DEMOS * (case == "wrong_lanes"),
                time.perf_counter() - start_time,
            ])  # fmt: skip
        errors, coverage, converged, outliers_match, seconds = np.array(rows).T
        converged_coverage = f"{coverage[converged > 0].mean():.0%}" if converged.any() else "-"
        print(
            f"{case:12}{np.median(errors):14.3f}{coverage.mean():7.0%}{converged.sum():11.0f}{converged_coverage:>13}"
            f"{outliers_match.sum():16.0f}{np.median(seconds):9.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
