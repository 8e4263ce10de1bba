"""Notices the death of Ray's GCS or of this node's raylet, and keeps this process alive after it.

Left alone, Ray's core ends the process with `_exit(1)`, so a trainer could save no checkpoint. It
does so a minute after the GCS has gone, and at its first call to a dead raylet's object store.
"""

import logging
import os
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
import ray
import tenacity

from ingest.errors import LostWorkerError
from ingest.graph.cluster import logs, ray_internals
from ingest.graph.cluster.reaper import Reaper

logger = logging.getLogger("ingest")
_RECONNECT = "RAY_gcs_rpc_server_reconnect_timeout_s"
_RECONNECT_S = 60  # Ray's default. A cluster's GCS may be restarted within it.
_DIAL_S = 20.0
_STUCK_S = 30.0
_RAYLET = "raylet on this node"


class _Watch:
    """The watch over one session."""

    def __init__(self, is_private: bool, reaper: Reaper) -> None:
        context = ray.get_runtime_context()
        (node,) = (node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        self.loss: str | None = None
        self.listeners: list[weakref.WeakMethod[Callable[[LostWorkerError], None]]] = []
        self.lock = threading.Lock()
        self._logs = ray_internals.logs_folder()
        self._store = node["ObjectStoreSocketName"]
        self._store_descriptors = _descriptors_connected_to(self._store)
        self._stopped = threading.Event()
        patience_s = 0 if is_private else int(os.environ.get(_RECONNECT, _RECONNECT_S))
        reaper.report_lost_store(self._logs, self._describe(_RAYLET))
        _in_background(self._watch_raylet)
        _in_background(lambda: self._watch_gcs(context.gcs_address, patience_s))

    def stop(self) -> None:
        self._stopped.set()

    def _watch_raylet(self) -> None:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(None)
            connection.connect(self._store)
            connection.recv(1)
        self._declare(_RAYLET)

    def _watch_gcs(self, address: str, patience_s: float) -> None:
        host, _, port = address.rpartition(":")
        dial = tenacity.Retrying(
            wait=tenacity.wait_fixed(0.5),
            stop=tenacity.stop_after_delay(patience_s),
            retry=tenacity.retry_if_exception(lambda _: not self._stopped.is_set()),
            reraise=True,
        )
        while not self._stopped.wait(0.2):
            try:
                connection = dial(socket.create_connection, (host.strip("[]"), int(port)), _DIAL_S)
            except OSError as error:
                if patience_s or isinstance(error, ConnectionRefusedError):
                    return self._declare(f"GCS at {address}")
                continue
            # A process that dies closes it. A lost machine does not, so it is also dialled anew.
            with connection, suppress(OSError):
                while connection.recv(4096):
                    pass

    def _describe(self, process: str) -> str:
        return f"Ray's {process} has died. Its log is in {self._logs}."

    def _declare(self, process: str) -> None:
        with self.lock:
            if self.loss or self._stopped.is_set() or not ray.is_initialized():
                return
            _divert(self._store_descriptors)
            ray_internals.skip_crash_report()
            self.loss = self._describe(process)
            logger.error("%s", self.loss)
            for reference in self.listeners:
                if listener := reference():
                    listener(_as_error(self.loss))
            logs.mute_ray_datas_threads()
            ray_internals.fail_executors(_as_error(self.loss))
        self._exit_if_stuck()

    def _exit_if_stuck(self) -> None:
        """Ends the process, as Ray would have, if it waits in a call that can never return."""
        before: set[object] = set()
        while not self._stopped.wait(_STUCK_S):
            if before & (before := _calls_into_ray()):
                logger.error("%s This process waits for it, and so has to end.", self.loss)
                os._exit(1)


_watch: _Watch | None = None


def watch(is_private: bool, reaper: Reaper) -> None:
    """Starts to watch the session that has just been opened. A private GCS never restarts."""
    global _watch
    _watch = _Watch(is_private, reaper)


def stop_watching() -> None:
    global _watch
    if _watch:
        _watch.stop()
    _watch = None


def loss() -> LostWorkerError | None:
    """Returns the error to raise if this process's Ray has died."""
    return _as_error(_watch.loss) if _watch and _watch.loss else None


def on_loss(method: Callable[[LostWorkerError], None]) -> None:
    """Calls a bound method, from any thread, if Ray dies or is dead. It must not block."""
    if (current := _watch) is None:
        return
    with current.lock:
        current.listeners = [weakref.WeakMethod(method), *filter(lambda m: m(), current.listeners)]
        if current.loss:
            method(_as_error(current.loss))


@contextmanager
def surviving_core() -> Iterator[None]:
    """Configures the core that `ray.init` creates meanwhile to leave exiting to us."""
    # Without a raylet's id, the core takes a process whose parent is init for an orphaned worker.
    variables = {_RECONNECT: str(10**6), "RAY_RAYLET_PID": str(os.getpid())}
    for name, value in variables.items():
        os.putenv(name, value)  # Past os.environ, which Ray copies for the processes it starts.
    try:
        yield
    finally:
        for name in variables:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)


def _as_error(loss: str) -> LostWorkerError:
    return LostWorkerError(f"{loss} Save a checkpoint, and resume from the data state.")


def _descriptors_connected_to(path: str) -> list[int]:
    found = []
    for connection in psutil.Process().net_connections("unix"):
        with (
            suppress(OSError),
            socket.fromfd(connection.fd, socket.AF_UNIX, socket.SOCK_STREAM) as copy,
        ):
            if copy.getpeername() == path:
                found.append(connection.fd)
    return found


def _divert(descriptors: list[int]) -> None:
    """Connects the core to a sink in place of the object store, so that freeing a block works."""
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

    _in_background(drain)


def _calls_into_ray() -> set[object]:
    """Returns the outermost frame in Ray's code of each thread that keeps the process alive."""
    frames, calls = sys._current_frames(), set[object]()
    for thread in threading.enumerate():
        if not thread.daemon and thread.ident in frames:
            stack = [frame for frame, _ in traceback.walk_stack(frames[thread.ident])]
            calls.update([f for f in stack if f.f_globals.get("__name__", "")[:4] == "ray."][-1:])
    return calls


def _in_background(function: Callable[[], None]) -> None:
    threading.Thread(target=function, name="ingest-ray-watch", daemon=True).start()
