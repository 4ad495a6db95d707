"""The base class of policies that are linear in θ: a time grid, channels and basis functions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from ...compiler.builder import ModelBuilder
from ...compiler.protocols import KernelFrame, PlantProtocol
from ...compiler.quadratic import MAX_DENSE_PARAMETERS
from ...compiler.terms import Motion
from ...compiler.user_functions import UserCode, UserFunction
from ...core import validation
from ...core.arrays import Array
from ...demos.demo import Demo

MAX_STEPS = 100_000
MAX_TRACE_ELEMENTS = 2_000_000


@lru_cache(maxsize=16)
def compute_activations(n_steps: int, n_total: int, n_basis: int, decay: float) -> Array:
    """Normalised Gaussian kernels (n_total, n_basis) of the phase, evenly spaced in time."""

    def compute_phase(time_fraction: Array) -> Array:
        return np.exp(-decay * time_fraction) if decay else -time_fraction

    centres = compute_phase(np.linspace(0, 1, n_basis))
    widths = 0.55 * np.gradient(centres) if n_basis > 1 else 1.0
    exponents = (
        -0.5 * ((compute_phase(np.arange(n_total) / n_steps)[:, None] - centres) / widths) ** 2
    )
    # Relative to the largest, so that a phase far from every centre does not give 0/0.
    exponents -= exponents.max(axis=1, keepdims=True)
    kernels = np.where(exponents > -37, np.exp(np.maximum(exponents, -37)), 0)
    kernels /= kernels.sum(axis=1, keepdims=True)
    kernels.flags.writeable = False
    return kernels


@lru_cache(maxsize=16)
def _compute_band(basis_bytes: bytes, shape: tuple[int, int]) -> tuple[Array, Array]:
    basis = np.frombuffer(basis_bytes).reshape(shape)
    first = (basis != 0).argmax(1)
    last = shape[1] - (basis[:, ::-1] != 0).argmax(1)
    indices = np.minimum(first[:, None] + np.arange((last - first).max()), shape[1] - 1)
    return np.take_along_axis(basis, indices, 1), np.column_stack([first, last])


def validate_substeps(integrator: str | None, substeps: int | None) -> int | None:
    if substeps is not None and integrator in ("euler", "discrete"):
        raise ValueError(
            f"integrator={integrator!r} has no substeps, but got substeps={substeps}; increase n_steps"
        )
    return (
        None if substeps is None else validation.validate_integer("substeps", substeps, 1, 100_000)
    )


class Policy(validation.Frozen):
    """Channel c's output at step t is `basis[t] @ theta.reshape(n_channels, -1)[c]`.

    A subclass defines its motion, its control cost, its noise, and its fit to a demo.
    """

    start: Array
    duration: float
    n_steps: int
    goal: Any  # None if it has no goal
    scale: Any  # its typical length; None if it has none
    functions: ClassVar[Sequence[UserFunction]] = ()  # user functions
    # An estimate of the maximum distance per step on a low-cost path; None if unknown.
    max_step_distance: ClassVar[float | None] = None
    is_pinned: ClassVar[bool] = False  # whether every path ends exactly on the goal
    has_step_controls: ClassVar[bool] = False
    default_terminal_cost: ClassVar[ArrayLike] = 0
    # (2, P), if the parameters are bounded controls.
    parameter_bounds: ClassVar[Array | None] = None

    @property
    def n_channels(self) -> int:
        """U, the number of outputs: a DMP's dimensions, or a System's controls."""
        raise NotImplementedError

    @property
    def activations(self) -> Array:
        """ψ (steps, B), the normalised activation of each basis function at each step."""
        raise NotImplementedError

    @cached_property
    def basis(self) -> Array:
        """g (steps, B), the basis functions' values at each step."""
        return self.activations

    @property
    def n_parameters(self) -> int:
        """P = U × B, the length of θ."""
        return self.n_channels * self.n_bases

    @property
    def time_step(self) -> float:
        """The length of one step, `duration / n_steps`."""
        return self.duration / self.n_steps

    @property
    def times(self) -> Array:
        """The time grid (n_steps + 1,), from 0 to `duration`."""
        return np.linspace(0, self.duration, self.n_steps + 1)

    @property
    def n_total(self) -> int:
        """The number of simulated steps."""
        return self.n_steps

    @property
    def control_bounds(self) -> Array:
        """(2, U): the lower and upper bounds to which the policy's output is clipped."""
        return np.outer([-np.inf, np.inf], np.ones(self.n_channels))

    @property
    def n_bases(self) -> int:
        """B, the number of parameters per channel."""
        return self.basis.shape[1]

    @cached_property
    def band(self) -> tuple[Array, Array]:
        """`basis` in banded storage: each step's nonzero values, and their index range (steps, 2)."""
        return _compute_band(self.basis.tobytes(), self.basis.shape)

    @property
    def position_widths(self) -> Sequence[int]:
        """The allowed numbers of leading coordinates for a feature of the position."""
        raise NotImplementedError

    @property
    def block_size(self) -> int:
        """The Hessian of a quadratic cost is block diagonal, in blocks of this size."""
        return self.n_parameters

    def build_motion(self, plant: PlantProtocol | None, origin: Array, code: UserCode) -> Motion:
        """The kernel stages that roll out this policy and its `plant`, with positions from `origin`."""
        raise NotImplementedError

    def extract_commands(self, simulator: KernelFrame, traces: Array) -> Array:
        """Extract the inputs of an external plant from `traces` (K, steps, rows)."""
        raise NotImplementedError

    def get_metric_size(self, control_cost: str | None) -> int:
        """The size of R. Raises if the policy cannot have this control cost."""
        raise NotImplementedError

    def add_control_cost(self, builder: ModelBuilder, column: int, kind: str, R: Array) -> None:
        """Add the control cost of this `kind` to a column of `builder`."""
        raise NotImplementedError

    def compute_noise_scale(self, R: Array | None) -> float:
        """A standard deviation of the parameters that gives clearly different paths."""
        raise NotImplementedError

    def compute_channel_scales(self, R: Array | None) -> Array:
        """(U,): the default standard deviation of each channel's parameters, in its own unit."""
        return np.full(self.n_channels, self.compute_noise_scale(R))

    def compute_default_noise(self, R: Array, has_control_cost: bool) -> Array | None:
        """The default noise's Cholesky factor, shaped like R; None for γR⁻¹ at `noise_scale`."""
        return None

    def build_noise_factors(self, factor: Array) -> tuple[Array, Array]:
        """Cholesky factors across the channels and across the bases, from one shaped like R."""
        raise NotImplementedError

    def compute_step_noise(
        self, R: Array, across_bases: Array, is_given: bool
    ) -> tuple[Array, Array, float]:
        """The per-step coefficients of PI²'s noise.

        Returns
        -------
        (N, B) array
            gᵀ times the noise's Cholesky factor across the bases.
        (N, B) array
            R⁻¹g, up to a factor.
        float
            The divisor of ε.
        """
        raise NotImplementedError

    def smooth_noise(self, draws: Array) -> Array | None:
        """Convert white noise `draws` (K, P) to slowly varying parameters; None if it needs no smoothing."""
        return None

    def replace_boundary_conditions(
        self, start: Array, goal: ArrayLike | None, duration: float
    ) -> Self:
        """The same policy with another start, goal and duration."""
        raise NotImplementedError

    def fit_demo(
        self, demo: Demo, start: Array, plant: PlantProtocol | None
    ) -> tuple[Array, Array, Array | None]:
        """Fit the start (D,), goal (D,) and θ (P,) to `demo`. θ is None if it needs the smoother."""
        raise NotImplementedError

    def shift_parameters(self, theta: Array, n_steps: int) -> Array:
        """Advance the controls of `theta` (P,) by `n_steps`, repeating the last. Raises for a DMP."""
        raise ValueError("only a System's controls can be shifted")

    def _set_time_grid(self, dt: float | None) -> None:
        duration = validation.validate_positive("duration", self.duration)
        n_steps = 100 if self.n_steps is None else self.n_steps
        if dt is not None:
            n_steps = max(1, round(min(duration / validation.validate_positive("dt", dt), 1e18)))
            if self.n_steps not in (None, n_steps):
                raise ValueError(f"dt={dt} means {n_steps} steps, but n_steps is {self.n_steps}")
        self._set_fields(
            duration=duration, n_steps=validation.validate_integer("n_steps", n_steps, 1, MAX_STEPS)
        )

    def _validate_size(self, n_steps: int, n_basis: int | None, n_rows: int) -> None:
        validation.validate_integer(
            "n_steps × the trace rows per step", n_steps * n_rows, 1, MAX_TRACE_ELEMENTS
        )
        if n_basis is not None:
            validation.validate_integer(
                "the number of parameters", n_basis * self.n_channels, 1, MAX_DENSE_PARAMETERS
            )
            validation.validate_integer(
                "n_steps × n_basis", n_steps * n_basis, 1, 20 * MAX_TRACE_ELEMENTS
            )
