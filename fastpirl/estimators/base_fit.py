"""The stored fields of a fit. `fastpirl.fit.Fit` adds the methods that depend on planning."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.arrays import Array
from ..model.features.reference_deviation import ReferenceDeviation
from ..model.problem import Problem
from .estimate import Estimate
from .tasks import FittedDemos
from .unknown_args import substitute_args


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseFit(Estimate):
    """An `Estimate` with its problem and demos. `Fit` documents the attributes."""

    problem: Problem = field(repr=False)
    demos: FittedDemos = field(repr=False)
    n_rollouts: int
    noise: Array | None = field(default=None, repr=False)
    outliers: tuple[int, ...] = ()
    parameters: Mapping[str, Any] | None = None
    parameter_stderr: Mapping[str, Any] | None = field(default=None, repr=False)
    goodness_of_fit: float | None = None
    # The obstacle-free reference. A run's file stores the caller's `problem` and `demos`, without it.
    reference_deviation: ReferenceDeviation | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.parameters:
            # A run's file stores the caller's problems, with their initial guesses.
            scenes = self.demos.scenes and tuple(
                substitute_args(s, self.parameters) for s in self.demos.scenes
            )
            self._set_fields(
                problem=substitute_args(self.problem, self.parameters),
                demos=replace(self.demos, scenes=scenes),
            )
        if (
            problem := self.problem.replace_reference(self.reference_deviation)
        ) is not self.problem:
            object.__setattr__(self, "problem", problem)
            object.__setattr__(
                self, "demos", self.demos.replace_reference(self.reference_deviation)
            )
