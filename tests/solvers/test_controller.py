"""The receding-horizon controller."""

import math
import tracemalloc

import numpy as np
import pytest
from control_tasks import TASKS
from numpy.testing import assert_allclose

import fastpirl as fp

METHODS = ["multistart", "ddp", "mppi", "cem", "pi2"]


def simulate_closed_loop(controller, task, n_ticks):
    """The states of a closed loop on Euler steps, with a horizon of 40."""
    dynamics = task.functions(math)[0]
    states = [np.array(task.start, float)]
    for _ in range(n_ticks):
        control = controller.step(states[-1])
        assert (np.abs(control) <= task.limits).all()
        states.append(
            states[-1] + task.duration / 40 * np.array(dynamics(0, states[-1], control, ()))
        )
    return np.array(states)


@pytest.mark.parametrize("n_basis", [None, 10])
@pytest.mark.parametrize("method", METHODS)
def test_quadrotor_reaches_target_with_default_options(method, n_basis):
    task = TASKS["quadrotor"]
    states = simulate_closed_loop(
        fp.Controller(task.problem(40, n_basis), task.weights, method=method), task, 130
    )
    assert np.linalg.norm(states[-1, :3] - [2, 1, 1.5]) < (0.01 if method in METHODS[:2] else 0.15)


@pytest.mark.parametrize("seed", range(1, 9))
def test_sampled_plan_with_bases_stays_stable_under_model_error(seed):
    task = TASKS["quadrotor"]
    controller = fp.Controller(task.problem(40, 10), task.weights, method="mppi", seed=seed)
    states = simulate_closed_loop(controller, task, 130)
    assert np.linalg.norm(states[-1, :3] - [2, 1, 1.5]) < 0.05


def test_replanned_control_matches_full_solve():
    task = TASKS["bicycle"]
    problem = task.problem(40)
    controller = fp.Controller(problem, task.weights)
    state = simulate_closed_loop(controller, task, 20)[-1] + [0, 0.3, 0, 0]
    assert_allclose(
        controller.step(state),
        fp.solve(problem.between(state), task.weights).controls[0],
        atol=1e-3,
    )


def compute_puck_rates(t, x, u, args):
    return x[2], x[3], u[0] + args.wind, u[1] - args.drag * x[3]


def compute_target_errors(t, x, u, args):
    return (x[0] - args[0]) ** 2 + (x[1] - args[1]) ** 2, x[2] ** 2 + x[3] ** 2


def build_puck_problem(target=(0, 0), wind=0.0, centres=((9, 9),)):
    system = fp.System(
        compute_puck_rates,
        np.zeros(4),
        n_controls=2,
        duration=2,
        n_steps=25,
        args={"wind": wind, "drag": 0.1},
    )
    return fp.Problem(
        system,
        [
            fp.Features(compute_target_errors, args=target),
            fp.Obstacles(centres, radii=0.2, margin=0.1),
        ],
    )


@pytest.mark.parametrize("centres", [[[0.5, 0.1]], [[0.5, 0.1], [0.8, -0.6]]])
def test_updated_args_and_obstacles_match_rebuilt_problem(centres):
    problem = build_puck_problem()
    weights = [5, 0.5, 3]
    controller = fp.Controller(problem, weights, max_iter=50)
    initial_cost = problem.cost(np.ones(50), weights)
    controller.step(np.zeros(4))
    changes = {
        "args": {compute_target_errors: [1, 0], compute_puck_rates: {"wind": 0.4}},
        "obstacles": fp.Obstacles(centres, radii=0.2),
    }
    for updates in (changes, {}):
        controller.step(np.zeros(4), **updates)
        assert controller.cost == pytest.approx(
            build_puck_problem([1, 0], 0.4, centres).cost(controller.theta, weights), rel=1e-4
        )
    assert controller.cost == pytest.approx(
        fp.solve(
            build_puck_problem([1, 0], 0.4, centres), weights, theta=controller.theta, n_starts=0
        ).cost,
        rel=1e-4,
    )
    assert problem.cost(np.ones(50), weights) == initial_cost


@pytest.mark.parametrize("method", METHODS[:4])
def test_step_allocates_no_buffers(method):
    task = TASKS["quadrotor"]
    controller = fp.Controller(task.problem(40), task.weights, method=method, threads=1)
    simulate_closed_loop(controller, task, 3)
    tracemalloc.start()
    for _ in range(20):
        tracemalloc.reset_peak()
        controller.step(task.start)
        current, peak = tracemalloc.get_traced_memory()
        assert peak - current < 4000  # the control, and the views and argument types of a call
    tracemalloc.stop()


@pytest.mark.parametrize("method", METHODS)
def test_controller_started_at_target_tracks_target_change(method):
    controller = fp.Controller(build_puck_problem(), [5, 0.5, 3], method=method)
    state = np.array([1e-6, 0, 0, 0])
    for tick in range(80):
        force = controller.step(state, args={compute_target_errors: [tick > 5, 0.0]})
        state = state + 0.08 * np.array([*state[2:], force[0], force[1] - 0.1 * state[3]])
    assert_allclose(state, [1, 0, 0, 0], atol=0.03)


def test_invalid_step_arguments_raise_and_leave_controller_unchanged():
    controller = fp.Controller(build_puck_problem([1, 0]), [5, 0.5, 3])
    first = controller.step(np.zeros(4))
    for state, options, message in [
        ([0, 0], {}, r"state must have shape \(4,\)"),
        ([0, 0, np.nan, 0], {}, "state contains NaN"),
        (
            np.zeros(4),
            {"args": {compute_target_errors: [1, 2, 3]}},
            "args of compute_target_errors must have the shape",
        ),
        (np.zeros(4), {"args": {simulate_closed_loop: [1]}}, "not one of the problem's functions"),
        (np.zeros(4), {"obstacles": fp.Obstacles([[0] * 5], radii=1)}, "5-D"),
    ]:
        with pytest.raises(ValueError, match=message):
            controller.step(state, **options)
    assert_allclose(controller.step(np.zeros(4)), first, atol=1e-3)
    with pytest.raises(TypeError, match="must be a System"):
        fp.Controller(*fp.paper_problem())
