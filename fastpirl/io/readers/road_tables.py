"""The mapping from canonical column names of links, nodes, trips and demand to those in a table."""

from collections.abc import Mapping, Sequence

from pandas.api.types import is_list_like

from ...core.arrays import Array
from ...roads import gmns
from ..tables.header import normalize_name
from ..tables.table import Table, TableSource

ColumnMapping = Mapping[str, str] | None
CANONICAL_COLUMNS = (
    *("link_id", "from_node", "to_node", "length_m", "road_class", "speed", "geometry", "directed"),
    *("allowed_uses", "node_type"),
    *("node_id", "lon", "lat", "x", "y", "trip_id", "order", "origin", "destination", "demand"),
)
# Other names for a column, in order of preference.
COLUMN_ALIASES = {name: (alias,) for name, alias in gmns.COLUMN_NAMES.items()} | {
    "lon": ("longitude", "lng"),
    "lat": ("latitude",),
    "order": ("seq", "sequence", "step", "t", "time", "timestamp"),
    "road_class": ("highway", gmns.COLUMN_NAMES["road_class"]),
}


class RoadTable(Table):
    """A table that may have the columns `names`.

    `column_mapping` maps canonical names to the user's names, and is shared by all road tables.
    """

    def __init__(
        self, source: TableSource, names: Sequence[str], column_mapping: ColumnMapping
    ) -> None:
        self.column_mapping = column_mapping or {}
        if unknown := set(self.column_mapping) - set(CANONICAL_COLUMNS):
            raise ValueError(
                f"{unknown.pop()!r} is not a valid key of columns; "
                f"expected one of {', '.join(sorted(CANONICAL_COLUMNS))}"
            )
        known_names = [alias for name in names for alias in (name, *COLUMN_ALIASES.get(name, ()))]
        super().__init__(source, [*known_names, *self.column_mapping.values()])

    def read_strings(self, name: str, max_rows: int | None = None) -> Array:
        """Join the lists that OSMnx writes for merged ways with ";", as OpenStreetMap does."""
        if self.columns[name].dtype == object:
            self.columns[name] = self.columns[name].map(
                lambda cell: ";".join(sorted(map(str, cell))) if is_list_like(cell) else cell
            )
        return super().read_strings(name, max_rows)

    def find_mapped_column(self, name: str) -> str | None:
        """Return the column for the canonical `name`, or None."""
        mapped_name = self.column_mapping.get(name)
        if mapped_name is not None and (
            normalize_name(mapped_name) in self.columns or name not in self.columns
        ):
            return self.require_column(mapped_name)
        candidates = (
            self.find_column(None, alias) for alias in (name, *COLUMN_ALIASES.get(name, ()))
        )
        return next(filter(None, candidates), None)

    def require_mapped_column(self, name: str) -> str:
        return self.find_mapped_column(name) or self.require_column(name)
