"""Maximum likelihood for a model with only quadratic costs, whose partition function has a closed form."""

from ..core.iteration import Run, SingleStepRun
from ..optimize.newton import add_gaussian_prior, minimize
from .maxent import NEWTON_FAILURE_MESSAGE, MaxEnt, build_termination_status
from .parameterization import NaturalParameterization


def is_gaussian_model(parameterization: NaturalParameterization) -> bool:
    """Whether every column is exactly quadratic in θ, and the initial Hessian is positive definite."""
    inverse = parameterization.inverse
    quadratics = (task.problem.quadratic for task in inverse.tasks)
    is_quadratic = all(
        quadratic.is_exact.all() and len(quadratic.columns) == parameterization.n_columns
        for quadratic in quadratics
    )
    return is_quadratic and inverse.gaussian_likelihood(parameterization.initial_eta) is not None


def fit_gaussian_model(parameterization: NaturalParameterization) -> Run:
    """Newton's method on the exact likelihood, repeated because the prior depends on the temperature."""
    inverse = parameterization.inverse
    likelihood = inverse.gaussian_likelihood
    eta = parameterization.initial_eta
    for _ in range(1 + 3 * parameterization.has_known_cost):
        deviations = parameterization.compute_prior_deviations(eta, 1.0)
        optimum = minimize(
            add_gaussian_prior(likelihood, deviations), eta, parameterization.constraints
        )
        eta = optimum.point
    demo_derivatives = inverse.build_demo_derivatives(*likelihood.compute_demo_derivatives(eta))
    fit_fields = parameterization.build_fit_fields(optimum, deviations, None, demo_derivatives)
    failure_reason = None if optimum.converged else NEWTON_FAILURE_MESSAGE
    status = build_termination_status(
        parameterization, eta, fit_fields["unidentified"], failure_reason
    )
    row = {name: fit_fields[name] for name in ("weights", "temperature")}
    return SingleStepRun(inverse.build_fit, status, row, method=MaxEnt.name, **fit_fields)
