"""One round of the default solver, for callers that need a path but no termination status."""

from ..core.arrays import Array
from ..core.results import History
from .multistart import Multistart
from .solution import ForwardProblem, Solution


def run_local_search(task: ForwardProblem, theta: Array, n_starts: int = 0) -> Solution:
    """The best optimum that local solves reach from θ and from `n_starts` random starts."""
    run = Multistart(theta=theta, n_starts=n_starts).start_run(task, None)
    run.step(History())
    return run.build_result(converged=False, message="")
