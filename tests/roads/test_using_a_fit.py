"""Trip preprocessing, transfer of a fit to another network, link flows and destination prediction."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastpirl as fp

roads = fp.roads
Network = fp.roads.Network


@pytest.fixture(scope="module")
def tables(examples):
    return [pd.read_csv(examples / f"town/{name}.csv") for name in ("links", "nodes", "trips")]


@pytest.fixture(scope="module")
def fit(tables):
    links, nodes, trips = tables
    network = fp.read_network(links.assign(speed=make_speeds(links)), nodes)
    return roads.learn(network, fp.read_trips(trips, network), turn_effects=0.2)


def make_speeds(links):
    return np.array([30, 50, 60])[links.link_id % 3]


def get_costs_by_link_ids(fit):
    pairs = zip(*map(fit.network.label, (fit.network.from_link, fit.network.to_link)), strict=True)
    return dict(zip(pairs, fit.turn_costs, strict=True))


def to_lists(trips):
    return [trip.tolist() for trip in trips]


def test_read_trips_merges_repeated_links_and_splits_at_gaps(tables, fit):
    trips = tables[2]
    expected = to_lists(fp.read_trips(trips, fit.network))
    repeated_rows = trips.loc[trips.index.repeat(3)].assign(time="junk", seq=range(3 * len(trips)))
    assert to_lists(fp.read_trips(repeated_rows, fit.network)) == expected
    route = max(expected, key=len)
    trip_with_gap = pd.DataFrame(
        {"trip_id": "a", "link_id": route[:2] + route[5:], "driver": "Ann"}
    )
    with pytest.warns(UserWarning, match="split 1 trips at gaps.* trip a"):
        segments, groups = fp.read_trips(trip_with_gap, fit.network, group="driver")
    assert (to_lists(segments), groups) == ([route[:2], route[5:]], ["Ann", "Ann"])
    with pytest.raises(ValueError, match="trip 0 is in two groups"):
        fp.read_trips(trips, fit.network, group="link_id")


def test_read_trips_accepts_node_sequences(tables, fit):
    links = tables[0]
    route = fit.likeliest(3, 250)[0].tolist()
    nodes = [links.from_node[route[0]], *links.to_node[route]]
    table = pd.DataFrame({"trip_id": 1, "node_id": np.repeat(nodes, 2)})
    assert to_lists(fp.read_trips(table, fit.network)) == [route]
    table = pd.DataFrame(
        {"trip_id": [1] * (len(nodes) - 1) + [2], "stop": [*nodes[:2], *nodes[3:], 0]}
    )
    with pytest.warns(UserWarning) as caught:
        segments = fp.read_trips(table, fit.network, columns={"node_id": "stop"})
    assert to_lists(segments) == [route[:1], route[3:]]
    assert "left out 1 trips that cover no link: 2" in str(caught[0].message)
    assert "split 1 trips" in str(caught[1].message)
    with pytest.raises(ValueError, match="the network has no node 999"):
        fp.read_trips(pd.DataFrame({"trip_id": 1, "node_id": [0, 999]}), fit.network)


def test_links_are_looked_up_by_id_and_weights_by_name(fit):
    network = fit.network
    assert network.label(network.index([250, "3"])) == ["250", "3"]
    with pytest.raises(ValueError, match="no link 999"):
        network.index(999)
    reversed_weights = pd.Series(fit.named_weights)[::-1]
    assert_allclose(network.turn_costs(reversed_weights), network.features @ fit.weights)
    with pytest.raises(ValueError, match="weights lack 'left'"):
        network.turn_costs(dict(reversed_weights.drop("left")))


def test_the_order_of_features_does_not_depend_on_the_data(tables):
    links, nodes, _ = tables
    swapped = links.replace({"primary": "residential", "residential": "primary"})[::-1]
    assert Network.from_tables(swapped, nodes).names == Network.from_tables(links, nodes).names


def test_a_fit_keeps_its_costs_on_a_changed_network(tables, fit):
    links = tables[0].assign(speed=make_speeds(tables[0]))
    nodes = tables[1]
    # A road class and the baseline speed vanish, and the links are renumbered.
    remaining_links = links[(links.road_class != "primary") & (links.speed != 50)][::-1]
    transferred = fit.on(Network.from_tables(remaining_links, nodes))
    original_costs = get_costs_by_link_ids(fit)
    assert len(transferred.names) == len(transferred.stderr) < len(fit.names)
    transferred_costs = get_costs_by_link_ids(transferred)
    assert_allclose(
        list(transferred_costs.values()),
        [original_costs[pair] for pair in transferred_costs],
        atol=1e-12,
    )
    assert transferred.arrivals.tolist() == fit.arrivals[remaining_links.link_id].tolist()
    assert transferred.destinations([0]).sum() == pytest.approx(1)
    for changed, message in [
        (links.replace({"primary": "trunk"}), "no weight for km trunk"),
        (links.replace({"speed": {50: 45}}), "no weight for km speed=45"),
        (links.drop(columns="speed"), "lacks the fit's features km speed=30"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.on(Network.from_tables(changed, nodes))


def test_reclassified_shanghai_links_change_turn_costs(real_data):
    links, nodes, trips = (
        pd.read_csv(real_data / f"shanghai/{name}.csv") for name in ("links", "nodes", "train_1000")
    )
    network = Network.from_tables(links, nodes)
    fit = roads.learn(network, fp.read_trips(trips, network))
    rows = links.index[links.road_class == "primary"][:13]
    weights = fit.named_weights
    links.loc[rows, "road_class"] = "secondary"
    cost_increase = (weights["km secondary"] - weights["km primary"]) * links.length_m / 1000
    expected = (
        fit.turn_costs + cost_increase.where(links.index.isin(rows), 0).to_numpy()[network.to_link]
    )
    assert_allclose(fit.on(Network.from_tables(links, nodes)).turn_costs, expected)


def compute_dense_flows(fit, origin, destination):
    """Expected visits of the Markov chain that the destination absorbs."""
    network = fit.network
    turn_weights = np.zeros((network.n_links,) * 2)
    turn_weights[network.from_link, network.to_link] = np.exp(-fit.turn_costs)
    turn_weights[destination] = 0
    inverse = np.linalg.inv(np.eye(len(turn_weights)) - turn_weights)
    return inverse[origin] * inverse[:, destination] / inverse[origin, destination]


def test_flows_match_dense_solves_with_links_closed(fit):
    closed = fit.likeliest(3, 250)[0][3]
    detour = fit.on(fit.network.without([closed]))
    pairs = [(3, 250, 100.0), (40, 250, 2.5), (3, 7, 10.0), (9, 9, 1.0)]
    for variant in (fit, detour):
        expected = sum(demand * compute_dense_flows(variant, *ends) for *ends, demand in pairs)
        assert_allclose(variant.flows(*zip(*pairs, strict=True)), expected, atol=1e-8)
    assert fit.flows(3, 250)[closed] > 0.1
    assert detour.flows(3, [250, closed], [1, 0])[closed] == 0
    for demand, message in [([0, 1], f"1: link {closed} cannot be reached"), ([1, -1], "negative")]:
        with pytest.raises(ValueError, match=message):
            detour.flows(3, [250, closed], demand)


def test_the_summary_has_the_log_likelihood_and_aic():
    network = Network.from_turns([0, 0, 1, 2], [1, 2, 3, 3], features=[[1], [2], [0], [0]])
    fit = roads.learn(network, [[0, 1, 3]] * 30 + [[0, 2, 3]] * 10)
    assert fit.aic == pytest.approx(2 - 2 * (30 * np.log(0.75) + 10 * np.log(0.25)), abs=1e-4)
    assert "log-likelihood: -22.5   AIC: 47.0" in str(fit)


def test_destinations_are_conditioned_on_the_origin():
    # Trips from 0 and from 1 share link 2, and then go to 3 and to 4.
    network = Network.from_turns([0, 1, 2, 2], [2, 2, 3, 4], features=np.ones((4, 1)))
    trips = [[0, 2, 3], [1, 2, 4]] * 50
    fit = roads.learn(network, trips)
    assert min(fit.destinations([0, 2])[3], fit.destinations([1, 2])[4]) > 0.9
    scores = fit.destination_accuracy(trips, [0.7])
    assert (scores["accuracy"], scores["table_accuracy"]) == ([1], [0.5])


def test_cli_accepts_groups_features_and_demand(tables, examples, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    links, _, trips = tables
    links = links.assign(toll=links.link_id % 2)
    links.to_csv("links.csv", index=False)
    links[links.link_id != 100].assign(toll=0).to_csv("free.csv", index=False)
    trips.assign(driver=trips.trip_id % 20).to_csv("trips.csv", index=False)
    (tmp_path / "od.csv").write_text("origin,destination,demand\n3,250,100\n40,7,5\n")
    common_arguments = ["--nodes", examples / "town/nodes.csv", "--per-link", "toll"]
    learn = "routes learn --links links.csv --trips trips.csv --group driver --out m.h5"
    status, stdout, _ = command(*learn.split(), *common_arguments)
    assert status == 0
    assert all(text in stdout for text in ("groups: 20", "\ntoll", "'km residential' is driven"))
    flows = "routes flows m.h5 od.csv --links free.csv --close 9 --out f.csv"
    assert command(*flows.split(), *common_arguments)[0] == 0
    network = fp.read_network("free.csv", common_arguments[1], per_link=["toll"])
    transferred = fp.load("m.h5").on(network.without(network.index([9])))
    expected = transferred.flows(network.index([3, 40]), network.index([250, 7]), [100, 5])
    actual = pd.read_csv("f.csv").set_index("link_id")["flow"]
    assert_allclose(actual, expected)
    assert (actual[9], actual[250]) == (0, pytest.approx(100, abs=0.1))
