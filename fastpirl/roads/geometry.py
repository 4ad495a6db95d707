"""Coordinate systems, and the shapes and headings of streets."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from ..core import validation
from ..core.arrays import Array

if TYPE_CHECKING:
    import pyproj

# Any form that `pyproj.CRS` accepts.
CoordinateSystem: TypeAlias = "str | int | pyproj.CRS"

METRES_PER_DEGREE = 111_195
# Coordinates are degrees if links are this many times longer than the distances between their nodes.
MIN_GEOGRAPHIC_LENGTH_RATIO = 20
GEO_INSTALL_HINT = "pip install 'fastpirl[geo]'"


def project_to_metres(points: Array, geographic: bool) -> Array:
    """Points in metres; longitudes and latitudes get a local equirectangular projection."""
    if not geographic:
        return points
    east = (points[..., 0] - points[..., 0].flat[0] + 180) % 360 - 180
    return METRES_PER_DEGREE * np.stack(
        [east * np.cos(np.radians(points[..., 1].mean())), points[..., 1]], axis=-1
    )


def compute_displacements(starts: Array, ends: Array, geographic: bool) -> Array:
    """From each start to its end, as metres east + i × metres north."""
    east, north = (ends - starts).T
    if not geographic:
        return east + 1j * north
    east = ((east + 180) % 360 - 180) * np.cos(np.radians(starts[:, 1] + north / 2))
    return METRES_PER_DEGREE * (east + 1j * north)


def is_geographic(starts: Array, ends: Array, lengths: Array) -> bool:
    """Whether links' ends in an unknown system are longitudes and latitudes. Lengths may be NaN."""
    if (np.abs([starts, ends]) > [360, 90]).any():
        return False
    chords = np.abs(compute_displacements(starts, ends, False))
    is_known = (chords > 0) & (lengths > 0)
    if not is_known.any():
        return bool(0 < chords.max() < 1)
    return bool(np.median(lengths[is_known] / chords[is_known]) > MIN_GEOGRAPHIC_LENGTH_RATIO)


def build_wgs84_transform(crs: CoordinateSystem) -> Callable[[Array], Array]:
    """The map from points (n, 2) in `crs` to WGS 84 longitudes and latitudes."""
    if str(crs).casefold() in ("epsg:4326", "4326"):
        return lambda points: points
    try:
        import pyproj
    except ImportError:
        raise ImportError(f"the coordinate system {crs} needs pyproj: {GEO_INSTALL_HINT}") from None
    try:
        transformer = pyproj.Transformer.from_crs(crs, 4326, always_xy=True)
    except pyproj.exceptions.ProjError as error:
        raise ValueError(f"crs must be a coordinate system such as 'EPSG:32610': {error}") from None

    def transform_points(points: Array) -> Array:
        coordinates = np.column_stack(transformer.transform(*points.T))
        if not np.isfinite(coordinates).all():
            raise ValueError(f"some coordinates lie outside the coordinate system {crs}")
        return coordinates

    return transform_points


def concatenate_ranges(start_indices: Array, sizes: Array) -> Array:
    """Concatenate arange(start, start + size) for each of `start_indices` and `sizes`."""
    return np.arange(sizes.sum()) + np.repeat(start_indices - sizes.cumsum() + sizes, sizes)


class Polylines(NamedTuple):
    """A polyline of two or more points for each link. Link k has points[edges[k] : edges[k + 1]]."""

    points: Array
    edges: Array

    @classmethod
    def from_endpoints(cls, ends: Array) -> "Polylines":
        return cls(ends.reshape(-1, 2), 2 * np.arange(len(ends) + 1))

    def get_route_points(self, route: Array) -> Array:
        """(n, 2): the points of a route's links, with each junction once."""
        points = self.select_links(route, np.zeros(len(route), bool)).points
        is_new = np.append(True, (points[1:] != points[:-1]).any(axis=1))
        return points[is_new] if is_new[1:].any() else points[:2]

    @property
    def endpoints(self) -> Array:
        """(n, 2, 2): each link's first and last point."""
        return self.points[np.column_stack([self.edges[:-1], self.edges[1:] - 1])]

    def select_links(self, links: Array, is_reversed: Array) -> "Polylines":
        """The polylines of `links`, reversed where `is_reversed`."""
        start_indices = self.edges[links]
        sizes = np.diff(self.edges)[links]
        indices = concatenate_ranges(start_indices, sizes)
        reversed_indices = np.repeat(2 * start_indices + sizes - 1, sizes) - indices
        indices = np.where(np.repeat(is_reversed, sizes), reversed_indices, indices)
        return Polylines(self.points[indices], np.append(0, sizes.cumsum()))

    def trim_ends(self, is_trimmed: Array) -> "Polylines":
        """Drop the first and last points marked in `is_trimmed` (n, 2), provided that two points remain."""
        sizes = np.diff(self.edges)
        is_trimmed = is_trimmed & (sizes - is_trimmed.sum(axis=1) >= 2)[:, None]
        sizes = sizes - is_trimmed.sum(axis=1)
        indices = concatenate_ranges(self.edges[:-1] + is_trimmed[:, 0], sizes)
        return Polylines(self.points[indices], np.append(0, sizes.cumsum()))

    def _compute_segments(self, geographic: bool) -> tuple[Array, Array]:
        """The displacement and the link index of each segment of non-zero length."""
        link_indices = np.repeat(np.arange(len(self.edges) - 1), np.diff(self.edges))
        displacements = compute_displacements(self.points[:-1], self.points[1:], geographic)
        is_segment = (link_indices[:-1] == link_indices[1:]) & (displacements != 0)
        return displacements[is_segment], link_indices[1:][is_segment]

    def compute_lengths(self, geographic: bool) -> Array:
        displacements, link_indices = self._compute_segments(geographic)
        return np.bincount(link_indices, np.abs(displacements), len(self.edges) - 1)

    def compute_headings(self, geographic: bool) -> Array:
        """(2, n): the displacements of each link's first and last segment; zero if it has no length."""
        displacements, link_indices = self._compute_segments(geographic)
        links, start_indices, sizes = np.unique(link_indices, return_index=True, return_counts=True)
        headings = np.zeros((2, len(self.edges) - 1), complex)
        headings[0, links] = displacements[start_indices]
        headings[1, links] = displacements[start_indices + sizes - 1]
        return headings


def _parse_linestrings(shapes: Iterable[object], ids: Array) -> tuple[Array, Array]:
    """The points of Shapely lines or their WKT, and the row of each."""
    import pandas as pd

    cells = np.array(pd.Series(list(shapes), dtype=object))
    is_present = ~pd.isna(cells) & (cells != "")
    if not is_present.any():
        return np.empty((0, 2)), np.empty(0, int)
    try:
        import shapely
    except ImportError:
        raise ImportError(f"the links' geometry needs Shapely: {GEO_INSTALL_HINT}") from None
    is_text = is_present & np.array([isinstance(cell, str) for cell in cells])
    cells[is_text] = shapely.from_wkt(cells[is_text], on_invalid="ignore")
    cells[~shapely.is_geometry(cells)] = None
    # GIS programs often save a single line as a MultiLineString.
    is_multipart = shapely.get_type_id(cells) == shapely.GeometryType.MULTILINESTRING
    cells[is_multipart] = shapely.line_merge(cells[is_multipart])
    validation.validate_rows(
        "links",
        is_present & (shapely.get_type_id(cells) != shapely.GeometryType.LINESTRING),
        lambda k: f"the geometry of link {ids[k]} is not one line, such as LINESTRING (0 0, 5 9)",
    )
    points, rows = shapely.get_coordinates(cells, return_index=True)
    return validation.validate_array("geometry", points), rows


def build_link_polylines(ends: Array, shapes: Iterable[object] | None, ids: Array) -> Polylines:
    """Each link's line in its own direction; straight between `ends` (n, 2, 2) if it has no shape."""
    links = np.arange(len(ends))
    if shapes is None:
        return Polylines.from_endpoints(ends)
    points, rows = _parse_linestrings(shapes, ids)
    straight_links = np.setdiff1d(links, rows)
    rows = np.append(rows, np.repeat(straight_links, 2))
    points = np.vstack([points, ends[straight_links].reshape(-1, 2)])[
        np.argsort(rows, kind="stable")
    ]
    lines = Polylines(points, np.append(0, np.bincount(rows).cumsum()))
    forward_error = np.linalg.norm(lines.endpoints - ends, axis=2).sum(axis=1)
    reverse_error = np.linalg.norm(lines.endpoints - ends[:, ::-1], axis=2).sum(axis=1)
    validation.validate_rows(
        "links",
        np.minimum(forward_error, reverse_error)
        > lines.compute_lengths(False) + np.ptp(ends, axis=(0, 1)).max() / 10,
        lambda k: (
            f"the geometry of link {ids[k]} is far from its nodes; give both in the same coordinates"
        ),
    )
    return lines.select_links(links, reverse_error < forward_error)
