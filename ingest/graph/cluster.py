"""Starts or joins Ray."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import ray
import ray.data


def connect(*, quiet: bool = False) -> None:
    """Joins the cluster of `RAY_ADDRESS`, `ray start` or the current job, or starts a local one.

    `quiet` keeps Ray's own log lines and the workers' prints off the terminal. They stay in Ray's
    log folder, and INGEST_VERBOSE=1 brings them back.
    """
    quiet = quiet and not os.environ.get("INGEST_VERBOSE")
    if quiet:
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        for handler in logging.getLogger("ray.data").handlers:
            if handler.name == "console":
                handler.setLevel(logging.CRITICAL)
    if ray.is_initialized():
        return
    # Closing a stream ends its workers in mid-task, which Ray would report as a failure.
    os.environ.setdefault("RAY_enable_output_error_log_if_still_retry", "0")
    level = logging.CRITICAL if quiet else logging.WARNING
    with _without_stderr() if quiet else nullcontext():
        ray.init(include_dashboard=False, logging_level=level, log_to_driver=not quiet)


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
