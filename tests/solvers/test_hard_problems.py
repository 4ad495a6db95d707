"""Unstable, stiff, discontinuous and badly scaled problems, with default options."""

import math

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from robot_tasks import REACHES, WEIGHTS

import fastpirl as fp


def compute_energy(t, x, u, args):
    return x[0] ** 2 + x[1] ** 2


def compute_pendulum_rates(t, x, u, args):
    return x[1], u[0] - args[0] * math.sin(x[0])


def compute_upright(t, x, u, args):
    return 1 + math.cos(x[0]), x[1] ** 2


def build_pendulum(start, gravity, n_steps=30, **options):
    system = fp.System(
        compute_pendulum_rates, start, n_controls=1, n_steps=n_steps, args=[gravity], **options
    )
    return fp.Problem(system, fp.Features(compute_upright))


@pytest.mark.parametrize("method", ["ddp", "multistart"])
@pytest.mark.parametrize(("name", "crocoddyl_cost"), [("UR5", 3.12451), ("Panda", 2.63782)])
def test_arm_reaches_crocoddyl_cost_with_no_guess(real_data, name, crocoddyl_cost, method):
    reach = REACHES[name]
    problem = reach.build_problem(real_data / "robots", reach.initial_angles)
    best = fp.solve(problem, WEIGHTS, method=method)
    assert best.converged
    assert best.cost == pytest.approx(crocoddyl_cost, abs=1e-5)
    assert best.cost == problem.cost(best.theta, WEIGHTS)
    assert_array_equal(best.states, problem.path(best.theta))


def test_arm_with_default_integrator_and_torque_limits_needs_few_substeps(real_data):
    reach = REACHES["UR5"]
    problem = reach.build_problem(real_data / "robots", reach.initial_angles, is_discrete=False)
    best = fp.solve(problem, WEIGHTS)
    assert best.converged
    assert best.cost == pytest.approx(3.12451, rel=5e-3)
    assert best.problem.simulator.resolution.substeps <= 2


def compute_unstable_rates(t, x, u, args):
    return x[1], 9 * x[0] + u[0]


@pytest.mark.parametrize("method", ["ddp", "multistart"])
@pytest.mark.parametrize("integrator", ["euler", None])
def test_unstable_regulator_matches_riccati(method, integrator):
    dt = 8 / 200
    A = np.array([[1, dt], [9 * dt, 1]])
    B = np.array([[0], [dt]])
    P = np.zeros((2, 2))
    for _ in range(200):
        gain = np.linalg.solve(0.01 * dt + B.T @ P @ B, B.T @ P @ A)
        P = dt * np.eye(2) + A.T @ P @ (A - B @ gain)
    if integrator is None:
        P = scipy.linalg.solve_continuous_are([[0, 1], [9, 0]], [[0], [1]], np.eye(2), 0.01)
    system = fp.System(
        compute_unstable_rates,
        [0.1, 0],
        n_controls=1,
        duration=8,
        n_steps=200,
        integrator=integrator,
    )
    best = fp.solve(fp.Problem(system, fp.Features(compute_energy)), [1], method=method)
    assert best.converged
    assert best.cost == pytest.approx(0.01 * P[0, 0], rel=1e-9 if integrator else 5e-3)


def test_ddp_follows_the_states_of_a_solution_passed_as_theta():
    def solve_from(start, **options):
        system = fp.System(
            compute_unstable_rates,
            start,
            n_controls=1,
            duration=12,
            n_steps=200,
            integrator="euler",
        )
        return fp.solve(
            fp.Problem(system, fp.Features(compute_energy)), [1], method="ddp", **options
        )

    first = solve_from([0.1, 0])
    assert solve_from([0.2, 0], theta=first).cost == pytest.approx(4 * first.cost, rel=1e-8)


def compute_lag_rates(t, x, u, args):
    return x[1], (u[0] - x[1]) / args[0]


def test_stiff_dynamics_are_solved_or_named():
    def solve_with_lag(lag):
        system = fp.System(
            compute_lag_rates, [1, 0], n_controls=1, duration=2, n_steps=40, args=[lag]
        )
        return fp.solve(fp.Problem(system, fp.Features(compute_energy)), [1], method="ddp")

    # Without the lag, the cost is √1.01 tanh(2 / √1.01).
    assert solve_with_lag(1e-4).cost == pytest.approx(
        1.01**0.5 * math.tanh(2 / 1.01**0.5), rel=1e-3
    )
    with pytest.raises(ValueError, match="too stiff: a time constant of 1e-05"):
        solve_with_lag(1e-5)


def test_warm_starts_are_smooth_enough_for_an_outer_least_squares():
    true_parameters = np.array([5.0, 0.1, 9.81])
    last = [None]

    def solve_path(parameters):
        problem = build_pendulum([1, 0], parameters[2], 40, integrator="euler")
        last[0] = fp.solve(problem, parameters[:2], theta=last[0], n_starts=0)
        return last[0].path.ravel()

    target = solve_path(true_parameters)
    outer = scipy.optimize.least_squares(
        lambda logs: solve_path(np.exp(logs)) - target, np.log([3, 0.2, 8])
    )
    assert_allclose(np.exp(outer.x), true_parameters, rtol=1e-5)


def test_tolerance_sets_the_iteration_count():
    problem = build_pendulum([0.1, 0], 9.81, integrator="euler")
    for method in ("ddp", "lbfgs"):
        loose, tight = (
            fp.solve(problem, [5, 0.1], method=method, tolerance=t) for t in (1e-2, 1e-12)
        )
        assert loose.n_iterations < tight.n_iterations
        assert tight.cost <= loose.cost


def test_default_search_rarely_misses_the_best_swing_up():
    rng = np.random.default_rng(1)
    costs = []
    for _ in range(60):
        start = rng.uniform([-np.pi, -2], [np.pi, 2])
        problem = build_pendulum(start, rng.uniform(8, 12), integrator="euler")
        costs.append([fp.solve(problem, [30, 0.3], seed=seed).cost for seed in range(4)])
    assert (costs > 1.1 * np.min(costs, axis=1, keepdims=True)).sum() <= 2


def compute_unicycle_rates(t, x, u, args):
    return u[0] * math.cos(x[2]), u[0] * math.sin(x[2]), u[1]


def compute_miss(t, x, u, args):
    return (x[0] - args[0]) ** 2 + (x[1] - args[1]) ** 2


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, (0, 0)), (1e6, (0, 0)), (1, (5e5, 5e6))])
def test_result_is_invariant_to_cost_scale_and_utm_offsets(scale, offset):
    def solve_course(scale, offset):
        posts = fp.Obstacles(np.add([[1.0, 0.05], [2.0, -0.3]], offset), radii=0.3, margin=0.05)
        system = fp.System(
            compute_unicycle_rates, [*offset, 0], n_controls=2, duration=4, n_steps=40
        )
        features = posts + fp.Features(terminal=compute_miss, args=np.add([3, 0], offset))
        return fp.solve(fp.Problem(system, features, R=0.02 * scale), [20 * scale, 50 * scale])

    expected = solve_course(1, (0, 0))
    best = solve_course(scale, offset)
    assert best.converged
    assert best.cost / scale == pytest.approx(expected.cost, rel=1e-4)
    assert best.problem.simulator.resolution.substeps <= 2


def test_constant_feature_does_not_make_a_stalled_sampler_converge():
    def compute_features(t, x, u, args):
        return *compute_upright(t, x, u, args), 1.0

    system = fp.System(
        compute_pendulum_rates,
        [0, 0],
        n_controls=1,
        duration=2,
        n_steps=40,
        n_basis=12,
        args=[9.81],
    )
    problem = fp.Problem(system, fp.Features(compute_features))
    for constant in (0, 1e3):
        best = fp.solve(problem, [5, 0.1, constant], method="pi2")
        assert best.converged == (best.cost - 2 * constant < 1.03 * 6.917)


@pytest.mark.parametrize("method", ["ddp", "multistart"])
@pytest.mark.parametrize("width", [0.02, 0.001])
def test_short_impulse_is_integrated_or_reported(method, width):
    def compute_rates(t, x, u, args):
        return x[1], u[0] + (1 / args[0] if 0.512 <= t < 0.512 + args[0] else 0.0)

    system = fp.System(compute_rates, [0.1, 0], n_controls=1, duration=2, n_steps=20, args=[width])
    best = fp.solve(fp.Problem(system, fp.Features(compute_energy)), [10], method=method)
    impulse = best.path[-1, 1] - 0.1 * best.controls.sum()
    assert impulse == pytest.approx(1, abs=5e-3) or "finer time grid" in best.message
    assert impulse > 0.9


def compute_drift(t, x, u, args):
    return u[0]


def compute_wall(t, x, u, args):
    is_open = -6 < x[0] < -4 or 6 < x[0] < 8
    return args[0] if abs(t - 1) < 0.01 and not is_open else 0.0


@pytest.mark.parametrize("height", [1e4, math.inf])
def test_double_slit_is_found_or_the_message_names_noise(height):
    system = fp.System(
        compute_drift, [-1], n_controls=1, duration=2, n_steps=50, integrator="euler"
    )
    features = fp.Features(
        compute_wall, terminal=lambda t, x, u, args: x[0] ** 2 / 2, args=[height]
    )
    problem = fp.Problem(system, features, R=0.1)
    assert fp.solve(problem, [1, 1]).cost == pytest.approx(0.05 * 9 + 0.8 / 1.1, rel=1e-3)
    for method in ("pi2", "mppi", "cem"):
        try:
            best = fp.solve(problem, [1, 1], method=method, max_iter=60)
        except ValueError as error:
            assert "noise" in str(error)
        else:
            assert not best.converged
            assert "noise" in best.message or "still decreasing" in best.message


@pytest.mark.parametrize("method", ["pi2", "mppi", "cem", "multistart"])
def test_via_point_arm_of_theodorou_is_solved_with_default_noise(method):
    def compute_features(t, x, u, args):
        angles = np.cumsum(x[:10])
        miss = (np.cos(angles).mean() - 0.5) ** 2 + (np.sin(angles).mean() - 0.5) ** 2
        return np.arange(10, 0, -1) @ np.square(u) / 55, miss * (abs(t - 0.3) < 0.005)

    gains = {"alpha_z": 25, "beta_z": 6.25, "alpha_x": 25 / 3}
    dmp = fp.DMP(
        np.zeros(10), np.full(10, np.pi / 11), duration=0.5, n_steps=50, integrator="euler", **gains
    )
    problem = fp.Problem(dmp, fp.Features(compute_features), R=1e-6, terminal_cost=0)
    options = {"n_starts": 0} if method == "multistart" else {"n_samples": 100}
    assert problem.cost(np.zeros(100), [10, 1e10]) > 2e7
    assert fp.solve(problem, [10, 1e10], method=method, **options).cost < 2e5
