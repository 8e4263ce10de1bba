"""Refuses settings that change a policy's inputs or actions in ways that serving cannot repeat."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np

import ingest
from ingest.trainers.launcher import refuse
from ingest.trainers.options import NO_SERVING, Options

logger = logging.getLogger("ingest")
_TRIAL_SAMPLES = 8  # Per dataset.


def refuse_unservable(
    config: ingest.Config, options: Options, others: Mapping[str, object]
) -> bool:
    """Refuses the user's code, relative poses, and those of `others` whose values are true.

    A resumed run only gets a warning, since it must continue with the settings it began with.

    Returns:
        Whether the checkpoints can be served with no help from the user.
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


def require_stock_serving(
    config: ingest.Config, options: Options, others: Mapping[str, object]
) -> None:
    """Extends `refuse_unservable` to crops, turns and rescales, for a stock checkpoint."""
    if options.serve == NO_SERVING:
        return
    datasets = dict(zip(config.mixture.names(), config.mixture.datasets, strict=True))
    rescaled = [name for name, dataset in datasets.items() if dataset.rescale]
    settings = {
        **others,
        "sample.transforms that crop, or that are not random": centre_crops(config) != {},
        "the rotate or flip of a dataset's pictures": turns_pictures(config),
        "a rescale of every dataset": len(rescaled) == len(datasets),
    }
    refuse_unservable(config, options, settings)
    if rescaled:
        logger.warning(
            "Warning: The checkpoints take and give the units of the datasets without a rescale. "
            "To serve the robot of %s, convert its state and its actions yourself.",
            " or ".join(map(repr, rescaled)),
        )


def turns_pictures(config: ingest.Config) -> bool:
    """Tells whether a robot's frames must be rotated or flipped to look like those of training."""
    return any(p.rotate or p.flip for d in config.mixture.datasets for p in d.pictures.values())


def refuse_robot_choice(options: Options, remedy: str) -> None:
    """Refuses `--ingest.serve=DATASET`, which only LeRobot's launcher supports."""
    refuse({f"--ingest.serve={options.serve}": options.serve not in (None, NO_SERVING)}, remedy)


def centre_crops(config: ingest.Config) -> dict[str, list[int]] | None:
    """Tries `sample.transforms` on a few samples as in validation, where the random ones are off.

    Returns:
        The height and width of each camera whose centre they cut out, as `RandomCrop` does. None if
        they change anything else, or if only the workers can import them.
    """
    crops: dict[str, list[int]] = {}
    try:
        for after, before in _trial_pairs(config) if config.sample.transforms else ():
            for key, value in before.items():
                if np.shape(value) != np.shape(after[key]) and np.ndim(value) >= 3:
                    crops[key] = list(after[key].shape[-2:])
                    value = value[(..., *centre_slices(value.shape[-2:], crops[key]))]
                is_float = np.asarray(value).dtype.kind == "f"
                if not np.array_equal(value, after[key], equal_nan=is_float):
                    return None
    except ingest.ConfigError:
        if config.loader.runtime_env:
            return None
        raise
    return crops


def centre_slices(shape: Sequence[int], size: Sequence[int]) -> list[slice]:
    """Returns the rows and columns that `RandomCrop` keeps outside training."""
    starts = [(whole - part + 1) // 2 for whole, part in zip(shape, size, strict=True)]
    return [slice(start, start + part) for start, part in zip(starts, size, strict=True)]


def _trial_pairs(config: ingest.Config) -> Iterator[tuple[Any, Any]]:
    """Holds out an episode of each dataset, and yields its samples with and without transforms."""
    changes: dict[str, Any] = {"loader.decode_device": "cpu", "loader.frame_cache_gb": 0}
    plain = config.replace(changes | {"sample.transforms": []})
    samples = ingest.dataset(plain, split="all")
    for number, indices in enumerate(_trial_indices(plain, "all")):
        for index in indices:
            with suppress(ingest.DataError):  # The run will report it, or skip it.
                episode = int(samples[index]["episode_index"])
                changes[f"mixture.datasets.{number}.validation_episodes"] = [episode]
                break
    after, before = (
        ingest.dataset(c.replace(changes), split="validation") for c in (config, plain)
    )
    for indices in _trial_indices(plain.replace(changes), "validation"):
        for index in indices:
            with suppress(ingest.DataError):
                yield after[index], before[index]


def _trial_indices(config: ingest.Config, split: Literal["all", "validation"]) -> Iterator[Any]:
    """Yields for each dataset a few evenly spaced indices into `ingest.dataset`."""
    start = 0
    for dataset in ingest.describe(config, split=split)["datasets"]:
        frames = dataset["frames"]
        yield (start + np.linspace(0, frames - 1, min(frames, _TRIAL_SAMPLES), dtype=int)).tolist()
        start += frames
