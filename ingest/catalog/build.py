"""Opens a mixture's metadata, and refuses what cannot work before any worker starts."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from ingest.catalog.bindings import Binding, FeatureResolver, MissingSourceError
from ingest.catalog.curation.marks import mark_frames
from ingest.catalog.dimension_order import BoundDataset, first_conflict
from ingest.catalog.parallel import for_each_dataset, io_map, naming_dataset
from ingest.catalog.selection import Selection, Split, episodes_to_use, require_frames, select
from ingest.catalog.streams import STANDARD_COLUMNS, Column, StreamSpec, unify
from ingest.config import Config, DatasetConfig, StreamConfig, limits
from ingest.datasets.choose import open_extras, open_source
from ingest.datasets.episodes import EpisodeTable
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import Info
from ingest.datasets.rows import Rows, read_rows
from ingest.datasets.source import DatasetSource
from ingest.datasets.tasks import listed_texts
from ingest.errors import ConfigError, nearest
from ingest.storage.files import Store

logger = logging.getLogger("ingest")
T = TypeVar("T")


@dataclass(frozen=True)
class DatasetEntry:
    """One dataset of the mixture, with what it inherits filled in."""

    number: int  # Its number in the config, and a sample's `dataset_index`.
    name: str
    config: DatasetConfig
    source: DatasetSource
    episodes: EpisodeTable
    selection: Selection
    training_frames: int  # Whichever split `selection` is of.
    bindings: dict[str, Binding]  # Lacks the optional streams that this dataset lacks.
    tolerance_s: float
    skip_timestamp_check: bool | str
    left_out: dict[str, str]  # Features that "every stream" lacks, each with the reason.
    camera_lag: dict[str, int]  # By stored key, of the cameras that are used and have one.
    table_warnings: list[str]

    @property
    def store(self) -> Store:
        return self.source.store

    @property
    def info(self) -> Info:
        return self.source.info

    def rows(self, files: FileCache, episode_slot: int) -> Rows:
        """An episode's rows, with the features that the streams need."""
        return read_rows(files, self.source, self.features, episode_slot)

    @cached_property
    def tasks(self) -> list[str]:
        """Every instruction that a row may have."""
        texts = [text for own in self.source.task_table.texts.values() for text in own]
        if self.config.task_from == "episode_table":
            texts += listed_texts(self.episodes)
        return list(dict.fromkeys(texts))

    @property
    def warnings(self) -> list[str]:
        """What the metadata holds that the samples will not."""
        found = [*self.source.warnings, *self.table_warnings]
        if self.left_out:
            listed = "; ".join(f"{key!r} {reason}" for key, reason in self.left_out.items())
            found.append(
                f"samples leave out some features: {listed}. List sample.streams to say that the "
                "others are all you need."
            )
        if files := self.episodes.unfinished_files:
            found.append(f"the episodes in {' and '.join(files[:4])} are left out as unfinished.")
        listed_tasks = listed_texts(self.episodes)
        if listed_tasks and not (
            self.source.task_table.are_lists_informative or self.config.task_from
        ):
            found.append(
                f"the episode table's tasks, such as {listed_tasks[0]!r}, are not in the task "
                "table, whose text is used. Set task_from: task_table or episode_table to choose."
            )
        return found

    @cached_property
    def features(self) -> dict[str, Feature]:
        """The stored features that some stream needs, by stored key."""
        return {p.feature.key: p.feature for b in self.bindings.values() for p in b.parts}

    @cached_property
    def cameras(self) -> dict[str, Feature]:
        """Those of `features` that are cameras, sorted by key."""
        return {
            key: self.features[key] for key in sorted(self.features) if self.features[key].is_camera
        }

    def with_streams(self, streams: Collection[str]) -> "DatasetEntry":
        """The dataset with only these of its streams, so that no other camera's file is opened."""
        bindings = {name: b for name, b in self.bindings.items() if name in streams}
        return replace(self, bindings=bindings)


@dataclass(frozen=True)
class Catalog:
    config: Config
    datasets: tuple[DatasetEntry, ...]
    streams: dict[str, StreamSpec]
    split: Split = "train"

    @property
    def names(self) -> list[str]:
        return [dataset.name for dataset in self.datasets]

    @property
    def follows_frame_weights(self) -> bool:
        """A finite or unshuffled stream has each frame alike, and so has validation."""
        loader = self.config.loader
        return loader.passes is None and loader.shuffle and self.split != "validation"

    @cached_property
    def columns(self) -> dict[str, Column]:
        """Everything that a sample holds, before a hook adds to it."""
        columns = {k: c for stream in self.streams.values() for k, c in stream.columns().items()}
        return columns | STANDARD_COLUMNS

    @property
    def sample_bytes(self) -> int:
        return sum(
            math.prod(column.shape)
            * (64 if column.dtype == "str" else np.dtype(column.dtype).itemsize)
            for column in self.columns.values()
        )

    @property
    def weights(self) -> list[float]:
        """What each dataset's share of the samples is proportional to."""
        weights: list[float] = []
        for dataset in self.datasets:
            frames, weight = dataset.selection.frames, dataset.config.weight
            if weight is None or frames == 0:
                weight = frames
            elif self.config.loader.passes is not None:
                # A dataset of weight 0 may be in the mixture only to be validated on.
                weight = frames if weight or self.split == "validation" else 0
            weights.append(weight)
        return weights

    @property
    def has_cameras(self) -> bool:
        return any(stream.is_camera for stream in self.streams.values())

    def warn(self, *, has_sampler: bool = False) -> None:
        """Logs what the config and each dataset's metadata hold that the samples will not."""
        if self.split != "validation" and (ignored := self._ignored_weights(has_sampler)):
            logger.warning("Warning: %s", ignored)
        for dataset in self.datasets:
            for warning in dataset.warnings:
                logger.warning("Warning: Dataset %r: %s", dataset.name, warning)
            is_unheeded = dataset.selection.is_weighted and not self.follows_frame_weights
            if is_unheeded and self.split != "validation":
                logger.warning(
                    "Warning: Dataset %r: with loader.passes or without shuffling, every frame "
                    "comes equally often, so frame_weight only leaves out those of weight 0.",
                    dataset.name,
                )

    def _ignored_weights(self, has_sampler: bool) -> str | None:
        weights = [dataset.config.weight for dataset in self.datasets]
        if has_sampler:
            has_frame_weights = any(dataset.selection.is_weighted for dataset in self.datasets)
            if has_frame_weights or (len(weights) > 1 and None not in weights):
                return (
                    "A sampler alone chooses the frames, so weight and frame_weight do not apply. "
                    "To follow them, build it from ingest.dataset(config).frame_weights()."
                )
        elif self.config.loader.passes is not None and sum(map(bool, weights)) > 1:
            return (
                "With loader.passes every frame comes equally often, so the datasets' weights "
                "only leave out those of weight 0."
            )
        return None


def open_catalog(config: Config, split: Split = "train") -> Catalog:
    """Reads metadata, side tables and the columns that rules need. No video is opened."""
    if split not in ("train", "validation", "all"):
        raise ConfigError(f"split is {split!r}. Use 'train', 'validation' or 'all'.")
    names = config.mixture.names()
    datasets = for_each_dataset(config, lambda n: open_dataset(config, n, names[n], split))
    if not any(dataset.selection.frames for dataset in datasets):
        raise ConfigError(
            "The validation split is empty. Set mixture.validation_fraction and use datasets of "
            "two or more episodes, or list some that are in use in validation_episodes."
        )
    return replace(join_datasets(config, datasets), split=split)


def join_datasets(
    config: Config, datasets: Sequence[DatasetEntry], *, partial: bool = False
) -> Catalog:
    """`partial` says that these are only some datasets, which may lack an optional stream."""
    configs = stream_configs(config) or _every_stream(datasets)
    if partial:
        configs = {k: c for k, c in configs.items() if any(k in m.bindings for m in datasets)}
    _check_rates(config, datasets, configs)
    transformed = {dataset.name for dataset in datasets if dataset.config.transform}
    streams = {
        name: unify(
            name,
            stream,
            {m.name: m.bindings[name] for m in datasets if name in m.bindings},
            transformed,
        )
        for name, stream in configs.items()
    }
    if conflict := first_conflict(
        configs, [BoundDataset(d.name, d.config, d.bindings) for d in datasets]
    ):
        raise ConfigError(str(conflict))
    taken = set(STANDARD_COLUMNS)
    for name, stream in streams.items():
        if clash := taken & set(stream.columns()):
            raise ConfigError(
                f"A sample would have {clash.pop()!r} twice. Give the stream {name!r} another name."
            )
        taken |= set(stream.columns())
    catalog = Catalog(config, tuple(datasets), streams)
    for what, size, limit in (
        ("sample", catalog.sample_bytes, limits.SAMPLE_BYTES),
        ("batch", catalog.sample_bytes * config.loader.batch_size, limits.BATCH_BYTES),
    ):
        if size > limit:
            raise ConfigError(
                f"One {what} would take {size / 2**30:,.1f} GiB, over the limit of {limit >> 30} "
                "GiB. Lower the cameras' size, the windows or loader.batch_size."
            )
    return catalog


def stream_configs(config: Config) -> dict[str, StreamConfig] | None:
    """The configured streams, less those that only restate a column that every sample has."""
    streams = config.sample.streams
    if not streams:
        return None
    # No standard column holds floats, or has named dimensions.
    of_checks = {"float_dtype", "allow_nonfinite", "allow_name_mismatch", "allow_unlike_units"}
    kept = {
        name: stream
        for name, stream in streams.items()
        if name not in STANDARD_COLUMNS
        or stream.model_dump(exclude_defaults=True, exclude=of_checks)
    }
    return kept or {"timestamp": StreamConfig(float_dtype="float32")}


def open_dataset(
    config: Config, number: int, name: str, split: Split, *, applies_rules: bool = True
) -> DatasetEntry:
    """Without `applies_rules`, no data file is read, and no frame is left out for its content."""
    mixture, dataset = config.mixture, config.mixture.datasets[number]
    with naming_dataset(name):
        source = open_source(config, number)
        extras = open_extras(source, FileCache(config.loader))
        for table in dataset.tables:
            extras.table(table)
        names = FeatureResolver(source.info, dataset, extras)
        bindings, left_out = _bind(config, dataset, names)
        used = {binding.feature.key: binding.feature for binding in bindings.values()}
        lags = {key: lag for key, lag in names.camera_lag().items() if key in used}
        source.read_metadata(sorted(key for key, feature in used.items() if feature.is_video))
        episodes, marks = source.episodes, None
        slots = episodes_to_use(episodes, dataset)
        if applies_rules:
            marks = mark_frames(config, source, names, extras, slots, io_map(config))
        selection = training = select(episodes, dataset, mixture, split, lags.values(), marks)
        if split != "train":
            training = select(episodes, dataset, mixture, "train", lags.values(), marks)
        if split != "validation":
            require_frames(selection, episodes)
        entry = DatasetEntry(
            number=number,
            name=name,
            config=dataset,
            source=source,
            episodes=episodes,
            selection=selection,
            training_frames=training.frames,
            bindings=bindings,
            left_out=left_out,
            camera_lag=lags,
            table_warnings=extras.warnings(slots),
            tolerance_s=_inherit(dataset.tolerance_s, mixture.tolerance_s),
            skip_timestamp_check=_inherit(
                dataset.skip_timestamp_check, mixture.skip_timestamp_check
            ),
        )
        for task in dataset.prompts:
            if task not in entry.tasks:
                raise ConfigError(
                    f"prompts lists {task!r}, which is not one of its tasks. "
                    + nearest(task, entry.tasks)
                )
        return entry


def _inherit(own: T | None, default: T) -> T:
    return default if own is None else own


def _bind(
    config: Config, dataset: DatasetConfig, names: FeatureResolver
) -> tuple[dict[str, Binding], dict[str, str]]:
    """Each stream's binding, and the features that are left out though nobody chose so."""
    streams = stream_configs(config)
    left_out = {} if streams else names.left_out()
    streams = streams or dict.fromkeys(names.default_streams(), StreamConfig())
    for setting in ("sources", "delta_dims", "poses", "rescale"):
        for name in getattr(dataset, setting):
            if name not in streams:
                raise ConfigError(
                    f"{setting} lists {name!r}, which is not a stream. {nearest(name, streams)}"
                )
    rate = None if isinstance(config.sample.fps, str) else config.sample.fps
    bindings = {}
    for name, stream in streams.items():
        try:
            bindings[name] = names.bind(name, stream, rate)
        except MissingSourceError:
            # A source that is named for this very dataset is meant to exist.
            if not stream.optional or name in dataset.sources:
                raise
    return bindings, left_out


def _every_stream(datasets: Sequence[DatasetEntry]) -> dict[str, StreamConfig]:
    holders = {name: dataset.name for dataset in datasets for name in dataset.bindings}
    for dataset in datasets:
        for name, holder in holders.items():
            if name not in dataset.bindings:
                raise ConfigError(
                    f"Dataset {dataset.name!r} lacks {name!r} or switches it off, but {holder!r} "
                    "has it, and no sample.streams means every stream. List the streams you "
                    "need in sample.streams, or rename them to match."
                )
    return dict.fromkeys(holders, StreamConfig())


def _check_rates(
    config: Config, datasets: Sequence[DatasetEntry], streams: dict[str, StreamConfig]
) -> None:
    if config.sample.fps is not None:
        return
    for name, stream in streams.items():
        rates = {m.info.fps: m.name for m in datasets if name in m.bindings}
        if any(stream.window or ()) and len(rates) > 1:
            listed = " and ".join(f"{d!r} at {fps:g} fps" for fps, d in list(rates.items())[:4])
            raise ConfigError(
                f"The window of {name!r} would span unlike times in {listed}. Set sample.fps: "
                "native to count each dataset's own frames, or a rate in Hz to resample."
            )
