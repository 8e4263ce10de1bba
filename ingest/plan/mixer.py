"""Maps each position of the stream to a dataset, and to one of that dataset's draws.

The stream is made of *grids* of `lanes` columns and `depth` rows, delivered row by row. A lane
holds `depth` consecutive draws of one dataset, which are a GOP run. So the frames of one GOP fall
in different rows, and so in different batches. Lanes are dealt to datasets by weight.

With datasets a and b at weights 3 and 1, four lanes and a depth of 2, the first grid is:

    lane:     a    a    a    b
    row 0:    a0   a2   a4   b0        positions 0 to 3
    row 1:    a1   a3   a5   b1        positions 4 to 7

The lanes are then shuffled, in a way that keeps each dataset spread evenly along the rows. So one
block decodes the run a0 a1 once, and yet every batch has the same mix and no two frames of one run.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Ints
from ingest.hashing import hash64
from ingest.plan.lanes import LaneDealer, in_order_of_passes, spread
from ingest.plan.ranges import Ranges


@dataclass(frozen=True)
class MixSpec:
    """All that determines the mixing. Each tuple has one entry per dataset."""

    frames: tuple[int, ...]
    weights: tuple[int, ...]  # With `passes`, only whether each is 0 counts.
    passes: int | None
    shuffle: bool
    seed: int
    lanes: int
    depth: int
    changes: int = 0  # How often datasets have selected other frames, which renumbers their draws.
    # For several, see `ShardedMixer`. None if the run began with a data state of version 1 or 2.
    shards: int | None = None
    columns: int = 0  # Of a global batch, if there are several shards. `lanes` is a multiple.


class Mixer:
    """Maps the positions of one phase to datasets and draws."""

    def __init__(self, spec: MixSpec, consumed: dict[int, Ranges] | None = None) -> None:
        """Skips the `consumed` draws, which are by dataset, and which earlier phases delivered."""
        self.spec = spec
        self._consumed = {d: draws for d, draws in (consumed or {}).items() if len(draws)}
        self._frames = np.array(spec.frames)
        self.grid_size = spec.lanes * spec.depth
        self.total: int | None = None  # The number of positions, unless the stream is endless.
        weights = list(spec.weights)
        # In a finite stream, a dataset's last draws may be too few to fill a lane. They form a
        # tail after all the lanes. Without shuffling, the whole stream is such a tail.
        tail = []  # Of (dataset, first draw, end of its draws).
        if spec.passes is not None:
            remaining = [self._remaining(d, spec.passes) for d in range(len(weights))]
            self.total = sum(remaining)
            weights = [count // spec.depth if spec.shuffle else 0 for count in remaining]
            if spec.shuffle:
                tail = [(d, weights[d] * spec.depth, count) for d, count in enumerate(remaining)]
            else:
                tail = [
                    (d, self._remaining(d, passes), self._remaining(d, passes + 1))
                    for passes in range(spec.passes)
                    for d in range(len(weights))
                ]
        self._tail = np.array(tail, np.int64).reshape(-1, 3)
        self._tail_starts = np.append(0, np.cumsum(self._tail[:, 2] - self._tail[:, 1]))
        self._dealer = LaneDealer(weights)
        self._in_lanes = None if self.total is None else sum(weights) * spec.depth

    def draws(self, positions: Ints) -> tuple[Ints, Ints]:
        """Returns the dataset and the draw at each position. `positions` must be ascending."""
        grid, within = np.divmod(positions, self.grid_size)
        numbers, firsts = np.unique(grid, return_index=True)
        found = [
            self._grid(int(number))[:, wanted]
            for number, wanted in zip(numbers, np.split(within, firsts[1:]), strict=False)
        ]
        dataset, draw = np.concatenate([np.empty((2, 0), np.int64), *found], axis=1)
        return dataset, draw

    def consumed_after(self, positions: Ranges) -> dict[int, Ranges]:
        """Returns each dataset's draws at these positions, with those of earlier phases."""
        found = {d: [draws] for d, draws in self._consumed.items()}
        rest = []
        for start, stop in positions.pairs.tolist():
            low = min(start + -start % self.grid_size, stop)
            high = max(stop - stop % self.grid_size, low)
            rest += [np.arange(start, low), np.arange(high, stop)]
            for d, first, count in self._draw_ranges(low, high):
                ends = self._skip_consumed(d, np.array([first, first + count - 1]))
                found.setdefault(d, []).append(Ranges(ends + np.arange(2)))
        dataset, draw = self.draws(np.concatenate([np.empty(0, np.int64), *rest]))
        for d in np.unique(dataset).tolist():
            found.setdefault(d, []).append(Ranges.of(draw[dataset == d]))
        return {d: Ranges.union(sets) for d, sets in found.items()}

    def _remaining(self, dataset: int, passes: int) -> int:
        """Counts the draws in a dataset's first `passes` passes that are not yet consumed."""
        draws = passes * self.spec.frames[dataset] if self.spec.weights[dataset] else 0
        consumed = self._consumed.get(dataset)
        return draws - len(consumed.within(0, draws)) if consumed else draws

    def _skip_consumed(self, dataset: int, nth: Ints) -> Ints:
        """Returns a dataset's n-th draws among those that are not yet consumed."""
        return self._consumed[dataset].nth_outside(nth) if dataset in self._consumed else nth

    def _draw_ranges(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yields (dataset, first, count) of the unconsumed draws between two grid boundaries."""
        depth, in_lanes = self.spec.depth, stop if self._in_lanes is None else self._in_lanes
        lanes = min(start, in_lanes) // depth, min(stop, in_lanes) // depth
        for dataset, first, count in self._dealer.deal(*lanes):
            yield dataset, first * depth, count * depth
        cut = np.clip(self._tail_starts, start - in_lanes, stop - in_lanes)
        for i in np.flatnonzero(np.diff(cut)):
            dataset, first, _ = self._tail[i].tolist()
            yield dataset, first + int(cut[i] - self._tail_starts[i]), int(cut[i + 1] - cut[i])

    def _grid(self, number: int) -> Ints:
        """Returns a grid's datasets and draws as [2, samples], in the order of delivery."""
        start = number * self.grid_size
        ranges = list(self._draw_ranges(start, start + self.grid_size))
        dataset = np.repeat([d for d, _, _ in ranges], [n for _, _, n in ranges])
        draw = np.concatenate([self._skip_consumed(d, np.arange(a, a + n)) for d, a, n in ranges])
        if self.total is not None and not self.spec.shuffle:
            return np.stack([dataset, draw])

        order = (self._by_lane if self.spec.shards else self._by_row)(number, dataset)
        dataset, draw = dataset[order], draw[order]
        if self.spec.depth > 1 or not self.spec.shards:  # One row of lanes is in order already.
            draw = in_order_of_passes(dataset, draw, self._frames[dataset])
        return np.stack([dataset, draw])

    def _by_lane(self, number: int, dataset: Ints) -> Ints:
        """Orders a grid's draws so that a lane has the same column in every row."""
        spec, lanes = self.spec, np.argsort(dataset[:: self.spec.depth], kind="stable")
        noise = hash64(spec.seed, number, lanes) if spec.shuffle else None
        lanes = lanes[np.argsort(spread(dataset[lanes * spec.depth], noise), kind="stable")]
        order: Ints = (lanes * spec.depth + np.arange(spec.depth)[:, None]).ravel()
        return order[order < len(dataset)]

    def _by_row(self, number: int, dataset: Ints) -> Ints:
        """Orders a grid's draws as data states of version 1 and 2 need: each row on its own."""
        in_grid = np.arange(len(dataset))
        grid_row = in_grid % self.spec.depth
        noise = hash64(self.spec.seed, number, in_grid) if self.spec.shuffle else in_grid
        cell = grid_row * len(self._frames) + dataset
        order = np.lexsort((noise, cell))
        _, firsts, counts = np.unique(cell[order], return_index=True, return_counts=True)
        nth_in_cell = in_grid - np.repeat(firsts, counts)
        jitter = (hash64(noise) >> np.uint64(11)) / 2.0**53 if self.spec.shuffle else 0.5
        place = grid_row[order] + (nth_in_cell + jitter) / np.repeat(counts, counts)
        return order[np.argsort(place, kind="stable")]
