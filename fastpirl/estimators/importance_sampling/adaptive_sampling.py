"""The main loop of adaptive importance sampling, for demos whose θ is known."""

from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.iteration import TerminationStatus
from ...core.results import History
from ...model.features.gaussian_lookup import Accuracy
from ...model.features.gaussian_sums import GaussianSums
from ...optimize.newton import Optimum
from ..base_fit import BaseFit
from ..inverse_problem import InverseProblem
from ..maxent import MaxEnt, build_termination_status
from ..parameterization import NaturalParameterization
from .importance_sample import ImportanceSample
from .proposal import MAX_RANK, TASK_STRIDE, compute_adaptation_sample_count
from .state import MaxEntState
from .trust_region import MIN_ESS_FRACTION, take_trust_region_step

MIN_ESS = 50
# Degenerate rounds in total that trigger `reinitialize_at_demos`, and in a row that end the run.
REINITIALIZATION_THRESHOLD = 12
MAX_DEGENERATE_ITERATIONS = 40
DEGENERATE_SAMPLER_MESSAGE = (
    "The importance weights are degenerate. Some parameters may have no cost and no effect, as with "
    "nearly as many bases as steps, or there may be too many features for these demos."
)
NOT_CONVERGED_MESSAGE = "The weights have not converged."
MAX_FINAL_ROUNDS = 6
# A run restarts if ln(an uncovered mode's mass / its task's sampled mass) exceeds this.
MAX_LOG_MASS_RATIO = 20
# The history's columns that record which recovery action, if any, preceded each round.
RECOVERY_COLUMNS = "rejected_step", "restarted", "moved_to_demos", "moved_component"


class ImportanceSamplingRun:
    """Adaptive importance sampling: draw, move η within a trust region, and refit the proposals."""

    def __init__(
        self, options: MaxEnt, parameterization: NaturalParameterization, last: BaseFit | None
    ) -> None:
        self.options = options
        self.parameterization = parameterization
        self.inverse = parameterization.inverse
        if last is not None:
            self.state = MaxEntState.from_checkpoint(parameterization, last.state)
            self.inverse.n_rollouts = last.n_rollouts
        else:
            is_warm_start = "means" in (options.start or {})
            self.state = (
                MaxEntState.from_warm_start(parameterization, options.start)
                if is_warm_start
                else MaxEntState.create_initial(parameterization)
            )
            self.state.eta = parameterization.clip_to_bounds(self.state.eta)

    def step(self, history: History) -> dict[str, Any]:
        state = self.state
        inverse = self.inverse
        parameterization = self.parameterization
        is_final = state.stable_rounds >= 2
        self.has_earlier_modes = len(state.uncovered_modes.tasks) > 0
        sample_counts = self._compute_sample_counts(inverse, is_final)
        accuracy = self._select_accuracy(inverse, sample_counts, history.n_rows)
        sample = ImportanceSample(
            inverse,
            state.proposals,
            sample_counts,
            history.n_rows,
            parameterization.n_columns,
            accuracy,
        )
        self.sample = sample
        deviations = parameterization.compute_prior_deviations(state.eta, state.shrinkage)
        self.optimum, state.uncovered_modes = take_trust_region_step(
            sample,
            state.uncovered_modes,
            parameterization,
            state.eta,
            deviations,
            is_final,
            _has_sufficient_ess(history, 1),
        )
        if not np.array_equal(state.eta, self.optimum.point):
            state.previous_eta = state.eta
        state.eta = self.optimum.point
        state.n_final_rounds = state.n_final_rounds + is_final
        ess = sample.likelihood.compute_moments(state.eta).ess
        self.failure_reason = (
            _find_failure_reason(sample, self.optimum, ess) if is_final else NOT_CONVERGED_MESSAGE
        )
        # The standard errors of intermediate rounds are provisional, so they skip the jackknife.
        is_last = is_final or history.n_rows + 1 >= self.options.max_iter
        demo_derivatives = sample.compute_demo_derivatives(state.eta) if is_last else None
        gradient_covariance = sample.likelihood.compute_gradient_covariance(state.eta)
        self.fit_fields: dict[str, Any] = parameterization.build_fit_fields(
            self.optimum, deviations, gradient_covariance, demo_derivatives
        ) | {"ess": float(ess.min())}
        row = {name: self.fit_fields[name] for name in ("weights", "temperature", "ess")}
        # A resumed history that lacks these columns continues without them.
        row |= {
            name: name == state.recovery
            for name in RECOVERY_COLUMNS
            if name in list(history) or not history
        }
        return row | {
            "efficiency": float(np.mean(ess / sample_counts)),
            "n_rollouts": inverse.n_rollouts,
        }

    def check_termination(self, history: History, is_last: bool) -> TerminationStatus | None:
        state = self.state
        efficiencies = history["efficiency"]
        is_degenerate = (
            len(efficiencies) > MAX_DEGENERATE_ITERATIONS
            and efficiencies[-MAX_DEGENERATE_ITERATIONS - 1 : -1].max() < MIN_ESS_FRACTION
        )
        failure_reason = (
            DEGENERATE_SAMPLER_MESSAGE
            if is_degenerate and self.failure_reason
            else self.failure_reason
        )
        if (
            failure_reason is None
            or is_degenerate
            or state.n_final_rounds == MAX_FINAL_ROUNDS
            or is_last
        ):
            return build_termination_status(
                self.parameterization, state.eta, self.fit_fields["unidentified"], failure_reason
            )
        state.recovery = self._prepare_next_iteration(history)
        return None

    def _prepare_next_iteration(self, history: History) -> str:
        """Set up the next round, and return the name of its recovery action, or an empty string."""
        state = self.state
        parameterization = self.parameterization
        has_sufficient_ess = _has_sufficient_ess(history, 1)
        if (
            not has_sufficient_ess
            and (history["efficiency"] < MIN_ESS_FRACTION).sum() == REINITIALIZATION_THRESHOLD
            and state.reinitialize_at_demos(parameterization)
        ):
            return "moved_to_demos"
        log_mass_ratio = state.uncovered_modes.compute_max_log_mass_ratio(self.sample, state.eta)
        if (
            log_mass_ratio > 0
            and not has_sufficient_ess
            and _has_sufficient_ess(history, 2)
            and state.previous_eta is not None
        ):
            # The step created an uncovered mode. The proposals still match the previous η, and the
            # mode's term in the likelihood limits the next step.
            state.eta = state.previous_eta
            state.stable_rounds = 0
            return "rejected_step"
        _adapt_proposals_and_prior(state, parameterization, self.sample, self.optimum, history)
        if log_mass_ratio > MAX_LOG_MASS_RATIO and not (
            self.has_earlier_modes and has_sufficient_ess
        ):
            # Small trust-region steps would take longer to undo these weights than a restart does.
            state.restart_from_initial(parameterization)
            return "restarted"
        tasks, thetas = self.sample.find_uncovered_demos(state.eta)
        if len(tasks):
            state.proposals = state.proposals.relocate_components(tasks, thetas)
            return "moved_component"
        return ""

    def build_result(self, **progress: Any) -> BaseFit:
        return self.inverse.build_fit(
            method=self.options.name, state=self.state.checkpoint, **self.fit_fields, **progress
        )

    def _select_accuracy(
        self, inverse: InverseProblem, sample_counts: Array, iteration: int
    ) -> Accuracy:
        """Amortise lookup tables over all rounds, assuming as many future rounds as past ones."""
        expected_samples = (
            self._compute_sample_counts(inverse, False).sum() * 2 ** iteration.bit_length() // 2
        )
        gaussian_sums = (
            (f for f in task.problem.features if isinstance(f, GaussianSums))
            for task in inverse.tasks
        )
        n_tables = len({next(features, None) for features in gaussian_sums})
        return Accuracy(
            int(max(expected_samples, sample_counts.sum())) // n_tables,
            self.options.error_bound,
            threads=inverse.threads,
        )

    def _compute_sample_counts(self, inverse: InverseProblem, is_final: bool) -> Array:
        n_parameters = inverse.problem.n_parameters
        n_tasks = len(inverse.tasks)
        adaptation_counts = np.maximum(
            compute_adaptation_sample_count(n_parameters, n_tasks),
            8 * inverse.demo_counts.astype(int),
        )
        if self.options.n_samples is not None:
            return np.minimum(
                TASK_STRIDE if is_final else adaptation_counts,
                np.full(n_tasks, self.options.n_samples),
            )
        final_counts = np.maximum(
            min(max(200_000 // n_tasks, 512), 1000 * min(n_parameters, MAX_RANK)),
            200 * inverse.demo_counts.astype(int),
        )
        return np.maximum(adaptation_counts, final_counts * is_final)


def _adapt_proposals_and_prior(
    state: MaxEntState,
    parameterization: NaturalParameterization,
    sample: ImportanceSample,
    optimum: Optimum,
    history: History,
) -> None:
    """Refit the proposals and the shrinkage prior, and update `state.stable_rounds`."""
    state.proposals = sample.refit_proposals(state.eta)
    previous_shrinkage = state.shrinkage
    state.shrinkage = parameterization.update_shrinkage(optimum, state.shrinkage)
    efficiencies = history["efficiency"]
    is_improving = len(efficiencies) == 1 or efficiencies[-1] > 1.2 * efficiencies[-2]
    is_stable = (
        state.stable_rounds < 2
        and optimum.converged
        and abs(np.log(state.shrinkage / previous_shrinkage)) < 0.1
    )
    state.stable_rounds = (
        state.stable_rounds + int(state.stable_rounds == 0 or not is_improving) if is_stable else 0
    )


def _has_sufficient_ess(history: History, lag: int) -> bool:
    """Whether the efficiency in history row `-lag` is at least `MIN_ESS_FRACTION`."""
    return history.n_rows >= lag and bool(history.get_row(-lag)["efficiency"] >= MIN_ESS_FRACTION)


def _find_failure_reason(sample: ImportanceSample, optimum: Optimum, ess: Array) -> str | None:
    """Why the final round has not converged; None if it has."""
    if (
        ess < np.maximum(MIN_ESS + 2 * sample.inverse.demo_counts, 0.005 * sample.sample_counts)
    ).any():
        return (
            f"Importance sampling is unreliable: the effective sample size fell to {ess.min():.0f}."
        )
    if sample.compute_uncovered_fraction(optimum.point) > 0.05:
        return "Importance sampling is unreliable: the proposals do not cover some of the demos."
    return None if optimum.converged else NOT_CONVERGED_MESSAGE
