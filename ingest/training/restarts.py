"""Restarts the trainers from their last checkpoint: after a failure, or to take in new nodes."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ingest
from ingest.training.job import Job, PreemptedError, Trainers, is_bad_input
from ingest.training.progress import announce
from ingest.training.run_dir import STATUS, RunDir


class Attempts:
    """The starts of the trainers within one command. `status` follows the run's status.json."""

    def __init__(self, trainers: Trainers, run_dir: RunDir, status: dict[str, Any]) -> None:
        self._trainers, self._run_dir, self._status = trainers, run_dir, status
        self._earlier: set[float] = set()  # When the earlier attempts had their first batches.

    def is_training(self) -> bool:
        """Returns whether the current attempt has had its first batch."""
        return bool(self._first_batches() - self._earlier)

    def run(self, job: Job, before_restart: Callable[[], None]) -> None:
        """Trains to the end, and raises the first failure beyond `train.max_failures`."""
        failures, trainers = 0, self._trainers
        retried: tuple[type[Exception], ...] = (ingest.IngestError, *trainers.failures)
        while True:
            try:
                if not trainers.fit(job, self.is_training):
                    return
            except retried as error:
                failures += not isinstance(error, PreemptedError)
                if is_bad_input(error) or failures > job.config.train.max_failures:
                    raise
                reason = str(error).strip().splitlines()[-1]
                announce(f"The trainer failed, and restarts from its checkpoint: {reason}")
            self._earlier |= self._first_batches()
            before_restart()
            trainers.restart()

    def _first_batches(self) -> set[float]:
        """Returns the times of first batches in the file, and in `status`, which lags behind it."""
        statuses = [self._status]
        with suppress(OSError, ValueError):
            statuses.append(json.loads(self._run_dir.read(STATUS)))
        return {status["first_batch_at"] for status in statuses if "first_batch_at" in status}
