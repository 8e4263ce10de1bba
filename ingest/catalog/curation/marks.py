"""Reads the columns that a dataset's rules need, once, and keeps the verdicts on the disk."""

import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog.bindings import Binding, FeatureResolver
from ingest.catalog.curation.cancellation import raise_if_cancelled
from ingest.catalog.curation.expression import EPISODES, Expression, engine_version
from ingest.catalog.curation.idle import moving_rows
from ingest.catalog.curation.scope import Scope
from ingest.config import Config, StreamConfig
from ingest.datasets.extras import Extras
from ingest.datasets.features import ID_COLUMNS
from ingest.datasets.file_cache import FileCache
from ingest.datasets.rows import Rows, read_many_rows, read_rows
from ingest.datasets.source import DatasetSource, Map
from ingest.errors import ConfigError, DataError
from ingest.storage.cache.tables import DiskCache
from ingest.storage.retries import retrying

logger = logging.getLogger("ingest")
IDLE, UNREADABLE = "drop_idle", "unreadable"
# Raise this with any change to parsing or to a rule's result, so that cached ones are not used.
_REVISION = 4
# The engine takes a portion at once, and each of the threads that read takes a piece of that.
_PORTION_FRAMES, _PIECE_FRAMES, _MOST_THREADS = 500_000, 50_000, 8
Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Marks:
    """The rules' verdicts on every frame of some episodes, which are laid end to end."""

    episode_slots: Ints
    verdicts: Columns  # By setting: whether it keeps the frame or, for `frame_weight`, its weight.


def mark_frames(
    config: Config,
    source: DatasetSource,
    names: FeatureResolver,
    extras: Extras,
    slots: Ints,
    each: Map,
    *,
    as_float32: bool = False,
) -> Marks | None:
    """Evaluates the rules, or finds their cached results. Returns None if there are no rules.

    `each` is the `map` to read with. With `as_float32`, expressions see rounded columns.
    """
    if not (rules := config.mixture.rules(source.config)) or not len(slots):
        return None
    disk = extras.files.disk
    expressions = [_parsed(disk, name, text) for name, text in rules.items() if name != IDLE]
    scan = _Scan(config, source, names, extras, expressions, slots, each, as_float32)
    if (key := scan.key(rules)) is None:
        table = pa.table(scan.verdicts())
    elif (table := disk.find(key)) is None:
        with disk.lease(key, raise_if_cancelled):  # A node's other ranks wait, and then find it.
            if (table := disk.find(key)) is None:
                table = pa.table(scan.verdicts())
                if UNREADABLE not in table.column_names:
                    disk.put(key, table)
    return Marks(slots, {name: table[name].to_numpy() for name in table.column_names})


def _parsed(disk: DiskCache, setting: str, text: str) -> Expression:
    """Parses an expression, unless this node has done so before."""
    key = f"expression|{_REVISION}|{engine_version()}|{setting}|{text}"
    if (table := disk.find(key)) is not None:
        return Expression(**json.loads(table["json"][0].as_py()))
    from ingest.catalog.curation.parsing import parse  # Imported late, as it loads DuckDB.

    expression = parse(setting, text)
    disk.put(key, pa.table({"json": [json.dumps(asdict(expression))]}))
    return expression


class _Scan:
    def __init__(
        self,
        config: Config,
        source: DatasetSource,
        names: FeatureResolver,
        extras: Extras,
        expressions: list[Expression],
        slots: Ints,
        each: Map,
        as_float32: bool,
    ) -> None:
        self._config, self._source, self._slots, self._each = config, source, slots, each
        self._extras, self._expressions, self._as_float32 = extras, expressions, as_float32
        self._idle = _idle_binding(config, source, names)
        self._scope = Scope(source, names, extras, expressions)
        self._faults: dict[int, DataError] = {}  # By slot.

    @property
    def _features(self) -> dict[str, Any]:
        of_idle = (
            {part.feature.key: part.feature for part in self._idle.parts} if self._idle else {}
        )
        return of_idle | self._scope.features

    def key(self, rules: dict[str, str]) -> str | None:
        """A digest of all that has a say in the verdicts. None if some file is missing."""
        source, episodes, extras = self._source, self._source.episodes, self._extras
        tables = self._scope.whole_tables  # This opens them, and so lists them in `extras`.
        try:
            versions = source.rows_versions(extras.files, self._slots, self._each)
        except DataError:
            return None
        facts = [_REVISION, rules, versions, source.identity, source.info.fps]
        facts += [engine_version() if self._expressions else None, self._as_float32]
        facts += [source.config.rename, source.config.task_from, episodes.task_lists]
        facts += [repr([self._features, self._idle, source.task_table.texts])]
        facts += [{name: table.digest for name, table in extras.opened.items()}]
        digest = xxhash.xxh3_128(json.dumps(facts).encode())
        for numbers in (episodes.index, episodes.length, episodes.first_frame, episodes.task_list):
            digest.update(numbers[self._slots].tobytes())
        if EPISODES in tables:
            columns = tables[EPISODES].to_pydict()  # Their order differs between processes.
            digest.update(repr([(name, columns[name]) for name in sorted(columns)]).encode())
        return f"marks|{digest.hexdigest()}"

    def verdicts(self) -> Columns:
        """Evaluates the rules. The engine works on one portion while the next one is read."""
        evaluator, moving, waiting = None, [], []
        with ExitStack() as stack:
            if self._expressions:
                from ingest.catalog.curation.evaluate import Evaluator  # It loads DuckDB.

                evaluator = stack.enter_context(closing(Evaluator(self._scope, self._expressions)))
                evaluator.check()
            for values in self._portions():
                if self._idle:
                    moving.append(values[IDLE])
                if evaluator and self._scope.needs_all_rows:
                    waiting.append(self._scope.table(values))
                elif evaluator:
                    evaluator.submit(self._scope.table(values))
            if evaluator and waiting:
                evaluator.submit(pa.concat_tables(waiting, promote_options="permissive"))
            found = {IDLE: np.concatenate(moving)} if moving else {}
            found |= _joined(evaluator.results()) if evaluator else {}
        return self._with_unreadable(found) if self._faults else found

    def _portions(self) -> Iterator[Columns]:
        lengths = self._source.episodes.length[self._slots]
        portion = (np.cumsum(lengths) - lengths) // _PORTION_FRAMES
        readers = ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS))
        try:
            for slots in np.split(self._slots, np.flatnonzero(np.diff(portion)) + 1):
                files = FileCache(
                    self._config.loader
                )  # A new one lets go of the last one's tables.
                pieces = []
                for piece in readers.map(partial(self._read_many, files), self._pieces(slots)):
                    raise_if_cancelled()
                    pieces += [piece] if piece else []
                if values := _joined(pieces):
                    pieces.clear()
                    yield values
        finally:
            readers.shutdown(wait=False, cancel_futures=True)

    def _pieces(self, slots: Ints) -> list[Ints]:
        """The episodes that are read together. A piece ends with a file of several episodes."""
        episodes = self._source.episodes
        piece = np.cumsum(episodes.length[slots]) // _PIECE_FRAMES
        ends_file = self._source.starts_shared_file(slots)[1:]
        return np.split(slots, np.flatnonzero((np.diff(piece) > 0) | ends_file) + 1)

    def _read_many(self, files: FileCache, slots: Ints) -> Columns:
        source, with_retries = self._source, retrying(self._config.loader.retry_s)
        with suppress(DataError):  # One at a time, it will be known whose fault that is.
            if rows := with_retries(
                read_many_rows, files, source, self._features, slots, self._each
            ):
                return self._needed(rows, source.episodes.length[slots])
        episodes = self._each(partial(self._read, files), slots.tolist())
        return _joined([episode for episode in episodes if episode])

    def _read(self, files: FileCache, episode_slot: int) -> Columns | None:
        source, with_retries = self._source, retrying(self._config.loader.retry_s)
        try:
            rows = with_retries(read_rows, files, source, self._features, episode_slot)
            return self._needed(rows, source.episodes.length[[episode_slot]])
        except DataError as error:
            error = error.with_context(f"episode {source.episodes.index[episode_slot]}: ")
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
            values[IDLE] = moving_rows(_as_stored(self._idle, rows), rule, lengths)
        if self._expressions:
            scope = self._scope
            values |= {key: rows.values[key] for key in (*ID_COLUMNS, "timestamp", *scope.features)}
            values |= {"task": rows.tasks} if scope.uses_tasks else {}
        if self._as_float32:
            values |= {k: v.astype(np.float32) for k, v in values.items() if v.dtype == np.float64}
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
    return {key: _concatenated([part[key] for part in parts]) for key in next(iter(parts), ())}


def _concatenated(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    is_mixed = {array.dtype.name for array in arrays} == {"int64", "uint64"}
    if is_mixed and all((array >= 0).all() for array in arrays):  # NumPy would make them floats.
        return np.concatenate(arrays, dtype=np.uint64, casting="unsafe")
    return np.concatenate(arrays)


def _as_stored(binding: Binding, rows: Rows) -> NDArray[np.float64]:
    """Returns a stream's values in all rows, without the cast to float32 that a sample gets."""
    parts = []
    for part in binding.parts:
        values = rows.values[part.feature.key]
        values = values if part.feature.shape else values[:, None]
        parts.append(values if part.indices is None else values.take(part.indices, axis=-1))
    return np.concatenate(parts, -1, dtype=np.float64)


def _idle_binding(config: Config, source: DatasetSource, names: FeatureResolver) -> Binding | None:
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
