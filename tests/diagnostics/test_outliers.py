"""The median ratio, the threshold and the weights, against values computed by hand or by SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import median_abs_deviation

from fastpirl.diagnostics import outliers


def test_median_ratios_use_the_reference_and_the_minimum_median():
    residuals = np.array([1.0, 2, 4, 8, 400])
    assert_allclose(outliers.compute_median_ratios(residuals), residuals / 4)
    assert_allclose(outliers.compute_median_ratios(residuals, residuals[:3]), residuals / 2)
    assert_allclose(outliers.compute_median_ratios(residuals, min_median=10), residuals / 10)
    assert not outliers.compute_median_ratios(residuals, residuals[:0]).any()


def test_threshold_grows_with_the_spread_of_the_log_ratios():
    log_ratios = np.random.default_rng(0).normal(size=101)
    threshold = outliers.Threshold(50, 4)
    expected = np.exp(4 * median_abs_deviation(2 * log_ratios, scale="normal"))
    assert threshold.compute_limit(np.exp(2 * log_ratios)) == pytest.approx(expected, rel=1e-4)
    assert threshold.compute_limit(np.exp(0.1 * log_ratios)) == 50
    assert threshold.compute_limit(np.array([1, 1e9])) == np.inf


def test_robust_weights_are_inversely_proportional_above_the_threshold():
    weights = outliers.compute_robust_weights(np.array([0, 1, 3, 12.0]), outliers.Threshold(3))
    assert_allclose(weights, [1, 1, 1, 0.25])


def test_leverage_weights_ignore_columns_with_zero_median():
    informations = np.array([[1.0, 10, 0], [2, 40, 0], [16, 20, 5]])
    assert_allclose(outliers.compute_leverage_weights(informations), [1, 1 / 2, 1 / 8])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.integers(-100, 100))
def test_only_the_inflated_variance_is_an_outlier_in_any_unit(seed, exponent):
    rng = np.random.default_rng(seed)
    dof = rng.integers(20, 60, 15)
    squares = 10.0**exponent * rng.chisquare(dof)
    squares[7] *= 1000
    ratios = outliers.compute_variance_ratios(squares, dof, 0)
    assert np.flatnonzero(outliers.compute_outlier_mask(ratios)).tolist() == [7]
