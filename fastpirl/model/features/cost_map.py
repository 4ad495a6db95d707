"""A cost map over position and phase, which describes recordings without storing any of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...compiler.builder import ModelBuilder
from ...core import validation
from ...core.arrays import Array
from ...demos.demo import Demo
from ..policies.policy import Policy
from .feature import Feature
from .gaussian_sums import build_gaussian_terms

N_RADIAL_BASES = 60
# For clustering, the duration is equivalent to this many DMP length scales. The basis functions depend
# on the phase because otherwise a path would move at once to the cheapest position and stay there.
PHASE_LENGTH_SCALE = 8.0


@dataclass(frozen=True, eq=False)
class CostMap(Feature):
    """The time means of Gaussian RBFs at `centres` (n, D) and `phases` (n,), with signed weights."""

    centres: Array
    phases: Array
    width: float
    phase_width: float
    has_shrinkage_prior = True

    def __post_init__(self) -> None:
        centres = validation.validate_array("centres", self.centres, "n", "D")
        self._set_fields(
            centres=centres, phases=validation.validate_array("phases", self.phases, len(centres))
        )
        validation.validate_positive("width", self.width)
        validation.validate_positive("phase_width", self.phase_width)

    @classmethod
    def from_demos(cls, demos: Sequence[Demo], scale: float) -> CostMap:
        """Place RBFs at the k-means centres of the demos' points, 1.5 times as wide as their spacing."""
        from scipy.cluster.vq import kmeans
        from scipy.spatial import KDTree

        phases = np.linspace(0, 1, 65)
        positions = np.concatenate([demo.at(phases) for demo in demos])
        centroid = positions.mean(axis=0)
        points = np.column_stack(
            [(positions - centroid) / scale, np.tile(PHASE_LENGTH_SCALE * phases, len(demos))]
        )
        # Farthest-point seeds make the map the same for any order of the demos.
        seeds = []
        distances = np.linalg.norm(points - 1, axis=1)
        for _ in range(N_RADIAL_BASES):
            seeds.append(points[distances.argmax()])
            distances = np.minimum(distances, np.linalg.norm(points - seeds[-1], axis=1))
        centres = kmeans(points, np.array(seeds))[0]
        width = 1.5 * float(KDTree(centres).query(centres, 2)[0][:, 1].mean())
        positions = centroid + scale * centres[:, :-1]
        return cls(
            positions,
            centres[:, -1] / PHASE_LENGTH_SCALE,
            width * scale,
            width / PHASE_LENGTH_SCALE,
        )

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return validation.validate_labels("names", None, len(self.centres), "bump")

    def select_scene_feature(self, other: Feature) -> Feature:
        return self

    def add_terms(self, builder: ModelBuilder, column: int) -> None:
        policy = builder.policy
        whitening_matrix = np.eye(self.centres.shape[1])[None] / self.width
        step_phases = np.arange(policy.n_steps) / policy.n_steps
        envelopes = np.exp(-0.5 * ((step_phases - self.phases[:, None]) / self.phase_width) ** 2)
        # Steps that add less than the sum's rounding error are skipped.
        envelopes = np.where(envelopes > 1e-17, envelopes, 0) / policy.duration
        sums = (
            (c[None], whitening_matrix, np.ones(1), e)
            for c, e in zip(self.centres, envelopes, strict=True)
        )
        builder.terms += build_gaussian_terms(builder, column, sums)

    def compute_peak_values(self, policy: Policy) -> Array:
        return np.full(len(self.centres), min(1.0, 2.5 * self.phase_width))
