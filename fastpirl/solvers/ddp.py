"""Second-order local solvers: DDP for a control at each step, Newton's method for bases."""

from typing import Any

import numpy as np

from ..backend.launch import launch_kernel
from ..backend.parallel import SERIAL
from ..backend.vector_memory import ROW_WIDTH
from ..core.arrays import Array
from ..kernels.augmented_lagrangian import RELATIVE_PENALTY, RESIDUAL
from ..kernels.ddp import read_gains, run_ddp
from ..kernels.lbfgs import CONVERGED, RUNNING, STOPPED
from ..kernels.newton import BasisParams, compute_newton_memory_size, run_newton
from ..kernels.quadratic_expansion import SecondOrderParams
from ..kernels.riccati import compute_ddp_memory_size
from ..kernels.step_acceptance import CONSTRAINT_TOLERANCE, SADDLE, SecondOrderState
from ..model.problem import Problem
from .lbfgs import Minimum
from .noise import draw_normals

STEP_LENGTHS = np.array([1, 2, 0.5, 0.25, 0.1, 0.03, 0.01, 1e-3])
TOLERANCE = 1e-10
# Successive halving: the costlier half of the starts is dropped after each of these iteration
# budgets. The unit is an eighth of the iterations that one full local solve took.
HALVING_SCHEDULE = (1, 1, 2, 4)
# A surviving start continues only while every 8 units close this fraction of its gap to the best cost.
MIN_GAP_REDUCTION = 0.25
# The constraints' first relative penalty. A weak one converges faster; a strong one keeps a guess on its
# side of an obstacle.
INITIAL_PENALTY = 0.3
GUESS_PENALTY = 100.0
ITERATIONS_PER_LAUNCH = 40
MAX_LAUNCHES = 25
MAX_SHOOTING_ITERATIONS = 100
# The widths over which control clipping is smoothed, by level, as fractions of the control's range.
CLIP_SMOOTHING_FRACTIONS = (0.03, 3e-3, 2e-4, 1e-5)
# Above these sizes, a step's matrices or the Hessian cost more time than they save.
MAX_STEP_VARIABLES = 200
MAX_NEWTON_PARAMETERS = 1000
MAX_UNROLLED_VARIABLES = 16
EMPTY_MEMORY = np.zeros(0)
NO_CONSTRAINTS = np.zeros((0, 2, 0))
NO_ROWS = np.zeros((0, 0))


def find_second_order_limitation(problem: Problem) -> str | None:
    """Why DDP and Newton's method cannot solve `problem`, as a sentence's predicate; None if they can."""
    simulator = problem.simulator
    policy = problem.policy
    if simulator.builder.external_features:
        return "needs the derivatives of each step's cost, which ExternalFeatures do not have"
    if not simulator.is_stepwise:
        return "needs a cost that is a sum over steps, got a deviation from demos that is a function of theta"
    if (size := len(simulator.motion.state_rows) + policy.n_channels) > MAX_STEP_VARIABLES:
        return f"needs n_states + n_controls <= {MAX_STEP_VARIABLES}, got {size}"
    if not policy.has_step_controls and policy.n_parameters > MAX_NEWTON_PARAMETERS:
        return (
            f"needs n_parameters <= {MAX_NEWTON_PARAMETERS} for a policy with bases, "
            f"got {policy.n_parameters}"
        )
    return None


def supports_second_order(problem: Problem) -> bool:
    return find_second_order_limitation(problem) is None


class SecondOrderOptimizer:
    """Local solves of one weighted problem.

    With `use_step_controls`, θ has a control for each step even if the policy has bases.
    """

    def __init__(
        self,
        problem: Problem,
        weights: Array,
        seed: int = 0,
        threads: int | None = None,
        use_step_controls: bool = False,
        tolerance: float = TOLERANCE,
    ) -> None:
        self.problem = problem
        self.seed = seed
        self.threads = threads
        self.structure = problem.step_structure
        self.simulator = self.structure.simulator
        policy = problem.policy
        self.control_scale = problem.discretization.trial_scale
        self.n_rollouts = 0
        self.n_invalid = 0
        self.sweeps_per_budget_unit = 1
        self.has_step_controls = use_step_controls or policy.has_step_controls
        self.algorithm = "ddp" if self.has_step_controls else "newton"
        typical_cost = self.structure.compute_typical_cost(weights)
        size = policy.n_channels if self.has_step_controls else policy.n_parameters
        term = self.simulator.control_term
        if term is None or term.quadratic_form is None:
            control_hessian = np.zeros((size, size))
        else:
            hessian = (
                2 * term.data.gain[0] * term.data.metric
                if self.has_step_controls
                else self.structure.control_hessian
            )
            control_hessian = weights[term.columns[0]] * hessian
        # With no control cost, a control's curvature may be zero.
        if has_control_cost := control_hessian[0, 0] > 0:
            damping_metric = (
                control_hessian
                if self.has_step_controls
                else control_hessian + 1e-6 * np.diag(control_hessian.diagonal())
            )
        else:
            damping_metric = np.eye(size) * (
                1e-2 * typical_cost / policy.n_bases / self.control_scale**2
            )
        structure = self.structure
        step_model = self.simulator.step_model
        if len(step_model.rows) <= MAX_UNROLLED_VARIABLES:
            step_model = step_model._replace(
                states=(0,) * len(step_model.states), controls=(0,) * len(step_model.controls)
            )
        constraint_bounds = NO_CONSTRAINTS
        if problem.constraint_model is not None:
            constraint_bounds = problem.constraint_model.bounds
            weights = np.append(weights, np.zeros(len(constraint_bounds)))
        self.params = SecondOrderParams(
            step_model, structure.derivatives.kernel_data, weights, structure.initial_state,
            np.array(policy.control_bounds), structure.min_ranges, control_hessian, damping_metric,
            1e-6 if has_control_cost else 1e-2, typical_cost, tolerance, 0.0, constraint_bounds,
            STEP_LENGTHS,
        )  # fmt: skip
        self.smoothing_level = 0
        self.basis_params = self._initial_basis_params = (
            None
            if self.has_step_controls
            else self._build_basis_params(CLIP_SMOOTHING_FRACTIONS[0])
        )

    def _build_basis_params(self, smoothing_fraction: float) -> BasisParams:
        policy = self.problem.policy
        jacobian = self.structure.initial_state_jacobian
        low, high = self.params.bounds
        rows = np.zeros((policy.n_total, -(-policy.n_bases // ROW_WIDTH) * ROW_WIDTH))
        rows[:, : policy.n_bases] = policy.basis
        padded = np.zeros(
            (0 if jacobian is None else len(jacobian), policy.n_channels, rows.shape[1])
        )
        if jacobian is not None:
            padded[..., : policy.n_bases] = jacobian.reshape(len(jacobian), policy.n_channels, -1)
        widths = smoothing_fraction * np.clip(high - low, 1e-100, 2 * self.control_scale)
        return BasisParams(
            rows,
            policy.band[1],
            padded.reshape(len(padded), padded.shape[1] * rows.shape[1]),
            widths,
        )

    def initialize_starts(self, thetas: Array, is_guess: bool = False) -> SecondOrderState:
        floats = np.zeros((3, len(thetas)))
        integers = np.zeros((2, len(thetas)), int)
        n_constraints, _, n_steps = self.params.constraint_bounds.shape
        duals = np.zeros((len(thetas), n_constraints, n_steps + ROW_WIDTH))
        duals[..., n_steps + RELATIVE_PENALTY] = GUESS_PENALTY if is_guess else INITIAL_PENALTY
        return SecondOrderState(
            np.array(thetas), floats[0], floats[1], floats[2], integers[0], integers[1], duals, NO_ROWS
        )  # fmt: skip

    @staticmethod
    def get_violation(starts: SecondOrderState, k: int) -> float:
        """The largest relative residual of start `k`'s constraints; 0 if they hold."""
        if starts.statuses[k] == CONVERGED or not starts.duals.size:
            return 0.0
        residual = float(starts.duals[k, :, RESIDUAL - ROW_WIDTH].max())
        return residual if residual > CONSTRAINT_TOLERANCE else 0.0

    def allocate_memory(self) -> Array:
        compute_size = (
            compute_ddp_memory_size if self.has_step_controls else compute_newton_memory_size
        )
        return np.zeros(compute_size(self.simulator.model, self.params))

    def build_kernel_call(
        self,
        starts: SecondOrderState,
        indices: Array,
        max_iterations: int,
        memory: Array,
        is_warm: bool = False,
        guess: Array = NO_ROWS,
    ) -> tuple[Any, tuple[Any, ...]]:
        """The kernel and its leading arguments."""
        model = self.simulator.model
        if self.has_step_controls:
            return run_ddp, (
                model,
                self.params,
                starts,
                indices,
                max_iterations,
                memory,
                is_warm,
                guess,
            )
        return run_newton, (
            model,
            self.params,
            self.basis_params,
            starts,
            indices,
            max_iterations,
            memory,
        )

    def find_feasible_controls(self, theta: Array, states: Array | None = None) -> Array:
        """Per-step controls from multiple shooting, which starts at `theta` and `states` (M + 1, n).

        By default every state is the initial one. Unlike the rollout of `theta`, that path cannot diverge.
        """
        guess = self.params.initial_state[None]
        if states is not None:
            guess = np.vstack([guess, states[1:-1]])
        starts = self.initialize_starts(theta[None], is_guess=states is not None)
        kernel, arguments = self.build_kernel_call(
            starts, np.zeros(1, int), MAX_SHOOTING_ITERATIONS, EMPTY_MEMORY, guess=guess
        )
        with self.simulator.attribute_user_errors():
            kernel(*arguments, 0, 1, SERIAL)
        self.n_rollouts += self.rollouts_per_sweep * int(starts.sweep_counts[0])
        return np.asarray(starts.thetas[0])

    def advance_starts(self, starts: SecondOrderState, indices: Array, max_iterations: int) -> None:
        work = max_iterations * self.rollouts_per_sweep * self.simulator.work_per_rollout
        threads = self.threads
        with self.simulator.attribute_user_errors():
            launch_kernel(
                *self.build_kernel_call(starts, indices, max_iterations, EMPTY_MEMORY),
                len(indices),
                work,
                threads,
                kind=None,
            )

    @property
    def rollouts_per_sweep(self) -> int:
        """The line search's trials, and the derivatives counted as one rollout for each variable."""
        return len(self.params.min_ranges) + 1 + ROW_WIDTH

    def perturb_saddle_point(self, starts: SecondOrderState, k: int, stream: int) -> None:
        """Move start `k` randomly off a saddle point, where the gradient gives no direction."""
        normals = draw_normals(self.seed, stream, 1, starts.thetas.shape[1])[0]
        starts.thetas[k] += 1e-3 * self.control_scale * normals
        starts.statuses[k] = RUNNING

    def _run_to_convergence(self, starts: SecondOrderState, indices: Array) -> None:
        for launch in range(MAX_LAUNCHES):
            for k in indices.tolist():
                if starts.statuses[k] == SADDLE:
                    self.perturb_saddle_point(starts, k, launch)
            if len(indices := indices[starts.statuses[indices] == RUNNING]) == 0:
                break
            self.advance_starts(starts, indices, ITERATIONS_PER_LAUNCH)

    def set_smoothing_level(self, level: int) -> None:
        """Smooth control clipping over `CLIP_SMOOTHING_FRACTIONS[level]`. DDP needs no smoothing."""
        self.smoothing_level = level
        if (initial := self._initial_basis_params) is not None:
            ratio = CLIP_SMOOTHING_FRACTIONS[level] / CLIP_SMOOTHING_FRACTIONS[0]
            self.basis_params = initial._replace(smoothing_widths=initial.smoothing_widths * ratio)

    def needs_less_smoothing(self, theta: Array) -> bool:
        """Whether a control is within the smoothing width of its bound, and a narrower level exists."""
        if self.basis_params is None or self.smoothing_level == len(CLIP_SMOOTHING_FRACTIONS) - 1:
            return False
        policy = self.problem.policy
        outputs = policy.basis @ theta.reshape(policy.n_channels, -1).T
        distances = np.abs(outputs[:, None] - self.params.bounds)
        return not (distances > self.basis_params.smoothing_widths).all()

    def restart_with_less_smoothing(self, starts: SecondOrderState, k: int) -> None:
        self.set_smoothing_level(self.smoothing_level + 1)
        starts.statuses[k] = RUNNING
        starts.dampings[k] = 0

    def _reduce_clip_smoothing(self, starts: SecondOrderState, k: int) -> None:
        """Solve start `k` again with ever narrower smoothing, while that affects any control."""
        if np.isfinite(starts.costs[k]):
            while self.needs_less_smoothing(starts.thetas[k]):
                self.restart_with_less_smoothing(starts, k)
                self._run_to_convergence(starts, np.array([k]))
        self.set_smoothing_level(0)

    def _select_improving_starts(
        self, starts: SecondOrderState, indices: Array, incumbent_cost: float
    ) -> Array:
        """Iterate each start until it reaches `incumbent_cost` or stalls; return those that reach it."""
        trailing = indices
        while len(
            trailing := trailing[
                (starts.statuses[trailing] == RUNNING) & (starts.merits[trailing] > incumbent_cost)
            ]
        ):
            previous_costs = starts.merits[trailing]
            self.advance_starts(starts, np.sort(trailing), 8 * self.sweeps_per_budget_unit)
            trailing = trailing[
                previous_costs - starts.merits[trailing]
                > MIN_GAP_REDUCTION * (previous_costs - incumbent_cost)
            ]
        return indices[starts.merits[indices] <= incumbent_cost]

    def minimize_cost(
        self,
        thetas: Array,
        use_halving: bool = False,
        incumbent_cost: float = np.inf,
        is_guess: bool = False,
    ) -> list[Minimum]:
        """The minima reached from `thetas`, lowest first; with `use_halving`, only the best few."""
        starts = self.initialize_starts(thetas, is_guess)
        survivors = np.arange(len(thetas))
        for budget in HALVING_SCHEDULE if use_halving else ():
            if len(running := survivors[starts.statuses[survivors] == RUNNING]):
                self.advance_starts(starts, np.sort(running), budget * self.sweeps_per_budget_unit)
            survivors = survivors[
                np.argsort(starts.merits[survivors], kind="stable")[: max(2, len(survivors) // 2)]
            ]
        finalists = self._select_improving_starts(starts, survivors, incumbent_cost)
        self._run_to_convergence(starts, finalists)
        if starts.duals.size and len(finalists):
            survivors = finalists  # The others' constraints are not resolved.
        order = sorted(
            survivors.tolist(), key=lambda k: (self.get_violation(starts, k), starts.merits[k])
        )
        if not self.has_step_controls and starts.merits[order[0]] <= incumbent_cost:
            self._reduce_clip_smoothing(starts, order[0])
        final_costs = (starts.costs if len(finalists) else starts.merits).tolist()
        sweeps = starts.sweep_counts.tolist()
        self.n_rollouts += self.rollouts_per_sweep * sum(sweeps) + len(thetas)
        self.n_invalid += final_costs.count(np.inf)
        if not use_halving and incumbent_cost == np.inf:
            self.sweeps_per_budget_unit = max(1, max(sweeps) // 8)
        return [
            Minimum(
                starts.thetas[k],
                final_costs[k],
                bool(starts.statuses[k] == CONVERGED),
                violation=self.get_violation(starts, k),
                duals=starts.duals[k],
            )
            for k in order
        ]

    def compute_feedback_gains(self, theta: Array, duals: Array | None) -> Array:
        """(n_steps, U, n_states), from one backward sweep along θ's path, with its constraints' `duals`."""
        memory = self.allocate_memory()
        model = self.simulator.model
        self.params = self.params._replace(tolerance=np.inf)
        starts = self.initialize_starts(theta[None])
        if duals is not None:
            starts.duals[0] = duals
        kernel, arguments = self.build_kernel_call(starts, np.zeros(1, int), 1, memory)
        with self.simulator.attribute_user_errors():
            kernel(*arguments, 0, 1, SERIAL)
        if starts.statuses[0] == STOPPED:
            raise ValueError(
                "gains are undefined: the dynamics or costs have no finite derivative on this path"
            )
        gains = np.empty((model.n_total, model.n_channels, len(self.params.initial_state)))
        read_gains(model, self.params, memory, gains)
        return gains
