"""Finds and reads checkpoints. checkpoints/step-N/ has weights.pt, and lastly state.json."""

import json
import re
from dataclasses import dataclass
from typing import Any

import ingest
from ingest.training.run_dir import RunDir

VERSION = 1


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
        if folder is None:
            return None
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
