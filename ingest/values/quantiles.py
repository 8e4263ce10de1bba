"""Exact quantiles of float32 values that no one machine holds, in two counting passes.

A float's bits, suitably flipped, sort as the float does. The first pass counts their high halves,
which finds the bin of each wanted rank; the second counts the low halves inside those bins.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Floats, Ints

_SIGN, _ALL = 1 << 31, (1 << 32) - 1
LEVELS = {"q01": 0.01, "q99": 0.99}


@dataclass(frozen=True)
class Counts:
    """A sparse histogram. The dimension is in the keys' top bits."""

    keys: Ints
    counts: Ints

    @classmethod
    def of(cls, values: np.ndarray, within: Ints | None, times: Ints | None = None) -> "Counts":
        """Of [count, width] values: their bins, or the exact values that lie `within` some bins.

        Each row counts once, or so many `times`.
        """
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32).astype(np.int64)
        keys = np.where(bits & _SIGN, bits ^ _ALL, bits | _SIGN) | np.arange(bits.shape[1]) << 32
        wanted = np.full(keys.shape, within is None)
        for bins in () if within is None else within:
            wanted |= keys >> 16 == bins
        keys = (keys >> 16).ravel() if within is None else keys[wanted]
        if times is None:
            return cls(*np.unique(keys, return_counts=True))
        keys, place = np.unique(keys, return_inverse=True)
        each = np.broadcast_to(times[:, None], wanted.shape)[wanted]
        return cls(keys, np.bincount(place, each, len(keys)).astype(np.int64))

    def __add__(self, other: "Counts") -> "Counts":
        keys, place = np.unique(np.append(self.keys, other.keys), return_inverse=True)
        counts = np.zeros(len(keys), np.int64)
        np.add.at(counts, place, np.append(self.counts, other.counts))
        return Counts(keys, counts)

    def find(self, ranks: Ints) -> tuple[Ints, Ints]:
        """The key at each rank, and the rank among the values of that key."""
        ends = np.cumsum(self.counts)
        at = np.searchsorted(ends, ranks, "right")
        return self.keys[at], ranks - (ends - self.counts)[at]


class Search:
    """Between the passes. Interpolates as `numpy.quantile` does."""

    def __init__(
        self, coarse: Counts, count: int, width: int, levels: Mapping[str, float] = LEVELS
    ) -> None:
        self._names = list(levels)
        places = np.array(list(levels.values())) * (count - 1)
        below = places.astype(np.int64)
        self._weight = (places - below)[:, None]
        ranks = np.append(below, np.minimum(below + 1, count - 1))
        self.bins, self._within = coarse.find(ranks[:, None] + count * np.arange(width))

    def finish(self, fine: Counts) -> dict[str, Floats]:
        before = np.append(0, np.cumsum(fine.counts))[np.searchsorted(fine.keys, self.bins << 16)]
        keys = fine.find(before + self._within)[0] & _ALL
        bits = np.where(keys & _SIGN, keys ^ _SIGN, keys ^ _ALL).astype(np.uint32)
        low, high = np.split(bits.view(np.float32).astype(np.float64), 2)
        return dict(zip(self._names, low + (high - low) * self._weight, strict=True))
