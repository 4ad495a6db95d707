from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize as scipy_minimize
from scipy.special import logsumexp, softmax

import fastpirl as fp
from fastpirl.estimators import iterative_scaling as scaling
from fastpirl.estimators.sampled_likelihood import SampleBlock, SampledLikelihood
from fastpirl.optimize.newton import LinearConstraints, add_gaussian_prior, minimize


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@given(st.integers(0, 999), st.sampled_from([0, -np.inf]), st.sampled_from([5, 60]))
def test_iterative_scaling_and_newton_reach_the_same_weights(seed, lower_bound, n_samples):
    rng = np.random.default_rng(seed)
    rows = np.vstack([np.zeros(4), rng.normal(0.3, 1, (n_samples, 4)) * [1, 5, 0.2, 1]])
    block = SampleBlock.from_samples([0], [rows], [np.zeros(len(rows))])
    counts = np.ones(1)
    deviations = np.full(4, 10.0)
    bounds = np.array([[lower_bound] * 4, [np.inf] * 4])
    objective = add_gaussian_prior(
        SampledLikelihood(counts, lambda: [block]).evaluate_negative_log, deviations
    )
    update = scaling.IterativeScalingUpdate(block, counts, deviations)
    scaled = scaling.run_iterative_scaling(objective, update, np.zeros(4), bounds)
    newton = minimize(
        objective, np.zeros(4), LinearConstraints.from_bounds(*bounds), tolerance=1e-13
    )
    scipy_optimum = scipy_minimize(
        lambda w: logsumexp(-rows @ w) + w @ w / 200, np.zeros(4), bounds=bounds.T, tol=1e-14
    )
    assert scaled.converged
    assert newton.converged
    assert_allclose(scaled.point, newton.point, atol=1e-4)
    assert_allclose(newton.point, scipy_optimum.x, atol=1e-3)


def test_the_scaling_step_is_the_log_ratio_of_eq_10():
    """With no prior, and features from 0 to 1 that sum to at most 1, Darroch and Ratcliff's C is 1."""
    paths = np.array([[0.2, 0.1], [1, 0], [0, 1], [0.5, 0.3], [0, 0]])
    beta = np.array([0.7, -1.3])
    block = SampleBlock.from_samples([0], [paths - paths[0]], [np.zeros(5)])
    gradient = SampledLikelihood(np.ones(1), lambda: [block]).evaluate_negative_log(beta).gradient
    step = scaling.IterativeScalingUpdate(block, np.ones(1), np.full(2, 1e9)).compute_step(
        beta, gradient
    )
    assert_allclose(step, np.log(softmax(-paths @ beta) @ paths / paths[0]), rtol=1e-9)


def test_the_papers_method_takes_scaling_steps(scene, monkeypatch):
    calls = []
    monkeypatch.setattr(scaling, "compute_log_ratio", lambda a, b: calls.append(1) or np.log(a / b))
    fp.learn(scene[0], scene[2], method="paper", max_iter=2)
    assert len(calls) > 2


def test_eq9_is_maximised_with_more_features_than_paths():
    rng = np.random.default_rng(0)
    rows = 300 * np.vstack([np.zeros(60), rng.normal(0.1, 1, (40, 8)) @ rng.normal(size=(8, 60))])
    block = SampleBlock.from_samples([0], [rows], [np.zeros(41)])
    bounds = np.array([[0] * 60, [np.inf] * 60])
    optimum = scaling.maximize_sampled_likelihood(
        block, np.ones(1), np.full(60, 10.0), np.ones(60), bounds
    )
    gradient = optimum.point / 100 - softmax(-rows @ optimum.point) @ rows
    assert optimum.converged
    assert_allclose(np.minimum(gradient, optimum.point), 0, atol=1e-3)


def test_one_demo_gives_the_weights(scene):
    problem, weights, best = scene
    fit = fp.learn(problem, [best.path], method="paper", true_weights=weights)
    assert fit.converged
    assert compute_relative_error(fit.weights, weights) < 0.05
    gaps = fit.history["true_gap"]
    assert gaps.min() > -1e-9
    assert gaps[-1] < 1e-4 * gaps[0]
    assert fit.history["gap"][-1] < 1e-3


def test_pi2_solver_approximates_the_weights(scene):
    problem, weights, best = scene
    assert (
        compute_relative_error(
            fp.learn(problem, best, method="paper", solver="pi2").weights, weights
        )
        < 0.3
    )


def test_control_and_terminal_weights_are_learned_from_several_demos(scene):
    problem = replace(scene[0], learned=("control", "terminal"), terminal_cost=(30, 1))
    truth = np.append(scene[1], [1.5, 0.7])
    endpoints = [([0, 0], [1, 1]), ([1, 0], [0, 1]), ([0, 0.5], [1, 0.4])]
    demos = [fp.solve(problem.between(*pair), truth) for pair in endpoints]
    fit = fp.learn(problem, demos, method="paper")
    assert fit.names[-2:] == ("control", "terminal")
    assert fit.temperature == 1
    assert compute_relative_error(fit.weights / fit.weights[-2], truth / truth[-2]) < 0.05
    assert_allclose(fp.solve(problem, fit.weights).path, demos[0].path, atol=0.01)


def test_converged_is_false_at_max_iter(scene):
    fit = fp.learn(scene[0], scene[2], method="paper", max_iter=3)
    assert not fit.converged
    assert "max_iter" in fit.message
    with pytest.raises(ValueError, match="no error bars"):
        fit.intervals()
