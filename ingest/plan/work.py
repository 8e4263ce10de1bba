"""Lists the blocks that one rank needs, from the plan or from a sampler."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ingest.arrays import Ints
from ingest.plan.ranges import Ranges
from ingest.plan.samplers import SamplerIndices
from ingest.plan.shards import RankShard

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


@dataclass(frozen=True)
class PlannedWork:
    """A rank's shard of one epoch, followed by `later` in every further epoch if that is given."""

    first: RankShard
    epoch: int = 0
    later: RankShard | None = None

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
