"""The process that holds a node's Ray for its ranks. node_ray.py starts it, and explains it."""

import fcntl
import os
import signal
import sys
import threading
from pathlib import Path

import ray

from ingest.errors import SetupError
from ingest.graph.cluster import health
from ingest.graph.cluster.allowance import move_to_cores
from ingest.graph.cluster.node_ray import at_door, discard, is_unlocked, open_lock
from ingest.graph.cluster.start import start_local


def keep(folder: Path, cores: list[int]) -> None:
    # The rank that started this may be bound to a few cores, and Ray is for all the ranks.
    move_to_cores(cores)
    to_rank = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The rank reads one line, so whatever else is printed goes to the log.
    terminated = threading.Event()
    with open_lock(folder / "address") as address, open_lock(folder / "ranks") as ranks:
        fcntl.flock(address, fcntl.LOCK_EX)
        with to_rank:
            try:
                token = start_local(log_to_driver=False)
            except SetupError as error:
                print(" ".join(str(error).split()), file=to_rank)
                return
            signal.signal(signal.SIGTERM, lambda *_: terminated.set())
            address.truncate(0)
            print(ray.get_runtime_context().gcs_address, token, file=address, flush=True)
            print(file=to_rank)
        while True:
            terminated.wait(0.5)
            with at_door(folder):
                if terminated.is_set() or health.loss() or is_unlocked(ranks):
                    address.close()  # NFS keeps a folder in which a file is open.
                    ranks.close()
                    return discard(folder)


def main() -> None:
    keep(Path(sys.argv[1]), [int(core) for core in sys.argv[2:]])
    ray.shutdown()
