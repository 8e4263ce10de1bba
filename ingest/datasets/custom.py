"""Adapts a user's `EpisodeSource` to `DatasetSource`, and validates what it returns."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ingest.arrays import Ints
from ingest.config import DatasetConfig
from ingest.datasets.episode_source import EpisodeSource
from ingest.datasets.episodes import Listing, columns_of, facts_table
from ingest.datasets.features import ID_COLUMNS, Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import parse_info, parsing
from ingest.datasets.parquet import to_column
from ingest.datasets.pictures import Picture, Pictures, as_picture
from ingest.datasets.source import BULK_IMAGE_GOP
from ingest.datasets.tasks import TaskTable
from ingest.datasets.templates import Template, episode_numbers
from ingest.datasets.videos import VideoFileSource, VideoPlace
from ingest.errors import ConfigError, DataError
from ingest.storage.files import Store


@dataclass(frozen=True)
class _Images:
    """The pictures of a whole episode that one call returned."""

    by_camera: dict[str, list[Picture]]

    @property
    def nbytes(self) -> int:
        pictures = [picture for camera in self.by_camera.values() for picture in camera]
        return sum(len(p) if isinstance(p, bytes) else p.nbytes for p in pictures)


class CustomSource(VideoFileSource):
    """Wraps the user's object, so that its attributes cannot clash with the interface's."""

    def __init__(self, store: Store, config: DatasetConfig, reader: EpisodeSource) -> None:
        self._reader, kind = reader, type(reader)
        self._label = f"{kind.__name__} for {store.location}"
        self._reads_ranges = kind.read_range is not EpisodeSource.read_range
        self._reads_episodes = kind.read_episode is not EpisodeSource.read_episode
        if not (self._reads_ranges or self._reads_episodes):
            raise ConfigError(
                f"format {config.format!r} has neither read_episode nor read_range. Write one."
            )
        declared = dict(reader.describe())
        with parsing(f"describe() of {self._label}"):
            info = parse_info(declared, config.pixels, "custom", "describe()")
            self._chunks_size = int(declared.get("chunks_size") or 1000)
        self._video_path: str | None = declared.get("video_path")
        self._columns = set(declared["features"]) - set(ID_COLUMNS)
        super().__init__(store, config, info)

    def read_metadata(self, cameras: Collection[Feature]) -> None:
        entries = [dict(entry) for entry in self._reader.list_episodes()]
        label = f"list_episodes() of {self._label}"
        if not entries:
            raise DataError(f"{label} gave no episodes. Check the path.")
        for entry in entries:
            if missing := {"episode_index", "length", "task"} - entry.keys():
                raise DataError(
                    f"{label} gave an entry without {sorted(missing)}. Add that to each."
                )
            entry["tasks"] = [entry["task"]]
        self._facts = facts_table(entries)
        self.episodes = Listing({label: columns_of(entries)}).to_table()
        texts = dict(enumerate(self.episodes.task_lists))
        self.task_table = TaskTable(self._label, texts, None, are_lists_informative=True)
        self._video_places = {c.key: self._place_videos(c.key) for c in cameras if c.is_video}
        self._bulk_cameras = [c for c in cameras if c.is_image and not self._reads_ranges]

    def episode_facts(self) -> pa.Table:
        return self._facts

    def columns(self, files: FileCache, episode_slot: int) -> tuple[str, Collection[str]]:
        return self._label, {*self._columns, "task_index"}

    def rows(self, files: FileCache, episode_slot: int, columns: Sequence[str]) -> pa.Table:
        keys = [key for key in columns if key != "task_index"]
        cache_key = self._images_key(files, episode_slot) if keys and self._bulk_cameras else None
        label, found = self._read(episode_slot, keys) if keys else ("", {})
        if cache_key:
            files.memory.get(cache_key, lambda: _Images(self._unasked(episode_slot, found)))
        length = self.episodes.length[episode_slot]
        arrays = {"task_index": np.full(length, self.episodes.task_list[episode_slot])}
        for key in keys:
            try:
                arrays[key] = to_column(np.asarray(found[key]))
            except (pa.ArrowException, ValueError) as error:
                raise DataError(
                    f"{label} gave {key!r} in a form that is not read ({error}). Give one array."
                ) from None
        return pa.table(arrays)

    def rows_version(self, files: FileCache, episode_slot: int) -> str:
        return str(self._reader.version(int(self.episodes.index[episode_slot])))

    def pictures(
        self, files: FileCache, episode_slot: int, camera: Feature, frames: Ints
    ) -> Pictures:
        if camera.is_video:
            return self.clips(files, episode_slot, camera.key, frames)
        if self._reads_ranges:
            pictures: list[Picture] = []
            for run in np.split(frames, np.flatnonzero(np.diff(frames) > 1) + 1):
                label, found = self._read(episode_slot, [camera.key], range(run[0], run[-1] + 1))
                pictures += map(_copied, _as_pictures(camera, label, found[camera.key]))
            return pictures

        def load() -> _Images:
            label, found = self._read(episode_slot, [camera.key])
            asked = {camera.key: _as_pictures(camera, label, found.pop(camera.key))}
            return _Images(asked | self._unasked(episode_slot, found))

        # The first read of an episode has every camera, if the source ignores `keys`.
        cache_key = self._images_key(files, episode_slot)
        images = files.memory.get(cache_key, load)
        if camera.key not in images.by_camera:
            images = files.memory.get((*cache_key, camera.key), load)
        return [_copied(images.by_camera[camera.key][frame]) for frame in frames.tolist()]

    def probe_gop(self, episode_slot: int, camera: Feature) -> int:
        if camera.is_image and not self._reads_ranges:
            return BULK_IMAGE_GOP
        return super().probe_gop(episode_slot, camera)

    def video_place(self, episode_slot: int, key: str) -> VideoPlace:
        return self._video_places[key][episode_slot]

    def _read(
        self, episode_slot: int, keys: list[str], rows: range | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Reads some rows, or by default all. Returns a label for the call, and its values."""
        episode = int(self.episodes.index[episode_slot])
        count = length = int(self.episodes.length[episode_slot])
        if rows is None and self._reads_episodes:
            label, found = "read_episode()", self._reader.read_episode(episode, keys)
            expected = f"the episode's length is {length}. Correct one of the two."
        else:
            rows = rows or range(length)
            label = f"read_range(start={rows.start}, stop={rows.stop})"
            found, count = self._reader.read_range(episode, keys, rows.start, rows.stop), len(rows)
            expected = f"{count} were asked for. Correct that, or the episode's length of {length}."
        label = f"{label} of {self._label}"
        if not hasattr(found, "get"):
            raise DataError(f"{label} gave a {type(found).__name__}. Give a dict of {keys}.")
        values = {key: found.get(key, ()) for key in keys}
        for key in keys:
            if (given := _row_count(values[key])) != count:
                raise DataError(f"{label} gave {given} rows of {key!r}, but {expected}")
        # Only a dict's other values are kept: another mapping may read them when they are used.
        return label, {**found, **values} if isinstance(found, dict) else values

    def _images_key(self, files: FileCache, episode_slot: int) -> tuple[object, ...]:
        """Returns the key of an episode's pictures in memory. Call it before they are read.

        Without the version, old pictures could enter the frame cache as the new version's.
        """
        return self.store.run_id, "pictures", episode_slot, self.rows_version(files, episode_slot)

    def _unasked(self, episode_slot: int, found: dict[str, Any]) -> dict[str, list[Picture]]:
        """Returns the valid pictures that a source gave beyond `keys`, to spare it more reads."""
        pictures = {}
        for camera in self._bulk_cameras:
            if 0 < _row_count(found.get(camera.key)) == self.episodes.length[episode_slot]:
                with suppress(DataError):  # It is raised when that camera is asked for.
                    pictures[camera.key] = _as_pictures(camera, "", found[camera.key])
        return pictures

    def _place_videos(self, key: str) -> list[VideoPlace]:
        """Places each episode. Those whose files have the same name lie there end to end."""
        label = f"describe() of {self._label}"
        numbers = episode_numbers(self.episodes.index, self._chunks_size)
        if not self._video_path:
            raise DataError(
                f'{label} has videos but no video_path. Add it, or declare {key!r} as an "image".'
            )
        with parsing(label):
            template = Template.parse(self._video_path)
            if unknown := set(template.fields) - numbers.keys():
                raise DataError(
                    f"video_path has {{{min(unknown)}}}, which cannot be filled in. Use the "
                    "placeholders video_key, episode_index and episode_chunk."
                )
        file_rows, starts = Counter[str](), []
        for slot, length in enumerate(self.episodes.length.tolist()):
            name = template.fill(key, {field: int(numbers[field][slot]) for field in numbers})
            starts.append((name, file_rows[name]))
            file_rows[name] += length
        return [VideoPlace(name, first, file_rows[name]) for name, first in starts]


def _as_pictures(camera: Feature, label: str, values: Any) -> list[Picture]:
    """Validates a camera's values, from the call that `label` names."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        values = values.to_pylist()
    try:
        return [as_picture(value, camera) for value in values]
    except ValueError as error:  # NumPy's too, for a frame that is a ragged list.
        raise DataError(f"{label}: {error}") from None


def _row_count(values: Any) -> int:
    try:
        return len(values)
    except TypeError:  # It is a scalar, or None.
        return 0


def _copied(picture: Picture) -> Picture:
    """Copies an array, which may be read-only, or a view that keeps a whole episode in memory."""
    return picture.copy() if isinstance(picture, np.ndarray) else picture
