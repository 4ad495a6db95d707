"""The default policy and features for recordings."""

from collections.abc import Sequence

import numpy as np

from ..compiler.quadratic import MAX_DENSE_PARAMETERS
from ..core import validation
from ..core.arrays import Array, interpolate_columns, replace_negligible_spreads
from ..demos.demo import Demo
from ..demos.noise_estimation import estimate_noise_variances
from .features.cost_map import CostMap
from .features.effort import Effort
from .features.feature import Feature
from .features.reference_fitting import fit_reference_deviation
from .policies.dmp import DMP
from .policies.dmp_fitting import fit_dmp
from .policies.shape_basis import get_shape_basis

CANDIDATE_BASIS_COUNTS = (15, 22, 30, 45, 68, 100, 150, 225, 340)
STEPS_PER_BASIS = 4
MIN_STEPS = 64
# The residual tolerance: a fraction of a demo's RMS radius, or a multiple of its measurement noise.
MAX_RELATIVE_RESIDUAL = 0.02
MAX_RESIDUAL_TO_NOISE = 2.0
# The peak residual as a multiple of that tolerance, and the n_basis from which the peak is ignored.
MAX_PEAK_RESIDUAL_RATIO = 2.5
MAX_BASES_FOR_PEAK_RESIDUAL = 68
MAX_SELECTION_DEMOS = 30


def get_common_coordinates(demos: Sequence[Demo]) -> tuple[str, ...] | None:
    coordinate_sets = {demo.coordinates for demo in demos if demo.coordinates is not None}
    if len(coordinate_sets) > 1:
        raise ValueError(f"the demos name different coordinates: {sorted(coordinate_sets)}")
    return coordinate_sets.pop() if coordinate_sets else None


def _compute_step_count(n_basis: int) -> int:
    return max(MIN_STEPS, STEPS_PER_BASIS * n_basis)


def _estimate_column_noise(demo: Demo) -> Array:
    """(D,): the variance of each column's white noise."""
    columns = (
        (demo.phases[~np.isnan(values)], values[~np.isnan(values)]) for values in demo.positions.T
    )
    return np.array(
        [
            estimate_noise_variances(np.zeros(len(values), int), phases, values, 1)[0]
            for phases, values in columns
        ]
    )


def compute_coordinate_units(paths: Array, orientation_ids: Array) -> Array:
    """(D,): each coordinate's standard deviation over `paths` (n, T, D).

    The coordinates of one orientation have a common value, the norm of theirs.
    """
    units = (paths - paths[0, 0]).std(axis=(0, 1))
    for orientation_id in np.unique(orientation_ids[orientation_ids > 0]):
        units[orientation_ids == orientation_id] = np.linalg.norm(
            units[orientation_ids == orientation_id]
        )
    return replace_negligible_spreads(units, np.abs(paths).max(axis=(0, 1)))


def _select_basis_count(
    demos: Sequence[Demo], noise_variances: Array, units: Array, n_steps: int | None
) -> int:
    """The smallest candidate `n_basis` whose residuals, divided by `units`, are within tolerance."""
    demo_indices = sorted(range(len(demos)), key=lambda k: demos[k].positions[0].tolist())[
        :: -(-len(demos) // MAX_SELECTION_DEMOS)
    ]
    variances = sum(np.nanvar(demos[k].positions / units, axis=0) for k in demo_indices)
    tolerance = np.maximum(
        MAX_RELATIVE_RESIDUAL**2 * variances,
        MAX_RESIDUAL_TO_NOISE**2 * noise_variances[demo_indices].sum(axis=0) / units**2,
    ).sum()
    max_bases = min(MAX_DENSE_PARAMETERS // len(units), np.inf if n_steps is None else n_steps / 2)
    for n_basis in [n for n in CANDIDATE_BASIS_COUNTS if n <= max_bases] or [
        max(1, int(max_bases))
    ]:
        shape_basis = get_shape_basis(n_steps or _compute_step_count(n_basis), n_basis)
        mean_squared_error = 0.0
        peak_error = 0.0
        for demo in (demos[k] for k in demo_indices):
            points = demo.at(demo.phases) / units
            design = np.column_stack(
                [
                    interpolate_columns(demo.phases, shape_basis.phases, shape_basis.positions),
                    demo.phases,
                    1 - demo.phases,
                ]
            )
            points -= points[0]
            residuals = points - design @ np.linalg.lstsq(design, points)[0]
            mean_squared_error += (residuals**2).sum() / max(len(points) - n_basis - 2, 1)
            peak_error += (residuals**2).sum(axis=1).max()
        # A short movement between long pauses gives a residual that is large only locally.
        if mean_squared_error <= tolerance and (
            peak_error <= MAX_PEAK_RESIDUAL_RATIO**2 * tolerance
            or n_basis >= MAX_BASES_FOR_PEAK_RESIDUAL
        ):
            break
    return n_basis


def build_recording_model(
    demos: Sequence[Demo],
    orientation_ids: Array,
    n_steps: int | None,
    n_basis: int | None,
    positions: bool,
    cost_map: bool,
) -> tuple[DMP, list[Feature]]:
    """A pinned DMP between the first demo's ends, scaled to the RMS radius of all the positions."""
    paths = np.array([demo.at(np.linspace(0, 1, 65)) for demo in demos])
    with np.errstate(over="ignore", invalid="ignore"):
        variances = (paths - paths[0, 0]).var(axis=(0, 1))
        radius = float(np.sqrt(variances[orientation_ids == 0].sum() or variances.sum()))
    if not 1e-100 < radius < 1e100:
        raise ValueError(
            f"the demos span a distance of {radius:g}; expected between 1e-100 and 1e100"
        )
    noise_variances = np.array([_estimate_column_noise(demo) for demo in demos])
    units = compute_coordinate_units(paths, orientation_ids)
    n_steps = None if n_steps is None else validation.validate_integer("n_steps", n_steps)
    n_basis = (
        _select_basis_count(demos, noise_variances, units, n_steps)
        if n_basis is None
        else validation.validate_integer("n_basis", n_basis)
    )
    median_duration = float(
        np.median([demo.duration for demo in demos if demo.duration is not None] or [1.0])
    )
    dmp = DMP(
        *demos[0].positions[[0, -1]],
        duration=median_duration,
        n_steps=n_steps or _compute_step_count(n_basis),
        n_basis=n_basis,
        pinned=True,
        scale=radius,
    )
    if cost_map:
        if positions:
            raise ValueError(
                "positions=True and cost_map=True exclude each other: a cost map has no reference path"
            )
        return dmp, [
            *(Effort(of, unitless=True) for of in ("velocity", "acceleration")),
            CostMap.from_demos(demos, radius),
        ]
    starts, goals, thetas = map(
        np.array, zip(*(fit_dmp(dmp, d.phases, d.positions, d.goal) for d in demos), strict=True)
    )
    durations = np.array([demo.duration or median_duration for demo in demos])
    shape_basis = get_shape_basis(dmp.n_steps, n_basis)
    endpoints = np.hstack([starts, goals])
    noise_stds = np.sqrt(np.median(noise_variances, axis=0))
    return dmp, [
        fit_reference_deviation(
            shape_basis, endpoints, thetas, durations, noise_stds, orientation_ids, bool(positions)
        )
    ]
