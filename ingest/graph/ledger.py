"""What the gate knows of one execution of a graph: its blocks, and its workers' signs of life."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Iterator

from ingest.errors import LostWorkerError
from ingest.graph.chapters import BLOCKS_PER_S, CHAPTERS, MOST_AT_ONCE, chapter_length, chapters_for
from ingest.plan.work import BlockSpec, Work

HEARTBEAT_S = 5.0
_LOST_S = 45.0  # A worker that has been silent for so long is not coming back.
_REMEMBERED = 8192  # Finished blocks. Ray makes one again if its node dies before it is read.


class Ledger:
    """The source emits one numbered *ticket* for each block, and a worker trades it in for one.

    In an ordered graph, ticket n is for block n. Otherwise tickets of several chapters arrive
    mixed, so each gets the oldest block that is left, and a retried ticket gets the same again.
    """

    def __init__(self, work: Work, shortest_chapter: int, is_ordered: bool) -> None:
        self.chapters: list[range] = []  # The tickets of each chapter that has been listed.
        self.is_listing = False
        self.last_heard = time.monotonic()
        self._shortest, self._is_ordered = shortest_chapter, is_ordered
        self._listed = 0
        self._waiting: dict[int, BlockSpec] = {}  # Listed and not begun, by number.
        self._begun = 0  # One past the highest block that has been begun.
        self._first_begun_at: float | None = None
        self._traded: dict[int, BlockSpec] = {}  # By ticket.
        self._finished: OrderedDict[int, None] = OrderedDict()
        self._heartbeats: dict[str, float] = {}
        # Tickets that are due: each one's worker, and since when. In an ordered graph, one that a
        # later ticket has overtaken is due too, and has no worker yet.
        self._due: dict[int, tuple[str | None, float]] = {}
        self.take_up(work)

    def take_up(self, work: Work) -> None:
        """Replaces the work that is left. Blocks of earlier epochs are no longer wanted."""
        self.epoch, self.epoch_size = work.epoch, 0
        self.specs: Iterator[BlockSpec] | None = iter(work)
        # An abandoned epoch may have left thousands of tickets, and dropping each takes a task.
        # So they stand for the new blocks, unless listing those would run a user's sampler here.
        if work.max_blocks is not None:
            for number, spec in zip(sorted(self._waiting), self.specs, strict=False):
                self._waiting[number] = spec
                self.epoch_size += spec.stop - spec.start

    def has_room_for(self, work: Work) -> bool:
        """Whether enough chapters are left. Work of unknown length is given most of a graph's."""
        needed = min(chapters_for(work.max_blocks, self._shortest), CHAPTERS * 3 // 4)
        return len(self.chapters) + needed + 2 < CHAPTERS

    @property
    def is_idle(self) -> bool:
        return self.specs is None and not self._waiting and not self._due

    @property
    def wants_a_chapter(self) -> bool:
        """Whether the workers are near the last ticket. Fast ones need several chapters at once."""
        elapsed_s = time.monotonic() - (self._first_begun_at or 0.0)
        rate = self._begun / max(elapsed_s, 1.0)
        further_chapters = min(MOST_AT_ONCE - 1, 2 * rate / BLOCKS_PER_S)
        return len(self._waiting) <= self._shortest + further_chapters * self._next_length

    @property
    def _next_length(self) -> int:
        return chapter_length(self._listed, self._shortest)

    def pull(self) -> Iterator[BlockSpec]:
        """The next chapter's blocks. Listing them may run a user's sampler, so it may be slow."""
        return itertools.islice(self.specs or (), self._next_length)

    def record(self, specs: list[BlockSpec]) -> None:
        if len(specs) < self._next_length:
            self.specs = None
        self.chapters.append(range(self._listed, self._listed + len(specs)))
        self._waiting.update(enumerate(specs, self._listed))
        self._listed += len(specs)
        self.epoch_size += sum(spec.stop - spec.start for spec in specs)

    def hear(self, worker: str) -> None:
        self._heartbeats[worker] = self.last_heard = time.monotonic()

    def begin(self, ticket: int, worker: str) -> BlockSpec | None:
        """The ticket's block. None if its epoch has been abandoned."""
        self.hear(worker)
        now = self.last_heard
        self._first_begun_at = self._first_begun_at or now
        if ticket not in self._traded:
            number = ticket if self._is_ordered else self._begun
            if number not in self._waiting:
                raise LostWorkerError("A block was lost long after it was made. Resume the stream.")
            self._traded[ticket] = self._waiting.pop(number)
            self._due |= dict.fromkeys(range(self._begun, number), (None, now))
            self._begun = max(self._begun, number + 1)
        self._due[ticket] = worker, now
        spec = self._traded[ticket]
        return spec if spec.epoch >= self.epoch else None

    def finish(self, ticket: int) -> bool:
        """Tells whether this is the first time. After a crash, Ray may run a ticket twice."""
        self._due.pop(ticket, None)
        if ticket in self._finished:
            return False
        self._finished[ticket] = None
        if len(self._finished) > _REMEMBERED:
            self._traded.pop(self._finished.popitem(last=False)[0], None)
        return True

    def trouble(self, stall_timeout_s: float) -> LostWorkerError | None:
        """The error for a block that will never come, if there is one."""
        now = time.monotonic()
        silences = []
        if self._heartbeats and self._waiting:  # Some worker has to be left for these.
            silences.append(now - max(self._heartbeats.values()))
        for worker, since in self._due.values():
            silences.append(now - (self._heartbeats[worker] if worker else since))
            if worker and silences[-1] < 2 * HEARTBEAT_S and now - since > stall_timeout_s:
                return LostWorkerError(
                    f"A worker has been making one block for over {stall_timeout_s:g} s. Look for "
                    "a transform, a hook or a read that hangs, or raise loader.stall_timeout_s."
                )
        lost_s = min(_LOST_S, max(stall_timeout_s, 2 * HEARTBEAT_S))
        if max(silences, default=0) > lost_s:
            return LostWorkerError(
                f"Decode workers were lost, and the cluster has had no room to restart them for "
                f"{lost_s:g} s. Resume from the data state, which fits the pool to what is left."
            )
        return None
