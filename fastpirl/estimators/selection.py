"""The choice of the algorithm that `learn` runs, from its `method` and the problem."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..core.iteration import Run, SingleStepRun, TerminationStatus, build_method_options
from ..diagnostics.standard_errors import format_unidentified_warning
from ..model.problem import Problem
from .apprenticeship import Apprenticeship, MaxMarginRun
from .base_fit import BaseFit
from .bilevel_run import Recordings, find_bilevel_limitation, start_bilevel_run
from .checked_run import DiagnosticRun
from .cost_updating import CostUpdatingEstimator, CostUpdatingRun
from .feedback_expansion import supports_feedback_expansion
from .gaussian_fit import fit_gaussian_model, is_gaussian_model
from .importance_sampling.adaptive_sampling import ImportanceSamplingRun
from .inverse_problem import InverseProblem
from .kkt import STATIONARITY_TOLERANCE, InverseKKT, compute_gradient_grams, solve_stationarity
from .laplace.fitting import LaplaceFit, fit_laplace_approximation
from .laplace.model_selection import select_path_model
from .local_sampling import LocalSampling
from .maxent import MaxEnt
from .obstacle_free import use_obstacle_free_reference
from .outlier_detection import build_subset_problem, detect_outlier_demos
from .parameterization import NaturalParameterization
from .tracking import is_large_robot

EstimatorOptions = MaxEnt | CostUpdatingEstimator | LocalSampling | Apprenticeship | InverseKKT
MIN_TEMPERATURE_MESSAGE = (
    " The demos are optimal to within their noise, so the temperature is at its floor."
)


class EstimatorFactory(NamedTuple):
    """Adapts `select_estimator` to the interface that `iterate_method` requires."""

    start_run: Callable[[InverseProblem, BaseFit | None], Run]
    max_iter: int


def build_estimator_options(method: str, options: Mapping[str, Any]) -> EstimatorOptions:
    """Validate the `method` and `options` arguments of `learn`."""
    classes: list[type[EstimatorOptions]] = [
        MaxEnt,
        CostUpdatingEstimator,
        LocalSampling,
        Apprenticeship,
        InverseKKT,
    ]
    return build_method_options(classes, method, options)


def select_estimator(
    options: EstimatorOptions,
    result_class: type[BaseFit],
    recordings: Recordings,
    inverse: InverseProblem,
    last: BaseFit | None,
) -> Run:
    """Start the algorithm for `options` and `inverse`, or resume it from the unfinished fit `last`.

    The run's results are instances of `result_class`, with the algorithm's name in `algorithm`.
    """
    inverse = use_obstacle_free_reference(inverse, last)
    add_diagnostics = partial(DiagnosticRun, inverse, result_class)
    _validate_method_support(options, recordings)
    if isinstance(options, MaxEnt):
        if inverse.demos.is_segment is not None:
            return add_diagnostics("inverse_kkt", _start_segment_run(options, inverse))
        if _needs_bilevel(recordings):
            return start_bilevel_run(options, result_class, inverse, recordings)
    if isinstance(options, CostUpdatingEstimator):
        return add_diagnostics("cost_updating", CostUpdatingRun(options, inverse, last))
    if isinstance(options, Apprenticeship):
        return add_diagnostics("apprenticeship", MaxMarginRun(options, inverse, last))
    if isinstance(options, LocalSampling):
        return add_diagnostics("local_sampling", options.start_run(inverse, last))
    if isinstance(options, InverseKKT):
        return add_diagnostics("inverse_kkt", options.start_run(inverse, last))

    # method="maxent": the algorithms differ in how they compute the partition function.
    parameterization = NaturalParameterization(inverse, options.prior, options.bounds)
    if _has_redundant_parameters(inverse.problem):
        return add_diagnostics("none", _build_undefined_likelihood_run(parameterization))
    is_noisy = inverse.demos.is_noisy is not None
    model_class = select_path_model(inverse.problem, inverse.demos, is_noisy)
    if model_class is None:
        prefix = ""
        noise = None
        is_outlier = detect_outlier_demos(inverse, parameterization.weight_bounds)
        inliers = (
            build_subset_problem(inverse, np.flatnonzero(~is_outlier), inverse.tasks)
            if is_outlier.any()
            else inverse
        )
    else:
        laplace = fit_laplace_approximation(model_class, parameterization, options)
        noise = laplace.noise
        is_outlier = laplace.is_outlier
        # A linear path model does not estimate the weights of non-quadratic features.
        has_all_weights = laplace.scoring.is_free[: inverse.n_weights].all()
        has_failed = laplace.failure_reason is not None and not laplace.scoring.path_model.is_linear
        # Importance sampling conditions on each start, which is latent in a noisy demo of a System.
        can_sample = inverse.problem.policy.goal is not None or not is_noisy
        # Only importance sampling leaves an unfinished fit, so a resumed run continues with it.
        if has_all_weights and not (has_failed and can_sample) and last is None:
            run = _build_laplace_run(laplace, inverse)
            return add_diagnostics("laplace", run, is_outlier, noise)
        # The handover: the posterior means of θ from Laplace's approximation become the demos.
        prefix = "laplace+"
        inliers = laplace.build_imputed_problem(inverse)

    parameterization = NaturalParameterization(inliers, options.prior, options.bounds)
    if is_gaussian_model(parameterization):
        run = fit_gaussian_model(parameterization)
        return add_diagnostics(prefix + "gaussian", run, is_outlier, noise)
    run = ImportanceSamplingRun(options, parameterization, last)
    return add_diagnostics(prefix + "importance_sampling", run, is_outlier, noise)


def _needs_bilevel(recordings: Recordings) -> bool:
    """Laplace's approximation has no constraints or unknown args, and is cubic in a robot's controls."""
    has_constraints = any(scene.constraint_model for scene in recordings.scenes)
    return has_constraints or len(recordings.unknown) > 0 or is_large_robot(recordings.problem)


def _validate_method_support(options: EstimatorOptions, recordings: Recordings) -> None:
    """Raise if the method would ignore a parameter, a constraint or a segment's free end."""
    problem = recordings.problem
    has_segments = any(demo.is_segment for demo in recordings.demos)
    has_constraints = any(scene.constraint_model for scene in recordings.scenes)
    uses_kkt = isinstance(options, InverseKKT) or (isinstance(options, MaxEnt) and has_segments)
    if len(recordings.unknown) and (uses_kkt or not isinstance(options, MaxEnt)):
        raise ValueError("a Parameter needs the default method, and demos that are not segments")
    if not (has_segments or has_constraints or len(recordings.unknown)):
        return
    subject = "learning with segments, constraints or a Parameter"
    if uses_kkt:
        limitation = (
            None if supports_feedback_expansion(problem) else "needs a System without n_basis"
        )
    elif isinstance(options, MaxEnt):
        limitation = find_bilevel_limitation(problem)
    else:
        limitation = 'needs the default method or method="kkt"'
    if limitation:
        raise ValueError(f"{subject} {limitation}")


def _start_segment_run(options: MaxEnt, inverse: InverseProblem) -> Run:
    """Inverse KKT, which converges only if the segments are stationary and determine the weights."""
    grams = compute_gradient_grams(inverse)
    if not np.isfinite(grams).all():
        raise ValueError("segments need features that are finite and smooth around the demos")
    gram = grams.sum(axis=0)
    weights = solve_stationarity(inverse, gram, options.bounds)
    column_weights = np.append(weights, 1)
    residual = column_weights @ gram @ column_weights / (gram.diagonal() @ column_weights**2)
    unidentified = tuple(np.array(inverse.problem.names)[gram.diagonal()[:-1] == 0].tolist())
    is_stationary = bool(residual < STATIONARITY_TOLERANCE)
    message = (
        "Solved."
        if is_stationary
        else (
            "The segments are not exactly optimal, so their weights are biased. Pass whole movements."
        )
    )
    status = TerminationStatus(is_stationary, message + format_unidentified_warning(unidentified))
    fields = {"method": options.name, "weights": weights, "unidentified": unidentified}
    return SingleStepRun(inverse.build_fit, status, {"weights": weights}, **fields)


def _has_redundant_parameters(problem: Problem) -> bool:
    """Whether a direction of θ changes neither the path nor a cost, so that Z is infinite.

    A control is constant over a step, so a path depends on at most n_steps combinations of the bases.
    """
    policy = problem.policy
    if policy.n_bases <= policy.n_steps:
        return False
    hessians = problem.quadratic.hessians
    return bool((np.linalg.matrix_rank(hessians, hermitian=True) < policy.block_size).all())


def _build_undefined_likelihood_run(parameterization: NaturalParameterization) -> Run:
    inverse = parameterization.inverse
    policy = inverse.problem.policy
    weights = np.clip(np.zeros(inverse.n_weights), *parameterization.weight_bounds)
    status = TerminationStatus(
        False,
        f"No weights were estimated: with n_basis={policy.n_bases} and n_steps={policy.n_steps}, "
        "some parameters have no cost and no effect, so the likelihood is not defined. Use at most "
        "as many bases as steps.",
    )
    row = {"weights": weights}
    return SingleStepRun(inverse.build_fit, status, row, method=MaxEnt.name, weights=weights)


def _build_laplace_run(laplace: LaplaceFit, inverse: InverseProblem) -> Run:
    scoring = laplace.scoring
    fit_fields = scoring.build_fit_fields(inverse.demos.groups)
    fit_fields["goodness_of_fit"] = laplace.goodness_of_fit
    success_message = "Converged." + MIN_TEMPERATURE_MESSAGE * scoring.is_at_min_temperature
    status = TerminationStatus(
        laplace.failure_reason is None,
        (laplace.failure_reason or success_message)
        + format_unidentified_warning(fit_fields["unidentified"])
        + inverse.format_single_demo_warning(),
    )
    row = {name: fit_fields[name] for name in ("weights", "temperature")}
    return SingleStepRun(
        inverse.build_fit, status, row, method=MaxEnt.name, state=laplace.state, **fit_fields
    )
