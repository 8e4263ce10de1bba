"""The base class for a format of the user's own."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ingest.arrays import Ints
from ingest.config import DatasetConfig
from ingest.datasets import listing
from ingest.datasets.features import ID_COLUMNS
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import parse_info, parsing
from ingest.datasets.lerobot.episodes import table_of
from ingest.datasets.lerobot.info import LeRobotInfo
from ingest.datasets.lerobot.templates import Template
from ingest.datasets.parquet import to_column
from ingest.datasets.source import DatasetSource
from ingest.datasets.tasks import TaskTable
from ingest.errors import DataError
from ingest.storage.files import Store


class EpisodeSource(DatasetSource):
    """Reads a dataset an episode at a time. Name your subclass in a dataset's `format`.

    `self.path` is the dataset's path. An instance is pickled, and is called from several threads.
    Raise `ingest.DataError` for a faulty episode, so that `on_error: skip` can pass over it.
    """

    def __init__(self, store: Store, config: DatasetConfig) -> None:
        self.path = store.location
        self._about = f"{type(self).__name__} for {store.location}"
        declared = dict(self.describe())
        self._columns = set(declared.get("features", ())) - set(ID_COLUMNS)
        with parsing(f"describe() of {self._about}"):
            video = Template.parse(declared["video_path"]) if declared.get("video_path") else None
            rows = Template.parse("episode {episode_index}")
            layout = {
                "chunks_size": 1000,
                "data_path": rows,
                "video_path": video,
                "is_lance": False,
            }
            common = parse_info(declared, config.pixels, "v2.1", "describe()")
            info = LeRobotInfo(**vars(common), **layout, declares_episodes=True)
        super().__init__(store, config, info)

    @abstractmethod
    def describe(self) -> Mapping[str, Any]:
        """`fps` and `features` as in LeRobot's meta/info.json, and `video_path` for MP4 files."""

    @abstractmethod
    def list_episodes(self) -> Iterable[Mapping[str, Any]]:
        """Each episode's `episode_index`, `length` and `task`, and any facts for expressions."""

    @abstractmethod
    def read_episode(self, episode_index: int, keys: Sequence[str]) -> Mapping[str, Any]:
        """For each key an array with a row per frame or, for an image, each frame's PNG or JPEG."""

    def version(self, episode_index: int) -> str:
        """Text that changes with the episode. Override it, and caches will outlast a run."""
        return self.store.run_id

    def read_metadata(self, cameras: Collection[str]) -> None:
        entries = [dict(entry) for entry in self.list_episodes()]
        if not entries:
            raise DataError(f"list_episodes() of {self._about} gave no episodes. Check the path.")
        for entry in entries:
            if missing := {"episode_index", "length", "task"} - entry.keys():
                raise DataError(
                    f"list_episodes() of {self._about} gave an entry without {sorted(missing)}. "
                    "Add that to each."
                )
            entry["tasks"] = [entry["task"]]
        self._facts = listing.facts_table(entries)
        listed = listing.from_entries(entries, f"list_episodes() of {self._about}")
        self.episodes = table_of(listed, self.store, self.info, cameras)
        texts = dict(enumerate(self.episodes.task_lists))
        self.task_table = TaskTable(self._about, texts, None, are_lists_informative=True)

    def episode_facts(self) -> pa.Table:
        return self._facts

    def stored_columns(self, files: FileCache, episode_slot: int) -> tuple[str, Collection[str]]:
        return self._about, {*self._columns, "task_index"}

    def stored_rows(self, files: FileCache, episode_slot: int, columns: Sequence[str]) -> pa.Table:
        keys = [key for key in columns if key != "task_index"]
        found = self.read_episode(int(self.episodes.index[episode_slot]), keys) if keys else {}
        length = int(self.episodes.length[episode_slot])
        arrays = {"task_index": np.full(length, self.episodes.task_list[episode_slot])}
        for key in keys:
            if len(found.get(key, ())) != length:
                raise DataError(
                    f"read_episode() of {self._about} gave {len(found.get(key, ()))} rows of "
                    f"{key!r}, but the episode's length is {length}. Correct one of the two."
                )
            values, is_image = found[key], self.info.features[key].is_image
            try:
                arrays[key] = pa.array(values) if is_image else to_column(np.asarray(values))
            except (pa.ArrowException, ValueError) as error:
                form = "each frame as the bytes of a PNG or JPEG" if is_image else "one array"
                raise DataError(
                    f"read_episode() of {self._about} gave {key!r} in a form that is not read "
                    f"({error}). Give {form}."
                ) from None
        return pa.table(arrays)

    def rows_version(self, files: FileCache, episode_slot: int) -> str:
        return self.version(int(self.episodes.index[episode_slot]))

    def stored_files(self, episode_slots: Ints) -> list[str]:
        return self.store.files_under("")
