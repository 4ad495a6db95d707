"""The cost-updating algorithm of Aghasadeghi and Bretl, section III-B."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from ..core.iteration import TerminationStatus
from ..core.results import History
from .base_fit import BaseFit
from .candidate_set import SOLVERS, CandidateSet
from .inverse_problem import BoundsLike, Estimator, InverseProblem
from .iterative_scaling import maximize_sampled_likelihood
from .sampled_likelihood import SampleBlock

STATE_KEYS = ("beta", "temperature", "waited")


@dataclass(frozen=True, eq=False, kw_only=True)
class CostUpdatingEstimator(Estimator):
    """Options of `learn(method="paper")`.

    Parameters
    ----------
    n_samples
        Random paths in the first Ω of each task. Of more than 4,096, the 4,096 of lowest cost are
        used, reselected at iterations 1, 2, 4, 8 and so on.
    solver
        The forward solver of step 2: "multistart" or "pi2".
    kappa, stall, patience
        λ is divided by 1 + κ when Δ changes by less than the fraction `stall`, and at the latest
        after `patience` iterations.
    cooling
        The run ends when λ has fallen to this fraction of its initial value.
    prior
        The prior's standard deviation, in units of λ/(the feature's standard deviation).
    bounds
        (lower, upper) on the weights; by default they are not negative.
    true_weights
        If given, the history holds Δ^G as "true_gap".
    """

    name = "paper"
    n_samples: int = 10
    max_iter: int = 500
    solver: str = "multistart"
    kappa: float = 0.25
    stall: float = 0.5
    patience: int = 2
    cooling: float = 1e-4
    prior: float = 100.0
    bounds: BoundsLike = None
    true_weights: ArrayLike | Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        for name in ("n_samples", "max_iter", "patience"):
            self._set_fields(**{name: validation.validate_integer(name, getattr(self, name))})
        for name in ("kappa", "stall", "cooling", "prior"):
            validation.validate_positive(name, getattr(self, name))
        validation.validate_choice("solver", self.solver, SOLVERS)


class CostUpdatingRun:
    def __init__(
        self, options: CostUpdatingEstimator, inverse: InverseProblem, last: BaseFit | None
    ) -> None:
        self.options = options
        self.inverse = inverse
        true_weights = options.true_weights
        self.true_column_weights = (
            None if true_weights is None else inverse.problem.build_column_weights(true_weights)
        )
        self.weight_bounds = inverse.resolve_bounds(options.bounds, default_lower=0)
        self.initial_temperature = 1 / inverse.reference_eta[-1]
        self.prior_deviations = (
            options.prior * self.initial_temperature / inverse.column_deviations[:-1]
        )
        self.candidates = CandidateSet(inverse, options.n_samples, options.solver, last)
        initial_state: Any = np.clip(0.0, *self.weight_bounds), self.initial_temperature, 0
        self.beta, self.temperature, self.n_iterations_at_temperature = (
            (last.state[key] for key in STATE_KEYS) if last else initial_state
        )

    def step(self, history: History) -> dict[str, Any]:
        """One iteration of the paper's cost-updating algorithm.

        1. β = argmax P(τ* | β, Ω), by iterative scaling.
        2. τ = argmin βᵀΦ(τ).
        3. Ω = Ω ∪ {τ}.
        4. Δ = |βᵀΦ(τ*) − min over Ω of βᵀΦ(τ)|; if Δ has stalled, λ = λ/(1 + κ).
        5. End once λ is below its threshold; see `check_termination`.
        """
        inverse = self.inverse
        options = self.options
        iteration = history.n_rows
        if iteration.bit_count() == 1:
            self.candidates.select_active_samples(np.append(self.beta, 1))
        block = _build_block_with_demos(inverse, self.candidates.columns, self.temperature)
        self.beta, _, self.is_solved = maximize_sampled_likelihood(
            block, inverse.demo_counts, self.prior_deviations, self.beta, self.weight_bounds
        )
        self.candidates.add_optimum(np.append(self.beta, 1), iteration)
        row = self._build_history_row()
        gap_change = abs(row["gap"] - history.get_row(-1)["gap"]) if iteration else np.inf
        self.n_iterations_at_temperature += 1
        if (
            gap_change <= options.stall * row["gap"]
            or self.n_iterations_at_temperature >= options.patience
        ):
            self.temperature = self.temperature / (1 + options.kappa)
            self.n_iterations_at_temperature = 0
        return row

    def _build_history_row(self) -> dict[str, Any]:
        inverse = self.inverse
        column_weights = np.append(self.beta, 1)
        demo_fractions = inverse.demo_counts / inverse.demo_counts.sum()
        differences = self.candidates.compute_column_differences(column_weights)
        cost_unit = 1.0 if inverse.problem.has_known_cost else self.temperature
        self.fit_fields = {
            "weights": self.beta / cost_unit,
            "temperature": self.temperature / cost_unit,
        }
        row = {
            **self.fit_fields,
            "temperature": self.temperature,
            "gap": float(demo_fractions @ np.abs(differences @ column_weights)),
        }
        if self.true_column_weights is not None:
            row["true_gap"] = float(demo_fractions @ differences @ self.true_column_weights)
        return row | {"n_rollouts": inverse.n_rollouts}

    def check_termination(self, history: History, is_last: bool) -> TerminationStatus | None:
        is_annealed = bool(self.temperature < self.options.cooling * self.initial_temperature)
        if not (is_annealed or is_last):
            return None
        converged, message = _assess_convergence(
            history, self.inverse.column_deviations[:-1], is_annealed, self.is_solved
        )
        return TerminationStatus(converged, message + self.inverse.format_single_demo_warning())

    def build_result(self, **progress: Any) -> BaseFit:
        state = self.candidates.state | dict(
            zip(
                STATE_KEYS,
                (self.beta, self.temperature, self.n_iterations_at_temperature),
                strict=True,
            )
        )
        return self.inverse.build_fit(
            method=self.options.name, state=state, **self.fit_fields, **progress
        )


def _build_block_with_demos(
    inverse: InverseProblem, columns: Array, temperature: float
) -> SampleBlock:
    """Ω and the demos, with features divided by λ. The known cost goes into each path's log weight."""
    differences = [
        (np.vstack([task.columns, sampled]) - task.columns.mean(axis=0)) / temperature
        for task, sampled in zip(inverse.tasks, columns, strict=True)
    ]
    log_weights = [
        np.where(np.isfinite(rows[:, -1]), -rows[:, -1], -np.inf) for rows in differences
    ]
    return SampleBlock.from_samples(
        range(len(differences)), [rows[:, :-1] for rows in differences], log_weights
    )


def _assess_convergence(
    history: History, feature_deviations: Array, is_annealed: bool, is_solved: bool
) -> tuple[bool, str]:
    if not is_annealed:
        return False, "The annealing did not end within max_iter iterations; raise it."
    if not is_solved:
        return False, "The maximum of eq. 9 was not reached; use the default method."
    recent_weights = history["weights"][-4:] * feature_deviations
    if np.linalg.norm(np.ptp(recent_weights, axis=0)) > 0.1 * np.linalg.norm(recent_weights[-1]):
        return False, (
            "The annealing ended while the weights were still changing. The demos may not be optimal "
            "for any weights; use the default method, which models suboptimal demos."
        )
    return True, "The annealing ended and the weights converged. This method gives no error bars."
