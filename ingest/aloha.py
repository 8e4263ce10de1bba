"""Between an ALOHA robot's values and the space of openpi's ALOHA checkpoints and statistics.

openpi converts before it takes deltas and normalises, unless `adapt_to_pi` is switched off. A
vector has 14 entries: six joints and a gripper for the left arm, then the same for the right.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ingest.errors import ConfigError

_WIDTH = 14
_REVERSED_JOINTS = [1, 2, 8, 9]  # Shoulders and elbows turn the other way in openpi.
_GRIPPERS = [6, 13]
# The robot reports its fingers' opening, and takes its gripper's angle, each scaled to 0..1.
_OPENING_M = (0.01844, 0.058)
_COMMAND_RAD = (-0.6213, 1.4910)
_CHECKPOINT_RAD = (0.5476, 1.6296)  # The angles that are 0 and 1 in openpi's state.
_HORN_M, _LINK_M = 0.022, 0.036  # The crank and the rod that turn the angle into an opening.


def to_openpi(values: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Converts the robot's values to openpi's. Use it as a dataset's `transform`.

    Args:
        values: Streams by name. `state` and `actions` are converted, where present.

    Returns:
        A new dict with all the streams.
    """
    result = dict(values)
    if "state" in values:
        state = result["state"] = _with_joints_reversed(values["state"])
        opening = _OPENING_M[0] + state[..., _GRIPPERS] * np.ptp(_OPENING_M)
        sine = (opening**2 + _HORN_M**2 - _LINK_M**2) / (2 * _HORN_M * opening)
        angle = np.arcsin(sine.clip(-1, 1))
        state[..., _GRIPPERS] = (angle - _CHECKPOINT_RAD[0]) / np.ptp(_CHECKPOINT_RAD)
    if "actions" in values:
        actions = result["actions"] = _with_joints_reversed(values["actions"])
        angle = _COMMAND_RAD[0] + actions[..., _GRIPPERS] * np.ptp(_COMMAND_RAD)
        actions[..., _GRIPPERS] = angle - _CHECKPOINT_RAD[0]
    return result


def from_openpi(values: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Undoes `to_openpi`. Use it as a dataset's `inverse_transform`.

    Args:
        values: Streams by name. `state` and `actions` are converted, where present.

    Returns:
        A new dict with all the streams.
    """
    result = dict(values)
    if "state" in values:
        state = result["state"] = _with_joints_reversed(values["state"])
        angle = _CHECKPOINT_RAD[0] + state[..., _GRIPPERS] * np.ptp(_CHECKPOINT_RAD)
        opening = _HORN_M * np.sin(angle) + np.sqrt(_LINK_M**2 - (_HORN_M * np.cos(angle)) ** 2)
        state[..., _GRIPPERS] = (opening - _OPENING_M[0]) / np.ptp(_OPENING_M)
    if "actions" in values:
        result["actions"] = actions_to_robot(values["actions"])
    return result


def actions_to_robot(actions: ArrayLike) -> NDArray[np.float32]:
    """Undoes `to_openpi` on actions alone.

    Args:
        actions: [..., 14], as a `Preprocessor` with `undo_transform=False` returns them.

    Returns:
        The robot's commands, in the same shape.
    """
    result = _with_joints_reversed(actions)
    angle = result[..., _GRIPPERS] + _CHECKPOINT_RAD[0]
    result[..., _GRIPPERS] = (angle - _COMMAND_RAD[0]) / np.ptp(_COMMAND_RAD)
    return result


def _with_joints_reversed(vectors: ArrayLike) -> NDArray[np.float32]:
    result = np.array(vectors, np.float32)
    if result.shape[-1:] != (_WIDTH,):
        raise ConfigError(
            f"ALOHA's state and actions are {_WIDTH} wide, but these have the shape "
            f"{list(result.shape)}. Correct the source, or remove the transform."
        )
    result[..., _REVERSED_JOINTS] *= -1
    return result
