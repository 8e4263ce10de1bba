"""The one path from blocks to a trainer: batches made ahead in a thread, and counted when taken."""

import atexit
import logging
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ingest.arrays import Ints
from ingest.delivery.batching import Epoch, Item, cut
from ingest.delivery.collate import Batch, Collate
from ingest.delivery.prefetch import OnDemand, Prefetcher
from ingest.delivery.progress import ProgressTracker
from ingest.samples.block import BlockSource
from ingest.samples.report import SkipCounter

logger = logging.getLogger("ingest")
_READY_BATCHES = 4
# Workers come up about a second apart, and the first alone cannot keep a trainer fed.
_HEAD_START_S = 1.0


@dataclass
class Stats:
    """Totals for one iterator, up to the batch that it gave last."""

    samples: int = 0
    wait_s: float = 0.0  # Spent in `next`.
    queue_depth: int = 0  # Batches that were ready at the last `next`.
    stage_s: dict[str, float] = field(default_factory=dict)  # In the workers, for these blocks.
    datasets: Counter[str] = field(default_factory=Counter)  # Samples by dataset.
    skipped: Counter[str] = field(default_factory=Counter)  # Samples left out, by dataset.
    warnings: dict[str, str] = field(default_factory=dict)  # The first of each dataset.
    decoder: str | None = None  # The library that the workers decode with.
    frames: int = 0  # Camera frames in these blocks.
    cached_frames: int = 0  # Those of them that came from the frame cache.


@dataclass(frozen=True)
class Taken:
    batch: Batch
    positions: Ints
    is_last: bool  # Of its epoch.


class Feed:
    """Dropping or closing it stops its source."""

    def __init__(
        self,
        source: BlockSource,
        epochs: Iterable[Epoch],
        batch_size: int,
        collate: Collate,
        names: Sequence[str] = (),
        skip_cap: int = 0,
        prefetches: bool = True,
    ) -> None:
        """`names` are the datasets', and more than `skip_cap` faulty episodes are an error.

        Unless it `prefetches`, there is no thread, and each batch is made when it is asked for.
        """
        self.stats = Stats()
        self.workers: int = getattr(source, "workers", 0)
        self._names, self._skips = dict(enumerate(names)), SkipCounter(skip_cap)
        self._warned: set[str] = set()
        items = cut(source, epochs, batch_size, collate, may_skip=skip_cap > 0)
        self._items: Prefetcher[Item] | OnDemand[Item]
        if prefetches:
            self._items = Prefetcher(items, _READY_BATCHES, source.stop, _HEAD_START_S)
        else:
            self._items = OnDemand(items, source.stop)
        self._finalize = weakref.finalize(self, self._items.close)
        # Registered after Ray's own handler, so that the graph stops before Ray does.
        atexit.register(self._finalize)

    @property
    def is_closed(self) -> bool:
        return not self._finalize.alive

    def close(self) -> None:
        atexit.unregister(self._finalize)
        self._finalize()

    def take(self, epoch: int, tracker: ProgressTracker | None) -> Taken | None:
        """Returns the next batch of `epoch`, or None at its end. `tracker` learns of skips only."""
        start = time.perf_counter()
        self.stats.queue_depth = self._items.depth
        try:
            while item := next(self._items, None):
                if item.epoch != epoch:  # It is left over from an epoch that was abandoned.
                    continue
                self._count_reports(item, tracker)
                if item.finish:
                    batch = item.finish()
                    self._count_samples(item)
                    return Taken(batch, item.positions, item.is_end)
                if item.is_end:
                    break
            return None
        except Exception:
            self.close()
            raise
        finally:
            self.stats.wait_s += time.perf_counter() - start

    def _count_reports(self, item: Item, tracker: ProgressTracker | None) -> None:
        stats = self.stats
        for report in item.reports:
            for stage, seconds in report.seconds.items():
                stats.stage_s[stage] = stats.stage_s.get(stage, 0.0) + seconds
            stats.decoder = report.decoder or stats.decoder
            stats.frames += report.frames
            stats.cached_frames += report.cached_frames
            stats.warnings = report.warnings | stats.warnings
            report.log_new_warnings(self._warned)
            for skipped in report.skipped:
                stats.skipped[skipped.dataset] += len(skipped.positions)
                if tracker:
                    tracker.add(np.array(skipped.positions))
                if self._skips.add(skipped):
                    logger.warning("Skipping: %s", skipped.reason)

    def _count_samples(self, item: Item) -> None:
        self.stats.samples += item.count
        for number, count in Counter(item.datasets.tolist()).items():
            if number in self._names:
                self.stats.datasets[self._names[number]] += count
