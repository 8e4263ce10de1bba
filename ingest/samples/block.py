"""Defines a block of samples, and the interface of whatever makes blocks for a trainer."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from ingest.plan.work import Work
from ingest.samples.demand import Demand
from ingest.samples.numbers.transforms import Values
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report


@dataclass(frozen=True)
class Block:
    """The samples that one worker task makes. An empty one only carries a report or a size."""

    columns: Values  # Arrays of shape [samples, ...], by name.
    report: Report = field(default_factory=Report)
    epoch: int = 0
    epoch_size: int | None = None  # Sent once a sampler has ended: how many indices it gave.

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())


class BlockSource(Protocol):
    """An iterable of blocks, in the order they finish: from the Ray graph, or this process."""

    prefetches: bool  # Whether a background thread should iterate it, ahead of the trainer.
    demand: Demand  # Its reader records here when the trainer waits.

    @property
    def workers(self) -> int:
        """How many worker processes make its blocks now."""

    @property
    def max_workers(self) -> int:
        """How many it may grow to, as far as that is known yet."""

    def __iter__(self) -> Iterator[Block]: ...

    def stop(self) -> None:
        """Ends the iteration and frees the workers. Thread-safe."""


class PersistentSource(BlockSource, Protocol):
    """A source that can keep its workers between epochs, as with `persistent_workers` in torch."""

    def start_epoch(self, work: Work) -> bool:
        """Switches to `work`, and abandons earlier epochs. Returns False if it cannot take more."""


class StartBlocks(Protocol):
    """A function that starts making one rank's blocks, such as `graph.loader.start_blocks`."""

    def __call__(
        self,
        pipeline: Pipeline,
        work: Work,
        world_size: int,
        *,
        is_persistent: bool = False,
    ) -> PersistentSource:
        """Starts making the blocks of `work`.

        `world_size` ranks share the CPUs. With `is_persistent`, the source accepts further epochs
        through `start_epoch`, and reports the size of each whose sampler has no length.
        """
