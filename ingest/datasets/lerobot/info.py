"""meta/info.json: what a dataset declares."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ingest.config import Pixels, limits
from ingest.datasets.json_files import parse_json
from ingest.datasets.lerobot.diagnosis import CONVERT_V1, no_dataset
from ingest.datasets.lerobot.templates import Template
from ingest.errors import ConfigError, DataError, nearest
from ingest.storage.files import Store

# "depth" is a video of one channel, and "depth_image" an embedded image of one channel.
Kind = Literal["number", "string", "video", "depth", "image", "depth_image", "unsupported"]
CAMERA_KINDS = ("video", "depth", "image", "depth_image")
ID_COLUMNS = ("frame_index", "episode_index", "index", "task_index")
STANDARD_COLUMNS = ("timestamp", *ID_COLUMNS)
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
class Feature:
    key: str
    kind: Kind
    # Of one step, as delivered: () for a scalar, (channels, height, width) for a camera.
    shape: tuple[int, ...]
    dtype: str
    declared: dict[str, Any]
    depth: DepthScale | None = None  # For a video of LeRobot's depth codes.
    # What depth was recorded in: "m" or "mm". Without one, images of floats are in metres.
    depth_unit: str | None = None
    is_depth_map: bool = False
    may_lose_bits: bool = False  # The user has asked for 8-bit RGB, whatever is stored.

    @property
    def is_camera(self) -> bool:
        return self.kind in CAMERA_KINDS

    @property
    def is_video(self) -> bool:
        return self.kind in ("video", "depth")

    @property
    def is_image(self) -> bool:
        return self.kind in ("image", "depth_image")


@dataclass(frozen=True)
class Info:
    version: str
    fps: float
    chunks_size: int
    features: dict[str, Feature]
    data_path: Template
    video_path: Template | None
    robot_type: str | None
    is_lance: bool = False
    declares_episodes: bool = True  # False if total_episodes is 0.

    @property
    def is_v3(self) -> bool:
        """Says whether the layout is v3's, by the version or else by the path of the data files."""
        by_file = "file_index" in self.data_path.fields
        return self.version.startswith("v3") or (
            by_file and "episode_index" not in self.data_path.fields
        )


def read_json(store: Store, name: str, limit: int = limits.INFO_BYTES) -> Any:
    return parse_json(store, name, limit)


def read_info(store: Store, pixels: Mapping[str, Pixels]) -> Info:
    """`pixels` is the dataset's setting of that name."""
    if not store.exists("meta/info.json"):
        raise no_dataset(store)
    return checked_info(read_json(store, "meta/info.json"), pixels, store.label("meta/info.json"))


def checked_info(raw: Any, pixels: Mapping[str, Pixels], label: str) -> Info:
    try:
        info = _parse_info(raw, pixels)
    except DataError as error:
        raise error.with_context(f"{label}: ") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{label} is not usable: {reason}. Correct the file.") from None
    cameras = [key for key, feature in info.features.items() if feature.is_camera]
    if unknown := sorted(pixels.keys() - set(cameras)):
        raise ConfigError(
            f"pixels lists {unknown[0]!r}, which is not a stored camera. "
            + nearest(unknown[0], cameras)
        )
    return info


def _parse_info(raw: dict[str, Any], pixels: Mapping[str, Pixels]) -> Info:
    version = "v" + str(raw["codebase_version"]).strip().lower().removeprefix("v")
    if not version[1:2].isdigit():
        raise ValueError(f"codebase_version is {raw['codebase_version']!r}, not v2.0, v2.1 or v3.0")
    if version.split(".")[0] not in ("v2", "v3"):
        remedy = CONVERT_V1 if version.startswith("v1") else "Export it as v3.0, or upgrade ingest"
        raise DataError(
            f"codebase_version is {version}, and only v2.0, v2.1 and v3.0 are read. {remedy}."
        )
    if raw.get("storage_format") not in (None, "parquet", "lerobot", "lance"):
        raise DataError(f"{raw['storage_format']} storage is not read. Export it as parquet.")
    fps = float(raw["fps"])
    if not 0 < fps < math.inf:
        raise ValueError(f"fps is {fps}, and must be positive")
    features = {
        key: parse_feature(key, value, pixels.get(key)) for key, value in raw["features"].items()
    }
    for key in STANDARD_COLUMNS:
        if key not in features or features[key].kind != "number":
            dtype = "int64" if key in ID_COLUMNS else "float32"
            features[key] = parse_feature(key, {"dtype": dtype})
    return Info(
        version=version,
        fps=fps,
        chunks_size=int(raw.get("chunks_size") or 1000),
        features=features,
        data_path=Template.parse(raw["data_path"]),
        video_path=Template.parse(raw["video_path"]) if raw.get("video_path") else None,
        robot_type=raw.get("robot_type"),
        is_lance=raw.get("storage_format") == "lance",
        declares_episodes=raw.get("total_episodes") != 0,
    )


def parse_feature(key: str, raw: Any, pixels: Pixels | None = None) -> Feature:
    """Reads a declaration. An odd one gives an unsupported feature, since nothing may use it."""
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
    """Says whether a camera's `names` have the width before the height."""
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
