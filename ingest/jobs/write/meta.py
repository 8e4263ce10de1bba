"""Writes a dataset's meta/ folder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ingest.datasets.features import ID_COLUMNS
from ingest.jobs.write.encoding import encode_tables
from ingest.jobs.write.statistics import Statistics
from ingest.storage.files import Store

CHUNK = 1000
STANDARD_FEATURES = {
    "timestamp": {"dtype": "float32", "shape": [1], "names": None},
    **{key: {"dtype": "int64", "shape": [1], "names": None} for key in ID_COLUMNS},
}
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


def write_meta(
    store: Store,
    version: str,
    fps: float,
    features: Mapping[str, Mapping[str, Any]],
    entries: Sequence[Entry],
    tasks: Sequence[str],
    statistics: Statistics,
    robot_type: str | None = None,
) -> None:
    """Writes meta/, ending with info.json. Call it last, as that file makes a folder a dataset."""
    cameras = [key for key, feature in features.items() if feature["dtype"] == "video"]
    if version.startswith("v3"):
        table = _episode_table(entries, fps)
        store.write("meta/episodes/chunk-000/file-000.parquet", encode_tables([table]))
        store.write("meta/tasks.parquet", encode_tables([_task_table(tasks)]))
    else:
        episodes = (
            {"episode_index": i, "tasks": e.tasks, "length": e.length}
            for i, e in enumerate(entries)
        )
        named = ({"task_index": i, "task": task} for i, task in enumerate(tasks))
        tables = {"episodes": episodes, "tasks": named}
        if version == "v2.1":
            tables["episodes_stats"] = (
                {"episode_index": i, "stats": e.statistics} for i, e in enumerate(entries)
            )
        for name, lines in tables.items():
            store.write(f"meta/{name}.jsonl", "".join(f"{json.dumps(x)}\n" for x in lines).encode())
    store.write("meta/stats.json", json.dumps(statistics).encode())
    data_path, video_path = _TEMPLATES[version[:2]]
    info = {
        "codebase_version": version,
        "robot_type": robot_type,
        "fps": int(fps) if fps == int(fps) else fps,
        "total_episodes": len(entries),
        "total_frames": sum(entry.length for entry in entries),
        "total_tasks": len(tasks),
        "chunks_size": CHUNK,
        "splits": {"train": f"0:{len(entries)}"},
        "data_path": data_path,
        "video_path": video_path if cameras else None,
        "features": {**features, **STANDARD_FEATURES},
    }
    store.write("meta/info.json", json.dumps(info, indent=2).encode())


def _episode_table(entries: Sequence[Entry], fps: float) -> pa.Table:
    rows, first = [], 0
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
        rows.append(row)
        first += entry.length
    return pa.Table.from_pylist(rows)


def _task_table(tasks: Sequence[str]) -> pa.Table:
    import pandas as pd

    # LeRobot takes the text from the pandas index; as a plain column, each task reads as a number.
    frame = pd.DataFrame({"task_index": range(len(tasks))}, index=pd.Index(tasks, name="task"))
    return pa.Table.from_pandas(frame)
