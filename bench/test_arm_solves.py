"""`solve` on one thread with no initial guess, against Crocoddyl's FDDP."""

from functools import cache, partial

import numpy as np
import pytest
from robot_tasks import REACHES, WEIGHTS
from support import compare_with, get_dataset_directory, parametrize_sizes

import fastpirl as fp

N_POSES = 20
VARIANTS = {
    "ddp": ("ddp", True),
    "default search": ("multistart", True),
    "default search, integrator and torque limits": ("multistart", False),
}


@cache
def build_peer_jobs(name):
    from peers.rigid_body import build_crocoddyl_solve

    reach = REACHES[name]
    return [
        build_crocoddyl_solve(reach, reach.draw_initial_angles(100 + k)) for k in range(N_POSES)
    ]


@compare_with("crocoddyl")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", REACHES)
def test_reach(measure, notes, implementation, name, variant):
    """Crocoddyl solves the problem with Euler steps and no limits in every group."""
    reach = REACHES[name]
    method, is_discrete = VARIANTS[variant]
    directory = get_dataset_directory("robots")
    problems = [
        reach.build_problem(directory, reach.draw_initial_angles(100 + k), is_discrete=is_discrete)
        for k in range(N_POSES)
    ]

    def solve_all():
        return [fp.solve(problem, WEIGHTS, method=method, threads=1) for problem in problems]

    measure = partial(
        measure, operation=f"{name} reach, {variant}", size=f"{N_POSES} poses", rounds=3
    )
    if implementation == "fastpirl":
        notes["converged"] = sum(best.converged for best in measure(solve_all, trace_memory=False))
        return
    peer_costs = np.array(measure(lambda: [job() for job in build_peer_jobs(name)]))
    ratios = [best.cost for best in solve_all()] / peer_costs
    notes["largest cost ratio"] = ratios.max()


@pytest.mark.parametrize("implementation", ["fastpirl"])
@parametrize_sizes("n_steps", [500], [5000])
def test_long_horizon(measure, notes, n_steps):
    reach = REACHES["Panda"]
    problem = reach.build_problem(get_dataset_directory("robots"), reach.initial_angles, n_steps)
    job = partial(fp.solve, problem, WEIGHTS, method="ddp", threads=1)
    best = measure(job, "Panda reach, ddp", f"{n_steps} steps", work=n_steps, rounds=3)
    notes.update(converged=best.converged, iterations=best.n_iterations)


def build_unicycle(n_steps):
    """Crocoddyl's `ActionModelUnicycle`, and the same problem."""

    def take_step(t, x, u, args):
        return x[0] + 0.1 * u[0] * np.cos(x[2]), x[1] + 0.1 * u[0] * np.sin(x[2]), x[2] + 0.1 * u[1]

    def compute_cost(t, x, u, args):
        return 50 * np.dot(x, x)

    system = fp.System(
        take_step,
        [-1, -1, 1],
        n_controls=2,
        duration=n_steps,
        n_steps=n_steps,
        integrator="discrete",
    )
    problem = fp.Problem(system, fp.Features(compute_cost, terminal=compute_cost), R=1)
    return problem, lambda crocoddyl: crocoddyl.ActionModelUnicycle()


def build_regulator(n_states, n_controls):
    """Crocoddyl's `ActionModelLQR` with dense random dynamics, and the same problem."""
    rng = np.random.default_rng(0)
    A = np.eye(n_states) + rng.normal(0, 0.1 / n_states**0.5, (n_states, n_states))
    B = rng.normal(0, 0.1, (n_states, n_controls))

    def take_step(t, x, u, args):
        return A @ x + B @ u

    def compute_cost(t, x, u, args):
        return np.dot(x, x) / 2

    system = fp.System(
        take_step, np.ones(n_states), n_controls=n_controls, duration=100, integrator="discrete"
    )
    problem = fp.Problem(system, fp.Features(compute_cost, terminal=compute_cost), R=1)
    matrices = (
        A,
        B,
        np.eye(n_states),
        np.eye(n_controls),
        0 * B,
        *map(np.zeros, (n_states, n_states, n_controls)),
    )
    return problem, lambda crocoddyl: crocoddyl.ActionModelLQR(*matrices)


BUILT_IN_MODELS = {
    "unicycle, 20 steps": partial(build_unicycle, 20),
    "unicycle, 200 steps": partial(build_unicycle, 200),
    "LQR, 12 states": partial(build_regulator, 12, 4),
    "LQR, 37 states": partial(build_regulator, 37, 12),
}


@compare_with("crocoddyl")
@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_built_in_model(measure, implementation, name):
    problem, build_model = BUILT_IN_MODELS[name]()
    solve = partial(fp.solve, problem, [1, 1], method="ddp", threads=1)
    if implementation == "fastpirl":
        measure(solve, "Crocoddyl's C++ model", name)
        return
    import crocoddyl

    model = build_model(crocoddyl)
    system = problem.policy
    solver = crocoddyl.SolverFDDP(
        crocoddyl.ShootingProblem(np.array(system.start), [model] * system.n_steps, model)
    )
    measure(lambda: solver.solve([], [], 200), "Crocoddyl's C++ model", name)
    assert solve().cost <= solver.cost * (1 + 1e-6)
