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
from ingest.trainers.groot.batches import OF_SIZE
from ingest.trainers.launcher import refuse
from ingest.trainers.settings import Tree, as_tree

logger = logging.getLogger("ingest")


def as_groot_reads(path: str, views: list[str]) -> Tree:
    """GR00T ignores timestamps, and pairs cameras by their order if it does not find the names."""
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


def refuse_groots_own(config: ingest.Config) -> None:
    used = {
        f"sample.streams.{name}.{setting}": getattr(stream, setting)
        for name, stream in (config.sample.streams or {}).items()
        for setting in ("pad_to", "optional", "poses")
    }
    refuse(
        used | {"a dataset's poses": any(dataset.poses for dataset in config.mixture.datasets)},
        "GR00T's processor pads and makes poses relative, and needs all streams. Remove it.",
    )


def text_from_task(tree: Tree, language: str) -> list[bool]:
    """For each dataset, whether its text is the task. That is no stream, as every sample has it."""
    streams, datasets = tree["sample"]["streams"], tree["mixture"]["datasets"]
    if language not in streams:
        return [True] * len(datasets)
    config, found = ingest.parse_config(tree), []
    default = (config.sample.streams or {})[language].source
    for dataset, own in zip(datasets, config.mixture.datasets, strict=True):
        sources = own.sources.get(language) or default
        found.append(bool(sources and sources[0].key == "task"))
        if found[-1]:
            dataset.get("sources", {}).pop(language, None)
    if all(found):
        del streams[language]
    elif any(found):
        for dataset in itertools.compress(datasets, np.logical_not(found)):  # These must have it.
            dataset.setdefault("sources", {}).setdefault(
                language, streams[language].get("source") or language
            )
        streams[language] |= {"source": None, "optional": True}
    return found


def only(config: ingest.Config, number: int) -> Tree:
    """The config with one of its datasets, and without the streams that are only for others."""
    tree = as_tree(config)
    own = {"name": config.mixture.names()[number], "weight": None}
    dataset = tree["mixture"]["datasets"][number] | own
    tree["mixture"]["datasets"] = [dataset]
    streams = tree["sample"]["streams"]
    for name, stream in list(streams.items()):
        if stream.get("optional") and name not in dataset.get("sources", {}):
            del streams[name]
    return tree


def for_numbers(config: ingest.Config) -> ingest.Config:
    """The config without its cameras, unless the user's code may need them."""
    if config.sample.hook or config.sample.transforms:
        return config
    tree = as_tree(config)
    datasets = tree["mixture"]["datasets"]
    for by_stream in (tree["sample"]["streams"], *(own.get("sources", {}) for own in datasets)):
        for name in [name for name in by_stream if name.startswith("video.")]:
            del by_stream[name]
    return ingest.parse_config(tree)


def split_by_size(tree: Tree, cameras: list[str]) -> list[dict[str, str]]:
    """Gives a camera an optional stream for each frame size, if the datasets have several.

    A stream has one size, and only GR00T's processor is to resize.

    Returns:
        Each distinct way in which a dataset's cameras are in streams.
    """
    config, datasets = ingest.parse_config(tree), tree["mixture"]["datasets"]
    shapes = []
    for number in range(len(datasets)):
        alone = only(config, number)
        alone["mixture"] = settings.without_rules(alone["mixture"])
        alone["sample"]["transforms"] = []
        shapes.append(ingest.describe(ingest.parse_config(alone), split="all")["shapes"])
    streams, in_streams = tree["sample"]["streams"], [{c: c for c in cameras} for _ in datasets]
    for camera in cameras:
        names = ["{}{}{}x{}".format(camera, OF_SIZE, *own[camera][-2:]) for own in shapes]
        if len(set(names)) > 1:
            stream = streams.pop(camera)
            streams |= {name: stream | {"source": None, "optional": True} for name in names}
            for dataset, name, own in zip(datasets, names, in_streams, strict=True):
                sources = dataset.setdefault("sources", {})
                sources[name] = sources.pop(camera, None) or stream.get("source") or camera
                own[camera] = name
    return list({tuple(own.values()): own for own in in_streams}.values())


def weights_by_shards(config: ingest.Config, data: Any) -> list[str]:
    """Overrides with the weights of GR00T's `DataConfig`, which counts lengths in shards."""
    alpha, overrides = 1 if data.ds_weights_alpha is None else data.ds_weights_alpha, []
    for number, own in enumerate(ingest.describe(config)["datasets"]):
        pieces = own["episodes"] * int(1 / data.episode_sampling_rate)
        shards = min(math.ceil(own["frames"] / data.shard_size), pieces)
        overrides.append(f"mixture.datasets.{number}.weight={shards**alpha}")
    return overrides
