"""A source of blocks that needs no Ray, for `loader.decode_workers: 0`."""

import threading
from collections import deque
from collections.abc import Callable, Iterator

from ingest.plan.work import BlockSpec, Work
from ingest.samples.block import Block
from ingest.samples.demand import Demand
from ingest.samples.maker import BlockMaker
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report


def make_block(
    pipeline: Pipeline,
    maker: BlockMaker,
    spec: BlockSpec,
    is_wanted: Callable[[], bool] = lambda: True,
) -> Block:
    """Plans and makes one block. Raises `BlockCancelled` if `is_wanted` turns false meanwhile."""
    report = Report()
    with report.timing("plan"):
        samples = pipeline.samples(spec)
    columns = maker.make(samples, report, is_wanted, keeps_gops=not spec.is_urgent)
    report.samples = len(columns.get("position", ()))
    return Block(columns, report, spec.epoch)


class InProcessBlocks:
    """A `PersistentSource` that makes each block in the iterating thread, in the plan's order."""

    workers = max_workers = 0

    def __init__(
        self,
        pipeline: Pipeline,
        work: Work,
        is_persistent: bool = False,
        prefetches: bool = False,
        max_size: int | None = None,
    ) -> None:
        """With a `max_size`, larger blocks are made in parts, of which the first is one batch."""
        self.prefetches, self.demand, self._max_size = prefetches, Demand(), max_size
        self._pipeline, self._is_persistent = pipeline, is_persistent
        self._next_work = deque([work], maxlen=1)
        self._stopped = threading.Event()

    def __iter__(self) -> Iterator[Block]:
        pipeline = self._pipeline
        maker = BlockMaker(
            pipeline.catalog,
            pipeline.transforms,
            pipeline.map_sample,
            uses_caches=True,
            logs_skips=False,
        )
        while self._next_work:
            work, size = self._next_work.pop(), 0
            specs = pipeline.urgent_tasks(work, self._max_size) if self._max_size else work
            for spec in specs:
                if self._stopped.is_set():
                    return
                if self._next_work:  # The consumer has abandoned this epoch.
                    break
                size += spec.stop - spec.start
                yield make_block(pipeline, maker, spec)
            if self._is_persistent:
                yield Block({}, epoch=work.epoch, epoch_size=size)

    def start_epoch(self, work: Work) -> bool:
        self._next_work.append(work)
        return True

    def stop(self) -> None:
        self._stopped.set()
