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
class Histogram:
    """A sparse histogram. The dimension is in the keys' top bits."""

    keys: Ints
    counts: Ints

    @classmethod
    def of(cls, values: np.ndarray, within: Ints | None, times: Ints | None = None) -> "Histogram":
        """Counts [count, width] values by bin or, given `within`, by exact value inside those bins.

        Each value counts once, or so many `times`, which has the same shape.
        """
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32).astype(np.int64)
        keys = np.where(bits & _SIGN, bits ^ _ALL, bits | _SIGN) | np.arange(bits.shape[1]) << 32
        wanted = np.full(keys.shape, within is None)
        for bins in () if within is None else within:
            wanted |= keys >> 16 == bins[: keys.shape[1]]  # Others of its group may be wider.
        keys = keys >> 16 if within is None else keys
        if times is None:
            return cls(*np.unique(keys[wanted], return_counts=True))
        wanted &= times > 0
        return cls._summed(keys[wanted], times[wanted])

    @classmethod
    def _summed(cls, keys: Ints, times: Ints) -> "Histogram":
        keys, place = np.unique(keys, return_inverse=True)
        counts = np.zeros(len(keys), np.int64)
        np.add.at(counts, place, times)
        return cls(keys, counts)

    def __add__(self, other: "Histogram") -> "Histogram":
        return self._summed(np.append(self.keys, other.keys), np.append(self.counts, other.counts))

    def before(self, keys: Ints) -> Ints:
        """Counts the values below each of `keys`."""
        below: Ints = np.append(0, np.cumsum(self.counts))[np.searchsorted(self.keys, keys)]
        return below

    def find(self, ranks: Ints) -> tuple[Ints, Ints]:
        """Returns the key at each rank, and the rank among the values of that key."""
        starts = np.append(0, np.cumsum(self.counts))
        at = np.searchsorted(starts, ranks, "right") - 1
        return np.append(self.keys, 0)[at], ranks - starts[at]  # Past the end, the key is 0.


class QuantileSearch:
    """The state between the two passes: the `bins` that hold the wanted ranks."""

    def __init__(self, coarse: Histogram, width: int, levels: Mapping[str, float] = LEVELS) -> None:
        firsts = coarse.before(np.arange(width + 1) << 16)
        self._names, self._has_data = list(levels), np.diff(firsts) > 0
        last = np.maximum(np.diff(firsts) - 1, 0)
        places = np.array(list(levels.values()))[:, None] * last
        below = places.astype(np.int64)
        self._weight = places - below
        ranks = np.vstack([below, np.minimum(below + 1, last)])
        self.bins, self._within = coarse.find(ranks + firsts[:-1])

    def finish(self, fine: Histogram) -> dict[str, Floats]:
        """Returns the quantiles, interpolated as `numpy.quantile` does, and 0 without data."""
        first = self.bins << 16
        keys = fine.find(fine.before(first) + self._within)[0]
        # A user's random transform gives other values in the second pass. The bin is then all
        # that is known, which is within 1% of the quantile.
        keys = keys.clip(first, first | 0xFFFF) & _ALL
        bits = np.where(keys & _SIGN, keys ^ _SIGN, keys ^ _ALL).astype(np.uint32)
        values = np.where(self._has_data, bits.view(np.float32), 0)
        low, high = np.split(values.astype(np.float64), 2)
        return dict(zip(self._names, low + (high - low) * self._weight, strict=True))
