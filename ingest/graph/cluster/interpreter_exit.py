"""Makes the interpreter's exit wait for daemon threads that are starting or calling Ray.

Ray shuts down in an exit handler. A thread that calls it afterwards, or that is in its native code
when the interpreter ends, can abort the process or change its exit status. This module imports no
Ray, so that it can guard that import too.
"""

import atexit
import concurrent.futures.thread  # noqa: F401  (Ray needs it, and it refuses to load at exit.)
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_POLL_S = 0.02
_Interrupt = Callable[[], None] | None
_delays: dict[object, tuple[_Interrupt, float]] = {}
_began_at: float | None = None


def has_begun() -> bool:
    """Returns whether the interpreter is exiting."""
    return _began_at is not None


def raise_if_begun() -> None:
    """Raises `SystemExit`, which ends a thread silently, in a daemon thread that is too late."""
    if has_begun() and threading.current_thread() is not threading.main_thread():
        raise SystemExit


@contextmanager
def delayed(interrupt: _Interrupt = None, limit_s: float = 30.0) -> Iterator[None]:
    """Holds back the exit, and Ray's shutdown, for up to `limit_s` while this context lasts.

    The exit calls `interrupt` again and again meanwhile, so that must not block.

    Raises:
        SystemExit: On entry, if the exit has begun.
    """
    key = object()
    _delays[key] = interrupt, limit_s  # Before the check, so that the exit cannot slip between.
    try:
        raise_if_begun()
        atexit.register(_wait)  # The latest handler runs first, and Ray's may be newer than ours.
        yield
    finally:
        _delays.pop(key, None)


def keep_interrupt_status() -> None:
    """Makes a script that Ctrl-C has ended die of SIGINT, as it would without Ray.

    CPython forgets the interrupt whenever it executes a string, as imports during the exit do, and
    then exits with 1. A string that raises the interrupt sets its flag again.
    """
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _wait() -> None:
    """Blocks until every `delayed` context has ended or reached its limit, or until Ctrl-C."""
    global _began_at
    _began_at = _began_at or time.monotonic()
    try:
        while True:
            waited_s = time.monotonic() - _began_at
            pending = [interrupt for interrupt, s in _delays.copy().values() if waited_s < s]
            if not pending:
                break
            for interrupt in filter(None, pending):
                interrupt()
            time.sleep(_POLL_S)
    except KeyboardInterrupt:
        _delays.clear()
    keep_interrupt_status()


atexit.register(_wait)
os.register_at_fork(after_in_child=_delays.clear)  # A child has none of those threads.
