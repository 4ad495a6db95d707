"""The base class of features. A feature is a time integral, and its weight is a cost coefficient."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from ...compiler.builder import ModelBuilder
from ...compiler.protocols import AccuracyProtocol
from ...compiler.user_functions import UserFunction
from ...core import validation
from ...core.arrays import Array
from ..policies.policy import Policy


class Feature(validation.Frozen):
    """One or more named columns of a problem. Combine features with `+` or in a list."""

    names: tuple[str, ...]
    # A negative weight would reward the path without bound, or reward collisions.
    is_nonnegative: ClassVar[bool] = False
    # Whether its first column is a calibrated cost of weight 1, which sets the scale of the other weights.
    is_calibrated: ClassVar[bool] = False
    # Many weak columns, whose weights share a prior that is learned from the demos.
    has_shrinkage_prior: ClassVar[bool] = False
    is_state_dependent: ClassVar[bool] = True

    @property
    def functions(self) -> list[UserFunction]:
        """The user functions that this feature calls."""
        return []

    @property
    def weight_names(self) -> tuple[str, ...]:
        """The distinct `names`. Values with the same name are summed, and share one weight."""
        return tuple(dict.fromkeys(self.names))

    def resolve_names(self, builder: ModelBuilder) -> Feature:
        """Return the feature with `names` filled in; their number may depend on the state's size."""
        return self

    def add_terms(self, builder: ModelBuilder, column: int) -> None:
        """Add the terms of this feature's columns, from `column` on."""
        raise NotImplementedError

    def is_approximated(self, policy: Policy, accuracy: AccuracyProtocol) -> bool:
        """Whether the terms under `accuracy` would differ from the exact ones."""
        return False

    def compute_peak_values(self, policy: Policy) -> Array:
        """(columns,): the typical value on a path that stays at the feature's peak; 0 if it has none."""
        return np.zeros(len(self.weight_names))

    def exclude_demo(self, theta: Array, ends: Array) -> Feature:
        """Return the feature without the stored demo that has parameters `theta` and endpoints `ends`."""
        return self

    def get_min_temperature(self, weights: Array) -> float:
        """The minimum sampling temperature λ for `weights`, in a problem with no known cost."""
        return 0.0

    def restrict_to_interval(self, start_time: float, duration: float) -> Feature:
        """Return the feature for a movement of `duration`, with times relative to `start_time`."""
        return self

    def select_scene_feature(self, other: Feature) -> Feature:
        """Return `other` if it has the same type, names and functions; otherwise this feature."""
        is_same_kind = type(other) is type(self) and (other.names, other.functions) == (
            self.names,
            self.functions,
        )
        return other if is_same_kind else self

    def __add__(self, other: Any) -> FeatureList:
        return FeatureList((self,)) + other

    def __radd__(self, other: Any) -> FeatureList:
        return FeatureList(other) + self


class FeatureList(tuple[Feature, ...]):
    def __add__(self, other: Any) -> FeatureList:
        return FeatureList((*self, *to_feature_tuple(other)))


def to_feature_tuple(value: object) -> tuple[Feature, ...]:
    if isinstance(value, Feature):
        return (value,)
    if isinstance(value, list | tuple):
        return tuple(feature for item in value for feature in to_feature_tuple(item))
    advice = "; wrap a function in Features" if callable(value) else ""
    raise TypeError(f"features must be a feature or a list of them, not {value!r}{advice}")
