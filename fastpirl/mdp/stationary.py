"""Policy evaluation of an infinite-horizon MDP by linear solves, for discounts close to 1."""

import numpy as np
import scipy.sparse as sp

from ..core.arrays import Array
from .model import MDP

# Sparse LU is used up to this value of n_states × bandwidth², and GCROT(m, k) above it.
MAX_DIRECT_SOLVE_FLOPS = 1e11


def build_transition_matrix(world: MDP, values: Array | None = None) -> sp.csr_array:
    """(S × A, S): the transitions or, with `values`, those tilted by exp V as in model="paths"."""
    matrix = world.nonterminal_transitions
    if values is None:
        return matrix
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    successor_values = values[matrix.indices]
    row_maxima = np.full(matrix.shape[0], -np.inf)
    np.maximum.at(row_maxima, rows, successor_values)
    tilted = matrix.data * np.exp(successor_values - row_maxima[rows])
    return sp.csr_array(
        (tilted / np.bincount(rows, tilted)[rows], matrix.indices, matrix.indptr), matrix.shape
    )


def solve_discounted_sum(
    world: MDP, transitions: sp.csr_array, policy: Array, right_hand_side: Array, transpose: bool
) -> Array:
    """Σₜ (γP)ᵗ right_hand_side, with Pᵀ if `transpose`. P is the Markov chain of `policy` (S, A)."""
    from scipy.sparse.linalg import gcrotmk, splu

    n = world.n_states
    policy_matrix = sp.csr_array(
        (policy.ravel(), np.arange(policy.size), np.arange(n + 1) * world.n_actions)
    )
    system = sp.csc_array(sp.eye_array(n) - world.discount * (policy_matrix @ transitions))
    system.indices = system.indices.astype(np.intc)
    system.indptr = system.indptr.astype(np.intc)
    if n * world.bandwidth**2 <= MAX_DIRECT_SOLVE_FLOPS:
        return np.asarray(
            splu(system, "MMD_AT_PLUS_A", 0).solve(right_hand_side, "T" if transpose else "N")
        )
    # A chain with a large bandwidth mixes quickly, so a Krylov method needs few iterations.
    solution, status = gcrotmk(
        system.T if transpose else system,
        right_hand_side,
        rtol=1e-15 / (1 - world.discount) + 1e-12,
        atol=0.0,
    )
    if status:
        raise ValueError(
            f"policy evaluation did not converge at discount={world.discount}; "
            "lower the discount, or give a horizon"
        )
    return np.asarray(solution)
