"""Bilevel least squares: the weights and args whose optimal paths are nearest to the recordings.

This is the likelihood at zero temperature. It needs only the solver, so it also covers constraints, unknown
args and large systems. The Jacobians are differences of warm-started solves.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array, interpolate_columns
from ..core.iteration import TerminationStatus
from ..demos.demo import Demo
from ..diagnostics.goodness_of_fit import MIN_CONVERGED_P_VALUE, compute_whiteness_p_value
from ..model.problem import Problem
from ..solvers.ddp import SecondOrderOptimizer
from ..solvers.initial_guess import compute_initial_theta
from ..solvers.mutable_problem import MutableProblem
from ..solvers.solution import ForwardProblem
from .feedback_expansion import compute_demo_states
from .inverse_dynamics import compute_state_scales
from .inverse_problem import InverseProblem
from .kkt import compute_gradient_grams, solve_stationarity
from .unknown_args import UnknownArgs, get_parts_with_args, select_unknown_args

SOLVER_TOLERANCE = 1e-13
DIFFERENCE_STEP = 1e-5
# Weights are searched on a logarithmic scale above this fraction of those that balance the known cost.
LINEAR_WEIGHT_FRACTION = 0.01
# The standard deviation of a Gaussian prior on each scaled unknown. It only keeps unidentified ones finite.
PRIOR_DEVIATION = 100.0
# Residuals below this fraction of a state's range are those of exact demos.
MIN_RELATIVE_NOISE = 1e-5
MAX_NOISE_ROUNDS = 4
# An unknown is not identified if collinearity inflates its variance by this factor.
MAX_VARIANCE_INFLATION = 1e8


class _DemoSolver:
    """One demo's optimal path, for any weights, args and start. It follows the demo's own local optimum."""

    def __init__(
        self, problem: Problem, scene: Problem, demo: Demo, theta: Array, recorded: Array
    ) -> None:
        self.demo = demo
        self.policy: Any = problem.policy
        n_controls = self.policy.n_channels
        controls = np.zeros((0, n_controls)) if demo.controls is None else demo.controls
        self.n_rows = max(len(demo.positions), self.policy.n_steps)
        self.recording = self._stack_columns(demo.positions, controls)
        self.is_observed = ~np.isnan(self.recording)
        self.is_start_free = ~np.isnan(demo.positions).all(axis=0)
        self.start = np.where(self.is_start_free, problem.policy.start, scene.policy.start)
        self.theta = theta
        self.states = compute_demo_states(problem, theta, recorded)
        self._mutable = MutableProblem(replace(problem))
        self._mutable.start_arrays.append(self._mutable.problem.step_structure.initial_state)
        self._parts = get_parts_with_args(scene)
        self.n_rollouts = 0

    def solve_path(
        self, weights: Array, values: Mapping[str, Array], start: Array
    ) -> tuple[Array, Array, bool]:
        """θ, its states, and whether the solve has converged."""
        problem = self._mutable.problem
        for part in self._parts:
            for function in (
                part.functions if (changes := select_unknown_args(part, values)) else ()
            ):
                self._mutable.write_args(function, changes)
        self._mutable.write_start(start, 0)
        task = ForwardProblem(problem, np.append(weights, 1), 0, 1)
        optimizer = SecondOrderOptimizer(*task, tolerance=SOLVER_TOLERANCE)
        states = self.states if problem.policy.has_step_controls else None
        theta = compute_initial_theta(task, optimizer, self.theta, states)
        minimum = optimizer.minimize_cost(theta[None], is_guess=True)[0]
        self.n_rollouts += optimizer.n_rollouts
        path = problem.simulator.compute_paths(minimum.point[None], 1)[0]
        return minimum.point, path, minimum.converged

    def _stack_columns(self, states: Array, controls: Array) -> Array:
        """(rows, n + U), with NaN below the shorter of the two."""
        paddings = [((0, self.n_rows - len(part)), (0, 0)) for part in (states, controls)]
        parts = zip((states, controls), paddings, strict=True)
        return np.hstack([np.pad(*part, constant_values=np.nan) for part in parts])

    def compute_residuals(self, theta: Array, path: Array) -> Array:
        """(rows, n + U): the states and the controls less their recording; zero where not observed."""
        phases = self.policy.times / self.policy.duration
        states = interpolate_columns(
            self.demo.phases, phases, np.nan_to_num(path, nan=1e30).clip(-1e30, 1e30)
        )
        controls = np.clip(self.policy.compute_outputs(theta), *self.policy.bounds)
        return np.where(self.is_observed, self._stack_columns(states, controls) - self.recording, 0)


class BilevelFit(NamedTuple):
    fields: dict[str, Any]  # of the fit
    status: TerminationStatus
    values: dict[str, Any]  # of the unknown args
    thetas: Array
    paths: Array
    misfits: Array  # (demos, n): sums of squared residuals
    noise: Array


class _BilevelObjective:
    """The unknowns are scaled: the weights, then the args, then the observed states of each demo's start."""

    def __init__(
        self, inverse: InverseProblem, scenes: Sequence[Problem], demos: Sequence[Demo],
        unknown: UnknownArgs, initial_args: Array, bounds: Any,
    ) -> None:  # fmt: skip
        fitted = inverse.demos
        problems = {k: task.problem for task in inverse.tasks for k in task.demo_indices}
        self.solvers = [
            _DemoSolver(problems[k], scenes[k], demo, fitted.thetas[k], fitted.recorded[k])
            for k, demo in enumerate(demos)
        ]
        self.unknown = unknown
        gram = np.nan_to_num(compute_gradient_grams(inverse).sum(axis=0), posinf=0, neginf=0)
        squares = np.where(gram.diagonal() > 0, gram.diagonal(), gram[-1, -1] or 1.0)
        balancing_weights = np.sqrt(squares[-1] / squares[:-1])
        self.weight_scales = LINEAR_WEIGHT_FRACTION * balancing_weights
        self.weight_bounds = inverse.resolve_bounds(bounds, 0)
        weights = solve_stationarity(inverse, gram, bounds)
        self.initial_weights = [
            np.clip(guess, *self.weight_bounds)
            for guess in (weights, np.maximum(weights, balancing_weights))
        ]
        self.state_scales = compute_state_scales(np.vstack([s.states for s in self.solvers]))
        controls = np.vstack([s.policy.compute_outputs(s.theta) for s in self.solvers])
        self.column_scales = np.append(self.state_scales, compute_state_scales(controls))
        self.noise = 1e-2 * self.column_scales
        self.n_shared = inverse.n_weights + len(unknown)
        self.start_edges = self.n_shared + np.cumsum(
            [0, *(s.is_start_free.sum() for s in self.solvers)]
        )
        self._initial_args = initial_args
        self.counts = np.vstack([solver.is_observed for solver in self.solvers]).sum(axis=0)

    def pack_unknowns(self, weights: Array, args: Array | None = None, start: float = 0.0) -> Array:
        args = self._initial_args if args is None else args
        starts = np.full(self.start_edges[-1] - self.n_shared, start)
        return np.concatenate(
            [np.arcsinh(weights / self.weight_scales), args / self.unknown.scales, starts]
        )

    def unpack_shared(self, point: Array) -> tuple[Array, Array]:
        weights, args = np.split(point[: self.n_shared], [len(self.weight_scales)])
        return self.weight_scales * np.sinh(np.clip(weights, -200, 200)), args * self.unknown.scales

    def solve_demo(self, index: int, point: Array) -> tuple[Array, Array, bool]:
        solver = self.solvers[index]
        weights, args = self.unpack_shared(point)
        start = solver.start.copy()
        offsets = point[self.start_edges[index] : self.start_edges[index + 1]]
        start[solver.is_start_free] += offsets * self.state_scales[solver.is_start_free]
        return solver.solve_path(weights, self.unknown.unpack_vector(args), start)

    def _compute_demo_residuals(self, index: int, point: Array) -> Array:
        solver = self.solvers[index]
        theta, path, _ = self.solve_demo(index, point)
        return np.asarray((solver.compute_residuals(theta, path) / self.noise)[solver.is_observed])

    def compute_residuals(self, point: Array) -> Array:
        residuals = [self._compute_demo_residuals(k, point) for k in range(len(self.solvers))]
        return np.concatenate([*residuals, (point - self.prior_mean) / PRIOR_DEVIATION])

    def compute_jacobian(self, point: Array) -> Array:
        """Only accepted points get here, so their solutions become the warm starts."""
        blocks = []
        for k, solver in enumerate(self.solvers):
            solver.theta, solver.states, _ = self.solve_demo(k, point)
            base = self._compute_demo_residuals(k, point)
            blocks.append(block := np.zeros((len(base), len(point))))
            for j in (*range(self.n_shared), *range(*self.start_edges[k : k + 2])):
                moved = point.copy()
                moved[j] += (
                    step := DIFFERENCE_STEP * (1 if point[j] < self.upper[j] - 1e-4 else -1)
                )
                block[:, j] = (self._compute_demo_residuals(k, moved) - base) / step
        return np.vstack([*blocks, np.eye(len(point)) / PRIOR_DEVIATION])

    def minimize_residuals(self, max_evaluations: int) -> tuple[Any, bool]:
        """Alternate least squares with estimates of each column's noise. Returns whether both settled."""
        from scipy.optimize import least_squares

        lower = self.pack_unknowns(self.weight_bounds[0], self.unknown.lower, -np.inf)
        self.upper = self.pack_unknowns(self.weight_bounds[1], self.unknown.upper, np.inf)
        self.upper = np.maximum(self.upper, lower + 1e-12)
        guesses = [self.pack_unknowns(weights) for weights in self.initial_weights]
        self.prior_mean = guesses[-1]
        point = min(guesses, key=lambda guess: np.linalg.norm(self.compute_residuals(guess)))
        for _ in range(MAX_NOISE_ROUNDS):
            # Relative to `point`, so that the first trust region has radius 1.
            result = least_squares(
                lambda offset, point=point: self.compute_residuals(point + offset),
                np.zeros(len(point)),
                lambda offset, point=point: self.compute_jacobian(point + offset),
                (lower - point, self.upper - point),
                method="dogbox",
                ftol=1e-7,
                xtol=1e-7,
                max_nfev=max_evaluations,
            )
            point = result.x = np.clip(point + result.x, lower, self.upper)
            residuals = [
                s.compute_residuals(*self.solve_demo(k, point)[:2])
                for k, s in enumerate(self.solvers)
            ]
            freedom = np.maximum(self.counts * (1 - len(point) / self.counts.sum()), 1)
            noise = np.sqrt((np.vstack(residuals) ** 2).sum(axis=0) / freedom)
            noise = np.maximum(noise, MIN_RELATIVE_NOISE * self.column_scales)
            if np.allclose(noise[self.counts > 0], self.noise[self.counts > 0], 0.1, 0):
                return result, result.status > 0
            self.noise, previous = noise, self.noise
        self.noise = previous
        return result, False


def _estimate_covariance(
    objective: _BilevelObjective, result: Any, groups: Array | None
) -> tuple[Array, Array]:
    """Of the scaled shared unknowns: the model's or, if larger, a jackknife's; and which are unidentified."""
    jacobian = result.jac
    information = jacobian.T @ jacobian
    covariance = np.linalg.pinv(information, 1e-30, hermitian=True)
    shared = slice(objective.n_shared)
    variances = covariance.diagonal()[shared]
    counts = [solver.is_observed.sum() for solver in objective.solvers]
    labels = np.repeat(np.arange(len(counts)) if groups is None else groups, counts)
    changes = []
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        reduced = information - jacobian[rows].T @ jacobian[rows]
        changes.append(
            np.linalg.lstsq(reduced, jacobian[rows].T @ result.fun[rows], 1e-14)[0][shared]
        )
    is_unidentified = (variances > PRIOR_DEVIATION**2 / 4) | (
        variances * information.diagonal()[shared] > MAX_VARIANCE_INFLATION
    )
    inflation = np.ones(objective.n_shared)
    if len(changes) > 2:
        inflation = np.sqrt(np.maximum((len(changes) - 1) * np.var(changes, axis=0) / variances, 1))
    return covariance[shared, shared] * inflation * inflation[:, None], is_unidentified


def fit_bilevel(
    inverse: InverseProblem, scenes: Sequence[Problem], demos: Sequence[Demo],
    unknown: UnknownArgs, initial_args: Array, bounds: Any, max_iter: int,
) -> BilevelFit:  # fmt: skip
    """`inverse` has the args at `initial_args`; `scenes` are the demos' problems with their parameters."""
    objective = _BilevelObjective(inverse, scenes, demos, unknown, initial_args, bounds)
    result, has_settled = objective.minimize_residuals(max_iter)
    solvers = objective.solvers
    thetas, paths, are_solved = map(
        np.array,
        zip(*(objective.solve_demo(k, result.x) for k in range(len(solvers))), strict=True),
    )
    residuals = list(map(_DemoSolver.compute_residuals, solvers, thetas, paths))
    p_value = compute_whiteness_p_value(
        column[is_observed]
        for solver, rows in zip(solvers, residuals, strict=True)
        for column, is_observed in zip(
            (rows / objective.noise).T, solver.is_observed.T, strict=True
        )
    )
    covariance, is_unidentified = _estimate_covariance(objective, result, inverse.demos.groups)
    weights, args = objective.unpack_shared(result.x)
    gains = np.append(np.hypot(weights, objective.weight_scales), unknown.scales)
    covariance = covariance * gains * gains[:, None]
    n_weights = len(weights)
    labels = np.array([*inverse.problem.names, *unknown.labels])
    misfits = np.array([(rows**2).sum(axis=0) for rows in residuals])[:, : paths.shape[2]]
    with np.errstate(invalid="ignore"):
        noise = np.sqrt(misfits.sum(axis=0) / objective.counts[: paths.shape[2]])
    status = TerminationStatus(True, "Converged. The demos are optimal to within their noise.")
    if p_value < MIN_CONVERGED_P_VALUE:
        status = TerminationStatus(
            False,
            f"The demos contradict the model: their residuals from its optimal paths are not white noise "
            f"(p={p_value:.1g}). A feature, a constraint or a Parameter may be missing, or the demos are "
            "far from optimal.",
        )
    elif not are_solved.all():
        name = demos[int(are_solved.argmin())].name
        status = TerminationStatus(
            False, f"The solver did not converge for demo {name}. Check its constraints."
        )
    elif not has_settled:
        status = TerminationStatus(False, "The weights did not converge. Raise max_iter.")
    inverse.n_rollouts += sum(solver.n_rollouts for solver in solvers)
    values = unknown.unpack_vector(args)
    fields = {
        "weights": weights,
        "covariance": covariance[:n_weights, :n_weights],
        "bounds": objective.weight_bounds,
        "temperature": 0.0,
        "n_groups": len(solvers)
        if inverse.demos.groups is None
        else len(set(inverse.demos.groups)),
        "unidentified": tuple(dict.fromkeys(labels[is_unidentified].tolist())),
        "parameters": values,
        "parameter_stderr": unknown.unpack_vector(np.sqrt(covariance.diagonal()[n_weights:])),
        "goodness_of_fit": p_value,
    }
    return BilevelFit(fields, status, values, thetas, paths, misfits, noise)
