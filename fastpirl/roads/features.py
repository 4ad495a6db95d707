"""The features of links and turns, their names, and the transfer of weights between networks."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array

if TYPE_CHECKING:
    import pandas as pd

MAX_CATEGORIES = 40
MAX_NUMERIC_LEVELS = 12
# Degrees of heading change above which a turn is left or right, is sharp, and is a reversal.
TURN_DEGREES = 40
SHARP_TURN_DEGREES = 120
REVERSAL_DEGREES = 179
TURN_CLASSES = ("left", "right", "sharp left", "sharp right", "u-turn")
UNKNOWN_LEVEL = "unknown"
# A column's baseline is its unknown level, or else the one nearest to these, or else its first.
# The most frequent level is not used, because it varies between networks.
DEFAULT_BASELINE_LEVELS = {"speed": 50, "lanes": 2}


def normalize_categories(values: ArrayLike) -> "pd.Series":
    """Normalise Unicode, case and padding; blank and missing values become `UNKNOWN_LEVEL`."""
    import pandas as pd

    column = pd.Series(values, dtype=object).fillna("").astype(str)
    return column.str.normalize("NFKC").str.strip(" \t.").str.casefold().replace("", UNKNOWN_LEVEL)


def _parse_numeric_column(name: str, values: Array) -> Array | None:
    """The column as floats, or None if most values are text. Otherwise a non-numeric cell is an error."""
    import pandas as pd

    column = pd.Series(values)
    is_present = np.asarray(column.notna() & (column != ""))
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    is_invalid = is_present & ~np.isfinite(numbers)
    if 2 * is_invalid.sum() > is_present.sum():
        return None
    validation.validate_rows(
        "links", is_invalid, lambda k: f"{name} is {values[k]!r}, not a finite number"
    )
    return numbers


class LinkFeatures:
    """Collects features by name, each an array (n_links,).

    A categorical column's levels sum to the link's length or to one, so they are collinear with other
    features. One level therefore gets no feature (dummy coding), and is listed in `baselines`.
    """

    def __init__(self, kilometres: Array, classes: "pd.Series | None") -> None:
        self.kilometres = kilometres
        self.baselines: list[str] = []
        self.columns: dict[str, Array] = {}
        if classes is None:
            self._add_feature("km", kilometres)
        else:
            for level, mask in self._build_level_masks("road_class", classes).items():
                self._add_feature(f"km {level}", kilometres * mask)

    def _add_feature(self, name: str, values: Array) -> None:
        if name in (*self.columns, *TURN_CLASSES, "link"):
            raise ValueError(f"two features would be named {name!r}; rename the column or class")
        self.columns[name] = values

    @staticmethod
    def _build_level_masks(name: str, labels: "pd.Series") -> dict[str, Array]:
        import pandas as pd

        codes, levels = pd.factorize(labels, sort=True)
        if len(levels) > MAX_CATEGORIES:
            raise ValueError(
                f"the link column {name} has {len(levels)} distinct values, above the limit of "
                f"{MAX_CATEGORIES} for a categorical feature; merge some"
            )
        return {level: codes == code for code, level in enumerate(levels)}

    def _add_levels(
        self,
        prefix: str,
        levels: Mapping[str, Array],
        multiplier: Array | float,
        default_baseline: str,
    ) -> None:
        baseline = UNKNOWN_LEVEL if UNKNOWN_LEVEL in levels else default_baseline
        self.baselines.append(f"{prefix}={baseline}")
        for level, mask in levels.items():
            if level != baseline:
                self._add_feature(f"{prefix}={level}", multiplier * mask)

    def add_column(self, name: str, values: Array, per_km: bool) -> None:
        """Add a text column as dummy variables, or a numeric one with an indicator of missing values."""
        prefix, multiplier = (f"km {name}", self.kilometres) if per_km else (name, 1.0)
        if (numbers := _parse_numeric_column(name, values)) is None:
            levels = self._build_level_masks(name, normalize_categories(values))
            self._add_levels(prefix, levels, multiplier, min(levels))
            return
        self._add_feature(f"km × {name}" if per_km else name, multiplier * np.nan_to_num(numbers))
        if np.isnan(numbers).any():
            self._add_feature(f"{prefix}={UNKNOWN_LEVEL}", multiplier * np.isnan(numbers))

    def add_ordinal_column(self, name: str, numbers: Array) -> None:
        """Add kilometres per rounded value, or a numeric column above `MAX_NUMERIC_LEVELS` values."""
        rounded = numbers.round()
        is_missing = np.isnan(numbers)
        if len(values := np.unique(rounded[~is_missing])) > MAX_NUMERIC_LEVELS:
            self.add_column(name, numbers, per_km=True)
            return
        levels = {f"{value:g}": rounded == value for value in values}
        default_baseline = min(
            levels,
            key=lambda level: abs(float(level) - DEFAULT_BASELINE_LEVELS[name]),
            default=UNKNOWN_LEVEL,
        )
        levels |= {UNKNOWN_LEVEL: is_missing} if is_missing.any() else {}
        self._add_levels(f"km {name}", levels, self.kilometres, default_baseline)


def classify_turns(
    heading_change: Array, returns_to_node: Array, is_loop: Array
) -> dict[str, Array]:
    """A mask over the turns for each turn class that occurs.

    The argument of the complex `heading_change` is the turn angle. `returns_to_node` marks the turns
    onto a link that ends at the previous node, and `is_loop` the turns from a self-loop.
    """
    angles = np.where(heading_change == 0, 0, np.degrees(np.angle(heading_change)))
    # A curved street can also lead back to the previous node, so a U-turn needs a sharp angle too.
    is_u_turn = returns_to_node & np.where(
        is_loop,
        np.abs(angles) > REVERSAL_DEGREES,
        (np.abs(angles) > SHARP_TURN_DEGREES) | (heading_change == 0),
    )
    angles[is_u_turn] = 0
    classes = (
        (angles > TURN_DEGREES) & (angles <= SHARP_TURN_DEGREES),
        (angles < -TURN_DEGREES) & (angles >= -SHARP_TURN_DEGREES),
        angles > SHARP_TURN_DEGREES,
        angles < -SHARP_TURN_DEGREES,
        is_u_turn,
    )
    return {name: turns for name, turns in zip(TURN_CLASSES, classes, strict=True) if turns.any()}


def is_distance_feature(name: str) -> bool:
    """Whether a feature is the kilometres of a road class, or of all roads."""
    return name == "km" or (name.startswith("km ") and "=" not in name and "×" not in name)


def _get_feature_group(name: str) -> str:
    """A key shared by all features derived from one column."""
    if is_distance_feature(name):
        return "km" if name == "km" else "km road_class"
    return name.partition("=")[0].replace("km × ", "km ")


def build_weight_transfer_matrix(
    old_names: Sequence[str],
    old_baselines: Sequence[str],
    new_names: Sequence[str],
    new_baselines: Sequence[str],
) -> Array:
    """(F new, F old): the linear map of weights that keeps the cost of every kind of link and turn."""
    rows = dict(zip(old_names, np.eye(len(old_names)), strict=True))
    rows |= dict.fromkeys(old_baselines, np.zeros(len(old_names)))
    learned_groups = set(map(_get_feature_group, rows))
    required_names = [
        *new_names,
        *(name for name in new_baselines if _get_feature_group(name) in learned_groups),
    ]
    if unknown_names := [name for name in required_names if name not in rows]:
        raise ValueError(
            f"the fit has no weight for {validation.format_names(unknown_names)}; "
            "learn on a network with these features, or leave them out"
        )
    present_groups = {*map(_get_feature_group, [*new_names, *new_baselines]), *TURN_CLASSES}
    if missing_names := [
        name for name in old_names if _get_feature_group(name) not in present_groups
    ]:
        raise ValueError(
            f"the network lacks the fit's features {validation.format_names(missing_names)}; "
            "build it from the same columns, with the same per_km and per_link"
        )
    matrix = np.array([rows[name] for name in new_names])
    for baseline in filter(rows.__contains__, new_baselines):
        # The new baseline has no feature, so its weight moves to the features that the levels sum to.
        is_total_feature = [
            is_distance_feature(n) if baseline.startswith("km ") else n == "link" for n in new_names
        ]
        matrix[is_total_feature] += rows[baseline]
        group = _get_feature_group(baseline)
        matrix[[_get_feature_group(name) == group for name in new_names]] -= rows[baseline]
    return matrix
