"""Lists the blocks that one rank needs, over one epoch or many."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from ingest.arrays import Ints
from ingest.plan.shards import RankShard


@dataclass(frozen=True)
class BlockSpec:
    """All that a worker needs to know to make the block of positions start..stop-1."""

    epoch: int
    start: int
    stop: int
    indices: Ints | None = None  # A sampler's indices, used in place of the plan.


class Work(Protocol):
    """An iterable of blocks. It is pickled, and iterated in another process."""

    @property
    def epoch(self) -> int:
        """The epoch of its first block."""

    @property
    def max_blocks(self) -> int | None:
        """An upper bound on the number of blocks, or None if it is unknown or there is none."""

    def __iter__(self) -> Iterator[BlockSpec]: ...


@dataclass(frozen=True)
class PlannedWork:
    """A rank's shard of one epoch, followed by `later` in every further epoch if that is given."""

    first: RankShard
    epoch: int = 0
    later: RankShard | None = None

    @property
    def max_blocks(self) -> int | None:
        return None if self._is_endless else self.first.max_blocks

    def __iter__(self) -> Iterator[BlockSpec]:
        for start, stop in self.first:
            yield BlockSpec(self.epoch, start, stop)
        if self.later and self._is_endless:
            for epoch in itertools.count(self.epoch + 1):
                yield from (BlockSpec(epoch, start, stop) for start, stop in self.later)

    @property
    def _is_endless(self) -> bool:
        return self.later is not None and any(True for _ in self.later)
