"""The mixer of a run with several shards.

A row of the grid is one global batch, or a few. Each shard has a fixed range of its *columns*, and
deals the lanes there to all datasets by weight, from its own draws. With two shards, datasets a and
b at equal weights, a global batch of 4 and a depth of 2, the first grid is:

    shard:    0    0    1    1
    row 0:    a0   b0   b2   a2        positions 0 to 3
    row 1:    a1   b1   b3   a3        positions 4 to 7

A column on the border between two shards belongs to each in turn. What is left of a finite plan
after its last whole grid is the *tail*: it is sorted by shard, and cut evenly into the columns.
"""

import bisect
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ingest.arrays import Ints
from ingest.hashing import hash64
from ingest.plan.interleave import Interleave, first_turn
from ingest.plan.lanes import LaneDealer, ShardLaneDealer, in_order_of_passes, spread
from ingest.plan.mixer import MixSpec
from ingest.plan.ranges import Ranges

_STRIDE = 1 << 44  # More than a dataset's draws, so that one set can hold those of all datasets.
_CHUNK = 1 << 21  # Positions. A grid is computed again for each chunk that it is in.
_MAX_CORRECTION = 2  # Lanes. A larger lead is kept, since making up for it would distort the mix.


class ShardedMixer:
    """Maps the positions of one phase to datasets and draws, as `Mixer` does."""

    def __init__(self, spec: MixSpec, names: Sequence[str], consumed: dict[int, Ranges]) -> None:
        assert spec.shards
        self.spec, self.grid_size = spec, spec.lanes * spec.depth
        self._shards, self._frames = spec.shards, np.array(spec.frames)
        self._datasets = np.arange(len(names))
        self._first_turn = np.array([first_turn(name, spec.shards) for name in names])
        self._consumed = Ranges.union(Ranges(r.pairs + d * _STRIDE) for d, r in consumed.items())
        self._local: dict[int, tuple[Ranges, Ints]] = {}
        self._dealers: dict[int, LaneDealer] = {}
        self.total: int | None = None
        if spec.passes is not None:
            self._ends = spec.passes * self._frames * (np.array(spec.weights) > 0)
            self.total = int((self._ends - self._count(self._consumed, self._ends)).sum())

    def draws(self, positions: Ints) -> tuple[Ints, Ints]:
        """Returns the dataset and the draw at each position."""
        spec, found = self.spec, np.empty((2, len(positions)), np.int64)
        in_tail = positions >= self._tail_start
        if in_tail.any():
            found[:, in_tail] = self._tail(positions[in_tail] - self._tail_start)
        rows = np.flatnonzero(~in_tail)
        grid, within = np.divmod(positions[rows], self.grid_size)
        row, (step, column) = within // spec.lanes, np.divmod(within % spec.lanes, spec.columns)
        lane = column * (spec.lanes // spec.columns) + step
        shard = (lane * self._shards + grid % self._shards) // spec.lanes
        for number, own in _groups(grid):
            lanes, cells = self._grid(number, np.unique(shard[own]))
            found[:, rows[own]] = cells[:, row[own], np.searchsorted(lanes, lane[own])]
        return found[0], found[1]

    def consumed_after(self, positions: Ranges) -> dict[int, Ranges]:
        """Returns each dataset's draws at these positions, with those of earlier phases."""
        grids = min(positions.prefix, self._tail_start) // self.grid_size
        found = [self._consumed, self._draws_before(grids)]
        for chunk in (positions - Ranges([0, grids * self.grid_size])).chunks(_CHUNK):
            dataset, draw = self.draws(chunk)
            found.append(Ranges.of(dataset * _STRIDE + draw))
        pairs = Ranges.union(found).pairs
        return {d: Ranges(pairs[own] - d * _STRIDE) for d, own in _groups(pairs[:, 0] // _STRIDE)}

    def _grid(self, number: int, shards: Ints) -> tuple[Ints, Ints]:
        """Returns some shards' lanes in a grid, and their datasets and draws: [2, rows, lanes]."""
        spec, count = self.spec, len(self._datasets)
        dealt = [
            (shard * count + dataset, first, lanes)
            for shard in shards.tolist()
            for dataset, first, lanes in self._dealer(shard).deal(
                self._lanes_before(number, shard), self._lanes_before(number + 1, shard)
            )
        ]
        groups, firsts, sizes = np.array(dealt).T
        group, each = np.repeat(groups, sizes), np.arange(sizes.sum())
        own = each + np.repeat(firsts - (np.cumsum(sizes) - sizes), sizes)  # Among its group's.
        shard = group // count
        in_shard = each - np.searchsorted(shard, shard)
        order = np.lexsort((spread(group, hash64(spec.seed, number, shard, in_shard)), shard))
        nth = (own[order] * spec.depth + np.arange(spec.depth)[:, None]).ravel()
        group = np.tile(group[order], spec.depth)
        dataset = group % count
        draw = self._nth_draw(group // count, dataset, nth)
        if spec.depth > 1:  # A single row is in order already.
            draw = in_order_of_passes(group, draw, self._frames[dataset])
        # A shard's lanes are in the order of their positions so far, and not yet of their columns.
        lanes = in_shard - (number % self._shards - shard * spec.lanes) // self._shards
        by_column = np.argsort(np.lexsort((lanes % (spec.lanes // spec.columns), shard)))
        return lanes, np.stack([dataset, draw]).reshape(2, spec.depth, -1)[:, :, by_column]

    def _tail(self, offsets: Ints) -> Ints:
        """Returns the datasets and draws at these offsets from the tail's start."""
        assert self.total is not None
        columns = self.spec.columns
        rows, spare = divmod(self.total - self._tail_start, columns)
        row, column = np.divmod(offsets, columns)
        # Each spare position, in the incomplete last row, continues one of the columns.
        entry = np.where(
            row < rows,
            column * rows + -(-column * spare // columns) + row,
            (column * columns // max(spare, 1) + 1) * rows + column,
        )
        first, starts = self._tail_layout
        cell = np.searchsorted(starts, entry, "right") - 1
        shard, dataset = np.divmod(cell, len(self._datasets))
        draw = self._nth_draw(shard, dataset, first[cell] + entry - starts[cell])
        return np.stack([dataset, draw])

    @cached_property
    def _tail_start(self) -> int:
        """The end of the last grid for which every shard has enough lanes."""
        if self.total is None:
            return 2**63 - 1
        lanes = (self._remaining // self.spec.depth).sum(1).tolist()

        def is_short(grids: int) -> bool:
            return any(self._lanes_before(grids, s) > count for s, count in enumerate(lanes))

        grids = range(self.total // self.grid_size + 1)
        return (bisect.bisect(grids, False, key=is_short) - 1) * self.grid_size

    @cached_property
    def _tail_layout(self) -> tuple[Ints, Ints]:
        """By shard and dataset: its draws in the grids, and where the others start in the tail."""
        in_grids = self._counts_before(self._tail_start // self.grid_size).ravel()
        return in_grids, np.append(0, np.cumsum(self._remaining.ravel() - in_grids))

    @cached_property
    def _remaining(self) -> Ints:
        """The unconsumed draws of a finite plan, as [shards, datasets]."""
        ends = self._turns(self._datasets).local(self._ends, np.arange(self._shards)[:, None])
        return np.stack(
            [own - self._count(self._local_of(s)[0], own) for s, own in enumerate(ends)]
        )

    def _lanes_before(self, grid: int, shard: int) -> int:
        """Counts a shard's lanes in the grids before this one."""
        (cycles, rest), lanes = divmod(grid, self._shards), self.spec.lanes
        low, high = (divmod(s * lanes, self._shards) for s in (shard, shard + 1))
        return cycles * lanes + (high[0] - low[0]) * rest + min(high[1], rest) - min(low[1], rest)

    def _counts_before(self, grid: int) -> Ints:
        """Counts the draws in the grids before this one, as [shards, datasets]."""
        counts = np.zeros((self._shards, len(self._datasets)), np.int64)
        for shard in range(self._shards if grid else 0):
            for dataset, _, lanes in self._dealer(shard).deal(0, self._lanes_before(grid, shard)):
                counts[shard, dataset] = lanes * self.spec.depth
        return counts

    def _draws_before(self, grid: int) -> Ranges:
        """Returns the draws in the grids before this one, and perhaps some consumed ones."""
        if not grid:
            return Ranges()
        counts, depth = self._counts_before(grid), self.spec.depth
        shards, datasets, base = range(self._shards), self._datasets, self._datasets * _STRIDE
        ends = np.array([self._nth_local(s, datasets, counts[s]) for s in shards])
        # Up to here all shards have had all their turns. The later lanes are listed one by one.
        common = ends.min(0) // depth
        found = [np.stack([base, base + common * depth * self._shards], axis=1)]
        for shard in shards:
            lanes = -(-ends[shard] // depth) - common
            dataset, before = np.repeat(datasets, lanes), np.cumsum(lanes) - lanes
            local = (np.arange(len(dataset)) + (common - before)[dataset]) * depth
            start = base[dataset] + self._turns(dataset).draw(local, shard)
            length = np.minimum(depth, ends[shard, dataset] - local)
            found.append(np.stack([start, start + length], axis=1))
        return Ranges(np.concatenate(found))

    def _dealer(self, shard: int) -> LaneDealer:
        if shard not in self._dealers:
            spec, shards = self.spec, self._shards
            unit, everything = shards * spec.depth, np.full(len(self._datasets), _STRIDE - 1)
            if spec.passes is None:
                own = self._count(self._local_of(shard)[0], everything)
                ahead = own * shards - self._count(self._consumed, everything)
                ahead = np.clip(ahead, -_MAX_CORRECTION * unit, _MAX_CORRECTION * unit)
                weights, ahead = list(spec.weights), ahead * (np.array(spec.weights) > 0)
            else:
                weights, ahead = (self._remaining[shard] // spec.depth).tolist(), 0 * everything
            self._dealers[shard] = ShardLaneDealer(weights, ahead.tolist(), unit, shard, shards)
        return self._dealers[shard]

    def _nth_draw(self, shard: Ints, dataset: Ints, nth: Ints) -> Ints:
        """Returns each dataset's n-th draw among its shard's that are not yet consumed."""
        local = nth.copy()
        for number, own in _groups(shard) if self._consumed else ():
            local[own] = self._nth_local(number, dataset[own], nth[own])
        return self._turns(dataset).draw(local, shard)

    def _nth_local(self, shard: int, dataset: Ints, nth: Ints) -> Ints:
        consumed, before = self._local_of(shard)
        return consumed.nth_outside(dataset * _STRIDE - before[dataset] + nth) - dataset * _STRIDE

    def _local_of(self, shard: int) -> tuple[Ranges, Ints]:
        """Returns a shard's consumed local draws, and how many lie before each dataset's."""
        if shard not in self._local:
            dataset, draws = np.divmod(self._consumed.pairs, _STRIDE)
            local = Ranges(dataset * _STRIDE + self._turns(dataset).local(draws, shard))
            self._local[shard] = local, local.count_below(self._datasets * _STRIDE)
        return self._local[shard]

    def _count(self, draws: Ranges, ends: Ints) -> Ints:
        """Counts each dataset's members of a set of all datasets' draws, up to its end."""
        base = self._datasets * _STRIDE
        return draws.count_below(base + ends) - draws.count_below(base)

    def _turns(self, dataset: Ints) -> Interleave:
        return Interleave(self._shards, self.spec.depth, self._first_turn[dataset])


def _groups(keys: Ints) -> list[tuple[int, Ints]]:
    """Returns each distinct key, with the indices that have it."""
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False))
