"""Lane changes of a car with saturating tyres, optimal for known weights and measured with sensor noise."""

from typing import Any

import casadi as ca
import numpy as np

WEIGHTS = np.array([1, 0.5, 2])
R = np.array([0.1, 20])
N_STEPS = 40
DT = 0.05  # Euler steps
NOISE = np.array([0.02, 0.02, 0.005, 0.05, 0.05, 0.01])


def define_car(m: Any) -> tuple[Any, Any]:
    """Dynamics and features over a namespace with sin, cos, tanh and atan2.

    The state is position, heading, forward and lateral speed, and yaw rate; the controls are
    acceleration and steering. The features' args are the target lane and speed.
    """

    def dynamics(t: Any, x: Any, u: Any, args: Any) -> tuple[Any, ...]:
        forward = x[3]
        lateral = x[4]
        yaw = x[5]
        front = 7000 * m.tanh(8 * (u[1] - m.atan2(lateral + 1.2 * yaw, forward)))
        rear = 7000 * m.tanh(-8 * m.atan2(lateral - 1.4 * yaw, forward))
        s = m.sin(x[2])
        c = m.cos(x[2])
        front_lateral = front * m.cos(u[1])
        return (
            forward * c - lateral * s,
            forward * s + lateral * c,
            yaw,
            u[0] - front * m.sin(u[1]) / 1500 + lateral * yaw,
            (rear + front_lateral) / 1500 - forward * yaw,
            (1.2 * front_lateral - 1.4 * rear) / 2500,
        )

    def features(t: Any, x: Any, u: Any, args: Any) -> tuple[Any, ...]:
        return (x[1] - args[0]) ** 2, (x[3] - args[1]) ** 2, x[5] ** 2

    return dynamics, features


def generate_lane_changes(seed: int, count: int = 12, noise: float = 1.0) -> list[tuple[Any, Any]]:
    """Each demo's observed states (N_STEPS + 1, 6) and its args. `noise` multiplies NOISE."""
    dynamics, features = define_car(ca)
    start = ca.SX.sym("start", 6)
    args = ca.SX.sym("args", 2)
    controls = ca.SX.sym("u", 2, N_STEPS)
    states = [start]
    cost = 0
    for u in ca.horzsplit(controls):
        arguments = (0, ca.vertsplit(states[-1]), ca.vertsplit(u), ca.vertsplit(args))
        cost += DT * (ca.dot(WEIGHTS, ca.vertcat(*features(*arguments))) + ca.dot(R, u * u) / 2)
        states.append(states[-1] + DT * ca.vertcat(*dynamics(*arguments)))
    solver_options = {
        "print_time": False,
        "error_on_fail": True,
        "ipopt": {"print_level": 0, "sb": "yes", "tol": 1e-10},
    }
    solver = ca.nlpsol(
        "best",
        "ipopt",
        {"x": ca.vec(controls), "p": ca.vertcat(start, args), "f": cost},
        solver_options,
    )
    path = ca.Function("path", [start, ca.vec(controls)], [ca.horzcat(*states).T])

    rng = np.random.default_rng(seed)
    demos = []
    for _ in range(count):
        lane, heading, speed, target_speed = rng.uniform([-1, -0.05, 10, 10], [1, 0.05, 14, 14])
        initial_state = np.r_[0, lane, heading, speed, rng.normal(0, [0.1, 0.05])]
        target = np.r_[lane + rng.choice([-1, 1]) * rng.uniform(1, 3.5), target_speed]
        exact = path(initial_state, solver(x0=0, p=np.r_[initial_state, target])["x"]).full()
        demos.append((exact + noise * NOISE * rng.normal(size=exact.shape), target))
    return demos
