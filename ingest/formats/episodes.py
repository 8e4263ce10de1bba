"""The episode and task tables of every format version, as one set of arrays."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ingest import limits
from ingest.errors import DataError
from ingest.formats.info import Info, Template
from ingest.formats.parquet import ParquetFile
from ingest.formats.storage import File, Store

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Placement:
    """Where each episode lies among the data files, or among one camera's video files."""

    template: Template
    key: str
    numbers: dict[str, Ints]  # The template's placeholders, per episode.
    # Where the episode would start, and how long its file would be, by the episodes' lengths.
    offset: Ints
    file_length: Ints
    # Seconds in the video file, the end exclusive. None where a file is one episode.
    start_s: Floats | None = None
    end_s: Floats | None = None

    def file(self, row: int) -> str:
        return self.template.fill(self.key, **{k: int(v[row]) for k, v in self.numbers.items()})

    def rows_in_file_of(self, row: int) -> Ints:
        same = np.ones(len(self.offset), bool)
        for numbers in self.numbers.values():
            same &= numbers == numbers[row]
        return np.flatnonzero(same)


@dataclass(frozen=True)
class EpisodeTable:
    """All of a dataset's episodes, sorted by `index`. A place in these arrays is a "row"."""

    index: Ints
    length: Ints
    first_frame: Ints  # Dataset-wide; stands in for an absent `index` column.
    data: Placement
    videos: dict[str, Placement]


def read_episodes(store: Store, info: Info, cameras: Collection[str]) -> EpisodeTable:
    """The episode table, with the placements of the video features in `cameras` only."""
    if cameras and info.video_path is None:
        raise DataError(f"{store.label('meta/info.json')} has videos but no video_path. Add it.")
    columns = _read_v3(store, cameras) if info.is_v3 else _read_v2(store)
    order = np.argsort(columns["episode_index"], kind="stable")
    columns = {name: values[order] for name, values in columns.items()}
    index, length = columns["episode_index"], columns["length"]
    if len(repeated := index[1:][np.diff(index) == 0]):
        raise DataError(f"The episode table lists episode {repeated[0]} twice. Remove one entry.")
    if len(odd := np.flatnonzero((length < 0) | (length > limits.FILE_FRAMES))):
        raise DataError(
            f"The episode table gives episode {index[odd[0]]} a length of {length[odd[0]]:,}; "
            f"the limit is 0 to {limits.FILE_FRAMES:,} frames. Correct the entry."
        )

    def place(template: Template, key: str, prefix: str) -> Placement:
        chunk = index // info.chunks_size
        known = {
            "episode_index": index,
            "episode_chunk": chunk,
            "chunk_index": columns.get(f"{prefix}/chunk_index", chunk),
            "file_index": columns.get(f"{prefix}/file_index", index),
        }
        numbers = {name: values for name, values in known.items() if name in template.fields}
        start_s = columns.get(f"{prefix}/from_timestamp")
        offset, file_length = _stack_up(list(numbers.values()), start_s, length)
        end_s = columns.get(f"{prefix}/to_timestamp")
        return Placement(template, key, numbers, offset, file_length, start_s, end_s)

    videos = {key: place(info.video_path, key, f"videos/{key}") for key in cameras}  # type: ignore[arg-type]
    data = place(info.data_path, "", "data")
    return EpisodeTable(index, length, np.cumsum(length) - length, data, videos)


def _stack_up(file_id: list[Ints], start_s: Floats | None, length: Ints) -> tuple[Ints, Ints]:
    """Lays the episodes of each file end to end: each one's offset, and its file's length."""
    order = np.lexsort([np.arange(len(length)) if start_s is None else start_s, *file_id])
    opens_file = np.arange(len(length)) == 0
    for numbers in file_id:
        opens_file[1:] |= np.diff(numbers[order]) != 0
    file = np.cumsum(opens_file) - 1
    before = np.cumsum(length[order]) - length[order]
    offset, file_length = np.empty_like(length), np.empty_like(length)
    offset[order] = before - before[opens_file][file]
    file_length[order] = np.bincount(file, length[order]).astype(np.int64)[file]
    return offset, file_length


def _read_v2(store: Store) -> dict[str, NDArray[Any]]:
    entries = list(_json_lines(store, "meta/episodes.jsonl", episode_index=int, length=int))
    table = np.array(entries, np.int64).reshape(-1, 2)
    return {"episode_index": table[:, 0], "length": table[:, 1]}


def _read_v3(store: Store, cameras: Collection[str]) -> dict[str, NDArray[Any]]:
    required = ["episode_index", "length", "data/chunk_index", "data/file_index"]
    for key in cameras:
        required += [f"videos/{key}/{x}" for x in ("chunk_index", "file_index", "from_timestamp")]
    optional = [f"videos/{key}/to_timestamp" for key in cameras]
    names = [name for name in store.files_under("meta/episodes") if name.endswith(".parquet")]
    if not names:
        raise DataError(f"{store.label('meta/episodes')} has no parquet files. Restore them.")
    pieces: dict[str, list[NDArray[Any]]] = {column: [] for column in required + optional}
    for name in names:
        file = ParquetFile(File(store, name))
        table = file.read([c for c in pieces if c in file.columns], limit=limits.TABLE_BYTES)
        for column, found in pieces.items():
            kind = pa.float64() if column.endswith("timestamp") else pa.int64()
            if column in file.columns and not table[column].null_count:
                try:
                    found.append(table[column].cast(kind).to_numpy())
                    continue
                except pa.ArrowException:
                    pass
            if column in required:
                raise DataError(
                    f"{store.label(name)} lacks a number in the column {column!r}. "
                    "Restore the episode table, or leave that camera out of sample.streams."
                )
    return {c: np.concatenate(found) for c, found in pieces.items() if len(found) == len(names)}


def read_tasks(store: Store, info: Info) -> dict[int, str]:
    """Task text by task_index."""
    name = "meta/tasks.parquet"
    if not info.is_v3 or (not store.exists(name) and store.exists("meta/tasks.jsonl")):
        return dict(_json_lines(store, "meta/tasks.jsonl", task_index=int, task=str))
    file = ParquetFile(File(store, name))
    texts = [column for column in ("task", "__index_level_0__") if column in file.columns]
    table = file.read([*texts, *({"task_index"} & file.columns)], limit=limits.TABLE_BYTES)
    for column in texts:
        text = table[column].to_pylist()
        if all(isinstance(entry, str) for entry in text):
            indexed = "task_index" in file.columns
            numbers = table["task_index"].to_pylist() if indexed else range(len(text))
            return dict(zip(numbers, text, strict=True))
    raise DataError(f"{store.label(name)} has no task text. Add it as a column named 'task'.")


def read_episode_task(store: Store, info: Info, episode: int) -> list[str]:
    """The tasks that the episode table lists for one episode."""
    if not info.is_v3:
        entries = _json_lines(store, "meta/episodes.jsonl", episode_index=int, tasks=list)
        return next(tasks for index, tasks in entries if index == episode)
    table = pq.read_table(
        store.path("meta/episodes"),
        filesystem=store.filesystem,
        filters=[("episode_index", "=", episode)],
    )
    return table["tasks"][0].as_py() if "tasks" in table.column_names else []


def _json_lines(store: Store, name: str, **fields: type) -> Iterator[tuple[Any, ...]]:
    content = store.read(name, limits.TABLE_BYTES)
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip(b" \t\xef\xbb\xbf"):
            continue
        try:
            entry = json.loads(line)
            yield tuple(kind(entry[field]) for field, kind in fields.items())
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise File(store, name).damaged("JSON lines", f"line {number}: {reason}") from None
