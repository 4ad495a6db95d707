"""The default solver and PI² on DMPs, and input validation."""

import pickle
from dataclasses import FrozenInstanceError

import numpy as np
import numpy_reference
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import fastpirl as fp
from fastpirl.backend.lanes import LANES
from fastpirl.backend.parallel import SERIAL
from fastpirl.kernels.pi2_update import accumulate_records


def build_reference_task(via_points):
    """Theodorou, Buchli and Schaal's tasks, with the sums over 50 steps as integrals and means."""
    dmp = fp.DMP(
        [0, 0],
        [1, 1],
        duration=0.5,
        dt=0.01,
        alpha_z=12.5,
        beta_z=3.125,
        alpha_x=25 / 6,
        settle=0.5,
    )
    options = {"control_cost": "parameters", "R": 50, "terminal_cost": (51_000, 51_000)}
    return fp.Problem(dmp, fp.Effort("acceleration"), via_points=via_points, **options), [
        500 / 0.01
    ]


@pytest.mark.parametrize(
    ("via_points", "reference_excess"), [(None, 0.27), ([(0.25, [0.5, 0.2], 1e10)], 0.65)]
)
def test_reference_tasks_match_closed_form_optimum(via_points, reference_excess):
    problem, weights = build_reference_task(via_points)
    theta = numpy_reference.quadratic_minimum(
        lambda theta: numpy_reference.cost(problem, theta, weights), 20
    )
    best = fp.solve(problem, weights)
    assert best.converged
    assert best.cost == pytest.approx(numpy_reference.cost(problem, theta, weights), rel=1e-8)
    pi2_result = fp.solve(
        problem, weights, method="pi2", n_samples=10, reuse=True, noise_on="active", noise=20
    )
    # The relative excess cost of the authors' example code after 100 updates of 10 rollouts.
    assert best.cost <= pi2_result.cost < (1 + reference_excess) * best.cost


@pytest.mark.parametrize(("seed", "weight_scale"), [(11, 1), (12, 4), (13, 4)])
def test_cost_is_at_most_scipy_multistart_cost(seed, weight_scale):
    problem, weights = fp.paper_problem(seed)
    weights = weights * weight_scale
    best = fp.solve(problem, weights)

    def compute_cost_and_gradient(theta):
        costs = problem.cost(theta + 1e-6 * np.eye(21, 20, -1), weights)
        return costs[0], (costs[1:] - costs[0]) / 1e-6

    starts = np.random.default_rng(0).normal(0, 20, (12, 20))
    assert best.converged
    assert (
        best.cost
        <= min(minimize(compute_cost_and_gradient, s, jac=True).fun for s in starts) + 1e-7
    )
    assert best.cost == problem.cost(best.theta, weights)


def test_pi2_reaches_the_optimum(scene):
    problem, weights, best = scene
    result = fp.solve(problem, weights, method="pi2")
    assert result.converged
    assert best.cost < result.cost < 1.002 * best.cost
    truncated = fp.solve(problem, weights, method="pi2", max_iter=2)
    assert not truncated.converged
    assert "max_iter" in truncated.message


def test_results_are_frozen_and_pickle(scene):
    best = scene[2]
    copy = pickle.loads(pickle.dumps(best))
    assert_array_equal(copy.path, best.path)
    with pytest.raises(FrozenInstanceError):
        best.cost = 0
    with pytest.raises(ValueError, match="read-only"):
        copy.theta[0] = 0


@pytest.mark.parametrize(
    ("duration", "dt", "points"), [(6, 0.01, 601), (1.11, 0.01, 112), (1, 1 / 60, 61)]
)
def test_step_count_matches_duration_and_dt(duration, dt, points):
    best = fp.solve(fp.Problem(fp.DMP([0], [1], duration=duration, dt=dt)), [])
    assert best.path.shape == (points, 1)
    assert best.times[-1] == duration


def test_dmp_path_is_invariant_to_duration():
    theta = np.random.default_rng(0).normal(0, 20, 20)
    one, two = (fp.Problem(fp.DMP([0, 0], [1, 2], duration=d)).path(theta) for d in (1, 2))
    assert_allclose(one, two, atol=1e-12)


def test_large_dt_is_integrated_in_substeps():
    coarse, fine = (
        fp.Problem(fp.DMP([0], [1], dt=dt, alpha_z=25, beta_z=6.25)).path(np.zeros(10))
        for dt in (0.1, 0.001)
    )
    assert np.abs(coarse - fine[::100]).max() < 0.1
    with pytest.raises(ValueError, match="n_steps=50"):
        fp.Problem(fp.DMP([0], [1], n_steps=10), plant=fp.PointMass(k_d=50))


@pytest.mark.parametrize("method", ["multistart", "pi2"])
@pytest.mark.parametrize("options", [{"n_basis": 500}, {"settle": 30.0}])
def test_path_is_finite_for_large_n_basis_and_settle(options, method):
    problem = fp.Problem(fp.DMP([0], [1], **options), fp.GaussianSums([[[0.5]]], [[[[0.01]]]]))
    best = fp.solve(problem, [3.0], method=method, max_iter=1)
    assert np.abs(best.path).max() < 2
    assert best.cost <= problem.cost(np.zeros(problem.n_parameters), [3.0])


def compute_weighted_mean_noise(costs, temperature):
    records = np.full((1, 1, 2, LANES), np.inf)
    records[0, 0, 0] = np.arange(LANES)
    records[0, 0, 1, : len(costs)] = costs
    inverse_temperature = np.empty(1)
    accumulator = np.empty((1, 3))
    accumulate_records(records, temperature, inverse_temperature, accumulator, 0, 1, SERIAL)
    return accumulator[0, 0] / accumulator[0, 1]


def run_one_update(costs):
    """θ after one update from the same noise, at a fixed λ, and how many costs were invalid."""
    problem = fp.Problem(fp.DMP([0], [1]), control_cost=None, terminal_cost=0)
    search = fp.AskTell(problem, n_samples=len(costs), temperature=1.0)
    search.ask()
    search.tell(costs)
    return search.theta, search.n_invalid


@pytest.mark.parametrize("invalid_cost", [np.nan, np.inf, -np.inf])
def test_nonfinite_cost_gets_zero_weight_and_is_counted(invalid_cost):
    costs = np.random.default_rng(0).random(100)
    (theta, count), (expected, _) = (
        run_one_update(np.insert(costs[1:], 40, c)) for c in (invalid_cost, 1e9)
    )
    assert count == 1
    assert_array_equal(theta, expected)
    assert np.abs(theta - run_one_update(costs)[0]).max() > 1e-3
    with pytest.raises(ValueError, match="no rollout has a finite cost"):
        run_one_update(np.full(100, invalid_cost))


def test_outlier_cost_leaves_other_sample_weights_unchanged():
    assert compute_weighted_mean_noise([1, 2, 1e9], 1.0) == pytest.approx(1 / (1 + np.e), rel=1e-12)
    first = run_one_update([0, 1e9, 1e9])[0]
    second = run_one_update([1e9, 0, 1e9])[0]
    assert_allclose(
        run_one_update([1, 2, 1e9])[0], (np.e * first + second) / (1 + np.e), atol=1e-11
    )


@pytest.mark.parametrize("temperature", [None, 1.0])
def test_equal_costs_give_no_update(temperature):
    problem = fp.Problem(fp.DMP([0], [1]), control_cost=None, terminal_cost=0)
    step = fp.solve(
        problem, [], method="pi2", max_iter=3, theta=np.ones(10), temperature=temperature
    )
    assert_array_equal(step.state["theta"], np.ones(10))


DMP = fp.DMP([0, 0], [1, 1])
MEANS = np.zeros((1, 1, 2))
EYE = np.eye(2)[None, None]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp.DMP([0, 0], [1]), r"goal must have shape \(2,\)"),
        (lambda: fp.DMP([0, np.nan], [1, 1]), r"start contains NaN at index \[1\]"),
        (lambda: fp.DMP([0], [1], duration=-1), "duration must be a positive"),
        (lambda: fp.DMP([0], [1], n_steps=10**9), "past the limit"),
        (lambda: fp.GaussianSums(MEANS, -EYE), r"covariances\[0, 0\] is not positive definite"),
        (lambda: fp.GaussianSums(MEANS, [[[[1, 0.5], [0, 1]]]]), "not symmetric"),
        (lambda: fp.GaussianSums(MEANS, np.eye(2)), "covariances must have shape"),
        (
            lambda: fp.Problem(fp.DMP([0], [1]), fp.GaussianSums(MEANS, EYE)),
            "2-D, but the path is 1-D",
        ),
        (lambda: fp.Problem(DMP, R=0), "R is not positive definite"),
        (lambda: fp.Problem(DMP, control_cost="jerk"), "control_cost must be one of"),
        (lambda: fp.Problem(DMP, via_points=[(2, [0, 0], 1)]), "after the duration"),
        (lambda: fp.solve(fp.Problem(DMP, fp.Effort()), [1, 2]), r"weights must have shape \(1,\)"),
        (lambda: fp.solve(fp.Problem(DMP, fp.Effort()), [-1]), "no minimum"),
        (lambda: fp.solve(fp.Problem(DMP), [], nsamples=3), "no option 'nsamples'"),
        (lambda: fp.sample(fp.Problem(DMP), 10**13), "memory"),
        (lambda: fp.Problem(DMP).cost(np.zeros(3), []), r"theta must have shape \(20,\)"),
    ],
)
def test_invalid_input_raises_error_naming_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
