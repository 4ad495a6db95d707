from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastpirl as fp
from fastpirl.model.features import gaussian_lookup
from fastpirl.model.features.gaussian_lookup import Accuracy


def build_anisotropic_problem(seed, n_features, unit=1.0):
    """Signed, anisotropic and rotated Gaussians, two of them very narrow."""
    rng = np.random.default_rng(seed)
    axes = rng.uniform(0.07, 0.25, (n_features, 16, 1, 2))
    axes[0, :2, 0] = [[1e-4, 1e-4], [0.3, 0.002]]
    rotations = np.linalg.qr(rng.standard_normal((n_features, 16, 2, 2)))[0]
    covariances = (rotations * (unit * axes) ** 2) @ rotations.swapaxes(-1, -2)
    peaks = rng.normal(size=(n_features, 16)) * 10.0 ** rng.integers(-60, 61, (n_features, 1))
    features = fp.GaussianSums(unit * rng.random((n_features, 16, 2)), covariances, peaks)
    return fp.Problem(fp.DMP([0.2 * unit, 0], [unit, unit], n_steps=2), features, terminal_cost=0)


@settings(max_examples=8)
@given(
    st.integers(0, 999),
    st.sampled_from([7, 11]),
    st.sampled_from([1e-10, 1e-9, 1e-6]),
    st.sampled_from([1, 1e3]),
)
def test_lookup_error_is_within_error_bound(seed, n_features, bound, unit):
    problem = build_anisotropic_problem(seed, n_features, unit)
    rng = np.random.default_rng(seed)
    feature = problem.features[0]
    points = unit * np.vstack([rng.normal(0.5, 0.5, (5000, 2)), rng.normal(0, 30, (99, 2))])
    points = np.vstack([points, feature.means.reshape(-1, 2)])
    offsets = points[:, None, None] - feature.means
    squares = (
        np.einsum(
            "fgij,kfgj->kfgi", np.linalg.inv(np.linalg.cholesky(feature.covariances)), offsets
        )
        ** 2
    ).sum(axis=3)
    expected = (feature.amplitudes * np.exp(-squares / 2)).sum(axis=2)
    peaks = np.abs(feature.amplitudes).max(axis=1)
    simulator = problem.build_approximate_simulator(Accuracy(10**10, bound))
    data_by_type = {type(term.data).__name__: term.data for term in simulator.terms}
    table = data_by_type["LookupParams"]
    exact = data_by_type["GaussianSumParams"]
    assert table.patches.size > 0
    assert 2 <= len(exact.table) < (20 if bound >= 1e-9 else 40)
    for weights, peak in zip(np.eye(n_features + 1), peaks, strict=False):
        assert (
            np.abs(
                simulator.compute_position_costs(points, weights) - expected @ weights[:-1]
            ).max()
            <= bound * peak
        )
    weights = np.append(rng.normal(size=n_features) / peaks, 1)
    weighted_simulator = problem.build_approximate_simulator(
        Accuracy(10**10, bound, column_weights=weights)
    )
    assert (
        np.abs(
            weighted_simulator.compute_position_costs(points, weights) - expected @ weights[:-1]
        ).max()
        <= bound * np.abs(weights[:-1]) @ peaks
    )


def test_lookup_is_used_only_for_large_batches_and_is_thread_invariant():
    problem, weights = fp.paper_problem(3, n_gaussians=30)
    assert_array_equal(
        fp.sample(problem, 500).features, fp.sample(problem, 500, error_bound=0).features
    )
    exact = fp.sample(problem, 60_000, error_bound=0).features
    tabulated = fp.sample(problem, 60_000).features
    assert 0 < np.abs(tabulated - exact).max() < 1e-9
    gaussian_lookup._table_cache.clear()
    assert_array_equal(fp.sample(problem, 60_000, threads=1).features, tabulated)
    approximate_solution, exact_solution = (
        fp.solve(problem, weights, method="pi2", n_samples=30_000, max_iter=2, error_bound=b)
        for b in (1e-9, 0)
    )
    assert 0 < np.abs(approximate_solution.theta - exact_solution.theta).max() < 1e-7
    assert approximate_solution.cost == problem.cost(approximate_solution.theta, weights)


def test_float32_features_match_float64_on_long_horizons(scene):
    long_problem = replace(scene[0], policy=replace(scene[0].policy, n_steps=20_000))
    for problem in (scene[0], long_problem):
        single, double = (
            fp.sample(problem, 64, dtype=d, error_bound=0).features for d in (np.float32, "float64")
        )
        assert 0 < np.abs(single - double).max() < 1e-5


@pytest.mark.parametrize("width", [2, 3])
def test_grid_cost_reproduces_quadratic_field_and_clamps_at_boundary(width):
    def evaluate_field(x):
        return (
            (x[..., 0] - 0.3) ** 2
            + x[..., 0] * x[..., 1] ** 2
            + (x[..., 2] * x[..., 0] if width == 3 else 0)
        )

    lower = np.array([-1, -2, -1][:width])
    upper = np.array([2, 3, 2][:width])
    nodes = np.stack(
        np.meshgrid(*map(np.linspace, lower, upper, (13, 17, 5)), indexing="ij"), axis=-1
    )
    grid_costs = [fp.GridCost(sign * evaluate_field(nodes), lower, upper) for sign in (1, -2)]
    problem = fp.Problem(fp.DMP(np.full(width, 0.1), np.ones(width), duration=2), grid_costs)
    thetas = np.random.default_rng(0).normal(0, 10, (50, problem.n_parameters))
    integrals = 2 * evaluate_field(problem.path(thetas)[:, :-1]).mean(axis=1)
    assert_allclose(problem.feature_values(thetas), np.outer(integrals, [1, -2]), atol=1e-12)
    outside_values = problem.between(upper + 5, upper + 9).feature_values(0 * thetas[0])
    assert outside_values[0] == pytest.approx(2 * evaluate_field(upper))


def test_grid_cost_weight_is_learned_and_stored(tmp_path):
    x, y = np.meshgrid(*[np.linspace(-0.5, 1.5, 60)] * 2, indexing="ij")
    grid_cost = fp.GridCost(np.exp(-((x - 0.5) ** 2 + (y - 0.4) ** 2) / 0.05), -0.5, 1.5)
    problem = fp.Problem(fp.DMP([0, 0], [1, 1]), grid_cost)
    fp.learn(problem, fp.solve(problem, [8]), out=tmp_path / "fit.h5")
    assert fp.load(tmp_path / "fit.h5").weights[0] == pytest.approx(8, rel=0.02)
