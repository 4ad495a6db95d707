"""The controls that make a large system follow a recording, by DDP, in time linear in the steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..compiler.builder import ModelBuilder
from ..core.arrays import Array
from ..model.features.feature import Feature
from ..model.problem import Problem
from ..solvers.ddp import SecondOrderOptimizer, supports_second_order
from .laplace.smoother import SmootherResult
from .observations import Observations

# Above this many controls in all, dense matrices take minutes for a robot.
MAX_DENSE_ROBOT_PARAMETERS = 200
# The tracking weight rises by these factors, until the residuals are within this multiple of the noise.
TRACKING_WEIGHTS = 10.0 ** np.arange(10)
MAX_RESIDUAL_RATIO = 1.5


def is_large_robot(problem: Problem) -> bool:
    return (
        problem.policy.has_step_controls
        and problem.n_parameters > MAX_DENSE_ROBOT_PARAMETERS
        and problem.has_known_cost
        and bool(problem.code)
        and supports_second_order(problem)
        and problem.step_structure.has_large_dynamics
    )


@dataclass(frozen=True, eq=False)
class TrackingError(Feature):
    """The sum over the steps and the states of gain × (state − target)²."""

    targets: Array  # (N + 1, n)
    gains: Array  # (n,)
    names = ("tracking",)

    def add_terms(self, builder: ModelBuilder, column: int) -> None:
        steps = range(len(self.targets))
        for row in np.flatnonzero(self.gains).tolist():
            builder.add_squared_error(
                column, 0, steps, self.gains[row], self.targets[:, [row]], offset=row
            )


def track_recordings(problems: Sequence[Problem], observations: Observations) -> SmootherResult:
    """With the least control cost that leaves residuals about as large as the recordings' jitter."""
    is_observed = observations.counts > 0
    gains = is_observed / observations.coordinate_deviations**2 / observations.centres.shape[1]
    thetas = []
    paths = []
    for k, problem in enumerate(problems):
        feature = TrackingError(observations.centres[k], gains[k])
        tracking = replace(problem, features=feature, via_points=None, learned=())
        theta = np.zeros(problem.n_parameters)
        path = np.where(is_observed[k], feature.targets, problem.policy.start)
        scale = 1.0
        for weight in TRACKING_WEIGHTS:
            optimizer = SecondOrderOptimizer(
                tracking, np.array([weight * scale, 1]), 0, 1, tolerance=1e-5
            )
            theta = optimizer.minimize_cost(optimizer.find_feasible_controls(theta, path)[None])[
                0
            ].point
            path = tracking.simulator.compute_paths(theta[None], 1)[0]
            if weight == 1:
                scale = float(tracking.simulator.compute_columns(theta[None], 1)[0, -1]) or 1.0
            misfits = observations[k : k + 1].compute_misfits(path[None, None])[0, 0]
            if gains[k] @ misfits <= MAX_RESIDUAL_RATIO**2 * gains[k] @ observations.jitters[k]:
                break
        thetas.append(theta)
        paths.append(path)
    return SmootherResult(np.array(thetas), np.array(paths), np.zeros(len(problems), bool))
