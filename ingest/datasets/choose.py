"""Opens a dataset of the mixture as the source that its format needs."""

import copy
import importlib
import inspect
from collections.abc import Collection
from typing import Any

from ingest.arrays import Ints
from ingest.config import Config, DatasetConfig
from ingest.config.fields import absolute
from ingest.config.imports import import_callable
from ingest.datasets.corrections import with_corrections
from ingest.datasets.custom import CustomSource
from ingest.datasets.episode_source import EpisodeSource
from ingest.datasets.extras import Extras
from ingest.datasets.file_cache import FileCache
from ingest.datasets.inferred import with_stored_shapes
from ingest.datasets.lerobot import diagnosis
from ingest.datasets.lerobot.extras import LeRobotExtras
from ingest.datasets.lerobot.lance import LanceSource
from ingest.datasets.lerobot.meta import read_info, read_listing
from ingest.datasets.lerobot.parquet_source import ParquetSource
from ingest.datasets.lerobot.source import LeRobotSource
from ingest.datasets.recordings import layouts
from ingest.datasets.source import DatasetSource
from ingest.errors import ConfigError, DataError, SetupError, did_you_mean
from ingest.storage.files import Store

# The class of each format of recordings, in `ingest.datasets.FORMAT.source`. It is imported late,
# since its library is in the extra of the format's name.
_RECORDINGS = {
    "hdf5": "Hdf5Source",
    "zarr": "ZarrSource",
    "rlds": "RldsSource",
    "mcap": "McapSource",
}


def open_store(config: Config, number: int) -> Store:
    """Returns a dataset's folder. One on the Hub is pinned to a commit, so no push changes it."""
    dataset = config.mixture.datasets[number]
    options = {**config.mixture.storage_options, **(dataset.storage_options or {})}
    return Store(absolute(dataset.path), options).pin_commit(dataset.commit)


def open_source(config: Config, number: int) -> DatasetSource:
    """Returns a source that knows its features. Call its `read_metadata` for the episodes."""
    dataset, store = config.mixture.datasets[number], open_store(config, number)
    source = _open_format(config, store, dataset)
    _require_stated_rate(source)
    info = with_stored_shapes(source, FileCache(config.loader))
    source.info = with_corrections(info, dataset.pictures, source.picture_hints)
    return source


def is_lerobot(store: Store) -> bool:
    """Returns whether a path holds a LeRobot dataset."""
    return store.exists(diagnosis.INFO)


def resembles_dataset(names: Collection[str]) -> bool:
    """Returns whether the entries of a folder that is no dataset suggest that it was meant as one.

    `open_source` then explains what is wrong with it.
    """
    return diagnosis.suggests_recordings(names)


def open_extras(source: DatasetSource, files: FileCache) -> Extras:
    """Returns the lookup of a source's undeclared features."""
    return (LeRobotExtras if isinstance(source, LeRobotSource) else Extras)(source, files)


def listed_lengths(store: Store) -> Ints:
    """Returns the episode lengths that a folder lists, even if it cannot be opened as a source."""
    return read_listing(store, read_info(store, {}), [], skip_unfinished=True).to_table().length


def _open_format(config: Config, store: Store, dataset: DatasetConfig) -> DatasetSource:
    name = dataset.format
    if name in (None, "lerobot"):
        try:
            return _open_lerobot(store, dataset)
        except DataError:  # Looking only now spares a LeRobot dataset any further request.
            if name or is_lerobot(store) or not (name := layouts.recognise(store)):
                raise
    assert name
    if name in _RECORDINGS:
        source: DatasetSource = _construct(
            _import_built_in(name), name, store, dataset, config.loader
        )
        return source
    if not {":", "."} & {*name}:
        raise ConfigError(
            f"format {name!r} is neither built in nor a package.module:Class. "
            + did_you_mean(name.lower(), ["lerobot", *_RECORDINGS])
        )
    return _open_custom(store, dataset, name)


def _require_stated_rate(source: DatasetSource) -> None:
    """Raises if `fps` is set, and the format has timestamps of another rate."""
    dataset, info = source.config, source.info
    if dataset.fps and abs(dataset.fps - info.fps) > 1e-6:
        raise ConfigError(
            f"fps is {dataset.fps:g}, but {info.declared_in} states {info.fps:g}. Remove fps. To "
            "resample the windows, set sample.fps."
        )


def _open_lerobot(store: Store, dataset: DatasetConfig) -> DatasetSource:
    info = read_info(store, dataset.pixels)
    if dataset.format_args:
        raise ConfigError("It has format_args, but LeRobot's format takes none. Remove them.")
    source = (LanceSource if info.is_lance else ParquetSource)(store, dataset, info)
    source.shares_files = info.is_lance or info.is_v3
    return source


def _import_built_in(name: str) -> Any:
    try:
        module = importlib.import_module(f"ingest.datasets.{name}.source")
    except ModuleNotFoundError as error:
        raise SetupError(
            f"Reading the format {name} needs the package {error.name}. Run "
            f"`pip install 'ingest[{name}]'` on every node."
        ) from None
    return getattr(module, _RECORDINGS[name])


def _open_custom(store: Store, dataset: DatasetConfig, path: str) -> DatasetSource:
    """Constructs the class at an import path."""
    kind = import_callable(path, "format")
    if not (isinstance(kind, type) and issubclass(kind, EpisodeSource | DatasetSource)):
        raise ConfigError(f"format {path!r} is no source. Subclass ingest.EpisodeSource.")
    if missing := sorted(kind.__abstractmethods__):
        raise ConfigError(f"format {path!r} lacks the methods {missing}. Write them.")
    source = _construct(kind, path, store, dataset)
    return CustomSource(store, dataset, source) if isinstance(source, EpisodeSource) else source


def _construct(kind: Any, name: str, store: Store, dataset: DatasetConfig, *more: object) -> Any:
    """Calls a source's class with the store, the dataset, `more`, and then the `format_args`."""
    signature = inspect.signature(kind)
    try:
        signature.bind(store, dataset, *more, **dataset.format_args)
    except TypeError as error:
        accepted = [
            parameter.name
            for at, parameter in enumerate(signature.parameters.values())
            if parameter.kind is parameter.KEYWORD_ONLY
            or (parameter.kind is parameter.POSITIONAL_OR_KEYWORD and at > 1 + len(more))
        ]
        listed = ", ".join(accepted) or "no arguments from the config"
        advice = f"Its __init__ takes {listed}. Correct one of the two."
        if name in _RECORDINGS:
            advice = f"It takes {listed}. Correct format_args."
        raise ConfigError(f"format_args do not fit {name!r}: {error}. {advice}") from None
    # The copy keeps a source that edits its arguments from changing the config and the cache keys.
    return kind(store, dataset, *more, **copy.deepcopy(dataset.format_args))
