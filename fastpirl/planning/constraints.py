"""Constraints on a plan: end velocities, via-points, bounds and a speed limit."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..compiler.builder import ModelBuilder
from ..core.arrays import Array, build_block_diagonal, matvec
from ..model.features.feature import Feature
from ..model.problem import Problem
from ..solvers.whitened_cost import WhitenedCost

# A constraint holds if its violation is below this fraction of the coordinate's scale, or of max_speed.
CONSTRAINT_TOLERANCE = 1e-6
# The factor by which the penalty reduces the paths' standard deviation along an equality constraint.
PENALTY_GAIN = 1e3


class EqualityConstraint(NamedTuple):
    name: str
    coefficients: Array  # (N + 1,): of the path's points
    value: Array  # (D,)


class PathConstraints(NamedTuple):
    equalities: tuple[EqualityConstraint, ...] = ()
    bounds: Array | None = None  # (2, D)
    # (L, D): for each row, the velocity times these gains has a norm of at most 1.
    speed_gains: Array | None = None

    @property
    def has_constraints(self) -> bool:
        return bool(self.equalities) or self.bounds is not None or self.speed_gains is not None


@dataclass(frozen=True, eq=False)
class EqualityPenalty(Feature):
    """A quadratic penalty in place of the equality constraints, for the solver and the sampler."""

    roots: Array
    targets: Array
    names = ("(conditions)",)

    def add_terms(self, builder: ModelBuilder, column: int) -> None:
        builder.add_parameter_cost(column, self.roots, self.targets)


class ConstrainedProblem:
    """A problem whose path is affine in θ, with its weights and constraints."""

    def __init__(
        self, problem: Problem, column_weights: Array, constraints: PathConstraints
    ) -> None:
        self.problem = problem
        self.constraints = constraints
        self.whitened_cost = WhitenedCost(problem, column_weights, 1)
        simulator = problem.simulator
        policy = problem.policy
        nominal, responses = simulator.affine_trace
        points = slice(policy.n_steps + 1)
        self.nominal_path = nominal[points, : policy.n_channels] + simulator.origin
        self.path_jacobian = responses[:, points, 0].T
        coefficients = np.array(
            [equality.coefficients for equality in constraints.equalities]
        ).reshape(-1, policy.n_steps + 1)
        values = np.array([equality.value for equality in constraints.equalities]).reshape(
            -1, policy.n_channels
        )
        self.equality_matrix = coefficients @ self.path_jacobian
        self.equality_targets = (values - coefficients @ self.nominal_path).T
        self.covariance_factors = np.broadcast_to(
            self.whitened_cost.blocks, (policy.n_channels, *self.whitened_cost.blocks.shape[1:])
        )
        # An equality on an endpoint that does not depend on θ has a row of rounding errors.
        self.equality_matrix[
            np.abs(self.equality_matrix).max(axis=1) < 1e-9 * np.abs(self.path_jacobian).max()
        ] = 0
        self.pseudoinverse = np.linalg.pinv(
            self.equality_matrix @ self.covariance_factors, rcond=1e-10
        )

    def compute_path(self, theta: Array) -> Array:
        return np.asarray(
            self.nominal_path
            + self.path_jacobian @ theta.reshape(len(self.covariance_factors), -1).T
        )

    def project_onto_equalities(self, thetas: Array) -> Array:
        """The nearest θ (..., P) that satisfy the equalities; for quadratic costs, conditioning."""
        by_coordinate = thetas.reshape(*thetas.shape[:-1], len(self.covariance_factors), -1)
        return thetas - matvec(
            self.covariance_factors @ self.pseudoinverse,
            by_coordinate @ self.equality_matrix.T - self.equality_targets,
        ).reshape(thetas.shape)

    def build_penalized_problem(self) -> Problem:
        """The problem with a first feature that, under a weight of 1, nearly enforces the equalities."""
        gains = PENALTY_GAIN * np.linalg.qr(self.pseudoinverse).R
        return replace(
            self.problem,
            features=[
                EqualityPenalty(gains @ self.equality_matrix, matvec(gains, self.equality_targets)),
                *self.problem.features,
            ],
        )

    def _compute_coordinate_scales(self, path: Array) -> Array:
        return np.maximum(
            np.ptp(path, axis=0), 1e-3 * self.problem.policy.scale * self.problem.relative_scales
        )

    def _compute_scaled_velocities(self, path: Array) -> Array:
        """(N, L, D): each step's velocity, in units of each limit."""
        gains = self.constraints.speed_gains
        assert gains is not None
        return np.asarray(np.diff(path, axis=0)[:, None] * gains / self.problem.policy.time_step)

    def compute_peak_speed_ratio(self, theta: Array) -> float:
        """The maximum speed as a multiple of the speed limit."""
        return float(
            np.linalg.norm(self._compute_scaled_velocities(self.compute_path(theta)), axis=2).max()
        )

    def find_violations(self, theta: Array) -> dict[str, float]:
        """The violation of each constraint that θ does not meet, by name."""
        path = self.compute_path(theta)
        equalities, bounds, speed_gains = self.constraints
        violations = {}
        tolerances = CONSTRAINT_TOLERANCE * self._compute_coordinate_scales(path)
        for name, coefficients, value in equalities:
            if (
                (errors := np.abs(coefficients @ path - value))
                > tolerances * np.abs(coefficients).sum()
            ).any():
                violations[name] = float(errors.max())
        if (
            bounds is not None
            and ((errors := np.abs(path - np.clip(path, *bounds))) > tolerances).any()
        ):
            violations["bounds"] = float(errors.max())
        if (
            speed_gains is not None
            and (peak_ratio := self.compute_peak_speed_ratio(theta)) > 1 + CONSTRAINT_TOLERANCE
        ):
            violations["max_speed"] = float((peak_ratio - 1) / speed_gains.max())
        return violations

    @cached_property
    def _null_space_basis(self) -> Array:
        """(P, ·): a whitened basis of the null space of the equality constraints."""
        projectors = (
            np.eye(self.equality_matrix.shape[1])
            - self.pseudoinverse @ self.equality_matrix @ self.covariance_factors
        )
        eigenvalues, eigenvectors = np.linalg.eigh((projectors + projectors.mT) / 2)
        return build_block_diagonal(
            self.covariance_factors @ eigenvectors, self.whitened_cost.size
        )[:, eigenvalues.ravel() > 0.5]

    def refine_with_sqp(self, theta: Array, with_speed: bool = True) -> Array:
        """A local optimum within the bounds and the speed limit, by sequential quadratic programming."""
        from scipy.optimize import minimize

        _, bounds, speed_gains = self.constraints
        initial_path = self.compute_path(theta)
        policy = self.problem.policy
        path_jacobian = np.einsum(
            "tb,cbz->tcz",
            self.path_jacobian,
            self._null_space_basis.reshape(len(self.covariance_factors), policy.n_bases, -1),
        )
        if not path_jacobian.size:
            return theta
        scales = self._compute_coordinate_scales(initial_path)
        # A unit step then moves the path by about its size, and the cost's Hessian is still near I.
        step_scale = 1 / np.sqrt(((path_jacobian / scales[:, None]) ** 2).sum(axis=2).mean())
        basis = step_scale * self._null_space_basis
        path_jacobian = step_scale * path_jacobian
        inequalities = []

        def compute_cost_and_gradient(point: Array) -> tuple[float, Array]:
            probes = point + 1e-6 * np.vstack(
                [np.zeros(len(point)), np.eye(len(point)), -np.eye(len(point))]
            )
            centre_cost, *side_costs = np.split(
                self.whitened_cost.compute_theta_costs(theta + probes @ basis.T) / step_scale**2,
                [1, len(point) + 1],
            )
            return float(centre_cost[0]), (side_costs[0] - side_costs[1]) / 2e-6

        if bounds is not None:
            slacks = np.array([initial_path - bounds[0], bounds[1] - initial_path]) / scales
            slack_jacobian = np.array([path_jacobian, -path_jacobian]) / scales[:, None]
            is_relevant = np.isfinite(slacks) & (np.abs(slack_jacobian).max(axis=3) > 1e-9)
            slacks = slacks[is_relevant]
            slack_jacobian = slack_jacobian[is_relevant]
            inequalities.append(
                (lambda point: slacks + slack_jacobian @ point, lambda point: slack_jacobian)
            )
        if speed_gains is not None and with_speed:
            velocity_jacobian = np.diff(path_jacobian, axis=0) / policy.time_step
            depends_on_theta = np.abs(velocity_jacobian).max(axis=(1, 2)) * speed_gains.max() > 1e-9

            def compute_velocities(point: Array) -> Array:
                return self._compute_scaled_velocities(initial_path + path_jacobian @ point)[
                    depends_on_theta
                ]

            def compute_speed_jacobian(point: Array) -> Array:
                velocities = compute_velocities(point)
                directions = (
                    velocities
                    * speed_gains
                    / (np.linalg.norm(velocities, axis=2, keepdims=True) + 1e-300)
                )
                return np.asarray(
                    -(directions @ velocity_jacobian[depends_on_theta]).reshape(-1, len(point))
                )

            inequalities.append(
                (
                    lambda point: 1 - np.linalg.norm(compute_velocities(point), axis=2).ravel(),
                    compute_speed_jacobian,
                )
            )
        constraints = [{"type": "ineq", "fun": fun, "jac": jac} for fun, jac in inequalities]
        options = {"ftol": CONSTRAINT_TOLERANCE / 100, "maxiter": 200}
        result = minimize(
            compute_cost_and_gradient,
            np.zeros(basis.shape[1]),
            jac=True,
            method="SLSQP",
            constraints=constraints,
            options=options,
        )
        return np.asarray(theta + basis @ result.x) if np.isfinite(result.x).all() else theta
