"""The Runge-Kutta methods, and the resolution of the integration within a time step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array


def _build_tableau(*rows: Sequence[float]) -> Array:
    """Build a Butcher tableau from `rows` of coefficients. Column 0 holds the row sums (nodes)."""
    table = np.zeros((len(rows) + 1,) * 2)
    for index, row in enumerate(rows, 1):
        table[index, : len(row) + 1] = math.fsum(row), *row
    return table


TABLEAUS = {
    "rk4": _build_tableau([1 / 2], [0, 1 / 2], [0, 0, 1], [1 / 6, 1 / 3, 1 / 3, 1 / 6]),
    # Dormand and Prince (1980), of order 5.
    "dopri5": _build_tableau(
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
    ),
}


class Resolution(NamedTuple):
    substeps: int = 1
    # Equally weighted quadrature nodes of the running terms, as fractions of a step.
    # If empty, the terms are evaluated at the start of the step.
    offsets: tuple[float, ...] = ()

    @classmethod
    def from_counts(cls, substeps: int, n_nodes: int) -> Resolution:
        """Use Gauss-Legendre quadrature for 2 nodes, else the midpoint rule, for narrow features."""
        if n_nodes == 2:
            return cls(substeps, (0.5 - 12**-0.5, 0.5 + 12**-0.5))
        return cls(substeps, tuple((k + 0.5) / n_nodes for k in range(n_nodes)))

    @property
    def endpoint_corrected(self) -> Resolution:
        """This resolution, with the trapezoidal rule in place of a left Riemann sum."""
        return self._replace(offsets=self.offsets or (0.0, 1.0))

    @property
    def suggested_substeps(self) -> int:
        """A policy's `substeps` for when this resolution is too coarse."""
        return 4 * max(self.substeps, len(self.offsets))

    def refine_grid(self) -> Resolution:
        """The finer resolution against which the discretization error is estimated."""
        return self.from_counts(3 * self.substeps, 4 * len(self.endpoint_corrected.offsets) - 1)
