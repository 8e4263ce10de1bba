"""The driver's side of a run: validates it, starts Ray Train, and returns the summary."""

import json
import logging
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import ray.data
from ray.train import ControllerError, FailureConfig, RunConfig, UserCallback, WorkerGroupError
from ray.train.torch import TorchTrainer
from tqdm.auto import tqdm

import ingest
from ingest.training import checkpoints
from ingest.training.loop import CONFIG, RESUMED_FROM, train_loop
from ingest.training.metrics import STATUS, SUMMARY
from ingest.training.model import validate_model
from ingest.training.preemption import checkpoint_on_sigterm
from ingest.training.progress import follow_status
from ingest.training.resources import scaling_config
from ingest.training.run_dir import RunDir


def run(config: ingest.Config, bar: tqdm, started_at: float) -> dict[str, Any]:
    """Does the work of `ingest.training.run`, and shows each stage in `bar`."""
    config = config.with_absolute_paths()
    settings, run_dir = config.train, RunDir(config, warn=True)
    saved = checkpoints.latest(run_dir)
    config = ingest.pin_commits(config, saved.data if saved else None)
    description = ingest.describe(config)
    validate_model(settings, description)
    step = saved.step if saved else 0
    if step >= settings.steps:
        return {"steps": step, "resumed_from": step, "samples": 0, "run_dir": settings.run_dir}

    warnings = _validation_warnings(config)
    trained_on = saved.data["datasets"] if saved else {}
    with _writing_to(run_dir):
        untrained = [name for name in config.mixture.names() if name not in trained_on]
        given, config = config, ingest.copy_statistics(config, run_dir.location, replace=untrained)
    bar.set_description("Starting Ray")
    ingest.connect()
    scaling = scaling_config(settings)
    bar.set_description("Planning")
    # Planning once here raises any error before the trainers start, and with the user's own paths.
    _train_dataset(config if saved else given)
    with _writing_to(run_dir):
        run_dir.write_json(CONFIG, config.without_secrets().model_dump(mode="json"))
        run_dir.write_json(STATUS, {}, durable=False)
    # Ray Train calls a function again for each new group of workers, so a restart resumes too. It
    # does not retry that call, although an outage may be the cause of the restart.
    retry_s = config.loader.retry_s * settings.max_failures
    datasets: dict[str, Any] = {"train": lambda: ingest.retrying(retry_s)(_train_dataset, config)}
    if config.mixture.has_validation:
        datasets["validation"] = _validation_dataset(config)
    # Ray Train waits a minute for room for its workers each time, and by default tries for ever.
    failures = FailureConfig(
        max_failures=settings.max_failures,
        controller_failure_limit=2 + math.ceil(settings.wait_for_nodes_s / 60),
    )
    try:
        with (
            follow_status(bar, run_dir, step) as status,
            TemporaryDirectory() as scratch,
            checkpoint_on_sigterm(run_dir, lambda: "first_batch_at" in status),
            _interruptible(),
        ):
            TorchTrainer(
                train_loop,
                train_loop_config={"config": config, "description": description},
                datasets=datasets,
                dataset_config=ingest.data_config(config),
                scaling_config=scaling,
                # Ray's own storage stays empty: our checkpoints go straight to run_dir.
                run_config=RunConfig(
                    storage_path=scratch, failure_config=failures, callbacks=[_NoRetryOnBadInput()]
                ),
            ).fit()
    except ControllerError as error:
        # Ray does not export this class. If it is renamed, Ray's own message is shown.
        if type(error.controller_failure).__name__ == "WorkerGroupStartupTimeoutError":
            raise ingest.SetupError(
                f"The cluster no longer has room for {settings.workers} trainers. Restore its "
                "nodes, or lower train.workers, and start the run again."
            ) from None
        if cause := ingest.cause_of(error.controller_failure):
            raise cause from None
        raise
    except WorkerGroupError as error:
        if cause := _first_ingest_error(error.worker_failures):
            raise cause from None
        raise
    summary = json.loads(run_dir.read(SUMMARY))
    if summary["samples"]:
        summary["warnings"] += warnings
        if "first_batch_at" in status:
            summary["first_batch_s"] = status["first_batch_at"] - started_at
    return summary | {"run_dir": settings.run_dir}


def _validation_warnings(config: ingest.Config) -> list[str]:
    """Logs and returns a warning for each dataset that is too small to hold an episode out."""
    if not config.mixture.validation_fraction:
        return []
    held_out = ingest.describe(config, split="validation")["datasets"]
    warnings = [
        f"Dataset {dataset['name']!r} is too small to hold an episode out for validation."
        for dataset, given in zip(held_out, config.mixture.datasets, strict=True)
        if not dataset["frames"] and given.validation_episodes is None
    ]
    for warning in warnings:
        logging.getLogger("ingest").warning("Warning: %s", warning)
    return warnings


def _train_dataset(config: ingest.Config) -> ray.data.Dataset:
    """Builds the training dataset, resumed from the newest checkpoint."""
    saved = checkpoints.latest(RunDir(config))
    dataset = ingest.stream(config, state=saved.data if saved else None)
    # The trainers take their weights from this very checkpoint, even if a newer one appears.
    dataset.context.set_config(RESUMED_FROM, saved)
    return dataset


def _validation_dataset(config: ingest.Config) -> ray.data.Dataset:
    """Builds the validation dataset, which is the same whatever `loader.seed` is."""
    fixed = config.replace(
        {
            "loader.passes": 1,
            "loader.shuffle": True,
            "loader.strict_batch_order": True,
            "loader.decode_workers": int(config.loader.decode_workers != 0),
            "loader.seed": config.mixture.validation_seed,
            "loader.block_size": config.loader.batch_size,
        }
    )
    return ingest.stream(fixed, split="validation")


@contextmanager
def _writing_to(run_dir: RunDir) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ingest.SetupError(
            f"Cannot write to {run_dir.location}: {error}. Choose another train.run_dir."
        ) from None


def _first_ingest_error(failures: dict[int, Exception]) -> ingest.IngestError | None:
    return next(filter(None, map(ingest.cause_of, failures.values())), None)


class _NoRetryOnBadInput(UserCallback):
    """A callback that ends the run on a bad config or dataset, which no restart would fix."""

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        cause = _first_ingest_error(worker_exceptions)
        if cause and not isinstance(cause, ingest.StorageError | ingest.LostWorkerError):
            raise cause


@contextmanager
def _interruptible() -> Iterator[None]:
    """Makes Ctrl-C raise KeyboardInterrupt, and restores its handler afterwards.

    Ray Train would exit with status 0, and leave its own handler in place.
    """
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
