"""The log density of demos under a fit: of their recordings if its demos were noisy, otherwise of θ."""

from collections.abc import Callable

import numpy as np

from ..core.arrays import Array
from ..model.problem import Problem
from .importance_sampling.distribution import PathDistribution
from .laplace.linear_model import Posterior
from .laplace.model_selection import select_path_model
from .laplace.multiple_shooting import MultipleShootingModel
from .laplace.path_models import LatentPathModel, LikelihoodParameters
from .observations import MIN_RELATIVE_NOISE
from .tasks import FittedDemos

MAX_RELINEARIZATIONS = 20
STEP_TOLERANCE = 1e-3


def _fit_posterior(path_model: LatentPathModel, parameters: LikelihoodParameters) -> Posterior:
    def relinearize_until_converged() -> Posterior:
        for _ in range(MAX_RELINEARIZATIONS):
            posterior = Posterior(path_model.build_linear_model(parameters), *parameters)
            if path_model.update_linearization(posterior).max() < STEP_TOLERANCE:
                break
        return posterior

    if isinstance(path_model, MultipleShootingModel):
        path_model.start_tracking_optima(relinearize_until_converged())
    return relinearize_until_converged()


def compute_log_densities(
    problem: Problem,
    demos: FittedDemos,
    parameters: LikelihoodParameters,
    build_distribution: Callable[[Problem], PathDistribution],
    is_sampled: bool,
) -> Array:
    """(n,): the log density of each demo.

    `parameters.variances` are 0 for exact demos, NaN in an unobserved column, and None if unknown.
    """
    tasks = demos.build_tasks(problem)
    log_densities = np.zeros(len(demos))
    observations = demos.observations
    is_noisy = parameters.variances is not None and (parameters.variances > 0).any()
    model_class = select_path_model(problem, demos, is_noisy=True) if is_noisy else None
    thetas = demos.thetas
    if (
        is_noisy
        and (np.isnan(parameters.variances) & ~np.isnan(demos.recorded).all(axis=(0, 1))).any()
    ):
        raise ValueError(
            "demos observe a state that the fit's demos did not, so its noise variance is unknown"
        )
    if model_class is not None:
        path_model = model_class(problem, demos, tasks, is_recorded=True)
        posterior = _fit_posterior(
            path_model, parameters._replace(variances=np.nan_to_num(parameters.variances, nan=1.0))
        )
        log_densities = -posterior.deviances / 2
        if not is_sampled:
            return log_densities
        # Chib's identity: at the posterior mode of θ, the full model's density replaces the Gaussian's.
        thetas = path_model.thetas + posterior.mean_steps[
            ..., : posterior.n_block_parameters
        ].reshape(len(demos), -1)
        log_densities -= posterior.log_priors
    elif parameters.variances is not None and observations is not None:
        variances = np.fmax(
            parameters.variances, (MIN_RELATIVE_NOISE * observations.coordinate_deviations) ** 2
        )
        log_densities -= (demos.misfits / variances).sum(axis=1) / 2
    for task in tasks:
        distribution = build_distribution(task.problem)
        columns = task.problem.simulator.compute_columns(thetas[task.demo_indices])
        log_densities[task.demo_indices] -= (
            columns @ distribution.eta + distribution.compute_log_partition()
        )
    return log_densities
