"""All that the catalog and the reader ask of a dataset, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa

from ingest.arrays import Ints
from ingest.config import DatasetConfig
from ingest.datasets.episodes import EpisodeTable
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import Info
from ingest.datasets.lerobot.diagnosis import misplaced
from ingest.datasets.tasks import TaskTable
from ingest.errors import DataError
from ingest.storage.files import File, Store
from ingest.video.video import Video

Map = Callable[..., Iterator[Any]]


class DatasetSource(ABC):
    """One stored dataset. It is pickled and sent to the workers, so it keeps no file open.

    A source only fetches. Shapes, timestamps and frames are checked after it, alike for every
    format. An episode is named by its slot in `episodes`. For a format of your own, subclass
    `EpisodeSource`, which needs only three plain methods.
    """

    episodes: EpisodeTable  # These two are there after `read_metadata`.
    task_table: TaskTable
    warnings: Sequence[str] = ()  # What `read_metadata` found wrong, and got past.

    def __init__(self, store: Store, config: DatasetConfig, info: Info) -> None:
        self.store, self.config, self.info = store, config, info

    @abstractmethod
    def read_metadata(self, cameras: Collection[str]) -> None:
        """Sets `episodes`, with the places of the videos in `cameras`, and `task_table`."""

    @abstractmethod
    def episode_facts(self) -> pa.Table:
        """The episode table as it is stored, for expressions. It has `episode_index`."""

    @abstractmethod
    def stored_columns(self, files: FileCache, episode_slot: int) -> tuple[str, Collection[str]]:
        """How a message names the place of an episode's rows, and the columns that it has."""

    @abstractmethod
    def stored_rows(self, files: FileCache, episode_slot: int, columns: Sequence[str]) -> pa.Table:
        """An episode's rows, of which there are as many as its length."""

    @abstractmethod
    def rows_version(self, files: FileCache, episode_slot: int) -> str:
        """Text that changes whenever an episode's rows may have."""

    @abstractmethod
    def stored_files(self, episode_slots: Ints) -> list[str]:
        """The names of the files that hold these episodes."""

    def stored_rows_of_many(
        self, files: FileCache, episode_slots: Ints, columns: Sequence[str], each: Map
    ) -> pa.Table | None:
        """Some episodes' rows, end to end. None if they have to be read one at a time."""

        def rows_of(slot: int) -> pa.Table | None:
            stored = self.stored_columns(files, slot)[1]
            if not all(key in stored for key in columns):
                return None
            return self.stored_rows(files, slot, columns).select(list(columns))

        tables = list(each(rows_of, episode_slots.tolist()))
        are_alike = all(own is not None and own.schema == tables[0].schema for own in tables)
        return pa.concat_tables(tables) if are_alike else None

    def rows_versions(self, files: FileCache, episode_slots: Ints, each: Map) -> list[str]:
        """Texts of which one changes whenever the rows of one of these episodes may have."""
        return sorted({*each(lambda slot: self.rows_version(files, slot), episode_slots.tolist())})

    def require_rows(self, episode_slot: int) -> None:
        """Raises a `DataError` if it is plain, without reading them, that the rows are missing."""
        self.episodes.data.file(episode_slot)

    def has_video(self, name: str) -> bool:
        return self.store.exists(name)

    def open_video(self, name: str, files: FileCache | None = None) -> File:
        """An MP4 file, by the name that `episodes` gives it. `files` may have a copy of it."""
        try:
            return files.open(self.store, name) if files else File(self.store, name)
        except DataError as error:
            path, features = self.info.video_path, self.info.features.values()
            templates = [(path, f.key) for f in features if path and f.declared["dtype"] == "video"]
            raise misplaced(self.store, name, "video_path", templates) or error from None

    def video_named(self, files: FileCache, name: str) -> Video:
        return files.memory.get(
            (self.store.run_id, name), lambda: files.index_video(self.open_video(name, files))
        )

    def video(self, files: FileCache, key: str, episode_slot: int) -> Video:
        placement = self.episodes.videos[key]
        video = self.video_named(files, placement.file(episode_slot))
        if video.track.hides_its_end:
            # Some muxers end the edit list where the last frame starts. If the rows need exactly
            # the frames that it hides, those were not cut off on purpose.
            cache_key = self.store.run_id, "whole", video.file.name
            whole = files.memory.get(cache_key, video.with_hidden_end)
            if len(whole.track.frame_pts) == placement.file_length[episode_slot]:
                return whole
        return video
