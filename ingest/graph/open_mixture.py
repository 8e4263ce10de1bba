"""`ingest.OpenMixture`: describes and reads both splits of a mixture that is opened only once."""

import copy
from typing import TYPE_CHECKING, Any

from ingest.catalog import Split
from ingest.catalog.reuse import OpenDatasets
from ingest.config import ConfigLike, as_config
from ingest.config.curation import transform_name
from ingest.config.imports import SearchPath
from ingest.delivery.batches import Batches
from ingest.delivery.batching import Epoch
from ingest.delivery.collate import Device, Format, make_collate
from ingest.delivery.rank import find_rank
from ingest.errors import ConfigError
from ingest.graph.cluster.address import has_cluster
from ingest.plan.commits import config_for_resuming
from ingest.plan.state import SavedState
from ingest.plan.state_io import read_state, require_all_ranks
from ingest.plan.work import PlannedWork
from ingest.samples.describe import describe_catalog, summary_line
from ingest.samples.pipeline import Pipeline
from ingest.samples.serving.robot import describe_robots
from ingest.samples.trial import try_user_code

if TYPE_CHECKING:
    from ray.data import Dataset


class OpenMixture:
    """A config's datasets, opened once for a whole run. It can be pickled.

    `ingest.describe` and `ingest.stream` each read the metadata and apply the curation rules
    again, which takes long for a large or remote mixture. These methods give the same results.

    Args:
        config: The mixture, its streams and the loader's settings.

    Attributes:
        config: That config, with absolute paths.

    Raises:
        ConfigError: The config asks for what the datasets lack.
        DataError: A dataset's metadata is damaged.
    """

    def __init__(self, config: ConfigLike) -> None:
        self._search_path = SearchPath()  # The first attribute, so that it is unpickled first.
        self.config = as_config(config).with_absolute_paths()
        self._datasets = OpenDatasets(self.config)
        self._gops: dict[Split, list[int]] = {}
        self._tried_code: list[str | None] = []  # Pickled too, so no trainer tries it again.

    def __repr__(self) -> str:
        return f"<OpenMixture: {summary_line(self._datasets.catalog(self.config, 'train'))}>"

    def with_config(self, config: ConfigLike) -> "OpenMixture":
        """Returns the mixture of another config, which is opened only if that is necessary.

        Args:
            config: Any config. The datasets stay open if it differs only in `train`, in the
                statistics, the hook or the transforms, or in the loader's order and workers.

        Returns:
            A new mixture. This one is unchanged.
        """
        config = as_config(config).with_absolute_paths()
        if not self._datasets.fits(config):
            return OpenMixture(config)
        mixture = copy.copy(self)
        mixture.config = config
        return mixture

    def describe(self, *, split: Split = "train") -> dict[str, Any]:
        """Describes what a split would deliver.

        Args:
            split: "train" or "validation".

        Returns:
            What `ingest.describe` does.
        """
        return describe_catalog(self._datasets.catalog(self.config, split))

    def robots(self) -> dict[str, Any]:
        """Describes each dataset for serving without it: its keys, rate, windows and statistics.

        Returns:
            JSON data by dataset name. An entry is the `robot` of `ingest.Preprocessor`.

        Raises:
            ConfigError: Statistics are missing.
        """
        return describe_robots(self._datasets.catalog(self.config, "train"))

    def validate(self, *, split: Split = "train", state: SavedState | None = None) -> None:
        """Plans a split without starting Ray, and logs the datasets' warnings.

        The config's hook and transforms are tried on one sample, and raise their own errors.

        Args:
            split: "train" or "validation".
            state: A saved data state to resume from.

        Raises:
            ConfigError: The statistics or `state` do not fit the config.
            DataError: A dataset's files are missing or damaged.
        """
        pipeline = self._plan(split, state)
        pipeline.catalog.warn()
        pipeline.log_changes()

    def stream(self, *, split: Split = "train", state: SavedState | None = None) -> "Dataset":
        """Returns a split's samples as a Ray dataset. It starts Ray if necessary.

        Args:
            split: "train" or "validation".
            state: A saved data state, whose samples are left out.

        Returns:
            What `ingest.stream` does.

        Raises:
            IngestError: As for `ingest.stream`.
        """
        from ingest.graph.stream import build_stream  # Imported late, because it imports Ray.

        return build_stream(self._plan(split, state))

    def batches(
        self,
        *,
        split: Split = "train",
        state: SavedState | None = None,
        format: Format = "torch",
        device: Device = None,
    ) -> Batches:
        """Starts to make all of a split's batches in the background, for a run with one trainer.

        Args:
            split: "train" or "validation".
            state: A saved data state, whose samples are left out.
            format: "torch" for tensors, with lists for text, or "numpy" for arrays.
            device: Where the tensors go.

        Returns:
            What `ingest.batches` does for `stream`. With `loader.decode_workers: 0`, a thread makes
            the samples, and Ray is not started.

        Raises:
            ConfigError: This process is one of several ranks, or as for `validate`.
        """
        from ingest.graph.loader import start_blocks  # Imported late, because it imports torch.

        if split == "train" and find_rank().world_size > 1:
            raise ConfigError(
                "This process is one of several ranks, and each would get the same samples. Use "
                "ingest.loader, or give the mixture's stream() to Ray Train."
            )
        pipeline, collate = self._plan(split, state).for_ranks(1), make_collate(format, device)
        shard = pipeline.shard(pipeline.plan)
        source = start_blocks(pipeline, PlannedWork(shard), prefetches=True)
        epoch = Epoch.for_shard(shard, shard.batch_size)
        return Batches(source, shard.batch_size, collate, pipeline, shard, epoch)

    def _plan(self, split: Split, state: SavedState | None) -> Pipeline:
        """Plans what `state` leaves of a split. The state may pin other commits than the config."""
        saved = None if state is None else read_state(state)
        require_all_ranks(state)
        config = config_for_resuming(self.config, saved, warn=False)
        if self._datasets.fits(config):
            catalog, gops = self._datasets.catalog(config, split), self._gops.get(split)
            pipeline = Pipeline(self.config, split, state, catalog=catalog, gops=gops)
            self._gops[split] = pipeline.gops
        else:
            pipeline = Pipeline(self.config, split, state)
        code = [config.sample.hook, *map(transform_name, config.sample.transforms)]
        if code != self._tried_code:
            try_user_code(pipeline.catalog, pipeline.transforms, workers_may_differ=has_cluster())
            self._tried_code = code
        return pipeline
