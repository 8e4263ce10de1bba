"""Gathers the windows of a block's samples, episode by episode."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.parallel import io_map
from ingest.datasets.features import ID_COLUMNS
from ingest.datasets.file_cache import FileCache
from ingest.datasets.rows import Rows
from ingest.errors import DataError
from ingest.plan.plan import Samples
from ingest.samples.read.episode_frames import EpisodeFrames, find_episode_frames
from ingest.samples.read.frame_cache import BlockFrames, Footage, Lookup
from ingest.samples.read.pairing import pair_frames, uneven_steps
from ingest.storage.retries import retrying
from ingest.video.clips import Clip, InBandSetup, Target, read_clips

T = TypeVar("T")


@dataclass(frozen=True)
class Episode:
    """An episode that passed its checks."""

    rows: Rows
    frames: dict[str, Ints]  # Each row's frame in each camera's file.
    setups: dict[str, InBandSetup | None]  # By camera.
    spans: dict[str, range]  # The frames of each camera's file that are this episode's.
    rows_version: str  # Of the data file.
    warning: str | None

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + sum(frames.nbytes for frames in self.frames.values())


@dataclass
class _Wanted:
    """The pictures that one camera stream wants of an episode, and where each goes."""

    stream: str
    numbers: Ints  # Of frames in the video file or, for embedded images, of rows.
    frame_slots: Ints
    lookups: list[Lookup]
    setup: InBandSetup | None = None
    images: dict[int, bytes] | None = None  # By row. None for a video.


@dataclass
class EpisodeSlice:
    """A block's samples from one episode, with its cameras still compressed."""

    dataset: DatasetEntry
    episode_slot: int
    block_rows: Ints  # The block's rows that these samples fill.
    ids: dict[str, NDArray[Any]] = field(default_factory=dict)  # Standard columns and _is_pad.
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    rows: Rows | None = None  # The whole episode's, without its images.
    clips: list[Clip] = field(default_factory=list)
    stills: list[tuple[bytes, list[Target]]] = field(default_factory=list)
    # Frames that came from the frame cache, and those that it is to get once they are decoded.
    cached_frames: int = 0
    misses: list[Lookup] = field(default_factory=list)
    error: DataError | None = None
    warning: str | None = None

    @property
    def episode(self) -> int:
        return int(self.dataset.episodes.index[self.episode_slot])


class Reader:
    def __init__(self, catalog: Catalog, files: FileCache | None = None) -> None:
        loader = catalog.config.loader
        self._datasets = {dataset.number: dataset for dataset in catalog.datasets}
        self.files = files or FileCache(loader)
        self._map = io_map(catalog.config)
        self._retry_s = loader.retry_s

    def read(self, samples: Samples, cached: BlockFrames | None = None) -> list[EpisodeSlice]:
        """A slice for each episode, in dataset order. A faulty one has only its `error`.

        Frames that are `cached` go straight into the block, and no slice has their packets.
        """

        def attempt(step: Callable[..., T], episode_slice: EpisodeSlice, *more: Any) -> T | None:
            try:
                return retrying(self._retry_s)(step, episode_slice, *more)
            except DataError as error:
                episode_slice.error = error
                return None

        def read_rows_of(episode_slice: EpisodeSlice) -> list[_Wanted] | None:
            frames = samples.frame[episode_slice.block_rows]
            return attempt(self._fill, episode_slice, frames, cached)

        def read_pictures_of(episode_slice: EpisodeSlice, wanted: list[_Wanted] | None) -> None:
            if wanted:
                _take_cached(episode_slice, wanted)
                attempt(self._read_pictures, episode_slice, wanted)

        # In two rounds, so that the disk knows of all cached frames before any is waited for.
        episode_slices = list(self._episode_slices(samples))
        wanted = list(self._map(read_rows_of, episode_slices))
        list(self._map(read_pictures_of, episode_slices, wanted))
        return episode_slices

    def frames_of(
        self,
        dataset: DatasetEntry,
        episode_slot: int,
        stream: str,
        footage: EpisodeFrames,
        frames: Ints,
    ) -> EpisodeSlice:
        """Frames by their number in an episode's footage, whatever its rows say."""
        video = dataset.source.video(self.files, dataset.bindings[stream].feature.key, episode_slot)
        block_rows = np.arange(len(frames))
        targets = [(stream, slot) for slot in block_rows.tolist()]
        clips = read_clips(video, footage.first + frames, targets, footage.setup)
        return EpisodeSlice(dataset, episode_slot, block_rows, clips=clips)

    def _episode_slices(self, samples: Samples) -> Iterator[EpisodeSlice]:
        episode = samples.dataset << 32 | samples.episode_slot
        order = np.argsort(episode, kind="stable")
        for block_rows in np.split(order, np.flatnonzero(np.diff(episode[order])) + 1):
            if len(block_rows):
                dataset = self._datasets[int(samples.dataset[block_rows[0]])]
                yield EpisodeSlice(dataset, int(samples.episode_slot[block_rows[0]]), block_rows)

    def episode(self, dataset: DatasetEntry, episode_slot: int) -> Episode:
        key = dataset.number, episode_slot, *dataset.features
        return self.files.memory.get(key, lambda: self._load(dataset, episode_slot))

    def _load(self, dataset: DatasetEntry, episode_slot: int) -> Episode:
        version = dataset.source.rows_version(self.files, episode_slot)
        rows = dataset.rows(self.files, episode_slot)
        footage = {
            key: find_episode_frames(self.files, dataset, key, episode_slot)
            for key in dataset.episodes.videos
        }
        warnings = [
            *(shot.warning for shot in footage.values()),
            uneven_steps(dataset, rows.seconds),
        ]
        return Episode(
            rows=rows,
            frames=pair_frames(dataset, rows.seconds, footage),
            setups={key: shot.setup for key, shot in footage.items()},
            spans={
                key: range(shot.first, shot.first + len(shot.seconds))
                for key, shot in footage.items()
            },
            rows_version=version,
            warning=next(filter(None, warnings), None),
        )

    def _fill(
        self, episode_slice: EpisodeSlice, frames: Ints, cached: BlockFrames | None
    ) -> list[_Wanted]:
        """Gathers the slice's numbers and text, and returns what its cameras want."""
        dataset, episode_slot = episode_slice.dataset, episode_slice.episode_slot
        episode = self.episode(dataset, episode_slot)
        stored, last = episode.rows.values, len(episode.rows.seconds) - 1
        episode_slice.ids = {key: stored[key][frames] for key in ID_COLUMNS}
        episode_slice.ids["task"], episode_slice.warning = (
            episode.rows.tasks[frames],
            episode.warning,
        )
        episode_slice.rows = (
            replace(episode.rows, images={}) if episode.rows.images else episode.rows
        )
        wanted = []
        for name, binding in dataset.bindings.items():
            rows = reach = frames if binding.offsets is None else frames[:, None] + binding.offsets
            lag = dataset.camera_lag.get(binding.feature.key, 0)
            if binding.offsets is not None or lag:
                # A late camera shows row n where it should have shown row n + lag.
                rows = np.minimum(np.maximum(reach, max(0, -lag)), last - max(0, lag))
                if binding.offsets is not None:
                    episode_slice.ids[f"{name}_is_pad"] = rows != reach
                rows = rows + lag
            if not binding.feature.is_camera:
                for part in binding.parts if episode.rows.absent else ():
                    episode.rows.require_values(part.feature.key, rows)
                episode_slice.values[name] = binding.gather(stored, rows)
                continue
            steps = rows.size // len(rows)
            frame_slots = (episode_slice.block_rows[:, None] * steps + np.arange(steps)).ravel()
            key, rows, lookups = binding.feature.key, rows.ravel(), []
            if cached:
                footage, numbers = self._footage(episode_slice, episode, key, rows)
                lookups = cached.look_up(dataset, name, footage, numbers, frame_slots)
            if key in episode.frames:
                numbers, setup = episode.frames[key][rows], episode.setups[key]
                wanted.append(_Wanted(name, numbers, frame_slots, lookups, setup))
            else:
                images = {row: episode.rows.images[key][row].as_py() for row in set(rows.tolist())}
                wanted.append(_Wanted(name, rows, frame_slots, lookups, images=images))
        return wanted

    def _footage(
        self, episode_slice: EpisodeSlice, episode: Episode, key: str, rows: Ints
    ) -> tuple[Footage, Ints]:
        """A camera's pictures as the frame cache knows them, and the numbers of the rows' ones."""
        dataset, episode_slot = episode_slice.dataset, episode_slice.episode_slot
        if key not in episode.frames:
            place = dataset.episodes.data.file(episode_slot), episode_slice.episode
            # The offset places the rows in a file that has no episode_index.
            offset = int(dataset.episodes.data.offset[episode_slot])
            count = len(episode.rows.seconds)
            version = episode.rows_version + episode.rows.image_version(key)
            return Footage((*place, offset), version, count, 1), rows
        video, span = dataset.source.video(self.files, key, episode_slot), episode.spans[key]
        # The parameter sets in force have a say in the pixels, so they count as part of the file.
        version = f"{video.file.version()}|{episode.setups[key]}"
        footage = Footage((video.file.name, span.start), version, len(span), video.track.gop)
        return footage, episode.frames[key][rows] - span.start

    def _read_pictures(self, episode_slice: EpisodeSlice, wanted: list[_Wanted]) -> None:
        """Reads the packets or the image files. Streams of one camera share them."""
        dataset, episode_slot = episode_slice.dataset, episode_slice.episode_slot
        by_camera: dict[str, list[_Wanted]] = {}
        for own in wanted:
            if len(own.numbers):
                by_camera.setdefault(dataset.bindings[own.stream].feature.key, []).append(own)
        episode_slice.clips, episode_slice.stills = [], []
        for key, streams in by_camera.items():
            numbers = np.concatenate([own.numbers for own in streams])
            targets = [(own.stream, at) for own in streams for at in own.frame_slots.tolist()]
            if streams[0].images is None:
                video = dataset.source.video(self.files, key, episode_slot)
                episode_slice.clips += read_clips(video, numbers, targets, streams[0].setup)
                continue
            images = {row: image for own in streams for row, image in (own.images or {}).items()}
            by_row: dict[int, list[Target]] = {}
            for row, target in zip(numbers.tolist(), targets, strict=True):
                by_row.setdefault(row, []).append(target)
            episode_slice.stills += [(images[row], to) for row, to in by_row.items()]


def _take_cached(episode_slice: EpisodeSlice, wanted: list[_Wanted]) -> None:
    """Loads the frames that the cache has, which are then no longer wanted."""
    for own in wanted:
        if filled := {frame_slot for lookup in own.lookups for frame_slot in lookup.load()}:
            is_missing = np.array([at not in filled for at in own.frame_slots.tolist()])
            own.numbers, own.frame_slots = own.numbers[is_missing], own.frame_slots[is_missing]
            episode_slice.cached_frames += len(filled)
        episode_slice.misses += own.lookups
