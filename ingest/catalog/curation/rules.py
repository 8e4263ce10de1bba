"""Runs a dataset's rules on the columns that they need, once per node, and caches the results."""

import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog.bindings import Binding
from ingest.catalog.curation.expression import EPISODES, Expression, engine_version
from ingest.catalog.curation.idle import moving_rows
from ingest.catalog.curation.scope import Columns, Scope, stale_key
from ingest.catalog.parallel import io_map, raise_if_cancelled
from ingest.catalog.resolver import FeatureResolver
from ingest.config import Config, StreamConfig
from ingest.config.curation import DropIdle
from ingest.datasets.features import ID_COLUMNS
from ingest.datasets.file_cache import FileCache
from ingest.datasets.rows import Rows, read_many_rows, read_rows
from ingest.datasets.source import DatasetSource
from ingest.datasets.sync import SyncedSource
from ingest.errors import ConfigError, DataError
from ingest.storage.retries import retrying

logger = logging.getLogger("ingest")
IDLE, UNREADABLE = "drop_idle", "unreadable"
# DuckDB evaluates one chunk of frames at a time, and each reading thread takes a piece of that.
_CHUNK_FRAMES, _PIECE_FRAMES, _MAX_THREADS = 500_000, 50_000, 8
# Increase this with any change to parsing or to a rule's result, which invalidates the cache.
_REVISION = 5


class Scan:
    """One pass of a dataset's rules over the episodes in `slots`.

    With `as_float32`, expressions see float64 columns rounded to float32. `rules`, in the form of
    `MixtureConfig.rules`, take the place of the config's.
    """

    def __init__(
        self,
        config: Config,
        source: DatasetSource,
        resolver: FeatureResolver,
        slots: Ints,
        as_float32: bool,
        rules: dict[str, str] | None = None,
    ) -> None:
        self._config, self._source, self._extras = config, source, resolver.extras
        self._slots, self._as_float32, self._map = slots, as_float32, io_map(config)
        self._rules = config.mixture.rules(source.config) if rules is None else rules
        self._disk, idle = resolver.extras.files.disk, self._rules.get(IDLE)
        self._idle_rule = DropIdle.model_validate_json(idle) if idle else None
        self._expressions = [self._parse(name) for name in self._rules if name != IDLE]
        self._idle = _idle_binding(config, self._idle_rule, resolver)
        self._scope = Scope(source, resolver, self._expressions)
        idle_parts = self._idle.parts if self._idle else ()
        self._features = {p.feature.key: p.feature for p in idle_parts} | self._scope.features
        self._faults: dict[int, DataError] = {}  # By episode slot.
        self._stale: dict[str, list[int]] = {}  # By feature, the slots with stale rows.

    def results(self) -> Columns:
        """Returns each rule's flag or weight for every frame, from the cache if it has them."""
        if (digest := self._digest()) is None:
            table = self._evaluate()
        elif (table := self._disk.find(key := f"marks|{digest}")) is None:
            with self._disk.lease(key, raise_if_cancelled):  # Other ranks wait, and then find it.
                if (table := self._disk.find(key)) is None:
                    table = self._evaluate()
                    if UNREADABLE not in table.column_names:
                        self._disk.put(key, table)
        for feature, episode in sorted((table.schema.metadata or {}).items()):
            logger.warning(
                "Warning: In %s, %r is stale in some rows, the first in episode %s. Expressions "
                "see NULL there, so `where` drops those frames. If its topic is sent only when it "
                "changes, give it a higher max_age_s.",
                self._source.store.location,
                feature.decode(),
                episode.decode(),
            )
        return {name: table[name].to_numpy() for name in table.column_names}

    def _evaluate(self) -> pa.Table:
        """Returns the results. Their metadata has the first episode of each stale feature."""
        results, index = self.run(), self._source.episodes.index
        firsts = {key: str(index[min(slots)]) for key, slots in self._stale.items()}
        return pa.table(results, metadata=firsts)

    def _parse(self, setting: str) -> Expression:
        """Parses a rule's expression, unless this node has done so before."""
        key = f"expression|{_REVISION}|{engine_version()}|{setting}|{self._rules[setting]}"
        if (table := self._disk.find(key)) is not None:
            return Expression(**json.loads(table["json"][0].as_py()))
        from ingest.catalog.curation.parsing import parse  # Imported late, as it loads DuckDB.

        expression = parse(setting, self._rules[setting])
        self._disk.put(key, pa.table({"json": [json.dumps(asdict(expression))]}))
        return expression

    def _digest(self) -> str | None:
        """Returns a digest of all that determines the results, or None if a file is missing."""
        source, episodes, extras = self._source, self._source.episodes, self._extras
        tables = self._scope.whole_tables  # This opens them, and so lists them in `extras`.
        try:
            versions = source.rows_versions(extras.files, self._slots, self._map)
        except DataError:
            return None
        inputs = [_REVISION, self._rules, versions, source.identity, source.info.fps]
        inputs += [engine_version() if self._expressions else None, self._as_float32]
        inputs += [source.config.rename, source.config.task_from, episodes.task_lists]
        inputs += [repr([self._features, self._idle, source.task_table.texts])]
        inputs += [{name: table.digest for name, table in extras.opened.items()}]
        inputs += [dict(source.max_ages) if isinstance(source, SyncedSource) else None]
        digest = xxhash.xxh3_128(json.dumps(inputs).encode())
        for numbers in (episodes.index, episodes.length, episodes.first_frame, episodes.task_list):
            digest.update(numbers[self._slots].tobytes())
        if EPISODES in tables:
            columns = tables[EPISODES].to_pydict()  # Their order differs between processes.
            digest.update(repr([(name, columns[name]) for name in sorted(columns)]).encode())
        return digest.hexdigest()

    def run(self) -> Columns:
        """Evaluates the rules without the cache. DuckDB works on one chunk as the next is read."""
        evaluator, moving, buffered = None, [], []
        with ExitStack() as stack:
            if self._expressions:
                from ingest.catalog.curation.evaluate import Evaluator  # It loads DuckDB.

                evaluator = stack.enter_context(closing(Evaluator(self._scope, self._expressions)))
                evaluator.check()
            for values in self._read_chunks():
                if self._idle:
                    moving.append(values[IDLE])
                if evaluator and self._scope.needs_all_rows:
                    buffered.append(self._scope.table(values))
                elif evaluator:
                    evaluator.submit(self._scope.table(values))
            if evaluator and buffered:
                evaluator.submit(pa.concat_tables(buffered, promote_options="permissive"))
            found = {IDLE: np.concatenate(moving)} if moving else {}
            found |= _concatenate_columns(evaluator.results()) if evaluator else {}
        return self._fill_unreadable(found) if self._faults else found

    def _read_chunks(self) -> Iterator[Columns]:
        """Yields the rules' inputs for about `_CHUNK_FRAMES` frames at a time."""
        lengths = self._source.episodes.length[self._slots]
        chunk = (np.cumsum(lengths) - lengths) // _CHUNK_FRAMES
        readers = ThreadPoolExecutor(min(pa.cpu_count(), _MAX_THREADS))
        try:
            for slots in np.split(self._slots, np.flatnonzero(np.diff(chunk)) + 1):
                files = FileCache(self._config.loader)  # This frees the last chunk's tables.
                pieces = []
                for piece in readers.map(partial(self._read_many, files), self._pieces(slots)):
                    raise_if_cancelled()
                    pieces += [piece] if piece else []
                if values := _concatenate_columns(pieces):
                    pieces.clear()
                    yield values
        finally:
            readers.shutdown(wait=False, cancel_futures=True)

    def _pieces(self, slots: Ints) -> list[Ints]:
        """Splits episodes into those that are read together. No piece spans two shared files."""
        episodes = self._source.episodes
        piece = np.cumsum(episodes.length[slots]) // _PIECE_FRAMES
        ends_file = self._source.starts_shared_file(slots)[1:]
        return np.split(slots, np.flatnonzero((np.diff(piece) > 0) | ends_file) + 1)

    def _read_many(self, files: FileCache, slots: Ints) -> Columns:
        """Reads episodes together if the source can, and otherwise one by one."""
        source, with_retries = self._source, retrying(self._config.loader.retry_s)
        with suppress(DataError):  # Reading them one by one will find the fault.
            if rows := with_retries(
                read_many_rows, files, source, self._features, slots, self._map
            ):
                return with_retries(self._rule_inputs, files, rows, slots)
        episodes = self._map(partial(self._read_one, files), slots.tolist())
        return _concatenate_columns([episode for episode in episodes if episode])

    def _read_one(self, files: FileCache, episode_slot: int) -> Columns | None:
        """Reads one episode. If it is faulty and may be skipped, records that and returns None."""
        source, with_retries = self._source, retrying(self._config.loader.retry_s)
        try:
            rows = with_retries(read_rows, files, source, self._features, episode_slot)
            return with_retries(self._rule_inputs, files, rows, np.array([episode_slot]))
        except DataError as error:
            error = error.with_context(f"episode {source.episodes.index[episode_slot]}: ")
            if self._config.mixture.on_error == "fail":
                raise DataError(
                    f"{error} To leave the episode out, add it to the dataset's exclude_episodes."
                ) from None
            self._faults[episode_slot] = error
            return None

    def _rule_inputs(self, files: FileCache, rows: Rows, slots: Ints) -> Columns:
        """Extracts the rules' columns from the rows of the episodes in `slots`."""
        values: Columns = {}
        lengths = self._source.episodes.length[slots]
        if self._idle and (rule := self._idle_rule):
            every = np.arange(len(rows.seconds))
            for part in self._idle.parts:
                rows.require_values(part.feature.key, every)
            as_stored = replace(self._idle, dtype="float64")  # A sample would get float32.
            values[IDLE] = moving_rows(as_stored.gather(rows.values, every), rule, lengths)
        if self._expressions:
            scope = self._scope
            values |= {key: rows.values[key] for key in (*ID_COLUMNS, "timestamp", *scope.features)}
            values |= {"task": rows.tasks} if scope.uses_tasks else {}
            values |= self._stale_rows(files, slots, lengths)
        if self._as_float32:
            values |= {k: v.astype(np.float32) for k, v in values.items() if v.dtype == np.float64}
        return values

    def _stale_rows(self, files: FileCache, slots: Ints, lengths: Ints) -> Columns:
        """Flags the rows in which a feature of the expressions holds only a stand-in."""
        keys, stops = list(self._scope.features), np.cumsum(lengths).tolist()
        flags = {stale_key(key): np.zeros(stops[-1], bool) for key in keys}
        for slot, stop in zip(slots.tolist(), stops, strict=True) if keys else ():
            for key, found in self._source.row_faults(files, slot, keys).items():
                flags[stale_key(key)][stop - len(found.is_faulty) : stop] = found.is_faulty
                self._stale.setdefault(key, []).append(slot)
        return flags

    def _fill_unreadable(self, found: Columns) -> Columns:
        """Extends the results to the unreadable episodes, whose frames are all dropped."""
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
        results = {UNREADABLE: is_read}
        for setting, values in found.items():
            results[setting] = np.zeros(len(is_read), values.dtype)
            results[setting][is_read] = values
        return results


def _concatenate_columns(parts: list[Columns]) -> Columns:
    return {key: _concatenate([part[key] for part in parts]) for key in next(iter(parts), ())}


def _concatenate(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    is_mixed = {array.dtype.name for array in arrays} == {"int64", "uint64"}
    if is_mixed and all((array >= 0).all() for array in arrays):  # NumPy would make them floats.
        return np.concatenate(arrays, dtype=np.uint64, casting="unsafe")
    return np.concatenate(arrays)


def _idle_binding(
    config: Config, rule: DropIdle | None, resolver: FeatureResolver
) -> Binding | None:
    """Binds the stream that `drop_idle` watches, or else the stored feature of that name."""
    if rule is None:
        return None
    stream = (config.sample.streams or {}).get(rule.stream, StreamConfig())
    try:
        binding = resolver.bind(rule.stream, StreamConfig(source=stream.source), None)
    except ConfigError as error:
        raise ConfigError(f"drop_idle.stream is {rule.stream!r}, but {error}") from None
    width = int(np.prod(binding.shape))
    if binding.feature.kind != "number" or max(rule.dims or (0,)) >= width:
        raise ConfigError(
            f"drop_idle watches {rule.stream!r}, which is {binding.dtype} {list(binding.shape)}. "
            "Choose a stream of numbers, and dims that it has, counting from 0."
        )
    return binding
