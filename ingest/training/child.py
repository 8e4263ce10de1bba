"""Calls functions in a child process, which ends with its parent.

`multiprocessing` would run the user's script again in the child, or fork a process that may have
threads and a CUDA context.
"""

import importlib
import logging
import logging.handlers
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tqdm.auto import tqdm

import ingest

_POLL_S = 0.2
_EXIT_S = 60.0  # How long an idle child may take to finish its writes and stop its Ray.
_MAIN = "import sys; sys.path[:] = {path!r}; import {module} as m; m.serve{arguments!r}"


class ChildError(RuntimeError):
    """An exception in the child that is not an `IngestError`. The message is its traceback."""


class Child:
    """A Python process with this one's `sys.path`, whose `ingest` log lines are logged here."""

    def __init__(self, environment: Mapping[str, str], preload: str) -> None:
        """Starts the process, which at once imports the module `preload`."""
        self._connection, theirs = Pipe()
        self._is_busy = True  # Until a call has returned, there is nothing to wait for.
        arguments = theirs.fileno(), os.getpid(), preload
        code = _MAIN.format(path=list(map(str, sys.path)), module=__name__, arguments=arguments)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", code],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=2,  # A command's standard output holds only its result.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C and a SIGTERM to the group reach only the parent.
            )

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Runs a function in the child, and waits for it to return.

        Raises:
            IngestError: The function raised it. A `LostWorkerError` if the child has died.
            ChildError: The function raised any other exception.
        """
        from ray import cloudpickle  # A config may hold functions that have no import path.

        message, self._is_busy = cloudpickle.dumps((function, arguments)), True
        try:
            self._connection.send_bytes(message)
            while isinstance(reply := self._receive(), logging.LogRecord):
                if (logger := logging.getLogger(reply.name)).isEnabledFor(reply.levelno):
                    with tqdm.external_write_mode(sys.stderr):
                        logger.handle(reply)
        except (EOFError, ConnectionError):
            raise ingest.LostWorkerError(
                f"The trainer's process ended with status {self._process.wait()}. If that is -9, "
                "it probably ran out of memory. Run the same command again to resume."
            ) from None
        self._is_busy = False
        if reply is not None:
            raise reply

    def close(self) -> None:
        """Lets the child exit, or kills it if a call was interrupted."""
        self._connection.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0 if self._is_busy else _EXIT_S)
        finally:
            self._process.kill()
            self._process.wait()

    def _receive(self) -> Any:
        # Processes that the child has forked may keep its end of the pipe open after its death.
        while not self._connection.poll(_POLL_S):
            if self._process.poll() is not None and not self._connection.poll():
                raise EOFError
        return self._connection.recv()


class _ToParent(logging.handlers.QueueHandler):
    """The child's end of the pipe, which its threads share for log records and replies."""

    def __init__(self, connection: Connection) -> None:
        logging.Handler.__init__(self)
        self._connection = connection

    def enqueue(self, record: Any) -> None:
        self.acquire()
        try:
            with suppress(OSError):  # The parent has stopped listening.
                self._connection.send(record)
        finally:
            self.release()


def serve(descriptor: int, parent: int, preload: str) -> None:
    """Answers the parent's calls until it closes the pipe. This is the child's main function."""
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    connection = Connection(descriptor)
    to_parent, logger = _ToParent(connection), logging.getLogger("ingest")
    logger.addHandler(to_parent)
    logger.propagate = False
    importlib.import_module(preload)
    with suppress(EOFError, ConnectionError):
        while True:
            to_parent.enqueue(_run(connection.recv_bytes()))


def _run(message: bytes) -> Exception | None:
    """Runs one call, and returns its error in a form that the parent can unpickle."""
    try:
        function, arguments = pickle.loads(message)
        function(*arguments)
    except Exception as error:
        return ingest.cause_of(error) or ChildError(traceback.format_exc())
    return None


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_S)
    os._exit(1)
