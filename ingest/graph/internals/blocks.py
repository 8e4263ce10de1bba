"""A rank's side of taking blocks from the executor."""

from collections.abc import Generator
from typing import Any

import ray
from ray.data import DataIterator
from ray.data.block import BlockAccessor


class WholeBlocks:
    """A stream's blocks as they finish.

    `iter_batches` would hold each back until the next had come, and drop the empty ones, which
    report what was skipped.
    """

    def __init__(self, source: DataIterator) -> None:
        self._source = source
        if (dataset := getattr(source, "_base_dataset", None)) is None:  # A shard.
            self._bundles, _, self._executor = source._to_ref_bundle_iterator()
            return
        # Not through the iterator, which would wait here for the first block.
        self._executor = dataset._current_executor = dataset._create_executor()
        self._bundles = dataset._build_bundle_iterator(self._executor)
        self._executor.set_external_consumer_bytes(0)

    def __iter__(self) -> Generator[Any, None, None]:
        try:
            for bundle in self._bundles:
                for reference in bundle.block_refs:
                    yield BlockAccessor.for_block(ray.get(reference)).to_arrow()
        finally:
            self.stop()

    def stop(self) -> None:
        """From any thread. A shard's graph stops once every rank's has."""
        if ray.is_initialized():
            self._source._on_iteration_end(self._executor)
