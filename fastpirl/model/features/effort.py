"""A DMP's squared velocity or acceleration."""

from dataclasses import dataclass
from typing import cast

from ...compiler.builder import ModelBuilder
from ...core import validation
from ..policies.dmp import DMP
from .feature import Feature


@dataclass(frozen=True, eq=False)
class Effort(Feature):
    """A feature: the time integral of a DMP's squared velocity or acceleration.

    Parameters
    ----------
    of : {"acceleration", "velocity"}, default "acceleration"
    unitless : bool, default False
        Normalise time by the DMP's `duration`, and length by its `scale`.

    Examples
    --------
    >>> import fastpirl as fp
    >>> dmp = fp.DMP([0], [2], n_basis=3, pinned=True)  # θ = 0 moves at a constant speed of 2
    >>> problem = fp.Problem(dmp, fp.Effort("velocity") + fp.Effort("acceleration"))
    >>> problem.feature_values([0, 0, 0]).round(6).tolist()
    [4.0, 0.0]
    """

    of: str = "acceleration"
    unitless: bool = False
    is_nonnegative = True

    def __post_init__(self) -> None:
        validation.validate_choice("of", self.of, ("velocity", "acceleration"))

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        """The feature's one name, which is `of`."""
        return (self.of,)

    def add_terms(self, builder: ModelBuilder, column: int) -> None:
        """Add the squared velocity or acceleration to `column` of `builder`."""
        policy = cast(DMP, builder.policy)
        order = 1 if self.of == "velocity" else 2
        if builder.policy.scale is None:
            raise ValueError("Effort needs a DMP; for a System, write the term in Features")
        gain = policy.compute_dimensionless_gain(order) if self.unitless else policy.time_step
        builder.add_squared_error(column, order, range(policy.n_steps), gain, 0 * policy.start)
