"""Per-step PI² (Theodorou, Buchli and Schaal 2010; eq. 6 and 7 of Aghasadeghi and Bretl)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.iteration import TerminationStatus
from ..core.results import History
from .cost_scale import estimate_reducible_cost
from .noise import validate_initial_theta
from .optimality_check import check_local_optimality
from .pi2_options import PI2Options
from .pi2_sampler import PI2Sampler
from .solution import (
    ForwardProblem,
    Solution,
    build_nonfinite_cost_error,
    compute_validated_cost,
)

# The noise's gain is multiplied by these after an update that lowers the cost, and one that does not.
GAIN_FACTORS = (1.2, 0.4)
MAX_GAIN = 1e4


@dataclass(frozen=True, eq=False, kw_only=True)
class PI2(PI2Options):
    """Policy improvement with path integrals."""

    name = "pi2"

    def start_run(self, task: ForwardProblem, last: Solution | None) -> "PI2Run":
        return PI2Run(self, task, last)


class PI2Run:
    """Eq. 7, repeated. Each result holds the best noise-free θ so far."""

    def __init__(self, options: PI2, task: ForwardProblem, last: Solution | None) -> None:
        self.options = options
        self.task = task
        self.sampler = PI2Sampler(task, options)
        self.theta = validate_initial_theta(
            task.problem, last.state["theta"] if last else options.theta
        )
        self.best_theta = last.theta if last else self.theta
        self.best_cost = last.cost if last else self.sampler.compute_cost(self.theta)
        self.n_rollouts = last.n_rollouts if last else 1
        self.n_invalid = last.n_invalid if last else 0
        self.reused_records = last.state.get("kept") if last else None
        self.sampler.noise_level = float(last.state.get("level", 0)) or None if last else None
        self.divergence_cost = math.inf
        # A user's features may want a DMP far outside its scale, so there the noise's gain adapts.
        # A run that was stored without a gain resumes without one.
        self.adapts_gain = (
            options.noise is None
            and task.problem.policy.goal is not None
            and bool(task.problem.code)
            and (last is None or "gain" in last.state)
        )
        self.sampler.noise_gain = float(last.state.get("gain", 1)) if last else 1.0
        if options.noise is None:
            start = validate_initial_theta(task.problem, options.theta)
            self.divergence_cost = self.sampler.compute_cost(start) + estimate_reducible_cost(
                task, start
            )

    def step(self, history: History) -> dict[str, Any]:
        n_new_samples = self.options.n_samples - (
            0 if self.reused_records is None else len(self.reused_records)
        )
        n_invalid = self.sampler.sample_rollouts(
            self.theta, history.n_rows, n_new_samples, self.reused_records
        )
        if n_invalid == n_new_samples and self.reused_records is None:
            raise build_nonfinite_cost_error(self.task.problem, self.theta)
        sampler = self.sampler
        updated = self.sampler.update_theta(self.theta)
        cost = sampler.compute_cost(updated)
        # Eq. 7's step length is proportional to the noise, so too much noise makes it diverge.
        has_diverged = cost > self.divergence_cost
        if has_diverged and sampler.noise_level is None and not self.adapts_gain:
            sampler.noise_level = 1.0
        if self.adapts_gain:
            previous_cost = history.get_row(-1)["cost"] if history.n_rows else self.best_cost
            factor = GAIN_FACTORS[0] if cost < previous_cost else GAIN_FACTORS[1]
            sampler.noise_gain = min(max(sampler.noise_gain * factor, 1.0), MAX_GAIN)
        is_accepted = sampler.accept_update(cost, self.best_cost) and not has_diverged
        previous = self.theta
        self.theta = updated if is_accepted else self.best_theta
        if self.options.reuse:
            self.reused_records = sampler.select_reused_records(previous, self.theta)
        if cost <= self.best_cost:
            self.best_theta = updated
            self.best_cost = cost
        self.n_rollouts = self.n_rollouts + n_new_samples + 1
        self.n_invalid = self.n_invalid + n_invalid
        return {"cost": cost, "best_cost": self.best_cost, "n_rollouts": self.n_rollouts}

    def check_termination(self, history: History, is_last: bool) -> TerminationStatus | None:
        if not is_last:
            return None
        compute_validated_cost(self.task, self.best_theta)
        window = max(5, history.n_rows // 5)
        tolerance = self.options.tolerance
        advice = "Raise max_iter, or use the default method."
        if history.n_rows <= window:
            return TerminationStatus(
                False, f"Too few iterations to tell whether PI² has converged. {advice}"
            )
        earlier_cost, best_cost = history["best_cost"][[-1 - window, -1]].tolist()
        if not earlier_cost - best_cost <= tolerance * abs(best_cost):
            return TerminationStatus(
                False,
                f"The cost was still decreasing, from {earlier_cost:.6g} to {best_cost:.6g}. {advice}",
            )
        if not history["cost"][-window:].min() - best_cost <= 10 * tolerance * abs(best_cost):
            return TerminationStatus(
                False, "PI² diverged from its best cost. Lower noise, or raise n_samples."
            )
        return check_local_optimality(self.task, self.best_theta, self.best_cost, "PI²")

    def build_result(self, **progress: Any) -> Solution:
        state = {"theta": self.theta} | (
            {} if self.reused_records is None else {"kept": self.reused_records}
        )
        state |= (
            {}
            if self.sampler.noise_level is None
            else {"level": np.array(self.sampler.noise_level)}
        )
        state |= {"gain": self.sampler.noise_gain} if self.adapts_gain else {}
        counts = {"n_rollouts": self.n_rollouts, "n_invalid": self.n_invalid}
        return self.task.build_solution(
            algorithm="pi2",
            theta=self.best_theta,
            cost=self.best_cost,
            state=state,
            **counts,
            **progress,
        )
