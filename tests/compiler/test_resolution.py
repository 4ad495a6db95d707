"""The default resolution keeps the discretization error of paths and costs within tolerance."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from control_tasks import TASKS
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import fastpirl as fp
from fastpirl.compiler.resolution import TABLEAUS

m = fp.math


def build_second_order_dynamics(force):
    return lambda t, x, u, args: (x[1], force(t, x[0], x[1], u[0]))


def compute_state_cost(t, x, u, args):
    return x[0] ** 2 + 0.1 * x[1] ** 2


# The dynamics, the start and the duration. Each is to be brought to rest at zero.
SYSTEMS = {
    "spring": (build_second_order_dynamics(lambda t, x, v, u: u - 9.81 * x), [1, 0], 10),
    "stiff spring": (build_second_order_dynamics(lambda t, x, v, u: u - 400 * x - v), [0.1, 0], 1),
    "ringing": (build_second_order_dynamics(lambda t, x, v, u: u - 40_000 * x - v), [0.01, 0], 1),
    "overdamped": (
        build_second_order_dynamics(lambda t, x, v, u: 100 * u - 900 * v - x),
        [1, 0],
        5,
    ),
    "van der Pol": (
        build_second_order_dynamics(lambda t, x, v, u: u + 5 * (1 - x * x) * v - x),
        [2, 0],
        2.5,
    ),
    "Duffing": (
        build_second_order_dynamics(lambda t, x, v, u: u + x - 30 * x**3 - 0.1 * v),
        [1.5, 0],
        4,
    ),
    "forced": (
        build_second_order_dynamics(lambda t, x, v, u: u - x + 5 * m.sin(40 * t)),
        [1, 0],
        5,
    ),
    "drag": (build_second_order_dynamics(lambda t, x, v, u: u - 3 * v * abs(v)), [2, 6], 3),
    "friction": (build_second_order_dynamics(lambda t, x, v, u: u - 2 * m.tanh(50 * v)), [1, 0], 3),
    "inverted": (build_second_order_dynamics(lambda t, x, v, u: u + 9.81 * m.sin(x)), [0.5, 0], 3),
    "wall": (
        build_second_order_dynamics(lambda t, x, v, u: u + 5000 * max(0.0, -x - 0.1)),
        [1, -8],
        2,
    ),
    "motor": (
        lambda t, x, u, args: (x[1], 20 * x[2] - x[1], 1000 * (u[0] - x[2] - 0.1 * x[1])),
        [1, 0, 0],
        1,
    ),
    "Lorenz": (
        lambda t, x, u, args: (
            10 * (x[1] - x[0]),
            x[0] * (28 - x[2]) - x[1] + u[0],
            x[0] * x[1] - 8 / 3 * x[2],
        ),
        [1, 1, 20],
        1,
    ),
    "predators": (
        lambda t, x, u, args: ((x[0] + 1) * (u[0] / 10 - x[1]), (x[1] + 1) * 3 * x[0]),
        [0.8, -0.5],
        8,
    ),
    "Mathieu": (
        build_second_order_dynamics(lambda t, x, v, u: u - (25 + 20 * m.cos(10 * t)) * x),
        [0.3, 0],
        4,
    ),
}


def compute_replay_error(solution, dynamics):
    """The maximum error from SciPy's path under the same controls, as a fraction of a state's range."""
    states = [solution.path[0]]
    for span, u in zip(itertools.pairwise(solution.times), solution.controls, strict=True):
        states.append(
            solve_ivp(dynamics, span, states[-1], "DOP853", args=(u, ()), rtol=1e-11, atol=1e-12).y[
                :, -1
            ]
        )
    return (np.abs(solution.path - states).max(axis=0) / np.ptp(states, axis=0)).max()


@pytest.mark.parametrize("name", SYSTEMS)
def test_default_path_matches_solve_ivp(name):
    dynamics, start, duration = SYSTEMS[name]
    system = fp.System(dynamics, start, n_controls=1, duration=duration)
    problem = fp.Problem(system, fp.Features(compute_state_cost, terminal=compute_state_cost))
    solution = fp.solve(problem, [1, 100], n_starts=0)
    assert solution.converged, solution.message
    assert solution.cost == solution.problem.cost(solution.theta, [1, 100])
    assert solution.problem is problem or name == "wall"  # An impact may need more substeps.
    assert compute_replay_error(solution, dynamics) < 0.01


@pytest.mark.parametrize("name", TASKS)
def test_control_task_path_matches_solve_ivp(name):
    task = TASKS[name]
    solution = fp.solve(task.problem(100, integrator=None), task.weights, n_starts=0)
    assert solution.converged, solution.message
    assert compute_replay_error(solution, task.functions(math)[0]) < 0.01


@pytest.mark.parametrize(("method", "order"), [("rk4", 4), ("dopri5", 5)])
def test_tableau_has_expected_convergence_order(method, order):
    def compute_error(n_steps):
        table = TABLEAUS[method]
        y = 1.0
        for step in range(n_steps):
            stage_derivatives = np.zeros(len(table) - 1)
            for s, (offset, *weights) in enumerate(table[:-1]):
                stage_derivatives[s] = np.cos((step + offset) / n_steps) * (
                    y + stage_derivatives @ weights / n_steps
                )
            y += stage_derivatives @ table[-1, 1:] / n_steps
        return abs(y - np.exp(np.sin(1)))

    assert np.log2(compute_error(16) / compute_error(32)) == pytest.approx(order, abs=0.3)


def test_rk4_matches_reference_and_reports_discretization_error():
    dynamics, start, _ = SYSTEMS["Mathieu"]
    problem = fp.Problem(
        fp.System(dynamics, start, n_controls=1, duration=4, n_steps=20, integrator="rk4"),
        fp.Features(compute_state_cost),
    )
    controls = np.linspace(-1, 1, 20)
    x = np.array(start)
    for t, u in zip(problem.policy.times, controls, strict=False):
        stage_derivatives = [0]
        for offset in (0, 0.1, 0.1, 0.2):
            stage_derivatives.append(
                np.array(dynamics(t + offset, x + offset * stage_derivatives[-1], [u], ()))
            )
        x = x + 0.2 / 6 * (
            stage_derivatives[1]
            + 2 * stage_derivatives[2]
            + 2 * stage_derivatives[3]
            + stage_derivatives[4]
        )
    assert_allclose(problem.path(controls)[-1], x, rtol=1e-12)
    solution = fp.solve(problem, [0.01])
    assert not solution.converged
    assert "finer time grid" in solution.message
    assert fp.solve(replace(problem, policy=replace(problem.policy, substeps=8)), [0.01]).converged


def test_unstable_path_is_accurate_under_the_gains_that_the_message_names():
    dynamics, start, _ = SYSTEMS["van der Pol"]
    system = fp.System(dynamics, start, n_controls=1, duration=10)
    solution = fp.solve(fp.Problem(system, fp.Features(compute_state_cost)), [1], n_starts=0)
    assert compute_replay_error(solution, dynamics) > 0.01
    assert solution.converged
    assert "gains" in solution.message
    state = solution.states[0]
    for step, (control, gain) in enumerate(zip(solution.controls, solution.gains, strict=True)):
        u = control + gain @ (state - solution.states[step])
        times = solution.times[step : step + 2]
        state = solve_ivp(dynamics, times, state, args=(u, ()), rtol=1e-10, atol=1e-12).y[:, -1]
        assert_allclose(state, solution.states[step + 1], atol=1e-5)


def test_running_cost_matches_closed_form_integral():
    system = fp.System(SYSTEMS["spring"][0], [1, 0], n_controls=1, duration=10, n_steps=12)
    actual = fp.Problem(system, fp.Features(lambda t, x, u, args: (x[0] ** 2, t))).feature_values(
        np.zeros(12)
    )
    rate = np.sqrt(9.81)
    assert_allclose(actual, [5 + np.sin(20 * rate) / (4 * rate), 50], rtol=5e-3)


def upsample_path(path):
    indices = np.linspace(0, len(path) - 1, 200 * len(path))
    return np.column_stack([np.interp(indices, np.arange(len(path)), x) for x in path.T])


def test_solution_avoids_obstacle_thinner_than_a_step():
    wall = fp.Obstacles([[0.5, 0]], sizes=[[0.01, 0.6]], margin=0.002)
    solution = fp.solve(fp.Problem(fp.DMP([0, 0], [1, 0]), wall), [1e4])
    assert solution.converged
    assert wall.clearance(solution.path) > 0


def compute_ridge_height(t, x, u, args):
    return m.exp(-0.5 * ((x[0] - 0.5) / 0.002) ** 2)


@pytest.mark.parametrize("is_built_in", [True, False])
def test_cost_includes_feature_narrower_than_a_step(is_built_in):
    ridge = (
        fp.GaussianSums([[[0.5, 0]]], [[np.diag([0.002, 100]) ** 2]])
        if is_built_in
        else fp.Features(compute_ridge_height)
    )
    problem = fp.Problem(fp.DMP([0, 0], [1, 0]), ridge)
    solution = fp.solve(problem, [500])
    expected_integral = compute_ridge_height(0, upsample_path(solution.path).T, (), ()).mean()
    assert solution.converged
    assert solution.cost == pytest.approx(
        problem.cost(solution.theta, [0]) + 500 * expected_integral, rel=0.02
    )


def test_converged_is_false_for_undersampled_feature():
    solution = fp.solve(
        fp.Problem(fp.DMP([0, 0], [1, 0], substeps=1), fp.Features(compute_ridge_height)), [500]
    )
    assert not solution.converged
    assert "finer time grid" in solution.message


def test_problem_builds_when_dynamics_raise_on_trial_rollouts():
    def integrate_within_domain(t, x, u, args):
        if abs(x[0]) > 0.5:
            raise ValueError("x[0] is outside the domain")
        return (u[0],)

    assert fp.Problem(fp.System(integrate_within_domain, [0], n_controls=1)).path(
        np.full(100, 0.1)
    )[-1] == pytest.approx(0.1)
