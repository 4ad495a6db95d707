"""Whether a sampling method has ended near a local optimum."""

from ..core.arrays import Array
from ..core.iteration import TerminationStatus, iterate_method, run_to_completion
from ..model.policies.system import System
from .multistart import Multistart
from .random_starts import estimate_variable_cost, find_points_off_plateau
from .solution import ForwardProblem

# A local solve from a converged result lowers the cost by at most this fraction.
OPTIMALITY_GAP_TOLERANCE = 0.02


def check_local_optimality(
    task: ForwardProblem, theta: Array, cost: float, name: str
) -> TerminationStatus:
    """Compare `cost` with a local solve from `theta`, since a sampling method can stall anywhere."""
    local = run_to_completion(iterate_method(Multistart(theta=theta, n_starts=0, max_iter=1), task))
    # The gap is relative to the part of the cost that depends on θ, so a constant does not hide it.
    scale = min(abs(local.cost), estimate_variable_cost(task, local.theta))
    if isinstance(task.problem.policy, System) and scale < abs(local.cost) / 2:
        probe_cost = find_points_off_plateau(task, cost)[1][0]
        if probe_cost < local.cost - OPTIMALITY_GAP_TOLERANCE * scale:
            return TerminationStatus(
                False,
                f"{name} ended at a cost of {cost:.6g}, but larger controls reach {probe_cost:.6g}. "
                "Raise noise, or use the default method.",
            )
    if cost - local.cost > OPTIMALITY_GAP_TOLERANCE * scale:
        return TerminationStatus(
            False,
            f"{name} ended at a cost of {cost:.6g}, from where descent reaches {local.cost:.6g}. "
            "Raise n_samples or max_iter, or use the default method.",
        )
    return task.check_discretization(
        theta, f"{name} ended near a local optimum. The default method finds it exactly."
    )
