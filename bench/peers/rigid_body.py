"""The arms in MuJoCo, Pinocchio and Crocoddyl."""

from xml.etree import ElementTree

import numpy as np
from panda import DT, LOCKED_JOINTS, N_STEPS, START, get_urdf_path
from robot_tasks import REACHES, WEIGHTS, R
from support import get_dataset_directory


def build_mujoco_rollout(torques):
    """A job that returns the states (K, N_STEPS, 14) under `torques` (K, N_STEPS, 7), with no constraints."""
    import mujoco
    import mujoco.rollout

    root = ElementTree.parse(get_urdf_path()).getroot()
    for element in root:
        for tag in ("visual", "collision", "dynamics", "mimic"):
            for child in element.findall(tag):
                element.remove(child)
        if element.get("name") in LOCKED_JOINTS:
            element.set("type", "fixed")
    model = mujoco.MjModel.from_xml_string(ElementTree.tostring(root, "unicode"))
    model.opt.timestep = DT
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
    data = mujoco.MjData(model)
    spec = mujoco.mjtState.mjSTATE_QFRC_APPLIED.value
    initial_state = np.r_[0, START]
    return lambda: mujoco.rollout.rollout(model, data, initial_state, torques, control_spec=spec)[
        0
    ][..., 1:]


def load_pinocchio_model(reach=REACHES["Panda"]):
    import pinocchio

    model = pinocchio.buildModelFromUrdf(str(get_dataset_directory("robots") / reach.urdf_name))
    locked = [model.getJointId(name) for name in reach.locked_joints]
    return pinocchio.buildReducedModel(model, locked, pinocchio.neutral(model))


def build_crocoddyl_solve(reach=REACHES["Panda"], angles=START[:7]):
    """A job that solves a reach by FDDP, from a constant state, and returns its cost."""
    import crocoddyl

    model = load_pinocchio_model(reach)
    state = crocoddyl.StateMultibody(model)
    start = np.r_[angles, np.zeros(model.nv)]

    def build_action(weights, dt):
        costs = crocoddyl.CostModelSum(state)
        tool = crocoddyl.ResidualModelFrameTranslation(
            state, model.getFrameId(reach.tool_frame), np.array(reach.target)
        )
        costs.addCost("tool", crocoddyl.CostModelResidual(state, tool), weights[0])
        activation = crocoddyl.ActivationModelWeightedQuad(np.repeat(weights[1:], model.nv))
        posture = crocoddyl.ResidualModelState(state, start)
        costs.addCost("state", crocoddyl.CostModelResidual(state, activation, posture), 1.0)
        if dt:
            control = crocoddyl.ResidualModelControl(state)
            costs.addCost("control", crocoddyl.CostModelResidual(state, control), R)
        actuation = crocoddyl.ActuationModelFull(state)
        dynamics = crocoddyl.DifferentialActionModelFreeFwdDynamics(state, actuation, costs)
        return crocoddyl.IntegratedActionModelEuler(dynamics, dt)

    running = [build_action(WEIGHTS[:3], DT)] * N_STEPS
    shooting = crocoddyl.ShootingProblem(start, running, build_action(WEIGHTS[3:], 0.0))
    shooting.nthreads = 1
    solver = crocoddyl.SolverFDDP(shooting)

    def solve():
        solver.solve([start] * (N_STEPS + 1), [np.zeros(model.nv)] * N_STEPS, 500, False, 1e-9)
        return solver.cost

    return solve
