"""The driver's side of a run: validates it, starts the trainers, and returns the summary."""

import json
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from tqdm.auto import tqdm

import ingest
from ingest.training import checkpoints, manifests, statistics
from ingest.training.job import Job, Trainers
from ingest.training.local import LocalTrainer
from ingest.training.preemption import checkpoint_on_sigterm
from ingest.training.progress import follow_status
from ingest.training.restarts import Attempts
from ingest.training.run_dir import CONFIG, STATUS, SUMMARY, RunDir


def run(config: ingest.Config, bar: tqdm, started_at: float) -> dict[str, Any]:
    """Does the work of `ingest.training.run`, and shows each stage in `bar`."""
    config = config.with_absolute_paths()
    settings, run_dir = config.train, RunDir(config, warn=True)
    saved = checkpoints.latest(run_dir)
    step, state = (saved.step, saved.data) if saved else (0, None)
    if step >= settings.steps:
        return {"steps": step, "resumed_from": step, "samples": 0, "run_dir": settings.run_dir}

    with closing(_start_trainers(settings)) as trainers:
        mixture = ingest.OpenMixture(ingest.pin_commits(config, state))
        description, warnings = mixture.describe(), _validation_warnings(mixture)
        trained_on = state["datasets"] if state else {}
        if absent := statistics.absent_groups(mixture.config, description, trained_on):
            trainers.prepare(description)  # A bad model is refused before the long scan.
            bar.set_description("Computing statistics")
            mixture = mixture.with_config(statistics.with_location(mixture.config))
            if isinstance(trainers, LocalTrainer):  # If this starts Ray, the loader reuses it.
                trainers.call(statistics.compute, mixture.config, absent)
            else:
                statistics.compute(mixture.config, absent)
        bar.set_description("Planning")
        if not saved:  # Before the statistics are copied, so that an error names the user's files.
            mixture.validate()
        bar.set_description("Starting the trainers")
        if not absent:
            trainers.prepare(description)
        untrained = [name for name in config.mixture.names() if name not in trained_on]
        with _writing_to(run_dir):
            config = ingest.copy_statistics(mixture.config, run_dir.location, replace=untrained)
        mixture = mixture.with_config(config)
        if saved:
            mixture.validate(state=state)
        manifest = manifests.Manifest(config, description, mixture.robots())
        with _writing_to(run_dir):
            manifests.save(run_dir, step, manifest)
            run_dir.write_json(CONFIG, config.without_secrets().model_dump(mode="json"))
            run_dir.write_json(STATUS, {}, durable=False)
        with follow_status(bar, run_dir, step) as status:
            attempts = Attempts(trainers, run_dir, status)
            with checkpoint_on_sigterm(run_dir, attempts.is_training) as before_restart:
                attempts.run(Job(mixture, description), before_restart)
                summary = _finish_summary(run_dir, warnings, step, started_at)
    return summary | {"run_dir": settings.run_dir}


def _finish_summary(
    run_dir: RunDir, warnings: list[str], step: int, started_at: float
) -> dict[str, Any]:
    """Adds to summary.json what only the driver knows, and returns it.

    `step` and `started_at` are of the command's start. The summary covers the last attempt.
    """
    with run_dir.storage_errors("read"):
        summary, status = (json.loads(run_dir.read(name)) for name in (SUMMARY, STATUS))
    if summary["samples"]:
        summary["warnings"] += warnings
        if "first_batch_at" in status and summary["resumed_from"] == step:
            summary["first_batch_s"] = status["first_batch_at"] - started_at
        run_dir.with_retries(run_dir.write_json, SUMMARY, summary)
    return summary


def _start_trainers(settings: ingest.TrainConfig) -> Trainers:
    """Starts Ray Train, unless all it would do is to run one trainer on this machine."""
    if settings.workers == 1 and not (settings.accelerator_type or ingest.has_cluster()):
        return LocalTrainer(settings)
    from ingest.training.ray_train import RayTrainers  # Imported late, because that is slow.

    return RayTrainers(settings)


def _validation_warnings(mixture: ingest.OpenMixture) -> list[str]:
    """Logs and returns a warning for each dataset that has no frames to validate on."""
    config = mixture.config
    if not config.mixture.has_validation:
        return []
    held_out = mixture.describe(split="validation")["datasets"]
    warnings = [
        f"Dataset {dataset['name']!r} is too small to hold an episode out for validation."
        if dataset["dropped"].keys() <= {"training"}
        else f"Dataset {dataset['name']!r} is not validated on, since the config leaves out all "
        "of its held-out frames."
        for dataset, given in zip(held_out, config.mixture.datasets, strict=True)
        if config.mixture.validation_fraction
        if not dataset["frames"] and given.validation_episodes is None
    ]
    for warning in warnings:
        logging.getLogger("ingest").warning("Warning: %s", warning)
    return warnings


@contextmanager
def _writing_to(run_dir: RunDir) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ingest.SetupError(
            f"Cannot write to {run_dir.location}: {error}. Choose another train.run_dir."
        ) from None
