"""Writes a dataset's meta/ folder."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ingest.datasets.features import ID_COLUMNS
from ingest.jobs.write.encoding import encode_tables, new_file
from ingest.jobs.write.statistics import Statistics
from ingest.storage.files import Store

CHUNK = 1000
STANDARD_FEATURES = {
    "timestamp": {"dtype": "float32", "shape": [1], "names": None},
    **{key: {"dtype": "int64", "shape": [1], "names": None} for key in ID_COLUMNS},
}
_OWN_COLUMNS = "episode_index", "tasks", "length", "dataset_from_index", "dataset_to_index"
_OWN_PREFIXES = "data/", "videos/", "meta/", "stats/"
# So many entries are held as Python objects, and so many such batches make a row group.
_BATCH_ENTRIES, _GROUP_BATCHES = 256, 32
_TEMPLATES = {
    "v3": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
    "v2": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
}


@dataclass(frozen=True)
class Entry:
    """An episode's row in the episode table."""

    length: int
    tasks: list[str]
    data_file: int
    videos: Mapping[str, tuple[int, float]]  # By camera: the file's number, and the start in s.
    statistics: Statistics = field(default_factory=dict)


def file_name(version: str, number: int, camera: str | None = None) -> str:
    """Returns the path of a data file, or of a camera's video. In v2, `number` is the episode."""
    chunk, file = divmod(number, CHUNK)
    return _TEMPLATES[version[:2]][camera is not None].format(
        chunk_index=chunk,
        file_index=file,
        episode_chunk=chunk,
        episode_index=number,
        video_key=camera,
    )


def video_feature(height: int, width: int, fps: float, **info: Any) -> dict[str, Any]:
    """Returns a video's entry in the features of info.json."""
    details = {"height": height, "width": width, "fps": fps, "channels": 3, **info}
    return {
        "dtype": "video",
        "shape": [height, width, details["channels"]],
        "names": ["height", "width", "channels"],
        "info": {f"video.{key}": value for key, value in details.items()} | {"has_audio": False},
    }


def is_own_column(name: str) -> bool:
    """Returns whether LeRobot's episode table has such a column, so that no fact can."""
    return name in _OWN_COLUMNS or name.startswith(_OWN_PREFIXES)


def write_meta(
    store: Store,
    version: str,
    fps: float,
    features: Mapping[str, Mapping[str, Any]],
    entries: Iterable[Entry],
    tasks: Sequence[str],
    statistics: Statistics,
    robot_type: str | None = None,
    facts: pa.Table | None = None,
) -> None:
    """Writes meta/, ending with info.json. Call it last, as that file makes a folder a dataset.

    It goes through `entries` once, and holds few of them. `facts` has a row for each.
    """
    cameras = [key for key, feature in features.items() if feature["dtype"] == "video"]
    lengths: list[int] = []

    def counted() -> Iterator[Entry]:
        for entry in entries:
            lengths.append(entry.length)
            yield entry

    facts = pa.table({}) if facts is None else facts
    if version.startswith("v3"):
        _write_episode_table(store, _episode_rows(counted(), fps), facts)
        store.write("meta/tasks.parquet", encode_tables([_task_table(tasks)]))
    else:
        _write_lines(store, version, counted(), tasks, facts)
    store.write("meta/stats.json", json.dumps(statistics).encode())
    data_path, video_path = _TEMPLATES[version[:2]]
    info = {
        "codebase_version": version,
        "robot_type": robot_type,
        "fps": int(fps) if fps == int(fps) else fps,
        "total_episodes": len(lengths),
        "total_frames": sum(lengths),
        "total_tasks": len(tasks),
        "chunks_size": CHUNK,
        "splits": {"train": f"0:{len(lengths)}"},
        "data_path": data_path,
        "video_path": video_path if cameras else None,
        "features": {**features, **STANDARD_FEATURES},
    }
    store.write("meta/info.json", json.dumps(info, indent=2).encode())


def _write_lines(
    store: Store, version: str, entries: Iterable[Entry], tasks: Sequence[str], facts: pa.Table
) -> None:
    """Writes the tables of v2, which are JSON Lines."""
    names = "episodes", "tasks", *["episodes_stats"] * (version == "v2.1")
    with ExitStack() as stack:
        files = {name: stack.enter_context(new_file(store, f"meta/{name}.jsonl")) for name in names}

        def add(name: str, line: dict[str, Any]) -> None:
            if name in files:
                files[name].write(f"{json.dumps(line)}\n".encode())

        for index, task in enumerate(tasks):
            add("tasks", {"task_index": index, "task": task})
        for index, entry in enumerate(entries):
            own = {name: facts[name][index].as_py() for name in facts.column_names}
            line = {"episode_index": index, "tasks": entry.tasks, "length": entry.length} | own
            add("episodes", line)
            add("episodes_stats", {"episode_index": index, "stats": entry.statistics})


def _write_episode_table(store: Store, rows: Iterator[dict[str, Any]], facts: pa.Table) -> None:
    batches = map(pa.Table.from_pylist, _batched(rows, _BATCH_ENTRIES))
    with ExitStack() as stack:
        file = stack.enter_context(new_file(store, "meta/episodes/chunk-000/file-000.parquet"))
        writer, start = None, 0
        for table in map(pa.concat_tables, _batched(batches, _GROUP_BATCHES)):
            for name in facts.column_names:
                table = table.append_column(name, facts[name].slice(start, len(table)))
            writer = writer or stack.enter_context(pq.ParquetWriter(file, table.schema))
            writer.write_table(table)
            start += len(table)


def _batched(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while batch := list(itertools.islice(items, size)):
        yield batch


def _episode_rows(entries: Iterable[Entry], fps: float) -> Iterator[dict[str, Any]]:
    first = 0
    for index, entry in enumerate(entries):
        row = {"episode_index": index, "tasks": entry.tasks, "length": entry.length}
        row |= {"dataset_from_index": first, "dataset_to_index": first + entry.length}
        files = {"data": entry.data_file, "meta/episodes": 0}
        for key, (number, start_s) in entry.videos.items():
            files[f"videos/{key}"] = number
            row[f"videos/{key}/from_timestamp"] = start_s
            row[f"videos/{key}/to_timestamp"] = start_s + entry.length / fps
        for prefix, number in files.items():
            row[f"{prefix}/chunk_index"], row[f"{prefix}/file_index"] = divmod(number, CHUNK)
        for key, statistics in entry.statistics.items():
            row |= {f"stats/{key}/{name}": values for name, values in statistics.items()}
        yield row
        first += entry.length


def _task_table(tasks: Sequence[str]) -> pa.Table:
    import pandas as pd

    # LeRobot takes the text from the pandas index; as a plain column, each task reads as a number.
    frame = pd.DataFrame({"task_index": range(len(tasks))}, index=pd.Index(tasks, name="task"))
    return pa.Table.from_pandas(frame)
