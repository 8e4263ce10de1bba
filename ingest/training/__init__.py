"""The built-in trainer: a config comes in, and checkpoints and metrics go out.

It uses only the public names of `ingest`, so it can be copied as the start of another trainer.

- `launch.py` runs in the driver, with `progress.py`, and hands a `job.py` to the trainers.
  Before that, `statistics.py` computes the statistics that do not exist yet.
- `ray_train.py` starts them under Ray Train, with `resources.py`. `local.py` starts a single one
  without Ray Train, in a `child.py` process.
- `loop.py` runs in each trainer, with `model.py` and `validation.py`. `policy.py` is the default
  model.
- `saver.py`, `metrics.py` and `summary.py` write the run's files, through `run_dir.py` and
  `uploads.py`. `checkpoints.py` finds one to resume from, and `advice.py` explains the waits.
- `preemption.py` and `stop_request.py` turn a SIGTERM into a last checkpoint.
"""

import time
from typing import Any

import ingest

__all__ = ["refusal", "run", "samples_in_run"]


def run(config: "ingest.ConfigLike", *, started_at: float | None = None) -> dict[str, Any]:
    """Trains to `train.steps`, from the newest checkpoint in `train.run_dir` if there is one.

    It first computes any statistics that `normalize` needs and that do not exist yet.

    Args:
        config: The data, and in `train` the model and the trainers.
        started_at: The `time.time()` from which the first batch is timed. By default, now.

    Returns:
        The summary that `ingest train --json` prints.

    Raises:
        IngestError: The config, a dataset or the cluster cannot be used for the run.
        SystemExit: The process got a SIGTERM. The last step's checkpoint has been saved.
    """
    started_at = started_at or time.time()
    config = ingest.as_config(config)
    # Imported late, so that --help and a malformed config need no torch or Ray.
    from tqdm.auto import tqdm

    from ingest.training import launch

    with tqdm(total=config.train.steps, desc="Reading metadata", unit="step") as bar:
        return launch.run(config, bar, started_at)


def refusal(config: "ingest.ConfigLike") -> str | None:
    """Checks that `train.model` can be trained on the config's samples, without starting a run.

    Args:
        config: The data and the model.

    Returns:
        The message of the error that `run` would raise, or None.
    """
    config = ingest.as_config(config)
    from ingest.training.model import validate_model

    try:
        validate_model(config.train, ingest.describe(config))
    except ingest.IngestError as error:
        return str(error)
    return None


def samples_in_run(config: "ingest.ConfigLike") -> int:
    """Counts the samples of a whole run.

    Args:
        config: The run's config.

    Returns:
        The number of samples that all trainers together take in `train.steps`.
    """
    config = ingest.as_config(config)
    return config.train.steps * config.train.workers * config.loader.batch_size
