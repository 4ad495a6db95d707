"""Signed distances to obstacles, from points and from a polyline."""

import math

import numpy as np

from ..backend.jit import kernel, stage
from ..backend.lanes import (
    LANES,
    Lanes,
    fma,
    get_lane_indices,
    keep_alive,
    lane_min,
    maximum,
    minimum,
    select_if_less,
    sqrt,
    zeros,
)
from ..backend.tiles import Tile, view_aligned_tile
from ..core.arrays import Array

MAX_GRID_REFINEMENTS = 8


@stage
def compute_signed_distance(
    table: Array, obstacle: int, points: Tile, step: int, width: int
) -> Lanes:
    """The signed distance to a box dilated by a radius; a sphere is a box of size zero.

    A row of `table` is the radius, then a (centre, half size) pair for each axis.
    """
    squared_distance = zeros(points)
    max_axis_distance = zeros(points) - math.inf
    for i in range(width):
        axis_distance = (
            abs(points[step, i] - table[obstacle, 1 + 2 * i]) - table[obstacle, 2 + 2 * i]
        )
        max_axis_distance = maximum(axis_distance, max_axis_distance)
        axis_distance = maximum(axis_distance, 0)
        squared_distance = fma(axis_distance, axis_distance, squared_distance)
    return sqrt(squared_distance) + minimum(max_axis_distance, 0) - table[obstacle, 0]


@stage
def _compute_segment_lower_bound(
    table: Array, obstacle: int, endpoints: Array, cutoff: float, points: Tile
) -> float:
    """A lower bound on one segment's distance, refined by grid search unless it is at least `cutoff`.

    The distance is convex along the segment, so its minimum is within one spacing of the best point.
    """
    width = endpoints.shape[1]
    low = 0.0
    high = 1.0
    bound = -math.inf
    for _ in range(MAX_GRID_REFINEMENTS):
        spacing = (high - low) / (LANES - 1)
        squared_length = 0.0
        for i in range(width):
            delta = endpoints[1, i] - endpoints[0, i]
            points[0, i] = fma(fma(get_lane_indices(points), spacing, low), delta, endpoints[0, i])
            squared_length += delta * delta
        distances = compute_signed_distance(table, obstacle, points, 0, width)
        min_distance = lane_min(distances)
        bound = min_distance - 0.5 * spacing * math.sqrt(squared_length)
        if bound >= cutoff:
            break
        argmin = low + spacing * lane_min(
            select_if_less(min_distance, distances, LANES, get_lane_indices(points))
        )
        low = max(argmin - spacing, low)
        high = min(argmin + spacing, high)
    return bound


@kernel
def compute_clearance(table: Array, path: Array) -> float:
    """A lower bound on a polyline's signed distance, tight to 1e-10 of a segment's length."""
    memory = np.empty((path.shape[1] + 1) * LANES)
    min_distance = math.inf
    points = view_aligned_tile(memory, 0, path.shape[1])
    for t in range(len(path) - 1):
        for obstacle in range(len(table)):
            min_distance = min(
                min_distance,
                _compute_segment_lower_bound(
                    table, obstacle, path[t : t + 2], min_distance, points
                ),
            )
    keep_alive(memory)
    return min_distance
