"""A GR00T run's data: the streams of its modality config, its mixture, and their statistics."""

import json
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ingest
from ingest.trainers import groot_statistics, settings
from ingest.trainers.batches import InWorkers, Sample, TrainerLoader, kept_generators, unpack
from ingest.trainers.groot_batches import (
    OF_SIZE,
    AsStep,
    Collated,
    Collation,
    Modalities,
    Processed,
)
from ingest.trainers.groot_statistics import Statistics
from ingest.trainers.launcher import refuse
from ingest.trainers.options import Options
from ingest.trainers.settings import Tree, as_tree

logger = logging.getLogger("ingest")
_NOT_SERVED = "size", "pad_to", "optional", "poses"


class Data:
    """`config` is ours for the samples of a GR00T `Config`, whose datasets have one embodiment."""

    def __init__(self, groot_config: Any, options: Options) -> None:
        data, training = groot_config.data, groot_config.training
        (listed,) = data.datasets
        self.tag: str = listed.embodiment_tag
        self.modalities: Modalities = data.modality_configs[self.tag]
        refuse(
            {"a modality config with 'mask'": "mask" in self.modalities},
            "It reads no segmentation masks. Remove them, or train with GR00T's own script.",
        )
        if not (options.config or listed.dataset_paths):
            raise ingest.ConfigError("There is no dataset. Give --dataset-path or --ingest.config.")
        views = self.modalities["video"].modality_keys
        own = {"datasets": [_as_groot_reads(path, views) for path in listed.dataset_paths]}
        batch_size = training.global_batch_size // training.num_gpus
        base = settings.base_config(options, own, batch_size, data.seed)
        tree = as_tree(settings.with_streams(base, self._windows(), options))
        tree["sample"]["fps"] = tree["sample"].get("fps") or "native"
        given = ingest.parse_config(tree)
        _refuse_unserved(given)
        self._sizes = _split_by_size(tree, [f"video.{view}" for view in views])
        self._all_frames = ingest.parse_config(tree)

        steps = self.modalities["action"].delta_indices
        for dataset in tree["mixture"]["datasets"]:  # In GR00T, no action chunk is padded.
            dataset["drop_last"] = max(dataset.get("drop_last", 0), max(steps) - min(steps))
        is_weighted = any(own.get("weight") is not None for own in tree["mixture"]["datasets"])
        has_alpha = data.ds_weights_alpha is not None
        refuse(
            {"--ds-weights-alpha beside the datasets' weights": is_weighted and has_alpha},
            "Remove one or the other.",
        )
        self.has_groots_weights = has_alpha or not (is_weighted or options.config)
        if self.has_groots_weights and len(tree["mixture"]["datasets"]) > 1:
            _weigh(tree, data)
        self.config = ingest.parse_config(tree)
        weighted = as_tree(given)
        for dataset, own in zip(
            weighted["mixture"]["datasets"], self.config.mixture.datasets, strict=True
        ):
            dataset["weight"] = own.weight
        self.to_record = ingest.parse_config(weighted)  # It serves as --ingest.config.
        self._described = ingest.describe(self.config)
        self.datasets: list[dict[str, Any]] = self._described["datasets"]
        self._of_datasets: dict[int, Statistics] = {}

    def statistics(self) -> Statistics:
        """Those of all datasets that have a share."""
        shares = {n: own["share"] for n, own in enumerate(self.datasets) if own["share"]}
        if len(shares) > 1:
            groot_statistics.check_units(_for_numbers(self._all_frames), self.modalities)
        return groot_statistics.merged(list(map(self.statistics_of, shares)), [*shares.values()])

    def statistics_of(self, number: int) -> Statistics:
        if number not in self._of_datasets:
            frames, samples = (
                _for_numbers(ingest.parse_config(_only(config, number)))
                for config in (self._all_frames, self.config)
            )
            found = groot_statistics.of_dataset(frames, samples, self.modalities)
            self._of_datasets[number] = found
        return self._of_datasets[number]

    def uses_all_frames(self, number: int) -> bool:
        """Whether a dataset's statistics count each stored frame once."""
        alone = ingest.parse_config(_only(self._all_frames, number))
        if alone.mixture.frame_weight or alone.mixture.datasets[0].frame_weight:
            return False
        return bool(ingest.describe(alone)["frames"] == self.datasets[number]["stored_frames"])

    def loaders(self, processor: Any, step: Callable[..., Any]) -> Callable[..., TrainerLoader]:
        """Returns a function like `ingest.loader`, for batches as GR00T's collator makes them.

        Args:
            processor: GR00T's, with its statistics set.
            step: Makes a `VLAStepData` of this embodiment.

        Raises:
            SetupError: The collator gives other batches than we would make in its place.
        """
        prompts = [dataset.prompts for dataset in self.config.mixture.datasets]
        process = Processed(processor, step, AsStep(self.modalities, prompts))
        with kept_generators():
            examples = [process(self._noise(sizes)) for sizes in self._sizes]
            examples.append(process(self._noise(self._sizes[0], "A text of another length")))
        collation = Collation(processor.collator, examples)
        in_workers = InWorkers(Collated(process, collation), self.config.loader.seed)

        def loader(config: ingest.Config, **arguments: Any) -> TrainerLoader:
            ours = ingest.loader(config, map_sample=in_workers, **arguments)
            return TrainerLoader(ours, lambda batch: collation.join(unpack(batch)))

        return loader

    def _windows(self) -> settings.Windows:
        windows: dict[str, list[int] | None] = {
            f"{modality}.{key}": self.modalities[modality].delta_indices
            for modality in ("video", "state", "action")
            for key in self.modalities[modality].modality_keys
        }
        language = self.modalities["language"].modality_keys[0]
        return windows if language == "task" else windows | {language: None}

    def _noise(self, cameras: dict[str, str], text: str = "Text") -> Sample:
        """A made-up sample of a dataset whose frames are in these streams, by camera."""
        random, shapes = np.random.default_rng(0), self._described["shapes"]
        sample: Sample = {
            name: random.uniform(size=shapes[name])
            for name, kind in self._described["streams"].items()
            if kind == "number"
        }
        sample |= {k: random.integers(0, 256, shapes[v], np.uint8) for k, v in cameras.items()}
        return sample | {self.modalities["language"].modality_keys[0]: text, "dataset_index": 0}


def _as_groot_reads(path: str, views: list[str]) -> Tree:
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


def _refuse_unserved(config: ingest.Config) -> None:
    streams = config.sample.streams or {}
    refuse(
        {f"sample.streams.{n}.{s}": getattr(streams[n], s) for n in streams for s in _NOT_SERVED}
        | {"a dataset's poses": any(dataset.poses for dataset in config.mixture.datasets)},
        "GR00T's processor could not repeat it when serving. Remove it: the processor resizes, "
        "pads and makes poses relative, and datasets may have frames of unlike sizes.",
    )


def _only(config: ingest.Config, number: int) -> Tree:
    """The config with one of its datasets."""
    tree = as_tree(config)
    own = {"name": config.mixture.names()[number], "weight": None}
    dataset = tree["mixture"]["datasets"][number] | own
    tree["mixture"]["datasets"] = [dataset]
    streams = tree["sample"]["streams"]
    for name in [name for name in streams if OF_SIZE in name and name not in dataset["sources"]]:
        del streams[name]
    return tree


def _for_numbers(config: ingest.Config) -> ingest.Config:
    """The config without its cameras, unless the user's code may need them."""
    if config.sample.hook or config.sample.transforms:
        return config
    tree = as_tree(config)
    datasets = tree["mixture"]["datasets"]
    for by_stream in (tree["sample"]["streams"], *(own.get("sources", {}) for own in datasets)):
        for name in [name for name in by_stream if name.startswith("video.")]:
            del by_stream[name]
    return ingest.parse_config(tree)


def _split_by_size(tree: Tree, cameras: list[str]) -> list[dict[str, str]]:
    """Gives a camera an optional stream for each frame size, if the datasets have several.

    A stream has one size, and only GR00T's processor is to resize.

    Returns:
        Each distinct way in which a dataset's cameras are in streams.
    """
    config, datasets = ingest.parse_config(tree), tree["mixture"]["datasets"]
    shapes = []
    for number in range(len(datasets)):
        alone = _only(config, number)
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


def _weigh(tree: Tree, data: Any) -> None:
    """Sets the weights of GR00T's `DataConfig`, which counts a dataset's length in shards."""
    described, alpha = ingest.describe(ingest.parse_config(tree)), data.ds_weights_alpha
    for dataset, own in zip(tree["mixture"]["datasets"], described["datasets"], strict=True):
        pieces = own["episodes"] * int(1 / data.episode_sampling_rate)
        shards = min(math.ceil(own["frames"] / data.shard_size), pieces)
        dataset["weight"] = shards ** (1 if alpha is None else alpha)
