"""Adapts a user's `EpisodeSource` to `DatasetSource`, and validates what it returns."""

import posixpath
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ingest.arrays import Ints
from ingest.config import DatasetConfig
from ingest.datasets import listing
from ingest.datasets.episode_source import EpisodeSource
from ingest.datasets.features import ID_COLUMNS, Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import parse_info, parsing
from ingest.datasets.parquet import to_column
from ingest.datasets.pictures import Picture, Pictures, as_picture
from ingest.datasets.source import BULK_IMAGE_GOP
from ingest.datasets.tasks import TaskTable
from ingest.datasets.videos import VideoFileSource, VideoPlace
from ingest.errors import ConfigError, DataError
from ingest.storage.files import Store


@dataclass(frozen=True)
class _EpisodePictures:
    pictures: list[Picture]

    @property
    def nbytes(self) -> int:
        return sum(len(p) if isinstance(p, bytes) else p.nbytes for p in self.pictures)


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

    def read_metadata(self, videos: Collection[str]) -> None:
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
        self._facts = listing.facts_table(entries)
        self.episodes = listing.from_entries(entries, label).to_table()
        texts = dict(enumerate(self.episodes.task_lists))
        self.task_table = TaskTable(self._label, texts, None, are_lists_informative=True)
        self._video_places = {key: self._place_videos(key) for key in videos}

    def episode_facts(self) -> pa.Table:
        return self._facts

    def columns(self, files: FileCache, episode_slot: int) -> tuple[str, Collection[str]]:
        return self._label, {*self._columns, "task_index"}

    def rows(self, files: FileCache, episode_slot: int, columns: Sequence[str]) -> pa.Table:
        keys = [key for key in columns if key != "task_index"]
        label, found = self._read(episode_slot, keys) if keys else ("", {})
        length = self.episodes.length[episode_slot]
        arrays = {"task_index": np.full(length, self.episodes.task_list[episode_slot])}
        for key, values in found.items():
            try:
                arrays[key] = to_column(np.asarray(values))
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
            return [
                _copied(picture)
                for run in np.split(frames, np.flatnonzero(np.diff(frames) > 1) + 1)
                for picture in self._read_pictures(episode_slot, camera, range(run[0], run[-1] + 1))
            ]
        episode = files.memory.get(
            (self.store.run_id, "pictures", camera.key, episode_slot),
            lambda: _EpisodePictures(self._read_pictures(episode_slot, camera)),
        )
        return [_copied(episode.pictures[frame]) for frame in frames.tolist()]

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
        return label, values

    def _read_pictures(
        self, episode_slot: int, camera: Feature, rows: range | None = None
    ) -> list[Picture]:
        label, found = self._read(episode_slot, [camera.key], rows)
        values = found[camera.key]
        if isinstance(values, pa.Array | pa.ChunkedArray):
            values = values.to_pylist()
        try:
            return [as_picture(value, camera) for value in values]
        except ValueError as error:  # NumPy's too, for a frame that is a ragged list.
            raise DataError(f"{label}: {error}") from None

    def _place_videos(self, key: str) -> list[VideoPlace]:
        """Places each episode. Those whose files have the same name lie there end to end."""
        names = [self._video_name(key, episode) for episode in self.episodes.index.tolist()]
        file_rows, first_rows = Counter[str](), []
        for name, length in zip(names, self.episodes.length.tolist(), strict=True):
            first_rows.append(file_rows[name])
            file_rows[name] += length
        return [
            VideoPlace(name, first, file_rows[name])
            for name, first in zip(names, first_rows, strict=True)
        ]

    def _video_name(self, key: str, episode: int) -> str:
        label, template = f"describe() of {self._label}", self._video_path
        if not template:
            raise DataError(
                f'{label} has videos but no video_path. Add it, or declare {key!r} as an "image".'
            )
        numbers = {"episode_index": episode, "episode_chunk": episode // self._chunks_size}
        try:
            name = posixpath.normpath(template.format(video_key=key, **numbers))
        except (KeyError, IndexError, ValueError, AttributeError) as error:
            raise DataError(
                f"{label} has the video_path {template!r}, which cannot be filled in ({error}). "
                "Use the placeholders video_key, episode_index and episode_chunk."
            ) from None
        if name.split("/")[0] in ("", "..") or "://" in template:
            raise DataError(
                f"{label} has the video_path {template!r}, which is outside the dataset. Make it "
                "a path below the dataset's folder."
            )
        return name


def _row_count(values: Any) -> int:
    try:
        return len(values)
    except TypeError:  # It is a scalar, or None.
        return 0


def _copied(picture: Picture) -> Picture:
    """Copies an array, which may be read-only, a view of an episode, or a buffer that is reused."""
    return picture.copy() if isinstance(picture, np.ndarray) else picture
