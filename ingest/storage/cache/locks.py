"""Exclusion between a node's processes and threads: file locks, claims, and a lease.

The kernel frees a lock if its holder dies. filelock cannot replace these. It polls, so a lock that
every worker takes for each new entry starves some of them. It also truncates the locked file, and
3.18, which openpi pins, has no shared locks. Files are opened for reading and writing, as NFS needs
for both kinds of lock.
"""

import fcntl
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_HEARTBEAT_S, _EXPIRY_S = 0.1, 3.0
_F_OFD_SETLK = 37  # Pythons that were built against an old C library lack the name.
_RANGE = struct.Struct("hhqqi4x")  # Linux's struct flock: type, whence, start, length and pid.


@contextmanager
def locked(path: Path, *, create: bool = False) -> Iterator[None]:
    """Blocks until it has an exclusive lock on a file, which must exist unless `create` is set."""
    with open(path, "a+b" if create else "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing is not enough, as a process that was forked meanwhile shares the lock.
            fcntl.flock(file, fcntl.LOCK_UN)


def hold(path: Path) -> int:
    """Takes a shared lock, which lasts until the returned descriptor is closed."""
    descriptor = os.open(path, os.O_RDWR)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def is_held(path: Path) -> bool:
    """Returns whether any process has a lock on the file."""
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(file, fcntl.LOCK_UN)
    return False


@contextmanager
def claim(path: Path, keys: Iterable[int]) -> Iterator[bool]:
    """Tries to lock all `keys`, without waiting. Yields False if another holds one of them.

    Each key, from 0 to 2**62, is one byte of an empty file. A claim only saves duplicate work, so
    it counts as granted where the file cannot be locked. One that is refused holds nothing.
    """
    descriptor, is_granted = None, True
    try:
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                for key in keys:
                    _lock_range(descriptor, fcntl.F_WRLCK, key, 1)
            except (BlockingIOError, PermissionError):
                is_granted = False
                _lock_range(descriptor, fcntl.F_UNLCK, 0, 0)
        yield is_granted
    finally:
        if descriptor is not None:
            with suppress(OSError):  # A process that was forked meanwhile shares the locks.
                _lock_range(descriptor, fcntl.F_UNLCK, 0, 0)
            os.close(descriptor)


def _lock_range(descriptor: int, kind: int, start: int, length: int) -> None:
    """Locks or unlocks bytes of a file. Only Linux's locks also exclude a process's own threads."""
    if sys.platform == "linux":
        fcntl.fcntl(descriptor, _F_OFD_SETLK, _RANGE.pack(kind, os.SEEK_SET, start, length, 0))
    else:
        operation = fcntl.LOCK_UN if kind == fcntl.F_UNLCK else fcntl.LOCK_EX | fcntl.LOCK_NB
        fcntl.lockf(descriptor, operation, length, start)


@contextmanager
def lease(path: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    """Holds `path`, after waiting until its holder removes it or its heartbeat stops.

    Unlike a lock, it expires when its holder is suspended, so it only saves duplicate work.
    filelock has no leases in the releases that openpi (3.18) and GR00T (3.25) pin.

    `while_waiting` is called several times a second, and may raise to end the wait.
    """
    with suppress(OSError):  # In a folder that is not writable, each process works by itself.
        _acquire(path, while_waiting)
    is_done = threading.Event()

    def heartbeat() -> None:
        while not is_done.wait(_HEARTBEAT_S):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=heartbeat, name="ingest-lease", daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
        with suppress(OSError):
            path.unlink()


def _acquire(path: Path, while_waiting: Callable[[], None]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    last_beat, seen_at = 0, time.monotonic()
    while True:
        with suppress(FileExistsError):
            return path.touch(exist_ok=False)
        with suppress(FileNotFoundError):
            if last_beat != (last_beat := path.stat().st_mtime_ns):
                seen_at = time.monotonic()
            elif time.monotonic() - seen_at > _EXPIRY_S:
                return path.touch()  # The other waiters see this as a heartbeat.
        while_waiting()
        time.sleep(_HEARTBEAT_S)
