"""What passes from the workers to a trainer: blocks, from any source."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from ingest.plan.work import Work
from ingest.samples.numbers.transforms import Values
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report


@dataclass(frozen=True)
class Block:
    """Samples as columns. A block with no columns only brings its report or its epoch's size."""

    columns: Values
    report: Report = field(default_factory=Report)
    epoch: int = 0
    epoch_size: int | None = None  # Sent once a sampler has ended: how many indices it gave.

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))


class BlockSource(Protocol):
    """Blocks in the order in which they are finished. The graph is one such source."""

    def __iter__(self) -> Iterator[Block]: ...

    def stop(self) -> None:
        """Ends the iteration and frees the workers. Any thread may call it."""


class RefillableSource(BlockSource, Protocol):
    """A source that waits for more work when it has run out."""

    def refill(self, work: Work) -> bool:
        """Drops what is left of earlier epochs, and takes up `work`. False if it cannot."""


class StartBlocks(Protocol):
    """Starts making one rank's blocks. `world_size` ranks share the CPUs."""

    def __call__(
        self,
        pipeline: Pipeline,
        work: Work,
        block_size: int,
        world_size: int,
        *,
        is_refillable: bool = False,
    ) -> RefillableSource: ...
