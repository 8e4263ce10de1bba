"""File locks between a node's processes and threads. The kernel frees them if a holder dies.

Exclusive locks are filelock's. Shared ones call `flock`, since filelock 3.18, which openpi pins,
has none. Their files are opened for reading and writing, as NFS needs for both kinds of lock.
"""

import fcntl
import os
from contextlib import AbstractContextManager
from pathlib import Path

import filelock


def locked(path: Path) -> AbstractContextManager[object]:
    """Blocks until it has an exclusive lock. The file is only a lock, and is created empty."""
    return filelock.FileLock(path, mode=0o600).acquire(poll_interval=0.01)


def hold(path: Path) -> int:
    """Takes a shared lock, which lasts until the returned descriptor is closed."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def remove_unless_held(path: Path) -> bool:
    """Deletes a file that nobody has a shared lock on. Returns whether it did."""
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        path.unlink()
        fcntl.flock(file, fcntl.LOCK_UN)  # A process that was forked meanwhile shares the lock.
    return True
