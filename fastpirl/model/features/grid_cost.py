"""A user's own gridded cost map or distance field, as a feature."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ...backend.polynomial_patches import CHANNELS, CUBIC, FEATURES
from ...backend.tiles import allocate_aligned_zeros
from ...compiler.builder import ModelBuilder
from ...compiler.terms import CostTerm
from ...core import validation
from ...core.arrays import Array
from ...kernels.lookup import (
    LOOKUP_SCRATCH_ROWS,
    LookupParams,
    add_lookup_features,
    add_lookup_field,
)
from ..policies.policy import Policy
from .feature import Feature

MAX_NODES = 4_200_000
# Catmull and Rom's cubic through the middle two of four nodes, in powers of u in [−1, 1].
CATMULL_ROM = np.array([[-1, 9, 9, -1], [1, -11, 11, -1], [1, -1, -1, 1], [-1, 3, -3, 1]]) / 16


def build_lookup_term(
    builder: ModelBuilder, columns: Sequence[int], kind: int, patches: Array,
    corner: Array, spacing: Array | float, cells: Array, units: ArrayLike = (1,),
) -> CostTerm:  # fmt: skip
    """The time integral of piecewise polynomial fields on a grid from `corner`, times `units`."""
    policy = builder.policy
    shape = np.append(cells, [0] * (3 - len(cells))).astype(int)
    local_corner = builder.to_kernel_frame("the grid's nodes", corner)
    gains = np.multiply(units, policy.time_step)
    data = LookupParams(
        columns[0], kind, patches.ravel(), shape, local_corner, np.ones(len(cells)) / spacing, gains
    )
    value_stage = add_lookup_features if kind == FEATURES else add_lookup_field
    work = 9 if kind == FEATURES else 4
    return CostTerm(
        value_stage,
        data,
        columns,
        policy.n_steps * work,
        is_positional=True,
        n_scratch_rows=LOOKUP_SCRATCH_ROWS,
    )


@dataclass(frozen=True, eq=False)
class GridCost(Feature):
    """A feature: the time integral of a field given on a regular grid.

    The field is interpolated by Catmull-Rom cubics along x and y, and linearly along z. Outside the
    grid it keeps its value at the edge.

    Parameters
    ----------
    values : (nx, ny) or (nx, ny, nz)
    lower, upper : float or (D,)
        The positions of the first and the last node.
    names : str or list of one str, default "grid"

    Examples
    --------
    >>> import fastpirl as fp
    >>> ramp = fp.GridCost([[0, 0], [4, 4]], lower=0, upper=1)  # the field 4x
    >>> problem = fp.Problem(fp.DMP([0.25, 0], [0.25, 1], n_basis=2), ramp)
    >>> problem.feature_values([0, 0, 0, 0]).round(6).tolist()
    [1.0]
    """

    values: Array
    lower: Array
    upper: Array
    _: KW_ONLY
    names: tuple[str, ...] = ("grid",)

    def __post_init__(self) -> None:
        validation.validate_integer(
            "the number of grid nodes", getattr(self.values, "size", 0), 0, MAX_NODES
        )
        values = validation.validate_array("values", self.values)
        validation.validate_integer("the number of grid nodes", values.size, 0, MAX_NODES)
        if values.ndim not in (2, 3) or min(values.shape) < 2:
            raise ValueError(
                f"values must be a 2-D or 3-D grid of at least 2 nodes per axis, not {values.shape}"
            )
        lower, upper = (
            validation.validate_broadcast(name, getattr(self, name), values.ndim)
            for name in ("lower", "upper")
        )
        if (lower >= upper).any():
            raise ValueError(f"lower must lie below upper, but they are {lower} and {upper}")
        self._set_fields(
            values=values,
            lower=lower,
            upper=upper,
            names=validation.validate_labels("names", self.names, 1, "grid"),
        )

    @cached_property
    def _patches(self) -> Array:
        layers = np.moveaxis(np.atleast_3d(self.values), 2, 0)
        padded = np.pad(layers, [(0, 0), (1, 1), (1, 1)], "reflect", reflect_type="odd")
        windows = np.lib.stride_tricks.sliding_window_view(padded, (4, 4), axis=(1, 2))
        patches = allocate_aligned_zeros(*windows.shape[:4], CHANNELS)
        patches[..., :4] = CATMULL_ROM @ windows @ CATMULL_ROM.T
        return patches

    @cached_property
    def _max_relative_differences(self) -> Array:
        """Along each axis, the largest fraction of the values' range that one cell spans."""
        steps = [np.abs(np.diff(self.values, axis=axis)).max() for axis in range(self.values.ndim)]
        return np.maximum(np.array(steps) / (np.ptp(self.values) or 1), 1e-100)

    def add_terms(self, builder: ModelBuilder, column: int) -> None:
        """Add the time integral of the interpolated field to `column` of `builder`."""
        cells = np.array(self.values.shape) - 1
        spacing = (self.upper - self.lower) / cells
        term = build_lookup_term(
            builder, [column], CUBIC, self._patches, self.lower, spacing, cells
        )
        builder.add_term(
            term._replace(
                max_sample_spacing=float((spacing / self._max_relative_differences).min()),
                width=len(cells),
            )
        )

    def compute_peak_values(self, policy: Policy) -> Array:
        """(1,): the range of `values`, times the policy's duration."""
        return np.array([np.ptp(self.values) * policy.duration])
