"""LeRobot's Lance storage.

Beside the usual meta/, frames.lance has a row for each frame, with underscores for the dots in its
column names. videos.lance has a row for each MP4 file, whose bytes are a blob.
"""

import functools
import json
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import xxhash

from ingest.arrays import Ints
from ingest.config.secrets import scrubbed
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.lerobot.episodes import PlacedEpisodes
from ingest.datasets.lerobot.source import LeRobotSource
from ingest.errors import ConfigError, DataError, IngestError, SetupError, StorageError
from ingest.storage.files import File, Store

_FRAMES, _VIDEOS = "frames.lance", "videos.lance"
# Lance's names for pyarrow's options of S3.
_OPTIONS = {
    "access_key": "aws_access_key_id",
    "secret_key": "aws_secret_access_key",
    "session_token": "aws_session_token",
    "region": "aws_region",
    "anonymous": "aws_skip_signature",
}


@dataclass(frozen=True)
class _Table:
    """One version of a Lance table. All workers read that one, whatever is written meanwhile."""

    store: Store
    name: str
    version: int
    stamp: str  # A table that is made anew repeats the numbers of versions, but not this.

    @classmethod
    def newest(cls, store: Store, name: str) -> "_Table":
        if not store.exists(name):
            if store.exists("data") and not store.exists(_FRAMES):
                raise DataError(
                    f"{store.label(name)} is missing, but there is data/. If that holds the rows "
                    "as parquet, remove storage_format from meta/info.json."
                )
            raise DataError(f"{store.label(name)} is missing. Restore or download it.")
        with _translate_errors(store, name):
            dataset = _open(store.label(name), _lance_options(store), None)
            paths = [file.path for part in dataset.get_fragments() for file in part.data_files()]
        stamp = xxhash.xxh3_128_hexdigest(json.dumps([dataset.version, paths]).encode())
        return cls(store, name, dataset.version, stamp)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with _translate_errors(self.store, self.name):
            place = self.store.label(self.name), _lance_options(self.store), self.version
            yield _kept_open(*place, self.stamp, os.getpid())


class _Columns(frozenset[str]):
    """The keys of frames.lance's columns. An undeclared one may have had dots for underscores."""

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or super().__contains__(_stored_as(str(key)))


class LanceSource(LeRobotSource):
    """A LeRobot dataset with its rows and its videos in Lance tables."""

    @functools.cached_property
    def _frames(self) -> _Table:
        """The table of rows. `read_metadata` pins its version, before any worker gets it."""
        return _Table.newest(self.store, _FRAMES)

    def read_metadata(self, cameras: Collection[Feature]) -> None:
        if self.store.scheme not in ("file", "s3"):
            raise ConfigError(
                f"Lance storage is read from a folder or from s3://, but this is at "
                f"{self.store.scheme}://. Download it, and give the folder as its path."
            )
        super().read_metadata(cameras)
        with self._frames.opened() as dataset:
            stored = set(dataset.schema.names)
        keys = {_stored_as(key): key for key in self.info.features}
        self._columns = _Columns(keys.get(name, name) for name in stored)
        self._video_rows: dict[str, int] = {}  # By the name that the MP4 file had.
        if self.episodes.videos and self.info.video_path:
            self._videos = _Table.newest(self.store, _VIDEOS)
            with self._videos.opened() as dataset:
                entries = dataset.to_table(columns=["video_key", "chunk_index", "file_index"])
            for row, entry in enumerate(entries.to_pylist()):
                self._video_rows[self.info.video_path.fill(entry["video_key"], entry)] = row

    def columns(self, files: FileCache, episode_slot: int) -> tuple[str, Collection[str]]:
        return self.store.label(_FRAMES), self._columns

    def rows(self, files: FileCache, episode_slot: int, columns: Sequence[str]) -> pa.Table:
        episodes, names = self.episodes, [_stored_as(key) for key in columns]
        episode, first = int(episodes.index[episode_slot]), int(episodes.first_frame[episode_slot])
        length = int(episodes.length[episode_slot])
        with self._frames.opened() as dataset:
            # A row more on each side shows whether the episode is just where it should be.
            before = min(first, 1)
            table = dataset.to_table(
                columns=names, offset=first - before, limit=before + length + 1
            )
            in_episode = table["episode_index"].to_numpy() == episode
            if in_episode.sum() == in_episode[before : before + length].sum() == length:
                table = table.slice(before, length)
            else:
                table = dataset.to_table(columns=names, filter=f"episode_index = {episode}")
        return table.rename_columns(list(columns))

    def count_rows(self, episodes: PlacedEpisodes, episode_slots: list[int]) -> dict[int, int]:
        with self._frames.opened() as dataset:
            return {
                slot: dataset.count_rows(f"episode_index = {episodes.index[slot]}")
                for slot in episode_slots
            }

    def rows_version(self, files: FileCache, episode_slot: int) -> str:
        return self._frames.stamp

    def stored_files(self, episode_slots: Ints) -> list[str]:
        return self.store.files_under(_FRAMES) + self.store.files_under(_VIDEOS)

    def has_video(self, name: str) -> bool:
        return name in self._video_rows

    def open_video(self, name: str, files: FileCache | None = None) -> File:
        if name not in self._video_rows:
            raise DataError(
                f"{self.store.label(_VIDEOS)} has no row for {name}. Convert the dataset again."
            )
        open_blob = functools.partial(_Blob, self._videos, self._video_rows[name], name)
        return files.open(self.store, name, open_blob) if files else open_blob()


class _Blob(File):
    """An MP4 file inside videos.lance."""

    def __init__(self, table: _Table, row: int, name: str) -> None:
        self.store, self.name, self.stamp = table.store, name, table.stamp
        self.label = f"{name} in {table.store.label(table.name)}"
        with table.opened() as dataset:
            (self._blob,) = dataset.take_blobs("video_bytes", indices=[row])
            self.size = self._blob.size() if self._blob else 0

    def read(self, offset: int, count: int) -> bytes:
        count = min(count, self.size - offset)
        with _translate_errors(self.store, _VIDEOS):
            return bytes(self._blob.read_range(offset, count)) if count > 0 else b""

    def version(self) -> str:
        return f"{self.store.label(self.name)}|{self.size}|{self.stamp}"

    def content_id(self) -> str:
        return self.version()


def _stored_as(key: str) -> str:
    return key.replace(".", "_")


def _lance_options(store: Store) -> str:
    """Returns the store's options under Lance's names, as JSON."""
    given = store.options if store.is_remote else {}
    options = {_OPTIONS[key]: str(value) for key, value in given.items() if key in _OPTIONS}
    if endpoint := given.get("endpoint_override"):
        url = endpoint if "://" in endpoint else f"{given.get('scheme', 'https')}://{endpoint}"
        options |= {"aws_endpoint": url, "allow_http": str(url.startswith("http:"))}
    return json.dumps(options, sort_keys=True)


def _open(uri: str, options: str, version: int | None) -> Any:
    try:
        import lance
    except ImportError as error:
        raise SetupError(
            f"Cannot read Lance storage ({error}). Install ingest's lance extra on every node."
        ) from None
    return lance.dataset(uri, version=version, storage_options=json.loads(options) or None)


@functools.lru_cache(maxsize=256)
def _kept_open(uri: str, options: str, version: int, stamp: str, process: int) -> Any:
    return _open(uri, options, version)


@contextmanager
def _translate_errors(store: Store, name: str) -> Iterator[None]:
    """Translates Lance's errors, which are alike for a damaged table and a failing store."""
    try:
        yield
    except IngestError:
        raise
    except (OSError, ValueError, KeyError) as error:
        reason = scrubbed(error, {"storage_options": store.options}).partition(", /")[0]
        if store.is_remote:
            raise StorageError(
                f"Cannot read {store.label(name)}: {reason}. Check the connection, the permissions "
                "and storage_options (region, endpoint, credentials)."
            ) from None
        raise DataError(
            f"{store.label(name)} cannot be read as a Lance table ({reason}). Copy it again."
        ) from None
