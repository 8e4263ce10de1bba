"""Reads the pictures of the frames that are not cached, with the rest of their GOPs to be kept.

A frame can only be decoded from its keyframe on. Take a GOP of 8 frames, of which a block needs
frames 2 and 5, and no sample of the run shows frame 7:

    frame                  0     1     2     3     4     5     6     7
    the cache has no room  ref   ref   block ref   ref   block
    it has room            cache cache both  cache cache both  cache

So later blocks find the GOP's other frames in the cache, and it is decoded only once.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ingest.catalog import DatasetEntry
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.pictures import KEPT_FRAMES, Footage
from ingest.errors import DataError
from ingest.samples.read.episode import read_episode, selected_rows, visible_frames
from ingest.samples.read.frame_cache import FrameCache
from ingest.samples.read.tasks import DecodeTask, Output, Outputs, tasks_for
from ingest.storage.retries import retrying


@dataclass(frozen=True)
class MissReader:
    """Reads pictures from one camera of one episode."""

    files: FileCache
    dataset: DatasetEntry
    episode_slot: int
    camera: Feature
    retry_s: float

    def needed(self, outputs: Outputs) -> list[DecodeTask]:
        """Returns tasks for these frames alone. They neither claim nor wait for anything."""
        return [task for task, _ in self._read(outputs)]

    def with_gops(self, outputs: Outputs, cache: FrameCache) -> list[DecodeTask]:
        """Returns tasks for these frames, which also cache what the run can use of their GOPs."""
        footage = self._footage()
        try:
            tasks = list(self._extended(outputs, footage, cache))
        except DataError:  # It must be raised only if the block's own frames cause it.
            tasks = self.needed(outputs)
        number = self.dataset.number
        return [replace(task, claims=cache.claims(number, footage, task)) for task in tasks]

    def only_kept(self, gop: int, cache: FrameCache) -> list[DecodeTask]:
        """Returns tasks that cache what the run can use of one GOP. -1 is the episode's last."""
        footage = self._footage()
        if footage.gops is None:
            return []
        start, stop = int(footage.gops.bounds[:-1][gop]), int(footage.gops.bounds[1:][gop])
        span = range(start, min(stop, start + KEPT_FRAMES))
        return self.needed(self._kept([span], {}, footage, cache))

    def _extended(
        self, needed: Outputs, footage: Footage, cache: FrameCache
    ) -> Iterator[DecodeTask]:
        gops = footage.gops
        if gops is None or not cache.accepts_writes:
            yield from self.needed(needed)
            return
        frames, spans = sorted(needed), dict[int, int]()  # Each GOP's start, and where to stop.
        for frame, after in zip(frames, gops.bounds.searchsorted(frames, "right"), strict=True):
            start, stop = gops.bounds[after - 1 : after + 1].tolist()
            spans[start] = min(stop, frame + KEPT_FRAMES)
        kept = self._kept([range(*span) for span in spans.items()], needed, footage, cache)
        shared: list[DecodeTask] = []
        for slot in gops.earlier if 0 in spans else ():
            shared += self._shared_gop(slot, -1, cache)
        for slot in gops.later if footage.count in spans.values() else ():
            shared += self._shared_gop(slot, 0, cache)
        outputs = needed | {frame: needed.get(frame, []) + more for frame, more in kept.items()}
        for alone, own in self._read(outputs):
            task = alone
            for other in shared:
                task = task.joined(other)
            if task is not alone or not kept.keys().isdisjoint(own):
                ours = {frame: needed[frame] for frame in own if frame in needed}
                task = replace(task, read_needed=partial(retrying(self.retry_s), self.needed, ours))
            yield task

    def _kept(
        self, spans: Iterable[range], needed: Outputs, footage: Footage, cache: FrameCache
    ) -> Outputs:
        """Returns the outputs of the other frames in `spans` that samples show, if they fit."""
        frames, kept = [frame for span in spans for frame in span], Outputs()
        for stream, binding in self.dataset.bindings.items():
            if binding.feature.key != self.camera.key:
                continue
            has = {f for f, outputs in needed.items() for o in outputs if o.stream == stream}
            if not (others := [frame for frame in frames if frame not in has]):
                continue
            is_visible = visible_frames(self.files, self.dataset, self.episode_slot, stream)
            cached = cache.footage(self.dataset.number, stream, footage)
            for frame in others:
                if is_visible[frame] and (place := cached.reserve(frame))[0]:
                    kept.setdefault(frame, []).append(Output(stream, (), *place))
        return kept

    def _shared_gop(self, episode_slot: int, gop: int, cache: FrameCache) -> list[DecodeTask]:
        """Returns tasks that keep a GOP of another episode, if that is selected and intact."""
        with suppress(DataError):  # That episode's own samples will report it.
            if selected_rows(self.dataset, episode_slot):
                return replace(self, episode_slot=episode_slot).only_kept(gop, cache)
        return []

    def _footage(self) -> Footage:
        return read_episode(self.files, self.dataset, self.episode_slot).footage[self.camera.key]

    def _read(self, outputs: Outputs) -> Iterator[tuple[DecodeTask, list[int]]]:
        if outputs:
            frames, source = np.array(sorted(outputs)), self.dataset.source
            pictures = source.deferred_pictures(self.files, self.episode_slot, self.camera, frames)
            yield from tasks_for(self.camera, pictures, outputs)
