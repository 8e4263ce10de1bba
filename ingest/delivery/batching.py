"""Cuts blocks into batches, epoch after epoch."""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ingest.arrays import Ints
from ingest.delivery.collate import Batch, Collate
from ingest.plan.shards import RankShard
from ingest.samples.block import Block
from ingest.samples.numbers.transforms import Values
from ingest.samples.report import Report

logger = logging.getLogger("ingest")
_NONE = np.empty(0, np.int64)


@dataclass
class Epoch:
    """What one rank is to get in one epoch."""

    number: int = 0
    # Samples that will come or be skipped. If that is unknown, the epoch ends when the blocks do,
    # or when one of them brings its size.
    samples: int | None = None
    batches: int | None = None  # How many the other ranks get. This one is to get as many.
    is_abandoned: bool = False

    @classmethod
    def of_share(cls, shard: RankShard, batch_size: int, number: int = 0) -> "Epoch":
        if shard.total is None:
            return cls(number)
        counts = [shard.samples_left(rank) for rank in range(shard.world_size)]
        batches = math.ceil(max(counts) / batch_size) if shard.world_size > 1 else None
        if batches and counts[shard.rank] < batches:
            logger.warning(
                "Warning: Rank %d has only %d samples in this epoch, for the others' %d batches. "
                "DDP would wait for it, so wrap the epoch in the model's join().",
                *(shard.rank, counts[shard.rank], batches),
            )
        return cls(number, counts[shard.rank], batches)


@dataclass(frozen=True)
class Item:
    """A batch that is on its way to the trainer. Without `finish`, it only brings reports."""

    epoch: int
    reports: list[Report]  # Of the blocks that were begun since the item before.
    finish: Callable[[], Batch] | None = None
    count: int = 0
    # Both are empty where a user's operator has removed the column.
    positions: Ints = field(default_factory=lambda: _NONE)
    datasets: Ints = field(default_factory=lambda: _NONE)
    is_end: bool = False  # It is the last of its epoch.


def cut(
    blocks: Iterable[Block],
    epochs: Iterable[Epoch],
    batch_size: int,
    collate: Collate,
    may_skip: bool = False,
) -> Generator[Item, None, None]:
    """Yields each epoch's batches. Its last batch is marked, or else an empty item follows.

    Blocks arrive in any order, so one of the next epoch may overtake the last of this one. It is
    held back until this epoch has all its samples.
    """
    arriving = iter(blocks)
    early: defaultdict[int, deque[Block]] = defaultdict(deque)
    for epoch in epochs:
        held = early.pop(epoch.number, deque())
        cutter = _Cutter(epoch, batch_size, collate, may_skip)
        while not (cutter.has_all or epoch.is_abandoned):
            block = held.popleft() if held else next(arriving, None)
            if block is None:
                break
            if block.epoch > epoch.number:
                early[block.epoch].append(block)
            elif block.epoch == epoch.number:
                yield from cutter.add(block)
        yield from cutter.finish()


def next_batch_size(batch_size: int, samples_left: int, batches_left: int) -> int:
    """A full batch, unless this rank would then run out of samples before the others.

    DDP waits for ever for a rank that has had its last batch. So a rank that is short divides its
    last samples among more batches. With batches of 32, and 96 samples left for 4, it gives 32,
    22, 32 and 10.
    """
    missing = batches_left - math.ceil(samples_left / batch_size)
    if missing <= 0 or samples_left > 2 * missing * batch_size:
        return batch_size
    return max(1, math.ceil(samples_left / batches_left))


@dataclass
class _Cutter:
    epoch: Epoch
    batch_size: int
    collate: Collate
    may_skip: bool
    parts: deque[Values] = field(default_factory=deque)
    reports: list[Report] = field(default_factory=list)
    held: int = 0  # Samples in `parts`.
    seen: int = 0  # Samples that have come or were skipped.
    batches: int = 0
    has_ended: bool = False

    @property
    def has_all(self) -> bool:
        return self.epoch.samples is not None and self.seen >= self.epoch.samples

    def add(self, block: Block) -> Iterator[Item]:
        if block.epoch_size is not None:
            self.epoch.samples = block.epoch_size
        self.reports.append(block.report)
        self.seen += len(block) + sum(len(skipped.positions) for skipped in block.report.skipped)
        if len(block):
            self.parts.append(block.columns)
            self.held += len(block)
        # Where the rest may be skipped, only a sample beyond a batch shows that it is not the last.
        spare = self.may_skip and self.epoch.samples is not None and not self.has_all
        while self.held >= (size := self._next_size()) + spare:
            yield self._batch(size)
        if len(self.reports) > 64:  # So that too many skips are noticed even if no batch follows.
            yield Item(self.epoch.number, self._take_reports())

    def finish(self) -> Iterator[Item]:
        while self.held:
            yield self._batch(min(self.held, self._next_size()))
        if not self.has_ended:
            yield Item(self.epoch.number, self._take_reports(), is_end=True)

    def _next_size(self) -> int:
        if self.epoch.batches is None or self.epoch.samples is None:
            return self.batch_size
        samples_left = self.epoch.samples - self.seen + self.held
        return next_batch_size(self.batch_size, samples_left, self.epoch.batches - self.batches)

    def _batch(self, size: int) -> Item:
        taken, missing = [], size
        while missing:
            part = self.parts.popleft()
            count = len(next(iter(part.values())))
            if count > missing:
                self.parts.appendleft({name: column[missing:] for name, column in part.items()})
            taken.append({name: column[:missing] for name, column in part.items()})
            missing -= min(count, missing)
        self.held, self.batches = self.held - size, self.batches + 1
        positions, datasets = (
            _whole_numbers(taken, name) for name in ("position", "dataset_index")
        )
        self.has_ended = self.has_all and not self.held
        reports, finish = self._take_reports(), self.collate(taken)
        return Item(self.epoch.number, reports, finish, size, positions, datasets, self.has_ended)

    def _take_reports(self) -> list[Report]:
        reports, self.reports = self.reports, []
        return reports


def _whole_numbers(parts: list[Values], name: str) -> Ints:
    columns = [part.get(name) for part in parts]
    usable = [c for c in columns if c is not None and c.ndim == 1 and c.dtype.kind == "i"]
    return np.concatenate(usable) if len(usable) == len(parts) else _NONE
