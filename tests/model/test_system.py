import math
import pickle
from dataclasses import replace

import mcmc_reference
import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import fastpirl as fp
from fastpirl.compiler import user_functions


def pendulum(t, x, u, args):
    return x[1], u[0] - args[0] * fp.math.sin(x[0])


def upright(t, x, u, args):
    return 1 + fp.math.cos(x[0]), x[1] ** 2


def linear(t, x, u, args):
    return x[1] + 0.3 * u[1], -x[0] - 0.2 * x[1] + u[0]


def squares(t, x, u, args):
    return x[0] ** 2, x[1] ** 2


def final_square(t, x, u, args):
    return x[0] ** 2 + x[1] ** 2


def build_pendulum_problem(**options):
    system = fp.System(
        pendulum,
        start=[0, 0],
        n_controls=1,
        duration=2.0,
        args=[9.81],
        integrator="euler",
        **options,
    )
    return fp.Problem(system, fp.Features(upright))


R = np.array([[0.2, 0.05], [0.05, 0.4]])
LQ_WEIGHTS = np.array([3.0, 0.7, 2.0])


def build_lq_problem(n_steps=30):
    system = fp.System(
        linear, start=[1, 0.5], n_controls=2, duration=1.5, n_steps=n_steps, integrator="euler"
    )
    return fp.Problem(system, fp.Features(squares, terminal=final_square), R=R)


def solve_riccati(start, n_steps=30):
    """The optimal cost and states of `build_lq_problem`."""
    dt = 1.5 / n_steps
    A = np.eye(2) + dt * np.array([[0, 1], [-1, -0.2]])
    B = dt * np.array([[0, 0.3], [1, 0]])
    P = LQ_WEIGHTS[2] * np.eye(2)
    gains = []
    for _ in range(n_steps):
        gains.append(np.linalg.solve(dt * R / 2 + B.T @ P @ B, B.T @ P @ A))
        P = dt * np.diag(LQ_WEIGHTS[:2]) + A.T @ P @ (A - B @ gains[-1])
    states = [np.array(start, dtype=float)]
    for gain in reversed(gains):
        states.append((A - B @ gain) @ states[-1])
    return states[0] @ P @ states[0], np.array(states)


def test_solve_reaches_the_riccati_optimum():
    optimum, states = solve_riccati([1, 0.5])
    solution = fp.solve(build_lq_problem(), LQ_WEIGHTS)
    assert solution.converged
    assert solution.cost == pytest.approx(optimum, rel=1e-9)
    assert_allclose(solution.path, states, atol=1e-5)
    assert fp.solve(build_lq_problem(), LQ_WEIGHTS, method="pi2").cost < 1.01 * optimum


def test_learn_recovers_riccati_weights_from_states_alone():
    fit = fp.learn(build_lq_problem(), [solve_riccati([1, 0.5])[1]])
    assert fit.converged
    assert fit.names == ("squares_0", "squares_1", "final_square_0")
    assert_allclose(fit.weights, LQ_WEIGHTS, rtol=0.05)


def test_learn_recovers_from_unnormalisable_iterates():
    # For some seeds an iterate has a negative speed weight, so the partition function diverges.
    problem = build_pendulum_problem(n_basis=12)
    solution = fp.solve(problem, [5, 0.1])
    for seed in range(30):
        assert_allclose(fp.learn(problem, solution, seed=seed).weights, [5, 0.1], rtol=0.05)


def test_learn_converges_on_ill_conditioned_swing_up_with_per_step_controls():
    problem = build_pendulum_problem(n_steps=100)
    fit = fp.learn(problem, fp.solve(problem, [5, 0.1]))
    assert fit.converged
    assert_allclose(fit.weights, [5, 0.1], rtol=0.01)


@given(st.integers(0, 99), st.sampled_from([None, 6]))
def test_rollout_matches_euler_reference_with_bounds_and_mixed_features(seed, n_basis):
    bump = fp.GaussianSums([[[0.2]]], [[[[0.5]]]])
    problem = replace(
        build_pendulum_problem(n_steps=20, n_basis=n_basis, bounds=(-2, 3)),
        features=bump + fp.Features(upright),
    )
    theta = np.random.default_rng(seed).normal(0, 3, problem.n_parameters)
    x = np.zeros(2)
    total = 0.0
    for u in problem.policy.basis @ theta:
        total += 0.1 * (
            np.exp(-((x[0] - 0.2) ** 2)) + np.dot([2, 3], upright(0, x, 0, 0)) + 0.01 * u**2
        )
        x = x + 0.1 * np.array(pendulum(0, x, [np.clip(u, -2, 3)], [9.81]))
    assert_allclose(problem.path(theta)[-1], x, atol=1e-12)
    assert problem.cost(theta, [1, 2, 3]) == pytest.approx(total, rel=1e-12)


def test_integrated_noise_covariance_is_independent_of_time_step():
    for n_steps in (10, 160):
        problem = fp.Problem(fp.Controls(n_controls=2, duration=2, n_steps=n_steps), R=R)
        ends = fp.AskTell(problem, n_samples=20_000, noise=R).ask().sum(axis=1) * 2 / n_steps
        assert_allclose(np.cov(ends.T), 2 * R, atol=0.02)


@pytest.mark.parametrize("bounds", [(-6, 6), (None, 0.5)])
def test_bounded_controls_reach_scipys_optimum(bounds):
    problem = build_pendulum_problem(n_steps=30, bounds=bounds)
    solution = fp.solve(problem, [5, 0.1])
    scipy_result = minimize(problem.cost, solution.theta, args=([5, 0.1],), bounds=[bounds] * 30)
    assert solution.converged
    assert solution.controls.max() == pytest.approx(bounds[1], abs=1e-4)
    assert solution.cost <= scipy_result.fun + 1e-6
    assert solution.cost < 0.9 * problem.cost(np.zeros(30), [5, 0.1])


def compute_tracking_dynamics(t, x, u, args):
    return x[1], u[2] + (u[0] - x[0]) + 2 * (u[1] - x[1])


def test_system_plant_matches_point_mass():
    dmp = fp.DMP([1], [2], n_basis=5, integrator="euler")
    bump = fp.GaussianSums([[[1.5]]], [[[[0.02]]]])
    user_problem = fp.Problem(
        dmp,
        bump,
        plant=fp.System(
            compute_tracking_dynamics, start=[1.2, 0], n_controls=3, integrator="euler"
        ),
        terminal_cost=50,
    )
    built_in = replace(user_problem, plant=fp.PointMass(offset=[0.2]))
    solution, built_in_solution = (
        fp.solve(problem.between([0], [2]), [9]) for problem in (user_problem, built_in)
    )
    assert_allclose(solution.path, built_in_solution.path, atol=1e-5)
    demo = fp.Demo(solution.path, goal=[2])
    for problem in (user_problem, built_in):
        assert fp.learn(problem, demo, method="kkt").weights[0] == pytest.approx(9, rel=1e-3)


def is_inside_box(t, x, u, args):
    return abs(x[0] - 0.5) < 0.15 and abs(x[1] - 0.55) < 0.15


def test_features_without_a_gradient_are_solved_and_learned():
    problem = fp.Problem(fp.DMP([0, 0], [1, 1], n_basis=4), fp.Features(is_inside_box))
    solution = fp.solve(problem, [200])
    assert problem.feature_values(solution.theta)[0] == 0
    assert (
        solution.cost
        < problem.cost(np.random.default_rng(0).normal(0, 4, (200_000, 8)), [200]).min()
    )
    fit = fp.learn(
        problem, mcmc_reference.draw_demos(problem, [12], 200, 0, pairs=[([0, 0], [1, 1])])
    )
    assert fit.converged
    assert fit.weights[0] == pytest.approx(12, abs=3 * fit.stderr[0])
    assert fit.stderr[0] < 3


@pytest.mark.parametrize("name", ["sin", "cos", "exp", "log"])
def test_compiled_math_matches_numpy(name):
    function = getattr(fp.math, name)
    rng = np.random.default_rng(0)
    special = [0, np.nan, np.inf, -np.inf, 5e-324, 1e-310, 709.7, 710, -740, -800, 1]
    values = np.concatenate([special, rng.normal(size=9999) * 10 ** rng.uniform(-8, 5, 9999)])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(values)
    actual = numba.njit(lambda values: [function(value) for value in values])(values)
    assert_allclose(actual, expected, rtol=1e-15, atol=3e-16 if name in ("sin", "cos") else 1e-320)


def test_args_do_not_recompile_but_a_changed_closure_does(monkeypatch):
    def build_scaled_problem(gain):
        return fp.Problem(
            build_pendulum_problem().policy,
            fp.Features(lambda t, x, u, args: gain * args[-1], args=np.ones(100)),
        )

    assert [
        build_scaled_problem(gain).feature_values(np.zeros(100))[0] for gain in (1.0, 3.0)
    ] == pytest.approx([2, 6])
    first = build_pendulum_problem()
    monkeypatch.setattr(user_functions, "compile_function", None)
    zero_gravity_problem = replace(first, policy=replace(first.policy, args=[0.0]))
    assert zero_gravity_problem.path(np.ones(100))[-1, 1] == pytest.approx(2)


def return_too_few(t, x, u, args):
    return (x[1],)


def index_out_of_range(t, x, u, args):
    return x[1], x[5]


def call_pickle(t, x, u, args):
    return x[1], len(pickle.dumps(t))


def return_string(t, x, u, args):
    return x[1], "fast"


def raise_above_limit(t, x, u, args):
    if x[0] > 2:
        raise ValueError("too far")
    return x[0]


def compute_root(t, x, u, args):
    return math.sqrt(args[0] - x[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (return_too_few, "return_too_few returns 1 derivatives, but the state has 2"),
        (index_out_of_range, "index_out_of_range does not compile for tuples x and u of 2 and 1"),
        (call_pickle, "call_pickle does not compile.*dumps"),
        (return_string, "return_string must return a tuple or a vector of real numbers"),
        (lambda x: x, r"must take \(t, x, u, args\)"),
    ],
)
def test_invalid_dynamics_error_names_the_function(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp.System(function, start=[0, 0], n_controls=1)


@pytest.mark.parametrize(
    "function", [index_out_of_range, return_string, lambda t, x, u, args: None]
)
def test_invalid_feature_error_names_the_function(function):
    with pytest.raises((TypeError, ValueError), match=f"{function.__name__} (does not|must)"):
        replace(build_pendulum_problem(), features=fp.Features(function))


@pytest.mark.parametrize("method", ["multistart", "pi2"])
def test_solve_raises_if_all_costs_are_infinite(method):
    problem = replace(
        build_pendulum_problem(),
        features=fp.Features(lambda t, x, u, args: math.inf, names=["wall"]),
    )
    with pytest.raises(ValueError, match="no rollout has a finite cost: wall"):
        fp.solve(problem, [1], method=method)


@pytest.mark.parametrize("terminal", [True, False])
def test_boolean_terminal_raises_type_error(terminal):
    with pytest.raises(TypeError, match=rf"not {terminal}; .* Features\(terminal=function\)"):
        fp.Features(upright, terminal=terminal)


@pytest.mark.parametrize("threads", [1, 2])
def test_user_exception_names_the_function(threads):
    problem = replace(
        build_pendulum_problem(), features=[fp.Features(upright), fp.Features(raise_above_limit)]
    )
    with pytest.raises(RuntimeError, match=r"^raise_above_limit raised ValueError: too far"):
        fp.sample(problem, 50_000, noise=25, threads=threads)
    with pytest.raises(RuntimeError, match="raise_above_limit"):
        fp.solve(problem, [1, 1, 1], method="pi2", n_samples=50_000, noise=9, threads=threads)


def test_nan_costs_are_counted_and_named():
    problem = replace(build_pendulum_problem(), features=fp.Features(compute_root, args=[0.6]))
    batch = fp.sample(problem, 2000, paths=True)
    assert 0 < batch.n_invalid == (batch.paths[:, :-1, 0].max(axis=1) > 0.6).sum()
    assert "compute_root" in batch.message
    step = fp.solve(problem, [1], method="pi2", n_samples=3000, max_iter=2)
    assert step.n_invalid > 0
    assert np.isfinite(step.state["theta"]).all()
    invalid_problem = replace(
        build_pendulum_problem(), features=fp.Features(compute_root, args=[-1], names=["root"])
    )
    for method in ("multistart", "pi2"):
        with pytest.raises(
            ValueError, match=r"no rollout has a finite cost: root \(from compute_root\)"
        ):
            fp.solve(invalid_problem, [1], method=method)
    with pytest.warns(RuntimeWarning, match="compute_root"):
        assert invalid_problem.cost(np.zeros(100), [1]) == np.inf


def test_load_requires_functions_argument(tmp_path):
    solution = fp.solve(build_pendulum_problem(n_basis=8), [5, 0.1], out=tmp_path / "run.h5")
    with pytest.raises(ValueError, match="pass the function pendulum"):
        fp.load(tmp_path / "run.h5")
    assert_array_equal(
        fp.load(tmp_path / "run.h5", functions=[upright, pendulum]).path, solution.path
    )
    assert_array_equal(pickle.loads(pickle.dumps(solution)).path, solution.path)


def test_ask_tell_matches_pi2():
    options = {"n_samples": 40, "max_iter": 3, "seed": 5}
    pi2_solution = fp.solve(build_pendulum_problem(n_steps=20), [5, 0.1], method="pi2", **options)
    optimizer = fp.AskTell(fp.Problem(fp.Controls(n_controls=1, duration=2, n_steps=20)), **options)
    with pytest.raises(RuntimeError, match="ask"):
        optimizer.tell(np.zeros(40))
    for _ in range(3):
        x = np.zeros((2, 40))
        costs = []
        for u in optimizer.ask().transpose(1, 2, 0):
            costs.append(0.1 * np.dot([5, 0.1], upright(0, x, u, ())))
            x = x + 0.1 * np.array(pendulum(0, x, u, [9.81]))
        optimizer.tell(np.transpose(costs))
    assert_allclose(optimizer.theta, pi2_solution.state["theta"], atol=1e-9)
    optimizer.ask()
    with pytest.raises(ValueError, match="no rollout has a finite cost"):
        optimizer.tell(np.full(40, np.nan))


def test_ask_tell_on_dmp_matches_via_point_solution():
    optimizer = fp.AskTell(fp.Problem(fp.DMP([5, 5], [6, 6])), n_samples=64)
    for _ in range(100):
        costs = 200 * ((optimizer.ask()[:, 40] - [5.2, 5.8]) ** 2).sum(axis=1)
        optimizer.tell(np.append(np.nan, costs[1:]))
    assert optimizer.n_invalid == 100
    via_point_problem = replace(optimizer.problem, via_points=[(0.4, [5.2, 5.8], 200)])
    assert_allclose(optimizer.command[40], fp.solve(via_point_problem, []).path[40], atol=0.03)


@numba.njit
def evaluate_in_compiled_code(model, thetas, weights):
    return fp.compiled.costs(model, thetas, weights), fp.compiled.paths(model, thetas)


def test_kernels_can_be_called_from_compiled_code(scene):
    for problem, weights in (
        (scene[0].between([3, 3], [1, 1]), scene[1]),
        (build_pendulum_problem(), np.array([5, 0.1])),
    ):
        thetas = np.random.default_rng(0).normal(size=(40, problem.n_parameters))
        costs, paths = evaluate_in_compiled_code(problem.model, thetas, np.array(weights))
        assert_allclose(costs, problem.cost(thetas, weights), rtol=1e-14)
        assert_array_equal(paths, problem.path(thetas))
    with pytest.raises(ValueError, match="thetas must have shape"):
        evaluate_in_compiled_code(problem.model, np.zeros((3, 3)), weights)
