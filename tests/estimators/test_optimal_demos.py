"""Weights from demos that other solvers made: unstable systems, constraints, segments and unknown args."""

import math
import pickle
from dataclasses import replace
from functools import cache

import ioc_tasks
import numpy as np
import pytest
from ioc_tasks import PDP_SYSTEMS, REACH_TARGETS, REACH_WEIGHTS
from numpy.testing import assert_allclose
from robot_tasks import REACHES
from robot_tasks import WEIGHTS as ARM_WEIGHTS

import fastpirl as fp

DYNAMICS, RUNNING, TERMINAL, HAND_OFFSET = ioc_tasks.build_reach_functions(math)
TIMES = ioc_tasks.REACH_DT * np.arange(ioc_tasks.REACH_STEPS + 1)
TARGETS = REACH_TARGETS[::2]
OFFSET = (0.02, -0.01)


def compute_error(fit, weights):
    return np.linalg.norm(fit.weights - weights) / np.linalg.norm(weights)


@pytest.mark.parametrize("name", PDP_SYSTEMS)
def test_published_demos_give_their_weights(real_data, name):
    problem, demos, weights = ioc_tasks.load_pdp(real_data / "pdp", name)
    states_only = [fp.Demo(demo.positions, demo.times) for demo in demos]
    for inputs, method in ((demos, "kkt"), (states_only, "kkt"), (demos, "maxent")):
        fit = fp.learn(problem, inputs, method=method)
        assert fit.converged
        assert compute_error(fit, weights) < 1e-5
        assert fit.demos.n_dropouts is None
    rng = np.random.default_rng(1)
    noisy = [fp.Demo(rng.normal(demo.positions, 1e-3), demo.times) for demo in demos]
    assert compute_error(fp.learn(problem, noisy), weights) < 0.03


@pytest.mark.parametrize("name", PDP_SYSTEMS)
def test_published_demos_give_the_dynamics_parameters(real_data, name):
    problem, demos, weights = ioc_tasks.load_pdp(real_data / "pdp", name)
    expected = problem.policy.args
    args = {f"p{i}": fp.Parameter(v * (1.3, 0.7)[i % 2], lower=0) for i, v in enumerate(expected)}
    fit = fp.learn(replace(problem, policy=replace(problem.policy, args=args)), demos)
    assert fit.converged
    assert compute_error(fit, weights) < 1e-4
    assert_allclose(list(fit.parameters.values()), expected, rtol=1e-4)
    assert_allclose(list(fit.problem.policy.args.values()), expected, rtol=1e-4)


def compute_end_error(t, x, u, args):
    return *HAND_OFFSET(t, x, u, args), x[2], x[3]


def compute_shifted_running(t, x, u, args):
    return RUNNING(t, x, u, np.add(args.target, args.offset))


def compute_shifted_terminal(t, x, u, args):
    return TERMINAL(t, x, u, np.add(args.target, args.offset))


def build_reach(target, max_speed=np.inf, is_end_fixed=False, n_steps=30, offset=None):
    limits = np.array([np.inf, np.inf, max_speed, max_speed])
    system = fp.System(
        DYNAMICS,
        ioc_tasks.REACH_START,
        n_controls=2,
        duration=n_steps * ioc_tasks.REACH_DT,
        n_steps=n_steps,
        integrator="euler",
        state_bounds=(-limits, limits),
    )
    features = fp.Features(RUNNING, terminal=None if is_end_fixed else TERMINAL, args=target)
    if offset is not None:
        args = {"target": target, "offset": offset}
        features = fp.Features(
            compute_shifted_running, terminal=compute_shifted_terminal, args=args
        )
    end = fp.Constraint(compute_end_error, lower=0, terminal=True, args=target)
    return fp.Problem(system, features, R=ioc_tasks.REACH_R, constraints=[end] * is_end_fixed)


@cache
def solve_reaches(max_speed=np.inf, is_end_fixed=False, offset=(0, 0), count=4):
    targets = REACH_TARGETS[:: 8 // count] + offset
    return [result[:2] for result in ioc_tasks.solve_reaches(targets, max_speed, is_end_fixed)]


def record_angles(reaches, seed=0):
    rng = np.random.default_rng(seed)
    return [fp.Demo(rng.normal(x[:, :2], 1e-3), TIMES, observed=[0, 1]) for x, _ in reaches]


@pytest.mark.parametrize("limits", [(1.2, False), (np.inf, True)])
def test_constrained_reaches_give_their_weights(limits):
    problems = [build_reach(target, *limits) for target in TARGETS]
    weights = REACH_WEIGHTS[: len(problems[0].names)]
    exact = [fp.Demo(x, TIMES, controls=u) for x, u in solve_reaches(*limits)]
    assert compute_error(fp.learn(problems, exact, method="kkt"), weights) < 1e-5
    fit = fp.learn(problems, record_angles(solve_reaches(*limits)))
    assert (fit.converged, fit.algorithm) == (True, "bilevel")
    assert (np.abs(fit.weights - weights) < 4 * fit.stderr).all()
    assert np.linalg.norm(fit.stderr) < 0.1 * np.linalg.norm(weights)
    assert_allclose(fit.noise[:2], 1e-3, rtol=0.2)
    assert fit.plan().max_violation < 1e-6
    with pytest.raises(ValueError, match=r"cannot enforce|has no distribution"):
        fit.draw(1)


def test_segments_give_the_running_weights():
    problems = [build_reach(target, n_steps=10) for target in TARGETS for _ in range(3)]
    segments = [
        fp.Demo(x[k : k + 11], TIMES[k : k + 11], controls=u[k : k + 10], is_segment=True)
        for x, u in solve_reaches()
        for k in (0, 10, 20)
    ]
    fit = fp.learn(problems, segments)
    assert fit.converged
    assert_allclose(fit.weights[:3], REACH_WEIGHTS[:3], rtol=1e-5)
    assert fit.unidentified == problems[0].names[3:]
    rng = np.random.default_rng(0)
    noisy = [replace(s, positions=rng.normal(s.positions, 1e-3), controls=None) for s in segments]
    assert not fp.learn(problems, noisy).converged


def test_target_offset_is_learned_as_a_parameter_and_survives_storage(tmp_path):
    offset = pickle.loads(pickle.dumps(fp.Parameter([0, 0])))
    problems = [build_reach(target, offset=offset) for target in TARGETS]
    fit = fp.learn(problems, record_angles(solve_reaches(offset=OFFSET)), out=tmp_path / "fit.h5")
    assert fit.converged
    assert (np.abs(fit.parameters["offset"] - OFFSET) < 4 * fit.parameter_stderr["offset"]).all()
    assert fit.parameter_stderr["offset"].max() < 1e-3
    assert "offset = [0.0" in str(fit)
    loaded = fp.load(tmp_path / "fit.h5", functions=list(fit.problem.code))
    assert_allclose(loaded.problem.features[0].args["offset"], fit.parameters["offset"])
    assert_allclose(loaded.plan(problem=problems[1]).path, fit.plan(problem=problems[1]).path)


def test_goodness_of_fit_is_low_only_where_the_target_is_wrong():
    problems = [build_reach(target) for target in REACH_TARGETS]
    right, slightly_wrong, wrong = (
        fp.learn(problems, record_angles(solve_reaches(offset=offset, count=8)))
        for offset in ((0, 0), (0.005, 0), OFFSET)
    )
    assert wrong.goodness_of_fit < 0.05 < right.goodness_of_fit
    assert str(slightly_wrong).startswith("The demos contradict the model.")
    limited = [build_reach(target, max_speed=10) for target in TARGETS]
    fit = fp.learn(limited, record_angles(solve_reaches(offset=OFFSET)))
    assert fit.goodness_of_fit < 1e-3
    assert not fit.converged
    assert len(fit.message) < 300


def test_mass_that_only_rescales_the_weights_is_unidentified():
    def compute_rates(t, x, u, args):
        return x[1], u[0] / args.mass

    def build_cart(mass):
        system = fp.System(
            compute_rates, [0, 0], n_controls=1, n_steps=20, integrator="euler", args={"mass": mass}
        )
        return fp.Problem(
            system, fp.Features(lambda t, x, u, args: (x[0] - 1) ** 2, names=["goal"])
        )

    fit = fp.learn(build_cart(fp.Parameter(1.5, lower=0)), [fp.solve(build_cart(2.0), [5]).path])
    assert fit.unidentified == ("goal", "mass")


@pytest.mark.parametrize(
    ("offsets", "method", "message"),
    [
        ([fp.Parameter([0, 0])] * 4, "kkt", "a Parameter needs the default method"),
        ([fp.Parameter([0, k]) for k in range(4)], "maxent", "named 'offset' are one unknown"),
    ],
)
def test_unsupported_parameter_is_refused(offsets, method, message):
    problems = [build_reach(t, offset=offset) for t, offset in zip(TARGETS, offsets, strict=True)]
    with pytest.raises(ValueError, match=message):
        fp.learn(problems, record_angles(solve_reaches()), method=method)


def test_invalid_parameter_error_names_the_cause():
    with pytest.raises(ValueError, match="lower <= value <= upper"):
        fp.Parameter(-1, lower=0)
    with pytest.raises(TypeError, match="a Parameter needs a name"):
        fp.Features(RUNNING, args=[fp.Parameter(1)])


def test_method_that_would_ignore_constraints_refuses_them():
    problems = [build_reach(target, 1.2) for target in TARGETS]
    with pytest.raises(ValueError, match='needs the default method or method="kkt"'):
        fp.learn(problems, record_angles(solve_reaches(1.2)), method="paper")


def test_noisy_joint_angles_of_a_torque_controlled_arm_give_its_weights(real_data):
    reach = REACHES["UR5"]
    rng = np.random.default_rng(0)
    problems = [
        reach.build_problem(real_data / "robots", reach.draw_initial_angles(k), 50)
        for k in range(6)
    ]
    solutions = [fp.solve(problem, ARM_WEIGHTS, method="ddp") for problem in problems]
    assert compute_error(fp.learn(problems, solutions, method="kkt"), ARM_WEIGHTS) < 1e-3
    demos = [
        fp.Demo(rng.normal(s.path[:, :6], 1e-3), s.times, observed=range(6)) for s in solutions
    ]
    fit = fp.learn(problems, demos)
    assert (fit.converged, fit.algorithm) == (True, "bilevel")
    assert compute_error(fit, ARM_WEIGHTS) < 0.05
