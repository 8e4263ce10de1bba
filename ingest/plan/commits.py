"""Keeps each hf:// dataset at one commit, and each validation split as it was, for a whole run."""

from collections.abc import Mapping

from ingest.catalog.parallel import for_each_dataset, naming_dataset
from ingest.config import Config
from ingest.datasets.choose import open_store
from ingest.plan.state import DataState, HubCommit, SavedState
from ingest.plan.state_io import read_state


def pin_commits(config: Config, state: SavedState | None = None) -> Config:
    """Fixes each hf:// dataset at a commit, so that all uses of the config see the same files.

    Args:
        config: A dataset that has a `commit` keeps it.
        state: A data state, whose commits are taken before those that the revisions have now.
            That of a run begun with release 0.1 also gives the validation split of that run.

    Returns:
        The config with a `commit` for each hf:// dataset.

    Raises:
        ConfigError: The Hub has no such dataset, revision or commit.
    """
    config = config_for_resuming(config, None if state is None else read_state(state))
    names = config.mixture.names()

    def current(number: int) -> HubCommit | None:
        with naming_dataset(names[number]):
            store = open_store(config, number)
        return HubCommit(path=store.location, commit=store.commit) if store.commit else None

    found = zip(names, for_each_dataset(config, current), strict=True)
    return with_commits(config, {name: commit for name, commit in found if commit})


def config_for_resuming(config: Config, saved: DataState | None) -> Config:
    """The config with the commits and the rounds of collection that a data state knows of."""
    if saved is None:
        return config
    datasets = []
    for name, dataset in zip(config.mixture.names(), config.mixture.datasets, strict=True):
        if name in saved.grew_at and config.mixture.validation_fraction:
            rounds = sorted({*saved.grew_at[name], *(dataset.grew_at or ())})
            dataset = dataset.model_copy(update={"grew_at": tuple(rounds)})
        datasets.append(dataset)
    mixture = config.mixture.model_copy(update={"datasets": tuple(datasets)})
    return with_commits(config.model_copy(update={"mixture": mixture}), saved.commits)


def with_commits(config: Config, commits: Mapping[str, HubCommit]) -> Config:
    """Gives the `commits`, by name, to datasets that have none and still have the same path."""
    if not commits:
        return config
    datasets = []
    for name, dataset in zip(config.mixture.names(), config.mixture.datasets, strict=True):
        known = commits.get(name)
        if known and known.path == dataset.path and not dataset.commit:
            dataset = dataset.model_copy(update={"commit": known.commit})
        datasets.append(dataset)
    mixture = config.mixture.model_copy(update={"datasets": tuple(datasets)})
    return config.model_copy(update={"mixture": mixture})
