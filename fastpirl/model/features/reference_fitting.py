"""The ensemble weights and covariance of a `ReferenceDeviation`, by leave-one-out cross-validation."""

from dataclasses import replace

import numpy as np

from ...core.arrays import Array, replace_negligible_spreads
from ...diagnostics import outliers
from ..policies.shape_basis import ShapeBasis
from .kriging import N_SMOOTHERS
from .reference_deviation import DURATION_GAIN, REST_SPEED_FRACTION, ReferenceDeviation

MAX_VALIDATION_DEMOS = 200
# A candidate's weight is proportional to exp(−SOFTMIN_GAIN × n_demos × (error / min_error − 1)).
SOFTMIN_GAIN = 2.0
# A relative error reduction below SIGNIFICANCE_MARGIN / sqrt(n_demos) is not significant.
SIGNIFICANCE_MARGIN = 0.15
N_PHASE_KNOTS = 3
N_PRECISION_ITERATIONS = 25
# The minimum standard deviation of a position about the reference, as a fraction of its scale.
MIN_RELATIVE_DEVIATION = 1e-3
# The standard deviation that is added along the demos' avoidances, as a fraction of their size, so
# that an obstacle displaces a plan in the same shape.
AVOIDANCE_SPREAD = 0.3


def _select_validation_indices(feature: ReferenceDeviation) -> Array:
    return np.lexsort(np.hstack([feature.thetas[:, :1], feature.endpoints]).T)[
        :: -(-len(feature.endpoints) // MAX_VALIDATION_DEMOS)
    ]


def _compute_held_out_residuals(feature: ReferenceDeviation, shapes: ShapeBasis) -> Array:
    """(n, M, 3, smoothers, D, B): each candidate's θ minus a demo's θ, with that demo excluded."""
    residuals = []
    for k in _select_validation_indices(feature):
        excluded = list(
            feature.exclude_demo(feature.thetas[k], feature.endpoints[k])._excluded_indices
        )
        residuals.append(
            feature.compute_candidate_thetas(
                shapes, feature.endpoints[k], feature.durations[k], excluded
            )
            - feature.free_thetas[k].reshape(feature.arc_length_thetas.shape[1:])
        )
    return np.array(residuals)


def measure_distances(residuals: Array, shapes: ShapeBasis, gains: Array) -> Array:
    """The mean displacement of the path, over a subset of the steps, for θ `residuals` (..., D, B)."""
    basis = shapes.positions[:: -(-len(shapes.positions) // (2 * residuals.shape[-1]))]
    displacements = (residuals * gains[:, None]).reshape(-1, residuals.shape[-1]) @ basis.T
    return np.sqrt((displacements.reshape(*residuals.shape[:-1], -1) ** 2).sum(axis=-2)).mean(
        axis=-1
    )


def _fit_ensemble_weights(
    feature: ReferenceDeviation, shapes: ShapeBasis, gains: Array
) -> tuple[ReferenceDeviation, Array, Array]:
    """`feature` with fitted ensemble weights, and the validation demos' errors and θ residuals."""
    candidate_residuals = _compute_held_out_residuals(feature, shapes)
    indices = _select_validation_indices(feature)
    mean_errors = measure_distances(candidate_residuals, shapes, gains).mean(axis=0) + 1e-9
    weights = np.exp(
        -SOFTMIN_GAIN * len(candidate_residuals) * (mean_errors / mean_errors.min() - 1)
    )
    feature = replace(feature, ensemble_weights=weights / weights.sum())
    thetas = feature.free_thetas[indices].reshape(
        len(indices), *feature.arc_length_thetas.shape[1:]
    )
    residuals = thetas - [
        feature.combine_candidates(shapes, offsets + theta, endpoints)
        for offsets, theta, endpoints in zip(
            candidate_residuals, thetas, feature.endpoints[indices], strict=True
        )
    ]
    return feature, measure_distances(residuals, shapes, gains), residuals


def _fit_structured_precisions(shapes: ShapeBasis, scatters: Array) -> Array:
    """(D, B, B): maximum-likelihood precisions for the scatter matrices `scatters`.

    Each is a sum of squared position, velocity and acceleration, with coefficients that are piecewise
    linear in the phase.
    """
    components = []
    for basis in (shapes.positions, shapes.velocities, shapes.accelerations):
        phases = np.linspace(0, N_PHASE_KNOTS - 1, len(basis))
        components += [
            basis.T * np.maximum(1 - np.abs(phases - k), 0) @ basis for k in range(N_PHASE_KNOTS)
        ]
    flat_components = np.reshape(components, (len(components), -1))
    observed_traces = scatters.reshape(len(scatters), -1) @ flat_components.T
    coefficients = 1 / observed_traces
    for _ in range(N_PRECISION_ITERATIONS):
        covariances = np.linalg.inv((coefficients @ flat_components).reshape(scatters.shape))
        coefficients *= covariances.reshape(len(scatters), -1) @ flat_components.T / observed_traces
    return np.asarray((coefficients @ flat_components).reshape(scatters.shape))


def _fit_whitening_matrices(shapes: ShapeBasis, residuals: Array, scales: Array) -> Array:
    """(D, B, B). The principal modes come from a structured precision, their variances from `residuals`."""
    demo_count = len(residuals)
    position_gram = shapes.positions.T @ shapes.positions / len(shapes.positions)
    scaled = residuals.swapaxes(0, 1) / scales[:, None, None]
    variances = np.maximum(
        (scaled @ position_gram * scaled).sum(axis=2).mean(axis=1), MIN_RELATIVE_DEVIATION**2
    )
    # One pseudo-observation of white-noise acceleration keeps the scatter matrix non-singular.
    prior_scatter = (
        np.eye(len(position_gram)) * (variances / np.trace(position_gram))[:, None, None]
    )
    covariance_factors = np.linalg.inv(
        np.linalg.cholesky(
            _fit_structured_precisions(
                shapes, (scaled.mT @ scaled + prior_scatter) / (demo_count + 1)
            )
        )
    ).mT
    modes = np.linalg.eigh(covariance_factors.mT @ position_gram @ covariance_factors)[1]
    whitening = modes.mT @ np.linalg.inv(covariance_factors)
    sample_variances = ((scaled @ whitening.mT) ** 2).mean(axis=1)
    padded = np.pad(sample_variances, ((0, 0), (1, 1)), "edge")
    mode_variances = (demo_count * sample_variances + padded[:, :-2] + padded[:, 2:]) / (
        demo_count + 2
    )
    mode_variances *= 1 + 2 / demo_count  # A variance from few demos is itself uncertain.
    mode_variances = np.where(
        variances[:, None] > MIN_RELATIVE_DEVIATION**2, np.maximum(mode_variances, 0.05), 1
    )
    return np.asarray(whitening / np.sqrt(mode_variances)[..., None] / scales[:, None, None])


def _compute_distance_ratios(paths: Array, scales: Array) -> Array:
    """The squared distance from each demo's shape to its second nearest, as a ratio to the median.

    With at most five demos it is to the nearest. Unlike the distance to the mean, it does not penalise
    the rarer of two routes around an obstacle.
    """
    line = np.linspace(paths[:, 0], paths[:, -1], paths.shape[1], axis=1)
    points = ((paths - line) / scales)[:, :: paths.shape[1] // 12 + 1].reshape(len(paths), -1)
    neighbours = points[np.lexsort(points.T)[:: -(-len(points) // MAX_VALIDATION_DEMOS)]]
    squared_distances = (
        (points**2).sum(axis=1)[:, None] + (neighbours**2).sum(axis=1) - 2 * points @ neighbours.T
    )
    neighbour_distances = (
        np.sort(squared_distances, axis=1)[:, min(1 + (len(neighbours) > 5), len(neighbours) - 1)]
        + points.shape[1] * 1e-4
    )
    return outliers.compute_median_ratios(neighbour_distances)


def _compute_nugget_factors(paths: Array, gains: Array) -> Array:
    """(n,): the factor, at least 1, on each demo's kriging nugget; its robust weight to the power −½."""
    ratios = _compute_distance_ratios(paths[..., gains > 0], 1 / gains[gains > 0])
    return np.asarray(outliers.compute_robust_weights(ratios, outliers.MEDIAN_THRESHOLD) ** -0.5)


def fit_reference_deviation(
    shapes: ShapeBasis,
    endpoints: Array,
    thetas: Array,
    durations: Array,
    jitters: Array,
    kinds: Array,
    positions: bool,
) -> ReferenceDeviation:
    """`kinds` (D,) is 0 for a coordinate of position, and equal for the columns of one orientation."""
    paths = shapes.compute_paths(endpoints, thetas)
    path_lengths = np.median(np.abs(np.diff(paths, axis=1)).sum(axis=1), axis=0)
    for kind in np.unique(kinds[kinds > 0]):
        path_lengths[kinds == kind] = np.linalg.norm(path_lengths[kinds == kind])
    ranges = np.ptp(paths, axis=(0, 1))
    scales = np.maximum(path_lengths, 1e-3 * ranges) / 3
    scales = replace_negligible_spreads(scales, np.abs(paths).max(axis=(0, 1)))
    is_inlier = ~outliers.compute_outlier_mask(_compute_distance_ratios(paths, scales))
    paths = paths[is_inlier]
    endpoints = endpoints[is_inlier]
    thetas = thetas[is_inlier]
    durations = durations[is_inlier]
    noise = np.minimum(jitters / scales, 1)
    # Orientations, and coordinates that only jitter, get little weight in the distance metric.
    gains = ((kinds == 0) | kinds.all()) / (1 + 100 * noise**2) / scales
    endpoint_spreads = (
        1.5 * np.sqrt(endpoints.reshape(len(endpoints), 2, -1).var(axis=0).mean(axis=0))
        + 0.05 * scales
    )
    metrics = np.pad(np.tile([gains, gains * scales / endpoint_spreads], 2), ((0, 0), (0, 1)))
    speeds = np.linalg.norm(np.diff(paths, axis=1) / scales / (1 + 100 * noise), axis=2)
    end_speed_fractions = np.median(
        speeds[:, [0, -1]] / (speeds.max(axis=1, keepdims=True) + 1e-300), axis=0
    )
    ensemble_weights = np.zeros((2, 3, N_SMOOTHERS))
    arc_length_thetas = shapes.fit_arc_length_fractions(paths, scales, noise)
    is_at_rest = (
        bool(end_speed_fractions[0] < REST_SPEED_FRACTION),
        bool(end_speed_fractions[1] < REST_SPEED_FRACTION),
    )
    nugget_factors = _compute_nugget_factors(paths, gains)
    initial = ReferenceDeviation(
        endpoints,
        thetas,
        durations,
        nugget_factors,
        arc_length_thetas,
        scales,
        noise,
        metrics,
        ensemble_weights,
        np.zeros(0),
        is_at_rest,
        positions,
    )
    feature, errors, residuals = _fit_ensemble_weights(initial, shapes, gains)
    if len(endpoints) > 2 and np.ptp(durations) > 1e-9 * durations.max():
        # A plan's shape depends on its duration only if that predicts the demos better.
        with_duration = replace(
            initial, metric_gains=metrics + DURATION_GAIN * np.eye(metrics.shape[1])[-1]
        )
        alternative = _fit_ensemble_weights(with_duration, shapes, gains)
        if alternative[1].mean() < errors.mean() * (1 - SIGNIFICANCE_MARGIN / np.sqrt(len(errors))):
            feature, errors, residuals = alternative
    return replace(feature, whitening_matrices=_fit_whitening_matrices(shapes, residuals, scales))


def subtract_avoidances(
    feature: ReferenceDeviation, shapes: ShapeBasis, avoidances: Array
) -> ReferenceDeviation:
    """`feature` refitted to its demos' θ minus their `avoidances` (n, P)."""
    paths = shapes.compute_paths(feature.endpoints, feature.thetas - avoidances)
    feature = replace(
        feature,
        avoidances=avoidances,
        outlier_scores=_compute_nugget_factors(paths, feature.gains),
        arc_length_thetas=shapes.fit_arc_length_fractions(
            paths, feature.coordinate_scales, feature.relative_noise
        ),
    )
    feature, _, residuals = _fit_ensemble_weights(feature, shapes, feature.gains)
    covariance_factors = np.linalg.inv(
        _fit_whitening_matrices(shapes, residuals, feature.coordinate_scales)
    )
    by_coordinate = avoidances.reshape(feature.arc_length_thetas.shape).transpose(1, 2, 0)
    factors = np.concatenate(
        [covariance_factors, AVOIDANCE_SPREAD * by_coordinate / np.sqrt(len(avoidances))], axis=2
    )
    inverse_factors = np.linalg.inv(np.linalg.qr(factors.mT, mode="r"))
    return replace(feature, whitening_matrices=np.ascontiguousarray(inverse_factors.mT))
