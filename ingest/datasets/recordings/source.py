"""The base class of the formats of raw recordings."""

import json
import os
import posixpath
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
import xxhash
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.config import DatasetConfig, LoaderConfig, limits
from ingest.datasets.episodes import TASKS, Listing, facts_table
from ingest.datasets.features import STANDARD_COLUMNS, Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import parse_info, parsing
from ingest.datasets.parquet import to_column
from ingest.datasets.pictures import PictureHint
from ingest.datasets.recordings import layouts
from ingest.datasets.recordings.scan_processes import sharing
from ingest.datasets.recordings.scans import Scan, scan_once
from ingest.datasets.source import DatasetSource
from ingest.datasets.tasks import TaskTable, Texts
from ingest.errors import ConfigError, DataError
from ingest.storage.files import File, Store

_BATCH = 4096


class UnknownRateError(ConfigError):
    """Neither the files nor the config give a dataset's frame rate."""


@dataclass(frozen=True)
class Description:
    """What a dataset's files say about the whole of it."""

    # By key, in LeRobot's notation: `dtype`, `shape` and perhaps `names`.
    features: Mapping[str, Mapping[str, Any]]
    fps: float | None = None  # Only if the files state it.
    usual_fps: float | None = None  # That of the layout's usual recorder. It is only suggested.
    robot_type: str | None = None
    pictures: Mapping[str, PictureHint] = field(default_factory=dict)  # By camera.


@dataclass(frozen=True)
class Recording:
    """One episode, as a format lists it."""

    file: str  # The name in the store of the file that holds it, or of the first of its files.
    length: int = 0
    part: int = 0  # The format's own number for it, such as its place in the file.
    tasks: Sequence[str] = ()  # Its distinct instructions.
    facts: Mapping[str, Any] = field(default_factory=dict)  # For expressions, such as `where`.
    fault: str | None = None  # Why it cannot be read, with the file and the remedy.
    name: str = ""  # Its own name in the file, if it has one, such as an HDF5 group's.


@dataclass(frozen=True)
class _Opened:
    file: File
    nbytes = 4096


class RecordingSource(DatasetSource):
    """A dataset of raw recordings, whose row n lies at n / fps seconds.

    A format implements `describe`, `list_episodes`, `read` and `pictures`, and `scan` if it scans.
    Its constructor takes `format_args` as keyword-only arguments, and calls this one last.

    Args:
        store: The dataset's folder. If the dataset is a single file, that file has the name "".
        config: Its entry in the mixture.
        loader: The settings of the caches.
    """

    format: ClassVar[str]
    # Increment it whenever `scan` would give another result for the same file.
    scan_revision: ClassVar[int] = 1

    def __init__(self, store: Store, config: DatasetConfig, loader: LoaderConfig) -> None:
        self.store, self.config = store, config
        self.loader = loader.model_copy(update={"runtime_env": None})
        described = self.describe(FileCache(loader))
        self.stated_fps, self.picture_hints = described.fps, dict(described.pictures)
        if not (fps := config.fps or described.fps):
            usual = described.usual_fps
            hint = f" For such a recording it is usually {usual:g}." if usual else ""
            raise UnknownRateError(
                f"{store.location} states no frame rate. Set fps on this dataset, to the rate of "
                f"its rows.{hint}"
            ).with_fix({"fps": usual} if usual else {})
        # The standard columns are derived. A stored one of such a name has another meaning.
        features = {k: dict(f) for k, f in described.features.items() if k not in STANDARD_COLUMNS}
        raw = {"fps": fps, "features": features, "robot_type": described.robot_type}
        with parsing(store.location):
            info = parse_info(raw, config.pixels, self.format, "the dataset's first file")
        super().__init__(store, config, info)

    @abstractmethod
    def describe(self, files: FileCache) -> Description:
        """Declares the dataset, from as few files as it can. `info` is not set yet."""

    @abstractmethod
    def list_episodes(self, files: FileCache, cameras: Collection[Feature]) -> Iterable[Recording]:
        """Lists the episodes in natural order, which numbers them. A faulty one keeps its place."""

    @abstractmethod
    def read(
        self, files: FileCache, episode_slot: int, keys: Sequence[str]
    ) -> Mapping[str, NDArray[Any]]:
        """Reads some features of an episode, none of them a camera, with a row per frame."""

    def scan(self, file: File) -> Scan:
        """Finds what a file does not index. It may run in any thread or process."""
        raise NotImplementedError

    def scan_settings(self) -> object:
        """Returns the settings on which `scan` depends, as JSON."""
        return self.config.format_args

    def task_numbers(self, files: FileCache, episode_slot: int) -> Ints:
        """Returns each row's index into `Recording.tasks`, for an episode that has several."""
        raise NotImplementedError

    @property
    def identity(self) -> tuple[object, ...]:
        arguments = json.dumps(self.config.format_args, sort_keys=True)
        return *self.store.identity, self.format, self.scan_revision, arguments, self.info.fps

    def read_metadata(self, cameras: Collection[Feature]) -> None:
        listed = list(self.list_episodes(FileCache(self.loader), cameras))
        if not listed:
            raise DataError(f"{self.store.location} holds no episodes. Check the path.")
        default = self.config.task or ""
        tasks = [[t if t.strip() else default for t in r.tasks] or [default] for r in listed]
        lengths = [0 if r.fault else r.length for r in listed]
        columns = {"episode_index": list(range(len(listed))), "length": lengths, TASKS: tasks}
        episodes = Listing({self.store.location: columns}).to_table()
        faults = {slot: r.fault for slot, r in enumerate(listed) if r.fault}
        identities = np.fromiter(_identities(listed), np.int64, len(listed))
        self.episodes = replace(episodes, faults=episodes.faults | faults, identities=identities)
        texts = dict.fromkeys(text for some in tasks for text in some)
        self._task_indices = {text: number for number, text in enumerate(texts)}
        self._several_tasks = {slot: some for slot, some in enumerate(tasks) if len(some) > 1}
        numbered: Texts = {number: (text,) for number, text in enumerate(texts)}
        self.task_table = TaskTable(self.store.location, numbered, None, are_lists_informative=True)
        names = pa.array([r.file for r in listed], pa.large_string()).dictionary_encode()
        self._names, self._file_numbers = names.dictionary, names.indices.to_numpy()
        self._parts = np.array([r.part for r in listed], np.int64)
        self._facts = _compressed(facts_table([r.facts for r in listed]))
        self.shares_files = self.shares_files or len(self._names) < len(listed)

    def episode_facts(self) -> pa.Table:
        own = {"episode_index": self.episodes.index, "length": self.episodes.length}
        facts = pa.ipc.open_stream(self._facts).read_all()
        stated = dict(zip(facts.column_names, facts.columns, strict=True))
        return pa.table({"file": self._names.take(self._file_numbers), **stated, **own})

    def columns(self, files: FileCache, episode_slot: int) -> tuple[str, Collection[str]]:
        stored = self.info.features.keys() - set(STANDARD_COLUMNS)
        return self.store.label(self.file_name(episode_slot)), {*stored, "task_index"}

    def rows(self, files: FileCache, episode_slot: int, columns: Sequence[str]) -> pa.Table:
        keys = [key for key in columns if key != "task_index"]
        found = self.read(files, episode_slot, keys) if keys else {}
        length = int(self.episodes.length[episode_slot])
        if tasks := self._several_tasks.get(episode_slot):
            which = self.task_numbers(files, episode_slot)
        else:
            tasks, which = [*self.episodes.tasks_of(episode_slot)], np.zeros(length, np.int64)
        arrays = {"task_index": np.array([self._task_indices[text] for text in tasks])[which]}
        for key in keys:
            values = np.asarray(found[key])
            if len(values) != length:
                raise DataError(
                    f"{self.columns(files, episode_slot)[0]} has {len(values):,} rows of {key!r}, "
                    f"but the episode has {length:,}. Cut its arrays to one length, or add it to "
                    "exclude_episodes."
                )
            arrays[key] = to_column(values.astype(values.dtype.newbyteorder("="), copy=False))
        return pa.table(arrays)

    def rows_version(self, files: FileCache, episode_slot: int) -> str:
        version = self.file(files, self.file_name(episode_slot)).version()
        return f"{version}|{self.part(episode_slot)}"

    def stored_files(self, episode_slots: Ints) -> list[str]:
        names: list[str] = self._names.take(
            np.unique(self._file_numbers[episode_slots])
        ).to_pylist()
        return names

    def file_name(self, episode_slot: int) -> str:
        """Returns an episode's `Recording.file`."""
        return str(self._names[int(self._file_numbers[episode_slot])].as_py())

    def part(self, episode_slot: int) -> int:
        """Returns an episode's `Recording.part`."""
        return int(self._parts[episode_slot])

    def list_files(self) -> list[str]:
        """Lists the files of a format of `layouts.SUFFIXES`, in natural order. There are some."""
        if self.store.info().is_file:
            return [""]
        ends = layouts.SUFFIXES[self.format]
        found = self.store.files_under("") + _broken_links(self.store)
        if names := [name for name in found if name.lower().endswith(ends)]:
            return layouts.in_natural_order(names)
        raise DataError(f"{self.store.location} holds no {ends[0]} file. Correct path or format.")

    def file(self, files: FileCache, name: str) -> File:
        """Opens a file, at the version that this run saw first."""
        key = self.store.run_id, "file", name
        opened = files.memory.get(key, lambda: _Opened(self._pinned(files, name)))
        return opened.file

    def scanned(self, files: FileCache, name: str) -> Scan:
        """Returns a file's `scan`: from memory, from the node's cache, or by scanning it now."""
        key = self.store.run_id, "scan", name
        return files.memory.get(
            key, lambda: scan_once(files, self.file(files, name), self._scan_key(), self.scan)
        )

    def summaries(self, files: FileCache, names: Sequence[str]) -> Iterator[Any]:
        """Scans files in parallel. Yields each one's summary, or the `DataError` that it raised."""

        counts = Counter[str]()

        def scan(file: File) -> Scan:
            counts["scanned"] += 1
            return self.scan(file)

        def summary(name: str) -> Any:
            counts["begun"] += 1
            try:
                return scan_once(files, self._pinned(files, name), self._scan_key(), scan).summary
            except DataError as error:
                return error

        def progress() -> tuple[int, int]:
            return counts["begun"], counts["scanned"] if files.scans.is_keeping else 0

        threads = self.loader.read_threads or (32 if self.store.is_remote else 1)
        with sharing(self._scan_into_cache, names, progress), ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(names), _BATCH):  # A pool makes all its futures at once.
                yield from (pool.map if threads > 1 else map)(
                    summary, names[start : start + _BATCH]
                )

    def _pinned(self, files: FileCache, name: str) -> File:
        return files.pin_version(files.open(self.store, name))

    def _scan_key(self) -> str:
        return json.dumps([self.format, self.scan_revision, self.scan_settings()], sort_keys=True)

    def _scan_into_cache(self, name: str) -> None:
        scan_once(FileCache(self.loader), File(self.store, name), self._scan_key(), self.scan)


def _broken_links(store: Store) -> list[str]:
    """Lists the symbolic links to files that are gone, which a listing omits."""

    def below(folder: str) -> Iterator[str]:
        with store.translate_errors(folder), os.scandir(store.path(folder)) as found:
            entries = [entry for entry in found if not entry.name.startswith(".")]
        for entry in entries:
            if entry.is_dir():
                yield from below(posixpath.join(folder, entry.name))
            elif entry.is_symlink() and not os.path.exists(entry):
                yield posixpath.join(folder, entry.name)

    return list(below("")) if isinstance(store.filesystem, pafs.LocalFileSystem) else []


def _identities(listed: Iterable[Recording]) -> Iterator[int]:
    """Hashes each episode's file, and its name and place in that. Data states depend on this."""
    earlier = Counter[str]()
    for recording in listed:
        earlier[recording.file] += 1
        path = f"{recording.file}/{recording.name}" if recording.name else recording.file
        yield xxhash.xxh3_64_intdigest(os.fsencode(path), earlier[recording.file]) >> 1


def _compressed(table: pa.Table) -> bytes:
    """Packs the facts, which every worker gets with the source and hardly any needs."""
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def require_unpacked_size(size: int, what: str) -> None:
    """Raises if a chunk, which `what` names with its file, would unpack to `size` bytes."""
    if size > limits.CHUNK_BYTES:
        raise DataError(
            f"{what} unpacks to {size:,} bytes, over the limit of {limits.CHUNK_BYTES >> 20} MiB "
            "for one chunk. Write the file again with smaller chunks."
        )
