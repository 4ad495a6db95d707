"""Hard constraints, against IPOPT and closed forms."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from constrained_tasks import CONSTRAINED_TASKS
from hypothesis import given, settings
from hypothesis import strategies as st
from nlp_reference import solve_with_ipopt
from numpy.testing import assert_allclose, assert_array_equal

import fastpirl as fp

INF = np.inf


def compute_cart_rates(t, x, u, args):
    return x[1], u[0]


def compute_end_error(t, x, u, args):
    return x[0] - args[0], x[1]


def compute_squared_error(t, x, u, args):
    return (x[0] - 1) ** 2, x[1] ** 2


def build_transfer(max_speed=INF, target=1.0, R=1.0, **options):
    """From rest to rest in one second, with the least effort."""
    options = {"n_steps": 50, "state_bounds": (None, [INF, max_speed])} | options
    system = fp.System(compute_cart_rates, [0, 0], n_controls=1, **options)
    end = fp.Constraint(compute_end_error, lower=0, terminal=True, args=[target])
    return fp.Problem(system, constraints=[end], R=R)


def build_regulator(constraints=(), max_speed=INF):
    system = fp.System(
        compute_cart_rates,
        [0, 0],
        n_controls=1,
        n_steps=20,
        integrator="euler",
        state_bounds=(None, [INF, max_speed]),
    )
    return fp.Problem(system, fp.Features(compute_squared_error), constraints=constraints)


@pytest.mark.parametrize("name", CONSTRAINED_TASKS)
def test_cost_matches_or_beats_ipopt(name):
    task = CONSTRAINED_TASKS[name]
    problem = task.problem(40)
    best = fp.solve(problem, task.weights)
    assert best.converged
    assert best.cost <= solve_with_ipopt(task, 40) * (1 + 1e-6)
    assert best.cost == problem.cost(best.theta, task.weights)
    assert best.max_violation < 1e-6
    lower, upper = task.state_bounds or (-INF, INF)
    assert np.clip(best.path[1:], lower, upper) - best.path[1:] == pytest.approx(0, abs=1e-6)
    for function, lower, upper, is_terminal in task.constraints(math):
        values = np.array([function(0, x, (), ()) for x in best.path[-1 if is_terminal else 1 :]])
        assert_allclose(values, np.clip(values, lower, upper), rtol=0, atol=1e-6)


@pytest.mark.parametrize("method", ["ddp", "multistart"])
@pytest.mark.parametrize("n_basis", [None, 25])
def test_minimum_effort_transfer_matches_closed_form(method, n_basis):
    # With the speed limit v, the speed rises on a parabola for τ = 3 (v − 1) / (2 v).
    rise_time = 3 * 0.25 / 2.5
    for max_speed, expected in ((INF, 6), (1.25, 4 * 1.25**2 / (3 * rise_time))):
        best = fp.solve(build_transfer(max_speed, n_basis=n_basis), [], method=method)
        assert best.converged
        assert best.cost == pytest.approx(expected, rel=4e-3)
        assert_allclose(best.path[-1], [1, 0], atol=1e-7)
        assert best.path[:, 1].max() < max_speed + 1e-7


def test_bryson_denham_problem_matches_closed_form(front_end):
    def get_position(t, x, u, args):
        return x[0]

    def compute_reversal_error(t, x, u, args):
        return x[0], x[1] + 1

    system = fp.System(compute_cart_rates, [0, 1], n_controls=1, n_steps=120)
    constraints = [
        fp.Constraint(get_position, upper=1 / 9),
        fp.Constraint(compute_reversal_error, lower=0, terminal=True),
    ]
    best = fp.solve(fp.Problem(system, constraints=constraints, R=1), [], method="ddp")
    assert best.converged
    assert best.cost == pytest.approx(4, rel=1e-3)


@settings(max_examples=10)
@given(st.sampled_from([1e-6, 1e-3, 1e3, 1e6]), st.sampled_from([1e-8, 1, 1e8]))
def test_solution_is_equivariant_to_length_and_cost_units(unit, cost_unit):
    expected = fp.solve(build_transfer(1.25), [], method="ddp")
    best = fp.solve(build_transfer(1.25 * unit, unit, cost_unit / unit**2), [], method="ddp")
    assert best.converged
    assert_allclose(best.path / unit, expected.path, atol=1e-5)


@pytest.mark.parametrize("method", ["ddp", "multistart"])
def test_infeasible_problem_names_the_violated_constraint(method):
    best = fp.solve(build_transfer(bounds=(-3, 3)), [], method=method)
    assert not best.converged
    assert "compute_end_error[0] is violated by" in best.message
    assert best.max_violation == pytest.approx(np.abs(best.path[-1] - [1, 0]).max())
    assert best.max_violation > 0.1


def test_constraint_on_the_control_holds_at_the_start_and_one_on_the_state_does_not():
    def get_force_and_position(t, x, u, args):
        return u[0] ** 2, x[0] + x[1]

    limits = fp.Constraint(get_force_and_position, lower=[-INF, 0.05], upper=[4, INF])
    best = fp.solve(build_regulator([limits]), [50, 0.1])
    assert best.converged
    assert best.controls[0, 0] == pytest.approx(2, abs=1e-7)


def test_constraint_applies_to_a_dmp():
    def get_height(t, x, u, args):
        return x[1] - 0.4 * math.sin(math.pi * t) ** 4 + 0.01

    problem = fp.Problem(
        fp.DMP([0, 0], [1, 0]), constraints=fp.Constraint(get_height, lower=0, upper=INF)
    )
    best = fp.solve(problem, [])
    assert best.converged
    clearances = best.path[1:, 1] - 0.4 * np.sin(np.pi * best.times[1:]) ** 4 + 0.01
    assert clearances.min() == pytest.approx(0, abs=1e-7)


def test_states_guess_selects_the_side_of_an_obstacle():
    def compute_velocity(t, x, u, args):
        return u

    def compute_squared_distance(t, x, u, args):
        return (x[0] - 1) ** 2 + (x[1] - 0.05) ** 2

    def compute_miss(t, x, u, args):
        return x[0] - 2, x[1]

    constraints = [
        fp.Constraint(compute_squared_distance, lower=0.25, upper=INF),
        fp.Constraint(compute_miss, lower=0, terminal=True),
    ]
    system = fp.System(compute_velocity, [0, 0], n_controls=2, n_steps=40, integrator="euler")
    problem = fp.Problem(system, constraints=constraints)
    for side in (-1, 1):
        guess = np.column_stack([2 * system.times, 0.8 * side * np.sin(np.pi * system.times)])
        best = fp.solve(problem, [], method="ddp", states=guess)
        assert best.converged
        assert best.path[20, 1] == pytest.approx(0.05 + 0.5 * side, abs=0.01)


def test_gains_keep_an_active_terminal_constraint():
    best = fp.solve(build_transfer(integrator="euler"), [])
    state = np.array([0.1, 0.0])
    for control, gain, nominal in zip(best.controls, best.gains, best.states, strict=False):
        state = state + 0.02 * np.array([state[1], *(control + gain @ (state - nominal))])
    assert_allclose(state, [1, 0], atol=1e-3)


def test_controller_keeps_a_constraint_whose_args_change():
    def compute_overspeed(t, x, u, args):
        return x[1] - args[0]

    problem = build_regulator([fp.Constraint(compute_overspeed, args=[0.3])])
    controller = fp.Controller(problem, [50, 0.1])
    state = np.zeros(2)
    speeds = []
    for tick in range(60):
        if tick == 10:
            controller = pickle.loads(
                pickle.dumps(fp.Controller(build_regulator(max_speed=0.3), [50, 0.1]))
            )
            expected = controller.step(state)
            controller = fp.Controller(problem, [50, 0.1])
            assert_allclose(controller.step(state), expected, atol=1e-5)
        args = {compute_overspeed: [0.3 if tick < 20 else 0.5]}
        state = state + 0.05 * np.array([state[1], *controller.step(state, args=args)])
        assert controller.max_violation < 1e-6
        speeds.append(state[1])
    assert max(speeds[:20]) == pytest.approx(0.3, abs=1e-6)
    assert max(speeds) == pytest.approx(0.5, abs=1e-6)
    assert state[0] == pytest.approx(1, abs=0.02)


def test_controller_warns_of_an_infeasible_tick_and_recovers():
    problem = build_regulator(max_speed=0.3)
    problem = replace(problem, policy=replace(problem.policy, bounds=(-2, 2)))
    controller = fp.Controller(problem, [50, 0.1])
    controller.step([0, 0])
    with pytest.warns(RuntimeWarning, match=r"state_bounds\[1\] is violated by 0.6 at t=0.05"):
        assert controller.step([0, 1]) == -2
    copy = pickle.loads(pickle.dumps(controller))
    assert controller.step([0, 0.25]) == pytest.approx(1, abs=1e-5)
    assert_array_equal(copy.step([0, 0.25]), controller.theta[:1])


@pytest.mark.parametrize("method", ["ddp", "multistart"])
def test_constrained_run_resumes_and_loads(tmp_path, method):
    problem = build_transfer(1.25)
    path = tmp_path / "run.h5"
    steps = fp.solve_steps(problem, [], method=method, out=path)
    for _ in zip(range(1 + 4 * (method == "ddp")), steps, strict=False):
        pass
    steps.close()
    best = fp.solve(problem, [], method=method, out=path, resume=True)
    assert_array_equal(best.theta, fp.solve(problem, [], method=method).theta)
    loaded = fp.load(path, functions=[compute_cart_rates, compute_end_error])
    assert loaded.max_violation == best.max_violation
    assert_array_equal(loaded.gains, best.gains)
    assert_array_equal(loaded.problem.policy.state_bounds, problem.policy.state_bounds)


def test_plan_on_a_system_keeps_bounds_and_constraints():
    problem = build_regulator()
    demos = [fp.solve(problem.between([x, 0]), [5, 0.1]) for x in (-1, 0, 2)]
    fit = fp.learn(problem, demos, method="kkt")
    plan = fit.plan([0, 0], bounds=(None, [INF, 0.4]))
    assert plan.converged
    assert plan.path[:, 1].max() == pytest.approx(0.4, abs=1e-7)
    end = fp.Constraint(compute_end_error, lower=0, terminal=True, args=[1])
    plan = fit.plan([0, 0], problem=build_regulator([end]), bounds=(None, [INF, 0.4]))
    assert not plan.converged
    assert set(plan.unmet) >= {"state_bounds[1]", "compute_end_error[0]"}


@pytest.mark.parametrize(
    "call",
    [
        *(lambda p, m=m: fp.solve(p, [1, 1], method=m) for m in ("pi2", "mppi", "cem", "lbfgs")),
        lambda p: fp.Controller(p, [1, 1], method="mppi"),
        lambda p: fp.sample(p, 10),
        lambda p: fp.AskTell(p, [1, 1]),
    ],
)
def test_methods_that_cannot_enforce_constraints_refuse_them(call):
    with pytest.raises(ValueError, match="cannot enforce constraints or state_bounds"):
        call(build_regulator(max_speed=0.3))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fp.Constraint(compute_end_error, lower=1), "no finite value .* compute_end_error"),
        (lambda: fp.Constraint(compute_end_error, upper=np.nan), "upper contains NaN"),
        (lambda: fp.Constraint(compute_end_error, terminal=compute_end_error), "terminal must be"),
        (lambda: build_regulator([compute_squared_error]), "each constraint must be"),
        (
            lambda: build_regulator([fp.Constraint(compute_squared_error, upper=[1, 2, 3])]),
            r"upper bounds of the constraint compute_squared_error must have shape \(2,\)",
        ),
        (lambda: build_transfer(state_bounds=([0, 0, 0], None)), "lower state_bounds must have"),
    ],
)
def test_invalid_constraint_error_names_the_cause(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
