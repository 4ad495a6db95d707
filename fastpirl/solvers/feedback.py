"""Feedback that moves a sampling method's plan to a new start state."""

from functools import partial

import numpy as np

from ..backend.parallel import SERIAL
from ..core.arrays import Array
from .ddp import SecondOrderOptimizer
from .solution import ForwardProblem


class PlanFeedback:
    """Tracks the last plan's path with its Riccati gains, from a state that is off that path.

    Without it, an unstable system amplifies a disturbance along the whole horizon, and every sample
    around the last plan diverges. It takes no optimisation step: the sampler improves the plan.
    Plans are controls (n_steps, U), also if the policy has bases.
    """

    def __init__(self, task: ForwardProblem) -> None:
        optimizer = SecondOrderOptimizer(*task, use_step_controls=True)
        self._initial_state = np.array(optimizer.params.initial_state)
        optimizer.params = optimizer.params._replace(
            tolerance=np.inf, initial_state=self._initial_state
        )
        policy = task.problem.policy
        self._starts = optimizer.initialize_starts(
            np.zeros((1, policy.n_channels * policy.n_steps))
        )
        self._controls = self._starts.thetas[0].reshape(policy.n_channels, -1).T
        build_call = partial(
            optimizer.build_kernel_call,
            self._starts,
            np.zeros(1, int),
            1,
            optimizer.allocate_memory(),
        )
        self._kernel, self._cold_arguments = build_call()
        self._warm_arguments = build_call(is_warm=True)[1]

    def _run_sweep(self, state: Array, controls: Array, arguments: tuple[object, ...]) -> None:
        self._initial_state[:] = state
        self._controls[:] = controls
        self._starts.statuses[0] = 0
        self._starts.dampings[0] = 0
        self._kernel(*arguments, 0, 1, SERIAL)

    def compute_gains(self, state: Array, controls: Array) -> None:
        """Store the path of `controls` from `state`, and the gains along it."""
        self._run_sweep(state, controls, self._cold_arguments)

    def correct_plan(self, state: Array, controls: Array) -> None:
        """Apply the feedback to `controls`, the stored plan shifted by a step, if that lowers the cost."""
        self._run_sweep(state, controls, self._warm_arguments)
        controls[:] = self._controls
