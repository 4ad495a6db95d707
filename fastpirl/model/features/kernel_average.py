"""A kernel-weighted average of the demos: a baseline, and the features of fits stored by version 0.1."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import numpy as np

from ...compiler.builder import ModelBuilder
from ...core import validation
from ...core.arrays import Array
from ..policies.dmp import DMP
from ..policies.dmp_fitting import build_dmp_simulator, fit_dmp
from .demo_based_feature import DemoBasedFeature

# Each feature's name, and the derivative that it compares.
DERIVATIVE_ORDERS = (
    ("velocity_deviation", 1),
    ("acceleration_deviation", 2),
    ("position_deviation", 0),
)
BANDWIDTHS = np.geomspace(20, 0.02, 19)
DECAY_EXPONENTS = (1.0, 2.0, 4.0, 8.0)
MAX_VALIDATION_DEMOS = 200


def _compute_kernel_weights(distances: Array, bandwidth: float) -> Array:
    """Gaussian kernel weights that sum to 1 along the last axis, from squared distances."""
    weights = np.exp((distances.min(axis=-1, keepdims=True) - distances) / (2 * bandwidth**2))
    return weights / weights.sum(axis=-1, keepdims=True)


@lru_cache(maxsize=64)
def _compute_decay_thetas(n_steps: int, n_basis: int, decay_exponent: float) -> Array:
    """(2, B): the θ for which a unit shift of the start, or goal, decays as a power of the phase."""
    dmp = DMP(np.zeros(2), np.zeros(2), n_steps=n_steps, n_basis=n_basis, pinned=True)
    ramps = np.linspace([1, 0], [0, 1], n_steps + 1)
    return fit_dmp(dmp, np.linspace(0, 1, n_steps + 1), ramps**decay_exponent)[2].reshape(2, -1)


def _compute_weighted_average(
    dmp: DMP,
    demo_weights: Array,
    targets: Array,
    endpoints: Array,
    thetas: Array,
    decay_exponent: float,
) -> Array:
    """The θ of the demos' average for each row of `demo_weights`, deformed to that row of `targets`."""
    shifts = targets - endpoints[0] - np.einsum("kn,ne->ke", demo_weights, endpoints - endpoints[0])
    shifts = shifts.reshape(len(demo_weights), 2, -1)
    deformations = np.einsum(
        "ked,eb->kdb", shifts, _compute_decay_thetas(dmp.n_steps, dmp.n_basis, decay_exponent)
    )
    return np.einsum("kn,np->kp", demo_weights, thetas) + deformations.reshape(
        len(demo_weights), -1
    )


def select_kernel_parameters(dmp: DMP, endpoints: Array, thetas: Array) -> tuple[float, float]:
    """The bandwidth and the decay exponent, chosen by leave-one-out cross-validation."""
    if len(endpoints) < 3:
        return dmp.scale, 1.0
    simulator = build_dmp_simulator(replace(dmp, start=0 * dmp.start, goal=0 * dmp.goal))
    validation_indices = np.lexsort(endpoints.T)[:: -(-len(endpoints) // MAX_VALIDATION_DEMOS)]
    distances = ((endpoints[validation_indices, None] - endpoints) ** 2).sum(axis=2) / dmp.scale**2
    distances[np.arange(len(validation_indices)), validation_indices] = np.inf
    choices = list(product(DECAY_EXPONENTS, BANDWIDTHS))
    errors = []
    for decay_exponent, bandwidth in choices:
        predictions = _compute_weighted_average(
            dmp,
            _compute_kernel_weights(distances, bandwidth),
            endpoints[validation_indices],
            endpoints,
            thetas,
            decay_exponent,
        )
        errors.append(
            np.linalg.norm(
                simulator.compute_paths(predictions - thetas[validation_indices]), axis=2
            ).mean()
            / dmp.scale
        )
    # Take the first of any near ties, so that rounding does not decide.
    decay_exponent, bandwidth = choices[int(np.argmax(np.array(errors) <= min(errors) + 1e-7))]
    return float(bandwidth * dmp.scale), decay_exponent


@dataclass(frozen=True, eq=False)
class KernelAverageDeviation(DemoBasedFeature):
    """|x′ − r′|², |x″ − r″|² and, if `has_position_term`, |x − r|², averaged over the phase.

    Lengths are in units of the DMP's scale, and primes are derivatives by phase. The reference r
    joins the start to the goal with the mean shape of the demos, weighted by a kernel on their endpoints.

    Parameters
    ----------
    endpoints : (n, 2 D)
        Each demo's start and goal.
    thetas : (n, P)
        Its parameters on a pinned DMP.
    bandwidth
        The bandwidth of the Gaussian kernel on the distance between endpoints.
    decay_exponent
        The shift from the average's endpoints to the new ones decays along the path with this exponent.
    """

    endpoints: Array
    thetas: Array
    bandwidth: float
    decay_exponent: float
    has_position_term: bool = False

    def __post_init__(self) -> None:
        endpoints = validation.validate_array("endpoints", self.endpoints, "n", "2 D")
        self._set_fields(
            endpoints=endpoints,
            thetas=validation.validate_array("thetas", self.thetas, len(endpoints), "P"),
        )
        validation.validate_positive("bandwidth", self.bandwidth)
        validation.validate_positive("decay_exponent", self.decay_exponent)

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(name for name, _ in DERIVATIVE_ORDERS[: 2 + self.has_position_term])

    def compute_reference_theta(self, dmp: DMP) -> Array:
        """The θ of the demos' weighted average, for this DMP's start and goal."""
        target = np.concatenate([dmp.start, dmp.goal])[None]
        differences = self.endpoints - target
        distances = np.einsum("ne,ne->n", differences, differences)
        distances[list(self._excluded_indices)] = np.inf
        demo_weights = _compute_kernel_weights(distances[None], self.bandwidth)
        return _compute_weighted_average(
            dmp, demo_weights, target, self.endpoints, self.thetas, self.decay_exponent
        )[0]

    def add_terms(self, builder: ModelBuilder, column: int) -> None:
        dmp = self.get_pinned_dmp(builder)
        trace = build_dmp_simulator(dmp).compute_traces(self.compute_reference_theta(dmp)[None])[
            0, :-1
        ]
        position, *rates = np.split(trace, 4, axis=1)
        reference = [position + (dmp.start - builder.origin), *rates]
        for offset, (_, order) in enumerate(DERIVATIVE_ORDERS[: len(self.names)]):
            gain = dmp.compute_dimensionless_gain(order)
            target = reference[order]
            builder.add_squared_error(column + offset, order, range(dmp.n_steps), gain, target)
