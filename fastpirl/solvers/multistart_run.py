"""Rounds of L-BFGS from random starts, until one finds no better optimum."""

from functools import cached_property
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.iteration import TerminationStatus
from ..core.results import History
from .lbfgs import Minimum, has_lower_cost, run_evolution_strategy, run_multistart_lbfgs
from .noise import validate_initial_theta
from .solution import ForwardProblem, Solution, build_nonfinite_cost_error, compute_validated_cost
from .whitened_cost import WhitenedCost

STREAMS_PER_ROUND = 1024
LOCAL_OPTIMUM_MESSAGE = (
    "Converged to a local optimum; raise max_iter or n_starts to look for a better one."
)
NOT_CONVERGED_MESSAGE = (
    "The local solver did not converge: the cost may be non-smooth, or have no minimum. "
    "Continue with theta=result, or smooth the features."
)


class MultistartRun:
    """Multistart L-BFGS. The `point` of a `Minimum` is in the whitened cost's coordinates."""

    def __init__(
        self,
        task: ForwardProblem,
        theta: Array | None,
        n_starts: int,
        last: Solution | None,
        tolerance: float | None,
    ) -> None:
        self.tolerance = tolerance
        self.task = task
        self.n_starts = n_starts
        self.has_initial_theta = theta is not None
        thetas = [theta] if theta is None or np.ndim(theta) < 2 else list(theta)
        self.initial_thetas = np.array(
            [validate_initial_theta(task.problem, start) for start in thetas]
        )
        self.best = Minimum(self.initial_thetas[0], np.inf, False)
        self.n_rollouts = last.n_rollouts if last else 0
        self.n_invalid = last.n_invalid if last else 0
        if last is not None:
            refinement = (last.algorithm or "").partition("+")[2]
            self.best = Minimum(
                np.array(last.state["point"]),
                last.cost,
                bool(last.state["settled"]),
                refinement,
                last.state.get("violation", 0.0),
                last.state.get("duals"),
            )

    @cached_property
    def whitened(self) -> WhitenedCost:
        return WhitenedCost(self.task.problem, self.task.column_weights, self.task.threads)

    def _to_theta(self, point: Array) -> Array:
        return self.whitened.to_thetas(point)

    def _run_local_search(self, points: Array, iteration: int) -> Minimum:
        candidate = run_multistart_lbfgs(self.whitened, points, tolerance=self.tolerance)
        if candidate.converged or candidate.cost == np.inf:
            return candidate
        return run_evolution_strategy(
            self.whitened, candidate, self.task.seed, iteration * STREAMS_PER_ROUND + 1
        )

    def _run_round(self, iteration: int) -> Minimum:
        whitened = self.whitened
        if whitened.is_quadratic:
            origin = np.zeros((1, whitened.size))
            return Minimum(origin[0], float(whitened.compute_costs(origin)[0]), True)
        warm_starts = (
            self.best.point[None] if iteration else whitened.from_thetas(self.initial_thetas)
        )
        random_starts = whitened.sample_starts(
            self.task.seed, iteration * STREAMS_PER_ROUND, self.n_starts
        )
        if iteration:
            random_starts[::2] += warm_starts[0]
        return self._run_local_search(np.vstack([warm_starts, random_starts]), iteration)

    def _get_algorithm(self) -> str:
        return "closed_form" if self.whitened.is_quadratic else "multistart/lbfgs"

    def _is_searching(self) -> bool:
        return self.has_improved and not self.whitened.is_quadratic

    def _get_rollout_counts(self) -> dict[str, int]:
        whitened = self.__dict__.get("whitened")  # None unless the cached property was evaluated
        return {
            name: getattr(self, name) + getattr(whitened, name, 0)
            for name in ("n_rollouts", "n_invalid")
        }

    def _get_state(self) -> dict[str, Any]:
        best = self.best
        state = {"point": best.point, "settled": best.converged}
        if self.task.problem.constraint_model is not None:
            state |= {"violation": best.violation, "duals": best.duals}
        return state

    def step(self, history: History) -> dict[str, Any]:
        problem = self.task.problem
        candidate = self._run_round(history.n_rows)
        if candidate.cost == np.inf:
            raise build_nonfinite_cost_error(problem, self.initial_thetas[0])
        self.has_improved = has_lower_cost(candidate, self.best)
        best = (
            candidate
            if self.has_improved
            or (candidate.converged and not has_lower_cost(self.best, candidate))
            else self.best
        )
        self.theta = self._to_theta(best.point)
        self.n_rollouts = self.n_rollouts + 1
        self.best = best._replace(cost=compute_validated_cost(self.task, self.theta))
        return {"cost": self.best.cost, "n_rollouts": self._get_rollout_counts()["n_rollouts"]}

    def check_termination(self, history: History, is_last: bool) -> TerminationStatus | None:
        is_unfinished = self._is_searching() and (self.n_starts > 0 or not self.best.converged)
        if is_unfinished and not is_last:
            return None
        if self.best.violation:
            return self.task.describe_infeasibility(self.theta)
        if not self.best.converged:
            return TerminationStatus(False, NOT_CONVERGED_MESSAGE)
        return self.task.check_discretization(
            self.theta, LOCAL_OPTIMUM_MESSAGE if is_unfinished else "Converged."
        )

    def build_result(self, **progress: Any) -> Solution:
        refinement = self.best.refinement
        return self.task.build_solution(
            algorithm=self._get_algorithm() + (f"+{refinement}" if refinement else ""),
            theta=self.theta,
            cost=self.best.cost,
            state=self._get_state(),
            **self._get_rollout_counts(),
            **progress,
        )
