"""The Franka Panda with its fingers locked: semi-implicit Euler steps, written in three ways."""

from functools import cache

import numpy as np
from support import get_dataset_directory

import fastpirl as fp

LOCKED_JOINTS = ["panda_finger_joint1", "panda_finger_joint2"]
START = np.array([0, -0.785, 0, -2.356, 0, 1.571, 0.785, *[0] * 7])
TARGET = np.array([0.45, 0.35, 0.3])
N_STEPS = 100
DT = 0.01


def get_urdf_path():
    return get_dataset_directory("robots") / "panda.urdf"


@cache
def load_robot():
    return fp.Robot.from_urdf(get_urdf_path(), locked_joints=LOCKED_JOINTS)


def build_step(compute_acceleration):
    def take_step(t, x, u, args):
        v = np.array(x[7:]) + DT * compute_acceleration(x[:7], x[7:], u)
        return np.concatenate([np.array(x[:7]) + DT * v, v])

    return take_step


def build_problem(take_step, features=()):
    system = fp.System(
        take_step,
        START,
        n_controls=7,
        duration=N_STEPS * DT,
        n_steps=N_STEPS,
        integrator="discrete",
    )
    return fp.Problem(system, features, R=1e-3)


def build_skew_matrix(v):
    return np.array([[0, -v[2], v[1]], [v[2], 0, -v[0]], [-v[1], v[0], 0]])


def build_array_dynamics():
    """The textbook algorithms on 6 × 6 spatial matrices, with loops, arrays and `np.linalg.solve`."""
    placements = []
    inertias = []
    for body in load_robot().tree.bodies:
        to_child = np.array(body.placement.rotation).T
        shift = build_skew_matrix(body.placement.translation)
        placements.append(np.block([[to_child, np.zeros((3, 3))], [-to_child @ shift, to_child]]))
        mass, first_moment, rotational = body.inertia
        coupling = build_skew_matrix(first_moment)
        inertias.append(
            np.block([[np.array(rotational), coupling], [coupling.T, mass * np.eye(3)]])
        )
    axis = np.eye(6)[2]

    def compute_acceleration(q, v, torque):
        transforms = []
        forces = []
        velocity = np.zeros(6)
        acceleration = 9.81 * np.eye(6)[5]
        for i in range(7):
            sine = np.sin(q[i])
            cosine = np.cos(q[i])
            rotation = np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])
            transforms.append(np.kron(np.eye(2), rotation) @ placements[i])
            velocity = transforms[i] @ velocity + axis * v[i]
            cross = np.kron(np.eye(2), build_skew_matrix(velocity[:3]))
            cross[3:, :3] = build_skew_matrix(velocity[3:])
            acceleration = transforms[i] @ acceleration + cross @ axis * v[i]
            forces.append(inertias[i] @ acceleration - cross.T @ (inertias[i] @ velocity))
        mass_matrix = np.zeros((7, 7))
        composite = np.zeros((6, 6))
        for i in reversed(range(7)):
            composite = composite + inertias[i]
            column = composite @ axis
            for j in reversed(range(i + 1)):
                mass_matrix[i, j] = mass_matrix[j, i] = column[2]
                column = transforms[j].T @ column
            composite = transforms[i].T @ composite @ transforms[i]
            if i:
                forces[i - 1] = forces[i - 1] + transforms[i].T @ forces[i]
        return np.linalg.solve(mass_matrix, np.array(torque) - np.array(forces)[:, 2])

    return compute_acceleration


def generate_straight_line_code(problem):
    """The problem's dynamics as a function of scalar assignments, as a code generator would write it."""
    templates = {
        "add": "v{} + v{}", "sub": "v{} - v{}", "mul": "v{} * v{}", "div": "v{} / v{}", "neg": "-v{}",
        "abs": "abs(v{})", "lt": "v{} < v{}", "sin": "np.sin(v{})", "cos": "np.cos(v{})",
        "select": "np.where(v{}, v{}, v{})", "point": "z[{}]", "constant": "float.fromhex('{}')",
    }  # fmt: skip
    graph = problem.simulator.motion.dynamics.callback.graph
    lines = ["def take_step(t, x, u, args):", "z = x + u"]
    lines += [
        f"v{i} = {templates[name].format(*rest)}" for i, (name, *rest) in enumerate(graph.nodes)
    ]
    lines.append(f"return {', '.join(f'v{i}' for i in graph.outputs)}")
    namespace = {"np": np, "__name__": __name__}
    exec("\n    ".join(lines), namespace)
    return namespace["take_step"]
