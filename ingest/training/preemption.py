"""Turns a SIGTERM to the driver into a last checkpoint.

The driver writes a file into the run's folder. Rank 0 watches for it, and tells the other ranks, so
that all leave the loop after the same step.
"""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from ingest.training import checkpoints
from ingest.training.run_dir import RunDir

logger = logging.getLogger("ingest")
_REQUEST = "stop-requested"
_POLL_S = 0.5


class Terminated(BaseException):
    """A SIGTERM came before the first step, so there is nothing to save."""


@contextmanager
def checkpoint_on_sigterm(run_dir: RunDir, is_training: Callable[[], bool]) -> Iterator[None]:
    """Delays the driver's SIGTERM until the trainers have stopped, and then passes it on.

    Raises:
        SystemExit: With status 143 if a SIGTERM came, once the process's own handler has run.
    """
    _clear_request(run_dir)
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    was_signalled = False

    def request_stop(number: int, frame: FrameType | None) -> None:
        nonlocal was_signalled
        if was_signalled:  # A scheduler may repeat the signal.
            return
        was_signalled = True
        if not is_training():
            raise Terminated
        run_dir.with_retries(run_dir.write_json, _REQUEST, {})

    previous = signal.signal(signal.SIGTERM, request_stop)
    try:
        with suppress(Terminated):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
        _clear_request(run_dir)
    if was_signalled:
        saved = checkpoints.latest(run_dir)
        logger.warning(
            "Stopped by SIGTERM. The run resumes from step %d.", saved.step if saved else 0
        )
        if callable(previous):
            previous(signal.SIGTERM, None)
        raise SystemExit(128 + signal.SIGTERM)


def _clear_request(run_dir: RunDir) -> None:
    with suppress(OSError):
        run_dir.filesystem.delete_file(run_dir.path(_REQUEST))


class StopRequest:
    """A trainer's view of the driver's stop request, which all ranks see at the same step."""

    def __init__(self, run_dir: RunDir, group: Any) -> None:
        self._group, self._flag = group, torch.zeros(1)
        self._exchange: dist.Work | None = None
        self._is_seen, self._is_closed = threading.Event(), threading.Event()
        if dist.get_rank() == 0:
            threading.Thread(target=self._watch, args=[run_dir], daemon=True).start()

    def is_requested(self) -> bool:
        """Returns whether to stop. All ranks must call it once in each step.

        It reads the previous step's broadcast, so that no rank waits.
        """
        if self._exchange is not None:
            self._exchange.wait()
            if self._flag.item():
                return True
        self._flag.fill_(self._is_seen.is_set())
        self._exchange = dist.broadcast(self._flag, 0, self._group, async_op=True)
        return False

    def close(self) -> None:
        self._is_closed.set()

    def _watch(self, run_dir: RunDir) -> None:
        while not (self._is_closed.wait(_POLL_S) or self._is_seen.is_set()):
            with suppress(OSError):  # The checkpoints report a storage that fails.
                if run_dir.exists(_REQUEST):
                    self._is_seen.set()
