"""The fields of a network, from tables of links and nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import validation
from ..core.arrays import Array
from . import access, geometry, gmns, osm, speeds
from .features import LinkFeatures, classify_turns
from .gmns import Table


def validate_column_names(option: str, names: object) -> list[str]:
    """The columns of `per_km` or `per_link`, sorted."""
    names = [names] if isinstance(names, str) else [] if names is None else names
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise TypeError(f"{option} must be a list of column names, not {names!r}")
    return sorted(set(names))


def _get_column(table: Table, name: str, table_name: str) -> Array:
    import pandas as pd

    if name not in table:
        raise ValueError(
            f"the {table_name} have no column {name!r}, only {', '.join(map(str, table))}"
        )
    return np.asarray(pd.Series(table[name]))


def _find_node_indices(links: Table, link_ids: Array, node_ids: Array) -> Array:
    """(n_links, 2): the rows of each link's nodes."""
    import pandas as pd

    ids = pd.Index(node_ids)
    validation.validate_rows("nodes", ids.duplicated(), lambda k: f"node {ids[k]} is listed twice")
    validation.validate_rows(
        "links", pd.Index(link_ids).duplicated(), lambda k: f"link {link_ids[k]} is listed twice"
    )

    def get_node_indices(name: str) -> Array:
        endpoint_ids = _get_column(links, name, "links")
        indices = ids.get_indexer(endpoint_ids)
        validation.validate_rows(
            "links",
            indices < 0,
            lambda k: (
                f"link {link_ids[k]} has the {name} {endpoint_ids[k]}, which is not among the nodes"
            ),
        )
        return np.asarray(indices)

    return np.column_stack([get_node_indices("from_node"), get_node_indices("to_node")])


def _has_gmns_lengths(links: Table) -> bool:
    return "length_m" not in links and gmns.COLUMN_NAMES["from_node"] in links


def _read_link_lengths(links: Table, config: Table, link_count: int) -> Array:
    """Metres; NaN where GMNS leaves them out."""
    if not _has_gmns_lengths(links):
        return validation.validate_array(
            "length_m", _get_column(links, "length_m", "links"), link_count or "n"
        )
    lengths = validation.validate_array(
        "length", links.get("length", [np.nan] * link_count), link_count, finite=None
    )
    return lengths * (gmns.get_unit_factor(config, "long_length", gmns.METRES_PER_UNIT) or 1)


def _build_link_geometry(
    links: Table,
    nodes: Table,
    link_nodes: Array,
    lengths: Array,
    crs: geometry.CoordinateSystem | None,
) -> tuple[geometry.Polylines, bool]:
    """The links' shapes, and whether they are in longitude and latitude."""
    has_degrees = "x" not in nodes or ("lon" in nodes and crs is None)
    axes = ("lon", "lat") if has_degrees else ("x", "y")
    node_count = len(nodes["node_id"])
    ends = np.column_stack(
        [validation.validate_array(a, _get_column(nodes, a, "nodes"), node_count) for a in axes]
    )[link_nodes]
    lines = geometry.build_link_polylines(ends, links.get("geometry"), np.asarray(links["link_id"]))
    if crs is not None:
        lines = lines._replace(points=geometry.build_wgs84_transform(crs)(lines.points))
    geographic = (
        has_degrees or crs is not None or geometry.is_geographic(ends[:, 0], ends[:, 1], lengths)
    )
    if geographic and np.abs(lines.points[:, 1]).max() > 90:
        raise ValueError(
            "lat must lie within ±90 degrees; are lon and lat swapped, or is the crs wrong?"
        )
    return lines, geographic


def _parse_tags(links: Table, feature_columns: Sequence[str]) -> tuple[Table, Array]:
    """`links` with road classes, speeds and lanes parsed, and each link's speed in km/h."""
    links = dict(links)
    kmh = np.full(len(links["link_id"]), speeds.DEFAULT_KMH)
    if class_column := next((name for name in ("road_class", "highway") if name in links), None):
        links["road_class"] = osm.parse_road_classes(links[class_column])
        kmh = speeds.get_default_speeds(links["road_class"])
    if {"lanes", "oneway"} <= links.keys() and "lanes" in feature_columns:
        links["lanes"] = osm.compute_directional_lanes(links)
    if (posted_speeds := speeds.parse_posted_speeds(links)) is not None:
        links |= {"speed": posted_speeds} | {
            n: posted_speeds for n in speeds.SPEED_COLUMNS if n in links
        }
        kmh = np.where(np.isnan(posted_speeds), kmh, posted_speeds)
    return links, kmh


def _build_link_features(
    links: Table,
    lengths: Array,
    per_km: list[str],
    per_link: list[str],
    ordinal_columns: Sequence[str],
) -> LinkFeatures:
    features = LinkFeatures(lengths / 1000, links.get("road_class"))
    requested_columns = {"speed" if name in speeds.SPEED_COLUMNS else name for name in per_km}
    for name in ordinal_columns:
        if name in links and name not in requested_columns:
            features.add_ordinal_column(name, np.asarray(links[name]))
    for name in sorted({*per_km, *per_link}):
        if len(values := _get_column(links, name, "links")) != len(lengths):
            raise ValueError(f"{name} has {len(values)} values for {len(lengths)} links")
        if name in per_km and name != "road_class":
            features.add_column(name, values, per_km=True)
        if name in per_link:
            features.add_column(name, values, per_km=False)
    return features


def _mask_closed_links(links: Table, is_open: Array) -> Table:
    """`links` with each closed row replaced by the first open one, so that it adds no feature level."""
    if is_open.all():
        return links
    rows = np.where(is_open, np.arange(len(is_open)), is_open.argmax())
    columns = {name: _get_column(links, name, "links") for name in links}
    return {
        name: cells[rows] if len(cells) == len(rows) else cells for name, cells in columns.items()
    }


def _enumerate_turns(tails: Array, heads: Array, n_nodes: int) -> tuple[Array, Array]:
    """Every pair of links where the second starts at the end of the first."""
    links_by_tail = np.argsort(tails, kind="stable")
    out_degrees = np.bincount(tails, minlength=n_nodes)
    validation.validate_memory_size(
        "the turns", 40 * out_degrees[heads].sum(), "some node has far too many links"
    )
    from_link = np.repeat(np.arange(len(tails)), out_degrees[heads])
    return from_link, links_by_tail[
        geometry.concatenate_ranges((out_degrees.cumsum() - out_degrees)[heads], out_degrees[heads])
    ]


def build_network_fields(
    links: Table,
    nodes: Table,
    per_km: Sequence[str],
    per_link: Sequence[str],
    crs: geometry.CoordinateSystem | None,
    use_filter: access.UseFilter,
    config: Table | None = None,
    movements: Table | None = None,
    ordinal_columns: Sequence[str] = ("speed",),
) -> dict[str, Any]:
    """The fields of a `Network`. Any `ordinal_columns` that are present become features by default."""
    if isinstance(config, dict) and not config.keys() & set(gmns.CONFIG_KEYS) and config:
        raise ValueError(
            f"config must give some of {', '.join(gmns.CONFIG_KEYS)}, got the keys {list(config)}"
        )
    config = {} if config is None else config
    links = gmns.add_speed_column(gmns.add_canonical_columns(links), config)
    nodes = gmns.add_canonical_columns(nodes)
    ids = _get_column(links, "link_id", "links")
    node_ids = _get_column(nodes, "node_id", "nodes")
    lengths = _read_link_lengths(links, config, len(ids))
    link_nodes = _find_node_indices(links, ids, node_ids)
    crs = gmns.get_config_value(config, "crs") if crs is None else crs
    lines, geographic = _build_link_geometry(links, nodes, link_nodes, lengths, crs)
    if _has_gmns_lengths(links):
        map_lengths = lines.compute_lengths(geographic)
        map_unit = gmns.validate_lengths(lengths, map_lengths, config, geographic)
        lengths = np.where(np.isnan(lengths), map_unit * map_lengths, lengths)
    per_km = validate_column_names("per_km", per_km)
    per_link = validate_column_names("per_link", per_link)
    is_link_open = use_filter.select_open_links(links, len(ids))
    parsed_links, kmh = _parse_tags(links, [*ordinal_columns, *per_km, *per_link])
    link_features = _build_link_features(
        _mask_closed_links(parsed_links, is_link_open), lengths, per_km, per_link, ordinal_columns
    )
    has_stub = osm.find_stubs(nodes, link_nodes)

    # The second directions of two-way links come last, so the other links keep their row indices.
    two_way_rows = gmns.find_two_way_links(links)
    rows = np.append(np.arange(len(ids)), two_way_rows)
    link_nodes = np.vstack([link_nodes, link_nodes[two_way_rows, ::-1]])
    lines = lines.select_links(rows, np.arange(len(rows)) >= len(ids))
    tails, heads = link_nodes.T
    from_link, to_link = _enumerate_turns(tails, heads, len(node_ids))
    is_open = is_link_open[rows[from_link]] & is_link_open[rows[to_link]]
    is_open &= ~access.find_centroids(nodes, len(node_ids))[heads[from_link]]
    if movements is not None:
        movement_columns = {
            name: _get_column(movements, name, "movements") for name in gmns.MOVEMENT_COLUMNS
        }
        is_movement_open = use_filter.select_open_rows(movements, len(movement_columns["node_id"]))
        turn_ids = node_ids[heads[from_link]], ids[rows[from_link]], ids[rows[to_link]]
        is_open &= gmns.find_allowed_turns(movement_columns, is_movement_open, *turn_ids)
    from_link = from_link[is_open]
    to_link = to_link[is_open]

    has_stub = np.vstack([has_stub, has_stub[two_way_rows, ::-1]])
    start_headings, end_headings = lines.trim_ends(has_stub).compute_headings(geographic)
    features = {name: values[rows[to_link]] for name, values in link_features.columns.items()}
    features |= classify_turns(
        start_headings[to_link] * end_headings[from_link].conj(),
        heads[to_link] == tails[from_link],
        heads[from_link] == tails[from_link],
    )
    features["link"] = np.ones(len(from_link))
    is_curved = len(lines.points) > 2 * len(rows)
    return {
        "from_link": from_link,
        "to_link": to_link,
        "features": np.column_stack(list(features.values())),
        "n_links": len(rows),
        "names": tuple(features),
        "baselines": tuple(link_features.baselines),
        "link_ids": (
            *map(str, ids),
            *(f"{link_id}{gmns.REVERSE_SUFFIX}" for link_id in ids[two_way_rows]),
        ),
        "node_ids": tuple(map(str, node_ids)),
        "link_nodes": link_nodes,
        "lengths": lengths[rows],
        "seconds": (3.6 * lengths / kmh)[rows],
        "geometry": lines.endpoints,
        "shape_points": lines.points if is_curved else None,
        "shape_edges": lines.edges if is_curved else None,
        "geographic": geographic,
    }
