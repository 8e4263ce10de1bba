"""The frame cache: camera frames as they are after decoding and resizing, on the node's disk."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog import Catalog, DatasetEntry
from ingest.config.secrets import scrubbed
from ingest.datasets.pictures import Footage
from ingest.samples.cameras.scaler import scaler_identity
from ingest.storage.cache import paths
from ingest.storage.cache.node_cache import CacheNamespace, NodeCache
from ingest.storage.cache.slots import SlotFile

# One cache file holds about so many neighbouring frames, in whole GOPs. It is admitted or refused
# whole, since a GOP with one missing frame has to be decoded much as if all were missing.
_FRAMES_PER_FILE, _MAX_FRAMES_PER_FILE = 256, 1024


@dataclass(frozen=True)
class Lookup:
    """The frames that a block needs from one cache file."""

    file: SlotFile
    frames: NDArray[Any]  # The block's array for the stream, with a row of values for each frame.
    # For each slot of the file, the rows of `frames` that it goes to. Windows may overlap.
    targets: dict[int, list[int]]

    def load(self) -> list[int]:
        """Reads the cached frames, and returns their rows. The misses stay in `targets`."""
        filled = []
        for slot in self.file.read_into(self.contents()):
            original, *copies = rows = self.targets.pop(slot)
            for copy in copies:
                self.frames[copy] = self.frames[original]
            filled += rows
        return filled

    def contents(self) -> list[tuple[int, NDArray[Any]]]:
        """Returns each slot in `targets`, with the block's memory for it."""
        return [(slot, self.frames[rows[0]]) for slot, rows in sorted(self.targets.items())]


@dataclass
class FrameRequest:
    """The frames that one camera stream needs of an episode."""

    stream: str
    frames: Ints  # They count from the episode's first frame, and may repeat.
    destinations: Ints  # For each, its index among the stream's frames in the block.
    lookups: list[Lookup] = dataclasses.field(default_factory=list)

    def pairs(self) -> Iterator[tuple[int, int]]:
        """Yields each frame with its destination."""
        return zip(self.frames.tolist(), self.destinations.tolist(), strict=True)

    def load_cached(self) -> int:
        """Moves the cached frames from this request into the block. Returns their number."""
        if filled := {at for lookup in self.lookups for at in lookup.load()}:
            is_missing = np.array([at not in filled for at in self.destinations.tolist()])
            self.frames, self.destinations = self.frames[is_missing], self.destinations[is_missing]
        return len(filled)


class FrameCache:
    """Stores and finds the frames of a catalog's camera streams. Thread-safe.

    `decoder` names all the software that affects a pixel's value.
    """

    def __init__(self, catalog: Catalog, decoder: str, is_channels_last: bool) -> None:
        self._loader, self.is_channels_last = catalog.config.loader, is_channels_last
        self.namespaces = {
            (dataset.number, name): _namespace(catalog, dataset, name, decoder, is_channels_last)
            for dataset in catalog.datasets
            for name, binding in dataset.bindings.items()
            if binding.feature.is_camera
        }
        folder = paths.cache_folder(self._loader.cache_dir) / paths.FRAMES
        limit = partial(paths.frames_limit, self._loader)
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

    def store(self, requests: list[FrameRequest]) -> None:
        """Caches the frames that were missing and have now been decoded, if there is room."""
        misses = [lookup for request in requests for lookup in request.lookups if lookup.targets]
        admitted = [lookup for lookup in misses if self.node_cache.admit(lookup.file)]
        if admitted and self.node_cache.has_free_disk():
            for lookup in admitted:
                lookup.file.write(lookup.contents())

    def prefetch(
        self, dataset: int, footage: Footage, request: FrameRequest, camera: NDArray[Any]
    ) -> None:
        """Starts reading the requested frames, and sets the request's `lookups`.

        Args:
            dataset: The dataset's number.
            footage: The episode's frames of that camera.
            request: Some of those frames.
            camera: The block's array for the stream.
        """
        array = _in_memory_order(camera, self.is_channels_last)
        namespace = self.namespaces[dataset, request.stream]
        gops = max(1, round(_FRAMES_PER_FILE / footage.gop))
        per_file = min(gops * footage.gop, _MAX_FRAMES_PER_FILE)
        by_file: dict[int, dict[int, list[int]]] = {}
        for frame, destination in request.pairs():
            part, slot = divmod(frame, per_file)
            by_file.setdefault(part * per_file, {}).setdefault(slot, []).append(destination)
        for first, targets in by_file.items():
            file = SlotFile(
                self.node_cache.path(namespace, footage.identity, first),
                f"{footage.version}|{footage.count}",
                min(per_file, footage.count - first),
                array[0].nbytes,
            )
            file.read_ahead(targets)
            request.lookups.append(Lookup(file, array, targets))


def _in_memory_order(camera: NDArray[Any], is_channels_last: bool) -> NDArray[Any]:
    """Returns a view of a block's camera array, with a contiguous row for each frame."""
    if is_channels_last:
        camera = np.moveaxis(camera, -3, -1)
    if not camera.flags.c_contiguous:  # Reshaping would copy it, and the frames would be lost.
        raise AssertionError("A camera array is not laid out as the frame cache expects.")
    return camera.reshape(-1, math.prod(camera.shape[-3:]))


def _namespace(
    catalog: Catalog, dataset: DatasetEntry, name: str, decoder: str, is_channels_last: bool
) -> CacheNamespace:
    """Returns a stream's namespace, keyed by all that decides a frame's bytes but its file."""
    column, config = catalog.columns[name], catalog.streams[name].config
    feature = dataclasses.replace(dataset.bindings[name].feature, declared={})
    *_, height, width = column.shape
    return CacheNamespace.of(
        f"{scrubbed(dataset.store.location)}, {feature.key} at {height}×{width}",
        dataset.source.identity,
        feature,
        (column.shape[-3:], column.dtype, is_channels_last),
        (config.size, config.fit),
        decoder,
        # A declared size may be wrong, so any stream with a `size` counts as scaled.
        config.size and scaler_identity(),
    )
