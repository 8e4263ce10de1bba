"""The order of a dataset whose frames have weights.

Draws still come in GOP runs, so weights cost little decoding. The frames are laid along a
line, each as long as its weight, and the line is cut into *cells* where GOPs begin. A cycle lays
evenly spaced points on the line, one for each run. The cell that a point falls in is the run's, and
the run's frames are found at evenly spaced points within that cell. With runs of 2:

    weights    1 1 | 4 4 | 1 1 | 0.5 3.5       Four cells, and a line of 16.
    runs         ^   ^  ^    ^                 At 1.5, 5.5, 9.5 and 13.5: the cells 0, 1, 1 and 3.

The points shift in each cycle, and the runs are shuffled. So a frame comes as often as its weight
says, not only on average but closely within every few cycles.

Shards divide this line, and not the frames, into equal parts. So the shares stay exact.
"""

from dataclasses import replace

import numpy as np

from ingest.arrays import Ints
from ingest.catalog.selection import Selection
from ingest.hashing import hash64, text_key
from ingest.plan import passes
from ingest.plan.cohorts import Cohort

# 2**64 divided by the golden ratio. Its multiples fill a circle more evenly than random points do.
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)


class WeightedOrder:
    """Maps one dataset's draws to frames, each as often as its weight says."""

    def __init__(self, cohort: Cohort, seed: int) -> None:
        selection, runs, self._turns = cohort.selection, cohort.state.gop_runs, cohort.turns
        assert selection.weights is not None
        # For each range of frames on the line: its first frame there, and how far it has moved.
        self._firsts, self._moved = np.zeros((2, 1), np.int64)
        if cohort.division:
            line = cohort.division.line(selection.episode_slot)
            length = selection.length[line]
            self._firsts = np.cumsum(length) - length
            self._moved = (np.cumsum(selection.length) - selection.length)[line] - self._firsts
            weights = selection.weights[np.arange(selection.frames) + self._moved.repeat(length)]
            selection = Selection(
                selection.episode_slot[line], selection.start[line], length, weights
            )
            cohort = replace(cohort, selection=selection)
        assert selection.weights is not None
        self._run_length, self._key = runs.length, hash64(seed, text_key(cohort.name))
        self._runs_per_cycle = -(-selection.frames // runs.length)
        # Where each frame ends on the line.
        self._ends = np.cumsum(selection.weights / selection.weights.max())
        starts = _first_frames_of_cells(cohort)
        self._cuts = np.concatenate([[0], self._ends[starts[1:] - 1], self._ends[-1:]])

    def frames(self, draw: Ints) -> Ints:
        """Returns each draw's frame, as an index into the selected frames."""
        length = np.full_like(draw, self._run_length)
        size = self._runs_per_cycle * length
        cycle = draw // size
        key = hash64(self._key, cycle)
        shift = ((self._key + cycle.astype(np.uint64) * _GOLDEN_STEP) >> np.uint64(11)) / 2.0**53
        run, step = np.divmod(passes.entries(draw, size, length, key, self._turns), length)
        place = run + shift
        # Either number names the run. Data states without shards depend on that of its draws.
        run = run if self._turns else draw % size // length
        point = place / self._runs_per_cycle * self._ends[-1]
        cell = np.minimum(np.searchsorted(self._cuts, point, "right"), len(self._cuts) - 1) - 1
        start, size = self._cuts[cell], self._cuts[cell + 1] - self._cuts[cell]
        # The run starts anywhere in its cell, so that no place in a batch favours late frames.
        rotation = (hash64(key, run) % np.uint64(self._run_length)).astype(np.int64)
        step = (step + rotation) % self._run_length
        found = np.searchsorted(
            self._ends, start + (step * size + point - start) / self._run_length, "right"
        )
        found = np.minimum(found, len(self._ends) - 1)
        frames: Ints = found + self._moved[np.searchsorted(self._firsts, found, "right") - 1]
        return frames


def _first_frames_of_cells(cohort: Cohort) -> Ints:
    """Returns each cell's first frame, as an index into the selected frames.

    GOPs with too few selected frames are merged, or their GOP runs would be mostly repeats.
    """
    selection, runs = cohort.selection, cohort.state.gop_runs
    episode_slot, row = selection.frame_indices()
    gop = (row + cohort.state.gop_offset) // runs.gop
    starts = np.flatnonzero(np.append(True, (np.diff(gop) != 0) | (np.diff(episode_slot) != 0)))
    starts = starts[np.append(True, np.diff(starts // runs.length) > 0)]
    is_large = 2 * np.diff(starts, append=selection.frames) > runs.length
    is_large[0] = True
    return starts[is_large]
