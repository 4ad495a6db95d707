"""Kinematics and dynamics of a fixed-base tree (Featherstone 2008), on numbers or on traced symbols.

Each joint moves about or along the z axis of its body's frame, and a parent precedes its children.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .spatial import (
    IDENTITY,
    ZERO,
    Inertia,
    Pose,
    Vector,
    add_vectors,
    build_z_rotation,
    cross,
    matvec,
    scale_vector,
    transpose,
)

BASE = -1
Z_AXIS = IDENTITY[2]


class Body(NamedTuple):
    """A moving joint, and all the links that are rigidly attached to it."""

    parent: int  # BASE for a joint on the fixed base
    placement: Pose  # in the parent's frame, with the joint at zero
    is_prismatic: bool
    inertia: Inertia

    def compute_pose(self, position: Any) -> Pose:
        """The body's frame in its parent's."""
        if self.is_prismatic:
            return self.placement.compose_with(Pose(translation=(0.0, 0.0, position)))
        return self.placement.compose_with(Pose(build_z_rotation(position)))

    def project_wrench(self, moment: Vector, force: Vector) -> Any:
        """The part of a wrench that the joint's actuator carries."""
        return force[2] if self.is_prismatic else moment[2]


def iterate_ancestors(bodies: Sequence[Body], index: int) -> list[int]:
    """From a body up to the base, the body itself included."""
    return [] if index == BASE else [index, *iterate_ancestors(bodies, bodies[index].parent)]


def compute_frame_pose(bodies: Sequence[Body], q: Sequence[Any], index: int, offset: Pose) -> Pose:
    """In the base's frame, the pose of the frame at `offset` on a body."""
    for ancestor in iterate_ancestors(bodies, index):
        offset = bodies[ancestor].compute_pose(q[ancestor]).compose_with(offset)
    return offset


def compute_inverse_dynamics(
    bodies: Sequence[Body],
    gravity: Vector,
    poses: Sequence[Pose],
    v: Sequence[Any],
    a: Sequence[Any],
) -> list[Any]:
    """The joint torques, by the recursive Newton-Euler algorithm."""
    # The angular velocity, angular acceleration and origin's acceleration, in each body's frame.
    motions = {BASE: (ZERO, ZERO, scale_vector(gravity, -1.0))}
    wrenches = []
    for index, (body, pose) in enumerate(zip(bodies, poses, strict=True)):
        spin, spin_rate, acceleration = motions[body.parent]
        acceleration = add_vectors(
            acceleration, _compute_relative_acceleration(spin, spin_rate, pose.translation)
        )
        to_body = transpose(pose.rotation)
        spin, spin_rate, acceleration = (
            matvec(to_body, x) for x in (spin, spin_rate, acceleration)
        )
        velocity = scale_vector(Z_AXIS, v[index])
        driven = scale_vector(Z_AXIS, a[index])
        if body.is_prismatic:
            coriolis = cross(spin, scale_vector(velocity, 2.0))
            acceleration = add_vectors(acceleration, add_vectors(driven, coriolis))
        else:
            spin_rate = add_vectors(spin_rate, add_vectors(driven, cross(spin, velocity)))
            spin = add_vectors(spin, velocity)
        motions[index] = spin, spin_rate, acceleration
        mass, first_moment, rotational = body.inertia
        euler = add_vectors(matvec(rotational, spin_rate), cross(spin, matvec(rotational, spin)))
        force = _compute_relative_acceleration(spin, spin_rate, first_moment)
        wrenches.append(
            (
                add_vectors(euler, cross(first_moment, acceleration)),
                add_vectors(force, scale_vector(acceleration, mass)),
            )
        )
    for index, body in reversed(list(enumerate(bodies))):
        if body.parent != BASE:
            moment, force = poses[index].transform_wrench(*wrenches[index])
            parent_moment, parent_force = wrenches[body.parent]
            wrenches[body.parent] = (
                add_vectors(parent_moment, moment),
                add_vectors(parent_force, force),
            )
    return [body.project_wrench(*wrench) for body, wrench in zip(bodies, wrenches, strict=True)]


def _compute_relative_acceleration(spin: Vector, spin_rate: Vector, point: Vector) -> Vector:
    return add_vectors(cross(spin_rate, point), cross(spin, cross(spin, point)))


def compute_mass_matrix(bodies: Sequence[Body], poses: Sequence[Pose]) -> list[dict[int, Any]]:
    """Row i's entries for i and its ancestors, by the composite rigid-body algorithm. The rest are zero."""
    composites = [body.inertia for body in bodies]
    rows: list[dict[int, Any]] = [{} for _ in bodies]
    for index, body in reversed(list(enumerate(bodies))):
        mass, first_moment, rotational = composites[index]
        if body.is_prismatic:
            wrench = cross(first_moment, Z_AXIS), scale_vector(Z_AXIS, mass)
        else:
            wrench = rotational[2], cross(Z_AXIS, first_moment)
        for ancestor in iterate_ancestors(bodies, index):
            rows[index][ancestor] = bodies[ancestor].project_wrench(*wrench)
            wrench = poses[ancestor].transform_wrench(*wrench)
        if body.parent != BASE:
            transformed = composites[index].transform_to_parent(poses[index])
            composites[body.parent] = composites[body.parent].add_inertia(transformed)
    return rows


def compute_forward_dynamics(
    bodies: Sequence[Body],
    gravity: Vector,
    poses: Sequence[Pose],
    v: Sequence[Any],
    torque: Sequence[Any],
) -> list[Any]:
    """The joint accelerations, by an LᵀDL factorization of the mass matrix, which has no fill-in."""
    bias = compute_inverse_dynamics(bodies, gravity, poses, v, [0.0] * len(bodies))
    solution = [applied - part for applied, part in zip(torque, bias, strict=True)]
    rows = compute_mass_matrix(bodies, poses)
    for k, row in reversed(list(enumerate(rows))):
        reciprocal = 1 / row.pop(k)
        for i in row:
            ratio = row[i] * reciprocal
            for j in rows[i]:
                rows[i][j] -= ratio * row[j]
            solution[i] -= ratio * solution[k]
            row[i] = ratio
        solution[k] *= reciprocal
    for k, row in enumerate(rows):
        for i, ratio in row.items():
            solution[k] -= ratio * solution[i]
    return solution
