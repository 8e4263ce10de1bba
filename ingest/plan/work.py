"""Lists the blocks that one rank needs, from the plan or from a sampler."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ingest.arrays import Ints
from ingest.plan.ranges import Ranges
from ingest.plan.rank_shard import RankShard
from ingest.plan.samplers import SamplerIndices

# The trainer waits for a sampler's first block, since nothing can be prefetched before the sampler
# has run. So the first blocks are split into this many parts, until the workers are a whole block
# ahead. More parts would gain nothing, as Ray schedules only about twenty blocks a second.
_PARTS = 4, 4, 4, 4, 2, 2, 2, 2


@dataclass(frozen=True)
class BlockSpec:
    """All that a worker needs to know to make the block of positions start..stop-1."""

    epoch: int
    start: int
    stop: int
    indices: Ints | None = None  # A sampler's indices, used in place of the plan.
    is_urgent: bool = False  # Whether the trainer has nothing else, so no work is done ahead.

    def part(self, start: int, stop: int) -> "BlockSpec":
        """Returns the block of positions start..stop-1, which are among this one's."""
        rows = slice(start - self.start, stop - self.start)
        indices = None if self.indices is None else self.indices[rows]
        return BlockSpec(self.epoch, start, stop, indices)


@dataclass(frozen=True)
class PlannedWork:
    """A rank's shard of one epoch, followed by `later` in every further epoch if that is given."""

    first: RankShard
    epoch: int = 0
    later: RankShard | None = None
    is_repeatable = True  # Whether iterating it again, in any process, gives the same blocks.

    @property
    def block_size(self) -> int:
        return max(self.first.block_size, self.later.block_size if self.later else 0)

    @property
    def max_blocks(self) -> int | None:
        """An upper bound on the number of blocks, or None if they never end."""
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


@dataclass(frozen=True)
class SamplerWork:
    """One rank's blocks of a sampler's indices."""

    indices: SamplerIndices
    epoch: int = 0
    rank: int = 0
    world_size: int = 1

    @property
    def is_repeatable(self) -> bool:
        """Whether the indices are known. A sampler without a length may give others each time."""
        return self.indices.total is not None

    @property
    def block_size(self) -> int:
        return self.indices.block_size

    @property
    def shard(self) -> RankShard:
        return self._shard_of(self.indices.total)

    @property
    def max_blocks(self) -> int | None:
        """An upper bound on the number of blocks, or None if the sampler has no length."""
        whole = self.shard.max_blocks
        if whole is None:
            return None
        divided = range(min(whole, len(_PARTS)))
        parts = [
            math.ceil(self.indices.block_size / self._block_size_in(number)) for number in divided
        ]
        return whole - len(divided) + sum(parts)

    def __iter__(self) -> Iterator[BlockSpec]:
        position = 0
        rounds = self.indices.chunks(self.indices.block_size * self.world_size)
        for number, indices in enumerate(rounds):
            first, end = self._shard_of(len(indices)).block(0, self.rank)
            size = self._block_size_in(number)
            for low in range(first, end, size):
                high = min(low + size, end)
                yield BlockSpec(self.epoch, position + low, position + high, indices[low:high])
            position += len(indices)

    def _block_size_in(self, round_number: int) -> int:
        """Returns the size of that round's blocks. A split block's parts are whole batches."""
        block_size, batch_size = self.indices.block_size, self.indices.batch_size
        if not self.indices.splits_first_blocks or round_number >= len(_PARTS):
            return block_size
        batches = math.ceil(block_size / _PARTS[round_number] / batch_size)
        return min(block_size, batches * batch_size)

    def _shard_of(self, total: int | None) -> RankShard:
        block_size, batch_size = self.indices.block_size, self.indices.batch_size
        return RankShard(block_size, total, Ranges(), batch_size, self.rank, self.world_size)


Work = PlannedWork | SamplerWork  # Either is pickled, and iterated in another process.


class Start(NamedTuple):
    """A place in a rank's work: all earlier epochs and positions are taken care of."""

    epoch: int
    position: int


@dataclass(frozen=True)
class Tasks:
    """A rank's blocks as they are made: in parts of up to `max_size` samples, from `start` on.

    Each part is a block to whatever makes or receives it. Splitting changes neither the samples nor
    their order, so each rank may choose for itself.
    """

    work: Work
    max_size: int
    start: tuple[int, int] = (0, 0)  # As in `Start`.
    first_size: int | None = None  # So many samples at the start are urgent, and split off.

    @property
    def epoch(self) -> int:
        return self.work.epoch

    @property
    def max_blocks(self) -> int | None:
        """An upper bound on the number of blocks, or None if that is unknown or endless."""
        if (whole := self.work.max_blocks) is None:
            return None
        return whole * math.ceil(self.work.block_size / self.max_size) + bool(self.first_size)

    def __iter__(self) -> Iterator[BlockSpec]:
        urgent = self.first_size or 0
        for spec in self._parts():
            middle = min(spec.start + urgent, spec.stop)
            urgent -= middle - spec.start
            if middle > spec.start:
                yield replace(spec.part(spec.start, middle), is_urgent=True)
            if middle < spec.stop:
                yield spec.part(middle, spec.stop)

    def _parts(self) -> Iterator[BlockSpec]:
        """Yields each block's parts, less whatever lies before `start`."""
        for spec in self.work:
            for low in range(spec.start, spec.stop, self.max_size):
                high = min(low + self.max_size, spec.stop)
                if (spec.epoch, high) > self.start:
                    yield spec.part(max((spec.epoch, low), self.start)[1], high)
