"""Runs the loop under Ray Train: on a cluster, or with several trainers."""

import importlib
import math
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import ray.data
import ray.train
import ray.util
from ray.train import ControllerError, FailureConfig, RunConfig, UserCallback, WorkerGroupError

import ingest
from ingest.training import checkpoints
from ingest.training.job import Job, is_bad_input
from ingest.training.resources import scaling_config
from ingest.training.run_dir import CONFIG, RunDir

_RESUMED_FROM = "train.resumed_from"  # The dataset's context holds its checkpoint under this key.


class RayTrainers:
    """The `Trainers` of a `TorchTrainer`.

    Ray starts in one thread and torch is imported in another, while the caller opens the datasets.
    So this module imports torch, and the modules that need it, only in its functions.
    """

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
        self._scaling = scaling_config(self._settings)

    def fit(self, job: Job) -> None:
        from ray.train.torch import TorchTrainer

        config, settings, mixture = job.config, self._settings, job.mixture
        # Ray Train calls a function again for each new group of workers, so a restart resumes too.
        # It does not retry that call, although an outage may be the cause of the restart.
        retry_s = config.loader.retry_s * settings.max_failures
        datasets: dict[str, Any] = {
            "train": lambda: ingest.retrying(retry_s)(_train_dataset, mixture)
        }
        if config.mixture.has_validation:
            datasets["validation"] = job.validation.stream(split="validation")
        # Ray Train waits a minute for room for its workers each time, and by default for ever.
        failures = FailureConfig(
            max_failures=settings.max_failures,
            controller_failure_limit=2 + math.ceil(settings.wait_for_nodes_s / 60),
        )
        with _plain_errors(settings), TemporaryDirectory() as scratch, _interruptible():
            TorchTrainer(
                _run_worker,
                train_loop_config={"config": config, "description": job.description},
                datasets=datasets,
                dataset_config=ingest.data_config(config),
                scaling_config=self._scaling,
                # Ray's own storage stays empty: our checkpoints go straight to run_dir.
                run_config=RunConfig(
                    storage_path=scratch, failure_config=failures, callbacks=[_NoRetryOnBadInput()]
                ),
            ).fit()

    def close(self) -> None:
        self._threads.shutdown()


def _run_worker(arguments: dict[str, Any]) -> None:
    """Runs the loop in one of Ray Train's workers."""
    from ray.train.torch import get_device, prepare_model

    from ingest.training.loop import Trainer, bind_gloo_to, train_loop

    config: ingest.Config = arguments["config"]
    if not RunDir(config).exists(CONFIG):
        raise ingest.SetupError(
            f"A trainer's node cannot see {config.train.run_dir}. Put train.run_dir on a disk that "
            "all nodes share, or on object storage."
        )
    bind_gloo_to(ray.util.get_node_ip_address())
    shard, device = ray.train.get_dataset_shard("train"), get_device()
    trainer = Trainer(
        device=device,
        cpus=ray.cluster_resources().get("CPU", 0),
        saved=shard.get_context().get_config(_RESUMED_FROM),
        start_training=lambda: ingest.batches(shard, config, device=device),
        start_validation=lambda: ingest.batches(
            ray.train.get_dataset_shard("validation"), config, device=device
        ),
        distribute=lambda model: prepare_model(model, move_to_device=False),
    )
    train_loop(config, arguments["description"], trainer)


def _train_dataset(mixture: ingest.OpenMixture) -> ray.data.Dataset:
    """Builds the training dataset, resumed from the newest checkpoint."""
    saved = checkpoints.latest(RunDir(mixture.config))
    dataset = mixture.stream(state=saved.data if saved else None)
    # The trainers take their weights from this very checkpoint, even if a newer one appears.
    dataset.context.set_config(_RESUMED_FROM, saved)
    return dataset


@contextmanager
def _plain_errors(settings: ingest.TrainConfig) -> Iterator[None]:
    """Replaces Ray Train's errors by the `IngestError` behind them, if there is one."""
    try:
        yield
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


def _first_ingest_error(failures: dict[int, Exception]) -> ingest.IngestError | None:
    return next(filter(None, map(ingest.cause_of, failures.values())), None)


class _NoRetryOnBadInput(UserCallback):
    """A callback that ends the run on a bad config or dataset, which no restart would fix."""

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        cause = _first_ingest_error(worker_exceptions)
        if cause and is_bad_input(cause):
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
