"""Runs a block's decoding tasks, so that no two workers of a node do the same one.

A worker claims a task's GOPs, takes from the frame cache whatever has arrived since the block was
read, and decodes the rest into the block and the cache. If another worker has the claim, the task
is put off until the block's other tasks are done, and is then tried again until its frames arrive.

Nobody waits while holding a claim, so there is no deadlock. The kernel frees the claims of a worker
that dies. If it is only suspended, the others give up waiting and decode the GOP themselves.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ingest.errors import DataError
from ingest.samples.cameras.threads import BlockCancelled, BlockThreads
from ingest.samples.read.frame_cache import Cameras, FrameCache
from ingest.samples.read.reader import EpisodeSlice
from ingest.samples.read.tasks import DecodeTask, Output
from ingest.storage.cache.slots import SlotWriter

if TYPE_CHECKING:
    from ingest.samples.cameras.decoding import CameraDecoder

_POLL_S = 0.01
# Another worker's claim is waited for this long, and this much longer for each frame to decode.
_PATIENCE_S, _PATIENCE_PER_FRAME_S = 1.0, 0.03


@dataclass
class _Job:
    number: int  # Its place in the block's order.
    episode_slice: EpisodeSlice
    task: DecodeTask
    deadline: float | None = None  # Until when it waits, once its claim has been refused.


class BlockDecoding:
    """Fills one block's `cameras`. `decoder` returns the calling thread's decoder.

    `damaged` has the claims of tasks that failed in earlier blocks, and this block's are added.
    """

    def __init__(
        self,
        cameras: Cameras,
        decoder: Callable[[], "CameraDecoder"],
        cache: FrameCache | None,
        damaged: set[tuple[int, ...]],
    ) -> None:
        self._cameras, self._decoder, self._cache, self._damaged = cameras, decoder, cache, damaged
        self._lock = threading.Lock()
        self._put_off: list[_Job] = []
        self._failed: dict[int, int] = {}  # By a slice's id: the number of its first failed job.
        self.writing_s = 0.0  # Spent on writing to the cache, by all threads together.

    def run(
        self, slices: Sequence[EpisodeSlice], threads: BlockThreads, is_wanted: Callable[[], bool]
    ) -> None:
        """Decodes the slices' tasks. A slice that fails gets the error of its first faulty task."""

        def while_wanted(jobs: list[_Job]) -> Iterator[_Job]:
            for job in jobs:
                if not is_wanted():
                    raise BlockCancelled
                if job.number < self._failed.get(id(job.episode_slice), job.number + 1):
                    yield job

        tasks = [(s, task) for s in slices if not s.error for task in s.tasks]
        jobs = [_Job(number, *item) for number, item in enumerate(tasks)]
        while jobs:
            threads.for_each(self._attempt, while_wanted(jobs))
            if len(self._put_off) == len(jobs):
                time.sleep(_POLL_S)
            jobs, self._put_off = self._put_off, []

    def _attempt(self, job: _Job) -> None:
        cache, claims = self._cache, job.task.claims
        with cache.node_cache.claim(claims) if cache and claims else nullcontext(True) as is_ours:
            if not self._load_new(job):
                return
            if not is_ours:
                patience_s = _PATIENCE_S + _PATIENCE_PER_FRAME_S * job.task.cost
                job.deadline = job.deadline or time.monotonic() + patience_s
                if time.monotonic() < job.deadline:
                    self._put_off.append(job)
                    return
            try:
                self._decode(job.task)
            except DataError as error:
                with self._lock:
                    if job.number <= self._failed.get(id(job.episode_slice), job.number):
                        self._failed[id(job.episode_slice)] = job.number
                        job.episode_slice.error = error

    def _load_new(self, job: _Job) -> bool:
        """Takes a job's frames that are cached by now. Returns whether any are left to decode."""
        if self._cache is None:
            return True
        task, filled = self._cache.load_new(job.task, self._cameras)
        with self._lock:
            job.episode_slice.cached_frames += filled
        job.task = task or job.task
        return task is not None

    def _decode(self, task: DecodeTask) -> None:
        """Decodes a task. Damage in a frame that is only kept does not fail the block's frames."""
        if task.read_needed is None:
            return self._draw(task)
        if task.claims not in self._damaged:
            try:
                return self._draw(task)
            except DataError:
                self._damaged.add(task.claims)
        for needed in task.read_needed():
            self._draw(needed)

    def _draw(self, task: DecodeTask) -> None:
        cache, writing_s = self._cache, 0.0
        if cache is None:
            return self._decoder().draw(task, self._cameras)

        def keep(output: Output, frame: np.ndarray) -> None:
            nonlocal writing_s
            assert output.file
            start = time.perf_counter()
            writer.write(output.file, output.slot, cache.rows(frame))
            writing_s += time.perf_counter() - start

        with SlotWriter() as writer:
            self._decoder().draw(task, self._cameras, keep)
        if writer.was_refused:
            cache.note_refused_write()
        with self._lock:
            self.writing_s += writing_s
