"""The covariance and the identifiability of the weights, for every estimator."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..core.arrays import Array
from ..optimize.newton import LinearConstraints, Optimum, compute_inverse_sqrt
from .jackknife import DemoDerivatives, compute_jackknife_shifts

__all__ = ["DemoDerivatives", "compute_uncertainty_fields", "format_unidentified_warning"]

# A weight is unidentified if its posterior variance exceeds this fraction of its prior variance, and
# its standard error exceeds this fraction of its magnitude.
IDENTIFIABILITY_THRESHOLD = 0.05
MAX_MISSING_INFORMATION = 0.99


def compute_uncertainty_fields(
    optimum: Optimum,
    deviations: Array,
    names: tuple[str, ...],
    *,
    jacobian: Array | None = None,
    gradient_noise: Array | None = None,
    by_demo: DemoDerivatives | None = None,
    constraints: LinearConstraints | None = None,
    box: ArrayLike | None = None,
    score_variance: Array | None = None,
) -> dict[str, Any]:
    """Fields of an `Estimate`. Each standard error is the larger of the Laplace and jackknife estimates.

    The optimum has K coordinates, of which the first F parameterise the weights, and its gradient and
    Hessian include the prior. `deviations` (K,) are the prior's standard deviations, or infinite.
    `jacobian` (F, K) is that of the weights by the coordinates; an extra row gives the temperature.
    `gradient_noise` is the Monte Carlo covariance of the gradient. `constraints` are on the
    coordinates, and `box` (2, F) bounds the weights. `score_variance` is the model's variance of the
    gradient, for an objective that is not a true likelihood.
    """
    if by_demo is not None and by_demo.missing_information is not None:
        optimum, by_demo = _subtract_missing_information(optimum, by_demo)
    n_weights = len(names)
    inverse_sqrt = compute_inverse_sqrt(optimum.quadratic_model.hessian)
    jacobian = np.eye(n_weights, len(inverse_sqrt)) if jacobian is None else jacobian
    covariance_factor = jacobian @ inverse_sqrt
    sensitivity = covariance_factor @ inverse_sqrt.T
    covariance = (
        covariance_factor @ covariance_factor.T
        if score_variance is None
        else sensitivity @ score_variance @ sensitivity.T
    )
    # Only the weights are tested: the demos may determine them and not the temperature.
    coordinate_errors = np.sqrt(covariance.diagonal()[:n_weights]) / np.abs(
        jacobian.diagonal()[:n_weights]
    )
    is_unidentified = (
        coordinate_errors > IDENTIFIABILITY_THRESHOLD**0.5 * deviations[:n_weights]
    ) & (coordinate_errors > IDENTIFIABILITY_THRESHOLD * np.abs(optimum.point[:n_weights]))
    fields: dict[str, Any] = {"unidentified": tuple(itertools.compress(names, is_unidentified))}
    if by_demo is not None:
        fields["n_groups"] = by_demo.n_groups
        if fields["n_groups"] > 1:
            shifts = (
                compute_jackknife_shifts(optimum, deviations, by_demo, constraints) @ jacobian.T
            )
            jackknife = (1 - 1 / len(shifts)) * shifts.T @ shifts
            is_jackknife_larger = (jackknife.diagonal() > covariance.diagonal())[:n_weights]
            fields["degrees_of_freedom"] = np.where(is_jackknife_larger, len(shifts) - 1, np.inf)
            covariance = _combine_covariances(covariance, jackknife)
    if gradient_noise is not None:
        sampling_covariance = sensitivity @ gradient_noise @ sensitivity.T
        covariance = covariance + sampling_covariance
        fields["mc_error"] = np.sqrt(np.abs(sampling_covariance.diagonal()[:n_weights]))
    if len(covariance) > n_weights:
        fields["temperature_stderr"] = float(np.sqrt(np.abs(covariance[n_weights, n_weights])))
    if box is not None and np.isfinite(box).any():
        fields["bounds"] = np.array(box, float)
    return fields | {"covariance": covariance[:n_weights, :n_weights]}


def _subtract_missing_information(
    optimum: Optimum, by_demo: DemoDerivatives
) -> tuple[Optimum, DemoDerivatives]:
    """Louis's identity: observed information = complete information − missing information."""
    hessian = optimum.quadratic_model.hessian
    missing = by_demo.missing_information
    assert missing is not None and by_demo.informations is not None
    whitening = compute_inverse_sqrt(hessian)
    max_fraction = np.linalg.eigvalsh(whitening.T @ missing.sum(axis=0) @ whitening)[-1]
    # The two are estimated separately, so their difference need not be positive definite.
    missing = missing * (MAX_MISSING_INFORMATION / max(max_fraction, MAX_MISSING_INFORMATION))
    model = optimum.quadratic_model._replace(hessian=hessian - missing.sum(axis=0))
    return optimum._replace(quadratic_model=model), by_demo._replace(
        informations=by_demo.informations - missing
    )


def _combine_covariances(model: Array, jackknife: Array) -> Array:
    """A covariance whose diagonal is the elementwise maximum of those of `model` and `jackknife`.

    Its correlations are those of the envelope, which takes the larger variance along each generalised
    eigenvector. With few groups, the envelope's own variances would sum the noise of all eigenvectors.
    """
    whitening = compute_inverse_sqrt(model)
    eigenvalues, eigenvectors = np.linalg.eigh(whitening.T @ jackknife @ whitening)
    axes = model @ whitening @ eigenvectors
    envelope = model + (axes * np.maximum(eigenvalues - 1, 0)) @ axes.T
    scale = np.sqrt(np.maximum(model.diagonal(), jackknife.diagonal()) / envelope.diagonal())
    return envelope * scale * scale[:, None]


def format_unidentified_warning(names: tuple[str, ...]) -> str:
    if not names:
        return ""
    return (
        f" The demos cannot identify {', '.join(names)}: the prior determines each such weight."
        " Remove redundant features, or add demos in which these features vary."
    )
