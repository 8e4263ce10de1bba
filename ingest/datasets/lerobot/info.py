"""Reads meta/info.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ingest.config import Pixels, limits
from ingest.datasets.info import Info, parse_info, parsing
from ingest.datasets.json_files import parse_json
from ingest.datasets.lerobot.diagnosis import CONVERT_V1, INFO, no_dataset
from ingest.datasets.lerobot.templates import Template
from ingest.errors import DataError
from ingest.storage.files import Store


@dataclass(frozen=True)
class LeRobotInfo(Info):
    """A dataset's declaration, with how its files are named and stored."""

    chunks_size: int
    data_path: Template
    video_path: Template | None
    is_lance: bool
    declares_episodes: bool  # False if total_episodes is 0.

    @property
    def is_v3(self) -> bool:
        """Whether the layout is v3's, by the version or else by the path of the data files."""
        by_file = "file_index" in self.data_path.fields
        return self.version.startswith("v3") or (
            by_file and "episode_index" not in self.data_path.fields
        )


def read_info(store: Store, pixels: Mapping[str, Pixels]) -> LeRobotInfo:
    """Reads and validates meta/info.json. `pixels` is the dataset's setting of that name."""
    if not store.exists(INFO):
        raise no_dataset(store)
    raw = parse_json(store, INFO, limits.INFO_BYTES)
    with parsing(store.label(INFO)):
        return LeRobotInfo(
            **vars(parse_info(raw, pixels, _supported_version(raw), INFO)),
            chunks_size=int(raw.get("chunks_size") or 1000),
            data_path=Template.parse(raw["data_path"]),
            video_path=Template.parse(raw["video_path"]) if raw.get("video_path") else None,
            is_lance=raw.get("storage_format") == "lance",
            declares_episodes=raw.get("total_episodes") != 0,
        )


def _supported_version(raw: dict[str, Any]) -> str:
    """Returns the format's version, or raises if it or the storage format cannot be read."""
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
    return version
