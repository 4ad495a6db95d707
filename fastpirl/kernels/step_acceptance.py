"""What DDP and Newton's method do with a search direction: line search, damping and termination."""

import math
from typing import NamedTuple

from ..backend.jit import stage
from ..backend.tiles import get_tile_pointer
from ..backend.vector_memory import ROW_WIDTH, get_array_pointer, load_row, store_vector
from ..core.arrays import Array
from .augmented_lagrangian import compute_dual_ascent, sum_trial_penalties, update_multipliers
from .lbfgs import CONVERGED, RUNNING, STOPPED
from .quadratic_expansion import SecondOrderParams, SweepBuffers, take_trial
from .workspace import Model, Workspace

MAX_DAMPING = 1e10
DAMPING_GROWTH = 6.0
SADDLE = STOPPED + 1
# A cost's magnitude counts as at least this fraction of the typical cost, where it sets a tolerance.
MIN_COST_FRACTION = 1e-6
# The constraints hold once their residuals are below this fraction of their scales.
CONSTRAINT_TOLERANCE = 1e-9
# The multipliers are updated once a step predicts less than this fraction of the dual ascent.
DUAL_STEP_RATIO = 0.3
# However loose the tolerance, a damped direction is followed while it predicts this relative decrease.
MAX_SADDLE_TOLERANCE = 1e-7
ROUNDING_TOLERANCE = 1e-11
# The lane of the trial with step length 1.
FULL_STEP = 0


class SecondOrderState(NamedTuple):
    """Of S starts."""

    thetas: Array  # (S, P)
    costs: Array
    merits: Array  # see `augmented_lagrangian`; without constraints, the costs
    dampings: Array
    statuses: Array  # RUNNING, CONVERGED, STOPPED or SADDLE
    sweep_counts: Array
    duals: Array  # (S, C, ·)
    # (iterations or 0, P + 2): θ, its cost and the sweep count after each iteration of a single start.
    iterates: Array


@stage
def copy_duals(state: SecondOrderState, k: int, sweep: SweepBuffers, to_state: bool) -> None:
    count = state.duals.shape[1] * state.duals.shape[2]
    stored = get_array_pointer(state.duals, k * count)
    source = sweep.constraints.duals if to_state else stored
    target = stored if to_state else sweep.constraints.duals
    for i in range(count):
        target[i] = source[i]


@stage
def record_iterate(state: SecondOrderState, k: int, iteration: int) -> None:
    size = state.thetas.shape[1]
    for p in range(size):
        state.iterates[iteration, p] = state.thetas[k, p]
    state.iterates[iteration, size] = state.costs[k]
    state.iterates[iteration, size + 1] = state.sweep_counts[k]


@stage
def compute_trial_merits(model: Model, work: Workspace, sweep: SweepBuffers) -> None:
    """Fill `sweep.merits` after a forward pass."""
    merits = load_row(get_tile_pointer(work.step_costs, 0), 0)
    if sweep.constraints.n_columns:
        merits += sum_trial_penalties(sweep.constraints, model.n_total)
    store_vector(sweep.merits, 0, merits)


@stage
def accept_best_trial(
    model: Model,
    work: Workspace,
    sweep: SweepBuffers,
    state: SecondOrderState,
    k: int,
    max_merit: float,
    n_lanes: int,
) -> int:
    """Make the best of the first trials the path, if it is below `max_merit`. Returns its lane, or −1."""
    compute_trial_merits(model, work, sweep)
    best = -1
    for lane in range(n_lanes):
        if -math.inf < sweep.merits[lane] < max_merit:
            best = lane
            max_merit = sweep.merits[lane]
    if best >= 0:
        take_trial(model, sweep, best)
        state.costs[k] = get_tile_pointer(work.step_costs, 0)[best]
        state.merits[k] = max_merit
    return best


@stage
def accept_first_rollout(
    model: Model, work: Workspace, sweep: SweepBuffers, state: SecondOrderState, k: int
) -> bool:
    """Begin start `k` after a forward pass. False if no trial has a finite cost."""
    copy_duals(state, k, sweep, False)
    state.costs[k] = state.merits[k] = math.inf
    if accept_best_trial(model, work, sweep, state, k, math.inf, ROW_WIDTH) < 0:
        state.statuses[k] = STOPPED
    return bool(state.costs[k] < math.inf)


@stage
def increase_damping(state: SecondOrderState, k: int) -> None:
    state.dampings[k] = max(1.0, DAMPING_GROWTH * state.dampings[k])
    if state.dampings[k] > MAX_DAMPING:
        state.statuses[k] = STOPPED


@stage
def _get_cost_scale(params: SecondOrderParams, state: SecondOrderState, k: int) -> float:
    return float(abs(state.merits[k]) + MIN_COST_FRACTION * params.typical_cost)


@stage
def needs_line_search(
    params: SecondOrderParams,
    state: SecondOrderState,
    k: int,
    predicted: float,
    was_indefinite: bool,
) -> bool:
    """False for a damped direction with a negligible decrease: only an undamped model shows a minimum.

    With an infinite tolerance no step is taken, which serves to compute the gains.
    """
    if params.tolerance == math.inf:
        state.statuses[k] = CONVERGED
        return False
    damping = state.dampings[k]
    tolerance = min(params.tolerance, MAX_SADDLE_TOLERANCE) * _get_cost_scale(params, state, k)
    if damping == 0 or predicted * (1 + damping) > tolerance:
        return True
    if was_indefinite:
        state.statuses[k] = SADDLE
    state.dampings[k] = 0
    return False


@stage
def accept_step(
    model: Model,
    params: SecondOrderParams,
    work: Workspace,
    sweep: SweepBuffers,
    state: SecondOrderState,
    k: int,
    predicted: float,
) -> tuple[int, bool]:
    """End a line search. Returns the accepted lane or −1, and whether the derivatives are out of date.

    The last step is taken even if rounding hides its decrease, so that θ responds to any change of the
    problem. The damping follows the Levenberg-Marquardt rule.
    """
    scale = _get_cost_scale(params, state, k)
    merit = state.merits[k]
    damping = state.dampings[k]
    is_last = damping == 0 and predicted <= params.tolerance * scale
    slack = ROUNDING_TOLERANCE * scale if is_last else 0.0
    lane = accept_best_trial(
        model, work, sweep, state, k, merit + slack, FULL_STEP + 1 if is_last else ROW_WIDTH
    )
    # Where convergence is quadratic, a small and accurately predicted decrease leaves a negligible one.
    is_last |= (
        abs(merit - state.merits[k] - predicted)
        < 1e-3 * predicted
        < 1e-3 * params.accurate_step_tolerance * scale
    )
    if damping == 0 and (is_last or (lane < 0 and predicted < 1e-7 * scale)):
        state.statuses[k] = CONVERGED
    elif lane < 0 or params.step_lengths[lane] < 0.02:
        increase_damping(state, k)
    elif params.step_lengths[lane] >= 1:
        reduced = damping / (8 * params.step_lengths[lane])
        state.dampings[k] = reduced if reduced > 0.3 else 0.0

    # The merit need only be minimised to within the change that the next multipliers will cause.
    constraints = sweep.constraints
    if constraints.n_columns and (
        state.statuses[k] == CONVERGED
        or predicted * (1 + damping) < DUAL_STEP_RATIO * compute_dual_ascent(constraints)
    ):
        residual, is_at_limit = update_multipliers(constraints, CONSTRAINT_TOLERANCE)
        if is_at_limit:
            state.statuses[k] = STOPPED
        elif residual > CONSTRAINT_TOLERANCE and state.statuses[k] == CONVERGED:
            state.statuses[k] = RUNNING
        return lane, True
    return lane, lane >= 0
