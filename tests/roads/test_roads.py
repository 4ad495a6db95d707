"""Route likelihoods, sampling, learning and baselines, against enumeration and dense solves."""

import json
from dataclasses import replace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import fastpirl as fp
from fastpirl.roads import factorization
from fastpirl.roads.baselines import ActionModel
from fastpirl.roads.likelihood import Trips

roads = fp.roads
Network = fp.roads.Network
TOWN_COSTS = {
    "km residential": 14,
    "km primary": 9,
    "km secondary": 11,
    "left": 1.2,
    "right": 0.6,
    "link": 0.3,
}


@pytest.fixture(scope="module")
def town(examples):
    network = fp.read_network(examples / "town/links.csv", examples / "town/nodes.csv")
    trips, test = (
        fp.read_trips(examples / f"town/{name}.csv", network) for name in ("trips", "test")
    )
    return network, trips, test, roads.learn(network, trips)


def make_unit_cost_network(turns):
    return Network.from_turns(*np.transpose(turns), np.ones((len(turns), 1)))


def make_random_network(seed, n=12, has_cycles=True):
    rng = np.random.default_rng(seed)
    adjacency = (rng.random((n, n)) < 0.25) | np.eye(n, k=1, dtype=bool)
    from_link, to_link = np.nonzero(adjacency if has_cycles else np.triu(adjacency, 1))
    return Network.from_turns(from_link, to_link, rng.random((len(from_link), 2)) + 0.5), np.array(
        [1.0, 1.2]
    )


def compute_dense_partition(network, weights, destination):
    """Z to one destination by a dense solve, with the turns out of it removed."""
    turn_weights = np.zeros((network.n_links,) * 2)
    turn_weights[network.from_link, network.to_link] = np.exp(-network.features @ weights)
    turn_weights[destination] = 0
    return np.linalg.inv(np.eye(len(turn_weights)) - turn_weights)[:, destination]


@given(st.integers(0, 999))
def test_likelihood_and_routes_match_enumeration(seed):
    network = make_random_network(seed, has_cycles=False)[0]
    weights = np.array([2.0, -2.5])
    graph = nx.DiGraph(zip(network.from_link, network.to_link, strict=True))
    routes = [np.array(route) for route in nx.all_simple_paths(graph, 0, 11)]
    feature_counts = np.array(
        [network.features[network.turns(r[:-1], r[1:])].sum(axis=0) for r in routes]
    )
    log_probabilities = -feature_counts @ weights - logsumexp(-feature_counts @ weights)
    value, gradient = roads.log_likelihood(network, weights, routes[:2])
    assert value == pytest.approx(log_probabilities[:2].sum(), abs=1e-10)
    assert_allclose(
        gradient,
        (np.exp(log_probabilities) @ feature_counts - feature_counts[:2]).sum(axis=0),
        atol=1e-10,
    )
    assert_array_equal(
        roads.likeliest(network, weights, 0, 11)[0], routes[log_probabilities.argmax()]
    )


@given(st.integers(0, 999))
def test_cyclic_networks_match_dense_solves_and_finite_differences(seed):
    network, weights = make_random_network(seed)
    origins, destinations = np.sort(np.random.default_rng(seed).integers(12, size=(2, 9)), axis=0)

    def compute_expected_log_z(weights):
        return np.log(
            [
                compute_dense_partition(network, weights, d)[o]
                for o, d in zip(origins, destinations, strict=True)
            ]
        )

    assert_allclose(
        roads.log_partition(network, weights, origins, destinations),
        compute_expected_log_z(weights),
        atol=1e-11,
    )
    finite_differences = [
        (compute_expected_log_z(weights - h) - compute_expected_log_z(weights + h)).sum() / 2e-5
        for h in 1e-5 * np.eye(2)
    ]
    assert_allclose(
        roads.expected_counts(network, weights, origins, destinations) @ network.features,
        finite_differences,
        atol=1e-6,
    )


def test_gradient_is_independent_of_batch_size(town, monkeypatch):
    network, trips, _, fit = town
    expected = roads.log_likelihood(network, 1.1 * fit.weights, trips)
    monkeypatch.setattr(factorization, "MAX_LINKS_PER_BATCH", 500)
    assert_allclose(
        roads.log_likelihood(network, 1.1 * fit.weights, trips)[1], expected[1], rtol=1e-9
    )


def test_sampled_turn_frequencies_match_expected_counts():
    network, weights = make_random_network(3)
    routes = roads.sample(network, weights, np.zeros(20_000), 9)
    expected = roads.expected_counts(network, weights, 0, 9)
    assert_allclose(Trips(network, routes).turn_counts / 20_000, expected, atol=0.015)


def test_expected_counts_match_closed_form_on_small_graphs():
    three_routes = make_unit_cost_network(
        [(0, 1), (0, 2), (1, 3), (1, 4), (2, 6), (3, 5), (4, 5), (6, 5)]
    )
    assert_allclose(
        roads.expected_counts(three_routes, [1], 0, 5), np.array([2, 1, 1, 1, 1, 1, 1, 1]) / 3
    )
    dead_end = make_unit_cost_network([(0, 1), (0, 2), (2, 2)])
    for cost in (1, 0):
        assert_allclose(roads.expected_counts(dead_end, [cost], 0, 1), [1, 0, 0])
    assert roads.log_partition(dead_end, [1], 2, 1) == -np.inf
    with pytest.raises(ValueError, match="link 1 cannot be reached from link 2"):
        roads.likeliest(dead_end, [1], 2, 1)


def test_a_long_chain_does_not_underflow():
    chain = make_unit_cost_network([(i, i + 1) for i in range(2999)])
    assert roads.log_partition(chain, [5], 0, 2999)[0] == -5 * 2999
    assert_allclose(np.hstack(roads.log_likelihood(chain, [5], [np.arange(3000)])), 0, atol=1e-8)


def test_divergence_raises_and_learn_converges_near_it(town):
    network, trips, _, fit = town
    with pytest.raises(ValueError, match="diverges"):
        roads.log_likelihood(network, 0.05 * fit.weights, trips)
    complete_graph = make_unit_cost_network([(i, j) for i in range(4) for j in range(4) if i != j])
    near_divergence = roads.learn(
        complete_graph, roads.sample(complete_graph, [1.12], np.zeros(3000), 3)
    )
    assert near_divergence.converged
    assert near_divergence.weights[0] == pytest.approx(1.12, abs=3 * near_divergence.stderr[0])


def test_learn_recovers_true_weights(town):
    network, _, _, fit = town
    assert fit.converged
    assert (
        np.abs(fit.weights - [TOWN_COSTS.get(n, 4) for n in network.names]) < 3 * fit.stderr
    ).all()
    assert fit.seconds("km primary", speed=60)["km primary"] == pytest.approx(60)


@pytest.mark.parametrize(
    ("turn_effects", "suffix"), [(False, ""), (0.5, " with Gaussian turn effects")]
)
def test_algorithm_names_the_optimizer_and_model(turn_effects, suffix, tmp_path):
    network = Network.from_turns([0, 0, 1, 2], [1, 2, 3, 3], features=[[1], [2], [0], [0]])
    fit = roads.learn(network, [[0, 1, 3]] * 3 + [[0, 2, 3]], turn_effects=turn_effects)
    expected = "L-BFGS on the likelihood of maximum entropy IRL (recursive logit)" + suffix
    assert fit.algorithm == fit.on(network).algorithm == expected
    fp.save(fit, tmp_path / "fit.h5")
    assert fp.load(tmp_path / "fit.h5").algorithm == expected


def test_holdout_selects_the_effect_prior_std(town):
    network, trips, _, fit = town
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 0.8, len(network.from_link))
    sampled_trips = roads.sample(
        network, fit.weights, *rng.integers(network.n_links, size=(2, 2000)), effects=effects
    )
    effects_fit = roads.learn(network, sampled_trips, turn_effects=True)
    assert effects_fit.converged
    assert effects_fit.effect_spread in (0.4, 0.8, 1.6)
    assert np.corrcoef(effects_fit.effects, effects)[0, 1] > 0.5
    assert (np.abs(effects_fit.weights - fit.weights) < 3.5 * effects_fit.stderr).all()
    assert roads.learn(network, trips, turn_effects=True).effect_spread <= 0.2


def test_destinations_follow_bayes_rule(town):
    network, _, test, fit = town
    partial_trip = max(test, key=len)[:4]
    ratios = [
        np.divide(*compute_dense_partition(network, fit.weights, d)[partial_trip[[-1, 0]]])
        for d in range(network.n_links)
    ]
    posterior = (0.95 * fit.arrivals / 400 + 0.05 / network.n_links) * ratios
    posterior[partial_trip[:-1]] = 0
    # Without counts by link, as in files from earlier releases, this is all of the prediction.
    assert_allclose(
        replace(fit, passages=None).destinations(partial_trip),
        posterior / posterior.sum(),
        atol=1e-11,
    )
    accuracy = fit.destination_accuracy(test)["accuracy"]
    assert accuracy[0] < accuracy[2] < accuracy[4]


def test_action_model_loss_matches_closed_form_and_finite_differences(town):
    three_routes = make_unit_cost_network(
        [(0, 1), (0, 2), (1, 3), (1, 4), (2, 6), (3, 5), (4, 5), (6, 5)]
    )
    assert ActionModel(Trips(three_routes, [[0, 1, 3, 5]])).evaluate_loss(np.ones(8))[
        0
    ] == pytest.approx(np.log(4))
    model = ActionModel(Trips(town[0], town[2]))
    costs, direction = np.random.default_rng(0).random((2, len(town[0].to_link)))
    finite_difference = (
        model.evaluate_loss(costs + 1e-7 * direction)[0]
        - model.evaluate_loss(costs - 1e-7 * direction)[0]
    ) / 2e-7
    assert model.evaluate_loss(costs)[1] @ direction == pytest.approx(finite_difference, abs=1e-5)


def test_compare_ranks_the_generating_model_above_baselines(town):
    table = roads.compare(*town[:3])
    assert list(table) == ["Time-based", "Max Margin", "Action", "Action (costs)", "MaxEnt paths"]
    assert table["MaxEnt paths"]["log_prob"] > table["Action"]["log_prob"]
    assert (
        min(row["matching"] for row in list(table.values())[1:]) > table["Time-based"]["matching"]
    )


def test_an_osmnx_graph_gives_classes_speeds_lanes_and_turns():
    graph = nx.MultiDiGraph(crs="EPSG:32631")
    for node, (x, y) in enumerate([(0, 0), (100, 0), (100, 100), (100, -100)]):
        graph.add_node(node, x=x, y=y)
    graph.add_edge(0, 1, length=100, highway="primary", maxspeed="50", lanes="2")
    graph.add_edge(1, 0, length=100, highway="primary", maxspeed="50", lanes="2")
    graph.add_edge(
        1, 2, length=100, highway=["tertiary", "unclassified"], maxspeed="20 mph", lanes="2"
    )
    graph.add_edge(1, 3, length=100, highway="primary_link", maxspeed="50", lanes="1")
    network = Network.from_osmnx(graph)
    turns = pd.DataFrame(
        network.features, [network.label(k) for k in network.to_link], network.names
    )
    assert [set(turns.columns[turns.loc[link] > 0]) for link in ("1-0-0", "1-2-0", "1-3-0")] == [
        {"km primary", "u-turn", "link"},
        {"km tertiary", "km speed=32", "left", "link"},
        {"km primary", "km lanes=1", "right", "link"},
    ]


def test_road_class_spellings_are_normalized(town, examples, tmp_path):
    text = (examples / "town/links.csv").read_text()
    for spelling in (" Primary.", "ｐｒｉｍａｒｙ"):
        text = text.replace(",primary", "," + spelling, 1)
    (tmp_path / "links.csv").write_text(text.replace(",", ";"), encoding="utf-8")
    assert_array_equal(
        fp.read_network(tmp_path / "links.csv", examples / "town/nodes.csv").features,
        town[0].features,
    )


def test_trip_errors_name_the_trip_and_the_row(town, tmp_path):
    fork = make_unit_cost_network([(0, 1), (1, 2), (0, 3)])
    for trip, message in [
        ([0, 2], "gap: link 2 does not follow"),
        ([0, 9], "no link 9"),
        ([3, 2], "cannot be reached"),
    ]:
        with pytest.raises(ValueError, match=f"trip 1, row 1: .*{message}"):
            roads.log_likelihood(fork, [1], [[0, 1], trip])
    (tmp_path / "trips.csv").write_text("Trips\nTrip ID;Link ID\nam;0\nam;nowhere\n")
    with pytest.raises(ValueError, match=r"row 4: trip am has an unknown link: .* no link nowhere"):
        fp.read_trips(tmp_path / "trips.csv", town[0])
    with pytest.warns(UserWarning, match="pass their last link early"):
        assert roads.log_likelihood(make_unit_cost_network([(0, 1), (1, 0)]), [1], [[0, 1, 0, 1]])[
            0
        ] == pytest.approx(0)


def test_commands_write_routes_and_scores(town, examples, command, tmp_path):
    network, _, test, fit = town
    renamed = tmp_path / "trips.csv"
    renamed.write_text((examples / "town/trips.csv").read_text().replace("link_id", "edge"))
    tables = [
        "--links",
        examples / "town/links.csv",
        "--nodes",
        examples / "town/nodes.csv",
        "--trips",
        renamed,
    ]
    model = tmp_path / "model.h5"
    assert command("routes", "learn", *tables, "--column", "link_id=edge", "--out", model)[0] == 0
    scores = json.loads(
        command("routes", "evaluate", model, examples / "town/test.csv", "--json")[1]
    )
    assert scores == fit.evaluate(test)
    for name in ("r.csv", "r.geojson"):
        command(
            "routes",
            "predict",
            model,
            "--from",
            3,
            "--to",
            250,
            "--samples",
            2,
            "--out",
            tmp_path / name,
        )
    routes = fp.read_trips(tmp_path / "r.csv", network)
    assert_array_equal(routes[0], fit.likeliest(3, 250)[0])
    lines = json.loads((tmp_path / "r.geojson").read_text())["features"]
    assert [len(line["geometry"]["coordinates"]) - 1 for line in lines] == list(map(len, routes))


def test_shanghai_scores_meet_thresholds(real_data):
    network = fp.read_network(real_data / "shanghai/links.csv", real_data / "shanghai/nodes.csv")
    trips, test = (
        fp.read_trips(real_data / f"shanghai/{name}.csv", network)
        for name in ("train_10000", "test")
    )
    fit = roads.learn(network, trips)
    scores = fit.evaluate(test)
    assert scores["matching"] >= 0.755
    assert scores["log_prob"] >= -4.40
    table = pd.DataFrame(fit.destination_accuracy(test, (0.1, 0.5, 0.9)))
    assert (table.accuracy >= table.table_accuracy).all()
    assert (table.log_prob > table.table_log_prob).all()
