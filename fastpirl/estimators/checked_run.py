"""The diagnostics of every fit: outliers, dropouts, and the residuals of the policy's fit to the demos."""

from dataclasses import fields
from typing import Any

import numpy as np

from ..core import validation
from ..core.arrays import Array
from ..core.iteration import Run, TerminationStatus
from ..core.results import History
from ..model.recording_model import compute_coordinate_units
from .base_fit import BaseFit
from .inverse_problem import InverseProblem

# A column fails if its RMS residual exceeds both this multiple of its jitter and this fraction of its
# standard deviation.
MAX_RESIDUAL_TO_JITTER = 3.0
MAX_RELATIVE_RESIDUAL = 0.05


class DiagnosticRun(Run):
    """Wraps `run`, which may exclude the outliers, and reports its results in terms of all the demos.

    Each result is a `result_class` that records `algorithm`.
    """

    def __init__(
        self,
        inverse: InverseProblem,
        result_class: type[BaseFit],
        algorithm: str,
        run: Run,
        is_outlier: Array | None = None,
        noise: Array | None = None,
        checks_residuals: bool = True,
    ) -> None:
        self.checks_residuals = checks_residuals
        self.result_class = result_class
        self.algorithm = algorithm
        self.run = run
        self.problem = inverse.problem
        self.demos = inverse.demos
        self.is_outlier = np.zeros(len(self.demos), bool) if is_outlier is None else is_outlier
        self.residual_statistics = self.demos.compute_residual_statistics(~self.is_outlier)
        self.noise = self.residual_statistics.residuals if noise is None else noise

    def step(self, history: History) -> dict[str, Any]:
        return self.run.step(history)

    def _compute_min_deviations(self) -> Array:
        """(D,): the columns' minimum deviations; for recordings, in the units that chose `n_basis`."""
        deviations = self.residual_statistics.coordinate_deviations
        if self.problem.reference_deviation is None:
            return np.full(len(deviations), 0.1 * deviations.max(initial=0))
        orientations = self.problem.orientations
        orientation_ids = (
            np.zeros(len(deviations), int) if orientations is None else orientations.orientation_ids
        )
        units = compute_coordinate_units(self.demos.recorded[~self.is_outlier], orientation_ids)
        is_varying = np.ptp(self.demos.recorded, axis=1).any(axis=0)
        return np.asarray(units * (deviations / units)[is_varying].max(initial=0))

    def check_termination(self, history: History, is_last: bool) -> TerminationStatus | None:
        if (status := self.run.check_termination(history, is_last)) is None:
            return None
        residuals, jitters, deviations = self.residual_statistics
        converged, message = status
        demos = self.demos
        thresholds = np.maximum(
            MAX_RESIDUAL_TO_JITTER * jitters,
            MAX_RELATIVE_RESIDUAL * np.maximum(deviations, self._compute_min_deviations()),
        )
        if self.checks_residuals and (residuals > thresholds).any():
            worst_column = int(np.nanargmax(residuals / thresholds))
            name = (
                repr(self.problem.coordinates[worst_column])
                if self.problem.coordinates
                else f"column {worst_column}"
            )
            advice = "Raise n_basis or n_steps" + " or check the dynamics and the bounds" * bool(
                self.problem.code
            )
            converged = False
            message = (
                f"The policy cannot follow the demos: it misses {name} by an RMS residual of "
                f"{residuals[worst_column]:.3g}, "
                f"where the noise is {jitters[worst_column]:.2g}. {advice}."
                f"{message.removeprefix('Converged.')}"
            )
        if self.is_outlier.any():
            names = validation.format_names(np.array(demos.names)[self.is_outlier].tolist())
            message += (
                f" Left out as outliers, since they fit far worse than the rest: demos {names}."
            )
        if demos.n_dropouts is not None:
            names = validation.format_names(np.array(demos.names)[demos.n_dropouts > 0].tolist())
            message += (
                f" Left out as dropouts: {demos.n_dropouts.sum()} of the rows of demos {names}."
            )
        return TerminationStatus(converged, message)

    def build_result(self, **progress: Any) -> BaseFit:
        outlier_indices = tuple(self.demos.input_indices[self.is_outlier].tolist())
        overrides: dict[str, Any] = {
            "algorithm": self.algorithm,
            "demos": self.demos,
            "n_demos": len(self.demos),
            "noise": self.noise,
            "outliers": outlier_indices,
        }
        fit = self.run.build_result(**progress)
        if fit.covariance is not None and not self.problem.has_known_cost:
            min_temperatures = (
                feature.get_min_temperature(fit.weights[span])
                for feature, span in self.problem.feature_slices
            )
            overrides["temperature"] = max(fit.temperature, *min_temperatures)
        is_ungrouped = self.demos.groups is None and fit.n_groups != 1
        overrides["n_groups"] = None if is_ungrouped else fit.n_groups
        fit_fields = {field.name: getattr(fit, field.name) for field in fields(fit)}
        return self.result_class(**fit_fields | overrides)
