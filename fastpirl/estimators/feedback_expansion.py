"""A System's demo, linearised under a stabilising feedback, in time linear in its steps.

With δu = K δx + v, a path's cost is stationary in u exactly where it is in v. But derivatives by v stay
bounded on an unstable system, and random v stay near the demo.
"""

from typing import Any

import numpy as np

from ..compiler.derivatives import StepDerivatives
from ..core.arrays import Array
from ..kernels.derivative_program import FINITE_DIFFERENCE_STEP
from ..model.problem import Problem
from .saturation import find_saturated_controls

# A rollout that leaves its recording by this fraction of a state's range is replaced by the recording.
MAX_ROLLOUT_DEVIATION = 0.05
# A constraint is active within this fraction of its range along the path.
ACTIVE_CONSTRAINT_TOLERANCE = 1e-4


def supports_feedback_expansion(problem: Problem) -> bool:
    return problem.policy.has_step_controls and bool(problem.code) and problem.simulator.is_stepwise


def has_diverged(states: Array, recorded: Array) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        deviations = np.sqrt(((states - recorded) ** 2).mean(axis=0))
        is_close = deviations <= MAX_ROLLOUT_DEVIATION * np.ptp(recorded, axis=0)
    return not (is_close.mean() > 0.5 and np.isfinite(states).all())


def compute_demo_states(problem: Problem, theta: Array, recorded: Array) -> Array:
    """(N + 1, n): the rollout of θ, unless instability takes it away from `recorded`."""
    states = problem.simulator.compute_paths(theta[None], 1)[0]
    recorded = np.where(np.isnan(recorded), states, recorded)
    return recorded if has_diverged(states, recorded) else states


class FeedbackExpansion:
    """The feedback is that of a regulator that weights each state and control by its range in the demo.

    Attributes
    ----------
    points : (N, n + U)
    gains : (N, U, n)
    factors : (N, U, U)
        A square root of the regulator's inverse Hessian by v, which is zero for a saturated control.
    """

    def __init__(self, problem: Problem, theta: Array, recorded: Array) -> None:
        self.problem = problem
        structure = problem.step_structure
        states = compute_demo_states(problem, theta, recorded)
        controls = problem.policy.compute_outputs(theta)  # type: ignore[attr-defined]
        self.points = np.hstack([states[:-1], np.clip(controls, *problem.policy.control_bounds)])
        self.n_states = n = states.shape[1]
        self.ranges = np.fmax(np.ptp(self.points, axis=0), 1e-3 * structure.min_ranges)
        derivatives = StepDerivatives(structure.simulator, order=1)
        self.steps = derivatives.linearize(self.points, FINITE_DIFFERENCE_STEP * self.ranges)
        is_free = ~find_saturated_controls(problem.policy, theta)
        self.gains = np.zeros((*controls.shape, n))
        self.factors = np.zeros((*controls.shape, controls.shape[1]))
        scaled = np.nan_to_num(self.steps.jacobians[:, :n] * self.ranges / self.ranges[:n, None])
        scaled[..., n:] *= is_free[:, None]
        hessian = np.eye(n)
        for t in reversed(range(len(controls))):
            q = np.eye(len(self.ranges)) + scaled[t].T @ hessian @ scaled[t]
            values, vectors = np.linalg.eigh(q[n:, n:])
            root = (vectors / np.sqrt(np.maximum(values, 1))) @ vectors.T * is_free[t]
            gain = -root @ root @ q[n:, :n]
            hessian = q[:n, :n] + q[:n, n:] @ gain
            hessian = (hessian + hessian.T) / 2
            self.gains[t] = gain * self.ranges[n:, None] / self.ranges[:n]
            self.factors[t] = root * self.ranges[n:, None]

    def _backpropagate(self, step_gradients: Array, final_gradients: Array) -> Array:
        """(N U, K) by whitened v, of K sums with gradients (N, K, n + U), and (K, n) by the last state."""
        n = self.n_states
        gradients = np.empty((*self.factors.shape[:2], len(final_gradients)))
        costates = final_gradients
        for t in reversed(range(len(gradients))):
            by_point = step_gradients[t] + costates @ self.steps.jacobians[t, :n]
            gradients[t] = (by_point[:, n:] @ self.factors[t]).T
            costates = by_point[:, :n] + by_point[:, n:] @ self.gains[t]
        return gradients.reshape(-1, len(final_gradients))

    def _find_active_constraints(self) -> tuple[Array, ...]:
        """The steps and the columns at which a constraint is at a bound."""
        if (constraints := self.problem.constraint_model) is None:
            return np.zeros(0, int), np.zeros(0, int)
        first = self.steps.values.shape[1] - len(constraints.bounds)
        values = self.steps.values[:, first:]
        scales = (np.abs(self.steps.jacobians[:, first:]) @ self.ranges).max(axis=0)
        lower, upper = constraints.bounds[..., : len(values)].transpose(1, 2, 0)
        slacks = np.minimum(values - lower, upper - values)
        steps, columns = np.nonzero(slacks <= ACTIVE_CONSTRAINT_TOLERANCE * scales)
        return steps, first + columns

    def compute_column_gradients(self, is_segment: bool) -> Array:
        """(N U, F + 1), without the directions that active constraints or a segment's end account for."""
        n = self.n_states
        simulator = self.problem.simulator
        n_columns = simulator.model.n_columns
        steps, columns = self._find_active_constraints()
        n_free = len(steps) + n * is_segment
        step_gradients = np.zeros((len(self.points), n_columns + n_free, len(self.ranges)))
        step_gradients[:, :n_columns] = self.steps.jacobians[:, n : n + n_columns]
        if (term := simulator.control_term) is not None:
            step_gradients[:, term.columns[0], n:] += (
                2 * term.data.gain[:, None] * self.points[:, n:] @ term.data.metric
            )
        step_gradients[steps, n_columns + np.arange(len(steps))] = self.steps.jacobians[
            steps, columns
        ]
        final_gradients = np.zeros((n_columns + n_free, n))
        if is_segment:
            final_gradients[-n:] = np.eye(n)
        gradients, normals = np.hsplit(
            self._backpropagate(step_gradients, final_gradients), [n_columns]
        )
        if n_free == 0 or not np.isfinite(normals).all():
            return gradients
        normals = normals / np.maximum(np.linalg.norm(normals, axis=0), 1e-300)
        projected = gradients - normals @ np.linalg.lstsq(normals, gradients, 1e-10)[0]
        # What is left of a column that the normals span, as a terminal feature's, is rounding error.
        norms = np.linalg.norm([projected, gradients], axis=1)
        return np.asarray(projected * (norms[0] > 1e-6 * norms[1]))

    def track_states(self) -> Array:
        """The θ of the rollout that follows the demo's states under the feedback."""
        n = self.n_states
        policy: Any = self.problem.policy
        points = self.points.copy()
        points[0, :n] = policy.start
        for t, point in enumerate(points):
            point[n:] += self.gains[t] @ (point[:n] - self.points[t, :n])
            point[n:] = np.clip(point[n:], *policy.bounds)
            outputs = self.problem.simulator.simulate_single_steps(point[None], steps=np.array([t]))
            points[t + 1 : t + 2, :n] = outputs[0, :, :n]
        return np.asarray(policy.fit_parameters(points[:, n:]))

    def simulate_columns(self, noise: Array) -> Array:
        """(K, F + 1), without the control cost, of rollouts with v = `noise` (K, N, U)."""
        n = self.n_states
        simulator = self.problem.simulator
        deviations = np.zeros((len(noise), n))
        columns = np.zeros((len(noise), simulator.model.n_columns))
        with np.errstate(invalid="ignore", over="ignore"):
            for t, point in enumerate(self.points):
                controls = point[n:] + deviations @ self.gains[t].T + noise[:, t]
                changes = np.clip(controls, *self.problem.policy.control_bounds) - point[n:]
                outputs = simulator.simulate_single_steps(
                    point[None], np.hstack([deviations, changes]), np.array([t])
                )[:, 0]
                deviations = outputs[:, :n] - self.steps.values[t, :n]
                columns += outputs[:, n:]
        return columns
