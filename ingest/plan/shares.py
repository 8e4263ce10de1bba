"""Cuts the plan into blocks, for one stream or for ranks that each run their own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ingest.plan.ranges import Ints, Ranges
from ingest.plan.state import Pairs, as_pairs

# How far one rank is: its rounds that are complete, and its places beyond those.
Progress = tuple[int, Pairs]


@dataclass(frozen=True)
class Blocks:
    """The stretches of places that are still to do. Each *round* has one for each rank."""

    size: int
    total: int | None
    done: Ranges
    batch_size: int = 1
    rank: int = 0
    world_size: int = 1

    def __iter__(self) -> Iterator[tuple[int, int]]:
        number = self.first_round
        while self.has_round(number):
            if not self.done.covers(*(share := self.share(number, self.rank))):
                yield share
            number += 1

    @property
    def first_round(self) -> int:
        return self.done.prefix // (self.size * self.world_size)

    def round_start(self, number: int) -> int:
        start = number * self.size * self.world_size
        return start if self.total is None else min(start, self.total)

    def has_round(self, number: int) -> bool:
        return self.total is None or self.round_start(number) < self.total

    def share(self, number: int, rank: int) -> tuple[int, int]:
        """A short last round is divided by whole batches, so that ranks differ by one at most."""
        start, stop = self.round_start(number), self.round_start(number + 1)
        unit = self.batch_size if stop - start < self.size * self.world_size else 1
        each, spare = divmod(-(-(stop - start) // unit), self.world_size)
        low, high = (start + (each * r + min(r, spare)) * unit for r in (rank, rank + 1))
        return min(low, stop), min(high, stop)

    def advanced(self, progress: Progress, places: Ints) -> Progress:
        """This rank's progress once it has also delivered `places`."""
        number, ahead = progress[0], Ranges(progress[1]) | Ranges.of(places)
        while self.has_round(number):
            start, stop = self.share(number, self.rank)
            if not (ahead | self.done.within(start, stop)).covers(start, stop):
                break
            number += 1
        return number, as_pairs(Ranges(np.maximum(ahead.pairs, self.round_start(number))))

    def delivered(self, progress: Mapping[int, Progress]) -> Ranges:
        """The places that these ranks have delivered."""
        common = self.first_round
        if len(progress) == self.world_size:
            common = min(number for number, _ in progress.values())
        pairs = [(0, self.round_start(common))]
        for rank, (number, ahead) in progress.items():
            pairs += [*ahead, *(self.share(n, rank) for n in range(common, number))]
        return Ranges(pairs)
