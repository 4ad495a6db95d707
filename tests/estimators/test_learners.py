"""Each estimator's standard errors against leave-one-group-out refits, under a misspecified model."""

import numpy as np
import pytest

import fastpirl as fp


def assert_stderr_matches_jackknife(learn, demos, groups):
    fit = learn(demos, groups=groups)
    n_groups = groups.max() + 1
    refits = [
        learn([d for d, g in zip(demos, groups, strict=True) if g != k]) for k in range(n_groups)
    ]
    weight_changes = np.array([refit.weights for refit in refits]) - fit.weights
    assert fit.n_groups == n_groups
    assert fit.stderr == pytest.approx(
        np.sqrt((1 - 1 / n_groups) * (weight_changes**2).sum(axis=0)), rel=0.1
    )
    assert (fit.stderr > 1.5 * learn(demos).stderr).all()


def sample_grouped_choices():
    """Twenty people, each with a different choice probability, choose between two options 30 times."""
    rng = np.random.default_rng(1)
    groups = np.repeat(range(20), 30)
    return (rng.random(600) < rng.beta(2, 3, 20)[groups]).astype(int), groups


def test_feature_array_stderr_matches_jackknife():
    choices, groups = sample_grouped_choices()
    samples = [[0], [1]] * 50_000
    assert_stderr_matches_jackknife(
        lambda demos, **options: fp.learn_from_features(demos, samples, **options),
        choices[:, None].tolist(),
        groups,
    )


@pytest.mark.parametrize("effects", [False, 0.01])
def test_route_stderr_matches_jackknife(effects):
    choices, groups = sample_grouped_choices()
    network = fp.roads.Network.from_turns([0, 0, 1, 2], [1, 2, 3, 3], features=[[1], [2], [0], [0]])
    assert_stderr_matches_jackknife(
        lambda trips, **options: fp.roads.learn(network, trips, turn_effects=effects, **options),
        [[0, 1 + k, 3] for k in choices],
        groups,
    )


@pytest.mark.parametrize(("objective", "slip"), [("likelihood", 0.2), ("dual", 0)])
def test_mdp_stderr_matches_jackknife(objective, slip):
    world = fp.mdp.gridworld(2, [[0], [1], [1], [2]], slip=slip)
    group_weights = np.random.default_rng(0).normal(0.5, 0.5, 20)
    demos = [d for k, w in enumerate(group_weights) for d in fp.mdp.sample(world, [w], 20, seed=k)]
    assert_stderr_matches_jackknife(
        lambda demos, **options: fp.mdp.learn(world, demos, objective=objective, **options),
        demos,
        np.repeat(range(20), 20),
    )


def double_integrator(t, x, u, args):
    return x[1], u[0]


def tracking(t, x, u, args):
    return (x[0] - args[0]) ** 2, x[1] ** 2


def test_precise_weight_is_identified_despite_an_uncertain_temperature():
    system = fp.System(double_integrator, [0, 0], n_controls=1, duration=2, n_steps=40)
    problems = [fp.Problem(system, fp.Features(tracking, args=[a]), R=0.1) for a in (1, 1.5, 2)]
    fit = fp.learn(problems, [fp.solve(problem, [5, 0.3]) for problem in problems])
    assert fit.stderr[0] < 0.01 * fit.weights[0]
    assert fit.unidentified == ()


def test_shanghai_stderr_matches_bootstrap(real_data):
    directory = real_data / "shanghai"
    rng = np.random.default_rng(5)
    network = fp.read_network(directory / "links.csv", directory / "nodes.csv")
    trips = fp.read_trips(directory / "train_1000.csv", network)
    fit = fp.roads.learn(network, trips)
    resamples = rng.integers(len(trips), size=(60, len(trips)))
    refits = [fp.roads.learn(network, [trips[k] for k in indices]).weights for indices in resamples]
    ratios = (fit.stderr / np.std(refits, axis=0))[~np.isin(fit.names, fit.unidentified)]
    assert len(ratios) == 11
    assert ((ratios > 0.7) & (ratios < 1.4)).all()
