"""Orientation columns, whose representation is not unique: q and −q, or angles that differ by 2π."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from .demo import Demo
from .dropouts import mask_dropouts, trim_incomplete_rows

TWO_PI = 2 * np.pi
# The maximum deviation of a quaternion's norm from 1.
NORM_TOLERANCE = 0.05
# An angle of larger magnitude, in radians, is treated as a missing value.
MAX_ANGLE = 5000.0
QUATERNION_COLUMN_PATTERN = re.compile(
    r"(.*(?:(?<![a-z])q|quat|rot|orient).*?)([wxyz0-3])(\W.*)?", re.IGNORECASE
)


class OrientationTransform(NamedTuple):
    """The map between representations: user values = `signs` × model values + `angle_offsets`."""

    signs: Array
    angle_offsets: Array

    def to_model(self, values: Array) -> Array:
        return np.asarray((values - self.angle_offsets) * self.signs)

    def to_user(self, values: Array) -> Array:
        return np.asarray(values * self.signs + self.angle_offsets)


@dataclass(frozen=True, eq=False)
class Orientations(validation.Frozen):
    """The columns of each quaternion (k, 4) and of the angles, and the aligned demos' endpoints (n, 2, D)."""

    quaternion_columns: Array
    angle_columns: Array
    endpoints: Array

    @property
    def orientation_ids(self) -> Array:
        """(D,): 0 for a position coordinate, otherwise the one-based index of its orientation."""
        ids = np.zeros(self.endpoints.shape[2], int)
        for orientation_id, columns in enumerate(
            [*self.quaternion_columns, *self.angle_columns], 1
        ):
            ids[columns] = orientation_id
        return ids

    def normalize_quaternions(self, points: Array) -> Array:
        points = np.array(points)
        for columns in self.quaternion_columns:
            points[..., columns] /= np.linalg.norm(points[..., columns], axis=-1, keepdims=True)
        return points

    def validate_point(self, name: str, point: ArrayLike) -> Array:
        point = validation.validate_array(name, point, self.endpoints.shape[2])
        if (
            np.abs(np.linalg.norm(point[self.quaternion_columns], axis=1) - 1) > NORM_TOLERANCE
        ).any():
            raise ValueError(
                f"{name} must have a unit quaternion in the columns {self.quaternion_columns.tolist()}"
            )
        return self.normalize_quaternions(point)

    def find_nearest_equivalent(self, points: Array, references: Array) -> Array:
        """Return the representation of the orientations in `points` that is nearest to `references`."""
        points = np.array(
            np.broadcast_to(points, np.broadcast_shapes(points.shape, references.shape))
        )
        for columns in self.quaternion_columns:
            points[..., columns] *= np.where(
                (points[..., columns] * references[..., columns]).sum(axis=-1, keepdims=True) < 0,
                -1,
                1,
            )
        points[..., self.angle_columns] += TWO_PI * np.round(
            (references - points)[..., self.angle_columns] / TWO_PI
        )
        return points

    def align_endpoints(self, start: Array, goal: Array) -> tuple[OrientationTransform, Array]:
        """Return the transform that aligns `start` with the most similar demo, and `goal` in model values.

        The goal's representation follows that demo's direction of rotation.
        """
        starts = self.find_nearest_equivalent(start, self.endpoints[:, 0])
        demo_goals = self.endpoints[:, 1].copy()
        demo_goals[:, self.angle_columns] += (starts - self.endpoints[:, 0])[:, self.angle_columns]
        goals = self.find_nearest_equivalent(goal, demo_goals)
        is_orientation = self.orientation_ids > 0
        nearest = (
            ((starts - self.endpoints[:, 0]) ** 2 + (goals - self.endpoints[:, 1]) ** 2)[
                :, is_orientation
            ]
            .sum(axis=1)
            .argmin()
        )
        signs = np.ones(len(start))
        angle_offsets = np.zeros(len(start))
        for columns in self.quaternion_columns:
            signs[columns] = np.sign(starts[nearest, columns] @ start[columns])
        angle_offsets[self.angle_columns] = (start - starts[nearest])[self.angle_columns]
        return OrientationTransform(signs, angle_offsets), goals[nearest]

    def unwrap_demo(self, demo: Demo) -> tuple[Demo, int]:
        """Return `demo` without sign flips or 2π jumps, and the number of rows with invalid orientations."""
        positions = np.array(demo.positions)
        norms = np.linalg.norm(positions[:, self.quaternion_columns], axis=2)
        is_invalid = (np.abs(norms - 1) > NORM_TOLERANCE).any(axis=1) | (
            np.abs(positions[:, self.angle_columns]) > MAX_ANGLE
        ).any(axis=1)
        positions[is_invalid] = np.nan
        positions = self.normalize_quaternions(positions)
        for columns in self.quaternion_columns:
            rows = np.ix_(~np.isnan(positions[:, columns[0]]), columns)
            flips = np.where((positions[rows][1:] * positions[rows][:-1]).sum(axis=1) < 0, -1, 1)
            positions[rows] *= np.cumprod(np.append(1, flips))[: len(positions[rows]), None]
        for column in self.angle_columns:
            angles = positions[is_observed := ~np.isnan(positions[:, column]), column]
            if np.abs(np.diff(angles)).max(initial=0) > 180:
                raise ValueError(
                    f"demo {demo.name}'s column {column} seems to be in degrees; "
                    "angles must be in radians"
                )
            positions[is_observed, column] = np.unwrap(angles)
        return replace(demo, positions=positions), int(is_invalid.sum())


def preprocess_demo(
    demo: Demo, orientations: Orientations | None, is_pinned: bool
) -> tuple[Demo, int]:
    """Return `demo` with orientations unwrapped and dropouts masked, and the number of dropout rows."""
    n_invalid = 0
    if orientations is not None:
        demo, n_invalid = orientations.unwrap_demo(demo)
    demo, n_dropouts = mask_dropouts(demo)
    demo = trim_incomplete_rows(demo) if is_pinned else demo
    if orientations is not None and len(orientations.endpoints):
        positions = orientations.align_endpoints(demo.positions[0], demo.positions[-1])[0].to_model(
            demo.positions
        )
        goal = (
            None
            if demo.goal is None
            else orientations.find_nearest_equivalent(demo.goal, positions[-1])
        )
        demo = replace(demo, positions=positions, goal=goal)
    return demo, n_invalid + n_dropouts


def _has_unit_norm(values: Array) -> bool:
    return bool(np.nanmedian(np.abs(np.linalg.norm(values, axis=1) - 1)) < NORM_TOLERANCE / 5)


def _detect_quaternion_columns(
    points: Array, names: Sequence[str], excluded_columns: set[int]
) -> list[list[int]]:
    """Find groups of four unit-norm columns that are not in `excluded_columns`.

    They are either named as a quaternion, or adjacent with squares that vary but sum to 1.
    """
    columns_by_name: dict[tuple[str, str], list[int]] = {}
    for column, name in enumerate(names):
        if (match := QUATERNION_COLUMN_PATTERN.fullmatch(name)) and column not in excluded_columns:
            columns_by_name.setdefault((match[1].lower(), match[3]), []).append(column)
    quaternions = [
        columns
        for columns in columns_by_name.values()
        if len(columns) == 4 and _has_unit_norm(points[:, columns])
    ]
    for first in range(points.shape[1] - 4, -1, -1):
        columns = list(range(first, first + 4))
        if excluded_columns.union(*quaternions).isdisjoint(columns) and _has_unit_norm(
            points[:, columns]
        ):
            squares = np.column_stack(
                [points[:, columns] ** 2, (points[:, columns] ** 2).sum(axis=1)]
            )
            quantile_ranges = np.ptp(np.nanquantile(squares, [0.1, 0.9], axis=0), axis=0)
            if quantile_ranges[-1] < 0.1 * quantile_ranges[:-1].sum() or (
                quantile_ranges[-1] < 1e-5 and np.nanmin(np.nanmedian(squares, axis=0)) > 1e-3
            ):
                quaternions.append(columns)
    return quaternions


def _resolve_column_indices(
    option: str, value: ArrayLike, names: Sequence[str], width: int
) -> Array:
    casefolded_names = [name.casefold() for name in names]
    items = np.ravel(np.array(value, object)).tolist()
    if unknown := [
        item for item in items if isinstance(item, str) and item.casefold() not in casefolded_names
    ]:
        raise ValueError(
            f"{option} names {unknown[0]!r}, but the demos' columns are {', '.join(names) or 'unnamed'}"
        )
    indices = [
        casefolded_names.index(item.casefold()) if isinstance(item, str) else item for item in items
    ]
    return validation.validate_indices(option, indices, width) if indices else np.zeros(0, int)


def find_orientations(
    demos: Sequence[Demo],
    names: Sequence[str],
    quaternion: ArrayLike | None,
    angles: ArrayLike | None,
) -> Orientations | None:
    """Build `Orientations` from the user's options; `quaternion=None` detects quaternion columns."""
    points = np.concatenate([demo.positions[:: len(demo.positions) // 200 + 1] for demo in demos])
    angles = _resolve_column_indices(
        "angles", [] if angles is None else angles, names, width := points.shape[1]
    )
    if quaternion is None:
        quaternion = _detect_quaternion_columns(points, names, set(angles.tolist()))
    columns = _resolve_column_indices("quaternion", quaternion, names, width)
    if len(columns) % 4 or len({*columns, *angles}) < len(columns) + len(angles):
        raise ValueError(
            "quaternion must name four columns for each quaternion, and no column may be named twice; "
            f"got quaternion={columns.tolist()} and angles={angles.tolist()}"
        )
    if not len(columns) + len(angles):
        return None
    orientations = Orientations(columns.reshape(-1, 4), angles, np.zeros((0, 2, width)))
    if not all(
        _has_unit_norm(points[:, components]) for components in orientations.quaternion_columns
    ):
        raise ValueError(f"the columns {columns.tolist()} hold no quaternion: their norm is not 1")
    paths = np.array(
        [preprocess_demo(demo, orientations, True)[0].at(np.linspace(0, 1, 17)) for demo in demos]
    )
    for components in orientations.quaternion_columns:
        rows = paths[..., components].reshape(len(paths), -1)
        axis = np.linalg.eigh(rows.T @ rows)[1][:, -1]
        paths[..., components] *= np.where(rows @ axis * axis[np.abs(axis).argmax()] < 0, -1, 1)[
            :, None, None
        ]
    mean_angles = paths[..., angles].mean(axis=1)
    circular_means = np.angle(np.exp(1j * mean_angles).sum(axis=0))
    paths[..., angles] += TWO_PI * np.round((circular_means - mean_angles) / TWO_PI)[:, None]
    return replace(orientations, endpoints=paths[:, [0, -1]])
