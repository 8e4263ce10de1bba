"""Finds and reads a dataset's norm_stats.json, which is in openpi's layout."""

import posixpath
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from ingest.config import Config, limits
from ingest.config.fields import absolute
from ingest.datasets.json_files import parse_json
from ingest.errors import ConfigError
from ingest.statistics.provenance import RECORD_KEY, Record
from ingest.storage.files import Store

STATS_FILE = "norm_stats.json"


@dataclass(frozen=True)
class StatsFile:
    location: str
    streams: dict[str, Any]  # Each stream's mean, std and so on.
    record: Record | None  # What they were computed from. openpi's files do not say.


def group_of(config: Config, number: int, name: str) -> str:
    """Returns the name under which a dataset's statistics are kept."""
    return config.mixture.datasets[number].group or name


def group_folder(group: str) -> str:
    """Escapes a group's name, so that it is one folder's name."""
    safe = group.replace("%", "%25").replace("/", "%2F").replace("\\", "%5C").replace("\0", "%00")
    return safe.replace(".", "%2E") if set(safe) == {"."} else safe


class StatsFiles:
    """A config's statistics. Each file is read once, however many datasets share it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._read: dict[str, StatsFile | None] = {}

    def location(self, number: int, name: str) -> str | None:
        """Returns where one dataset's file should be, or None if the config does not say."""
        borrowed = self._config.mixture.datasets[number].norm_stats
        if (location := borrowed or self._config.sample.norm_stats) is None:
            return None
        if location.endswith(".json"):
            return absolute(location)
        folder = "" if borrowed else group_folder(group_of(self._config, number, name))
        return posixpath.join(absolute(location), folder, STATS_FILE)

    def find(self, number: int, name: str) -> StatsFile | None:
        """Returns one dataset's file, or None if there is none."""
        location = self.location(number, name)
        if location is None:
            return None
        if location not in self._read:
            self._read[location] = _read(location, self._config.mixture.storage_options)
        return self._read[location]


def _read(location: str, options: dict[str, Any]) -> StatsFile | None:
    folder, name = posixpath.split(location)
    store = Store(folder, options)
    if not store.exists(name):
        return None
    content = parse_json(store, name, limits.TABLE_BYTES)
    streams = content.get("norm_stats", content) if isinstance(content, dict) else None
    if not isinstance(streams, dict):
        raise ConfigError(f"{location} is not in openpi's layout. Run `ingest stats CONFIG`.")
    try:
        record = Record.model_validate(content[RECORD_KEY]) if RECORD_KEY in content else None
    except ValidationError:
        raise ConfigError(
            f"{RECORD_KEY!r} in {location} is damaged, or of a later release. Run "
            "`ingest stats CONFIG`, or upgrade ingest."
        ) from None
    return StatsFile(location, streams, record)
