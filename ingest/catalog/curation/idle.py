"""Finds the frames of an episode in which the robot is at work.

A row is *still* if no dimension differs from the row before by `threshold` or more. The first row
is never still. With min_idle 3, min_moving 4 and trim_end 1, where a dot is a still row:

    rows       x x . x x . . . x x . . . . x x x x
    idle                 - - -     - - - -             Three or more still rows in a row.
    kept       k k k k                     k k k       The stretch of two is too short.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.config.curation import DropIdle

Flags = NDArray[np.bool_]


def moving_rows(values: NDArray[Any], rule: DropIdle) -> Flags:
    """Which rows the rule keeps. `values` has the stream's value in each row of an episode."""
    flat = values.reshape(len(values), -1).astype(np.float64)
    flat = flat if rule.dims is None else flat[:, rule.dims]
    change = np.abs(np.diff(flat, axis=0)).max(axis=1)
    is_still = np.append(False, (change < rule.threshold) | (change == 0))
    start, stop = _stretches(is_still)
    is_long = stop - start >= rule.min_idle
    start, stop = _stretches(~covered(start[is_long], stop[is_long], len(values)))
    is_long = stop - start >= max(rule.min_moving, rule.trim_end + 1)
    return covered(start[is_long], stop[is_long] - rule.trim_end, len(values))


def covered(start: Ints, stop: Ints, count: int) -> Flags:
    """Which of `count` rows lie in some stretches that are not empty and do not overlap."""
    edges = np.zeros(count + 1, np.int8)
    edges[start] += 1
    edges[stop] -= 1
    flags: Flags = np.cumsum(edges[:-1], dtype=np.int8).astype(bool)
    return flags


def _stretches(flags: Flags) -> tuple[Ints, Ints]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[::2], edges[1::2]
