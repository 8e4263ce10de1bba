"""File locks between a node's processes and threads. The kernel frees them if a holder dies.

These are for the locks that filelock cannot be. It polls, so a lock that every worker takes for
each new entry starves some of them. It also truncates the locked file, and 3.18, which openpi pins,
has no shared locks. Files are opened for reading and writing, as NFS needs for both kinds of lock.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
