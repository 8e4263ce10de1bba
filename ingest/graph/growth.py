"""Decides how many workers a pool should have, from how long its consumer waits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ingest.samples.demand import Demand

_WINDOW_S = 2.0
_WAITING = 0.01  # A consumer that waits for less than this fraction of the time has enough.
_HEADROOM, _MAX_FACTOR = 1.25, 4
# If the rate is within these factors of the rate before the last growth, that growth did not help.
# The limit is then elsewhere, such as in the storage or in the consumer's own process.
_SAME_RATE = 0.7, 1.1


@dataclass(frozen=True)
class Reading:
    """A pool's counters at one moment."""

    time: float
    wait_s: float  # How long the consumer has waited for it so far.
    blocks: int  # How many it has made so far.


class PoolSizer:
    """Grows a pool while its consumer waits. It never shrinks one.

    It measures over windows in which every worker makes a block. A window counts only once all the
    workers are up and have made their first block, since the consumer's wait until then says
    nothing about the pool's size.

    Attributes:
        size: The number of workers that the pool should have now.
        demand: The trainer's waits. It is None until the trainer depends on this pool.
        limit: Returns a further limit on the size, which may change.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.demand: Demand | None = None
        self.limit: Callable[[], float] = lambda: math.inf
        self._start: Reading | None = None
        self._is_warm = False
        self._rate_before_growth: float | None = None

    def update(self, now: Reading, running: int, max_size: Callable[[], int]) -> None:
        """Takes a reading of a pool with `running` workers, and may raise `size` to `max_size`."""
        start = self._start
        if running < self.size or start is None:
            self._start, self._is_warm = now, False
            return
        elapsed_s, blocks = now.time - start.time, now.blocks - start.blocks
        if blocks < self.size or (self._is_warm and elapsed_s < _WINDOW_S):
            return
        self._start, was_warm, self._is_warm = now, self._is_warm, True
        if not was_warm:
            return
        waiting, rate = (now.wait_s - start.wait_s) / elapsed_s, blocks / elapsed_s
        if waiting < _WAITING:
            self._rate_before_growth = None
            return
        before = self._rate_before_growth
        if before and _SAME_RATE[0] < rate / before < _SAME_RATE[1]:
            return
        # A trainer that waits for half the time needs twice the workers.
        factor = _HEADROOM / max(1 - waiting, _HEADROOM / _MAX_FACTOR)
        size = int(min(math.ceil(self.size * factor), max_size(), self.limit()))
        if size > self.size:
            self.size, self._rate_before_growth = size, rate
