"""Reads batches from a source of blocks: prefetches them, and counts each when it is taken."""

import atexit
import functools
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Ints
from ingest.catalog import Catalog
from ingest.config import LoaderConfig
from ingest.delivery.batching import BatchItem, Epoch, make_batches
from ingest.delivery.collate import Batch, Collate
from ingest.delivery.meter import Meter, monitors
from ingest.delivery.prefetch import OnDemand, Prefetcher
from ingest.delivery.progress import ProgressTracker
from ingest.delivery.rank import find_rank
from ingest.delivery.receipts import Receipt, Receipts
from ingest.delivery.stats import Stats
from ingest.errors import DataError
from ingest.samples.block import BlockSource
from ingest.samples.memory import MAX_QUEUED_BATCHES, queue_bytes
from ingest.samples.report import SkipCounter, skip_cap

logger = logging.getLogger("ingest")


@dataclass(frozen=True)
class ReadyBatch:
    """A batch for the trainer, with what is needed to record its delivery."""

    batch: Batch
    positions: Ints  # Of its samples, in the plan.
    is_last: bool  # Whether it ends its epoch.
    receipt: Receipt | None


class BatchReader:
    """The one path from blocks to a trainer. Closing or dropping it stops its source."""

    def __init__(
        self, batch_size: int, collate: Collate, catalog: Catalog | None, receipts: Receipts
    ) -> None:
        """Prepares to `start`. `catalog` is None for a Ray dataset that is not from `stream`."""
        self.stats, self._meter = Stats(), Meter(catalog.split if catalog else "other", receipts)
        self._batch_size, self._collate, self._receipts = batch_size, collate, receipts
        self._dataset_names = dict(enumerate(catalog.names if catalog else ()))
        self._may_skip = catalog is not None and catalog.config.mixture.on_error == "skip"
        self._skips = SkipCounter(skip_cap(catalog) if catalog else 0)
        self._max_skips_for_a_batch = _max_skips_for_a_batch(catalog, batch_size)
        self._warned_datasets: set[str] = set()
        loader = catalog.config.loader if catalog else LoaderConfig()
        self._has_room = functools.partial(_has_room, queue_bytes(loader, find_rank().world_size))

    @property
    def workers(self) -> int:
        """The number of worker processes that make its blocks now."""
        return self._source.workers

    @property
    def can_continue(self) -> bool:
        """Whether an interrupt came while `next_batch` only waited, so that no batch was lost."""
        return self._items.was_interrupted

    def start(
        self, source: BlockSource, epochs: Iterable[Epoch], stop: Callable[[], None] | None = None
    ) -> None:
        """Starts to batch the blocks of `source`, for each of `epochs` in turn.

        A closed reader can be started again, and keeps its statistics. `close` will call `stop`,
        by default the source's, which has to wake a thread that waits for a block or an epoch.
        """
        self._source, stop = source, stop or source.stop
        receipts = self._receipts  # The thread must not refer to this reader.
        items = make_batches(
            source,
            epochs,
            self._batch_size,
            self._collate,
            self._may_skip,
            lambda: receipts.is_wanted,
        )
        self._items: Prefetcher[BatchItem] | OnDemand[BatchItem] = (
            Prefetcher(items, self._has_room, stop, source.demand)
            if source.prefetches
            else OnDemand(items, stop)
        )
        on_close = ExitStack()
        on_close.callback(self._items.close)
        for monitor in monitors:
            on_close.enter_context(monitor(self._meter))
        self._finalize = weakref.finalize(self, on_close.close)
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
        stats, meter = self.stats, self._meter
        meter.start_waiting()
        stats.queue_depth = meter.queue_depth = self._items.depth
        stats.workers = meter.workers = self.workers
        stats.max_workers = self._source.max_workers
        skipped = 0
        try:
            while item := next(self._items, None):
                if item.epoch != epoch:  # It is left over from an epoch that was abandoned.
                    continue
                self._handle_reports(item, tracker)
                if item.get_batch:
                    batch = item.get_batch()
                    self._count_samples(item)
                    return ReadyBatch(batch, item.positions, item.is_last, item.receipt)
                if item.is_last:
                    break
                skips = [skip for report in item.reports for skip in report.skipped]
                skipped += sum(len(skip.positions) for skip in skips)
                if skipped > self._max_skips_for_a_batch:
                    raise DataError(
                        f"This rank has skipped {skipped:,} samples without filling a batch, as "
                        "happens if all episodes of its shard are faulty. Run `ingest check`, and "
                        f"put them into exclude_episodes. The last fault: {skips[-1].reason}"
                    )
            return None
        except Exception:
            self.close()
            raise
        finally:
            stats.wait_s += meter.stop_waiting()

    def _handle_reports(self, item: BatchItem, tracker: ProgressTracker | None) -> None:
        """Counts and logs the workers' reports. Raises if too many episodes have been skipped."""
        for report in item.reports:
            self.stats.add_report(report)
            self._meter.add_report(report)
            report.log_new_warnings(self._warned_datasets)
            for skipped in report.skipped:
                if tracker:
                    tracker.add(np.array(skipped.positions))
                if self._skips.add(skipped):
                    logger.warning("Skipping: %s", skipped.reason)

    def _count_samples(self, item: BatchItem) -> None:
        """Adds a batch's samples to the statistics, in all and by dataset."""
        self.stats.samples += item.size
        self._meter.samples += item.size
        for index, count in Counter(item.dataset_indices.tolist()).items():
            if index in self._dataset_names:
                self.stats.datasets[self._dataset_names[index]] += count


def _max_skips_for_a_batch(catalog: Catalog | None, batch_size: int) -> int:
    """Returns after how many skips a rank would wait for ever: more than two whole epochs."""
    frames = sum(dataset.selection.frames for dataset in catalog.datasets) if catalog else 0
    passes = catalog.config.loader.passes if catalog else None
    return 2 * frames * (passes or 1) + 1000 * batch_size


def _has_room(max_bytes: int, ready: Sequence[BatchItem]) -> bool:
    """Returns whether the queue can take another batch like the last. An empty one always can."""
    if not ready:
        return True
    total = sum(item.nbytes for item in ready) + ready[-1].nbytes
    return len(ready) < MAX_QUEUED_BATCHES and total <= max_bytes
