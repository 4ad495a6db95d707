"""Feedback that keeps random draws near their linear prediction.

Open loop, a draw's second-order errors add up along the path, and few draws keep any weight. A
control that is changed by the errors of earlier steps alone leaves the draws' density as it is.
"""

import numpy as np

from ...core.arrays import Array


def compute_riccati_gains(jacobians: Array, hessians: Array, is_free: Array) -> Array:
    """(n, M, U, S), from each step's Jacobian (S, S + U) and its cost's Hessian over (state, control)."""
    count, n_steps, n, size = jacobians.shape
    flags = is_free[..., None]
    value = np.zeros((count, n, n))
    gains = np.empty((count, n_steps, size - n, n))
    for t in range(n_steps - 1, -1, -1):
        whole = hessians[:, t] + jacobians[:, t].mT @ value @ jacobians[:, t]
        own = whole[:, n:, n:] * flags[:, t] * flags[:, t].mT
        gains[:, t] = -np.linalg.pinv(own, hermitian=True) @ whole[:, n:, :n]
        value = whole[:, :n, :n] + whole[:, :n, n:] @ gains[:, t]
        value = (value + value.mT) / 2
    return gains


def compute_feedback_response(gains: Array, sensitivities: Array) -> Array:
    """(n, M S, P): the change of θ that feedback makes for a unit error in each state of the open loop."""
    count, n_steps, n_controls, _ = gains.shape
    size = n_steps * n_controls
    direct = np.einsum("ntcs,tu->nctus", gains, np.eye(n_steps)).reshape(count, size, -1)
    loop = direct @ sensitivities[:, :-1, :, :size].reshape(count, -1, size)
    return np.linalg.solve(np.eye(size) - loop, direct).mT
