"""Estimation of each demo's obstacle avoidance, which `ReferenceDeviation` subtracts from its reference.

A demo is modelled as a minimum of deviation + weight × obstacle cost. Its avoidance is the displacement
from the reference to that minimum, and the reference averages the other demos minus their avoidances.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from ..policies.shape_basis import ShapeBasis
from .reference_deviation import ReferenceDeviation
from .reference_fitting import AVOIDANCE_SPREAD, measure_distances, subtract_avoidances

# The obstacle weight is found on nested logarithmic grids.
WEIGHT_RANGE = (0.1, 1e9)
GRID_SIZE = 65
GRID_LEVELS = 2
# Larger obstacle weights are penalised. This is about the standard deviation of `learn`'s default prior.
PLAUSIBLE_WEIGHT = 3000.0
# The pseudo-count of the prior on the reference, in demos.
PRIOR_DEMO_COUNT = 2
FIXED_POINT_ITERATIONS = 100
RELAXATION = 0.8
# The step of the central differences in θ, as a fraction of the largest coordinate scale.
DIFFERENCE_STEP = 1e-4
# The distances from a demo at which the cost's maximum is sought, in decay lengths of the cost.
SEARCH_DISTANCES = np.geomspace(0.1, 300, 200)


class SceneDemo(NamedTuple):
    """A demo, and the obstacle cost of its own scene."""

    ends: Array  # (2 D,)
    duration: float
    theta: Array  # (P,)
    compute_costs: Callable[[Array], Array]  # (K,), of θ (K, P)

    def compute_gradient(self, step: float) -> Array:
        offsets = step * np.eye(len(self.theta))
        differences = self.compute_costs(self.theta + offsets) - self.compute_costs(
            self.theta - offsets
        )
        return differences / (2 * step)

    def find_cost_maximum(self, direction: Array) -> float:
        """The multiple of `direction` (P,) from θ to the cost's first local maximum."""
        costs = self.compute_costs(self.theta + SEARCH_DISTANCES[:, None] * direction)
        return float(SEARCH_DISTANCES[np.append(np.diff(costs) < 0, True).argmax()])


class _AvoidanceModel:
    """The avoidances as a function of the obstacle weight, under the covariance of `deviations` (n, P).

    Each demo moves on a line, along its preconditioned cost gradient. The cost decays exponentially on
    both sides of its maximum on that line, so Wright's ω gives the minimum on either side. Lengths are
    in standard deviations, and positive away from the obstacle on the demo's side.
    """

    def __init__(
        self,
        demos: Sequence[SceneDemo],
        gradients: Array,
        residuals: Array,
        averaging: Array,
        deviations: Array,
    ) -> None:
        costs = np.maximum([demo.compute_costs(demo.theta[None])[0] for demo in demos], 1e-300)
        log_cost_gradients = gradients / costs[:, None]
        # A demo is left out of its own covariance, as it is of its reference.
        loadings = (
            log_cost_gradients @ deviations.T * (1 - np.eye(len(demos))) / np.sqrt(len(demos))
        )
        self.decay_rates = np.maximum(np.linalg.norm(loadings, axis=1), 1e-6)
        self.log_curvatures = np.log(costs) + 2 * np.log(self.decay_rates)
        self.directions = -loadings / self.decay_rates[:, None] @ deviations / np.sqrt(len(demos))
        self.obstacle_distances = np.array(
            [
                demo.find_cost_maximum(-direction / rate) / rate
                for demo, direction, rate in zip(
                    demos, self.directions, self.decay_rates, strict=True
                )
            ]
        )
        normals = -log_cost_gradients / self.decay_rates[:, None]
        self.projections = (normals * residuals).sum(axis=1)
        self.couplings = averaging * (normals @ self.directions.T)

    def _solve_lengths(self, log_weights: Array, offsets: Array) -> Array:
        """(W, n): from references that lie `offsets` nearer the obstacle than the demos, to the minima."""
        from scipy.special import wrightomega

        exponents = log_weights[:, None] + self.log_curvatures + self.decay_rates * offsets
        return np.asarray(wrightomega(exponents) / self.decay_rates)

    def solve_avoidances(self, log_weights: Array) -> tuple[Array, Array]:
        """Both (W, n, P): the avoidances on the demos' sides, and their means over both sides."""
        lengths = np.zeros((len(log_weights), len(self.projections)))
        for _ in range(FIXED_POINT_ITERATIONS):
            offsets = self.projections + lengths @ self.couplings.T
            lengths += RELAXATION * (self._solve_lengths(log_weights, offsets) - lengths)
        opposite_lengths = self._solve_lengths(log_weights, 2 * self.obstacle_distances - offsets)
        cost, opposite_cost = (
            (side**2 / 2 + side / self.decay_rates) / AVOIDANCE_SPREAD**2
            for side in (lengths, opposite_lengths)
        )
        opposite_probabilities = np.exp(cost - np.logaddexp(cost, opposite_cost))
        mean_lengths = lengths - opposite_probabilities * (lengths + opposite_lengths)
        return lengths[..., None] * self.directions, mean_lengths[..., None] * self.directions


def separate_avoidance(
    reference_feature: ReferenceDeviation, shape_basis: ShapeBasis, demos: Sequence[SceneDemo]
) -> ReferenceDeviation:
    """`reference_feature` with the avoidances that best predict `demos`, if they are significant."""
    thetas = np.array([demo.theta for demo in demos])
    residuals = np.empty(thetas.shape)
    row_weights = np.empty((len(demos), len(reference_feature.thetas)))
    demo_of_row = np.zeros((len(reference_feature.thetas), len(demos)))
    for index, demo in enumerate(demos):
        leave_one_out = reference_feature.exclude_demo(demo.theta, demo.ends)
        demo_of_row[list(leave_one_out._excluded_indices), index] = 1
        row_weights[index] = leave_one_out.compute_demo_weights(demo.ends, demo.duration)
        residuals[index] = (
            demo.theta
            - leave_one_out.compute_reference(shape_basis, demo.ends, demo.duration).ravel()
        )
    if not demo_of_row.any():
        return reference_feature
    demo_of_row /= np.maximum(demo_of_row.sum(axis=1, keepdims=True), 1)
    averaging = row_weights @ demo_of_row
    step = DIFFERENCE_STEP * reference_feature.coordinate_scales.max()
    gradients = np.array([demo.compute_gradient(step) for demo in demos])
    shape = (len(demos), *reference_feature.arc_length_thetas.shape[1:])

    def compute_loss(avoidances: Array, predictions: Array) -> float:
        """−ln of the demos' likelihood and of a prior on the reference, each with its scale profiled out.

        The prior is centred on the straight line. It identifies the reference if all demos have the
        same avoidance, since any reference then predicts them equally well.
        """
        free_residuals = residuals + averaging @ avoidances
        error, distance_from_line = (
            measure_distances(
                difference.reshape(shape), shape_basis, reference_feature.gains
            ).mean()
            + 1e-9
            for difference in (free_residuals - predictions, thetas - free_residuals)
        )
        return float(
            len(demos) * np.log(error) + PRIOR_DEMO_COUNT * np.log(distance_from_line + error)
        )

    best_avoidances = np.zeros(thetas.shape)
    # The Bayesian information criterion, for the one parameter.
    best_loss = compute_loss(best_avoidances, best_avoidances) - np.log(len(demos)) / 2
    # The covariance sets the avoidance's shape. The residuals identify it only if the scenes differ.
    for deviations in (residuals, thetas):
        model = _AvoidanceModel(demos, gradients, residuals, averaging, deviations)
        interval = np.log(WEIGHT_RANGE)
        for _ in range(GRID_LEVELS):
            log_weights = np.linspace(interval[0], interval[1], GRID_SIZE)
            avoidances, predictions = model.solve_avoidances(log_weights)
            losses = list(map(compute_loss, avoidances, predictions))
            index = int(np.nanargmin(losses))
            interval = log_weights[np.clip([index - 1, index + 1], 0, GRID_SIZE - 1)]
        loss = losses[index] + np.log1p(np.exp(log_weights[index]) / PLAUSIBLE_WEIGHT)
        if loss < best_loss:
            best_loss = loss
            best_avoidances = avoidances[index]
    if not best_avoidances.any():
        return reference_feature
    return subtract_avoidances(reference_feature, shape_basis, demo_of_row @ best_avoidances)
