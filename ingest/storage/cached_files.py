"""Remote files, fetched once per node in large chunks, and then read from its disk."""

import json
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
_NOTE_BYTES = 4000  # A signed address is about half of this.
_NOTES_SHARE = 0.01  # Of the limit. Chunks leave this much, so that notes fit when they do not.
# A shuffled block wants a few KB from each of hundreds of chunks. To wait for them all would starve
# the trainer until the cache was full. So a process fetches only so many chunks at a time, and
# meanwhile its other threads fetch just the bytes that they want, if those are few.
_CHUNKS_AT_ONCE = 8
_FEW = 1 / 16  # Of the chunk.


class RemoteFiles:
    """The node's copies of the files of those `stores` that are remote. For any thread."""

    def __init__(self, loader: LoaderConfig, stores: Sequence[Store]) -> None:
        self.groups = {
            store.identity: CacheNamespace.of(scrubbed(store.location), store.identity)
            for store in stores
            if store.is_remote
        }
        self.fetching = threading.Semaphore(_CHUNKS_AT_ONCE)
        if self.groups:
            folder = paths.cache_folder(loader.cache_dir) / paths.REMOTE_FILES
            self.area = NodeCache(
                folder, lambda _: paths.remote_files_limit(loader), self.groups.values()
            )

    def open(self, store: Store, name: str, embedded: Callable[[], File] | None = None) -> File:
        """`embedded` opens a file that is not an object of its own, but lies inside another."""
        if store.identity in self.groups:
            return _CachedFile(store, name, self, embedded)
        return embedded() if embedded else File(store, name)


class _CachedFile(File):
    """It sends no request for what any process of the node has fetched."""

    def __init__(
        self, store: Store, name: str, remote: RemoteFiles, embedded: Callable[[], File] | None
    ) -> None:
        self.store, self.name, self.label = store, name, store.label(name)
        self._remote, self._area, self._group = remote, remote.area, remote.groups[store.identity]
        self._open = embedded or partial(File, store, name, partial(self._note, "address"))
        self._opened: File | None = None
        self._opening = threading.Lock()
        self.size, self.stamp = json.loads(self._note("version", self._ask_for_version))

    def read(self, offset: int, count: int) -> bytes:
        stop, pieces = min(offset + count, self.size), []
        while offset < stop:
            number, start = divmod(offset, _CHUNK_BYTES)
            length = min(stop - offset, _CHUNK_BYTES - start)
            piece = self._through_cache(number, start, length)
            if piece is None:  # One request serves all the rest.
                pieces.append(self._from_origin(offset, stop - offset))
                break
            pieces.append(piece)
            offset += length
        return b"".join(pieces)

    def _origin(self) -> File:
        """The remote file, which is opened only when something has to be fetched."""
        with self._opening:
            if self._opened is None:
                self._opened = self._open()
            return self._opened

    def _from_origin(self, offset: int, count: int) -> bytes:
        if self._origin().version() != self.version():
            raise changed_in_use(self.label)
        return self._origin().read(offset, count)

    def _ask_for_version(self) -> str:
        return json.dumps([self._origin().size, self._origin().stamp])

    def _note(self, subject: str, find: Callable[[], str], stale: str | None = None) -> str:
        """A fact about the file that one process finds for all. It holds for a run or a commit."""
        path = self._area.path(self._group, self.name, subject)
        note = SlotFile(path, self.store.commit or self.store.run_id, 1, _NOTE_BYTES)
        with ExitStack() as stack:
            if self._area.admit(note):
                _lock(stack, path)
            stored = bytearray(_NOTE_BYTES)
            if note.read_into([(0, stored)]) and (text := stored.decode().rstrip()) != stale:
                return text
            text = find()
            if len(text.encode()) <= _NOTE_BYTES:
                note.write([(0, text.encode().ljust(_NOTE_BYTES))])
            return text

    def _through_cache(self, number: int, start: int, length: int) -> bytes | None:
        """Bytes of one chunk, which is fetched if need be. None if they are to be read directly."""
        chunk_bytes = min(_CHUNK_BYTES, self.size - number * _CHUNK_BYTES)
        path = self._area.path(self._group, self.name, number)
        slots = -(-chunk_bytes // _SLOT_BYTES)
        chunk = SlotFile(path, self.version(), slots, min(_SLOT_BYTES, chunk_bytes))
        if (piece := _read(chunk, chunk_bytes, start, length)) is not None:
            return piece
        with ExitStack() as stack:
            if not os.path.exists(path) and length < _FEW * chunk_bytes:
                if not self._remote.fetching.acquire(blocking=False):
                    return None
                stack.callback(self._remote.fetching.release)
            if not (self._area.admit(chunk, _NOTES_SHARE) and self._area.has_free_disk()):
                return None
            _lock(stack, path)
            if (piece := _read(chunk, chunk_bytes, start, length)) is not None:
                return piece
            whole = memoryview(self._from_origin(number * _CHUNK_BYTES, chunk_bytes))
            chunk.write(_slots(whole, 0))
            return bytes(whole[start : start + length])


def _lock(stack: ExitStack, path: Path) -> None:
    with suppress(OSError):  # Without the lock, two processes may only fetch the same thing.
        stack.enter_context(locks.locked(path))


def _read(chunk: SlotFile, chunk_bytes: int, start: int, length: int) -> bytes | None:
    first = start // _SLOT_BYTES
    stop = min(chunk_bytes, -(-(start + length) // _SLOT_BYTES) * _SLOT_BYTES)
    covering = memoryview(bytearray(stop - first * _SLOT_BYTES))
    wanted = _slots(covering, first)
    if len(chunk.read_into(wanted)) < len(wanted):
        return None
    return bytes(covering[start - first * _SLOT_BYTES :][:length])


def _slots(data: memoryview, first: int) -> list[tuple[int, memoryview]]:
    starts = range(0, len(data), _SLOT_BYTES)
    return [(slot, data[at : at + _SLOT_BYTES]) for slot, at in enumerate(starts, first)]
