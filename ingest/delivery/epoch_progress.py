"""One epoch of a loader that is under way: which batches count as delivered, and how many.

A script often takes `next(iter(loader))` on one rank, to log an image or to find the shapes. So an
iterator that is dropped after one batch has only *peeked*, and its batch is delivered again:

    rank 0:   peek at A, then A, B, peek at C, then C       3 steps
    rank 1:                   D, E,                 F       3 steps
"""

import copy
from collections.abc import Callable, Iterator

from ingest.delivery.collate import Batch
from ingest.delivery.feed import Taken
from ingest.delivery.progress import ProgressTracker
from ingest.delivery.progress_store import Post, ProgressStore

# A script that peeks more often in a row trains on `next(iter(loader))`, and has to move on.
_MOST_PEEKS = 3


class EpochProgress:
    def __init__(self, name: str, number: int, tracker: ProgressTracker, peeks: int = 0) -> None:
        """`name` is the loader's on all ranks. `peeks` is where the epoch before left off."""
        shard = tracker.shard
        self.tracker, self.steps, self.peeks, self.has_ended = tracker, 0, peeks, False
        self._number, self._loop_start = number, 0
        self._pending: Taken | None = None  # An iterator's first batch, until it takes a second.
        self._at_first: set[object] = set()  # The open iterators that have given only that batch.
        self._loops = 0  # The open iterators that have given more.
        self.store = ProgressStore(name, shard.rank, shard.world_size, self._post(False))

    def batches(self, take: Callable[[], Taken | None]) -> Iterator[Batch]:
        """Yields the rest of the epoch. `take` gives the next batch, or None if there is none."""
        first = self._pending = self._pending or take()
        if first is None:
            return
        self._at_first.add(iterator := object())
        self.post()
        try:
            yield copy.deepcopy(first.batch)  # Whoever peeks may change it in place.
        except GeneratorExit:
            self._put_back(iterator)
            raise
        if self._pending is first:
            self._loop_start, self.peeks = self.steps, 0
            self._count(first)
        self._loops += 1
        try:
            while not self.has_ended and (taken := self._pending or take()):
                self.peeks = 0
                self._count(taken)
                yield taken.batch
        finally:
            self._loops -= 1

    @property
    def has_given_all(self) -> bool:
        """Whether a data state that is saved now has the epoch's last batch."""
        return self.has_ended or bool(self._in_use and self._in_use.is_last)

    def end(self) -> None:
        self.has_ended = True
        self.post()

    def stop(self) -> None:
        """Records that the workers have stopped. A batch that was put back will be made again."""
        if self._in_use:
            self._count(self._in_use)
        self._pending, self._at_first = None, set()
        self.store.post(self._post(True))

    def post(self) -> None:
        self.store.post(self._post(self.has_ended))

    @property
    def _in_use(self) -> Taken | None:
        """The pending batch if it may be a training loop's first, which a checkpoint must count."""
        return self._pending if self._at_first and not self._loops else None

    def _post(self, stopped: bool) -> Post:
        steps, progress = self.steps, self.tracker.progress
        if self._in_use:
            steps, progress = steps + 1, self.tracker.progress_after(self._in_use.positions)
        return Post(self._number, steps, progress, self._loop_start, stopped)

    def _count(self, taken: Taken) -> None:
        self.tracker.add(taken.positions)
        self.steps, self.has_ended = self.steps + 1, taken.is_last
        self._pending, self._at_first = None, set()
        self.post()

    def _put_back(self, iterator: object) -> None:
        if self._pending and iterator in self._at_first:
            self._at_first.remove(iterator)
            self.peeks += 1
            if self.peeks > _MOST_PEEKS:
                self._count(self._pending)
            self.post()
