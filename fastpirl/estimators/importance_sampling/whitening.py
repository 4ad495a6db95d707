"""Coordinates for each task in which its quadratic costs give a standard normal."""

from collections.abc import Sequence

import numpy as np

from ...core.arrays import Array, build_block_diagonal
from ...model.problem import Problem
from ..gaussian import apply_affine_transform, compute_base_gaussian


def _compute_sensitivity_gram(problem: Problem, centre: Array, factor: Array) -> Array:
    """(P, P): the Gram matrix of the path's derivatives along the columns of `factor`."""
    simulator = problem.simulator
    policy = problem.policy
    if simulator.motion.is_affine:
        indices = np.arange(len(factor)).reshape(-1, policy.n_bases, 1)
        responses = simulator.affine_trace[1][:, : policy.n_steps + 1, 0]
        sensitivities = factor[indices, indices.mT] @ responses
        return build_block_diagonal(sensitivities @ sensitivities.mT, len(factor))
    probes = centre + 1e-3 * np.vstack([0 * centre, factor.T])
    paths = (simulator.compute_paths(probes) if len(policy.start) else probes).reshape(
        len(probes), -1
    )
    sensitivities = np.nan_to_num(paths[1:] - paths[0], nan=0, posinf=0, neginf=0)
    return np.asarray(np.einsum("ik,jk->ij", sensitivities, sensitivities))


class WhiteningTransforms:
    """θ = centres[t] + axes[t] @ y for task t.

    The axes are ordered by the path's sensitivity to them. Other features act mostly on the first few,
    so a proposal has little to learn about the rest.
    """

    def __init__(self, problems: Sequence[Problem], eta: Array) -> None:
        self.centres, factors = map(
            np.array, zip(*(compute_base_gaussian(p, eta) for p in problems), strict=True)
        )
        grams = np.array([*map(_compute_sensitivity_gram, problems, self.centres, factors)])
        size = factors.shape[1]
        # A fixed perturbation separates equal eigenvalues, so that rounding does not decide their order.
        tie_breaker = 1 - 1e-3 * np.arange(size) / size
        eigenvectors = np.linalg.eigh(grams * tie_breaker * tie_breaker[:, None])[1][..., ::-1]
        signs = np.where(np.cos(np.arange(size)) @ eigenvectors < 0, -1, 1)
        self.axes = factors @ (eigenvectors * signs[:, None])
        self.inverse_axes = np.linalg.inv(self.axes)
        self.log_determinants = np.linalg.slogdet(self.axes)[1]
        self.n_leading_axes = min(size, 2 * problems[0].policy.n_channels)

    def whiten_thetas(self, tasks: Array, thetas: Array) -> Array:
        """The y of `thetas` (n, P), each by the transform of its entry in `tasks` (n,)."""
        points = thetas - self.centres[tasks]
        origin = np.zeros(thetas.shape[1])
        segment_starts = np.flatnonzero(np.diff(tasks, prepend=-1))
        for task, segment in zip(
            tasks[segment_starts], np.split(points, segment_starts[1:]), strict=False
        ):
            segment[:] = apply_affine_transform(segment, self.inverse_axes[task], origin)
        return np.asarray(points)
