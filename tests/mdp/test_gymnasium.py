"""`from_gymnasium` reproduces the dynamics, termination and time limit of the environment."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.wrappers import StickyAction, TimeLimit
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import fastpirl as fp
from fastpirl import mdp
from fastpirl.mdp import value_iteration


def compute_reference_policy(env, action_costs, final_costs, action_count):
    """Soft value iteration on the table P. `final_costs` (S,) are incurred in an episode's last state."""
    table = env.unwrapped.P
    values = -final_costs
    policies = []
    for _ in range(action_count):
        action_values = -action_costs.copy()
        for state, action in np.ndindex(action_costs.shape):
            for probability, target, _, is_terminated in table[state][action]:
                value = -final_costs[target] if is_terminated else values[target]
                action_values[state, action] += probability * value
        values = logsumexp(action_values, axis=1)
        policies.insert(0, np.exp(action_values - values[:, None]))
    return np.array(policies)


def test_cliff_walking_policy_matches_reference_and_reaches_the_goal():
    env = gymnasium.make("CliffWalking-v1")
    table = env.unwrapped.P
    costs = -np.array([[table[s][a][0][2] for a in range(4)] for s in range(48)], float)
    world = mdp.from_gymnasium(env, costs[..., None], horizon=40)
    expected = compute_reference_policy(env, 2 * costs, np.zeros(48), 40)
    assert_allclose(mdp.policy(world, [2])[:, :47], expected[:, :47], atol=1e-10)
    assert mdp.visitation(world, [2])[47] > 0.9


def test_time_limit_counts_actions(tmp_path):
    env = gymnasium.make("CliffWalking-v1", max_episode_steps=5)
    world = mdp.from_gymnasium(env)
    weights = np.zeros(48)
    assert len(mdp.policy(world, weights)) == 5
    assert {len(demo) for demo in mdp.sample(world, weights, 20)} == {5}
    assert mdp.visitation(world, weights, by_action=True).sum() == pytest.approx(5)
    assert mdp.visitation(world, weights).sum() == pytest.approx(6)
    rows = [[36, 0], [24, 1], [25, 1], [26, 1], [27, 1]]
    for demo in (rows, [*rows, [28, -1]], [36, 24, 25, 26, 27, 28]):
        assert mdp.log_likelihood(world, weights, [demo])[0] == pytest.approx(5 * np.log(1 / 4))
    with pytest.raises(ValueError, match="more actions than the horizon 5"):
        mdp.log_likelihood(world, weights, [[*rows, [28, 1]]])
    fp.save(mdp.learn(world, [rows]), tmp_path / "fit.h5")
    assert not fp.load(tmp_path / "fit.h5").world.has_final_action


@pytest.mark.parametrize("max_stored_values", [0, value_iteration.MAX_STORED_VALUES])
def test_final_state_incurs_state_feature_costs(max_stored_values, monkeypatch):
    monkeypatch.setattr(value_iteration, "MAX_STORED_VALUES", max_stored_values)
    env = gymnasium.make("FrozenLake-v1", max_episode_steps=7)
    world = mdp.from_gymnasium(env)
    costs = np.random.default_rng(0).normal(size=16)
    expected = compute_reference_policy(env, np.tile(costs[:, None], 4), costs, 7)
    expected[:, world.terminal] = 0
    assert_allclose(mdp.policy(world, costs), expected, atol=1e-10)
    transitions = world.transitions.toarray().reshape(16, 4, 16)
    distributions = [world.start]
    for policy in expected:
        distributions.append(np.einsum("s,sa,sat->t", distributions[-1], policy, transitions))
    assert_allclose(mdp.visitation(world, costs), sum(distributions), atol=1e-10)


@given(
    st.integers(0, 999),
    st.sampled_from(["causal", "paths"]),
    st.sampled_from(["likelihood", "dual"]),
    st.sampled_from([(16, 3), (16, 4, 3)]),
    st.sampled_from([5, 6]),
)
def test_gradient_matches_finite_differences(seed, model, objective, shape, horizon):
    rng = np.random.default_rng(seed)
    options = {"terminal": []} if model == "paths" else {}
    world = mdp.from_gymnasium(
        FrozenLakeEnv(), rng.random(shape), horizon=horizon, discount=0.9, model=model, **options
    )
    weights = rng.normal(size=3)
    demos = mdp.sample(world, weights, 8, seed=seed)

    def evaluate_objective(weights):
        return mdp.log_likelihood(world, weights, demos, objective=objective)

    differences = [
        evaluate_objective(weights + h)[0] - evaluate_objective(weights - h)[0]
        for h in 1e-5 * np.eye(3)
    ]
    assert_allclose(evaluate_objective(weights)[1], np.array(differences) / 2e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(16, 3), (16, 4, 3)])
def test_dual_equals_likelihood_with_deterministic_transitions(shape):
    features = np.random.default_rng(0).random(shape)
    world = mdp.from_gymnasium(FrozenLakeEnv(is_slippery=False), features, horizon=3)
    demos = [[[0, 2], [1, 2], [2, 1]], [[0, 2], [1, 2], [2, 1], [6, -1]], [[0, 2], [1, 1], [5, 0]]]
    expected = mdp.log_likelihood(world, [1, -2, 3], demos)
    value, gradient = mdp.log_likelihood(world, [1, -2, 3], demos, objective="dual")
    assert value == pytest.approx(expected[0])
    assert_allclose(gradient, expected[1], atol=1e-10)


def test_paths_model_may_arrive_with_the_last_action():
    world = mdp.from_gymnasium(
        FrozenLakeEnv(desc=["SFG"], is_slippery=False), horizon=2, model="paths"
    )
    assert_allclose(mdp.visitation(world, [1, 2, 3]), [1, 1, 1])


def test_integer_terminated_flags_select_terminal_states():
    env = FrozenLakeEnv()
    for actions in env.P.values():
        for action, outcomes in actions.items():
            actions[action] = [(*outcome[:3], int(outcome[3])) for outcome in outcomes]
    assert_array_equal(mdp.from_gymnasium(env).terminal, [5, 7, 11, 12, 15])


def test_horizon_is_the_smallest_time_limit():
    assert mdp.from_gymnasium(TimeLimit(FrozenLakeEnv(), 7)).horizon == 7
    assert mdp.from_gymnasium(TimeLimit(gymnasium.make("FrozenLake-v1"), 500)).horizon == 100


def test_dynamics_that_differ_from_the_table_raise():
    assert len(mdp.from_gymnasium(gymnasium.make("Taxi-v4")).terminal) == 4
    with pytest.raises(ValueError, match="fickle_passenger=True"):
        mdp.from_gymnasium(gymnasium.make("Taxi-v4", fickle_passenger=True))
    with pytest.raises(ValueError, match="StickyAction changes the actions"):
        mdp.from_gymnasium(StickyAction(gymnasium.make("FrozenLake-v1"), 0.5))


def test_transition_dependent_termination_raises():
    table = {
        0: {0: [(1.0, 1, 0, True)], 1: [(1.0, 1, 0, False)]},
        1: {0: [(1.0, 0, 0, False)], 1: [(1.0, 0, 0, False)]},
    }
    with pytest.raises(ValueError, match="only some transitions into state 1"):
        mdp.from_gymnasium(SimpleNamespace(unwrapped=SimpleNamespace(P=table), spec=None))
