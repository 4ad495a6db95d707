"""The default feature of recordings: deviation from a reference path predicted from the demos."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...compiler.builder import ModelBuilder
from ...core.arrays import Array, matvec
from ..policies.policy import Policy
from ..policies.shape_basis import ShapeBasis, get_shape_basis
from .demo_based_feature import DemoBasedFeature
from .kriging import compute_smoothing_weights

# The distance in the regression metric per unit of log duration.
DURATION_GAIN = 3.0
# An endpoint is at rest below this fraction of the peak speed.
REST_SPEED_FRACTION = 0.15
MAX_RESUME_PHASE = 0.95
MAX_MATCHED_DEMOS = 200


@dataclass(frozen=True, eq=False)
class ReferenceDeviation(DemoBasedFeature):
    """Half the squared Mahalanobis distance from a reference path.

    The reference is a weighted average of the demos, each deformed to the DMP's endpoints. It is an
    ensemble over several endpoint metrics, deformation modes and smoothers.

    Parameters
    ----------
    endpoints : (n, 2 D), thetas : (n, P), durations : (n,)
    outlier_scores : (n,)
        The distance of each demo's shape from its neighbours', divided by the median, and at least 1.
        A demo's weight is reduced by this factor.
    arc_length_thetas : (n, D, B)
        From `ShapeBasis.fit_arc_length_fractions`.
    coordinate_scales, relative_noise : (D,)
        Each coordinate's typical displacement, and its measurement noise as a fraction of that.
    metric_gains : (M, 2 D + 1)
        Gains on the start, the goal and the log of the duration.
    ensemble_weights : (M, 3, smoothers)
        Axis 1 is the deformation mode: an endpoint shift decays with the normalised arc length,
        with the phase, or with the phase cubed.
    whitening_matrices : (D, B, B)
        They whiten a coordinate's deviation in θ.
    is_at_rest
        Whether the movement starts, and ends, at rest.
    has_position_term
        Add the mean squared distance from the reference, in `coordinate_scales`, as a second feature.
    avoidances : (n, P), optional
        The part of `thetas` that avoids obstacles, and is left out of the reference.
    """

    endpoints: Array
    thetas: Array
    durations: Array
    outlier_scores: Array
    arc_length_thetas: Array
    coordinate_scales: Array
    relative_noise: Array
    metric_gains: Array
    ensemble_weights: Array
    whitening_matrices: Array
    is_at_rest: tuple[bool, bool]
    has_position_term: bool = False
    avoidances: Array | None = None
    is_calibrated = True

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("deviation", "position_deviation")[: 1 + self.has_position_term]

    @property
    def gains(self) -> Array:
        """(D,): the factors that make distances in the coordinates comparable."""
        return self.metric_gains[0, : len(self.coordinate_scales)]

    @cached_property
    def free_thetas(self) -> Array:
        """(n, P): `thetas` minus the obstacle avoidances."""
        return self.thetas if self.avoidances is None else self.thetas - self.avoidances

    @cached_property
    def _regression_inputs(self) -> tuple[Array, Array]:
        """The demos' points in each metric (M, n, 2 D + 1), and the endpoints' ranges (2 D,)."""
        inputs = np.column_stack([self.endpoints - self.endpoints[0], np.log(self.durations)])
        return inputs * self.metric_gains[:, None], np.ptp(self.endpoints, axis=0)

    def exclude_demo(self, theta: Array, ends: Array) -> ReferenceDeviation:
        feature = super().exclude_demo(theta, ends)
        feature._set_fields(
            _regression_inputs=self._regression_inputs, free_thetas=self.free_thetas
        )
        return feature

    def get_min_temperature(self, weights: Array) -> float:
        """The deviation's weight, so that samples have the covariance of `whitening_matrices`.

        Smooth demos do not vary in most directions, which inflates the learned weight.
        """
        return float(weights[0])

    def _find_neighbours(
        self, ends: Array, duration: float, excluded_indices: list[int]
    ) -> list[tuple[Array, Array]]:
        """The `compute_smoothing_weights` in each metric."""
        duration = np.clip(duration, self.durations.min(), self.durations.max())
        target = np.append(ends - self.endpoints[0], np.log(duration))
        return [
            compute_smoothing_weights(
                inputs, self.outlier_scores, target * metric, excluded_indices
            )
            for metric, inputs in zip(self.metric_gains, self._regression_inputs[0], strict=True)
        ]

    def compute_demo_weights(self, ends: Array, duration: float) -> Array:
        """(n,): each demo's weight in the reference between `ends`."""
        total = np.zeros(len(self.endpoints))
        neighbours = self._find_neighbours(ends, duration, list(self._excluded_indices))
        for metric_weights, (indices, weights) in zip(
            self.ensemble_weights, neighbours, strict=True
        ):
            total[indices] += metric_weights.sum(axis=0) @ weights
        return total

    def compute_reference(self, shape_basis: ShapeBasis, ends: Array, duration: float) -> Array:
        """(D, B): the θ of the reference between `ends`."""
        candidates = self.compute_candidate_thetas(
            shape_basis, ends, duration, list(self._excluded_indices)
        )
        return self.combine_candidates(shape_basis, candidates, ends)

    def compute_candidate_thetas(
        self, shape_basis: ShapeBasis, ends: Array, duration: float, excluded_indices: list[int]
    ) -> Array:
        """(M, 3, smoothers, D, B): the θ of each average in the ensemble."""
        endpoint_ranges = self._regression_inputs[1]
        candidates = np.empty((*self.ensemble_weights.shape, *self.arc_length_thetas.shape[1:]))
        neighbours = self._find_neighbours(ends, duration, excluded_indices)
        for metric_candidates, (neighbour_indices, weights) in zip(
            candidates, neighbours, strict=True
        ):
            shifts = (ends - self.endpoints[neighbour_indices]).reshape(
                len(neighbour_indices), 2, -1, 1
            )
            # Beyond the range of the demos' endpoints, only deformation by arc length avoids overshoot.
            clipped_shifts = np.clip(
                shifts, -endpoint_ranges.reshape(2, -1, 1), endpoint_ranges.reshape(2, -1, 1)
            )
            by_arc_length = (
                self.free_thetas[neighbour_indices].reshape(-1, *metric_candidates.shape[2:])
                + (shifts[:, 1] - shifts[:, 0]) * self.arc_length_thetas[neighbour_indices]
            )
            by_phase = (
                by_arc_length
                - (clipped_shifts[:, 1] - clipped_shifts[:, 0])
                * self.arc_length_thetas[neighbour_indices]
            )
            by_cubic_phase = by_phase + (
                clipped_shifts * shape_basis.endpoint_decay_thetas[:, None]
            ).sum(axis=1)
            metric_candidates[:] = (
                weights
                @ np.reshape(
                    [by_arc_length, by_phase, by_cubic_phase], (3, len(neighbour_indices), -1)
                )
            ).reshape(metric_candidates.shape)
        return candidates

    def combine_candidates(self, shape_basis: ShapeBasis, candidates: Array, ends: Array) -> Array:
        """(D, B): the reference's θ."""
        thetas = np.tensordot(self.ensemble_weights, candidates, 3)
        start, goal = ends.reshape(2, -1)
        return (
            shape_basis.enforce_zero_end_velocity(thetas, goal - start, self.is_at_rest)
            if any(self.is_at_rest)
            else thetas
        )

    def estimate_duration(self, start: Array, goal: Array) -> float:
        """The geometric mean of the demos' durations, under the reference's weights."""
        if np.ptp(self.durations) == 0:
            return float(self.durations[0])
        target = np.append(start, goal) - self.endpoints[0]
        total = 0.0
        for metric, inputs, metric_weights in zip(
            self.metric_gains, self._regression_inputs[0], self.ensemble_weights, strict=True
        ):
            neighbour_indices, weights = compute_smoothing_weights(
                inputs[:, :-1], self.outlier_scores, target * metric[:-1], []
            )
            total += (
                metric_weights.sum(axis=0) @ weights @ np.log(self.durations[neighbour_indices])
            )
        return float(np.clip(np.exp(total), self.durations.min(), self.durations.max()))

    def trim_to_matching_phase(self, dmp: Policy, velocity: Array) -> ReferenceDeviation:
        """Trim the demos to the phase at which one best matches `dmp.start` and `velocity`."""
        shape_basis = get_shape_basis(dmp.n_steps, dmp.n_bases)
        n_coordinates = len(dmp.start)
        goal_distances = (
            ((self.endpoints[:, n_coordinates:] - dmp.goal) / self.coordinate_scales) ** 2
        ).sum(axis=1)
        neighbour_indices = np.argsort(goal_distances, kind="stable")[:MAX_MATCHED_DEMOS]
        paths = shape_basis.compute_paths(
            self.endpoints[neighbour_indices], self.thetas[neighbour_indices]
        )
        durations = self.durations[neighbour_indices]
        velocities = (
            np.diff(paths, axis=1)
            * (dmp.n_steps / durations[:, None, None])
            / self.coordinate_scales
        )
        peak_speeds = np.linalg.norm(velocities, axis=2).max(axis=1)[:, None, None] + 1e-300
        state_distances = ((paths[:, :-1] - dmp.start) / self.coordinate_scales) ** 2 + (
            (velocities - velocity / self.coordinate_scales) / (4 * peak_speeds)
        ) ** 2
        step = int(
            state_distances.sum(axis=2).min(axis=0)[: int(MAX_RESUME_PHASE * dmp.n_steps)].argmin()
        )
        if step == 0:
            return replace(self, is_at_rest=(False, self.is_at_rest[1]))
        paths = shape_basis.compute_paths(
            self.endpoints[neighbour_indices], self.free_thetas[neighbour_indices]
        )
        fractional_steps = np.linspace(step, dmp.n_steps, dmp.n_steps + 1)
        lower_steps = np.minimum(fractional_steps.astype(int), dmp.n_steps - 1)
        remaining_paths = paths[:, lower_steps] + (fractional_steps - lower_steps)[:, None] * (
            paths[:, lower_steps + 1] - paths[:, lower_steps]
        )
        return replace(
            self,
            endpoints=np.hstack([remaining_paths[:, 0], remaining_paths[:, -1]]),
            thetas=shape_basis.fit_thetas(remaining_paths).reshape(len(neighbour_indices), -1),
            durations=durations * (1 - step / dmp.n_steps),
            outlier_scores=self.outlier_scores[neighbour_indices],
            arc_length_thetas=shape_basis.fit_arc_length_fractions(
                remaining_paths, self.coordinate_scales, self.relative_noise
            ),
            is_at_rest=(False, self.is_at_rest[1]),
            avoidances=None,
        )

    def add_terms(self, builder: ModelBuilder, column: int) -> None:
        dmp = self.get_pinned_dmp(builder)
        shape_basis = get_shape_basis(dmp.n_steps, dmp.n_basis)
        ends = np.append(dmp.start, dmp.goal)
        reference = self.compute_reference(shape_basis, ends, dmp.duration)
        factors = [self.whitening_matrices / np.sqrt(2)]
        if self.has_position_term:
            factors.append(
                np.linalg.qr(shape_basis.positions / np.sqrt(dmp.n_steps)).R
                / self.coordinate_scales[:, None, None]
            )
        for offset, factor in enumerate(factors):
            builder.add_parameter_cost(column + offset, factor, matvec(factor, reference))
