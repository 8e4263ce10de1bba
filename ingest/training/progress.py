"""Shows the driver's progress bar: each stage of the start, then the trainers' steps."""

import threading
import time
from contextlib import suppress

from tqdm.auto import tqdm

from ingest.training.metrics import STATUS
from ingest.training.run_dir import RunDir


class ProgressBar:
    def __init__(self, steps: int, started_at: float) -> None:
        self.first_batch_s: float | None = None  # Counted from `started_at`.
        self._started_at = started_at
        self._bar = tqdm(total=steps, desc="Reading metadata", unit="step")
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def show(self, stage: str) -> None:
        self._bar.set_description(stage)

    def follow(self, run_dir: RunDir, step: int) -> None:
        """Starts polling the status.json that rank 0 writes, counting from `step`."""
        self._bar.n = self._bar.last_print_n = self._bar.initial = step
        self.show("Starting the trainers")
        self._thread = threading.Thread(target=self._poll, args=[run_dir], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()
        self._bar.close()

    def _poll(self, run_dir: RunDir) -> None:
        bar, stage, finished = self._bar, None, False
        while not finished:
            finished = self._closed.wait(0.5)
            with suppress(OSError, ValueError):  # The bar is not worth failing a run for.
                status = run_dir.read_json(STATUS)
                if self.first_batch_s is None and "first_batch_at" in status:
                    self.first_batch_s = status["first_batch_at"] - self._started_at
                    bar.start_t = bar.last_print_t = time.time()  # The rate leaves out start-up.
                if status.get("stage", stage) != stage:
                    self.show(stage := status["stage"])
                if status.get("step", bar.n) != bar.n:
                    bar.set_postfix(loss=f"{status['loss']:.4f}", refresh=False)
                    bar.update(status["step"] - bar.n)
                elif stage != "Training":
                    bar.refresh()
