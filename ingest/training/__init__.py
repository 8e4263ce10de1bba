"""The built-in trainer: a config comes in, and checkpoints and metrics go out.

It uses only the public names of `ingest`, so it can be copied as the start of another trainer.

- `launch.py` runs in the driver, with `progress.py`, and hands a `job.py` to the trainers.
  Before that, `statistics.py` computes the statistics that do not exist yet.
- `ray_train.py` starts them under Ray Train, with `resources.py` and `ray_worker.py`. `local.py`
  starts a single one without Ray Train, in a `child.py` process. `restarts.py` starts either again.
- `loop.py` runs in each trainer, with `model.py`, `gradients.py` and `validation.py`. `policy.py`
  is the default model.
- `saver.py`, `metrics.py` and `summary.py` write the run's files, through `run_dir.py` and
  `uploads.py`. `checkpoints.py` finds one to resume from, and `advice.py` explains the waits.
- `preemption.py` and `stop_request.py` turn a SIGTERM into a last checkpoint.
- `manifests.py` stores what serving needs. `loading.py` reads that for `serving.py`.
"""

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ingest

if TYPE_CHECKING:
    import torch

    from ingest.training.serving import Policy

__all__ = ["load_policy", "refusal", "run", "samples_in_run"]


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


def load_policy(
    run: str | os.PathLike[str],
    dataset: str | None = None,
    *,
    step: int | None = None,
    device: "torch.device | str | int | None" = None,
    task: str | None = None,
    observation_fps: float | None = None,
    undo_transform: bool = True,
    hooks_undone: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    changes: Mapping[str, Any] | None = None,
) -> "Policy":
    """Loads a run's model for one robot. It needs neither the datasets nor Ray.

    It imports the code that the run's config names, so load only runs that you trust.

    Args:
        run: The folder or URL that was `train.run_dir`, wherever it is now, or a checkpoint in it.
        dataset: In a mixture, the dataset whose robot is served.
        step: The checkpoint's step. By default, the newest.
        device: Where the model runs. By default a GPU, if there is one.
        task: The instruction. By default the dataset's, if it has only one.
        observation_fps: The rate in Hz at which the robot observes. By default, the dataset's.
        undo_transform: False leaves the actions in the units of the dataset's `transform`.
        hooks_undone: Says that the model's `predict` undoes what `sample.hook` and
            `sample.transforms` do to the actions.
        storage_options: For a URL, as in a config. A run stores no credentials.
        changes: Settings to replace, as for `Config.replace`, such as a module that has moved.

    Returns:
        A callable from an observation, with the robot's own keys and units, to a chunk of actions
        in the robot's units. Its `fps` is the rate at which to play that.

    Raises:
        ConfigError: There is no such checkpoint or dataset, or the model cannot be served.
        DataError: A file of the run is damaged.
    """
    from ingest.training import loading, serving  # Imported late, because they import torch.

    device = loading.choose_device(device)
    run_dir, saved, manifest = loading.open_run(run, step, storage_options or {}, changes or {})
    names = manifest.config.mixture.names()
    dataset = names[0] if dataset is None and len(names) == 1 else dataset or ""
    robot = manifest.robots.get(dataset)
    preprocessor = ingest.Preprocessor(manifest.config, dataset, undo_transform, robot=robot)
    model = loading.load_model(run_dir, saved, manifest, device)
    session = {"observation_fps": observation_fps, "hooks_undone": hooks_undone}
    return serving.Policy(
        model, manifest, dataset, saved.step, device, preprocessor, task, **session
    )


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
