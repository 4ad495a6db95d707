"""Saturated controls. The cost's gradient need not vanish along the normals of active bounds."""

import numpy as np

from ..core.arrays import Array, build_block_diagonal
from ..model.policies.controls import Controls
from ..model.policies.policy import Policy

# A bound is active within this fraction of the control's magnitude. Basis functions approach a bound
# smoothly, so their tolerance is larger.
ACTIVE_BOUND_TOLERANCE = 1e-5
BASIS_ACTIVE_BOUND_TOLERANCE = 1e-3


def has_control_bounds(policy: Policy) -> bool:
    return bool(np.isfinite(policy.control_bounds).any())


def find_saturated_controls(policy: Policy, theta: Array) -> Array:
    """Boolean (n_steps, U): where a bound is active."""
    assert isinstance(policy, Controls)  # only these have finite control bounds
    outputs = policy.compute_outputs(theta)
    tolerance = (
        ACTIVE_BOUND_TOLERANCE if policy.has_step_controls else BASIS_ACTIVE_BOUND_TOLERANCE
    ) * np.abs(outputs).max(axis=0)
    return np.asarray((np.abs(outputs - policy.control_bounds[:, None]) <= tolerance).any(axis=0))


def compute_free_projector(policy: Policy, theta: Array) -> Array:
    """(P, P): the orthogonal projector onto the null space of the bounds that are active at θ."""
    is_active = find_saturated_controls(policy, theta)
    if policy.has_step_controls:
        return np.diag(1.0 - is_active.T.ravel())
    active_rows = [policy.basis[selection] for selection in is_active.T]
    blocks = np.array(
        [
            np.eye(policy.n_bases) - np.linalg.pinv(selection) @ selection
            for selection in active_rows
        ]
    )
    return build_block_diagonal(blocks, len(theta))
