"""A check of the integrator's substep count that is cheap enough for every controller step."""

import operator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..kernels.stepwise import simulate_perturbed_steps
from .discretization import (
    TOTAL_STEP_TOLERANCE,
    compute_state_ranges,
    generate_trial_thetas,
    retry_with_smaller_noise,
)
from .resolution import Resolution
from .simulator import Simulator

# An accepted error must grow by this factor to be reported again.
ERROR_GROWTH = 4.0
# With the same args, the estimate is repeated once a state has moved by this fraction of its range.
STATE_TOLERANCE = 0.1


class MonitorState(NamedTuple):
    tolerances: Array  # (probes, n_states)
    # The inputs of the last estimate.
    state: list[float] | None = None
    args: bytes | None = None


class StepErrorMonitor:
    """Estimates the error of one step by step doubling, at probe points around a state.

    The offsets of the probes are the displacements of the trial rollouts in their first step.
    """

    def __init__(self, simulator: Simulator, noise_scale: float) -> None:
        n_states = simulator.motion.n_states
        traces = retry_with_smaller_noise(
            lambda scale: simulator.compute_traces(
                generate_trial_thetas(simulator.policy, scale), 1
            ),
            noise_scale,
        )
        rows = simulator.step_model.rows
        self._point = np.zeros((1, len(rows)))
        self._state = self._point[0, :n_states]
        offsets = np.ascontiguousarray(traces[:, 1, rows])
        offsets[:, :n_states] -= traces[0, 0, :n_states]
        ranges = np.median(np.nan_to_num(compute_state_ranges(traces[1:, :, :n_states])), axis=0)
        self._errors = np.zeros((len(offsets), n_states))
        self.memo = MonitorState(
            self._errors + TOTAL_STEP_TOLERANCE / simulator.model.n_steps * ranges
        )
        self._state_tolerances: list[float] = (STATE_TOLERANCE * ranges).tolist()
        self._args = simulator.builder.bind_stage(*simulator.dynamics_stage).data.args
        self._integrations = []
        self._next_states = []
        for factor in (1, 2):
            variant = simulator.get_at_resolution(
                Resolution(factor * simulator.resolution.substeps)
            )
            # The variants share the args array of `simulator`. Only the dynamics stage is run.
            stage, data = variant.dynamics_stage
            stages = variant.link_stages([(stage, data._replace(args=self._args))])
            step_model = variant.step_model._replace(stages=stages)
            output = np.zeros((len(offsets), 1, n_states + simulator.model.n_columns))
            arguments = variant.model, step_model, np.zeros(1, int), self._point, offsets, output
            self._integrations.append(partial(simulate_perturbed_steps, *arguments))
            self._next_states.append(output[:, 0, :n_states])

    def _has_same_inputs(self, state: list[float]) -> bool:
        if self.memo.state is None or self.memo.args != self._args.tobytes():
            return False
        distances = map(abs, map(operator.sub, state, self.memo.state))
        return all(map(operator.le, distances, self._state_tolerances))

    def is_accurate(self, state: Array) -> bool:
        """Whether a step from `state`, with the current args, is within the tolerances."""
        if self._has_same_inputs(values := state.tolist()):
            return True
        self.memo = MonitorState(self.memo.tolerances, values, self._args.tobytes())
        self._state[:] = state
        # A probe may lie outside the domain of the user's dynamics. The solver reports real failures.
        with suppress(Exception), np.errstate(invalid="ignore", over="ignore"):
            for integrate in self._integrations:
                integrate()
            np.subtract(self._next_states[0], self._next_states[1], out=self._errors)
        # An error that is NaN becomes infinite, which only an infinite tolerance accepts.
        np.fmin(np.abs(self._errors, out=self._errors), np.inf, out=self._errors)
        return not np.count_nonzero(self._errors > self.memo.tolerances)

    def accept_errors(self) -> None:
        """Raise the tolerances above the errors of the last call to `is_accurate`."""
        with np.errstate(over="ignore"):
            tolerances = np.maximum(self.memo.tolerances, ERROR_GROWTH * self._errors)
        self.memo = self.memo._replace(tolerances=tolerances)
