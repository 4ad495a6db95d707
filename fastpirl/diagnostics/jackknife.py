"""The delete-a-group jackknife, with one constrained Newton step in place of each refit.

Without constraints it is the cluster-robust estimator CV3, and HC3 for groups of one.
"""

from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..optimize.newton import (
    LinearConstraints,
    Optimum,
    QuadraticModel,
    compute_inverse_sqrt,
    compute_newton_step,
)

# Each step that violates a constraint needs a quadratic program. Above this many, groups are pooled at
# random, which adds 2% of noise to the standard errors.
MAX_QUADRATIC_PROGRAMS = 1000


class DemoDerivatives(NamedTuple):
    """The derivatives of each demo's term of −ln L at the optimum, without the prior."""

    scores: Array  # (n, K), the gradients
    informations: Array | None = None  # (n, K, K), the Hessians; None if they are all equal
    groups: Array | None = None  # (n,) integers; None if the demos are independent
    # (n, K, K): the part of each Hessian that is lost to observation noise (Louis 1982)
    missing_information: Array | None = None

    @property
    def n_groups(self) -> int:
        return len(self.scores if self.groups is None else np.unique(self.groups))


def sum_by_index(index: Array, values: Array, count: int) -> Array:
    """(count, …): the sums of the rows of `values` that share an index."""
    total = np.zeros((count, *values.shape[1:]))
    np.add.at(total, index, values)
    return total


def _compute_leave_out_hessians(leverages: Array, prior_precision: Array) -> Array:
    """The whitened Hessian with each group left out.

    Along a direction that only one group determines, a refit would return to the prior. The full
    curvature is kept there, so that the model-based standard error applies.
    """
    remaining = np.eye(len(prior_precision)) - leverages
    has_high_leverage = np.einsum("gij,gij->g", leverages, leverages) > 0.25
    eigenvalues, eigenvectors = np.linalg.eigh(remaining[has_high_leverage])
    prior_curvatures = (eigenvectors * (prior_precision @ eigenvectors)).sum(axis=1)
    eigenvalues = np.where(eigenvalues > 2 * prior_curvatures + 1e-9, eigenvalues, 1)
    remaining[has_high_leverage] = (eigenvectors * eigenvalues[:, None]) @ eigenvectors.transpose(
        0, 2, 1
    )
    return remaining


def compute_jackknife_shifts(
    optimum: Optimum,
    prior_deviations: Array,
    by_demo: DemoDerivatives,
    constraints: LinearConstraints | None,
) -> Array:
    """(groups, K): the change of the optimum when each group is left out. Needs at least two groups."""
    scores, informations, groups, _ = by_demo
    group_indices = (
        np.arange(len(scores)) if groups is None else np.unique(groups, return_inverse=True)[1]
    )
    group_sizes = np.bincount(group_indices)
    whitening = compute_inverse_sqrt(optimum.quadratic_model.hessian)
    # All that follows is in coordinates that make the Hessian the identity.
    identity = np.eye(len(whitening))
    origin = np.zeros(len(whitening))
    prior_precision = whitening.T @ (whitening / prior_deviations[:, None] ** 2)
    total_gradient = optimum.quadratic_model.gradient @ whitening
    gradients = total_gradient - sum_by_index(group_indices, scores, len(group_sizes)) @ whitening
    if informations is None:
        distinct_sizes, hessian_indices = np.unique(group_sizes, return_inverse=True)
        hessians = identity - (distinct_sizes / len(scores))[:, None, None] * (
            identity - prior_precision
        )
        steps = np.empty_like(gradients)
        for hessian_index, hessian in enumerate(hessians):
            steps[hessian_indices == hessian_index] = -np.linalg.solve(
                hessian, gradients[hessian_indices == hessian_index].T
            ).T
    else:
        hessian_indices = np.arange(len(group_sizes))
        hessians = _compute_leave_out_hessians(
            whitening.T @ sum_by_index(group_indices, informations, len(group_sizes)) @ whitening,
            prior_precision,
        )
        steps = -np.linalg.solve(hessians, gradients[..., None])[..., 0]
    whitened_constraints = None
    if constraints is not None:
        whitened_constraints = LinearConstraints(
            constraints.matrix @ whitening,
            constraints.lower_bounds - constraints.matrix @ optimum.point,
        )
        infeasible_groups = np.flatnonzero(
            (steps @ whitened_constraints.matrix.T < whitened_constraints.lower_bounds).any(axis=1)
        )
        if len(infeasible_groups) > MAX_QUADRATIC_PROGRAMS:
            pools = np.random.default_rng(0).permutation(len(group_sizes)) % MAX_QUADRATIC_PROGRAMS
            pooled = by_demo._replace(groups=pools[group_indices])
            return compute_jackknife_shifts(optimum, prior_deviations, pooled, constraints)
        for group in infeasible_groups:
            model = QuadraticModel(0.0, gradients[group], hessians[hessian_indices[group]])
            steps[group] = compute_newton_step(model, origin, whitened_constraints)
    # Subtract the Newton step that remains with all groups, which is the optimiser's error.
    return (
        steps
        - compute_newton_step(
            QuadraticModel(0.0, total_gradient, identity), origin, whitened_constraints
        )
    ) @ whitening.T
