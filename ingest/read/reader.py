"""Gathers the windows of a block's samples, episode by episode."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog import Binding, Catalog, DatasetEntry
from ingest.catalog.build import reading_map
from ingest.errors import DataError
from ingest.formats.info import ID_COLUMNS
from ingest.formats.retries import retrying
from ingest.plan.plan import Samples
from ingest.read.cached_frames import BlockFrames, Footage, Miss
from ingest.read.clips import Clip, InBandSetup, Target, read_clips
from ingest.read.episode_frames import EpisodeFrames, find_episode_frames
from ingest.read.files import Files
from ingest.read.rows import Rows, read_rows
from ingest.read.sync import pair_frames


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
class EpisodeSlice:
    """A block's samples from one episode, with its cameras still compressed."""

    dataset: DatasetEntry
    episode_slot: int
    block_rows: Ints  # The block's rows that these samples fill.
    ids: dict[str, NDArray[Any]] = field(default_factory=dict)  # Standard columns and _is_pad.
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    clips: list[Clip] = field(default_factory=list)
    stills: list[tuple[bytes, list[Target]]] = field(default_factory=list)
    # Frames that came from the frame cache, and those that it is to get once they are decoded.
    cached_frames: int = 0
    misses: list[Miss] = field(default_factory=list)
    error: DataError | None = None
    warning: str | None = None

    @property
    def episode(self) -> int:
        return int(self.dataset.episodes.index[self.episode_slot])


class Reader:
    def __init__(self, catalog: Catalog, files: Files | None = None) -> None:
        loader = catalog.config.loader
        self._datasets = {dataset.number: dataset for dataset in catalog.datasets}
        self.files = files or Files(loader)
        self._map = reading_map(catalog.config)
        self._retry_s = loader.retry_s

    def read(self, samples: Samples, cached: BlockFrames | None = None) -> list[EpisodeSlice]:
        """A slice for each episode, in dataset order. A faulty one has only its `error`.

        Frames that are `cached` go straight into the block, and no slice has their packets.
        """

        def read_one(episode_slice: EpisodeSlice) -> EpisodeSlice:
            try:
                frames = samples.frame[episode_slice.block_rows]
                retrying(self._retry_s)(self._fill, episode_slice, frames, cached)
            except DataError as error:
                episode_slice.error = error
            return episode_slice

        return list(self._map(read_one, self._episode_slices(samples)))

    def frames_of(
        self,
        dataset: DatasetEntry,
        episode_slot: int,
        stream: str,
        footage: EpisodeFrames,
        frames: Ints,
    ) -> EpisodeSlice:
        """Frames by their number in an episode's footage, whatever its rows say."""
        video = self.files.video(dataset, dataset.bindings[stream].feature.key, episode_slot)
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
        version = self.files.parquet(dataset, episode_slot).file.version()
        rows = read_rows(self.files, dataset, episode_slot)
        footage = {
            key: find_episode_frames(self.files, dataset, key, episode_slot)
            for key in dataset.episodes.videos
        }
        return Episode(
            rows=rows,
            frames=pair_frames(dataset, rows.seconds, footage),
            setups={key: shot.setup for key, shot in footage.items()},
            spans={
                key: range(shot.first, shot.first + len(shot.seconds))
                for key, shot in footage.items()
            },
            rows_version=version,
            warning=next((shot.warning for shot in footage.values() if shot.warning), None),
        )

    def _fill(self, episode_slice: EpisodeSlice, frames: Ints, cached: BlockFrames | None) -> None:
        dataset, episode_slot = episode_slice.dataset, episode_slice.episode_slot
        episode = self.episode(dataset, episode_slot)
        stored, last = episode.rows.values, len(episode.rows.seconds) - 1
        episode_slice.ids = {key: stored[key][frames] for key in ID_COLUMNS}
        episode_slice.ids["task"], episode_slice.warning = (
            episode.rows.tasks[frames],
            episode.warning,
        )
        wanted: dict[str, tuple[list[Ints], list[Target]]] = {}
        episode_slice.cached_frames, episode_slice.misses = 0, []
        for name, binding in dataset.bindings.items():
            rows = frames
            if binding.offsets is not None:
                reach = frames[:, None] + binding.offsets
                rows = np.minimum(np.maximum(reach, 0), last)
                episode_slice.ids[f"{name}_is_pad"] = rows != reach
            if not binding.feature.is_camera:
                episode_slice.values[name] = gather(stored, binding, rows)
                continue
            steps = rows.size // len(rows)
            frame_slots = (episode_slice.block_rows[:, None] * steps + np.arange(steps)).ravel()
            key, rows = binding.feature.key, rows.ravel()
            if cached:
                footage, numbers = self._footage(episode_slice, episode, key, rows)
                is_missing, misses = cached.load(dataset, name, footage, numbers, frame_slots)
                episode_slice.cached_frames += len(rows) - int(is_missing.sum())
                episode_slice.misses += misses
                rows, frame_slots = rows[is_missing], frame_slots[is_missing]
            if len(rows):
                all_rows, targets = wanted.setdefault(key, ([], []))
                all_rows.append(rows)
                targets += [(name, frame_slot) for frame_slot in frame_slots.tolist()]
        self._read_pictures(episode_slice, episode, wanted)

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
            return Footage((*place, offset), episode.rows_version, count, 1), rows
        video, span = self.files.video(dataset, key, episode_slot), episode.spans[key]
        # The parameter sets in force have a say in the pixels, so they count as part of the file.
        version = f"{video.file.version()}|{episode.setups[key]}"
        footage = Footage((video.file.name, span.start), version, len(span), video.track.gop)
        return footage, episode.frames[key][rows] - span.start

    def _read_pictures(
        self,
        episode_slice: EpisodeSlice,
        episode: Episode,
        wanted: dict[str, tuple[list[Ints], list[Target]]],
    ) -> None:
        """`wanted` has, for each camera, some rows and where their frames go."""
        dataset, episode_slot = episode_slice.dataset, episode_slice.episode_slot
        episode_slice.clips, episode_slice.stills = [], []
        for key, (all_rows, targets) in wanted.items():
            rows = np.concatenate(all_rows)
            if key in episode.frames:
                video = self.files.video(dataset, key, episode_slot)
                episode_slice.clips += read_clips(
                    video, episode.frames[key][rows], targets, episode.setups[key]
                )
                continue
            by_row: dict[int, list[Target]] = {}
            for number, target in zip(rows.tolist(), targets, strict=True):
                by_row.setdefault(number, []).append(target)
            episode_slice.stills += [
                (episode.rows.images[key][n].as_py(), to) for n, to in by_row.items()
            ]


def gather(stored: dict[str, NDArray[Any]], binding: Binding, rows: Ints) -> NDArray[Any]:
    """A stream's values at some of an episode's rows, from its stored columns."""
    parts = []
    for part in binding.parts:
        values = stored[part.feature.key].take(rows, axis=0)
        if binding.shape and not part.feature.shape:
            values = values[..., None]
        parts.append(values if part.indices is None else values.take(part.indices, axis=-1))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, -1, dtype=binding.dtype)
