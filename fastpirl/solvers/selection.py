"""The one function that maps the `method=` of `solve` and `Controller` to a solver."""

from collections.abc import Mapping
from typing import Any

from ..core.iteration import build_method_options
from ..model.problem import Problem
from .cem import CEM
from .ddp import find_second_order_limitation
from .local_solvers import DDP, LBFGS
from .mppi import MPPI
from .multistart import Multistart
from .pi2 import PI2
from .solution import Solver


def select_solver(method: str, problem: Problem, options: Mapping[str, Any]) -> Solver:
    """The solver named `method`, with validated `options`. Raise if it cannot solve `problem`.

    Its `start_run` returns the object whose `step` is one iteration of the algorithm.
    """
    solver: Solver = build_method_options([Multistart, DDP, LBFGS, PI2, MPPI, CEM], method, options)
    if not isinstance(solver, Multistart | DDP):
        problem.refuse_constraints(f'method="{method}"')
    elif problem.constraint_model and (limitation := find_second_order_limitation(problem)):
        raise ValueError(f"a solve with constraints {limitation}")
    if isinstance(solver, DDP) and (limitation := find_second_order_limitation(problem)):
        raise ValueError(f'method="ddp" {limitation}; use method="lbfgs" or method="multistart"')
    return solver
