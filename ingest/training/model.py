"""Builds the user's model and its optimiser, and restores them."""

import inspect
import pkgutil
from typing import Any

import torch

import ingest
from ingest.training.checkpoints import UNREADABLE, Checkpoint
from ingest.training.policy import ChunkPolicy
from ingest.training.run_dir import RunDir


def model_factory(settings: ingest.TrainConfig) -> Any:
    """Imports `train.model`, and checks that it accepts `train.model_args`."""
    try:
        factory = pkgutil.resolve_name(settings.model)
        inspect.signature(factory).bind({}, **settings.model_args)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ingest.ConfigError(
            f"Cannot use train.model {settings.model!r}: {error}. Give package.module:Name of a "
            "torch module that takes the description, then train.model_args."
        ) from None
    return factory


def validate_model(settings: ingest.TrainConfig, description: dict[str, Any]) -> None:
    """Raises the `ConfigError` that the trainers would, without building a user's model."""
    if model_factory(settings) is ChunkPolicy:
        with torch.device("meta"):
            ChunkPolicy(description, **settings.model_args)


def build(
    settings: ingest.TrainConfig, description: dict[str, Any], device: torch.device
) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """Returns the model on `device`, and an optimiser for its trainable parameters."""
    model = model_factory(settings)(description, **settings.model_args).to(device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, torch.optim.AdamW(trained, lr=settings.learning_rate, fused=True)


def restore(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, run_dir: RunDir, saved: Checkpoint
) -> None:
    """Loads a checkpoint into the model and the optimiser, keeping the config's learning rate."""
    try:
        weights = saved.load_weights(run_dir)
        model.load_state_dict(weights["model"])
        optimizer.load_state_dict(weights["optimizer"])
    except (*UNREADABLE, ValueError, FileNotFoundError) as error:
        raise ingest.ConfigError(
            f"Cannot resume from {run_dir.location}/{saved.folder}: {error}\nIf the model or the "
            "streams changed, start a new train.run_dir; if the file is damaged, move it away."
        ) from None
    for group in optimizer.param_groups:
        group["lr"] = optimizer.defaults["lr"]  # The config's, not the checkpoint's.
