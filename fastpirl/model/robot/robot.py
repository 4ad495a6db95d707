"""A fixed-base robot, for use on numbers and inside users' dynamics and features."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...compiler.tracing.arrays import has_symbols, to_object_array, to_symbol_arrays
from ...core import validation
from ...core.arrays import Array
from ...io.files import PathLike, validate_input_path
from . import rigid_body
from .spatial import Pose, Vector
from .urdf import Tree, read_tree


def _to_array(values: Any) -> Array:
    return (
        to_symbol_arrays(to_object_array(values))
        if has_symbols(values)
        else np.array(values, float)
    )


@dataclass(frozen=True, eq=False)
class Robot:
    """A fixed-base tree of rigid bodies. Build one with `Robot.from_urdf`.

    The methods take and return SI units, with one entry for each of `joint_names`. They work on numbers, and
    inside dynamics and features, where they are traced and differentiated exactly. The model has no joint
    friction, damping or rotor inertia; subtract such terms from `torque`.

    Attributes
    ----------
    joint_names : tuple of n str
        The moving joints, in depth-first order.
    position_limits : (2, n)
        The lower and upper limits; infinite for a continuous joint.
    velocity_limits, effort_limits : (n,)
    gravity : (3,)

    Examples
    --------
    >>> import fastpirl as fp
    >>> robot = fp.Robot.from_urdf("data/arm.urdf")
    >>> robot.joint_names
    ('waist', 'shoulder', 'elbow')
    >>> robot.compute_position([0, 0, 0], "tool").round(3).tolist()
    [0.7, 0.0, 0.3]
    """

    tree: Tree = field(repr=False)
    gravity: Vector

    @classmethod
    def from_urdf(
        cls,
        path: PathLike,
        *,
        locked_joints: Iterable[str] = (),
        gravity: Sequence[float] = (0, 0, -9.81),
    ) -> Robot:
        """Read a URDF file with revolute, continuous, prismatic and fixed joints.

        Parameters
        ----------
        path : path
            Meshes are not read. A xacro file must be expanded first.
        locked_joints : list of str, optional
            Joints to hold at zero. Floating, planar and mimic joints must be among them.
        gravity : (3,), default (0, 0, -9.81)
            In the frame of the root link.

        Returns
        -------
        Robot
        """
        path = validate_input_path(path)
        locked = [locked_joints] if isinstance(locked_joints, str) else list(locked_joints)
        x, y, z = validation.validate_array("gravity", gravity, 3).tolist()
        try:
            return cls(read_tree(path, locked), (x, y, z))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @property
    def joint_names(self) -> tuple[str, ...]:
        """The moving joints, in depth-first order."""
        return self.tree.joint_names

    @property
    def position_limits(self) -> Array:
        """(2, n): the lower and upper limit of each joint."""
        return np.array(self.tree.limits).T[:2]

    @property
    def velocity_limits(self) -> Array:
        """(n,): the largest speed of each joint."""
        return np.array([limits.velocity for limits in self.tree.limits])

    @property
    def effort_limits(self) -> Array:
        """(n,): the largest torque or force of each joint."""
        return np.array([limits.effort for limits in self.tree.limits])

    def _validate_joint_vector(self, name: str, values: Any) -> list[Any]:
        if np.shape(values) != (len(self.joint_names),):
            raise ValueError(
                f"{name} must have one entry for each of {len(self.joint_names)} joints, "
                f"got shape {np.shape(values)}"
            )
        return list(to_object_array(values))

    def _compute_joint_poses(self, q: Any) -> list[Pose]:
        positions = self._validate_joint_vector("q", q)
        return list(map(rigid_body.Body.compute_pose, self.tree.bodies, positions))

    def compute_torque(self, q: Any, v: Any, acceleration: Any) -> Array:
        """(n,): the joint torques that give `acceleration` at positions `q` and velocities `v`."""
        torque = rigid_body.compute_inverse_dynamics(
            self.tree.bodies,
            self.gravity,
            self._compute_joint_poses(q),
            self._validate_joint_vector("v", v),
            self._validate_joint_vector("acceleration", acceleration),
        )
        return _to_array(torque)

    def compute_acceleration(self, q: Any, v: Any, torque: Any) -> Array:
        """(n,): the joint accelerations under `torque` at positions `q` and velocities `v`."""
        moved = {
            i
            for k, body in enumerate(self.tree.bodies)
            if body.inertia.mass or np.any(body.inertia.rotational)
            for i in rigid_body.iterate_ancestors(self.tree.bodies, k)
        }
        if massless := [name for i, name in enumerate(self.joint_names) if i not in moved]:
            raise ValueError(
                f"joint {massless[0]!r} moves no link with an <inertial>; add one, or lock the joint"
            )
        acceleration = rigid_body.compute_forward_dynamics(
            self.tree.bodies,
            self.gravity,
            self._compute_joint_poses(q),
            self._validate_joint_vector("v", v),
            self._validate_joint_vector("torque", torque),
        )
        return _to_array(acceleration)

    def _compute_frame_pose(self, q: Any, frame: str) -> Pose:
        for name, body, offset in self.tree.frames:
            if name == frame:
                positions = self._validate_joint_vector("q", q)
                return rigid_body.compute_frame_pose(self.tree.bodies, positions, body, offset)
        names = ", ".join(item.name for item in self.tree.frames)
        raise ValueError(f"frame must be a link or a joint of the robot ({names}), got {frame!r}")

    def compute_position(self, q: Any, frame: str) -> Array:
        """(3,): the origin of the link or joint named `frame`, in the root link's frame."""
        return _to_array(self._compute_frame_pose(q, frame).translation)

    def compute_rotation(self, q: Any, frame: str) -> Array:
        """(3, 3): the axes of the link or joint named `frame`, as columns in the root link's frame."""
        return _to_array(self._compute_frame_pose(q, frame).rotation)
