"""Defines a block of samples, and the interface of whatever makes blocks for a trainer."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from ingest.plan.work import Work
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


class BlockSource(Protocol):
    """An iterable of blocks, in the order they finish: the Ray graph, or `InProcessBlocks`."""

    workers: int  # How many worker processes it started with.
    prefetches: bool  # Whether a background thread should iterate it, ahead of the trainer.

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
        block_size: int,
        world_size: int,
        *,
        is_persistent: bool = False,
    ) -> PersistentSource:
        """Starts making the blocks of `work`, which have up to `block_size` samples each.

        `world_size` ranks share the CPUs. With `is_persistent`, the source reports the size of each
        epoch that it finishes, and accepts another through `start_epoch`.
        """
