"""An opened mixture: its datasets with their selected frames, and the streams of a sample."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ingest.arrays import Flags
from ingest.catalog.bindings import Binding
from ingest.catalog.margins import Margins
from ingest.catalog.selection import Selection, Split
from ingest.catalog.streams import STANDARD_COLUMNS, Column, StreamSpec
from ingest.config import Config, DatasetConfig
from ingest.datasets.episodes import EpisodeTable
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import Info
from ingest.datasets.rows import Rows, read_rows
from ingest.datasets.source import DatasetSource
from ingest.datasets.tasks import listed_texts
from ingest.errors import abridged, counted
from ingest.storage.files import Store

logger = logging.getLogger("ingest")


@dataclass(frozen=True)
class DatasetEntry:
    """One opened dataset of the mixture, with its inherited settings filled in."""

    number: int  # Its number in the config, and a sample's `dataset_index`.
    name: str
    config: DatasetConfig
    source: DatasetSource
    episodes: EpisodeTable
    is_held_out: Flags  # By episode slot, whether or not the episode is in use.
    selection: Selection
    training_frames: int  # The size of the training split, even if `selection` is of another.
    bindings: dict[str, Binding]  # By stream. An optional stream that is missing has none.
    tolerance_s: float
    skip_timestamp_check: bool | str
    left_out: dict[str, str]  # Features that the default streams omit, each with the reason.
    camera_lag: dict[str, int]  # In frames, by stored key. Only used cameras with a lag are here.
    window_margins: Margins  # The frames of each episode that `whole_windows` leaves out.
    table_digests: dict[str, str]  # Of the side tables that are in use, by name.
    table_warnings: list[str]
    held_out: Selection | None = None  # The validation split, if both were asked for at once.

    @property
    def store(self) -> Store:
        return self.source.store

    @property
    def info(self) -> Info:
        return self.source.info

    def rows(self, files: FileCache, episode_slot: int) -> Rows:
        """Reads an episode's rows, with the features that the streams need."""
        return read_rows(files, self.source, self.features, episode_slot)

    @cached_property
    def tasks(self) -> list[str]:
        """Every instruction that a row may have."""
        texts = [text for listed in self.source.task_table.texts.values() for text in listed]
        if self.config.task_from == "episode_table":
            texts += listed_texts(self.episodes)
        return list(dict.fromkeys(texts))

    @property
    def warnings(self) -> list[str]:
        """Messages about what the metadata declares, but the samples will not hold."""
        found = [*self.source.warnings, *self.table_warnings]
        if self.left_out:
            listed = "; ".join(f"{key!r} {reason}" for key, reason in self.left_out.items())
            found.append(
                f"samples leave out some features: {listed}. List sample.streams to say that the "
                "others are all you need."
            )
        if files := self.episodes.unfinished_files:
            found.append(f"the episodes in {' and '.join(files[:4])} are left out as unfinished.")
        if slots := self.episodes.skipped_slots:
            numbers = self.episodes.index[list(slots)].tolist()
            found.append(
                f"on_error: skip leaves out {counted(len(slots), 'episode')} that cannot be read "
                f"({abridged(numbers, 8)}). Episode {numbers[0]}: {self.episodes.faults[slots[0]]}"
            )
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
        return {key: feature for key, feature in sorted(self.features.items()) if feature.is_camera}

    def with_streams(self, streams: Collection[str]) -> "DatasetEntry":
        """Returns a copy with only these streams, so that no other camera's file is opened."""
        bindings = {name: b for name, b in self.bindings.items() if name in streams}
        return replace(self, bindings=bindings)


@dataclass(frozen=True)
class Catalog:
    """The opened datasets of one split, and the streams that their samples share."""

    config: Config
    datasets: tuple[DatasetEntry, ...]
    streams: dict[str, StreamSpec]
    split: Split = "train"

    @property
    def names(self) -> list[str]:
        return [dataset.name for dataset in self.datasets]

    @property
    def follows_frame_weights(self) -> bool:
        """Whether `frame_weight` applies. It does not to finite, unshuffled or validation data."""
        loader = self.config.loader
        return loader.passes is None and loader.shuffle and self.split != "validation"

    @cached_property
    def columns(self) -> dict[str, Column]:
        """Everything that a sample holds, before a hook adds to it."""
        columns = {k: c for stream in self.streams.values() for k, c in stream.columns().items()}
        return columns | STANDARD_COLUMNS

    @property
    def sample_bytes(self) -> int:
        """The size of one sample in memory."""
        return sum(column.nbytes for column in self.columns.values())

    @property
    def weights(self) -> list[float]:
        """Each dataset's weight, to which its share of the samples is proportional."""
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
        """Logs each dataset's warnings, and any weights that will have no effect."""
        messages = [f"Dataset {d.name!r}: {text}" for d in self.datasets for text in d.warnings]
        if self.split != "validation":
            messages += self._ignored_weights(has_sampler)
        for message in messages:
            logger.warning("Warning: %s", message)

    def _ignored_weights(self, has_sampler: bool) -> Iterator[str]:
        """Yields a warning for each kind of weight that a sampler or the loader overrides."""
        weights = [dataset.config.weight for dataset in self.datasets]
        weighted = [dataset.name for dataset in self.datasets if dataset.selection.is_weighted]
        if has_sampler and (weighted or (len(weights) > 1 and None not in weights)):
            yield (
                "A sampler alone chooses the frames, so weight and frame_weight do not apply. "
                "To follow them, build it from ingest.dataset(config).frame_weights()."
            )
        elif self.config.loader.passes is not None and sum(map(bool, weights)) > 1:
            yield (
                "With loader.passes every frame comes equally often, so the datasets' weights "
                "only leave out those of weight 0."
            )
        for name in () if self.follows_frame_weights else weighted:
            yield (
                f"Dataset {name!r}: with loader.passes or without shuffling, every frame comes "
                "equally often, so frame_weight only leaves out those of weight 0."
            )
