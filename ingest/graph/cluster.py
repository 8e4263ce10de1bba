"""Starts or joins Ray."""

import logging
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import psutil
import ray
import ray.data
import tenacity

from ingest.errors import SetupError
from ingest.graph.internals.nodes import cluster_to_join

_HEAD_S = 20.0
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
    options = {"logging_level": level, "log_to_driver": not _quiet} | options
    address = options.get("address") or cluster_to_join()
    try:
        _knock(address)
        with _without_stderr() if _quiet else nullcontext():
            ray.init(**{"include_dashboard": False} | options)
    except ConnectionError as error:
        raise SetupError(
            f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. Start it, or set "
            "RAY_ADDRESS to its head's host:6379. To use this machine alone, set RAY_ADDRESS=local."
        ) from None


def _knock(address: str | None) -> None:
    """Ray itself tries an address where nothing listens for many minutes."""
    if address is None or address in ("auto", "local") or address.startswith("ray://"):
        return
    host, _, port = address.rpartition(":")
    if "://" in host or not port.isdigit():
        raise ConnectionError("that is not host:port, and a dashboard's URL serves only `ray job`")
    patience = tenacity.Retrying(  # The head may be starting.
        wait=tenacity.wait_fixed(0.5), stop=tenacity.stop_after_delay(_HEAD_S), reraise=True
    )
    try:
        patience(socket.create_connection, (host.strip("[]"), int(port)), _HEAD_S).close()
    except (OSError, OverflowError) as error:
        raise ConnectionError(f"nothing answered for {_HEAD_S:g} s ({error})") from None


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
