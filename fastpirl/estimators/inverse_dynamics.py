"""The controls that take a System from each recorded state to the next, one step at a time."""

from dataclasses import replace

import numpy as np

from ..compiler.derivatives import StepDerivatives
from ..core.arrays import Array, matvec
from ..demos.demo import Demo
from ..kernels.derivative_program import FINITE_DIFFERENCE_STEP
from ..model.problem import Problem
from .feedback_expansion import supports_feedback_expansion

MAX_ITERATIONS = 12
# Residuals below this fraction of a state's range are those of an exact recording.
EXACT_TOLERANCE = 1e-7
# The dynamics explain a step whose residual is within this multiple of the median step's.
MAX_RESIDUAL_RATIO = 6.0


def is_fully_observed(scene: Problem, demo: Demo) -> bool:
    """Whether `demo` has every state at every step of a System with per-step controls."""
    policy = scene.policy
    return bool(
        supports_feedback_expansion(scene)
        and demo.positions.shape == (policy.n_steps + 1, len(policy.start))
        and np.allclose(demo.phases, policy.times / policy.duration, 0, 1e-9)
        and np.isclose(demo.duration or policy.duration, policy.duration, 1e-9, 0)
        and not np.isnan(demo.positions).any()
    )


def compute_state_scales(states: Array) -> Array:
    ranges = np.ptp(states, axis=0)
    return np.where(ranges > 0, ranges, ranges.max() or 1.0)


def fit_step_controls(scene: Problem, states: Array) -> tuple[Array, Array, bool]:
    """By Gauss-Newton: controls (N, U), residuals (N,) relative to the ranges, and if those are unique."""
    n = states.shape[1]
    scales = compute_state_scales(states)
    steps = FINITE_DIFFERENCE_STEP * np.append(scales, scene.step_structure.min_ranges[n:])
    derivatives = StepDerivatives(scene.simulator, order=1)
    controls = np.zeros((len(states) - 1, scene.policy.n_channels))
    for _ in range(MAX_ITERATIONS):
        controls = np.clip(controls, *scene.policy.control_bounds)
        linearization = derivatives.linearize(np.hstack([states[:-1], controls]), steps)
        with np.errstate(invalid="ignore", over="ignore"):
            residuals = np.nan_to_num((states[1:] - linearization.values[:, :n]) / scales, nan=1)
            jacobians = np.nan_to_num(linearization.jacobians[:, :n, n:] / scales[:, None])
            norms = np.maximum(np.abs(jacobians).max(axis=(0, 1)), 1e-300)
            change = matvec(np.linalg.pinv(jacobians / norms), residuals)
        if np.abs(change).max() < 1e-13:
            break
        controls = controls + change / norms
    is_unique = (
        n > len(norms) and (np.linalg.matrix_rank(jacobians / norms, 1e-6) == len(norms)).all()
    )
    return controls, np.abs(residuals).max(axis=1), bool(is_unique)


def apply_dynamics(
    scene: Problem, demo: Demo, masked: Demo, n_dropouts: int, is_model_known: bool
) -> tuple[Demo, int]:
    """`masked`, or `demo` if the dynamics explain its dropouts; with its controls, if it is exact."""
    needs_controls = is_model_known and demo.controls is None and demo.theta is None
    if not ((n_dropouts or needs_controls) and is_fully_observed(scene, demo)):
        return masked, n_dropouts
    try:
        controls, residuals, is_unique = fit_step_controls(scene, demo.positions)
    except RuntimeError:  # A noisy state or a trial control lies outside the function's domain.
        return masked, n_dropouts
    if needs_controls and is_unique and residuals.max() < EXACT_TOLERANCE:
        return replace(demo, controls=controls), 0
    is_masked = np.isnan(masked.positions.sum(axis=1))
    tolerance = max(MAX_RESIDUAL_RATIO * np.median(residuals), EXACT_TOLERANCE)
    is_explained = (residuals[is_masked[1:] | is_masked[:-1]] <= tolerance).all()
    return (demo, 0) if is_unique and is_explained else (masked, n_dropouts)
