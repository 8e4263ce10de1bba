"""Reads an episode's numbers and text as arrays, and derives the standard columns that it lacks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ingest.arrays import Floats, Ints
from ingest.datasets.features import ID_COLUMNS, STANDARD_COLUMNS, Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.parquet import to_array, to_stored_array
from ingest.datasets.source import DatasetSource, Map
from ingest.datasets.tables.language import TextFeature
from ingest.datasets.tables.side_tables import SideFeature
from ingest.errors import DataError, did_you_mean

_TIMESTAMP = Feature("timestamp", "number", (), "float32", {"dtype": "float32"})


@dataclass(frozen=True)
class Rows:
    """An episode's numbers and text. The first axis of each array counts its rows."""

    seconds: Floats  # Each row's timestamp.
    # By stored key, the standard columns included. As `to_stored_array` gives them, so their type
    # may be wider than the one that a stream delivers.
    values: dict[str, NDArray[Any]]
    tasks: NDArray[np.object_]  # Each row's instruction.
    # By the key of a side table's column, if some rows have no value there: which ones.
    absent: dict[str, NDArray[np.bool_]]

    @property
    def nbytes(self) -> int:
        arrays = [self.seconds, self.tasks, *self.values.values()]
        return sum(array.nbytes for array in arrays)

    def require_values(self, key: str, rows: Ints) -> None:
        """Raises if a side table's column has no value in one of these rows."""
        if key in self.absent and len(missing := rows[self.absent[key][rows]]):
            raise DataError(
                f"the side table of {key!r} has no value for row {missing[0]}. Add it there, or "
                "leave out the samples that need it with `where`."
            )


def read_rows(
    files: FileCache, source: DatasetSource, features: Mapping[str, Feature], episode_slot: int
) -> Rows:
    """Reads and validates an episode's standard columns, and the `features` that are no cameras."""
    features, columns = _stored_columns(features)
    with open_table(files, source, episode_slot, sorted(columns), STANDARD_COLUMNS) as table:
        rows = _convert(table, features, source, episode_slot)
    return _with_side_tables(rows, files, features)


@contextmanager
def open_table(
    files: FileCache,
    source: DatasetSource,
    episode_slot: int,
    required: Sequence[str],
    optional: Sequence[str],
) -> Iterator[pa.Table]:
    """Yields an episode's stored columns in frame order. A `DataError` gets the file's name."""
    label, stored = source.columns(files, episode_slot)
    if absent := [key for key in required if key not in stored]:
        key, info = absent[0], source.info
        claim = f"{info.declared_in} declares it" if key in info.features else "other files do"
        raise DataError(
            f"{label} has no column {key!r}, though {claim}. {did_you_mean(key, stored)} Name the "
            "column that is stored, add this one, or leave it out of sample.streams."
        )
    table = source.rows(files, episode_slot, [*required, *(k for k in optional if k in stored)])
    if table.num_rows != (length := source.episodes.length[episode_slot]):
        raise DataError(
            f"{label} has {table.num_rows} rows of it, but the episode table gives "
            f"the length {length}. Correct the table."
        )
    try:
        if "frame_index" in table.schema.names:
            frame = _standard(table, "frame_index", "int64")
            if (np.diff(frame) < 0).any() and np.array_equal(np.sort(frame), np.arange(length)):
                table = table.take(np.argsort(frame))
        yield table
    except DataError as error:
        raise error.with_context(f"in {label}, ") from None


def read_many_rows(
    files: FileCache,
    source: DatasetSource,
    features: Mapping[str, Feature],
    slots: Ints,
    io_map: Map,
) -> Rows | None:
    """Reads several episodes' numbers and text end to end, much faster than one at a time.

    Returns None unless they are stored regularly. Use `read_rows` then.
    """
    features, columns = _stored_columns(features)
    episodes, lengths = source.episodes, source.episodes.length[slots]
    table = source.rows_of_many(
        files, slots, [*sorted(columns - {*STANDARD_COLUMNS}), *STANDARD_COLUMNS], io_map
    )
    if table is None or table.num_rows != lengths.sum():
        return None
    values = {key: _standard(table, key, "int64") for key in ID_COLUMNS}
    firsts = np.cumsum(lengths) - lengths
    is_in_order = values["frame_index"] == np.arange(table.num_rows) - firsts.repeat(lengths)
    if not (is_in_order & (values["episode_index"] == episodes.index[slots].repeat(lengths))).all():
        return None
    seconds, tasks = _standard(table, "timestamp", "float64"), np.empty(table.num_rows, object)
    for slot, first, length in zip(slots.tolist(), firsts.tolist(), lengths.tolist(), strict=True):
        episode = slice(first, first + length)
        tasks[episode] = _task_texts(source, slot, values["task_index"][episode])
    values |= {"timestamp": _timestamps(table, seconds)} | _values(table, features, seconds)
    return _with_side_tables(Rows(seconds, values, tasks, {}), files, features)


def _stored_columns(features: Mapping[str, Feature]) -> tuple[dict[str, Feature], set[str]]:
    """Returns the features that are neither cameras nor standard, and the columns they need."""
    features = {k: f for k, f in features.items() if not f.is_camera and k not in STANDARD_COLUMNS}
    columns = {
        feature.column if isinstance(feature, TextFeature) else key
        for key, feature in features.items()
        if not isinstance(feature, SideFeature)
    }
    return features, columns


def _with_side_tables(rows: Rows, files: FileCache, features: Mapping[str, Feature]) -> Rows:
    for key, feature in features.items():
        if isinstance(feature, SideFeature):
            rows.values[key], is_absent = feature.values(files, rows.values)
            if is_absent.any():
                rows.absent[key] = is_absent
    return rows


def _standard(table: pa.Table, key: str, dtype: str) -> NDArray[Any]:
    return to_array(table[key], Feature(key, "number", (), dtype, {"dtype": dtype}))


def _timestamps(table: pa.Table, seconds: Floats) -> NDArray[Any]:
    """Returns the timestamp column at its stored precision, or as float32 if it is derived."""
    if "timestamp" not in table.schema.names:
        return seconds.astype(np.float32)
    return to_stored_array(table["timestamp"], _TIMESTAMP)


def _task_texts(source: DatasetSource, episode_slot: int, task: Ints) -> NDArray[np.object_]:
    numbers, which = np.unique(task, return_inverse=True)
    texts = source.task_table.of_episode(numbers.tolist(), source.episodes.tasks_of(episode_slot))
    return np.array(list(texts.values()), object)[which]


def _values(
    table: pa.Table, features: Mapping[str, Feature], seconds: Floats
) -> dict[str, NDArray[Any]]:
    values: dict[str, NDArray[Any]] = {}
    for key, feature in features.items():
        if isinstance(feature, TextFeature):
            values[key] = feature.texts(table[feature.column], seconds)
        elif not isinstance(feature, SideFeature):
            values[key] = to_stored_array(table[key], feature)
    return values


def _convert(
    table: pa.Table, features: dict[str, Feature], source: DatasetSource, episode_slot: int
) -> Rows:
    names = table.schema.names

    def standard(key: str, dtype: str) -> NDArray[Any] | None:
        return _standard(table, key, dtype) if key in names else None

    count, frame = np.arange(table.num_rows), standard("frame_index", "int64")
    frame = count if frame is None else frame
    seconds, index = standard("timestamp", "float64"), standard("index", "int64")
    seconds = frame / source.info.fps if seconds is None else seconds
    task = standard("task_index", "int64")
    task = _only_task(source, episode_slot) if task is None else task
    tasks = _task_texts(source, episode_slot, task)
    values = {
        "timestamp": _timestamps(table, seconds),
        "frame_index": frame,
        "episode_index": np.full(len(count), source.episodes.index[episode_slot]),
        "index": source.episodes.first_frame[episode_slot] + count if index is None else index,
        "task_index": task,
    }
    return Rows(seconds, values | _values(table, features, seconds), tasks, {})


def _only_task(source: DatasetSource, episode_slot: int) -> Ints:
    """Returns `task_index` for a file that lacks the column, if the episode has a single task."""
    numbers = source.task_table.numbers_of(source.episodes.tasks_of(episode_slot))
    if len(numbers) != 1:
        raise DataError("task_index is absent, and the episode has no single task. Add the column.")
    return np.full(source.episodes.length[episode_slot], numbers[0])
