"""The General Modeling Network Specification: its names, units, two-way links and movements."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core import validation
from ..core.arrays import Array
from . import speeds
from .features import UNKNOWN_LEVEL, normalize_categories

# Columns by name: a dict or a DataFrame. The cells have any type.
Table = Mapping[str, Any]

# The GMNS name of each canonical column.
COLUMN_NAMES = {
    "from_node": "from_node_id",
    "to_node": "to_node_id",
    "road_class": "facility_type",
    "x": "x_coord",
    "y": "y_coord",
}
CONFIG_KEYS = ("long_length", "speed", "crs")
MOVEMENT_COLUMNS = ("node_id", "ib_link_id", "ob_link_id")
# The id of a two-way link's second direction ends with this.
REVERSE_SUFFIX = ":reverse"
METRES_PER_UNIT = {
    name: size
    for size, names in {
        1.0: "m meter meters metre metres",
        1000.0: "km kilometer kilometers kilometre kilometres",
        1609.344: "mi mile miles",
        0.3048: "ft foot feet",
    }.items()
    for name in names.split()
}
TRUE_STRINGS = ("1", "1.0", "true", "yes")
FALSE_STRINGS = ("0", "0.0", "false", "no")
# Ranges of the median ratio of the links' declared lengths to their lengths from the coordinates.
# The first is plausible for streets drawn as straight lines, and the second identifies a unit.
PLAUSIBLE_RATIOS = (0.5, 2.0)
MATCHING_RATIOS = (0.95, 1.05)


def get_config_value(config: Table, name: str) -> str | None:
    """The stripped value of `name` in a dict or a one-row table; None if blank or missing."""
    value = np.ravel(config.get(name, "")).tolist()[0]
    return None if value is None or value != value else str(value).strip() or None


def get_unit_factor(config: Table, name: str, unit_factors: Mapping[str, float]) -> float | None:
    unit = get_config_value(config, name)
    return (
        unit_factors[
            validation.validate_choice(f"the unit of {name}", unit.casefold(), unit_factors)
        ]
        if unit
        else None
    )


def add_canonical_columns(table: Table) -> dict[str, Any]:
    """`table` with its GMNS columns also under their canonical names."""
    return {
        canonical_name: table[gmns_name]
        for canonical_name, gmns_name in COLUMN_NAMES.items()
        if gmns_name in table
    } | dict(table)


def add_speed_column(links: dict[str, Any], config: Table) -> dict[str, Any]:
    if "free_speed" not in links or "speed" in links:
        return links
    is_imperial = get_unit_factor(config, "long_length", METRES_PER_UNIT) in (
        METRES_PER_UNIT["mile"],
        METRES_PER_UNIT["foot"],
    )
    kmh_per_unit = (
        get_unit_factor(config, "speed", speeds.KMH_PER_UNIT)
        or speeds.KMH_PER_UNIT["mph" if is_imperial else "km/h"]
    )
    return links | {"speed": speeds.to_kmh(links["free_speed"], kmh_per_unit)}


def validate_lengths(
    lengths: Array, map_lengths: Array, config: Table, is_geographic: bool
) -> float:
    """Raise if `lengths`, converted to metres by `config`, contradict those of the coordinates.

    Returns the metres in a unit of `map_lengths`.
    """
    is_known = (lengths > 0) & (map_lengths > 0)
    if not is_known.any():
        return 1.0
    ratio = np.median(lengths[is_known] / map_lengths[is_known])
    declared_unit = get_unit_factor(config, "long_length", METRES_PER_UNIT)
    # A network in miles with no crs may have State Plane coordinates, which are in feet.
    may_be_feet = declared_unit == METRES_PER_UNIT["mile"] and not is_geographic
    is_feet = may_be_feet and ratio < PLAUSIBLE_RATIOS[0] < ratio / METRES_PER_UNIT["foot"]
    map_unit = METRES_PER_UNIT["foot"] if is_feet else 1.0
    ratio /= map_unit
    matches = [
        name
        for name in ("m", "km", "mile", "foot")
        if METRES_PER_UNIT[name] != (declared_unit or 1)
        and MATCHING_RATIOS[0]
        < ratio * METRES_PER_UNIT[name] / (declared_unit or 1)
        < MATCHING_RATIOS[1]
    ]
    if PLAUSIBLE_RATIOS[0] < ratio < PLAUSIBLE_RATIOS[1] and not matches:
        return map_unit
    context = (
        f"with long_length={get_config_value(config, 'long_length')!r}, " if declared_unit else ""
    )
    suggestion = f"; they match the coordinates in the unit {matches[0]!r}" if matches else ""
    raise ValueError(
        f"{context}the links' lengths are {ratio:,.4g} times their lengths in metres "
        f"from the coordinates{suggestion}; "
        "give their unit as long_length in config.csv or in config=, or the coordinates' crs"
    )


def find_two_way_links(links: Table) -> Array:
    """The rows of the links that are not `directed`. A blank cell counts as directed."""
    if "directed" not in links:
        return np.empty(0, int)
    values = np.asarray(normalize_categories(links["directed"]), str)
    validation.validate_rows(
        "links",
        ~np.isin(values, (*TRUE_STRINGS, *FALSE_STRINGS, UNKNOWN_LEVEL)),
        lambda k: f"directed must be true or false, or 1 or 0, not {str(values[k])!r}",
    )
    return np.flatnonzero(np.isin(values, FALSE_STRINGS))


def find_allowed_turns(
    movements: Table, is_open: Array, nodes: Array, inbound: Array, outbound: Array
) -> Array:
    """Mask the allowed turns, given by ids. At a node with movements, only the `is_open` ones are."""
    import pandas as pd

    listed_turns, turns = (
        pd.MultiIndex.from_arrays([np.asarray(column).astype(str) for column in columns])
        for columns in ([movements[name] for name in MOVEMENT_COLUMNS], [nodes, inbound, outbound])
    )
    validation.validate_rows(
        "movements",
        ~listed_turns.isin(turns),
        lambda k: "at node {}, link {} does not lead to link {}".format(*listed_turns[k]),
    )
    return np.asarray(
        turns.isin(listed_turns[is_open]) | ~turns.isin(listed_turns.levels[0], level=0)
    )
