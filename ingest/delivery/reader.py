"""Reads batches from a source of blocks: prefetches them, and counts each when it is taken."""

import atexit
import logging
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Ints
from ingest.catalog import Catalog
from ingest.delivery.batching import BatchItem, Epoch, make_batches
from ingest.delivery.collate import Batch, Collate
from ingest.delivery.prefetch import OnDemand, Prefetcher
from ingest.delivery.progress import ProgressTracker
from ingest.delivery.stats import Stats
from ingest.samples.block import BlockSource
from ingest.samples.report import SkipCounter, skip_cap

logger = logging.getLogger("ingest")
_PREFETCH_BATCHES = 4
# The first batch waits up to this long for the queue to fill. Workers come up about a second apart,
# and the first one alone could not keep up with a trainer.
_WARM_UP_S = 1.0


@dataclass(frozen=True)
class ReadyBatch:
    """A batch for the trainer, with what is needed to record its delivery."""

    batch: Batch
    positions: Ints  # Of its samples, in the plan.
    is_last: bool  # Whether it ends its epoch.


class BatchReader:
    """The one path from blocks to a trainer. Closing or dropping it stops its source."""

    def __init__(self, batch_size: int, collate: Collate, catalog: Catalog | None) -> None:
        """Prepares to `start`. `catalog` is None for a Ray dataset that is not from `stream`."""
        self.stats = Stats()
        self._batch_size, self._collate = batch_size, collate
        self._dataset_names = dict(enumerate(catalog.names if catalog else ()))
        self._max_skips = skip_cap(catalog) if catalog else 0
        self._skips = SkipCounter(self._max_skips)
        self._warned_datasets: set[str] = set()

    def start(
        self, source: BlockSource, epochs: Iterable[Epoch], stop: Callable[[], None] | None = None
    ) -> None:
        """Starts to batch the blocks of `source`, for each of `epochs` in turn.

        A closed reader can be started again, and keeps its statistics. `close` will call `stop`,
        by default the source's, which has to wake a thread that waits for a block or an epoch.
        """
        self.workers, stop = source.workers, stop or source.stop
        items = make_batches(source, epochs, self._batch_size, self._collate, self._max_skips > 0)
        self._items: Prefetcher[BatchItem] | OnDemand[BatchItem] = (
            Prefetcher(items, _PREFETCH_BATCHES, stop, _WARM_UP_S)
            if source.prefetches
            else OnDemand(items, stop)
        )
        self._finalize = weakref.finalize(self, self._items.close)
        # This is registered after Ray's own handler, so the graph stops before Ray does.
        atexit.register(self._finalize)

    def close(self) -> None:
        """Stops the source and the prefetch thread. `next_batch` then returns None."""
        atexit.unregister(self._finalize)
        self._finalize()

    def next_batch(self, epoch: int, tracker: ProgressTracker | None) -> ReadyBatch | None:
        """Blocks until the next batch of `epoch` is ready, and returns it, or None at the end.

        Skipped samples are recorded in `tracker` as done. The batch's own samples are not, since
        the caller may yet put it back. Any error closes the reader.
        """
        start = time.perf_counter()
        self.stats.queue_depth = self._items.depth
        try:
            while item := next(self._items, None):
                if item.epoch != epoch:  # It is left over from an epoch that was abandoned.
                    continue
                self._handle_reports(item, tracker)
                if item.get_batch:
                    batch = item.get_batch()
                    self._count_samples(item)
                    return ReadyBatch(batch, item.positions, item.is_last)
                if item.is_last:
                    break
            return None
        except Exception:
            self.close()
            raise
        finally:
            self.stats.wait_s += time.perf_counter() - start

    def _handle_reports(self, item: BatchItem, tracker: ProgressTracker | None) -> None:
        """Counts and logs the workers' reports. Raises if too many episodes have been skipped."""
        for report in item.reports:
            self.stats.add_report(report)
            report.log_new_warnings(self._warned_datasets)
            for skipped in report.skipped:
                if tracker:
                    tracker.add(np.array(skipped.positions))
                if self._skips.add(skipped):
                    logger.warning("Skipping: %s", skipped.reason)

    def _count_samples(self, item: BatchItem) -> None:
        """Adds a batch's samples to the statistics, in all and by dataset."""
        self.stats.samples += item.size
        for index, count in Counter(item.dataset_indices.tolist()).items():
            if index in self._dataset_names:
                self.stats.datasets[self._dataset_names[index]] += count
