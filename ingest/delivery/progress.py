"""Records which positions of the plan a rank has delivered, and makes a data state of that."""

from collections.abc import Iterable

import numpy as np

from ingest.arrays import Ints
from ingest.plan.ranges import Ranges, as_pairs
from ingest.plan.rank_shard import Progress, RankShard
from ingest.plan.state import DataState


class ProgressTracker:
    """One rank's delivered positions, on top of those in the data state `start`.

    A *round* is one block for each rank. The record, a `Progress`, stays small: it is the number of
    rounds that this rank has completed, and the ranges of positions that it has beyond those.
    """

    def __init__(self, start: DataState, shard: RankShard) -> None:
        self.start, self.shard, self._numbering = start, shard, start.numbering()
        self._progress: Progress = shard.first_round, []
        self._recent: list[Ints] = []  # Positions that are not in `_progress` yet.

    def add(self, positions: Ints) -> None:
        """Records positions that were handed to the trainer, or skipped."""
        self._recent.append(positions)
        if len(self._recent) > 256 + len(self._progress[1]) // 16:
            self._compact()

    @property
    def progress(self) -> Progress:
        """The rounds that this rank has completed, and its ranges of positions beyond those."""
        self._compact()
        return self._progress

    def progress_after(self, positions: Ints) -> Progress:
        """Returns what the progress would be with these positions too, without recording them."""
        return self._advance(self.progress, positions)

    def state(self, progress: Iterable[tuple[int, Progress]] | None = None) -> DataState:
        """Returns the data state, given pairs of (rank, progress). The default is this rank's."""
        if progress is None:
            progress = [(self.shard.rank, self.progress)]
        return self.start.with_done(self.shard.delivered(progress))

    def merge(self, state: DataState) -> None:
        """Adds the positions that are done in `state`, which covers all ranks.

        Ranks that share one graph get arbitrary blocks, so each rank's own record is full of gaps.
        Filling those keeps it small.
        """
        rounds, ahead = self.progress
        self._progress = rounds, as_pairs(Ranges(ahead) | Ranges(state.done))
        self._recent.append(np.empty(0, np.int64))  # Makes `_compact` count the rounds again.

    def _compact(self) -> None:
        """Folds the recently added positions into `_progress`. That is too slow per batch."""
        if self._recent:
            self._progress = self._advance(self._progress, np.concatenate(self._recent))
            self._recent = []

    def _advance(self, progress: Progress, positions: Ints) -> Progress:
        dealt = self._numbering.dealt(positions - self.start.first_position)
        return self.shard.advance(progress, dealt)
