"""Opens a mixture's datasets once, for both splits and for configs that differ only in use."""

from dataclasses import replace
from typing import Any

from ingest.catalog.build import join_split, open_dataset
from ingest.catalog.catalog import Catalog
from ingest.catalog.parallel import for_each_dataset_once
from ingest.catalog.selection import Split
from ingest.config import Config
from ingest.errors import ConfigError

# Opening a dataset reads none of these settings.
_READ_LATER: Any = {
    "mixture": {"datasets": {"__all__": {"norm_stats"}}},
    "sample": {"norm_stats", "hook", "transforms"},
    "loader": {"batch_size", "seed", "shuffle", "passes", "strict_batch_order", "run_length"}
    | {"block_size", "decode_workers"},
    "train": True,
}


class OpenDatasets:
    """The datasets of a config, with the frames of both splits selected."""

    def __init__(self, config: Config) -> None:
        names = config.mixture.names()
        self._config = config
        self._datasets = for_each_dataset_once(
            config, lambda n: open_dataset(config, n, names[n], "train", holds_out=True)
        )

    def fits(self, config: Config) -> bool:
        """Returns whether opening `config` would give these same datasets and frames."""
        ours, theirs = (each.model_dump(exclude=_READ_LATER) for each in (self._config, config))
        # Dicts are equal in any order, but a sample's streams keep the config's.
        return ours == theirs and list(self._config.sample.streams or ()) == list(
            config.sample.streams or ()
        )

    def catalog(self, config: Config, split: Split) -> Catalog:
        """Returns what `open_catalog` would, for a config that `fits`."""
        if split not in ("train", "validation"):
            raise ConfigError(f"split is {split!r}. Use 'train' or 'validation'.")
        datasets = []
        for dataset, settings in zip(self._datasets, config.mixture.datasets, strict=True):
            selection = dataset.selection if split == "train" else dataset.held_out
            assert selection is not None
            datasets.append(replace(dataset, config=settings, selection=selection, held_out=None))
        return join_split(config, datasets, split)
