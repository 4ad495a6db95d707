"""Five optimal-control tasks, each written once for any namespace `math` that has sin and cos."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fastpirl as fp

Values = tuple[Any, ...]
Function = Callable[[Any, Any, Any, Any], Values]
Functions = tuple[Function, Function, Function]  # dynamics, running features, terminal features


def build_pendulum_functions(math: Any) -> Functions:
    """Angle from hanging, and its rate; the control is a torque."""
    return (
        lambda t, x, u, args: (x[1], u[0] - 9.81 * math.sin(x[0])),
        lambda t, x, u, args: (1 + math.cos(x[0]), x[1] ** 2),
        lambda t, x, u, args: (1 + math.cos(x[0]), x[1] ** 2),
    )


def build_arm_functions(math: Any) -> Functions:
    """Shoulder and elbow angles, and their rates; two torques bring the hand to a point."""

    def dynamics(t: Any, x: Any, u: Any, args: Any) -> Values:
        s = math.sin(x[1])
        c = math.cos(x[1])
        m11 = 0.3 + 0.1 * c
        m12 = 0.05 + 0.05 * c
        m22 = 0.05
        b1 = u[0] + 0.05 * s * x[3] * (2 * x[2] + x[3]) - 0.05 * x[2]
        b2 = u[1] - 0.05 * s * x[2] ** 2 - 0.05 * x[3]
        det = m11 * m22 - m12 * m12
        return x[2], x[3], (m22 * b1 - m12 * b2) / det, (m11 * b2 - m12 * b1) / det

    def features(t: Any, x: Any, u: Any, args: Any) -> Values:
        error_x = 0.3 * math.cos(x[0]) + 0.33 * math.cos(x[0] + x[1]) + 0.1
        error_y = 0.3 * math.sin(x[0]) + 0.33 * math.sin(x[0] + x[1]) - 0.45
        return error_x**2 + error_y**2, x[2] ** 2 + x[3] ** 2

    return dynamics, features, features


def build_bicycle_functions(math: Any) -> Functions:
    """Position, heading and speed; acceleration and steering lead to the lane at y = 3.5."""

    def dynamics(t: Any, x: Any, u: Any, args: Any) -> Values:
        return (
            x[3] * math.cos(x[2]),
            x[3] * math.sin(x[2]),
            x[3] * math.sin(u[1]) / math.cos(u[1]) / 2.6,
            u[0],
        )

    def features(t: Any, x: Any, u: Any, args: Any) -> Values:
        return (x[1] - 3.5) ** 2, x[2] ** 2, (x[3] - 14) ** 2

    return dynamics, features, features


def build_cart_pole_functions(math: Any) -> Functions:
    """The cart's position, the pole's angle from hanging, and their rates; a force pushes."""

    def dynamics(t: Any, x: Any, u: Any, args: Any) -> Values:
        s = math.sin(x[1])
        c = math.cos(x[1])
        mass = 1 + 0.1 * s * s
        force = u[0] + 0.05 * s * x[3] ** 2
        return x[2], x[3], (force + 0.981 * s * c) / mass, -2 * (force * c + 10.791 * s) / mass

    def features(t: Any, x: Any, u: Any, args: Any) -> Values:
        return x[0] ** 2, 1 + math.cos(x[1]), x[2] ** 2 + x[3] ** 2

    return dynamics, features, features


def build_quadrotor_functions(math: Any) -> Functions:
    """Position, Euler angles, velocity and body rates; each rotor's thrust is above hovering."""

    def dynamics(t: Any, x: Any, u: Any, args: Any) -> Values:
        sr = math.sin(x[3])
        sp = math.sin(x[4])
        sy = math.sin(x[5])
        cr = math.cos(x[3])
        cp = math.cos(x[4])
        cy = math.cos(x[5])
        p = x[9]
        q = x[10]
        r = x[11]
        thrust = 9.81 + u[0] + u[1] + u[2] + u[3]
        yaw_rate = (q * sr + r * cr) / cp
        ax = thrust * (cr * sp * cy + sr * sy)
        ay = thrust * (cr * sp * sy - sr * cy)
        dp = 10 * (u[1] - u[3]) - 0.8 * q * r
        dq = 10 * (u[2] - u[0]) + 0.8 * p * r
        dr = u[0] - u[1] + u[2] - u[3]
        az = thrust * cr * cp - 9.81
        return (
            x[6],
            x[7],
            x[8],
            p + yaw_rate * sp,
            q * cr - r * sr,
            yaw_rate,
            ax,
            ay,
            az,
            dp,
            dq,
            dr,
        )

    def features(t: Any, x: Any, u: Any, args: Any) -> Values:
        position_error = (x[0] - 2) ** 2 + (x[1] - 1) ** 2 + (x[2] - 1.5) ** 2
        tilt = x[3] ** 2 + x[4] ** 2 + x[5] ** 2
        speed = x[6] ** 2 + x[7] ** 2 + x[8] ** 2
        return position_error, tilt, speed, x[9] ** 2 + x[10] ** 2 + x[11] ** 2

    return dynamics, features, features


class Task(NamedTuple):
    functions: Callable[[Any], Functions]
    start: list[float]
    weights: list[float]  # of the running features, then of the terminal ones
    R: list[float]
    limits: list[float]  # |u| ≤ limits
    duration: float
    state_bounds: Any = None
    # From a namespace `math`, a list of (function, lower, upper, is_terminal).
    constraints: Callable[[Any], list[tuple[Function, Any, Any, bool]]] = lambda math: []

    def problem(
        self, n_steps: int, n_basis: int | None = None, integrator: Any = "euler"
    ) -> fp.Problem:
        dynamics, running, terminal = self.functions(fp.math)
        grid: dict[str, Any] = {"duration": self.duration, "n_steps": n_steps, "n_basis": n_basis}
        bounds = (np.negative(self.limits), self.limits)
        system = fp.System(
            dynamics,
            self.start,
            n_controls=len(self.R),
            bounds=bounds,
            integrator=integrator,
            state_bounds=self.state_bounds,
            **grid,
        )
        constraints = [
            fp.Constraint(function, lower=lower, upper=upper, terminal=is_terminal)
            for function, lower, upper, is_terminal in self.constraints(fp.math)
        ]
        features = fp.Features(running, terminal=terminal)
        return fp.Problem(system, features, R=self.R, constraints=constraints)


TASKS = {
    "pendulum": Task(build_pendulum_functions, [0.1, 0], [5, 0.1, 10, 1], [0.02], [np.inf], 2),
    "arm": Task(
        build_arm_functions, [0.5, 1.2, 0, 0], [20, 0.05, 100, 1], [0.2, 0.2], [np.inf] * 2, 1
    ),
    "bicycle": Task(
        build_bicycle_functions, [0, 0, 0, 10], [1, 5, 0.5, 5, 20, 1], [0.1, 20], [2, 0.1], 4
    ),
    "cart-pole": Task(
        build_cart_pole_functions, [0, 0.1, 0, 0], [1, 10, 0.05, 5, 20, 1], [0.02], [10], 2
    ),
    "quadrotor": Task(
        build_quadrotor_functions, [0] * 12, [2, 1, 0.2, 0.1, 20, 5, 2, 1], [0.2] * 4, [2] * 4, 2.5
    ),
}
