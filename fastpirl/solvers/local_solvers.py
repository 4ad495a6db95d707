"""`method="ddp"` and `method="lbfgs"`: one local solve from `theta`, an iteration at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import validation
from ..core.arrays import Array
from ..core.iteration import TerminationStatus
from ..core.results import History
from ..kernels.lbfgs import CONVERGED, RELATIVE_COST_TOLERANCE, RUNNING, LbfgsState
from ..kernels.step_acceptance import SADDLE
from .ddp import (
    ITERATIONS_PER_LAUNCH,
    MAX_LAUNCHES,
    TOLERANCE,
    SecondOrderOptimizer,
)
from .initial_guess import compute_initial_theta, validate_states
from .lbfgs import MAX_TRIALS, Minimum, advance_starts, has_lower_cost, initialize_lbfgs_state
from .noise import draw_normals, validate_initial_theta, validate_optional_array
from .solution import (
    ForwardProblem,
    Solution,
    Solver,
    build_nonfinite_cost_error,
    compute_validated_cost,
)
from .whitened_cost import WhitenedCost

# The perturbation that tests a stationary point of L-BFGS, as a fraction of the length scale.
RESTART_PERTURBATION = 0.01
FIRST_START = np.zeros(1, int)


@dataclass(frozen=True, eq=False, kw_only=True)
class LocalSolver(Solver):
    """The options of a local solve: at most `max_iter` iterations from `theta`."""

    max_iter: int
    tolerance: float
    theta: Array | None = None

    def __post_init__(self) -> None:
        self._set_fields(
            max_iter=validation.validate_integer("max_iter", self.max_iter, 1, 2**31),
            tolerance=validation.validate_positive("tolerance", self.tolerance),
            theta=validate_optional_array("theta", self.theta),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class DDP(LocalSolver):
    """Differential dynamic programming, or Newton's method for a policy with bases."""

    name = "ddp"
    max_iter: int = MAX_LAUNCHES * ITERATIONS_PER_LAUNCH
    tolerance: float = TOLERANCE
    states: Array | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(states=validate_optional_array("states", self.states))

    def start_run(self, task: ForwardProblem, last: Solution | None) -> "DDPRun":
        return DDPRun(self, task, last)


@dataclass(frozen=True, eq=False, kw_only=True)
class LBFGS(LocalSolver):
    """Limited-memory BFGS on the whitened cost."""

    name = "lbfgs"
    max_iter: int = MAX_TRIALS
    tolerance: float = RELATIVE_COST_TOLERANCE

    def start_run(self, task: ForwardProblem, last: Solution | None) -> "LBFGSRun":
        return LBFGSRun(
            task, validate_initial_theta(task.problem, self.theta), self.tolerance, last
        )


class LocalRun:
    """The result and the termination status of a local solve."""

    algorithm: str

    def __init__(self, task: ForwardProblem, theta: Array, last: Solution | None) -> None:
        self.task = task
        self.theta = last.theta if last else theta
        self.cost = last.cost if last else np.inf
        self.n_rollouts = last.n_rollouts if last else 0
        self.n_invalid = last.n_invalid if last else 0

    def get_status(self) -> int:
        """RUNNING, CONVERGED or STOPPED, for the whole solve."""
        raise NotImplementedError

    def get_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def record_iterate(self, theta: Array, n_rollouts: int, n_invalid: int) -> dict[str, Any]:
        """Store `theta` with its exact cost, add to the rollout counts, and return the history row."""
        self.theta = theta
        self.cost = compute_validated_cost(self.task, theta)
        self.n_rollouts += n_rollouts + 1
        self.n_invalid += n_invalid
        return {"cost": self.cost, "n_rollouts": self.n_rollouts}

    def check_termination(self, history: History, is_last: bool) -> TerminationStatus | None:
        status = self.get_status()
        if status == CONVERGED:
            return self.task.check_discretization(self.theta, "Converged to a local optimum.")
        if status != RUNNING:
            return TerminationStatus(
                False,
                f"The line search failed at a cost of {self.cost:.6g}: the cost may be non-smooth "
                'there, or have no minimum. Use method="multistart", or smooth the features.',
            )
        if is_last:
            return TerminationStatus(
                False,
                f"Not converged after max_iter={history.n_rows} iterations. Raise max_iter, or "
                "continue with theta=result.",
            )
        return None

    def build_result(self, **progress: Any) -> Solution:
        return self.task.build_solution(
            algorithm=self.algorithm,
            theta=self.theta,
            cost=self.cost,
            n_rollouts=self.n_rollouts,
            n_invalid=self.n_invalid,
            state=self.get_state(),
            **progress,
        )


class DDPRun(LocalRun):
    """An iteration is one backward pass, or one Newton direction, and its line search.

    The kernel runs up to `ITERATIONS_PER_LAUNCH` at once, and `step` reports them in turn. A resumed
    run repeats the launch that it stopped in.
    """

    def __init__(self, options: DDP, task: ForwardProblem, last: Solution | None) -> None:
        self.options = options
        self.is_refinable = task.has_automatic_substeps
        task = task.resume_from(last)
        theta = validate_initial_theta(task.problem, options.theta)
        super().__init__(task, theta, last)
        if last is None:
            states = validate_states(task.problem, options.states)
            self._start_solve(None if options.theta is None else theta, states)
            return
        self._start_solve(last.state["launch_theta"], None)
        self.starts.dampings[0] = last.state["damping"]
        self.starts.statuses[0] = last.state["status"]
        self.starts.duals[0] = last.state.get("launch_duals", 0)
        self.optimizer.set_smoothing_level(last.state["smoothing_level"])
        self._launch_iterations(last.n_iterations - last.state["n_reported"])
        self.n_reported = last.state["n_reported"]
        self.check_termination(last.history, False)  # It may have asked for a finer time grid.

    def _start_solve(self, theta: Array | None, states: Array | None) -> None:
        self.optimizer = SecondOrderOptimizer(*self.task, tolerance=self.options.tolerance)
        self.algorithm = self.optimizer.algorithm
        is_guess = theta is not None or states is not None
        theta = compute_initial_theta(self.task, self.optimizer, theta, states)
        self.n_rollouts += self.optimizer.n_rollouts
        self.starts = self.optimizer.initialize_starts(theta[None], is_guess)
        self.iterates = np.zeros((0, 0))
        self._refined_start: tuple[ForwardProblem, Array] | None = None
        self.n_reported = 0

    def _launch_iterations(self, first_iteration: int) -> None:
        optimizer = self.optimizer
        starts = self.starts
        self.launch_state = {
            "launch_theta": starts.thetas[0].copy(),
            "damping": float(starts.dampings[0]),
            "status": int(starts.statuses[0]),
            "smoothing_level": optimizer.smoothing_level,
        } | ({"launch_duals": starts.duals[0].copy()} if starts.duals.size else {})
        if starts.statuses[0] == SADDLE:
            optimizer.perturb_saddle_point(starts, 0, first_iteration)
        elif starts.statuses[0] != RUNNING:
            optimizer.restart_with_less_smoothing(starts, 0)
        starts.sweep_counts[0] = 0
        count = min(ITERATIONS_PER_LAUNCH, self.options.max_iter - first_iteration)
        iterates = np.zeros((count, starts.thetas.shape[1] + 2))
        optimizer.advance_starts(starts._replace(iterates=iterates), FIRST_START, count)
        if starts.costs[0] == np.inf:
            raise build_nonfinite_cost_error(self.task.problem, starts.thetas[0])
        self.iterates = iterates[: np.count_nonzero(iterates[:, -1])]
        self.n_reported = 0

    def step(self, history: History) -> dict[str, Any]:
        if self._refined_start is not None:
            self.task, states = self._refined_start
            self._start_solve(self.theta, states)
        if self.n_reported == len(self.iterates):
            self._launch_iterations(history.n_rows)
        iterate = self.iterates[self.n_reported]
        n_sweeps = iterate[-1] - (self.iterates[self.n_reported - 1, -1] if self.n_reported else 0)
        n_rollouts = self.optimizer.rollouts_per_sweep * int(n_sweeps)
        self.n_reported += 1
        if self.n_reported == len(self.iterates):
            return self.record_iterate(iterate[:-2].copy(), n_rollouts + 1, 0)
        self.theta = iterate[:-2]
        self.cost = float(iterate[-2])
        self.n_rollouts += n_rollouts
        return {"cost": self.cost, "n_rollouts": self.n_rollouts}

    def get_status(self) -> int:
        status = int(self.starts.statuses[0])
        if status in (RUNNING, SADDLE) or self.optimizer.needs_less_smoothing(self.theta):
            return RUNNING
        return status

    def check_termination(self, history: History, is_last: bool) -> TerminationStatus | None:
        if self.n_reported < len(self.iterates):
            return None
        status = super().check_termination(history, is_last)
        if status is None or status.converged:
            return status
        if self.get_status() != CONVERGED:
            is_infeasible = self.get_status() != RUNNING and self.optimizer.get_violation(
                self.starts, 0
            )
            return self.task.describe_infeasibility(self.theta) if is_infeasible else status
        if is_last or not self.is_refinable or (refined := self.task.refine_time_grid()) is None:
            return status
        self._refined_start = (
            refined,
            self.task.problem.simulator.compute_paths(self.theta[None])[0],
        )
        return None

    def get_state(self) -> dict[str, Any]:
        state = self.launch_state | {"n_reported": self.n_reported}
        return state | ({"duals": self.starts.duals[0].copy()} if self.starts.duals.size else {})


class LBFGSRun(LocalRun):
    """An iteration is one trial step, with its gradient.

    A zero gradient may be a saddle point or a maximum. So L-BFGS restarts from a random perturbation
    of each stationary point, and has converged once a restart finds no lower cost.
    """

    algorithm = "lbfgs"

    def __init__(
        self, task: ForwardProblem, theta: Array, tolerance: float, last: Solution | None
    ) -> None:
        super().__init__(task, theta, last)
        self.whitened = WhitenedCost(task.problem, task.column_weights, task.threads)
        start = self.whitened.from_thetas(theta[None])
        self.lbfgs = initialize_lbfgs_state(self.whitened, start, tolerance)
        self.stationary = Minimum(start[0], np.inf, False)
        self.trial_count = 0  # since the last restart
        if last is not None:
            for name, array in self._get_lbfgs_arrays().items():
                array[:] = last.state[name]
            self.stationary = Minimum(
                last.state["stationary_point"], last.state["stationary_cost"], False
            )
            self.trial_count = last.state["trial_count"]

    def _get_lbfgs_arrays(self) -> dict[str, Array]:
        names = (name for name in LbfgsState._fields if name not in ("length_scale", "tolerance"))
        return {name: getattr(self.lbfgs, name) for name in names}

    def _get_iterate(self) -> Minimum:
        return Minimum(self.lbfgs.points[0].copy(), float(self.lbfgs.costs[0]), False)

    def _restart_from_perturbation(self, stream: int) -> None:
        self.stationary = self._get_iterate()
        normals = draw_normals(self.task.seed, stream, 1, self.whitened.size)
        start = self.stationary.point + RESTART_PERTURBATION * self.whitened.length_scale * normals
        self.lbfgs = initialize_lbfgs_state(self.whitened, start, self.lbfgs.tolerance)
        self.trial_count = 0

    def step(self, history: History) -> dict[str, Any]:
        whitened = self.whitened
        whitened.n_rollouts = whitened.n_invalid = 0
        if self.lbfgs.statuses[0] != RUNNING:
            self._restart_from_perturbation(history.n_rows)
        self.trial_count += advance_starts(whitened, self.lbfgs, FIRST_START, self.trial_count, 1)
        best = min(self.stationary, self._get_iterate(), key=lambda minimum: minimum.cost)
        if best.cost == np.inf:
            raise build_nonfinite_cost_error(self.task.problem, self.theta)
        theta = whitened.to_thetas(best.point)
        return self.record_iterate(theta, whitened.n_rollouts, whitened.n_invalid)

    def get_status(self) -> int:
        status = int(self.lbfgs.statuses[0])
        if status == CONVERGED and has_lower_cost(self._get_iterate(), self.stationary):
            return RUNNING
        return status

    def get_state(self) -> dict[str, Any]:
        return {name: array.copy() for name, array in self._get_lbfgs_arrays().items()} | {
            "stationary_point": self.stationary.point,
            "stationary_cost": self.stationary.cost,
            "trial_count": self.trial_count,
        }
