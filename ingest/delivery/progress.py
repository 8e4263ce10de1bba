"""Which positions a rank has delivered, and the data state that says so."""

from collections.abc import Iterable

import numpy as np

from ingest.arrays import Ints
from ingest.plan.ranges import Ranges, as_pairs
from ingest.plan.shards import Progress, RankShard
from ingest.plan.state import DataState


class ProgressTracker:
    """Its record stays small, since it counts whole rounds and lists only what is beyond them."""

    def __init__(self, start: DataState, shard: RankShard) -> None:
        self.start, self.shard = start, shard
        self._progress: Progress = shard.first_round, []
        self._recent: list[Ints] = []

    def add(self, positions: Ints) -> None:
        """Records positions that were handed to the trainer, or skipped."""
        self._recent.append(positions - self.start.first_position)
        if len(self._recent) > 256 + len(self._progress[1]) // 16:
            self._compact()

    @property
    def progress(self) -> Progress:
        self._compact()
        return self._progress

    def progress_after(self, positions: Ints) -> Progress:
        """Returns what the progress would be with these positions too, and does not record them."""
        return self.shard.advance(self.progress, positions - self.start.first_position)

    def state(self, progress: Iterable[tuple[int, Progress]] | None = None) -> DataState:
        """The data state, given some ranks and the progress of each. By default, this rank's."""
        if progress is None:
            progress = [(self.shard.rank, self.progress)]
        return self.start.with_done(self.shard.delivered(progress))

    def learn(self, state: DataState) -> None:
        """For ranks that read one graph: takes in what the others delivered, to close the gaps."""
        number, ahead = self.progress
        self._progress = number, as_pairs(Ranges(ahead) | Ranges(state.done))
        self._recent.append(np.empty(0, np.int64))

    def _compact(self) -> None:
        if self._recent:
            self._progress = self.shard.advance(self._progress, np.concatenate(self._recent))
            self._recent = []
