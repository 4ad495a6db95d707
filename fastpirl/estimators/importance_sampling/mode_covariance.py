"""The covariance of Laplace's approximation at a mode of the cost."""

from ...core.arrays import Array
from ...solvers.curvature import estimate_subspace_hessian
from ...solvers.whitened_cost import WhitenedCost, compute_whitening_matrix

# A direction of zero or negative curvature gets this multiple of the deviation in `initial_factor`.
MAX_DEVIATION_RATIO = 4.5


def compute_laplace_factor(whitened: WhitenedCost, theta: Array, initial_factor: Array) -> Array:
    """A covariance factor at the minimum θ, by finite differences along the columns of `initial_factor`."""
    return initial_factor @ compute_whitening_matrix(
        estimate_subspace_hessian(whitened.compute_theta_costs, theta, initial_factor),
        MAX_DEVIATION_RATIO**-2,
    )


def compute_refined_laplace_factor(whitened: WhitenedCost, theta: Array) -> Array:
    """Two passes of `compute_laplace_factor`, for a mode whose scale is unknown."""
    return compute_laplace_factor(
        whitened, theta, compute_laplace_factor(whitened, theta, whitened.axes)
    )
