"""Rounds of DDP or Newton's method from random starts: the default where there are user functions."""

from functools import partial
from typing import Any, cast

import numpy as np

from ..compiler.quadratic import MAX_DENSE_PARAMETERS
from ..core.arrays import Array
from ..core.iteration import TerminationStatus
from ..core.results import History
from ..model.policies.system import System
from .ddp import SecondOrderOptimizer
from .initial_guess import compute_initial_theta, validate_states
from .lbfgs import HALVING_SCHEDULE, Minimum, has_lower_cost, run_multistart_lbfgs
from .multistart_run import STREAMS_PER_ROUND, MultistartRun
from .random_starts import N_PLATEAU_PROBES, RandomStarts, find_points_off_plateau
from .solution import ForwardProblem, Solution

# Once a round has found a better optimum, the search ends only after this many more find none.
MAX_STALLED_ROUNDS = 3
# The optimum over per-step controls is a lower bound for bases. Within this relative gap of it,
# the bases need no search of their own.
LOWER_BOUND_GAP_TOLERANCE = 0.025


class SecondOrderMultistartRun(MultistartRun):
    """Round 0 solves from the given starts, and every round from random ones. A `point` is θ.

    A System's bases are initialised by projecting DDP's optima for per-step controls, since DDP's
    feedback stabilises its rollouts. If the projection loses too much, later rounds search by L-BFGS.
    """

    def __init__(
        self,
        task: ForwardProblem,
        theta: Array | None,
        n_starts: int,
        last: Solution | None,
        states: Array | None,
        tolerance: float,
    ) -> None:
        self.is_refinable = task.has_automatic_substeps
        task = task.resume_from(last)
        super().__init__(task, theta, n_starts, last, None)
        self.states = validate_states(task.problem, states)
        self.optimizer = SecondOrderOptimizer(*task, tolerance=tolerance)
        self.has_guess = theta is not None or states is not None
        self._refined_task: ForwardProblem | None = None
        # A path can pass an obstacle or a Gaussian on either side, so these cause many local optima.
        self.has_positional_terms = any(term.is_positional for term in task.problem.simulator.terms)
        self.is_projected = (
            task.problem.policy.goal is None and not self.optimizer.has_step_controls
        )
        self.n_remaining_rounds = last.state.get("patience", 1) if last else 0
        if last is not None:
            self.best = self.best._replace(point=last.theta)
            self.optimizer.sweeps_per_budget_unit = last.state.get("pace", 1)
            self.theta = last.theta
            if last.state.get("needs_refinement"):
                self._refined_task = task.refine_time_grid()

    def _to_theta(self, point: Array) -> Array:
        return point

    def _search_random_starts(
        self, optimizer: SecondOrderOptimizer, best: Minimum, iteration: int, count: int
    ) -> list[Minimum]:
        """The best few minima from `count` random starts, lowest first."""
        task = self.task
        policy = task.problem.policy
        stream = iteration * STREAMS_PER_ROUND
        incumbent_cost = np.inf if best.violation else best.cost
        minimize_cost = partial(optimizer.minimize_cost, incumbent_cost=incumbent_cost)
        minima = []
        if isinstance(policy, System):
            theta = best.point
            if self.is_projected:
                theta = policy.fit_parameters(theta.reshape(policy.n_controls, -1).T)
            sampler = RandomStarts(task, theta, best.cost)
            starts = sampler.draw_starts(policy.to_step_controls(), stream, count)
            self.n_rollouts += count + 1
            # Multiple shooting replaces some of the starts that diverged.
            guesses = sampler.draw_state_guesses(stream + 1, count - len(starts))
            shooting_starts = [optimizer.find_feasible_controls(best.point, g) for g in guesses]
            # Their first costs do not predict their minima, so none is dropped early.
            minima = minimize_cost(np.array(shooting_starts)) if shooting_starts else []
            if sampler.is_on_plateau and iteration == 0:
                thetas, costs = find_points_off_plateau(task, best.cost)
                self.n_rollouts += N_PLATEAU_PROBES
                controls = [policy.compute_outputs(t).T.ravel() for t in thetas[costs < best.cost]]
                starts = np.vstack([starts, *controls])
        else:
            starts = self.whitened.to_thetas(self.whitened.sample_starts(task.seed, stream, count))
            starts[::2] += best.point * bool(iteration)
        minima += minimize_cost(starts, use_halving=True) if len(starts) else []
        return sorted(minima, key=lambda minimum: (minimum.violation, minimum.cost))

    def _collect_initial_starts(self, optimizer: SecondOrderOptimizer, thetas: Array) -> Array:
        """`thetas` for `optimizer`, and the result of multiple shooting from the first."""
        is_refinement = self.has_initial_theta and not self.n_starts and self.states is None
        if not optimizer.has_step_controls:
            if self.states is None:
                return thetas
            return compute_initial_theta(self.task, optimizer, thetas[0], self.states)[None]
        if is_refinement:
            return np.array([compute_initial_theta(self.task, optimizer, t, None) for t in thetas])
        feasible = optimizer.find_feasible_controls(thetas[0], self.states)
        return np.vstack([feasible, thetas]) if self.has_initial_theta else feasible[None]

    def _solve_from_step_controls(self) -> Minimum:
        policy = cast(System, self.task.problem.policy)
        ddp = SecondOrderOptimizer(*self.task, use_step_controls=True)
        count = self.n_starts // 4
        controls = [policy.compute_outputs(theta).T.ravel() for theta in self.initial_thetas]
        minima = ddp.minimize_cost(
            self._collect_initial_starts(ddp, np.array(controls)), is_guess=self.has_guess
        )
        if count:
            candidates = self._search_random_starts(ddp, minima[0], 0, count)
            minima += [
                minimum
                for minimum in candidates
                if minimum.converged or has_lower_cost(minimum, minima[0])
            ]
        self.n_rollouts += ddp.n_rollouts
        distinct_points = {
            f"{minimum.cost:.5g}": minimum.point
            for minimum in sorted(minima, key=lambda minimum: -minimum.cost)
        }
        starts = [
            policy.fit_parameters(point.reshape(policy.n_controls, -1).T)
            for point in distinct_points.values()
        ]
        if self.has_initial_theta:
            starts += list(self.initial_thetas)
        best = self.optimizer.minimize_cost(np.array(starts), is_guess=True)[0]
        lower_bound = min(minimum.cost for minimum in minima)
        is_near_bound = (
            best.converged
            and best.cost - lower_bound <= LOWER_BOUND_GAP_TOLERANCE * abs(lower_bound)
        )
        is_unimodal = is_near_bound and not (
            self.has_positional_terms
            or any(has_lower_cost(minimum, minima[0]) for minimum in minima)
        )
        self.n_remaining_rounds = 0 if is_unimodal else MAX_STALLED_ROUNDS
        return best

    def _search_with_lbfgs(self, iteration: int) -> Minimum:
        """One round of multistart L-BFGS, truncated and then finished by Newton's method."""
        whitened = self.whitened
        random_starts = whitened.sample_starts(
            self.task.seed, iteration * STREAMS_PER_ROUND, self.n_starts
        )
        warm_starts = whitened.from_thetas(
            self.best.point[None] if iteration else self.initial_thetas
        )
        random_starts[::2] += warm_starts[0] * bool(iteration)
        candidate = run_multistart_lbfgs(
            whitened, np.vstack([warm_starts, random_starts]), HALVING_SCHEDULE[-1]
        )
        return self.optimizer.minimize_cost(whitened.to_thetas(candidate.point)[None])[0]

    def _refine_if_stalled(self, candidate: Minimum, iteration: int) -> Minimum:
        """Continue by L-BFGS if the solve stalled, as it does at a kink or a non-finite derivative."""
        if (
            candidate.converged
            or candidate.cost == np.inf
            or self.task.problem.constraint_model is not None
            or self.optimizer.structure.has_large_dynamics  # Its rollouts would take minutes.
            or self.task.problem.n_parameters > MAX_DENSE_PARAMETERS
        ):
            return candidate
        refined = self._run_local_search(
            self.whitened.from_thetas(candidate.point[None]), iteration
        )
        return refined._replace(
            point=self.whitened.to_thetas(refined.point), refinement=refined.refinement or "lbfgs"
        )

    def _solve_on_finer_grid(self, task: ForwardProblem, iteration: int) -> Minimum:
        states = self.task.problem.simulator.compute_paths(self.theta[None])[0]
        self.n_rollouts = self._get_rollout_counts()["n_rollouts"]
        vars(self).pop("whitened", None)
        self.task = task
        self.optimizer = SecondOrderOptimizer(*task, tolerance=self.optimizer.params.tolerance)
        self._refined_task = None
        theta = compute_initial_theta(task, self.optimizer, self.theta, states)
        minimum = self.optimizer.minimize_cost(theta[None], is_guess=True)[0]
        self.best = self._refine_if_stalled(minimum, iteration)
        return self.best

    def _run_round(self, iteration: int) -> Minimum:
        if self._refined_task is not None:
            return self._solve_on_finer_grid(self._refined_task, iteration)
        n_starts = self.n_starts
        self.n_remaining_rounds -= 1
        if self.is_projected and (n_starts or not self.has_initial_theta):
            candidate = (
                self._search_with_lbfgs(iteration - 1)
                if iteration
                else self._solve_from_step_controls()
            )
            self.n_remaining_rounds = (
                max(self.n_remaining_rounds, 1)
                if iteration and has_lower_cost(candidate, self.best)
                else self.n_remaining_rounds
            )
            return self._refine_if_stalled(candidate, iteration)
        if iteration == 0:
            starts = self._collect_initial_starts(self.optimizer, self.initial_thetas)
            self.best = self._refine_if_stalled(
                self.optimizer.minimize_cost(starts, is_guess=self.has_guess)[0], iteration
            )
            # A slow local solve indicates a multimodal cost, for which one round is too few.
            self.n_remaining_rounds = min(
                self.optimizer.sweeps_per_budget_unit // 3 + self.has_positional_terms,
                MAX_STALLED_ROUNDS,
            )
        elif not (self.best.converged or self.is_projected):
            candidate = self._refine_if_stalled(self.best, iteration)
            if candidate.converged or has_lower_cost(candidate, self.best):
                return candidate
        if n_starts == 0:
            return self.best
        candidate, *_ = (
            *self._search_random_starts(self.optimizer, self.best, iteration, n_starts),
            self.best,
        )
        if not has_lower_cost(candidate, self.best):
            return self.best
        self.n_remaining_rounds = MAX_STALLED_ROUNDS
        return self._refine_if_stalled(candidate, iteration)

    def check_termination(self, history: History, is_last: bool) -> TerminationStatus | None:
        status = super().check_termination(history, is_last)
        is_too_coarse = status is not None and self.best.converged and not status.converged
        if is_too_coarse and self.is_refinable and not is_last:
            self._refined_task = self.task.refine_time_grid()
        return None if self._refined_task else status

    def _get_algorithm(self) -> str:
        return f"multistart/{self.optimizer.algorithm}"

    def _is_searching(self) -> bool:
        return self.n_remaining_rounds > 0 or (self.has_improved and not self.best.converged)

    def _get_rollout_counts(self) -> dict[str, int]:
        counts = super()._get_rollout_counts()
        return {name: count + getattr(self.optimizer, name) for name, count in counts.items()}

    def _get_state(self) -> dict[str, Any]:
        return super()._get_state() | {
            "patience": self.n_remaining_rounds,
            "pace": self.optimizer.sweeps_per_budget_unit,
            "needs_refinement": self._refined_task is not None,
        }
