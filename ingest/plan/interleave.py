"""Says which shard has each draw of a dataset.

The shards take turns, and each gets one lane's worth of draws. With 3 shards and a depth of 2:

    draw          0  1   2  3   4  5   6  7   8  9
    shard         0  0   2  2   1  1   0  0   2  2
    local draw    0  1   0  1   0  1   2  3   2  3

So any long range of draws, such as a pass, has nearly equally many of each shard. To *group* such a
range is to number its draws shard by shard: first all of shard 0, then those of shard 1, and so on.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ingest.arrays import Ints
from ingest.hashing import text_key
from ingest.plan.ranges import Ranges


def golden_stride(size: int) -> int:
    """Returns a step that visits all of 0..size-1, and spreads any few visits evenly."""
    golden = size * (math.sqrt(5) - 1) / 2
    steps = sorted(range(max(1, int(golden) - 8), int(golden) + 9), key=lambda s: abs(s - golden))
    return next((step for step in steps if math.gcd(step, size) == 1), 1)


@functools.lru_cache(maxsize=4)
def _turns(shards: int) -> tuple[Ints, Ints, Ints]:
    """Returns the shard of each turn of two cycles, and each shard's first turn.

    The third array counts, for [t, s], the turns before t that go to a shard below s.
    """
    shard = np.arange(2 * shards) * golden_stride(shards) % shards
    below = np.zeros((2 * shards + 1, shards + 1), np.int64)
    below[1:] = np.cumsum(shard[:, None] < np.arange(shards + 1), axis=0)
    return shard, np.argsort(shard[:shards]), below


def first_turn(name: str, shards: int) -> int:
    """Returns the turn of a cohort's draw 0. It varies, so that no shard gets all the odd lanes."""
    return int(text_key(name)) % shards


@dataclass(frozen=True)
class Interleave:
    """The turns of one cohort, or with an array for `first`, of another cohort for each draw."""

    shards: int
    depth: int
    first: Ints | int

    def shard_of(self, draw: Ints) -> Ints:
        shard: Ints = _turns(self.shards)[0][(draw // self.depth + self.first) % self.shards]
        return shard

    def local(self, draw: ArrayLike, shard: ArrayLike) -> Ints:
        """Counts the shard's draws before `draw`. For one of its own, that is the local draw."""
        cycle, rest = np.divmod(draw, self.shards * self.depth)
        count: Ints = cycle * self.depth + np.clip(rest - self._start(shard), 0, self.depth)
        return count

    def draw(self, local: Ints, shard: ArrayLike) -> Ints:
        """Returns the draws that have these local numbers in the shard."""
        cycle, within = np.divmod(local, self.depth)
        draw: Ints = cycle * self.shards * self.depth + self._start(shard) + within
        return draw

    def group_start(self, start: ArrayLike, stop: ArrayLike, shard: ArrayLike) -> Ints:
        """Counts the draws in start..stop-1 of the shards below `shard`."""
        return self._below(stop, shard) - self._below(start, shard)

    def grouped(self, draw: Ints, start: int, stop: int) -> Ints:
        """Returns each draw's number when the draws start..stop-1 are grouped."""
        shard = self.shard_of(draw)
        nth = self.local(draw, shard) - self.local(start, shard)
        return self.group_start(start, stop, shard) + nth

    def grouped_set(self, draws: Ranges, start: int, stop: int) -> Ranges:
        """Does what `grouped` does, for those of a set of draws that lie in the range."""
        shard, pairs = np.arange(self.shards)[:, None, None], draws.within(start, stop).pairs
        nth = self.local(pairs, shard) - self.local(start, shard)
        return Ranges(self.group_start(start, stop, shard) + nth)

    def ungrouped(self, number: Ints, start: int, stop: int) -> Ints:
        """The inverse of `grouped`."""
        starts = self.group_start(start, stop, np.arange(self.shards))
        shard = np.searchsorted(starts, number, "right") - 1
        return self.draw(self.local(start, shard) + number - starts[shard], shard)

    def _start(self, shard: ArrayLike) -> Ints:
        """Returns the shard's first draw."""
        turn: Ints = _turns(self.shards)[1][np.asarray(shard)]
        return (turn - self.first) % self.shards * self.depth

    def _below(self, draw: ArrayLike, shard: ArrayLike) -> Ints:
        """Counts the draws before `draw` of all the shards below `shard`."""
        (shard_in, _, below), shard = _turns(self.shards), np.asarray(shard)
        lanes, rest = np.divmod(draw, self.depth)
        cycle, turn = lanes // self.shards, lanes % self.shards + self.first
        whole = cycle * shard + below[turn, shard] - below[self.first, shard]
        count: Ints = whole * self.depth + rest * (shard_in[turn] < shard)
        return count
