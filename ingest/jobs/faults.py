"""Finds the faults of datasets' episodes, in parallel and with the code that the loader runs."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ingest.arrays import Flags, Floats, Ints
from ingest.catalog import Catalog, DatasetEntry, StreamSpec
from ingest.catalog.build import unprocessed_catalog
from ingest.config import LoaderConfig
from ingest.datasets.pictures import Footage
from ingest.datasets.rows import Rows
from ingest.datasets.timestamps import worst_step
from ingest.errors import AmbiguousDataError, ConfigError, DataError, IngestError
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.jobs.partitions import count_frames, estimate_seconds, partition_episodes
from ingest.samples.columns import blank
from ingest.samples.numbers.build import build_transforms
from ingest.samples.numbers.checks import NumberChecks
from ingest.samples.numbers.steps import require_finite_pixels
from ingest.samples.read.episode import faults_seen, selected_row_numbers
from ingest.samples.read.pairing import SyncError, pair_frames
from ingest.samples.read.reader import Reader
from ingest.samples.report import SkipCounter, Skipped, skip_cap

if TYPE_CHECKING:
    from ingest.samples.cameras.decoding import CameraDecoder

logger = logging.getLogger("ingest")
_CHUNK_BYTES = 128 << 20
_END_FRAMES = 8  # About so many frames are decoded to reach an episode's first and last.
STALE = "stale"  # The kind of fault of samples that see a faulty row.
BLACK_LEVEL = 24  # A black picture has next to no brighter pixel, of 255.
_PROBED_FRAMES = 8  # So many more frames are decoded if an episode's first or last one is black.
_MIN_BLACK, _MIN_BLACK_OF_ALL = 2, 6  # A camera may start with a few black frames.


@dataclass(frozen=True)
class Fault:
    """A fault or a warning. The fields are the keys that `ingest check --json` prints."""

    episode: int | None  # None for the dataset as a whole.
    kind: str  # Such as metadata, rows, values, video, timestamps or decode.
    message: str
    key: str | None = None  # The stored feature, where one alone is at fault.
    settings: Mapping[str, Any] = field(default_factory=dict)  # Settings that would fix it.
    needs_choice: bool = False  # Its message names two settings, and the user has to pick one.
    stream: str | None = None  # The stream, where one alone is at fault.
    # If only some of the episode's samples are faulty: their rows, as (start, stop) ranges.
    rows: list[tuple[int, int]] = field(default_factory=list)
    # Faults of one kind and cause are reported as one. Without a cause, their wording decides.
    cause: str | None = None
    size: float = 0.0  # How large it is, in a unit that depends on its cause.


@dataclass
class ScanResult:
    faults: list[Fault] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)  # The loader still reads these episodes.


@dataclass(frozen=True)
class _Target:
    """One dataset to check, and how."""

    catalog: Catalog  # The dataset's `unprocessed_catalog`.
    dataset: DatasetEntry  # With its windows and lags.
    streams: Mapping[str, StreamSpec]  # The streams as they are configured.
    numbers: NumberChecks | None  # None if the dataset's transforms cannot be built.
    deep: bool  # Whether to decode every frame.


def find_faults(
    catalogs: Iterable[Catalog], loader: LoaderConfig, deep: bool = False, title: str = "Checking"
) -> dict[int, ScanResult]:
    """Returns the faults and warnings of all selected episodes, by dataset number.

    They are sorted by episode. `title` labels the progress bar.
    """
    tasks, found = [], {}
    for catalog in catalogs:
        for dataset in catalog.datasets:
            found[dataset.number] = ScanResult()
            alone, numbers = replace(catalog, datasets=(dataset,)), None
            with suppress(IngestError):  # Opening the whole mixture raises this error again.
                transforms = build_transforms(alone, statistics=False)
                numbers = NumberChecks(catalog.streams, dataset, transforms[dataset.number])
            unprocessed = unprocessed_catalog(catalog, dataset)
            target = _Target(unprocessed, dataset, catalog.streams, numbers, deep)
            for slots in partition_episodes(dataset, 5000 if deep else 50_000):
                frames = count_frames(dataset, slots)
                decoded = frames if deep else _END_FRAMES * len(slots)
                seconds = estimate_seconds(dataset, len(slots), frames, decoded)
                tasks.append(Task(target, slots, frames, seconds))
    for task, scan in run_tasks(_check_episodes, tasks, loader, title):
        total = found[task.shared.catalog.datasets[0].number]
        total.faults += [f for f in scan.faults if f.episode is not None or f not in total.faults]
        total.warnings += scan.warnings
    for scan in found.values():
        scan.faults.sort(key=lambda fault: fault.episode or 0)
        scan.warnings.sort(key=lambda warning: warning.episode or 0)
    return found


def skip_faulty_episodes(catalog: Catalog) -> Catalog:
    """Returns the catalog without the episodes that the loader would skip with `on_error: skip`.

    Those with stale rows stay, since it skips only the samples that see them.
    """
    if catalog.config.mixture.on_error != "skip":
        return catalog
    scans = find_faults([catalog], catalog.config.loader)
    counter, datasets = SkipCounter(skip_cap(catalog)), []
    for dataset, scan in zip(catalog.datasets, scans.values(), strict=True):
        whole = [f for f in scan.faults if not (f.kind == STALE and f.rows)]
        faulty = {f.episode: f.message for f in whole if f.episode is not None}
        for episode, message in faulty.items():
            reason = f"Dataset {dataset.name!r}, episode {episode}: {message}"
            counter.add(Skipped(dataset=dataset.name, episode=episode, reason=reason, positions=[]))
            logger.warning("Skipping: %s", reason)
        kept = ~np.isin(dataset.episodes.index[dataset.selection.episode_slot], list(faulty))
        if not kept.any():
            raise DataError(f"Dataset {dataset.name!r} has no valid episode. Remove it.")
        datasets.append(replace(dataset, selection=dataset.selection.subset(kept)))
    return replace(catalog, datasets=tuple(datasets))


def row_ranges(flags: np.ndarray) -> list[list[int]]:
    """Returns the [start, stop] of each stretch of rows whose flags are true."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def _check_episodes(target: _Target, episode_slots: list[int]) -> ScanResult:
    checker = _Checker(target)
    for episode_slot in episode_slots:
        checker.check(episode_slot)
    return checker.result


class _Checker:
    def __init__(self, target: _Target) -> None:
        self._target, self._numbers = target, target.numbers
        self._dataset, self._files = target.catalog.datasets[0], Reader(target.catalog).files
        self._cameras: dict[str, tuple[Catalog, Reader, CameraDecoder]] = {}
        self._episode = 0
        self.result = ScanResult()

    def check(self, episode_slot: int) -> None:
        """Checks an episode's rows, numbers, videos, timestamps and decoding, in that order."""
        dataset = self._dataset
        self._episode = int(dataset.episodes.index[episode_slot])
        rows = self._read_rows(episode_slot)
        if rows is not None:
            self._check_numbers(rows, episode_slot)
        footage: dict[str, Footage] = {}
        for key, camera in dataset.cameras.items():
            if rows is None and not camera.is_video:  # Its images may be stored with the rows.
                continue
            with self._recording("video" if camera.is_video else "rows", key):
                footage[key] = dataset.source.footage(self._files, episode_slot, camera)
                if warning := footage[key].warning:
                    self.result.warnings.append(Fault(self._episode, "video", warning, key))
        if rows is None:
            return
        with self._recording("rows"):
            self._check_rows([*rows.values, *footage], episode_slot)
        with self._recording("timestamps"):
            try:
                pair_frames(dataset, rows.seconds, footage)
            except SyncError as error:
                cause, size = _timing_cause(rows.seconds, dataset.info.fps, dataset.tolerance_s)
                fault = Fault(self._episode, "timestamps", str(error), settings=error.settings)
                self.result.faults.append(replace(fault, cause=cause, size=size))
        for name, binding in dataset.bindings.items():
            key = binding.feature.key
            if key in footage:
                with self._recording("decode", key, name):
                    self._check_frames(name, episode_slot, footage[key].count)

    def _read_rows(self, episode_slot: int) -> Rows | None:
        """Reads the rows, stream by stream if they fail together, so one fault hides no other."""
        dataset = self._dataset
        with suppress(DataError):
            return dataset.rows(self._files, episode_slot)
        with self._recording("rows"):
            rows = dataset.with_streams([]).rows(self._files, episode_slot)
            for name, binding in dataset.bindings.items():
                with self._recording("rows", binding.feature.key):
                    alone = _with_one_stream(dataset, name).rows(self._files, episode_slot)
                    rows.values.update(alone.values)
                    rows.absent.update(alone.absent)
            return rows
        return None

    def _check_rows(self, readable: list[str], episode_slot: int) -> None:
        """Records, for each feature, the selected samples that see one of its faulty rows."""
        dataset = self._target.dataset
        keys = [key for key in dataset.features if key in readable]
        if not (faults := dataset.source.row_faults(self._files, episode_slot, keys)):
            return
        anchors = selected_row_numbers(dataset, episode_slot)
        for key, is_hit, message in faults_seen(dataset, faults, anchors):
            is_bad = np.isin(np.arange(anchors[-1] + 1), anchors[is_hit])
            bad = [] if is_hit.all() else [(start, stop) for start, stop in row_ranges(is_bad)]
            fault = Fault(self._episode, STALE, message, key, faults[key].settings, rows=bad)
            self.result.faults.append(replace(fault, cause=STALE, size=float(is_hit.sum())))

    def _check_numbers(self, rows: Rows, episode_slot: int) -> None:
        """Records the faults of an episode's numbers, with their rows if some samples are valid."""
        needed = {key for key, feature in self._dataset.features.items() if not feature.is_camera}
        if self._numbers is None or not needed <= rows.values.keys():
            return
        try:
            found = list(self._numbers.faults(rows, episode_slot))
        except ConfigError as error:  # A faulty transform would fail again in every episode.
            message = str(error).removeprefix(f"Dataset {self._dataset.name!r}: ")
            self.result.faults.append(Fault(None, "metadata", message))
            self._numbers = None
            return
        selection = self._dataset.selection
        selected = selection.length[selection.episode_slot == episode_slot].sum() if found else 0
        for fault in found:
            is_bad = np.isin(np.arange(len(rows.seconds)), fault.frames)
            bad = [(a, b) for a, b in row_ranges(is_bad)] if is_bad.sum() < selected else []
            kind = "rows" if fault.is_absent else "values"
            details = fault.message, fault.key, fault.settings
            self.result.faults.append(
                Fault(self._episode, kind, *details, stream=fault.stream, rows=bad)
            )

    def _check_frames(self, name: str, episode_slot: int, count: int) -> None:
        """Decodes a camera's first and last frame, or with `deep` all, and warns of black ones."""
        key, deep = self._dataset.bindings[name].feature.key, self._target.deep
        frames = np.arange(count) if deep else np.unique([0, count - 1])
        is_black = self._decode(name, episode_slot, frames)
        if not is_black.any() or "tactile" in key.lower():  # Such a sensor may be dark at rest.
            return
        if not deep:
            frames = np.unique(np.linspace(0, count - 1, _PROBED_FRAMES + 2).astype(np.int64))
            if not (is_black[-1] or self._decode(name, episode_slot, frames[1:2])[0]):
                return
            is_black = self._decode(name, episode_slot, frames)
        black = frames[is_black]
        if len(black) < max(_MIN_BLACK, min(_MIN_BLACK_OF_ALL, len(frames)) * deep):
            return
        message = (
            f"{key!r} is black in {'all' if is_black.all() else f'{len(black):,} of the'} "
            f"{len(frames):,} frames that were decoded, from frame {black[0]} to {black[-1]}."
        )
        size = float(is_black.mean())
        warning = Fault(self._episode, "black", message, key, cause="black", size=size)
        if warning not in self.result.warnings[-8:]:  # Several streams may show one camera.
            self.result.warnings.append(warning)

    def _decode(self, name: str, episode_slot: int, frames: Ints) -> Flags:
        """Decodes a camera's frames, ignoring timestamps. Returns which of them are black."""
        if name not in self._cameras:
            from ingest.samples.cameras.decoding import CameraDecoder

            alone = _with_one_stream(self._dataset, name)
            catalog = unprocessed_catalog(self._target.catalog, alone)
            decoder = CameraDecoder(catalog.streams, catalog.config.loader)
            self._cameras[name] = catalog, Reader(catalog, self._files), decoder
        catalog, reader, decoder = self._cameras[name]
        level, is_black = BLACK_LEVEL if catalog.streams[name].kind == "rgb" else 0, []
        step = max(1, _CHUNK_BYTES // catalog.sample_bytes)
        for chunk in np.split(frames, range(step, len(frames), step)):
            episode_slice = reader.read_frames(catalog.datasets[0], episode_slot, name, chunk)
            cameras = {name: blank(catalog.columns[name], len(chunk))}
            decoder.decode_into(episode_slice, cameras)
            require_finite_pixels(self._target.streams, episode_slice, cameras)
            is_black.append((cameras[name][..., ::2, ::2] > level).mean(axis=(1, 2, 3)) < 1e-3)
        return np.concatenate(is_black)

    @contextmanager
    def _recording(
        self, kind: str, key: str | None = None, stream: str | None = None
    ) -> Iterator[None]:
        """Records a `DataError` as a fault, and carries on."""
        try:
            yield
        except DataError as error:
            is_choice = isinstance(error, AmbiguousDataError)
            fault = Fault(self._episode, kind, str(error), key, error.settings, is_choice, stream)
            if fault not in self.result.faults[-8:]:
                self.result.faults.append(fault)


def _timing_cause(seconds: Floats, fps: float, tolerance_s: float) -> tuple[str | None, float]:
    """Returns why timestamps fail, and its size: the true fps for `rate`, and otherwise seconds."""
    if not np.isfinite(seconds).all():
        return None, 0.0
    steps = np.diff(seconds)
    if (steps <= 0).any():
        return "order", float(-steps.min())
    if len(steps):
        # A pause, or a few dropped rows, are no change of rate.
        is_gap = steps > 1.5 * np.median(steps)
        regular = steps[~is_gap] if is_gap.sum() < max(3, 0.03 * len(steps)) else steps
        error = abs(regular.mean() - 1 / fps)
        if error > min(0.01 / fps, max(regular.std(), 5e-4 / fps)):
            return "rate", float(1 / regular.mean())
        if worst := worst_step(seconds, fps, tolerance_s):
            return "uneven", worst.size
    return ("start", float(seconds[0])) if abs(seconds[0]) > tolerance_s else (None, 0.0)


def _with_one_stream(dataset: DatasetEntry, name: str) -> DatasetEntry:
    """Returns the dataset with one stream, and without the timestamp check."""
    return replace(dataset.with_streams([name]), skip_timestamp_check=True)
