"""User-defined dynamics."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import numpy as np

from ...compiler.front_ends import Callback
from ...compiler.protocols import PlantProtocol
from ...compiler.terms import Motion, UserDynamics
from ...compiler.user_functions import (
    UserCode,
    UserFunction,
    flatten_args,
    validate_args,
    validate_function,
)
from ...core import validation
from ...core.arrays import Array
from ...kernels.rollout import DynamicsParams, integrate_euler, run_discrete_dynamics
from .controls import Controls
from .dmp import DMP
from .policy import validate_substeps

INTEGRATORS = (None, "euler", "rk4", "discrete")


@dataclass(frozen=True, eq=False)
class System(Controls):
    """Your own dynamics, ẋ = dynamics(t, x, u, args). A control is held over its step.

    As a DMP's `plant`, its state begins with the position, its 3 D controls are the DMP's position,
    velocity and acceleration, and it runs on the DMP's time grid.

    Parameters
    ----------
    dynamics : function
        A function, partial or bound method of (t, x, u, args), or a `casadi.Function` of (x, u) or
        (x, u, args). It gets x and u as tuples, and returns n_states derivatives as a tuple or an
        array. It is traced and compiled; `Problem.front_ends` says how.
    start : (n_states,)
    n_controls : int
    duration : float, default 1
    n_steps : int, default 100
    dt : float, optional
        The time step, in place of `n_steps`.
    n_basis : int, optional
        Normalised Gaussian basis functions of time for each control. By default each step has its
        own parameter.
    bounds : (lower, upper), optional
        On the controls, as in `Controls`.
    state_bounds : (lower, upper), optional
        Hard constraints on the states at every step after the start. Each side is a number, an array
        (n_states,) or None. See `Constraint`.
    args : array or dict, optional
        Numbers that can change without a new compilation. Up to 64 in a flat list come as a tuple,
        and others as an array. Those of a dict or a named tuple are `args.name` or `args["name"]`.
    integrator : {None, "euler", "rk4", "discrete"}, default None
        By default, a Runge-Kutta method of order 5 with as many substeps as trial rollouts need.
        "rk4" is the classical method, with one substep per step. Results of both are checked on a finer grid.
        "euler" is eq. 4. With "discrete", `dynamics` returns the next state.
    substeps : int, optional
        For the default and "rk4": the number of substeps, and of feature samples, per step.

    References
    ----------
    Aghasadeghi and Bretl (2011), "Maximum entropy inverse reinforcement learning in continuous
    state spaces with path integrals", eq. 4.

    Examples
    --------
    >>> import fastpirl as fp
    >>> def cart(t, x, u, args):
    ...     return x[1], u[0] / args[0]
    >>> system = fp.System(cart, start=[0, 0], n_controls=1, n_steps=2, args=[2.0])
    >>> fp.Problem(system).path([4, 4]).round(9).tolist()
    [[0.0, 0.0], [0.25, 1.0], [1.0, 2.0]]
    """

    dynamics: UserFunction
    start: Array = field()
    _: KW_ONLY
    args: Any = ()
    integrator: str | None = None
    substeps: int | None = None
    state_bounds: Any = None
    is_exact_tracker = False

    def __post_init__(self, dt: float | None) -> None:
        self._set_fields(
            start=validation.validate_array("start", self.start, "n_states"),
            args=validate_args(self.args),
            dynamics=validate_function("dynamics", self.dynamics),
            substeps=validate_substeps(
                validation.validate_choice("integrator", self.integrator, INTEGRATORS),
                self.substeps,
            ),
        )
        validation.validate_integer("the number of states", len(self.start), 1, 999)
        if self.state_bounds is not None:
            box = validation.validate_bounds(self.state_bounds, len(self.start), "state_bounds")
            box = validation.validate_array("state_bounds", box, finite=False)
            self._set_fields(state_bounds=box if np.isfinite(box).any() else None)
        super().__post_init__(dt)
        self._get_callback(UserCode(self.functions))  # Raises if `dynamics` is invalid.

    @property
    def functions(self) -> list[UserFunction]:  # type: ignore[override]
        """The user's functions: `dynamics` alone."""
        return [self.dynamics]

    def _get_callback(self, code: UserCode) -> Callback:
        snapshot = code[self.dynamics]
        n_states = len(self.start)
        callback = snapshot.get_callback(n_states, self.n_controls, self.args)
        if callback.n_outputs != n_states:
            quantity = "values" if self.integrator == "discrete" else "derivatives"
            raise ValueError(
                f"{snapshot.name} returns {callback.n_outputs} {quantity}, "
                f"but the state has {n_states} entries"
            )
        return callback

    def _add_integrator(self, motion: Motion, code: UserCode) -> Motion:
        dynamics = UserDynamics(
            self._get_callback(code), flatten_args(self.args), self.integrator or "dopri5"
        )
        motion = motion._replace(dynamics=dynamics)
        if motion.continuous_dynamics:
            return motion._replace(substeps=self.substeps or (1 if self.integrator else None))
        stage = integrate_euler if self.integrator == "euler" else run_discrete_dynamics
        params = DynamicsParams(dynamics.callback.address, len(self.start), dynamics.args)
        return motion._replace(stages=[*motion.stages, (stage, params)])

    def build_motion(self, plant: PlantProtocol | None, origin: Array, code: UserCode) -> Motion:
        """Build the kernel stages that clip the controls and integrate `dynamics`."""
        return self._add_integrator(super().build_motion(plant, origin, code), code)

    def build_plant_motion(self, dmp: Motion, code: UserCode) -> Motion:
        """Extend the motion `dmp` with this system, whose state comes first and whose input is the DMP's."""
        n_states = len(self.start)
        n = dmp.n_inputs
        initial = np.concatenate([self.start, dmp.initial])
        rows = (0, n_states + n, n_states + 2 * n)
        return self._add_integrator(
            Motion(
                [], initial, n_states, 3 * n, rows, range(n_states + 2 * n), n_states + 3 * n, False
            ),
            code,
        )

    def validate_tracking(self, dmp: DMP) -> None:
        """Raise unless this system can be the plant of `dmp`."""
        n_dimensions = len(dmp.start)
        if (
            self.n_controls != 3 * n_dimensions
            or len(self.start) < n_dimensions
            or np.isfinite(self.bounds).any()
        ):
            raise ValueError(
                f"the plant of a {n_dimensions}-D DMP needs n_controls={3 * n_dimensions}, for the DMP's "
                "position, velocity and acceleration, a state that begins with the position, and no bounds; "
                f"got n_controls={self.n_controls}, {len(self.start)} states "
                f"and bounds={self.bounds.tolist()}"
            )

    def translate_start(self, shift: Array) -> Self:
        """The system with the position in its start moved by `shift` (D,)."""
        return replace(self, start=self.start + np.pad(shift, (0, len(self.start) - len(shift))))
