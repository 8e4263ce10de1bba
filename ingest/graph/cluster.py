"""Starts or joins Ray."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import psutil
import ray
import ray.data

from ingest.graph.internals.nodes import cluster_to_join

_quiet = False
_ranks_own = False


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


def connect_rank(world_size: int, decode_workers: int | None) -> int:
    """For one rank of a script. Returns how many ranks share the cluster that it is now in.

    With no cluster to join, each rank starts a Ray of its own on its share of the node. No rank
    then depends on another's staying alive.
    """
    global _ranks_own
    if not (ray.is_initialized() or cluster_to_join()):
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        share = max(1, cores // neighbours)
        connect(
            num_cpus=decode_workers or (share - 1 if share > 2 else share),  # One is the trainer's.
            object_store_memory=min(psutil.virtual_memory().available // (4 * neighbours), 8 << 30),
        )
        _ranks_own = True
    connect()
    return 1 if _ranks_own else world_size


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
