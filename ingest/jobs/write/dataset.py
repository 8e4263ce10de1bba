"""Writes a small dataset from episodes in memory."""

import itertools
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.errors import ConfigError, DataError
from ingest.jobs.write import statistics
from ingest.jobs.write.columns import Column, Images, is_video, to_columns
from ingest.jobs.write.encoding import Encoding, encode_rows, encode_video
from ingest.jobs.write.meta import Entry, file_name, video_feature, write_meta
from ingest.storage.files import Store

_CODEC_NAMES = {"libx264": "h264", "libx265": "hevc", "libsvtav1": "av1", "libaom-av1": "av1"}


def write_dataset(
    root: str | os.PathLike[str],
    episodes: Iterable[Mapping[str, Any]],
    fps: float,
    *,
    version: str = "v3.0",
    encoding: Encoding | None = None,
    episodes_per_data_file: int = 100,
    episodes_per_video_file: int = 100,
) -> None:
    """Writes a LeRobot dataset. It is built in memory, and written once all of it is valid.

    Args:
        root: A folder that is new or empty.
        episodes: A list or a generator. Each maps a feature to its rows, one per frame, or to one
            value for all frames. uint8 [N, H, W, 3] becomes a video. Image files, as bytes, are
            embedded unchanged. Other numbers and text keep their type and shape. "task" is text,
            and "timestamp" is optional.
        fps: The rate of rows and of frames.
        version: "v2.0", "v2.1" or "v3.0".
        encoding: The videos' codec and quality. The default is lossy.
        episodes_per_data_file: How many episodes share a Parquet file, in v3.0.
        episodes_per_video_file: How many episodes share a video file, in v3.0.

    Raises:
        DataError: A value cannot be stored whole, episodes differ in their features, or timestamps
            do not fit `fps`. Nothing is written then.
        ConfigError: `root` is not empty, or an argument is out of range.
    """
    if "://" in os.fspath(root):
        raise ConfigError(f"{root} is a URL. Write the dataset to a folder, and upload that.")
    root, sizes = Path(root).expanduser(), (episodes_per_data_file, episodes_per_video_file)
    is_rate = isinstance(fps, numbers.Real) and 0 < float(fps) < math.inf
    if version not in ("v2.0", "v2.1", "v3.0") or not is_rate:
        raise ConfigError("Give a positive fps, and the version v2.0, v2.1 or v3.0.")
    if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise ConfigError("Give the episodes per file as positive integers.")
    if isinstance(episodes, Mapping) or not np.iterable(episodes):
        raise ConfigError("Give episodes as a list or a generator, with a dict for each episode.")
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise ConfigError(f"{root} is not empty. Write the dataset to a new folder.")

    per_data, per_video = sizes if version == "v3.0" else (1, 1)
    writer = _Writer(version, float(fps), encoding or Encoding(), per_data, per_video)
    for index, episode in enumerate(episodes):
        try:
            # A generator may fill the same arrays again for its next episode.
            writer.add(episode, copies_frames=not isinstance(episodes, list | tuple))
        except DataError as error:
            raise error.with_context(f"Episode {index}: ") from None
    writer.write(Store(str(root)))


class _Writer:
    """Collects a dataset's files. It holds raw frames only for the current video files."""

    def __init__(
        self, version: str, fps: float, encoding: Encoding, per_data: int, per_video: int
    ) -> None:
        self._version, self._fps, self._encoding = version, fps, encoding
        self._per_data, self._per_video = per_data, per_video
        self._features: dict[str, dict[str, Any]] = {}
        self._tasks: dict[str, int] = {}
        self._entries: list[Entry] = []
        self._rows: list[dict[str, Any]] = []
        self._frames: dict[str, list[NDArray[Any]]] = {}  # By camera, then by episode.
        self._files: dict[str, bytes] = {}
        self._row_count = 0

    def add(self, episode: Mapping[str, Any], copies_frames: bool) -> None:
        index, (length, columns) = len(self._entries), to_columns(episode)
        texts = _pop_per_frame(columns, "task", np.full(length, "", object)).tolist()
        standard = self._standard_columns(columns, texts)
        self._validate_features({key: self._declaration(column) for key, column in columns.items()})
        rows, videos, cameras = {}, {}, {}
        for key, column in columns.items():
            if isinstance(column, Images):
                rows[key], cameras[key] = column.column, column.sampled
            elif is_video(column):
                earlier = self._frames.setdefault(key, [])
                videos[key] = index // self._per_video, sum(map(len, earlier)) / self._fps
                earlier.append(column.copy() if copies_frames else column)
                cameras[key] = column[:: statistics.sampling_step(length)]
            else:
                rows[key] = (column[:, 0] if column.shape[1:] == (1,) else column).copy()
        self._rows.append(rows | standard)
        measured = statistics.of_columns(self._rows[-1]) | {
            key: statistics.of_camera(np.moveaxis(sampled, -1, 1), length, 255)
            for key, sampled in cameras.items()
        }
        tasks = list(dict.fromkeys(texts))
        self._entries.append(Entry(length, tasks, index // self._per_data, videos, measured))
        self._row_count += length
        if len(self._entries) % self._per_video == 0:
            self._encode_frames()

    def write(self, store: Store) -> None:
        version, fps, rows, entries = self._version, self._fps, self._rows, self._entries
        if not entries:
            raise ConfigError("There are no episodes to write. Give at least one.")
        for number, start in enumerate(range(0, len(rows), self._per_data)):
            episodes = rows[start : start + self._per_data]
            self._files[file_name(version, number)] = encode_rows(episodes, fps)
        self._encode_frames()
        arrays = [key for key, column in rows[0].items() if isinstance(column, np.ndarray)]
        columns = {key: np.concatenate([episode[key] for episode in rows]) for key in arrays}
        pooled = statistics.pooled([entry.statistics for entry in entries])
        overall = pooled | statistics.of_columns(columns)
        for name, content in self._files.items():
            store.write(name, content)
        write_meta(store, version, fps, self._features, entries, list(self._tasks), overall)

    def _standard_columns(self, columns: dict[str, Column], texts: list[str]) -> dict[str, Any]:
        """Returns the columns that every dataset has, and takes them out of `columns`."""
        frame, tasks = np.arange(len(texts)), self._tasks
        numbered = {
            "frame_index": frame,
            "episode_index": np.full(len(frame), len(self._entries)),
            "index": self._row_count + frame,
            "task_index": np.array([tasks.setdefault(text, len(tasks)) for text in texts]),
        }
        for key, expected in numbered.items():
            if not np.array_equal(_pop_per_frame(columns, key, expected), expected):
                raise DataError(
                    f"{key!r} is numbered by the writer, and the given numbers differ. Leave it "
                    "out, or give it another name to keep it."
                )
        seconds = _pop_per_frame(columns, "timestamp", frame / self._fps)
        return {"timestamp": seconds.astype(np.float32)} | numbered

    def _declaration(self, column: Column) -> dict[str, Any]:
        """Returns a column's entry in the features of info.json."""
        if isinstance(column, Images):
            names = ["height", "width", "channels"]
            return {"dtype": "image", "shape": list(column.sampled.shape[1:]), "names": names}
        if is_video(column):
            encoding = self._encoding
            return video_feature(
                column.shape[1],
                column.shape[2],
                int(self._fps) if self._fps.is_integer() else self._fps,
                codec=_CODEC_NAMES.get(encoding.codec, encoding.codec),
                pix_fmt=encoding.pixel_format,
                g=encoding.gop,
                crf=encoding.crf,
            )
        dtype = "string" if column.dtype == object else column.dtype.name
        return {"dtype": dtype, "shape": list(column.shape[1:] or [1]), "names": None}

    def _validate_features(self, features: dict[str, dict[str, Any]]) -> None:
        """Raises a `DataError` unless the features equal those of the first episode."""
        if not self._entries:
            self._features = features
        for key in features | self._features:
            here, first = (
                f"{side[key]['dtype']} {side[key]['shape']}" if key in side else "absent"
                for side in (features, self._features)
            )
            if here != first:
                raise DataError(
                    f"{key!r} is {here}, but in episode 0 it is {first}. Give all episodes the "
                    "same features, with the same types and shapes."
                )

    def _encode_frames(self) -> None:
        number = (len(self._entries) - 1) // self._per_video
        for key, episodes in self._frames.items():
            video = encode_video(itertools.chain(*episodes), self._fps, self._encoding)
            self._files[file_name(self._version, number, key)] = video
        self._frames = {}


def _pop_per_frame(columns: dict[str, Column], key: str, default: NDArray[Any]) -> NDArray[Any]:
    """Pops a column that has one value per frame: text if `default` is, or else a number."""
    column, is_text = columns.pop(key, default), default.dtype == object
    values = column.ravel() if isinstance(column, np.ndarray) else np.empty(0)
    if len(values) != len(default) or (values.dtype == object) != is_text:
        kind = "text" if is_text else "number"
        raise DataError(f"{key!r} needs one {kind} per frame. Give that, or rename it.")
    return values
