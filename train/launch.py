"""Starts a run, shows its progress, and returns its summary."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray.data
from ray.train import FailureConfig, RunConfig, TrainingFailedError, UserCallback
from ray.train.torch import TorchTrainer
from tqdm.auto import tqdm

import ingest
from train import checkpoints
from train.loop import CONFIG, train_loop
from train.metrics import STATUS, SUMMARY
from train.model import model_factory
from train.resources import scaling_for
from train.run_dir import RunDir


def run(config: ingest.Config) -> dict[str, Any]:
    """Trains to `train.steps`, from the newest checkpoint in `train.run_dir` if there is one."""
    config = config.with_absolute_paths()
    settings, run_dir = config.train, RunDir(config)
    description = ingest.describe(config)
    model_factory(settings)
    saved = checkpoints.latest(run_dir)
    step = saved.step if saved else 0
    if step >= settings.steps:
        return {"steps": step, "resumed_from": step, "samples": 0, "run_dir": settings.run_dir}

    _train_stream(config)  # Starts Ray. Whatever is wrong shows now, before any trainer starts.
    # Ray Train calls a function again for each new group of workers, so a restart resumes too.
    datasets: dict[str, Any] = {"train": partial(_train_stream, config)}
    if config.mixture.validation_fraction:
        datasets["validation"] = _validation_stream(config)
    trainer = TorchTrainer(
        train_loop,
        train_loop_config={"config": config, "description": description},
        datasets=datasets,
        dataset_config=ingest.data_config(config),
        scaling_config=scaling_for(settings),
        run_config=_run_config(config, run_dir),
    )
    try:
        with _progress(run_dir, step, settings.steps), _interruptible():
            trainer.fit()
    except TrainingFailedError as error:
        cause = ingest.cause_of(getattr(error, "controller_failure", None)) or _users_error(
            getattr(error, "worker_failures", {})
        )
        if cause:
            raise cause from None
        raise
    summary: dict[str, Any] = run_dir.read_json(SUMMARY)
    return summary | {"run_dir": settings.run_dir}


def _train_stream(config: ingest.Config) -> ray.data.Dataset:
    saved = checkpoints.latest(RunDir(config))
    return ingest.stream(config, state=saved.data if saved else None)


def _validation_stream(config: ingest.Config) -> ray.data.Dataset:
    """The same samples for every run of this mixture, whatever `loader.seed` is."""
    loader = {"passes": 1, "shuffle": True, "strict_batch_order": True, "decode_workers": 1}
    loader |= {"seed": config.mixture.validation_seed, "block_size": config.loader.batch_size}
    fixed = config.model_copy(update={"loader": config.loader.model_copy(update=loader)})
    return ingest.stream(fixed, split="validation")


def _run_config(config: ingest.Config, run_dir: RunDir) -> RunConfig:
    secrets: Any = {"storage_options": True, "datasets": {"__all__": {"storage_options"}}}
    try:
        run_dir.write_json(CONFIG, config.model_dump(mode="json", exclude={"mixture": secrets}))
        run_dir.write_json(STATUS, {}, durable=False)
    except OSError as error:
        raise ingest.SetupError(
            f"Cannot write to {run_dir.location}: {error}. Choose another train.run_dir."
        ) from None
    return RunConfig(
        name="ray",
        storage_path=run_dir.root,
        storage_filesystem=run_dir.filesystem,
        failure_config=FailureConfig(max_failures=config.train.max_failures),
        callbacks=[_NoRetryOnBadInput()],
    )


def _users_error(failures: dict[int, Exception]) -> ingest.IngestError | None:
    return next(filter(None, map(ingest.cause_of, failures.values())), None)


class _NoRetryOnBadInput(UserCallback):
    """Restarting the workers cannot mend a config or a dataset."""

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        cause = _users_error(worker_exceptions)
        if cause and not isinstance(cause, ingest.StorageError):
            raise cause


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ray Train answers Ctrl-C by exiting with status 0, and leaves its handler in place."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


@contextmanager
def _progress(run_dir: RunDir, start: int, steps: int) -> Iterator[None]:
    over = threading.Event()

    def follow(bar: tqdm) -> None:
        finished = False
        while not finished:
            finished = over.wait(1)
            with suppress(OSError, ValueError):  # The bar is not worth failing a run for.
                if (status := run_dir.read_json(STATUS)) and status["step"] != bar.n:
                    bar.set_postfix(loss=f"{status['loss']:.4f}", refresh=False)
                    bar.update(status["step"] - bar.n)

    with tqdm(total=steps, initial=start, desc="Training", unit="step") as bar:
        thread = threading.Thread(target=follow, args=[bar], daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
