"""What a worker remembers between blocks, in bounded memory and disk: tables and indexes."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar

import cachetools
import pyarrow as pa
import xxhash

from ingest.storage.cache import paths
from ingest.storage.cache.lease import lease
from ingest.storage.cache.node_cache import counted_bytes, name_of

T = TypeVar("T")
_PARTIAL = f"{paths.TABLE_SUFFIX}-partial"
_DIGEST_BYTES = 16
_ABANDONED_S = 3600  # A partial file that is so old was left by a worker that died.


class MemoryCache:
    """Holds the values that were used last, up to `limit` of their `nbytes`. Thread-safe."""

    def __init__(self, limit: int) -> None:
        self._values: Any = cachetools.LRUCache(limit, getsizeof=lambda value: value.nbytes + 4096)
        self._building: set[Hashable] = set()
        self._changed = threading.Condition()

    @property
    def nbytes(self) -> int:
        return int(self._values.currsize)

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """Threads that miss the same key wait for one of them to build it."""
        with self._changed:
            self._changed.wait_for(lambda: key not in self._building)
            if key in self._values:
                value: T = self._values[key]
                return value
            self._building.add(key)
        try:
            value = build()
            with self._changed, suppress(ValueError):  # It may be larger than the whole cache.
                self._values[key] = value
            return value
        finally:
            with self._changed:
                self._building.remove(key)
                self._changed.notify_all()


class DiskCache:
    """Large tables, unpacked once per machine and then memory-mapped by all of its workers.

    Parquet and MP4 indexes only unpack whole. Without this, a sample from a large file would cost
    as much as the file whenever a dataset has more files than memory holds.

    A file is an Arrow table, and then a digest of it and of its key.
    """

    def __init__(self, folder: str | None, limit: int) -> None:
        self._folder, self._limit = paths.cache_folder(folder), limit

    def lease(self, key: str, while_waiting: Callable[[], None]) -> AbstractContextManager[None]:
        """Lets one process of the node compute the table of `key`, while the others wait."""
        return lease(self._folder / f"{name_of(key)}{_PARTIAL}", while_waiting)

    def find(self, key: str) -> pa.Table | None:
        try:
            with pa.memory_map(str(path := self._path(key))) as source:
                whole = source.read_buffer()
            content = whole.slice(0, max(0, whole.size - _DIGEST_BYTES))
            if _digest(key, content) != whole.slice(content.size).to_pybytes():
                return None
            os.utime(path)
        except OSError:
            return None
        return pa.ipc.open_file(content).read_all()

    def put(self, key: str, table: pa.Table) -> pa.Table | None:
        """Stores `table`, and returns the mapped copy. None if the limit or the disk refuses."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        content = sink.getvalue()
        others = counted_bytes(self._folder / paths.REMOTE_FILES)
        room = self._limit - others - content.size - _DIGEST_BYTES
        if room < 0:
            return None
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._evict(room)
            # Under another suffix until it is whole, so that no other worker evicts it.
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=_PARTIAL, delete=False) as f:
                try:
                    f.write(content)
                    f.write(_digest(key, content))
                    f.flush()
                    os.replace(f.name, self._path(key))
                finally:
                    Path(f.name).unlink(missing_ok=True)
        return self.find(key)

    def _path(self, key: str) -> Path:
        return self._folder / f"{name_of(key)}{paths.TABLE_SUFFIX}"

    def _evict(self, room: int) -> None:
        for path in self._folder.glob(f"*{_PARTIAL}"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _ABANDONED_S:
                    path.unlink()
        entries = []
        for path in self._folder.glob(f"*{paths.TABLE_SUFFIX}"):
            with suppress(FileNotFoundError):  # Another worker was first.
                stat = path.stat()
                entries.append((stat.st_mtime, stat.st_size, path))
        for _, size, path in sorted(entries, reverse=True):
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)


def _digest(key: str, content: pa.Buffer) -> bytes:
    return xxhash.xxh3_128_digest(content, xxhash.xxh3_64_intdigest(os.fsencode(key)))
