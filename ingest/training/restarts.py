"""Restarts the trainers from their last checkpoint: after a failure, or to take in new nodes."""

from collections.abc import Callable
from typing import Any

import ingest
from ingest.training.job import Job, PreemptedError, Trainers, is_bad_input
from ingest.training.progress import announce


class Attempts:
    """The starts of the trainers within one command. `status` follows the run's status.json."""

    def __init__(self, trainers: Trainers, status: dict[str, Any]) -> None:
        self._trainers, self._status = trainers, status
        self._earlier: float | None = None  # When the attempt before this one had its first batch.

    def is_training(self) -> bool:
        """Returns whether the current attempt has had its first batch."""
        return self._status.get("first_batch_at") != self._earlier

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
            self._earlier = self._status.get("first_batch_at")
            before_restart()
            trainers.restart()
