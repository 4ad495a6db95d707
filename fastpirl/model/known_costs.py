"""The control, terminal and via-point costs of eq. 2 and eq. 6."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from ..compiler.builder import ModelBuilder
from ..core import validation
from ..core.arrays import Array
from .policies.policy import Policy

CONTROL_COSTS = ("projected", "parameters", "acceleration", None)
# (time, point, weight)
ViaPoint = tuple[float, Array, float]


def validate_control_metric(policy: Policy, control_cost: str | None, R: ArrayLike) -> Array:
    """R as a matrix: over a DMP's basis functions, or over a system's controls."""
    size = policy.get_metric_size(control_cost)
    R = validation.validate_array("R", R)
    R = validation.validate_array(
        "R", np.diag(validation.validate_broadcast("R", R, size)) if R.ndim < 2 else R, size, size
    )
    validation.validate_and_factorize_spd("R", R)
    if control_cost == "acceleration" and (R[0, 0] * np.eye(size) != R).any():
        raise ValueError(f"with control_cost='acceleration', R must be a scalar, not {R.tolist()}")
    return R


def validate_terminal_cost(policy: Policy, terminal_cost: ArrayLike | None) -> Array:
    """(C₁, C₂), on the squared distance from the goal and the squared final speed."""
    terminal_cost = policy.default_terminal_cost if terminal_cost is None else terminal_cost
    gains = validation.validate_array("terminal_cost", terminal_cost)
    gains = validation.validate_array("terminal_cost", [gains, 0] if gains.ndim == 0 else gains, 2)
    if (gains < 0).any():
        raise ValueError(f"terminal_cost must not be negative, but is {gains.tolist()}")
    if gains.any() and policy.goal is None:
        raise ValueError(
            "a System has no goal; write its terminal cost with Features(terminal=...)"
        )
    return gains


def validate_via_points(policy: Policy, via_points: object) -> tuple[ViaPoint, ...]:
    validated = []
    rows = () if via_points is None else via_points
    for index, via_point in enumerate(
        validation.validate_type("via_points", rows, list | tuple, "a list")
    ):
        name = f"via_points[{index}]"
        if not isinstance(via_point, list | tuple) or len(via_point) != 3:
            raise ValueError(f"{name} must be (time, point, weight), not {via_point!r}")
        time = validation.validate_positive(f"{name}'s time", via_point[0])
        if time > policy.duration * (1 + 1e-12):
            raise ValueError(f"{name} is at time {time}, after the duration {policy.duration}")
        point = validation.validate_array(f"{name}'s point", via_point[1], "D")
        validated.append(
            (time, point, validation.validate_positive(f"{name}'s weight", via_point[2]))
        )
    return tuple(validated)


def add_terminal_cost(builder: ModelBuilder, column: int, gains: Array) -> None:
    policy = builder.policy
    steps = range(policy.n_steps, policy.n_total + 1)
    for order in np.flatnonzero(gains).tolist():
        goal = cast(Array, policy.goal)  # `validate_terminal_cost` rejects gains without a goal
        target = 0 * goal if order else goal - builder.origin
        builder.add_squared_error(column, order, steps, gains[order] / len(steps), target)


def add_via_point_costs(builder: ModelBuilder, column: int, via_points: Sequence[ViaPoint]) -> None:
    for time, point, weight in via_points:
        step = round(time / builder.policy.time_step)
        target = builder.to_kernel_frame("the via-points", point)
        builder.add_squared_error(column, 0, range(step, step + 1), weight, target)
