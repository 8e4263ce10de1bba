"""Ranks the columns that could be a robot's state or its action, by their names.

A dataset often stores one motion in several spaces. An option is one space, with its gripper:

    action.joint_position    action.cartesian_position    action.gripper_position
    action.joint_velocity                                 action.gripper_velocity

    1. joint_position + gripper_position
    2. cartesian_position + gripper_position
    3. joint_velocity + gripper_position
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ingest.catalog.bindings import Binding
from ingest.jobs.check.guesses.words import side_of, vocabulary, words_of

Role = Literal["state", "action"]

_ACTION = vocabulary("action act cmd command commanded ctrl target desired leader master")
_STATE = vocabulary("state proprio proprioception agent follower puppet")
_OBSERVATION = vocabulary("observation obs")
_NEITHER = vocabulary(
    "annotation task subtask language instruction reward done success terminate terminal is valid "
    "mask pad index id time timestamp stamp next prev previous last goal env environment object "
    "camera cam image depth intrinsic extrinsic embedding tactile force torque wrench effort "
    "current temperature acc accel acceleration cos sin mode demo initial init start confidence"
)
_GRIPPER = vocabulary("gripper grip finger jaw claw suction hand effector")
_BODY = vocabulary("head neck waist torso leg base chassis wheel lift body")
_JOINTS = vocabulary("joint qpos qvel q dq dof motor shoulder elbow")
_TOOL = vocabulary("eef ee end tcp tool cartesian")
_POSITION = vocabulary("position pos xyz translation trans vector linear x y z")
_ROTATION = vocabulary(
    "rotation rot orientation ori quat quaternion euler rpy rotvec axis angular roll pitch yaw "
    "rx ry rz"
)
_DELTA = vocabulary("delta rel relative")
_VELOCITY = vocabulary("velocity velocities vel qvel dq speed twist")
_KNOWN = _ACTION | _STATE | _OBSERVATION | _GRIPPER | _JOINTS | _TOOL | _POSITION | _ROTATION
_KNOWN |= _DELTA | _VELOCITY | vocabulary("pose arm robot left right l r abs absolute 6d")
_QUANTITIES = "absolute", "delta", "velocity"
# The simulator's own state, which no robot observes, and Isaac Lab's previous action.
_UNOBSERVED = re.compile(r"states(/.*)?|robot_states|obs/actions")
_MAX_UNKNOWN_PARTS = 4  # More vectors than this are likelier to be alternatives than parts.


@dataclass(frozen=True)
class _Column:
    key: str
    width: int
    part: str  # whole, joints, pose, position, rotation, gripper, body or unknown.
    quantity: str
    limb: tuple[str, ...]  # Its side and numbers, which tell the arms apart.
    qualifiers: frozenset[str]  # Other words, such as a frame of reference.
    names: list[list[str]]  # The words of each dimension that has a name.

    @property
    def has_gripper(self) -> bool:
        return any(_GRIPPER.intersection(words) for words in self.names)


def whole_role(name: str) -> Role | None:
    """Returns the role of a name that stands for the whole state or action, such as `actions`."""
    words = set(words_of(name)) - _OBSERVATION - {"robot"}
    if words and words <= _ACTION:
        return "action"
    return "state" if words & _STATE and words <= _STATE | {"pos"} else None


def rank_vectors(role: Role, columns: Mapping[str, Binding]) -> list[list[str]]:
    """Returns the ways to make up the state or the action from columns of numbers, best first."""
    if any(key.startswith("obs/") for key in columns):  # robomimic's layout.
        columns = {k: binding for k, binding in columns.items() if not _UNOBSERVED.fullmatch(k)}
    found = [_classify(key, binding) for key, binding in columns.items() if _role(key) == role]
    flat = [column for column in found if len(columns[column.key].shape) <= 1]
    grippers = _per_limb(_having(flat, "gripper"))
    spaces = list(_arm_spaces(flat))

    def with_gripper(parts: list[_Column]) -> list[_Column]:
        has_gripper = any(c.has_gripper or _joins_limbs(c, flat, grippers) for c in parts)
        return parts if has_gripper else parts + grippers

    options = []
    for whole in _having(flat, "whole"):
        # Beside other spaces, a gripper's column is likely a copy, unless the names say otherwise.
        is_complete = spaces and len(whole.names) < whole.width
        options.append([whole] if is_complete else with_gripper([whole]))
    body = [c for c in _having(flat, "body") if c.quantity == "absolute" or role == "action"]
    for number, space in enumerate(spaces):
        options.append(with_gripper(space))
        if body and not number:
            options.append(with_gripper(space) + body)
    unknown = [c for c in _having(flat, "unknown") if {*words_of(c.key)} & (_STATE | _ACTION)]
    if sum(column.width > 1 for column in unknown) > _MAX_UNKNOWN_PARTS:
        options += [with_gripper([c]) for c in sorted(unknown, key=lambda c: -c.width)]
    elif unknown and not options:
        options.append(with_gripper(unknown) + body)
    options += [[whole] for whole in _having(found, "whole") if whole not in flat]
    if not options:
        options.append(_per_limb(_having(flat, "rotation")) + grippers + body)
    return [[column.key for column in option] for option in options if option]


def is_gripper(key: str) -> bool:
    return bool(_GRIPPER.intersection(words_of(key)))


def _role(key: str) -> Role | None:
    words = set(words_of(key))
    if words & _NEITHER:
        return None
    if words & _ACTION:
        return "action"
    is_robot = words & (_STATE | _OBSERVATION | _JOINTS | _TOOL | _GRIPPER)
    return "state" if is_robot else None


def _classify(key: str, binding: Binding) -> _Column:
    listed, width = words_of(key), math.prod(binding.shape)
    words = set(listed)
    quantity = "velocity" if words & _VELOCITY else "delta" if words & _DELTA else "absolute"
    numbers = [word for word in listed if word.isdigit()]
    return _Column(
        key=key,
        width=width,
        part="whole" if whole_role(key) else _part(words, width),
        quantity=quantity,
        limb=(*filter(None, [side_of(listed)]), *numbers),
        qualifiers=frozenset(words - _KNOWN - {*numbers}),
        names=[words_of(n.text) for n in binding.names if n and not n.is_generic],
    )


def _part(words: set[str], width: int) -> str:
    """Returns which part of a robot a column describes. `gripper_pose` is no gripper."""
    is_spatial = width >= 3 and (words & _ROTATION or words & {"pose", "xyz"})
    is_tool = words & _TOOL or is_spatial
    if words & _GRIPPER and (width <= 2 or not is_tool):
        return "gripper"
    if words & _BODY and not words & (_TOOL | _GRIPPER | {"arm"}):
        return "body"
    if words & _JOINTS or (words & {"arm", "arms"} and not is_tool):
        return "joints"
    if words & _ROTATION:
        return "pose" if words & {"pose", "xyz", "pos"} and width >= 6 else "rotation"
    if is_tool or words & (_POSITION | {"pose"}):
        return "position" if width <= 3 else "pose"
    return "body" if "robot" in words else "unknown"


def _arm_spaces(columns: Sequence[_Column]) -> Iterator[list[_Column]]:
    """Yields the spaces that describe the arms: absolute before relative, joints before poses."""
    for quantity in _QUANTITIES:
        alike = [column for column in columns if column.quantity == quantity]
        positions = _per_limb(_having(alike, "position"))
        frame = frozenset[str]().union(*(position.qualifiers for position in positions))
        rotations = _per_limb(_having(alike, "rotation"), frame) if positions else []
        if positions and not rotations:  # As with RT-1's world_vector and rotation_delta.
            rotations = _per_limb(_having(columns, "rotation"), frame)
        split = sorted(positions + rotations, key=lambda column: column.limb)
        spaces = _per_limb(_having(alike, "joints")), _per_limb(_having(alike, "pose")), split
        yield from filter(None, spaces)


def _joins_limbs(column: _Column, columns: Sequence[_Column], grippers: list[_Column]) -> bool:
    """Returns whether a column is exactly as wide as the limbs' own and the grippers together."""
    limbs = [c for c in _having(columns, column.part) if c.limb and c.quantity == column.quantity]
    return bool(limbs) and column.width == sum(c.width for c in limbs + grippers)


def _having(columns: Sequence[_Column], part: str) -> list[_Column]:
    return [column for column in columns if column.part == part]


def _per_limb(columns: Sequence[_Column], frame: frozenset[str] = frozenset()) -> list[_Column]:
    """Returns one column for each limb: the one whose qualifiers are nearest to `frame`.

    Columns of one number each, such as x, y and z, are parts of one vector and are all kept.
    """
    if all(column.width == 1 and column.part != "gripper" for column in columns):
        return list(columns)

    def distance(column: _Column) -> tuple[int, int]:
        return _QUANTITIES.index(column.quantity), len(column.qualifiers ^ frame)

    best: dict[tuple[str, ...], _Column] = {}
    for column in sorted(columns, key=distance):
        best.setdefault(column.limb, column)
    both = best.pop((), None)  # A column that names no limb may hold all of them.
    if both and both.width >= sum(column.width for column in best.values()):
        return [both]
    return [best[limb] for limb in sorted(best, key=lambda limb: [w.zfill(9) for w in limb])]
