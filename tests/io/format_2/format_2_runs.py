"""The runs stored in this directory. Release 8dee855 wrote them by running this file."""

from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import format_1_runs
import numpy as np

import fastpirl as fp

DIRECTORY = Path(__file__).parent


def simulate_integrator(controls):
    positions = np.cumsum(controls[:, :, 0], axis=1) / controls.shape[1]
    return np.column_stack([((positions - 1) ** 2).mean(axis=1), (positions[:, -1] - 2) ** 2])


def compute_tracking_errors(t, x, u, args):
    return (x[0] - args.target) ** 2, args.gains[0, 1] * x[1] ** 2


FUNCTIONS = [*format_1_runs.FUNCTIONS, simulate_integrator, compute_tracking_errors]


def load_result(name):
    return fp.load(DIRECTORY / f"{name}.h5", functions=FUNCTIONS)


def build_pendulum_problem(**options):
    system = fp.System(
        format_1_runs.pendulum, [0.3, 0], n_controls=1, n_steps=12, args=[9.81], **options
    )
    args = {"target": 0.8, "gains": np.eye(2)[::-1]}
    return fp.Problem(system, fp.Features(compute_tracking_errors, args=args))


def iterate_paper_solver(**options):
    return fp.solve_steps(*format_1_runs.build_paper_problem(), **options)


def iterate_pendulum_solver(**options):
    return fp.solve_steps(build_pendulum_problem(bounds=(-9, 9)), [5, 0.1], **options)


def iterate_estimator(**options):
    return fp.learn_steps(
        format_1_runs.build_paper_problem()[0], load_result("multistart"), **options
    )


# Each takes `out` and `resume`, and is stored both finished and after its first iteration.
ITERATIVE_RUNS = {
    "multistart": partial(iterate_paper_solver, n_starts=3),
    "pi2": partial(iterate_paper_solver, method="pi2", n_samples=8, max_iter=4, reuse=True),
    "system_pi2": partial(iterate_pendulum_solver, method="pi2", n_samples=16, max_iter=4),
    "mppi": partial(iterate_pendulum_solver, method="mppi", n_samples=32, max_iter=4),
    "cem": partial(iterate_pendulum_solver, method="cem", n_samples=64, max_iter=4),
    "maxent": iterate_estimator,
    "paper": partial(iterate_estimator, method="paper", max_iter=4),
    "apprenticeship": partial(iterate_estimator, method="apprenticeship", max_iter=4),
}


def fit_moving_obstacles():
    demos = format_1_runs.make_reach_demos()
    problem = fp.Problem.from_demos(demos, n_steps=16, n_basis=4)
    tracks = [
        fp.Obstacles([[[0.5, -0.2 + shift]], [[0.5, 0.1 + shift]]], radii=0.1, times=[0, 2])
        for shift in (0, 0.05, -0.05, 0.1)
    ]
    return fp.learn([problem.with_obstacles(track) for track in tracks], demos, groups=[0, 0, 1, 2])


def fit_noisy_recordings():
    rng = np.random.default_rng(0)
    demos = []
    for demo in format_1_runs.make_reach_demos():
        positions = demo.positions + rng.normal(0, 0.005, demo.positions.shape)
        positions[5, 1] = np.nan
        demos.append(fp.Demo(positions, demo.times))
    return fp.learn(fp.Problem.from_demos(demos, n_steps=16, n_basis=4), demos)


def fit_orientations():
    demos = []
    for demo in format_1_runs.make_reach_demos():
        half_angles = demo.positions[:, 1:] + 0.5 * demo.positions[:, :1]
        quaternions = np.hstack([np.cos(half_angles), np.sin(half_angles) * [0.6, 0, 0.8]])
        demos.append(fp.Demo(np.hstack([demo.positions, quaternions]), demo.times))
    problem = fp.Problem.from_demos(demos, quaternion=[2, 3, 4, 5], n_steps=16, n_basis=4)
    return fp.learn(problem, demos)


def fit_noisy_system():
    problem = build_pendulum_problem(integrator="rk4", n_basis=4)
    rng = np.random.default_rng(0)
    paths = [fp.solve(problem.between([start, 0]), [5, 0.1]).path for start in (0.3, -0.2, 0.1)]
    return fp.learn(problem, [path + rng.normal(0, 1e-3, path.shape) for path in paths])


def fit_gaussian_model():
    problem = fp.Problem(fp.DMP([0, 0], [1, 0], n_steps=16, n_basis=4), fp.Effort("velocity"))
    batch = fp.sample(problem, 6, noise=20.0, paths=True)
    return fp.learn(problem, list(batch.paths))


def fit_feature_arrays():
    rng = np.random.default_rng(0)
    return fp.learn_from_features(rng.normal(-0.5, 1, (20, 2)), rng.normal(size=(200, 2)))


def fit_gridworld():
    world = fp.mdp.gridworld(3, horizon=6)
    weights = np.linspace(0, 2, len(world.names))
    return fp.mdp.learn(world, fp.mdp.sample(world, weights, 30))


def solve_external_problem():
    controls = fp.Controls(n_controls=1, n_steps=6, n_basis=3, bounds=(-4, 4))
    features = fp.ExternalFeatures(simulate_integrator, names=["tracking", "terminal"])
    return fp.solve(fp.Problem(controls, features), [3.0, 0.5], n_starts=0)


SAVED_RESULTS = {
    "gaussian": fit_gaussian_model,
    "recordings": format_1_runs.fit_recordings,
    "cost_map": partial(format_1_runs.fit_recordings, cost_map=True),
    "positions": partial(format_1_runs.fit_recordings, positions=True),
    "moving_obstacles": fit_moving_obstacles,
    "noisy_recordings": fit_noisy_recordings,
    "orientations": fit_orientations,
    "noisy_system": fit_noisy_system,
    "imitation": lambda: fp.load(format_1_runs.DIRECTORY / "imitation.h5"),
    "estimate": fit_feature_arrays,
    "mdp": fit_gridworld,
    "routes": format_1_runs.fit_routes,
    "grid": format_1_runs.solve_grid_cost_problem,
    "driven": format_1_runs.solve_plant_problem,
    "external": solve_external_problem,
}

# The start and goal of the plan that is stored for each of these fits.
PLAN_ENDPOINTS = {
    "recordings": ([0, 0.05], [1.05, 0]),
    "cost_map": ([0, 0.05], [1.05, 0]),
    "positions": ([0, 0.05], [1.05, 0]),
    "moving_obstacles": ([0, 0.05], [1.05, 0]),
    "noisy_recordings": ([0, 0.05], [1.05, 0]),
    "imitation": ([0, 0.05], [1.05, 0]),
    "orientations": ([0, 0.05, 1, 0, 0, 0], [1.05, 0, 0.8, 0.36, 0, 0.48]),
}

if __name__ == "__main__":
    for name, iterate in ITERATIVE_RUNS.items():
        list(iterate(out=DIRECTORY / f"{name}.h5", overwrite=True))
        list(islice(iterate(out=DIRECTORY / f"{name}_unfinished.h5", resume=True), 1))
    for name, options in {"local": {"n_samples": 50}, "kkt": {}}.items():
        list(
            iterate_estimator(method=name, out=DIRECTORY / f"{name}.h5", overwrite=True, **options)
        )
    list(iterate_pendulum_solver(n_starts=2, out=DIRECTORY / "system.h5", overwrite=True))
    for name, compute_result in SAVED_RESULTS.items():
        fp.save(compute_result(), DIRECTORY / f"{name}.h5", overwrite=True)
    for name, endpoints in PLAN_ENDPOINTS.items():
        fp.save(load_result(name).plan(*endpoints), DIRECTORY / f"{name}_plan.h5", overwrite=True)
    format_1_runs.sample_paths(out=DIRECTORY / "samples.h5", overwrite=True)
    with suppress(KeyboardInterrupt):
        format_1_runs.sample_paths(
            out=DIRECTORY / "samples_unfinished.h5", executor=format_1_runs.InterruptingExecutor()
        )
