"""Starts or joins Ray."""

import logging
import os
import secrets
import shutil
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
import tenacity

from ingest.errors import SetupError
from ingest.graph.cluster import allowance, health, node_ray, ray_internals
from ingest.graph.cluster.session import open_session

logger = logging.getLogger("ingest")
_HEAD_S = 20.0
_ADDRESS_FILE = "ray/ray_current_cluster"  # Where `ray start` leaves it, below RAY_TMPDIR.
_STORE_SHARE = 0.3  # Of the memory, for Ray's object store. It is Ray's own default.
_SMALL_SHARED_MEMORY = 1 << 30
# The job of the Ray that we started for this machine alone, where its limits are ours to keep.
_own_job: str | None = None
_connecting = threading.RLock()


def connect(**options: Any) -> None:
    """Joins the cluster of `RAY_ADDRESS`, `ray start` or the current job, or starts a local one.

    It does nothing if Ray is running already. Streams and jobs call it themselves. A local cluster
    listens on loopback alone, and has a token of its own. No signal handler is changed.

    Args:
        **options: Arguments for `ray.init`.

    Raises:
        SetupError: The cluster does not answer, or this machine cannot hold one.
    """
    with _connecting, _leaving_a_dead_ray():
        if not ray.is_initialized():
            _start_or_join(options)


def _start_or_join(options: dict[str, Any]) -> None:
    address = options.get("address") or cluster_to_join()
    if address in (None, "local"):
        start_local(**options)
        if "num_cpus" not in options:
            _note_own_ray()
        return
    try:
        _check_reachable(address)
        open_session(options)
    except ConnectionError as error:
        raise SetupError(
            f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. Start it, or set "
            "RAY_ADDRESS to its head's host:6379. To use this machine alone, set RAY_ADDRESS=local."
        ) from None


def connect_rank(world_size: int) -> None:
    """For one rank of a script. With no cluster to join, the ranks of a node share a Ray."""
    has_neighbours = allowance.ranks_on_node(os.environ, world_size) > 1
    after_loss = health.loss() is not None
    with _connecting, _leaving_a_dead_ray():
        if has_neighbours and not (ray.is_initialized() or cluster_to_join()):
            address, token = node_ray.join(after_loss)
            open_session({"address": address}, token)
            _note_own_ray()
        connect()


def is_own_ray() -> bool:
    """Whether we started the Ray that this process is in, on this machine and at its defaults."""
    return _own_job == _job()


def cluster_to_join() -> str | None:
    """Returns the address in `RAY_ADDRESS`, or that of this user's `ray start`, or else None."""
    address = os.environ.get("RAY_ADDRESS") or _left_by_ray_start()
    return None if address == "local" else address


def _left_by_ray_start() -> str | None:
    """Ray lets all users write to its temporary folder, so the file there may be anyone's."""
    temporary = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    file = Path(temporary, _ADDRESS_FILE)
    with suppress(OSError):
        status = file.lstat()
        if status.st_uid == os.geteuid() and not status.st_mode & 0o002:
            return file.read_text().strip() or None
    return None


def start_local(**options: Any) -> str:
    """Starts a Ray for this machine alone, and returns its token."""
    if "SLURM_JOB_ID" in os.environ:  # Ray would count all the cores of a node that jobs share.
        cores = len(allowance.cores_of(psutil.Process()))
        granted = os.environ.get("SLURM_CPUS_ON_NODE", "")  # SLURM may bind no process to cores.
        options.setdefault("num_cpus", min(cores, int(granted)) if granted.isdigit() else cores)
    if memory := allowance.slurm_bytes(os.environ):
        options.setdefault("object_store_memory", int(memory * _STORE_SHARE))
    if os.path.isdir("/dev/shm"):
        shared = shutil.disk_usage("/dev/shm").free
        if shared < _SMALL_SHARED_MEMORY:
            logger.warning(
                "Warning: /dev/shm has only %d MB, so Ray passes blocks through the disk, which is "
                "slow. Give the container more, as with `docker run --shm-size=8g`.",
                shared >> 20,
            )
        elif memory and options["object_store_memory"] == int(memory * _STORE_SHARE):
            options["object_store_memory"] = min(options["object_store_memory"], int(0.9 * shared))
    token = secrets.token_hex(32)
    try:
        open_session(options | {"address": "local"}, token)
    except (OSError, ValueError) as error:
        raise SetupError(
            f"Cannot start Ray on this machine: {str(error).rstrip('.')}. It needs about 2 GB of "
            "memory, and a temporary folder with a short path, which RAY_TMPDIR sets."
        ) from None
    return token


@contextmanager
def _leaving_a_dead_ray() -> Iterator[None]:
    """Disconnects from a Ray that has died. Its threads cannot start another in the meantime."""
    if not health.loss():
        yield
        return
    with ray_internals.without_auto_init():
        ray.shutdown()
        yield


def _note_own_ray() -> None:
    global _own_job
    _own_job = _job()


def _job() -> str:
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


def _check_reachable(address: str) -> None:
    """Ray itself tries an address where nothing listens for many minutes."""
    if address == "auto" or address.startswith("ray://"):
        return
    host, _, port = address.rpartition(":")
    if "://" in host or not port.isdigit():
        raise ConnectionError("that is not host:port, and a dashboard's URL serves only `ray job`")
    retrying = tenacity.Retrying(  # The head may be starting.
        wait=tenacity.wait_fixed(0.5), stop=tenacity.stop_after_delay(_HEAD_S), reraise=True
    )
    try:
        retrying(socket.create_connection, (host.strip("[]"), int(port)), _HEAD_S).close()
    except (OSError, OverflowError) as error:
        raise ConnectionError(f"nothing answered for {_HEAD_S:g} s ({error})") from None
