"""What the driver hands to the trainers, and which of their failures a restart may fix."""

from dataclasses import dataclass
from typing import Any

import ingest


@dataclass(frozen=True)
class Job:
    """A run that the driver has opened and validated."""

    mixture: ingest.OpenMixture
    description: dict[str, Any]  # Of the training split.

    @property
    def config(self) -> ingest.Config:
        return self.mixture.config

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


def is_bad_input(error: BaseException | None) -> bool:
    """Returns whether an error is due to the config or a dataset, which no restart would fix."""
    may_pass = isinstance(error, ingest.StorageError | ingest.LostWorkerError)
    return isinstance(error, ingest.IngestError) and not may_pass
