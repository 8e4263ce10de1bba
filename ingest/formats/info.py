"""meta/info.json and GR00T's meta/modality.json: what a dataset declares."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ingest import limits
from ingest.config import Pixels, Source
from ingest.errors import ConfigError, DataError, nearest
from ingest.formats.storage import File, Store
from ingest.formats.templates import Template

# "depth" is a video of one channel, and "depth_image" an embedded image of one channel.
Kind = Literal["number", "string", "video", "depth", "image", "depth_image", "unsupported"]
CAMERA_KINDS = ("video", "depth", "image", "depth_image")
ID_COLUMNS = ("frame_index", "episode_index", "index", "task_index")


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
    def stored_dtype(self) -> str:
        """Returns `dtype`, or "float64" for a feature that is declared so.

        Rows hold what the file really has, which may differ: see `parquet.to_stored_array`.
        """
        is_wide = self.dtype == "float32" and self.declared.get("dtype") in ("float64", "double")
        return "float64" if is_wide else self.dtype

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

    @property
    def is_v3(self) -> bool:
        return self.version.startswith("v3")


def read_json(store: Store, name: str, limit: int = limits.INFO_BYTES) -> Any:
    try:
        return json.loads(store.read(name, limit))
    except DataError:
        raise
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise File(store, name).damaged("JSON", error) from None


def read_info(store: Store, pixels: Mapping[str, Pixels]) -> Info:
    """`pixels` is the dataset's setting of that name."""
    if not store.exists("meta/info.json"):
        job = " A job runs in a copy of its --working-dir, so give an absolute path or a URL."
        raise DataError(
            f"{store.location} has no meta/info.json. Set path to a LeRobot dataset's top folder, "
            f"which holds meta/ and data/.{job if store.is_job_copy else ''}"
        )
    return checked_info(read_json(store, "meta/info.json"), pixels, store.label("meta/info.json"))


def checked_info(raw: Any, pixels: Mapping[str, Pixels], label: str) -> Info:
    try:
        info = _parse_info(raw, pixels)
    except DataError:
        raise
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
    version = "v" + str(raw["codebase_version"]).removeprefix("v")
    if version.split(".")[0] not in ("v2", "v3"):
        raise ValueError(f"format {version} is not read; convert it to v2.0, v2.1 or v3.0")
    if raw.get("storage_format") not in (None, "parquet", "lerobot", "lance"):
        raise ValueError(f"{raw['storage_format']} storage is not read; export it as parquet")
    fps = float(raw["fps"])
    if not 0 < fps < math.inf:
        raise ValueError(f"fps is {fps}, and must be positive")
    features = {
        key: _parse_feature(key, value, pixels.get(key)) for key, value in raw["features"].items()
    }
    features.setdefault("timestamp", _parse_feature("timestamp", {"dtype": "float32"}))
    for key in ID_COLUMNS:
        features.setdefault(key, _parse_feature(key, {"dtype": "int64"}))
    return Info(
        version=version,
        fps=fps,
        chunks_size=int(raw.get("chunks_size") or 1000),
        features=features,
        data_path=Template.parse(raw["data_path"]),
        video_path=Template.parse(raw["video_path"]) if raw.get("video_path") else None,
        robot_type=raw.get("robot_type"),
        is_lance=raw.get("storage_format") == "lance",
    )


def _parse_feature(key: str, raw: dict[str, Any], pixels: Pixels | None = None) -> Feature:
    stored = str(raw["dtype"])
    shape = tuple(int(side) for side in raw.get("shape") or (1,))
    if stored in ("video", "image"):
        return _parse_camera(key, raw, shape, pixels)
    shape = () if shape == (1,) else shape
    if stored == "string" and not shape:
        return Feature(key, "string", (), "str", raw)
    for pattern, dtype in (("b?float|double", "float32"), ("u?int", "int64"), ("bool", "bool")):
        if re.match(pattern, stored) and all(side > 0 for side in shape):
            return Feature(key, "number", shape, dtype, raw)
    return Feature(key, "unsupported", shape, stored, raw)


def _parse_camera(
    key: str, raw: dict[str, Any], shape: tuple[int, ...], pixels: Pixels | None
) -> Feature:
    details = {**(raw.get("video_info") or {}), **(raw.get("info") or {})}
    channels_first = len(shape) == 3 and shape[0] <= 4 < shape[2]
    height, width = shape[1:] if channels_first else (*shape, 0)[:2]
    if len(shape) == 3:
        channels = shape[0 if channels_first else 2]
    else:
        channels = 1 if len(shape) == 2 and raw["dtype"] == "image" else 3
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


def read_modality(store: Store) -> dict[str, Source]:
    """GR00T's names, such as state.left_arm, each as a stored feature or a slice of one."""
    name = "meta/modality.json"
    if not store.exists(name):
        return {}
    raw = read_json(store, name)
    defaults = {
        "state": "observation.state",
        "action": "action",
        "video": "observation.images.{}",
        "annotation": "annotation.{}",
    }
    aliases = {}
    try:
        for section, default in defaults.items():
            for entry_name, entry in raw.get(section, {}).items():
                indices = range(entry["start"], entry["end"]) if "start" in entry else None
                aliases[f"{section}.{entry_name}"] = Source(
                    key=entry.get("original_key") or default.format(entry_name),
                    indices=tuple(indices[: limits.VECTOR_WIDTH]) if indices else None,
                )
                if indices is not None and not indices:
                    raise ValueError(f"{section}.{entry_name} ends before it starts")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"{store.label(name)} is not usable: {error}. Correct the file.") from None
    return aliases
