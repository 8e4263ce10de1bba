"""Runs the loop under Ray Train: on a cluster, or with several trainers."""

import importlib
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from ray.exceptions import RayActorError
from ray.train import (
    ControllerError,
    FailureConfig,
    PreemptionError,
    RunConfig,
    TrainingFailedError,
    WorkerGroupError,
)

import ingest
from ingest.training import checkpoints
from ingest.training.job import Job, PreemptedError, is_bad_input
from ingest.training.preemption import request_stop
from ingest.training.progress import announce
from ingest.training.resources import Resources
from ingest.training.run_dir import RunDir


class RayTrainers:
    """The `Trainers` of a `TorchTrainer`.

    Ray starts in one thread and torch is imported in another, while the caller opens the datasets.
    So this module imports torch, and the modules that need it, only in its functions.

    Ray Train restarts nothing here. Its elastic mode would resize without a checkpoint, change the
    global batch size, and wait for lost nodes without an end.
    """

    failures = (TrainingFailedError,)

    def __init__(self, settings: ingest.TrainConfig) -> None:
        ingest.keep_quiet()  # Each trainer would print its traceback before we report the error.
        self._settings, self._threads = settings, ThreadPoolExecutor(2)
        self._connected = self._threads.submit(ingest.connect)
        self._imported = self._threads.submit(importlib.import_module, "torch")

    def prepare(self, description: dict[str, Any]) -> None:
        self._imported.result()
        from ingest.training.model import validate_model

        validate_model(self._settings, description)
        self._connected.result()
        self._resources = Resources(self._settings)
        self._workers = self._resources.wait_for_start()

    def fit(self, job: Job, is_training: Callable[[], bool]) -> bool:
        from ray.train.torch import TorchTrainer

        from ingest.training.ray_worker import AcrossNodes, run_worker

        workers, run_dir = self._workers, RunDir(job.config)
        mixture = job.on_trainers(workers)
        config, batch_size = mixture.config, mixture.config.loader.batch_size
        if self._settings.min_workers:
            count = f"{workers} of {self._settings.workers}"
            announce(f"Starting {count} trainers, with batches of {batch_size}.")
        retrying = ingest.retrying(config.loader.retry_s)  # An outage may have caused a restart.
        saved = retrying(checkpoints.latest, run_dir)
        datasets = {"train": retrying(lambda: mixture.stream(state=saved.data if saved else None))}
        validation = job.validation
        if config.mixture.has_validation:
            datasets["validation"] = validation.stream(split="validation")
        arguments = {
            "config": config,
            "validation": validation.config,
            "description": job.description,
            "local_datasets": [d.path for d in config.mixture.datasets if os.path.exists(d.path)],
            "saved": saved,  # The weights come from this checkpoint, even if a newer one appears.
            "micro_batches": math.ceil(batch_size / job.config.loader.batch_size),
        }
        no_retries = FailureConfig(controller_failure_limit=0, max_preemption_failures=0)
        with (
            _plain_errors(),
            TemporaryDirectory() as scratch,
            _interruptible(),
            self._resources.watch_for_room(workers, is_training, lambda: request_stop(run_dir)),
        ):
            result = TorchTrainer(
                run_worker,
                train_loop_config=arguments,
                torch_config=AcrossNodes(),
                datasets=datasets,
                dataset_config=ingest.data_config(config),
                scaling_config=self._resources.scaling_config(workers),
                # Ray's own storage stays empty: our checkpoints go straight to run_dir.
                run_config=RunConfig(storage_path=scratch, failure_config=no_retries),
            ).fit()
        return bool(result.return_value) and workers < self._settings.workers

    def restart(self) -> None:
        self._workers = self._resources.wait_for_restart()

    def close(self) -> None:
        self._threads.shutdown()


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Replaces Ray Train's errors by the `IngestError` behind them, if there is one."""
    try:
        yield
    except PreemptionError:
        raise PreemptedError("A trainer's node was preempted.") from None
    except ControllerError as error:
        if cause := ingest.cause_of(error.controller_failure):
            raise cause from None
        raise
    except WorkerGroupError as error:
        if cause := _explain(error.worker_failures):
            raise cause from None
        raise


def _explain(failures: dict[int, Exception]) -> ingest.IngestError | None:
    """Picks the cause among the ranks' errors. When one rank fails, the others' collectives do."""
    causes = list(filter(None, map(ingest.cause_of, failures.values())))
    if bad_input := next(filter(is_bad_input, causes), None):
        return bad_input
    for rank, failure in failures.items():
        death = getattr(failure, "health_check_failure", None)
        if isinstance(death, RayActorError):
            kind = PreemptedError if death.preempted else ingest.LostWorkerError
            reason = str(death).strip().splitlines()[-1].strip()
            return kind(f"The trainer of rank {rank} was lost. Ray says: {reason}")
    return causes[0] if causes else None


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
