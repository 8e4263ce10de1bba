"""Chooses the statistics that openpi normalises with, and computes them where none fit."""

import dataclasses
import logging
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch.distributed as dist

import ingest
from ingest.trainers.launcher import refuse
from ingest.trainers.openpi.data import Data, stored_sources
from ingest.trainers.serving import NO_SERVING

logger = logging.getLogger("ingest")
T = TypeVar("T")
MAX_FRAMES = 1 << 18  # openpi's transforms run on one frame at a time.
NAMES = "mean", "std", "q01", "q99"
_COMPARED_FRAMES = 1 << 14
_LONGEST_WAIT = timedelta(days=7)


def set_statistics(data: Data, checkpoint: Path | None = None, *, all_ranks: bool = False) -> None:
    """Puts them into `data.data_config`, from where openpi writes them into each checkpoint.

    Args:
        data: What to train on.
        checkpoint: The one that is resumed, whose statistics stay.
        all_ranks: All ranks make this call, and get rank 0's result.
    """

    def find() -> dict[str, Any]:
        return (checkpoint and _of_checkpoint(checkpoint)) or _of_data(data)

    found = _from_rank_0(find) if all_ranks else find()
    asset_id = data.data_config.asset_id or "mixture"
    data.data_config = dataclasses.replace(data.data_config, norm_stats=found, asset_id=asset_id)


def write_assets(data: Data, max_frames: int) -> None:
    """Does the job of openpi's compute_norm_stats.py."""
    refuse(
        {"--ingest.* flags that change the numbers here": changes_numbers(data)},
        "Other runs would use the file too. Such statistics are computed when training starts.",
    )
    folder = data.train_config.assets_dirs / data.data_config.repo_id
    _save(_computed(data, max_frames), folder)


def changes_numbers(data: Data) -> bool:
    """Tells whether our settings deliver other numbers than the one dataset holds."""
    config = data.config
    (first, *others), sample = config.mixture.datasets, config.sample
    streams = sample.streams or {}
    numbers = [key for key in streams if key not in data.cameras]
    is_remapped = any(stored_sources(config, 0, key) != [(key, None)] for key in numbers)
    is_resampled = sample.fps not in (None, "native")
    is_padded = data.options.serve == NO_SERVING and any(own.pad_to for own in streams.values())
    if others or first.transform or first.rescale or is_remapped or is_resampled or is_padded:
        return True
    if not (sample.hook or sample.transforms):
        return False
    plain = ingest.parse_config(config, ["sample.hook=null", "sample.transforms=[]"])
    ours, stored = (data.measure(own, _COMPARED_FRAMES) for own in (config, plain))
    return not all(
        np.array_equal(ours[key][name], stored[key][name]) for key in ours for name in NAMES
    )


def _of_checkpoint(checkpoint: Path) -> dict[str, Any] | None:
    from openpi.shared import normalize

    file = next(checkpoint.glob("assets/**/norm_stats.json"), None)
    return dict(normalize.load(file.parent)) if file else None


def _of_data(data: Data) -> dict[str, Any]:
    config, found = data.train_config, data.data_config.norm_stats
    if data.options.config or changes_numbers(data):
        if found is not None:
            logger.warning("The config's norm_stats.json is of other data, and is not used.")
        return _computed(data)
    if found is None:
        assets = config.data.assets.assets_dir
        refuse(
            {f"assets_dir={assets}": assets},
            f"It holds no statistics for {data.data_config.asset_id!r}. Correct or remove it.",
        )
        found = _computed(data)
        # Other runs use that file too, so it must not be of a selection of the frames.
        if all(override.startswith("loader.") for override in data.options.overrides):
            _save(found, config.assets_dirs / data.data_config.asset_id)
    return dict(found)


def _computed(data: Data, max_frames: int = MAX_FRAMES) -> dict[str, Any]:
    from openpi.shared.normalize import NormStats

    logger.warning("Computing the statistics of the state and the actions.")
    measured = data.measure(data.config, max_frames)
    return {key: NormStats(**{name: own[name] for name in NAMES}) for key, own in measured.items()}


def _save(statistics: dict[str, Any], folder: Path) -> None:
    from openpi.shared import normalize

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Jobs may write it at once.
        normalize.save(scratch, statistics)
        Path(scratch, "norm_stats.json").replace(folder / "norm_stats.json")
    logger.warning("The statistics are in %s.", folder / "norm_stats.json")


def _from_rank_0(compute: Callable[[], T]) -> T:
    """The others wait in a Gloo group of its own, since NCCL gives up after ten minutes."""
    # It is left to the script to destroy. Doing that right after a broadcast can deadlock.
    group: Any = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    result: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            result = [compute()]
        except ingest.IngestError as error:  # So that no rank ends with a broken connection.
            result = [error]
    dist.broadcast_object_list(result, 0, group)
    if isinstance(result[0], ingest.IngestError):
        raise result[0]
    found: T = result[0]
    return found
