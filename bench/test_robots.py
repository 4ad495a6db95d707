"""The Panda on one thread: rollouts, the Jacobian of a step, and the time to compile."""

import time

import numpy as np
import panda
import pytest
from numpy.testing import assert_allclose
from support import compare_with

import fastpirl as fp

N_ROLLOUTS = 256


def build_robot_problem(features=()):
    return panda.build_problem(panda.build_step(panda.load_robot().compute_acceleration), features)


def draw_torques():
    """(K, steps, 7), around the torques that hold the start against gravity."""
    holding = panda.load_robot().compute_torque(panda.START[:7], np.zeros(7), np.zeros(7))
    return holding + np.random.default_rng(0).normal(0, 0.1, (N_ROLLOUTS, panda.N_STEPS, 7))


@compare_with("mujoco")
def test_rollouts(measure, implementation):
    problem = build_robot_problem()
    torques = draw_torques()
    thetas = torques.mT.reshape(N_ROLLOUTS, -1)
    group = "Panda rollouts", f"{N_ROLLOUTS} × {panda.N_STEPS} steps"
    if implementation == "fastpirl":
        measure(lambda: problem.path(thetas), *group)
    else:
        from peers.rigid_body import build_mujoco_rollout

        states = measure(build_mujoco_rollout(torques), *group)
        assert_allclose(states, problem.path(thetas)[:, 1:], atol=1e-3)


@compare_with("generated")
def test_loops_and_arrays(measure, implementation):
    """Both sides are fastpirl: the model as written, and the same model as straight-line code."""
    problem = panda.build_problem(panda.build_step(panda.build_array_dynamics()))
    if implementation == "generated":
        problem = panda.build_problem(panda.generate_straight_line_code(problem))
    thetas = draw_torques().mT.reshape(N_ROLLOUTS, -1)
    paths = measure(
        lambda: problem.path(thetas), "Panda with loops and arrays", f"{N_ROLLOUTS} rollouts"
    )
    assert_allclose(paths, build_robot_problem().path(thetas), atol=1e-8)


@compare_with("pinocchio")
def test_step_jacobians(measure, implementation):
    points = np.random.default_rng(0).normal(size=(panda.N_STEPS, 21))
    group = "Panda step Jacobians", f"{panda.N_STEPS} steps"
    if implementation == "fastpirl":
        from fastpirl.compiler.derivatives import StepDerivatives

        derivatives = StepDerivatives(build_robot_problem().simulator, order=1)
        measure(lambda: derivatives.linearize(points, np.ones(21)), *group)
    else:
        import pinocchio
        from peers.rigid_body import load_pinocchio_model

        model = load_pinocchio_model()
        data = model.createData()
        inputs = [tuple(point.reshape(3, 7)) for point in points]
        measure(
            lambda: [pinocchio.computeABADerivatives(model, data, *row) for row in inputs], *group
        )


def time_compilation(is_cached):
    """Seconds from the URDF file to the model, its features and their derivatives, in a new process."""
    from fastpirl.backend import caching

    def compute_errors(t, x, u, args):
        miss = robot.compute_position(x[:7], "panda_hand") - panda.TARGET
        offset = np.array(x) - panda.START
        return miss @ miss, offset[:7] @ offset[:7], offset[7:] @ offset[7:]

    for entry in () if is_cached else caching.get_cache_directory().glob("graph-*"):
        entry.unlink()
    start_time = time.perf_counter()
    robot = panda.load_robot()
    problem = build_robot_problem(fp.Features(compute_errors, terminal=compute_errors))
    assert problem.step_structure.derivatives
    return time.perf_counter() - start_time


@compare_with("crocoddyl")
@pytest.mark.parametrize(("is_cached", "n_solves"), [(False, 60), (True, 12)])
def test_compilation(measure, run_in_subprocess, implementation, is_cached, n_solves):
    """The peer is no compiler: its solves are a unit of time that scales with the machine."""
    group = (
        f"Panda {'from the disk cache' if is_cached else 'traced and compiled'}",
        f"{n_solves} solves",
    )
    if implementation == "fastpirl":
        time_compilation(is_cached=True)  # Fills the cache, the kernels included.
        measure(
            lambda: run_in_subprocess(time_compilation, is_cached),
            *group,
            rounds=1,
            warmup=False,
            self_timed=True,
        )
    else:
        from peers.rigid_body import build_crocoddyl_solve

        measure(build_crocoddyl_solve(), *group, rounds=3, work_fraction=1 / n_solves)
