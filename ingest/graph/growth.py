"""Decides how many workers a pool should have, from how long its consumer waits."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ingest.catalog import Catalog
from ingest.samples.demand import Demand

# The consumer has to wait in every window for this long. One wait, as at the start of a sampler's
# epoch, is no reason to grow.
_WINDOW_S, _SUSTAINED_S = 1.5, 4.5
_WAITING = 0.01  # A consumer that waits for less than this fraction of the time has enough.
_HEADROOM, _MAX_FACTOR = 1.25, 4
# If the rate is within these factors of the rate before the last growth, that growth did not help.
# The limit is then elsewhere, such as in the storage or in the consumer's own process.
_SAME_RATE = 0.7, 1.1
_TRAINING_PER_VALIDATION_WORKER = 4


class _Source(Protocol):
    @property
    def workers(self) -> int: ...

    @property
    def is_running(self) -> bool: ...


training_sources: "weakref.WeakSet[_Source]" = weakref.WeakSet()  # Those of this process.


def worker_limit(catalog: Catalog) -> float:
    """Returns how many workers a loader may have beside this process's training loaders."""
    if catalog.split != "validation" or catalog.config.loader.decode_workers is not None:
        return math.inf
    training = [source.workers for source in training_sources.copy() if source.is_running]
    return max(training) // _TRAINING_PER_VALIDATION_WORKER if training else math.inf


@dataclass(frozen=True)
class Reading:
    """A pool's counters at one moment."""

    time: float
    wait_s: float  # How long the consumer has waited for it so far.
    blocks: int  # How many it has made so far.

    def waiting_since(self, earlier: "Reading") -> float:
        """Returns the fraction of the time since `earlier` for which the consumer has waited."""
        return (self.wait_s - earlier.wait_s) / (self.time - earlier.time)


class PoolSizer:
    """Grows a pool while its consumer waits. It never shrinks one.

    It measures over windows in which every worker makes a block. The first window after all the
    workers are up does not count, since the wait for their first blocks says nothing about the
    pool's size.

    Attributes:
        size: The number of workers that the pool should have now.
        running: How many it had at the last reading.
        demand: The trainer's waits. It is None until the trainer depends on this pool.
        limit: Returns a further limit on the size, which may change.
    """

    def __init__(self, size: int, limit: Callable[[], float] = lambda: math.inf) -> None:
        self.size = self.running = size
        self.demand: Demand | None = None
        self.limit = limit
        self._start: Reading | None = None
        self._calm_at: Reading | None = None  # The end of the last window without a wait.
        self._rate_before_growth: float | None = None

    def update(self, now: Reading, running: int, max_size: Callable[[], int]) -> None:
        """Takes a reading of a pool with `running` workers, and may raise `size` to `max_size`."""
        start, self.running = self._start, running
        if running < self.size or start is None:
            self._start, self._calm_at = now, None
            return
        if now.blocks - start.blocks < self.size or now.time - start.time < _WINDOW_S:
            return
        self._start, since = now, self._calm_at
        if since is None or now.waiting_since(start) < _WAITING:
            self._calm_at = now
            self._rate_before_growth = self._rate_before_growth if since is None else None
            return
        if (elapsed_s := now.time - since.time) < _SUSTAINED_S:
            return
        self._calm_at = now
        waiting, rate = now.waiting_since(since), (now.blocks - since.blocks) / elapsed_s
        before = self._rate_before_growth
        if before and _SAME_RATE[0] < rate / before < _SAME_RATE[1]:
            return
        # A trainer that waits for half the time needs twice the workers.
        factor = _HEADROOM / max(1 - waiting, _HEADROOM / _MAX_FACTOR)
        size = int(min(math.ceil(self.size * factor), max_size(), self.limit()))
        if size > self.size:
            self.size, self._rate_before_growth = size, rate
