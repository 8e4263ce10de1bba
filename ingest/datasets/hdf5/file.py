"""Opens an HDF5 file with h5py, locally or on object storage, and never follows a link out of it.

h5py holds one lock for the whole process, even while it waits for a read. So a remote file gives
it only bytes that have been fetched. A read of any others fails, they are fetched without the
lock, and the work is done again. Threads then wait for their requests side by side.
"""

import errno
import io
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import cachetools
import h5py

from ingest.errors import DataError, IngestError
from ingest.storage.files import File

T = TypeVar("T")
_PAGE_BYTES, _KEPT_PAGES = 32 << 10, 256
_MAX_RESTARTS = 64  # Work that needs more requests than this waits for the rest under the lock.
_MAX_SOFT_LINKS, _MAX_MEMBERS = 16, 10_000
# What h5py raises for a damaged file.
_DAMAGE = OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError, MemoryError
# The headers that a file's next opening needs again, by its version and the page's number.
_recent_pages: Any = cachetools.LRUCache(_KEPT_PAGES)
_recent_lock = threading.Lock()


class Hdf5File:
    """An HDF5 file, for one thread and one `with` block."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._root: h5py.File | None = None
        self._remote = _FetchedPages(file) if file.store.is_remote else None
        self._local: io.FileIO | None = None

    def __enter__(self) -> "Hdf5File":
        return self

    def __exit__(self, *_: object) -> None:
        self._close_root()
        if self._local is not None:
            self._local.close()
            self.file.read(0, 1)  # This raises if the file has changed, whatever h5py made of that.

    def run(self, work: Callable[[h5py.Group], T]) -> T:
        """Calls `work` with the root group, perhaps several times. It must return no h5py object.

        Raises:
            DataError: The file is damaged.
        """
        if (remote := self._remote) is None:
            return self._attempt(work)
        remote.shrink()
        for restarts in itertools.count():
            remote.wanted, remote.waits = None, restarts >= _MAX_RESTARTS
            try:
                result = self._attempt(work)
            except Exception:
                if not remote.wanted:
                    raise
            if not remote.wanted:
                break
            self._close_root()  # HDF5 would go on using a header that it has read only half of.
            remote.fetch(remote.wanted)
        return result

    def _attempt(self, work: Callable[[h5py.Group], T]) -> T:
        file = self.file
        if not (self._remote or self._local):
            with file.store.translate_errors(file.name):
                self._local = io.FileIO(file.store.path(file.name))
        try:
            if self._root is None:
                # Given a path, HDF5 would lock the file, and share it with the user's own handles.
                self._root = h5py.File(self._remote or self._local, "r", rdcc_nbytes=0)
            return work(self._root)
        except IngestError:
            raise
        except _DAMAGE as error:
            if self._remote and self._remote.wanted:
                raise
            # A wild offset gives EINVAL. Any other number is the disk's own error.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                with file.store.translate_errors(file.name):
                    raise
            raise file.damaged("HDF5", error) from None

    def _close_root(self) -> None:
        if self._root is not None:
            self._root.close()
            self._root = None


class _FetchedPages(io.RawIOBase):
    """A remote file, whose reads fail and set `wanted` unless their pages have been fetched."""

    def __init__(self, file: File) -> None:
        self._file, self._position, self._pages = file, 0, dict[int, bytes]()
        self.wanted: range | None = None
        self.waits = False  # Whether a read fetches its pages itself.

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._file.size)
        if stop <= start:
            return 0
        pages = range(start // _PAGE_BYTES, -(-stop // _PAGE_BYTES))
        if absent := [number for number in pages if not self._has(number)]:
            wanted = range(absent[0], absent[-1] + 1)
            if not self.waits:
                self.wanted = self.wanted or wanted
                raise OSError("These bytes have not been fetched.")
            self.fetch(wanted)
        data = b"".join(self._pages[number] for number in pages)
        memoryview(buffer)[: stop - start] = data[start % _PAGE_BYTES :][: stop - start]
        self._position = stop
        return stop - start

    def fetch(self, pages: range) -> None:
        data = self._file.read(pages.start * _PAGE_BYTES, len(pages) * _PAGE_BYTES)
        for at, number in enumerate(pages):
            self._pages[number] = data[at * _PAGE_BYTES : (at + 1) * _PAGE_BYTES]
        if len(pages) <= 2:
            with _recent_lock:
                _recent_pages.update({(self._file.version(), n): self._pages[n] for n in pages})

    def shrink(self) -> None:
        """Bounds the memory. Call it between two pieces of work."""
        if len(self._pages) > _KEPT_PAGES:
            self._pages.clear()

    def _has(self, number: int) -> bool:
        if number not in self._pages:
            with _recent_lock, suppress(KeyError):
                self._pages[number] = _recent_pages[self._file.version(), number]
        return number in self._pages


def find(group: h5py.Group, path: str, label: str) -> Any:
    """Returns the member at `path`, or None. `label` names the file.

    Raises:
        DataError: The path leads through a link to another file.
    """
    member, parts, links = group.id, path.split("/")[::-1], 0
    while parts:
        if (part := parts.pop()) in ("", "."):
            continue
        name = part.encode(errors="surrogateescape")
        if not (isinstance(member, h5py.h5g.GroupID) and member.links.exists(name)):
            return None
        kind = member.links.get_info(name).type
        if kind == h5py.h5l.TYPE_HARD:
            member = h5py.h5o.open(member, name)
        elif kind == h5py.h5l.TYPE_SOFT:  # h5py would follow it through an external link.
            if (links := links + 1) > _MAX_SOFT_LINKS:
                return None
            target = member.links.get_val(name).decode(errors="surrogateescape")
            member = h5py.h5o.open(member, b"/") if target.startswith("/") else member
            parts += target.split("/")[::-1]
        else:
            raise leads_outside(f"{label} has {part!r} as an external link")
    if isinstance(member, h5py.h5d.DatasetID):
        return h5py.Dataset(member, readonly=True)
    return h5py.Group(member) if isinstance(member, h5py.h5g.GroupID) else None


def names_in(group: h5py.Group) -> list[str]:
    """Lists a group's members, less those whose names are not UTF-8."""
    return [name for name in group if isinstance(name, str)]


def arrays_below(group: h5py.Group, label: str) -> Iterator[tuple[str, h5py.Dataset | DataError]]:
    """Yields the path of each array below a group, with the array or with why it is not read."""
    pending, count = [("", group, [group.id])], 0
    while pending:
        prefix, parent, ancestors = pending.pop(0)
        for name in names_in(parent):
            if (count := count + 1) > _MAX_MEMBERS:
                raise DataError(
                    f"{label} has over {_MAX_MEMBERS:,} members in one episode. Store each feature "
                    "as one array, with a row for each step."
                )
            try:
                member = find(parent, name, label)
            except DataError as error:
                yield prefix + name, error
                continue
            if isinstance(member, h5py.Dataset):
                yield prefix + name, member
            elif isinstance(member, h5py.Group) and member.id not in ancestors:
                pending.append((f"{prefix}{name}/", member, [*ancestors, member.id]))


def leads_outside(what: str) -> DataError:
    return DataError(
        f"{what}, and nothing is read from another file. Copy the data into this one, or point "
        "path at the folder of the files that hold it."
    )
