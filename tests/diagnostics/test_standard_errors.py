"""Standard errors against closed forms and refits, for least squares, where one Newton step is exact."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import nnls

import fastpirl as fp
from fastpirl.diagnostics.standard_errors import DemoDerivatives, compute_uncertainty_fields
from fastpirl.optimize.newton import LinearConstraints, Optimum, QuadraticModel


def fit_least_squares(x, y, groups=None, positive=False, equal_hessians=False):
    """A least-squares estimate whose model assumes unit noise variance."""
    weight_count = x.shape[1]
    weights = nnls(x, y)[0] if positive else np.linalg.lstsq(x, y)[0]
    scores = x * (x @ weights - y)[:, None]
    names = tuple("abcdef"[:weight_count])
    box = np.array(
        [np.full(weight_count, 0.0 if positive else -np.inf), np.full(weight_count, np.inf)]
    )
    fields = compute_uncertainty_fields(
        Optimum(weights, QuadraticModel(0.0, scores.sum(axis=0), x.T @ x), True),
        np.full(weight_count, np.inf),
        names,
        by_demo=DemoDerivatives(
            scores, None if equal_hessians else x[:, :, None] * x[:, None], groups
        ),
        constraints=LinearConstraints.from_bounds(*box),
        box=box,
    )
    metadata = {"method": "", "converged": True, "message": "", "n_demos": len(y)}
    return fp.Estimate(names=names, weights=weights, **metadata, **fields)


@pytest.mark.parametrize("equal_hessians", [False, True])
def test_interval_of_a_mean_is_students_t_interval(equal_hessians):
    y = np.array([3.0, -8, 11, 20, 1])
    interval = fit_least_squares(np.ones((5, 1)), y, equal_hessians=equal_hessians).intervals(0.9)[
        0
    ]
    assert interval == pytest.approx(stats.t.interval(0.9, 4, y.mean(), stats.sem(y)))


def test_model_stderr_is_used_when_jackknife_stderr_is_smaller():
    fit = fit_least_squares(np.ones((4, 1)), np.array([1.0, 1.1, 0.9, 1]))
    assert fit.intervals()[0] == pytest.approx(stats.norm.interval(0.95, 1, 0.5))


@pytest.mark.parametrize("positive", [False, True])
def test_stderr_matches_leave_one_group_out_refits(positive):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(60, 3)) + 1
    groups = rng.integers(0, 9, 60) * 7
    y = x @ [9, 2.5, 8] + 12 * rng.normal(size=60)
    fit = fit_least_squares(x, y, groups, positive)
    refits = [
        fit_least_squares(x[groups != g], y[groups != g], None, positive) for g in set(groups)
    ]
    shifts = np.array([refit.weights for refit in refits]) - fit.weights
    assert fit.stderr == pytest.approx(np.sqrt(8 / 9 * (shifts**2).sum(axis=0)))
    assert "groups: 9" in str(fit)
    assert np.linalg.eigvalsh(fit.covariance).min() > 0
    if positive:
        assert min(refit.weights[1] for refit in refits) == 0 == fit.intervals()[1, 0]


def test_model_stderr_is_used_for_a_weight_determined_by_one_demo():
    x = np.array([[1.0, 0], [1, 0], [1, 0], [0, 10]])
    assert fit_least_squares(x, np.array([1.0, 9, -7, 500])).stderr[1] == pytest.approx(0.1)


def test_single_group_reports_unchecked_standard_errors():
    fit = fit_least_squares(np.ones((4, 1)), np.array([1.0, 30, -20, 5]), np.zeros(4, int))
    assert fit.stderr == pytest.approx(0.5)
    assert "cannot check the errors" in str(fit)


def test_pooled_jackknife_matches_white_stderr_at_an_active_bound():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 2)) + 1
    fit = fit_least_squares(x, x @ [2, -1] + 5 * rng.normal(size=len(x)), positive=True)
    # With the second weight held at zero, the first has White's error of a single regressor.
    first = x[:, 0]
    residual_variance = 25 + (x @ [2, -1] - first * fit.weights[0]) ** 2
    expected = np.sqrt(first**2 @ residual_variance) / (first @ first)
    assert fit.stderr[0] == pytest.approx(expected, rel=0.07)
