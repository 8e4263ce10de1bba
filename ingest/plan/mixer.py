"""Which dataset, and which of its draws, each position of the stream holds.

The stream is made of *groups*: grids of `lanes` columns and `depth` rows, delivered row by row. A
lane holds `depth` consecutive draws of one dataset. Those are a run, whose frames share a GOP, so
they fall in different rows and so in different batches. Lanes are dealt to datasets by weight.

With datasets a and b at weights 3 and 1, four lanes and a depth of 2, the first group is:

    lane:     a    a    a    b
    row 0:    a0   a2   a4   b0        positions 0 to 3
    row 1:    a1   a3   a5   b1        positions 4 to 7

Each row is then shuffled, in a way that keeps each dataset spread evenly along it. So one block
decodes the run a0 a1 once, and yet every batch has the same mix and no two frames of one run.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Ints
from ingest.hashing import hash64
from ingest.plan.ranges import Ranges


@dataclass(frozen=True)
class MixSpec:
    """All that decides the mix. Tuples have an entry per dataset."""

    frames: tuple[int, ...]
    weights: tuple[int, ...]  # With `passes`, only whether each is 0 counts.
    passes: int | None
    shuffle: bool
    seed: int
    lanes: int
    depth: int


class Mixer:
    def __init__(self, spec: MixSpec, spent: dict[int, Ranges] | None = None) -> None:
        """`spent` has the draws, by dataset, that an earlier mix delivered; they are left out."""
        self.spec = spec
        self._spent = {d: draws for d, draws in (spent or {}).items() if len(draws)}
        self._frames = np.array(spec.frames)
        self.group_size = spec.lanes * spec.depth
        self.total: int | None = None
        weights = list(spec.weights)
        # In a finite stream, a dataset's last draws may be too few to fill a lane. They form a
        # tail after all the lanes. Without shuffling, the whole stream is such a tail. Each entry
        # is a dataset, its first draw there, and a count.
        tail = []
        if spec.passes is not None:
            left = [self._left(d, spec.passes) for d in range(len(weights))]
            self.total = sum(left)
            weights = [count // spec.depth if spec.shuffle else 0 for count in left]
            for pass_number in range(1 if spec.shuffle else spec.passes):
                for d, count in enumerate(left):
                    start = weights[d] * spec.depth if spec.shuffle else self._left(d, pass_number)
                    tail.append(
                        (
                            d,
                            start,
                            (count if spec.shuffle else self._left(d, pass_number + 1)) - start,
                        )
                    )
        self._tail = np.array(tail, np.int64).reshape(-1, 3)
        self._tail_starts = np.append(0, np.cumsum(self._tail[:, 2]))
        self._weight_below = [0, *itertools.accumulate(weights)]
        self._dealt = None if self.total is None else sum(weights) * spec.depth

    def draws(self, positions: Ints) -> tuple[Ints, Ints]:
        """The dataset and the draw at each position. `positions` must be ascending."""
        group, within = np.divmod(positions, self.group_size)
        numbers, firsts = np.unique(group, return_index=True)
        found = [
            self._group(int(number))[:, wanted]
            for number, wanted in zip(numbers, np.split(within, firsts[1:]), strict=False)
        ]
        dataset, draw = np.concatenate([np.empty((2, 0), np.int64), *found], axis=1)
        return dataset, draw

    def spent_after(self, positions: Ranges) -> dict[int, Ranges]:
        """The draws that are spent once `positions` have been delivered, earlier mixes included."""
        found = {d: [draws] for d, draws in self._spent.items()}
        rest = []
        for start, stop in positions.pairs.tolist():
            low = min(start + -start % self.group_size, stop)
            high = max(stop - stop % self.group_size, low)
            rest += [np.arange(start, low), np.arange(high, stop)]
            for d, first, count in self._stretches(low, high):
                ends = self._skip_spent(d, np.array([first, first + count - 1]))
                found.setdefault(d, []).append(Ranges(ends + np.arange(2)))
        dataset, draw = self.draws(np.concatenate([np.empty(0, np.int64), *rest]))
        for d in np.unique(dataset).tolist():
            found.setdefault(d, []).append(Ranges.of(draw[dataset == d]))
        return {d: Ranges.union(sets) for d, sets in found.items()}

    def _left(self, dataset: int, passes: int) -> int:
        draws = passes * self.spec.frames[dataset] if self.spec.weights[dataset] else 0
        return draws - (len(self._spent[dataset].within(0, draws)) if dataset in self._spent else 0)

    def _skip_spent(self, dataset: int, nth: Ints) -> Ints:
        return self._spent[dataset].nth_outside(nth) if dataset in self._spent else nth

    def _deal(self, low: int, high: int, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Shares lanes start..stop-1 among datasets low..high-1, by halving the datasets.

        Exact integer arithmetic keeps every share within a few lanes of its weight, for ever.
        """
        if start == stop:
            return
        if high - low == 1:
            yield low, start, stop - start
            return
        middle = (low + high) // 2
        part = self._weight_below[middle] - self._weight_below[low]
        whole = self._weight_below[high] - self._weight_below[low]
        a, b = ((lane * part + whole // 2) // whole for lane in (start, stop))
        yield from self._deal(low, middle, a, b)
        yield from self._deal(middle, high, start - a, stop - b)

    def _stretches(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """(dataset, first, count) of the unspent draws that lie between two group boundaries."""
        depth, dealt = self.spec.depth, stop if self._dealt is None else self._dealt
        lanes = min(start, dealt) // depth, min(stop, dealt) // depth
        for dataset, first, count in self._deal(0, len(self._frames), *lanes):
            yield dataset, first * depth, count * depth
        cut = np.clip(self._tail_starts, start - dealt, stop - dealt)
        for i in np.flatnonzero(np.diff(cut)):
            dataset, first, _ = self._tail[i].tolist()
            yield dataset, first + int(cut[i] - self._tail_starts[i]), int(cut[i + 1] - cut[i])

    def _group(self, number: int) -> Ints:
        """[2, samples]: datasets and draws, in the order of delivery."""
        start = number * self.group_size
        stretches = list(self._stretches(start, start + self.group_size))
        dataset = np.repeat([d for d, _, _ in stretches], [n for _, _, n in stretches])
        draw = np.concatenate([self._skip_spent(d, np.arange(a, a + n)) for d, a, n in stretches])
        if self.total is not None and not self.spec.shuffle:
            return np.stack([dataset, draw])

        in_group = np.arange(len(draw))
        grid_row = in_group % self.spec.depth
        noise = hash64(self.spec.seed, number, in_group) if self.spec.shuffle else in_group
        # Spread each dataset evenly along each row, so that every batch has its share of each.
        cell = grid_row * len(self._frames) + dataset
        order = np.lexsort((noise, cell))
        _, firsts, counts = np.unique(cell[order], return_index=True, return_counts=True)
        rank = in_group - np.repeat(firsts, counts)
        jitter = (hash64(noise) >> np.uint64(11)) / 2.0**53 if self.spec.shuffle else 0.5
        order = order[
            np.argsort(grid_row[order] + (rank + jitter) / np.repeat(counts, counts), kind="stable")
        ]
        dataset, draw = dataset[order], draw[order]
        # Where a pass ends inside the group, its last frames come before the next pass's first.
        by_pass = np.lexsort((draw // self._frames[dataset], dataset))
        draw[np.argsort(dataset, kind="stable")] = draw[by_pass]
        return np.stack([dataset, draw])
