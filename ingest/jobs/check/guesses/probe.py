"""Reads a few episodes of a dataset, to learn what its features' names do not tell."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from ingest.arrays import Floats, Ints
from ingest.config import LoaderConfig
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.rows import read_rows
from ingest.datasets.source import DatasetSource
from ingest.errors import AmbiguousDataError, DataError

_EPISODES = 20  # So many are looked at, evenly spaced.
_READ_EPISODES, _ROWS = 4, 64  # The numbers come from so many of those, and so many rows of each.
# A camera that costs more than this share of the episodes is given up in place of them.
_MAX_LOST = 0.1


class Probe:
    """Samples one dataset's episodes. A fault that a setting fixes is left for `check` to find.

    It keeps its findings but no file cache, since a mixture may have thousands of probes.
    """

    def __init__(self, source: DatasetSource, loader: LoaderConfig) -> None:
        self._source, self._loader = source, loader
        self.faults: dict[str, str] = {}  # By stored key: the first reason why a read failed.
        self._footage: dict[str, set[int]] = {}
        self._values: dict[str, Floats | None] = {}

    def incomplete_cameras(self, cameras: Sequence[Feature]) -> set[str]:
        """Returns the keys of the cameras that have no files, or far fewer than another camera."""
        if not (cameras and self._readable):  # Without rows, the fault is not the cameras'.
            return set()
        for camera in cameras:
            if camera.key not in self._footage:
                self._footage[camera.key] = self._episodes_with(camera)
        return costly_cameras({camera.key: self._footage[camera.key] for camera in cameras})

    def values(self, feature: Feature) -> Floats | None:
        """Returns some of a column's rows as [rows, width], or None if only others can be read."""
        if feature.key not in self._values:
            self._values[feature.key] = self._read_values(feature)
        return self._values[feature.key]

    def has_failed(self, feature: Feature) -> bool:
        """Returns whether `values` was asked for a column, and could read none of it."""
        return feature.key in self._values and self._values[feature.key] is None

    @cached_property
    def _listed(self) -> DatasetSource | None:
        return self._with_metadata([])

    @cached_property
    def _readable(self) -> list[int]:
        """The slots of those of the sampled episodes whose rows can be read."""
        if (source := self._listed) is None:
            return []
        episodes, files, readable = source.episodes, FileCache(self._loader), []
        slots = np.flatnonzero((episodes.length > 0) & episodes.requested(source.config))
        for slot in slots[_spaced(len(slots), _EPISODES)].tolist():
            with suppress(DataError):
                read_rows(files, source, {}, slot)
                readable.append(slot)
        return readable

    def _with_metadata(self, cameras: list[Feature]) -> DatasetSource | None:
        source = copy.copy(self._source)  # Its metadata depends on the cameras in use.
        try:
            source.read_metadata(cameras)
        except DataError as error:
            self.faults |= {camera.key: str(error) for camera in cameras}
            return None
        return source

    def _read_values(self, feature: Feature) -> Floats | None:
        if not (self._listed and self._readable):
            return np.zeros((0, 1))
        files, found = FileCache(self._loader), []
        for at in _spaced(len(self._readable), _READ_EPISODES):
            try:
                rows = read_rows(files, self._listed, {feature.key: feature}, self._readable[at])
            except DataError as error:
                self.faults.setdefault(feature.key, str(error))
                continue
            values = rows.values[feature.key]
            found.append(values.reshape(len(values), -1)[_spaced(len(values), _ROWS)])
        return np.concatenate(found, dtype=np.float64) if found else None

    def _episodes_with(self, camera: Feature) -> set[int]:
        if (source := self._with_metadata([camera])) is None:
            return set()
        files, found = FileCache(self._loader), set(self._readable)
        for slot in self._readable:
            try:
                source.footage(files, slot, camera)
            except DataError as error:
                if not (error.settings or isinstance(error, AmbiguousDataError)):
                    found.remove(slot)
                    self.faults.setdefault(camera.key, str(error))
        return found


def costly_cameras(episodes: Mapping[str, set[int]]) -> set[str]:
    """Returns the cameras that are not worth the episodes they cost, from those that each has."""
    best = max(episodes.values(), key=len, default=set())
    return {k for k, has in episodes.items() if not has or len(best - has) > _MAX_LOST * len(best)}


def _spaced(count: int, limit: int) -> Ints:
    """Returns up to `limit` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(np.int64)


def never_changes(values: Floats) -> bool:
    """Returns whether there are several rows, and all are the same."""
    return len(values) > 1 and bool(((values == values[0]) | np.isnan(values)).all())
