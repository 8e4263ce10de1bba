"""Tells whether a stream's data state still holds after a user's own operators.

The state is the set of positions that were delivered. That is right as long as each row still
has the position that the plan gave it, once, and no rows are missing in between.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ingest.arrays import Ints
from ingest.plan.ranges import Ranges
from ingest.samples.block import Block, BlockSource
from ingest.samples.numbers.transforms import Values
from ingest.samples.pipeline import Pipeline

_MOST_GAPS = 10_000
_IDS = ("dataset_index", "episode_index")


class AuditedSource:
    """Passes on another source's blocks, and looks at each."""

    def __init__(self, source: BlockSource, pipeline: Pipeline, block_size: int) -> None:
        self._source, self._pipeline, self._block_size = source, pipeline, block_size
        self._first_position = pipeline.plan.state.first_position
        self._seen = Ranges(pipeline.plan.state.done)
        self._gaps = Ranges()
        self.problem: str | None = None  # What an operator has done that a state cannot express.

    def __iter__(self) -> Iterator[Block]:
        for block in self._source:
            for skipped in block.report.skipped:
                self._seen |= Ranges.of(np.array(skipped.positions) - self._first_position)
            if len(block) and self.problem is None:
                self.problem = self._look_at(block.columns)
            yield block

    def stop(self) -> None:
        self._source.stop()

    def learn(self, done: Ranges) -> None:
        """Takes in what other ranks have delivered or skipped."""
        self._seen |= done

    def _look_at(self, columns: Values) -> str | None:
        positions = columns.get("position")
        if positions is None or positions.ndim != 1 or positions.dtype.kind != "i":
            return "removed or replaced the column 'position', as select_columns may"
        order = np.argsort(positions)
        offsets = positions[order] - self._first_position
        if self._seen.contains(offsets).any() or (np.diff(offsets) == 0).any():
            return "repeated positions, as union and flat_map do"
        if not self._are_as_planned(offsets, {k: columns[k][order] for k in _IDS if k in columns}):
            return "given rows other positions than the plan's, as union does"
        self._seen |= Ranges.of(offsets)
        in_one_block = np.diff(offsets // self._block_size) == 0
        gaps = Ranges(np.stack([offsets[:-1] + 1, offsets[1:]], 1)[in_one_block])
        # A skipped episode leaves gaps too, and its report may come later, or to another rank. So
        # where there can be skips, only a great many gaps prove that rows are being dropped. Until
        # then the state is still right, but resuming from it reads the dropped rows again.
        if self._pipeline.catalog.config.mixture.on_error == "skip":
            unexplained = (self._gaps | gaps).pairs
            self._gaps = Ranges(unexplained[~self._seen.contains(unexplained[:, 0])])
            has_dropped = len(self._gaps.pairs) > _MOST_GAPS
        else:
            has_dropped = len(gaps | self._seen) > len(self._seen)
        return "dropped rows, as filter does" if has_dropped else None

    def _are_as_planned(self, offsets: Ints, ids: Values) -> bool:
        plan, datasets = self._pipeline.plan, self._pipeline.catalog.datasets
        if offsets[0] < 0 or (plan.total is not None and offsets[-1] >= plan.total):
            return False
        some = np.unique(np.linspace(0, len(offsets) - 1, 16).astype(int))
        planned = plan.at(offsets[some])
        episodes = [
            datasets[d].episodes.index[r]
            for d, r in zip(planned.dataset, planned.episode_slot, strict=True)
        ]
        expected: dict[str, Any] = {"dataset_index": planned.dataset, "episode_index": episodes}
        return all(np.array_equal(values[some], expected[name]) for name, values in ids.items())
