"""Selection of the resolution within a time step, from trial rollouts."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar, cast

import numpy as np

from ..backend.callbacks import call_callback
from ..core.arrays import Array
from ..kernels import noise
from .protocols import PolicyProtocol
from .resolution import Resolution
from .simulator import Simulator

Result = TypeVar("Result")


MAX_SUBSTEPS = 1024
MAX_QUADRATURE_NODES = 256
# Local errors summed over the steps of trial rollouts, as fractions of a state's range. The tolerance of
# typical steps is tight, since an unstable system amplifies their error. The total tolerance allows for
# rare events such as impacts.
TYPICAL_STEP_TOLERANCE = 1e-7
TOTAL_STEP_TOLERANCE = 1e-3
QUADRATURE_TOLERANCE = 5e-3
# Trial rollouts that need more substeps than this have left the region that a solution stays in, if
# smaller controls need fewer. Their scale is then reduced, by at most the last of these factors, and
# they are cut short before an unstable system runs away. The solution's path is checked in any case.
LOCAL_HORIZON_FRACTION = 0.2
MAX_TRIAL_SUBSTEPS = 8
TRIAL_SCALE_FACTORS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
# The method of order 5 is stable for a decay rate times the substep up to about this.
STABILITY_LIMIT = 3.0


class Discretization(NamedTuple):
    resolution: Resolution
    trial_scale: float  # of the parameters of the trial rollouts that `resolution` is accurate for
    stiffness_error: str | None = (
        None  # set if the integrator is unstable at any number of substeps
    )


class _SubstepSearch(NamedTuple):
    error_ratio: float  # to the tolerance
    substeps: int
    traces: Array


def compute_state_ranges(states: Array) -> Array:
    """Each state's range over axis -2, with a floor relative to the states' magnitudes."""
    with np.errstate(invalid="ignore", over="ignore"):
        magnitudes = np.abs(states).max(axis=-2)
        return (
            np.ptp(states, axis=-2)
            + 1e-6 * magnitudes
            + 1e-9 * magnitudes.max(axis=-1, keepdims=True)
            + 1e-300
        )


def _search_substep_count(
    simulator: Simulator, thetas: Array, limit: int, n_steps: int | None = None
) -> _SubstepSearch:
    """The smallest substep count whose step-doubling error is within tolerance, or else the best.

    Only the first `n_steps` steps count.
    """
    substeps = 1
    n = simulator.motion.n_states
    best = _SubstepSearch(np.inf, 1, np.zeros(0))
    while True:
        traces = simulator.get_at_resolution(Resolution(substeps)).compute_traces(thetas, 1)
        traces = traces[:, : (n_steps or simulator.model.n_total) + 1]
        finer = simulator.get_at_resolution(Resolution(2 * substeps))
        next_states = np.concatenate(
            [
                finer.simulate_single_steps(
                    trace[:, finer.step_model.rows], steps=np.arange(len(trace) - 1)
                )
                for trace in traces
            ]
        )[..., :n]
        with np.errstate(invalid="ignore", over="ignore"):
            errors = (
                np.abs(next_states - traces[:, 1:, :n])
                / compute_state_ranges(traces[..., :n])[:, None]
            )
            errors = np.nan_to_num(errors.max(axis=2), nan=1, posinf=1)
        # A quantile ignores trial rollouts that diverge even at the finest resolution.
        typical_error = np.quantile(errors, 0.85, method="lower") * errors.shape[1]
        error_ratio = max(
            typical_error / TYPICAL_STEP_TOLERANCE,
            np.median(errors.sum(axis=1)) / TOTAL_STEP_TOLERANCE,
        )
        if error_ratio < 0.5 * best.error_ratio or error_ratio <= 1:
            best = _SubstepSearch(error_ratio, substeps, traces)
        if error_ratio <= 1 or substeps == limit:
            return best
        substeps = min(math.ceil(substeps * np.clip(error_ratio**0.2, 1.3, 4)), limit)


def _select_trial_scale(simulator: Simulator, noise_scale: float) -> tuple[float, _SubstepSearch]:
    """A System's `noise_scale` comes from R alone, and may drive it far from any useful trajectory."""

    def search_at(scale: float, limit: int, n_steps: int | None = None) -> _SubstepSearch:
        thetas = generate_trial_thetas(simulator.policy, scale)
        return _search_substep_count(simulator, thetas, limit, n_steps)

    if (search := search_at(noise_scale, MAX_TRIAL_SUBSTEPS)).error_ratio <= 1:
        return noise_scale, search
    if simulator.policy.goal is None:
        n_steps = math.ceil(LOCAL_HORIZON_FRACTION * simulator.model.n_total)
        weakest = search_at(TRIAL_SCALE_FACTORS[-1] * noise_scale, MAX_TRIAL_SUBSTEPS, n_steps)
        for factor in TRIAL_SCALE_FACTORS if weakest.error_ratio <= 1 else ():
            search = search_at(factor * noise_scale, weakest.substeps, n_steps)
            if search.error_ratio <= 1:
                return factor * noise_scale, search
    return noise_scale, search_at(noise_scale, MAX_SUBSTEPS)


def _estimate_decay_rate(simulator: Simulator) -> float:
    """The largest magnitude among the stable eigenvalues of the dynamics' Jacobian at the start."""
    motion = simulator.motion
    assert motion.dynamics
    n = motion.n_states
    point = motion.initial[: n + motion.n_inputs]
    steps = 1e-7 * np.maximum(np.abs(point[:n]), 1e-2)
    callback, args, _ = motion.dynamics
    rates = np.array(
        [
            call_callback(callback.address, n, 0.0, point + offset, args)
            for offset in np.eye(2 * n, len(point))[np.r_[:n, :n]] * np.r_[steps, -steps][:, None]
        ]
    )
    with np.errstate(invalid="ignore", over="ignore"):
        jacobian = np.nan_to_num((rates[:n] - rates[n:]).T / (2 * steps), posinf=0, neginf=0)
    # A discontinuity at the start gives a difference that is not linear in the step.
    center = call_callback(callback.address, n, 0.0, point, args)
    is_smooth = np.abs(rates[:n] + rates[n:] - 2 * center) <= 0.1 * np.abs(rates[:n] - rates[n:])
    eigenvalues = np.linalg.eigvals(jacobian * is_smooth.T)
    return float(np.abs(eigenvalues[eigenvalues.real < 0]).max(initial=0))


def _select_node_count(simulator: Simulator, substeps: int, min_nodes: int, thetas: Array) -> int:
    """The smallest node count, from `min_nodes` up, at which the running terms' integrals converge."""
    n_nodes = min_nodes
    while n_nodes < MAX_QUADRATURE_NODES:
        resolution = Resolution.from_counts(substeps, n_nodes)
        coarse, fine = (
            simulator.get_at_resolution(r._replace(substeps=substeps)).compute_columns(thetas, 1)
            for r in (resolution.endpoint_corrected, resolution.refine_grid())
        )
        with np.errstate(invalid="ignore", over="ignore"):
            errors, magnitudes = (np.nan_to_num(np.abs(x), posinf=0) for x in (coarse - fine, fine))
        # The mean over the trials is a floor, since relative error is uninformative for a tiny value.
        if (errors <= QUADRATURE_TOLERANCE * np.maximum(magnitudes, magnitudes.mean(axis=0))).mean(
            axis=0
        ).min() >= 0.75:
            break
        n_nodes = max(2, 2 * n_nodes)
    return min(n_nodes, MAX_QUADRATURE_NODES)


def _select_resolution(
    simulator: Simulator, thetas: Array, search: _SubstepSearch | None
) -> Resolution:
    """From the terms' sample spacings and the rollouts of `thetas`, which `search` has integrated."""
    running_terms = simulator.running_terms
    n_nodes = 2 * bool(search and running_terms)
    max_spacing = min(
        (term.max_sample_spacing for term in running_terms if term.max_sample_spacing),
        default=np.inf,
    )
    substeps = search.substeps if search else 1
    max_step_distance = simulator.policy.max_step_distance
    if search and max_step_distance is None:
        width = max((term.width for term in running_terms), default=0)
        with np.errstate(invalid="ignore", over="ignore"):
            lengths = np.linalg.norm(np.diff(search.traces[..., :width], axis=1), axis=2).max(
                axis=1
            )
        max_step_distance = float(np.quantile(np.nan_to_num(lengths, posinf=0), 0.75))
    if (
        required_nodes := min(cast(float, max_step_distance) / max_spacing, MAX_QUADRATURE_NODES)
    ) > 1:
        n_nodes = max(n_nodes, math.ceil(required_nodes))
    if any(term.max_sample_spacing is None for term in running_terms):
        n_nodes = _select_node_count(simulator, substeps, n_nodes, thetas)
    return Resolution.from_counts(substeps, n_nodes)


def select_resolution_for(simulator: Simulator, thetas: Array) -> Resolution:
    """A resolution at which the open-loop rollouts of `thetas` are accurate, for continuous dynamics."""
    return _select_resolution(
        simulator, thetas, _search_substep_count(simulator, thetas, MAX_SUBSTEPS)
    )


def select_discretization(simulator: Simulator, noise_scale: float) -> Discretization:
    """Select from trial rollouts, unless the policy sets `substeps`."""
    motion = simulator.motion
    if motion.substeps is not None:
        n_nodes = 2 * bool(motion.continuous_dynamics and simulator.running_terms)
        n_nodes = max(motion.substeps, n_nodes) * (motion.substeps > 1 or n_nodes > 0)
        return Discretization(Resolution.from_counts(max(motion.substeps, 1), n_nodes), noise_scale)
    search = None
    if motion.continuous_dynamics:
        noise_scale, search = _select_trial_scale(simulator, noise_scale)
        rate = _estimate_decay_rate(simulator) if search.error_ratio > 1 else 0.0
        time_step = simulator.model.dt
        if rate * time_step > STABILITY_LIMIT * MAX_SUBSTEPS:
            message = (
                f"the dynamics are too stiff: a time constant of {1 / rate:.3g} needs more than "
                f"{MAX_SUBSTEPS} substeps in a step of {time_step:.3g}. Replace the fast state by its "
                'steady-state value, or integrate it exactly with integrator="discrete"'
            )
            return Discretization(Resolution(), noise_scale, message)
        stable_substeps = math.ceil(rate * time_step / STABILITY_LIMIT)
        search = search._replace(substeps=max(search.substeps, stable_substeps))
    elif all(term.max_sample_spacing for term in simulator.running_terms):
        return Discretization(_select_resolution(simulator, np.zeros(0), None), noise_scale)
    thetas = generate_trial_thetas(simulator.policy, noise_scale)
    return Discretization(_select_resolution(simulator, thetas, search), noise_scale)


def retry_with_smaller_noise(attempt: Callable[[float], Result], noise_scale: float) -> Result:
    """Call `attempt(noise_scale)`, and retry with smaller scales while a user function raises."""
    for factor in (1, 0.1, 0.01):
        with suppress(RuntimeError):
            return attempt(factor * noise_scale)
    return attempt(1e-4 * noise_scale)


def generate_trial_thetas(policy: PolicyProtocol, noise_scale: float) -> Array:
    """(8, P): θ = 0, and seven fixed random draws of increasing magnitude."""
    draws = np.empty((8, policy.n_parameters))
    noise.generate_normals(0, 0, 0, draws)
    smoothed = policy.smooth_noise(draws)
    return (
        noise_scale
        * np.array([0, 0.1, 0.3, 0.5, 1, 1, 1.5, 2])[:, None]
        * (draws if smoothed is None else smoothed)
    )
