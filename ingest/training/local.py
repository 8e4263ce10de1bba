"""Runs the loop of a single trainer on this machine, without Ray Train.

Ray Train would first start Ray, then a controller and then a worker, each of which imports torch.
Here one child process does, and its loader starts Ray in the background if it needs workers. Since
that process is not the driver, it can be restarted after a crash or a CUDA error.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import psutil

import ingest
from ingest.training import checkpoints
from ingest.training.child import Child, ChildError
from ingest.training.job import Job
from ingest.training.run_dir import RunDir


class LocalTrainer:
    """The `Trainers` of a run with one trainer and no cluster."""

    failures = (ChildError,)

    def __init__(self, settings: ingest.TrainConfig) -> None:
        self._settings = settings
        self._child = self._start()

    def prepare(self, description: dict[str, Any]) -> None:
        self._child.call(_validate, self._settings, description)

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Runs a function in the trainer's process."""
        self._child.call(function, *arguments)

    def fit(self, job: Job, is_training: Callable[[], bool]) -> bool:
        self._child.call(_train, job)
        return False

    def restart(self) -> None:
        self._child.close()
        self._child = self._start()

    def close(self) -> None:
        self._child.close()

    def _start(self) -> Child:
        # Ray gives its workers as many threads as they reserve CPUs, in the same way.
        threads = max(math.floor(self._settings.cpus_per_worker), 1)
        return Child({"OMP_NUM_THREADS": str(threads), **os.environ}, "ingest.training.loop")


# The functions below run in the child, so that the driver imports no torch.


def _validate(settings: ingest.TrainConfig, description: dict[str, Any]) -> None:
    """Raises if the model does not fit the samples, or a GPU is asked for and missing."""
    import torch

    from ingest.training.model import validate_model

    validate_model(settings, description)
    if settings.use_gpu and not torch.cuda.is_available():
        raise ingest.SetupError(
            "train.use_gpu is true, but torch finds no GPU on this machine. Unset it, or set "
            "RAY_ADDRESS to a cluster that has one."
        )


def _train(job: Job) -> None:
    """Runs the loop from the newest checkpoint, as the only rank of a process group."""
    import torch
    import torch.distributed as dist

    from ingest.training.loop import Trainer, bind_gloo_to, train_loop

    config, device = job.config, torch.device("cpu")
    if config.train.use_gpu is not False and torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", 0))
    # An outage may be the cause of a restart.
    saved = ingest.retrying(config.loader.retry_s)(checkpoints.latest, RunDir(config))
    bind_gloo_to("127.0.0.1")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    state = saved.data if saved else None
    trainer = Trainer(
        device=device,
        cpus=len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1,
        saved=saved,
        start_training=lambda: job.mixture.batches(state=state, device=device),
        start_validation=lambda: job.validation.batches(split="validation", device=device),
        distribute=lambda model: model,
    )
    try:
        train_loop(config, job.description, trainer)
    finally:
        dist.destroy_process_group()
