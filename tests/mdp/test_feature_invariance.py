"""A feature's unit, and an offset that leaves the model unchanged, do not affect a fit."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from fastpirl import mdp

TRUE_WEIGHTS = np.array([3.0, 1.0, 0.5])
SEEDS = st.integers(0, 999)
SCALES = st.lists(st.floats(-6, 6), min_size=3, max_size=3).map(
    lambda powers: 10 ** np.array(powers)
)
OFFSETS = st.lists(st.sampled_from([0, -1e6, -40, 1e3, 1e6]), min_size=3, max_size=3).map(np.array)
FIXED_LENGTH = [{}, {"model": "paths"}, {"discount": 0.8}, {"horizon": None, "discount": 0.8}]
VARIABLE_LENGTH = [{"terminal": [15]}, {"terminal": [15], "horizon": None}]


def make_world(seed, options):
    shape = (16, 4, 3) if seed % 2 else (16, 3)
    return mdp.gridworld(4, 0.5 + np.random.default_rng(seed).random(shape), **options)


def assert_equivalent_fits(world, transformed, demos, to_original):
    """`to_original` maps the weights of `transformed` to those of `world`."""
    expected = mdp.learn(world, demos)
    fit = mdp.learn(transformed, demos)
    weights = to_original @ fit.weights
    assert fit.converged and expected.converged
    assert fit.unidentified == expected.unidentified
    assert_allclose((weights - expected.weights) / expected.stderr, 0, atol=1e-2)
    assert_allclose(np.diag(to_original @ fit.covariance @ to_original.T), expected.stderr**2, 1e-2)
    assert_allclose(mdp.policy(transformed, fit.weights), mdp.policy(world, weights), atol=1e-6)
    assert mdp.log_likelihood(transformed, fit.weights, demos)[0] == pytest.approx(
        mdp.log_likelihood(world, expected.weights, demos)[0], abs=1e-3
    )


def test_offset_feature_gives_the_maximum_likelihood_weights():
    features = np.random.default_rng(0).random((64, 3))
    world = mdp.gridworld(8, features, horizon=15)
    demos = mdp.sample(world, TRUE_WEIGHTS, 300)
    expected = minimize(lambda w: -mdp.log_likelihood(world, w, demos)[0], TRUE_WEIGHTS).x
    fit = mdp.learn(replace(world, features=features + np.array([1000, 0, 0])), demos)
    assert_allclose(fit.weights, expected, atol=1e-3)
    assert (np.abs(fit.weights - TRUE_WEIGHTS) < 3 * fit.stderr).all()


@given(SEEDS, st.sampled_from(FIXED_LENGTH + VARIABLE_LENGTH), SCALES)
def test_fit_is_invariant_to_feature_scales(seed, options, scales):
    world = make_world(seed, options)
    demos = mdp.sample(world, TRUE_WEIGHTS, 60, seed=seed, max_steps=8)
    scaled = replace(world, features=world.features * scales)
    assert_equivalent_fits(world, scaled, demos, np.diag(scales))


@given(SEEDS, st.sampled_from(FIXED_LENGTH), SCALES, OFFSETS)
def test_fit_is_invariant_to_offsets_at_a_fixed_length(seed, options, scales, offsets):
    world = make_world(seed, options)
    demos = mdp.sample(world, TRUE_WEIGHTS, 60, seed=seed, max_steps=8)
    shifted = replace(world, features=(world.features + offsets) * scales)
    assert_equivalent_fits(world, shifted, demos, np.diag(scales))


@given(SEEDS, st.sampled_from(VARIABLE_LENGTH), OFFSETS)
def test_constant_feature_absorbs_offsets(seed, options, offsets):
    world = make_world(seed, options)
    world = replace(world, features=world.features * [1, 1, 0] + [0, 0, 2])
    demos = mdp.sample(world, [1, 0.5, 0.2], 100, seed=seed, max_steps=8)
    offsets = offsets * [1, 1, 0] / 100
    to_original = np.eye(3) + np.outer([0, 0, 0.5], offsets)
    shifted = replace(world, features=world.features + offsets)
    assert_equivalent_fits(world, shifted, demos, to_original)


def test_offset_is_ignored_when_terminal_states_are_at_one_depth():
    transitions = np.zeros((8, 2, 8))
    for state in range(6):
        transitions[state, [0, 1], state // 2 * 2 + np.array([2, 3])] = 1
    features = np.random.default_rng(0).random((8, 3))
    world = mdp.MDP(transitions, features, start=np.eye(8)[0], terminal=[6, 7])
    demos = mdp.sample(world, TRUE_WEIGHTS, 500)
    assert_equivalent_fits(world, replace(world, features=features + 1000), demos, np.eye(3))


def test_fit_is_invariant_to_per_world_offsets():
    world = make_world(0, {})
    demos = mdp.sample(world, TRUE_WEIGHTS, 200)
    shifted = replace(world, features=world.features + 1e4)
    fit = mdp.learn([world, shifted] * 100, demos)
    assert_allclose(fit.weights, mdp.learn(world, demos).weights, atol=1e-3)


def test_features_of_unavailable_actions_are_ignored():
    world = make_world(1, {})
    transitions = world.transitions.toarray().reshape(16, 4, 16)
    transitions[5, 0] = 0
    world = replace(world, transitions=transitions)
    features = world.features.copy()
    features[5, 0] = 1e6
    demos = mdp.sample(world, TRUE_WEIGHTS, 100)
    assert_equivalent_fits(world, replace(world, features=features), demos, np.eye(3))


@pytest.mark.parametrize("outlier", [1e3, 1e4])
def test_outlier_in_a_feature_does_not_bias_its_weight(outlier):
    features = np.random.default_rng(0).random((64, 3))
    features[27, 0] = outlier
    world = mdp.gridworld(8, features, slip=0, start=np.eye(64)[0])
    demos = mdp.sample(world, TRUE_WEIGHTS, 300)
    fit = mdp.learn(world, demos)
    assert fit.converged and fit.stderr.max() < 0.1
    assert (np.abs(fit.weights - TRUE_WEIGHTS) < 3 * fit.stderr).all()
    assert mdp.learn(world, demos, prior=100).weights[0] < 2
