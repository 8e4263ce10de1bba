"""LeRobot's view of the data: a mixture as one of its datasets, and samples in its own form."""

import logging
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import Batch, InWorkers, Sample, TrainerLoader, as_tensors, unpack
from ingest.trainers.launcher import refuse
from ingest.trainers.options import Options
from ingest.trainers.statistics import require_finite, weighed_samples

logger = logging.getLogger("ingest")
_CAMERA_KINDS = "rgb", "depth"
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


@dataclass(frozen=True)
class Mixture:
    """Stands in for a `LeRobotDataset`, as far as the training script looks at one."""

    config: ingest.Config
    meta: Any
    num_frames: int
    num_episodes: int
    image_transforms: Any = None


def open_mixture(cfg: Any, options: Options) -> tuple[Mixture, Mixture | None]:
    """The training split of `--ingest.config`, and the validation split if there is one."""
    from lerobot.transforms import ImageTransforms

    config = _mixture_config(cfg, options)
    keys = list(config.sample.streams or ()) or _shared_features(config)
    plain = settings.with_streams(settings.without_windows(config), dict.fromkeys(keys), options)
    described = ingest.describe(plain)
    meta = _metadata(cfg, plain, described)
    numbers = [key for key, kind in described["streams"].items() if kind == "number"]
    windows = _windows_of_deltas(plain, cfg, meta)
    of_numbers = settings.with_streams(plain, {key: windows.get(key) for key in numbers}, Options())
    meta.stats = _statistics(of_numbers)
    meta.stats |= _camera_statistics(cfg, meta)
    augmentation = cfg.dataset.image_transforms
    is_ours = augmentation.enable and augmentation.backend == "dataloader"
    transforms = ImageTransforms(augmentation) if is_ours else None
    train = Mixture(config, meta, described["frames"], described["episodes"], transforms)
    if not config.mixture.has_validation:
        return train, None
    held_out = ingest.describe(plain, split="validation")
    return train, Mixture(config, meta, held_out["frames"], held_out["episodes"])


def _windows_of_deltas(config: ingest.Config, cfg: Any, meta: Any) -> dict[str, list[int]]:
    """A relative pose grows with its step in the window, so its statistics need all steps."""
    from lerobot.datasets.factory import resolve_delta_timestamps

    relative = [key for key, stream in (config.sample.streams or {}).items() if stream.delta]
    if not relative:
        return {}
    seconds = resolve_delta_timestamps(cfg.trainable_config, meta, cfg.rename_map) or {}
    return {k: [round(s * meta.fps) for s in seconds[k]] for k in relative if k in seconds}


def dropped_frames(cfg: Any) -> dict[str, int]:
    """A dataset's settings for the frames at which the policy starts no sample."""
    return {
        "drop_first": getattr(cfg.trainable_config, "drop_n_first_frames", 0),
        "drop_last": getattr(cfg.trainable_config, "drop_n_last_frames", 0),
    }


def for_policy(config: ingest.Config, cfg: Any, meta: Any, options: Options) -> ingest.Config:
    """The config with the policy's windows, and only the cameras that it takes."""
    from lerobot.datasets.factory import resolve_delta_timestamps

    policy = cfg.trainable_config
    seconds = resolve_delta_timestamps(policy, meta, cfg.rename_map) or {}
    takes_all = not policy.input_features or cfg.is_reward_model_training
    unused = [
        key
        for key in meta.camera_keys
        if not takes_all and cfg.rename_map.get(key, key) not in policy.input_features
    ]
    if unused:
        logger.info("These cameras are not decoded, as the policy takes no such input: %s", unused)
    wants_metres = cfg.dataset.depth_output_unit == "m" and set(meta.depth_keys) - set(unused)
    refuse(
        {"--dataset.depth_output_unit=m": wants_metres},
        "It gives depth in millimetres.",
    )
    keys = [k for k, f in meta.features.items() if k not in unused and f["dtype"] != "language"]
    windows = {k: [round(s * meta.fps) for s in seconds[k]] if k in seconds else None for k in keys}
    return settings.with_streams(config, windows, options)


def loader_for(config: ingest.Config, dataset: Any, **arguments: Any) -> TrainerLoader:
    """Batches as `dataset` would give them. `arguments` are for `ingest.loader`."""
    meta, streams = dataset.meta, config.sample.streams or {}
    colour = [key for key in meta.camera_keys if key in streams and key not in meta.depth_keys]
    form = _Form(
        squeezed=[k for k in meta.video_keys if k in streams and len(streams[k].window or ()) == 1],
        floats=[key for key in colour if key not in meta.video_keys],
        ours=[
            "position",
            "episode_row",
            *([] if isinstance(dataset, Mixture) else ["dataset_index"]),
        ],
    )
    if dataset.image_transforms is None:
        return TrainerLoader(ingest.loader(config, **arguments), form)
    augment = _Augment(replace(form, batch_axes=0), colour, dataset.image_transforms)
    in_workers = InWorkers(augment, config.loader.seed)
    return TrainerLoader(ingest.loader(config, map_sample=in_workers, **arguments), unpack)


@dataclass(frozen=True)
class _Form:
    """The ways in which LeRobot's samples differ from ours."""

    squeezed: list[str]  # A video's window of one step has no time axis.
    floats: list[str]  # Cameras that are stored as images come in 0..1.
    ours: list[str]  # Keys that LeRobot does not have.
    batch_axes: int = 1

    def __call__(self, batch: Batch) -> Batch:
        batch = {key: value for key, value in batch.items() if key not in self.ours}
        batch |= {key: batch[key].squeeze(self.batch_axes) for key in self.squeezed}
        return batch | {key: batch[key].float() / 255 for key in self.floats}


@dataclass(frozen=True)
class _Augment:
    form: _Form
    cameras: list[str]
    transforms: Any

    def __call__(self, sample: Sample) -> Sample:
        sample = self.form(as_tensors(sample))
        return sample | {key: self.transforms(sample[key]) for key in self.cameras}


def _mixture_config(cfg: Any, options: Options) -> ingest.Config:
    policy = cfg.trainable_config
    refuse(
        {
            "--dataset.episodes": cfg.dataset.episodes is not None,
            "--dataset.exclude_episodes": cfg.dataset.exclude_episodes,
        },
        "With --ingest.config, list them there, for each dataset.",
    )
    refuse(
        {
            "--sample_weighting": cfg.sample_weighting is not None,
            "--reward_model": cfg.is_reward_model_training,
            "--policy.use_relative_actions": getattr(policy, "use_relative_actions", False),
            "--policy.recipe": getattr(policy, "recipe", None) is not None,
        },
        "It needs files of one LeRobot dataset. Use it without --ingest.config.",
    )
    config = settings.base_config(options, None, cfg.batch_size, cfg.seed)
    tree = settings.as_tree(config)
    mixture = tree["mixture"]
    mixture.setdefault("tolerance_s", cfg.tolerance_s)
    if cfg.dataset.eval_split:
        # LeRobot evaluates only with this flag, so it may stand beside a split in the config.
        own = config.mixture.validation_fraction
        refuse(
            {"--dataset.eval_split": own not in (0, cfg.dataset.eval_split)},
            f"The ingest config has validation_fraction: {own}. Make the two equal.",
        )
        mixture["validation_fraction"] = cfg.dataset.eval_split
    for dataset in mixture["datasets"]:
        dataset |= {key: max(n, dataset.get(key, 0)) for key, n in dropped_frames(cfg).items()}
    return ingest.parse_config(tree)


def _shared_features(config: ingest.Config) -> list[str]:
    """With no streams listed: what all datasets have. A camera must not go missing unnoticed."""
    by_dataset = settings.streams_by_dataset(config)
    kinds = {key: kind for streams in by_dataset for key, kind in streams.items()}
    needed = {"action", "observation.state"} | {k for k in kinds if kinds[k] in _CAMERA_KINDS}
    shared = [key for key in kinds if all(key in streams for streams in by_dataset)]
    if missing := sorted(needed & kinds.keys() - set(shared)):
        raise ingest.ConfigError(
            f"Only some of the datasets have {missing}. List the policy's inputs and `action` in "
            "sample.streams, or rename features to match. `ingest check` suggests the lines."
        )
    if others := [key for key in kinds if key not in shared]:
        logger.warning("Warning: Only some datasets have %s, so they are left out.", others)
    return shared


def _metadata(cfg: Any, config: ingest.Config, described: dict[str, Any]) -> Any:
    import pandas as pd
    from lerobot.datasets import LeRobotDatasetMetadata

    features: dict[str, dict[str, Any]] = {}
    for key, kind in described["streams"].items():
        shape, dtype = tuple(described["shapes"][key]), described["dtypes"][key]
        if kind in _CAMERA_KINDS:
            features[key] = {
                "dtype": "video",
                "shape": (*shape[1:], shape[0]),
                "names": ["height", "width", "channels"],
                "info": {"is_depth_map": kind == "depth"},
            }
        else:
            dtype = "string" if kind == "string" else dtype
            features[key] = {"dtype": dtype, "shape": shape or (1,), "names": None}
    rate = config.sample.fps
    fps = rate if isinstance(rate, float) else described["datasets"][0]["fps"]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "mixture")
        meta = LeRobotDatasetMetadata.create(cfg.dataset.repo_id, round(fps), features, root=root)
    meta.info.total_frames, meta.info.total_episodes = described["frames"], described["episodes"]
    meta.tasks = pd.DataFrame({"task_index": range(len(described["tasks"]))}, described["tasks"])
    return meta


def _statistics(config: ingest.Config) -> dict[str, dict[str, np.ndarray]]:
    """Of each stream of numbers, as in LeRobot's meta/stats.json."""
    samples = list(weighed_samples(settings.numbers_only(config)))
    found = {}
    for key, stream in (config.sample.streams or {}).items():
        having = [(s[key], count) for s, count in samples if s.get(f"{key}_mask", True)]
        values = np.array([np.atleast_1d(value) for value, _ in having], np.float64)
        if key == "action" or key.startswith("observation."):
            require_finite(key, values)
        values = values.repeat([count for _, count in having], axis=0)
        values = values.reshape(-1, values.shape[-1]) if stream.window else values
        quantiles = np.quantile(values, list(_QUANTILES.values()), axis=0)
        found[key] = dict(zip(_QUANTILES, quantiles, strict=True)) | {
            "min": values.min(0),
            "max": values.max(0),
            "mean": values.mean(0),
            "std": values.std(0),
            "count": np.array([len(having)]),
        }
    return found


def _camera_statistics(cfg: Any, meta: Any) -> dict[str, dict[str, torch.Tensor]]:
    from lerobot.utils.constants import IMAGENET_STATS

    mode = cfg.trainable_config.normalization_mapping.get("VISUAL", "IDENTITY")
    is_needed = mode != "IDENTITY" and meta.camera_keys
    refuse(
        {
            "--dataset.use_imagenet_stats=false": is_needed and not cfg.dataset.use_imagenet_stats,
            f"a normalised depth camera {meta.depth_keys}": is_needed and meta.depth_keys,
        },
        "It computes no statistics of a mixture's pixels. Use a policy whose VISUAL "
        "normalization_mapping is IDENTITY, or ImageNet's statistics and no depth.",
    )
    imagenet = {name: torch.tensor(v, dtype=torch.float32) for name, v in IMAGENET_STATS.items()}
    return {key: dict(imagenet) for key in meta.camera_keys if key not in meta.depth_keys}
