"""Random controls from which to search for a System's better optima, scaled by the best one so far."""

from typing import cast

import numpy as np

from ..core.arrays import Array
from ..model.policies.controls import Controls
from .noise import compute_parameter_scales, draw_normals
from .solution import ForwardProblem

# The range of the starts' magnitudes. At 1, their control cost is the best optimum's variable cost.
START_MAGNITUDES = (0.3, 4.0)
# The range of the state guesses' deviations, as multiples of each state's range on the best path.
GUESS_MAGNITUDES = (0.3, 1.5)
# A guess is solved in full, so it replaces this many dropped starts: with one call of the dynamics in a
# step, and with a Runge-Kutta method.
STARTS_PER_GUESS = (5, 15)
# A feature counts as variable up to this multiple of its change among the trial rollouts.
MAX_SPREAD_RATIO = 100.0
# A start is dropped if its rollout costs this many times more than staying at the start does, or than
# the best optimum: an unstable system has then diverged.
DIVERGENCE_RATIO = 100.0
N_PLATEAU_PROBES = 512
N_PLATEAU_STARTS = 16
# Where no cost bounds them, the probes reach this multiple of the controls' default scales.
MAX_PROBE_RATIO = 30.0


def estimate_variable_cost(task: ForwardProblem, theta: Array) -> float:
    """The magnitude of θ's cost, without the features that trial rollouts show to be constant."""
    problem = task.problem
    columns = problem.simulator.compute_columns(theta[None], 1)[0]
    with np.errstate(over="ignore", invalid="ignore"):
        spreads = np.fmax.reduce(np.abs(problem.step_structure.trial_columns - columns))
        magnitudes = np.fmin(np.abs(columns), MAX_SPREAD_RATIO * spreads)
        return float(magnitudes @ np.abs(task.column_weights))


def _compute_control_scales(task: ForwardProblem, cost: float) -> Array:
    """(U,): constant controls whose control cost is `cost`, within their bounds."""
    problem = task.problem
    policy = problem.policy
    term = problem.simulator.control_term
    weight = 0.0 if term is None else task.column_weights[term.columns[0]]
    if weight <= 0 or not 0 < cost < np.inf:
        return compute_parameter_scales(problem)[:: policy.n_bases]
    variances = 2 * cost * np.linalg.inv(problem.R).diagonal() / weight
    low, high = policy.control_bounds
    return np.minimum(np.sqrt(variances / (policy.duration * policy.n_channels)), (high - low) / 2)


def _draw_controls(policy: Controls, seed: int, stream: int, scales: Array) -> Array:
    """(K, P) smooth random parameters, for `scales` (K, U)."""
    draws = draw_normals(seed, stream, len(scales), policy.n_parameters)
    smooth = policy.smooth_noise(draws)
    return np.repeat(scales, policy.n_bases, axis=1) * (draws if smooth is None else smooth)


def find_points_off_plateau(task: ForwardProblem, cost: float) -> tuple[Array, Array]:
    """The cheapest few of many rollouts, up to the largest controls that `cost` allows, and their costs.

    A cost that is constant nearby, as a wall is, gives no direction to descend or to sample in.
    """
    problem = task.problem
    smallest = compute_parameter_scales(problem)[:: problem.policy.n_bases]
    largest = _compute_control_scales(task, abs(cost))
    if np.array_equal(smallest, largest):
        largest = np.minimum(
            MAX_PROBE_RATIO * smallest, np.ptp(problem.policy.control_bounds, axis=0)
        )
    scales = np.linspace(0, 1, N_PLATEAU_PROBES + 1)[1:, None] ** 2 * largest
    thetas = _draw_controls(cast(Controls, problem.policy), task.seed, 2**40, scales)
    costs = problem.simulator.compute_costs(thetas, task.column_weights, task.threads)
    cheapest = np.argsort(costs, kind="stable")[:N_PLATEAU_STARTS]
    return thetas[cheapest], costs[cheapest]


class RandomStarts:
    """Draws starts around zero controls. A constant added to a feature does not change them."""

    def __init__(self, task: ForwardProblem, theta: Array, cost: float) -> None:
        self._task = task
        self._theta = theta
        typical_cost = task.problem.step_structure.compute_typical_cost(task.column_weights)
        self._max_cost = DIVERGENCE_RATIO * max(abs(cost), typical_cost)
        variable_cost = estimate_variable_cost(task, theta)
        self._scales = _compute_control_scales(task, min(variable_cost, self._max_cost))
        self.is_on_plateau = not variable_cost > abs(cost) / 2

    def draw_starts(self, policy: Controls, stream: int, count: int) -> Array:
        """Up to `count` parameter vectors of `policy`, which is the task's or has per-step controls."""
        task = self._task
        scales = np.geomspace(*START_MAGNITUDES, count)[:, None] * self._scales
        thetas = _draw_controls(policy, task.seed, stream, scales)
        if not task.problem.policy.has_step_controls:
            return thetas
        costs = task.problem.simulator.compute_costs(thetas, task.column_weights, task.threads)
        return thetas[costs <= self._max_cost]

    def draw_state_guesses(self, stream: int, n_dropped: int) -> Array:
        """(·, n_steps + 1, n): the best path, plus smooth deviations in proportion to its ranges."""
        problem = self._task.problem
        count = n_dropped // STARTS_PER_GUESS[bool(problem.simulator.motion.continuous_dynamics)]
        if count == 0:
            return np.zeros((0, 0, 0))
        path = problem.simulator.compute_paths(self._theta[None], 1)[0]
        waves = np.sin(np.outer(np.linspace(0, 1, len(path)), [np.pi / 2, np.pi]))
        draws = draw_normals(self._task.seed, stream, count, 2 * path.shape[1]).reshape(
            count, 2, -1
        )
        magnitudes = np.geomspace(*GUESS_MAGNITUDES, count)[:, None, None]
        return np.asarray(path + magnitudes * np.ptp(path, axis=0) * (waves @ draws))
