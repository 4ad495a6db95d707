"""An unknown among a function's args."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from . import validation
from .arrays import Array


@dataclass(frozen=True, eq=False)
class Parameter(validation.Frozen):
    """A named arg that `learn` estimates along with the weights. Other calls use its `value`.

    Parameters of one name are one unknown, across functions and problems.

    Parameters
    ----------
    value : float or array
        The initial guess.
    lower, upper : float or array, optional

    Examples
    --------
    >>> import fastpirl as fp
    >>> def cart(t, x, u, args):
    ...     return x[1], u[0] / args.mass
    >>> def errors(t, x, u, args):
    ...     return (x[0] - 1) ** 2
    >>> def build(mass):
    ...     system = fp.System(cart, [0, 0], n_controls=1, n_steps=20, args={"mass": mass})
    ...     return fp.Problem(system, fp.Features(errors))
    >>> best = fp.solve(build(2.0), [5])
    >>> demo = fp.Demo(best.states, best.times, controls=best.controls)
    >>> fit = fp.learn(build(fp.Parameter(1.5, lower=0)), [demo])
    >>> round(fit.parameters["mass"], 3), fit.weights.round(3).tolist()
    (2.0, [5.0])
    """

    value: Any
    _: KW_ONLY
    lower: Any = -np.inf
    upper: Any = np.inf

    def __post_init__(self) -> None:
        value = validation.validate_array("a Parameter's value", self.value)
        sides = [
            None if side is None else np.squeeze(np.ravel(side))
            for side in (self.lower, self.upper)
        ]
        lower, upper = validation.validate_bounds(sides, value.size, "bounds of a Parameter")
        if not ((lower <= value.ravel()) & (value.ravel() <= upper) & (lower < upper)).all():
            raise ValueError(
                f"a Parameter needs lower <= value <= upper and lower < upper, got {lower}, {value}, {upper}"
            )
        self._set_fields(
            value=value, lower=lower.reshape(value.shape), upper=upper.reshape(value.shape)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `value`."""
        return tuple(self.value.shape)

    def ravel(self) -> Array:
        """`value` as a vector, as for an array among the args."""
        return np.ravel(self.value)

    def stack_fields(self) -> Array:
        """(3, size): the value and its bounds."""
        return np.reshape([self.value, self.lower, self.upper], (3, -1))
