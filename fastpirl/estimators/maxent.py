"""The options of `method="maxent"`, and the status message that its algorithms share."""

from dataclasses import dataclass
from typing import Any

from ..core import validation
from ..core.arrays import Array
from ..core.iteration import TerminationStatus
from ..diagnostics.standard_errors import format_unidentified_warning
from ..model.features.gaussian_lookup import validate_accuracy
from .base_fit import BaseFit
from .inverse_problem import BoundsLike, Estimator
from .parameterization import NaturalParameterization

MAX_SAMPLES = 2**40
NEWTON_FAILURE_MESSAGE = "Newton's method did not reach the maximum."


@dataclass(frozen=True, eq=False, kw_only=True)
class MaxEnt(Estimator):
    """Options of the default `learn`.

    Parameters
    ----------
    n_samples
        Samples for each task in the final round. By default enough to make the Monte Carlo error a
        small fraction of the standard error.
    max_iter
        The maximum number of rounds.
    prior
        The prior's standard deviation, in units of λ/(the feature's standard deviation).
    bounds
        (lower, upper) on the weights: numbers, arrays (F,) or None.
    start
        An earlier fit of the same features and tasks, whose weights and proposals are the warm start.
    error_bound
        As in `PI2`.
    """

    name = "maxent"
    n_samples: int | None = None
    max_iter: int = 300
    prior: float = 100.0
    bounds: BoundsLike = None
    start: Any = None  # a `Fit`, which `__post_init__` replaces by its `state`
    error_bound: float = 1e-9

    def __post_init__(self) -> None:
        if self.n_samples is not None:
            self._set_fields(
                n_samples=validation.validate_integer("n_samples", self.n_samples, 2, MAX_SAMPLES)
            )
        self._set_fields(max_iter=validation.validate_integer("max_iter", self.max_iter, 1, 2**20))
        validation.validate_positive("prior", self.prior)
        validate_accuracy(self.error_bound, "float64")
        if isinstance(self.start, BaseFit) and self.start.method == "maxent":
            self._set_fields(start=dict(self.start.state))
        elif not isinstance(self.start, dict | None):
            actual = getattr(self.start, "method", type(self.start).__name__)
            raise TypeError(f"start must be an earlier fit by the default method, got {actual!r}")


def build_termination_status(
    parameterization: NaturalParameterization,
    eta: Array,
    unidentified: tuple[str, ...],
    failure_reason: str | None,
) -> TerminationStatus:
    """The status of a run that ends at `eta`. It has converged if `failure_reason` is None."""
    message = (
        "Converged."
        if failure_reason is None
        else f"{failure_reason} Raise n_samples or max_iter, or use fewer parameters."
    )
    if parameterization.is_at_min_temperature(eta):
        message += (
            " The demos are optimal to within rounding, so the temperature is at its floor and the"
            " standard errors assume that the demos are exactly optimal."
        )
    message += format_unidentified_warning(unidentified)
    message += parameterization.inverse.format_single_demo_warning()
    return TerminationStatus(failure_reason is None, message)
