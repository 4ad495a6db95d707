"""The point mass of section IV, which follows a DMP."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...compiler.terms import Motion
from ...compiler.user_functions import UserCode
from ...core import validation
from ...core.arrays import Array
from ...kernels.rollout import PointMassParams, run_point_mass
from .dmp import DMP


@dataclass(frozen=True, eq=False, kw_only=True)
class PointMass(validation.Frozen):
    """A plant that tracks a DMP y: mẍ = −bẋ + u, with u = mÿ + bẋ + k_P(y − x) + k_D(ẏ − ẋ).

    Parameters
    ----------
    mass, friction : float, default 1
        m and b.
    k_p, k_d : float, default 1 and 2
        The PD controller's gains.
    offset : (D,), optional
        Where the mass starts, relative to the DMP. Without one, it follows the DMP exactly.

    References
    ----------
    Aghasadeghi and Bretl (2011), "Maximum entropy inverse reinforcement learning in continuous
    state spaces with path integrals", section IV.

    Examples
    --------
    >>> import fastpirl as fp
    >>> plant = fp.PointMass(k_p=100, k_d=20, offset=[0.5])
    >>> path = fp.Problem(fp.DMP([0], [1], n_basis=2), plant=plant).path([0, 0])
    >>> path[[0, -1], 0].round(1).tolist()
    [0.5, 1.0]
    """

    mass: float = 1.0
    friction: float = 1.0
    k_p: float = 1.0
    k_d: float = 2.0
    offset: Array | None = None

    def __post_init__(self) -> None:
        validation.validate_positive("mass", self.mass)
        for name in ("friction", "k_p", "k_d"):
            validation.validate_positive(name, getattr(self, name), or_zero=True)
        if self.offset is not None:
            self._set_fields(offset=validation.validate_array("offset", self.offset, "D"))

    def validate_tracking(self, dmp: DMP) -> None:
        """Raise unless `offset` has the DMP's dimension and its steps are short enough to be stable."""
        if self.offset is not None:
            validation.validate_array("offset", self.offset, len(dmp.start))
        rate = max(self.k_d / self.mass, 2 * self.k_p / self.k_d if self.k_d else 0)
        min_steps = math.ceil(dmp.duration * max(rate, math.sqrt(self.k_p / self.mass)))
        if dmp.n_steps < min_steps:
            raise ValueError(
                f"{dmp.n_steps} steps are too few for a stable Euler rollout of the point mass's "
                f"tracker; use n_steps={min_steps} or more"
            )

    @property
    def is_exact_tracker(self) -> bool:
        """Whether the mass follows the DMP exactly, which holds if `offset` is None."""
        return self.offset is None

    def build_plant_motion(self, dmp: Motion, code: UserCode) -> Motion:
        """Extend the motion `dmp` with the mass, whose position, velocity and acceleration come first."""
        n = dmp.n_inputs
        position = dmp.initial[:n] + (0 if self.offset is None else self.offset)
        params = PointMassParams(*map(float, (self.mass, self.friction, self.k_p, self.k_d)))
        initial = np.concatenate([position, np.zeros(2 * n), dmp.initial])
        return dmp._replace(
            stages=[(run_point_mass, params)],
            initial=initial,
            state_rows=[*range(2 * n), *range(3 * n, 5 * n)],
            control_row=6 * n,
        )

    def translate_start(self, shift: Array) -> Self:
        """The plant for a DMP whose start moves by `shift` (D,): itself, since `offset` is relative."""
        return self
