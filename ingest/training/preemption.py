"""Turns a SIGTERM to the driver into a last checkpoint.

The driver writes a file into the run's folder. `stop_request.py` is the trainers' side.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from ingest.training import checkpoints
from ingest.training.progress import announce
from ingest.training.run_dir import STOP_REQUEST, RunDir


class Terminated(BaseException):
    """A SIGTERM came while no step was running, so there is nothing to save."""


@contextmanager
def checkpoint_on_sigterm(
    run_dir: RunDir, is_training: Callable[[], bool]
) -> Iterator[Callable[[], None]]:
    """Delays the driver's SIGTERM until the trainers have stopped, and then passes it on.

    Yields a function to call before the trainers are restarted. It withdraws any stop request, and
    leaves the context if a SIGTERM has come.

    Raises:
        SystemExit: With status 143 if a SIGTERM came, once the process's own handler has run.
    """
    _clear_request(run_dir)
    was_signalled = False

    def before_restart() -> None:
        _clear_request(run_dir)
        if was_signalled:
            raise Terminated

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        nonlocal was_signalled
        if was_signalled:  # A scheduler may repeat the signal.
            return
        was_signalled = True
        if not is_training():
            raise Terminated
        request_stop(run_dir)

    if threading.current_thread() is not threading.main_thread():
        yield before_restart
        return
    previous = signal.signal(signal.SIGTERM, on_sigterm)
    try:
        with suppress(Terminated):
            yield before_restart
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
        _clear_request(run_dir)
    if was_signalled:
        saved = checkpoints.latest(run_dir)
        announce(f"Stopped by SIGTERM. The run resumes from step {saved.step if saved else 0}.")
        if callable(previous):
            previous(signal.SIGTERM, None)
        raise SystemExit(128 + signal.SIGTERM)


def request_stop(run_dir: RunDir) -> None:
    """Asks the trainers to save a checkpoint after their next step, and to end."""
    run_dir.with_retries(run_dir.write_json, STOP_REQUEST, {})


def _clear_request(run_dir: RunDir) -> None:
    with suppress(OSError):
        run_dir.filesystem.delete_file(run_dir.path(STOP_REQUEST))
