"""Gathers the windows of a block's samples, episode by episode."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.parallel import io_map
from ingest.datasets.features import ID_COLUMNS
from ingest.datasets.file_cache import FileCache
from ingest.datasets.row_faults import RowError
from ingest.datasets.rows import Rows
from ingest.errors import DataError
from ingest.plan.plan import Samples
from ingest.samples.cameras.threads import BlockThreads
from ingest.samples.read.episode import Episode, faults_seen, read_episode, selected_row_numbers
from ingest.samples.read.frame_cache import CachedFootage, Cameras, Destinations, FrameCache
from ingest.samples.read.misses import MissReader
from ingest.samples.read.tasks import DecodeTask, Output, Outputs
from ingest.samples.report import Skipped
from ingest.storage.retries import retrying


@dataclass
class FrameRequest:
    """The frames that one camera stream needs of an episode."""

    stream: str
    count: int  # How many of the block's frames they are. Windows may repeat a frame.
    missing: Destinations  # Those that the cache has not supplied, by their number in the episode.
    cached: CachedFootage | None = None

    @classmethod
    def of(cls, stream: str, frames: Ints, destinations: Ints) -> "FrameRequest":
        missing = Destinations()
        for frame, destination in zip(frames.tolist(), destinations.tolist(), strict=True):
            missing.setdefault(frame, []).append(destination)
        return cls(stream, len(frames), missing)


@dataclass
class EpisodeSlice:
    """A block's samples from one episode, with its pictures not decoded yet."""

    dataset: DatasetEntry
    episode_slot: int
    block_rows: Ints  # The block's rows that these samples fill.
    ids: dict[str, NDArray[Any]] = field(default_factory=dict)  # Standard columns and _is_pad.
    values: dict[str, NDArray[Any]] = field(default_factory=dict)  # By stream.
    rows: Rows | None = None  # The whole episode's.
    requests: list[FrameRequest] = field(default_factory=list)  # One for each camera stream.
    tasks: list[DecodeTask] = field(default_factory=list)  # For the frames that were not cached.
    cached_frames: int = 0  # How many frames came from the frame cache.
    error: DataError | None = None
    warning: str | None = None
    is_all_faulty: bool = False  # With a `RowError`: no selected sample of the episode is valid.

    @property
    def episode(self) -> int:
        return int(self.dataset.episodes.index[self.episode_slot])

    @property
    def label(self) -> str:
        return f"Dataset {self.dataset.name!r}, episode {self.episode}"

    def skipped(self, positions: Ints) -> Skipped:
        """Returns the record of a slice that has an error, given its block's `positions`."""
        return Skipped(
            dataset=self.dataset.name,
            episode=self.episode,
            reason=f"{self.label}: {self.error}",
            positions=positions[self.block_rows].tolist(),
            is_partial=isinstance(self.error, RowError) and not self.is_all_faulty,
        )


class Reader:
    """Reads samples from a catalog's datasets, and retries while storage fails. Thread-safe."""

    def __init__(
        self, catalog: Catalog, files: FileCache | None = None, threads: BlockThreads | None = None
    ) -> None:
        loader = catalog.config.loader
        self._datasets = {dataset.number: dataset for dataset in catalog.datasets}
        self.files = files or FileCache(loader)
        self._map, self._threads = io_map(catalog.config), threads
        self._retry_s = loader.retry_s

    def read(
        self,
        samples: Samples,
        cache: FrameCache | None = None,
        cameras: Cameras | None = None,
        keeps_gops: bool = False,
    ) -> list[EpisodeSlice]:
        """Returns a slice for each episode, in dataset order. A faulty one has its `error` set.

        The samples that see a faulty row get a slice of their own, so the others are not lost.

        Frames that are in `cache` go straight into the block's `cameras`, and are not read. With
        `keeps_gops`, the tasks for the other frames also cache the rest of their GOPs.
        """

        def attempt(step: Callable[[EpisodeSlice], None], episode_slice: EpisodeSlice) -> None:
            try:
                retrying(self._retry_s)(step, episode_slice)
            except DataError as error:
                episode_slice.error = error

        def read_rows(episode_slice: EpisodeSlice) -> None:
            dataset = episode_slice.dataset
            episode = self.episode(dataset, episode_slice.episode_slot)
            if episode.faults and (faulty := _split_off(episode_slice, episode, samples.frame)):
                split_off.append(faulty)
            if not len(episode_slice.block_rows):
                return
            requests = _gather_rows(episode_slice, episode, samples.frame[episode_slice.block_rows])
            if cache and cameras:
                for request in requests:
                    footage = episode.footage[dataset.bindings[request.stream].feature.key]
                    request.cached = cache.footage(dataset.number, request.stream, footage)
                    request.cached.prefetch(request.missing)
            episode_slice.requests = requests

        def read_pictures(episode_slice: EpisodeSlice) -> None:
            for request in episode_slice.requests:
                if request.cached:
                    loaded = request.cached.load(request.missing, rows[request.stream])
                    episode_slice.cached_frames += loaded
            self._read_missing(episode_slice, cache if keeps_gops else None)

        rows = (
            {name: cache.rows(array) for name, array in cameras.items()}
            if cache and cameras
            else {}
        )
        # There are two rounds, so that all cached frames are prefetched before any is waited for.
        episode_slices, split_off = list(self._episode_slices(samples)), list[EpisodeSlice]()
        list(self._map(partial(attempt, read_rows), episode_slices))
        if split_off:
            episode_slices = [item for item in episode_slices if len(item.block_rows)] + split_off
            episode_slices.sort(key=lambda item: (item.dataset.number, item.episode_slot))
        with_cameras = [episode_slice for episode_slice in episode_slices if episode_slice.requests]
        if self._threads and self._map is map:
            self._threads.for_each(partial(attempt, read_pictures), with_cameras)
        else:
            list(self._map(partial(attempt, read_pictures), with_cameras))
        return episode_slices

    def read_frames(
        self, dataset: DatasetEntry, episode_slot: int, stream: str, frames: Ints
    ) -> EpisodeSlice:
        """Reads a camera stream's frames by their numbers in the episode, and reads no rows."""
        indices = np.arange(len(frames))
        episode_slice = EpisodeSlice(dataset, episode_slot, indices, {"frame_index": frames})
        episode_slice.requests = [FrameRequest.of(stream, frames, indices)]
        retrying(self._retry_s)(self._read_missing, episode_slice, None)
        return episode_slice

    def episode(self, dataset: DatasetEntry, episode_slot: int) -> Episode:
        """Returns an episode's rows, paired with its frames. They stay cached in memory."""
        return read_episode(self.files, dataset, episode_slot)

    def _episode_slices(self, samples: Samples) -> Iterator[EpisodeSlice]:
        episode = samples.dataset << 32 | samples.episode_slot
        order = np.argsort(episode, kind="stable")
        for block_rows in np.split(order, np.flatnonzero(np.diff(episode[order])) + 1):
            if len(block_rows):
                dataset = self._datasets[int(samples.dataset[block_rows[0]])]
                yield EpisodeSlice(dataset, int(samples.episode_slot[block_rows[0]]), block_rows)

    def _read_missing(self, episode_slice: EpisodeSlice, keeper: FrameCache | None) -> None:
        """Reads each frame that is not cached once, however many streams and windows need it."""
        dataset, by_camera = episode_slice.dataset, dict[str, Outputs]()
        for request in episode_slice.requests:
            key = dataset.bindings[request.stream].feature.key
            for frame, destinations in request.missing.items():
                place = request.cached.reserve(frame) if request.cached else (None, 0)
                output = Output(request.stream, destinations, *place)
                by_camera.setdefault(key, {}).setdefault(frame, []).append(output)
        tasks = []
        for key, outputs in by_camera.items():
            camera, slot = dataset.features[key], episode_slice.episode_slot
            misses = MissReader(self.files, dataset, slot, camera, self._retry_s)
            tasks += misses.with_gops(outputs, keeper) if keeper else misses.needed(outputs)
        episode_slice.tasks = tasks


def _split_off(episode_slice: EpisodeSlice, episode: Episode, frames: Ints) -> EpisodeSlice | None:
    """Moves the samples that see a faulty row into a new slice. `frames` are the block's."""
    dataset, slot, rows = (
        episode_slice.dataset,
        episode_slice.episode_slot,
        episode_slice.block_rows,
    )
    if not (seen := list(faults_seen(dataset, episode.faults, frames[rows]))):
        return None
    is_hit = np.any([flags for _, flags, _ in seen], axis=0)
    faulty = EpisodeSlice(dataset, slot, rows[is_hit], error=RowError(seen[0][2]))
    if is_hit.all():
        every = faults_seen(dataset, episode.faults, selected_row_numbers(dataset, slot))
        faulty.is_all_faulty = bool(np.any([flags for _, flags, _ in every], axis=0).all())
    episode_slice.block_rows = rows[~is_hit]
    return faulty


def _gather_rows(
    episode_slice: EpisodeSlice, episode: Episode, anchors: Ints
) -> list[FrameRequest]:
    """Gathers the numbers and text around the rows `anchors`, and returns the frames needed."""
    dataset = episode_slice.dataset
    stored = episode.rows.values
    episode_slice.ids = {key: stored[key][anchors] for key in ID_COLUMNS}
    episode_slice.ids["task"] = episode.rows.tasks[anchors]
    episode_slice.rows, episode_slice.warning = episode.rows, episode.warning
    requests = []
    for name, binding in dataset.bindings.items():
        rows, is_pad = episode.window(dataset, name, anchors)
        if is_pad is not None:
            episode_slice.ids[f"{name}_is_pad"] = is_pad
        if not binding.feature.is_camera:
            for part in binding.parts if episode.rows.absent else ():
                episode.rows.require_values(part.feature.key, rows)
            episode_slice.values[name] = binding.gather(stored, rows)
            continue
        steps = rows.size // len(rows)
        destinations = (episode_slice.block_rows[:, None] * steps + np.arange(steps)).ravel()
        frames = episode.frames_at(binding.feature.key, rows)
        requests.append(FrameRequest.of(name, frames, destinations))
    return requests
