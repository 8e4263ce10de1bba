"""A source of blocks that needs no Ray, for `loader.decode_workers: 0`."""

import threading
from collections import deque
from collections.abc import Iterator

from ingest.plan.work import Work
from ingest.samples.block import Block
from ingest.samples.maker import BlockMaker
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report


class InProcessBlocks:
    """A `PersistentSource` that makes each block in the iterating thread, in the plan's order."""

    workers = 0

    def __init__(
        self, pipeline: Pipeline, work: Work, is_persistent: bool = False, prefetches: bool = False
    ) -> None:
        self.prefetches = prefetches
        self._pipeline, self._is_persistent = pipeline, is_persistent
        self._next_work = deque([work], maxlen=1)
        self._stopped = threading.Event()

    def __iter__(self) -> Iterator[Block]:
        pipeline = self._pipeline
        maker = BlockMaker(
            pipeline.catalog, pipeline.transforms, pipeline.map_sample, uses_caches=True
        )
        while self._next_work:
            work, size = self._next_work.pop(), 0
            for spec in work:
                if self._stopped.is_set():
                    return
                if self._next_work:  # The consumer has abandoned this epoch.
                    break
                report, size = Report(), size + spec.stop - spec.start
                with report.timing("plan"):
                    samples = pipeline.samples(spec)
                yield Block(maker.make(samples, report), report, spec.epoch)
            if self._is_persistent:
                yield Block({}, epoch=work.epoch, epoch_size=size)

    def start_epoch(self, work: Work) -> bool:
        self._next_work.append(work)
        return True

    def stop(self) -> None:
        self._stopped.set()
