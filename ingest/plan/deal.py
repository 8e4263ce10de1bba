"""Gives each rank some columns of every global batch, in place of consecutive positions.

`RankShard` hands out ranges of numbers. With a `Deal` those are *dealt positions*, which count
through one rank's block and then the next rank's. With a global batch of 4, and blocks of 4:

    position          0 1 2 3    4 5 6 7        two steps
    rank              0 0 1 1    0 0 1 1
    dealt position    0 1 4 5    2 3 6 7

So a block is still one range, and so is the progress of ranks that keep in step. A sample's own
position, and all that is drawn from it, does not depend on the ranks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Ints
from ingest.plan.ranges import Ranges

Columns = tuple[tuple[tuple[int, int], ...], ...]  # For each rank, its ranges of columns.


@dataclass(frozen=True)
class Deal:
    """Which columns each rank has. All have equally many."""

    block_size: int
    columns: Columns


class Numbering:
    """Converts between a phase's positions and its dealt positions. Without a deal they are equal.

    A finite plan's last, incomplete step is divided evenly, as its last round of blocks is.
    """

    def __init__(self, deal: Deal | None, total: int | None) -> None:
        self._deal, self._total = deal, 2**62 if total is None else total
        if deal is None:
            return
        self._columns = np.array([_expand(ranges) for ranges in deal.columns])
        self._ranks, self._width = self._columns.shape
        self._column_owner = np.argsort(self._columns.ravel())
        self._steps, rest = divmod(self._total, self._columns.size)
        self._last_step = self._divide(rest)
        counts = np.diff(self._last_step).tolist()
        picked = [
            own[np.arange(count) * self._width // max(count, 1)]
            for own, count in zip(self._columns, counts, strict=True)
        ]
        self._last_owner = np.argsort(np.concatenate(picked))
        self._last_positions = np.argsort(self._last_owner)
        self._rounds, rest = divmod(self._total, deal.block_size * self._ranks)
        self._last_round = self._divide(rest)

    def positions(self, dealt: Ints) -> Ints:
        if self._deal is None:
            return dealt
        size = self._deal.block_size
        number, within = np.divmod(dealt, size * self._ranks)
        rank, nth = np.divmod(within, size)
        if (is_last := number == self._rounds).any():
            rank[is_last] = np.searchsorted(self._last_round, within[is_last], "right") - 1
            nth[is_last] = within[is_last] - self._last_round[rank[is_last]]
        step, nth = np.divmod(number * size + nth, self._width)
        offset = self._columns[rank, nth]
        if (is_last := step == self._steps).any():
            offset[is_last] = self._last_positions[self._last_step[rank[is_last]] + nth[is_last]]
        positions: Ints = step * self._columns.size + offset
        return positions

    def dealt(self, positions: Ints) -> Ints:
        if self._deal is None:
            return positions
        size = self._deal.block_size
        step, offset = np.divmod(positions, self._columns.size)
        rank, nth = np.divmod(self._column_owner[offset], self._width)
        if (is_last := step == self._steps).any():
            owner = self._last_owner[offset[is_last]]
            rank[is_last] = np.searchsorted(self._last_step, owner, "right") - 1
            nth[is_last] = owner - self._last_step[rank[is_last]]
        number, nth = np.divmod(step * self._width + nth, size)
        start = np.where(number == self._rounds, self._last_round[rank], rank * size)
        dealt: Ints = number * size * self._ranks + start + nth
        return dealt

    def position_set(self, dealt: Ranges) -> Ranges:
        return self._convert(dealt, self.positions)

    def dealt_set(self, positions: Ranges) -> Ranges:
        return self._convert(positions, self.dealt)

    def _convert(self, numbers: Ranges, convert: Callable[[Ints], Ints]) -> Ranges:
        if self._deal is None:
            return numbers
        # So many are whole steps and whole rounds, and are the same set in either numbering.
        unit = self._ranks * math.lcm(self._deal.block_size, self._width)
        same = Ranges([0, numbers.prefix // unit * unit])
        return Ranges.union([same, *(Ranges.of(convert(n)) for n in (numbers - same).chunks())])

    def _divide(self, count: int) -> Ints:
        """Returns the bounds of the ranks' even shares of `count`. The first get the spare."""
        ranks = np.arange(self._ranks + 1)
        return count // self._ranks * ranks + np.minimum(ranks, count % self._ranks)


def _expand(ranges: tuple[tuple[int, int], ...]) -> Ints:
    return np.concatenate([np.arange(*pair) for pair in ranges])
