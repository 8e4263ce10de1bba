"""Builds a `Policy` from a run's folder."""

import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import ingest
from ingest.training import checkpoints, manifests
from ingest.training.checkpoints import Checkpoint
from ingest.training.manifests import Manifest
from ingest.training.model import model_factory
from ingest.training.run_dir import CONFIG, STATISTICS, RunDir


def open_run(
    run: str | os.PathLike[str],
    step: int | None,
    storage_options: Mapping[str, Any],
    changes: Mapping[str, Any],
) -> tuple[RunDir, Checkpoint, Manifest]:
    """Finds a checkpoint and its manifest. `run` may also be one checkpoint."""
    location = os.fspath(run).rstrip("/")
    if match := re.fullmatch(r"(?:(.*)/)?checkpoints/step-(\d+)(/weights\.pt)?", location):
        location, step = match[1] or ".", int(match[2]) if step is None else step
    options = dict(storage_options)
    mixture = {"datasets": [{"path": location}], "storage_options": options}
    run_dir = RunDir(ingest.parse_config({"mixture": mixture, "train": {"run_dir": location}}))
    saved = checkpoints.choose(run_dir, step)
    if stored := manifests.load(run_dir, saved.step):
        return (
            run_dir,
            saved,
            Manifest(stored.config.replace(changes), stored.description, stored.robots),
        )
    config = _saved_config(run_dir)
    config = config.replace({"mixture.storage_options": config.mixture.storage_options | options})
    return run_dir, saved, _rebuilt_manifest(config.replace(changes), saved, location)


def load_model(
    run_dir: RunDir, saved: Checkpoint, manifest: Manifest, device: torch.device
) -> torch.nn.Module:
    """Builds the model as the trainer did, and loads the checkpoint's weights into it."""
    settings = manifest.config.train
    model = model_factory(settings)(manifest.description, **settings.model_args)
    if not callable(getattr(model, "predict", None)):
        raise ingest.ConfigError(
            f"train.model {settings.model!r} has no method `predict`. Add one that takes a batch "
            "and returns its action chunks. See docs/how-to/serve.md#serve-your-own-model."
        )
    try:
        with run_dir.storage_errors("read"):
            model.load_state_dict(saved.load_weights(run_dir)["model"])
    except checkpoints.UNREADABLE as error:
        raise ingest.ConfigError(
            f"Cannot load {run_dir.location}/{saved.folder}/weights.pt: {error}\nIf the model's "
            "code has changed, restore it; if the file is damaged, copy it again."
        ) from None
    return model.to(device).eval()


def choose_device(device: torch.device | str | int | None) -> torch.device:
    """Returns the device that was asked for, or else a GPU if there is one."""
    try:
        chosen = torch.device(
            ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
        )
        torch.empty(0, device=chosen)
    except (RuntimeError, AssertionError) as error:  # A torch without CUDA asserts.
        raise ingest.SetupError(f"Cannot use the device {device!r}: {error}. Try 'cpu'.") from None
    return chosen


def _saved_config(run_dir: RunDir) -> ingest.Config:
    """Reads config.json, and points it at the run's own statistics, wherever the run is now."""
    with run_dir.storage_errors("read"), TemporaryDirectory() as scratch:
        if not run_dir.exists(CONFIG):
            raise ingest.ConfigError(
                f"{run_dir.location} has checkpoints, but neither serving/ nor {CONFIG}. Copy "
                "those too from the run's folder."
            )
        (file := Path(scratch, CONFIG)).write_bytes(run_dir.read(CONFIG))
        config = ingest.load_config(file)
    paths = {f"mixture.datasets.{n}": d.norm_stats for n, d in enumerate(config.mixture.datasets)}
    moved = {}
    for section, path in (paths | {"sample": config.sample.norm_stats}).items():
        if match := re.fullmatch(rf".*/({STATISTICS}(/[^/]+)?)", path or ""):
            moved[f"{section}.norm_stats"] = posixpath.join(run_dir.location, match[1])
    return config.replace(moved)


def _rebuilt_manifest(config: ingest.Config, saved: Checkpoint, location: str) -> Manifest:
    """Makes the manifest of a run that has stored none, from its datasets."""
    try:
        mixture = ingest.OpenMixture(ingest.pin_commits(config, saved.data))
        mixture.validate(state=saved.data)  # They have to be what it trained on.
        return Manifest(mixture.config, mixture.describe(), mixture.robots())
    except ingest.IngestError as error:
        raise error.with_context(
            f"{location} has no serving/ file for step {saved.step}, so its datasets are needed. "
            "If they have moved, pass changes={'mixture.datasets.0.path': …}. "
        ) from None
