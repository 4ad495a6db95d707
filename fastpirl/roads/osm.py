"""OpenStreetMap's tags and OSMnx's conventions, in a graph or in tables exported from one."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..core.arrays import Array
from .features import normalize_categories
from .gmns import FALSE_STRINGS, TRUE_STRINGS, Table
from .speeds import SPEED_COLUMNS

if TYPE_CHECKING:
    import pandas as pd

# From the most major to the most minor.
HIGHWAY_CLASSES = (
    *("motorway", "trunk", "primary", "secondary", "tertiary", "unclassified", "residential"),
    *("living_street", "service", "busway", "road", "track", "pedestrian", "cycleway"),
    *("bridleway", "footway", "path", "steps"),
)
LANE_COLUMNS = ("lanes", "lanes:forward", "lanes:backward", "lanes:both_ways", "oneway", "reversed")


class MultiDiGraph(Protocol):
    """The members of `networkx.MultiDiGraph` that are used. NetworkX is not a dependency."""

    graph: dict[str, Any]
    nodes: Any
    edges: Any

    def is_multigraph(self) -> bool: ...

    def is_directed(self) -> bool: ...


def _select_major_class(text: str) -> str:
    """The most major class of a merged way, given as a printed list or as "a;b". Drops "_link" suffixes."""
    ranks = {name: rank for rank, name in enumerate(HIGHWAY_CLASSES)}
    is_list = text.startswith("[") and text.endswith("]")
    parts = re.findall(r"\w[^'\",\]]*", text) if is_list else text.split(";")
    names = [part.strip().removesuffix("_link") for part in parts]
    if not (is_list and names) and not ranks.keys() & set(names):
        return text
    return min(names, key=lambda name: (ranks.get(name, len(ranks)), name))


def parse_road_classes(values: ArrayLike) -> "pd.Series":
    """A Series with one class for each link."""
    texts = normalize_categories(values)
    return texts.map({text: _select_major_class(text) for text in set(texts)})


def _parse_lane_counts(values: ArrayLike) -> Array:
    """The smallest number in each cell, or NaN."""
    texts = normalize_categories(values)
    counts = {t: min(map(float, re.findall(r"\d+\.?\d*", t)), default=np.nan) for t in set(texts)}
    return np.asarray(texts.map(counts), float)


def compute_directional_lanes(links: Table) -> Array:
    """Each link's lanes in its own direction. OpenStreetMap's `lanes` counts both directions."""
    columns = {name: links.get(name, [None] * len(links["link_id"])) for name in LANE_COLUMNS}
    total, forward, backward, both_ways = (_parse_lane_counts(columns[n]) for n in LANE_COLUMNS[:4])
    through_lanes = total - np.nan_to_num(both_ways)

    def count_lanes(tagged: Array, opposite: Array) -> Array:
        remainder = np.where(
            np.isnan(opposite), np.floor(through_lanes / 2), through_lanes - opposite
        )
        return np.where(np.isnan(tagged), np.maximum(remainder, 1), tagged)

    forward_lanes = count_lanes(forward, backward)
    backward_lanes = count_lanes(backward, forward)
    # Ways merged in opposite directions have a list here, and get the smaller count.
    is_reversed = normalize_categories(columns["reversed"])
    two_way = np.select(
        [np.asarray(is_reversed.isin(TRUE_STRINGS)), np.asarray(is_reversed.isin(FALSE_STRINGS))],
        [backward_lanes, forward_lanes],
        np.fmin(forward_lanes, backward_lanes),
    )
    one_way = np.where(np.isnan(total), forward, total)
    return np.where(normalize_categories(columns["oneway"]).isin(FALSE_STRINGS), two_way, one_way)


def find_stubs(nodes: Table, link_nodes: Array) -> Array:
    """(n_links, 2): whether a link's first and last segment only join it to a consolidated node.

    `osmnx.consolidate_intersections` adds such a segment at each node that merges several, though
    only at the start of a self-loop.
    """
    if "osmid_original" not in nodes:
        return np.zeros(link_nodes.shape, bool)
    is_merged = np.asarray(normalize_categories(nodes["osmid_original"]).str.contains(r"[\[;]"))
    has_stub = is_merged[link_nodes]
    has_stub[:, 1] &= link_nodes[:, 0] != link_nodes[:, 1]
    return has_stub


def extract_tables(
    graph: MultiDiGraph, requested_columns: Sequence[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The link and node tables of `graph`, with each of `requested_columns` that any edge has."""
    if not (hasattr(graph, "is_multigraph") and graph.is_multigraph() and graph.is_directed()):
        raise TypeError(f"graph must be a NetworkX MultiDiGraph, got {type(graph).__name__}")
    edges = list(graph.edges(keys=True, data=True))
    present_attributes = {name for *_, data in edges for name in data}

    def get_tags(name: str) -> list[Any]:
        return [data.get(name) for *_, data in edges]

    def get_scalar_tags(name: str) -> list[Any]:
        # Merged ways carry a list of values, in no fixed order.
        return [min(tag, key=str) if isinstance(tag, list) else tag for tag in get_tags(name)]

    links = {name: get_tags(name) for name in LANE_COLUMNS}
    links |= {
        name: get_scalar_tags(name) for name in requested_columns if name in present_attributes
    }
    links |= {
        name: get_tags(name)
        for name in (*SPEED_COLUMNS, "geometry", "lanes")
        if name in present_attributes
    }
    links |= {
        "link_id": [f"{u}-{v}-{key}" for u, v, key, _ in edges],
        "from_node": [edge[0] for edge in edges],
        "to_node": [edge[1] for edge in edges],
        "length_m": get_tags("length"),
        "road_class": get_tags("highway"),
    }
    attributes = ("x", "y", "osmid_original")
    nodes = {name: [value for _, value in graph.nodes(data=name)] for name in attributes}
    return links, nodes | {"node_id": list(graph.nodes)}
