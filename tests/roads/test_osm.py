"""OpenStreetMap's tags and OSMnx's graphs, read directly and through exported tables."""

import networkx as nx
import numpy as np
import osmnx
import pytest
from shapely import LineString

import fastpirl as fp

Network = fp.roads.Network
COLUMNS = {"from_node": "u", "to_node": "v", "length_m": "length", "node_id": "osmid"}
TURNS = ("left", "right", "sharp left", "sharp right", "u-turn")
CRS = "EPSG:32631"


def make_graph(points, edges):
    graph = nx.MultiDiGraph(crs=CRS)
    for node, (x, y) in enumerate(points):
        graph.add_node(node, x=500_000.0 + x, y=float(y), street_count=2)
    for u, v, tags in edges:
        line = LineString([(graph.nodes[k]["x"], graph.nodes[k]["y"]) for k in (u, v)])
        graph.add_edge(u, v, length=line.length, geometry=line, **tags)
    return graph


def read_networks(graph, directory, **options):
    """The network from the graph, from its DataFrames by both readers, and from CSV files."""
    nodes, links = (table.reset_index() for table in osmnx.graph_to_gdfs(graph))
    links["link_id"] = [f"{u}-{v}-{k}" for u, v, k in zip(links.u, links.v, links.key, strict=True)]
    links.to_csv(directory / "links.csv", index=False)
    nodes.to_csv(directory / "nodes.csv", index=False)
    paths = (directory / "links.csv", directory / "nodes.csv")
    renamed = [t.rename(columns={v: k for k, v in COLUMNS.items()}) for t in (links, nodes)]
    return [
        Network.from_osmnx(graph, **options),
        Network.from_tables(*renamed, crs=CRS, **options),
        fp.read_network(links, nodes, columns=COLUMNS, crs=CRS, **options),
        fp.read_network(*paths, columns=COLUMNS, crs=CRS, **options),
    ]


def get_turn_features(network, first, second):
    (turn,) = network.turns(network.index([first]), network.index([second]))
    assert turn >= 0
    return {n: v for n, v in zip(network.names, network.features[turn], strict=True) if v}


def test_consolidated_turns_follow_the_streets(tmp_path):
    # Nodes 1, 2 and 3 merge at a point that lies on none of the streets.
    points = [(-200, 0), (0, 0), (8, 0), (8, 16), (200, 0), (8, 200), (8, -200)]
    pairs = [(0, 1), (1, 2), (2, 3), (2, 4), (3, 5), (2, 6)]
    graph = make_graph(points, [(u, v, {}) for pair in pairs for u, v in (pair, pair[::-1])])
    merged = osmnx.consolidate_intersections(graph, tolerance=10, dead_ends=True)
    assert len(merged) == 5
    ids = {
        (d["u_original"], d["v_original"]): (u, v, k)
        for u, v, k, d in merged.edges(keys=True, data=True)
    }
    expected = {(2, 4): set(), (3, 5): {"left"}, (2, 6): {"right"}, (1, 0): {"u-turn"}}
    for network in read_networks(merged, tmp_path):
        turns = {pair: get_turn_features(network, ids[0, 1], ids[pair]) for pair in expected}
        assert {pair: turn.keys() & set(TURNS) for pair, turn in turns.items()} == expected


def test_consolidation_keeps_piedmont_headings(real_data):
    graph = osmnx.project_graph(osmnx.graph_from_xml(real_data / "piedmont/streets.osm.bz2"))
    original = Network.from_osmnx(graph)
    for *edge, data in graph.edges(keys=True, data=True):
        data["original_index"] = original.index([tuple(edge)])[0]
    merged = osmnx.consolidate_intersections(graph, tolerance=15, dead_ends=True)
    network = Network.from_osmnx(merged)
    indices = np.array([index for *_, index in merged.edges(data="original_index")])
    turns = original.turns(indices[network.from_link], indices[network.to_link])
    assert (turns >= 0).sum() > original.n_links
    for name in ("left", "right"):
        expected = original.features[turns[turns >= 0], original.names.index(name)]
        assert (network.features[turns >= 0, network.names.index(name)] == expected).all()


def test_merged_ways_take_the_most_major_class(tmp_path):
    tags = ["service", ["trunk", "residential"], ["residential", "trunk"]]
    tags += [["living_street", "tertiary_link"], "trunk_link", "residential;primary"]
    graph = make_graph(
        [(100 * k, 0) for k in range(7)], [(k, k + 1, {"highway": t}) for k, t in enumerate(tags)]
    )
    for network in read_networks(graph, tmp_path):
        assert network.names == ("km primary", "km service", "km tertiary", "km trunk", "link")
        classes = [network.names[row.nonzero()[0][0]] for row in network.features]
        assert classes == ["km trunk", "km trunk", "km tertiary", "km trunk", "km primary"]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"lanes": "2"}, [1, 1]),
        ({"lanes": "1"}, [1, 1]),
        ({"lanes": ["6", "4"]}, [2, 2]),
        ({"lanes": "5", "lanes:both_ways": "1"}, [2, 2]),
        ({"lanes": "3", "lanes:forward": "2", "lanes:backward": "1"}, [2, 1]),
        ({"lanes": "4", "lanes:backward": "3"}, [1, 3]),
        ({"lanes": "2", "oneway": True}, [2, 2]),
    ],
)
def test_lanes_are_counted_in_the_links_direction(tags, expected, tmp_path):
    tags = {"oneway": False} | tags
    edges = [(0, 1, tags | {"reversed": False}), (1, 0, tags | {"reversed": True})]
    graph = make_graph([(0, 0), (1000, 0)], edges)
    for network in read_networks(graph, tmp_path, per_km=["lanes"]):
        pairs = [("1-0-0", "0-1-0"), ("0-1-0", "1-0-0")]
        assert [get_turn_features(network, *pair)["km × lanes"] for pair in pairs] == expected
