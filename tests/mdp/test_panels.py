"""Panel data: long demos at discounts near 1, one MDP per demo, and `cost_gradient`."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from fastpirl import mdp
from fastpirl.mdp import stationary

TRUE_WEIGHTS = np.array([2.5, 9.0])


def make_bus_engine_world(discount, mileage_probabilities=(0.35, 0.6, 0.05), n=90):
    """Rust's engine replacement: keep the engine at a cost that grows with its mileage, or replace it."""
    transitions = np.zeros((n, 2, n))
    features = np.zeros((n, 2, 2))
    for state in range(n):
        for miles, probability in enumerate(mileage_probabilities):
            transitions[state, 0, min(state + miles, n - 1)] += probability
            transitions[state, 1, miles] += probability
    features[:, 0, 0] = np.arange(n) / 100
    features[:, 1, 1] = 1
    return mdp.MDP(transitions, features, discount=discount, start=np.eye(n)[0]), transitions


def compute_reference_log_policy(transitions, costs, discount):
    """ln π by dense policy iteration."""
    log_policy = np.log(np.full(costs.shape, 1 / costs.shape[1]))
    for _ in range(15):
        markov_chain = np.einsum("sa,sak->sk", np.exp(log_policy), transitions)
        values = np.linalg.solve(
            np.eye(len(transitions)) - discount * markov_chain,
            -(np.exp(log_policy) * (costs + log_policy)).sum(axis=1),
        )
        q = discount * transitions @ (values - values[0]) - costs
        log_policy = q - logsumexp(q, axis=1, keepdims=True)
    return log_policy


def sample_panel(transitions, log_policy, rng, demo_count=40, length=100):
    states = np.zeros(demo_count, int)
    rows = []
    for _ in range(length):
        actions = (log_policy[states] + rng.gumbel(size=(demo_count, 2))).argmax(axis=1)
        rows.append(np.column_stack([states, actions]))
        states = (transitions[states, actions].cumsum(axis=1) < rng.random((demo_count, 1))).sum(
            axis=1
        )
    return list(np.swapaxes(rows, 0, 1))


@pytest.mark.parametrize("discount", [0.9, 0.9999, 0.99999])
def test_weights_agree_with_a_nested_fixed_point(discount):
    world, transitions = make_bus_engine_world(discount)
    demos = sample_panel(
        transitions,
        compute_reference_log_policy(transitions, world.features @ TRUE_WEIGHTS, discount),
        np.random.default_rng(0),
    )
    states, actions = np.concatenate(demos).T

    def compute_loss(weights):
        return -compute_reference_log_policy(transitions, world.features @ weights, discount)[
            states, actions
        ].sum()

    fit = mdp.learn(world, demos)
    reference = minimize(
        compute_loss, TRUE_WEIGHTS, method="Nelder-Mead", options={"xatol": 1e-5, "fatol": 1e-7}
    )
    assert fit.converged
    assert_allclose(fit.weights, reference.x, atol=1e-3)
    assert mdp.log_likelihood(world, reference.x, demos)[0] == pytest.approx(-reference.fun)
    assert (np.abs(fit.weights - TRUE_WEIGHTS) < 3 * fit.stderr).all()


def test_policy_and_visitation_are_exact_at_a_discount_near_one():
    transitions = np.array([[[1.0, 0], [0, 1]], [[0, 1], [1, 0]]])
    costs = np.array([[1, 1], [0, 0.0]])
    world = mdp.MDP(transitions, costs[:, :1], discount=0.9999)
    assert_allclose(
        mdp.policy(world, [1]),
        np.exp(compute_reference_log_policy(transitions, costs, 0.9999)),
        atol=1e-9,
    )
    assert mdp.visitation(world, [1]).sum() == pytest.approx(1e4)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from(["causal", "paths"]), st.booleans(), st.booleans())
def test_linear_solves_agree_with_a_long_horizon(seed, model, has_terminal, is_direct):
    rng = np.random.default_rng(seed)
    transitions = softmax(
        np.where(rng.random((6, 3, 6)) < 0.5, -50, rng.normal(size=(6, 3, 6))) - [0, 0, 0, 0, 0, 6],
        axis=2,
    )
    world = mdp.MDP(
        transitions,
        rng.normal(size=(6, 3, 2)),
        discount=0.99,
        model=model,
        terminal=[5] * has_terminal,
    )
    finite_world = replace(world, horizon=4000)
    weights = rng.normal(size=2)
    demos = mdp.sample(world, weights, 3, max_steps=8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stationary, "MAX_DIRECT_SOLVE_FLOPS", np.inf if is_direct else -1)
        assert_allclose(
            mdp.visitation(world, weights), mdp.visitation(finite_world, weights), 1e-6, 1e-9
        )
        for actual, expected in zip(
            *(mdp.log_likelihood(variant, weights, demos) for variant in (world, finite_world)),
            strict=True,
        ):
            assert_allclose(actual, expected, 1e-6, 1e-7)


def test_learn_accepts_one_world_per_demo():
    rng = np.random.default_rng(1)
    worlds = []
    demos = []
    for mileage_probabilities in ((0.7, 0.3), (0.1, 0.3, 0.3, 0.3)):
        world, transitions = make_bus_engine_world(
            0.95, mileage_probabilities, 50 + len(mileage_probabilities)
        )
        demos += sample_panel(
            transitions,
            compute_reference_log_policy(transitions, world.features @ TRUE_WEIGHTS, 0.95),
            rng,
            60,
            200,
        )
        worlds += [world] * 60
    fit = mdp.learn(worlds, demos)
    assert fit.converged and (np.abs(fit.weights - TRUE_WEIGHTS) < 3 * fit.stderr).all()
    expected_sum = sum(
        mdp.log_likelihood(worlds[k], TRUE_WEIGHTS, demos[k : k + 60])[0] for k in (0, 60)
    )
    assert mdp.log_likelihood(worlds, TRUE_WEIGHTS, demos)[0] == pytest.approx(expected_sum)
    with pytest.raises(ValueError, match="119 worlds for 120 demos"):
        mdp.learn(worlds[1:], demos)
    with pytest.raises(ValueError, match="world 119 has the features"):
        mdp.learn([*worlds[1:], replace(world, names=["a", "b"])], demos)


@pytest.mark.parametrize("shape", [(9,), (9, 4)])
@pytest.mark.parametrize(
    "options", [{}, {"horizon": None, "discount": 0.999, "terminal": [8]}], ids=str
)
def test_cost_gradient_matches_finite_differences(shape, options):
    world = replace(mdp.gridworld(3), **options)
    costs = np.random.default_rng(0).random(shape)
    demos = mdp.sample(world, np.ones(9), 6, max_steps=5)
    value, gradient = mdp.cost_gradient(world, costs, demos)
    assert value == pytest.approx(
        mdp.log_likelihood(replace(world, features=costs[..., None], names=None), [1], demos)[0]
    )
    steps = 1e-5 * np.eye(costs.size).reshape(-1, *shape)
    forward_values, backward_values = (
        np.array([mdp.cost_gradient(world, costs + s * h, demos)[0] for h in steps])
        for s in (1, -1)
    )
    assert_allclose(gradient.ravel(), (forward_values - backward_values) / 2e-5, atol=1e-5)
