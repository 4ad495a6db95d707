"""GMNS access restrictions: `allowed_uses` of links and movements, and zone centroids."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..core.arrays import Array
from .features import UNKNOWN_LEVEL, normalize_categories
from .gmns import TRUE_STRINGS, Table

if TYPE_CHECKING:
    import pandas as pd

USE_GROUP_COLUMNS = ("use_group", "uses")
CENTROID_COLUMNS = ("node_type", "is_centroid")
DEFAULT_USE = "auto"
# The groups that apply unless use_group.csv redefines them.
DEFAULT_GROUPS = {"auto": {"car"}, "car": {"sov", "hov2", "hov3+"}}
STANDARD_USES = {"auto", "car", "sov", "hov2", "hov3+", "truck", "bus", "bike", "walk"}


def _split_uses(text: str) -> set[str]:
    return {part.strip(" []'\"") for part in re.split("[,;|]", text)} - {""}


def _expand_groups(uses: set[str], groups: Mapping[str, set[str]]) -> set[str]:
    """`uses` with the members of its groups, recursively."""
    expanded = uses.union(*(groups.get(use, ()) for use in uses))
    return uses if expanded == uses else _expand_groups(expanded, groups)


class UseFilter:
    """Tests `allowed_uses` cells for one use. With `use=None`, every cell passes."""

    def __init__(self, use: str | None, use_groups: Table | None) -> None:
        if not isinstance(use, str | None):
            raise TypeError(f"use must be a name such as 'auto' or 'walk', or None, not {use!r}")
        self.use = None if use is None else use.strip().casefold()
        self.groups = dict(DEFAULT_GROUPS)
        if use_groups is not None:
            names, members = (normalize_categories(use_groups[name]) for name in USE_GROUP_COLUMNS)
            self.groups |= dict(zip(names, map(_split_uses, members), strict=True))

    def _parse_cells(self, table: Table) -> tuple["pd.Series", dict[str, set[str]]]:
        """The normalised `allowed_uses` column, and the uses of each distinct cell."""
        cells = normalize_categories(table.get("allowed_uses", []))
        return cells, {cell: _expand_groups(_split_uses(cell), self.groups) for cell in set(cells)}

    def select_open_rows(self, table: Table, row_count: int) -> Array:
        """(row_count,): whether each row is open. A blank cell, or `all`, is open to every use."""
        if self.use is None or "allowed_uses" not in table:
            return np.ones(row_count, bool)
        cells, uses_by_cell = self._parse_cells(table)
        if len(cells) != row_count:
            raise ValueError(f"allowed_uses has {len(cells)} values for {row_count} rows")
        # The default groups mean a single-occupancy vehicle, so bus and HOV lanes are closed to them.
        accepted = {self.use, "all", UNKNOWN_LEVEL} | (
            {"sov"} if self.use in DEFAULT_GROUPS else set()
        )
        return np.asarray(
            cells.isin([cell for cell, uses in uses_by_cell.items() if uses & accepted])
        )

    def select_open_links(self, links: Table, link_count: int) -> Array:
        """As `select_open_rows`, but a use that is unknown or has no open link is an error."""
        is_open = self.select_open_rows(links, link_count)
        listed_uses = set().union(*self._parse_cells(links)[1].values()) - {UNKNOWN_LEVEL}
        known_uses = listed_uses.union(STANDARD_USES, self.groups, *self.groups.values())
        if not is_open.any() or self.use not in {None, *known_uses}:
            raise ValueError(
                f"no link's allowed_uses includes use={self.use!r}; "
                f"the links list {', '.join(sorted(listed_uses)) or 'no uses'}"
            )
        return is_open


def find_centroids(nodes: Table, node_count: int) -> Array:
    """(node_count,): whether each node is a zone centroid."""
    is_centroid = np.zeros(node_count, bool)
    if "node_type" in nodes:
        is_centroid |= np.asarray(normalize_categories(nodes["node_type"]).str.contains("centroid"))
    if "is_centroid" in nodes:
        is_centroid |= np.asarray(normalize_categories(nodes["is_centroid"]).isin(TRUE_STRINGS))
    return is_centroid
