"""The rest of a pass during which a cohort's frames have changed.

The frames that stay keep their order. Those that have left are struck out of it, and those that
join are shuffled and spread among the others. Here c and f leave after three draws, and X joins:

    the pass as it began    d c a | f b e g
    its rest                        b X e g

The pass now has the six frames a b d e g X, so the rest takes its last four draws, 2 to 5. Thus a
pass always has one draw for each selected frame, and the mixer need not know of any change.

With shards, all of this is done on grouped draws (see `interleave`), so that the frames of the rest
still go to the shards that have them.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ingest.arrays import Ints
from ingest.plan.cohorts import Cohort
from ingest.plan.frame_sets import address, as_selection, frame_set
from ingest.plan.interleave import Interleave
from ingest.plan.order import FrameOrder
from ingest.plan.ranges import Ranges
from ingest.plan.weighted import WeightedOrder


def pass_size(cohort: Cohort, is_weighted: bool) -> int:
    """Returns the number of draws in a pass, or with weights in a cycle."""
    run = cohort.state.gop_runs.length if is_weighted else 1
    return -(-cohort.selection.frames // run) * run


class PassOrder:
    """One pass over one cohort's frames. Its draws count from 0, grouped if it has shards."""

    def __init__(
        self, cohort: Cohort, number: int, seed: int, shuffle: bool, is_weighted: bool
    ) -> None:
        self.size, self._number, self._shuffle = pass_size(cohort, is_weighted), number, shuffle
        self._order, self._turns = FrameOrder([cohort], seed), cohort.turns
        self._start, self._stop = number * self.size, (number + 1) * self.size
        self._weighted = WeightedOrder(cohort, seed) if is_weighted else None

    def frames(self, draw: Ints) -> Ints:
        """Returns the address of each draw's frame."""
        turns, cohort = self._turns, np.zeros_like(draw)
        draw = turns.ungrouped(draw, self._start, self._stop) if turns else draw + self._start
        if self._weighted:
            return address(*self._order.stored(cohort, self._weighted.frames(draw)))
        return address(
            *(self._order.shuffled if self._shuffle else self._order.stored)(cohort, draw)
        )

    def draws_of(self, frames: Ranges) -> Ranges:
        """Returns the draws that give any of these frames, which must all be the cohort's."""
        if not frames:
            return frames
        if not self._weighted:
            draws = self._order.draws_of(frames, self._number, self._shuffle)
            if not (turns := self._turns):
                return draws
            return Ranges.union(
                Ranges.of(turns.grouped(chunk + self._start, self._start, self._stop))
                for chunk in draws.chunks()
            )
        chunks = Ranges([0, self.size]).chunks()  # Weighted draws have no inverse.
        return Ranges.union(
            Ranges.of(draws[frames.contains(self.frames(draws))]) for draws in chunks
        )


@dataclass
class _Layer:
    """The frames that a pass began with, or those that joined it in one change."""

    frames: Ranges
    order: PassOrder
    pending: Ranges  # The draws that are still to come.
    delivered: Ranges


class UnfinishedPass:
    """Follows one pass through deliveries and changes."""

    def __init__(
        self, cohort: Cohort, number: int, seed: int, shuffle: bool, is_weighted: bool
    ) -> None:
        self._cohort, self._order_settings = cohort, (number, seed, shuffle, is_weighted)
        self._number, self._is_weighted = number, is_weighted
        self._frames, self._size = frame_set(cohort.selection), pass_size(cohort, is_weighted)
        self._layers = [self._layer(cohort)] if self._size else []

    def deliver(self, consumed: Ranges) -> None:
        """Strikes out those of the cohort's draws that belong to this pass."""
        stop = (self._number + 1) * self._size
        start = stop - self._pending
        ranks = consumed.within(start, stop).pairs - start
        if turns := self._cohort.turns:
            ranks = turns.grouped_set(consumed, start, stop).pairs
        counts = [len(layer.pending) for layer in self._layers]
        for number, layer in reversed(list(enumerate(self._layers))):
            own = _count_merged(ranks, counts[number], sum(counts[:number]), self._run_length)
            draws, ranks = layer.pending.by_rank(Ranges(own)), ranks - own
            layer.pending, layer.delivered = layer.pending - draws, layer.delivered | draws

    def change(self, cohort: Cohort, is_endless: bool) -> None:
        """Goes on with the frames of `cohort`. With weights, frames may only leave."""
        frames = frame_set(cohort.selection)
        left, joined = self._frames - frames, frames - self._frames
        for layer in self._layers:
            layer.pending -= layer.order.draws_of(left & layer.frames)
        self._frames, self._size = frames, pass_size(cohort, self._is_weighted)
        if self._is_weighted:  # Few draws are struck out if light frames leave.
            self._layers[0].pending = self._at_most(self._size, self._layers[0].pending)
        if len(joined):
            self._join(joined, is_endless)

    def remainder(self) -> "Remainder":
        parts = [(layer.order, _Draws(layer.pending)) for layer in self._layers if layer.pending]
        stop = (self._number + 1) * max(self._size, 1)
        return Remainder(stop, self._run_length, parts, self._cohort.turns)

    def _join(self, joined: Ranges, is_endless: bool) -> None:
        new = self._layer(replace(self._cohort, selection=as_selection(joined)))
        for layer in self._layers:  # A frame that comes back may have had its turn.
            had = layer.order.draws_of(joined & layer.frames) & layer.delivered
            frames = Ranges.union(Ranges.of(layer.order.frames(draws)) for draws in had.chunks())
            new.pending -= new.order.draws_of(frames)
        if is_endless and (others := self._size - len(joined)):
            # Late in a pass they would crowd out the others, so they come only at their usual rate.
            due = math.ceil(len(joined) * self._pending / others)
            new.pending = self._at_most(due, new.pending)
        self._layers.append(new)

    def _at_most(self, count: int, draws: Ranges) -> Ranges:
        """Returns the first draws of each shard, `count` in all."""
        shards, surplus = getattr(self._cohort.turns, "shards", 1), max(0, len(draws) - count)
        kept, dropped = (np.arange(shards + 1) * n // shards for n in (count, surplus))
        return draws.by_rank(Ranges(np.stack([kept[:-1], kept[1:]], axis=1) + dropped[:-1, None]))

    def _layer(self, cohort: Cohort) -> _Layer:
        order = PassOrder(cohort, *self._order_settings)
        return _Layer(frame_set(cohort.selection), order, Ranges([0, order.size]), Ranges())

    @property
    def _pending(self) -> int:
        return sum(len(layer.pending) for layer in self._layers)

    @property
    def _run_length(self) -> int:
        return self._cohort.state.gop_runs.length


class Remainder:
    """Maps the cohort's draws `start` to `stop` - 1, which end a pass, to frames."""

    def __init__(
        self,
        stop: int,
        run_length: int,
        parts: list[tuple[PassOrder, "_Draws"]],
        turns: Interleave | None,
    ) -> None:
        self._run_length, self._parts, self._turns = run_length, parts, turns
        self.start, self.stop = stop - sum(draws.count for _, draws in parts), stop

    def frames(self, draw: Ints) -> Ints:
        """Returns the address of each draw's frame."""
        found, rows = np.empty_like(draw), np.arange(len(draw))
        rank, others = draw - self.start, self.stop - self.start
        if self._turns:
            rank = self._turns.grouped(draw, self.start, self.stop)
        for order, draws in reversed(self._parts):
            others -= draws.count
            own, then = (
                _count_merged(r, draws.count, others, self._run_length) for r in (rank, rank + 1)
            )
            if (is_own := then > own).any():
                found[rows[is_own]] = order.frames(draws.nth(own[is_own]))
            rows, rank = rows[~is_own], (rank - own)[~is_own]
        return found


class _Draws:
    """A set of draws whose n-th member is quick to find, however many ranges it has."""

    def __init__(self, draws: Ranges) -> None:
        self.count, dtype = len(draws), np.min_scalar_type(draws.end)
        self._starts, lengths = draws.pairs[:, 0].astype(dtype), np.diff(draws.pairs)[:, 0]
        self._before = (np.cumsum(lengths) - lengths).astype(dtype)

    def nth(self, n: Ints) -> Ints:
        pair = np.searchsorted(self._before, n.astype(self._before.dtype), "right") - 1
        return n - self._before[pair].astype(np.int64) + self._starts[pair].astype(np.int64)


def _count_merged(length: Ints, ours: int, others: int, run: int) -> Ints:
    """Counts our items among the first `length` of an even merge of `ours` and `others` items.

    Whole runs are merged, so that a GOP run stays in one lane. What is left over comes last.
    """
    our_runs, runs = ours // run, ours // run + others // run
    number, within = np.divmod(np.minimum(length, runs * run), run)
    before, after = ((n.astype(object) * our_runs // max(runs, 1)) for n in (number, number + 1))
    count = (before * run + (after - before) * within).astype(np.int64)
    merged: Ints = count + np.clip(length - runs * run, 0, ours % run)
    return merged
