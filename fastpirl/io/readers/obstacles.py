"""`read_obstacles`: static or moving obstacles, optionally with a scene for each demo."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ...core import validation
from ...core.arrays import Array
from ...model.features.obstacles import Obstacles
from ..tables.header import are_units_conflicting, get_base_name, normalize_name
from ..tables.table import Column, Table, TableSource
from ..tables.time_columns import TIME_COLUMN_PATTERN, has_dates, read_time_column

SCENE_COLUMN_NAMES = ("demo", "demo_id")
LABEL_COLUMN_NAMES = ("id", "obstacle", "name", "label")
# In a scene with moving obstacles, a static one exists for this long before and after their tracks.
STATIC_TIME_MARGIN = 1e12


def read_obstacles(
    path: TableSource, *, coordinates: Sequence[Column] | None = None
) -> Obstacles | dict[str, Obstacles]:
    """Read boxes and spheres from a table.

    Parameters
    ----------
    path : path or DataFrame
        Its columns are the centre's coordinates, then `radius`, or a `size_<coordinate>` for each.
        Boxes and spheres can share a file, with the other kind's cells left empty.
        With `t`, the rows of one `id` are an obstacle's track, in the demos' time base; a static
        obstacle has an empty `t`. `demo` assigns a row to one demo's scene or, if empty, to all.
    coordinates : list of str or int, optional
        The columns of the centre, in order; by default all but those above and labels.

    Returns
    -------
    Obstacles or dict
        With a `demo` column, the `Obstacles` of each demo by its name.

    Examples
    --------
    >>> import fastpirl as fp
    >>> obstacles = fp.read_obstacles("data/obstacles.csv")
    >>> obstacles.centres.shape, obstacles.coordinates
    ((2, 2), ('x', 'y'))
    """
    table = ObstacleTable(path, coordinates)
    return (
        table.build_obstacles()
        if table.scene_column is None
        else {n: table.build_obstacles(n) for n in table.rows_by_scene}
    )


class ObstacleTable:
    """A validated table of obstacles.

    `scene_column` is the column of scene names, and `rows_by_scene` holds the rows specific to each
    scene. `scene_names`, `time_name` and `default_coordinates` are column names from the demos' table,
    which are used if this table has them too.
    """

    def __init__(
        self,
        path: TableSource,
        coordinates: Sequence[Column] | None = None,
        scene_names: Sequence[str | None] = (),
        time_name: str | None = None,
        time_unit: str | None = None,
        default_coordinates: Sequence[str] | None = None,
    ) -> None:
        known_names = [
            "radius",
            *(
                prefix + str(axis)
                for axis in coordinates or default_coordinates or "xyz"
                for prefix in ("", "size_")
            ),
        ]
        self.table = table = Table(path, known_names)
        coordinates = (
            coordinates
            or [name for name in default_coordinates or () if normalize_name(name) in table.columns]
            or None
        )
        normalized_scene_names = [normalize_name(name) for name in scene_names if name]
        self.scene_column = table.find_column(
            None, *dict.fromkeys([*SCENE_COLUMN_NAMES, *normalized_scene_names])
        )
        time_names = [
            get_base_name(name)
            for name in table.columns
            if TIME_COLUMN_PATTERN.fullmatch(get_base_name(name))
        ]
        time_column = table.find_column(
            None, *dict.fromkeys([get_base_name(time_name or "t"), *time_names])
        )
        label_column = next(
            (n for n in LABEL_COLUMN_NAMES if n in table.columns and n != self.scene_column), None
        )
        non_coordinate_columns = (
            table.find_column(None, "radius"),
            self.scene_column,
            time_column,
            *LABEL_COLUMN_NAMES,
        )
        axes = [
            n
            for n in table.columns
            if n not in non_coordinate_columns and not n.startswith("size_")
        ]
        axes = (
            table.select_coordinate_columns(axes)
            if coordinates is None
            else [*map(table.require_column, coordinates)]
        )
        self.dimensions = _read_dimensions(table, axes, coordinates is None)
        self.units = {get_base_name(name): table.units[name] for name in axes}
        self.coordinate_names = tuple(table.titles[name] for name in axes)
        row_count = len(table.row_numbers)
        if time_column and has_dates(table, time_column):
            raise ValueError(
                f"{table.path}: give the obstacles' times in seconds; dates in a file of demos are "
                "read as seconds from its earliest date"
            )
        self.times = (
            read_time_column(table, time_column, time_unit).seconds
            if time_column
            else np.full(row_count, np.nan)
        )
        self.centres = np.column_stack(
            [table.read_numbers(name, bool(time_column)) for name in axes]
        )
        is_incomplete = np.isnan(self.times) & np.isnan(self.centres).any(axis=1)
        _reject_invalid_rows(
            table, is_incomplete, "an obstacle with no time needs all of its coordinates"
        )
        self.labels = (
            table.read_identifiers(label_column, True) if label_column else np.full(row_count, "")
        )
        names = (
            table.read_identifiers(self.scene_column, True)
            if self.scene_column
            else np.full(row_count, "")
        )
        self.rows_by_scene = _group_rows_by_name(names, np.arange(row_count))
        self._shared_rows = self.rows_by_scene.pop("", np.zeros(0, int))

    def build_obstacles(self, name: str | None = None) -> Obstacles:
        """Return the obstacles of scene `name`, including those shared by all scenes."""
        rows = np.append(self._shared_rows, self.rows_by_scene.get(name or "", [])).astype(int)
        is_timed = ~np.isnan(self.times[rows])
        static_rows = rows[~is_timed]
        centres = self.centres[rows[~is_timed]]
        times = None
        tracks = [
            self._sort_track_rows(track)
            for track in _group_rows_by_name(self.labels, rows[is_timed]).values()
        ]
        if tracks:
            times = np.unique(self.times[rows[is_timed]])
            if len(static_rows):
                margins = np.array([np.diff(times).min(), STATIC_TIME_MARGIN])
                times = np.concatenate([times[0] - margins[::-1], times, times[-1] + margins])
            size = len(times) * (len(tracks) + len(static_rows)) * len(self.coordinate_names)
            validation.validate_memory_size(
                "the obstacles' tracks", size, "give each demo a separate scene"
            )
            moving_centres = [
                [
                    np.interp(times, self.times[track], x, np.nan, np.nan)
                    for x in self.centres[track].T
                ]
                for track in tracks
            ]
            centres = np.hstack(
                [np.tile(centres, (len(times), 1, 1)), np.transpose(moving_centres, (2, 0, 1))]
            )
        dimensions = self.dimensions[[*static_rows, *(track[0] for track in tracks)]]
        return Obstacles(
            centres,
            sizes=dimensions[:, 1:],
            radii=dimensions[:, 0],
            times=times,
            coordinates=self.coordinate_names,
        )

    def _sort_track_rows(self, rows: Array) -> Array:
        """Sort the `rows` of one moving obstacle by time, and validate them."""
        rows = rows[np.argsort(self.times[rows], kind="stable")]
        times = self.times[rows]
        dimensions = self.dimensions[rows]
        violations: dict[str, ArrayLike] = {
            "a moving obstacle needs two times; leave t empty if it is static": [len(rows) == 1],
            "this time is repeated; give each obstacle an id": np.diff(times, prepend=np.nan) == 0,
            "an obstacle cannot change its size": (dimensions != dimensions[0]).any(axis=1),
        }
        for cause, is_invalid in violations.items():
            if np.any(is_invalid):
                raise self.table.build_row_error(rows[np.argmax(is_invalid)], cause)
        return rows


def _group_rows_by_name(names: Array, rows: Array) -> dict[str, Array]:
    """Group `rows` by their entries in `names`."""
    codes, distinct = pd.factorize(names[rows])
    parts = np.split(rows[np.argsort(codes, kind="stable")], np.bincount(codes).cumsum()[:-1])
    return dict(zip(map(str, distinct), parts, strict=False))


def _reject_invalid_rows(table: Table, is_invalid: ArrayLike, cause: str) -> None:
    if np.any(is_invalid):
        raise table.build_row_error(int(np.argmax(is_invalid)), cause)


def _read_lengths(table: Table, name: str, axes: list[str]) -> Array:
    """Read the radius or size column `name`, which must have the same unit as each of `axes`."""
    values = table.read_numbers(name, optional=True)
    for axis in axes:
        if (
            are_units_conflicting(table.units[name], table.units[axis])
            and not np.isnan(values).all()
        ):
            raise ValueError(
                f"{table.path}: {table.format_column_names([name])} is in {table.units[name]}, but "
                f"{table.format_column_names([axis])} is in {table.units[axis]}; "
                "convert them to one unit"
            )
    return values


def _read_dimensions(table: Table, axes: list[str], uses_all_columns: bool) -> Array:
    """Return the radius and the sizes of each row, with shape (rows, 1 + D)."""
    sized_axes = [
        get_base_name(name).removeprefix("size_")
        for name in table.columns
        if name.startswith("size_")
    ]
    radius = table.find_column(None, "radius")
    if not axes or not (sized_axes or radius):
        raise ValueError(
            f"{table.path} needs coordinates, then radius or a size_<coordinate> for each"
        )
    for name in sized_axes if uses_all_columns else ():
        table.require_column(name)
    dimensions = np.full((len(table.row_numbers), len(axes) + 1), np.nan)
    if sized_axes:
        for index, axis in enumerate(axes, start=1):
            dimensions[:, index] = _read_lengths(
                table, table.require_column(f"size_{get_base_name(axis)}"), [axis]
            )
    if radius:
        dimensions[:, 0] = _read_lengths(table, radius, axes)
    is_present = ~np.isnan(dimensions)
    is_incomplete = np.where(
        is_present[:, 1:].any(axis=1), ~is_present[:, 1:].all(axis=1), ~is_present[:, 0]
    )
    _reject_invalid_rows(table, is_incomplete, "an obstacle needs a radius or all of its sizes")
    _reject_invalid_rows(table, (dimensions < 0).any(axis=1), "a size or radius is negative")
    return np.nan_to_num(dimensions)
