"""Local solvers of a whitened cost: batched L-BFGS, and an evolution strategy."""

from typing import NamedTuple, cast

import numpy as np

from ..backend.launch import launch_kernel
from ..core.arrays import Array
from ..kernels import gradient_lbfgs
from ..kernels.lbfgs import CONVERGED, RELATIVE_COST_TOLERANCE, RUNNING, LbfgsState, advance_lbfgs
from ..kernels.workspace import Model
from .noise import draw_normals
from .whitened_cost import WhitenedCost

LBFGS_HISTORY_SIZE = 48
STEP_LENGTHS = np.array([4, 2, 1, 0.5, 0.2, 0.05, 0.01, 1e-3])
# Successive halving: the costlier half of the starts is dropped after each of these trial counts.
HALVING_SCHEDULE = (8, 16, 32, 64, 128)
MAX_TRIALS = 2000
MAX_WORK_PER_LAUNCH = 2e7
MIN_RELATIVE_IMPROVEMENT = 1e-6


class Minimum(NamedTuple):
    point: Array
    cost: float
    converged: bool
    refinement: str = ""  # the algorithm that produced `point` after the local solver stalled
    violation: float = 0.0  # of the constraints, relative to their scales
    duals: Array | None = None


def has_lower_cost(candidate: Minimum, best: Minimum) -> bool:
    """A point that satisfies the constraints is lower than any that does not."""
    if (candidate.violation or best.violation) and max(candidate.cost, best.cost) < np.inf:
        return candidate.violation < 0.9 * best.violation
    return candidate.cost < best.cost - MIN_RELATIVE_IMPROVEMENT * abs(candidate.cost)


def initialize_lbfgs_state(
    whitened: WhitenedCost, starts: Array, tolerance: float = RELATIVE_COST_TOLERANCE
) -> LbfgsState:
    n, size = starts.shape
    return LbfgsState(
        points=starts.copy(),
        costs=np.full(n, np.inf),
        gradients=np.zeros((n, size)),
        steps=np.zeros((n, size)),
        predicted_decreases=np.zeros(n),
        step_scales=np.ones(n),
        statuses=np.full(n, RUNNING),
        step_history=np.zeros((n, LBFGS_HISTORY_SIZE, size)),
        gradient_differences=np.zeros((n, LBFGS_HISTORY_SIZE, size)),
        curvatures=np.zeros((n, 2, LBFGS_HISTORY_SIZE)),
        history_counts=np.zeros(n, np.int64),
        length_scale=float(whitened.length_scale),
        tolerance=tolerance,
    )


def run_multistart_lbfgs(
    whitened: WhitenedCost,
    starts: Array,
    max_trials: int = MAX_TRIALS,
    tolerance: float | None = None,
) -> Minimum:
    """The lowest minimum that L-BFGS reaches from `starts` (n, P), batched in each kernel launch."""
    state = initialize_lbfgs_state(whitened, starts, tolerance or RELATIVE_COST_TOLERANCE)
    trial_count = 0
    for halving_count, trial_limit in enumerate((*HALVING_SCHEDULE, max_trials)):
        survivors = np.argsort(state.costs, kind="stable")[: max(1, len(starts) >> halving_count)]
        while trial_count < trial_limit and len(
            running := survivors[state.statuses[survivors] == RUNNING]
        ):
            trial_count += advance_starts(
                whitened, state, np.sort(running), trial_count, trial_limit - trial_count
            )
    best = state.costs.argmin()
    is_converged = bool(state.statuses[best] == CONVERGED)
    if is_converged and whitened.n_invalid and whitened.gradient_data is None:
        # Beside a region of infinite cost, the differences that are left do not show a minimum.
        n_invalid = whitened.n_invalid
        whitened.estimate_gradients(state.points[best, None], state.costs[best, None], True)
        is_converged = whitened.n_invalid == n_invalid
    return Minimum(state.points[best], float(state.costs[best]), is_converged)


def advance_starts(
    whitened: WhitenedCost, state: LbfgsState, running: Array, trial_count: int, max_trials: int
) -> int:
    """Advance the starts `running`, which have had `trial_count` trials; return the trials added."""
    if whitened.gradient_data is None:
        return _advance_with_finite_differences(whitened, state, running, trial_count)
    return _advance_with_exact_gradients(whitened, state, running, trial_count, max_trials)


def _advance_with_exact_gradients(
    whitened: WhitenedCost, state: LbfgsState, running: Array, trial_count: int, max_trials: int
) -> int:
    """Advance each start by up to `max_trials` trials, and return the number allowed."""
    simulator = whitened.problem.simulator
    work = 2 * simulator.work_per_rollout + whitened.size * whitened.blocks.shape[1]
    allowed_trials = int(
        np.clip(MAX_WORK_PER_LAUNCH / work, 1, min(max_trials, HALVING_SCHEDULE[-1]))
    )
    remaining_trials = np.full(len(state.points), allowed_trials)
    arguments = (
        *cast(tuple[Model, gradient_lbfgs.GradientData], whitened.gradient_data),
        state,
        running,
        remaining_trials,
    )
    launch_kernel(
        gradient_lbfgs.run_lbfgs,
        arguments,
        len(running),
        allowed_trials * work,
        whitened.threads,
        kind=None if trial_count else (),
    )
    whitened.n_rollouts += int(allowed_trials * len(remaining_trials) - remaining_trials.sum())
    return allowed_trials


def _advance_with_finite_differences(
    whitened: WhitenedCost, state: LbfgsState, running: Array, trial_count: int
) -> int:
    """Advance each start by one trial.

    Several step lengths are evaluated at once, since they are cheap relative to a gradient.
    """
    points = state.points[running]
    steps = state.steps[running]
    trial_lengths = STEP_LENGTHS if trial_count else np.ones(1)
    trial_costs = whitened.compute_line_search_costs(points, steps, trial_lengths)
    lengths = trial_lengths[trial_costs.argmin(axis=1)]
    costs = trial_costs.min(axis=1)
    is_lower = costs < state.costs[running]
    use_central = trial_count >= HALVING_SCHEDULE[1] or len(running) <= 2
    points += steps * (lengths * is_lower)[:, None]
    gradients = whitened.estimate_gradients(
        points, np.minimum(costs, state.costs[running]), use_central
    )
    state.gradients[running[~is_lower]] = gradients[~is_lower]
    for k, length, cost, gradient in zip(running.tolist(), lengths, costs, gradients, strict=True):
        advance_lbfgs(state, k, length, cost, gradient)
    return 1


def run_evolution_strategy(
    whitened: WhitenedCost, start: Minimum, seed: int, first_stream: int
) -> Minimum:
    """Improve `start` by an evolution strategy that fits a Gaussian to the best quarter of its samples.

    The covariance is estimated about the previous mean, as in CMA-ES's rank-μ update.
    """
    n_samples = 32 * (4 + whitened.size // 4)
    elite_weights = np.log(n_samples // 4 + 0.5) - np.log(np.arange(1, n_samples // 4 + 1))
    elite_weights /= elite_weights.sum()
    learning_rate = min(0.5, 4 / (elite_weights @ elite_weights) / whitened.size**2 + 0.02)
    best = start
    mean = start.point
    factor = np.eye(whitened.size) * whitened.length_scale / 10
    for generation in range(max(50, min(600, 10**9 // whitened.size**3))):
        draws = draw_normals(seed, first_stream + generation, n_samples, whitened.size)
        points = mean + np.einsum("kj,ij->ki", draws, factor)
        costs = whitened.compute_costs(points)
        elite = np.argsort(costs, kind="stable")[: len(elite_weights)]
        if costs[elite[0]] < best.cost:
            best = Minimum(points[elite[0]], float(costs[elite[0]]), False, "evolution_strategy")
        if costs[elite[-1]] <= costs[elite[0]] + 1e-6 * abs(best.cost) < np.inf:
            return best._replace(converged=True)
        mean_step = elite_weights @ draws[elite]
        covariance = np.einsum("k,ki,kj->ij", elite_weights, draws[elite], draws[elite])
        # Step-size adaptation: grow if the mean moved further than random selection would move it,
        # and shrink otherwise.
        step_length_ratio = np.linalg.norm(mean_step) / np.sqrt(
            whitened.size * (elite_weights @ elite_weights)
        )
        mean = mean + factor @ mean_step
        factor = factor @ np.linalg.cholesky(
            (1 - learning_rate) * np.eye(whitened.size) + learning_rate * covariance
        )
        factor *= np.exp(0.15 * np.clip(step_length_ratio - 1.2, -1, 1))
    return best
