"""Detects the death of Ray's GCS or of this node's raylet, and keeps this process alive after it.

By default Ray's C++ core then ends the process with `_exit(1)`, so that a trainer cannot save a
checkpoint. It does so a minute after the GCS has died, and at its first call to a dead raylet's
object store. None of that is documented by Ray. tests/graph/cluster checks it by killing both.
"""

import logging
import os
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress

import psutil
import ray
import tenacity

from ingest.errors import LostWorkerError
from ingest.graph.cluster import logs, ray_internals
from ingest.graph.cluster.cleanup_process import CleanupProcess

logger = logging.getLogger("ingest")
_RECONNECT_VARIABLE = "RAY_gcs_rpc_server_reconnect_timeout_s"
_RECONNECT_S = 60  # Ray's default. A cluster's GCS may be restarted within it.
_CONNECT_TIMEOUT_S = 20.0
_STUCK_S = 30.0
_RAYLET = "raylet on this node"


class _Monitor:
    """Monitors the raylet and the GCS of one Ray session, each from a thread."""

    def __init__(self, is_private: bool, cleanup: CleanupProcess) -> None:
        context = ray.get_runtime_context()
        (node,) = (node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        self.failure: str | None = None  # Says which of Ray's processes has died.
        self.listeners: list[weakref.WeakMethod[Callable[[LostWorkerError], None]]] = []
        self.lock = threading.Lock()
        self._logs = ray_internals.logs_folder()
        self._store_socket = node["ObjectStoreSocketName"]
        self._store_descriptors = _descriptors_connected_to(self._store_socket)
        self._stopped = threading.Event()
        reconnect_s = 0 if is_private else int(os.environ.get(_RECONNECT_VARIABLE, _RECONNECT_S))
        cleanup.explain_silent_exit(self._logs, self._describe(_RAYLET))
        _start_daemon(self._watch_raylet)
        _start_daemon(lambda: self._watch_gcs(context.gcs_address, reconnect_s))

    def stop(self) -> None:
        self._stopped.set()

    def _watch_raylet(self) -> None:
        """Blocks until the raylet closes its object store's socket, and then reports its death."""
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(None)
            connection.connect(self._store_socket)
            connection.recv(1)
        self._handle_death(_RAYLET)

    def _watch_gcs(self, address: str, reconnect_s: float) -> None:
        """Keeps a connection to the GCS, and reports its death if reconnecting fails.

        It retries for `reconnect_s`. If that is 0, as for a local GCS, a refused connection proves
        the death, and any other error is retried.
        """
        host, _, port = address.rpartition(":")
        retrying = tenacity.Retrying(
            wait=tenacity.wait_fixed(0.5),
            stop=tenacity.stop_after_delay(reconnect_s),
            retry=tenacity.retry_if_exception(lambda _: not self._stopped.is_set()),
            reraise=True,
        )
        while not self._stopped.wait(0.2):
            try:
                connection = retrying(
                    socket.create_connection, (host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S
                )
            except OSError as error:
                if reconnect_s or isinstance(error, ConnectionRefusedError):
                    return self._handle_death(f"GCS at {address}")
                continue
            # A dying process closes the connection. A lost machine does not, so the read also
            # times out, and the loop then connects again.
            with connection, suppress(OSError):
                while connection.recv(4096):
                    pass

    def _describe(self, process: str) -> str:
        return f"Ray's {process} has died. Its log is in {self._logs}."

    def _handle_death(self, process: str) -> None:
        """Protects this process from Ray's dead `process`, and passes the error to all listeners.

        It acts on the first death only, and not after a deliberate shutdown.
        """
        with self.lock:
            if self.failure or self._stopped.is_set() or not ray.is_initialized():
                return
            _redirect_to_sink(self._store_descriptors)
            ray_internals.skip_crash_report()
            self.failure = self._describe(process)
            logger.error("%s", self.failure)
            for reference in self.listeners:
                if listener := reference():
                    listener(_as_error(self.failure))
            logs.mute_ray_data_threads()
            ray_internals.fail_executors(_as_error(self.failure))
        self._exit_if_stuck()

    def _exit_if_stuck(self) -> None:
        """Exits, as Ray would have, if a thread stays in one call to Ray for `_STUCK_S`."""
        calls: set[object] = set()
        while not self._stopped.wait(_STUCK_S):
            previous, calls = calls, _calls_into_ray()
            if previous & calls:
                logger.error("%s This process waits for it, and so has to end.", self.failure)
                os._exit(1)


_monitor: _Monitor | None = None


def start_monitor(is_private: bool, cleanup: CleanupProcess) -> None:
    """Starts to monitor the Ray session that was just opened.

    `is_private` says that we started this Ray, so its GCS will never be restarted.
    """
    global _monitor
    _monitor = _Monitor(is_private, cleanup)


def stop_monitor() -> None:
    """Stops monitoring, so that a deliberate shutdown is not taken for a failure."""
    global _monitor
    if _monitor:
        _monitor.stop()
    _monitor = None


def failure() -> LostWorkerError | None:
    """Returns the error to raise if this process's Ray has died, and otherwise None."""
    return _as_error(_monitor.failure) if _monitor and _monitor.failure else None


def on_failure(method: Callable[[LostWorkerError], None]) -> None:
    """Registers a bound method to be called with the error when Ray dies, or now if it is dead.

    The method is held weakly. It may be called from any thread, and must not block.
    """
    if (current := _monitor) is None:
        return
    with current.lock:
        current.listeners = [weakref.WeakMethod(method), *filter(lambda m: m(), current.listeners)]
        if current.failure:
            method(_as_error(current.failure))


def against_core_exit() -> dict[str, str]:
    """Returns the environment that keeps this process's C++ core from exiting when Ray dies."""
    # The core exits if the GCS is away for so many seconds, or if it thinks that the raylet has
    # died. It is given our own pid as the raylet's, or it would judge by our parent process.
    return {_RECONNECT_VARIABLE: str(10**6), "RAY_RAYLET_PID": str(os.getpid())}


def _as_error(message: str) -> LostWorkerError:
    return LostWorkerError(f"{message} Save a checkpoint, and resume from the data state.")


def _descriptors_connected_to(path: str) -> list[int]:
    """Returns this process's file descriptors that are connected to the Unix socket at `path`."""
    found = []
    for connection in psutil.Process().net_connections("unix"):
        with (
            suppress(OSError),
            socket.fromfd(connection.fd, socket.AF_UNIX, socket.SOCK_STREAM) as copy,
        ):
            if copy.getpeername() == path:
                found.append(connection.fd)
    return found


def _redirect_to_sink(descriptors: list[int]) -> None:
    """Points the descriptors at a socket that discards whatever is written to it.

    They are the core's connections to the dead object store. The core writes to them when a block
    is freed, and would exit if that failed.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.setblocking(True)
        for descriptor in descriptors:
            os.dup2(theirs.fileno(), descriptor, inheritable=False)

    def drain() -> None:
        with ours:
            ours.setblocking(True)
            while ours.recv(1 << 16):
                pass

    _start_daemon(drain)


def _calls_into_ray() -> set[object]:
    """Returns the outermost stack frame in Ray's code of each non-daemon thread that has one."""
    frames, calls = sys._current_frames(), set[object]()
    for thread in threading.enumerate():
        if not thread.daemon and thread.ident in frames:
            stack = [frame for frame, _ in traceback.walk_stack(frames[thread.ident])]
            calls.update([f for f in stack if f.f_globals.get("__name__", "")[:4] == "ray."][-1:])
    return calls


def _start_daemon(function: Callable[[], None]) -> None:
    threading.Thread(target=function, name="ingest-ray-watch", daemon=True).start()
