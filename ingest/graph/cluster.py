"""Starts or joins Ray."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import ray
import ray.data

_quiet = False


def keep_quiet() -> None:
    """For commands: keeps Ray's log lines, and the workers' prints, off the terminal from now on.

    They stay in Ray's log folder, and INGEST_VERBOSE=1 brings them back.
    """
    global _quiet
    _quiet = not os.environ.get("INGEST_VERBOSE")
    if _quiet:
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        for handler in logging.getLogger("ray.data").handlers:
            if handler.name == "console":
                handler.setLevel(logging.CRITICAL)


def connect(**options: Any) -> None:
    """Joins the cluster of `RAY_ADDRESS`, `ray start` or the current job, or starts a local one.

    `options` go to `ray.init`.
    """
    if ray.is_initialized():
        return
    # Closing a stream ends its workers in mid-task, which Ray would report as a failure.
    os.environ.setdefault("RAY_enable_output_error_log_if_still_retry", "0")
    level = logging.CRITICAL if _quiet else logging.WARNING
    with _without_stderr() if _quiet else nullcontext():
        ray.init(include_dashboard=False, logging_level=level, log_to_driver=not _quiet, **options)


@contextmanager
def _without_stderr() -> Iterator[None]:
    """Ray's C++ core prints past Python's logging."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
