"""What `ingest prepare` records in a dataset: its source, turned cameras and stale rows."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from pydantic import ValidationError

from ingest.config import PictureConfig, limits
from ingest.datasets.features import Feature
from ingest.datasets.json_files import parse_json
from ingest.errors import DataError
from ingest.storage.files import Store

_NAME = ".prepare/job.json"
_VERSION = 2
# In a video's `info`: the `rotate` and `flip` that were applied to its frames.
TURN = "ingest.applied"
# In the `info` of a column of booleans: the key of the feature whose stale rows it marks.
STALE_OF = "ingest.stale_of"


@dataclass(frozen=True)
class Origin:
    """The source of a prepared dataset. Its fields are stored as JSON."""

    signature: str  # Of the source and the settings.
    source_episodes: list[int]  # The number that each episode has in the source.
    version: int = _VERSION
    commit: str | None = None  # Of a source on the Hub.

    @property
    def video_clock(self) -> Literal["first_frame", "file"]:
        """How the episode table's times count in depth videos, which are copied as they are."""
        return "first_frame" if self.version == 1 else "file"


def read_origin(store: Store) -> Origin | None:
    """Returns a dataset's origin, or None if `prepare` did not write it."""
    if not store.exists(_NAME):
        return None
    try:
        return Origin(**parse_json(store, _NAME, limits.TABLE_BYTES))
    except TypeError as error:
        raise DataError(
            f"{store.label(_NAME)} is not a record that this release writes ({error}). Upgrade "
            "ingest if a later one prepared the dataset, or else prepare it again."
        ) from None


def applied_turn(camera: Feature) -> PictureConfig | None:
    """Returns the `pictures` entry of a video that `prepare` has rotated or flipped."""
    with suppress(KeyError, TypeError, ValidationError):
        return PictureConfig(**camera.declared["info"][TURN], applied=True)
    return None


def stale_columns(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """Returns the columns that mark stale rows, each by the key of the feature that is stale."""
    found = {}
    for feature in features.values():
        info = feature.declared.get("info")
        if isinstance(info, dict) and isinstance(key := info.get(STALE_OF), str):
            found[key] = feature
    return found


def write_origin(store: Store, origin: Origin) -> None:
    store.write(_NAME, json.dumps(vars(origin)).encode())
