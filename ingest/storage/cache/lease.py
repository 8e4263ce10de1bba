"""A lease that keeps a node's processes from doing the same work at once.

Unlike a lock, it expires when its holder is suspended. So it is no guarantee of exclusion.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_RENEW_S, _EXPIRY_S = 0.1, 3.0


@contextmanager
def lease(path: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    """Creates `path`, once its holder has removed it or has stopped renewing it.

    `while_waiting` is called several times a second, and may raise to end the wait.
    """
    with suppress(OSError):  # In a folder that is not writable, each process works by itself.
        _acquire(path, while_waiting)
    is_done = threading.Event()

    def renew() -> None:
        while not is_done.wait(_RENEW_S):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=renew, name="ingest-lease", daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
        with suppress(OSError):
            path.unlink()


def _acquire(path: Path, while_waiting: Callable[[], None]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    renewed, seen_at = 0, time.monotonic()
    while True:
        with suppress(FileExistsError):
            return path.touch(exist_ok=False)
        with suppress(FileNotFoundError):
            if renewed != (renewed := path.stat().st_mtime_ns):
                seen_at = time.monotonic()
            elif time.monotonic() - seen_at > _EXPIRY_S:
                return path.touch()  # The other waiters see this as a renewal.
        while_waiting()
        time.sleep(_RENEW_S)
