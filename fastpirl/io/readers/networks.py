"""`read_network`: a road network from tables of links and nodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...roads import access, gmns, osm
from ...roads.network import Network
from ...roads.network_builder import validate_column_names
from ...roads.speeds import KMH_PER_UNIT, SPEED_COLUMNS, to_kmh
from ..tables.file_formats import MISSING_VALUE_STRINGS
from ..tables.table import Table, TableSource, annotate_row_errors
from .road_tables import ColumnMapping, RoadTable

LINK_ID_COLUMNS = ("link_id", "from_node", "to_node")


def _read_text_column(table: Table, name: str) -> Array:
    cells = table.read_strings(name)
    return np.where(np.isin(cells, MISSING_VALUE_STRINGS), "", cells)


def _read_speed_column(table: Table, name: str) -> Array | list[str]:
    """Read speeds as numbers or else as text, such as "55 mph". A unit in the header applies to each cell."""
    try:
        speeds = table.read_numbers(name, optional=True)
    except ValueError:
        speeds = _read_text_column(table, name)
    unit = table.units[name].casefold()
    if unit not in KMH_PER_UNIT:
        return speeds
    return [
        "" if np.isnan(kmh) else f"{kmh:.12f} km/h" for kmh in to_kmh(speeds, KMH_PER_UNIT[unit])
    ]


def _read_optional_texts(table: RoadTable, names: Sequence[str]) -> dict[str, Array]:
    """Read as text those columns of `names` that the table has."""
    return {
        name: _read_text_column(table, column)
        for name in names
        if (column := table.find_mapped_column(name))
    }


def _read_node_columns(table: RoadTable, has_crs: bool) -> dict[str, Array]:
    is_planar = (has_crs or not table.find_mapped_column("lon")) and table.find_mapped_column("x")
    nodes = {
        axis: table.read_numbers(table.require_mapped_column(axis))
        for axis in ("xy" if is_planar else ("lon", "lat"))
    }
    nodes |= _read_optional_texts(table, (*access.CENTROID_COLUMNS, "osmid_original"))
    return nodes | {"node_id": table.read_identifiers(table.require_mapped_column("node_id"))}


def _read_link_columns(
    table: RoadTable, is_gmns: bool, feature_columns: Sequence[str]
) -> dict[str, Any]:
    """Read only the columns that are used, so that an invalid unused column raises no error."""
    links: dict[str, Any] = {
        name: table.read_identifiers(table.require_mapped_column(name)) for name in LINK_ID_COLUMNS
    }
    if is_gmns:
        links[gmns.COLUMN_NAMES["from_node"]] = links["from_node"]
    if table.find_mapped_column("length_m") or not is_gmns:
        links["length_m"] = table.read_numbers(table.require_mapped_column("length_m"))
    elif column := table.find_mapped_column("length"):
        links["length"] = table.read_numbers(column, optional=True)
    links |= _read_optional_texts(table, ("road_class", "geometry", "directed", "allowed_uses"))
    if "lanes" in feature_columns and table.find_mapped_column("oneway"):
        links |= _read_optional_texts(table, osm.LANE_COLUMNS)
    for name in (*SPEED_COLUMNS, "free_speed"):
        if column := table.find_mapped_column(name):
            links[name] = _read_speed_column(table, column)
    for name in feature_columns:
        if name not in links:
            column = table.require_column(name)
            is_text = table.is_text_column(column)
            links[name] = (
                _read_text_column(table, column)
                if is_text
                else table.read_numbers(column, optional=True)
            )
    return links


def _read_sibling_table(links: Table, kind: str, known_names: Sequence[str]) -> Table | None:
    """Read a GMNS table in the directory of `links`: config.csv or, for town_link.csv, town_config.csv."""
    if not isinstance(links.path, Path):
        return None
    names = (kind.join(links.path.name.rsplit("link", 1)), f"{kind}.csv")
    paths = (links.path.with_name(name) for name in names if name != links.path.name)
    return next(
        (Table(path, known_names) for path in paths if path.is_file() and _has_rows(path)), None
    )


def _has_rows(path: Path) -> bool:
    """Whether the file has data rows. Exporters write only a header for an empty table."""
    return path.stat().st_size > 4096 or b"\n" in path.read_bytes().strip()


def _resolve_link_geometries(
    links: RoadTable, inline_geometries: Array | None
) -> Array | list[str] | None:
    """Return each link's geometry: from `inline_geometries` or, where that is empty, geometry.csv."""
    id_column = links.find_mapped_column("geometry_id")
    if not id_column or not (
        table := _read_sibling_table(links, "geometry", ["geometry_id", "geometry"])
    ):
        return inline_geometries
    ids = table.read_identifiers(table.require_column("geometry_id"))
    geometries = _read_text_column(table, table.require_column("geometry"))
    by_id = dict(zip(ids, geometries, strict=True))
    referenced_geometries = [
        by_id.get(key, "") for key in links.read_identifiers(id_column, optional=True)
    ]
    return (
        referenced_geometries
        if inline_geometries is None
        else [a or b for a, b in zip(inline_geometries, referenced_geometries, strict=True)]
    )


def read_network(
    links: TableSource,
    nodes: TableSource,
    *,
    columns: ColumnMapping = None,
    per_km: Sequence[str] = (),
    per_link: Sequence[str] = (),
    crs: Any = None,
    config: Mapping[str, Any] | None = None,
    use: str | None = access.DEFAULT_USE,
) -> Network:
    """Read a road network from link and node tables, in fastpirl's format or in GMNS.

    Parameters
    ----------
    links : path or DataFrame
        With link_id, from_node, to_node and length_m. Its road_class and speed become features, and
        its geometry, directed and allowed_uses are used too. For GMNS, the config.csv, movement.csv,
        geometry.csv and use_group.csv beside it are read.
    nodes : path or DataFrame
        With node_id, and lon and lat, or x and y. No route passes through a node whose node_type is
        centroid.
    columns : dict, optional
        Maps these column names to those in the files, such as {"link_id": "edge"}.
    per_km, per_link : list of str, optional
        Additional link columns to use as features: per kilometre, such as lanes, or once per link,
        such as a travel time or a toll.
    crs : optional
        The coordinate system of x and y, in any form that pyproj takes.
    config : dict, optional
        GMNS's long_length, speed and crs, which override those in config.csv.
    use : str or None, default "auto"
        Closes the links and movements whose allowed_uses excludes it. None closes none.

    Returns
    -------
    roads.Network
        Its links are numbered in the order of their rows. The second directions of two-way links
        come after them.

    Examples
    --------
    >>> import fastpirl as fp
    >>> network = fp.read_network("data/town/links.csv", "data/town/nodes.csv")
    >>> network.n_links, "u-turn" in network.names
    (288, True)
    """
    node_table = RoadTable(nodes, ("node_id", "lon", "lat", "x", "y"), columns)
    link_table = RoadTable(links, (*LINK_ID_COLUMNS, "length_m", "road_class", "speed"), columns)
    tables: dict[str, Any] = {"nodes": node_table, "links": link_table}
    is_gmns = gmns.COLUMN_NAMES["from_node"] in link_table.columns
    link_columns = _read_link_columns(
        link_table,
        is_gmns,
        validate_column_names("per_km", per_km) + validate_column_names("per_link", per_link),
    )
    movements = None
    use_groups = None
    if is_gmns:
        link_columns["geometry"] = _resolve_link_geometries(
            link_table, link_columns.get("geometry")
        )
        if sibling := _read_sibling_table(link_table, "config", gmns.CONFIG_KEYS):
            stored_config = {
                name: _read_text_column(sibling, name)
                for name in gmns.CONFIG_KEYS
                if name in sibling.columns
            }
            config = stored_config | dict(config or {})
        if sibling := _read_sibling_table(link_table, "movement", gmns.MOVEMENT_COLUMNS):
            movements = {
                n: sibling.read_identifiers(sibling.require_column(n))
                for n in gmns.MOVEMENT_COLUMNS
            }
            if "allowed_uses" in sibling.columns:
                movements["allowed_uses"] = _read_text_column(sibling, "allowed_uses")
            tables["movements"] = sibling
        if sibling := _read_sibling_table(link_table, "use_group", access.USE_GROUP_COLUMNS):
            use_groups = {
                n: _read_text_column(sibling, sibling.require_column(n))
                for n in access.USE_GROUP_COLUMNS
            }
    node_columns = _read_node_columns(
        node_table, bool(crs or gmns.get_config_value(config or {}, "crs"))
    )
    with annotate_row_errors(**tables):
        return Network.from_tables(
            link_columns,
            node_columns,
            per_km=per_km,
            per_link=per_link,
            crs=crs,
            config=config,
            movements=movements,
            use=use,
            use_groups=use_groups,
        )
