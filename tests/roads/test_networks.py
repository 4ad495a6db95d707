"""Network construction from tables: geometry, coordinate systems, speeds, GMNS and feature columns."""

import json
from itertools import pairwise

import networkx as nx
import numpy as np
import pandas as pd
import pyproj
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastpirl as fp
from fastpirl.io.readers.routes import write_routes

Network = fp.roads.Network
TURNS = ("left", "right", "sharp left", "sharp right", "u-turn")
NODES = {"node_id": list("abcd"), "x": [-100, 0, 100, 200], "y": [0, 0, 300, 300]}
LINKS = {
    "link_id": ["in", "bend", "out"],
    "from_node": list("abc"),
    "to_node": list("bcd"),
    "length_m": [100, 400, 100],
}
BEND = ["", "LINESTRING (0 0, 100 0, 100 0, 100 300)", None]


def get_turn_classes(network):
    columns = [(name, network.features[:, k]) for k, name in enumerate(network.names)]
    return {
        tuple(network.label(pair)): next((n for n, c in columns if n in TURNS and c[k]), "straight")
        for k, pair in enumerate(zip(network.from_link, network.to_link, strict=True))
    }


@pytest.mark.parametrize("bend", [BEND[1], "MULTILINESTRING ((100 300, 100 0), (100 0, 0 0))"])
def test_turns_follow_the_heading_at_the_junction(bend):
    network = Network.from_tables(LINKS | {"geometry": ["", bend, None]}, NODES)
    assert get_turn_classes(network) == {("in", "bend"): "straight", ("bend", "out"): "right"}
    assert get_turn_classes(Network.from_tables(LINKS, NODES))["in", "bend"] == "left"


def test_curved_link_to_the_previous_node_is_not_a_u_turn():
    links = {"link_id": ["out", "back", "round"], "from_node": list("abb"), "to_node": list("baa")}
    shapes = ["", "", "LINESTRING (0 0, 0 50, -100 50, -100 0)"]
    classes = get_turn_classes(
        Network.from_tables(links | {"length_m": [100, 100, 200], "geometry": shapes}, NODES)
    )
    assert (classes["out", "back"], classes["out", "round"]) == ("u-turn", "left")


def test_geojson_has_link_polylines_in_wgs84(tmp_path):
    network = Network.from_tables(LINKS | {"geometry": BEND}, NODES, crs="EPSG:3857")
    fit = fp.roads.learn(network, [[0, 1, 2]])
    fp.save(fit, tmp_path / "fit.h5")
    write_routes(tmp_path / "r.geojson", fp.load(tmp_path / "fit.h5").network, {"r": np.arange(3)})
    line = json.loads((tmp_path / "r.geojson").read_text())["features"][0]["geometry"]
    points = np.array([(-100, 0), (0, 0), (100, 0), (100, 300), (200, 300)])
    # At the equator, Web Mercator's metres are arcs of a sphere.
    assert_allclose(line["coordinates"], np.degrees(points / 6378137), atol=1e-9)


@pytest.mark.parametrize("crs", [None, "EPSG:4269"])
def test_geographic_x_and_y_are_detected(crs):
    # At 60° north, these steps turn by 45° on the ground, and by 27° on a grid of degrees.
    nodes = {"node_id": list("abcd"), "x": -150 + np.arange(4) * 0.002}
    network = Network.from_tables(LINKS, nodes | {"y": [60, 60, 60.001, 60.002]}, crs=crs)
    assert network.geographic
    assert get_turn_classes(network)["in", "bend"] == "left"
    metric_nodes = {"node_id": list("abcd"), "x": [0, 80, 80, 0], "y": [0, 0, 80, 80]}
    assert not Network.from_tables(LINKS, metric_nodes).geographic


def test_osm_speed_formats_are_parsed():
    for multiple_speeds in ("70|100", "['70', '100']", [70, 100]):
        links = pd.DataFrame(LINKS | {"maxspeed": ["55 mph", multiple_speeds, "DE:urban"]})
        network = fp.read_network(links, pd.DataFrame(NODES))
        assert_allclose(3.6 * network.lengths / network.seconds, [88.514, 82.353, 30], atol=1e-3)
    graph = nx.MultiDiGraph(crs="epsg:4326")
    graph.add_nodes_from((k, {"x": k / 1000, "y": 0}) for k in range(3))
    graph.add_edge(0, 1, length=100, maxspeed=["100", "30"], grade=0.1)
    graph.add_edge(1, 2, length=100, maxspeed="50,5", grade=0.2)
    with pytest.warns(UserWarning, match="cannot be read.*50,5"):
        network = Network.from_osmnx(graph, per_km=["grade"])
    assert 360 / network.seconds[network.index([(0, 1, 0)])] == pytest.approx(46.154, abs=1e-3)
    assert network.features[0, network.names.index("km × grade")] == pytest.approx(0.02)


def test_features_come_from_default_and_requested_columns(tmp_path):
    links = pd.DataFrame(LINKS | {"fid": [7, 8, 9], "OBJECTID": [1, "oops", 3], "lanes": [1, 2, 3]})
    links = links.assign(minutes=[1, 5, 2], toll=[0, 3, None], surface=["tar", "Mud", "tar"])
    pd.concat([links, links.fid], axis=1).to_csv(path := tmp_path / "links.csv", index=False)
    nodes = pd.DataFrame(NODES)
    assert fp.read_network(path, nodes).names == ("km", "left", "right", "link")
    network = fp.read_network(
        path, nodes, per_km=["surface", "lanes"], per_link=["toll", "minutes"]
    )
    features = dict(zip(network.names, network.features.T.tolist(), strict=True))
    assert list(features)[1:-3] == [
        "km × lanes",
        "minutes",
        "km surface=tar",
        "toll",
        "toll=unknown",
    ]
    assert (features["minutes"], features["toll"], features["toll=unknown"]) == (
        [5, 2],
        [3, 0],
        [0, 1],
    )
    assert_allclose(features["km × lanes"], [0.8, 0.3])
    for name, message in [("OBJECTID", "row 3: 'OBJECTID' is 'oops'"), ("fee", "no column 'fee'")]:
        with pytest.raises(ValueError, match=message):
            fp.read_network(path, nodes, per_link=[name])


@pytest.mark.parametrize(
    ("links", "options", "message"),
    [
        ({"geometry": ["", "POINT (0 0)", ""]}, {}, "link bend is not one line"),
        ({"geometry": ["", "LINESTRING (9000 0, 9001 0)", ""]}, {}, "far from its nodes"),
        ({"directed": [1, "both", 0]}, {}, "directed must be true or false"),
        ({}, {"crs": "EPSG:0"}, "crs must be a coordinate system"),
        ({}, {"crs": "EPSG:4326"}, "within ±90 degrees"),
        ({"left": [1, 2, 3]}, {"per_link": ["left"]}, "two features would be named 'left'"),
    ],
)
def test_invalid_tables_raise_with_the_cause(links, options, message):
    with pytest.raises(ValueError, match=message):
        Network.from_tables(LINKS | links, NODES, **options)


@pytest.fixture
def gmns_paths(tmp_path):
    """A square of two-way links, a tenth of a mile a side."""
    rows = [f"{11 + k},{k},{(k + 1) % 4},false,{90 + k},NULL,0.1,local,25" for k in range(4)]
    header = "link_id,from_node_id,to_node_id,directed,geometry_id,parent_link_id,length"
    (tmp_path / "link.csv").write_text("\n".join([f"{header},facility_type,free_speed", *rows]))
    (tmp_path / "node.csv").write_text(
        "node_id,x_coord,y_coord\n0,0,0\n1,161,0\n2,161,161\n3,0,161"
    )
    (tmp_path / "config.csv").write_text("dataset_name,long_length,speed\nsquare,mile,mph\n")
    return tmp_path / "link.csv", tmp_path / "node.csv"


def test_gmns_converts_units_and_splits_two_way_links(gmns_paths):
    network = fp.read_network(*gmns_paths)
    assert (network.n_links, network.names) == (8, ("km local", "left", "right", "u-turn", "link"))
    assert_allclose([network.lengths, network.seconds], [[160.9344] * 8, [14.4] * 8])
    assert get_turn_classes(network)["12:reverse", "11:reverse"] == "right"
    tables = [pd.read_csv(path) for path in (*gmns_paths, gmns_paths[0].with_name("config.csv"))]
    assert_array_equal(
        Network.from_tables(*tables[:2], config=tables[2]).features, network.features
    )
    with pytest.raises(ValueError, match="give their unit as long_length"):
        Network.from_tables(*tables[:2])
    trips = pd.DataFrame({"trip_id": [1, 1, 1, 2, 2], "link_id": [13, 12, 11, 11, 12]})
    assert list(map(network.label, fp.read_trips(trips, network))) == [
        ["13:reverse", "12:reverse", "11:reverse"],
        ["11", "12"],
    ]


def test_gmns_movement_and_geometry_tables_determine_turns(gmns_paths):
    movements = gmns_paths[0].with_name("movement.csv")
    header = "mvmt_id,node_id,ib_link_id,ob_link_id\n"
    movements.write_text(header)
    unrestricted_turns = set(get_turn_classes(fp.read_network(*gmns_paths)))
    movements.write_text(header + "1,1,11,12\n")
    shape = '91,"LINESTRING (161 161, 200 0, 161 0)"'
    gmns_paths[0].with_name("geometry.csv").write_text(f"geometry_id,geometry\n{shape}\n")
    classes = get_turn_classes(fp.read_network(*gmns_paths))
    banned = {("11", "11:reverse"), ("12:reverse", "11:reverse"), ("12:reverse", "12")}
    assert (unrestricted_turns - set(classes), classes["11", "12"]) == (banned, "straight")
    movements.write_text(header + "1,1,11,13\n")
    with pytest.raises(ValueError, match=r"movement.csv, row 2: .*11 does not lead to link 13"):
        fp.read_network(*gmns_paths)


def compute_geodesic_features(graph):
    """Each turn's features, from geodesic bearings at the junctions."""
    geod = pyproj.Geod(ellps="WGS84")
    streets = {}
    turns = {}
    for u, v, key, data in graph.edges(keys=True, data=True):
        ends = [(graph.nodes[node]["x"], graph.nodes[node]["y"]) for node in (u, v)]
        points = list(data["geometry"].coords) if "geometry" in data else ends
        steps = [geod.inv(*a, *b) for a, b in pairwise(points) if a != b]
        streets[u, v, key] = steps[0][0], steps[-1][1] + 180, points
    for first, (_, arrival_bearing, points) in streets.items():
        for second in graph.out_edges(first[1], keys=True):
            angle = (arrival_bearing - streets[second][0] + 180) % 360 - 180
            name = "sharp " * (abs(angle) > 120) + ("left" if angle > 0 else "right")
            is_u_turn = first[0] == second[1] != first[1] and abs(angle) > 120
            name = "u-turn" if is_u_turn or streets[second][2] == points[::-1] else name
            turns[first, second] = {"km": graph.edges[second]["length"] / 1000, "link": 1} | (
                {name: 1} if abs(angle) > 40 else {}
            )
    return turns


def test_learn_recovers_weights_on_piedmont(real_data):
    import osmnx

    graph = osmnx.graph_from_xml(real_data / "piedmont/streets.osm.bz2")
    graph = osmnx.truncate.largest_component(graph, strongly=True)
    true_weights = {"km": 8, "link": 0.6} | dict(zip(TURNS, [1.2, 0.6, 2.2, 1.8, 4], strict=True))
    turns = compute_geodesic_features(graph)
    edges = list(graph.edges(keys=True))
    link_indices = {edge: k for k, edge in enumerate(edges)}
    reference = Network.from_turns(
        *np.array([[link_indices[a], link_indices[b]] for a, b in turns]).T,
        [[features.get(name, 0) for name in true_weights] for features in turns.values()],
        names=list(true_weights),
        link_ids=["-".join(map(str, edge)) for edge in edges],
    )
    ends = np.random.default_rng(0).integers(len(edges), size=(2, 3000))
    trips = fp.roads.sample(reference, true_weights, *ends)
    classes = get_turn_classes(reference)
    for variant in (graph, osmnx.project_graph(graph)):
        network = Network.from_osmnx(variant)
        mismatches = [
            pair for pair, name in get_turn_classes(network).items() if name != classes[pair]
        ]
        # The ellipsoid moves a bearing by up to 0.2°, which may cross a threshold.
        assert len(mismatches) < 0.003 * len(classes)
        indices = network.index(reference.link_ids)
        fit = fp.roads.learn(network, [indices[trip] for trip in trips])
        # Road classes share one cost, and speeds and lanes have none.
        expected = [
            0 if "=" in n else true_weights["km" if n.startswith("km") else n] for n in fit.names
        ]
        # Bonferroni's correction, for 95% over all the weights at once.
        low, high = fit.intervals(1 - 0.05 / len(expected)).T
        assert ((low < expected) & (expected < high)).all()
        assert not set(TURNS) & set(fit.unidentified)
