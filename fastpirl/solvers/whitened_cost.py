"""A cost as a function of coordinates in which its quadratic part is ½‖z‖²."""

from functools import cached_property

import numpy as np

from ..core.arrays import Array, block_matvec, build_block_diagonal, to_writable
from ..kernels.gradient_lbfgs import GradientData
from ..kernels.workspace import Model
from ..model.problem import Problem
from .noise import draw_normals

ELEMENTS_PER_BATCH = 2**18


def compute_whitening_matrix(hessians: Array, floor: Array | float = 0.0) -> Array:
    """W such that WᵀHW = I for each H (..., n, n), with its eigenvalues raised to at least `floor`."""
    values, vectors = np.linalg.eigh(hessians)
    values = np.maximum(values, np.maximum(floor, 1e-15 * values[..., -1:]))
    # The symmetric root does not depend on the choice of eigenvectors for repeated eigenvalues.
    return (vectors / np.sqrt(values)[..., None, :]) @ vectors.mT


class BoundsTransform:
    """A smooth reparameterisation of bounded controls. Clipping would put a kink at an active bound."""

    def __init__(self, low: Array, high: Array, scale: float) -> None:
        self.has_both_bounds = np.isfinite(low) & np.isfinite(high)
        self.bound_signs = np.isfinite(low) * 1.0 - np.isfinite(high)
        low, high = (np.where(np.isfinite(side), side, 0) for side in (low, high))
        self.origin = np.where(self.has_both_bounds, (low + high) / 2, low + high)
        self.width = np.where(
            self.has_both_bounds, np.maximum((high - low) / 2, 1e-100), scale / 10
        )

    def to_bounded(self, unbounded: Array) -> Array:
        offset = (unbounded - self.origin) / self.width
        if self.has_both_bounds.all():
            return self.origin + self.width * np.sin(offset)
        one_sided = np.where(self.bound_signs, self.bound_signs * (np.hypot(1, offset) - 1), offset)
        return self.origin + self.width * np.where(self.has_both_bounds, np.sin(offset), one_sided)

    def to_unbounded(self, thetas: Array) -> Array:
        """The inverse of `to_bounded`, moved off the bounds, where the gradient is zero."""
        offset = (thetas - self.origin) / self.width
        distance = np.maximum(self.bound_signs * offset, 1e-3)
        unbounded = np.where(
            self.bound_signs, self.bound_signs * np.sqrt(distance * (distance + 2)), offset
        )
        return self.origin + self.width * np.where(
            self.has_both_bounds, np.arcsin(np.clip(offset, -0.999, 0.999)), unbounded
        )


class WhitenedCost:
    """The cost as a function of z, where θ = centre + axes @ z. It counts its rollouts."""

    def __init__(self, problem: Problem, column_weights: Array, threads: int | None) -> None:
        self.problem = problem
        self.column_weights = column_weights
        self.threads = threads
        self.n_rollouts = self.n_invalid = 0
        self.size = problem.n_parameters
        noise_scale = problem.noise_scale
        hessian, gradient = problem.quadratic.compute_weighted_sum(column_weights)
        block_size = problem.policy.block_size
        curvatures = np.linalg.eigvalsh(hessian)
        has_bounds = np.isfinite(problem.policy.control_bounds).any()
        self.is_quadratic = bool(
            problem.quadratic.is_exact[column_weights != 0].all() and not has_bounds
        )
        if curvatures.min() < -1e-9 * np.abs(curvatures).max() and not any(
            f.functions or not f.is_state_dependent for f in problem.features
        ):
            raise ValueError("the cost has no minimum: a negative weight makes it unbounded below")
        if curvatures[:, -1].min() <= 0:
            costs = self.compute_theta_costs(noise_scale * np.eye(self.size + 1, self.size, -1))
            cost_range = np.ptp(costs[np.isfinite(costs)]) if np.isfinite(costs).any() else 0
            hessian = np.eye(block_size)[None] * (cost_range or 1.0) / noise_scale**2
        floor = 0.0 if self.is_quadratic else 1e-3 * np.median(curvatures, axis=1, keepdims=True)
        self.blocks = compute_whitening_matrix(
            hessian, np.maximum(floor, 1e-13 * curvatures[:, -1:])
        )
        self.centre = -self._apply_axes(self._apply_axes(gradient))
        self.length_scale = self._compute_length_scale()
        bounds = problem.policy.parameter_bounds
        self._bounds_transform = (
            None if bounds is None else BoundsTransform(bounds[0], bounds[1], noise_scale)
        )

    @cached_property
    def axes(self) -> Array:
        return build_block_diagonal(self.blocks, self.size)

    @cached_property
    def gradient_data(self) -> tuple[Model, GradientData] | None:
        """The gradient kernel's inputs; None if the gradient must come from differences of rollouts."""
        simulator = self.problem.simulator
        size = self.problem.policy.block_size
        if simulator.gradient_stages is None:
            return None
        model, finite_difference_stages, stencil_width = simulator.gradient_stages
        control_hessian = np.zeros((size, size))
        for term in simulator.terms:
            if term.is_control_cost and term.quadratic_form:
                control_hessian += (
                    self.column_weights[term.columns[0]] * term.quadratic_form(simulator)[0][0]
                )
        trace_jacobian = simulator.affine_trace[1].T.ravel()
        difference_step = 1e-6 * self.problem.policy.scale
        data = (
            to_writable(self.column_weights),
            self.centre,
            self.blocks,
            trace_jacobian,
            finite_difference_stages,
            stencil_width,
            control_hessian[None],
            difference_step,
        )
        return model, GradientData(*data)

    def _compute_length_scale(self) -> float:
        """The standard deviation of z that moves a DMP's path by a quarter of its scale."""
        policy = self.problem.policy
        if not self.problem.simulator.motion.is_affine:
            return self.problem.noise_scale * np.sqrt(self.size) / np.linalg.norm(self.axes)
        path_jacobian = np.ascontiguousarray(
            self.problem.simulator.affine_trace[1][:, : policy.n_steps + 1, 0].T
        )
        displacement = np.sqrt(
            (np.einsum("tb,kbp->ktp", path_jacobian, self.blocks) ** 2).sum(axis=2).mean()
        )
        return policy.scale / 4 / displacement if displacement > 0 else 1.0

    def _apply_axes(self, points: Array) -> Array:
        return block_matvec(self.blocks, points)

    def _to_unbounded(self, points: Array) -> Array:
        return self.centre + self._apply_axes(points)

    def _to_bounded(self, unbounded: Array) -> Array:
        return (
            unbounded
            if self._bounds_transform is None
            else self._bounds_transform.to_bounded(unbounded)
        )

    def to_thetas(self, points: Array) -> Array:
        return self._to_bounded(self._to_unbounded(points))

    def sample_starts(self, seed: int, stream: int, count: int) -> Array:
        """Random starts with distinct paths. A System's are smoothed, since white noise averages out."""
        draws = np.geomspace(0.3, 2, count)[:, None] * draw_normals(seed, stream, count, self.size)
        smooth = self.problem.policy.smooth_noise(draws)
        return (
            self.length_scale * draws
            if smooth is None
            else self.from_thetas(self.problem.noise_scale * smooth)
        )

    def from_thetas(self, thetas: Array) -> Array:
        thetas = (
            thetas
            if self._bounds_transform is None
            else self._bounds_transform.to_unbounded(thetas)
        )
        return block_matvec(np.linalg.inv(self.blocks), thetas - self.centre)

    def compute_theta_costs(self, thetas: Array) -> Array:
        flat = thetas.reshape(-1, self.size)
        costs = self.problem.simulator.compute_costs(flat, self.column_weights, self.threads)
        self.n_rollouts += len(costs)
        self.n_invalid += int(np.isinf(costs).sum())
        return costs.reshape(thetas.shape[:-1])

    def compute_costs(self, points: Array) -> Array:
        return self.compute_theta_costs(self.to_thetas(points))

    def compute_line_search_costs(self, points: Array, directions: Array, lengths: Array) -> Array:
        """Costs (n, L) at `lengths` (L,) along each point's direction."""
        steps = self._apply_axes(directions)
        return self.compute_theta_costs(
            self._to_bounded(
                self._to_unbounded(points)[:, None] + lengths[:, None] * steps[:, None]
            )
        )

    def estimate_gradients(self, points: Array, costs: Array, use_central: bool) -> Array:
        """By finite differences; 0 along an axis on which the cost is not finite nearby."""
        step = self.length_scale * (3e-6 if use_central else 1e-7)
        offsets = step * (np.vstack([self.axes, -self.axes]) if use_central else self.axes)
        unbounded = self._to_unbounded(points)
        batch_size = max(1, ELEMENTS_PER_BATCH // offsets.size)
        perturbed_costs = np.concatenate(
            [
                self.compute_theta_costs(
                    self._to_bounded(unbounded[i : i + batch_size, None] + offsets)
                )
                for i in range(0, len(unbounded), batch_size)
            ]
        )
        baseline_costs = perturbed_costs[:, self.size :] if use_central else costs[:, None]
        with np.errstate(invalid="ignore", over="ignore"):
            gradients = (perturbed_costs[:, : self.size] - baseline_costs) / (
                step * (1 + use_central)
            )
        return np.where(np.abs(gradients) < 1e150, gradients, 0.0)
