"""GMNS's uses, centroids and units."""

import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastpirl as fp

Network = fp.roads.Network
# From link a to link d, the direct route takes "short" and the detour takes b and c.
NODES = pd.DataFrame(
    {"node_id": range(1, 6), "x_coord": [0, 100, 200, 150, 300], "y_coord": [0, 0, 0, 200, 0]}
)
LINKS = pd.DataFrame(
    {
        "link_id": ["a", "short", "b", "c", "d"],
        "from_node_id": [1, 2, 2, 4, 3],
        "to_node_id": [2, 3, 4, 3, 5],
        "directed": True,
        "length": [100, 100, 206, 206, 100],
    }
)
DIRECT = ["a", "short", "d"]
DETOUR = ["a", "b", "c", "d"]
METRES_PER_UNIT = {"m": 1, "km": 1000, "mile": 1609.344, "foot": 0.3048}


def find_route(network, origin="a", destination="d"):
    weights = {name: 5.0 if name.startswith("km") else 0.1 for name in network.names}
    ends = network.index([origin, destination])
    return network.label(fp.roads.likeliest(network, weights, *ends)[0])


def write_tables(directory, link=LINKS, node=NODES, **tables):
    for name, table in (tables | {"link": link, "node": node}).items():
        pd.DataFrame(table).to_csv(directory / f"{name}.csv", index=False)
    return directory / "link.csv", directory / "node.csv"


@pytest.mark.parametrize(
    ("allowed_uses", "options", "expected"),
    [
        ("walk", {}, DETOUR),
        ("WALK, BIKE", {}, DETOUR),
        ("bus;hov2", {}, DETOUR),
        ("auto;bike", {}, DIRECT),
        ("SOV, HOV2", {}, DIRECT),
        ("ALL", {}, DIRECT),
        (None, {}, DIRECT),
        ("WALK, BIKE", {"use": "bike"}, DIRECT),
        ("auto", {"use": "walk"}, DETOUR),
        ("auto", {"use": "hov2"}, DIRECT),
        ("walk", {"use": None}, DIRECT),
    ],
)
def test_allowed_uses_close_links(allowed_uses, options, expected, tmp_path):
    links = LINKS.assign(allowed_uses=["all", allowed_uses, None, "all", "all"])
    for network in (
        Network.from_tables(links, NODES, **options),
        fp.read_network(*write_tables(tmp_path, links), **options),
    ):
        assert find_route(network) == expected
        assert network.link_ids == tuple(LINKS.link_id)


def test_use_groups_and_movements_are_read(tmp_path):
    links = LINKS.assign(allowed_uses=["all", "motor", "all", "all", "all"])
    groups = {"use_group": ["motor", "heavy"], "uses": ["auto, heavy", "truck, bus"]}
    paths = write_tables(tmp_path, links, use_group=groups)
    routes = [find_route(fp.read_network(*paths, use=use)) for use in ("auto", "bus", "walk")]
    assert routes == [DIRECT, DIRECT, DETOUR]
    movements = {"node_id": 2, "ib_link_id": "a", "ob_link_id": ["short", "b"]}
    write_tables(tmp_path, links, movement=movements | {"allowed_uses": ["bus", None]})
    assert [find_route(fp.read_network(*paths, use=use)) for use in ("auto", "bus")] == [
        DETOUR,
        DIRECT,
    ]


def test_unknown_use_is_an_error():
    with pytest.raises(ValueError, match=r"use='wlak'; the links list all, walk"):
        Network.from_tables(LINKS.assign(allowed_uses=["walk", *["all"] * 4]), NODES, use="wlak")
    with pytest.raises(ValueError, match=r"use='auto'; the links list walk"):
        Network.from_tables(LINKS.assign(allowed_uses="walk"), NODES)


def test_closed_links_add_no_features_and_match_no_node_pairs():
    links = LINKS.assign(facility_type="local", free_speed=30, allowed_uses="auto")
    links.loc[5] = ["path", 2, 3, True, 99, "footway", np.nan, "walk"]
    network = Network.from_tables(links, NODES)
    assert network.names == Network.from_tables(links[:5], NODES).names
    trips = fp.read_trips(pd.DataFrame({"trip_id": 1, "node_id": [1, 2, 3, 5]}), network)
    assert list(map(network.label, trips)) == [DIRECT]


def test_cli_use_option_closes_links(tmp_path, command):
    links = LINKS.assign(allowed_uses=["all", "walk", "all", "all", "all"])
    trips = {"trip_id": [1, 1, 1, 2, 2, 2, 2], "link_id": DIRECT + DETOUR}
    demand = {"origin": ["a"], "destination": ["d"], "demand": [10]}
    link_path, node_path = write_tables(tmp_path, links, trips=trips, demand=demand)
    tables = ("--links", link_path, "--nodes", node_path)
    model = tmp_path / "fit.h5"
    command(
        "routes",
        "learn",
        *tables,
        "--use",
        "walk",
        "--trips",
        tmp_path / "trips.csv",
        "--out",
        model,
    )
    for use, expected in (("walk", 5), ("auto", 0)):
        output = tmp_path / f"{use}.csv"
        command(
            "routes",
            "flows",
            model,
            tmp_path / "demand.csv",
            *tables,
            "--use",
            use,
            "--out",
            output,
        )
        assert pd.read_csv(output)["flow"][1] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("column", "value"), [("node_type", "Centroid"), ("is_centroid", 1)])
def test_routes_do_not_pass_through_centroids(column, value, tmp_path):
    nodes = pd.concat(
        [NODES, pd.DataFrame({"node_id": [6], "x_coord": 150, "y_coord": 0, column: value})]
    )
    links = LINKS.copy()
    links.loc[1] = ["in", 2, 6, False, 50]
    links.loc[5] = ["out", 6, 3, False, 50]
    for network in (
        Network.from_tables(links, nodes),
        fp.read_network(*write_tables(tmp_path, links, nodes)),
    ):
        assert find_route(network) == DETOUR
        assert find_route(network, "a", "in") == ["a", "in"]
        assert find_route(network, "out", "d") == ["out", "d"]


@given(st.sampled_from(list(METRES_PER_UNIT)), st.sampled_from(list(METRES_PER_UNIT)))
def test_length_unit_is_converted_or_its_mismatch_is_named(actual, declared):
    links = LINKS.assign(length=LINKS.length / METRES_PER_UNIT[actual])
    config = {"long_length": declared}
    if actual == declared:
        network = Network.from_tables(links, NODES, config=config)
        assert_allclose(network.features, Network.from_tables(LINKS, NODES).features)
    else:
        with pytest.raises(ValueError, match=f"long_length='{declared}'.*in the unit '{actual}'"):
            Network.from_tables(links, NODES, config=config)


def test_miles_with_coordinates_in_feet_are_accepted():
    links = LINKS.assign(length=np.array([np.nan, 100, 206, 206, 100]) / 5280)
    network = Network.from_tables(links, NODES, config={"long_length": "mile"})
    assert_allclose(network.lengths, 0.3048 * LINKS.length)


@pytest.mark.parametrize(
    ("column", "config", "expected_kmh"),
    [
        ("free_speed", {"long_length": ["mile"]}, 48.28032),
        ("free_speed", {"long_length": ["km"]}, 30),
        ("free_speed", {"long_length": ["km"], "speed": ["mi/h"]}, 48.28032),
        ("free_speed", {"long_length": ["mile"], "speed": ["km/hr"]}, 30),
        ("free_speed (mph)", {"long_length": ["mile"], "speed": ["mph"]}, 48.28032),
    ],
)
def test_speed_units(column, config, expected_kmh, tmp_path):
    lengths = LINKS.length / METRES_PER_UNIT[config["long_length"][0]]
    links = LINKS.assign(length=lengths, **{column: 30})
    network = fp.read_network(*write_tables(tmp_path, links, config=config))
    assert_allclose(3.6 * network.lengths / network.seconds, expected_kmh)


def test_blank_directed_is_one_way(tmp_path):
    links = LINKS.assign(directed=[None, 1, 0, np.nan, ""])
    for network in (
        Network.from_tables(links, NODES),
        fp.read_network(*write_tables(tmp_path, links)),
    ):
        assert network.link_ids == (*LINKS.link_id, "b:reverse")


def test_geometry_without_shapely_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "shapely", None)
    assert find_route(Network.from_tables(LINKS.assign(geometry=""), NODES)) == DIRECT
    with pytest.raises(ImportError, match=r"fastpirl\[geo\]"):
        Network.from_tables(LINKS.assign(geometry=["LINESTRING (0 0, 100 0)", *[""] * 4]), NODES)
