"""Importance sampling from the two Laplace approximations, which corrects their means and checks them."""

from typing import NamedTuple

import numpy as np

from ...compiler.scene_batch import evaluate_scene_batch
from ...core.arrays import Array
from ...solvers.noise import draw_normals
from ..sampled_likelihood import ELEMENTS_PER_BLOCK
from .feedback import compute_feedback_response, compute_riccati_gains
from .linear_model import Posterior
from .multiple_shooting import MultipleShootingModel

CORRECTION_STREAM = 2**31 + 2**20


class LaplaceCorrection(NamedTuple):
    """To each demo's mean columns under the posterior, less those under the model."""

    means: Array  # (n, F + 1)
    errors: Array  # (n, F + 1): half the difference of two halves of the draws
    efficiencies: Array  # (n,): the share of the draws that is effective


def _compute_mean_correction(logs: Array, columns: Array, quadratic: Array) -> Array:
    """The weighted mean of the true columns, less the plain mean of their expansion."""
    weights = np.exp(logs - logs.max(axis=1, keepdims=True))
    return np.asarray(
        np.einsum("nk,nkj->nj", weights / weights.sum(axis=1, keepdims=True), columns)
        - quadratic.mean(axis=1)
    )


def _compute_control_hessians(paths: MultipleShootingModel, own: Array, weights: Array) -> Array:
    """(n, U, U): of one step's control cost."""
    problem = paths.first_problem
    place = (
        len(problem.names) - len(problem.learned) + problem.learned.index("control")
        if "control" in problem.learned
        else -1
    )
    gain = weights[place] * (problem.control_cost is not None)
    return np.array([gain * paths.problems[k].R * paths.problems[k].policy.time_step for k in own])


def _build_feedback_matrix(
    paths: MultipleShootingModel, posterior: Posterior, own: Array, is_sensed: bool
) -> Array:
    """`feedback.response` for the model or, with the sensors' pull added, for the posterior."""
    around = paths.path_expansion if is_sensed else paths.cost_expansion
    n = len(paths.latent.state_rows)
    hessians = paths.cost_expansion.stage_hessians[own] @ posterior.weights
    hessians[..., n:, n:] += _compute_control_hessians(paths, own, posterior.weights)[:, None]
    if is_sensed:
        hessians[..., range(n), range(n)] += (
            posterior.temperature * paths.observations.gram_diagonal[own, :-1] / posterior.variances
        )
    free = posterior.model.free_projector
    flags = (
        np.ones((len(own), posterior.n_block_parameters))
        if free is None
        else np.einsum("nkaa->na", free[own])
    )
    is_free = flags.reshape(len(own), -1, hessians.shape[1]).mT > 0.5
    return compute_feedback_response(
        compute_riccati_gains(around.jacobians[own], hessians, is_free), around.sensitivities[own]
    )


def _compute_batch_correction(
    paths: MultipleShootingModel,
    posterior: Posterior,
    own: Array,
    draws: Array,
    threads: int | None,
) -> LaplaceCorrection:
    b = posterior.n_block_parameters
    costs = paths.cost_expansion
    count = draws.shape[1]
    offsets = paths.offsets
    optima = posterior.optimal_steps[:, 0] + offsets
    axes = posterior.prior_factor[own, 0, :, :b].mT
    simulators = [
        p.simulator for p in paths.build_problems(paths.optima.decision_variables + optima, own)
    ]
    totals = np.zeros((3, len(own), costs.values.shape[1]))
    efficiencies = np.ones(len(own))
    # The same numbers serve both sides, so that their noise cancels where the sensors tell little.
    for is_sensed in (False, True):
        whitened = (
            posterior.whitened_mean[own] + draws @ posterior.inverse_cholesky[own, 0, :b, :b]
            if is_sensed
            else draws
        )
        steps = optima[own, None] + whitened @ axes
        thetas = paths.optima.thetas[own, None] + steps[..., :b]
        is_drawn = ~(is_sensed & paths.is_theta_known[own])
        if paths.first_problem.policy.has_step_controls and is_drawn.any():
            around, moves = (
                (paths.path_expansion, steps - offsets[own, None])
                if is_sensed
                else (paths.cost_expansion, steps)
            )
            linear = moves @ around.sensitivities[own, :-1].reshape(len(own), -1, moves.shape[2]).mT
            errors = (
                evaluate_scene_batch(simulators, thetas, threads, True)[1][:, :, :-1]
                - around.states[own, None, :-1]
            )
            errors = np.nan_to_num(errors.reshape(linear.shape) - linear, posinf=0, neginf=0)
            thetas = thetas + is_drawn[:, None, None] * errors @ _build_feedback_matrix(
                paths, posterior, own, is_sensed
            )
        columns, found = evaluate_scene_batch(simulators, thetas, threads, is_sensed)
        bent = steps[:, None] @ costs.hessians[own] / 2 + costs.gradients[own, :, None]
        quadratic = costs.values[own, None] + np.einsum("njka,nka->nkj", bent, steps)
        with np.errstate(invalid="ignore", over="ignore"):
            logs = (draws**2).sum(axis=2) / 2 - columns @ posterior.weights / posterior.temperature
            if is_sensed:
                logs -= paths.observations[own].compute_misfits(found) @ (
                    0.5 / posterior.variances.ravel()
                )
        is_valid = np.abs(logs) < 1e100
        logs = np.where(is_valid, logs * is_drawn[:, None], -1e100)
        columns = np.where(is_valid[..., None], columns, quadratic)
        for total, part in zip(totals, np.s_[:, : count // 2, count // 2 :], strict=True):
            total += (2 * is_sensed - 1) * _compute_mean_correction(
                logs[:, part], columns[:, part], quadratic[:, part]
            )
        weights = np.exp(logs - logs.max(axis=1, keepdims=True)) * is_valid
        shares = weights.sum(axis=1) ** 2 / (count * (weights**2).sum(axis=1) + 1e-300)
        efficiencies = np.minimum(efficiencies, shares)
    return LaplaceCorrection(totals[0], (totals[1] - totals[2]) / 2, efficiencies)


def compute_laplace_correction(
    paths: MultipleShootingModel, posterior: Posterior, n_draws: int, seed: int, threads: int | None
) -> LaplaceCorrection:
    """From `n_draws` in opposite pairs, with each demo's start at its posterior mean."""
    count = len(paths.thetas)
    size = posterior.n_block_parameters
    n_pairs = 2 * -(-n_draws // 4)
    chunk = max(
        1,
        ELEMENTS_PER_BLOCK
        // (
            n_pairs
            * max(paths.cost_expansion.gradients[0].size, paths.observations.centres[0].size)
        ),
    )
    parts = []
    for first in range(0, count, chunk):
        own = np.arange(first, min(first + chunk, count))
        draws = draw_normals(
            seed, CORRECTION_STREAM, len(own) * n_pairs, size, first * n_pairs
        ).reshape(len(own), n_pairs, 1, size)
        pairs = np.concatenate([draws, -draws], axis=2).reshape(len(own), -1, size)
        parts.append(_compute_batch_correction(paths, posterior, own, pairs, threads))
    return LaplaceCorrection(*map(np.concatenate, zip(*parts, strict=True)))
