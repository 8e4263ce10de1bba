"""One task of `check`: all faults of some episodes, by the code that streaming uses."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ingest.catalog import Catalog, DatasetEntry, StreamSpec
from ingest.catalog.curation.idle import true_ranges
from ingest.catalog.unprocessed import unprocessed_catalog
from ingest.datasets.pictures import Footage
from ingest.datasets.rows import Rows
from ingest.errors import AmbiguousDataError, ConfigError, DataError
from ingest.samples.columns import blank
from ingest.samples.numbers.checks import NumberChecks
from ingest.samples.numbers.steps import require_finite_pixels
from ingest.samples.read.pairing import pair_frames
from ingest.samples.read.reader import Reader

if TYPE_CHECKING:
    from ingest.samples.cameras.decoding import CameraDecoder

_CHUNK_BYTES = 128 << 20


@dataclass(frozen=True)
class Fault:
    episode: int | None  # None for the dataset as a whole.
    kind: str  # metadata, rows, values, video, timestamps or decode.
    message: str
    key: str | None = None  # The stored feature, where one alone is at fault.
    settings: Mapping[str, Any] = field(default_factory=dict)  # That would pass it.
    needs_choice: bool = False  # Its message names two settings, and the user has to pick one.
    stream: str | None = None  # The stream, where one alone is at fault.
    # Where the episode also has sound samples: [start, stop] of the rows that start the others.
    rows: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class Findings:
    faults: list[Fault] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)  # These episodes stream all the same.


@dataclass(frozen=True)
class Portion:
    episode_slots: list[int]
    deep: bool


@dataclass(frozen=True)
class Subject:
    """One dataset to check."""

    plain: Catalog  # Its `unprocessed_catalog`.
    streams: Mapping[str, StreamSpec]  # As configured.
    numbers: NumberChecks | None  # With its windows and transforms, unless those cannot work.

    @property
    def dataset(self) -> DatasetEntry:
        return self.plain.datasets[0]


def check_episodes(subject: Subject, portion: Portion) -> Findings:
    checker = _Checker(subject, portion.deep)
    for episode_slot in portion.episode_slots:
        checker.check(episode_slot)
    return Findings(checker.faults, checker.warnings)


class _Checker:
    def __init__(self, subject: Subject, deep: bool) -> None:
        self._dataset, self._catalog = subject.dataset, subject.plain
        self._configured, self._numbers = subject.streams, subject.numbers
        self._deep, self._files = deep, Reader(subject.plain).files
        self._cameras: dict[str, tuple[Catalog, Reader, CameraDecoder]] = {}
        self._episode = 0
        self.faults: list[Fault] = []
        self.warnings: list[Fault] = []

    def check(self, episode_slot: int) -> None:
        dataset = self._dataset
        self._episode = int(dataset.episodes.index[episode_slot])
        rows = self._rows(episode_slot)
        if rows is not None:
            self._check_numbers(rows, episode_slot)
        footage: dict[str, Footage] = {}
        for key, camera in dataset.cameras.items():
            if rows is None and not camera.is_video:  # Its images may be stored with the rows.
                continue
            with self._noting("video" if camera.is_video else "rows", key):
                footage[key] = dataset.source.footage(self._files, episode_slot, camera)
                if warning := footage[key].warning:
                    self.warnings.append(Fault(self._episode, "video", warning, key))
        if rows is None:
            return
        try:
            pair_frames(dataset, rows.seconds, footage)
        except DataError as error:
            self._note("timestamps", error)
        for name, binding in dataset.bindings.items():
            key = binding.feature.key
            if key in footage:
                with self._noting("decode", key, name):
                    self._decode(name, episode_slot, footage[key].count)

    def _rows(self, episode_slot: int) -> Rows | None:
        """Reads each stream alone if they fail together, so that one fault hides no other."""
        dataset = self._dataset
        try:
            rows = dataset.rows(self._files, episode_slot)
        except DataError:
            try:
                rows = dataset.with_streams([]).rows(self._files, episode_slot)
            except DataError as error:
                self._note("rows", error)
                return None
            for name, binding in dataset.bindings.items():
                with self._noting("rows", binding.feature.key):
                    own = _only(dataset, name).rows(self._files, episode_slot)
                    rows.values.update(own.values)
                    rows.absent.update(own.absent)
        return rows

    def _check_numbers(self, rows: Rows, episode_slot: int) -> None:
        needed = {key for key, feature in self._dataset.features.items() if not feature.is_camera}
        if self._numbers is None or not needed <= rows.values.keys():
            return
        try:
            found = list(self._numbers.faults(rows, episode_slot))
        except ConfigError as error:  # A transform's, which the other episodes would only repeat.
            message = str(error).removeprefix(f"Dataset {self._dataset.name!r}: ")
            self.faults.append(Fault(None, "metadata", message))
            self._numbers = None
            return
        selection = self._dataset.selection
        selected = selection.length[selection.episode_slot == episode_slot].sum() if found else 0
        for own in found:
            is_bad = np.isin(np.arange(len(rows.seconds)), own.frames)
            bad = np.transpose(true_ranges(is_bad, np.zeros(1, np.int64))).tolist()
            self.faults.append(
                Fault(
                    self._episode,
                    "rows" if own.is_absent else "values",
                    own.message,
                    own.key,
                    own.settings,
                    stream=own.stream,
                    rows=list(map(tuple, bad)) if is_bad.sum() < selected else [],
                )
            )

    def _decode(self, name: str, episode_slot: int, count: int) -> None:
        """The first and last frame, or with `deep` all, whatever the timestamps say."""
        if name not in self._cameras:
            from ingest.samples.cameras.decoding import CameraDecoder

            own = unprocessed_catalog(self._catalog, _only(self._dataset, name))
            decoder = CameraDecoder(own.streams, own.config.loader)
            self._cameras[name] = own, Reader(own, self._files), decoder
        own, reader, decoder = self._cameras[name]
        frames = np.arange(count) if self._deep else np.unique([0, count - 1])
        step = max(1, _CHUNK_BYTES // own.sample_bytes)
        for part in np.split(frames, range(step, len(frames), step)):
            episode_slice = reader.read_frames(own.datasets[0], episode_slot, name, part)
            cameras = {name: blank(own.columns[name], len(part))}
            decoder.decode_into(episode_slice, cameras)
            require_finite_pixels(self._configured, episode_slice, cameras)

    def _note(
        self, kind: str, error: DataError, key: str | None = None, stream: str | None = None
    ) -> None:
        needs_choice = isinstance(error, AmbiguousDataError)
        fault = Fault(self._episode, kind, str(error), key, error.settings, needs_choice, stream)
        if fault not in self.faults[-8:]:
            self.faults.append(fault)

    @contextmanager
    def _noting(self, kind: str, key: str, stream: str | None = None) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self._note(kind, error, key, stream)


def _only(dataset: DatasetEntry, name: str) -> DatasetEntry:
    """The dataset with one stream, and no timestamp check."""
    return dataclasses.replace(dataset.with_streams([name]), skip_timestamp_check=True)
