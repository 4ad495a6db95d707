"""Parsing of speed limits in OpenStreetMap tags and tables."""

import re
import warnings
from collections.abc import Iterable, Mapping
from statistics import harmonic_mean
from typing import TYPE_CHECKING

import numpy as np

from ..core import validation
from ..core.arrays import Array

if TYPE_CHECKING:
    import pandas as pd

SPEED_COLUMNS = ("speed", "speed_kph", "speed_kmh", "maxspeed")
KMH_PER_UNIT = {
    name: size
    for size, names in {
        1.0: "km/h km/hr km/hour kmh kph kmph",
        1.609344: "mph mi/h mi/hr mi/hour mile/h miles/h mile/hr miles/hr mile/hour miles/hour",
        1.852: "knots",
        3.6: "m/s",
        1.09728: "ft/s",
    }.items()
    for name in names.split()
}
SPEED_PATTERN = re.compile(rf"(\d+\.?\d*)\s*({'|'.join(KMH_PER_UNIT)})?")
# A comma between digits may be a decimal separator.
SEPARATOR_PATTERN = re.compile(r"[;|]|,(?!\d)")
# OpenStreetMap's words for a limit with no number, such as DE:urban, and empty cells.
UNKNOWN_SPEED_PATTERN = re.compile(
    r"|none|signals|variable|walk|unknown|nan|null|n/?a|<na>|-|[a-z-]+:.+"
)
# Typical urban limits in km/h, for links with no posted speed.
DEFAULT_KMH_BY_CLASS = {
    "motorway": 100,
    "trunk": 80,
    "primary": 60,
    "secondary": 50,
    "tertiary": 40,
}
DEFAULT_KMH = 30


def to_kmh(values: Iterable[object], unit: float = 1.0) -> Array:
    """Speeds in km/h, or NaN. Several for one link ("70|100", a list) give their harmonic mean.

    A bare number is multiplied by `unit`.
    """
    texts, codes = np.unique([str(value) for value in values], return_inverse=True)
    speeds = np.full(len(texts), np.nan)
    unparsed = []
    for index, text in enumerate(texts.tolist()):
        parts = [part.strip(" []'\"") for part in SEPARATOR_PATTERN.split(text.casefold())]
        matches = [
            match for part in parts if (match := SPEED_PATTERN.fullmatch(part)) and float(match[1])
        ]
        if matches:
            speeds[index] = harmonic_mean(
                [float(m[1]) * KMH_PER_UNIT.get(m[2], unit) for m in matches]
            )
        elif not all(
            UNKNOWN_SPEED_PATTERN.fullmatch(part) or SPEED_PATTERN.fullmatch(part) for part in parts
        ):
            unparsed.append(text)
    if unparsed:
        warnings.warn(
            f"these speeds cannot be read, and count as unknown: {validation.format_names(unparsed)}",
            stacklevel=2,
        )
    return speeds[codes]


def parse_posted_speeds(links: Mapping[str, Iterable[object]]) -> Array | None:
    """Each link's first speed among `SPEED_COLUMNS`, or NaN; None without such a column."""
    speeds = None
    for name in SPEED_COLUMNS:
        if name in links:
            column_speeds = to_kmh(links[name])
            speeds = (
                column_speeds
                if speeds is None
                else np.where(np.isnan(speeds), column_speeds, speeds)
            )
    return speeds


def get_default_speeds(classes: "pd.Series") -> Array:
    """The default speed in km/h of each road class in `classes`."""
    return np.asarray(classes.map(DEFAULT_KMH_BY_CLASS).fillna(DEFAULT_KMH), float)
