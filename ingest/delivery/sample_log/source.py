"""Describes what a loader's positions refer to, so that its plan can be made again."""

import dataclasses
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from ingest.catalog import Split
from ingest.config import Config
from ingest.config.imports import import_path
from ingest.delivery.sample_log.layout import VERSION
from ingest.samples.pipeline import Pipeline

# These do not change a sample, and need not suit the machine that shows it.
_NOT_RECORDED: dict[str, Any] = {"train": True, "loader": {"runtime_env", "cache_dir"}}


class Source(BaseModel):
    """All that is needed to rebuild the samples of one stretch of a run, but for the datasets."""

    version: int = VERSION
    folder: str  # Where the run was, to find its statistics once it has moved.
    config: dict[str, Any]  # Without secrets.
    split: Split
    epoch: int
    state: dict[str, Any]  # The data state from which the plan continues.
    note: str | None = None
    replay: dict[str, Any] | None = None

    @classmethod
    def of(
        cls, pipeline: Pipeline, folder: str, note: str | None, replay: Mapping[str, Any] | None
    ) -> "Source":
        catalog = pipeline.catalog
        config = _with_importable_transforms(catalog.config).without_secrets()
        settings = config.model_dump(mode="json", exclude=_NOT_RECORDED)
        for entry, name in zip(settings["mixture"]["datasets"], catalog.names, strict=True):
            entry["name"] = name  # A dataset keeps it if it is given another path.
        return cls(
            folder=folder,
            config=settings,
            split=catalog.split,
            epoch=pipeline.epoch,
            state=pipeline.plan.state.to_dict(),
            note=note,
            replay=None if replay is None else dict(replay),
        )


def _with_importable_transforms(config: Config) -> Config:
    """Writes a transform that is a plain dataclass, as those of `ingest.augment`, as its call."""
    changes = {}
    for number, transform in enumerate(config.sample.transforms):
        if dataclasses.is_dataclass(transform) and (path := import_path(type(transform))):
            given = {
                f.name: getattr(transform, f.name) for f in dataclasses.fields(transform) if f.init
            }
            with suppress(TypeError, ValueError):  # JSON cannot hold its arguments.
                call = {"call": path, "args": json.loads(json.dumps(given))}
                changes[f"sample.transforms.{number}"] = call
    return config.replace(changes) if changes else config
