"""Inverse optimal control problems with known weights, whose demos fastpirl did not generate.

`load_pdp` gives the demos published with Pontryagin Differentiable Programming (Jin, Wang, Yang and Mou
2020). `solve_reaches` gives a two-link human arm's reaches
by IPOPT, with or without constraints. Both use Euler steps.
"""

import math
from pathlib import Path
from typing import Any

import casadi as ca
import numpy as np
import pandas as pd

import fastpirl as fp

PDP_DT, PDP_GRAVITY = 0.1, 10.0


def compute_pendulum_rates(t, x, u, args):
    length, mass, damping = args
    torque = u[0] - mass * PDP_GRAVITY * length * math.sin(x[0]) - damping * x[1]
    return x[1], 3 * torque / (mass * length**2)


def compute_cart_pole_rates(t, x, u, args):
    cart_mass, pole_mass, length = args
    sine, cosine = math.sin(x[1]), math.cos(x[1])
    force = u[0] + pole_mass * sine * (length * x[3] ** 2 + PDP_GRAVITY * cosine)
    acceleration = force / (cart_mass + pole_mass * sine**2)
    return x[2], x[3], acceleration, -(acceleration * cosine + PDP_GRAVITY * sine) / length


def compute_arm_rates(t, x, u, args):
    """Two uniform rods of unit length in a horizontal plane; args are their masses."""
    coupling = args[1] / 2 * math.sin(x[1])
    m22 = args[1] / 3
    m12 = m22 + args[1] / 2 * math.cos(x[1])
    m11 = args[0] / 3 + args[1] + 2 * m12 - m22
    b1, b2 = u[0] + coupling * x[3] * (2 * x[2] + x[3]), u[1] - coupling * x[2] ** 2
    determinant = m11 * m22 - m12 * m12
    return x[2], x[3], (m22 * b1 - m12 * b2) / determinant, (m11 * b2 - m12 * b1) / determinant


# name: dynamics, their args, the goal state, the true weights, and the weight on ‖u‖² at each step
PDP_SYSTEMS = {
    "pendulum": (compute_pendulum_rates, [1, 1, 0.1], [math.pi, 0], [10, 1], 0.001),
    "cart_pole": (compute_cart_pole_rates, [0.5, 0.5, 1], [0, math.pi, 0, 0], [1, 6, 1, 1], 0.1),
    "arm": (compute_arm_rates, [1, 1], [math.pi / 2, 0, 0, 0], [1, 1, 0.5, 0.5], 0.01),
}


def read_pdp_demos(directory: Path, name: str) -> list[fp.Demo]:
    table = pd.read_csv(directory / f"{name}.csv")
    return [
        fp.Demo(
            rows.filter(like="x").to_numpy(),
            rows.t.to_numpy(),
            controls=rows.filter(like="u").to_numpy()[:-1],
        )
        for _, rows in table.groupby("demo")
    ]


def load_pdp(directory: Path, name: str) -> tuple[fp.Problem, list[fp.Demo], np.ndarray]:
    """The cost is Σ w·(x − goal)² over all states, the last included, plus the control cost."""
    dynamics, args, goal, weights, control_weight = PDP_SYSTEMS[name]
    demos = read_pdp_demos(directory, name)
    n_steps, n_states, goal = len(demos[0].controls), len(goal), tuple(map(float, goal))

    def compute_errors(t, x, u, args):
        return (np.array(x) - goal) ** 2

    def compute_error_rates(t, x, u, args):
        return compute_errors(t, x, u, args) / PDP_DT

    grid = {"n_steps": n_steps, "duration": n_steps * PDP_DT, "integrator": "euler"}
    system = fp.System(
        dynamics, demos[0].positions[0], n_controls=demos[0].controls.shape[1], args=args, **grid
    )
    features = fp.Features(
        compute_error_rates, terminal=compute_errors, names=2 * [f"x{i}" for i in range(n_states)]
    )
    return (
        fp.Problem(system, features, R=2 * control_weight / PDP_DT),
        demos,
        np.array(weights, float),
    )


REACH_STEPS, REACH_DT, REACH_R = 30, 0.02, 0.2
REACH_WEIGHTS = np.array([0.1, 2, 20, 200, 0.5])  # three running features, then two terminal ones
REACH_START = np.array([math.pi / 4, math.pi / 2, 0, 0])
_DIRECTIONS = np.arange(8) * math.pi / 4
REACH_TARGETS = np.array([-0.0212, 0.4455]) + 0.15 * np.c_[np.cos(_DIRECTIONS), np.sin(_DIRECTIONS)]


def build_reach_functions(m: Any) -> tuple[Any, Any, Any, Any]:
    """Dynamics, running features, terminal features and the hand's offset from the target in args."""

    def compute_rates(t, x, u, args):
        coupling = 0.0528 * m.sin(x[1])
        m11, m12, m22 = 0.169 + 0.1056 * m.cos(x[1]), 0.045 + 0.0528 * m.cos(x[1]), 0.045
        b1 = u[0] + coupling * x[3] * (2 * x[2] + x[3]) - 0.05 * x[2] - 0.025 * x[3]
        b2 = u[1] - coupling * x[2] ** 2 - 0.025 * x[2] - 0.05 * x[3]
        determinant = m11 * m22 - m12 * m12
        return x[2], x[3], (m22 * b1 - m12 * b2) / determinant, (m11 * b2 - m12 * b1) / determinant

    def compute_hand_offset(t, x, u, args):
        across = 0.3 * m.cos(x[0]) + 0.33 * m.cos(x[0] + x[1])
        return across - args[0], 0.3 * m.sin(x[0]) + 0.33 * m.sin(x[0] + x[1]) - args[1]

    def compute_terminal_features(t, x, u, args):
        across, along = compute_hand_offset(t, x, u, args)
        return across**2 + along**2, x[2] ** 2 + x[3] ** 2

    def compute_running_features(t, x, u, args):
        distance, joint_speed = compute_terminal_features(t, x, u, args)
        upper, lower = 0.3 * x[2], 0.33 * (x[2] + x[3])
        return joint_speed, upper**2 + lower**2 + 2 * upper * lower * m.cos(x[1]), distance

    return compute_rates, compute_running_features, compute_terminal_features, compute_hand_offset


def solve_reaches(
    targets: Any, max_joint_speed: float = np.inf, is_end_fixed: bool = False
) -> list[Any]:
    """(states, controls, cost) for each target. A fixed end replaces the terminal features."""
    dynamics, running, terminal, offset = build_reach_functions(ca)
    opti = ca.Opti()
    states, controls, target = (
        opti.variable(4, REACH_STEPS + 1),
        opti.variable(2, REACH_STEPS),
        opti.parameter(2),
    )
    cost, last = 0, (0, states[:, -1], controls[:, -1], target)
    opti.subject_to(states[:, 0] == REACH_START)
    for k in range(REACH_STEPS):
        point = 0, states[:, k], controls[:, k], target
        opti.subject_to(states[:, k + 1] == states[:, k] + REACH_DT * ca.vertcat(*dynamics(*point)))
        rate = ca.dot(REACH_WEIGHTS[:3], ca.vertcat(*running(*point))) + REACH_R / 2 * ca.sumsqr(
            point[2]
        )
        cost += REACH_DT * rate
    if is_end_fixed:
        opti.subject_to(ca.vertcat(*offset(*last), states[2:, -1]) == 0)
    else:
        cost += ca.dot(REACH_WEIGHTS[3:], ca.vertcat(*terminal(*last)))
    if np.isfinite(max_joint_speed):
        opti.subject_to(opti.bounded(-max_joint_speed, ca.vec(states[2:, 1:]), max_joint_speed))
    opti.minimize(cost)
    opti.set_initial(states, np.tile(REACH_START[:, None], REACH_STEPS + 1))
    opti.solver(
        "ipopt",
        {"print_time": False, "expand": True},
        {"print_level": 0, "sb": "yes", "tol": 1e-11},
    )
    results = []
    for value in targets:
        opti.set_value(target, value)
        solution = opti.solve()
        results.append((solution.value(states).T, solution.value(controls).T, solution.value(cost)))
    return results
