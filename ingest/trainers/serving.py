"""Refuses the settings that change a policy's inputs or actions in ways no checkpoint can redo."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

import ingest
from ingest.trainers.options import Options
from ingest.trainers.settings import as_tree

logger = logging.getLogger("ingest")
NO_SERVING = "none"
_TRIED = 8  # Samples of each dataset.


def refuse_unservable(
    config: ingest.Config, options: Options, others: Mapping[str, object]
) -> bool:
    """Refuses the user's code and relative poses, and those of `others` whose values are true.

    A resumed run only gets a warning, since it must go on as it began.

    Returns:
        Whether the checkpoints serve by themselves.
    """
    datasets, streams = config.mixture.datasets, config.sample.streams or {}
    settings = {
        "sample.hook": config.sample.hook,
        "a dataset's transform": any(dataset.transform for dataset in datasets),
        "poses": any(d.poses for d in datasets) or any(s.poses for s in streams.values()),
        **others,
    }
    used = [name for name, value in settings.items() if value]
    if options.serve == NO_SERVING or not used:
        return options.serve != NO_SERVING
    if not options.state:
        raise ingest.ConfigError(
            f"A checkpoint cannot redo {' or '.join(used)} when it is served. Remove it, or add "
            f"--ingest.serve={NO_SERVING} and apply it yourself, as ingest.Preprocessor does. For "
            "units, use a dataset's rescale."
        )
    logger.warning("Warning: To serve these checkpoints, apply %s yourself.", " and ".join(used))
    return False


def centre_crops(config: ingest.Config) -> dict[str, list[int]] | None:
    """What `sample.transforms` do outside training, where the random ones are off.

    Returns:
        The size of each camera whose centre they cut out, as `RandomCrop` does. None if they change
        anything else in a few samples of each dataset, or if only the workers can import them.
    """
    if not config.sample.transforms:
        return {}
    try:
        return _crops_in(_with_and_without_transforms(config))
    except ingest.ConfigError:
        if config.loader.runtime_env:
            return None
        raise


def _crops_in(pairs: Iterator[tuple[Any, Any]]) -> dict[str, list[int]] | None:
    crops: dict[str, list[int]] = {}
    for after, before in pairs:
        for key, value in before.items():
            if np.shape(value) != np.shape(after[key]) and np.ndim(value) >= 3:
                crops[key] = list(after[key].shape[-2:])
                value = value[(..., *centre(value.shape[-2:], crops[key]))]
            is_float = np.asarray(value).dtype.kind == "f"
            if not np.array_equal(value, after[key], equal_nan=is_float):
                return None
    return crops


def centre(shape: Sequence[int], size: Sequence[int]) -> list[slice]:
    """The rows and columns that `RandomCrop` keeps outside training."""
    starts = [(whole - part + 1) // 2 for whole, part in zip(shape, size, strict=True)]
    return [slice(start, start + part) for start, part in zip(starts, size, strict=True)]


def _with_and_without_transforms(config: ingest.Config) -> Iterator[tuple[Any, Any]]:
    """Makes samples as validation does, of an episode of each dataset that is held out for this."""
    tree = as_tree(ingest.parse_config(config, ["loader.decode_device=cpu"]))
    tree["loader"] |= {"frame_cache_gb": 0}
    no_transforms = ["sample.transforms=[]"]
    plain = ingest.parse_config(tree, no_transforms)
    samples, start = ingest.dataset(plain, split="all"), 0
    described = ingest.describe(plain, split="all")["datasets"]
    for dataset, about in zip(tree["mixture"]["datasets"], described, strict=True):
        for index in _spread(about["frames"]):
            with suppress(ingest.DataError):  # The run will report it, or skip it.
                dataset["validation_episodes"] = [int(samples[start + index]["episode_index"])]
                break
        start += about["frames"]
    after, before = (
        ingest.dataset(ingest.parse_config(tree, overrides), split="validation")
        for overrides in ([], no_transforms)
    )
    start = 0
    for about in ingest.describe(ingest.parse_config(tree), split="validation")["datasets"]:
        for index in _spread(about["frames"]):
            with suppress(ingest.DataError):
                yield after[start + index], before[start + index]
        start += about["frames"]


def _spread(frames: int) -> list[int]:
    return np.linspace(0, frames - 1, min(frames, _TRIED), dtype=int).tolist()
