"""Implements `drop_idle`: finds the rows of an episode in which the robot moves.

A row is *still* if no dimension differs from the row before by `threshold` or more. The first row
is never still, and a NaN differs from nothing.
With min_idle 3, min_moving 4 and trim_end 1, where a dot is a still row:

    rows       x x . x x . . . x x . . . . x x x x
    idle                 - - -     - - - -             Three or more still rows in a row.
    kept       k k k k                     k k k       The range of two is too short.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Flags, Ints
from ingest.config.curation import DropIdle


def moving_rows(values: NDArray[Any], rule: DropIdle, lengths: Ints) -> Flags:
    """Flags the rows to keep. `values` are the stream's, for episodes of these `lengths`."""
    flat = values.reshape(len(values), -1)
    flat = (flat if rule.dims is None else flat[:, rule.dims]).astype(np.float64, copy=False)
    with np.errstate(invalid="ignore"):
        change = np.fmax.reduce(np.abs(np.diff(flat, axis=0)), axis=1, initial=0)
    firsts = np.cumsum(lengths) - lengths
    is_still = np.append(False, (change < rule.threshold) | (change == 0))
    is_still[firsts] = False
    start, stop = true_ranges(is_still, firsts)
    is_long = stop - start >= rule.min_idle
    start, stop = true_ranges(~covered(start[is_long], stop[is_long], len(values)), firsts)
    is_long = stop - start >= max(rule.min_moving, rule.trim_end + 1)
    return covered(start[is_long], stop[is_long] - rule.trim_end, len(values))


def covered(start: Ints, stop: Ints, count: int) -> Flags:
    """Flags which of `count` rows lie in the ranges, which are neither empty nor overlapping."""
    edges = np.zeros(count + 1, np.int8)
    edges[start] += 1
    edges[stop] -= 1
    flags: Flags = np.cumsum(edges[:-1], dtype=np.int8).astype(bool)
    return flags


def true_ranges(flags: Flags, firsts: Ints) -> tuple[Ints, Ints]:
    """Returns the start and stop of each range of true flags. Ranges break at `firsts`."""
    opens = flags & ~np.append(False, flags[:-1])
    opens[firsts] = flags[firsts]
    closes = flags & np.append(opens[1:] | ~flags[1:], True)
    return np.flatnonzero(opens), np.flatnonzero(closes) + 1
