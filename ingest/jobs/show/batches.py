"""The batches and samples of a report."""

from dataclasses import dataclass, field
from typing import Any

from ingest.jobs.show.outliers import Outlier
from ingest.samples.numbers.transforms import Values


@dataclass(frozen=True)
class ShownSample:
    """One sample of a step, and where it is in its batch."""

    rank: int
    dataset: str
    episode_index: int
    frame_index: int
    batch: int  # Its batch's number in `ShowReport.batches`.
    row: int
    outlier: Outlier | None

    @property
    def score(self) -> float:
        return self.outlier.score if self.outlier else 0.0

    def identity(self) -> dict[str, Any]:
        keys = "rank", "dataset", "episode_index", "frame_index"
        return {key: getattr(self, key) for key in keys}


@dataclass(frozen=True)
class ShownBatch:
    """One batch of a step. `columns` is None if the step is too large to make all of it."""

    rank: int
    loss: float | None
    samples: list[ShownSample]
    columns: Values | None = field(repr=False)
