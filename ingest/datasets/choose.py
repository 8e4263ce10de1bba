"""Opens a dataset of the mixture as the source that its format needs."""

from ingest.config import Config
from ingest.config.fields import absolute
from ingest.config.imports import import_callable
from ingest.datasets.file_cache import FileCache
from ingest.datasets.inferred import settled_info
from ingest.datasets.lerobot.info import read_info
from ingest.datasets.lerobot.lance import LanceSource
from ingest.datasets.lerobot.source import LeRobotSource
from ingest.datasets.source import DatasetSource
from ingest.errors import ConfigError
from ingest.storage.files import Store


def open_store(config: Config, number: int) -> Store:
    """A dataset's folder. One on the Hub is fixed at a commit, which no later push changes."""
    dataset = config.mixture.datasets[number]
    options = {**config.mixture.storage_options, **(dataset.storage_options or {})}
    return Store(absolute(dataset.path), options).pin_commit(dataset.commit)


def open_source(config: Config, number: int) -> DatasetSource:
    """Returns a source that knows its features, and has yet to read the rest of its metadata."""
    source = _as_declared(config, number)
    source.info = settled_info(source, lambda: FileCache(config.loader))
    return source


def _as_declared(config: Config, number: int) -> DatasetSource:
    dataset, store = config.mixture.datasets[number], open_store(config, number)
    if dataset.format is None:
        info = read_info(store, dataset.pixels)
        return (LanceSource if info.is_lance else LeRobotSource)(store, dataset, info)
    kind = import_callable(dataset.format, "format")
    if not (isinstance(kind, type) and issubclass(kind, DatasetSource)):
        raise ConfigError(f"format {dataset.format!r} is no source. Subclass ingest.EpisodeSource.")
    if lacking := sorted(kind.__abstractmethods__):
        raise ConfigError(f"format {dataset.format!r} lacks the methods {lacking}. Write them.")
    return kind(store, dataset)  # type: ignore[call-arg]
