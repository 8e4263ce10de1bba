"""Stores what a checkpoint needs to be served: the config, the description and the robots.

serving/after-step-N.json applies to the checkpoints after step N, up to the next such file. A run
may be resumed with other settings, so a single file would misdescribe its earlier checkpoints.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import ingest
from ingest.training.run_dir import RunDir

VERSION = 1
_FOLDER = "serving"
# The other settings do not affect serving, and would make each resume store a new file.
_SETTINGS: Any = {"mixture": True, "sample": True, "train": {"model", "model_args", "precision"}}


@dataclass(frozen=True)
class Manifest:
    config: ingest.Config
    description: dict[str, Any]  # What the model was built from.
    robots: dict[str, Any]


def save(run_dir: RunDir, step: int, manifest: Manifest) -> None:
    """Stores the manifest of a run that is about to train on from `step`."""
    config, description = manifest.config.without_secrets(), manifest.description
    datasets = zip(description["datasets"], config.mixture.datasets, strict=True)
    content = {
        "version": VERSION,
        "config": config.model_dump(mode="json", include=_SETTINGS),
        "description": description | {"datasets": [d | {"path": c.path} for d, c in datasets]},
        "robots": manifest.robots,
    }
    encoded, steps = json.dumps(content).encode(), _steps(run_dir)
    for later in (other for other in steps if other >= step):  # No checkpoint came of these.
        run_dir.filesystem.delete_file(run_dir.path(_name(later)))
    earlier = [other for other in steps if other < step]
    if not earlier or run_dir.read(_name(max(earlier))) != encoded:
        run_dir.write(_name(step), encoded)


def load(run_dir: RunDir, step: int) -> Manifest | None:
    """Returns the manifest of the checkpoint at `step`, or None if the run has stored none."""
    with run_dir.storage_errors("read"):
        if not (earlier := [other for other in _steps(run_dir) if other < step]):
            return None
        encoded, where = run_dir.read(name := _name(max(earlier))), f"{run_dir.location}/{name}"
    try:
        content = json.loads(encoded)
        if content["version"] == VERSION:
            config, description = ingest.parse_config(content["config"]), content["description"]
            shapes = {key: tuple(shape) for key, shape in description["shapes"].items()}
            robots = {key: content["robots"][key] for key in config.mixture.names()}
            return Manifest(config, description | {"shapes": shapes}, robots)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ingest.DataError(f"{where} is damaged ({error!r}). Copy it again.") from None
    raise ingest.ConfigError(
        f"{where} has format version {content['version']}, and this release reads version "
        f"{VERSION}. Upgrade ingest."
    )


def _name(step: int) -> str:
    return f"{_FOLDER}/after-step-{step:08d}.json"


def _steps(run_dir: RunDir) -> list[int]:
    matches = (re.fullmatch(r"after-step-(\d{8,})\.json", n) for n in run_dir.names_in(_FOLDER))
    return [int(match[1]) for match in matches if match]
