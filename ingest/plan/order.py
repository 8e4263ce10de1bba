"""The order of each dataset's frames, pass after pass.

A dataset's *draws* count 0, 1, 2, … without end, and each *pass* of N draws holds each of its N
frames once. Consecutive draws form *GOP runs*: frames of one GOP, which are cheap to decode
together. Whole GOP runs are shuffled. No array here has an entry for each frame.

Take an episode of 16 frames, in GOPs of 8, with runs of 4. Within a GOP, frames are visited with a
stride that spreads each run over the whole GOP, so that its frames are not near-copies:

    GOP 0, stride 5:    0  5  2  7 |  4  1  6  3        runs A and B
    GOP 1, stride 5:    8 13 10 15 | 12  9 14 11        runs C and D

A keyed permutation then orders the runs, say C A D B, so draws 0 to 3 are the frames 8, 13, 10 and
15. Each pass has another permutation, and starts each GOP's stride at another frame. The frames
that are left over after an episode's whole runs are pooled, and come at the end of the pass.

A cohort that is divided among shards has its episodes in the order of its `Division`, and each run
of pooled frames beside the episodes that they are from. See `passes`.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ingest.arrays import Ints
from ingest.hashing import below, hash64, text_key
from ingest.plan import passes
from ingest.plan.cohorts import Cohort
from ingest.plan.frame_sets import address, place
from ingest.plan.interleave import Interleave, golden_stride
from ingest.plan.ranges import Ranges


@functools.lru_cache(maxsize=16)
def _strides(gop: int) -> tuple[Ints, Ints]:
    """Returns the stride for each size up to `gop`, and its inverse modulo that size."""
    strides = [golden_stride(size) for size in range(gop + 1)]
    inverses = [pow(stride, -1, max(size, 1)) for size, stride in enumerate(strides)]
    return np.array(strides), np.array(inverses)


def _cut_at_gops(cohort: Cohort) -> Ints:
    """Splits each range of frames at its first keyframe.

    Returns [3, ranges] of episode slot, start and length.
    """
    selection, state = cohort.selection, cohort.state
    head = np.minimum(-(selection.start + state.gop_offset) % state.gop_runs.gop, selection.length)
    pieces = np.array(
        [
            [selection.episode_slot, selection.start, head],
            [selection.episode_slot, selection.start + head, selection.length - head],
        ]
    )
    ranges: Ints = pieces.transpose(1, 2, 0).reshape(3, -1)
    return ranges[:, ranges[2] > 0]


def _pooled(leftover: Ints, run: int, is_divided: bool) -> Ints:
    """Returns how many of the pooled frames follow each range's whole runs on the line."""
    ends = np.cumsum(leftover)
    ends[:-1] -= ends[:-1] % run if is_divided else ends[:-1]
    return np.diff(ends, prepend=0)


class _RangeIndex:
    """Ranges of the given sizes, laid end to end. Dataset d has those from bounds[d] on."""

    def __init__(self, sizes: Ints, bounds: Ints) -> None:
        self._starts = np.append(0, np.cumsum(sizes))
        self._base = self._starts[bounds]
        self.totals = np.diff(self._base)

    def locate(self, dataset: Ints, entry: Ints) -> tuple[Ints, Ints]:
        """Returns the range that holds a dataset's `entry`, and the offset into that range."""
        at = self._base[dataset] + entry
        range_number = np.searchsorted(self._starts, at, "right") - 1
        return range_number, at - self._starts[range_number]

    def entry(self, dataset: Ints | int, range_number: Ints, offset: Ints) -> Ints:
        """The inverse of `locate`."""
        entry: Ints = self._starts[range_number] + offset - self._base[dataset]
        return entry


class FrameOrder:
    """Maps each dataset's draws to frames, where all frames are equally likely."""

    def __init__(self, cohorts: Sequence[Cohort], seed: int) -> None:
        """Treats each cohort as a dataset, numbered in the order given."""
        cuts = [_cut_at_gops(cohort) for cohort in cohorts]
        gop_runs = [cohort.state.gop_runs for cohort in cohorts]
        counts = [cut.shape[1] for cut in cuts]
        bounds = np.append(0, np.cumsum(counts))
        self._episode_slot, self._start, self._length = np.concatenate(cuts, axis=1)
        self._gop, self._run_length = np.array([[r.gop, r.length] for r in gop_runs]).T
        # The key is by name, so that adding or removing a dataset does not reorder the others.
        self._key = hash64(seed, np.array([text_key(cohort.name) for cohort in cohorts]))
        self._stride, self._inverse_stride = _strides(int(self._gop.max()))
        self._all = _RangeIndex(self._length, bounds)
        turns = [cohort.turns for cohort in cohorts]
        self._turns = next((each for each in turns if each), None)
        self._is_divided = np.array([each is not None for each in turns])
        self._first_turn = np.array([each.first if each else 0 for each in turns])
        lines = (
            cohort.division.line(cut[0]) if cohort.division else np.arange(cut.shape[1])
            for cohort, cut in zip(cohorts, cuts, strict=True)
        )
        # The ranges in the order of the line. All that follows is in that order.
        self._on_line = np.concatenate([line + at for line, at in zip(lines, bounds, strict=False)])
        # The frames left after each range's whole GOP runs are pooled, so no run straddles a GOP.
        length = self._length[self._on_line]
        leftover = length % np.repeat(self._run_length, counts)
        self._in_runs = length - leftover
        pooled = np.concatenate(
            [*map(_pooled, np.split(leftover, bounds[1:-1]), self._run_length, self._is_divided)]
        )
        self._leftover, self._pooled = _RangeIndex(leftover, bounds), _RangeIndex(pooled, bounds)
        self._line = _RangeIndex(self._in_runs + pooled, bounds)

    def stored(self, dataset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        """Returns each draw's episode slot and frame, in stored order."""
        range_number, step = self._all.locate(dataset, draw % self._all.totals[dataset])
        return self._episode_slot[range_number], self._start[range_number] + step

    def shuffled(self, dataset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        """Returns each draw's episode slot and frame, in an order that is new in each pass."""
        frames, run, gop = self._all.totals[dataset], self._run_length[dataset], self._gop[dataset]
        key, entry = hash64(self._key[dataset], draw // frames), np.empty_like(draw)
        is_divided = self._is_divided[dataset]
        for own, divided in ((~is_divided, False), (is_divided, True)):
            if own.any():
                turns = self._turns_of(dataset[own]) if divided else None
                entry[own] = passes.entries(draw[own], frames[own], run[own], key[own], turns)

        nth, step = self._line.locate(dataset, entry)
        if len(in_pool := np.flatnonzero(step >= self._in_runs[nth])):
            own, at = dataset[in_pool], nth[in_pool]
            pool = self._leftover.totals[own]
            pooled = self._pooled.entry(own, at, step[in_pool] - self._in_runs[at])
            rotated = (pooled + below(key[in_pool], pool) * ~is_divided[in_pool]) % pool
            nth[in_pool], step[in_pool] = self._leftover.locate(own, rotated)
            step[in_pool] += self._in_runs[nth[in_pool]]

        range_number = self._on_line[nth]
        episode_slot, gop_start = self._episode_slot[range_number], step - step % gop
        size = np.minimum(gop, self._length[range_number] - gop_start)
        first = self._start[range_number] + gop_start
        rotation = below(hash64(key, episode_slot, first), size)
        return episode_slot, first + (self._stride[size] * (step % gop) + rotation) % size

    def draws_of(self, frames: Ranges, pass_number: int, shuffle: bool) -> Ranges:
        """Returns the draws, counted from the start of a pass, that give these frames.

        It inverts `shuffled` or `stored` for an order of one cohort, which must have the frames.
        """
        firsts, found = address(self._episode_slot, self._start), []
        for chunk in frames.chunks():
            range_number = np.searchsorted(firsts, chunk, "right") - 1
            step = place(chunk)[1] - self._start[range_number]
            if shuffle:
                found.append(Ranges.of(self._unshuffled(range_number, step, pass_number)))
            else:
                found.append(Ranges.of(self._all.entry(0, range_number, step)))
        return Ranges.union(found)

    def _unshuffled(self, range_number: Ints, offset: Ints, pass_number: int) -> Ints:
        """Undoes the steps of `shuffled`, from the last to the first."""
        frames, run, gop = (
            int(each[0]) for each in (self._all.totals, self._run_length, self._gop)
        )
        key, gop_start = hash64(self._key[0], pass_number), offset - offset % gop
        size = np.minimum(gop, self._length[range_number] - gop_start)
        first = self._start[range_number] + gop_start
        rotation = below(hash64(key, self._episode_slot[range_number], first), size)
        step = gop_start + (offset % gop - rotation) * self._inverse_stride[size] % size

        nth = self._place_on_line[range_number]
        if (in_pool := step >= self._in_runs[nth]).any():
            pool, at = self._leftover.totals[0], nth[in_pool]
            rotated = self._leftover.entry(0, at, step[in_pool] - self._in_runs[at])
            pooled = (rotated - below(key, pool) * ~self._is_divided[0]) % pool
            nth[in_pool], step[in_pool] = self._pooled.locate(np.zeros_like(at), pooled)
            step[in_pool] += self._in_runs[nth[in_pool]]
        entry = self._line.entry(0, nth, step)
        return passes.draws(entry, pass_number, frames, run, key, self._turns) % frames

    @functools.cached_property
    def _place_on_line(self) -> Ints:
        return np.argsort(self._on_line)

    def _turns_of(self, dataset: Ints) -> Interleave:
        assert self._turns is not None
        return replace(self._turns, first=self._first_turn[dataset])
