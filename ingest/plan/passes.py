"""Shuffles the GOP runs of each pass, among all of a cohort's or within each shard.

A cohort's frames lie on a *line*, GOP run after GOP run, and an *entry* is a place on that line. A
pass maps its draws to the entries, one each. If the cohort is divided, each shard has the same part
of the line in every pass, give or take a few runs, and its draws are shuffled within that part:

    line      A B C D | E F G H          8 runs, and 2 shards
    pass 0    C   A   D   B              shard 0
                F   H   E   G            shard 1
"""

from typing import NamedTuple

import numpy as np

from ingest.arrays import Ints
from ingest.hashing import Keys, hash64, permute
from ingest.plan.interleave import Interleave


class Part(NamedTuple):
    """For each of some draws, the entries low..high-1 that its shard has in its pass."""

    low: Ints
    high: Ints
    first: Ints  # The shard's first local draw in the pass.
    key: Keys

    @classmethod
    def whole(cls, number: Ints, size: Ints, key: Keys) -> "Part":
        """Returns all of the line, in the passes `number` of an undivided cohort."""
        return cls(np.zeros_like(size), size, number * size, key)

    @classmethod
    def of(cls, turns: Interleave, shard: Ints, number: Ints, size: Ints, key: Keys) -> "Part":
        start, stop = number * size, (number + 1) * size
        low, high = (turns.group_start(start, stop, s) for s in (shard, shard + 1))
        return cls(low, high, turns.local(start, shard), hash64(key, shard))

    def shift(self, run: Ints) -> Ints:
        """Returns the rotation by which a GOP run starts where a lane does, in every pass."""
        return -self.low % run - -self.first % run

    def permute_runs(self, entry: Ints, run: Ints, *, inverse: bool = False) -> Ints:
        """Permutes the whole runs of the part. The few entries before and after them stay."""
        first = -(-self.low // run)
        number, count = entry // run - first, self.high // run - first
        whole = (number >= 0) & (number < count)
        moved = entry // run
        if inverse:  # Whole ranges of entries are asked for, so each run is computed only once.
            _, one, which = np.unique(moved[whole], return_index=True, return_inverse=True)
            rows = np.flatnonzero(whole)[one]
            found = permute(number[rows], count[rows], self.key[rows], inverse=True)[which]
        else:
            found = permute(number[whole], count[whole], self.key[whole])
        moved[whole] = first[whole] + found
        return moved * run + entry % run


def entries(draw: Ints, size: Ints, run: Ints, key: Keys, turns: Interleave | None) -> Ints:
    """Returns each draw's entry. A pass has `size` draws, and `key` is that of the draw's pass."""
    if turns is None:
        part, local = Part.whole(draw // size, size, key), draw
    else:
        shard = turns.shard_of(draw)
        part, local = Part.of(turns, shard, draw // size, size, key), turns.local(draw, shard)
    entry = part.low + (local - part.first + part.shift(run)) % (part.high - part.low)
    return part.permute_runs(entry, run)


def draws(
    entry: Ints, number: int, size: int, run: int, key: Keys, turns: Interleave | None
) -> Ints:
    """The inverse of `entries`, for the pass `number` of one cohort."""
    numbers, sizes, runs = (np.full_like(entry, each) for each in (number, size, run))
    if turns is None:
        part = Part.whole(numbers, sizes, key.repeat(len(entry)))
    else:
        shard = turns.shard_of(turns.ungrouped(entry, number * size, (number + 1) * size))
        part = Part.of(turns, shard, numbers, sizes, key)
    entry = part.permute_runs(entry, runs, inverse=True)
    local = part.first + (entry - part.low - part.shift(runs)) % (part.high - part.low)
    return local if turns is None else turns.draw(local, shard)
