"""A loader's way through a sampler, which is run afresh for each epoch on the same workers."""

import math
import queue
from collections.abc import Iterator, Sized

from ingest.catalog import Split
from ingest.config import Config
from ingest.delivery.batching import Epoch
from ingest.delivery.collate import Batch, Collate
from ingest.delivery.feed import Feed, Stats
from ingest.delivery.identity import RankIdentity
from ingest.delivery.progress_store import first_claim, name_for
from ingest.errors import ConfigError
from ingest.plan.samplers import Sampler, SamplerIndices, SamplerWork
from ingest.samples.block import Block, RefillableSource, StartBlocks
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import skip_cap

_COMPARED_EPOCHS = 3  # Each comparison of the ranks' samplers leaves a key in rank 0's store.


class SampledEpochs:
    def __init__(
        self, config: Config, split: Split, who: RankIdentity, collate: Collate, start: StartBlocks
    ) -> None:
        self.pipeline = Pipeline(config, split)
        self.feed: Feed | None = None
        self._split, self._who, self._collate, self._start_blocks = split, who, collate, start
        self._batch_size = config.loader.batch_size
        self._epoch = Epoch(-1)
        self._source: _SourceOfEpochs | None = None

    def length(self, sampler: Sampler) -> int:
        if not isinstance(sampler, Sized):
            raise TypeError("The loader has no length, since its sampler has none.")
        gives_batches = hasattr(sampler, "batch_size") and hasattr(sampler, "sampler")
        return len(sampler) if gives_batches else math.ceil(len(sampler) / self._batch_size)

    def run(self, sampler: Sampler) -> Iterator[Batch]:
        """One epoch. As with a DataLoader, starting it abandons any that is under way."""
        indices = self.pipeline.run_sampler(sampler)
        if self._epoch.number + 1 < _COMPARED_EPOCHS:
            self._refuse_a_shared_sampler(indices)
        if indices.total == 0:
            return
        self._epoch.is_abandoned = True
        epoch = self._epoch = Epoch(self._epoch.number + 1, indices.total)
        work = indices.work(epoch.number)
        if not (self.feed and self._source and self._source.add(epoch, work)):
            self.close()
            self.feed = self._start(epoch, work)
        feed = self.feed
        feed.stats = Stats()
        while not epoch.is_abandoned and (taken := feed.take(epoch.number, None)):
            yield taken.batch
            if taken.is_last:
                return

    def close(self) -> None:
        if self.feed:
            self.feed.close()
        self.feed = self._source = None

    def start_over(self) -> None:
        self.close()

    def _start(self, epoch: Epoch, work: SamplerWork) -> Feed:
        pipeline, indices = self.pipeline, work.indices
        sharers = max(self._who.world_size, indices.replicas)
        blocks = self._start_blocks(pipeline, work, indices.block_size, sharers, is_refillable=True)
        source = self._source = _SourceOfEpochs(blocks, epoch)
        names, cap = pipeline.catalog.names, skip_cap(pipeline.catalog)
        prefetches = pipeline.catalog.config.loader.decode_workers != 0
        return Feed(
            source, source.epochs(), self._batch_size, self._collate, names, cap, prefetches
        )

    def _refuse_a_shared_sampler(self, indices: SamplerIndices) -> None:
        if self._split != "train" or indices.replicas > 1 or not (digest := indices.digest()):
            return
        rank, name = self._who.rank, name_for("sampler", self.pipeline.plan.state.to_dict(), digest)
        first = int(first_claim(name, str(rank), self._who.world_size))
        if first != rank:
            raise ConfigError(
                f"The samplers of ranks {first} and {rank} give the same indices, so each batch "
                "would be trained on more than once. Use a DistributedSampler, or seed each "
                "rank's sampler differently. If this is meant, pass rank=0 and world_size=1."
            )


class _SourceOfEpochs:
    """A source of blocks, and the epochs that it has been given, for the thread that cuts them."""

    def __init__(self, blocks: RefillableSource, first: Epoch) -> None:
        self._blocks, self.workers = blocks, getattr(blocks, "workers", 0)
        self._epochs: queue.SimpleQueue[Epoch | None] = queue.SimpleQueue()
        self._epochs.put(first)

    def __iter__(self) -> Iterator[Block]:
        return iter(self._blocks)

    def epochs(self) -> Iterator[Epoch]:
        return iter(self._epochs.get, None)

    def add(self, epoch: Epoch, work: SamplerWork) -> bool:
        is_taken = self._blocks.refill(work)
        if is_taken:
            self._epochs.put(epoch)
        return is_taken

    def stop(self) -> None:
        self._epochs.put(None)
        self._blocks.stop()
