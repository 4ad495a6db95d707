"""Whether a result changes on a finer time grid."""

import numpy as np

from ..core.arrays import Array
from ..core.iteration import TerminationStatus
from .discretization import compute_state_ranges
from .resolution import Resolution
from .simulator import Simulator

# The allowed change of a result on a finer grid, as fractions of each state's range and of the cost.
PATH_TOLERANCE = 5e-3
COST_TOLERANCE = 1e-2
# If the steps' errors sum to less than this fraction of each state's range, the path is accurate under
# feedback, however much an unstable system amplifies them in open loop.
LOCAL_ERROR_TOLERANCE = 1e-5
# Dynamics that may change abruptly with time are checked with this many substeps in the duration.
MIN_SUBSTEPS_FOR_EVENTS = 8192
ABRUPT_OPERATIONS = frozenset(("lt", "le", "eq", "ne", "floor", "fmod", "exp", "tanh", "erf"))


def _select_fine_resolution(simulator: Simulator) -> Resolution:
    fine = simulator.resolution.refine_grid()
    if (dynamics := simulator.motion.continuous_dynamics) is None:
        return fine
    if (graph := dynamics.callback.graph) is not None:
        operations = {node[0] for node in graph.nodes}
        if "time" not in operations or operations.isdisjoint(ABRUPT_OPERATIONS):
            return fine
    # An event's error is of first order in the substep, so the reference must be much finer.
    substeps = max(MIN_SUBSTEPS_FOR_EVENTS // simulator.model.n_steps, 5 * fine.substeps + 2)
    return fine._replace(substeps=substeps)


def _compute_relative_errors(errors: Array, path: Array) -> Array:
    return np.asarray(np.nan_to_num(errors / compute_state_ranges(path), nan=np.inf))


def check_discretization(
    simulator: Simulator, theta: Array, column_weights: Array, message: str
) -> TerminationStatus:
    """Converged with `message`, unless the path or the cost of θ changes on a finer grid."""
    motion = simulator.motion
    resolution = simulator.resolution
    if motion.substeps == 0 or not (motion.continuous_dynamics or simulator.running_terms):
        return TerminationStatus(True, message)
    coarse = simulator.get_at_resolution(resolution.endpoint_corrected)
    fine = simulator.get_at_resolution(_select_fine_resolution(simulator))
    advice = f"Build the policy with substeps={resolution.suggested_substeps} or more"
    with np.errstate(invalid="ignore", over="ignore"):
        columns, trace = coarse.compute_columns_and_trace(theta)
        path = trace[: simulator.model.n_steps + 1, : len(simulator.origin)]
        costs = columns * column_weights
        if simulator.policy.has_step_controls and simulator.is_stepwise:
            # Each step starts on the path, so that instability does not amplify the errors.
            points = trace[:-1, fine.step_model.rows]
            states, fine_columns = np.hsplit(fine.simulate_single_steps(points)[0], [path.shape[1]])
            local_errors = _compute_relative_errors(np.abs(states - path[1:]).sum(axis=0), path)
            is_accurate_under_feedback = local_errors.max() <= LOCAL_ERROR_TOLERANCE
            coarse_columns = coarse.simulate_single_steps(points)[0, :, path.shape[1] :]
            change = (fine_columns - coarse_columns).sum(axis=0) @ column_weights
            initial_costs = len(points) * coarse_columns[0] * column_weights
        else:
            is_accurate_under_feedback = False
            change = (fine.compute_columns(theta[None], 1)[0] - columns) @ column_weights
            initial_costs = coarse.compute_columns(0 * theta[None], 1)[0] * column_weights
        if motion.continuous_dynamics:
            deviations = np.abs(fine.compute_paths(theta[None], 1)[0] - path).max(axis=0)
            if (errors := _compute_relative_errors(deviations, path)).max() > PATH_TOLERANCE:
                if not is_accurate_under_feedback:
                    return TerminationStatus(
                        False,
                        f"On a finer time grid these controls move state {errors.argmax()} by "
                        f"{errors.max():.2g} of its range from the path. {advice}.",
                    )
                message += " The path is unstable in open loop: track it with `gains`."
        scale = np.abs(costs).sum() + 1e-6 * np.nan_to_num(np.abs(initial_costs), posinf=0).sum()
    if not abs(change) <= COST_TOLERANCE * scale:
        return TerminationStatus(
            False,
            f"On a finer time grid the cost is {costs.sum() + change:.4g}, not {costs.sum():.4g}. "
            f"{advice}.",
        )
    return TerminationStatus(True, message)
