"""MPPI and the cross-entropy method."""

import numpy as np
import pytest
from control_tasks import TASKS
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import fastpirl as fp
from fastpirl.solvers.noise import draw_normals


def draw_reference_population(problem, deviations, correlation, count):
    """The samples of seed 0's first iteration around zero, in NumPy."""
    noise = draw_normals(0, 0, count, problem.n_parameters).reshape(count, len(deviations), -1)
    for k in range(1, noise.shape[2]):
        noise[..., k] = (
            correlation * noise[..., k - 1] + np.sqrt(1 - correlation**2) * noise[..., k]
        )
    noise[0] = 0
    return (
        np.clip(noise.transpose(0, 2, 1) * deviations, *problem.policy.bounds)
        .transpose(0, 2, 1)
        .reshape(count, -1)
    )


def test_one_iteration_matches_reference_update():
    task = TASKS["bicycle"]
    options = {"n_samples": 100, "max_iter": 1, "noise": [1.5, 0.02], "smoothness": 0.25}
    problem = task.problem(20)
    samples = draw_reference_population(problem, [1.5, 0.02], np.exp(-1 / 5), 100)
    costs = problem.cost(samples, task.weights)
    mppi = fp.solve(problem, task.weights, method="mppi", temperature=30, **options)
    assert_allclose(mppi.state["mean"], softmax(-costs / 30) @ samples, atol=1e-11)
    cem = fp.solve(problem, task.weights, method="cem", elite=0.1, **options)
    assert_allclose(cem.state["mean"], samples[np.argsort(costs)[:10]].mean(axis=0), atol=1e-11)


@pytest.mark.parametrize("method", ["mppi", "cem"])
@pytest.mark.parametrize("name", ["arm", "bicycle"])
def test_default_options_reach_optimum_within_two_percent(name, method):
    problem = TASKS[name].problem(30)
    weights = TASKS[name].weights
    result = fp.solve(problem, weights, method=method)
    assert result.converged
    assert (
        result.cost == problem.cost(result.theta, weights) < 1.02 * fp.solve(problem, weights).cost
    )


@pytest.mark.parametrize("method", ["mppi", "cem"])
def test_result_is_bitwise_invariant_to_threads_and_resume(method, scene, tmp_path):
    options = {"method": method, "max_iter": 3}
    for _ in range(3):
        step = next(fp.solve_steps(*scene[:2], out=tmp_path / "run.h5", resume=True, **options))
    assert_array_equal(step.theta, fp.solve(*scene[:2], threads=1, **options).theta)


@pytest.mark.parametrize("method", ["pi2", "mppi", "cem"])
def test_converged_implies_small_gap_to_local_optimum(method):
    task = TASKS["cart-pole"]._replace(weights=[1, 10, 0.05, 0, 0, 0], limits=[np.inf], duration=4)
    problem = task.problem(100, 15)
    for options in ({"n_samples": 4096}, {"noise": 1e-9, "max_iter": 20}):
        result = fp.solve(problem, task.weights, method=method, **options)
        local_cost = fp.solve(problem, task.weights, theta=result, n_starts=0).cost
        assert not result.converged or result.cost < 1.021 * local_cost
    assert "descent reaches" in result.message


def test_sample_applies_per_control_noise():
    batch = fp.sample(TASKS["arm"].problem(4), 400, noise=[2.0, 0.1])
    assert_allclose(
        np.reshape([batch.theta(i) for i in range(400)], (400, 2, 4)).std(axis=(0, 2)),
        [2, 0.1],
        rtol=0.06,
    )
