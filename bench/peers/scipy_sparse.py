"""MDP and route gradients on SciPy's sparse matrices."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu


def build_grid_transitions(side: int, slip: float = 0.2) -> sp.csr_array:
    """Transitions of a square gridworld; row 4 * state + action holds P(next state)."""
    n = side * side
    row, column = np.divmod(np.arange(n), side)
    targets = np.stack(
        [
            np.clip(row + dr, 0, side - 1) * side + np.clip(column + dc, 0, side - 1)
            for dr, dc in [(0, 1), (0, -1), (1, 0), (-1, 0)]
        ],
        axis=1,
    )
    probabilities = (1 - slip) * np.eye(4) + slip / 4
    indices = np.repeat(np.arange(4 * n), 4), np.repeat(targets, 4, axis=0).ravel()
    return sp.csr_array((np.tile(probabilities.ravel(), n), indices), shape=(4 * n, n))


def compute_visitation(
    transitions: sp.csr_array, cost: np.ndarray, start: np.ndarray, horizon: int
) -> np.ndarray:
    """Expected visits to each state over `horizon` states, under maximum causal entropy."""
    n = len(cost)
    value = np.zeros(n)
    policy = np.empty((horizon, n, 4))
    for t in reversed(range(horizon)):
        q = (transitions @ value).reshape(n, 4)
        max_q = np.maximum(np.maximum(q[:, 0], q[:, 1]), np.maximum(q[:, 2], q[:, 3]))
        exponentials = np.exp(q - max_q[:, None])
        total = exponentials @ np.ones(4)
        policy[t] = exponentials / total[:, None]
        value = max_q + np.log(total) - cost
    transposed = transitions.T
    occupancy = start
    visits = start.copy()
    for t in range(horizon - 1):
        occupancy = transposed @ (occupancy[:, None] * policy[t]).ravel()
        visits += occupancy
    return visits


def compute_route_counts(
    from_link: np.ndarray,
    to_link: np.ndarray,
    cost: np.ndarray,
    origins: np.ndarray,
    destinations: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """log Z of each trip and the expected count of each turn, summed over trips.

    One sparse LU serves every destination: with G = (I - M)^-1, the partition
    function of paths that end on first reaching d is G[o, d] / G[d, d].
    It underflows below log Z = -745 and does not detect divergence.
    """
    n = max(from_link.max(), to_link.max()) + 1
    weight = np.exp(-cost)
    system = (sp.eye_array(n) - sp.csr_array((weight, (from_link, to_link)), shape=(n, n))).tocsc()
    lu = splu(system, diag_pivot_thresh=0, options={"SymmetricMode": True})
    log_z = np.empty(len(origins))
    counts = np.zeros(len(cost))
    for d in np.unique(destinations):
        trips = np.flatnonzero(destinations == d)
        rhs = np.zeros(n)
        rhs[d] = 1
        z = lu.solve(rhs)
        log_z[trips] = np.log(z[origins[trips]] / z[d])
        rhs[d] = -len(trips) / z[d]
        np.add.at(rhs, origins[trips], 1 / z[origins[trips]])
        counts += lu.solve(rhs, trans="T")[from_link] * z[to_link]
    return log_z, counts * weight
