"""Slices blocks of samples into batches, epoch after epoch."""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ingest.arrays import Ints
from ingest.delivery.collate import Batch, Collate, Collator
from ingest.delivery.receipts import Receipt
from ingest.plan.rank_shard import RankShard
from ingest.samples.block import Block
from ingest.samples.checksums import BEFORE_MAP, sample_checksums
from ingest.samples.numbers.transforms import Values
from ingest.samples.report import Report

logger = logging.getLogger("ingest")
_EMPTY = np.empty(0, np.int64)
_CHECKSUMS = "ingest.delivered"  # Like `BEFORE_MAP`, this column is in no batch.


@dataclass
class Epoch:
    """How many samples and batches one rank should get in one epoch."""

    number: int = 0
    # How many samples will arrive or be skipped. If that is None, the epoch ends when the blocks
    # do, or once a block has told its size.
    samples: int | None = None
    batches: int | None = None  # How many batches every rank must get, if there are several ranks.
    is_abandoned: bool = False  # Set by the trainer's thread when it starts a later epoch.

    @classmethod
    def for_shard(cls, shard: RankShard, batch_size: int, number: int = 0) -> "Epoch":
        """Returns the epoch that delivers what is left of a rank's shard of the plan."""
        return cls.of_batches(shard, replace(shard, batch_size=batch_size).batches_left, number)

    @classmethod
    def of_batches(cls, shard: RankShard, batches: int | None, number: int) -> "Epoch":
        """Returns the epoch that delivers the rest of a rank's shard in so many batches.

        It warns if the rank has too few samples to get as many batches as the other ranks.
        """
        if shard.total is None:
            return cls(number)
        samples = shard.samples_left(shard.rank)
        if batches and samples < batches:
            logger.warning(
                "Warning: Rank %d has only %d samples in this epoch, for the others' %d batches. "
                "DDP would wait for it, so wrap the epoch in the model's join().",
                *(shard.rank, samples, batches),
            )
        return cls(number, samples, batches)


@dataclass(frozen=True)
class BatchItem:
    """An item of the prefetch queue: a batch, or only reports if `get_batch` is None."""

    epoch: int
    reports: list[Report]  # Of the blocks that have arrived since the previous item.
    get_batch: Callable[[], Batch] | None = None  # To be called in the trainer's thread.
    size: int = 0
    # These two are empty if a user's operator has removed their columns.
    positions: Ints = field(default_factory=lambda: _EMPTY)
    dataset_indices: Ints = field(default_factory=lambda: _EMPTY)
    is_last: bool = False  # Whether it ends its epoch.
    nbytes: int = 0
    receipt: Receipt | None = None  # Only if its checksums were wanted.


def make_batches(
    blocks: Iterable[Block],
    epochs: Iterable[Epoch],
    batch_size: int,
    collate: Collate,
    may_skip: bool = False,
    wants_checksums: Callable[[], bool] = lambda: False,
) -> Generator[BatchItem, None, None]:
    """Yields the batches of each epoch in turn. An epoch's last item, maybe empty, has `is_last`.

    Blocks arrive in any order. One of a later epoch is held back until its epoch begins, and one of
    an earlier, abandoned epoch is dropped. `may_skip` says whether workers may skip samples.
    """
    incoming, collator = iter(blocks), collate()
    early: defaultdict[int, deque[Block]] = defaultdict(deque)
    for epoch in epochs:
        held = early.pop(epoch.number, deque())
        batcher = _Batcher(epoch, batch_size, collator, may_skip, wants_checksums)
        while not (batcher.has_all_samples or epoch.is_abandoned):
            block = held.popleft() if held else next(incoming, None)
            if block is None:
                break
            if block.epoch > epoch.number:
                early[block.epoch].append(block)
            elif block.epoch == epoch.number:
                yield from batcher.add(block)
        yield from batcher.finish()


def next_batch_size(batch_size: int, samples_left: int, batches_left: int) -> int:
    """Returns `batch_size`, or less if this rank would run out of samples before the others.

    Under DDP all ranks must get the same number of batches. A rank that is short of samples keeps
    its batches full until near the end, and then shrinks some to make up the count. So with
    batches of 32, 96 samples that must fill 4 batches arrive as 32, 22, 32 and 10.
    """
    missing = batches_left - math.ceil(samples_left / batch_size)
    if missing <= 0 or samples_left > 2 * missing * batch_size:
        return batch_size
    return max(1, math.ceil(samples_left / batches_left))


@dataclass
class _Batcher:
    """Buffers the blocks of one epoch, and slices batches from them."""

    epoch: Epoch
    batch_size: int
    collate: Collator
    may_skip: bool
    wants_checksums: Callable[[], bool]
    buffer: deque[Values] = field(default_factory=deque)  # Blocks, or what is left of them.
    reports: list[Report] = field(default_factory=list)
    buffered: int = 0  # The samples in `buffer`.
    received: int = 0  # The samples that have arrived or were skipped.
    skipped: int = 0
    batches: int = 0  # Yielded so far.
    has_ended: bool = False  # Whether a batch has been marked as the last.

    @property
    def has_all_samples(self) -> bool:
        """Whether every sample of the epoch has arrived or was skipped."""
        return self.epoch.samples is not None and self.received >= self.epoch.samples

    def add(self, block: Block) -> Iterator[BatchItem]:
        """Buffers a block, and yields every batch that is now complete."""
        if block.epoch_size is not None:
            self.epoch.samples = block.epoch_size
        self.reports.append(block.report)
        skipped = sum(len(skip.positions) for skip in block.report.skipped)
        self.received, self.skipped = self.received + len(block) + skipped, self.skipped + skipped
        if len(block):
            checksums = (
                {_CHECKSUMS: sample_checksums(block.columns)} if self.wants_checksums() else {}
            )
            self.buffer.append(block.columns | checksums)
            self.buffered += len(block)
        if self.skipped and self.has_all_samples:
            self._warn_if_short()
        # If all later samples may yet be skipped, a batch could turn out to be the last. So it is
        # held back until one more sample has arrived.
        lookahead = self.may_skip and self.epoch.samples is not None and not self.has_all_samples
        while self.buffered >= (size := self._next_size()) + lookahead:
            yield self._pop_batch(size)
        if len(self.reports) > 64:  # Too many skips must be noticed even if no batch follows.
            yield BatchItem(self.epoch.number, self._pop_reports())

    def finish(self) -> Iterator[BatchItem]:
        """Yields what is still buffered, and ends the epoch with an item that has `is_last`."""
        while self.buffered:
            yield self._pop_batch(min(self.buffered, self._next_size()))
        if not self.has_ended:
            yield BatchItem(self.epoch.number, self._pop_reports(), is_last=True)

    def _warn_if_short(self) -> None:
        """Warns if even batches of one sample cannot make up for the samples that were skipped."""
        if (most := self.batches + self.buffered) < (self.epoch.batches or 0):
            logger.warning(
                "Warning: Skipped samples leave this rank %d of the epoch's %d batches, and DDP "
                "would wait for it. Put the faulty episodes into exclude_episodes, or wrap the "
                "epoch in the model's join().",
                *(most, self.epoch.batches),
            )

    def _next_size(self) -> int:
        """Returns the next batch's size, which is smaller if this rank is short of samples."""
        if self.epoch.batches is None or self.epoch.samples is None:
            return self.batch_size
        samples_left = self.epoch.samples - self.received + self.buffered
        return next_batch_size(self.batch_size, samples_left, self.epoch.batches - self.batches)

    def _pop_batch(self, size: int) -> BatchItem:
        """Removes the first `size` samples from the buffer, and starts to collate them."""
        slices, missing = [], size
        while missing:
            part = self.buffer.popleft()
            count = len(next(iter(part.values())))
            if count > missing:
                self.buffer.appendleft({name: column[missing:] for name, column in part.items()})
            slices.append({name: column[:missing] for name, column in part.items()})
            missing -= min(count, missing)
        self.buffered, self.batches = self.buffered - size, self.batches + 1
        positions, datasets = (_int_column(slices, name) for name in ("position", "dataset_index"))
        checksums, before_map = (_int_column(slices, name) for name in (_CHECKSUMS, BEFORE_MAP))
        for part in slices:
            part.pop(_CHECKSUMS, None)
            part.pop(BEFORE_MAP, None)
        epoch, is_last = self.epoch.number, self.has_all_samples and not self.buffered
        receipt = Receipt(epoch, positions, checksums, before_map) if len(checksums) else None
        self.has_ended, reports, get_batch = is_last, self._pop_reports(), self.collate(slices)
        nbytes = sum(column.nbytes for part in slices for column in part.values())
        return BatchItem(
            epoch, reports, get_batch, size, positions, datasets, is_last, nbytes, receipt
        )

    def _pop_reports(self) -> list[Report]:
        """Returns the reports that have arrived since the last call."""
        reports, self.reports = self.reports, []
        return reports


def _int_column(parts: list[Values], name: str) -> Ints:
    """Returns one integer column of the slices, joined. It is empty if any slice lacks it."""
    columns = [part.get(name) for part in parts]
    usable = [c for c in columns if c is not None and c.ndim == 1 and c.dtype.kind == "i"]
    return np.concatenate(usable) if len(usable) == len(parts) else _EMPTY
