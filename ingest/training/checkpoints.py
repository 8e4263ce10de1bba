"""Finds and reads checkpoints. checkpoints/step-N/ has weights.pt, and lastly state.json."""

import json
import pickle
import re
from dataclasses import dataclass
from typing import Any

import ingest
from ingest.training.run_dir import RunDir

VERSION = 1
# What torch raises for weights that are damaged, or that belong to another model.
UNREADABLE = RuntimeError, EOFError, KeyError, pickle.UnpicklingError


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    step: int
    data: dict[str, Any]  # The data state, for `ingest.stream(state=…)`.

    def load_weights(self, run_dir: RunDir) -> dict[str, Any]:
        import torch  # Imported late, since a driver that only finds checkpoints needs no torch.

        with run_dir.open(f"{self.folder}/weights.pt") as file:
            return torch.load(file, map_location="cpu", weights_only=True)


def list_folders(run_dir: RunDir) -> list[str]:
    """Returns the checkpoint folders, newest first, whether complete or not."""
    names = [name for name in run_dir.names_in("checkpoints") if re.fullmatch(r"step-\d+", name)]
    return [f"checkpoints/{name}" for name in sorted(names, key=lambda name: -int(name[5:]))]


def latest(run_dir: RunDir) -> Checkpoint | None:
    """Returns the newest complete checkpoint, or None if there is none."""
    with run_dir.storage_errors("read"):
        folder = next((f for f in list_folders(run_dir) if run_dir.exists(f"{f}/state.json")), None)
    return None if folder is None else _read(run_dir, folder)


def choose(run_dir: RunDir, step: int | None) -> Checkpoint:
    """Returns the checkpoint at `step`, or else the newest. Raises if there is none."""
    with run_dir.storage_errors("read"):
        folders = [f for f in list_folders(run_dir) if run_dir.exists(f"{f}/state.json")]
    by_step = {int(folder.rpartition("-")[2]): folder for folder in folders}
    if not by_step:
        raise ingest.ConfigError(
            f"{run_dir.location} has no complete checkpoint. Give the folder that was "
            "train.run_dir, once the run has saved one."
        )
    if step is not None and step not in by_step:
        raise ingest.ConfigError(
            f"{run_dir.location} has no checkpoint at step {step!r}. Its newest are at the steps "
            f"{list(by_step)[:20]}."
        )
    return _read(run_dir, by_step[max(by_step) if step is None else step])


def _read(run_dir: RunDir, folder: str) -> Checkpoint:
    with run_dir.storage_errors("read"):
        content, where = run_dir.read(f"{folder}/state.json"), f"{run_dir.location}/{folder}"
    try:
        state = json.loads(content)
        if state["version"] == VERSION:
            return Checkpoint(folder, state["step"], state["data"])
    except (ValueError, KeyError, TypeError) as error:
        raise ingest.DataError(
            f"{where}/state.json is damaged ({error!r}). Move that folder away to resume from the "
            "checkpoint before it."
        ) from None
    raise ingest.ConfigError(
        f"{where} has format version {state['version']}, and this release reads version "
        f"{VERSION}. Upgrade ingest."
    )
