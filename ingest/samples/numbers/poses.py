"""Converts the poses in a stream between forms of rotation, and to relative poses.

A relative pose is the rigid motion from the current pose to the target, in the frame of the current
one. With positions p and rotations R, that is R₀ᵀ(p − p₀) and R₀ᵀR.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ingest.arrays import Floats
from ingest.config.curation import Pose, rotation_width
from ingest.errors import ConfigError, DataError

_NORM_TOLERANCE = 0.1  # How far from 1 the length of a stored quaternion or axis may be.


def converted(
    values: np.ndarray, poses: Sequence[Pose], current: np.ndarray | None, *, undo: bool = False
) -> np.ndarray:
    """Returns `values` with each pose in its `output` form, and relative if `current` is given.

    Args:
        values: [samples, ..., width]. With `undo`, as this function returned them.
        poses: Their reference_start and reference_rotation are filled in.
        current: [samples, width] of the stream that the poses are relative to.
    """
    flat = values.reshape(-1, values.shape[-1]).astype(np.float64)
    pieces, done, shift = [], 0, 0
    for pose in sorted(poses, key=lambda pose: pose.start):
        stored, delivered = pose.rotation, pose.output or pose.rotation
        given, wanted = (delivered, stored) if undo else (stored, delivered)
        start = pose.start + (shift if undo else 0)
        # A predicted rotation is only approximately normalised, so its norm is not checked.
        position, rotation = _pose_at(flat, start, given, is_stored=not undo)
        if current is not None:
            each = np.repeat(current.astype(np.float64), len(flat) // len(current), axis=0)
            at, form = pose.reference_start or 0, pose.reference_rotation or stored
            origin, orientation = _pose_at(each, at, form, is_stored=True)
            if undo:
                position, rotation = origin + orientation.apply(position), orientation * rotation
            else:
                inverse = orientation.inv()
                position, rotation = inverse.apply(position - origin), inverse * rotation
        pieces += [flat[:, done:start], position, _as_numbers(rotation, wanted)]
        done, shift = start + 3 + rotation_width(given), shift + pose.widening
    result = np.concatenate([*pieces, flat[:, done:]], axis=1, dtype=np.float32)
    return result.reshape(*values.shape[:-1], -1)


def _pose_at(flat: Floats, start: int, form: str, is_stored: bool) -> tuple[Floats, Any]:
    """Returns the positions and SciPy rotations of the pose that starts at dimension `start`."""
    stop = start + 3 + rotation_width(form)
    if stop > flat.shape[1]:
        raise ConfigError(
            f"a pose with {form} takes the dimensions {start} to {stop - 1} of a stream that is "
            f"{flat.shape[1]} wide. Correct its start and rotation, or those of its reference."
        )
    numbers = flat[:, start + 3 : stop]
    is_valid = np.isfinite(numbers).all(axis=1)
    if form.startswith(("quaternion", "rot6d")):
        vectors = numbers.reshape(len(numbers), -1, 4 if form.startswith("quaternion") else 3)
        lengths = np.linalg.norm(vectors, axis=2)
        has_length = np.abs(lengths - 1) < _NORM_TOLERANCE if is_stored else lengths > 0
        is_valid &= has_length.all(axis=1)
    if not is_valid.all():
        raise DataError(
            f"the dimensions {start + 3} to {stop - 1} are {numbers[is_valid.argmin()].tolist()}, "
            f"which is no rotation as {form}. Correct the pose's start or rotation, or leave out "
            "such frames."
        )
    return flat[:, start : start + 3].copy(), _as_rotation(numbers, form)


def _as_rotation(numbers: Floats, form: str) -> Any:
    from scipy.spatial.transform import Rotation  # Imported late, as most runs have no poses.

    kind, detail, *_ = form.split("_")
    degrees = form.endswith("_degrees")
    if kind == "quaternion":
        return Rotation.from_quat(np.roll(numbers, -1 if detail == "wxyz" else 0, axis=1))
    if kind == "euler":
        return Rotation.from_euler(detail, numbers, degrees)
    if kind == "axis":
        return Rotation.from_rotvec(numbers.copy(), degrees)
    # Gram-Schmidt, which keeps the direction of the first vector.
    first = numbers[:, :3] / np.linalg.norm(numbers[:, :3], axis=1, keepdims=True)
    third = np.cross(first, numbers[:, 3:])
    third /= np.linalg.norm(third, axis=1, keepdims=True)
    if not np.isfinite(third).all():
        raise DataError(f"the two vectors of a {form} are parallel. Correct the pose's start.")
    vectors = [first, np.cross(third, first), third]
    return Rotation.from_matrix(np.stack(vectors, axis=1 if detail == "rows" else 2))


def _as_numbers(rotation: Any, form: str) -> Any:
    kind, detail, *_ = form.split("_")
    degrees = form.endswith("_degrees")
    if kind == "quaternion":  # Of a rotation's two quaternions, the one whose w is positive.
        return np.roll(rotation.as_quat(canonical=True), 1 if detail == "wxyz" else 0, axis=1)
    if kind == "euler":
        return rotation.as_euler(detail, degrees)
    if kind == "axis":
        return rotation.as_rotvec(degrees)
    matrix = rotation.as_matrix()
    return (matrix if detail == "rows" else matrix.transpose(0, 2, 1))[:, :2].reshape(-1, 6)
