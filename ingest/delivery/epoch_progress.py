"""Decides which batches of a loader's current epoch count as delivered.

Scripts often call `next(iter(loader))` on one rank, to log an image or to find the shapes. That
must not consume a batch, or the ranks would fall out of step. So an iterator that is dropped after
one batch has only *peeked*, and its batch is delivered again:

    rank 0:   peek at A, then A, B, peek at C, then C       3 steps
    rank 1:                   D, E,                 F       3 steps
"""

import copy
from collections.abc import Callable, Iterator

from ingest.delivery.collate import Batch
from ingest.delivery.progress import ProgressTracker
from ingest.delivery.progress_store import ProgressRecord, ProgressStore
from ingest.delivery.reader import ReadyBatch
from ingest.delivery.receipts import Receipts

# A script that peeks more often in a row trains on `next(iter(loader))`, and needs new batches.
_MAX_PEEKS = 3


class EpochProgress:
    """Counts one rank's steps and positions in one epoch, and publishes them to the other ranks.

    An iterator's first batch is *pending*: it is committed only when a second one is asked for. If
    the iterator is dropped before that, it has only peeked, and the next gets the same batch.
    """

    def __init__(self, name: str, epoch: int, tracker: ProgressTracker, peeks: int = 0) -> None:
        """Starts an epoch. `name` identifies the loader across ranks, and `peeks` carries over."""
        self.tracker, self.has_ended = tracker, False
        self.steps = 0  # The batches committed in this epoch.
        self.peeks = peeks  # In a row, with no training loop in between.
        self._epoch = epoch
        self._loop_start = 0  # The value of `steps` when the latest training loop began.
        self._pending: ReadyBatch | None = None
        self._peeking: set[object] = set()  # The open iterators that have yielded only `_pending`.
        self._open_loops = 0  # The open iterators that have gone past their first batch.
        shard = tracker.shard
        self.store = ProgressStore(name, shard.rank, shard.world_size, self._record(False))

    def batches(
        self, next_batch: Callable[[], ReadyBatch | None], receipts: Receipts
    ) -> Iterator[Batch]:
        """Yields the rest of the epoch from `next_batch`, which returns None at the end.

        Each batch is committed as it is yielded, except the first, which may be only a peek.
        """
        first = self._pending = self._pending or next_batch()
        if first is None:
            return
        self._peeking.add(iterator_id := object())
        self.publish()
        receipts.add(first.receipt)
        try:
            yield copy.deepcopy(first.batch)  # A peek may change it in place.
        except GeneratorExit:
            receipts.mark_peeked(first.receipt)
            self._end_peek(iterator_id)
            raise
        if self._pending is first:  # Otherwise another iterator has committed it meanwhile.
            self._loop_start, self.peeks = self.steps, 0
            self._commit(first)
        del first  # It would stay on the trainer's device for the whole epoch.
        self._open_loops += 1
        try:
            while not self.has_ended and (ready := self._pending or next_batch()):
                self.peeks = 0
                self._commit(ready)
                receipts.add(ready.receipt)
                yield ready.batch
        finally:
            self._open_loops -= 1

    @property
    def includes_last_batch(self) -> bool:
        """Whether a data state that is saved now includes the epoch's last batch."""
        return self.has_ended or bool(self._pending_in_use and self._pending_in_use.is_last)

    def mark_ended(self) -> None:
        """Records that the epoch has no more batches, so that no other rank waits for one."""
        self.has_ended = True
        self.publish()

    def mark_stopped(self) -> None:
        """Records that the workers have stopped. A batch that was only peeked at is made again."""
        if self._pending_in_use:
            self._commit(self._pending_in_use)
        self._pending, self._peeking = None, set()
        self.store.publish(self._record(stopped=True))

    def publish(self) -> None:
        """Shares this rank's current progress with the other ranks."""
        self.store.publish(self._record(stopped=self.has_ended))

    @property
    def _pending_in_use(self) -> ReadyBatch | None:
        """The pending batch if it may be a training loop's first, which a checkpoint must count.

        After one batch, a peek looks like a training loop, so an open iterator is taken for one.
        But if another open iterator is past its first batch, that one is the training loop.
        """
        return self._pending if self._peeking and not self._open_loops else None

    def _record(self, stopped: bool) -> ProgressRecord:
        """Returns the progress so far, with a pending batch that may be in training counted in."""
        steps, progress = self.steps, self.tracker.progress
        if pending := self._pending_in_use:
            steps, progress = steps + 1, self.tracker.progress_after(pending.positions)
        return ProgressRecord(self._epoch, steps, progress, self._loop_start, stopped)

    def _commit(self, ready: ReadyBatch) -> None:
        """Counts a batch as delivered for good, as one step."""
        self.tracker.add(ready.positions)
        self.steps, self.has_ended = self.steps + 1, ready.is_last
        self._pending, self._peeking = None, set()
        self.publish()

    def _end_peek(self, iterator_id: object) -> None:
        """Handles an iterator that was dropped after one batch, which stays pending for the next.

        After more than `_MAX_PEEKS` in a row the batch is committed, so that the script moves on.
        """
        if self._pending and iterator_id in self._peeking:
            self._peeking.remove(iterator_id)
            self.peeks += 1
            if self.peeks > _MAX_PEEKS:
                self._commit(self._pending)
            self.publish()
