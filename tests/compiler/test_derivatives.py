"""The derivatives of a step, against Richardson-extrapolated differences of the rollout kernels."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastpirl as fp
from fastpirl.compiler.derivatives import StepDerivatives
from fastpirl.compiler.parameter_gradients import compute_column_gradients

GAINS = np.array([1.0, 1.0])


def compute_rates(t, x, u, args):
    return x[1] + 0.2 * math.cos(3 * t) * x[0] ** 2, u[0] * math.cos(x[0]) - args[0] * math.sin(
        x[0]
    ) * x[1]


def compute_features(t, x, u, args):
    return (x[0] - args[0] * t) ** 2 * math.cos(x[1]), math.tanh(0.1 * x[1] * u[0])


def make_untraceable(function):
    def scale_by_table(t, x, u, args):
        first, second = function(t, x, u, args)
        return first * GAINS[int(t) % 2], second

    return scale_by_table


def compute_plant_rates(t, x, u, args):
    return x[1], u[2] + 4 * math.tanh(u[0] - x[0]) + args[0] * (u[1] - x[1])


def build_problem(name, dynamics_args=(2.0,), feature_args=(0.7,)):
    wrap = make_untraceable if "numba" in name else lambda function: function
    features = [
        fp.Features(
            wrap(compute_features),
            terminal=wrap(compute_features),
            args=feature_args,
            names=list("abca"),
        )
    ]
    options = {"plant": None}
    if "built-in" in name:
        width = 1 if "dmp" in name else 2
        features.append(fp.GaussianSums(np.full((1, 1, width), 0.3), np.eye(width)[None, None]))
        options["terminal_cost"] = 3.0 if "dmp" in name else None
        options["via_points"] = [(0.5, [0.2] * width, 4.0)]
    integrator = next((word for word in name.split() if word in ("euler", "rk4", "discrete")), None)
    substeps = 3 if "substeps" in name else None
    if "dmp" not in name:
        policy = fp.System(
            wrap(compute_rates), [0.3, -0.2], n_controls=1, n_steps=11, args=dynamics_args,
            integrator=integrator, substeps=substeps,
        )  # fmt: skip
        return fp.Problem(policy, features, **options)
    if "plant" in name:
        options["plant"] = fp.System(
            compute_plant_rates, [0.1, 0], n_controls=3, args=dynamics_args, substeps=2
        )
    if "mass" in name:
        options["plant"] = fp.PointMass(offset=[0.1])
    settle = 0.2 if "settle" in name else 0
    policy = fp.DMP(
        [0], [1], n_steps=20, n_basis=4, settle=settle, integrator=integrator, substeps=substeps
    )
    return fp.Problem(policy, features, **options)


def differentiate_numerically(evaluate, size, step):
    """Central differences at two steps, extrapolated to fourth order. The new axis is last."""

    def compute_difference(h):
        return np.stack([(evaluate(h * e) - evaluate(-h * e)) / (2 * h) for e in np.eye(size)], -1)

    return (4 * compute_difference(step / 2) - compute_difference(step)) / 3


CASES = [
    "euler", "discrete", "rk4", "substeps", "rk4 substeps built-in", "euler built-in", "euler numba",
    "substeps numba", "dmp euler", "dmp substeps built-in settle", "dmp mass substeps", "dmp plant built-in",
]  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_jacobians_and_hessians_match_differences_of_the_rollout(name):
    simulator = build_problem(name).simulator
    rng = np.random.default_rng(0)
    size = len(simulator.step_model.rows)
    points = 0.5 * rng.normal(size=(simulator.model.n_total, size))
    is_exact = "numba" not in name and "built-in" not in name

    def simulate_steps(change):
        return simulator.simulate_single_steps(points + change)[0]

    steps = StepDerivatives(simulator).linearize(points, np.full(size, 3e-5))
    assert_allclose(steps.values, simulate_steps(0), rtol=1e-12, atol=1e-13)
    expected = differentiate_numerically(simulate_steps, size, 2e-4)
    tolerance = 1e-9 if is_exact else 1e-6
    assert_allclose(steps.jacobians, expected, rtol=tolerance, atol=tolerance)

    weights = rng.normal(size=simulator.model.n_columns)
    costates = rng.normal(size=(len(points), len(simulator.motion.state_rows)))
    multipliers = np.hstack([costates, np.tile(weights, (len(points), 1))])

    def compute_gradients(change):
        def compute_lagrangian(inner_change):
            return (simulate_steps(change + inner_change) * multipliers).sum(axis=1)

        return differentiate_numerically(compute_lagrangian, size, 2e-3)

    expected = differentiate_numerically(compute_gradients, size, 2e-3)
    tolerance = 1e-6 if is_exact else 1e-3
    assert_allclose(
        steps.quadratize(weights[None], costates[None])[0], expected, rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("name", ["substeps", "dmp mass substeps", "dmp plant built-in"])
def test_gradients_by_theta_match_differences_of_whole_rollouts(name):
    problem = build_problem(name)
    theta = np.random.default_rng(2).normal(size=problem.n_parameters)
    expected = differentiate_numerically(
        lambda change: problem.simulator.compute_columns(theta[None] + change)[0], len(theta), 1e-3
    )
    actual = compute_column_gradients(problem.simulator, problem.step_structure, theta[None])[0]
    assert_allclose(actual.T, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ["euler", "substeps", "substeps numba"])
def test_derivatives_by_args_match_differences_of_rebuilt_problems(name):
    rng = np.random.default_rng(1)
    points = 0.5 * rng.normal(size=(11, 3))
    weights = rng.normal(size=(1, 4))
    costates = rng.normal(size=(1, 11, 2))
    # The running and the terminal function read the same args, so their derivatives add up.
    merge = np.eye(5)[[0, 1, 2, 3, 4, 4]]

    def linearize(change):
        simulator = build_problem(name, [2.0 + change[0]], [0.7 + change[1]]).simulator
        return StepDerivatives(simulator, includes_args=True).linearize(points, np.full(3, 3e-5))

    steps = linearize([0, 0])
    tolerance = 1e-3 if "numba" in name else 1e-8
    expected = differentiate_numerically(lambda change: linearize(change).values, 2, 1e-3)
    assert_allclose((steps.jacobians @ merge)[..., 3:], expected, atol=tolerance)
    multipliers = np.hstack([costates[0], np.tile(weights, (11, 1))])
    expected = differentiate_numerically(
        lambda change: np.einsum("ti,tij->tj", multipliers, linearize(change).jacobians @ merge),
        2,
        1e-3,
    )
    assert_allclose(
        (merge.T @ steps.quadratize(weights, costates)[0] @ merge)[..., 3:],
        expected,
        atol=tolerance,
    )


@pytest.mark.parametrize(
    "compute_cost",
    [
        lambda t, x, u, args: (np.linalg.norm(x),),
        lambda t, x, u, args: (abs(x[0]) ** 1.5 + math.atan2(x[1], x[0]) ** 2,),
        lambda t, x, u, args: (math.sqrt(x[0]) * x[1] if x[0] > 0 else 0.0,),
        lambda t, x, u, args: (np.where(x[0] > 1, np.log(x[0] - 1) / x[1], 0.0),),
    ],
)
def test_derivatives_are_finite_at_a_kink_and_beside_an_undefined_branch(compute_cost):
    system = fp.System(
        lambda t, x, u, args: (x[1], u[0]), [0, 0], n_controls=1, n_steps=1, integrator="euler"
    )
    simulator = fp.Problem(system, fp.Features(compute_cost)).simulator
    steps = StepDerivatives(simulator).linearize(np.zeros((1, 3)), np.ones(3))
    assert_allclose(steps.jacobians[0, 2], 0)
    assert np.isfinite(steps.quadratize(np.ones((1, 2)), np.ones((1, 1, 2)))).all()
