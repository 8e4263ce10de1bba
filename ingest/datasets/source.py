"""The interface of a dataset, whatever its format: rows and pictures."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.config import DatasetConfig
from ingest.datasets.episodes import EpisodeTable
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import Info
from ingest.datasets.pictures import Deferred, Footage, PictureHint, Pictures, size_of
from ingest.datasets.row_faults import RowFaults
from ingest.datasets.tasks import TaskTable
from ingest.storage.files import Store
from ingest.video.clips import Clip

Map = Callable[..., Iterator[Any]]
# Where one image costs a read of its whole episode or row group, runs of frames are drawn as they
# are from a long GOP.
BULK_IMAGE_GOP = 256


class DatasetSource(ABC):
    """One stored dataset. For a format of your own, `EpisodeSource` is the simpler base class.

    A source only fetches. Shapes and timestamps are validated, and pictures are decoded, alike for
    every format. A format implements the abstract methods, and overrides the others only where it
    can do better. Any method may raise `DataError`, which `on_error: skip` skips.

    A source is pickled and sent to the workers, where several threads call it. So it keeps open
    files and indexes in `files.memory`, under keys that start with `store.run_id`.

    A subclass that `format` names is constructed with the store, the config and `format_args`.

    Args:
        store: The dataset's folder.
        config: Its entry in the mixture.
        info: Its frame rate and features.
    """

    episodes: EpisodeTable  # `read_metadata` sets these three.
    task_table: TaskTable
    warnings: Sequence[str] = ()
    # Whether `columns` and `rows` show what is stored, so that undeclared features can be inferred.
    is_self_describing = False
    # Whether neighbouring episodes lie in one file or chunk, so that shards keep them together.
    shares_files: bool = False
    picture_hints: Mapping[str, PictureHint] = {}  # By camera.

    def __init__(self, store: Store, config: DatasetConfig, info: Info) -> None:
        self.store, self.config, self.info = store, config, info

    @property
    def identity(self) -> tuple[object, ...]:
        """The dataset's part of a cache key: its location, and how it is read."""
        if self.config.format in (None, "lerobot"):
            return self.store.identity
        return *self.store.identity, self.config.format, json.dumps(self.config.format_args)

    @abstractmethod
    def read_metadata(self, cameras: Collection[Feature]) -> None:
        """Sets `episodes`, `task_table` and `warnings`.

        Args:
            cameras: The cameras that are in use. No other video is asked for.
        """

    @abstractmethod
    def episode_facts(self) -> pa.Table:
        """Returns what expressions may use of each episode, in a table with `episode_index`."""

    @abstractmethod
    def columns(self, files: FileCache, episode_slot: int) -> tuple[str, Collection[str]]:
        """Lists an episode's columns. Standard ones that it lacks are derived.

        Args:
            files: This process's caches.
            episode_slot: The episode's index in `episodes`.

        Returns:
            The name of the rows' place for messages, and the keys of the columns.
        """

    @abstractmethod
    def rows(self, files: FileCache, episode_slot: int, columns: Sequence[str]) -> pa.Table:
        """Reads an episode's numbers and text.

        Args:
            files: This process's caches.
            episode_slot: The episode's index in `episodes`.
            columns: Some of the keys that `columns` lists.

        Returns:
            A table with as many rows as the episode's length.
        """

    @abstractmethod
    def pictures(
        self, files: FileCache, episode_slot: int, camera: Feature, frames: Ints
    ) -> Pictures:
        """Reads some frames of a camera, and decodes nothing.

        Args:
            files: This process's caches.
            episode_slot: The episode's index in `episodes`.
            camera: The camera's feature.
            frames: Distinct and ascending. They count from the episode's first frame.

        Returns:
            For a video, clips whose `wanted` holds indices into `frames`. Otherwise an image file
            or a writable array for each frame, as `pictures.as_picture` validates them.
        """

    @abstractmethod
    def rows_version(self, files: FileCache, episode_slot: int) -> str:
        """Returns text that changes whenever an episode's rows may have. Caches are keyed by it.

        Args:
            files: This process's caches.
            episode_slot: The episode's index in `episodes`.
        """

    def deferred_pictures(
        self, files: FileCache, episode_slot: int, camera: Feature, frames: Ints
    ) -> Pictures | Sequence[Deferred]:
        """Is `pictures` for the loader, which calls a `Deferred` only as it draws the frame.

        A source of large arrays overrides it, so that a block does not hold them all at once.

        Args:
            files: This process's caches.
            episode_slot: The episode's index in `episodes`.
            camera: The camera's feature.
            frames: As for `pictures`.
        """
        return self.pictures(files, episode_slot, camera, frames)

    def footage(self, files: FileCache, episode_slot: int, camera: Feature) -> Footage:
        """Describes a camera's frames of an episode. By default each row has one, of its version.

        Args:
            files: This process's caches.
            episode_slot: The episode's index in `episodes`.
            camera: The camera's feature.

        Returns:
            The number of frames, their cache key and, if they have a clock, their times.
        """
        length, episode = self.episodes.length[episode_slot], self.episodes.index[episode_slot]
        return Footage(int(length), (int(episode),), self.rows_version(files, episode_slot))

    def row_faults(
        self, files: FileCache, episode_slot: int, keys: Collection[str]
    ) -> dict[str, RowFaults]:
        """Finds single rows that no sample may see, such as those whose message is too old.

        Args:
            files: This process's caches.
            episode_slot: The episode's index in `episodes`.
            keys: The features that are in use, cameras included.

        Returns:
            The faults by key, for those of `keys` that have any.
        """
        return {}

    def probe_gop(self, episode_slot: int, camera: Feature) -> int:
        """Returns how many neighbouring frames are cheap to read together, as a GOP or a chunk is.

        The plan draws runs of frames from each such stretch, so this decides the sample order.

        Args:
            episode_slot: The index in `episodes` of a typical episode.
            camera: The camera's feature.
        """
        return 1

    def picture_size(
        self, files: FileCache, episode_slot: int, camera: Feature
    ) -> tuple[int, int] | None:
        """Returns the stored height and width of a camera's first frame, or None if it is damaged.

        Args:
            files: This process's caches.
            episode_slot: The episode's index in `episodes`.
            camera: The camera's feature.
        """
        (first,) = self.pictures(files, episode_slot, camera, np.zeros(1, np.int64))
        return None if isinstance(first, Clip) else size_of(first)

    def require_rows(self, episode_slot: int) -> None:  # noqa: B027
        """Checks that an episode's rows exist, if that is possible without reading them.

        Args:
            episode_slot: The episode's index in `episodes`.

        Raises:
            DataError: They are missing.
        """

    def stored_files(self, episode_slots: Ints) -> list[str]:
        """Returns the names of the files that hold some episodes. By default that is all files.

        Args:
            episode_slots: Indices into `episodes`.
        """
        return self.store.files_under("")

    def original_numbers(self) -> Ints:
        """Returns each episode's number, or in a prepared dataset the number that it had before."""
        return self.episodes.index

    def rows_of_many(
        self, files: FileCache, episode_slots: Ints, columns: Sequence[str], io_map: Map
    ) -> pa.Table | None:
        """Reads several episodes' rows, for a scan of the whole dataset.

        Args:
            files: This process's caches.
            episode_slots: Indices into `episodes`.
            columns: The keys to read.
            io_map: The `map` to read with, which may use threads.

        Returns:
            The rows end to end, or None if the episodes lack columns or differ in their types.
        """

        def rows_of(slot: int) -> pa.Table | None:
            stored = self.columns(files, slot)[1]
            if not all(key in stored for key in columns):
                return None
            return self.rows(files, slot, columns).select(list(columns))

        tables = list(io_map(rows_of, episode_slots.tolist()))
        are_alike = all(table is not None and table.schema == tables[0].schema for table in tables)
        return pa.concat_tables(tables) if are_alike else None

    def rows_versions(self, files: FileCache, episode_slots: Ints, io_map: Map) -> list[str]:
        """Returns texts of which one changes whenever the rows of one of some episodes may have.

        Args:
            files: This process's caches.
            episode_slots: Indices into `episodes`.
            io_map: The `map` to read with, which may use threads.
        """
        slots = episode_slots.tolist()
        return sorted({*io_map(lambda slot: self.rows_version(files, slot), slots)})

    def starts_shared_file(self, episode_slots: Ints) -> NDArray[np.bool_]:
        """Returns whether each episode is the first of these in a data file that holds several.

        Args:
            episode_slots: Ascending indices into `episodes`.
        """
        return np.zeros(len(episode_slots), bool)
