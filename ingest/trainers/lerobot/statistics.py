"""Computes the statistics that LeRobot normalises with, where meta/stats.json does not apply."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import ingest
from ingest.trainers import settings
from ingest.trainers.distributed import compute_on_rank_0
from ingest.trainers.launcher import refuse
from ingest.trainers.options import Options

Statistics = dict[str, dict[str, list[float]]]  # By stream, then by statistic.
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def set_statistics(cfg: Any, meta: Any, config: ingest.Config, options: Options) -> Statistics:
    """Puts the statistics of the numeric streams into `meta`, and returns them as lists.

    A resumed run keeps those of its checkpoint. Otherwise rank 0 computes them.
    """
    result = options.statistics or (cfg.resume and _read_checkpoint(cfg, meta))
    result = result or _compute_once(lambda: _compute(meta, config))
    arrays = {key: {name: np.array(v) for name, v in result[key].items()} for key in result}
    meta.stats = (meta.stats or {}) | arrays
    return result


def padding_values(key: str, statistics: Mapping[str, list[float]]) -> list[float]:
    """Returns the value of each dimension of a stream for a robot that lacks the dimension.

    LeRobot normalises padding too, so 0 may become an outlier. An observation keeps 0 where that is
    an ordinary value, since LeRobot's steps can pad with it. Everything else gets the mean.
    """
    mean = np.array(statistics["mean"])
    is_ordinary = np.abs(mean) <= 3 * np.array(statistics["std"])
    for low, high in (("min", "max"), ("q01", "q99")):
        is_ordinary &= np.array(statistics.get(low, 0)) <= 0
        is_ordinary &= np.array(statistics.get(high, 0)) >= 0
    return list(np.where(is_ordinary & key.startswith("observation."), 0.0, mean).tolist())


def may_change_numbers(config: ingest.Config) -> bool:
    """Tells whether a hook, a transform or `rescale` may change the stored numbers."""
    sample, datasets = config.sample, config.mixture.datasets
    return bool(sample.hook or sample.transforms or any(d.transform or d.rescale for d in datasets))


def camera_statistics(cfg: Any, meta: Any) -> dict[str, dict[str, torch.Tensor]]:
    """Returns ImageNet's statistics for each colour camera, or raises if others are needed."""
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


def _compute(meta: Any, config: ingest.Config) -> Statistics:
    """Computes the pooled statistics, and pads them with zeros to each feature's width."""
    # The frames that start no whole window are still steps of other windows, so they count.
    config = _with_needed_windows(settings.with_padded_windows(config))
    result = ingest.pooled_statistics(config, QUANTILES)
    for key, stats in result.items():
        zeros = [0.0] * (meta.features[key]["shape"][-1] - len(stats["mean"]))
        result[key] = {name: [v] if name == "count" else v + zeros for name, v in stats.items()}
    return result


def _with_needed_windows(config: ingest.Config) -> ingest.Config:
    """Removes the windows if they would only repeat the rows, which spares most of the work."""
    sample, mixture = config.sample, config.mixture
    has_deltas = any(stream.delta for stream in (sample.streams or {}).values())
    leaves_out_frames = any(
        d.drop_first or d.drop_last or d.frame_ranges or d.camera_lag or mixture.rules(d)
        for d in mixture.datasets
    )
    needs_windows = may_change_numbers(config) or has_deltas or leaves_out_frames
    return config if needs_windows else settings.without_windows(config)


def _read_checkpoint(cfg: Any, meta: Any) -> Statistics:
    """Reads the statistics of a checkpoint's normaliser, such as one that lerobot-train saved."""
    from safetensors.numpy import load_file

    result: Statistics = {}
    streams = {cfg.rename_map.get(k, k): k for k in meta.features if k not in meta.camera_keys}
    for file in cfg.checkpoint_path.glob("pretrained_model/*_normalizer_processor.safetensors"):
        for path, values in load_file(file).items():
            feature, _, name = path.rpartition(".")
            if key := streams.get(feature):  # A policy may have padded them further.
                width = meta.features[key]["shape"][-1]
                result.setdefault(key, {})[name] = np.atleast_1d(values)[..., :width].tolist()
    return {key: stats for key, stats in result.items() if {"mean", "std"} <= stats.keys()}


def _compute_once(compute: Callable[[], Statistics]) -> Statistics:
    """Runs `compute` on rank 0, while the other ranks wait for its result outside any collective.

    The script has rank 0 make its datasets while the others are at a barrier, which NCCL aborts
    after ten minutes. So an extra barrier releases them, and they make up for it afterwards:

        rank 0:  extra barrier      compute   script's barrier
        others:  script's barrier   wait      extra barrier
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return compute()
    from accelerate.utils import wait_for_everyone

    if dist.get_rank() == 0:
        wait_for_everyone()
    statistics = compute_on_rank_0(compute)
    if dist.get_rank() != 0:
        wait_for_everyone()
    return statistics
