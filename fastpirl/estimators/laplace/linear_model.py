"""The exact likelihood of recordings, where the costs are quadratic and the path is linear in δ = (θ, x).

Given the start x, θ has the density exp(−cost/λ)/Z(x). Each column is then seen through its own white
noise. x has a wide Gaussian prior. A demo is split into k independent blocks of d columns each.
"""

from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import Array, build_block_diagonal, matvec
from ...optimize.cholesky import compute_inverse_cholesky

# The relative precision of a sensor's degrees of freedom, which are a difference of two traces.
FREEDOM_RESOLUTION = float(np.sqrt(np.finfo(float).eps))


class LinearGaussianModel(NamedTuple):
    """Leading axes of length one are shared."""

    gradients: Array  # (n, k, C, Z)
    hessians: Array  # (n, k, C, Z, Z)
    hessian_regularization: (
        Array  # (n, k, B, B): added to the cost's Hessian in θ, to give it a minimum
    )
    grams: Array  # (n, k, d, Z, Z); with the next two, as in `Observations.linearised`
    weighted_residuals: Array  # (n, k, d, Z)
    residual_squares: Array  # (n, k, d)
    observation_counts: Array  # (n, k, d)
    theta_precision: Array  # (n, k, B, B): the precision of θ, where it is known
    start_prior_means: Array  # (n, k, X): the prior's mean of x
    start_prior_deviations: Array  # (n, k, X)
    # Where controls are held at a bound: the projector (n, k, B, B) onto the directions that are
    # free, and the step (n, k, Z) that puts the others there.
    free_projector: Array | None = None
    active_bound_steps: Any = 0.0


def compute_whitening_matrix(curvature: Array, free: Array | None) -> Array:
    """W such that WᵀW is the inverse of the curvature, within the directions that are free."""
    if free is None:
        return compute_inverse_cholesky(curvature)[0]
    held = (np.eye(free.shape[-1]) - free) * np.abs(curvature).mean(axis=(-1, -2), keepdims=True)
    return np.asarray(compute_inverse_cholesky(free @ curvature @ free + held)[0] @ free)


class Posterior:
    """Of δ = mode + `root` @ u, where u = (ε, ξ) is standard normal before the recording is seen.

    Raises `LinAlgError` if the cost has no minimum.
    """

    def __init__(
        self, model: LinearGaussianModel, weights: Array, temperature: float, variances: Array
    ) -> None:
        self.model = model
        self.weights = weights
        self.temperature = temperature
        count, n_blocks, _, size = model.gradients.shape
        b = model.hessian_regularization.shape[-1]
        self.n_block_parameters = b
        self.variances = variances.reshape(n_blocks, -1)
        hessian = np.einsum("j,nkjab->nkab", weights, model.hessians)
        slope = weights @ model.gradients
        curvature = hessian[..., :b, :b] + model.hessian_regularization
        mode = np.zeros((count, n_blocks, size))
        prior = np.zeros((count, n_blocks, size))
        self.whitening_matrix = compute_whitening_matrix(curvature, model.free_projector)
        if model.free_projector is not None:
            mode += model.active_bound_steps
            slope = slope + matvec(hessian, mode)
        axes = self.whitening_matrix.mT
        spreads = model.start_prior_deviations[:, :, None]
        self.prior_factor = root = np.zeros((max(len(axes), len(spreads)), n_blocks, size, size))
        root[..., :b, :b] = np.sqrt(temperature) * axes
        root[..., b:, b:] = np.eye(size - b) * spreads
        root[..., :b, b:] = -axes @ (self.whitening_matrix @ hessian[..., :b, b:]) * spreads
        mode[..., :b] -= matvec(axes, matvec(self.whitening_matrix, slope[..., :b]))
        prior[..., b:] = model.start_prior_means / model.start_prior_deviations
        self.observation_precision = np.einsum("kc,nkcab->nkab", 1 / self.variances, model.grams)
        self.observation_precision[..., :b, :b] += model.theta_precision
        pull = np.einsum("kc,nkca->nka", 1 / self.variances, model.weighted_residuals) - matvec(
            self.observation_precision, mode
        )
        self.inverse_cholesky, log_volumes = compute_inverse_cholesky(
            np.eye(size) + root.mT @ self.observation_precision @ root
        )
        mean = matvec(
            self.inverse_cholesky.mT,
            matvec(self.inverse_cholesky, matvec(root.mT, pull) + prior),
        )
        self.mean_steps = mode + matvec(root, mean)
        self.whitened_mean = mean[..., :b]
        # The cheapest δ from the same start.
        self.optimal_steps = mode + matvec(root[..., b:], mean[..., b:])
        self.residual_gradients = model.weighted_residuals - matvec(
            model.grams, self.mean_steps[:, :, None]
        )
        self.misfits = np.maximum(
            model.residual_squares
            - matvec(model.weighted_residuals + self.residual_gradients, self.mean_steps),
            0,
        )
        known = (
            matvec(model.theta_precision, self.mean_steps[..., :b]) * self.mean_steps[..., :b]
        ).sum(axis=2)
        seen = (
            self.misfits / self.variances
            + model.observation_counts * np.log(2 * np.pi * self.variances)
        ).sum(axis=2)
        self.deviances = (((mean - prior) ** 2).sum(axis=2) + known + seen + 2 * log_volumes).sum(
            axis=1
        )

    @property
    def log_priors(self) -> Array:
        """(n,): the model's log density of each posterior mean θ, if no control is held."""
        widths = np.einsum(
            "nkaa->nka",
            self.prior_factor[..., : self.n_block_parameters, : self.n_block_parameters],
        ) * np.sqrt(2 * np.pi)
        return np.asarray(-(self.whitened_mean**2 / 2 + np.log(widths)).sum(axis=(1, 2)))


class ScoreStatistics:
    """Each demo's gradient of −ln L by (w, λ, σ²), and its average information (Gilmour et al. 1995)."""

    def __init__(self, own: Posterior) -> None:
        model = own.model
        b = own.n_block_parameters
        temperature = own.temperature
        variances = own.variances
        spread = own.inverse_cholesky.mT @ own.inverse_cholesky
        seen = np.eye(b) - spread[..., :b, :b]
        self.whitened_mean_covariances = seen
        self.covariances = own.prior_factor @ spread @ own.prior_factor.mT
        # The posterior's covariance less the model's, at the same starts. Formed so, it does not cancel.
        reduction = np.array(spread)
        reduction[..., :b, :b] = -seen
        reduction[..., b:, b:] = 0
        reduction = own.prior_factor @ reduction @ own.prior_factor.mT
        axes = own.whitening_matrix.mT
        root = np.sqrt(temperature)
        shifts = (
            (model.gradients + matvec(model.hessians, own.optimal_steps[:, :, None]))[..., :b]
            @ axes
            / root
        )
        bends = (
            matvec(model.hessians[..., :b, :b], matvec(axes, own.whitened_mean)[:, :, None]) @ axes
        )
        by_weights = matvec(shifts + bends / 2, own.whitened_mean) + _compute_product_traces(
            model.hessians, reduction
        ) / (2 * temperature)
        # The degrees of freedom that the model, and that each sensor, has to explain.
        self.model_dof = np.einsum("nkaa->nka", seen)
        self.model_squares = own.whitened_mean**2
        # Where the path interpolates a column, its degrees of freedom and its residual are both
        # rounding error. A residual with no degrees of freedom would be a gradient with no curvature.
        sensor_freedom = (
            model.observation_counts
            - _compute_product_traces(model.grams, self.covariances) / variances
        )
        resolution = FREEDOM_RESOLUTION * model.observation_counts
        self.sensor_dof = np.maximum(sensor_freedom, resolution)
        self.sensor_squares = np.where(sensor_freedom > resolution, own.misfits / variances, 0)
        count = len(spread)
        n_columns = model.gradients.shape[2]
        self.gradients = np.column_stack([
            by_weights.sum(axis=1),
            (self.model_dof - self.model_squares).sum(axis=(1, 2)) / (2 * temperature),
            ((self.sensor_dof - self.sensor_squares) / (2 * variances)).reshape(count, -1),
        ])  # fmt: skip
        working = np.concatenate([-bends, own.whitened_mean[:, :, None] / temperature], axis=2)
        sensors = own.residual_gradients @ own.prior_factor / variances[..., None] ** 2
        across = (sensors @ spread[..., :b] @ working.mT).reshape(count, variances.size, -1)
        within = np.eye(variances.shape[1]) * (self.sensor_squares / variances**2)[..., None]
        within = build_block_diagonal(within - sensors @ spread @ sensors.mT, variances.size)
        top = (working @ seen @ working.mT).sum(axis=1)
        self.informations = np.block([[top, across.mT], [across, within]]) / 2
        self.informations[:, :n_columns, :n_columns] += (shifts @ seen @ shifts.mT).sum(axis=1)
        # Fisher's own diagonal for λ and σ², with which a Newton step is right from far away.
        by_sensors = (
            self.sensor_dof**2 / np.maximum(model.observation_counts, 1) / variances**2
        ).reshape(count, -1)
        self.expected_information = (
            np.column_stack([(seen**2).sum(axis=(1, 2, 3)) / temperature**2, by_sensors]) / 2
        )


def compute_column_moments(own: Posterior, covariances: Array) -> tuple[Array, Array]:
    """What θ's posterior spread adds to each demo's mean columns (n, C), and their covariance (n, C, C)."""
    model = own.model
    b = own.n_block_parameters
    spreads = covariances[..., :b, :b]
    slopes = (model.gradients + matvec(model.hessians, own.mean_steps[:, :, None]))[..., :b]
    bends = model.hessians[..., :b, :b] @ spreads[:, :, None]
    squares = np.einsum("nkiab,nkjba->nij", bends, bends) / 2
    return np.einsum("nkjaa->nj", bends) / 2, (slopes @ spreads @ slopes.mT).sum(axis=1) + squares


def _compute_product_traces(matrices: Array, other: Array) -> Array:
    return matvec(matrices.reshape(*matrices.shape[:3], -1), other.reshape(*other.shape[:2], -1))
