"""The order of each dataset's frames, pass after pass.

A dataset's *draws* count 0, 1, 2, … for ever, and each stretch of N draws holds each of its N
frames once. Neighbouring draws form *runs*: frames of one GOP, which are cheap to decode together.
It is the runs that are shuffled. Nothing here is as long as the list of frames.

Take an episode of 16 frames, in GOPs of 8, with runs of 4. Within a GOP, frames are visited with a
stride that spreads each run over the whole GOP, so that its frames are not near-copies:

    GOP 0, stride 5:    0  5  2  7 |  4  1  6  3        runs A and B
    GOP 1, stride 5:    8 13 10 15 | 12  9 14 11        runs C and D

A keyed permutation then orders the runs, say C A D B, so draws 0 to 3 are the frames 8, 13, 10 and
15. Each pass has another permutation, and starts each GOP's stride at another frame. The frames
that are left over after an episode's whole runs are pooled, and come at the end of the pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Ints
from ingest.catalog.selection import Selection
from ingest.hashing import below, hash64, permute, text_key

LONGEST_GOP = 4096


@dataclass(frozen=True)
class Runs:
    """How one dataset's frames are grouped."""

    gop: int
    length: int


def choose_runs(gop: int, requested: int | None, longest: int) -> Runs:
    """By default a run is a whole short GOP, or at most every second frame of a longer one."""
    gop = min(gop, LONGEST_GOP)
    if requested:
        return Runs(gop * math.ceil(requested / gop), requested)
    per_gop = 1 if gop <= min(4, longest) else max(2, math.ceil(gop / longest))
    return Runs(gop, max(1, gop // per_gop))


def _stride(size: int) -> int:
    """A step that visits all of 0..size-1, with any few visits in a row spread evenly."""
    golden = size * (math.sqrt(5) - 1) / 2
    steps = sorted(range(max(1, int(golden) - 8), int(golden) + 9), key=lambda s: abs(s - golden))
    return next((step for step in steps if math.gcd(step, size) == 1), 1)


def _cut_at_gops(selection: Selection, gop: int, phase: int) -> Ints:
    """[3, stretches] of slot, start and length. Each starts on a keyframe, or ends before one."""
    head = np.minimum(-(selection.start + phase) % gop, selection.length)
    pieces = np.array(
        [
            [selection.episode_slot, selection.start, head],
            [selection.episode_slot, selection.start + head, selection.length - head],
        ]
    )
    stretches: Ints = pieces.transpose(1, 2, 0).reshape(3, -1)
    return stretches[:, stretches[2] > 0]


class _Stack:
    """Stretches of the given sizes, laid end to end, dataset after dataset."""

    def __init__(self, sizes: Ints, bounds: Ints) -> None:
        self._starts = np.append(0, np.cumsum(sizes))
        self._base = self._starts[bounds]
        self.totals = np.diff(self._base)

    def locate(self, dataset: Ints, entry: Ints) -> tuple[Ints, Ints]:
        """The stretch that holds a dataset's `entry`, and how far into it."""
        at = self._base[dataset] + entry
        stretch = np.searchsorted(self._starts, at, "right") - 1
        return stretch, at - self._starts[stretch]


class FrameOrder:
    def __init__(
        self,
        names: Sequence[str],
        selections: Sequence[Selection],
        runs: Sequence[Runs],
        seed: int,
        phases: Sequence[int] | None = None,
    ) -> None:
        """A dataset's phase is how far into its GOP the picture of row 0 is, after a lag."""
        layouts = zip(selections, runs, phases or [0] * len(names), strict=True)
        cuts = [_cut_at_gops(selection, own.gop, phase) for selection, own, phase in layouts]
        counts = [cut.shape[1] for cut in cuts]
        bounds = np.append(0, np.cumsum(counts))
        self._episode_slot, self._start, self._length = np.concatenate(cuts, axis=1)
        self._gop, self._run = np.array([[r.gop, r.length] for r in runs]).T
        # Keyed by name, so that other datasets can come and go without reordering this one.
        self._key = hash64(seed, np.array([text_key(name) for name in names]))
        self._stride = np.array([_stride(size) for size in range(self._gop.max() + 1)])
        # What is left of each stretch after its whole runs is pooled, to keep runs on their GOPs.
        leftover = self._length % np.repeat(self._run, counts)
        self._in_runs = self._length - leftover
        self._all = _Stack(self._length, bounds)
        self._whole = _Stack(self._in_runs, bounds)
        self._leftover = _Stack(leftover, bounds)

    def stored(self, dataset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        """Each draw's episode slot and frame, in the order they are stored."""
        stretch, step = self._all.locate(dataset, draw % self._all.totals[dataset])
        return self._episode_slot[stretch], self._start[stretch] + step

    def shuffled(self, dataset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        """Each draw's episode slot and frame, reshuffled each pass."""
        frames, run, gop = self._all.totals[dataset], self._run[dataset], self._gop[dataset]
        pass_number, entry = np.divmod(draw, frames)
        key = hash64(self._key[dataset], pass_number)
        # Shifted so that a run starts at a multiple of its length in every pass, as lanes do.
        entry = (entry - (-pass_number * frames) % run) % frames
        which, within = np.divmod(entry, run)
        moves = which < frames // run
        which[moves] = permute(which[moves], (frames // run)[moves], key[moves])
        entry = which * run + within

        past = entry - self._whole.totals[dataset]
        stretch, step = self._whole.locate(dataset, np.where(past < 0, entry, 0))
        if len(late := np.flatnonzero(past >= 0)):
            pool = self._leftover.totals[dataset[late]]
            turned = (past[late] + below(key[late], pool)) % pool
            stretch[late], step[late] = self._leftover.locate(dataset[late], turned)
            step[late] += self._in_runs[stretch[late]]

        episode_slot, gop_start = self._episode_slot[stretch], step - step % gop
        size = np.minimum(gop, self._length[stretch] - gop_start)
        first = self._start[stretch] + gop_start
        turn = below(hash64(key, episode_slot, first), size)
        return episode_slot, first + (self._stride[size] * (step % gop) + turn) % size
