"""Makes logged batches again, and proves by their checksums that they are what the run had."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ingest.catalog import Catalog
from ingest.config.imports import import_callable
from ingest.delivery.sample_log.layout import Entry
from ingest.delivery.sample_log.source import Source
from ingest.errors import DataError
from ingest.jobs.show.source import open_pipeline, recorded_config
from ingest.plan.plan import Samples, epoch_seed
from ingest.samples.checksums import Checksum, sample_checksums
from ingest.samples.maker import BlockMaker
from ingest.samples.mapping import MapSample
from ingest.samples.numbers.transforms import Values
from ingest.samples.report import Report
from ingest.samples.user_code import has_user_code

_UNCHECKED = "These are the step's frames, but their values could not be checked."
_OBJECT_NOTE = (
    "sample.transforms had a Python object, which a file cannot hold, so they are left out. "
    f"{_UNCHECKED} Give the transforms by import path, here as an override or in the next run."
)
_RANDOM_NOTE = (
    "The run's own code draws random numbers that cannot be drawn again, so sample.transforms "
    f"are left out. {_UNCHECKED} A transform that draws from its `rng` argument is shown exactly."
)
_INEXACT_NOTE = (
    "These are the step's frames as they come out now. Their values differ from what it saw."
)
_MAPPED_NOTE = "The samples are shown as map_sample got them, since {}."


class Rebuilder:
    """Rebuilds the batches of one `Source`. `notes` says what falls short of what they were."""

    def __init__(self, source: Source, folder: str, overrides: Sequence[str], exact: bool) -> None:
        config = recorded_config(source, folder, overrides)
        self._source, self._is_exact = source, exact
        self.notes = dict.fromkeys([source.note] if source.note else [])  # As an ordered set.
        self._lacks_transforms = any(str(t).startswith("<") for t in config.sample.transforms)
        if self._lacks_transforms:
            config = config.replace({"sample.transforms": []})
            self.notes[_OBJECT_NOTE] = None
        self._pipeline = open_pipeline(source, config)
        self.catalog = self._pipeline.catalog

    def numbers(self, entry: Entry) -> Values:
        """Returns which frames a batch had, and their numbers before the hook. It decodes nothing.

        Raises:
            DataError: They are not the frames that were logged.
        """
        samples = self._samples(entry)
        columns = _make(self._numbers_maker, samples)
        if _checksum(columns).frames != entry.expected.frames:
            # A hook may have renumbered them.
            whole = _make(self._maker, samples) if has_user_code(self._pipeline) else columns
            if _checksum(whole).frames != entry.expected.frames:
                raise DataError("Its positions now lead to other frames than they did.")
        return columns

    def whole(self, entry: Entry) -> Values:
        """Returns a batch as the step got it, or else adds to `notes` how it differs.

        Raises:
            DataError: Its values have changed, and the caller wants them exact.
        """
        samples = self._samples(entry)
        if entry.mapped and (mapped := self._mapped(entry, samples)):
            return mapped
        for columns in _attempts(self._maker, samples):
            checksum = _checksum(columns)
            if checksum == entry.expected or self._lacks_transforms:
                return columns
        if has_user_code(self._pipeline) and _checksum(_make(self._maker, samples)) != checksum:
            self.notes[_RANDOM_NOTE] = None
            return _make(self._maker_of(self._with_settings(transforms=())), samples)
        if self._is_exact:
            raise DataError(
                "Its frames come out with other values than they had. The datasets' files, the "
                "statistics or the transforms have changed, or this machine decodes or resizes "
                "otherwise. To see the frames as they are now, add --inexact."
            )
        self.notes[_INEXACT_NOTE] = None
        return columns

    def _samples(self, entry: Entry) -> Samples:
        positions, pipeline = entry.position_array(), self._pipeline
        if entry.indices is not None:
            seed = epoch_seed(self.catalog, entry.epoch)
            indexed = pipeline.plan.indexed(0, np.array(entry.indices, np.int64), seed)
            return replace(indexed, position=positions)
        plan = pipeline.plan_for_epoch(entry.epoch)
        ascending, order = np.unique(positions, return_inverse=True)
        found = plan.at(ascending - plan.state.first_position)
        slots, frames = found.episode_slot[order], found.frame[order]
        return Samples(positions, found.dataset[order], slots, frames, found.seed)

    def _mapped(self, entry: Entry, samples: Samples) -> Values | None:
        """Returns the batch after its `map_sample`, if that can be run again to the same result."""
        if self._source.replay is None:
            if not self._source.note:
                self.notes[_MAPPED_NOTE.format("the run did not record that function")] = None
            return None
        try:
            for mapped in _attempts(self._maker_of(self.catalog, self._map_sample), samples):
                if _checksum(mapped).values == entry.mapped:
                    return Values(getattr(self._map_sample, "readable", dict)(mapped))
            reason = "the trainer's code now gives other results than it did"
        except Exception as error:  # Another project's code may fail in any way.
            reason = (
                f"the trainer's code for them cannot run here ({type(error).__name__}: {error}). "
                "Run this command in the trainer's environment to see its results"
            )
        self.notes[_MAPPED_NOTE.format(reason)] = None
        return None

    @cached_property
    def _map_sample(self) -> MapSample:
        replay = self._source.replay or {}
        make = import_callable(replay["call"], "the replay")
        map_sample: MapSample = make(self.catalog.config, **replay.get("args", {}))
        return map_sample

    @cached_property
    def _maker(self) -> BlockMaker:
        return self._maker_of(self.catalog)

    @cached_property
    def _numbers_maker(self) -> BlockMaker:
        catalog = self._with_settings(hook=None, transforms=())
        streams = {name: stream for name, stream in catalog.streams.items() if not stream.is_camera}
        datasets = tuple(dataset.with_streams(streams) for dataset in catalog.datasets)
        return self._maker_of(replace(catalog, streams=streams, datasets=datasets))

    def _with_settings(self, **sample: object) -> Catalog:
        changes = {f"sample.{key}": value for key, value in sample.items()}
        return replace(self.catalog, config=self.catalog.config.replace(changes))

    def _maker_of(self, catalog: Catalog, map_sample: MapSample | None = None) -> BlockMaker:
        return BlockMaker(catalog, self._pipeline.transforms, map_sample, logs_skips=False)


def _make(maker: BlockMaker, samples: Samples) -> Values:
    columns = maker.make(samples, report := Report())
    if report.skipped:
        raise DataError(f"One of its samples can no longer be read. {report.skipped[0].reason}")
    return columns


def _attempts(maker: BlockMaker, samples: Samples) -> Iterator[Values]:
    """Yields the samples as a worker makes them, and then as the trainer's process would.

    torch rounds a large sum, such as a picture's mean, by how many threads share it.
    """
    torch = sys.modules.get("torch")
    if torch and (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
        try:
            columns = _make(maker, samples)
        finally:
            torch.set_num_threads(threads)
        yield columns
    yield _make(maker, samples)


def _checksum(columns: Values) -> Checksum:
    return Checksum.of(sample_checksums(columns))
