"""The covariance of the exploration noise, and standard normals by (seed, stream, sample)."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from ..kernels import noise as noise_kernels
from ..model.problem import Problem


class HasTheta(Protocol):
    """An earlier result, such as a `Solution`."""

    @property
    def theta(self) -> Array: ...


def draw_normals(seed: int, stream: int, n_samples: int, size: int, first: int = 0) -> Array:
    out = np.empty((n_samples, size))
    noise_kernels.generate_normals(seed, stream, first, out)
    return out


def derive_seed(seed: int, index: int) -> int:
    """A seed for a run's nested job number `index`, whose noise must differ from the run's own."""
    return (seed + 0x9E3779B97F4A7C15 * (index + 1)) % 2**63


def compute_noise_factors(problem: Problem, noise: Array | float | None) -> tuple[Array, Array]:
    """Cholesky factors of the noise across the channels (U, U) and across the bases (B, B).

    `noise` is a covariance shaped like R, or a standard deviation. The latter gives the paper's
    Σ = γR⁻¹, with γ such that the mean variance is noise². With None, each control has its own scale.
    """
    policy = problem.policy
    shape = problem.R.shape
    if noise is None:
        default = policy.compute_default_noise(problem.R, problem.control_cost is not None)
        if default is not None:
            return policy.build_noise_factors(default)
    if noise is None or np.ndim(noise) == 0:
        deviation = (
            problem.noise_scale
            if noise is None
            else validation.validate_positive("noise", noise, True)
        )
        factor = deviation * problem.noise_cholesky
    elif np.ndim(noise) == 1:
        deviations = validation.validate_array("noise", noise, policy.n_channels)
        if (deviations < 0).any():
            raise ValueError(f"noise must not be negative, but is {deviations}")
        return np.diag(deviations), policy.build_noise_factors(problem.noise_cholesky)[1]
    else:
        factor = validation.validate_and_factorize_spd(
            "noise", validation.validate_array("noise", noise, *shape)
        )
    return policy.build_noise_factors(factor)


def compute_parameter_scales(problem: Problem) -> Array:
    """(P,): the standard deviation of each parameter that changes the path appreciably."""
    policy = problem.policy
    scales = policy.compute_channel_scales(problem.R if problem.control_cost else None)
    return np.repeat(scales, policy.n_bases)


def validate_optional_array(name: str, value: ArrayLike | HasTheta | None) -> Array | float | None:
    """`value` as None, a float or an array. Of an earlier result, its attribute `name` is used."""
    if value is None:
        return None
    values = validation.validate_array(name, getattr(value, name, value))
    return values if values.ndim else float(values)


def validate_initial_theta(
    problem: Problem, theta: ArrayLike | HasTheta | None, name: str = "theta"
) -> Array:
    """Validated parameters from an array or an earlier result; zero for None."""
    if theta is None:
        return np.zeros(problem.n_parameters)
    return np.array(
        validation.validate_array(name, getattr(theta, "theta", theta), problem.n_parameters)
    )


def adapt_noise_level(level: float, is_better: bool) -> float:
    """Success-based step-size control of the noise's scale: up after an improvement, else down."""
    return min(max(level * (1.3 if is_better else 0.6), 1e-6), 1.0)
