"""One task of `check`: all faults of some episodes, by the code that streaming uses."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ingest.blocks.columns import blank
from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.plain import plain_catalog
from ingest.errors import AmbiguousDataError, DataError
from ingest.plan.plan import Samples
from ingest.read.episode_frames import EpisodeFrames, find_episode_frames
from ingest.read.reader import Reader
from ingest.read.sync import pair_frames
from ingest.sources.rows import Rows

if TYPE_CHECKING:
    from ingest.decode.cameras import CameraDecoder

_CHUNK_BYTES = 128 << 20


@dataclass(frozen=True)
class Fault:
    episode: int | None  # None for the dataset as a whole.
    kind: str  # metadata, rows, values, video, timestamps or decode.
    message: str
    key: str | None = None  # The stored feature, where one alone is at fault.
    settings: Mapping[str, Any] = field(default_factory=dict)  # That would pass it.
    needs_choice: bool = False  # Its message names two settings, and the user has to pick one.


@dataclass
class Findings:
    faults: list[Fault] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)  # These episodes stream all the same.


@dataclass(frozen=True)
class Portion:
    episode_slots: list[int]
    deep: bool


def check_episodes(catalog: Catalog, portion: Portion) -> Findings:
    """`catalog` holds one dataset."""
    checker = _Checker(catalog, portion.deep)
    for episode_slot in portion.episode_slots:
        checker.check(episode_slot)
    return Findings(checker.faults, checker.warnings)


class _Checker:
    def __init__(self, catalog: Catalog, deep: bool) -> None:
        (self._dataset,) = catalog.datasets
        self._catalog, self._deep = catalog, deep
        self._files = Reader(catalog).files
        self._cameras: dict[str, tuple[Catalog, Reader, CameraDecoder]] = {}
        self._episode = 0
        self.faults: list[Fault] = []
        self.warnings: list[Fault] = []

    def check(self, episode_slot: int) -> None:
        dataset = self._dataset
        self._episode = int(dataset.episodes.index[episode_slot])
        rows = self._rows(episode_slot)
        footage: dict[str, EpisodeFrames] = {}
        for key in dataset.episodes.videos:
            with self._noting("video", key):
                footage[key] = find_episode_frames(self._files, dataset, key, episode_slot)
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
            if key in footage or key in rows.images:
                with self._noting("decode", key):
                    self._decode(name, episode_slot, footage.get(key))

    def _rows(self, episode_slot: int) -> Rows | None:
        """Reads each stream alone if they fail together, so that one fault hides no other."""
        dataset = self._dataset
        try:
            rows = dataset.rows(self._files, episode_slot)
        except DataError:
            try:
                rows = dataset.narrowed([]).rows(self._files, episode_slot)
            except DataError as error:
                self._note("rows", error)
                return None
            for name, binding in dataset.bindings.items():
                with self._noting("rows", binding.feature.key):
                    own = _only(dataset, name).rows(self._files, episode_slot)
                    rows.values.update(own.values)
                    rows.images.update(own.images)
        for key in rows.absent:
            selected = dataset.selection.stretches(dataset.selection.episode_slot == episode_slot)
            with self._noting("rows", key):
                rows.require_values(key, selected.each_frame()[1])
        for key, values in rows.values.items():
            if values.dtype.kind == "f" and key != "timestamp" and not np.isfinite(values).all():
                bad = np.unique(np.nonzero(~np.isfinite(values))[0])
                message = f"{key!r} is NaN or infinite in {len(bad)} rows, first in row {bad[0]}."
                self.faults.append(Fault(self._episode, "values", message, key))
        return rows

    def _decode(self, name: str, episode_slot: int, footage: EpisodeFrames | None) -> None:
        """The first and last frame, or with `deep` all, whatever the timestamps say."""
        if name not in self._cameras:
            from ingest.decode.cameras import CameraDecoder

            own = plain_catalog(self._catalog, _only(self._dataset, name))
            decoder = CameraDecoder(own.streams, own.config.loader)
            self._cameras[name] = own, Reader(own, self._files), decoder
        own, reader, decoder = self._cameras[name]
        count = (
            len(footage.seconds) if footage else int(self._dataset.episodes.length[episode_slot])
        )
        frames = np.arange(count) if self._deep else np.unique([0, count - 1])
        step = max(1, _CHUNK_BYTES // own.sample_bytes)
        for part in np.split(frames, range(step, len(frames), step)):
            if footage:
                episode_slice = reader.frames_of(own.datasets[0], episode_slot, name, footage, part)
            else:
                (episode_slice,) = reader.read(
                    Samples.of_episode(self._dataset.number, episode_slot, part)
                )
            decoder.decode_into(episode_slice, {name: blank(own.columns[name], len(part))})

    def _note(self, kind: str, error: DataError, key: str | None = None) -> None:
        needs_choice = isinstance(error, AmbiguousDataError)
        fault = Fault(self._episode, kind, str(error), key, error.settings, needs_choice)
        if fault not in self.faults[-8:]:
            self.faults.append(fault)

    @contextmanager
    def _noting(self, kind: str, key: str) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self._note(kind, error, key)


def _only(dataset: DatasetEntry, name: str) -> DatasetEntry:
    """The dataset with one stream, and no timestamp check."""
    return dataclasses.replace(dataset.narrowed([name]), skip_timestamp_check=True)
