"""Gathers the windows of a block's samples, episode by episode."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.parallel import io_map
from ingest.datasets.features import ID_COLUMNS, Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.pictures import Footage, Pictures
from ingest.datasets.rows import Rows
from ingest.errors import DataError
from ingest.plan.plan import Samples
from ingest.samples.cameras.threads import BlockThreads
from ingest.samples.read.frame_cache import FrameCache, FrameRequest
from ingest.samples.read.pairing import pair_frames, uneven_steps
from ingest.storage.retries import retrying
from ingest.video.clips import Clip

# Where a frame goes: a stream's name, and an index among that stream's frames in the block.
Target = tuple[str, int]
Cameras = Mapping[str, NDArray[Any]]  # A block's arrays of [samples, *shape], by stream.


@dataclass(frozen=True)
class Episode:
    """An episode that passed its checks."""

    rows: Rows
    footage: dict[str, Footage]  # By camera. Its `times` are dropped, to save memory.
    frames: dict[str, Ints]  # Each row's frame, for the cameras whose frames have times.
    warning: str | None

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + sum(frames.nbytes for frames in self.frames.values())


@dataclass(frozen=True)
class CameraPictures:
    """Some distinct frames of one camera, as the source gave them, and where each one goes."""

    camera: Feature
    pictures: Pictures
    targets: list[list[Target]]

    def __post_init__(self) -> None:
        """Refuses an incomplete answer, whose missing frames would stay black."""
        count = sum(
            sum(map(len, picture.wanted.values())) if isinstance(picture, Clip) else 1
            for picture in self.pictures
        )
        if count != len(self.targets):
            raise DataError(
                f"its source gave {count} of {len(self.targets)} frames of {self.camera.key!r}. "
                "Correct the source's pictures()."
            )

    def parts(self) -> Iterator["CameraPictures"]:
        """Yields each clip or picture by itself."""
        for at, picture in enumerate(self.pictures):
            if not isinstance(picture, Clip):
                yield CameraPictures(self.camera, [picture], [self.targets[at]])
                continue
            targets = [[t for i in ats for t in self.targets[i]] for ats in picture.wanted.values()]
            clip = replace(picture, wanted={pts: [i] for i, pts in enumerate(picture.wanted)})
            yield CameraPictures(self.camera, [clip], targets)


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
    pictures: list[CameraPictures] = field(default_factory=list)  # Those that were not cached.
    cached_frames: int = 0  # How many frames came from the frame cache.
    error: DataError | None = None
    warning: str | None = None

    @property
    def episode(self) -> int:
        return int(self.dataset.episodes.index[self.episode_slot])

    @property
    def label(self) -> str:
        return f"Dataset {self.dataset.name!r}, episode {self.episode}"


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
        self, samples: Samples, cache: FrameCache | None = None, cameras: Cameras | None = None
    ) -> list[EpisodeSlice]:
        """Returns a slice for each episode, in dataset order. A faulty one has its `error` set.

        Frames that are in `cache` go straight into the block's `cameras`, and are not read.
        """

        def attempt(step: Callable[[EpisodeSlice], None], episode_slice: EpisodeSlice) -> None:
            try:
                retrying(self._retry_s)(step, episode_slice)
            except DataError as error:
                episode_slice.error = error

        def read_rows(episode_slice: EpisodeSlice) -> None:
            dataset = episode_slice.dataset
            episode = self.episode(dataset, episode_slice.episode_slot)
            requests = _gather_rows(episode_slice, episode, samples.frame[episode_slice.block_rows])
            if cache and cameras:
                for request in requests:
                    footage = episode.footage[dataset.bindings[request.stream].feature.key]
                    cache.prefetch(dataset.number, footage, request, cameras[request.stream])
            episode_slice.requests = requests

        # There are two rounds, so that all cached frames are prefetched before any is waited for.
        episode_slices = list(self._episode_slices(samples))
        list(self._map(partial(attempt, read_rows), episode_slices))
        with_cameras = [episode_slice for episode_slice in episode_slices if episode_slice.requests]
        if self._threads and self._map is map:
            self._threads.for_each(partial(attempt, self._read_pictures), with_cameras)
        else:
            list(self._map(partial(attempt, self._read_pictures), with_cameras))
        return episode_slices

    def read_frames(
        self, dataset: DatasetEntry, episode_slot: int, stream: str, frames: Ints
    ) -> EpisodeSlice:
        """Reads a camera stream's frames by their numbers in the episode, and reads no rows."""
        indices = np.arange(len(frames))
        episode_slice = EpisodeSlice(dataset, episode_slot, indices, {"frame_index": frames})
        episode_slice.requests = [FrameRequest(stream, frames, indices)]
        retrying(self._retry_s)(self._read_pictures, episode_slice)
        return episode_slice

    def episode(self, dataset: DatasetEntry, episode_slot: int) -> Episode:
        """Returns an episode's rows, paired with its frames. They stay cached in memory."""
        key = dataset.number, episode_slot, *dataset.features
        return self.files.memory.get(key, lambda: self._load(dataset, episode_slot))

    def _episode_slices(self, samples: Samples) -> Iterator[EpisodeSlice]:
        episode = samples.dataset << 32 | samples.episode_slot
        order = np.argsort(episode, kind="stable")
        for block_rows in np.split(order, np.flatnonzero(np.diff(episode[order])) + 1):
            if len(block_rows):
                dataset = self._datasets[int(samples.dataset[block_rows[0]])]
                yield EpisodeSlice(dataset, int(samples.episode_slot[block_rows[0]]), block_rows)

    def _load(self, dataset: DatasetEntry, episode_slot: int) -> Episode:
        rows = dataset.rows(self.files, episode_slot)
        footage = {
            key: dataset.source.footage(self.files, episode_slot, camera)
            for key, camera in dataset.cameras.items()
        }
        warnings = [*(f.warning for f in footage.values()), uneven_steps(dataset, rows.seconds)]
        return Episode(
            rows=rows,
            footage={key: replace(found, times=None) for key, found in footage.items()},
            frames=pair_frames(dataset, rows.seconds, footage),
            warning=next(filter(None, warnings), None),
        )

    def _read_pictures(self, episode_slice: EpisodeSlice) -> None:
        """Reads each frame that is not cached once, however many streams and windows need it."""
        dataset, episode_slot = episode_slice.dataset, episode_slice.episode_slot
        targets: dict[str, dict[int, list[Target]]] = {}  # By camera, and then by frame.
        for request in episode_slice.requests:
            episode_slice.cached_frames += request.load_cached()
            key = dataset.bindings[request.stream].feature.key
            for frame, at in request.pairs():
                targets.setdefault(key, {}).setdefault(frame, []).append((request.stream, at))
        episode_slice.pictures = []
        for key, by_frame in targets.items():
            camera, frames = dataset.features[key], sorted(by_frame)
            pictures = dataset.source.pictures(self.files, episode_slot, camera, np.array(frames))
            found = CameraPictures(camera, pictures, [by_frame[frame] for frame in frames])
            episode_slice.pictures.append(found)


def _gather_rows(
    episode_slice: EpisodeSlice, episode: Episode, anchors: Ints
) -> list[FrameRequest]:
    """Gathers the numbers and text around the rows `anchors`, and returns the frames needed."""
    dataset = episode_slice.dataset
    stored, last = episode.rows.values, len(episode.rows.seconds) - 1
    episode_slice.ids = {key: stored[key][anchors] for key in ID_COLUMNS}
    episode_slice.ids["task"] = episode.rows.tasks[anchors]
    episode_slice.rows, episode_slice.warning = episode.rows, episode.warning
    requests = []
    for name, binding in dataset.bindings.items():
        key, offsets = binding.feature.key, binding.offsets
        rows = window = anchors if offsets is None else anchors[:, None] + offsets
        lag = dataset.camera_lag.get(key, 0)
        if offsets is not None or lag:
            # A late camera shows row n where it should have shown row n + lag.
            rows = np.minimum(np.maximum(window, max(0, -lag)), last - max(0, lag))
            if offsets is not None:
                episode_slice.ids[f"{name}_is_pad"] = rows != window
            rows = rows + lag
        if not binding.feature.is_camera:
            for part in binding.parts if episode.rows.absent else ():
                episode.rows.require_values(part.feature.key, rows)
            episode_slice.values[name] = binding.gather(stored, rows)
            continue
        steps = rows.size // len(rows)
        destinations = (episode_slice.block_rows[:, None] * steps + np.arange(steps)).ravel()
        frames = (episode.frames[key][rows] if key in episode.frames else rows).ravel()
        requests.append(FrameRequest(name, frames, destinations))
    return requests
