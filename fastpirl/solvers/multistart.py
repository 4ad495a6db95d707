"""The default solver: rounds of local solves from random starts."""

from dataclasses import dataclass

from ..core import validation
from ..core.arrays import Array
from .ddp import TOLERANCE, supports_second_order
from .multistart_run import MultistartRun
from .noise import validate_optional_array
from .second_order_multistart import SecondOrderMultistartRun
from .solution import ForwardProblem, Solution, Solver


@dataclass(frozen=True, eq=False, kw_only=True)
class Multistart(Solver):
    """Options of the default `solve`, which wraps the local solver of "ddp" or of "lbfgs".

    Parameters
    ----------
    n_starts
        Random starts per round. With 0, only `theta` is refined.
    max_iter
        The maximum number of rounds. The run ends earlier once rounds find no better optimum.
    theta
        Additional starts: parameters (P,) or (n, P), or an earlier result.
    states
        A guess of a System's states, for multiple shooting from the first start.
    tolerance
        That of the local solves, as in "ddp" and "lbfgs".
    """

    name = "multistart"
    n_starts: int = 32
    max_iter: int = 8
    theta: Array | None = None
    states: Array | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        self._set_fields(
            n_starts=validation.validate_integer("n_starts", self.n_starts, 0, 4096),
            max_iter=validation.validate_integer("max_iter", self.max_iter, 1, 2**20),
            theta=validate_optional_array("theta", self.theta),
            states=validate_optional_array("states", self.states),
            tolerance=None
            if self.tolerance is None
            else validation.validate_positive("tolerance", self.tolerance),
        )

    def start_run(self, task: ForwardProblem, last: Solution | None) -> MultistartRun:
        # Without user functions the gradient is analytic, and L-BFGS is the faster local solver.
        if task.problem.simulator.code and supports_second_order(task.problem):
            return SecondOrderMultistartRun(
                task, self.theta, self.n_starts, last, self.states, self.tolerance or TOLERANCE
            )
        if self.states is not None:
            raise ValueError('states needs a System that method="ddp" accepts; pass theta')
        return MultistartRun(task, self.theta, self.n_starts, last, self.tolerance)
