"""The record that `ingest prepare` leaves in a dataset, of where that dataset came from."""

import json
from dataclasses import dataclass
from typing import Literal

from ingest.config import limits
from ingest.datasets.json_files import parse_json
from ingest.errors import DataError
from ingest.storage.files import Store

_NAME = ".prepare/job.json"
_VERSION = 2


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


def write_origin(store: Store, origin: Origin) -> None:
    store.write(_NAME, json.dumps(vars(origin)).encode())
