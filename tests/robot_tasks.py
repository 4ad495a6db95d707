"""Torque-controlled reaches of the UR5 and the Panda, whose URDF files are in the data directory.

The features are half the squared distance of the tool from the target, of the joints from the start, and
of their speeds from zero, along the path and at its end.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

import fastpirl as fp

DT = 0.01
R = 1e-3
WEIGHTS = [100.0, 0.1, 0.1, 1000.0, 0.1, 10.0]


class Reach(NamedTuple):
    urdf_name: str
    tool_frame: str
    initial_angles: tuple[float, ...]
    target: tuple[float, ...]
    locked_joints: tuple[str, ...] = ()

    def draw_initial_angles(self, seed):
        return self.initial_angles + np.random.default_rng(seed).uniform(
            -0.5, 0.5, len(self.initial_angles)
        )

    def build_problem(self, directory, angles, n_steps=100, is_discrete=True):
        """With semi-implicit Euler steps or else with the default integrator and the torque limits."""
        robot, take_step, compute_rates, compute_errors = build_functions(self, directory)
        system = fp.System(
            take_step if is_discrete else compute_rates,
            np.r_[angles, np.zeros(len(angles))],
            n_controls=len(angles),
            duration=n_steps * DT,
            n_steps=n_steps,
            integrator="discrete" if is_discrete else None,
            bounds=None if is_discrete else (-robot.effort_limits, robot.effort_limits),
        )
        features = fp.Features(compute_errors, terminal=compute_errors, args=angles)
        return fp.Problem(system, features, R=R)


@cache
def build_functions(reach, directory):
    robot = fp.Robot.from_urdf(directory / reach.urdf_name, locked_joints=reach.locked_joints)
    n = len(reach.initial_angles)

    def take_step(t, x, u, args):
        v = np.array(x[n:]) + DT * robot.compute_acceleration(x[:n], x[n:], u)
        return np.concatenate([np.array(x[:n]) + DT * v, v])

    def compute_rates(t, x, u, args):
        return np.concatenate([x[n:], robot.compute_acceleration(x[:n], x[n:], u)])

    def compute_errors(t, x, u, args):
        miss = robot.compute_position(x[:n], reach.tool_frame) - np.array(reach.target)
        offset = np.array(x[:n]) - np.array(args)
        v = np.array(x[n:])
        return miss @ miss / 2, offset @ offset / 2, v @ v / 2

    return robot, take_step, compute_rates, compute_errors


REACHES = {
    "UR5": Reach("ur5.urdf", "tool0", (0, -1, 1.2, -0.5, 0.8, 0), (0.3, 0.45, 0.55)),
    "Panda": Reach(
        "panda.urdf",
        "panda_hand",
        (0, -0.785, 0, -2.356, 0, 1.571, 0.785),
        (0.45, 0.35, 0.3),
        ("panda_finger_joint1", "panda_finger_joint2"),
    ),
}
