"""LeRobot's view of the data: a mixture as one of its datasets, and samples in its own form."""

import logging
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ingest
from ingest.trainers import lerobot_releases, settings
from ingest.trainers.batches import Batch, InWorkers, Sample, TrainerLoader, as_tensors, unpack
from ingest.trainers.launcher import refuse
from ingest.trainers.options import Options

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
    statistics: dict[str, Any]  # Of the streams of numbers, as lists.
    image_transforms: Any = None


def open_mixture(cfg: Any, options: Options) -> tuple[Mixture, Mixture | None]:
    """The training split of `--ingest.config`, and the validation split if there is one."""
    from lerobot.datasets.factory import ImageTransforms

    whole = _mixture_config(cfg, options)
    config = _with_dropped_frames(whole, cfg)
    keys = list(config.sample.streams or ()) or _shared_features(config)
    plain = settings.with_streams(
        settings.without_windows(config), dict.fromkeys(keys), options, _unread(cfg, keys)
    )
    described = ingest.describe(plain)
    meta = _metadata(cfg, plain, described)
    meta.stats = _camera_statistics(cfg, meta)
    # Frames at which the policy starts no sample are still its targets, so they count.
    statistics = set_statistics(meta, for_policy(whole, cfg, meta, options), options)
    augmentation = cfg.dataset.image_transforms
    is_ours = augmentation.enable and augmentation.backend == "dataloader"
    transforms = ImageTransforms(augmentation) if is_ours else None
    train = Mixture(
        config, meta, described["frames"], described["episodes"], statistics, transforms
    )
    if not config.mixture.has_validation:
        return train, None
    held_out = ingest.describe(plain, split="validation")
    return train, Mixture(config, meta, held_out["frames"], held_out["episodes"], statistics)


def dropped_frames(cfg: Any) -> dict[str, int]:
    """A dataset's settings for the frames at which the policy starts no sample."""
    return {
        "drop_first": getattr(cfg.trainable_config, "drop_n_first_frames", 0),
        "drop_last": getattr(cfg.trainable_config, "drop_n_last_frames", 0),
    }


def for_policy(config: ingest.Config, cfg: Any, meta: Any, options: Options) -> ingest.Config:
    """The config with the policy's windows, and only the cameras that it takes."""
    policy = cfg.trainable_config
    seconds = lerobot_releases.delta_timestamps(cfg, meta)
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
    return settings.with_streams(config, windows, options, _unread(cfg, keys) - {*meta.camera_keys})


def _unread(cfg: Any, keys: list[str]) -> set[str]:
    """Lists the features that LeRobot puts in a batch, but whose numbers no policy reads."""
    read = {"action", "observation.state", "observation.environment_state"}
    read |= {"next.reward"} if cfg.is_reward_model_training else set()
    read |= {k for k, f in (cfg.trainable_config.input_features or {}).items() if f.type == "ENV"}
    return {key for key in keys if cfg.rename_map.get(key, key) not in read}


def loader_for(config: ingest.Config, dataset: Any, **arguments: Any) -> TrainerLoader:
    """Batches as `dataset` would give them. `arguments` are for `ingest.loader`."""
    meta, streams = dataset.meta, config.sample.streams or {}
    colour = [key for key in meta.camera_keys if key in streams and key not in meta.depth_keys]
    is_mixture = isinstance(dataset, Mixture)
    as_bytes = meta.video_keys if lerobot_releases.takes_bytes() else ()
    form = _Form(
        squeezed=[k for k in meta.video_keys if k in streams and len(streams[k].window or ()) == 1],
        floats=[key for key in colour if key not in as_bytes],
        ours=[
            "position",
            "episode_row",
            *([] if is_mixture else ["dataset_index"]),
        ],
        action_mean=dataset.statistics.get("action", {}).get("mean", []) if is_mixture else [],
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
    floats: list[str]  # Cameras in 0..1: those stored as images, and before LeRobot 0.6 all.
    ours: list[str]  # Keys that LeRobot does not have.
    # Fills the padding. LeRobot normalises that too, and zeros would become far-off targets.
    action_mean: list[float]
    batch_axes: int = 1

    def __call__(self, batch: Batch) -> Batch:
        batch = {key: value for key, value in batch.items() if key not in self.ours}
        batch |= {key: batch[key].squeeze(self.batch_axes) for key in self.squeezed}
        if self.action_mean and "action_dim_mask" in batch:
            action, is_real = batch["action"], batch["action_dim_mask"]
            between = [1] * (action.ndim - is_real.ndim)
            is_real = is_real.reshape(*is_real.shape[:-1], *between, -1)
            batch["action"] = torch.where(is_real, action, action.new_tensor(self.action_mean))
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
    return ingest.parse_config(tree)


def _with_dropped_frames(config: ingest.Config, cfg: Any) -> ingest.Config:
    tree = settings.as_tree(config)
    for dataset in tree["mixture"]["datasets"]:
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
    from lerobot.datasets.factory import LeRobotDatasetMetadata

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
    lerobot_releases.set_info(
        meta, total_frames=described["frames"], total_episodes=described["episodes"]
    )
    meta.tasks = pd.DataFrame({"task_index": range(len(described["tasks"]))}, described["tasks"])
    return meta


def set_statistics(meta: Any, config: ingest.Config, options: Options) -> dict[str, Any]:
    """Gives `meta` the statistics of the streams of numbers, and returns them as lists.

    They are those of the run that is resumed, or else computed.
    """
    found = options.statistics
    if not found:
        found = ingest.pooled_statistics(_with_needed_windows(config), _QUANTILES)
        for key, own in found.items():
            padding = [0.0] * (meta.features[key]["shape"][-1] - len(own["mean"]))
            found[key] = {name: [v] if name == "count" else v + padding for name, v in own.items()}
    arrays = {key: {name: np.array(v) for name, v in own.items()} for key, own in found.items()}
    meta.stats = (meta.stats or {}) | arrays
    return found


def has_user_code(config: ingest.Config) -> bool:
    """Tells whether a hook, a transform or `rescale` may change the stored numbers."""
    sample, datasets = config.sample, config.mixture.datasets
    return bool(sample.hook or sample.transforms or any(d.transform or d.rescale for d in datasets))


def _with_needed_windows(config: ingest.Config) -> ingest.Config:
    """Removes the windows if they would only repeat the rows, which spares most of the work."""
    sample, mixture = config.sample, config.mixture
    has_deltas = any(stream.delta for stream in (sample.streams or {}).values())
    leaves_out_frames = any(
        d.drop_first or d.drop_last or d.frame_ranges or d.camera_lag or mixture.rules(d)
        for d in mixture.datasets
    )
    needs_windows = has_user_code(config) or has_deltas or leaves_out_frames
    return config if needs_windows else settings.without_windows(config)


def _camera_statistics(cfg: Any, meta: Any) -> dict[str, dict[str, torch.Tensor]]:
    from lerobot.datasets.factory import IMAGENET_STATS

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
