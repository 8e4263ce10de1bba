"""The frame cache: camera frames as they are after decoding and resizing, on the node's disk."""

import dataclasses
import functools
import math
import time
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.catalog import Catalog, DatasetEntry
from ingest.config.secrets import scrubbed
from ingest.datasets.pictures import Footage
from ingest.samples.cameras.scaler import scaler_identity
from ingest.samples.read.tasks import DecodeTask, Output, Outputs
from ingest.storage.cache import paths
from ingest.storage.cache.node_cache import CacheNamespace, NodeCache, file_name
from ingest.storage.cache.note import read_holding
from ingest.storage.cache.slots import SlotFile
from ingest.video.clips import Clip

# One cache file holds about so many neighbouring frames, in whole GOPs. It is admitted or refused
# whole, since a GOP with one missing frame has to be decoded much as if all were missing.
_FRAMES_PER_FILE, _MAX_FRAMES_PER_FILE = 256, 1024
_MIN_FILES = 64  # For a dataset that does not fit. See `_frames_per_file`.
_PAUSE_S = 30.0  # For so long after the disk refused a write, nothing is decoded just to be kept.

Cameras = Mapping[str, NDArray[Any]]  # A block's arrays of [samples, *shape], by stream.
Destinations = dict[int, list[int]]  # By frame: indices among a stream's frames in the block.


class CachedFootage:
    """The cache files of one camera stream's frames of one episode, for the time of one block."""

    def __init__(
        self,
        cache: NodeCache,
        namespace: CacheNamespace,
        footage: Footage,
        frame_bytes: int,
        frames_per_file: int,
    ) -> None:
        self._cache, self._namespace = cache, namespace
        self._footage, self._frame_bytes = footage, frame_bytes
        gops = max(1, round(frames_per_file / footage.gop))
        self._per_file = min(gops * footage.gop, _MAX_FRAMES_PER_FILE)
        # These three are by a file's number in the episode.
        self._files: dict[int, SlotFile] = {}
        self._prefetched: dict[int, list[int]] = {}
        self._admitted: dict[int, SlotFile | None] = {}

    def prefetch(self, frames: Iterable[int]) -> None:
        """Lets the disk start reading those of `frames` that are cached."""
        by_file: dict[int, list[int]] = {}
        for frame in sorted(frames):
            by_file.setdefault(frame // self._per_file, []).append(frame % self._per_file)
        for part, slots in by_file.items():
            self._cache.note_lookup(self._file(part).path)
            if written := self._file(part).written(slots, reads_ahead=True):
                self._prefetched[part] = written

    def load(self, wanted: Destinations, rows: NDArray[Any]) -> int:
        """Moves the prefetched frames from `wanted` into `rows`. Returns the number of rows."""
        filled = 0
        while self._prefetched:
            part, slots = self._prefetched.popitem()
            first = part * self._per_file
            for slot in _load(self._file(part), [(s, wanted[first + s]) for s in slots], rows):
                filled += len(wanted.pop(first + slot))
        return filled

    def reserve(self, frame: int) -> tuple[SlotFile | None, int]:
        """Returns a frame's file and slot. The file is None if the cache has no room for it."""
        part, slot = divmod(frame, self._per_file)
        if part not in self._admitted:
            file = self._file(part)
            has_room = self._cache.admit(file) and self._cache.has_free_disk()
            self._admitted[part] = file if has_room else None
        return self._admitted[part], slot

    def _file(self, part: int) -> SlotFile:
        if part not in self._files:
            first, footage = part * self._per_file, self._footage
            self._files[part] = _slot_file(
                self._cache.folder,
                f"{self._namespace.name}/{file_name((footage.identity, first))}",
                f"{footage.version}|{footage.count}",
                min(self._per_file, footage.count - first),
                self._frame_bytes,
            )
        return self._files[part]


@functools.lru_cache(maxsize=4096)  # Making its path takes about as long as reading a frame.
def _slot_file(folder: Path, name: str, version: str, slots: int, frame_bytes: int) -> SlotFile:
    return SlotFile(folder / name, version, slots, frame_bytes)


class FrameCache:
    """Stores and finds the frames of a catalog's camera streams. Thread-safe.

    `decoder` names all the software that affects a pixel's value.
    """

    def __init__(self, catalog: Catalog, decoder: str, is_channels_last: bool) -> None:
        self._loader, self.is_channels_last = catalog.config.loader, is_channels_last
        self._frame_bytes = {
            name: math.prod(stream.step_shape) * np.dtype(stream.dtype).itemsize
            for name, stream in catalog.streams.items()
            if stream.is_camera
        }
        row_bytes = sum(self._frame_bytes.values())
        has_shards = bool(read_holding(self._loader.cache_dir))
        self._per_file = [
            _frames_per_file(catalog, d, row_bytes) if has_shards else _FRAMES_PER_FILE
            for d in catalog.datasets
        ]
        self.namespaces = {
            (d.number, name): _namespace(catalog, d, name, decoder, is_channels_last, per_file)
            for d, per_file in zip(catalog.datasets, self._per_file, strict=True)
            for name, binding in d.bindings.items()
            if binding.feature.is_camera
        }
        self._refused_at = -math.inf
        folder = paths.cache_folder(self._loader.cache_dir) / paths.FRAMES
        limit = functools.partial(paths.frames_limit, self._loader)
        self.node_cache = NodeCache(folder, limit, self.namespaces.values())

    @property
    def announcement(self) -> str | None:
        """A line that tells the user where frames go, or None if the config already says so."""
        cache = self.node_cache
        if cache.problem:
            reason = paths.why_unusable(cache.folder.parent, cache.problem)
            return (
                f"Warning: Frames are not cached, since {reason}. Set loader.cache_dir to a local "
                "disk."
            )
        if self._loader.frame_cache_gb is not None:
            return None
        return (
            f"Caching frames in {cache.folder.parent}, up to {cache.limit / 2**30:,.1f} GB "
            f"({paths.FREE_DISK_SHARE:.0%} of the free disk). Set loader.frame_cache_gb, or 0 for "
            "none."
        )

    @property
    def accepts_writes(self) -> bool:
        """Whether it is worth decoding a frame just to keep it."""
        return time.monotonic() - self._refused_at > _PAUSE_S

    def note_refused_write(self) -> None:
        self._refused_at = time.monotonic()

    def footage(self, dataset: int, stream: str, footage: Footage) -> CachedFootage:
        """Returns the files of an episode's `footage`, for a stream of a dataset's number."""
        namespace, size = self.namespaces[dataset, stream], self._frame_bytes[stream]
        return CachedFootage(self.node_cache, namespace, footage, size, self._per_file[dataset])

    def rows(self, camera: NDArray[Any]) -> NDArray[Any]:
        """Returns a view of camera frames [..., C, H, W], with a contiguous row for each."""
        if self.is_channels_last:
            camera = np.moveaxis(camera, -3, -1)
        if not camera.flags.c_contiguous:  # Reshaping would copy it, and the frames would be lost.
            raise AssertionError("A camera array is not laid out as the frame cache expects.")
        return camera.reshape(-1, math.prod(camera.shape[-3:]))

    def claims(self, dataset: int, footage: Footage, task: DecodeTask) -> tuple[int, ...]:
        """Returns a number for each of a task's GOPs or images, which any worker would agree on."""
        streams = {o.stream for outputs in task.outputs.values() for o in outputs if o.file}
        if isinstance(clip := task.pictures, Clip):
            name: object = clip.label
            numbers = [pts for _, pts, is_key in clip.packets if is_key]
        else:
            name, numbers = footage.identity, list(task.outputs)
        bases = {
            int(file_name((self.namespaces[dataset, stream].name, name)), 16) for stream in streams
        }
        return tuple(sorted((base + number) % 2**62 for base in bases for number in numbers))

    def load_new(self, task: DecodeTask, cameras: Cameras) -> tuple[DecodeTask | None, int]:
        """Takes what has been cached since a task was read.

        Returns:
            The rest of the task, or None if the block needs no more of it. And how many of the
            block's frames were filled.
        """
        by_file: dict[tuple[str, SlotFile], dict[int, Sequence[int]]] = {}
        for outputs in task.outputs.values():
            for stream, destinations, file, slot in outputs:
                if file:
                    by_file.setdefault((stream, file), {})[slot] = destinations
        done: dict[tuple[str, SlotFile | None], tuple[Container[int], Container[int]]] = {}
        filled, is_stale = 0, False
        for (stream, file), slots in by_file.items():
            if written := file.written(slots):
                needed = [(slot, slots[slot]) for slot in sorted(written) if slots[slot]]
                loaded = _load(file, needed, self.rows(cameras[stream]))
                filled += sum(len(slots[slot]) for slot in loaded)
                is_stale |= len(loaded) < len(needed)
                done[stream, file] = loaded, set(written)
        if not done:
            return task, 0

        def is_left(output: Output) -> bool:
            loaded, written = done.get((output.stream, output.file), ((), ()))
            if output.destinations:
                return output.slot not in loaded
            # Frames that are only kept are not read. One invalid slot casts doubt on them all.
            return is_stale or output.slot not in written

        left: Outputs = {
            key: found
            for key, outputs in task.outputs.items()
            if (found := [*filter(is_left, outputs)])
        }
        is_needed = any(output.destinations for outputs in left.values() for output in outputs)
        return task.with_outputs(left) if is_needed else None, filled


def _load(
    file: SlotFile, wanted: Sequence[tuple[int, Sequence[int]]], rows: NDArray[Any]
) -> set[int]:
    """Reads each slot once, and copies it to its other rows. Returns the slots that were valid."""
    found = file.read_into((slot, rows[destinations[0]]) for slot, destinations in wanted)
    for slot, destinations in wanted:
        if len(destinations) > 1 and slot in found:
            for copy in destinations[1:]:
                rows[copy] = rows[destinations[0]]
    return found


def _frames_per_file(catalog: Catalog, dataset: DatasetEntry, row_bytes: int) -> int:
    """Returns about how many frames a cache file holds on a node with shards.

    The files at a shard's two ends take room for frames of other shards. For a small dataset that
    would be much of the room, so it gets smaller, slower files where it does not fit.
    """
    frames, loader = int(dataset.episodes.length.sum()), catalog.config.loader
    fits = loader.frame_cache_gb is None or frames * row_bytes <= loader.frame_cache_gb * 2**30
    if fits:
        return _FRAMES_PER_FILE
    return min(_FRAMES_PER_FILE, 1 << max(4, (frames // _MIN_FILES).bit_length() - 1))


def _namespace(
    catalog: Catalog,
    dataset: DatasetEntry,
    name: str,
    decoder: str,
    is_channels_last: bool,
    frames_per_file: int,
) -> CacheNamespace:
    """Returns a stream's namespace, keyed by all that decides a frame's bytes but its file."""
    column, config = catalog.columns[name], catalog.streams[name].config
    feature = dataclasses.replace(dataset.bindings[name].feature, declared={})
    *_, height, width = column.shape
    # A declared size may be wrong, so any stream with a `size` counts as scaled.
    uses_torch = config.size or catalog.config.loader.decode_device == "cuda"
    return CacheNamespace.of(
        f"{scrubbed(dataset.store.location)}, {feature.key} at {height}×{width}",
        dataset.source.identity,
        feature,
        (column.shape[-3:], column.dtype, is_channels_last),
        (config.size, config.fit),
        decoder,
        scaler_identity() if uses_torch else None,
        *({frames_per_file} - {_FRAMES_PER_FILE}),
    )
