"""A Ray Train trainer to run or to copy. It uses only the public names of `ingest`."""

import time
from typing import Any

import ingest

__all__ = ["refusal", "run", "samples_in_run"]


def run(config: "ingest.Config", *, started_at: float | None = None) -> dict[str, Any]:
    """Trains to `train.steps`, from the newest checkpoint in `train.run_dir` if there is one.

    Args:
        config: The data, and in `train` the model and the trainers.
        started_at: The `time.time()` from which the first batch is timed. By default, now.

    Returns:
        The summary that `ingest train --json` prints.

    Raises:
        IngestError: The config, a dataset or the cluster is not fit for the run.
        SystemExit: A SIGTERM came. The last step's checkpoint has been saved.
    """
    started_at = started_at or time.time()
    # Imported late, so that --help and a malformed config need no torch or Ray.
    from ingest.training import launch

    return launch.run(config, started_at)


def refusal(config: "ingest.Config") -> str | None:
    """Why `train.model` cannot be trained on the config's samples, or None if nothing says so."""
    from ingest.training.model import require_fit

    try:
        require_fit(config.train, ingest.describe(config))
    except ingest.IngestError as error:
        return str(error)
    return None


def samples_in_run(config: "ingest.Config") -> int:
    """How many samples all trainers take in `train.steps`."""
    return config.train.steps * config.train.workers * config.loader.batch_size
