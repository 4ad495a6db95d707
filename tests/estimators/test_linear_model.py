import numpy as np
import pytest

from fastpirl.estimators.laplace.linear_model import LinearGaussianModel, Posterior, ScoreStatistics


def compute_scalar_scores(variance, observation, rounding_error=0.0):
    """Scores of one observation y = θ + noise, where θ ~ N(0, 1). So y ~ N(0, 1 + variance)."""
    model = LinearGaussianModel(
        np.zeros((1, 1, 1, 1)),
        np.ones((1, 1, 1, 1, 1)),
        np.zeros((1, 1, 1, 1)),
        np.ones((1, 1, 1, 1, 1)),
        np.full((1, 1, 1, 1), observation),
        np.full((1, 1, 1), observation**2 + rounding_error),
        np.ones((1, 1, 1)),
        np.zeros((1, 1, 1, 1)),
        np.zeros((1, 1, 0)),
        np.zeros((1, 1, 0)),
    )
    return ScoreStatistics(Posterior(model, np.ones(1), 1.0, np.array([variance])))


@pytest.mark.parametrize("variance", [1e-3, 1.0, 50.0])
def test_variance_score_matches_closed_form(variance):
    scores = compute_scalar_scores(variance, 2.0)
    total_variance = 1 + variance
    expected_gradient = (1 - 4 / total_variance) / (2 * total_variance)
    assert scores.gradients[0, -1] == pytest.approx(expected_gradient)
    assert scores.expected_information[0, -1] == pytest.approx(0.5 / total_variance**2)


@pytest.mark.parametrize("variance", 10.0 ** -np.arange(16, 24))
def test_newton_decrement_is_bounded_for_an_interpolated_column(variance):
    scores = compute_scalar_scores(variance, 0.5, rounding_error=1e-16)
    information = scores.expected_information[0, -1]
    assert information > 0
    assert scores.gradients[0, -1] ** 2 / information <= 1
