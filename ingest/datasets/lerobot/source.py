"""What LeRobot's two kinds of storage share: the metadata, the videos and the images."""

import json
from abc import abstractmethod
from collections.abc import Collection, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.lerobot import meta
from ingest.datasets.lerobot.diagnosis import misplaced
from ingest.datasets.lerobot.episodes import PlacedEpisodes, read_episodes
from ingest.datasets.lerobot.images import ImageColumn
from ingest.datasets.lerobot.prepared import applied_turn, read_origin, stale_columns
from ingest.datasets.lerobot.spans import FileEntries
from ingest.datasets.parquet import to_array
from ingest.datasets.pictures import Footage, Pictures
from ingest.datasets.row_faults import RowFaults
from ingest.datasets.rows import open_table
from ingest.datasets.source import BULK_IMAGE_GOP
from ingest.datasets.tasks import TaskTable
from ingest.datasets.videos import Spans, VideoFileSource, VideoPlace
from ingest.errors import DataError
from ingest.storage.files import File
from ingest.video.track import Video


class LeRobotSource(VideoFileSource):
    """A dataset whose meta/ folder is LeRobot's. A subclass reads the rows."""

    info: meta.LeRobotInfo
    episodes: PlacedEpisodes
    is_self_describing = True

    def read_metadata(self, cameras: Collection[Feature]) -> None:
        store, info, config = self.store, self.info, self.config
        self.warnings = []
        videos = [camera.key for camera in cameras if camera.is_video]
        self.episodes = episodes = read_episodes(
            store, info, videos, config.skip_unfinished_files, self._recount_empty
        )
        if not (episodes.length.any() or episodes.faults or episodes.unfinished_files):
            raise meta.nothing_recorded(store, "its episode table lists no frames")
        label, texts = meta.read_task_texts(store, info)
        are_informative = meta.are_lists_informative(texts, episodes)
        self.task_table = TaskTable(label, texts, config.task_from, are_informative)
        self.warnings = [*self._unrepeated_turns(cameras), *self.warnings]

    def episode_facts(self) -> pa.Table:
        return meta.read_facts(self.store, self.info)

    @abstractmethod
    def count_rows(self, episodes: PlacedEpisodes, episode_slots: list[int]) -> dict[int, int]:
        """Counts some episodes' stored rows, by slot. Leaves out those that cannot be counted."""

    def original_numbers(self) -> Ints:
        origin = read_origin(self.store)
        if origin and len(origin.source_episodes) == len(self.episodes.index):
            return np.array(origin.source_episodes)
        return self.episodes.index

    def require_rows(self, episode_slot: int) -> None:
        self.episodes.data.file(episode_slot)

    def starts_shared_file(self, episode_slots: Ints) -> NDArray[np.bool_]:
        data = self.episodes.data
        is_shared = data.file_length[episode_slots] > self.episodes.length[episode_slots]
        starts: NDArray[np.bool_] = np.diff(data.offset[episode_slots], prepend=np.inf) <= 0
        return is_shared & starts

    def footage(self, files: FileCache, episode_slot: int, camera: Feature) -> Footage:
        if camera.is_video:
            return super().footage(files, episode_slot, camera)
        data, episode = self.episodes.data, int(self.episodes.index[episode_slot])
        # The offset places the rows in a file that has no episode_index.
        identity = data.file(episode_slot), episode, int(data.offset[episode_slot])
        version = self.rows_version(files, episode_slot)
        version += self._images(files, episode_slot, camera.key).version
        return Footage(int(self.episodes.length[episode_slot]), identity, version)

    def row_faults(
        self, files: FileCache, episode_slot: int, keys: Collection[str]
    ) -> dict[str, RowFaults]:
        """Returns the rows that were stale in the recording that `prepare` converted."""
        marked = {k: column for k, column in stale_columns(self.info.features).items() if k in keys}
        if not marked:
            return {}
        wanted, locators = [c.key for c in marked.values()], ("episode_index", "frame_index")
        with open_table(files, self, episode_slot, wanted, locators) as table:
            flags = {key: to_array(table[column.key], column) for key, column in marked.items()}
        return {
            key: RowFaults(is_stale.astype(bool), partial(_explain_stale, key, marked[key].key))
            for key, is_stale in flags.items()
            if is_stale.any()
        }

    def pictures(
        self, files: FileCache, episode_slot: int, camera: Feature, frames: Ints
    ) -> Pictures:
        if camera.is_video:
            return self.clips(files, episode_slot, camera.key, frames)
        images = self._images(files, episode_slot, camera.key)
        return [images.read(row) for row in frames.tolist()]

    def probe_gop(self, episode_slot: int, camera: Feature) -> int:
        return super().probe_gop(episode_slot, camera) if camera.is_video else BULK_IMAGE_GOP

    def video_place(self, episode_slot: int, key: str) -> VideoPlace:
        placement = self.episodes.videos[key]
        first_row, file_rows = placement.offset[episode_slot], placement.file_length[episode_slot]
        return VideoPlace(placement.file(episode_slot), int(first_row), int(file_rows))

    def open_video(self, name: str, files: FileCache | None = None) -> File:
        try:
            return super().open_video(name, files)
        except DataError as error:
            path, features = self.info.video_path, self.info.features.values()
            templates = [(path, f.key) for f in features if path and f.declared["dtype"] == "video"]
            raise misplaced(self.store, name, "video_path", templates) or error from None

    def find_spans(
        self, files: FileCache, episode_slot: int, key: str, place: VideoPlace, video: Video
    ) -> Spans:
        placement = self.episodes.videos[key]
        if placement.start_s is None:  # The table gives no times, as in v2.
            return super().find_spans(files, episode_slot, key, place, video)
        return files.memory.get(
            (self.store.run_id, "spans", key, place.name),
            lambda: FileEntries(files, self, placement, episode_slot, video).spans(),
        )

    def _unrepeated_turns(self, cameras: Collection[Feature]) -> Iterator[str]:
        """Warns of each camera that `prepare` has turned, unless the config says so."""
        for camera in cameras:
            given = self.config.pictures.get(camera.key)
            if (turn := applied_turn(camera)) and not (given and given.applied):
                entry = json.dumps({camera.key: turn.model_dump(exclude_defaults=True)})
                yield (
                    f"`ingest prepare` has rotated or flipped {camera.key!r} already. For serving "
                    f"to do the same to the robot's frames, set pictures: {entry} on this dataset."
                )

    def _images(self, files: FileCache, episode_slot: int, key: str) -> ImageColumn:
        def load() -> ImageColumn:
            locators = "episode_index", "frame_index"
            with open_table(files, self, episode_slot, [key], locators) as table:
                return ImageColumn(files, self.store, key, table[key])

        return files.memory.get((self.store.run_id, "image column", key, episode_slot), load)

    def _recount_empty(self, episodes: PlacedEpisodes) -> dict[int, int]:
        """Returns the lengths of the episodes that are listed as empty but have rows, by slot.

        Any other wrong length shows when its episode is read. These would never be read.
        """
        is_empty = (episodes.length == 0) & ~np.isin(episodes.index, self.config.exclude_episodes)
        is_empty[[*episodes.faults, *episodes.unfinished_slots]] = False
        if not (slots := np.flatnonzero(is_empty).tolist()):
            return {}
        counts = self.count_rows(episodes, slots)
        lengths = {slot: count for slot, count in counts.items() if count}
        findings = {
            "but they have rows, which are used": sorted(lengths),
            "and their data file is too damaged to confirm it": sorted({*slots} - {*counts}),
        }
        self.warnings = [
            f"the episode table gives the length 0 to the episodes "
            f"{episodes.index[found[:20]].tolist()}, {finding}. Correct that, or add them to "
            "exclude_episodes."
            for finding, found in findings.items()
            if found
        ]
        return lengths


def _explain_stale(key: str, column: str, row: int) -> str:
    return (
        f"{key!r} is stale in row {row}, as the column {column!r} says: the recording had no "
        "recent message of it. Set mixture.on_error: skip to leave out the samples that see such a "
        "row, or prepare the recording again with a higher max_age_s."
    )
