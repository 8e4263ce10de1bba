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
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ingest.arrays import Ints
from ingest.hashing import below, hash64, permute, text_key
from ingest.plan.cohorts import Cohort
from ingest.plan.frame_sets import address, place
from ingest.plan.ranges import Ranges


def _stride(size: int) -> int:
    """Returns a step that visits all of 0..size-1, and spreads any few visits evenly."""
    golden = size * (math.sqrt(5) - 1) / 2
    steps = sorted(range(max(1, int(golden) - 8), int(golden) + 9), key=lambda s: abs(s - golden))
    return next((step for step in steps if math.gcd(step, size) == 1), 1)


@functools.lru_cache(maxsize=16)
def _strides(gop: int) -> tuple[Ints, Ints]:
    """Returns the stride for each size up to `gop`, and its inverse modulo that size."""
    strides = [_stride(size) for size in range(gop + 1)]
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

    def entry(self, dataset: int, range_number: Ints, offset: Ints) -> Ints:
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
        # The frames left after each range's whole GOP runs are pooled, so no run straddles a GOP.
        leftover = self._length % np.repeat(self._run_length, counts)
        self._in_runs = self._length - leftover
        self._all = _RangeIndex(self._length, bounds)
        self._whole = _RangeIndex(self._in_runs, bounds)
        self._leftover = _RangeIndex(leftover, bounds)

    def stored(self, dataset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        """Returns each draw's episode slot and frame, in stored order."""
        range_number, step = self._all.locate(dataset, draw % self._all.totals[dataset])
        return self._episode_slot[range_number], self._start[range_number] + step

    def shuffled(self, dataset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        """Returns each draw's episode slot and frame, in an order that is new in each pass."""
        frames, run, gop = self._all.totals[dataset], self._run_length[dataset], self._gop[dataset]
        pass_number, entry = np.divmod(draw, frames)
        key = hash64(self._key[dataset], pass_number)
        # This shift starts a GOP run at a multiple of its length in every pass, as a lane starts.
        entry = (entry - (-pass_number * frames) % run) % frames
        run_number, within = np.divmod(entry, run)
        whole = run_number < frames // run
        run_number[whole] = permute(run_number[whole], (frames // run)[whole], key[whole])
        entry = run_number * run + within

        past = entry - self._whole.totals[dataset]
        range_number, step = self._whole.locate(dataset, np.where(past < 0, entry, 0))
        if len(in_pool := np.flatnonzero(past >= 0)):
            pool = self._leftover.totals[dataset[in_pool]]
            rotated = (past[in_pool] + below(key[in_pool], pool)) % pool
            range_number[in_pool], step[in_pool] = self._leftover.locate(dataset[in_pool], rotated)
            step[in_pool] += self._in_runs[range_number[in_pool]]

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

        entry, past = self._whole.entry(0, range_number, step), step - self._in_runs[range_number]
        if (in_pool := past >= 0).any():
            pool = self._leftover.totals[0]
            rotated = self._leftover.entry(0, range_number[in_pool], past[in_pool])
            entry[in_pool] = self._whole.totals[0] + (rotated - below(key, pool)) % pool

        run_number, within = np.divmod(entry, run)
        whole = run_number < frames // run
        runs, which = np.unique(run_number[whole], return_inverse=True)
        sizes, keys = np.full(len(runs), frames // run), key.repeat(len(runs))
        run_number[whole] = permute(runs, sizes, keys, inverse=True)[which]
        draws: Ints = (run_number * run + within + (-pass_number * frames) % run) % frames
        return draws
