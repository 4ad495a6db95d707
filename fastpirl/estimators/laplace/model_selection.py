"""The choice of the latent-path model for Laplace's approximation."""

import numpy as np

from ...model.problem import Problem
from ..tasks import FittedDemos
from .multiple_shooting import MultipleShootingModel
from .path_models import LatentPathModel, LinearDmpModel

# Above this size, noise-free demos use importance sampling, which stores no derivatives.
MAX_DERIVATIVE_ELEMENTS = 2**27


def select_path_model(
    problem: Problem, demos: FittedDemos, is_noisy: bool
) -> type[LatentPathModel] | None:
    """The model that infers the demos' paths; None if θ is taken as observed."""
    policy = problem.policy
    plant = problem.plant
    if problem.simulator.builder.external_features or not len(policy.start):
        return None
    if policy.goal is not None and (plant is None or plant.is_exact_tracker):
        quadratic = problem.quadratic
        is_quadratic = (
            quadratic.is_exact.all()
            and len(quadratic.columns) == len(problem.names) + problem.has_known_cost
        )
        if (is_noisy and is_quadratic) or (
            policy.is_pinned and not problem.has_known_cost and len(quadratic.columns)
        ):
            return LinearDmpModel
    if not problem.simulator.is_stepwise:
        return None
    if (bounds := policy.parameter_bounds) is not None and not is_noisy:
        max_violation = np.abs(demos.thetas - np.clip(demos.thetas, *bounds)).max()
        if max_violation > 1e-6 * problem.noise_scale:
            return None
    n_elements = (
        len(demos)
        * (len(problem.names) + 2 * len(policy.start) + 8)
        * (problem.n_parameters + len(policy.start)) ** 2
    )
    return (
        MultipleShootingModel
        if is_noisy
        or (not problem.simulator.motion.is_affine and n_elements < MAX_DERIVATIVE_ELEMENTS)
        else None
    )
