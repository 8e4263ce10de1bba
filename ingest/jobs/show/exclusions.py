"""Finds which episodes an override can still leave out of a run."""

import numpy as np

from ingest.catalog import Catalog
from ingest.config import Config


def excluded_by(config: Config) -> dict[str, tuple[int, list[int]]]:
    """Returns each dataset's number and `exclude_episodes`, by its name."""
    datasets = enumerate(zip(config.mixture.names(), config.mixture.datasets, strict=True))
    return {name: (number, list(entry.exclude_episodes)) for number, (name, entry) in datasets}


def with_one_episode(catalog: Catalog, excluded: dict[str, tuple[int, list[int]]]) -> set[str]:
    """Returns the datasets that train on one episode, whose exclusion would be refused."""
    return {
        d.name
        for d in catalog.datasets
        if d.name in excluded
        if len(np.setdiff1d(d.episodes.index[d.selection.episode_slots], excluded[d.name][1])) == 1
    }
