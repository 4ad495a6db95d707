"""Boxes and spheres, as one feature and as a collision check."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...backend.elementary_functions import LOG2_E
from ...backend.jit import linked_stage, stage
from ...backend.lanes import Lanes, add_exp2, maximum, minimum
from ...compiler.builder import ModelBuilder
from ...compiler.terms import CostTerm
from ...core import validation
from ...core.arrays import Array, interpolate_columns
from ...kernels.clearance import compute_clearance, compute_signed_distance
from ...kernels.workspace import Workspace, accumulate_cost
from ..policies.policy import Policy
from .feature import Feature

# The rounding error allowed in a time, as a fraction of the time step. Subtracting a start time from a
# Unix clock leaves an error of about a microsecond, which the size of the result does not show.
CLOCK_TOLERANCE = 1e-3


class ObstacleData(NamedTuple):
    column: int
    table: Array  # in the layout of `compute_signed_distance`
    # (n, N, 2 D + 1) for moving obstacles: at each step, the centre, its displacement, and 1 if present.
    tracks: Array
    inverse_margin: float
    gain: float


@stage
def _compute_proximity_cost(params: ObstacleData, distance: Lanes) -> Lanes:
    depth = distance * -params.inverse_margin
    return add_exp2(maximum(depth, 0), minimum(depth, 0) * LOG2_E) * params.gain


@linked_stage
def add_static_obstacle_costs(params: ObstacleData, work: Workspace, first: int, last: int) -> None:
    for k in range(len(params.table)):
        for t in range(first, min(last, work.n_steps)):
            distance = compute_signed_distance(
                params.table, k, work.trace, t, params.table.shape[1] // 2
            )
            accumulate_cost(work, t, params.column, _compute_proximity_cost(params, distance))


@linked_stage
def add_moving_obstacle_costs(params: ObstacleData, work: Workspace, first: int, last: int) -> None:
    n_coordinates = params.table.shape[1] // 2
    for k in range(len(params.table)):
        for t in range(first, min(last, work.n_steps)):
            if params.tracks[k, t, 2 * n_coordinates]:
                for i in range(n_coordinates):
                    centre = (
                        params.tracks[k, t, i]
                        + work.offset * params.tracks[k, t, n_coordinates + i]
                    )
                    work.scratch[i] = work.trace[t, i] - centre
                accumulate_cost(
                    work,
                    t,
                    params.column,
                    _compute_proximity_cost(
                        params,
                        compute_signed_distance(params.table, k, work.scratch, 0, n_coordinates),
                    ),
                )


@dataclass(frozen=True, eq=False)
class Obstacles(Feature):
    """Boxes and spheres, as one feature and as a collision check.

    The feature is the time mean of exp(−z) outside and 1 − z inside, summed over the obstacles,
    where z is the signed distance divided by `margin`.

    Parameters
    ----------
    centres : (n, D) or (T, n, D)
        The second form moves in straight lines between `times`. NaN marks an obstacle as absent.
    sizes : (n, D), optional
        Full sizes of axis-aligned boxes.
    radii : float or (n,), optional
        Radii of spheres. With a size too, the box is grown by the radius. Give at least one.
    times : (T,), optional
        Increasing, on the demos' clock; for `solve`, from the path's start. Outside this range,
        all obstacles are absent.
    margin : float, optional
        By default a twentieth of the DMP's scale. A System needs one.
    coordinates : list of D str, optional
        Names of the axes, to match them to a problem's.
    names : str or list of one str, default "obstacles"

    Examples
    --------
    >>> import fastpirl as fp
    >>> post = fp.Obstacles([[0.5, 0.45]], radii=0.1)
    >>> round(post.clearance([[0, 0], [1, 0]]), 6)
    0.35
    >>> best = fp.solve(fp.Problem(fp.DMP([0, 0], [1, 1]), post), [100])
    >>> post.clearance(best.path) > 0
    True
    """

    centres: Array
    _: KW_ONLY
    sizes: Array = None  # type: ignore[assignment]
    radii: Array = None  # type: ignore[assignment]
    times: Array | None = None
    margin: float | None = None
    coordinates: tuple[str, ...] | None = None
    names: tuple[str, ...] = ("obstacles",)
    is_nonnegative = True

    def __post_init__(self) -> None:
        centres = validation.validate_array(
            "centres", self.centres, finite=self.times is None or None
        )
        if centres.ndim != 2 + (self.times is not None) or not centres.shape[-1]:
            raise ValueError(
                f"centres must have shape (n, D), or (T, n, D) with times, not {centres.shape}"
            )
        if self.times is not None:
            self._set_fields(
                times=validation.validate_timestamps(
                    "the obstacles' times", self.times, len(centres)
                )
            )
            if len(centres) < 2 or np.isinf(centres).any():
                raise ValueError(
                    "moving obstacles need two or more times, and centres that are finite or NaN; "
                    f"got {len(centres)} times and {np.isinf(centres).sum()} infinite values"
                )
        n_obstacles, n_coordinates = centres.shape[-2:]
        if self.sizes is None and self.radii is None:
            raise ValueError("obstacles need sizes (boxes) or radii (spheres)")
        sizes = np.zeros((n_obstacles, n_coordinates)) if self.sizes is None else self.sizes
        self._set_fields(
            centres=centres,
            sizes=validation.validate_array("sizes", sizes, n_obstacles, n_coordinates),
            radii=validation.validate_broadcast(
                "radii", 0 if self.radii is None else self.radii, n_obstacles
            ),
            names=validation.validate_labels("names", self.names, 1, "obstacles"),
        )
        if (is_negative := (self.sizes < 0).any(axis=1) | (self.radii < 0)).any():
            raise ValueError(f"obstacle {is_negative.argmax()} has a negative size or radius")
        if self.margin is not None:
            validation.validate_positive("margin", self.margin)
        if self.coordinates is not None:
            self._set_fields(
                coordinates=validation.validate_labels(
                    "coordinates", self.coordinates, n_coordinates, ""
                )
            )

    def reorder_coordinates(self, coordinates: Sequence[str] | None) -> Obstacles:
        """These obstacles with their axes in the order of `coordinates`, if both sides name them."""
        if self.coordinates is None or coordinates is None:
            return self
        source_names, target_names = (
            [n.casefold() for n in names] for names in (self.coordinates, coordinates)
        )
        if sorted(source_names) != sorted(target_names):
            raise ValueError(
                f"the obstacles have the coordinates {', '.join(self.coordinates)}, "
                f"but the demos have {', '.join(coordinates)}"
            )
        order = [source_names.index(name) for name in target_names]
        return replace(
            self,
            centres=self.centres[..., order],
            sizes=self.sizes[:, order],
            coordinates=tuple(coordinates),
        )

    @property
    def n_coordinates(self) -> int:
        """D, the number of coordinates."""
        return self.centres.shape[-1]

    def interpolate_centres(self, times: ArrayLike) -> Array:
        """The centres (T, n, D) at `times` (T,); NaN where an obstacle is absent."""
        times = np.asarray(times, float)
        if self.times is None:
            return np.tile(self.centres, (len(times), 1, 1))
        segments = np.clip(np.searchsorted(self.times, times) - 1, 0, len(self.times) - 2)
        start_times = self.times[segments]
        durations = self.times[segments + 1] - start_times
        fractions = ((times - start_times) / durations)[:, None, None]
        before = self.centres[segments]
        after = self.centres[segments + 1]
        centres = np.where(
            (fractions > 0) & (fractions < 1), before + fractions * (after - before), np.nan
        )
        # A time that misses an obstacle's first or last point by rounding alone is snapped to it.
        mean_step = np.ptp(times) / (len(times) - 1) if len(times) > 1 else 0.0
        tolerances = np.maximum(
            CLOCK_TOLERANCE * np.minimum(durations, mean_step), 4 * np.spacing(np.abs(times))
        )
        for endpoint, fraction in ((before, 0), (after, 1)):
            is_near = np.abs(fractions - fraction) <= (tolerances / durations)[:, None, None]
            centres = np.where(is_near & np.isnan(centres), endpoint, centres)
        return centres

    def sample_tracks(self, times: Array, origin: Array | float) -> Array:
        """(n, T − 1, 2 D + 1): `ObstacleData.tracks` for the steps between `times` (T,)."""
        centres = (self.interpolate_centres(times) - origin).swapaxes(0, 1)
        changes = np.diff(centres, axis=1)
        return np.dstack([centres[:, :-1], changes, np.isfinite(changes).all(axis=2)])

    def restrict_to_interval(self, start_time: float, duration: float) -> Obstacles:
        """Return the obstacles present for `duration` from `start_time`, with times relative to it."""
        if self.times is None:
            return self
        first, last = np.searchsorted(self.times, [start_time, start_time + duration])
        rows = slice(min(max(first - 1, 0), len(self.times) - 2), max(last + 1, 2))
        is_present = np.isfinite(self.centres[rows]).all(axis=2).any(axis=0)
        changes: dict[str, Any] = {
            "centres": self.centres[rows][:, is_present],
            "sizes": self.sizes[is_present],
            "radii": self.radii[is_present],
        }
        return replace(self, times=self.times[rows] - start_time, **changes)

    def is_outside_interval(self, start_time: float, duration: float) -> bool:
        """Whether `times` is given and does not overlap the interval of `duration` from `start_time`."""
        return self.times is not None and not self.times[0] - duration < start_time < self.times[-1]

    def _build_geometry_table(self, centres: Array) -> Array:
        shapes = np.stack([centres, self.sizes / 2], axis=2).reshape(
            len(centres), 2 * self.n_coordinates
        )
        return np.column_stack([self.radii, shapes])

    def build_kernel_data(self, builder: ModelBuilder, column: int) -> ObstacleData:
        """Build the geometry, tracks and gains that the kernels read to compute `column`."""
        policy = builder.policy
        margin = self.margin or (None if policy.scale is None else policy.scale / 20)
        if margin is None:
            raise ValueError(
                "give Obstacles a margin: its default needs a DMP's scale, and a System has none"
            )
        if self.times is None:
            table = self._build_geometry_table(
                builder.to_kernel_frame("the obstacles", self.centres)
            )
            tracks = np.zeros((0, 0, 0))
        else:
            origin = -builder.to_kernel_frame("the obstacles", np.zeros(self.n_coordinates))
            tracks = self.sample_tracks(policy.times, origin)
            table = self._build_geometry_table(0 * self.sizes)
        return ObstacleData(column, table, tracks, 1 / margin, 1 / policy.n_steps)

    def add_terms(self, builder: ModelBuilder, column: int) -> None:
        """Add the obstacle proximity cost to `column` of `builder`."""
        data = self.build_kernel_data(builder, column)
        builder.add_term(
            CostTerm(
                add_static_obstacle_costs if self.times is None else add_moving_obstacle_costs,
                data,
                [column],
                builder.policy.n_steps * len(self.radii) * (0.6 + 0.1 * self.n_coordinates),
                is_positional=True,
                max_sample_spacing=3 / data.inverse_margin,
                width=self.n_coordinates,
                owner=self,
                n_scratch_rows=self.n_coordinates,
            )
        )

    def compute_peak_values(self, policy: Policy) -> Array:
        """(1,): the feature's value, 1, on a path that stays on an obstacle's surface."""
        return np.ones(1)

    def clearance(self, path: ArrayLike, times: ArrayLike | None = None) -> float:
        """The minimum signed distance from the polyline `path` (T, D); negative if it collides.

        Moving obstacles need the path's `times` (T,), on their own clock.
        """
        path = validation.validate_array("path", path, "T", self.n_coordinates)
        if self.times is None:
            return float(
                compute_clearance(
                    self._build_geometry_table(self.centres - path[0]),
                    np.vstack([path, path[-1]]) - path[0],
                )
            )
        if times is None:
            raise ValueError("these obstacles move, so pass the path's times too")
        times = validation.validate_timestamps("times", times, len(path))
        table = self._build_geometry_table(0 * self.sizes)
        min_clearance = np.inf
        breakpoints = np.union1d(
            times, self.times[(self.times > times[0]) & (self.times < times[-1])]
        )
        relative_paths = interpolate_columns(breakpoints, times, path)[
            :, None
        ] - self.interpolate_centres(breakpoints)
        for k, relative_path in enumerate(relative_paths.swapaxes(0, 1)):
            rows = np.flatnonzero(np.isfinite(relative_path).all(axis=1))
            for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(rows) else ():
                min_clearance = min(
                    min_clearance,
                    compute_clearance(table[k : k + 1], relative_path[np.append(run, run[-1])]),
                )
        return float(min_clearance)
