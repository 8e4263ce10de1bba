"""A lease that keeps a node's processes from doing the same work at once.

Unlike a lock, it expires when its holder is suspended, so it does not guarantee exclusion. filelock
has no leases in the releases that openpi (3.18) and GR00T (3.25) pin.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_HEARTBEAT_S, _EXPIRY_S = 0.1, 3.0


@contextmanager
def lease(path: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    """Holds `path`, after waiting until its holder removes it or its heartbeat stops.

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
