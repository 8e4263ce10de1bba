"""Edits to an ingest config that make it deliver what GR00T's loader would."""

import itertools
import json
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

import ingest
from ingest.trainers import settings
from ingest.trainers.groot.batches import SIZE_SEPARATOR
from ingest.trainers.launcher import refuse
from ingest.trainers.settings import Tree

logger = logging.getLogger("ingest")


def dataset_entry(path: str, views: list[str]) -> Tree:
    """Returns a dataset's settings for reading it as GR00T does.

    GR00T ignores timestamps, and pairs cameras by their order if it does not find their names.
    """
    dataset: Tree = {"path": path, "align": "row", "skip_timestamp_check": True}
    try:
        stored = list(json.loads(Path(path, "meta/modality.json").read_bytes())["video"])
    except (OSError, ValueError, KeyError, TypeError):  # Opening the dataset reports the fault.
        return dataset
    if len(stored) == len(views) and set(stored) != set(views):
        pairs = {f"video.{a}": f"video.{b}" for a, b in zip(views, stored, strict=True)}
        logger.warning("Warning: As in GR00T, %s's cameras are paired by order: %s", path, pairs)
        dataset["sources"] = pairs
    return dataset


def refuse_processor_settings(config: ingest.Config) -> None:
    """Refuses the settings for work that GR00T's processor does itself."""
    used = {
        f"sample.streams.{name}.{setting}": getattr(stream, setting)
        for name, stream in (config.sample.streams or {}).items()
        for setting in ("pad_to", "optional", "poses")
    }
    refuse(
        used | {"a dataset's poses": any(dataset.poses for dataset in config.mixture.datasets)},
        "GR00T's processor pads and makes poses relative, and needs all streams. Remove it.",
    )


def use_tasks_as_text(tree: Tree, language: str) -> list[bool]:
    """Returns for each dataset whether its text is the task, and edits `tree` to suit.

    Every sample has its task, so such a dataset needs no stream for the text.
    """
    streams, datasets = tree["sample"]["streams"], tree["mixture"]["datasets"]
    if language not in streams:
        return [True] * len(datasets)
    config = ingest.parse_config(tree)
    is_task = [config.sources_of(d, language)[0].key == "task" for d in config.mixture.datasets]
    for dataset in itertools.compress(datasets, is_task):
        dataset.get("sources", {}).pop(language, None)
    if all(is_task):
        del streams[language]
    elif any(is_task):
        source = streams[language].get("source") or language
        for dataset in itertools.compress(datasets, np.logical_not(is_task)):  # These must have it.
            dataset.setdefault("sources", {}).setdefault(language, source)
        streams[language] |= {"source": None, "optional": True}
    return is_task


def single_dataset(config: ingest.Config, index: int) -> ingest.Config:
    """Returns the config with one dataset, and without the streams that are only for others."""
    sources, streams = config.mixture.datasets[index].sources, config.sample.streams or {}
    kept = {name: s for name, s in streams.items() if name in sources or not s.optional}
    return settings.single_dataset(config, index).replace({"sample.streams": kept})


def without_cameras(config: ingest.Config) -> ingest.Config:
    """Removes the cameras for computing statistics, unless the user's code may need them."""
    if config.sample.hook or config.sample.transforms:
        return config
    kept = {k: s for k, s in (config.sample.streams or {}).items() if not k.startswith("video.")}
    return settings.replace_streams(config, kept)


def split_by_size(tree: Tree, cameras: list[str]) -> list[dict[str, str]]:
    """Gives a camera an optional stream for each frame size, if the datasets have several.

    A stream has one size, and only GR00T's processor may resize. This edits `tree` in place.

    Returns:
        Each distinct mapping from cameras to streams that some dataset has.
    """
    datasets = tree["mixture"]["datasets"]
    plain = settings.without_rules(ingest.parse_config(tree)).replace({"sample.transforms": []})
    singles = (single_dataset(plain, index) for index in range(len(datasets)))
    shapes = [ingest.describe(single, split="all")["shapes"] for single in singles]
    streams, mappings = tree["sample"]["streams"], [{c: c for c in cameras} for _ in datasets]
    for camera in cameras:
        names = ["{}{}{}x{}".format(camera, SIZE_SEPARATOR, *s[camera][-2:]) for s in shapes]
        if len(set(names)) > 1:
            stream = streams.pop(camera)
            streams |= {name: stream | {"source": None, "optional": True} for name in names}
            for dataset, name, mapping in zip(datasets, names, mappings, strict=True):
                sources = dataset.setdefault("sources", {})
                sources[name] = sources.pop(camera, None) or stream.get("source") or camera
                mapping[camera] = name
    return list({tuple(mapping.values()): mapping for mapping in mappings}.values())


def stock_weights(config: ingest.Config, data: Any) -> dict[str, float]:
    """Returns the weights that GR00T derives from its shard counts, for `Config.replace`."""
    alpha, changes = 1 if data.ds_weights_alpha is None else data.ds_weights_alpha, {}
    for index, dataset in enumerate(ingest.describe(config)["datasets"]):
        pieces = dataset["episodes"] * int(1 / data.episode_sampling_rate)
        shards = min(math.ceil(dataset["frames"] / data.shard_size), pieces)
        changes[f"mixture.datasets.{index}.weight"] = shards**alpha
    return changes
