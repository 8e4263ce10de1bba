"""Deals lanes to datasets by weight, and arranges them in a grid's rows."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ingest.arrays import Floats, Ints
from ingest.hashing import Keys, hash64


class LaneDealer:
    """Deals an endless sequence of lanes to datasets, by recursively halving the datasets.

    Exact integer arithmetic keeps each dataset within a few lanes of its share, however long the
    sequence is.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._weight_below = [0, *itertools.accumulate(weights)]

    def deal(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yields (dataset, its first lane, count) for the lanes start..stop-1."""
        return self._deal(0, len(self._weight_below) - 1, start, stop)

    def _deal(self, low: int, high: int, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        if start == stop:
            return
        if high - low == 1:
            yield low, start, stop - start
            return
        middle = (low + high) // 2
        part = self._weight_below[middle] - self._weight_below[low]
        whole = self._weight_below[high] - self._weight_below[low]
        bias = self._bias(low, high, part, whole)
        a = min(max((start * part + bias) // whole, 0), start)
        b = min(max((stop * part + bias) // whole, 0), stop)
        yield from self._deal(low, middle, a, b)
        yield from self._deal(middle, high, start - a, stop - b)

    def _bias(self, low: int, high: int, part: int, whole: int) -> int:
        """Returns what is added to the first half's share before it is rounded down, × `whole`."""
        return whole // 2


class ShardLaneDealer(LaneDealer):
    """Deals one shard's lanes. The shards round differently, so that their errors cancel.

    `ahead` says by how much each dataset is ahead in this shard, in units of 1/`unit` lanes. It
    gets that much less, so that the shards do not drift apart over many phases.
    """

    def __init__(
        self, weights: Sequence[int], ahead: Sequence[int], unit: int, shard: int, shards: int
    ) -> None:
        super().__init__(weights)
        self._ahead_below = [0, *itertools.accumulate(ahead)]
        self._unit, self._shards = unit, shards
        steps = np.array([step for step in range(shards) if math.gcd(step, shards) == 1])
        split = np.arange(len(weights))
        step, first = ((hash64(split, salt) >> np.uint64(32)).astype(np.int64) for salt in (0, 1))
        # For each split of the datasets, the shards take all of 0..shards-1.
        self._rounding: list[int] = ((shard * steps[step % len(steps)] + first) % shards).tolist()

    def _bias(self, low: int, high: int, part: int, whole: int) -> int:
        middle, below = (low + high) // 2, self._ahead_below
        owed = (below[high] - below[low]) * part - (below[middle] - below[low]) * whole
        return owed // self._unit + (2 * self._rounding[middle] + 1) * whole // (2 * self._shards)


def spread(group: Ints, noise: Keys | None) -> Floats:
    """Returns sort keys that spread each group's items evenly among all. `group` is ascending.

    A group's items keep their order. So consecutive lanes of a dataset, which may share a GOP run,
    mostly go to the same rank.
    """
    _, firsts, counts = np.unique(group, return_index=True, return_counts=True)
    nth = np.arange(len(group)) - np.repeat(firsts, counts)
    jitter = 0.5 if noise is None else (noise >> np.uint64(11)) / 2.0**53
    places: Floats = (nth + jitter) / np.repeat(counts, counts)
    return places


def in_order_of_passes(group: Ints, draw: Ints, pass_size: Ints) -> Ints:
    """Reorders each group's draws, so that a pass's last come before the next pass's first."""
    ordered = np.empty_like(draw)
    ordered[np.argsort(group, kind="stable")] = draw[np.lexsort((draw // pass_size, group))]
    return ordered
