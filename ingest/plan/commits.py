"""Keeps each hf:// dataset at one commit for a whole run."""

from collections.abc import Mapping

from ingest.catalog.parallel import for_each_dataset_once, naming_dataset
from ingest.config import Config, ConfigLike, as_config
from ingest.datasets.choose import open_store
from ingest.plan.migration import with_saved_split
from ingest.plan.state import DataState, HubCommit, SavedState
from ingest.plan.state_io import read_state


def pin_commits(config: ConfigLike, state: SavedState | None = None) -> Config:
    """Pins each hf:// dataset to a commit, so that all uses of the config see the same files.

    Args:
        config: The config. A dataset that already has a `commit` keeps it.
        state: A saved data state. Its commits take precedence over the revisions' current ones. If
            the run began with release 0.1, the result also has that run's validation split.

    Returns:
        The config with a `commit` for each hf:// dataset.

    Raises:
        ConfigError: The Hub has no such dataset, revision or commit.
    """
    config = as_config(config)
    config = config_for_resuming(config, None if state is None else read_state(state), warn=False)
    names = config.mixture.names()

    def resolve(number: int) -> HubCommit | None:
        with naming_dataset(names[number]):
            store = open_store(config, number)
        return HubCommit(path=store.location, commit=store.commit) if store.commit else None

    found = zip(names, for_each_dataset_once(config, resolve), strict=True)
    return with_commits(config, {name: commit for name, commit in found if commit})


def config_for_resuming(config: Config, saved: DataState | None, *, warn: bool = True) -> Config:
    """Returns the config with the commits and the validation split that a data state records."""
    if saved is None:
        return config
    return with_commits(with_saved_split(config, saved, warn=warn), saved.commits)


def with_commits(config: Config, commits: Mapping[str, HubCommit]) -> Config:
    """Pins each dataset that has no commit yet, if `commits` has its name and the same path."""
    changes = {}
    for number, name in enumerate(config.mixture.names()):
        dataset, known = config.mixture.datasets[number], commits.get(name)
        if known and known.path == dataset.path and not dataset.commit:
            changes[f"mixture.datasets.{number}.commit"] = known.commit
    return config.replace(changes) if changes else config
