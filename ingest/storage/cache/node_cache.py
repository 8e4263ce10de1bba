"""Keeps a folder of cache entries within a size limit, whatever processes and runs share it.

Entries are admitted first come, first served, each at its full size. They lie in namespaces, one
for each dataset and kind of content. Only namespaces that no running process uses are evicted. So
when a run's data does not fit, a fixed part of it stays cached and hits in every pass. Under LRU,
a shuffled pass would evict most frames before it came back to them, and pay for writing them all.
The exception is entries that a node has no more use for since its shards changed (review.py).

    FOLDER/count            The bytes in use. It is a hint that saves listing the files.
    FOLDER/lock             Held by whoever changes the count.
    FOLDER/claims           Empty. A lock on one of its bytes marks work that is under way.
    FOLDER/review           Empty. Entries that are older have not been used in the review.
    FOLDER/users/NAME       Lists a run's namespaces. Its processes hold a shared lock on it.
    FOLDER/NAMESPACE/about  The namespace's description, for `ingest cache`.
    FOLDER/NAMESPACE/NAME   An entry: a `SlotFile`, or a folder of copies.py.
"""

import os
import shutil
import struct
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import xxhash

from ingest.storage.cache import locks
from ingest.storage.cache.review import Review
from ingest.storage.cache.slots import SlotFile

_USERS, _COUNT, _DESCRIPTION, LOCK = "users", "count", "about", "lock"
_COUNT_FORMAT = struct.Struct("<qqd")  # The bytes, the disk's capacity, and when that was measured.
_RECOUNT_S = 60.0  # The count misses files that others delete, so it is redone this often.
_BACKOFF_S = 5.0  # After a refusal, a process does not ask for as much room for this long.
_NO_REFUSAL = -_BACKOFF_S, 0, 0.0
_BOOKKEEPING_BYTES = 16 << 10  # This much of the limit is for `count` and `users`.
# Whatever the limit, a twentieth of the disk stays free, or this much if that is less.
_MAX_KEPT_FREE_BYTES = 10 << 30
_GUEST_HEADROOM = 0.5


@dataclass(frozen=True)
class CacheNamespace:
    """A subfolder of entries that are in use, or may be evicted, together."""

    name: str
    description: str

    @classmethod
    def of(cls, description: str, *key: object) -> "CacheNamespace":
        """Returns the namespace of `key`, which is compared by its `repr`."""
        return cls(file_name(key), description)


def file_name(key: object) -> str:
    """Returns a hash of the key's `repr`."""
    return xxhash.xxh3_128_hexdigest(ascii(key).encode())


class NodeCache:
    """A folder of cache entries. Thread-safe. A disk error is never raised: it refuses room."""

    # Set in a worker on a node that has other shards. It then evicts nothing, and adds entries only
    # while most of the room is free, which the node's own frames may need.
    is_guest = False

    def __init__(
        self, folder: Path, limit: Callable[[int], int], namespaces: Collection[CacheNamespace]
    ) -> None:
        """Opens the folder, and protects `namespaces` from eviction while this object lives.

        `limit` turns the folder's `capacity` into its size limit, both in bytes.
        """
        self.folder, self._limit_for = folder, limit
        self._claims = folder / "claims"
        self._review = Review(folder)
        self._namespaces = {namespace.name: namespace for namespace in namespaces}
        self._user_file = folder / _USERS / file_name(sorted(self._namespaces))
        self._release: Callable[[], object] = lambda: None
        self._held_inode: int | None = None  # Of the user file, once this process holds it.
        self._last_refusal = _NO_REFUSAL  # Its time, size and headroom.
        self.limit = 0
        self.problem: str | None = None  # Why the folder cannot be used, if it cannot.
        try:
            with self._locked() as count:
                count.refresh()
                self.limit = limit(count.capacity)
                if (excess := count.used - self._room(count)) > 0:  # The limit has been lowered.
                    self._evict(excess, count, keep_ours=False)
            for name in self._namespaces:
                with suppress(FileNotFoundError):
                    os.utime(folder / name)  # The least recently used namespace is evicted first.
        except OSError as error:
            self.problem = error.strerror or str(error)

    def path(self, namespace: CacheNamespace, *key: object) -> Path:
        return self.folder / namespace.name / file_name(key)

    def claim(self, keys: Iterable[int]) -> AbstractContextManager[bool]:
        """Tries to claim work for a `with` block, which gets False if another is doing it."""
        return locks.claim(self._claims, keys)

    def note_lookup(self, entry: Path) -> None:
        """Records that an entry is wanted, whether or not it exists."""
        if not self.is_guest:
            had_settled = self._review.has_settled
            self._review.note_lookup(entry)
            if self._review.has_settled and not had_settled:
                self._last_refusal = _NO_REFUSAL

    def admit(self, file: SlotFile, headroom: float = 0) -> bool:
        """Creates the file, with empty slots, if there is room. Returns whether it now exists.

        `headroom` is the fraction of the limit that has to stay free afterwards.
        """
        if (size := _size(file.path)) == file.size:
            return True
        refused_at, refused_size, refused_headroom = self._last_refusal
        is_as_large = file.size >= refused_size and headroom >= refused_headroom
        if not size and is_as_large and time.monotonic() - refused_at < _BACKOFF_S:
            return False
        with suppress(OSError), self._locked() as count:
            if (size := _size(file.path)) == file.size:
                return True
            with suppress(FileNotFoundError):  # It may be truncated, or of another version.
                file.path.unlink()
                count.add(-size)
            if self._reserve(file.path.parent, file.size, count, headroom):
                with file.path.open("xb") as created:
                    created.truncate(file.size)
                return True
        self._last_refusal = time.monotonic(), file.size, headroom
        return False

    def reserve(self, namespace: CacheNamespace, size: int) -> bool:
        """Counts `size` bytes that the caller will write. Returns False if there is no room."""
        with suppress(OSError), self._locked() as count:
            return self._reserve(self.folder / namespace.name, size, count)
        return False

    def has_free_disk(self) -> bool:
        """Returns whether slots may be written. Entries are sparse, so admission does not tell."""
        with suppress(OSError):
            return self._spare_disk() > 0
        return False

    def _spare_disk(self) -> int:
        disk = shutil.disk_usage(self.folder)
        return disk.free - min(disk.total // 20, _MAX_KEPT_FREE_BYTES)

    def _reserve(self, namespace: Path, size: int, count: "_Count", headroom: float = 0) -> bool:
        described = namespace / _DESCRIPTION
        text = "" if described.exists() else self._namespaces[namespace.name].description
        size += len(os.fsencode(text))
        room = int(self._room(count) * (1 - max(headroom, _GUEST_HEADROOM * self.is_guest)))
        if size > room:
            return False

        def shortage() -> int:
            return max(count.used + size - room, size - self._spare_disk())

        if shortage() > 0:
            count.refresh()
        if shortage() > 0 and not self.is_guest:
            # This evicts more than is needed now, since finding the files takes a while.
            self._evict(shortage() + room // 20, count, keep_ours=True)
        if shortage() > 0 and self._review.has_settled:
            self._evict_unused(shortage() + room // 20, count)
        if shortage() > 0:
            return False
        count.add(size)  # This comes first, so that a kill leaves the count too high, not too low.
        namespace.mkdir(exist_ok=True)
        if text:
            described.write_bytes(os.fsencode(text))
        return True

    def _room(self, count: "_Count") -> int:
        return max(0, self._limit_for(count.capacity) - _BOOKKEEPING_BYTES)

    def _evict(self, wanted_bytes: int, count: "_Count", keep_ours: bool) -> None:
        """Deletes entries of namespaces that no other run uses, least recently used first."""
        ours = self._namespaces.keys()
        in_use = self._namespaces_in_use()
        kept = in_use | ours if keep_ours else in_use - ours
        namespaces = [path for path in namespaces_in(self.folder) if path.name not in kept]
        namespaces.sort(key=lambda path: (path.name in ours, path.stat().st_mtime))
        freed = 0
        for namespace in namespaces:
            last_used = namespace.stat().st_mtime
            for path in _files_in(namespace):
                if path.name in (_DESCRIPTION, LOCK):
                    continue
                if freed >= wanted_bytes:
                    os.utime(namespace, (last_used, last_used))
                    count.add(-freed)
                    return
                freed += _size(path)
                path.unlink(missing_ok=True)
            freed += bytes_in(namespace)
            shutil.rmtree(namespace)
        count.add(-freed)

    def _evict_unused(self, wanted_bytes: int, count: "_Count") -> None:
        """Deletes entries of our namespaces that the review has found no use for."""
        freed = 0
        for path in (path for name in self._namespaces for path in self.folder.glob(f"{name}/*")):
            if freed >= wanted_bytes:
                break
            if path.name not in (_DESCRIPTION, LOCK) and self._review.is_unused(path):
                freed += _size(path)
                path.unlink(missing_ok=True)
        else:
            self._review.end()
        count.add(-freed)

    def _namespaces_in_use(self) -> set[str]:
        names: set[str] = set()
        for user_file in (self.folder / _USERS).iterdir():
            if locks.is_held(user_file):
                names.update(user_file.read_text(errors="replace").split())
            else:
                user_file.unlink()
        return names

    @contextmanager
    def _locked(self) -> Iterator["_Count"]:
        """Locks the folder, which is created again if somebody has deleted it."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with locks.locked(self.folder / LOCK, create=True):
            self._hold_namespaces()
            yield _Count(self.folder)

    def _hold_namespaces(self) -> None:
        """Marks the namespaces as in use, unless this process has done so already."""
        if self._user_file.exists() and self._user_file.stat().st_ino == self._held_inode:
            return
        self._user_file.parent.mkdir(exist_ok=True)
        self._namespaces_in_use()  # This removes the files of runs that have ended.
        self._user_file.write_text("\n".join(self._namespaces))
        descriptor = locks.hold(self._user_file)
        self._release()
        self._release = weakref.finalize(self, os.close, descriptor)
        self._held_inode = os.fstat(descriptor).st_ino


class _Count:
    """The bytes in a cache's namespaces. Only the holder of the cache's lock may use it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = SlotFile(folder / _COUNT, "", 1, _COUNT_FORMAT.size)
        stored = bytearray(_COUNT_FORMAT.size)  # It stays zeros if the file is missing or damaged.
        is_valid = self._file.read_into([(0, stored)])
        self.used, self.capacity, self._listed_at = _COUNT_FORMAT.unpack(stored)
        if not is_valid:
            self.refresh()

    def refresh(self) -> None:
        """Lists the files, unless that was done lately."""
        if abs(time.time() - self._listed_at) > _RECOUNT_S:
            self.used = sum(map(bytes_in, namespaces_in(self._folder)))
            self.capacity, self._listed_at = capacity(self._folder), time.time()
            self.add(0)

    def add(self, size: int) -> None:
        self.used += size
        self._file.path.touch()
        self._file.write([(0, _COUNT_FORMAT.pack(self.used, self.capacity, self._listed_at))])


def namespaces_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if path.name != _USERS and path.is_dir()]


def bytes_in(namespace: Path) -> int:
    return sum(map(_size, _files_in(namespace)))


def capacity(folder: Path) -> int:
    """Returns the bytes that would be free on a cache's disk if the cache were empty."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    written = 0
    for path in folder.glob("*/*"):
        with suppress(OSError):
            written += 512 * path.stat().st_blocks  # Slots that are still empty take no room.
    return shutil.disk_usage(existing).free + written


def contents(folder: Path) -> list[dict[str, Any]]:
    """Lists each namespace's description (`about`), `bytes` and `last_used`."""
    found: list[dict[str, Any]] = []
    for namespace in namespaces_in(folder):
        about = "unknown"
        with suppress(OSError):
            about = (namespace / _DESCRIPTION).read_text(errors="replace")
        with suppress(FileNotFoundError):  # A run has just evicted it.
            used = datetime.fromtimestamp(namespace.stat().st_mtime).isoformat(" ", "minutes")
            found.append({"about": about, "bytes": bytes_in(namespace), "last_used": used})
    return sorted(found, key=lambda entry: entry["about"])


def counted_bytes(folder: Path) -> int:
    """Returns a cache's size by its count, for a process that has not opened that cache."""
    with suppress(OSError), locks.locked(folder / LOCK, create=True):
        return _Count(folder).used
    return 0


def clear(folder: Path) -> None:
    """Deletes all namespaces of a cache, including those that are in use."""
    if folder.is_dir():
        with locks.locked(folder / LOCK, create=True):
            for namespace in namespaces_in(folder):
                shutil.rmtree(namespace)
            (folder / _COUNT).unlink(missing_ok=True)


def _files_in(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
