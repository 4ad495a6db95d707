"""Features written by the user."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from ...compiler.builder import ModelBuilder
from ...compiler.front_ends import Callback
from ...compiler.user_functions import (
    UserFunction,
    flatten_args,
    get_function_name,
    validate_args,
    validate_function,
)
from .feature import Feature


@dataclass(frozen=True, eq=False)
class Features(Feature):
    """Features from functions of (t, x, u, args) that return a tuple or a vector of numbers.

    The functions are compiled as a `System`'s dynamics are. x and u are tuples: a System's state and
    controls or, on a DMP, the position and then the velocity, and the acceleration.

    Parameters
    ----------
    running : function, optional
        Each of its values, integrated over time, is a feature.
    terminal : function, optional
        Its values at the last state, with the last control, are additional features.
    args : array or dict, optional
        Numbers that can change without a new compilation, as in `System`.
    names : list of str, optional
        One for each value, the running ones first. By default they are numbered. Values with the same
        name are summed into one feature, with one weight.

    Examples
    --------
    >>> import fastpirl as fp
    >>> def height(t, x, u, args):
    ...     return (x[1] - args[0],)
    >>> features = fp.Features(height, args=[0.5], names=["height"])
    >>> problem = fp.Problem(fp.DMP([0, 2], [1, 2], n_basis=2), features)
    >>> problem.feature_values([0, 0, 0, 0]).round(6).tolist()
    [1.5]
    """

    running: UserFunction | None = None
    _: KW_ONLY
    terminal: UserFunction | None = None
    args: Any = ()
    names: tuple[str, ...] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if isinstance(self.terminal, bool):
            raise TypeError(
                f"terminal must be a function or None, not {self.terminal}; "
                "pass the terminal function as Features(terminal=function)"
            )
        if not self._functions_by_role:
            raise ValueError("Features needs a running function, a terminal one, or both")
        self._set_fields(
            args=validate_args(self.args),
            **{role: validate_function(role, f) for role, f in self._functions_by_role.items()},
        )

    @property
    def _functions_by_role(self) -> dict[str, UserFunction]:
        functions = {"running": self.running, "terminal": self.terminal}
        return {role: f for role, f in functions.items() if f is not None}

    @property
    def functions(self) -> list[UserFunction]:
        """The `running` and `terminal` functions that are given, in that order."""
        return list(self._functions_by_role.values())

    def _get_callbacks(self, builder: ModelBuilder) -> dict[str, Callback]:
        sizes = builder.motion.n_states, builder.motion.n_inputs
        return {
            role: builder.code[function].get_callback(*sizes, self.args)
            for role, function in self._functions_by_role.items()
        }

    def resolve_names(self, builder: ModelBuilder) -> Features:
        """A copy with a name for each value. Only compiling the functions gives their number."""
        counts = {
            role: callback.n_outputs for role, callback in self._get_callbacks(builder).items()
        }
        stems = {
            role: get_function_name(f).strip("<>") for role, f in self._functions_by_role.items()
        }
        if self.names is None:
            if len(set(stems.values())) < len(stems):
                stems["terminal"] += "_end"
            return replace(
                self,
                names=tuple(
                    f"{stems[role]}_{i}" for role, count in counts.items() for i in range(count)
                ),
            )
        names = [self.names] if isinstance(self.names, str) else self.names
        if not isinstance(names, Sequence | np.ndarray) or len(names) != sum(counts.values()):
            raise ValueError(
                f"the names for {' and '.join(stems.values())} must be a list of "
                f"{sum(counts.values())} names, not {self.names!r}"
            )
        names = tuple(map(str, names))
        return (
            self
            if isinstance(self.names, tuple) and names == self.names
            else replace(self, names=names)
        )

    def add_terms(self, builder: ModelBuilder, column: int) -> None:
        """Add the running and the terminal terms to `builder`, from `column` on."""
        n_steps = builder.policy.n_steps
        remaining = [column + self.weight_names.index(name) for name in self.names]
        for role, callback in self._get_callbacks(builder).items():
            is_running = role == "running"
            steps = range(n_steps) if is_running else range(n_steps, n_steps + 1)
            columns = remaining[: callback.n_outputs]
            del remaining[: callback.n_outputs]
            args = flatten_args(self.args)
            builder.add_function_term(callback, args, columns, steps, is_running, owner=self)
