"""The gradient of each column by θ, from the steps' Jacobians and one adjoint pass."""

import numpy as np

from ..core.arrays import Array
from ..kernels.derivative_program import FINITE_DIFFERENCE_STEP
from .derivatives import StepDerivatives
from .simulator import Simulator
from .step_structure import StepStructure


def compute_column_gradients(
    simulator: Simulator, structure: StepStructure, thetas: Array
) -> Array:
    """(K, P, columns) for `thetas` (K, P), in a problem whose costs are all sums over steps."""
    policy = simulator.policy
    n = len(simulator.motion.state_rows)
    derivatives = StepDerivatives(simulator, order=1)
    points = simulator.compute_traces(thetas, 1)[:, :-1, simulator.step_model.rows]
    steps = FINITE_DIFFERENCE_STEP * np.fmax(np.ptp(points, axis=1), structure.min_ranges)
    jacobians = np.array(
        [derivatives.linearize(*pair).jacobians for pair in zip(points, steps, strict=True)]
    )
    costates = np.zeros((len(thetas), simulator.model.n_columns, n))
    by_control = np.empty(
        (len(thetas), policy.n_channels, policy.n_total, simulator.model.n_columns)
    )
    with np.errstate(invalid="ignore", over="ignore"):
        for t in reversed(range(policy.n_total)):
            by_point = jacobians[:, t, n:] + costates @ jacobians[:, t, :n]
            costates = by_point[..., :n]
            by_control[:, :, t] = by_point[..., n:].mT
        outputs = thetas.reshape(len(thetas), policy.n_channels, -1) @ policy.basis.T
        lower, upper = np.array(policy.control_bounds)[..., None]
        by_control[(outputs < lower) | (outputs > upper)] = 0  # A clipped control does not move.
        gradients = (policy.basis.T @ by_control).reshape(*thetas.shape, -1)
    if structure.initial_state_jacobian is not None:
        gradients += (costates @ structure.initial_state_jacobian).mT
    if simulator.control_term is not None:
        gradients[..., simulator.control_term.columns[0]] += thetas @ structure.control_hessian
    return np.asarray(gradients)
