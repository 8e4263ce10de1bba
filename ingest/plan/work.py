"""The list of blocks that one rank wants made, over one epoch or over many."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from ingest.arrays import Ints
from ingest.plan.shards import RankShard


@dataclass(frozen=True)
class BlockSpec:
    """All that a worker has to be told to make one block."""

    epoch: int
    start: int
    stop: int
    indices: Ints | None = None  # A sampler's, in place of the plan's positions start..stop-1.


class Work(Protocol):
    """It is sent to another process, and iterated there."""

    @property
    def epoch(self) -> int:
        """The epoch of its first block."""

    @property
    def max_blocks(self) -> int | None:
        """How many blocks there are at most, or None if that is unknown or they never end."""

    def __iter__(self) -> Iterator[BlockSpec]: ...


@dataclass(frozen=True)
class PlannedWork:
    """A rank's share of the plan in one epoch and, if `later` is given, in all that follow."""

    first: RankShard
    epoch: int = 0
    later: RankShard | None = None

    @property
    def max_blocks(self) -> int | None:
        return None if self._goes_on else self.first.max_blocks

    def __iter__(self) -> Iterator[BlockSpec]:
        for start, stop in self.first:
            yield BlockSpec(self.epoch, start, stop)
        if self.later and self._goes_on:
            for epoch in itertools.count(self.epoch + 1):
                yield from (BlockSpec(epoch, start, stop) for start, stop in self.later)

    @property
    def _goes_on(self) -> bool:
        return self.later is not None and any(True for _ in self.later)
