"""What the driver hands to the trainers, and which of their failures a restart may fix."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import ingest


@dataclass(frozen=True)
class Job:
    """A run that the driver has opened and validated."""

    mixture: ingest.OpenMixture
    description: dict[str, Any]  # Of the training split.

    @property
    def config(self) -> ingest.Config:
        return self.mixture.config

    def on_trainers(self, workers: int) -> ingest.OpenMixture:
        """Returns the mixture for so many trainers, who share the work of `train.workers`.

        The global batch size stays the same, to the nearest multiple of `workers`.
        """
        loader, settings = self.config.loader, self.config.train
        if workers == settings.workers:
            return self.mixture
        share = settings.workers / workers
        changes = {
            "loader.batch_size": round(loader.batch_size * share),
            "train.validation_batches": math.ceil(settings.validation_batches * share),
        }
        return self.mixture.with_config(self.config.replace(changes))

    @property
    def validation(self) -> ingest.OpenMixture:
        """The mixture to read the validation split from, the same whatever `loader.seed` is."""
        loader = self.config.loader
        # A few batches repay no worker, unless only a worker has the environment or the GPU.
        needs_worker = bool(loader.runtime_env) or loader.decode_device == "cuda"
        changes = {
            "loader.passes": 1,
            "loader.shuffle": True,
            "loader.strict_batch_order": True,
            "loader.decode_workers": int(needs_worker and loader.decode_workers != 0),
            "loader.seed": self.config.mixture.validation_seed,
            "loader.block_size": loader.batch_size,
        }
        return self.mixture.with_config(self.config.replace(changes))


class Trainers(Protocol):
    """Where the loop runs. Making one begins its slow start in the background."""

    @property
    def failures(self) -> tuple[type[Exception], ...]:
        """What `fit` raises if the user's code, or anything else that is not ingest's, fails."""

    def prepare(self, description: dict[str, Any]) -> None:
        """Waits for the start, and raises if the model or the hardware does not fit the run."""

    def fit(self, job: Job, is_training: Callable[[], bool]) -> bool:
        """Runs the loop from the newest checkpoint. Returns True if it paused for more trainers."""

    def restart(self) -> None:
        """Gets ready for another `fit`."""

    def close(self) -> None:
        """Releases what the start took."""


class PreemptedError(ingest.LostWorkerError):
    """A trainer's node was taken away after a notice, which does not count as a failure."""


def is_bad_input(error: BaseException | None) -> bool:
    """Returns whether an error is due to the config or a dataset, which no restart would fix."""
    may_pass = isinstance(error, ingest.StorageError | ingest.LostWorkerError)
    return isinstance(error, ingest.IngestError) and not may_pass
