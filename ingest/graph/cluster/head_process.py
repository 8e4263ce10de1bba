"""The process that runs one Ray for the ranks of a node. shared_ray.py starts it."""

import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import ray
from filelock import FileLock

from ingest.errors import SetupError
from ingest.graph.cluster import health
from ingest.graph.cluster.shared_ray import join_lock
from ingest.graph.cluster.start import start_local
from ingest.node_limits import set_cpu_affinity


def main() -> None:
    """Runs Ray until all ranks have exited, Ray has died, or SIGTERM arrives.

    The command line has the run's folder, and then the cores that Ray may use.
    """
    folder = Path(sys.argv[1])
    # The rank that started this may be bound to a few cores, but Ray serves all the ranks.
    set_cpu_affinity([int(core) for core in sys.argv[2:]])
    to_rank = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The rank reads one line, so whatever else is printed goes to the log.
    terminated = threading.Event()
    head_lock = FileLock(folder / "head.lock")
    head_lock.acquire()
    with to_rank:
        try:
            auth_token = start_local(log_to_driver=False)
        except SetupError as error:
            head_lock.release()
            print(" ".join(str(error).split()), file=to_rank)
            return
        signal.signal(signal.SIGTERM, lambda *_: terminated.set())
        (folder / "address").write_text(f"{ray.get_runtime_context().gcs_address} {auth_token}")
        print(file=to_rank)
    ranks: list[psutil.Process] = []
    while head_lock.is_locked:
        terminated.wait(0.5)
        with join_lock(folder):
            ranks = _running_ranks(folder, ranks)
            if terminated.is_set() or health.failure() or not ranks:
                head_lock.release()  # First, since NFS cannot delete a file that is open.
                shutil.rmtree(folder, ignore_errors=True)
    ray.shutdown()


def _running_ranks(folder: Path, known: list[psutil.Process]) -> list[psutil.Process]:
    """Returns the ranks that still run, of those `known` and those that have left a file since."""
    ranks, running = list(known), []
    for file in folder.glob("rank-*"):
        file.unlink()
        with suppress(psutil.NoSuchProcess):
            ranks.append(psutil.Process(int(file.name.removeprefix("rank-"))))
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            if rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE:
                running.append(rank)
    return running
