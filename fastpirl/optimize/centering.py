"""Feature centring for linear costs, which makes the prior and the optimiser invariant to offsets.

A *carrier* is a weight vector c. Subtracting offset × (features @ c) from a feature column is a linear
reparametrisation of the weights, so it does not change the model. The intercept is the usual carrier.
"""

from typing import Any, TypeVar

import numpy as np

from ..core.arrays import Array

# A range below this fraction of a column's magnitude is rounding error.
ROUNDING_TOLERANCE = 1e-13

Model = TypeVar("Model")


def is_constant(rows: Array) -> Array:
    """(F,): whether each column of `rows` (n, F) is constant up to rounding error."""
    return np.asarray(np.ptp(rows, axis=0) <= ROUNDING_TOLERANCE * np.abs(rows[0]))


def compute_offsets(rows: Array) -> Array:
    """(F,): the minimum of each column of `rows` (n, F), or 0 for a constant column."""
    return np.where(is_constant(rows), 0, rows.min(axis=0))


def find_intercept(rows: Array) -> Array:
    """(F,): weights on the first constant column under which every row costs 1; zeros without one."""
    weights = np.zeros(rows.shape[1])
    columns = np.flatnonzero(is_constant(rows) & (rows[0] != 0))[:1]
    weights[columns] = 1 / rows[0, columns]
    return weights


def copy_with_features(model: Model, features: Array) -> Model:
    """A shallow copy of a frozen `model`. It shares cached properties, which must not use `features`."""
    clone = object.__new__(type(model))
    vars(clone).update(vars(model), features=features)
    return clone


def restore_offsets(fields: dict[str, Any], carriers: Array, offsets: Array) -> dict[str, Any]:
    """Convert an estimate's weights and covariance from the centred features to the original ones.

    `carriers` and `offsets` are (K, F), and centred = features − features @ carriers.T @ offsets.
    """
    fields = fields | {"weights": fields["weights"] - (offsets @ fields["weights"]) @ carriers}
    if fields.get("covariance") is not None:
        jacobian = np.eye(offsets.shape[1]) - carriers.T @ offsets
        fields["covariance"] = jacobian @ fields["covariance"] @ jacobian.T
    return fields
