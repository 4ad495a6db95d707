"""The base class of results, and their iteration history."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .arrays import Array
from .validation import Frozen


class History(Mapping[str, Array]):
    """Named columns, with one row for each iteration so far."""

    def __init__(self, rows: list[dict[str, Any]] | None = None) -> None:
        # Successive steps of a run share one list, and each exposes only its first `n_rows`.
        self._rows = rows or []
        self.n_rows = len(self._rows)

    def append_row(self, **row: Any) -> History:
        rows = self._rows if len(self._rows) == self.n_rows else self._rows[: self.n_rows]
        rows.append(row)
        return History(rows)

    def get_row(self, index: int) -> dict[str, Any]:
        return self._rows[range(self.n_rows)[index]]

    def __getitem__(self, name: str) -> Array:
        if name not in list(self):
            raise KeyError(f"the history has no column {name!r}; its columns are {', '.join(self)}")
        return np.array([row[name] for row in self._rows[: self.n_rows]])

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows[0] if self.n_rows else ())

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return f"History({self.n_rows} iterations of {', '.join(self)})"


@dataclass(frozen=True, eq=False, kw_only=True)
class Result(Frozen):
    """The result of a run after an iteration.

    Attributes
    ----------
    converged, message
        Whether the run converged, and the reason for its termination with any recommended action.
    algorithm
        The name of the algorithm that ran. None for a file that an earlier version wrote.
    finished
        Whether this is the run's last iteration.
    history
        One row per iteration.
    state
        The state that the method needs to resume from this iteration.
    """

    converged: bool
    message: str
    algorithm: str | None = None
    finished: bool = field(default=True, repr=False)
    history: History = field(default_factory=History, repr=False)
    state: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for value in self.__dict__.values():
            if type(value) is np.ndarray:
                value.setflags(write=False)

    @property
    def n_iterations(self) -> int:
        """The number of completed iterations, which is the row count of `history`."""
        return self.history.n_rows
