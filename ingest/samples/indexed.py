"""Makes samples by index, in the caller's process, with the same code as the workers."""

import operator
import os
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from ingest.arrays import Floats
from ingest.catalog import Split
from ingest.config import ConfigLike, as_config
from ingest.errors import DataError
from ingest.plan.plan import epoch_seed
from ingest.samples.describe import summary_line
from ingest.samples.maker import BlockMaker
from ingest.samples.mapping import Sample
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report
from ingest.samples.trial import try_user_code

# Whoever looks at a few samples wants each soon, so only their own frames are decoded. After so
# many it is a training loop, which will want the rest of each GOP too.
_BROWSED_SAMPLES = 128


def dataset(config: ConfigLike, *, split: Split = "train") -> "IndexedDataset":
    """Returns the config's samples by index, without Ray, for notebooks and plain DataLoaders.

    The config's hook and transforms are tried on one sample first, and raise their own errors.

    Args:
        config: The mixture and its streams. Weights, `passes` and `shuffle` do not apply.
        split: "train", "validation" or "all".

    Returns:
        A sequence of samples. Indices count the selected frames of all datasets in config order,
        as a sampler's do. A sample's `position` is -1, as it has no place in a stream.

    Raises:
        ConfigError: The config asks for what the datasets lack.
        DataError: A dataset's metadata is damaged.
    """
    config = as_config(config)
    pipeline = Pipeline(config, split)
    pipeline.catalog.warn()
    try_user_code(pipeline.catalog, pipeline.transforms)
    return IndexedDataset(pipeline)


class IndexedDataset:
    """A map-style dataset, which `ingest.dataset` makes.

    A sample is a dict of NumPy values, with `str` for text. A DataLoader collates those.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._makers: dict[int, BlockMaker] = {}  # By process id.
        self._warned: set[str] = set()
        self._epoch = self._made = 0

    def set_epoch(self, epoch: int) -> None:
        """Reseeds the augmentations and paraphrases. Call it before DataLoader workers start.

        Args:
            epoch: Any number. The same one gives the same samples.
        """
        self._epoch = epoch

    def frame_weights(self) -> Floats:
        """Returns how often each index comes in the endless stream, scaled to average 1.

        That is its dataset's share of the samples, divided among the frames by `frame_weight`.
        """
        by_dataset = []
        for dataset in self._pipeline.catalog.datasets:
            selection, share = dataset.selection, dataset.config.weight
            frames = np.ones(selection.frames) if selection.weights is None else selection.weights
            if len(frames):
                by_dataset.append(frames / frames.sum() * (len(frames) if share is None else share))
        weights: Floats = np.concatenate(by_dataset)
        return weights / weights.mean()

    def __len__(self) -> int:
        return self._pipeline.plan.frames

    def __getitem__(self, index: SupportsIndex) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Sample]:
        """Makes several samples at once. Those of one GOP share its decoding.

        Args:
            indices: The samples' indices, in any order.

        Returns:
            A sample for each index.

        Raises:
            IndexError: An index is out of range. Negative ones count from the end.
            DataError: A sample's episode is faulty. That is so even with `on_error: skip`, since
                no other sample may stand in for the one that was asked for.
        """
        wanted = np.array([self._validate_index(index) for index in indices], np.int64)
        if not len(wanted):
            return []
        seed = epoch_seed(self._pipeline.catalog, self._epoch)
        samples = self._pipeline.plan.indexed(0, wanted, seed)
        samples.position[:] = wanted  # For hooks and augmentations, which are seeded by it.
        report = Report()
        columns = self._maker().make(samples, report, keeps_gops=self._made >= _BROWSED_SAMPLES)
        self._made += len(wanted)
        if report.skipped:
            skipped = report.skipped[0]
            remedy = "Add the episode to exclude_episodes."
            if skipped.is_partial:
                remedy = "A sample that is asked for by its index cannot be skipped."
            raise DataError(f"{skipped.reason} {remedy}")
        columns["position"] = np.full(len(wanted), -1)
        report.log_new_warnings(self._warned)
        return [{name: column[at] for name, column in columns.items()} for at in range(len(wanted))]

    def __repr__(self) -> str:
        return f"<IndexedDataset: {summary_line(self._pipeline.catalog)}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_makers": {}}

    def _validate_index(self, index: SupportsIndex) -> int:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"The index is {number}, but {len(self)} frames are selected.")
        return number % len(self)

    def _maker(self) -> BlockMaker:
        """Returns this process's block maker. A forked worker has none of its parent's threads."""
        if os.getpid() not in self._makers:
            catalog, transforms = self._pipeline.catalog, self._pipeline.transforms
            self._makers[os.getpid()] = BlockMaker(catalog, transforms, uses_caches=True)
        return self._makers[os.getpid()]
