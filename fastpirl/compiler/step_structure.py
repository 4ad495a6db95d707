"""What trial rollouts show of a problem's single steps, for the solvers that differentiate them."""

from functools import cached_property

import numpy as np

from ..core.arrays import Array, build_block_diagonal
from .derivatives import StepDerivatives
from .discretization import generate_trial_thetas
from .simulator import Simulator

# A larger graph's Hessian takes longer to compile and to evaluate than the iterations that it saves.
MAX_NODES_FOR_CURVATURE = 500
NEGLIGIBLE_COST = 1e-15


def _compute_scale_ratios(simulator: Simulator) -> Array:
    """(U,): each control's scale under the control cost, over the `noise_scale` that all share."""
    policy = simulator.policy
    for term in simulator.terms:
        if term.is_control_cost:
            metric = term.data.metric
            return policy.compute_channel_scales(metric) / policy.compute_noise_scale(metric)
    return np.ones(policy.n_channels)


class StepStructure:
    """With z = (state, control).

    Attributes
    ----------
    initial_state : (n,)
    initial_state_jacobian : (n, P) or None
        Its derivative by θ.
    min_ranges
        For each entry of z, the range to assume where the path itself has none.
    trial_columns : (trials, F + 1)
    simulator : Simulator
        That of the steps, which has any constraints' columns.
    """

    def __init__(self, simulator: Simulator, step_simulator: Simulator, noise_scale: float) -> None:
        policy = simulator.policy
        rows = simulator.step_model.rows
        n = len(simulator.motion.state_rows)
        self.simulator = step_simulator
        thetas = generate_trial_thetas(policy, noise_scale)
        traces = simulator.compute_traces(thetas, 1)
        self.initial_state = traces[0, 0, rows[:n]]
        self.initial_state_jacobian = None
        if (traces[:, 0, rows[:n]] != self.initial_state).any():
            moved = simulator.compute_traces(noise_scale * np.eye(policy.n_parameters), 1)[
                :, 0, rows[:n]
            ]
            self.initial_state_jacobian = (moved - self.initial_state).T / noise_scale
        with np.errstate(invalid="ignore", over="ignore"):
            ranges = np.median(
                np.nan_to_num(np.ptp(traces[1:, :, rows], axis=1), nan=np.inf), axis=0
            )
            self.min_ranges = np.where((ranges > 0) & (ranges < 1), ranges, 1.0)
            self.min_ranges[n:] = noise_scale * _compute_scale_ratios(simulator)
        self.trial_columns = simulator.compute_columns(thetas, 1)
        points = np.tile(traces[0, 0, rows], (policy.n_total, 1))
        columns = simulator.simulate_single_steps(points)[0, :, n:]
        self._start_columns = np.nan_to_num(np.abs(columns).sum(axis=0), posinf=0)

    def compute_typical_cost(self, weights: Array) -> float:
        """The cost of staying at the start which, unlike a rollout's, does not grow with instability.

        If that is zero but for rounding, it is the trial rollouts' cost, up to 1.
        """
        start_cost = float(self._start_columns @ np.abs(weights))
        if start_cost > NEGLIGIBLE_COST:
            return start_cost
        with np.errstate(invalid="ignore", over="ignore"):
            trial_cost = np.fmin(np.median(np.abs(self.trial_columns * weights).sum(axis=1)), 1.0)
        return start_cost if start_cost > NEGLIGIBLE_COST * trial_cost else float(trial_cost) or 1.0

    @property
    def has_large_dynamics(self) -> bool:
        dynamics = self.simulator.motion.dynamics
        graph = dynamics and dynamics.callback.graph
        return bool(graph and len(graph.nodes) > MAX_NODES_FOR_CURVATURE)

    @cached_property
    def derivatives(self) -> StepDerivatives:
        """For DDP and Newton's method. Large dynamics get Gauss-Newton's approximation, as in iLQR."""
        return StepDerivatives(self.simulator, has_dynamics_hessian=not self.has_large_dynamics)

    @cached_property
    def control_hessian(self) -> Array:
        """Of the control cost, over θ."""
        term = self.simulator.control_term
        assert term and term.quadratic_form
        return build_block_diagonal(
            term.quadratic_form(self.simulator)[0], self.simulator.policy.n_parameters
        )
