"""Names the features that a topic offers: `/camera`, `/joint_states.position`, `/tcp.pose`."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# Topics of these types are about the recording, and not the robot. They do not decide the span of
# the rows, and are read only if a stream names them.
_HOUSEKEEPING = ("rcl_interfaces/", "rosbag2_interfaces/", "diagnostic_msgs/", "tf2_msgs/")
_HOUSEKEEPING_NAMES = ("Log", "CameraInfo", "CameraCalibration", "Clock", "FrameTransform")


class Offer(NamedTuple):
    """Where a feature's values are in a bag."""

    topic: str
    paths: tuple[str, ...]  # None for a camera, one for a field, and several for a vector of them.
    prefix: str = ""  # What the paths of such a vector start with.
    is_declared: bool = True  # Otherwise it is another view of a declared one, or housekeeping.


def is_housekeeping(kind: str) -> bool:
    name = kind.replace("/", ".").rpartition(".")[2]
    return kind.startswith(_HOUSEKEEPING) or name in _HOUSEKEEPING_NAMES


def offers_of(
    topic: str, kind: str, fields: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[str, Offer]]:
    """Yields each field, and each message within that holds only floats, such as a pose."""
    below: dict[str, list[str]] = {}
    for path in fields:
        for at in (-1, *(at for at, letter in enumerate(path) if letter == ".")):
            below.setdefault(path[: at + 1], []).append(path)
    vectors = {
        prefix: paths
        for prefix, paths in below.items()
        if len(paths) > 1 and all(_is_float(fields[path]) for path in paths)
    }

    def is_declared(path: str) -> bool:
        is_part = any(prefix and path.startswith(prefix) and path != prefix for prefix in vectors)
        return bool(path) and not (is_part or is_housekeeping(kind) or path.endswith("frame_id"))

    for prefix, paths in vectors.items():
        key = f"{topic}.{prefix}".removesuffix(".")
        yield key, Offer(topic, tuple(paths), prefix, is_declared(prefix))
    for path in fields:
        yield f"{topic}.{path}", Offer(topic, (path,), "", is_declared(path))
    if len(fields) == 1:  # The topic alone stands for its only field.
        yield topic, Offer(topic, tuple(fields), "", False)


def _is_float(field: Mapping[str, Any]) -> bool:
    return field["dtype"] == "float64" and not (field["shape"] or field["fault"])
