"""When `learn` uses bilevel least squares, and how its args start and its result becomes a fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.iteration import Run, SingleStepRun, TerminationStatus
from ..demos.demo import Demo
from ..diagnostics.standard_errors import format_unidentified_warning
from ..model.policies.system import System
from ..model.problem import Problem
from ..solvers.ddp import find_second_order_limitation
from .base_fit import BaseFit
from .bilevel import fit_bilevel
from .checked_run import DiagnosticRun
from .inverse_dynamics import compute_state_scales, is_fully_observed
from .inverse_problem import InverseProblem
from .maxent import MaxEnt
from .observations import Observations
from .unknown_args import UnknownArgs, substitute_args


class Recordings(NamedTuple):
    """The input of `learn`, before any parameter is replaced by a number."""

    problem: Problem
    scenes: Sequence[Problem]
    demos: Sequence[Demo]
    unknown: UnknownArgs
    initial_args: Array


def find_bilevel_limitation(problem: Problem) -> str | None:
    """Why bilevel least squares cannot fit `problem`, as a sentence's predicate; None if it can."""
    if not isinstance(problem.policy, System):
        return "needs a System"
    if not problem.has_known_cost:
        return "needs a known cost, such as a control cost that is not learned"
    return find_second_order_limitation(problem)


def estimate_dynamics_args(
    scenes: Sequence[Problem], demos: Sequence[Demo], unknown: UnknownArgs
) -> Array:
    """The args that best predict each recorded state from the last state and control, if those are known."""
    from scipy.optimize import least_squares

    pairs = [
        (scene, demo)
        for scene, demo in zip(scenes, demos, strict=True)
        if len(unknown) and demo.controls is not None and is_fully_observed(scene, demo)
        and demo.controls.shape == (scene.policy.n_steps, scene.policy.n_channels)
    ]  # fmt: skip
    if not pairs:
        return unknown.initial
    scales = compute_state_scales(np.vstack([demo.positions for _, demo in pairs]))
    initial = unknown.initial / unknown.scales

    def compute_defects(point: Array) -> Array:
        values = unknown.unpack_vector(point * unknown.scales)
        simulators = {scene: substitute_args(scene, values).simulator for scene in dict(pairs)}
        defects = [
            simulators[scene].simulate_single_steps(
                np.hstack([demo.positions[:-1], np.asarray(demo.controls)])
            )[0, :, : len(scales)]
            - demo.positions[1:]
            for scene, demo in pairs
        ]
        return np.append(np.vstack(defects) / scales, 1e-9 * (point - initial))

    bounds = unknown.lower / unknown.scales, unknown.upper / unknown.scales
    result = least_squares(
        compute_defects, initial, bounds=bounds, method="dogbox", gtol=1e-14, xtol=1e-12
    )
    return np.asarray(result.x * unknown.scales)


def start_bilevel_run(
    options: MaxEnt, result_class: type[BaseFit], inverse: InverseProblem, recordings: Recordings
) -> Run:
    fit = fit_bilevel(inverse, *recordings[1:], options.bounds, options.max_iter)
    scenes = {
        scene: substitute_args(scene, fit.values)
        for scene in {recordings.problem, *recordings.scenes}
    }
    demos = inverse.demos
    is_noisy = np.ones(len(demos), bool)
    demos = replace(
        demos,
        scenes=demos.scenes and tuple(scenes[scene] for scene in dict.fromkeys(recordings.scenes)),
        thetas=fit.thetas,
        starts=fit.paths[:, 0],
        goals=fit.paths[:, -1],
        misfits=fit.misfits,
        observations=Observations.from_demos(recordings.demos, demos.recorded),
        is_noisy=is_noisy,
        is_latent=is_noisy,
    )
    fitted = InverseProblem(
        scenes[recordings.problem], demos, inverse.seed, inverse.threads, inverse.tasks
    )
    fitted.n_rollouts = inverse.n_rollouts
    converged, message = fit.status
    warning = format_unidentified_warning(fit.fields["unidentified"]) if converged else ""
    status = TerminationStatus(converged, message + warning)
    row = {"weights": fit.fields["weights"]}
    run = SingleStepRun(fitted.build_fit, status, row, method=MaxEnt.name, **fit.fields)
    return DiagnosticRun(
        fitted, result_class, "bilevel", run, noise=fit.noise, checks_residuals=False
    )
