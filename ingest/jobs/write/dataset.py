"""Writes a dataset from a user's episodes, one at a time."""

import json
import math
import numbers
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ingest.datasets.parquet import nesting_levels
from ingest.errors import ConfigError, DataError
from ingest.jobs.write import facts, statistics
from ingest.jobs.write.columns import Column, Images, is_video, to_columns
from ingest.jobs.write.encoding import Encoding, VideoWriter, episode_table, writing
from ingest.jobs.write.meta import Entry, file_name, video_feature, write_meta
from ingest.storage.files import Store

_READ_BYTES = 4 << 20  # Of the rows that are read back at a time, for their quantiles.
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
    """Writes a LeRobot dataset. It holds one episode in memory at a time.

    Args:
        root: A folder that is new or empty.
        episodes: A list or a generator. Each maps a feature to its rows, one per frame, or to one
            value for all frames. uint8 [N, H, W, 3] becomes a video. Image files, as bytes, are
            embedded unchanged. Other numbers and text keep their type and shape. "task" is text,
            and "timestamp" is optional. "facts" is a dict of what holds for the whole episode,
            which goes into the episode table.
        fps: The rate of rows and of frames.
        version: "v2.0", "v2.1" or "v3.0".
        encoding: The videos' codec and quality. The default is lossy.
        episodes_per_data_file: How many episodes share a Parquet file, in v3.0.
        episodes_per_video_file: How many episodes share a video file, in v3.0.

    Raises:
        DataError: A value cannot be stored whole, episodes differ in their features, or timestamps
            do not fit `fps`. Nothing is left in `root` then.
        ConfigError: `root` is not empty, or an argument is out of range.
        SetupError: `root` cannot be written, or the encoder fails.
    """
    if "://" in os.fspath(root):
        raise ConfigError(f"{root} is a URL. Write the dataset to a folder, and upload that.")
    root, sizes = Path(root).expanduser(), (episodes_per_data_file, episodes_per_video_file)
    is_rate = isinstance(fps, numbers.Real) and 0 < float(fps) < math.inf
    if version not in ("v2.0", "v2.1", "v3.0") or not is_rate:
        raise ConfigError("Give a positive fps, and the version v2.0, v2.1 or v3.0.")
    if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise ConfigError("Give the episodes per file as positive integers.")
    if not isinstance(encoding, Encoding | None):
        raise ConfigError('Give the encoding as an object, such as ingest.Encoding("libx265").')
    if isinstance(episodes, Mapping) or not np.iterable(episodes):
        raise ConfigError("Give episodes as a list or a generator, with a dict for each episode.")
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        first = f": it holds {min(root.iterdir()).name}" if root.is_dir() else ""
        raise ConfigError(f"{root} is not empty{first}. Write the dataset to a new folder.")

    per_data, per_video = sizes if version == "v3.0" else (1, 1)
    with _staged(root) as folder, tempfile.TemporaryFile("w+", dir=folder) as entries:
        arguments = version, float(fps), encoding or Encoding(), per_data, per_video
        with closing(_Writer(folder, entries, *arguments)) as writer:
            for episode in episodes:
                try:
                    with writing(Store(str(root))):
                        writer.add(episode)
                except DataError as error:
                    raise error.with_context(f"Episode {writer.episode_count}: ") from None
                del episode  # The generator is about to make the next one.
            with writing(Store(str(root))):
                writer.finish()


@contextmanager
def _staged(root: Path) -> Iterator[Path]:
    """Yields a hidden folder in `root`, whose content moves up if the `with` block succeeds."""
    created = [folder for folder in (root, *root.parents) if not folder.exists()]
    try:
        with writing(Store(str(root))):
            root.mkdir(parents=True, exist_ok=True)
            staging = tempfile.TemporaryDirectory(prefix=".unfinished-", dir=root)
        with staging as name:
            yield Path(name)
            with writing(Store(str(root))):
                for folder in sorted(Path(name).iterdir(), key=lambda path: path.name == "meta"):
                    folder.rename(root / folder.name)
    except BaseException:
        with suppress(OSError):
            for folder in created:
                folder.rmdir()
        raise


class _Writer:
    """Appends each episode to the open data file and videos, and its `Entry` to `entries`."""

    def __init__(
        self,
        folder: Path,
        entries: IO[str],
        version: str,
        fps: float,
        encoding: Encoding,
        per_data: int,
        per_video: int,
    ) -> None:
        self._folder, self._entries = folder, entries
        self._version, self._fps, self._encoding = version, fps, encoding
        self._per_data, self._per_video = per_data, per_video
        self._features: dict[str, dict[str, Any]] = {}
        self._numbers: dict[str, int] = {}  # The columns of numbers, each with its last axis.
        self._tasks: dict[str, int] = {}
        self._facts = facts.Facts()
        self._data: pq.ParquetWriter | None = None
        self._videos: dict[str, VideoWriter] = {}  # By camera.
        self.episode_count = self._row_count = 0

    def add(self, episode: Any) -> None:
        if not hasattr(episode, "items"):
            kind = type(episode).__name__
            raise DataError(f"it is of the type {kind}. Give a dict of its features.")
        index, values = self.episode_count, dict(episode.items())
        self._facts.add(values.pop(facts.KEY) if isinstance(values.get(facts.KEY), Mapping) else {})
        length, columns = to_columns(values)
        texts = _pop_per_frame(columns, "task", np.full(length, "", object)).tolist()
        standard = self._standard_columns(columns, texts)
        self._validate_features({key: self._declaration(column) for key, column in columns.items()})
        rows, videos, cameras = {}, {}, {}
        for key, column in columns.items():
            if isinstance(column, Images):
                rows[key], cameras[key] = column.column, column.sampled
            elif is_video(column):
                videos[key] = self._add_frames(key, column)
                cameras[key] = column[:: statistics.sampling_step(length)]
            else:
                rows[key] = column[:, 0] if column.shape[1:] == (1,) else column
        self._add_rows(episode_table(rows | standard, self._fps))
        measured = statistics.of_columns(rows | standard)
        self._numbers = {key: len(own["mean"]) for key, own in measured.items()}
        for key, sampled in cameras.items():
            measured[key] = statistics.of_camera(np.moveaxis(sampled, -1, 1), length, 255)
        entry = Entry(length, list(dict.fromkeys(texts)), index // self._per_data, videos, measured)
        print(json.dumps(vars(entry)), file=self._entries)
        self.episode_count += 1
        self._row_count += length
        if self.episode_count % self._per_video == 0:
            self._finish_videos()
        if self.episode_count % self._per_data == 0:
            self._finish_data()

    def finish(self) -> None:
        if not self.episode_count:
            raise ConfigError("There are no episodes to write. Give at least one.")
        self._finish_videos()
        self._finish_data()
        overall = statistics.pooled(entry.statistics for entry in self._read_entries())
        statistics.set_exact_quantiles(overall, self._read_numbers)
        write_meta(
            *(Store(str(self._folder)), self._version, self._fps, self._features),
            *(self._read_entries(), list(self._tasks), overall),
            facts=self._facts.table(),
        )

    def close(self) -> None:
        """Closes the files that an error has left open."""
        with suppress(OSError), ExitStack() as stack:
            for file in filter(None, [self._data, *self._videos.values()]):
                stack.callback(file.close)

    def _path(self, number: int, camera: str | None = None) -> str:
        path = self._folder / file_name(self._version, number, camera)
        path.parent.mkdir(parents=True, exist_ok=True)
        return str(path.absolute())

    def _add_frames(self, key: str, frames: NDArray[np.uint8]) -> tuple[int, float]:
        """Encodes an episode's frames. Returns their file's number, and their start in it in s."""
        number = self.episode_count // self._per_video
        if key not in self._videos:
            self._videos[key] = VideoWriter(self._path(number, key), self._fps, self._encoding)
        start_s = self._videos[key].frames / self._fps
        for frame in frames:
            self._videos[key].add(frame)
        return number, start_s

    def _finish_videos(self) -> None:
        for video in self._videos.values():
            video.finish()
        self._videos = {}

    def _add_rows(self, table: pa.Table) -> None:
        if self._data is None:
            path = self._path(self.episode_count // self._per_data)
            self._data = pq.ParquetWriter(path, table.schema)
        # Episodes may list their features in different orders.
        self._data.write_table(table.select(self._data.schema.names), row_group_size=len(table))

    def _finish_data(self) -> None:
        if self._data is not None:
            self._data.close()
        self._data = None

    def _read_entries(self) -> Iterator[Entry]:
        self._entries.seek(0)
        return (Entry(**json.loads(line)) for line in self._entries)

    def _read_numbers(self) -> Iterator[dict[str, NDArray[Any]]]:
        """Reads the columns of numbers back, some rows at a time."""
        shapes = [self._features.get(key, {}).get("shape", ()) for key in self._numbers]
        rows = max(1, _READ_BYTES // (8 * sum(map(math.prod, shapes))))
        for number in range(math.ceil(self.episode_count / self._per_data)):
            with pq.ParquetFile(self._path(number), pre_buffer=False) as file:
                for batch in file.iter_batches(rows, columns=list(self._numbers)):
                    table = pa.table(batch)
                    yield {
                        key: np.asarray(nesting_levels(table[key])[-1]).reshape(-1, width)
                        for key, width in self._numbers.items()
                    }

    def _standard_columns(self, columns: dict[str, Column], texts: list[str]) -> dict[str, Any]:
        """Returns the columns that every dataset has, and takes them out of `columns`."""
        frame, tasks = np.arange(len(texts)), self._tasks
        numbered = {
            "frame_index": frame,
            "episode_index": np.full(len(frame), self.episode_count),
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
        if not self.episode_count:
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


def _pop_per_frame(columns: dict[str, Column], key: str, default: NDArray[Any]) -> NDArray[Any]:
    """Pops a column that has one value per frame: text if `default` is, or else a number."""
    column, is_text = columns.pop(key, default), default.dtype == object
    values = column.ravel() if isinstance(column, np.ndarray) else np.empty(0)
    if len(values) != len(default) or (values.dtype == object) != is_text:
        kind = "text" if is_text else "number"
        raise DataError(f"{key!r} needs one {kind} per frame. Give that, or rename it.")
    return values
