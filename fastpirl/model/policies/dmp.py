"""Dynamic movement primitives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from functools import cached_property
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike

from ...compiler.builder import ModelBuilder
from ...compiler.protocols import KernelFrame, PlantProtocol
from ...compiler.terms import Motion
from ...compiler.user_functions import UserCode
from ...core import validation
from ...core.arrays import Array
from ...demos.demo import Demo
from ...kernels.rollout import DmpParams, run_dmp
from .dmp_fitting import fit_dmp
from .policy import MAX_STEPS, Policy, compute_activations, validate_substeps

PAPER_TERMINAL_COST = (1000.0, 10.0)


@dataclass(frozen=True, eq=False)
class DMP(Policy):
    """A dynamic movement primitive: τ²ÿ = α_z(β_z(goal − y) − τẏ) + gᵀ(θ + ε).

    The bases g decay with the phase exp(−α_x t/τ) and are not scaled by goal − start. The same θ gives
    the same shape at any duration τ. A step too long for Euler is split into substeps.

    Parameters
    ----------
    start, goal : (D,)
    duration : float, default 1
    n_steps : int, default 100
    dt : float, optional
        The time step, in place of `n_steps`.
    n_basis : int, default 10
        Basis functions for each dimension, so that θ has D × n_basis entries.
    alpha_z, beta_z, alpha_x : float, default 12, 3 and 3
    settle : float, default 0
        Time simulated past the duration; the terminal cost is averaged over it.
    pinned : bool, default False
        Cancel the spring, so that τ²ÿ = ψᵀθ, and start at the velocity that ends exactly on the
        goal. θ = 0 is then a straight line at constant speed. This is the form for recordings.
    scale : float, optional
        The movement's typical length; by default the RMS of goal − start, or 1 if that is zero.
    integrator : {None, "euler"}, default None
        The path is straight between the steps. By default, features that are narrower than a step
        are integrated along it, and results are checked on a finer grid. "euler" sums every feature
        over the steps alone, as the paper does.
    substeps : int, optional
        The number of points per step at which features are sampled; selected automatically by default.

    References
    ----------
    Ijspeert, Nakanishi and Schaal (2003), "Learning attractor landscapes for learning motor
    primitives", Advances in Neural Information Processing Systems.

    Examples
    --------
    >>> import fastpirl as fp
    >>> dmp = fp.DMP([0], [2], n_steps=4, n_basis=3, pinned=True)
    >>> fp.Problem(dmp).path([0, 0, 0]).ravel().round(6).tolist()
    [0.0, 0.5, 1.0, 1.5, 2.0]
    """

    start: Array
    goal: Array = field()
    _: KW_ONLY
    duration: float = 1.0
    n_steps: int = None  # type: ignore[assignment]
    dt: InitVar[float | None] = None
    n_basis: int = 10
    alpha_z: float = 12.0
    beta_z: float = 3.0
    alpha_x: float = 3.0
    settle: float = 0.0
    pinned: bool = False
    scale: float = None  # type: ignore[assignment]
    integrator: str | None = None
    substeps: int | None = None

    def __post_init__(self, dt: float | None) -> None:
        start = validation.validate_array("start", self.start, "D")
        goal = validation.validate_array("goal", self.goal, len(start))
        scale = self.scale
        if scale is None:
            scale = math.dist(start, goal) / math.sqrt(len(start)) or 1.0
        self._set_time_grid(dt)
        self._set_fields(
            start=start,
            goal=goal,
            n_basis=validation.validate_integer("n_basis", self.n_basis),
            settle=validation.validate_positive("settle", self.settle, or_zero=True),
            pinned=bool(self.pinned),
            substeps=validate_substeps(
                validation.validate_choice("integrator", self.integrator, (None, "euler")),
                self.substeps,
            ),
            scale=validation.validate_positive("scale", scale),
        )
        for name, max_value in (("alpha_z", 1e4), ("beta_z", 1e4), ("alpha_x", 100)):
            if validation.validate_positive(name, getattr(self, name)) > max_value:
                raise ValueError(
                    f"{name} is {getattr(self, name)}, past the limit of {max_value:g}"
                )
        if self.pinned and self.settle:
            raise ValueError(
                f"a pinned DMP ends on its goal, so settle must be 0, not {self.settle}"
            )
        if self.settle / self.time_step > MAX_STEPS:
            raise ValueError(f"settle={self.settle} takes more than {MAX_STEPS:,} steps")
        self._validate_size(self.n_total, self.n_basis, 4 * len(start))

    @property
    def n_channels(self) -> int:
        """U, the number of outputs, which is the dimension D."""
        return len(self.start)

    @property
    def is_pinned(self) -> bool:  # type: ignore[override]
        """Whether every path ends exactly on the goal; the value of `pinned`."""
        return self.pinned

    @property
    def n_total(self) -> int:
        """The number of simulated steps, including those of `settle`."""
        return self.n_steps + round(self.settle / self.time_step)

    @property
    def activations(self) -> Array:
        """ψ (n_total, B), the normalised Gaussian basis functions of the phase."""
        decay = 0.0 if self.pinned else self.alpha_x
        return compute_activations(self.n_steps, self.n_total, self.n_basis, decay)

    @cached_property
    def basis(self) -> Array:
        """g (steps, B): the activations, times the phase unless the DMP is pinned."""
        if self.pinned:
            return self.activations
        phase = np.exp(-self.alpha_x * np.arange(self.n_total) / self.n_steps)
        return self.activations * phase[:, None]

    def compute_noise_scale(self, R: Array | None) -> float:
        """The default standard deviation of the parameter noise, proportional to `scale`."""
        return self.scale * (8.0 if self.pinned else 15 * self.alpha_z * self.beta_z / 36)

    def compute_dimensionless_gain(self, order: int) -> float:
        """The factor that turns a sum of squared derivatives of this `order` into a unitless mean."""
        return (self.duration**order / self.scale) ** 2 / self.n_steps

    @property
    def rate_matrix(self) -> Array:
        """(2, 3): the mean ẏ and ÿ over a step, as coefficients on (y − goal, ẏ, forcing)."""
        alpha = 0.0 if self.pinned else self.alpha_z
        tau = self.duration
        system_matrix = np.array(
            [[0, 1, 0], [-alpha * self.beta_z / tau**2, -alpha / tau, tau**-2], [0] * 3]
        )
        substeps = 1 if self.pinned else math.ceil(max(alpha, 2 * self.beta_z) / self.n_steps)
        if substeps == 1:
            return system_matrix[:2]
        transition = np.linalg.matrix_power(
            np.eye(3) + system_matrix * self.time_step / substeps, substeps
        )
        return (transition - np.eye(3))[:2] / self.time_step

    @property
    def initial_velocity(self) -> tuple[Array, Array]:
        """The initial velocity at θ = 0 (D,), and its change with each parameter (B,)."""
        if not self.pinned:
            return np.zeros_like(self.start), np.zeros(0)
        moment_arms = np.arange(self.n_steps)[::-1] / (self.n_steps**2 * self.duration)
        return (self.goal - self.start) / self.duration, -moment_arms @ self.basis

    @property
    def default_terminal_cost(self) -> ArrayLike:  # type: ignore[override]
        """The `terminal_cost` of a problem that gives none: (1000, 10), or 0 if pinned."""
        return 0 if self.pinned else PAPER_TERMINAL_COST

    @property
    def position_widths(self) -> Sequence[int]:
        """The number of coordinates that a feature of the position must read: [D]."""
        return [len(self.start)]

    @property
    def block_size(self) -> int:
        """The size of the diagonal blocks of a quadratic cost's Hessian, which is `n_basis`."""
        return self.n_basis

    @property
    def max_step_distance(self) -> float:  # type: ignore[override]
        """1.5 times the distance per step at the peak speed for θ = 0, to allow for detours."""
        length = max(math.dist(self.start, self.goal), self.scale * math.sqrt(len(self.start)))
        rate = 0 if self.pinned else math.sqrt(self.alpha_z * self.beta_z) / math.e
        return 1.5 * length * max(1.5, rate) / self.n_steps

    def build_motion(self, plant: PlantProtocol | None, origin: Array, code: UserCode) -> Motion:
        """Build the kernel stages of the DMP and its `plant`, with positions relative to `origin`."""
        n = self.n_channels
        velocity, gain = self.initial_velocity
        initial = np.concatenate([self.start - origin, velocity, np.zeros(2 * n)])
        substeps = 0 if self.integrator == "euler" else self.substeps
        motion = Motion([], initial, 2 * n, n, (0, n, 2 * n), range(2 * n), 3 * n, True, substeps)
        motion = motion if plant is None else plant.build_plant_motion(motion, code)
        params = DmpParams(*self.band, motion.initial, self.rate_matrix, self.goal - origin, gain)
        return motion._replace(stages=[(run_dmp, params), *motion.stages])

    def extract_commands(self, simulator: KernelFrame, traces: Array) -> Array:
        """Extract the DMP's absolute positions (K, n_steps + 1, D) from `traces`."""
        n = self.n_channels
        return traces[:, : self.n_steps + 1, -4 * n : -3 * n] + simulator.origin

    def get_metric_size(self, control_cost: str | None) -> int:
        """The size of R, which is `n_basis`."""
        return self.n_basis

    def add_control_cost(self, builder: ModelBuilder, column: int, kind: str, R: Array) -> None:
        """Add the control cost `kind`, as in `Problem`, to `column` of `builder`."""
        n_steps = self.n_steps
        basis = self.basis[: self.n_steps]
        if kind == "acceleration":
            builder.add_squared_error(
                column, 2, range(n_steps), R[0, 0] * self.time_step / 2, 0 * self.start, True
            )
            return
        projection_norms = np.einsum("tb,bt->t", basis, np.linalg.solve(R, basis.T))
        parameter_metric = R / (2 * n_steps) if kind == "parameters" else np.zeros((0, 0))
        builder.add_control_term(
            column, 1 / (2 * n_steps * projection_norms), np.eye(self.n_channels), parameter_metric
        )

    def build_noise_factors(self, factor: Array) -> tuple[Array, Array]:
        """The noise's Cholesky factors: the identity across the dimensions, and `factor` across the bases."""
        return np.eye(self.n_channels), factor

    def compute_step_noise(
        self, R: Array, across_bases: Array, is_given: bool
    ) -> tuple[Array, Array, float]:
        """The per-step coefficients of PI²'s noise: gᵀ `across_bases`, R⁻¹g and 1. Raises if pinned."""
        if self.pinned:
            raise ValueError(
                "per-step PI² cannot keep a pinned DMP's end on its goal; use the default method"
            )
        basis = self.basis[: self.n_steps]
        return basis @ across_bases, np.linalg.solve(R, basis.T).T, 1.0

    def replace_boundary_conditions(
        self, start: Array, goal: ArrayLike | None, duration: float
    ) -> Self:
        """Return a copy with another `start`, `goal` and `duration`; `settle` scales with the duration."""
        goal = self.goal if goal is None else cast(Array, goal)  # converted by `__post_init__`
        settle = self.settle * (duration / self.duration)
        return replace(self, start=start, goal=goal, duration=duration, settle=settle)

    def fit_demo(
        self, demo: Demo, start: Array, plant: PlantProtocol | None
    ) -> tuple[Array, Array, Array | None]:
        """Fit the start, goal and θ to `demo`. θ is None if `plant` does not track the DMP exactly."""
        if plant is None or plant.is_exact_tracker:
            return fit_dmp(self, demo.phases, demo.positions, demo.goal)
        goal = demo.at(np.ones(1))[0] if demo.goal is None else demo.goal
        if demo.goal is None and np.allclose(start, self.start, rtol=0, atol=1e-6 * self.scale):
            goal = self.goal if np.abs(goal - self.goal).max() < 0.1 * self.scale else goal
        return start, goal, None
