"""A set of integers, stored as ranges."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ingest.arrays import Ints

Pairs = list[tuple[int, int]]  # `Ranges` in the form that JSON holds.
_LARGEST = 2**63 - 1


class Ranges:
    """An immutable set. Its `pairs` are [start, stop), sorted, and neither overlap nor touch."""

    def __init__(self, pairs: ArrayLike = ()) -> None:
        given = np.array(pairs, np.int64).reshape(-1, 2)
        given = given[given[:, 1] > given[:, 0]]
        starts, stops = np.sort(given[:, 0]), np.sort(given[:, 1])
        opens = np.ones(len(given), bool)
        opens[1:] = starts[1:] > stops[:-1]
        self.pairs: Ints = np.stack([starts[opens], stops[np.roll(opens, -1)]], axis=1)

    @classmethod
    def of(cls, values: ArrayLike) -> "Ranges":
        """Returns the set of these values."""
        return cls(np.asarray(values, np.int64).reshape(-1, 1) + np.arange(2))

    @classmethod
    def union(cls, sets: Iterable["Ranges"]) -> "Ranges":
        return cls(np.concatenate([np.empty((0, 2), np.int64), *(s.pairs for s in sets)]))

    def __or__(self, other: "Ranges") -> "Ranges":
        return Ranges.union([self, other])

    def __and__(self, other: "Ranges") -> "Ranges":
        return self - other._complement() if self and other else Ranges()

    def __sub__(self, other: "Ranges") -> "Ranges":
        return (self._complement() | other)._complement() if self and other else self

    def __xor__(self, other: "Ranges") -> "Ranges":
        return Ranges(np.setxor1d(self.pairs.ravel(), other.pairs.ravel(), assume_unique=True))

    def __bool__(self) -> bool:
        return len(self.pairs) > 0

    def __len__(self) -> int:
        return int(np.diff(self.pairs).sum())

    @property
    def prefix(self) -> int:
        """The smallest number from 0 up that is not in the set."""
        return int(self.pairs[0, 1]) if len(self.pairs) and self.pairs[0, 0] == 0 else 0

    @property
    def end(self) -> int:
        """One more than the largest member, or 0 if the set is empty."""
        return int(self.pairs[-1, 1]) if len(self.pairs) else 0

    def contains(self, values: Ints) -> NDArray[np.bool_]:
        inside: NDArray[np.bool_] = np.searchsorted(self.pairs.ravel(), values, "right") % 2 == 1
        return inside

    def within(self, start: int, stop: int) -> "Ranges":
        """Returns the members that lie in [start, stop)."""
        low, high = np.searchsorted(self.pairs.ravel(), [start, stop]) // 2
        return Ranges(np.clip(self.pairs[low : high + 1], start, stop))

    def covers(self, start: int, stop: int) -> bool:
        """Tells whether all of [start, stop) is in the set."""
        return len(self.within(start, stop)) == stop - start

    def count_below(self, values: Ints) -> Ints:
        """Counts the members below each value."""
        before = np.append(0, np.cumsum(np.diff(self.pairs)))
        begun = np.searchsorted(self.pairs[:, 0], values)
        count: Ints = before[begun] - np.maximum(np.append(0, self.pairs[:, 1])[begun] - values, 0)
        return count

    def nth_outside(self, n: Ints) -> Ints:
        """Returns the n-th numbers from 0 up that are not in the set."""
        skipped = np.append(0, np.cumsum(np.diff(self.pairs)))
        return n + skipped[np.searchsorted(self.pairs[:, 0] - skipped[:-1], n, "right")]

    def by_rank(self, ranks: "Ranges") -> "Ranges":
        """Returns the members whose rank, counting from 0, is in `ranks`."""
        ends = ranks.within(0, len(self)).pairs - np.arange(2)
        return self & Ranges(self._nth(ends) + np.arange(2))

    def chunks(self, size: int = 1 << 16) -> Iterator[Ints]:
        """Yields the members in order, so many at a time."""
        before = np.append(0, np.cumsum(np.diff(self.pairs)))
        for start in range(0, before[-1], size):
            yield self._nth(np.arange(start, min(start + size, before[-1])), before)

    def _nth(self, n: Ints, before: Ints | None = None) -> Ints:
        """Returns the n-th members. `before` counts the members before each pair."""
        before = np.append(0, np.cumsum(np.diff(self.pairs))) if before is None else before
        pair = np.searchsorted(before, n, "right") - 1
        return self.pairs[pair, 0] + n - before[pair]

    def _complement(self) -> "Ranges":
        return Ranges(np.concatenate([[0], self.pairs.ravel(), [_LARGEST]]))


def as_pairs(ranges: Ranges) -> Pairs:
    return [(start, stop) for start, stop in ranges.pairs.tolist()]
