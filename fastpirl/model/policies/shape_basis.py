"""Linear maps between the parameters of one coordinate of a pinned DMP and its shape.

A shape is the path minus the straight line between its endpoints. Time is normalised by the duration.
"""

from functools import cached_property, lru_cache

import numpy as np

from ...core.arrays import Array
from .dmp import DMP
from .dmp_fitting import get_response_matrix

# The fraction of the path's arc length that is added to each coordinate's own arc length.
ARC_LENGTH_FRACTION = 0.001
# A coordinate is monotonic if it reverses by less than this fraction of its net displacement.
MONOTONICITY_TOLERANCE = 0.07


class ShapeBasis:
    def __init__(self, n_steps: int, n_basis: int) -> None:
        dmp = DMP(np.zeros(1), np.ones(1), n_steps=n_steps, n_basis=n_basis, pinned=True)
        self.phases = dmp.times
        self.positions = get_response_matrix(dmp)[:, :-1]  # (N + 1, B)
        self.velocities = np.diff(self.positions, axis=0) * n_steps
        self.accelerations = dmp.basis

    @cached_property
    def _projection(self) -> Array:
        return np.linalg.pinv(self.positions, rcond=1e-12)

    def fit_thetas(self, paths: Array) -> Array:
        """(..., D, B): the least-squares θ of `paths` (..., N + 1, D), each between its own endpoints."""
        line = paths[..., :1, :] + self.phases[:, None] * (paths[..., -1:, :] - paths[..., :1, :])
        return (self._projection @ (paths - line)).mT

    def compute_paths(self, endpoints: Array, thetas: Array) -> Array:
        """The paths (n, N + 1, D) for `endpoints` (n, 2 D) and `thetas` (n, P)."""
        starts, goals = np.split(endpoints[:, None], 2, axis=2)
        shapes = self.positions @ thetas.reshape(len(endpoints), starts.shape[2], -1).mT
        return np.asarray(starts + self.phases[:, None] * (goals - starts) + shapes)

    @cached_property
    def endpoint_decay_thetas(self) -> Array:
        """(2, B): the θ for which a unit shift of the start, or of the goal, decays cubically in phase."""
        return self.fit_thetas(np.column_stack([1 - self.phases, self.phases]) ** 3)

    def fit_arc_length_fractions(self, paths: Array, units: Array, noise: Array) -> Array:
        """(n, D, B): the θ of each coordinate's normalised cumulative arc length.

        A coordinate that holds only noise uses the arc length of the others. `noise` is in `units`.
        """
        step_lengths = np.abs(np.diff(paths, axis=1)) / units
        arc_increments = np.linalg.norm(step_lengths / (1 + 100 * noise), axis=2, keepdims=True)
        arc_lengths = np.cumsum(
            step_lengths + (ARC_LENGTH_FRACTION + 100 * noise**2) * arc_increments + 1e-12, axis=1
        )
        fractions = np.hstack([0 * paths[:, :1], arc_lengths / arc_lengths[:, -1:]])
        displacements = (paths - paths[:, :1]) / units
        # A coordinate that is monotonic up to the fit's ripple uses its normalised displacement,
        # so that the ripple scales with it.
        progress = displacements * np.sign(displacements[:, -1:])
        max_reversals = (np.maximum.accumulate(progress, axis=1) - progress).max(
            axis=1, keepdims=True
        )
        monotonic_weights = np.clip(
            2 - max_reversals / (MONOTONICITY_TOLERANCE * progress[:, -1:] + 1e-12), 0, 1
        ) * (progress[:, -1:] > 1e-6)
        monotonic_weights *= np.maximum(1 - 10 * noise, 0)
        return self.fit_thetas(
            fractions
            + monotonic_weights
            * (
                displacements / np.where(monotonic_weights > 0, displacements[:, -1:], 1)
                - fractions
            )
        )

    def enforce_zero_end_velocity(
        self, thetas: Array, displacements: Array, is_at_rest: tuple[bool, bool]
    ) -> Array:
        """Project `thetas` (..., D, B) to zero velocity at the endpoints flagged in `is_at_rest`.

        The projection minimises the squared change of velocity.
        """
        rows = self.velocities[[0, -1]][list(is_at_rest)]
        gains = self._inverse_velocity_gram @ rows.T
        return (
            thetas
            - (thetas @ rows.T + displacements[..., None]) @ np.linalg.pinv(rows @ gains) @ gains.T
        )

    @cached_property
    def _inverse_velocity_gram(self) -> Array:
        return np.linalg.pinv(self.velocities.T @ self.velocities, rcond=1e-12, hermitian=True)


get_shape_basis = lru_cache(maxsize=16)(ShapeBasis)
