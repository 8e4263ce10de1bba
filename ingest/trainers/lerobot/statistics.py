"""The statistics that LeRobot normalises with, where a dataset's meta/stats.json will not do."""

import json
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import ingest
from ingest.trainers import settings
from ingest.trainers.launcher import refuse
from ingest.trainers.options import Options

Statistics = dict[str, dict[str, list[float]]]  # By stream, then by statistic.
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def set_statistics(cfg: Any, meta: Any, config: ingest.Config, options: Options) -> Statistics:
    """Gives `meta` the statistics of the streams of numbers, and returns them as lists.

    They are those of the run that is resumed, or else rank 0 computes them.
    """
    found = options.statistics or (cfg.resume and _of_checkpoint(cfg, meta))
    found = found or _from_rank_0(lambda: _computed(meta, config))
    arrays = {key: {name: np.array(v) for name, v in own.items()} for key, own in found.items()}
    meta.stats = (meta.stats or {}) | arrays
    return found


def padding(key: str, statistics: Mapping[str, list[float]]) -> list[float]:
    """Returns what each dimension of a stream holds where a robot lacks it.

    LeRobot normalises padding too, so 0 may become a far-off value. An observation keeps 0 where
    that is an ordinary value, since LeRobot's own steps can pad with it. All else gets the mean.
    """
    mean = np.array(statistics["mean"])
    is_ordinary = np.abs(mean) <= 3 * np.array(statistics["std"])
    for low, high in (("min", "max"), ("q01", "q99")):
        is_ordinary &= np.array(statistics.get(low, 0)) <= 0
        is_ordinary &= np.array(statistics.get(high, 0)) >= 0
    return list(np.where(is_ordinary & key.startswith("observation."), 0.0, mean).tolist())


def has_user_code(config: ingest.Config) -> bool:
    """Tells whether a hook, a transform or `rescale` may change the stored numbers."""
    sample, datasets = config.sample, config.mixture.datasets
    return bool(sample.hook or sample.transforms or any(d.transform or d.rescale for d in datasets))


def camera_statistics(cfg: Any, meta: Any) -> dict[str, dict[str, torch.Tensor]]:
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


def _computed(meta: Any, config: ingest.Config) -> Statistics:
    found = ingest.pooled_statistics(_with_needed_windows(config), _QUANTILES)
    for key, own in found.items():
        zeros = [0.0] * (meta.features[key]["shape"][-1] - len(own["mean"]))
        found[key] = {name: [v] if name == "count" else v + zeros for name, v in own.items()}
    return found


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


def _of_checkpoint(cfg: Any, meta: Any) -> Statistics:
    """Reads the statistics of a checkpoint's normaliser, which a resumed run goes on with."""
    from safetensors.numpy import load_file

    found: Statistics = {}
    streams = {cfg.rename_map.get(k, k): k for k in meta.features if k not in meta.camera_keys}
    for file in cfg.checkpoint_path.glob("pretrained_model/*_normalizer_processor.safetensors"):
        for path, values in load_file(file).items():
            feature, _, name = path.rpartition(".")
            if key := streams.get(feature):  # A policy may have padded them further.
                width = meta.features[key]["shape"][-1]
                found.setdefault(key, {})[name] = np.atleast_1d(values)[..., :width].tolist()
    return {key: own for key, own in found.items() if {"mean", "std"} <= own.keys()}


def _from_rank_0(compute: Callable[[], Statistics]) -> Statistics:
    """Runs `compute` on rank 0, while the other ranks wait for its result outside any collective.

    The script has rank 0 make its datasets while the others are at a barrier, which NCCL aborts
    after ten minutes. So one more barrier lets them through, and they make up for it afterwards:

        rank 0:  barrier            compute, publish   script's barrier
        others:  script's barrier   wait               barrier
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return compute()
    from accelerate.utils import wait_for_everyone

    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port, is_master=False)
    key = f"ingest/statistics/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if dist.get_rank() == 0:
        wait_for_everyone()
        store.set(key, json.dumps(compute()))
    else:
        store.wait([key], timedelta(days=7))
        wait_for_everyone()
    found: Statistics = json.loads(store.get(key))
    return found
