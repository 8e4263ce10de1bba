"""Checks whether the data state is still right after a user's own Ray Data operators.

The data state is the set of the plan's positions that were delivered. It is right as long as each
row keeps its `position`, no row is repeated, and none is dropped.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ingest.arrays import Ints
from ingest.plan.ranges import Ranges
from ingest.plan.work import Tasks
from ingest.samples.block import Block, BlockSource
from ingest.samples.numbers.transforms import Values
from ingest.samples.pipeline import Pipeline

_MAX_GAPS = 10_000
_ID_COLUMNS = ("dataset_index", "episode_index")


class AuditedSource:
    """Wraps a `BlockSource`, and checks each block. It sets `problem`, and never raises."""

    def __init__(self, source: BlockSource, pipeline: Pipeline, tasks: Tasks) -> None:
        self._source, self._pipeline, self._tasks = source, pipeline, tasks
        self.workers, self.max_workers = source.workers, source.max_workers
        self.prefetches, self.demand = source.prefetches, source.demand
        self._first_position = pipeline.plan.state.first_position
        # Both count positions from `_first_position`.
        self._seen = Ranges(pipeline.plan.state.done)  # Delivered or skipped.
        self._gaps = Ranges()  # Missing within a block, and not known to be skipped.
        self.problem: str | None = None  # What an operator has done that a state cannot express.

    def __iter__(self) -> Iterator[Block]:
        """Yields the source's blocks unchanged, and checks them until it has found a problem."""
        for block in self._source:
            for skipped in block.report.skipped:
                self._seen |= Ranges.of(np.array(skipped.positions) - self._first_position)
            if len(block) and self.problem is None:
                self.problem = self._find_problem(block.columns)
            yield block

    def stop(self) -> None:
        self._source.stop()

    def mark_done(self, done: Ranges) -> None:
        """Records positions that other ranks have delivered or skipped, so they are not gaps."""
        self._seen |= done

    def _find_problem(self, columns: Values) -> str | None:
        """Records a block's positions, and returns what an operator has done wrong to it, or None.

        The text completes the sentence "An operator has …".
        """
        positions = columns.get("position")
        if positions is None or positions.ndim != 1 or positions.dtype.kind != "i":
            return "removed or replaced the column 'position', as select_columns may"
        order = np.argsort(positions)
        offsets = positions[order] - self._first_position
        if self._seen.contains(offsets).any() or (np.diff(offsets) == 0).any():
            return "repeated positions, as union and flat_map do"
        ids = {name: columns[name][order] for name in _ID_COLUMNS if name in columns}
        if not self._matches_plan(offsets, ids):
            return "given rows other positions than the plan's, as union does"
        self._seen |= Ranges.of(offsets)
        # Blocks arrive in any order, so only a position that is missing within one is a gap.
        block, row = np.divmod(offsets, self._tasks.work.block_size)
        in_one_block = (np.diff(block) == 0) & (np.diff(row // self._tasks.max_size) == 0)
        gaps = Ranges(np.stack([offsets[:-1] + 1, offsets[1:]], 1)[in_one_block])
        # A skipped episode leaves gaps too, and its report may come later, or to another rank. So
        # where there can be skips, only a great many gaps prove that rows are being dropped. Until
        # then the state is still right, but resuming from it reads the dropped rows again.
        if self._pipeline.catalog.config.mixture.on_error == "skip":
            unexplained = (self._gaps | gaps).pairs
            self._gaps = Ranges(unexplained[~self._seen.contains(unexplained[:, 0])])
            has_dropped = len(self._gaps.pairs) > _MAX_GAPS
        else:
            has_dropped = len(gaps | self._seen) > len(self._seen)  # Some gap was never delivered.
        return "dropped rows, as filter does" if has_dropped else None

    def _matches_plan(self, offsets: Ints, ids: Values) -> bool:
        """Returns whether up to 16 of the rows have the dataset and episode that the plan says.

        `offsets` are the rows' sorted positions, counted from the first position of the phase.
        `ids` has their `dataset_index` and `episode_index` columns, if those still exist.
        """
        plan, datasets = self._pipeline.plan, self._pipeline.catalog.datasets
        if offsets[0] < 0 or (plan.total is not None and offsets[-1] >= plan.total):
            return False
        checked = np.unique(np.linspace(0, len(offsets) - 1, 16).astype(int))
        planned = plan.at(offsets[checked])
        episodes = [
            datasets[d].episodes.index[r]
            for d, r in zip(planned.dataset, planned.episode_slot, strict=True)
        ]
        expected: dict[str, Any] = {"dataset_index": planned.dataset, "episode_index": episodes}
        return all(np.array_equal(values[checked], expected[name]) for name, values in ids.items())
