"""The `Demo` class: one recorded trajectory."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from ..core import validation
from ..core.arrays import Array, interpolate_columns


@dataclass(frozen=True, eq=False)
class Demo(validation.Frozen):
    """One recorded movement.

    Parameters
    ----------
    positions : (T, D)
        For a `System`, its states. NaN is a missing value.
    times : (T,), optional
        Increasing, from any origin and at any spacing. Without them the points are evenly spaced
        over the problem's duration.
    observed : list of int, optional
        The state index of each column, if the columns are not the full state in order.
    goal : (D,), optional
        The target of the movement, if it differs from the last position.
    theta : (P,), optional
        The policy's parameters, if they are known; they are fitted otherwise.
    controls : (n_steps, U), optional
        A `System`'s recorded controls, as an alternative to `theta`.
    is_segment : bool, default False
        Whether a `System`'s demo is cut from a longer movement, so that its end is not optimised.
    name : str, optional
        Identifies the demo in messages.
    coordinates : list of D str, optional
        Names of the axes, for plots, obstacles and the columns of a planned path.

    Examples
    --------
    >>> import fastpirl as fp
    >>> demo = fp.Demo([[0, 0], [1, 2], [4, 2]], times=[10, 11, 14])
    >>> demo.duration, demo.phases.tolist(), demo.at([0.5]).tolist()
    (4.0, [0.0, 0.25, 1.0], [[2.0, 2.0]])
    """

    positions: Array
    times: Array | None = None
    _: KW_ONLY
    observed: tuple[int, ...] | None = None
    goal: Array | None = None
    theta: Array | None = None
    controls: Array | None = None
    is_segment: bool = False
    name: str | None = None
    coordinates: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        prefix = "" if self.name is None else f"demo {self.name}'s "
        validation.validate_type(
            f"{prefix}is_segment", self.is_segment, bool | np.bool_, "True or False"
        )
        positions = validation.validate_array(
            f"{prefix}positions", self.positions, "T", "D", finite=None
        )
        if np.isinf(positions).any():
            validation.validate_array(
                f"{prefix}positions", np.where(np.isnan(positions), 0, positions)
            )
        self._set_fields(positions=positions)
        if self.times is not None:
            self._set_fields(
                times=validation.validate_timestamps(f"{prefix}times", self.times, len(positions))
            )
        if self.observed is not None:
            self._set_fields(
                observed=tuple(
                    validation.validate_indices(f"{prefix}observed", self.observed, 999).tolist()
                )
            )
            if not len(self.observed) == len(set(self.observed)) == positions.shape[1]:
                raise ValueError(
                    f"{prefix}observed must name {positions.shape[1]} different states, "
                    f"one for each column, got {self.observed}"
                )
        if self.goal is not None:
            self._set_fields(
                goal=validation.validate_array(f"{prefix}goal", self.goal, positions.shape[1])
            )
        if self.theta is not None:
            self._set_fields(theta=validation.validate_array(f"{prefix}theta", self.theta, "P"))
        if self.controls is not None:
            self._set_fields(
                controls=validation.validate_array(
                    f"{prefix}controls", self.controls, "n_steps", "U"
                )
            )
        if self.coordinates is not None:
            width = positions.shape[1]
            self._set_fields(
                coordinates=validation.validate_labels("coordinates", self.coordinates, width, "")
            )

    @property
    def duration(self) -> float | None:
        """The time from the first point to the last; None without `times`."""
        return None if self.times is None else float(self.times[-1] - self.times[0])

    @property
    def start_time(self) -> float:
        """The time of the first point; 0 without `times`."""
        return 0.0 if self.times is None else float(self.times[0])

    @property
    def phases(self) -> Array:
        """(T,): each point's time as a fraction of the duration, from 0 to 1."""
        if self.times is None:
            return np.linspace(0, 1, len(self.positions))
        return (self.times - self.times[0]) / self.duration

    def at(self, phases: Array) -> Array:
        """(n, D): the positions at `phases` (n,), interpolated linearly, also across missing values."""
        return interpolate_columns(phases, self.phases, self.positions)
