"""Reads the columns that a dataset's rules need, once, and keeps the verdicts on the disk."""

import json
import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog.bindings import Binding, Names
from ingest.catalog.curation.idle import moving_rows
from ingest.config import Config, StreamConfig
from ingest.errors import ConfigError, DataError
from ingest.formats.info import ID_COLUMNS
from ingest.formats.retries import retrying
from ingest.sources.extras import Extras
from ingest.sources.files import Files
from ingest.sources.rows import Rows, read_many_rows, read_rows
from ingest.sources.source import DatasetSource, Map

logger = logging.getLogger("ingest")
IDLE, UNREADABLE = "drop_idle", "unreadable"
# Raise this with any change that alters a verdict, so that those that were kept are made anew.
_REVISION = 1
# The engine takes a portion at once, and each of the threads that read takes a piece of that.
_PORTION_FRAMES, _PIECE_FRAMES, _MOST_THREADS = 500_000, 50_000, 8
Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Marks:
    """The rules' verdicts on every frame of some episodes, which are laid end to end."""

    episode_slots: Ints
    verdicts: Columns  # By setting: whether it keeps the frame or, for `frame_weight`, its weight.


def mark_frames(
    config: Config, source: DatasetSource, names: Names, extras: Extras, slots: Ints, each: Map
) -> Marks | None:
    """None if the dataset has no rules. `each` is the `map` to read with."""
    if not (rules := config.mixture.rules(source.config)) or not len(slots):
        return None
    with ExitStack() as stack:
        scan = _Scan(config, source, names, slots, each)
        if texts := {setting: text for setting, text in rules.items() if setting != IDLE}:
            # Imported late, as a run without expressions need not load the engine.
            from ingest.catalog.curation.evaluate import Evaluator

            scan.evaluator = Evaluator(source, names, extras, texts)
            stack.callback(scan.evaluator.close)
        disk, key = extras.files.disk, scan.key(rules, extras)
        with disk.alone():  # A node's other ranks wait here, and then find it.
            if key is None or (table := disk.find(key)) is None:
                table = pa.table(scan.verdicts())
                if key and UNREADABLE not in table.column_names:
                    disk.put(key, table)
    return Marks(slots, {name: table[name].to_numpy() for name in table.column_names})


class _Scan:
    def __init__(
        self, config: Config, source: DatasetSource, names: Names, slots: Ints, each: Map
    ) -> None:
        self._config, self._source, self._slots, self._each = config, source, slots, each
        self._idle = _idle_binding(config, source, names)
        self._faults: dict[int, DataError] = {}  # By slot.
        self.evaluator: Any = None

    @property
    def _features(self) -> dict[str, Any]:
        of_idle = (
            {part.feature.key: part.feature for part in self._idle.parts} if self._idle else {}
        )
        return of_idle | (self.evaluator.scope.features if self.evaluator else {})

    def key(self, rules: dict[str, str], extras: Extras) -> str | None:
        """A digest of all that has a say in the verdicts. None if some file is missing."""
        source, episodes = self._source, self._source.episodes
        try:
            versions = source.rows_versions(extras.files, self._slots, self._each)
        except DataError:
            return None
        facts = [_REVISION, rules, versions, source.store.identity, source.info.fps]
        facts += [source.config.rename, source.config.task_from, episodes.task_lists]
        facts += [repr([self._features, self._idle, source.task_table.texts])]
        facts += [{name: table.digest for name, table in extras.opened.items()}]
        digest = xxhash.xxh3_128(json.dumps(facts).encode())
        for numbers in (episodes.index, episodes.length, episodes.first_frame, episodes.task_list):
            digest.update(numbers[self._slots].tobytes())
        if self.evaluator and "episodes" in self.evaluator.tables:
            digest.update(repr(self.evaluator.tables["episodes"].to_pydict()).encode())
        return f"marks|{digest.hexdigest()}"

    def verdicts(self) -> Columns:
        """The engine works on one portion, on all cores, while the next one is read."""
        evaluator, moving, waiting = self.evaluator, [], []
        results: list[Future[Columns]] = []
        with ThreadPoolExecutor(1) as engine:
            for values in self._portions():
                if self._idle:
                    moving.append(values[IDLE])
                if evaluator and evaluator.scope.needs_all_rows:
                    waiting.append(evaluator.scope.table(values))
                elif evaluator:
                    table = evaluator.scope.table(values)
                    if results:
                        results[-1].result()  # So that no more than two portions are in memory.
                    results.append(engine.submit(evaluator.evaluate, table))
            if waiting:
                results.append(engine.submit(evaluator.evaluate, pa.concat_tables(waiting)))
        found = {IDLE: np.concatenate(moving)} if moving else {}
        found |= _joined([result.result() for result in results])
        return self._with_unreadable(found) if self._faults else found

    def _portions(self) -> Iterator[Columns]:
        lengths = self._source.episodes.length[self._slots]
        portion = (np.cumsum(lengths) - lengths) // _PORTION_FRAMES
        with ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS)) as readers:
            for slots in np.split(self._slots, np.flatnonzero(np.diff(portion)) + 1):
                files = Files(self._config.loader)  # A new one lets go of the last one's tables.
                pieces = readers.map(partial(self._read_many, files), self._pieces(slots))
                if values := _joined([piece for piece in pieces if piece]):
                    yield values

    def _pieces(self, slots: Ints) -> list[Ints]:
        """The episodes that are read together. A piece ends with a file of several episodes."""
        episodes = self._source.episodes
        piece = np.cumsum(episodes.length[slots]) // _PIECE_FRAMES
        is_shared = episodes.data.file_length[slots] > episodes.length[slots]
        ends_file = is_shared[1:] & (np.diff(episodes.data.offset[slots]) <= 0)
        return np.split(slots, np.flatnonzero((np.diff(piece) > 0) | ends_file) + 1)

    def _read_many(self, files: Files, slots: Ints) -> Columns:
        source, with_retries = self._source, retrying(self._config.loader.retry_s)
        with suppress(DataError):  # One at a time, it will be known whose fault that is.
            if rows := with_retries(
                read_many_rows, files, source, self._features, slots, self._each
            ):
                return self._needed(rows, source.episodes.length[slots])
        episodes = self._each(partial(self._read, files), slots.tolist())
        return _joined([episode for episode in episodes if episode])

    def _read(self, files: Files, episode_slot: int) -> Columns | None:
        source, with_retries = self._source, retrying(self._config.loader.retry_s)
        try:
            rows = with_retries(read_rows, files, source, self._features, episode_slot)
            return self._needed(rows, source.episodes.length[[episode_slot]])
        except DataError as error:
            error = error.after(f"episode {source.episodes.index[episode_slot]}: ")
            if self._config.mixture.on_error == "fail":
                raise DataError(
                    f"{error} To leave the episode out, add it to the dataset's exclude_episodes."
                ) from None
            self._faults[episode_slot] = error
            return None

    def _needed(self, rows: Rows, lengths: Ints) -> Columns:
        """`rows` are those of episodes with these `lengths`."""
        values: Columns = {}
        if self._idle and (rule := self._source.config.drop_idle):
            every = np.arange(len(rows.seconds))
            for part in self._idle.parts:
                rows.require_values(part.feature.key, every)
            values[IDLE] = moving_rows(self._idle.gather(rows.values, every), rule, lengths)
        if self.evaluator:
            scope = self.evaluator.scope
            values |= {key: rows.values[key] for key in (*ID_COLUMNS, "timestamp", *scope.features)}
            values |= {"task": rows.tasks} if scope.uses_tasks else {}
        return values

    def _with_unreadable(self, found: Columns) -> Columns:
        """Verdicts on all frames, from those on the episodes that could be read."""
        cap = self._config.mixture.max_skipped_episodes
        cap = len(self._slots) // 2 if cap is None else cap
        if len(self._faults) > cap or not found:
            raise DataError(
                f"{len(self._faults)} episodes cannot be read for its rules, over the cap of "
                f"{cap}. Run `ingest check`. The first is {self._faults[min(self._faults)]}"
            )
        for _, error in sorted(self._faults.items()):
            logger.warning("Skipping: %s, %s", self._source.store.location, error)
        is_faulty = np.isin(self._slots, list(self._faults))
        is_read = np.repeat(~is_faulty, self._source.episodes.length[self._slots])
        spread = {setting: np.zeros(len(is_read), own.dtype) for setting, own in found.items()}
        for setting, own in found.items():
            spread[setting][is_read] = own
        return {UNREADABLE: is_read} | spread


def _joined(parts: list[Columns]) -> Columns:
    return {key: np.concatenate([part[key] for part in parts]) for key in next(iter(parts), ())}


def _idle_binding(config: Config, source: DatasetSource, names: Names) -> Binding | None:
    """The stream that `drop_idle` watches, or else the stored feature of that name."""
    if (rule := source.config.drop_idle) is None:
        return None
    stream = (config.sample.streams or {}).get(rule.stream, StreamConfig())
    try:
        binding = names.bind(rule.stream, StreamConfig(source=stream.source), None)
    except ConfigError as error:
        raise ConfigError(f"drop_idle.stream is {rule.stream!r}, but {error}") from None
    width = int(np.prod(binding.shape))
    if binding.feature.kind != "number" or max(rule.dims or (0,)) >= width:
        raise ConfigError(
            f"drop_idle watches {rule.stream!r}, which is {binding.dtype} {list(binding.shape)}. "
            "Choose a stream of numbers, and dims that it has, counting from 0."
        )
    return binding
