"""The θ from which a second-order solve starts."""

import numpy as np

from ..core import validation
from ..core.arrays import Array
from ..model.policies.system import System
from ..model.problem import Problem
from .ddp import SecondOrderOptimizer
from .solution import ForwardProblem


def validate_states(problem: Problem, states: Array | None) -> Array | None:
    if states is None:
        return None
    policy = problem.policy
    if not isinstance(policy, System):
        raise ValueError(f"states needs a System, not a {type(policy).__name__}; pass theta")
    return validation.validate_array("states", states, policy.n_steps + 1, len(policy.start))


def compute_initial_theta(
    task: ForwardProblem, optimizer: SecondOrderOptimizer, theta: Array | None, states: Array | None
) -> Array:
    """`theta` if it is given alone and has a finite cost; otherwise the result of multiple shooting.

    That starts from `theta` or zero, and from `states` or the constant start. For a policy with bases it
    is solved with a control for each step, which feedback stabilises, and then projected.
    """
    problem = task.problem
    if not isinstance(problem.policy, System):
        return np.zeros(problem.n_parameters) if theta is None else theta
    if (
        theta is not None
        and states is None
        and problem.simulator.compute_costs(theta[None], task.column_weights, 1)[0] < np.inf
    ):
        return theta
    policy = problem.policy
    theta = np.zeros(problem.n_parameters) if theta is None else theta
    if policy.has_step_controls:
        return optimizer.find_feasible_controls(theta, states)
    ddp = SecondOrderOptimizer(*task, use_step_controls=True)
    controls = ddp.find_feasible_controls(policy.compute_outputs(theta).T.ravel(), states)
    controls = ddp.minimize_cost(controls[None], is_guess=states is not None)[0].point
    optimizer.n_rollouts += ddp.n_rollouts
    return policy.fit_parameters(controls.reshape(policy.n_controls, -1).T)
