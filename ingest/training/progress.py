"""Shows the trainers' progress in the driver."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm.auto import tqdm

from ingest.training.run_dir import STATUS, RunDir


@contextmanager
def follow_status(bar: tqdm, run_dir: RunDir, step: int) -> Iterator[dict[str, Any]]:
    """Polls the status.json that rank 0 writes, and shows it in `bar`, counting from `step`.

    Yields a dict that always holds the latest status.
    """
    status: dict[str, Any] = {"stage": "Starting the trainers", "step": step}
    bar.n = bar.last_print_n = bar.initial = step
    closed = threading.Event()

    def poll() -> None:
        finished = False
        while not finished:
            finished = closed.wait(0.5)
            with suppress(OSError, ValueError):  # The bar is not worth failing a run for.
                new = json.loads(run_dir.read(STATUS))
                if "first_batch_at" in new.keys() - status.keys():
                    bar.start_t = bar.last_print_t = time.time()  # The rate leaves out start-up.
                status.update(new)
                bar.set_description(status["stage"], refresh=status["stage"] != "Training")
                if status["step"] != bar.n:
                    bar.set_postfix(loss=f"{status['loss']:.4f}", refresh=False)
                    bar.update(status["step"] - bar.n)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield status
    finally:
        closed.set()
        thread.join()
