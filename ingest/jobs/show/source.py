"""Opens a logged `Source` again: the datasets and the plan as they were when its stretch began."""

import os
from collections.abc import Iterable

from ingest.config import Config, parse_config
from ingest.delivery.sample_log.source import Source
from ingest.errors import DataError
from ingest.plan.state_io import read_state
from ingest.samples.pipeline import Pipeline


def recorded_config(source: Source, folder: str, overrides: Iterable[str]) -> Config:
    """Returns the source's config for a run that is now in `folder`, with the user's overrides."""
    config, changes = parse_config(source.config), {}
    paths = {"sample.norm_stats": config.sample.norm_stats}
    for number, dataset in enumerate(config.mixture.datasets):
        prefix = f"mixture.datasets.{number}"
        paths |= {f"{prefix}.path": dataset.path, f"{prefix}.norm_stats": dataset.norm_stats}
        paths |= {f"{prefix}.tables[{name}].path": t.path for name, t in dataset.tables.items()}
    for key, path in paths.items():
        if path and (moved := _moved(path, source.folder, folder)) != path:
            changes[key] = moved
    return parse_config(config.replace(changes) if changes else config, overrides)


def open_pipeline(source: Source, config: Config) -> Pipeline:
    """Returns the pipeline that the source's positions refer to. Raises if it cannot be had."""
    pipeline = Pipeline.as_saved(config, source.split, source.state, source.epoch)
    now, then = pipeline.plan.state, read_state(source.state)
    if (now.names, now.mix, now.first_position) != (then.names, then.mix, then.first_position):
        raise DataError("The mixture's frames or weights are no longer what they were.")
    return pipeline


def _moved(path: str, old_run: str, new_run: str) -> str:
    """Returns where a path is now, if it has moved within or together with the run's folder."""
    old_run = old_run.rstrip("/")
    if path.startswith(f"{old_run}/"):
        return new_run.rstrip("/") + path.removeprefix(old_run)
    if not all(map(os.path.isabs, (path, old_run, new_run))) or os.path.exists(path):
        return path
    beside = os.path.normpath(os.path.join(new_run, os.path.relpath(path, old_run)))
    return beside if os.path.exists(beside) else path
