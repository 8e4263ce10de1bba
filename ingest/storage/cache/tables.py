"""Caches tables and indexes between blocks: in a process's memory, and on its node's disk."""

import os
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar

import cachetools
import pyarrow as pa
import xxhash

from ingest.storage.atomic import atomic_write
from ingest.storage.cache import paths
from ingest.storage.cache.locks import lease
from ingest.storage.cache.node_cache import counted_bytes, file_name

T = TypeVar("T")
_DIGEST_BYTES = 16
_ABANDONED_S = 3600  # A partial file or a lease of this age was left by a worker that died.


class MemoryCache:
    """An LRU cache of values that have `nbytes`, up to `limit` bytes in all. Thread-safe.

    `cachetools.cached(condition=…)` would do this, but openpi pins cachetools 5.5, which lacks it.
    """

    def __init__(self, limit: int) -> None:
        self._values: Any = cachetools.LRUCache(limit, getsizeof=lambda value: value.nbytes + 4096)
        self._building: set[Hashable] = set()
        self._changed = threading.Condition()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """Returns the cached value, or builds it. Threads that miss one key share one build."""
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
        return lease(self._folder / f"{file_name(key)}{paths.TABLE_SUFFIX}.partial", while_waiting)

    def find(self, key: str) -> pa.Table | None:
        """Returns the memory-mapped table, or None if it is missing or damaged."""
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
        """Stores `table` and returns its mapped copy, or None if there is no room."""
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
            with atomic_write(self._path(key), durable=False) as file:
                os.fchmod(file.fileno(), 0o600)
                file.write(content)
                file.write(_digest(key, content))
        return self.find(key)

    def _path(self, key: str) -> Path:
        return self._folder / f"{file_name(key)}{paths.TABLE_SUFFIX}"

    def _evict(self, room: int) -> None:
        """Deletes abandoned files, and the least recently used tables beyond `room` bytes."""
        for path in self._folder.glob(f"*{paths.TABLE_SUFFIX}*partial"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _ABANDONED_S:
                    path.unlink()
        for _, size, path in sorted(paths.cached_tables(self._folder), reverse=True):
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)


def _digest(key: str, content: pa.Buffer) -> bytes:
    return xxhash.xxh3_128_digest(content, xxhash.xxh3_64_intdigest(os.fsencode(key)))
