"""Keeps a table for each scanned file on the node's disk. A dataset may have a million of them."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import cachetools
import pyarrow as pa
import xxhash

from ingest.config import LoaderConfig
from ingest.config.secrets import scrubbed
from ingest.storage.atomic import atomic_write
from ingest.storage.cache import paths
from ingest.storage.cache.locks import lease
from ingest.storage.cache.node_cache import CacheNamespace, NodeCache, file_name
from ingest.storage.files import File

_DIGEST_BYTES = 16


class ScanCache:
    """Tables by file and version, in a namespace for each dataset. Thread-safe.

    `DiskCache` lists all of its tables to add one, which suits only a few large ones. An entry is
    an Arrow table, and then a digest of it and of the file's version.
    """

    def __init__(self, loader: LoaderConfig) -> None:
        self._setting, self._limit = loader.cache_dir, paths.scans_limit(loader)
        self.is_keeping = True  # False once a table could not be stored.
        # Each holds a descriptor, and a mixture may have thousands of datasets.
        self._writer = cachetools.cached(cachetools.LRUCache(8), lock=threading.Lock())(self._open)

    def get(self, file: File, key: str, build: Callable[[], pa.Table]) -> tuple[pa.Table, bool]:
        """Returns a file's table, and whether it is mapped. One process builds, and others wait."""
        about = f"{scrubbed(file.store.location)}, scanned"
        namespace = CacheNamespace.of(about, file.store.identity)
        folder = self._folder
        path, version = folder / namespace.name / file_name((file.name, key)), file.version()
        if (table := _find(path, version)) is not None:
            return table, True
        cache = self._writer(folder, namespace)
        if cache.problem or not cache.reserve(namespace, 0):
            self.is_keeping = False
            return build(), False
        with lease(path.with_suffix(".partial"), lambda: None):
            if (table := _find(path, version)) is None:
                built = build()
                content = _serialised(built)
                if cache.reserve(namespace, content.size + _DIGEST_BYTES):
                    with suppress(OSError), atomic_write(path, durable=False) as target:
                        target.write(content)
                        target.write(_digest(version, content))
                if (table := _find(path, version)) is None:
                    self.is_keeping = False
                    return built, False
        return table, True

    @cached_property
    def _folder(self) -> Path:
        return paths.cache_folder(self._setting) / paths.SCANS

    def _open(self, folder: Path, namespace: CacheNamespace) -> NodeCache:
        return NodeCache(folder, lambda _: self._limit, [namespace])


def _find(path: Path, version: str) -> pa.Table | None:
    """Returns the memory-mapped table, or None if it is missing, outdated or damaged."""
    try:
        with pa.memory_map(str(path)) as source:
            whole = source.read_buffer()
    except OSError:
        return None
    content = whole.slice(0, max(0, whole.size - _DIGEST_BYTES))
    if _digest(version, content) != whole.slice(content.size).to_pybytes():
        return None
    with suppress(OSError):
        os.utime(path.parent)  # The least recently used namespace is evicted first.
    return pa.ipc.open_file(content).read_all()


def _serialised(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _digest(version: str, content: pa.Buffer) -> bytes:
    return xxhash.xxh3_128_digest(content, xxhash.xxh3_64_intdigest(os.fsencode(version)))
