"""Policies that are plain controls over time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ...compiler.builder import ModelBuilder
from ...compiler.protocols import KernelFrame, PlantProtocol
from ...compiler.quadratic import MAX_DENSE_PARAMETERS
from ...compiler.terms import Motion
from ...compiler.user_functions import UserCode
from ...core import validation
from ...core.arrays import Array
from ...demos.demo import Demo
from ...kernels.rollout import ClippingParams, clip_controls
from .policy import Policy, compute_activations

N_KNOTS = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class Controls(Policy):
    """Controls over time, with no dynamics: the policy of `AskTell` for an external simulator.

    Parameters
    ----------
    n_controls : int
    duration : float, default 1
    n_steps : int, default 100
    dt : float, optional
        The time step, in place of `n_steps`.
    n_basis : int, optional
        Normalised Gaussian basis functions of time for each control. By default each step has its
        own parameter.
    bounds : (lower, upper), optional
        Each side is a number, an array (n_controls,) or None. Controls are clipped to them; the
        control cost is computed before clipping.

    Examples
    --------
    >>> import fastpirl as fp
    >>> controls = fp.Controls(n_controls=2, n_steps=20, n_basis=5, bounds=(-1, 1))
    >>> commands = fp.AskTell(fp.Problem(controls), n_samples=8).ask()
    >>> print(controls.n_parameters, commands.shape, abs(commands).max() <= 1)
    10 (8, 20, 2) True
    """

    n_controls: int
    duration: float = 1.0
    n_steps: int = None  # type: ignore[assignment]
    dt: InitVar[float | None] = None
    n_basis: int | None = None
    bounds: Any = None
    goal = scale = None

    def __post_init__(self, dt: float | None) -> None:
        self._set_time_grid(dt)
        self._set_fields(
            n_controls=validation.validate_integer("n_controls", self.n_controls, 1, 999)
        )
        if self.n_basis is not None:
            self._set_fields(n_basis=validation.validate_integer("n_basis", self.n_basis))
        self._set_fields(
            bounds=validation.validate_array(
                "bounds", validation.validate_bounds(self.bounds, self.n_controls), finite=False
            )
        )
        self._validate_size(self.n_steps, self.n_basis, len(self.start) + 2 * self.n_controls)

    @cached_property
    def start(self) -> Array:  # type: ignore[override]
        """An empty array (0,), since there is no state."""
        return np.zeros(0)

    @property
    def n_channels(self) -> int:
        """U, the number of outputs, which is `n_controls`."""
        return self.n_controls

    @property
    def activations(self) -> Array:
        """ψ (n_steps, B), the normalised basis functions; the identity if `n_basis` is None."""
        if self.n_basis is None:
            validation.validate_integer(
                "the number of steps", self.n_steps, 1, MAX_DENSE_PARAMETERS
            )
            return np.eye(self.n_steps)
        return compute_activations(self.n_steps, self.n_steps, self.n_basis, 0.0)

    @property
    def has_step_controls(self) -> bool:  # type: ignore[override]
        """Whether each step has its own control."""
        return self.n_basis is None

    @property
    def control_bounds(self) -> Array:
        """(2, U): the lower and upper bounds to which the controls are clipped."""
        return np.asarray(self.bounds)

    @property
    def n_bases(self) -> int:
        """B, the number of parameters per control: `n_basis`, or `n_steps` if that is None."""
        return self.n_basis or self.n_steps

    @cached_property
    def band(self) -> tuple[Array, Array]:
        """`basis` in banded storage, without building the identity matrix if `n_basis` is None."""
        if self.n_basis is None:
            return np.ones((self.n_steps, 1)), np.arange(self.n_steps)[:, None] + np.arange(2)
        return super().band

    def to_step_controls(self) -> Controls:
        """Return `Controls` with the same time grid and bounds, and one parameter per step."""
        return Controls(
            n_controls=self.n_controls,
            duration=self.duration,
            n_steps=self.n_steps,
            bounds=self.bounds,
        )

    def compute_outputs(self, theta: Array) -> Array:
        """The controls (n_steps, U) of θ (P,), before any clipping."""
        rows = theta.reshape(self.n_controls, -1).T
        return rows if self.n_basis is None else self.basis @ rows

    @cached_property
    def _projection(self) -> Array:
        return np.linalg.pinv(self.basis, rcond=1e-10)

    def fit_parameters(self, controls: Array) -> Array:
        """The least-squares θ (P,) for `controls` (n_steps, U)."""
        if self.n_basis is not None:
            controls = self._projection @ controls
        return controls.T.ravel()

    @property
    def parameter_bounds(self) -> Array | None:  # type: ignore[override]
        """(2, P): bounds on θ, if each step has its own bounded control; otherwise None."""
        is_bounded = self.n_basis is None and np.isfinite(self.bounds).any()
        return np.repeat(self.bounds, self.n_steps, axis=1) if is_bounded else None

    @property
    def position_widths(self) -> Sequence[int]:
        """The numbers of leading states that a feature may read as the position: any up to n_states."""
        return range(len(self.start) + 1)

    def build_motion(self, plant: PlantProtocol | None, origin: Array, code: UserCode) -> Motion:
        """Build the kernel stage that computes the controls and clips them to `bounds`."""
        initial = np.append(self.start, np.zeros(2 * self.n_controls))
        stages = [(clip_controls, ClippingParams(*self.band, initial, self.bounds))]
        n = len(self.start)
        return Motion(stages, initial, n, self.n_controls, (0,), range(n), n, False)

    def extract_commands(self, simulator: KernelFrame, traces: Array) -> Array:
        """Extract the clipped controls (K, n_steps, U) from `traces`."""
        return traces[:, :-1, len(self.start) : len(self.start) + self.n_controls]

    def get_metric_size(self, control_cost: str | None) -> int:
        """The size of R, `n_controls`. Raises ValueError if `control_cost` needs a DMP."""
        if control_cost in ("parameters", "acceleration"):
            raise ValueError(
                f"control_cost={control_cost!r} needs a DMP; a System's control cost is ½∫uᵀRu dt"
            )
        return self.n_controls

    def add_control_cost(self, builder: ModelBuilder, column: int, kind: str, R: Array) -> None:
        """Add ½∫uᵀRu dt to `column` of `builder`."""
        builder.add_control_term(
            column, np.full(self.n_steps, self.time_step / 2), R, np.zeros((0, 0))
        )

    def compute_noise_scale(self, R: Array | None) -> float:
        """The control magnitude that costs about ½ over the duration, at most half the mean range."""
        unit_cost_scale = 1 if R is None else 1 / np.sqrt(R.diagonal().mean() * self.duration)
        return float(min(unit_cost_scale, np.mean(self.bounds[1] - self.bounds[0]) / 2) or 1)

    def compute_channel_scales(self, R: Array | None) -> Array:
        """For each control, the value that costs ½ over the duration, or half its range if less."""
        scales = (self.bounds[1] - self.bounds[0]) / 2
        if R is not None:
            scales = np.minimum(scales, np.sqrt(np.linalg.inv(R).diagonal() / self.duration))
        return np.where(np.isfinite(scales), scales, 1.0)

    def compute_default_noise(self, R: Array, has_control_cost: bool) -> Array:
        """The correlations of R⁻¹, with the standard deviations of `compute_channel_scales`."""
        if not has_control_cost:
            return np.diag(self.compute_channel_scales(None))
        covariance = np.linalg.inv(R)
        ratios = self.compute_channel_scales(R) / np.sqrt(covariance.diagonal())
        return ratios[:, None] * np.linalg.cholesky(covariance)

    def build_noise_factors(self, factor: Array) -> tuple[Array, Array]:
        """The noise's Cholesky factors: `factor` across the controls, and the identity across the bases."""
        return factor, np.eye(self.n_bases)

    def compute_step_noise(
        self, R: Array, across_bases: Array, is_given: bool
    ) -> tuple[Array, Array, float]:
        """The per-step coefficients of PI²'s noise: `basis` twice, and √dt if `is_given`, else 1."""
        return self.basis, self.basis, math.sqrt(self.time_step) if is_given else 1.0

    def smooth_noise(self, draws: Array) -> Array | None:
        """Interpolate white noise `draws` (K, P) between `N_KNOTS` knots; None if B ≤ `N_KNOTS`."""
        if (size := self.n_bases) <= N_KNOTS:
            return None
        knots = draws.reshape(len(draws), self.n_controls, size)[:, :, :N_KNOTS]
        return np.einsum(
            "kcj,bj->kcb", knots, compute_activations(size, size, N_KNOTS, 0.0)
        ).reshape(draws.shape)

    def replace_boundary_conditions(
        self, start: Array, goal: ArrayLike | None, duration: float
    ) -> Self:
        """Return a copy with another `start` and `duration`. `goal` must be None."""
        if goal is not None:
            raise ValueError(
                "goal must be None, since a System has no goal; pass it to the features through args"
            )
        changes: dict[str, Any] = {"start": start} if len(start) else {}
        return replace(self, duration=duration, **changes)

    def fit_demo(
        self, demo: Demo, start: Array, plant: PlantProtocol | None
    ) -> tuple[Array, Array, Array | None]:
        """The start, the final state and the θ fitted to the controls of `demo`, or None without controls.

        If there is no state, the demo's rows are its controls, one for each step.
        """
        controls = demo.controls
        if controls is None and len(start) == 0:
            controls = (
                demo.positions[: self.n_steps]
                if len(demo.positions) == self.n_steps + 1
                else demo.positions
            )
        if controls is not None:
            controls = validation.validate_array(
                f"demo {demo.name}'s controls", controls, self.n_steps, self.n_controls
            )
        return (
            start,
            demo.at(np.ones(1))[0, : len(start)],
            None if controls is None else self.fit_parameters(controls),
        )

    def shift_parameters(self, theta: Array, n_steps: int) -> Array:
        """Advance the controls of `theta` (P,) by `n_steps`, repeating the last control."""
        step_indices = np.minimum(np.arange(self.n_steps) + n_steps, self.n_steps - 1)
        return self.fit_parameters(self.compute_outputs(theta)[step_indices])
