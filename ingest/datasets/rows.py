"""Reads an episode's numbers and text as arrays, and derives the standard columns that it lacks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ingest.arrays import Floats, Ints
from ingest.datasets.features import STANDARD_COLUMNS, Feature, scalar
from ingest.datasets.file_cache import FileCache
from ingest.datasets.parquet import to_array, to_stored_array
from ingest.datasets.source import DatasetSource, Map
from ingest.datasets.tables.language import TextFeature
from ingest.datasets.tables.side_tables import SideFeature
from ingest.errors import DataError, did_you_mean

Features = Mapping[str, Feature]  # By stored key.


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
    files: FileCache, source: DatasetSource, features: Features, episode_slot: int
) -> Rows:
    """Reads and validates an episode's standard columns, and the `features` that are no cameras."""
    with open_table(files, source, episode_slot, _columns_of(features), STANDARD_COLUMNS) as table:
        rows = _convert(table, features, source, np.array([episode_slot]))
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
            frame = _integers(table, "frame_index")
            if (np.diff(frame) < 0).any() and np.array_equal(np.sort(frame), np.arange(length)):
                table = table.take(np.argsort(frame))
        yield table
    except DataError as error:
        raise error.with_context(f"in {label}, ") from None


def read_many_rows(
    files: FileCache, source: DatasetSource, features: Features, slots: Ints, io_map: Map
) -> Rows | None:
    """Reads several episodes' numbers and text end to end, much faster than one at a time.

    Returns None unless they are stored regularly. Use `read_rows` then.
    """
    lengths = source.episodes.length[slots]
    columns = dict.fromkeys([*_columns_of(features), *STANDARD_COLUMNS])
    table = source.rows_of_many(files, slots, list(columns), io_map)
    if table is None or table.num_rows != lengths.sum():
        return None
    frame = np.arange(table.num_rows) - (np.cumsum(lengths) - lengths).repeat(lengths)
    expected = {"frame_index": frame, "episode_index": source.episodes.index[slots].repeat(lengths)}
    if any((_integers(table, key) != values).any() for key, values in expected.items()):
        return None
    return _with_side_tables(_convert(table, features, source, slots), files, features)


def _columns_of(features: Features) -> list[str]:
    """Returns the stored columns that are needed for the features, besides the standard ones."""
    columns = {
        feature.column if isinstance(feature, TextFeature) else key
        for key, feature in features.items()
        if _is_in_rows(key, feature)
    }
    return sorted(columns)


def _is_in_rows(key: str, feature: Feature) -> bool:
    return not (feature.is_camera or key in STANDARD_COLUMNS or isinstance(feature, SideFeature))


def _with_side_tables(rows: Rows, files: FileCache, features: Features) -> Rows:
    for key, feature in features.items():
        if isinstance(feature, SideFeature):
            rows.values[key], is_absent = feature.values(files, rows.values)
            if is_absent.any():
                rows.absent[key] = is_absent
    return rows


def _integers(table: pa.Table, key: str) -> Ints:
    return to_array(table[key], scalar(key, "int64"))


def _convert(table: pa.Table, features: Features, source: DatasetSource, slots: Ints) -> Rows:
    """Converts some episodes' rows. Only a single episode may lack standard columns."""
    episodes, stored, count = source.episodes, table.schema.names, np.arange(table.num_rows)
    lengths, first = episodes.length[slots], episodes.first_frame[slots[0]]
    frame = _integers(table, "frame_index") if "frame_index" in stored else count
    if "timestamp" in stored:
        seconds = to_array(table["timestamp"], scalar("timestamp", "float64"))
        timestamp = to_stored_array(table["timestamp"], scalar("timestamp", "float32"))
    else:
        seconds = frame / source.info.fps
        timestamp = seconds.astype(np.float32)
    task = (
        _integers(table, "task_index") if "task_index" in stored else _only_task(source, slots[0])
    )
    by_episode = zip(slots.tolist(), np.split(task, np.cumsum(lengths)[:-1]), strict=True)
    tasks = np.concatenate([_task_texts(source, slot, numbers) for slot, numbers in by_episode])
    values = {
        "timestamp": timestamp,
        "frame_index": frame,
        "episode_index": episodes.index[slots].repeat(lengths),
        "index": _integers(table, "index") if "index" in stored else first + count,
        "task_index": task,
    }
    for key, feature in features.items():
        if isinstance(feature, TextFeature):
            values[key] = feature.texts(table[feature.column], seconds)
        elif _is_in_rows(key, feature):
            values[key] = to_stored_array(table[key], feature)
    return Rows(seconds, values, tasks, {})


def _task_texts(source: DatasetSource, episode_slot: int, task: Ints) -> NDArray[np.object_]:
    numbers, which = np.unique(task, return_inverse=True)
    texts = source.task_table.of_episode(numbers.tolist(), source.episodes.tasks_of(episode_slot))
    return np.array(list(texts.values()), object)[which]


def _only_task(source: DatasetSource, episode_slot: int) -> Ints:
    """Returns `task_index` for a file that lacks the column, if the episode has a single task."""
    numbers = source.task_table.numbers_of(source.episodes.tasks_of(episode_slot))
    if len(numbers) != 1:
        raise DataError("task_index is absent, and the episode has no single task. Add the column.")
    return np.full(source.episodes.length[episode_slot], numbers[0])
