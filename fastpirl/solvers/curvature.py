"""A cost's Hessian by large-step finite differences, and exploration noise shaped by its inverse."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..core.arrays import Array
from ..model.policies.policy import Policy
from .noise import compute_parameter_scales
from .solution import ForwardProblem
from .whitened_cost import ELEMENTS_PER_BATCH

# The finite-difference step, as a fraction of each parameter's scale.
DIFFERENCE_STEP_FRACTION = 0.05


def estimate_subspace_hessian(
    compute_costs: Callable[[Array], Array], theta: Array, axes: Array
) -> Array:
    """The cost's Hessian along the columns of `axes`, by central differences of half their length."""
    steps = np.vstack([axes.T / 2, 0 * theta])
    rows, columns = np.tril_indices(axes.shape[1] + 1)
    sums = np.zeros((len(steps), len(steps)))
    batch_size = max(1, ELEMENTS_PER_BATCH // len(theta))
    for offset in range(0, len(rows), batch_size):
        i = rows[offset : offset + batch_size]
        j = columns[offset : offset + batch_size]
        perturbations = steps[i] + steps[j]
        costs = compute_costs(np.concatenate([theta + perturbations, theta - perturbations]))
        sums[i, j] = sums[j, i] = costs[: len(i)] + costs[len(i) :]
    if not (np.abs(sums) < 1e100).all():
        return np.eye(axes.shape[1])
    return 2 * (sums - sums[-1] - sums[:, -1:] + sums[-1, -1])[:-1, :-1]


def build_cosine_basis(policy: Policy, smoothness: float) -> Array:
    """(P, ·): cosines over each channel's parameters, with half periods down to smoothness/2."""
    count = min(policy.n_bases, math.ceil(2 / smoothness) if smoothness else policy.n_bases)
    phases = np.outer(np.arange(policy.n_bases) + 0.5, np.arange(count)) * (np.pi / policy.n_bases)
    return np.kron(np.eye(policy.n_channels), np.cos(phases) / math.sqrt(count / 2))


class InverseHessianNoise:
    """Noise with the inverse Hessian as its covariance in the span of `axes`, so no direction dominates."""

    def __init__(self, task: ForwardProblem, theta: Array, axes: Array) -> None:
        problem = task.problem
        size = axes.shape[1]
        compute_costs = partial(
            problem.simulator.compute_costs,
            column_weights=task.column_weights,
            threads=task.threads,
        )
        axes = axes * compute_parameter_scales(problem)[:, None]
        eigenvalues, self._eigenvectors = np.linalg.eigh(
            estimate_subspace_hessian(compute_costs, theta, DIFFERENCE_STEP_FRACTION * axes)
            / DIFFERENCE_STEP_FRACTION**2
        )
        self._axes = np.einsum("pk,kj->pj", axes, self._eigenvectors)
        self._abs_eigenvalues = np.abs(eigenvalues)
        self.n_rollouts = (size + 1) * (size + 2)

    def write_covariance_factor(self, cost_scale: float, factor: Array) -> None:
        """Scale the noise so that a draw adds about `cost_scale` to the cost, within θ's scales."""
        cost_increase = (
            2 * cost_scale / len(self._abs_eigenvalues) if 0 < cost_scale < np.inf else 1.0
        )
        np.einsum(
            "pk,k->pk",
            self._axes,
            np.sqrt(cost_increase / np.maximum(self._abs_eigenvalues, cost_increase)),
            out=factor,
        )

    def compute_covariance_factor(self, cost_scale: float) -> Array:
        """Like `write_covariance_factor`, but invariant to the signs and order of the eigenvectors."""
        self.write_covariance_factor(cost_scale, factor := np.empty_like(self._axes))
        return np.einsum("pk,jk->pj", factor, self._eigenvectors)
