"""Open parquet files, row groups and video indexes, cached."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ingest.catalog import DatasetEntry
from ingest.config import LoaderConfig
from ingest.errors import DataError
from ingest.formats.mp4 import Track, read_track
from ingest.formats.parquet import ParquetFile
from ingest.formats.storage import File
from ingest.read.cache import DiskCache, MemoryCache
from ingest.read.cached_files import RemoteFiles

_LARGE_GROUP_BYTES = 4 << 20
_LARGE_VIDEO_BYTES = 32 << 20
# What a mapped table counts as: little memory, but a process may hold only so many mappings.
_MAPPED_BYTES = 64 << 10


@dataclass(frozen=True)
class Video:
    file: File
    track: Track
    nbytes: int

    def with_hidden_end(self) -> "Video":
        track = self.track.with_hidden_end()
        return Video(self.file, track, track.nbytes)


@dataclass(frozen=True)
class _RowGroup:
    table: pa.Table
    spans: dict[int, list[tuple[int, int]]]  # Each episode's stretches of rows: start and count.
    nbytes: int


class Files:
    def __init__(self, loader: LoaderConfig, copied: Sequence[DatasetEntry] = ()) -> None:
        """What is read of the `copied` datasets is kept on this node, if they are remote."""
        self._open = RemoteFiles(loader, copied).open
        self.memory = MemoryCache(loader.cache_mb << 20)
        self._disk = DiskCache(loader.cache_dir, int(loader.cache_dir_gb * 2**30))

    def video(self, dataset: DatasetEntry, key: str, episode_slot: int) -> Video:
        placement = dataset.episodes.videos[key]
        video = self.video_named(dataset, placement.file(episode_slot))
        if video.track.hides_its_end:
            # Some muxers end the edit list where the last frame starts. If the rows need exactly
            # the frames that it hides, those were not cut off on purpose.
            whole = self.memory.get(
                (dataset.number, "whole", video.file.name), video.with_hidden_end
            )
            if len(whole.track.frame_pts) == placement.file_length[episode_slot]:
                return whole
        return video

    def video_named(self, dataset: DatasetEntry, name: str) -> Video:
        return self.memory.get(
            (dataset.number, name), lambda: self._index(self._open(dataset.store, name))
        )

    def parquet(self, dataset: DatasetEntry, episode_slot: int) -> ParquetFile:
        name = dataset.episodes.data.file(episode_slot)
        return self.memory.get(
            (dataset.number, name), lambda: ParquetFile(self._open(dataset.store, name))
        )

    def rows(self, dataset: DatasetEntry, episode_slot: int, columns: Sequence[str]) -> pa.Table:
        """An episode's rows. Trusts the file's episode_index over the episode table's offsets."""
        file, episodes = self.parquet(dataset, episode_slot), dataset.episodes
        episode, length = int(episodes.index[episode_slot]), int(episodes.length[episode_slot])
        if "episode_index" not in file.columns:
            table = file.read(columns)
            if table.num_rows == episodes.data.file_length[episode_slot]:
                table = table.slice(episodes.data.offset[episode_slot], length)
        else:
            groups = [self._group(dataset, file, g, columns) for g in file.groups_of(episode)]
            pieces = [g.table.slice(*span) for g in groups for span in g.spans.get(episode, ())]
            if not pieces:
                raise DataError(
                    f"{file.file.label} has no rows of episode {episode}, though the episode table "
                    "points there. Correct the table, or the file's episode_index."
                )
            table = pa.concat_tables(pieces)
        if table.num_rows != length:
            raise DataError(
                f"{file.file.label} has {table.num_rows} rows of it, but the episode table gives "
                f"the length {length}. Correct the table."
            )
        return table

    def _index(self, file: File) -> Video:
        if file.size < _LARGE_VIDEO_BYTES:
            track = read_track(file)
            return Video(file, track, track.nbytes)
        table, nbytes = self._unpacked(file.version(), lambda: read_track(file).to_table())
        return Video(file, Track.from_table(table), nbytes)

    def _unpacked(self, key: str, unpack: Callable[[], pa.Table]) -> tuple[pa.Table, int]:
        """A large table, mapped from the disk if it can be, and the memory that it counts as."""
        if (mapped := self._disk.find(key)) is None:
            table = unpack()
            if (mapped := self._disk.put(key, table)) is None:
                return table, table.nbytes
        return mapped, _MAPPED_BYTES

    def _group(
        self, dataset: DatasetEntry, file: ParquetFile, group: int, columns: Sequence[str]
    ) -> _RowGroup:
        def load() -> _RowGroup:
            if file.group_bytes(group, columns) < _LARGE_GROUP_BYTES:
                table = file.read(columns, group)
                return _RowGroup(table, _spans(table, file), table.nbytes)
            key = f"{file.file.version()}|{group}|{sorted(columns)}"
            table, nbytes = self._unpacked(key, lambda: file.read(columns, group))
            spans = _spans(table, file)
            return _RowGroup(table, spans, nbytes + 200 * len(spans))

        return self.memory.get((dataset.number, file.file.name, group, *columns), load)


def _spans(table: pa.Table, file: ParquetFile) -> dict[int, list[tuple[int, int]]]:
    column = table["episode_index"]
    if hasattr(column.type, "value_type"):
        column = pa.compute.list_flatten(column)
    episode = column.to_numpy()
    if len(episode) != table.num_rows or episode.dtype.kind not in "iuf":
        raise file.file.damaged("LeRobot data", "episode_index is not one number per row")
    starts = np.flatnonzero(np.append(True, episode[1:] != episode[:-1])[: len(episode)])
    spans: dict[int, list[tuple[int, int]]] = {}
    counts = np.diff(starts, append=len(episode))
    for number, start, count in zip(
        *(a.tolist() for a in (episode[starts], starts, counts)), strict=True
    ):
        spans.setdefault(number, []).append((start, count))
    return spans
