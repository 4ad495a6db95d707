"""Apprenticeship learning by maximum margin (Abbeel and Ng 2004)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import validation
from ..core.arrays import Array
from ..core.iteration import TerminationStatus
from ..core.results import History
from ..optimize.newton import LinearConstraints, QuadraticModel, compute_newton_step
from .base_fit import BaseFit
from .candidate_set import CandidateSet
from .inverse_problem import Estimator, InverseProblem


@dataclass(frozen=True, eq=False, kw_only=True)
class Apprenticeship(Estimator):
    """`method="apprenticeship"`: the max-margin algorithm of Abbeel and Ng (2004).

    It stops when the margin between the demos and all candidate paths is at most `tolerance`, for
    weights of unit norm and features in units of their standard deviations.
    """

    name = "apprenticeship"
    max_iter: int = 100
    tolerance: float = 1e-4

    def __post_init__(self) -> None:
        self._set_fields(max_iter=validation.validate_integer("max_iter", self.max_iter))
        validation.validate_positive("tolerance", self.tolerance)


class MaxMarginRun:
    """Each iteration maximises the margin, and adds the optimum under those weights to the candidates."""

    def __init__(
        self, options: Apprenticeship, inverse: InverseProblem, last: BaseFit | None
    ) -> None:
        self.options = options
        self.inverse = inverse
        self.candidates = CandidateSet(inverse, 1, "multistart", last)
        self.demo_mean_columns = np.array([task.columns.mean(axis=0) for task in inverse.tasks])

    def step(self, history: History) -> dict[str, Any]:
        inverse = self.inverse
        iteration = history.n_rows
        demo_fractions = inverse.demo_counts / inverse.demo_counts.sum()
        differences = np.einsum(
            "c,ckj->kj", demo_fractions, self.candidates.columns - self.demo_mean_columns[:, None]
        )
        column_weights, margin = _maximize_margin(
            inverse, differences[np.isfinite(differences).all(axis=1)]
        )
        self.weights = column_weights[:-1]
        if margin == 0:
            self.weights = history.get_row(-1)["weights"] if iteration else 0 * self.weights
        elif margin > self.options.tolerance and iteration + 1 < self.options.max_iter:
            self.candidates.add_optimum(column_weights, iteration)
        return {"weights": self.weights, "margin": margin}

    def check_termination(self, history: History, is_last: bool) -> TerminationStatus | None:
        margins = history["margin"]
        tolerance = self.options.tolerance
        suffix = f" This method gives no error bars.{self.inverse.format_single_demo_warning()}"
        if margins[-1] > tolerance:
            return (
                TerminationStatus(False, f"The margin exceeds tolerance; raise max_iter.{suffix}")
                if is_last
                else None
            )
        # A margin that drops abruptly to zero means that the margin constraints are infeasible.
        if len(margins) > 1 and margins[-2] < 100 * tolerance:
            return TerminationStatus(True, f"The margin is within tolerance.{suffix}")
        return TerminationStatus(
            False,
            f"No weights make the demos optimal; use the default method, which models "
            f"suboptimal demos.{suffix}",
        )

    def build_result(self, **progress: Any) -> BaseFit:
        return self.inverse.build_fit(
            method=self.options.name, weights=self.weights, state=self.candidates.state, **progress
        )


def _maximize_margin(inverse: InverseProblem, differences: Array) -> tuple[Array, float]:
    """The weights (F + 1,) and margin 1/‖v‖ of the minimum-norm v ≥ 0 with `differences` @ v ≥ 1."""
    has_known_cost = inverse.problem.has_known_cost
    n_columns = inverse.n_weights + has_known_cost
    scaled_differences = (differences / inverse.column_deviations)[:, :n_columns]
    sign_constraints = np.eye(n_columns)
    # The known cost gets at least 1% of the other weights' sum, which fixes their scale.
    sign_constraints[-1] -= 0.01 * has_known_cost * (1 - sign_constraints[-1])
    constraints = LinearConstraints(
        np.vstack([scaled_differences, sign_constraints]),
        np.append(np.ones(len(differences)), np.zeros(n_columns)),
    )
    solution = compute_newton_step(
        QuadraticModel(0, np.zeros(n_columns), np.eye(n_columns)), np.zeros(n_columns), constraints
    )
    if not (np.abs(solution).max() < 1e100 and (scaled_differences @ solution > 0.5).all()):
        return np.ones(inverse.n_weights + 1), 0.0
    eta = np.maximum(solution, 0) / inverse.column_deviations[:n_columns]
    norm = float(np.linalg.norm(solution))
    return eta / eta[-1] if has_known_cost else np.append(eta / norm, 1), 1 / norm
