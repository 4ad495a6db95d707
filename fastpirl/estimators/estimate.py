"""Learned weights and their uncertainty."""

from dataclasses import dataclass, field

import numpy as np

from ..core.arrays import Array
from ..core.results import Result

SINGLE_GROUP_MESSAGE = (
    "One demo or group cannot check the errors: they hold only if the model is right and the demos"
    " are independent."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimate(Result):
    """Learned weights on named features; `print` shows them as a regression table.

    It is the result of `learn_from_features`, and the base of every other fit.

    Attributes
    ----------
    weights : (F,)
        Costs, in the order of `names`.
    names : tuple of F str
    covariance : (F, F) or None
        Of the weights, Monte Carlo error included. Each variance is the larger of the model's and that
        of a jackknife over the groups of demos. None for methods that have no error model.
    n_groups : int or None
        The independent groups of demos. With one, or None, the errors are the model's alone.
    degrees_of_freedom : (F,) or None
        Of Student's t in `intervals`; infinite where the model's error is the larger.
    bounds : (2, F) or None
        The lower and upper bounds on the weights.
    temperature : float
        λ in p ∝ exp(−cost/λ); 1 where no part of the cost is known.
    temperature_stderr : float or None
    mc_error : (F,) or None
        The part of the standard error that comes from sampling.
    ess : float or None
        The minimum effective sample size among the tasks; None if the method reports none.
    unidentified : tuple of str
        Names of the features whose weights the demos do not determine.
    method : str
        The `method` argument of the call.
    algorithm : str or None
        The algorithm that ran; see `Fit` for those of `learn`. It is "monte_carlo_mle" for
        `learn_from_features`, and None in a file that an earlier version wrote.
    n_demos : int
    converged : bool
    message : str
        How the run ended, and what to do next.
    finished : bool
        Whether this is the run's last iteration.
    history : mapping
        Arrays by name, with a row for each iteration.

    Examples
    --------
    >>> import fastpirl as fp
    >>> fit = fp.learn_from_features([[0]] * 75 + [[1]] * 25, [[0], [1]] * 100)  # w = ln 3
    >>> fit.weights.round(2).tolist(), fit.intervals().round(1).tolist()
    ([1.1], [[0.6, 1.6]])
    """

    method: str
    names: tuple[str, ...]
    weights: Array
    n_demos: int
    covariance: Array | None = field(default=None, repr=False)
    temperature: float = 1.0
    temperature_stderr: float | None = field(default=None, repr=False)
    mc_error: Array | None = field(default=None, repr=False)
    ess: float | None = None
    unidentified: tuple[str, ...] = ()
    n_groups: int | None = field(default=None, repr=False)
    degrees_of_freedom: Array | None = field(default=None, repr=False)
    bounds: Array | None = field(default=None, repr=False)

    @property
    def stderr(self) -> Array | None:
        """(F,): the weights' standard errors; None if there is no `covariance`."""
        return None if self.covariance is None else np.sqrt(np.abs(self.covariance.diagonal()))

    def intervals(self, level: float = 0.95) -> Array:
        """(F, 2): the lower and upper ends of confidence intervals at `level`, within the bounds."""
        from scipy.special import ndtri, stdtrit

        if self.stderr is None:
            raise ValueError(f"method {self.method!r} gives no error bars; use the default method")
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level!r}")
        quantile = 0.5 + level / 2
        dof = self.degrees_of_freedom
        half_widths = self.stderr * (ndtri(quantile) if dof is None else stdtrit(dof, quantile))
        limits = np.array([self.weights - half_widths, self.weights + half_widths])
        return (limits if self.bounds is None else np.clip(limits, *self.bounds)).T

    def __str__(self) -> str:
        columns = {"weight": self.weights}
        if self.stderr is not None:
            low, high = self.intervals().T
            columns |= {"std err": self.stderr, "[2.5%": low, "97.5%]": high}
        if self.mc_error is not None and self.mc_error.any():
            columns["MC err"] = self.mc_error
        names = [name if name.isprintable() else repr(name) for name in self.names]
        name_width = max(map(len, ["feature", *names]))
        header = "feature".ljust(name_width) + "".join(f"{title:>12}" for title in columns)
        rows = [
            name.ljust(name_width)
            + "".join(f"{column[j]:12.4g}" for column in columns.values())
            + "  not identified" * (self.names[j] in self.unidentified)
            for j, name in enumerate(names)
        ]
        temperature_error = f" ± {self.temperature_stderr:.2g}" if self.temperature_stderr else ""
        n_used = self.n_demos - len(getattr(self, "outliers", ()))
        header_items = [
            f"method: {self.method}",
            *([] if self.algorithm is None else [f"algorithm: {self.algorithm}"]),
            f"demos: {self.n_demos:,}",
            *([f"groups: {self.n_groups:,}"] if self.n_groups not in (None, n_used) else []),
            f"temperature: {self.temperature:.4g}{temperature_error}",
            *([] if self.ess is None else [f"effective samples: {self.ess:,.0f}"]),
            f"converged: {'yes' if self.converged else 'NO'}",
        ]
        notes = [SINGLE_GROUP_MESSAGE] * (self.n_groups == 1 and self.stderr is not None)
        separator = "-" * len(header)
        return "\n".join(
            [
                "   ".join(header_items),
                separator,
                header,
                separator,
                *rows,
                separator,
                *notes,
                self.message,
            ]
        )
