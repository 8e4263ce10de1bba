"""Describes one dataset for serving, from a run's record, its statistics or a local copy."""

import copy
import dataclasses
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

import numpy as np

from ingest.catalog import DatasetEntry, open_dataset
from ingest.catalog.build import join_datasets, stream_configs
from ingest.catalog.stream_layout import Layouts, example_batch, read_layouts
from ingest.config import Config, StreamConfig
from ingest.config.fields import absolute
from ingest.config.imports import import_callable
from ingest.datasets.features import Correction
from ingest.datasets.file_cache import FileCache
from ingest.errors import ConfigError, IngestError
from ingest.samples.numbers.transforms import ValueTransforms
from ingest.samples.serving.placeholders import Placeholder, are_close
from ingest.samples.serving.robot import Robot
from ingest.samples.serving.streams import ServedStream
from ingest.statistics.check import StatsTarget, validate_statistics
from ingest.statistics.norm_stats import StatsFiles
from ingest.statistics.provenance import transformed_examples


class ServedDataset:
    """The streams and value transforms of the robot that is served.

    With a `robot`, it reads no file. Otherwise it validates the statistics against the config, and
    never opens a remote dataset.
    """

    def __init__(self, config: Config, name: str, robot: Robot | None = None) -> None:
        self.config, self.name, self.robot = config, name, robot
        self._names = config.mixture.names()
        self.number = self._names.index(name)
        self.settings = config.mixture.datasets[self.number]
        self._files = StatsFiles(config)
        self._steps: dict[frozenset[str], ValueTransforms] = {}
        configs = stream_configs(config)
        layouts = robot.layouts if robot else self._recorded_layouts()
        if robot:
            self._check_robot(robot, configs or {})
        elif not configs or configs.keys() - layouts.keys():
            layouts |= self._local_layouts()
        configs = configs or dict.fromkeys(layouts, StreamConfig())
        if not configs:
            raise ConfigError(
                f"Dataset {name!r} is not on this disk, and the config has no sample.streams, so "
                "a policy's inputs are unknown. List them there."
            )
        self.examples = example_batch(layouts, configs)
        self.transform = self.steps(()).apply_transform
        shapes = self._real_shapes(configs, layouts)
        stored_key = {used: stored for stored, used in self.settings.rename.items()}
        self.streams: dict[str, ServedStream] = {}
        for key, stream in configs.items():
            sources = config.sources_of(self.settings, key)
            keys = frozenset(k for s in sources for k in (s.key, stored_key.get(s.key, s.key)))
            self.streams[key] = ServedStream(
                key,
                stream,
                sources,
                keys,
                layouts.get(key),
                shapes.get(key),
                self._correction(key, sources[0].key, stored_key),
            )

    def steps(self, streams: Iterable[str]) -> ValueTransforms:
        """Returns the dataset's steps, with the statistics of only these streams."""
        if (present := frozenset(streams)) not in self._steps:
            from_files = [] if self.robot else list(present)
            steps = ValueTransforms.of(self.config, self.number, self.name, from_files, self._files)
            if self.robot:
                steps = dataclasses.replace(steps, normalisers=self.robot.normalisers())
            self._steps[present] = steps
        return self._steps[present]

    def widening(self, stream: str) -> int:
        """Returns how many dimensions a stream gains when its rotations change their form."""
        return sum(pose.widening for pose in self.steps(()).poses.get(stream, ()))

    def placeholders(
        self, width: int, predicted: Collection[str], is_stored: bool
    ) -> list[Placeholder]:
        """Returns each stream's placeholder: for the transform if `is_stored`, else the hook."""
        placeholders = []
        for name, stream in self.streams.items():
            if not (is_stored and stream.is_camera):
                make = partial(stream.dummy_values, width, is_stored=is_stored)
                placeholders.append(Placeholder(name, stream.keys, make, name in predicted))
        return placeholders

    def _correction(self, stream: str, source: str, stored_keys: dict[str, str]) -> Correction:
        """Returns a stream's rotation and flip. A robot's camera gives RGB, whatever is stored."""
        turns = {
            key: Correction(False, p.rotate, p.flip) for key, p in self.settings.pictures.items()
        }
        key = stored_keys.get(source, source)
        if self.robot and stream in self.robot.streams:
            key = self.robot.streams[stream].parts[0].key
        elif (
            key.startswith("video.")
            and key not in turns
            and not self.robot
            and any(turn.moves_pixels for turn in turns.values())
        ):
            if not (dataset := self._open(self.number)):
                raise ConfigError(
                    f"Dataset {self.name!r} is not on this disk, so it is unknown which of its "
                    f"pictures {source!r} stands for. Give the stored key as the stream's source."
                )
            key = dataset.bindings[stream].feature.key if stream in dataset.bindings else key
        return turns.get(key, Correction())

    def _check_robot(self, robot: Robot, configs: dict[str, StreamConfig]) -> None:
        """Raises if the streams, or what the transform does, have changed since training."""
        for name, stream in configs.items():
            layout, bound = robot.layouts.get(name), robot.streams.get(name)
            is_same = layout and layout.sources == self.config.sources_of(self.settings, name)
            if is_same and bound:
                is_same = len(bound.offsets or ()) == len(stream.window or ())
                is_same &= bool(stream.normalize) == (name in robot.scalings)
            if not is_same:
                raise ConfigError(
                    f"The robot {self.name!r} was described with other settings for the stream "
                    f"{name!r}. Serve with the config that the policy was trained with."
                )
        if not robot.transformed:
            return
        if self.settings.transform:
            import_callable(self.settings.transform, f"the transform of {self.name!r}")
        made = transformed_examples(self.config, self.settings, robot.layouts) or {}
        for name, recorded in robot.transformed.items():
            if not are_close(np.array(made.get(name, ())), np.array(recorded)):
                raise ConfigError(
                    f"Dataset {self.name!r}: its transform {self.settings.transform!r} gives other "
                    f"values for {name!r} than in training. Restore the code that the policy was "
                    "trained with."
                )

    def _real_shapes(
        self, configs: dict[str, StreamConfig], layouts: Layouts
    ) -> dict[str, tuple[int, ...]]:
        """Returns each known stream's shape after the transform and the poses, before padding."""
        shapes = {k: v.shape for k, v in layouts.items() if v.stored_dtype and k in configs}
        if self.settings.transform:
            shapes = {}
            # It may need a stream that was added since the examples were recorded.
            with suppress(KeyError):
                made = self.examples and self.transform(copy.deepcopy(self.examples))
                shapes = {k: v.shape[2 if configs[k].window else 1 :] for k, v in made.items()}
        return {
            name: (*shape[:-1], shape[-1] + self.widening(name)) if shape else ()
            for name, shape in shapes.items()
        }

    def _recorded_layouts(self) -> Layouts:
        """Validates the statistics, and returns the stream layouts that they record.

        Stored values are compared only if the dataset's path has changed.
        """
        if not any(stream.normalize for stream in (self.config.sample.streams or {}).values()):
            return {}
        file = self._files.find(self.number, self.name)
        if file is None or file.record is None:
            return {}
        target = StatsTarget(self.config, self.number, self.name, None)
        if all(old.path != target.path for old in file.record.datasets):
            target = dataclasses.replace(
                target, dataset=self._open(self.number, applies_rules=True)
            )
        record = validate_statistics(file, target)
        return {
            name: layout
            for name, layout in (record.layouts if record else {}).items()
            if layout.sources == self.config.sources_of(self.settings, name)
        }

    def _local_layouts(self) -> Layouts:
        """Returns the stream layouts of the dataset itself, if it is on this disk."""
        if dataset := self._open(self.number):
            others = (self._open(n) for n in range(len(self._names)) if n != self.number)
            datasets = [dataset, *filter(None, others)]
            with suppress(IngestError):
                is_partial = len(datasets) < len(self._names)
                catalog = join_datasets(self.config, datasets, partial=is_partial)
                return read_layouts(catalog, dataset, FileCache(self.config.loader))
        return {}

    def _open(self, number: int, applies_rules: bool = False) -> DatasetEntry | None:
        """Opens a dataset of the mixture. Returns None if it is remote or cannot be opened."""
        if "://" not in absolute(self.config.mixture.datasets[number].path):
            with suppress(IngestError):
                name = self._names[number]
                return open_dataset(self.config, number, name, "train", applies_rules=applies_rules)
        return None
