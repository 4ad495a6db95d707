"""Readers of trips and of demand, and the writer of routes."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np
import pandas as pd

from ...core import validation
from ...core.arrays import Array
from ...roads import trip_preprocessing
from ...roads.network import Network
from ..files import write_atomically
from ..tables.csv_writer import write_table
from ..tables.header import normalize_name
from ..tables.table import Table, TableSource
from ..tables.time_columns import read_time_column
from .road_tables import ColumnMapping, RoadTable


class NamedTrips(NamedTuple):
    """Trips with their names and groups. The segments of a split trip have the same name and group."""

    names: list[str]
    trips: list[Array]
    groups: list[str] | None


def _read_order_column(table: Table, name: str) -> Array:
    order = read_time_column(table, name, "s" if not table.is_text_column(name) else None).seconds
    if (is_empty := np.isnan(order)).any():
        raise table.build_row_error(
            int(is_empty.argmax()), f"{table.format_column_names([name])} is empty"
        )
    return order


def _read_network_indices(
    table: RoadTable, name: str, network: Network, trip_names: Array | None = None
) -> Array:
    """Return the link indices in column `name` or, for node_id, the node indices.

    `trip_names` has each row's trip, for error messages.
    """
    codes, ids = table.factorize_column(table.require_mapped_column(name))
    kind = "node" if name == "node_id" else "link"
    if kind == "node" and network.node_ids is None:
        raise ValueError(f"{table.path} lists nodes, but the network has none; give link_id")
    indices = (
        network.find_link_indices(ids)
        if kind == "link"
        else pd.Index(network.node_ids).get_indexer(ids)
    )[codes]
    if indices[row := int(indices.argmin())] < 0:
        prefix = "" if trip_names is None else f"trip {trip_names[row]} has an unknown {kind}: "
        raise table.build_row_error(row, f"{prefix}the network has no {kind} {ids[codes[row]]}")
    return np.asarray(indices)


def _has_nodes(table: RoadTable) -> bool:
    """Whether trips are given as nodes. link_id takes precedence, unless `columns` maps only node_id."""

    def is_mapped(name: str) -> bool:
        return normalize_name(table.column_mapping.get(name, "")) in table.columns

    if is_mapped("link_id") or is_mapped("node_id"):
        return not is_mapped("link_id")
    return not table.find_column(None, "link_id") and bool(table.find_column(None, "node_id"))


def _read_group_labels(table: Table, column: str, trip_indices: Array, names: Array) -> Array:
    """Return each row's group label, which must be constant within a trip."""
    labels = table.read_identifiers(table.require_column(column))
    first_labels = labels[np.unique(trip_indices, return_index=True)[1]][trip_indices]
    if (differs := labels != first_labels).any():
        row = int(differs.argmax())
        raise table.build_row_error(
            row, f"trip {names[row]} is in two groups, {first_labels[row]} and {labels[row]}"
        )
    return labels


def read_named_trips(
    path: TableSource, network: Network, columns: ColumnMapping = None, group: str | None = None
) -> NamedTrips:
    validation.validate_type("network", network, Network)
    table = RoadTable(path, ("trip_id", "link_id", "node_id", "order"), columns)
    names = table.read_identifiers(table.require_mapped_column("trip_id"))
    trip_indices = pd.factorize(names)[0]
    has_nodes = _has_nodes(table)
    order_column = table.find_mapped_column("order")
    network_indices = _read_network_indices(
        table, "node_id" if has_nodes else "link_id", network, names
    )
    rows = np.lexsort(
        [trip_indices]
        if order_column is None
        else [_read_order_column(table, order_column), trip_indices]
    )
    rows = rows[trip_preprocessing.find_run_starts(network_indices[rows], trip_indices[rows])]
    if has_nodes:
        links = trip_preprocessing.find_connecting_links(
            network, network_indices[rows[:-1]], network_indices[rows[1:]]
        )
        is_same_trip = np.diff(trip_indices[rows]) == 0
        disconnected_rows = rows[1:][is_same_trip & (links < 0)]
        is_link = is_same_trip & (links >= 0)
        links = links[is_link]
        rows = rows[1:][is_link]
        if len(links) == 0:
            raise ValueError(f"{table.path}: no link joins any two successive nodes of a trip")
        if empty_trips := list(pd.unique(names[~np.isin(trip_indices, trip_indices[rows])])):
            warnings.warn(
                f"{table.path}: left out {len(empty_trips):,} trips that cover no link: "
                f"{validation.format_names(empty_trips)}",
                stacklevel=3,
            )
    else:
        links = trip_preprocessing.orient_two_way_links(
            network, network_indices[rows], trip_indices[rows]
        )
        disconnected_rows = rows[:0]
    is_gap = trip_preprocessing.find_trip_gaps(network, links, trip_indices[rows])
    if len(gap_rows := np.union1d(rows[is_gap], disconnected_rows)):
        warnings.warn(
            f"{table.path}: split {len(set(trip_indices[gap_rows])):,} trips at gaps, where a row does not "
            f"connect to the previous one; the first is in trip {names[gap_rows[0]]}, "
            f"row {table.row_numbers[gap_rows[0]]}",
            stacklevel=3,
        )
    starts = np.flatnonzero(is_gap | np.append(True, np.diff(trip_indices[rows]) != 0))
    groups = (
        None
        if group is None
        else list(_read_group_labels(table, group, trip_indices, names)[rows[starts]])
    )
    return NamedTrips(list(names[rows[starts]]), np.split(links, starts[1:]), groups)


def read_demand(path: TableSource, network: Network, columns: ColumnMapping = None) -> list[Array]:
    """Read the origins, destinations and demand from a table with one row per pair of links."""
    table = RoadTable(path, ("origin", "destination", "demand"), columns)
    demand = table.read_numbers(table.require_mapped_column("demand"))
    if demand.min() < 0:
        raise table.build_row_error(int(demand.argmin()), "the demand is negative")
    return [
        _read_network_indices(table, "origin", network),
        _read_network_indices(table, "destination", network),
        demand,
    ]


@overload
def read_trips(
    path: TableSource, network: Network, *, columns: ColumnMapping = None, group: None = None
) -> list[Array]: ...
@overload
def read_trips(
    path: TableSource, network: Network, *, columns: ColumnMapping = None, group: str
) -> tuple[list[Array], list[str]]: ...
def read_trips(
    path: TableSource, network: Network, *, columns: ColumnMapping = None, group: str | None = None
) -> list[Array] | tuple[list[Array], list[str]]:
    """Read trips on a road network from a table.

    Repeats of a link or a node count once. A trip is split at a gap, with a warning: filling the gap
    with a likely route would bias the weights.

    Parameters
    ----------
    path : path or DataFrame
        With trip_id, and link_id or node_id. A trip's rows are in driving order, unless a column such as
        `order` or `time` gives it.
    network : roads.Network
    columns : dict, optional
        Maps these column names to those in the file, such as {"link_id": "edge"}.
    group : str, optional
        A column that labels trips which may be dependent, such as the driver.

    Returns
    -------
    trips : list of arrays
        Each trip's link indices.
    groups : list of str
        Only with `group`: each trip's label, for `roads.learn`.

    Examples
    --------
    >>> import fastpirl as fp
    >>> network = fp.read_network("data/town/links.csv", "data/town/nodes.csv")
    >>> trip = fp.read_trips("data/town/trips.csv", network)[0]
    >>> print((network.turns(trip[:-1], trip[1:]) >= 0).all())  # consecutive links connect
    True
    """
    _, trips, groups = read_named_trips(path, network, columns, group)
    return trips if groups is None else (trips, groups)


def write_routes(path: Path, network: Network, routes: Mapping[str, Array]) -> None:
    """Write GeoJSON if `path` ends in .geojson or .json, otherwise a table of trip_id and link_id."""
    if path.suffix.lower() not in (".geojson", ".json"):
        names = [name for name, route in routes.items() for _ in route]
        write_table(
            path,
            {"trip_id": names, "link_id": [network.label(k) for r in routes.values() for k in r]},
        )
        return
    if network.geometry is None or not network.geographic:
        raise ValueError("GeoJSON needs nodes with lon and lat, or a crs; write a .csv file")
    features = [
        {
            "type": "Feature",
            "properties": {"trip_id": name, "link_ids": network.label(route)},
            "geometry": {
                "type": "LineString",
                "coordinates": network.lines.get_route_points(route).tolist(),
            },
        }
        for name, route in routes.items()
    ]
    with write_atomically(path) as temporary:
        temporary.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
