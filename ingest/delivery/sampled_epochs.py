"""The epochs of a loader with a sampler, which is run again for each epoch on the same workers."""

import math
import queue
from collections.abc import Iterator, Sized

from ingest.catalog import Split
from ingest.config import Config
from ingest.delivery.batching import Epoch
from ingest.delivery.collate import Batch, Collate
from ingest.delivery.consistency import require_distinct_samplers
from ingest.delivery.rank import RankIdentity
from ingest.delivery.reader import BatchReader
from ingest.delivery.receipts import Origin, Receipts
from ingest.delivery.stats import Stats
from ingest.plan.samplers import Sampler
from ingest.plan.work import SamplerWork
from ingest.samples.block import PersistentSource, StartBlocks
from ingest.samples.pipeline import Pipeline

_COMPARED_EPOCHS = 3  # Each comparison of the ranks' samplers leaves a key in rank 0's store.


class SampledEpochs:
    """Implements `Loader` when it has a sampler. There is no data state."""

    def __init__(
        self,
        config: Config,
        split: Split,
        identity: RankIdentity,
        collate: Collate,
        start_blocks: StartBlocks,
    ) -> None:
        self.pipeline = Pipeline(config, split)
        self.reader: BatchReader | None = None  # None while no workers are running.
        self.receipts = Receipts()
        self._identity, self._collate, self._start_blocks = identity, collate, start_blocks
        self._batch_size = config.loader.batch_size
        self._epoch = Epoch(-1)
        self._source: PersistentSource | None = None

    def count_batches(self, sampler: Sampler) -> int:
        """Returns the number of batches in one epoch of a sampler or a batch sampler."""
        if not isinstance(sampler, Sized):
            raise TypeError("The loader has no length, since its sampler has none.")
        is_batch_sampler = hasattr(sampler, "batch_size") and hasattr(sampler, "sampler")
        return len(sampler) if is_batch_sampler else math.ceil(len(sampler) / self._batch_size)

    def run_epoch(self, sampler: Sampler) -> Iterator[Batch]:
        """Yields one epoch's batches. As with a DataLoader, this abandons an unfinished epoch."""
        indices = self.pipeline.run_sampler(sampler)
        if self._epoch.number + 1 < _COMPARED_EPOCHS:
            require_distinct_samplers(self.pipeline, indices, self._identity)
        if indices.total == 0:
            return
        self._epoch.is_abandoned = True
        epoch = self._epoch = Epoch(self._epoch.number + 1, indices.total)
        work = SamplerWork(indices, epoch.number)
        if not (self.reader and self._source and self._source.start_epoch(work)):
            self.close()
            self.reader = self._start_workers(work)
        self._epoch_queue.put(epoch)
        reader = self.reader
        reader.stats = Stats()
        self.receipts.start(Origin(self.pipeline, self._identity.rank, self._identity.world_size))
        by_position = None if indices.total is None else next(indices.chunks(indices.total))
        while not epoch.is_abandoned and (ready := reader.next_batch(epoch.number, None)):
            if ready.receipt and by_position is not None:
                ready.receipt.indices = by_position[ready.positions]
            self.receipts.add(ready.receipt)
            try:
                yield ready.batch
            except GeneratorExit:
                if reader.stats.samples == len(ready.positions):  # It was the epoch's first batch.
                    self.receipts.mark_peeked(ready.receipt)
                raise
            if ready.is_last:
                return

    def close(self) -> None:
        """Stops the workers. The next epoch starts new ones."""
        if self.reader:
            self.reader.close()
        self.reader = self._source = None

    def reset(self) -> None:
        """Stops the workers after the rank has changed. There is no progress to discard."""
        self.close()

    def _start_workers(self, work: SamplerWork) -> BatchReader:
        """Starts a persistent source on `work`, and a reader of the epochs in `_epoch_queue`."""
        ranks = max(self._identity.world_size, work.indices.replicas)
        source = self._source = self._start_blocks(self.pipeline, work, ranks, is_persistent=True)
        epochs = self._epoch_queue = queue.SimpleQueue[Epoch | None]()

        def stop() -> None:
            epochs.put(None)
            source.stop()

        reader = BatchReader(self._batch_size, self._collate, self.pipeline.catalog, self.receipts)
        reader.start(source, iter(epochs.get, None), stop)
        return reader
