"""Keeps Ray's log lines off the terminal where they would only bury our own message."""

import functools
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ingest.errors import cause_of

_quiet = False


def keep_quiet() -> None:
    """Keeps Ray's log lines, and the workers' prints, off the terminal from now on.

    The commands call it. The lines stay in Ray's log folder, and INGEST_VERBOSE=1 shows them again.
    """
    global _quiet
    _quiet = not os.environ.get("INGEST_VERBOSE")
    if _quiet and "ray" in sys.modules:  # Otherwise this is called again if Ray starts.
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        for handler in _terminal_handlers():
            handler.setLevel(logging.CRITICAL)


def is_quiet() -> bool:
    return _quiet


def hide_tracebacks_of_our_errors() -> None:
    """Keeps Ray Data from logging tracebacks of an `IngestError` before it raises that."""
    for handler in _terminal_handlers():
        handler.addFilter(_FILTER)


def mute_ray_data_threads() -> None:
    """Hides what Ray Data's existing background threads log. They all fail once Ray has died."""
    threads = {thread for thread in threading.enumerate() if thread.daemon}
    if "ray.data" in sys.modules:
        for handler in _terminal_handlers():
            handler.addFilter(lambda _: threading.current_thread() not in threads)


@functools.cache
def hide_restart_warning() -> None:
    """Suppresses a false alarm of Ray's core, by triggering it once with stderr closed.

    Once per process, the core warns about a restartable actor with arguments in the object store,
    which all of Ray Data's actors have. Ours are safe, since the process that owns the arguments
    owns the pool too.
    """
    import ray

    class Unscheduled:
        def __init__(self, _: object) -> None: ...

    actor = ray.remote(Unscheduled).options(max_restarts=1, resources={"ingest-nowhere": 1})
    argument = ray.put(None)
    with without_stderr():
        handle = actor.remote(argument)
    ray.kill(handle)


class _OurErrorsFilter(logging.Filter):
    """Drops the log records of an `IngestError`, and two lines of noise.

    It recognises those lines by their first words. If Ray rewords them, they merely show again.
    """

    _has_seen_ours = False

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info and cause_of(record.exc_info[1]):
            self._has_seen_ours = True
            return False
        text = str(record.msg)
        blames_ray = self._has_seen_ours and text.startswith("Exception occurred in")
        return not (blames_ray or text.startswith("Progress bars disabled"))


_FILTER = _OurErrorsFilter()


def _terminal_handlers() -> list[logging.Handler]:
    """Returns the handlers through which Ray Data logs to the terminal."""
    import ray.data  # noqa: F401  (Importing it sets up its loggers.)

    handlers = logging.getLogger("ray.data").handlers
    return [
        h
        for h in handlers
        if isinstance(h, logging.StreamHandler) and not isinstance(h, logging.FileHandler)
    ]


@contextmanager
def without_stderr() -> Iterator[None]:
    """Discards all output to file descriptor 2, where Ray's C++ core prints directly."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
