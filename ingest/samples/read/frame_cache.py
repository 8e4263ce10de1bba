"""The frame cache: camera frames as they are after decoding and resizing, on the node's disk."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog import Catalog, DatasetEntry
from ingest.config.secrets import scrubbed
from ingest.storage.cache import paths
from ingest.storage.cache.node_cache import CacheNamespace, NodeCache
from ingest.storage.cache.slots import SlotFile

# One cache file holds about so many neighbouring frames, in whole GOPs. It is admitted or refused
# whole, since a GOP with one missing frame has to be decoded much as if all were missing.
_FRAMES_PER_FILE, _MOST_FRAMES_PER_FILE = 256, 1024


@dataclass(frozen=True)
class Footage:
    """One camera's pictures of one episode, which count from 0."""

    identity: tuple[object, ...]  # Tells them from all other pictures of the dataset.
    version: str  # Of the file that they are read from.
    count: int
    gop: int


@dataclass(frozen=True)
class Lookup:
    """Frames that a block wants from one cache file."""

    file: SlotFile
    frames: NDArray[Any]  # The block's array for the stream, with a row of values for each frame.
    # For each slot of the file, the rows of `frames` that it goes to. Windows may overlap.
    targets: dict[int, list[int]]

    def load(self) -> list[int]:
        """Reads what the file has, and returns the rows that it filled. Only the rest is kept."""
        filled = []
        for slot in self.file.read_into(self.contents()):
            original, *copies = rows = self.targets.pop(slot)
            for copy in copies:
                self.frames[copy] = self.frames[original]
            filled += rows
        return filled

    def contents(self) -> list[tuple[int, NDArray[Any]]]:
        return [(slot, self.frames[rows[0]]) for slot, rows in sorted(self.targets.items())]


class FrameCache:
    """For any thread."""

    def __init__(self, catalog: Catalog, decoder: str, is_channels_last: bool) -> None:
        """`decoder` names all the software that has a say in a pixel's value."""
        self._loader, self.is_channels_last = catalog.config.loader, is_channels_last
        self.groups = {
            (dataset.number, name): _group(catalog, dataset, name, decoder, is_channels_last)
            for dataset in catalog.datasets
            for name, binding in dataset.bindings.items()
            if binding.feature.is_camera
        }
        folder = paths.cache_folder(self._loader.cache_dir) / paths.FRAMES
        limit = partial(paths.frames_limit, self._loader)
        self.area = NodeCache(folder, limit, self.groups.values())

    @property
    def announcement(self) -> str | None:
        """A line for the user, unless the cache is just as the config says."""
        area = self.area
        if area.problem:
            reason = paths.why_unusable(area.folder.parent, area.problem)
            return (
                f"Warning: Frames are not cached, since {reason}. Set loader.cache_dir to a local "
                "disk."
            )
        if self._loader.frame_cache_gb is not None:
            return None
        return (
            f"Caching frames in {area.folder.parent}, up to {area.limit / 2**30:,.1f} GB "
            f"({paths.FREE_DISK_SHARE:.0%} of the free disk). Set loader.frame_cache_gb, or 0 for "
            "none."
        )

    def store(self, lookups: list[Lookup]) -> None:
        """Keeps the frames that were missing and have now been decoded, as far as there is room."""
        admitted = [lookup for lookup in lookups if lookup.targets and self.area.admit(lookup.file)]
        if admitted and self.area.has_free_disk():
            for lookup in admitted:
                lookup.file.write(lookup.contents())


class BlockFrames:
    """Finds the frames of one block's camera arrays in the cache."""

    def __init__(self, cache: FrameCache, cameras: Mapping[str, NDArray[Any]]) -> None:
        self._cache = cache
        self._frames = {
            name: _in_memory_order(camera, cache.is_channels_last)
            for name, camera in cameras.items()
        }

    def look_up(
        self, dataset: DatasetEntry, stream: str, footage: Footage, numbers: Ints, frame_slots: Ints
    ) -> list[Lookup]:
        """Sets the disk to work on the frames with these `numbers`, which go to `frame_slots`."""
        frames, group = self._frames[stream], self._cache.groups[dataset.number, stream]
        per_file = _frames_per_file(footage.gop)
        by_file: dict[int, dict[int, list[int]]] = {}
        for number, frame_slot in zip(numbers.tolist(), frame_slots.tolist(), strict=True):
            part, slot = divmod(number, per_file)
            by_file.setdefault(part * per_file, {}).setdefault(slot, []).append(frame_slot)
        lookups = []
        for first, targets in by_file.items():
            file = SlotFile(
                self._cache.area.path(group, footage.identity, first),
                f"{footage.version}|{footage.count}",
                min(per_file, footage.count - first),
                frames[0].nbytes,
            )
            file.read_ahead(targets)
            lookups.append(Lookup(file, frames, targets))
        return lookups


def _in_memory_order(camera: NDArray[Any], is_channels_last: bool) -> NDArray[Any]:
    """A view of a block's camera array, with a row of contiguous values for each frame."""
    if is_channels_last:
        camera = np.moveaxis(camera, -3, -1)
    if not camera.flags.c_contiguous:  # Reshaping would copy it, and the frames would be lost.
        raise AssertionError("A camera array is not laid out as the frame cache was told.")
    return camera.reshape(-1, math.prod(camera.shape[-3:]))


def _frames_per_file(gop: int) -> int:
    return min(gop * max(1, round(_FRAMES_PER_FILE / gop)), _MOST_FRAMES_PER_FILE)


def _group(
    catalog: Catalog, dataset: DatasetEntry, name: str, decoder: str, is_channels_last: bool
) -> CacheNamespace:
    """All that decides a frame's bytes, other than the file that it comes from."""
    column, config = catalog.columns[name], catalog.streams[name].config
    feature = dataclasses.replace(dataset.bindings[name].feature, declared={})
    *_, height, width = column.shape
    return CacheNamespace.of(
        f"{scrubbed(dataset.store.location)}, {feature.key} at {height}×{width}",
        dataset.store.identity,
        feature,
        (column.shape[-3:], column.dtype, is_channels_last),
        (config.size, config.fit),
        decoder,
    )
