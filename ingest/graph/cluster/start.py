"""Joins a Ray cluster, or starts a private Ray on this machine."""

import logging
import os
import secrets
import shutil
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import ray
import tenacity

from ingest import node_limits
from ingest.errors import SetupError
from ingest.graph.cluster import health, interpreter_exit, ray_internals, shared_ray
from ingest.graph.cluster.address import cluster_to_join
from ingest.graph.cluster.session import open_session, wait_for_opening

logger = logging.getLogger("ingest")
_HEAD_TIMEOUT_S = 20.0
_STORE_FRACTION = 0.3  # Of the memory, for Ray's object store. It is Ray's own default.
_SMALL_SHARED_MEMORY = 1 << 30
_managed_job: str | None = None  # The Ray job for which `is_managed_ray` is true.
_connecting = threading.RLock()


def connect(**options: Any) -> None:
    """Joins the cluster of `RAY_ADDRESS`, `ray start` or the current job, or starts a local one.

    It does nothing if Ray is running already. Loaders and jobs call it themselves. A local cluster
    listens on loopback only, and has an auth token of its own. No signal handler is changed.
    Ray's log lines stay off the terminal, unless `options` has `logging_level` or `logging_config`.

    Args:
        **options: Arguments for `ray.init`.

    Raises:
        SetupError: The cluster does not answer, or this machine cannot hold one.
    """
    with _alone():
        if not ray.is_initialized():
            _start_or_join(options)


def _start_or_join(options: dict[str, Any]) -> None:
    """Joins the cluster that `options` or the environment names, or else starts a local Ray."""
    address = options.get("address") or cluster_to_join()
    if address in (None, "local"):
        start_local(**options)
        return
    try:
        _require_reachable(address)
        open_session(options)
    except ConnectionError as error:
        raise SetupError(
            f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. Start it, or set "
            "RAY_ADDRESS to its head's host:6379. To use this machine alone, set RAY_ADDRESS=local."
        ) from None


def connect_rank(world_size: int) -> None:
    """Connects one rank of a script. If there is no cluster to join, a node's ranks share a Ray."""
    shares_node = node_limits.ranks_on_node(os.environ, world_size) > 1
    after_failure = health.failure() is not None
    with _alone():
        if shares_node and not (ray.is_initialized() or cluster_to_join()):
            with interpreter_exit.delayed():  # The other ranks may be waiting for this start.
                address, auth_token = shared_ray.join(after_failure)
            open_session({"address": address}, auth_token, _mark_as_managed)
        connect()


def is_managed_ray() -> bool:
    """Returns whether this process is in a local Ray that we started, with no `num_cpus` given.

    Pools are then sized by the rank's limits on this machine, which Ray knows nothing of.
    """
    return _managed_job == _current_job()


def start_local(**options: Any) -> str:
    """Starts a private Ray on this machine, within any SLURM limits, and returns its auth token.

    `options` are arguments for `ray.init`.
    """
    on_open = (lambda: None) if "num_cpus" in options else _mark_as_managed
    if "SLURM_JOB_ID" in os.environ:  # Ray would count all the cores of a node that jobs share.
        cores = len(node_limits.cpu_affinity(psutil.Process()))
        granted = os.environ.get("SLURM_CPUS_ON_NODE", "")  # SLURM may bind no process to cores.
        options.setdefault("num_cpus", min(cores, int(granted)) if granted.isdigit() else cores)
    if memory := node_limits.slurm_bytes(os.environ):
        options.setdefault("object_store_memory", int(memory * _STORE_FRACTION))
    if os.path.isdir("/dev/shm"):
        shared = shutil.disk_usage("/dev/shm").free
        if shared < _SMALL_SHARED_MEMORY:
            logger.warning(
                "Warning: /dev/shm has only %d MB, so Ray passes blocks through the disk, which is "
                "slow. Give the container more, as with `docker run --shm-size=8g`.",
                shared >> 20,
            )
        elif memory and options["object_store_memory"] == int(memory * _STORE_FRACTION):
            options["object_store_memory"] = min(options["object_store_memory"], int(0.9 * shared))
    auth_token = secrets.token_hex(32)
    try:
        open_session(options | {"address": "local"}, auth_token, on_open)
    except (OSError, ValueError) as error:
        raise SetupError(
            f"Cannot start Ray on this machine: {str(error).rstrip('.')}. It needs about 2 GB of "
            "memory, and a temporary folder with a short path, which RAY_TMPDIR sets."
        ) from None
    return auth_token


@contextmanager
def _alone() -> Iterator[None]:
    """Waits for any other start to end, and then disconnects if Ray has died.

    Within the context, no other thread can connect, or auto-start a Ray in place of a dead one.
    """
    with _connecting, ExitStack() as stack:
        wait_for_opening()
        if health.failure():
            stack.enter_context(ray_internals.without_auto_init())
            with interpreter_exit.delayed():
                ray.shutdown()
        yield


def _mark_as_managed() -> None:
    """Makes `is_managed_ray` true for as long as this connection to Ray lasts."""
    global _managed_job
    _managed_job = _current_job()


def _current_job() -> str:
    """Returns an id of this process's Ray job that differs between clusters too."""
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


def _require_reachable(address: str) -> None:
    """Raises `ConnectionError` if nothing listens at `address`. Ray would retry for minutes."""
    if address == "auto" or address.startswith("ray://"):
        return
    host, _, port = address.rpartition(":")
    if "://" in host or not port.isdigit():
        raise ConnectionError("that is not host:port, and a dashboard's URL serves only `ray job`")
    retrying = tenacity.Retrying(  # The head may be starting.
        wait=tenacity.wait_fixed(0.5),
        stop=tenacity.stop_after_delay(_HEAD_TIMEOUT_S),
        before_sleep=lambda _: interpreter_exit.raise_if_begun(),
        reraise=True,
    )
    try:
        retrying(socket.create_connection, (host.strip("[]"), int(port)), _HEAD_TIMEOUT_S).close()
    except (OSError, OverflowError) as error:
        raise ConnectionError(f"nothing answered for {_HEAD_TIMEOUT_S:g} s ({error})") from None
