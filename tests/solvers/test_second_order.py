"""DDP and Newton's method, against Riccati's equation, SciPy and fatrop's costs."""

import tracemalloc

import numpy as np
import pytest
from control_tasks import TASKS
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import fastpirl as fp

# From fatrop at 50 Euler steps; `bench/control.py` solves them again.
PEER_COSTS = {
    "pendulum": 7.0340324,
    "arm": 0.56137118,
    "bicycle": 15.909016,
    "cart-pole": 17.693248,
    "quadrotor": 11.342892,
}
A = np.array([[1.02, 0.1], [-0.2, 0.95]])
B = np.array([[0.0, 0.03], [0.1, 0.0]])


def compute_linear_dynamics(t, x, u, args):
    return 1.02 * x[0] + 0.1 * x[1] + 0.03 * u[1], -0.2 * x[0] + 0.95 * x[1] + 0.1 * u[0]


def compute_squared_states(t, x, u, args):
    return x[0] ** 2, x[1] ** 2


@pytest.mark.parametrize("name", TASKS)
def test_single_start_matches_fatrop_cost(name):
    best = fp.solve(TASKS[name].problem(50), TASKS[name].weights, n_starts=0)
    assert best.converged
    assert best.cost == pytest.approx(PEER_COSTS[name], rel=1e-6)
    assert (np.abs(best.controls) <= TASKS[name].limits).all()


def test_gains_and_cost_match_riccati_recursion():
    R = np.array([[0.5, 0.1], [0.1, 0.3]])
    system = fp.System(
        compute_linear_dynamics,
        [1, -2],
        n_controls=2,
        duration=30,
        n_steps=30,
        integrator="discrete",
    )
    best = fp.solve(fp.Problem(system, fp.Features(compute_squared_states), R=R), [2, 0.5])
    value = np.zeros((2, 2))
    gains = []
    for _ in range(30):
        gains.append(-np.linalg.solve(R + B.T @ value @ B, B.T @ value @ A))
        value = np.diag([4, 1]) + A.T @ value @ (A + B @ gains[-1])
    assert best.cost == pytest.approx(system.start @ value @ system.start / 2, rel=1e-10)
    assert_allclose(best.gains, gains[::-1], atol=1e-5)


def test_saturated_control_has_zero_gain():
    task = TASKS["bicycle"]
    best = fp.solve(task.problem(50), task.weights)
    is_saturated = np.abs(best.controls) == task.limits
    assert is_saturated.sum() > 10
    assert not best.gains[is_saturated].any()
    assert best.gains[~is_saturated][:-4].any(axis=1).all()
    assert fp.solve(task.problem(50, 6), task.weights).gains is None


@pytest.mark.parametrize("name", ["pendulum", "arm", "bicycle"])
def test_newton_cost_is_at_most_scipy_cost(name):
    problem = TASKS[name].problem(40, 6)
    weights = TASKS[name].weights
    best = fp.solve(problem, weights)
    scipy_costs = [
        minimize(problem.cost, start, args=(weights,)).fun for start in (best.theta, 0 * best.theta)
    ]
    assert best.converged
    assert best.cost <= min(scipy_costs) * (1 + 1e-6)


@pytest.mark.parametrize("options", [{}, {"pinned": True}, {"settle": 0.2}], ids=str)
@pytest.mark.parametrize("plant", [None, fp.PointMass(offset=[0.1, 0])])
def test_dmp_optimum_is_equal_for_user_and_built_in_features(options, plant):
    def compute_gaussian(t, x, u, args):
        return fp.math.exp(-((x[0] - 0.5) ** 2 + (x[1] - 0.4) ** 2) / 0.08)

    dmp = fp.DMP([0, 0], [1, 1], n_basis=6, n_steps=40, integrator="euler", **options)
    built_in = fp.GaussianSums([[[0.5, 0.4]]], [[0.04 * np.eye(2)]])
    actual, expected = (
        fp.solve(fp.Problem(dmp, f, plant=plant), [9])
        for f in (fp.Features(compute_gaussian), built_in)
    )
    assert actual.converged
    assert actual.cost == pytest.approx(expected.cost, rel=1e-8)


def test_solver_escapes_saddle_point():
    task = TASKS["pendulum"]._replace(start=[0, 0])
    best = fp.solve(task.problem(50), task.weights, n_starts=0)
    assert best.converged
    assert np.cos(best.path[-1, 0]) < -0.99


@pytest.mark.parametrize("seed", range(2))
def test_multistart_finds_fast_swing_up(seed):
    task = TASKS["cart-pole"]._replace(weights=[1, 10, 0.05, 0, 0, 0], limits=[np.inf], duration=4)
    assert fp.solve(task.problem(200), task.weights, seed=seed).cost < 10.46


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e4])
def test_cost_is_invariant_to_units(unit):
    def compute_pendulum_rates(t, x, u, args):
        return x[1], u[0] - args[0] * 9.81 * fp.math.sin(x[0] / args[0])

    def compute_pendulum_features(t, x, u, args):
        return 1 + fp.math.cos(x[0] / args[0]), (x[1] / args[0]) ** 2

    system = fp.System(
        compute_pendulum_rates,
        [0.1 * unit, 0],
        n_controls=1,
        duration=2,
        n_steps=50,
        args=[unit],
        integrator="euler",
    )
    problem = fp.Problem(
        system,
        fp.Features(compute_pendulum_features, terminal=compute_pendulum_features, args=[unit]),
        R=0.02 / unit**2,
    )
    best = fp.solve(problem, TASKS["pendulum"].weights)
    assert best.converged
    assert best.cost == pytest.approx(PEER_COSTS["pendulum"], rel=1e-6)


def test_zero_control_cost_gives_bang_bang_control():
    system = fp.System(
        lambda t, x, u, args: u[0],
        [1],
        n_controls=1,
        duration=2,
        n_steps=20,
        bounds=(-1, 1),
        integrator="euler",
    )
    best = fp.solve(
        fp.Problem(system, fp.Features(lambda t, x, u, args: x[0] ** 2), control_cost=None), [1]
    )
    assert best.converged
    assert_allclose(best.path[:-1, 0], np.maximum(1 - best.times[:-1], 0), atol=1e-4)


def test_nonsmooth_cost_reaches_linear_program_optimum():
    system = fp.System(
        lambda t, x, u, args: u[0],
        [1],
        n_controls=1,
        duration=2,
        n_steps=10,
        bounds=(-1, 1),
        integrator="euler",
    )
    features = fp.Features(lambda t, x, u, args: (abs(x[0]), abs(u[0])))
    # The optimum applies u = −1 until x = 0: ∫|x| = 0.6 and ∫|u| = 1.
    assert fp.solve(
        fp.Problem(system, features, control_cost=None), [1, 0.1]
    ).cost == pytest.approx(0.7, rel=1e-3)


def test_memory_is_linear_in_n_steps():
    task = TASKS["quadrotor"]
    peaks = []
    for n_steps in (300, 300, 3000):
        tracemalloc.start()
        assert fp.solve(task.problem(n_steps), task.weights, n_starts=0).converged
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 11 * peaks[1]


@pytest.mark.parametrize("n_basis", [None, 5])
def test_result_is_bitwise_invariant_to_threads_and_resume(n_basis, tmp_path):
    task = TASKS["cart-pole"]
    problem = task.problem(30, n_basis)
    uninterrupted = fp.solve(problem, task.weights, threads=1)
    for _ in range(uninterrupted.n_iterations):
        step = next(fp.solve_steps(problem, task.weights, out=tmp_path / "run.h5", resume=True))
    assert uninterrupted.n_iterations > 1
    assert (step.finished, step.n_rollouts) == (True, uninterrupted.n_rollouts)
    assert_array_equal(step.theta, uninterrupted.theta)


def test_unrolled_kernel_matches_the_general_one(monkeypatch):
    task = TASKS["arm"]
    general = fp.solve(task.problem(50), task.weights, method="ddp")
    monkeypatch.setattr("fastpirl.solvers.ddp.MAX_UNROLLED_VARIABLES", 16)
    unrolled = fp.solve(task.problem(50), task.weights, method="ddp")
    assert np.array_equal(unrolled.theta, general.theta)
