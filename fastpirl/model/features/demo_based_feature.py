"""The base class of features that store demos."""

from copy import copy
from typing import Any, Self, cast

import numpy as np

from ...compiler.builder import ModelBuilder
from ...core.arrays import Array
from ..policies.dmp import DMP
from .feature import Feature


class DemoBasedFeature(Feature):
    endpoints: Array  # (n, 2 D): each demo's start and goal
    thetas: Array  # (n, P): its parameters on a pinned DMP
    is_nonnegative = True
    _excluded_indices = frozenset[int]()  # the demos left out for leave-one-out evaluation

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_excluded_indices": self._excluded_indices}

    def exclude_demo(self, theta: Array, ends: Array) -> Self:
        """The feature with this demo left out, unless no other demo remains."""
        start, goal = ends.reshape(2, -1)
        by_coordinate = np.abs(theta).reshape(len(start), -1)
        tolerances = 1e-9 * (np.abs(goal - start) + by_coordinate.max(axis=1))
        theta_tolerances = np.repeat(100 * tolerances, by_coordinate.shape[1])
        matches = np.flatnonzero(np.abs(self.endpoints[:, -1] - ends[-1]) <= tolerances[-1])
        matches = matches[
            (np.abs(self.endpoints[matches] - ends) <= np.tile(tolerances, 2)).all(axis=1)
        ]
        matches = matches[(np.abs(self.thetas[matches] - theta) <= theta_tolerances).all(axis=1)]
        excluded_indices = self._excluded_indices.union(matches.tolist())
        if len(excluded_indices) in (len(self._excluded_indices), len(self.endpoints)):
            return self
        # Unlike `replace`, this shares the arrays.
        (feature := copy(self))._set_fields(_excluded_indices=excluded_indices)
        return feature

    def select_scene_feature(self, other: Feature) -> Feature:
        return self

    def get_pinned_dmp(self, builder: ModelBuilder) -> DMP:
        dmp = builder.policy
        shape = (self.endpoints.shape[1], self.thetas.shape[1])
        if not (
            dmp.is_pinned
            and builder.motion.is_affine
            and shape == (2 * len(dmp.start), dmp.n_parameters)
        ):
            raise ValueError(
                "the features of recordings need the pinned DMP that they were made for, "
                f"with {shape[0] // 2} coordinates and {shape[1]} parameters"
            )
        return cast(DMP, dmp)
