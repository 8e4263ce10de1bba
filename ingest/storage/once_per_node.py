"""Lets one rank of a node do a slow read, such as opening the datasets, for all of its ranks.

The first rank to ask binds a Unix socket, does the work, and sends the pickled result to the others
as they connect. The socket's name is in Linux's abstract namespace, so the kernel frees it when
that rank dies, and the result, which may hold credentials, is never in a file.

A result must not be stale. So it goes only to ranks that were running when the work began, that ask
from the same lines of code for the same n-th time, and that do so before the first rank's call has
returned. No barrier can then lie between the two calls. A rank that does not get the result, for
whatever reason, does the work itself.
"""

import hashlib
import math
import os
import pickle
import socket
import struct
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import cloudpickle
import psutil

from ingest.node_limits import stated_ranks_on_node

T = TypeVar("T")
# These variables are the same for all ranks of one run, and distinguish it from other runs.
_RUN_IDS = "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID"
_LINGER_S = 3.0
_HEARTBEAT_S, _SILENCE_S = 0.5, 30.0  # A rank that is suspended or gone falls silent.
_WORKING, _RESULT = b".", b"="
_CREDENTIALS = struct.Struct("iII")  # Linux's struct ucred: pid, uid and gid.
_asked: Counter[str] = Counter()
_last_takers = math.inf  # How many took this rank's last result. It lingers for no more than that.


def run_identity() -> object:
    """Returns a value that the ranks of one run on this node have in common."""
    run = [os.environ.get(name, "") for name in _RUN_IDS]
    return run if any(run) else os.getppid()


def once_per_node(
    work: Callable[[], T], key: Callable[[], object], timeout_s: float, lingers: bool
) -> T:
    """Returns the result of `work`, from another rank of this node if one has it.

    Args:
        work: A function without side effects. Its errors are not shared.
        key: Returns all that the result depends on. It is compared by its `repr`.
        timeout_s: How long to wait for a rank that is still at work.
        lingers: Whether a rank that has done the work waits a few seconds for the others to ask.
    """
    ranks = stated_ranks_on_node(os.environ) or (math.inf if "MASTER_PORT" in os.environ else 1)
    if ranks == 1 or sys.platform != "linux":
        return work()
    name = _socket_name(key())
    try:
        offer = _Offer(name)
    except OSError:  # Another rank has the name.
        with suppress(Exception):  # Unpickling may raise anything.
            received: T = _receive(name, timeout_s)
            return received
    else:
        return offer.run(work, ranks - 1 if lingers else 0)
    return work()


def _socket_name(key: object) -> str:
    """Returns a name that only the corresponding call in another rank of this run has too."""
    stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    call = os.geteuid(), sys.executable, run_identity(), stack, key
    digest = hashlib.sha256(ascii(call).encode()).hexdigest()
    _asked[digest] += 1
    return f"\0ingest-{digest}-{_asked[digest]}"


class _Offer:
    """A result that this rank makes, and that threads send to the ranks that ask meanwhile."""

    def __init__(self, name: str) -> None:
        self._listener = socket.create_server(name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        self._listener.settimeout(None)
        self._pickled: bytes | None = None
        self._is_done, self._arrival, self._takers = threading.Event(), threading.Condition(), 0

    def run(self, work: Callable[[], T], others: float) -> T:
        """Does the work, and lingers for so many `others`. They get nothing if it fails."""
        global _last_takers
        server = threading.Thread(target=self._serve, name="ingest-share", daemon=True)
        with self._listener:
            server.start()
            try:
                result = work()
                with suppress(Exception):
                    self._pickled = cloudpickle.dumps(result)
                self._is_done.set()
                if others and self._pickled:
                    expected = min(others, _last_takers)
                    with self._arrival:
                        self._arrival.wait_for(lambda: self._takers >= expected, _LINGER_S)
                    _last_takers = self._takers
                return result
            finally:
                self._is_done.set()
                with suppress(OSError):  # This ends `accept`, though a forked child has the socket.
                    self._listener.shutdown(socket.SHUT_RDWR)
                server.join(_HEARTBEAT_S)

    def _serve(self) -> None:
        with suppress(OSError, RuntimeError, psutil.Error):
            # A thread's start is on the same clock as a process's, unlike `time.time()`.
            began = psutil.Process(threading.get_native_id()).create_time()
            while True:
                connection, _ = self._listener.accept()
                if _peer_start(connection) > began:
                    connection.close()
                    continue
                # This is no daemon, so that a rank that exits now still finishes sending.
                threading.Thread(target=self._send, args=[connection], daemon=False).start()
                with self._arrival:
                    self._takers += 1
                    self._arrival.notify()

    def _send(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.settimeout(_SILENCE_S)
            while not self._is_done.wait(_HEARTBEAT_S) and threading.main_thread().is_alive():
                connection.sendall(_WORKING)
            if self._pickled:
                connection.sendall(_RESULT)
                connection.sendall(self._pickled)
            connection.shutdown(socket.SHUT_RDWR)


def _receive(name: str, timeout_s: float) -> T:  # type: ignore[type-var]
    """Returns what is offered under `name`, once it is ready. Raises if it cannot be had."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_SILENCE_S)
        if connection.connect_ex(name):  # The other rank may be between `bind` and `listen`.
            time.sleep(_HEARTBEAT_S)
            connection.connect(name)
        if math.isinf(_peer_start(connection)):
            raise PermissionError
        deadline = time.monotonic() + timeout_s
        with connection.makefile("rb") as stream:
            while (signal := stream.read(1)) != _RESULT:
                if signal != _WORKING or time.monotonic() > deadline:
                    raise ConnectionError
            result: T = pickle.load(stream)
            return result


def _peer_start(connection: socket.socket) -> float:
    """Returns when the other end's process started, or infinity if it cannot be trusted.

    Any user can reach an abstract socket, and so can a container that shares the host's network.
    The kernel gives a process of another container the pid 0.
    """
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    if pid and user == os.geteuid():
        with suppress(psutil.Error):
            return float(psutil.Process(pid).create_time())
    return math.inf
