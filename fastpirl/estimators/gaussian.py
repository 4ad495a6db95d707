"""The model with only its quadratic features, which is Gaussian and needs no rollouts."""

from collections.abc import Sequence

import numpy as np

from ..core.arrays import Array, block_matvec, build_block_diagonal, matvec
from ..kernels.moments import apply_affine_map
from ..model.problem import Problem
from ..optimize.newton import QuadraticModel
from ..solvers.whitened_cost import compute_whitening_matrix
from .tasks import Task


def apply_affine_transform(rows: Array, matrix: Array, offset: Array) -> Array:
    out = np.empty((len(rows), len(matrix)))
    apply_affine_map(rows, np.array(matrix, order="C"), np.array(offset), 0, out)
    return out


def compute_base_gaussian(problem: Problem, eta: Array) -> tuple[Array, Array]:
    """The mean and a square root of the covariance of the model without its non-quadratic features.

    Directions that no quadratic cost constrains get a standard deviation of several `noise_scale`.
    """
    hessian, gradient = problem.quadratic.compute_weighted_sum(eta)
    ridge = 1 / problem.noise_scale**2
    if hessian.any():
        ridge = min(ridge / 100, 1e-3 * np.einsum("kii->ki", hessian).mean())
    # A calibrated feature constrains every direction, in each coordinate's own units.
    is_calibrated = any(
        feature.is_calibrated and eta[span.start] > 0 for feature, span in problem.feature_slices
    )
    is_definite = is_calibrated or np.linalg.eigvalsh(hessian).min() > 1e-6 * ridge
    factor = compute_whitening_matrix(hessian, 0.0 if is_definite else ridge)
    return -block_matvec(factor, block_matvec(factor, gradient)), build_block_diagonal(
        factor, len(gradient)
    )


def _compute_hessian_key(hessians: Array) -> bytes:
    """A key that Hessians (Q, k, b, b) share if they differ by rounding alone."""
    exponents = np.frexp(np.abs(hessians).max(axis=(1, 2, 3), keepdims=True))[1]
    return bytes(exponents) + bytes(np.rint(np.ldexp(hessians, 36 - exponents)).astype(np.int64))


class GaussianLikelihood:
    """−ln L as a function of the weights η on the columns `Quadratic.columns`.

    It works on the Hessians' diagonal blocks. Tasks that differ only in their endpoints or in their
    non-quadratic features have equal Hessians, which are stored and factorised once.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        quadratics = [task.problem.quadratic for task in tasks]
        self.columns = quadratics[0].columns
        self.n_parameters = tasks[0].thetas.shape[1]
        self.demo_counts = np.array([len(task.thetas) for task in tasks], dtype=float)
        indices_by_key: dict[bytes, int] = {}
        self.hessian_indices = np.array(
            [
                indices_by_key.setdefault(
                    _compute_hessian_key(quadratic.hessians), len(indices_by_key)
                )
                for quadratic in quadratics
            ]
        )
        first_indices = np.unique(self.hessian_indices, return_index=True)[1]
        self.hessians = np.array(
            np.broadcast_arrays(*(quadratics[k].hessians for k in first_indices))
        )
        gradients, centered_columns = zip(*map(self._centre_task_columns, tasks), strict=True)
        self.gradients = np.array(gradients)
        self.centered_columns = np.concatenate(centered_columns)
        self.centered_column_sums = self.centered_columns.sum(axis=0)

    def _centre_task_columns(self, task: Task) -> tuple[Array, Array]:
        """The gradients (Q, U, b) at the task's mean θ, and its demos' columns (n, Q) minus those there.

        Subtracting `task.columns` would cause catastrophic cancellation. They are used only where they
        differ from the values at θ by more than rounding, as posterior means over a latent θ do.
        """
        quadratic = task.problem.quadratic
        centre = task.thetas.mean(axis=0)
        shape = -1, self.n_parameters // quadratic.hessians.shape[-1], quadratic.hessians.shape[-1]
        points = np.vstack([centre, task.thetas - centre]).reshape(shape)
        hessian_products = np.einsum("qcij,ncj->nqci", quadratic.hessians, points)
        quadratic_terms = 0.5 * np.einsum("nqci,nci->nq", hessian_products, points)
        gradients = quadratic.gradients.reshape(shape) + hessian_products[0]
        centered_columns = quadratic_terms[1:] + np.einsum("qci,nci->nq", gradients, points[1:])
        terms = np.array([quadratic.constants, quadratic.gradients @ centre, quadratic_terms[0]])
        demo_columns = task.columns[:, self.columns]
        offsets = demo_columns - terms.sum(axis=0) - centered_columns
        is_significant = np.abs(offsets) > 1e-9 * (np.abs(terms).sum(axis=0) + np.abs(demo_columns))
        return gradients, centered_columns + offsets * (
            is_significant & quadratic.is_exact[self.columns]
        )

    def _compute_task_moments(self, eta: Array) -> tuple[Array, Array, Array]:
        """For each task, ln Z and the columns' mean and covariance, relative to the values at its mean θ."""
        factors = np.linalg.cholesky(np.einsum("q,cqkij->ckij", eta, self.hessians))
        inverse_factors = np.linalg.inv(factors)[:, None]
        block_repeats = self.n_parameters / np.prod(factors.shape[1:3])
        whitened_hessians = inverse_factors @ self.hessians @ inverse_factors.mT
        whitened_gradients = matvec(inverse_factors[self.hessian_indices], self.gradients)
        modes = -np.einsum("q,tqki->tki", eta, whitened_gradients)
        mode_gradients = whitened_gradients + matvec(
            whitened_hessians[self.hessian_indices], modes[:, None]
        )
        log_normalizers = self.n_parameters * np.log(2 * np.pi) / 2 - block_repeats * np.log(
            np.einsum("ckii->cki", factors)
        ).sum(axis=(1, 2))
        means = 0.5 * np.einsum("tqki,tki->tq", whitened_gradients + mode_gradients, modes)
        means += (
            0.5 * block_repeats * np.einsum("cqkii->cq", whitened_hessians)[self.hessian_indices]
        )
        covariances = np.einsum("tqki,trki->tqr", mode_gradients, mode_gradients)
        covariances += (
            0.5
            * block_repeats
            * np.einsum("cqkij,crkij->cqr", whitened_hessians, whitened_hessians)[
                self.hessian_indices
            ]
        )
        return (
            log_normalizers[self.hessian_indices] + 0.5 * (modes**2).sum(axis=(1, 2)),
            means,
            covariances,
        )

    def __call__(self, eta: Array) -> QuadraticModel | None:
        try:
            value, mean, hessian = (
                np.einsum("t,t...->...", self.demo_counts, x)
                for x in self._compute_task_moments(eta)
            )
        except np.linalg.LinAlgError:
            return None
        return QuadraticModel(
            float(eta @ self.centered_column_sums + value),
            self.centered_column_sums - mean,
            hessian,
        )

    def compute_demo_derivatives(self, eta: Array) -> tuple[Array, Array]:
        """The demos' gradients (n, Q), task by task, and the Hessian (T, Q, Q) of one demo in each."""
        _, means, covariances = self._compute_task_moments(eta)
        return self.centered_columns - np.repeat(
            means, self.demo_counts.astype(int), axis=0
        ), covariances
