"""Reads remote files through the node's cache, which fetches each large chunk once."""

import json
import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ingest.config import LoaderConfig
from ingest.config.secrets import scrubbed
from ingest.storage.cache import locks, paths
from ingest.storage.cache.node_cache import CacheNamespace, NodeCache
from ingest.storage.cache.slots import SlotFile
from ingest.storage.files import File, Store, changed_in_use

_CHUNK_BYTES = 4 << 20
_SLOT_BYTES = 64 << 10  # A read checks whole slots, so they are not much larger than a clip.
_METADATA_BYTES = 4000  # A signed address is about half of this.
_METADATA_FRACTION = 0.01  # Chunks leave this much of the limit free, for metadata.
# A shuffled block wants a few KB from each of hundreds of chunks. To wait for them all would starve
# the trainer until the cache was full. So a process fetches only this many chunks at a time, and
# meanwhile its other threads fetch just the bytes that they want, if those are few.
_CHUNKS_AT_ONCE = 8
_SMALL_READ_FRACTION = 1 / 16  # Of the chunk.


class RemoteFiles:
    """Opens files, and caches those of the `stores` that are remote. Thread-safe."""

    def __init__(self, loader: LoaderConfig, stores: Sequence[Store]) -> None:
        self.namespaces = {
            store.identity: CacheNamespace.of(scrubbed(store.location), store.identity)
            for store in stores
            if store.is_remote
        }
        self.chunk_fetches = threading.Semaphore(_CHUNKS_AT_ONCE)
        if self.namespaces:
            folder = paths.cache_folder(loader.cache_dir) / paths.REMOTE_FILES
            self.cache = NodeCache(
                folder, lambda _: paths.remote_files_limit(loader), self.namespaces.values()
            )

    def open(self, store: Store, name: str, embedded: Callable[[], File] | None = None) -> File:
        """Opens a file. `embedded` opens one that lies inside another object, as in Lance."""
        if store.identity in self.namespaces:
            return _CachedFile(store, name, self, embedded)
        return embedded() if embedded else File(store, name)


class _CachedFile(File):
    """A remote file that sends no request for what any process of the node has fetched."""

    def __init__(
        self, store: Store, name: str, remote: RemoteFiles, embedded: Callable[[], File] | None
    ) -> None:
        self.store, self.name, self.label = store, name, store.label(name)
        self._chunk_fetches, self._cache = remote.chunk_fetches, remote.cache
        self._entry_path = partial(remote.cache.path, remote.namespaces[store.identity], name)
        addresses = partial(self._shared_metadata, "address")
        self._open = embedded or partial(File, store, name, addresses)
        self._opened: File | None = None
        self._open_lock = threading.Lock()
        self.size, self.stamp = json.loads(self._shared_metadata("version", self._fetch_version))

    def read(self, offset: int, count: int) -> bytes:
        stop, pieces = min(offset + count, self.size), []
        while offset < stop:
            number, start = divmod(offset, _CHUNK_BYTES)
            length = min(stop - offset, _CHUNK_BYTES - start)
            piece = self._read_in_chunk(number, start, length)
            if piece is None:  # One request serves all the rest.
                pieces.append(self._read_origin(offset, stop - offset))
                break
            pieces.append(piece)
            offset += length
        return b"".join(pieces)

    def _origin(self) -> File:
        """Returns the remote file, which is opened only when something has to be fetched."""
        with self._open_lock:
            if self._opened is None:
                self._opened = self._open()
            return self._opened

    def _read_origin(self, offset: int, count: int) -> bytes:
        if self._origin().version() != self.version():
            raise changed_in_use(self.label)
        return self._origin().read(offset, count)

    def _fetch_version(self) -> str:
        return json.dumps([self._origin().size, self._origin().stamp])

    def _shared_metadata(self, key: str, fetch: Callable[[], str], stale: str | None = None) -> str:
        """Returns text that one process fetches for its node, unless the cached text is `stale`.

        It is valid for one run or, on the Hub, for one commit.
        """
        path = self._entry_path(key)
        entry = SlotFile(path, self.store.commit or self.store.run_id, 1, _METADATA_BYTES)
        with ExitStack() as stack:
            if self._cache.admit(entry):
                _lock(stack, path)
            stored = bytearray(_METADATA_BYTES)
            if entry.read_into([(0, stored)]) and (text := stored.decode().rstrip()) != stale:
                return text
            text = fetch()
            if len(text.encode()) <= _METADATA_BYTES:
                entry.write([(0, text.encode().ljust(_METADATA_BYTES))])
            return text

    def _read_in_chunk(self, number: int, start: int, length: int) -> bytes | None:
        """Reads from one chunk, which it may fetch. Returns None if the cache is bypassed."""
        chunk_bytes = min(_CHUNK_BYTES, self.size - number * _CHUNK_BYTES)
        path, slots = self._entry_path(number), math.ceil(chunk_bytes / _SLOT_BYTES)
        self._cache.note_lookup(path)
        chunk = SlotFile(path, self.version(), slots, min(_SLOT_BYTES, chunk_bytes))
        if (piece := _read(chunk, chunk_bytes, start, length)) is not None:
            return piece
        with ExitStack() as stack:
            if not os.path.exists(path) and length < _SMALL_READ_FRACTION * chunk_bytes:
                if not self._chunk_fetches.acquire(blocking=False):
                    return None
                stack.callback(self._chunk_fetches.release)
            if not (self._cache.admit(chunk, _METADATA_FRACTION) and self._cache.has_free_disk()):
                return None
            _lock(stack, path)
            if (piece := _read(chunk, chunk_bytes, start, length)) is not None:
                return piece
            whole = memoryview(self._read_origin(number * _CHUNK_BYTES, chunk_bytes))
            chunk.write(_slots(whole, 0))
            return bytes(whole[start : start + length])


def _lock(stack: ExitStack, entry: Path) -> None:
    """Makes others wait while an entry is fetched. Without it, they would only fetch it too."""
    with suppress(OSError):
        stack.enter_context(locks.locked(entry))


def _read(chunk: SlotFile, chunk_bytes: int, start: int, length: int) -> bytes | None:
    """Returns cached bytes of a chunk, or None if any of their slots is empty."""
    first = start // _SLOT_BYTES
    stop = min(chunk_bytes, math.ceil((start + length) / _SLOT_BYTES) * _SLOT_BYTES)
    covering = memoryview(bytearray(stop - first * _SLOT_BYTES))
    wanted = _slots(covering, first)
    if len(chunk.read_into(wanted)) < len(wanted):
        return None
    return bytes(covering[start - first * _SLOT_BYTES :][:length])


def _slots(data: memoryview, first: int) -> list[tuple[int, memoryview]]:
    """Cuts data into slots, numbered from `first`."""
    starts = range(0, len(data), _SLOT_BYTES)
    return [(slot, data[at : at + _SLOT_BYTES]) for slot, at in enumerate(starts, first)]
