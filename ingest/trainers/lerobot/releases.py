"""Makes LeRobot 0.4.4 to 0.6 look like 0.7 to the rest of the launcher."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch

_REWARD_MODELS = "sarm", "reward_classifier"  # Policy types before 0.6.


def backfill_attributes() -> None:
    """Adds to LeRobot's classes the attributes of 0.7, with values that describe this release.

    They are not dataclass fields, so they are neither parsed nor saved.
    """
    from lerobot.configs.default import DatasetConfig, ImageTransformsConfig
    from lerobot.configs.train import TrainPipelineConfig
    from lerobot.datasets.factory import LeRobotDatasetMetadata

    defaults: dict[type, dict[str, object]] = {
        TrainPipelineConfig: {
            "trainable_config": property(lambda cfg: cfg.policy),
            "is_reward_model_training": property(lambda cfg: cfg.policy.type in _REWARD_MODELS),
            "sample_weighting": property(lambda cfg: cfg.use_rabc or None),
            "job": SimpleNamespace(is_remote=False),
            "max_eval_samples": 0,
        },
        DatasetConfig: {"eval_split": 0.0, "exclude_episodes": None, "depth_output_unit": "mm"},
        ImageTransformsConfig: {"backend": "dataloader"},
        LeRobotDatasetMetadata: {
            "depth_keys": (),
            "has_language_columns": False,
            "storage_format": "lerobot",
        },
    }
    for cls, attributes in defaults.items():
        for name, value in attributes.items():
            if not hasattr(cls, name) and name not in getattr(cls, "__dataclass_fields__", ()):
                setattr(cls, name, value)


def takes_bytes() -> bool:
    """Tells whether the training script scales uint8 frames. Before 0.6 it trains on them as is."""
    from lerobot.datasets.factory import LeRobotDataset

    return "return_uint8" in inspect.signature(LeRobotDataset).parameters


def delta_timestamps(cfg: Any, meta: Any) -> dict[str, list[float]]:
    """Returns the policy's windows by feature, in seconds."""
    from lerobot.datasets.factory import resolve_delta_timestamps

    renames = "rename_map" in inspect.signature(resolve_delta_timestamps).parameters
    others = [cfg.rename_map] if renames else []
    return resolve_delta_timestamps(cfg.trainable_config, meta, *others) or {}


def set_info(meta: Any, **entries: Any) -> None:
    """Changes entries of `meta.info`, which is a dict before 0.6."""
    (meta.info if isinstance(meta.info, dict) else vars(meta.info)).update(entries)


def make_inline_loader(cfg: Any, dataset: Any) -> Any:
    """Makes a loader like the one that the script makes inline before 0.7, for timing it."""
    workers: dict[str, Any] = {
        "prefetch_factor": getattr(cfg, "prefetch_factor", 2),
        "persistent_workers": getattr(cfg, "persistent_workers", False),
    }
    return torch.utils.data.DataLoader(
        dataset,
        cfg.batch_size,
        shuffle=True,
        num_workers=cfg.num_workers,
        **(workers if cfg.num_workers else {}),
    )
