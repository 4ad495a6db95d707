"""Soft value iteration, likelihoods and learning in finite MDPs, against dense references."""

import itertools

import gymnasium
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import fastpirl as fp
from fastpirl.mdp import value_iteration

mdp = fp.mdp
MODELS = st.sampled_from(["causal", "paths"])


def build_deterministic_transitions(successors):
    """Transitions from each state's list of successors."""
    transitions = np.zeros((len(successors), max(map(len, successors)), len(successors)))
    for state, targets in enumerate(successors):
        transitions[state, np.arange(len(targets)), targets] = 1
    return transitions


def make_random_world(seed, n_states=40, **options):
    rng = np.random.default_rng(seed)
    transitions = rng.random((n_states, 3, n_states)) * (rng.random((n_states, 3, n_states)) < 0.1)
    transitions[:, :, 0] += 0.1
    transitions /= transitions.sum(axis=2, keepdims=True)
    transitions[rng.random(n_states) < 0.3, 2] = 0
    features = rng.random((n_states, 3, 3) if seed % 2 else (n_states, 3))
    return mdp.MDP(transitions, features, **{"horizon": 7} | options), rng.normal(size=3)


def compute_dense_reference(world, weights):
    """The policy and the visits, by the textbook recursion on dense arrays."""
    n = world.n_states
    gamma = world.discount
    transitions = world.transitions.toarray().reshape(n, -1, n)
    costs = np.broadcast_to((world.features @ weights).reshape(n, -1), transitions.shape[:2])
    value = np.zeros(n)
    policies = []
    for _ in range(world.horizon):
        with np.errstate(divide="ignore"):
            expected_next_value = (
                transitions @ value
                if world.model == "causal"
                else np.log(transitions @ np.exp(value))
            )
        q = np.where(transitions.any(axis=2), gamma * expected_next_value - costs, -np.inf)
        value = logsumexp(q, axis=1)
        policies.insert(0, np.exp(q - value[:, None]))
        value[world.terminal] = -costs[world.terminal].mean(axis=1)
        policies[0][world.terminal] = 0
    distribution = world.start
    visits = 0
    for policy in policies:
        visits = visits + distribution
        distribution = gamma * np.einsum("s,sa,sat->t", distribution, policy, transitions)
    return np.array(policies), visits


@given(
    st.integers(0, 999),
    st.sampled_from([("causal", [0]), ("causal", []), ("paths", [])]),
    st.sampled_from([1, 0.5]),
)
def test_policy_and_visitation_match_dense_reference(seed, kind, discount):
    world, weights = make_random_world(seed, model=kind[0], terminal=kind[1], discount=discount)
    policy, visits = compute_dense_reference(world, weights)
    assert_allclose(mdp.policy(world, weights), policy, atol=1e-11)
    assert_allclose(mdp.visitation(world, weights), visits, atol=1e-11)


@given(st.integers(0, 999), MODELS, st.booleans())
def test_deterministic_worlds_match_path_enumeration(seed, model, has_goal):
    rng = np.random.default_rng(seed)
    successors = [[min(s + 2, 4), *rng.choice(5, rng.integers(3))] for s in range(5)]
    features = rng.normal(size=(5, 2))
    weights = rng.normal(size=2)
    options = {"horizon": 5, "start": np.eye(5)[0], "terminal": [4] * has_goal, "model": model}
    world = mdp.MDP(build_deterministic_transitions(successors), features, **options)

    def enumerate_episodes(rows, state):
        if has_goal and state == 4:
            yield [*rows, (state, 0)]
            return
        for action, target in enumerate(successors[state]):
            if len(rows) < 4:
                yield from enumerate_episodes([*rows, (state, action)], target)
            elif not (has_goal and model == "paths"):
                yield [*rows, (state, action)]

    paths = [np.array(path) for path in enumerate_episodes([], 0)]
    counts = np.array([np.bincount(path[:, 0], minlength=5) for path in paths])
    log_probabilities = -counts @ features @ weights
    log_probabilities -= logsumexp(log_probabilities)
    assert_allclose(mdp.visitation(world, weights), np.exp(log_probabilities) @ counts, atol=1e-10)
    for objective in ("likelihood", "dual"):
        value, gradient = mdp.log_likelihood(world, weights, paths[:3], objective=objective)
        assert value == pytest.approx(log_probabilities[:3].sum(), abs=1e-10)
        assert_allclose(
            gradient,
            (np.exp(log_probabilities) @ counts - counts[:3]).sum(axis=0) @ features,
            atol=1e-10,
        )


@given(
    st.integers(0, 999),
    MODELS,
    st.sampled_from(["likelihood", "dual", "states"]),
    st.sampled_from([7, None]),
)
def test_objective_gradients_match_finite_differences(seed, model, objective, horizon):
    world, weights = make_random_world(
        seed, model=model, discount=0.8, horizon=horizon, terminal=[] if horizon else [0]
    )
    demos = mdp.sample(world, weights, 5, seed=seed)
    if objective == "states":
        demos = [demo[: 2 + i, 0] for i, demo in enumerate(demos)]
        objective = "likelihood"

    def evaluate_objective(weights):
        return mdp.log_likelihood(world, weights, demos, objective=objective)

    finite_differences = [
        (evaluate_objective(weights + h)[0] - evaluate_objective(weights - h)[0]) / 2e-5
        for h in 1e-5 * np.eye(3)
    ]
    assert_allclose(evaluate_objective(weights)[1], finite_differences, atol=1e-6)


def test_causal_model_matches_the_imitation_package():
    mce_irl = pytest.importorskip(
        "imitation.algorithms.mce_irl", reason="pip install imitation to compare"
    )
    world = mdp.gridworld(6, np.random.default_rng(0).random((36, 1)))
    transitions = world.transitions.toarray().reshape(36, 4, 36)
    env = type(
        "Env",
        (),
        {"horizon": 12, "state_dim": 36, "action_dim": 4, "transition_matrix": transitions},
    )
    env.initial_state_dist = world.start
    visits = mce_irl.mce_occupancy_measures(env, reward=-2 * world.features[:, 0])[0]
    assert_allclose(mdp.visitation(world, [2]), visits[:12].sum(axis=0), atol=1e-11)


def test_results_are_bitwise_equal_with_checkpoints_and_threads(monkeypatch):
    world = mdp.gridworld(70, np.random.default_rng(0).random((4900, 2)), horizon=23)
    demos = mdp.sample(world, [1, -1], 20)

    def compute_outputs(threads):
        gradient = mdp.log_likelihood(world, [1, 2], demos, threads=threads)[1]
        return np.append(mdp.visitation(world, [1, 2], threads=threads), gradient)

    expected = compute_outputs(1)
    assert_array_equal(compute_outputs(2), expected)
    monkeypatch.setattr(value_iteration, "MAX_STORED_VALUES", 0)
    assert_array_equal(compute_outputs(2), expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"discount": 0.5}, {"model": "paths"}, {"horizon": None, "terminal": [0]}],
    ids=str,
)
def test_learn_recovers_weights_from_truncated_demos(options, tmp_path):
    world = make_random_world(1, **options)[0]
    true_weights = np.array([3.0, 1.0, 2.0])
    demos = [demo[: 2 + i % 6] for i, demo in enumerate(mdp.sample(world, true_weights, 2000))]
    fit = mdp.learn(world, demos)
    assert fit.converged
    assert (np.abs(fit.weights - true_weights) < 3 * fit.stderr).all()
    assert fit.stderr.max() < 0.15
    fp.save(fit, tmp_path / "fit.h5")
    loaded = fp.load(tmp_path / "fit.h5")
    assert_array_equal(
        mdp.visitation(loaded.world, loaded.weights), mdp.visitation(world, fit.weights)
    )


@pytest.mark.parametrize(
    ("model", "objective", "expected"),
    [
        ("causal", "likelihood", "L-BFGS on the likelihood of maximum causal entropy IRL"),
        ("causal", "dual", "L-BFGS on the Lagrangian dual of maximum causal entropy IRL"),
        ("paths", "discounted", "L-BFGS on the discounted likelihood of maximum entropy IRL"),
    ],
)
def test_algorithm_names_the_optimizer_objective_and_model(model, objective, expected, tmp_path):
    world = mdp.gridworld(2, [[0], [1], [1], [2]], model=model)
    fit = mdp.learn(world, mdp.sample(world, [1.0], 20), objective=objective)
    assert fit.algorithm == expected
    fp.save(fit, tmp_path / "fit.h5")
    assert fp.load(tmp_path / "fit.h5").algorithm == expected


def test_intervals_have_nominal_coverage():
    world, true_weights = make_random_world(1, discount=0.7)
    fits = [mdp.learn(world, mdp.sample(world, true_weights, 60, seed=seed)) for seed in range(80)]
    assert (
        0.91
        < np.mean([np.abs(fit.weights - true_weights) < 1.96 * fit.stderr for fit in fits])
        < 0.99
    )


def test_discounted_objective_matches_discounted_feature_counts():
    world = mdp.gridworld(
        4, np.random.default_rng(0).random((16, 3)), slip=0, discount=0.5, start=np.eye(16)[5]
    )
    demos = np.array(mdp.sample(world, [2, -1, 1], 300))[:, :, 0]
    observed = 0.5 ** np.arange(8) @ world.features[demos].mean(axis=0)
    assert_allclose(
        mdp.visitation(world, mdp.learn(world, demos, objective="discounted").weights)
        @ world.features,
        observed,
        atol=1e-4,
    )


def test_state_indicator_weights_are_unidentified():
    world = mdp.gridworld(3)
    fit = mdp.learn(world, mdp.sample(world, np.arange(9) / 9, 200))
    assert fit.converged
    assert len(fit.unidentified) == 9


@pytest.mark.parametrize(
    ("model", "cost"), list(itertools.product(["causal", "paths"], [-47, -1e4, 1e4]))
)
def test_policy_is_normalized_at_extreme_costs(model, cost):
    world = mdp.gridworld(5, np.eye(25)[:, 24:], terminal=[24], horizon=40, model=model)
    policy = mdp.policy(world, [cost])
    assert_allclose(policy[:, :24].sum(axis=2), 1)
    assert 0 <= policy.min() <= policy.max() <= 1
    assert 0 <= mdp.visitation(world, [cost])[24] <= 1 + 1e-12


@pytest.mark.parametrize("model", ["causal", "paths"])
def test_divergence_is_an_error(model):
    world = mdp.gridworld(5, np.eye(25)[:, 24:], terminal=[24], horizon=None, model=model)
    with pytest.raises(ValueError, match="diverges"):
        mdp.visitation(world, [-47])


def compute_visits(successors, model, **options):
    n = len(successors)
    return mdp.visitation(
        mdp.MDP(
            build_deterministic_transitions(successors),
            np.ones((n, 1)),
            start=np.eye(n)[0],
            model=model,
            **options,
        ),
        [0],
    )


@pytest.mark.parametrize("model", ["causal", "paths"])
def test_visitation_matches_closed_form_on_small_graphs(model):
    assert_allclose(compute_visits([[1], [2], []], model, horizon=3), [1, 1, 1])
    visits = compute_visits([[1, 2], [3, 4], [5], [5], [5], []], model, terminal=[5])
    assert_allclose(visits, [1, 2 / 3, 1 / 3, 1 / 3, 1 / 3, 1])


@pytest.mark.parametrize("horizon", [10, None])
def test_paths_model_avoids_states_that_cannot_terminate(horizon):
    assert_allclose(
        compute_visits([[1, 2], [], [2]], "paths", terminal=[1], horizon=horizon), [1, 1, 0]
    )
    with pytest.raises(ValueError, match="state 0 cannot reach"):
        compute_visits([[2], [], [2]], "paths", terminal=[1], horizon=horizon)


def test_gymnasium_episode_is_a_valid_demo():
    env = gymnasium.make("FrozenLake-v1")
    world = mdp.from_gymnasium(env)
    assert world.terminal.tolist() == [5, 7, 11, 12, 15]
    states = [env.reset(seed=0)[0]]
    done = False
    while not done:
        state, _, done, *_ = env.step(2)
        states.append(state)
    assert mdp.log_likelihood(world, np.ones(16), [states])[0] < 0
    assert mdp.visitation(world, np.full(16, 3))[world.terminal].sum() == pytest.approx(1)


def test_validation_errors_name_the_invalid_index():
    transitions = build_deterministic_transitions([[0, 1], [1, 0]])
    world = mdp.MDP(sp.csr_array(transitions.reshape(4, 2)), np.eye(2), horizon=3)
    for demo, message in [
        (
            [[0, 0], [1, 0]],
            "demo 0, row 0: the move from state 0 by action 0 to state 1 is not possible",
        ),
        ([0, 7], "demo 0's states must be integers from 0 to 1, not 7 at row 1"),
        ([0, 0, 0, 0], "more than the horizon"),
    ]:
        with pytest.raises(ValueError, match=message):
            mdp.learn(world, [demo])
    transitions[1, 0, 0] = 0.075
    with pytest.raises(ValueError, match=r"state 1, action 0 sum to 1\.075"):
        mdp.MDP(transitions, np.eye(2), horizon=3)
