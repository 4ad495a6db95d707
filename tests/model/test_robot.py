"""`Robot`, against closed forms and Pinocchio."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastpirl as fp
from fastpirl.compiler.derivatives import StepDerivatives

FINGERS = ["panda_finger_joint1", "panda_finger_joint2"]
# Each joint of the branched tree: its name, type and parent link. Its child link has its name with "_link".
TREE = [
    ("slide", "prismatic", "base"),
    ("turn", "continuous", "slide_link"),
    ("right", "revolute", "turn_link"),
    ("bracket", "fixed", "turn_link"),
    ("left", "revolute", "bracket_link"),
    ("extend", "prismatic", "left_link"),
    ("jammed", "revolute", "extend_link"),
    ("wrist", "revolute", "jammed_link"),
    ("antenna", "revolute", "base"),
]


def write_branched_tree(path):
    """With random placements, axes and inertias."""
    rng = np.random.default_rng(0)

    def format_vector():
        return " ".join(map(str, rng.uniform(-0.6, 0.6, 3)))

    parts = ['<robot name="tree"><link name="base"/>']
    for name, kind, parent in TREE:
        axis = rng.normal(size=3)
        parts.append(
            f'<link name="{name}_link"><inertial><origin xyz="{format_vector()}" rpy="{format_vector()}"/>'
            f'<mass value="{rng.uniform(0.5, 2)}"/>'
            '<inertia ixx="0.03" ixy="0.004" ixz="-0.002" iyy="0.02" iyz="0.001" izz="0.04"/>'
            "</inertial></link>"
            f'<joint name="{name}" type="{kind}"><parent link="{parent}"/><child link="{name}_link"/>'
            f'<origin xyz="{format_vector()}" rpy="{format_vector()}"/>'
            f'<axis xyz="{" ".join(map(str, axis / np.linalg.norm(axis)))}"/>'
            '<limit lower="-1" upper="2" effort="30" velocity="4"/></joint>'
        )
    path.write_text("".join([*parts, "</robot>"]))
    return path


@pytest.fixture(params=["tree", "ur5", "panda"])
def robot_pair(request, tmp_path):
    """Our robot, Pinocchio's model of it, and a frame."""
    pinocchio = pytest.importorskip("pinocchio")
    if request.param == "tree":
        path = write_branched_tree(tmp_path / "tree.urdf")
    else:
        path = request.getfixturevalue("real_data") / f"robots/{request.param}.urdf"
    locked, frame = {
        "tree": (["jammed"], "wrist_link"),
        "ur5": ([], "tool0"),
        "panda": (FINGERS, "panda_hand"),
    }[request.param]
    # Pinocchio gives a continuous joint a cosine and a sine in place of an angle.
    model = pinocchio.buildModelFromXML(path.read_text().replace('"continuous"', '"revolute"'))
    model = pinocchio.buildReducedModel(
        model, [model.getJointId(name) for name in locked], pinocchio.neutral(model)
    )
    return fp.Robot.from_urdf(path, locked_joints=locked), model, frame


def test_kinematics_and_dynamics_match_pinocchio(robot_pair):
    import pinocchio

    robot, model, frame = robot_pair
    data = model.createData()
    assert robot.joint_names == tuple(model.names)[1:]
    assert_array_equal(robot.effort_limits, model.effortLimit)
    assert_array_equal(robot.velocity_limits, model.velocityLimit)
    is_bounded = np.isfinite(robot.position_limits[0])
    expected_limits = np.array([model.lowerPositionLimit, model.upperPositionLimit])
    assert_array_equal(robot.position_limits[:, is_bounded], expected_limits[:, is_bounded])
    for q, v, u in np.random.default_rng(1).normal(size=(10, 3, model.nv)):
        assert_allclose(
            robot.compute_acceleration(q, v, u),
            pinocchio.aba(model, data, q, v, u),
            rtol=0,
            atol=1e-9,
        )
        assert_allclose(
            robot.compute_torque(q, v, u), pinocchio.rnea(model, data, q, v, u), rtol=0, atol=1e-9
        )
        pinocchio.framesForwardKinematics(model, data, q)
        pose = data.oMf[model.getFrameId(frame)]
        assert_allclose(robot.compute_position(q, frame), pose.translation, rtol=0, atol=1e-9)
        assert_allclose(robot.compute_rotation(q, frame), pose.rotation, rtol=0, atol=1e-9)


def test_compiled_values_and_derivatives_match_pinocchio(robot_pair):
    import pinocchio

    robot, model, frame = robot_pair
    data = model.createData()
    n = model.nv

    def compute_rates(t, x, u, args):
        return np.concatenate([x[n:], robot.compute_acceleration(x[:n], x[n:], u)])

    system = fp.System(
        compute_rates, np.zeros(2 * n), n_controls=n, n_steps=10, integrator="discrete"
    )
    features = fp.Features(lambda t, x, u, args: robot.compute_position(x[:n], frame))
    points = np.random.default_rng(2).normal(size=(10, 3 * n))
    steps = StepDerivatives(fp.Problem(system, features).simulator, order=1).linearize(
        points, np.ones(3 * n)
    )
    for point, values, jacobian in zip(points, steps.values, steps.jacobians, strict=True):
        q, v, u = point.reshape(3, n)
        assert_allclose(values[n : 2 * n], pinocchio.aba(model, data, q, v, u), rtol=0, atol=1e-9)
        expected = np.hstack(pinocchio.computeABADerivatives(model, data, q, v, u))
        assert_allclose(jacobian[n : 2 * n], expected, rtol=0, atol=1e-9)
        expected = pinocchio.computeFrameJacobian(
            model, data, q, model.getFrameId(frame), pinocchio.LOCAL_WORLD_ALIGNED
        )
        assert_allclose(
            jacobian[2 * n : 2 * n + 3, :n] / system.time_step, expected[:3], rtol=0, atol=1e-9
        )


def test_single_rod_matches_the_pendulum_equation(examples):
    robot = fp.Robot.from_urdf(examples / "arm.urdf", locked_joints=["waist", "shoulder"])
    inertia = 1 * 0.3**2 / 3
    expected = (2 - 1 * 9.81 * 0.15 * math.cos(0.4)) / inertia
    assert robot.compute_acceleration([0.4], [3.0], [2.0])[0] == pytest.approx(expected)
    assert_allclose(robot.compute_position([math.pi / 2], "tool"), [0.4, 0, 0.6], atol=1e-15)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('type="continuous"', 'type="floating"', "joint 'waist' is a floating joint"),
        ('type="continuous"', 'type="planar"', "joint 'waist' is a planar joint"),
        ('<axis xyz="0 0 1"/>', '<mimic joint="elbow"/>', "joint 'waist' is a mimic joint"),
        ('<link name="tool"/>', '<xacro:include filename="tool.xacro"/>', "xacro"),
        ('value="1.5"', 'value="${mass}"', "xacro"),
        ('value="1.5"', 'value="1,5"', "the mass of link 'upper_arm' must be 1 number"),
        ('value="1.5"', 'value="-1.5"', "negative mass"),
        ('xyz="0.4 0 0"', 'xyz="0.4 0"', "'xyz' of joint 'elbow' must be 3 number"),
        ('<axis xyz="0 0 1"/>', '<axis xyz="0 0 0"/>', "axis of joint 'waist' is zero"),
        ('<child link="tool"/>', '<child link="hand"/>', "'hand', which is not a link"),
        ('<child link="tool"/>', '<child link="column"/>', "one tree with no loop"),
        ('name="elbow"', 'name="waist"', "two joints are named 'waist'"),
        ("</robot>", "", "not valid XML"),
    ],
)
def test_unsupported_or_invalid_urdf_is_refused_by_name(examples, tmp_path, old, new, message):
    (tmp_path / "arm.urdf").write_text((examples / "arm.urdf").read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        fp.Robot.from_urdf(tmp_path / "arm.urdf")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_urdf_saved_on_windows_gives_the_same_robot(examples, tmp_path, encoding):
    (tmp_path / "arm.urdf").write_text(
        (examples / "arm.urdf").read_text(), encoding, newline="\r\n"
    )
    assert (
        fp.Robot.from_urdf(tmp_path / "arm.urdf").tree
        == fp.Robot.from_urdf(examples / "arm.urdf").tree
    )


def test_invalid_arguments_are_named(examples):
    robot = fp.Robot.from_urdf(examples / "arm.urdf")
    with pytest.raises(ValueError, match="locked_joints has 'wrist'"):
        fp.Robot.from_urdf(examples / "arm.urdf", locked_joints=["wrist"])
    with pytest.raises(ValueError, match=r"frame must be .*tool.*got 'hand'"):
        robot.compute_position([0, 0, 0], "hand")
    with pytest.raises(ValueError, match="v must have one entry for each of 3 joints"):
        robot.compute_torque([0, 0, 0], [0, 0], [0, 0, 0])


def test_robots_from_different_files_do_not_share_code(examples, tmp_path):
    (tmp_path / "long.urdf").write_text(
        (examples / "arm.urdf").read_text().replace("0.3 0 0", "0.5 0 0")
    )

    def compute_reach(path):
        robot = fp.Robot.from_urdf(path)
        system = fp.System(
            lambda t, x, u, args: robot.compute_position(u, "tool"),
            np.zeros(3),
            n_controls=3,
            n_steps=1,
            integrator="discrete",
        )
        return fp.Problem(system).path(np.zeros(3))[1, 0]

    assert [
        compute_reach(examples / "arm.urdf"),
        compute_reach(tmp_path / "long.urdf"),
    ] == pytest.approx([0.7, 0.9])
