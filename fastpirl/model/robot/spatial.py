"""Vectors, rotations and rigid-body inertias as tuples, whose entries may be numbers or traced symbols.

Under the tracer a product with a constant zero or one costs nothing, so no special case is written out.
"""

from typing import Any, NamedTuple

import numpy as np

Vector = tuple[Any, Any, Any]
Matrix = tuple[Vector, Vector, Vector]
ZERO: Vector = (0.0, 0.0, 0.0)
IDENTITY: Matrix = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))


def add_vectors(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


def scale_vector(a: Vector, factor: Any) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


def dot(a: Vector, b: Vector) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


def matvec(matrix: Matrix, a: Vector) -> Vector:
    return dot(matrix[0], a), dot(matrix[1], a), dot(matrix[2], a)


def transpose(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))  # type: ignore[return-value]


def matmul(left: Matrix, right: Matrix) -> Matrix:
    columns = transpose(right)
    return matvec(columns, left[0]), matvec(columns, left[1]), matvec(columns, left[2])


def build_z_rotation(angle: Any) -> Matrix:
    sine = np.sin(angle)
    cosine = np.cos(angle)
    return (cosine, -sine, 0.0), (sine, cosine, 0.0), IDENTITY[2]


class Pose(NamedTuple):
    """A child frame in its parent: parent coordinates = rotation @ child coordinates + translation."""

    rotation: Matrix = IDENTITY
    translation: Vector = ZERO

    def transform_point(self, point: Vector) -> Vector:
        return add_vectors(matvec(self.rotation, point), self.translation)

    def compose_with(self, child: "Pose") -> "Pose":
        return Pose(matmul(self.rotation, child.rotation), self.transform_point(child.translation))

    def transform_wrench(self, moment: Vector, force: Vector) -> tuple[Vector, Vector]:
        """A wrench about the child's origin, as one about the parent's."""
        force = matvec(self.rotation, force)
        return add_vectors(matvec(self.rotation, moment), cross(self.translation, force)), force


def _build_symmetric(compute_entry: Any) -> Matrix:
    return tuple(  # type: ignore[return-value]
        tuple(compute_entry(min(i, j), max(i, j)) for j in range(3)) for i in range(3)
    )


class Inertia(NamedTuple):
    """About the origin of a frame."""

    mass: Any = 0.0
    first_moment: Vector = ZERO  # mass × center of mass
    rotational: Matrix = (ZERO, ZERO, ZERO)

    def add_inertia(self, other: "Inertia") -> "Inertia":
        return Inertia(
            self.mass + other.mass,
            add_vectors(self.first_moment, other.first_moment),
            _build_symmetric(lambda i, j: self.rotational[i][j] + other.rotational[i][j]),
        )

    def transform_to_parent(self, pose: Pose) -> "Inertia":
        """By the parallel-axis theorem."""
        rotation, shift = pose
        moment = matvec(rotation, self.first_moment)
        half_rotated = matmul(rotation, self.rotational)
        midway = add_vectors(moment, scale_vector(shift, self.mass / 2))

        def compute_entry(i: int, j: int) -> Any:
            rotated = dot(half_rotated[i], rotation[j])
            if i != j:
                return rotated - (shift[i] * midway[j] + shift[j] * midway[i])
            return rotated + sum(2 * shift[k] * midway[k] for k in range(3) if k != i)

        first_moment = add_vectors(moment, scale_vector(shift, self.mass))
        return Inertia(self.mass, first_moment, _build_symmetric(compute_entry))
