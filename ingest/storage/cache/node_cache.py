"""Keeps a folder of cache files within a limit, whatever processes and runs share it.

Files are admitted first come, first served, each at its full size. They lie in *groups*, a folder
for each dataset and kind of content. Room is made only from groups that no running process uses.
So when a run's data does not fit, a fixed part of it stays cached and is found in every pass. If
the oldest file made room for each new one, a shuffled pass would evict most frames before it came
back to them, and pay for writing them all.

    AREA/count              The bytes in use. It is a hint that saves listing the files.
    AREA/lock               Held by whoever changes the count.
    AREA/users/NAME         The groups of a run. It is locked for as long as that run lives.
    AREA/GROUP/about        What the group holds, in words.
    AREA/GROUP/NAME         A file of slots, or a file or folder of a copy (see copies.py).
"""

import os
import shutil
import struct
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from ingest.storage.cache import locks
from ingest.storage.cache.slots import SlotFile

_USERS, _COUNT, _ABOUT, LOCK = "users", "count", "about", "lock"
_COUNT_FORMAT = struct.Struct("<qqd")  # The bytes, the disk's capacity, and when that was measured.
_RECOUNT_S = 60.0  # The count misses what others have deleted, so it is made afresh this often.
_REST_S = 5.0  # How long a process does not ask again, after it was refused room.
_BOOKKEEPING_BYTES = 16 << 10  # Of the limit, for `count` and `users`.
# Whatever the limit, others keep a twentieth of the disk, or this much if that is less.
_MOST_KEPT_FREE = 10 << 30


@dataclass(frozen=True)
class CacheNamespace:
    name: str
    about: str

    @classmethod
    def of(cls, about: str, *identity: object) -> "CacheNamespace":
        """Files belong in one group if all of `identity` has the same `repr` for them."""
        return cls(name_of(identity), about)


def name_of(identity: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(identity).encode())


class NodeCache:
    """For any thread. No method raises an error of the disk's; it only refuses room."""

    def __init__(
        self, folder: Path, limit: Callable[[int], int], groups: Collection[CacheNamespace]
    ):
        """`limit` is given the `capacity`. `groups` are all that this process will use."""
        self.folder, self._limit_for = folder, limit
        self._own = {group.name: group for group in groups}
        self._user = folder / _USERS / name_of(sorted(self._own))
        self._release: Callable[[], object] = lambda: None
        self._held_file: int | None = None  # The inode of `_user`, once this process holds it.
        self._refusal = -_REST_S, 0, 0.0  # The last one: its time, the size, and `leaving`.
        self.limit = 0
        self.problem: str | None = None  # Why the folder cannot be used, if it cannot.
        try:
            self._open()
        except OSError as error:
            self.problem = error.strerror or str(error)

    def path(self, group: CacheNamespace, *identity: object) -> Path:
        return self.folder / group.name / name_of(identity)

    def admit(self, file: SlotFile, leaving: float = 0) -> bool:
        """Makes the file, with empty slots, if there is room. Tells whether it now exists.

        `leaving` is a share of the limit that has to stay free after it.
        """
        if os.path.exists(file.path):  # Unlike Path's, this never raises.
            return _size(file.path) == file.size or self._replace(file)
        refused_at, size, share = self._refusal
        if time.monotonic() - refused_at < _REST_S and file.size >= size and leaving >= share:
            return False
        with suppress(OSError), self._counting() as count:
            if file.path.exists() or self._create(file, count, leaving):
                return True
        self._refusal = time.monotonic(), file.size, leaving
        return False

    def reserve(self, group: CacheNamespace, size: int) -> bool:
        """Counts `size` bytes that the caller will write into `group`, if there is room."""
        with suppress(OSError), self._counting() as count:
            return self._reserve(self.folder / group.name, size, count)
        return False

    def has_free_disk(self) -> bool:
        """A file takes its room on the disk only as its slots are written, so writers ask too."""
        with suppress(OSError):
            return self._spare_disk() > 0
        return False

    def _spare_disk(self) -> int:
        disk = shutil.disk_usage(self.folder)
        return disk.free - min(disk.total // 20, _MOST_KEPT_FREE)

    def _open(self) -> None:
        with self._counting() as count:
            count.refresh()
            self.limit = self._limit_for(count.capacity)
            if (excess := count.used - self._room(count)) > 0:  # The limit has been lowered.
                self._evict(excess, count, spare_own=False)
        for name in self._own:
            with suppress(FileNotFoundError):
                os.utime(self.folder / name)  # Groups are evicted in the order of their last use.

    def _create(self, file: SlotFile, count: "_Count", leaving: float = 0) -> bool:
        if not self._reserve(file.path.parent, file.size, count, leaving):
            return False
        with file.path.open("xb") as created:
            created.truncate(file.size)
        return True

    def _reserve(self, group: Path, size: int, count: "_Count", leaving: float = 0) -> bool:
        about = group / _ABOUT
        text = b"" if about.exists() else os.fsencode(self._own[group.name].about)
        size += len(text)
        room = int(self._room(count) * (1 - leaving))
        if size > room:
            return False

        def shortage() -> int:
            return max(count.used + size - room, size - self._spare_disk())

        if shortage() > 0:
            count.refresh()
        if shortage() > 0:
            # More than is needed now, since finding the files to delete takes a while.
            self._evict(shortage() + room // 20, count, spare_own=True)
        if shortage() > 0:
            return False
        count.add(size)  # First, so that a kill leaves the count too high rather than too low.
        group.mkdir(exist_ok=True)
        if text:
            about.write_bytes(text)
        return True

    def _replace(self, file: SlotFile) -> bool:
        """For a file of the wrong size: it was cut short, or made for another source."""
        with suppress(OSError), self._counting() as count:
            if (size := _size(file.path)) == file.size:
                return True
            file.path.unlink(missing_ok=True)
            count.add(-size)
            return self._create(file, count)
        return False

    def _room(self, count: "_Count") -> int:
        return max(0, self._limit_for(count.capacity) - _BOOKKEEPING_BYTES)

    def _evict(self, wanted_bytes: int, count: "_Count", spare_own: bool) -> None:
        """Deletes files of the groups that others do not use, the longest unused first."""
        used_by_others = self._groups_in_use() - self._own.keys()
        kept = used_by_others | self._own.keys() if spare_own else used_by_others
        groups = [group for group in groups_in(self.folder) if group.name not in kept]
        groups.sort(key=lambda group: (group.name in self._own, group.stat().st_mtime))
        freed = 0
        for group in groups:
            last_used = group.stat().st_mtime
            for path in sorted(_files_in(group), key=lambda path: path.name in (_ABOUT, LOCK)):
                if freed >= wanted_bytes and path.name not in (_ABOUT, LOCK):
                    os.utime(group, (last_used, last_used))
                    count.add(-freed)
                    return
                freed += _size(path)
                path.unlink(missing_ok=True)
            shutil.rmtree(group)
        count.add(-freed)

    def _groups_in_use(self) -> set[str]:
        names: set[str] = set()
        for user in (self.folder / _USERS).iterdir():
            if locks.is_held(user):
                names.update(user.read_text(errors="replace").split())
            else:
                user.unlink()
        return names

    @contextmanager
    def _counting(self) -> Iterator["_Count"]:
        """Has sole use of the area, which is made anew if somebody has deleted it."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with locks.locked(self.folder / LOCK, create=True):
            self._hold_groups()
            yield _Count(self.folder)

    def _hold_groups(self) -> None:
        if self._user.exists() and self._user.stat().st_ino == self._held_file:
            return
        self._user.parent.mkdir(exist_ok=True)
        self._groups_in_use()  # This clears away the files of runs that have ended.
        self._user.write_text("\n".join(self._own))
        descriptor = locks.hold(self._user)
        self._release()
        self._release = weakref.finalize(self, os.close, descriptor)
        self._held_file = os.fstat(descriptor).st_ino


class _Count:
    """The bytes in an area's groups. Only for the holder of the area's lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = SlotFile(folder / _COUNT, "", 1, _COUNT_FORMAT.size)
        self.used, self.capacity, self._listed_at = 0, 0, 0.0
        stored = bytearray(_COUNT_FORMAT.size)
        if self._file.read_into([(0, stored)]):
            self.used, self.capacity, self._listed_at = _COUNT_FORMAT.unpack(stored)
        else:
            self.refresh()

    def refresh(self) -> None:
        if abs(time.time() - self._listed_at) > _RECOUNT_S:
            self.used = sum(map(bytes_in, groups_in(self._folder)))
            self.capacity, self._listed_at = capacity(self._folder), time.time()
            self.add(0)

    def add(self, size: int) -> None:
        self.used += size
        self._file.path.touch()
        self._file.write([(0, _COUNT_FORMAT.pack(self.used, self.capacity, self._listed_at))])


def groups_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if path.name != _USERS and path.is_dir()]


def bytes_in(group: Path) -> int:
    return sum(map(_size, _files_in(group)))


def _files_in(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def capacity(folder: Path) -> int:
    """The bytes that would be free on an area's disk if the area were empty."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    written = 0
    for path in folder.glob("*/*"):
        with suppress(OSError):
            written += 512 * path.stat().st_blocks  # Slots that are still empty take no room.
    return shutil.disk_usage(existing).free + written


def about(group: Path) -> str:
    with suppress(OSError):
        return (group / _ABOUT).read_text(errors="replace")
    return "unknown"


def counted_bytes(folder: Path) -> int:
    """The bytes in an area by its count, for a process that does not use that area."""
    with suppress(OSError), locks.locked(folder / LOCK, create=True):
        return _Count(folder).used
    return 0


def empty(folder: Path) -> None:
    """Deletes all groups of an area, also those that are in use."""
    if folder.is_dir():
        with locks.locked(folder / LOCK, create=True):
            for group in groups_in(folder):
                shutil.rmtree(group)
            (folder / _COUNT).unlink(missing_ok=True)


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
