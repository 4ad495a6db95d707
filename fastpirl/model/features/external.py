"""Features computed by an external simulator."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...compiler.builder import ModelBuilder
from ...compiler.user_functions import UserFunction, get_function_name, to_bound_method
from ...core import validation
from ...core.arrays import Array
from ...core.fingerprints import compute_fingerprint
from .feature import Feature


class FunctionIdentity(NamedTuple):
    name: str
    fingerprint: str


@dataclass(frozen=True, eq=False)
class ExternalFeatures(Feature):
    """Features that ordinary Python computes from a batch of controls, using any simulator.

    The same controls must always give the same features: seed the simulator inside the function.

    Parameters
    ----------
    simulate : callable
        Takes controls (K, n_steps, U), within their bounds, and returns features (K, F). On a DMP it
        takes the positions to follow, (K, n_steps + 1, D). A row with NaN marks a failed rollout.
    names : list of str
        One for each feature.

    Examples
    --------
    >>> import fastpirl as fp
    >>> def simulate(controls):
    ...     return (controls.mean(axis=1) - 2) ** 2
    >>> features = fp.ExternalFeatures(simulate, names=["miss"])
    >>> problem = fp.Problem(fp.Controls(n_controls=1, n_basis=3), features)
    >>> print(fp.solve(problem, [100]).controls.mean().round(2))
    2.0
    """

    simulate: Callable[[Array], ArrayLike]
    names: tuple[str, ...] = field()
    is_state_dependent = False

    def __post_init__(self) -> None:
        if not callable(self.simulate):
            raise TypeError(f"simulate must be a function, not {type(self.simulate).__name__}")
        self._set_fields(simulate=to_bound_method(self.simulate))
        n_features = len(self.names) if isinstance(self.names, list | tuple) and self.names else 1
        self._set_fields(
            names=validation.validate_labels("names", self.names or (), n_features, "")
        )
        self.code  # noqa: B018  (fingerprint it before a call can modify the values that it reads)

    @cached_property
    def code(self) -> dict[UserFunction, FunctionIdentity]:
        """The name and the fingerprint that identify `simulate` in an HDF5 file."""
        return {
            self.simulate: FunctionIdentity(
                get_function_name(self.simulate), compute_fingerprint(self.simulate)
            )
        }

    def _evaluate_features(self, commands: Array) -> Array:
        description = f"what {get_function_name(self.simulate)} returns"
        shape = (len(commands), len(self.names))
        values = validation.validate_array(
            description, self.simulate(np.array(commands)), finite=None
        )
        return validation.validate_array(
            description,
            values[:, None] if values.ndim == 1 and shape[1] == 1 else values,
            *shape,
            finite=None,
        )

    def add_terms(self, builder: ModelBuilder, column: int) -> None:
        """Register `simulate` with `builder` as the source of the columns from `column` on."""
        builder.external_features.append(
            (slice(column, column + len(self.names)), self._evaluate_features)
        )
