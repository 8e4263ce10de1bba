"""Turns a SIGTERM to the driver into a last checkpoint.

The driver writes a file into the run's folder. `stop_request.py` is the trainers' side.
"""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from ingest.training import checkpoints
from ingest.training.run_dir import STOP_REQUEST, RunDir

logger = logging.getLogger("ingest")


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
        run_dir.with_retries(run_dir.write_json, STOP_REQUEST, {})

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
        run_dir.filesystem.delete_file(run_dir.path(STOP_REQUEST))
