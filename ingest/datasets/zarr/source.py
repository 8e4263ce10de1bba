"""Reads a replay buffer in place: a folder or a zip file, and any videos beside it."""

import socket
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.datasets.chunked.array import StoredArray
from ingest.datasets.chunked.features import Declaration, declare, undeliverable, unreadable
from ingest.datasets.chunked.source import ArraySource
from ingest.datasets.chunked.tasks import TASK_NAMES, distinct, numbered, stated_tasks
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.pictures import Deferred, Footage, Pictures
from ingest.datasets.recordings import layouts
from ingest.datasets.recordings.scans import Scan
from ingest.datasets.recordings.source import Description, Recording
from ingest.datasets.videos import VideoFileSource, VideoPlace
from ingest.datasets.zarr import videos
from ingest.datasets.zarr.archive import Archive, scan_archive
from ingest.datasets.zarr.arrays import ZarrArray
from ingest.datasets.zarr.buffer import Buffer, path_of
from ingest.datasets.zarr.gaps import Stock, take_stock
from ingest.datasets.zarr.members import Folder, Members
from ingest.errors import DataError
from ingest.storage.files import File

_TIMESTAMPS = "data/timestamp"
_SMALL_CHUNK_ROWS = 32  # Larger chunks of numbers are kept in memory, for the next episodes.


class ZarrSource(ArraySource, VideoFileSource):
    """Episodes that are ranges of the rows of a buffer's arrays."""

    format = "zarr"
    shares_files = True

    def describe(self, files: FileCache) -> Description:
        self._is_zip, self._root = self.store.info().is_file, ""
        if not self._is_zip:
            names = [entry.base_name for entry in self.store.entries()]
            self._root = layouts.zarr_root(self.store, names) or ""
            self._is_zip = self._root.endswith(".zip")
        self._buffer = buffer = Buffer.read(files, self._members(files))
        self._stocks: dict[str, Stock] = {}
        if buffer.ends[-1] < buffer.rows and not self.trims:
            raise DataError(
                f"{self._members(files).label('meta/episode_ends')} ends at {buffer.ends[-1]:,}, "
                f"but the arrays have {buffer.rows:,} rows. Give it the running total of the "
                "episodes' lengths. If the last episode was never finished, set format_args: "
                "{trim: true} on this dataset to leave its rows out."
            )
        features = {key: self._declare(files, key) for key in buffer.arrays}
        features |= {key: unreadable(fault) for key, fault in buffer.faults.items()}
        if self._root:
            features = videos.declare_videos(self.store, len(buffer.ends)) | features
        is_umi = "robot0_eef_rot_axis_angle" in features  # It has the rate of its GoPro.
        return Description(features, self._stated_rate(files), 59.94 if is_umi else 10)

    def scan(self, file: File) -> Scan:
        return scan_archive(file)

    def list_episodes(self, files: FileCache, cameras: Collection[Feature]) -> Iterator[Recording]:
        buffer, members, features = self._buffer, self._members(files), self.info.features
        used = [*cameras, *(f for f in features.values() if f.kind in ("number", "string"))]
        stocks = {}
        for key in (feature.key for feature in used if feature.key in buffer.arrays):
            with suppress(DataError):  # It is raised again if the array is read.
                stocks[key] = self._stock(files, key)
        self._stocks, facts, rows = stocks, buffer.facts(files, members), buffer.rows
        texts = [key for key in TASK_NAMES if key in features and features[key].kind == "string"]
        self._task_key = texts[0] if texts else ""
        for episode in range(len(buffer.ends)):
            start, stop = buffer.rows_of(episode)
            own = {name: values[episode] for name, values in facts.items()}
            try:
                if stop > rows:
                    raise DataError(
                        f"{members.label('meta/episode_ends')} has it end at row {stop:,}, but the "
                        f"arrays have {rows:,} rows. Correct that, or restore the arrays."
                    )
                tasks = distinct(self._values(files, episode, texts[0]) if texts else ())
                tasks = stated_tasks(own, self._task_key, tasks)
                yield Recording(self._root, stop - start, tasks=tasks, facts=own)
            except DataError as error:
                yield Recording(self._root, facts=own, fault=str(error))

    def read(
        self, files: FileCache, episode_slot: int, keys: Sequence[str]
    ) -> Mapping[str, NDArray[Any]]:
        return {key: self._values(files, episode_slot, key) for key in keys}

    def task_numbers(self, files: FileCache, episode_slot: int) -> Ints:
        return numbered(self._values(files, episode_slot, self._task_key))

    def rows_version(self, files: FileCache, episode_slot: int) -> str:
        features = self.info.features
        versions = [s.version for key, s in self._stocks.items() if not features[key].is_camera]
        return "|".join([*dict.fromkeys(versions), str(self._buffer.rows_of(episode_slot))])

    def stored_files(self, episode_slots: Ints) -> list[str]:
        return [""] if self._is_zip and not self._root else self.store.files_under("")

    def camera_rows(self, files: FileCache, episode_slot: int, key: str) -> tuple[StoredArray, int]:
        return self._array(files, key), self._buffer.rows_of(episode_slot)[0]

    def camera_version(self, files: FileCache, episode_slot: int, key: str) -> str:
        stock, rows = self._stock(files, key), self._buffer.rows_of(episode_slot)
        if stock.has_gaps[episode_slot]:
            self._array(files, key).require_stored(*rows)
        return f"{stock.version}|{rows}"

    def video_place(self, episode_slot: int, key: str) -> VideoPlace:
        name = videos.video_name(episode_slot, key)
        return VideoPlace(name, 0, int(self.episodes.length[episode_slot]))

    def pictures(
        self, files: FileCache, episode_slot: int, camera: Feature, frames: Ints
    ) -> Pictures:
        if camera.is_video:
            return self.clips(files, episode_slot, camera.key, frames)
        return super().pictures(files, episode_slot, camera, frames)

    def deferred_pictures(
        self, files: FileCache, episode_slot: int, camera: Feature, frames: Ints
    ) -> Pictures | Sequence[Deferred]:
        read = self.pictures if camera.is_video else super().deferred_pictures
        return read(files, episode_slot, camera, frames)

    def footage(self, files: FileCache, episode_slot: int, camera: Feature) -> Footage:
        if not camera.is_video:
            return super().footage(files, episode_slot, camera)
        found = self.locate(files, episode_slot, camera.key)
        video, rows = found.video, int(self.episodes.length[episode_slot])
        times = videos.frame_times(found, rows, self.info.fps)
        gops = self._gops(found, episode_slot, camera.key)
        identity, version = (video.file.name,), video.file.version()
        return Footage(len(found.frames), identity, version, video.track.gop, times, gops=gops)

    def probe_gop(self, episode_slot: int, camera: Feature) -> int:
        if not camera.is_video:
            return super().probe_gop(episode_slot, camera)
        file = self.open_video(videos.video_name(episode_slot, camera.key))
        return videos.rows_per_gop(file, self.info.fps)

    def _members(self, files: FileCache) -> Members:
        if self._is_zip:
            return Archive(self.file(files, self._root), self.scanned(files, self._root))
        return Folder(files, self.store, self._root, self.follows_symlinks)

    def _bare_array(self, files: FileCache, key: str, stock: Stock | None = None) -> ZarrArray:
        is_sparse = key in self.sparse or bool(stock and stock.is_left_out)
        members, metadata = self._members(files), self._buffer.arrays[key]
        newest_ns = stock.newest_ns if stock and stock.host == socket.gethostname() else 0
        return ZarrArray(files, members, path_of(key), key, metadata, is_sparse, newest_ns)

    def _array(self, files: FileCache, key: str) -> ZarrArray:
        """Returns an array, if it has a row for each step."""

        def load() -> ZarrArray:
            array, rows = self._bare_array(files, key, self._stock(files, key)), self._buffer.rows
            needed = min(rows, (ends := self._buffer.ends)[-1])
            if rows == ends[-1] and array.shape[0] - rows == len(ends) > 1:
                raise DataError(  # To trim it would shift each episode by one more row.
                    f"{array.label} has {array.shape[0]:,} rows for {rows:,} steps, which is one "
                    "more for each episode, such as its final observation. Remove each episode's "
                    "spare row, or leave the array out of sample.streams."
                )
            if array.shape[0] < needed or (array.shape[0] != rows and not self.trims):
                advice = " If the spare rows come last, set format_args: {trim: true} instead."
                raise DataError(
                    f"{array.label} has {array.shape[0]:,} rows, but the episodes have {rows:,} "
                    f"steps. Cut the arrays to one length.{advice * (array.shape[0] > rows)}"
                )
            return array

        return files.memory.get((self.store.run_id, "array", key), load)

    def _stock(self, files: FileCache, key: str) -> Stock:
        def take() -> Stock:
            array, buffer = self._bare_array(files, key), self._buffer
            inventory = self._members(files).inventory(path_of(key))
            is_camera = self.info.features[key].is_camera
            return take_stock(array, buffer.arrays[key], inventory, buffer.ends, is_camera)

        return self._stocks.get(key) or files.memory.get((self.store.run_id, "stock", key), take)

    def _values(self, files: FileCache, episode: int, key: str) -> NDArray[Any]:
        array, (start, stop) = self._array(files, key), self._buffer.rows_of(episode)
        if (size := array.rows_per_chunk) <= _SMALL_CHUNK_ROWS or start == stop:
            return self.checked_values(array, array.read(start, stop))
        parts = []
        for first in range(start - start % size, stop, size):
            load = partial(array.read, first, min(first + size, array.shape[0]))
            chunk = files.memory.get((self.store.run_id, "chunk", key, first), load)
            parts.append(chunk[max(0, start - first) : stop - first])
        return self.checked_values(array, np.concatenate(parts))

    def _declare(self, files: FileCache, key: str) -> Declaration:
        metadata, rows = self._buffer.arrays[key], self._buffer.rows
        if metadata.is_pickled:
            return undeliverable("an array of Python objects, in binary")
        try:
            array = self._bare_array(files, key)
        except DataError as error:
            return unreadable(error)
        declared = declare([array])
        if declared["dtype"] != "image" and abs(array.shape[0] - rows) > max(1, rows // 2):
            return undeliverable(f"an array of {array.shape[0]:,} rows, for {rows:,} steps")
        return declared

    def _stated_rate(self, files: FileCache) -> float | None:
        """Returns the rate of the first episode's timestamps, if they lie on a regular grid."""
        metadata = self._buffer.arrays.get(_TIMESTAMPS)
        if metadata is None or metadata.dtype.kind != "f" or metadata.shape[1:] not in ((), (1,)):
            return None
        with suppress(DataError):
            count = min(int(self._buffer.ends[0]), metadata.shape[0])
            steps = np.diff(self._bare_array(files, _TIMESTAMPS).read(0, count).ravel())
            # A step of a second or more is more likely in another unit.
            if len(steps) and 0 < (step := steps.mean()) < 1 and np.ptp(steps) < 0.01 * step:
                return round(1 / float(step), 2)
        return None
