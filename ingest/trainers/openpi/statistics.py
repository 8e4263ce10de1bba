"""Chooses the statistics that openpi normalises with, and computes them where none fit."""

import dataclasses
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ingest.trainers.distributed import compute_on_rank_0
from ingest.trainers.launcher import refuse
from ingest.trainers.openpi.data import TrainingData
from ingest.trainers.options import NO_SERVING
from ingest.trainers.settings import stored_sources

logger = logging.getLogger("ingest")
MAX_FRAMES = 1 << 18  # openpi's transforms run on one frame at a time.
NAMES = "mean", "std", "q01", "q99"
_COMPARED_FRAMES = 1 << 14


def set_statistics(
    data: TrainingData, checkpoint: Path | None = None, *, all_ranks: bool = False
) -> None:
    """Puts the statistics into `data.data_config`, which openpi saves in each checkpoint.

    Args:
        data: What to train on.
        checkpoint: The checkpoint that is resumed, whose statistics are kept.
        all_ranks: Whether all ranks make this call, and so can share rank 0's result.
    """

    def find() -> dict[str, Any]:
        return (checkpoint and _read_checkpoint(checkpoint)) or _load_or_compute(data)

    stats = compute_on_rank_0(find) if all_ranks else find()
    asset_id = data.data_config.asset_id or "mixture"
    data.data_config = dataclasses.replace(data.data_config, norm_stats=stats, asset_id=asset_id)


def write_assets(data: TrainingData, max_frames: int) -> None:
    """Computes and saves the statistics, as openpi's compute_norm_stats.py does."""
    refuse(
        {"--ingest.* flags that change the numbers here": changes_numbers(data)},
        "Other runs would use the file too. Such statistics are computed when training starts.",
    )
    folder = data.train_config.assets_dirs / data.data_config.repo_id
    _save(_compute(data, max_frames), folder)


def changes_numbers(data: TrainingData) -> bool:
    """Tells whether our settings deliver other numbers than the one dataset holds."""
    config = data.config
    (first, *others), sample = config.mixture.datasets, config.sample
    streams = sample.streams or {}
    numbers = [key for key in streams if key not in data.cameras]
    is_remapped = any(stored_sources(config, 0, key) != [(key, None)] for key in numbers)
    is_resampled = sample.fps not in (None, "native")
    is_padded = data.options.serve == NO_SERVING and any(s.pad_to for s in streams.values())
    if others or first.transform or first.rescale or is_remapped or is_resampled or is_padded:
        return True
    if not (sample.hook or sample.transforms):
        return False
    plain = config.replace({"sample.hook": None, "sample.transforms": []})
    ours, stored = (data.measure(c, _COMPARED_FRAMES) for c in (config, plain))
    return not all(
        np.array_equal(ours[key][name], stored[key][name]) for key in ours for name in NAMES
    )


def _read_checkpoint(checkpoint: Path) -> dict[str, Any] | None:
    from openpi.shared import normalize

    file = next(checkpoint.glob("assets/**/norm_stats.json"), None)
    return dict(normalize.load(file.parent)) if file else None


def _load_or_compute(data: TrainingData) -> dict[str, Any]:
    """Returns the config's stored statistics if they describe what we deliver, or new ones."""
    config, stats = data.train_config, data.data_config.norm_stats
    if data.options.config or changes_numbers(data):
        if stats is not None:
            logger.warning("The config's norm_stats.json is of other data, and is not used.")
        return _compute(data)
    if stats is None:
        assets = config.data.assets.assets_dir
        refuse(
            {f"assets_dir={assets}": assets},
            f"It holds no statistics for {data.data_config.asset_id!r}. Correct or remove it.",
        )
        stats = _compute(data)
        # Other runs use that file too, so it must not be of a selection of the frames.
        if all(override.startswith("loader.") for override in data.options.overrides):
            _save(stats, config.assets_dirs / data.data_config.asset_id)
    return dict(stats)


def _compute(data: TrainingData, max_frames: int = MAX_FRAMES) -> dict[str, Any]:
    from openpi.shared.normalize import NormStats

    logger.warning("Computing the statistics of the state and the actions.")
    measured = data.measure(data.config, max_frames)
    return {key: NormStats(**{name: s[name] for name in NAMES}) for key, s in measured.items()}


def _save(statistics: dict[str, Any], folder: Path) -> None:
    from openpi.shared import normalize

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Several jobs may write it at once.
        normalize.save(scratch, statistics)
        Path(scratch, "norm_stats.json").replace(folder / "norm_stats.json")
    logger.warning("The statistics are in %s.", folder / "norm_stats.json")
