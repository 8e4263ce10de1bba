"""Cuts the plan into blocks, and deals them to the ranks.

A rank's *shard* is meant as in Ray Train. For those of `loader.shards`, see `sharded_mixer`.

Each *round* has one block for each rank. The last round of a finite plan is divided evenly, so that
all ranks can get the same number of batches. With 29 positions, two ranks and blocks of 8:

    round 0:   rank 0 has  0..7     rank 1 has  8..15
    round 1:   rank 0 has 16..22    rank 1 has 23..28
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Ints
from ingest.plan.ranges import Pairs, Ranges, as_pairs

# One rank's progress: how many rounds it has completed, and its positions beyond those.
Progress = tuple[int, Pairs]


@dataclass(frozen=True)
class RankShard:
    """The blocks that one rank still has to get. Positions count from the start of the phase."""

    block_size: int
    total: int | None  # None for an endless plan.
    done: Ranges
    batch_size: int = 1
    rank: int = 0
    world_size: int = 1
    # The world_size + 1 bounds of the last round's blocks, if a saved state has fixed them.
    last_round: tuple[int, ...] | None = None

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Yields the [start, stop) of each block that is not fully delivered."""
        number = self.first_round
        while self.has_round(number):
            start, stop = self.block(number, self.rank)
            if not self.done.covers(start, stop):
                yield start, stop
            number += 1

    @property
    def first_round(self) -> int:
        return self.done.prefix // self._round_size

    @property
    def next_position(self) -> int:
        """The first position that this rank has yet to deliver, or 0 if there is none."""
        for start, stop in self:
            return start + Ranges(self.done.within(start, stop).pairs - start).prefix
        return 0

    @property
    def max_blocks(self) -> int | None:
        """An upper bound on the number of blocks, or None if the plan is endless."""
        if self.total is None:
            return None
        return max(0, -(-self.total // self._round_size) - self.first_round)

    @property
    def batches_left(self) -> int | None:
        """The batches that every rank must get. None for one rank, or if the plan is endless."""
        if self.total is None or self.world_size == 1:
            return None
        return -(-max(map(self.samples_left, range(self.world_size))) // self.batch_size)

    def samples_left(self, rank: int) -> int:
        """Counts the positions of a finite plan that `rank` has not yet delivered."""
        assert self.total is not None
        untouched = max(self.first_round, -(-self.done.end // self._round_size))
        last = max(untouched, self.total // self._round_size)
        count = (last - untouched) * self.block_size
        for number in (*range(self.first_round, untouched), last):
            start, stop = self.block(number, rank)
            count += stop - start - len(self.done.within(start, stop))
        return count

    def round_start(self, number: int) -> int:
        start = number * self._round_size
        return start if self.total is None else min(start, self.total)

    def has_round(self, number: int) -> bool:
        return self.total is None or self.round_start(number) < self.total

    def block(self, number: int, rank: int) -> tuple[int, int]:
        """Returns the [start, stop) of the block that `rank` has in round `number`."""
        start, stop = self.round_start(number), self.round_start(number + 1)
        if self.last_round and start == self.last_round[0]:
            return self.last_round[rank], self.last_round[rank + 1]
        each, spare = divmod(stop - start, self.world_size)
        low, high = (start + each * r + min(r, spare) for r in (rank, rank + 1))
        return low, high

    def advance(self, progress: Progress, positions: Ints) -> Progress:
        """Returns this rank's progress after it has also delivered `positions`."""
        number, ahead = progress[0], Ranges(progress[1]) | Ranges.of(positions)
        while self.has_round(number):
            start, stop = self.block(number, self.rank)
            if not (ahead.within(start, stop) | self.done.within(start, stop)).covers(start, stop):
                break
            number += 1
        return number, as_pairs(Ranges(np.maximum(ahead.pairs, self.round_start(number))))

    def delivered(self, progress: Iterable[tuple[int, Progress]]) -> Ranges:
        """Returns the delivered positions, given (rank, progress) for some or all ranks."""
        progress = list(progress)
        common = self.first_round
        if len({rank for rank, _ in progress}) == self.world_size:
            common = min(number for _, (number, _) in progress)
        pairs = [(0, self.round_start(common))]
        for rank, (number, ahead) in progress:
            pairs += [*ahead, *(self.block(n, rank) for n in range(common, number))]
        return Ranges(pairs)

    @property
    def _round_size(self) -> int:
        return self.block_size * self.world_size
