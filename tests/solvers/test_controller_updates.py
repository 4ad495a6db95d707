"""A Controller whose obstacles move, whose args or globals change, or which is pickled."""

import copy
import math
import pickle

import numpy as np
import pytest
from control_tasks import TASKS
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm

import fastpirl as fp
from fastpirl.compiler import user_functions

METHODS = ["multistart", "mppi", "cem", "pi2"]
TARGET = np.array([1.0])
target = 0.0


def compute_puck_rates(t, x, u, args):
    return x[2], x[3], u[0], u[1]


def compute_lane_errors(t, x, u, args):
    return (x[1] - args[0]) ** 2, (x[2] - 1) ** 2


def build_crossing(start_time=0.0, radius=0.4, margin=0.1):
    """A disc that crosses the lane at x = 3, at time 2.95."""
    centres = [[[3.0, -2.95]], [[3.0, 3.05]]]
    return fp.Obstacles(centres, radii=radius, times=np.array([0, 6]) + start_time, margin=margin)


def build_lane_problem(obstacles, start=(0, 0, 1, 0), **options):
    system = fp.System(compute_puck_rates, start, n_controls=2, duration=1.5, n_steps=15, **options)
    return fp.Problem(system, [*obstacles, fp.Features(compute_lane_errors, args=[0])])


def advance_puck(state, control):
    return state + 0.1 * np.array(compute_puck_rates(0, state, control, ()))


@pytest.mark.parametrize("method", METHODS[:2])
def test_closed_loop_avoids_moving_obstacle_without_updates(method):
    crossing = build_crossing()
    controller = fp.Controller(build_lane_problem([crossing]), [50, 1, 1], method=method)
    states = [np.array([0, 0, 1.0, 0])]
    for _ in range(60):
        states.append(advance_puck(states[-1], controller.step(states[-1])))
    assert crossing.clearance(np.array(states)[:, :2], 0.1 * np.arange(61)) > 0.1


@pytest.mark.parametrize("margin", [0.1, 0.2], ids=["in_place", "rebuilt"])
def test_obstacle_times_are_relative_to_tick_of_update(margin):
    state = np.array([2.0, 0, 1, 0])
    weights = [50, 20, 1, 1]
    options = {"start": state, "integrator": "rk4"}
    problem = build_lane_problem([build_crossing(), build_crossing(23.5)], **options)
    controller = fp.Controller(problem, weights)
    for tick in range(270):
        replacement = build_crossing(0, 0.3, margin) if tick == 240 else None
        controller.step(state, obstacles=replacement)
        if tick in (20, 240, 255, 256, 257, 269):
            time = 0.1 * tick
            first = build_crossing(-time) if tick < 240 else build_crossing(24 - time, 0.3, margin)
            expected = build_lane_problem([first, build_crossing(23.5 - time)], **options)
            assert controller.cost == pytest.approx(expected.cost(controller.theta, weights))


def compute_lag_rates(t, x, u, args):
    return x[1], (u[0] - x[1]) / args[0]


def compute_target_error(t, x, u, args):
    return ((x[0] - TARGET[0]) ** 2,)


def build_lag_controller(lag, features=None, **options):
    system = fp.System(
        compute_lag_rates, [0, 0], n_controls=1, n_steps=20, args=[lag], bounds=(-2, 2)
    )
    problem = fp.Problem(system, features or fp.Features(compute_target_error))
    controller = fp.Controller(problem, [10], **options)
    controller.step([0, 0])
    return controller


def simulate_lag(controller, lags):
    """The final position of the exactly integrated plant, with one lag for each tick."""
    state = np.zeros(2)
    for lag in lags:
        control = controller.step(state, args={compute_lag_rates: [lag]})
        transition = expm(0.05 * np.array([[0, 1, 0], [0, -1 / lag, 1 / lag], [0, 0, 0]]))
        state = transition[:2] @ np.append(state, control)
    return state[0]


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize(
    "lags", [[0.012] * 60, [*np.geomspace(1, 0.004, 30), *[0.004] * 30]], ids=["jump", "ramp"]
)
def test_stiffer_args_increase_substeps(lags, method):
    assert simulate_lag(build_lag_controller(1.0, method=method), lags) == pytest.approx(
        1, abs=0.01
    )


def compute_stiffening_rates(t, x, u, args):
    return x[1], (u[0] - x[1]) * (1 + 90 * fp.math.exp(-(((x[0] - 20) / 3) ** 2)))


def compute_args_error(t, x, u, args):
    return ((x[0] - args.target) ** 2,)


def test_stiffer_state_increases_substeps():
    system = fp.System(compute_stiffening_rates, [0, 0], n_controls=1, n_steps=20, bounds=(-2, 2))
    problem = fp.Problem(system, fp.Features(compute_args_error, args={"target": 20}))
    controller = fp.Controller(problem, [10], max_iter=50)
    controller.step([0, 0])
    controller.step([19.5, 0])
    expected = fp.solve(problem.between([19.5, 0]), [10])
    assert controller.cost == pytest.approx(expected.cost, rel=1e-3)


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize("is_in_place", [True, False])
def test_changed_global_takes_effect(is_in_place, method, monkeypatch):
    monkeypatch.setitem(globals(), "TARGET", np.array([1.0]))
    controller = build_lag_controller(0.1, method=method)
    if is_in_place:
        TARGET[0] = -2
    else:
        globals()["TARGET"] = np.array([-2.0])
    assert simulate_lag(controller, [0.1] * 60) == pytest.approx(-2, abs=0.01)


class Servo:
    def __init__(self):
        self.gain = 1.0
        self.tick_count = 0

    def compute_error(self, t, x, u, args):
        return ((x[0] - self.apply_gain(args.target)) ** 2,)

    def apply_gain(self, value):
        return self.gain * value

    def count_tick(self):
        self.tick_count += 1


def test_only_function_dependencies_trigger_recompilation(monkeypatch):
    servo = Servo()
    controller = build_lag_controller(0.1, fp.Features(servo.compute_error, args={"target": 1}))
    with monkeypatch.context() as patch:
        patch.setattr(user_functions, "FunctionSnapshot", lambda *_: pytest.fail("compiled again"))
        for tick in range(3):
            servo.count_tick()
            patch.setitem(globals(), "target", tick + 1.0)
            controller.step([0, 0])
    servo.gain = -1.5
    assert simulate_lag(controller, [0.1] * 60) == pytest.approx(-1.5, abs=0.01)


@pytest.mark.parametrize("n_basis", [None, 5])
@pytest.mark.parametrize("method", [*METHODS, "ddp"])
def test_pickled_controller_returns_identical_controls(method, n_basis):
    problem = build_lane_problem([build_crossing()], n_basis=n_basis)
    options = {} if method in ("multistart", "ddp") else {"n_samples": 64}
    controller = fp.Controller(problem, [50, 1, 1], method=method, max_iter=2, **options)
    updates = {
        2: {"args": {compute_lane_errors: [0.3]}},
        3: {"obstacles": build_crossing(-1, 0.3)},
        7: {"obstacles": build_crossing(-2, 0.3, margin=0.2)},
    }
    copies = []
    state = np.array([1.0, 0, 1, 0])
    for tick in range(12):
        if tick in (0, 5, 9):
            copies.append(pickle.loads(pickle.dumps(controller)))
        if tick == 6:
            copies.append(copy.deepcopy(controller))
        control = controller.step(state, **updates.get(tick, {}))
        for other in copies:
            assert_array_equal(other.step(state, **updates.get(tick, {})), control)
        state = advance_puck(state, control)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", METHODS[1:])
def test_sampling_controller_rejects_disturbances_on_cart_pole(method, seed):
    task = TASKS["cart-pole"]
    compute_rates = task.functions(math)[0]
    controller = fp.Controller(task.problem(40), task.weights, method=method, seed=seed)
    state = np.array([0, np.pi, 0, 0])
    for tick in range(60):
        state = state + 0.05 * np.array(compute_rates(0, state, controller.step(state), ()))
        state[3] += {5: 0.5, 25: -0.5}.get(tick, 0)
        assert abs(state[1] - np.pi) < 0.15
    assert_allclose(state[[1, 3]], [np.pi, 0], atol=0.05)
