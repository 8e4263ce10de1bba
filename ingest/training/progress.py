"""Shows the trainers' progress in the driver."""

import json
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm.auto import tqdm

from ingest.training.run_dir import STATUS, RunDir

_LOGGED_EVERY_S = 30.0  # In a log file, every redraw is kept.


def announce(message: str) -> None:
    """Logs a warning on a line of its own, above the progress bar."""
    with tqdm.external_write_mode(sys.stderr):
        logging.getLogger("ingest").warning("%s", message)


@contextmanager
def follow_status(bar: tqdm, run_dir: RunDir, step: int) -> Iterator[dict[str, Any]]:
    """Polls the status.json that rank 0 writes, and shows it in `bar`, counting from `step`.

    Yields a dict that always holds the latest status.
    """
    status: dict[str, Any] = {"stage": "Starting the trainers", "step": step}
    bar.n = bar.last_print_n = bar.initial = step
    closed = threading.Event()
    if not sys.stderr.isatty() and not hasattr(bar, "container"):  # A notebook's widget has that.
        bar.mininterval = bar.maxinterval = _LOGGED_EVERY_S

    def show(new: dict[str, Any]) -> None:
        stage, first_batch_at = status["stage"], status.get("first_batch_at")
        status.update(new)
        is_first = status.get("first_batch_at") != first_batch_at  # Also after a restart.
        if "loss" in status:
            bar.set_postfix(loss=f"{status['loss']:.4f}", refresh=False)
        if is_first:  # The rate counts from here, without the start or the steps so far.
            bar.start_t = bar.last_print_t = time.time()
            bar.n = bar.last_print_n = bar.initial = status["step"]
        is_ticking = status["stage"] != "Training" and bar.mininterval < _LOGGED_EVERY_S
        bar.set_description(status["stage"], refresh=is_ticking or status["stage"] != stage)
        if status["step"] != bar.n:
            bar.update(status["step"] - bar.n)

    def poll() -> None:
        finished = False
        while not finished:
            finished = closed.wait(0.5)
            with suppress(OSError, ValueError):  # The bar is not worth failing a run for.
                show(json.loads(run_dir.read(STATUS)))

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield status
    finally:
        closed.set()
        thread.join()
        # Its closing rate would include the shutdown. The summary has the right one.
        bar.bar_format = "{l_bar}{bar}| {n_fmt}/{total_fmt}{postfix}"
