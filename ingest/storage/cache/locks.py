"""Locks between the processes and threads of a node. The system frees them if a holder dies.

Files are opened for reading and writing: NFS needs the one for a shared lock, and the other for an
exclusive one. The filelock library has no shared locks in the release that openpi pins, and
truncates the file that it locks.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, *, create: bool = False) -> Iterator[None]:
    """Waits for sole use of a file, which has to exist unless `create` is set."""
    descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing is not enough, as a process that was forked meanwhile shares the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def hold(path: Path) -> int:
    """Marks a file as in use, until the returned descriptor is closed. Many may hold one file."""
    descriptor = os.open(path, os.O_RDWR)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def is_held(path: Path) -> bool:
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(file, fcntl.LOCK_UN)
    return False
