"""The reader of URDF files."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from .rigid_body import BASE, Body
from .spatial import ZERO, Inertia, Matrix, Pose, transpose

JOINT_TYPES = ("revolute", "continuous", "prismatic", "fixed")
MAX_JOINTS = 200
INERTIA_ENTRIES = ("ixx", "ixy", "ixz", "ixy", "iyy", "iyz", "ixz", "iyz", "izz")


class JointLimits(NamedTuple):
    lower: float
    upper: float
    velocity: float
    effort: float


class Frame(NamedTuple):
    name: str
    body: int
    offset: Pose


class Tree(NamedTuple):
    joint_names: tuple[str, ...]
    limits: tuple[JointLimits, ...]
    bodies: tuple[Body, ...]
    frames: tuple[Frame, ...]


def _read_numbers(
    element: ElementTree.Element | None, attribute: str, default: str | None, owner: str
) -> list[float]:
    """An attribute's finite numbers: as many as `default` has or, with no default, one."""
    text = default if element is None else element.get(attribute, default)
    count = len((default or "0").split())
    try:
        numbers = [float(word) for word in (text or "").split()]
    except ValueError:
        numbers = []
    if len(numbers) != count or any(map(math.isnan, numbers)):
        raise ValueError(f"{attribute!r} of {owner} must be {count} number(s), got {text!r}")
    return numbers


def _to_matrix(rotation: np.ndarray) -> Matrix:
    """With the rounding error of a right angle removed, so that the tracer drops products with zero."""
    return tuple(map(tuple, np.where(abs(rotation) < 1e-15, 0.0, rotation).tolist()))  # type: ignore[return-value]


def _read_origin(parent: ElementTree.Element, owner: str) -> Pose:
    from scipy.spatial.transform import Rotation

    origin = parent.find("origin")
    rotation = Rotation.from_euler("xyz", _read_numbers(origin, "rpy", "0 0 0", owner)).as_matrix()
    rotation = np.where(abs(abs(rotation) - 1) < 1e-15, np.sign(rotation), rotation)
    x, y, z = _read_numbers(origin, "xyz", "0 0 0", owner)
    return Pose(_to_matrix(rotation), (x, y, z))


def _read_inertia(link: ElementTree.Element) -> Inertia:
    owner = f"link {link.get('name')!r}"
    if (inertial := link.find("inertial")) is None:
        return Inertia()
    (mass,) = _read_numbers(inertial.find("mass"), "value", None, f"the mass of {owner}")
    if mass < 0:
        raise ValueError(f"{owner} has the negative mass {mass}")
    entries = [
        _read_numbers(inertial.find("inertia"), name, None, owner)[0] for name in INERTIA_ENTRIES
    ]
    rotational = tuple(zip(entries[::3], entries[1::3], entries[2::3], strict=True))
    return Inertia(mass, ZERO, rotational).transform_to_parent(_read_origin(inertial, owner))  # type: ignore[arg-type]


def _read_axis_rotation(joint: ElementTree.Element, owner: str) -> Matrix:
    """A rotation that takes z to the joint's axis."""
    axis = np.array(_read_numbers(joint.find("axis"), "xyz", "1 0 0", owner))
    if not axis.any():
        raise ValueError(f"the axis of {owner} is zero")
    axis /= np.linalg.norm(axis)
    second = np.cross(axis, np.eye(3)[abs(axis).argmin()])
    second /= np.linalg.norm(second)
    return _to_matrix(np.column_stack([np.cross(second, axis), second, axis]))


def _read_limits(joint: ElementTree.Element, owner: str) -> JointLimits:
    limit = joint.find("limit")
    is_unbounded = limit is None or joint.get("type") == "continuous"
    position = [_read_numbers(limit, name, "0", owner)[0] for name in ("lower", "upper")]
    rates = [_read_numbers(limit, name, "inf", owner)[0] for name in ("velocity", "effort")]
    return JointLimits(*((-math.inf, math.inf) if is_unbounded else position), *rates)


def _index_by_name(root: ElementTree.Element, tag: str) -> dict[str, ElementTree.Element]:
    elements: dict[str, ElementTree.Element] = {}
    for element in root.findall(tag):
        name = element.get("name")
        if name is None or name in elements:
            raise ValueError(
                f"a {tag} has no name" if name is None else f"two {tag}s are named {name!r}"
            )
        elements[name] = element
    return elements


def _get_link_name(joint: ElementTree.Element, role: str, links: Collection[str]) -> str:
    element = joint.find(role)
    name = None if element is None else element.get("link")
    if name is None or name not in links:
        raise ValueError(
            f"the {role} of joint {joint.get('name')!r} is {name!r}, which is not a link"
        )
    return name


def _parse_root(path: Path) -> ElementTree.Element:
    content = path.read_bytes()
    try:
        root = ElementTree.fromstring(content.lstrip())
    except ElementTree.ParseError as error:
        if b"<xacro:" not in content:
            raise ValueError(f"it is not valid XML: {error}") from None
        root = ElementTree.Element("xacro")
    for element in root.iter():
        has_substitution = any(
            "${" in text or "$(" in text
            for name, text in element.attrib.items()
            if name != "filename"
        )
        if "xacro" in element.tag or has_substitution:
            raise ValueError(
                "it is a xacro file; expand it with `xacro robot.urdf.xacro > robot.urdf`"
            )
    if root.tag != "robot":
        raise ValueError(f"its root element is <{root.tag}>, not URDF's <robot>")
    return root


def read_tree(path: Path, locked_joints: Collection[str]) -> Tree:
    """The moving joints in depth-first order, with siblings sorted by name as in Pinocchio."""
    root = _parse_root(path)
    links = _index_by_name(root, "link")
    joints = _index_by_name(root, "joint")
    if unknown := [name for name in locked_joints if name not in joints]:
        raise ValueError(
            f"locked_joints has {unknown[0]!r}, but the joints are {', '.join(joints)}"
        )
    children: dict[str, list[tuple[str, str]]] = {name: [] for name in links}
    for name, joint in sorted(joints.items()):
        parent = _get_link_name(joint, "parent", links)
        children[parent].append((name, _get_link_name(joint, "child", links)))
    child_links = [link for pairs in children.values() for _, link in pairs]
    roots = sorted(links.keys() - set(child_links))
    if len(roots) != 1 or len(set(child_links)) != len(child_links):
        raise ValueError(
            f"its links must form one tree with no loop; the links with no parent are {roots}"
        )

    names: list[str] = []
    limits: list[JointLimits] = []
    bodies: list[Body] = []
    frames: list[Frame] = []
    # Each entry is a joint, its child link, and the parent link's body and pose on that body.
    pending: list[tuple[str | None, str, int, Pose]] = [(None, roots[0], BASE, Pose())]
    while pending:
        joint_name, link, body, pose = pending.pop()
        if joint_name is not None:
            joint = joints[joint_name]
            owner = f"joint {joint_name!r}"
            pose = pose.compose_with(_read_origin(joint, owner))
            if joint.get("type") != "fixed" and joint_name not in locked_joints:
                _validate_moving_joint(joint, owner)
                to_axis = _read_axis_rotation(joint, owner)
                is_prismatic = joint.get("type") == "prismatic"
                bodies.append(Body(body, pose.compose_with(Pose(to_axis)), is_prismatic, Inertia()))
                names.append(joint_name)
                limits.append(_read_limits(joint, owner))
                body = len(bodies) - 1
                pose = Pose(transpose(to_axis))
        frames.append(Frame(link, body, pose))
        if joint_name is not None and joint_name not in links:
            frames.append(Frame(joint_name, body, pose))
        if body != BASE:
            inertia = bodies[body].inertia.add_inertia(
                _read_inertia(links[link]).transform_to_parent(pose)
            )
            bodies[body] = bodies[body]._replace(inertia=inertia)
        pending += [(*child, body, pose) for child in reversed(children[link])]
    if detached := links.keys() - {frame.name for frame in frames}:
        raise ValueError(
            f"link {min(detached)!r} is part of a loop that is not attached to {roots[0]!r}"
        )
    if not 0 < len(bodies) <= MAX_JOINTS:
        raise ValueError(f"it has {len(bodies)} moving joints; expected 1 to {MAX_JOINTS}")
    return Tree(tuple(names), tuple(limits), tuple(bodies), tuple(frames))


def _validate_moving_joint(joint: ElementTree.Element, owner: str) -> None:
    kind = "mimic" if joint.find("mimic") is not None else joint.get("type")
    if kind not in JOINT_TYPES:
        raise ValueError(
            f"{owner} is a {kind} joint, but only {', '.join(JOINT_TYPES)} joints are supported; "
            "list it in locked_joints to hold it at zero"
        )
