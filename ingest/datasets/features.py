"""A dataset's features, and the parser of their declarations, which are in LeRobot's notation."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ingest.config import Pixels

# "depth" is a video of one channel, and "depth_image" an image file or an array of one channel.
Kind = Literal["number", "string", "video", "depth", "image", "depth_image", "unsupported"]
CAMERA_KINDS = ("video", "depth", "image", "depth_image")
ID_COLUMNS = ("frame_index", "episode_index", "index", "task_index")
STANDARD_COLUMNS = ("timestamp", *ID_COLUMNS)
# What a source declares for an array that it refuses to read. The declaration's `fault` says why.
UNREADABLE_DTYPE = "unreadable"
_NUMBER_TYPES = {"b?float|double": "float32", "u?int(?!er)": "int64", "bool": "bool"}
_AXIS_NAMES = {"height": "h", "h": "h", "rows": "h", "width": "w", "w": "w", "cols": "w"}


@dataclass(frozen=True)
class DepthScale:
    """How a depth video's 12-bit codes map to metres."""

    near: float = 0.01
    far: float = 10.0
    shift: float = 3.5
    logarithmic: bool = True


@dataclass(frozen=True)
class Correction:
    """What is done to a camera's pictures between decoding and resizing. The default is nothing."""

    is_bgr: bool = False
    rotate: int = 0  # In degrees, clockwise.
    flip: str | None = None  # "vertical" or "horizontal", after the rotation.

    @property
    def moves_pixels(self) -> bool:
        return bool(self.rotate or self.flip)

    def turned(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns a shape [..., H, W] as it is after the rotation, or before it."""
        return (*shape[:-2], shape[-1], shape[-2]) if self.rotate % 180 else shape


@dataclass(frozen=True)
class Feature:
    """One stored column or camera, and the form in which it is delivered."""

    key: str
    kind: Kind
    # Of one step: () for a scalar, and (channels, height, width) for a camera, before `correction`.
    shape: tuple[int, ...]
    dtype: str
    declared: dict[str, Any]  # The declaration, as the dataset gives it.
    depth: DepthScale | None = None  # For a video of LeRobot's depth codes.
    # What depth was recorded in: "m" or "mm". Without one, images of floats are in metres.
    depth_unit: str | None = None
    is_depth_map: bool = False
    may_lose_bits: bool = False  # `pixels: rgb8` asks for 8-bit RGB, whatever is stored.
    correction: Correction = field(default=Correction(), kw_only=True)
    # For error messages. It is left out of the repr, which is part of cache keys.
    declared_in: str = field(default="the dataset's metadata", repr=False, kw_only=True)

    @property
    def is_camera(self) -> bool:
        return self.kind in CAMERA_KINDS

    @property
    def is_video(self) -> bool:
        return self.kind in ("video", "depth")

    @property
    def is_image(self) -> bool:
        """Whether it is a camera with a separate picture in each row."""
        return self.kind in ("image", "depth_image")


def parse_feature(key: str, raw: Any, pixels: Pixels | None = None) -> Feature:
    """Parses a declaration. A faulty one gives an unsupported feature, since it may be unused."""
    raw = {"dtype": None} | (raw if isinstance(raw, dict) else {})
    stored, shape = str(raw["dtype"]), _shape(raw.get("shape"))
    if stored in ("video", "image"):
        try:
            return _parse_camera(key, raw, shape, pixels)
        except (TypeError, ValueError) as error:
            return Feature(key, "unsupported", (), f"{stored} with a faulty info: {error}", raw)
    shape = () if shape == (1,) else shape
    if stored == "string" and not shape:
        return Feature(key, "string", (), "str", raw)
    for pattern, dtype in _NUMBER_TYPES.items():
        if re.match(pattern, stored):
            if all(shape):
                return Feature(key, "number", shape, dtype, raw)
            stored += f" of the shape {json.dumps(raw['shape'])}"
            break
    return Feature(key, "unsupported", shape, stored, raw)


def _shape(declared: Any) -> tuple[int, ...]:
    """Returns a declared shape, with 0 for a length that is open or is no number."""

    def length(side: Any) -> int:
        try:
            return max(int(side), 0)
        except (TypeError, ValueError, OverflowError):
            return 0

    sides = declared if isinstance(declared, list | tuple) else [declared]
    return tuple(map(length, sides)) if declared else (1,)


def _axes(raw: Mapping[str, Any]) -> str:
    """Returns a camera's `names` as letters, such as "whc". Empty unless they name its axes."""
    names = raw.get("names")
    if isinstance(names, dict):
        names = list(names.values())
    if isinstance(names, list) and len(names) == 1:
        names = names[0]
    if not isinstance(names, list | tuple):
        return ""
    axes = "".join(_AXIS_NAMES.get(str(name).lower(), "c") for name in names)
    return axes if sorted(axes) in (["h", "w"], ["c", "h", "w"]) else ""


def puts_width_first(declared: Mapping[str, Any]) -> bool:
    """Returns whether a camera's `names` have the width before the height."""
    return _axes(declared).replace("c", "") == "wh"


def _camera_shape(raw: dict[str, Any], shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Returns channels, height and width. A side that is not declared is 0."""
    sides, channels = list(shape), 1 if len(shape) == 2 and raw["dtype"] == "image" else 3
    if len(shape) == 3:
        at = _axes(raw).find("c")
        if at < 0 or not 0 < shape[at] <= 4 or all(0 < side <= 4 for side in shape[::2]):
            at = 0 if 0 < shape[0] <= 4 and not 0 < shape[2] <= 4 else 2
        channels = sides.pop(at) or 3
    height, width = sides[:2] if len(sides) > 1 else (0, 0)
    return (channels, width, height) if puts_width_first(raw) else (channels, height, width)


def _parse_camera(
    key: str, raw: dict[str, Any], shape: tuple[int, ...], pixels: Pixels | None
) -> Feature:
    details = {**(raw.get("video_info") or {}), **(raw.get("info") or {})}
    channels, height, width = _camera_shape(raw, shape)
    is_depth_map = bool(details.get("is_depth_map") or details.get("video.is_depth_map"))
    if pixels == "rgb8" or not (pixels or is_depth_map or channels != 3):
        rgb = (3, height, width)
        return Feature(key, raw["dtype"], rgb, "uint8", raw, may_lose_bits=pixels == "rgb8")
    if not (pixels or is_depth_map or channels == 1):
        return Feature(key, "unsupported", shape, f"{raw['dtype']} of {channels} channels", raw)
    unit = details.get("depth_unit")
    if raw["dtype"] == "image":
        one = (1, height, width)
        return Feature(key, "depth_image", one, "float32", raw, None, unit, is_depth_map)
    if not is_depth_map:
        return Feature(key, "depth", (1, height, width), "float32", raw)
    default = DepthScale()
    scale = DepthScale(
        near=float(details.get("video.depth_min", default.near)),
        far=float(details.get("video.depth_max", default.far)),
        shift=float(details.get("video.shift", default.shift)),
        logarithmic=bool(details.get("video.use_log", default.logarithmic)),
    )
    return Feature(key, "depth", (1, height, width), "float32", raw, scale, unit, is_depth_map=True)


def scalar(key: str, dtype: str) -> Feature:
    """Returns the feature of a column with one number per row, which is read as `dtype`."""
    return Feature(key, "number", (), dtype, {"dtype": dtype})
