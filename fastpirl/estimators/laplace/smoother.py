"""The controls and start that make a user's system follow a recording: an iterated Gaussian smoother.

The prior on θ is white. Its width for each control, and the sensors' noise, maximise the evidence.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from ...model.problem import Problem
from ..observations import Observations
from .linear_model import LinearGaussianModel, Posterior, ScoreStatistics
from .trajectories import LINEAR, Trajectories

MAX_SMOOTHER_ITERATIONS = 40
# A noisy recording's path is refined later, under the learned cost.
NOISY_STEP_TOLERANCE = 0.01
# As shares of a column's spread.
INITIAL_RELATIVE_NOISE = 0.1
MIN_RELATIVE_NOISE = 1e-6
# The deviation of a known θ, as a share of the problem's noise scale.
KNOWN_THETA_DEVIATION = 1e-7


class SmootherResult(NamedTuple):
    thetas: Array
    paths: Array
    is_determined: Array  # (n,): whether the rows fix θ, with some to spare


def build_theta_precisions(problem: Problem, is_known: Array, size: int) -> Array:
    """The `certainty` of a `LinearGaussianModel` whose blocks have this size."""
    return (
        is_known[:, None, None, None]
        * np.eye(size)
        / (KNOWN_THETA_DEVIATION * problem.noise_scale) ** 2
    )


def smooth_recordings(
    problems: Sequence[Problem], thetas: Array, is_known: Array, seen: Observations
) -> SmootherResult:
    first = problems[0]
    size = thetas.shape[1]
    latent = Trajectories(problems, thetas, first.policy.goal is None)
    if latent.n_free_states:
        latent.states[:] = latent.states[:, :1]
    latent.set_observed_states(seen, np.ones(len(thetas), bool))
    nominal = latent.states[:, 0, : latent.n_free_states].copy()
    n_free = latent.n_free_states
    start_spreads = np.where(
        seen.counts[:, :n_free] > 0,
        10 * seen.coordinate_deviations[:n_free],
        np.maximum(np.abs(nominal), latent.min_ranges[:n_free]),
    )
    n_channels = first.policy.n_channels
    channels = np.pad(
        np.repeat(np.eye(n_channels), size // n_channels, axis=1), ((0, 0), (0, n_free))
    )
    roots = first.noise_cholesky.diagonal() if len(first.R) == n_channels else np.ones(n_channels)
    # The variances of the controls, then of the sensors.
    variances = (
        np.append(first.noise_scale * roots, INITIAL_RELATIVE_NOISE * seen.coordinate_deviations)
        ** 2
    )
    least = MIN_RELATIVE_NOISE**2 * np.append(variances[:n_channels], seen.coordinate_deviations**2)
    for _ in range(MAX_SMOOTHER_ITERATIONS):
        expansion = latent.compute_expansion(LINEAR)
        model = LinearGaussianModel(
            np.pad(latent.thetas, ((0, 0), (0, n_free)))[:, None, None] * channels,
            (channels[:, None] * np.eye(latent.n_unknowns))[None, None],
            np.zeros((1, 1, size, size)),
            *latent.linearize_observations(expansion, seen),
            build_theta_precisions(first, is_known, size),
            (nominal - latent.states[:, 0, :n_free])[:, None],
            start_spreads[:, None],
        )
        try:
            posterior = Posterior(model, 1 / variances[:n_channels], 1.0, variances[n_channels:])
        except np.linalg.LinAlgError:
            raise ValueError(
                "the system cannot be linearised along the demos: "
                f"{first.describe_invalid_cost(latent.thetas[0])}"
            ) from None
        moved = latent.apply_steps(expansion, posterior.mean_steps[:, 0]).max()
        scores = ScoreStatistics(posterior)
        squares, freedom = (
            np.append(channels[:, :size] @ own.sum(axis=(0, 1)), sensors.sum(axis=(0, 1))) + 1e-9
            for own, sensors in (
                (scores.model_squares, scores.sensor_squares),
                (scores.model_dof, scores.sensor_dof),
            )
        )
        # MacKay's update, but the linear model holds only as far as the last step was short.
        old = variances
        variances = np.maximum(variances * np.clip(squares / freedom, min(moved, 1), 10), least)
        is_exact = (variances < 100 * least)[n_channels:][seen.counts.any(axis=0)].all()
        if moved < (1e-7 if is_exact else NOISY_STEP_TOLERANCE) and np.allclose(
            variances, old, 0.2, 0
        ):
            break
    paths = latent.to_paths(latent.states)
    is_determined = (scores.model_dof.sum(axis=(1, 2)) > size - 0.01) & (
        scores.sensor_dof.sum(axis=(1, 2)) > 3
    )
    thetas = np.where(is_known[:, None], thetas, latent.thetas)
    if (bounds := first.policy.parameter_bounds) is not None:
        thetas = np.clip(thetas, *bounds)
    return SmootherResult(thetas, paths, is_determined)
