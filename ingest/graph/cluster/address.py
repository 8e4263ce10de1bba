"""Finds the Ray cluster that this process would join, without importing Ray."""

import os
import sys
from contextlib import suppress
from pathlib import Path

_ADDRESS_FILE = "ray/ray_current_cluster"  # Where `ray start` leaves it, below RAY_TMPDIR.


def has_cluster() -> bool:
    """Checks whether there is a Ray to use, without connecting to it or importing it.

    Returns:
        True if this process is connected or `connect` would join a cluster, and False if `connect`
        would start a private Ray on this machine.
    """
    # Another thread may be in the middle of importing Ray.
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", bool)
    return is_initialized() or cluster_to_join() is not None


def cluster_to_join() -> str | None:
    """Returns the address in `RAY_ADDRESS`, or that of this user's `ray start`, or else None."""
    address = os.environ.get("RAY_ADDRESS") or _ray_start_address()
    return None if address == "local" else address


def _ray_start_address() -> str | None:
    """Returns the address that this user's `ray start` has left in Ray's temporary folder.

    All users can write to that folder, so a file that another user owns or could change is ignored.
    Ray does not document the file. If it moves, `RAY_ADDRESS` has to be set.
    """
    temporary = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    file = Path(temporary, _ADDRESS_FILE)
    with suppress(OSError):
        status = file.lstat()
        if status.st_uid == os.geteuid() and not status.st_mode & 0o002:
            return file.read_text().strip() or None
    return None
