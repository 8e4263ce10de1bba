"""A GR00T run's data: the streams of its modality config, its mixture, and their statistics."""

import functools
import itertools
import json
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import Sample
from ingest.trainers.groot import batches, statistics
from ingest.trainers.launcher import refuse
from ingest.trainers.options import Options
from ingest.trainers.serving import refuse_robot_choice, require_stock_serving
from ingest.trainers.settings import Tree

logger = logging.getLogger("ingest")


class TrainingData:
    """Our `config` for the samples of a GR00T `Config`, whose datasets have one embodiment."""

    def __init__(self, cfg: Any, options: Options) -> None:
        data, training = cfg.data, cfg.training
        (listed,) = data.datasets
        self.tag: str = listed.embodiment_tag
        self.modalities: batches.Modalities = data.modality_configs[self.tag]
        self.language: str = self.modalities["language"].modality_keys[0]
        refuse(
            {"a modality config with 'mask'": "mask" in self.modalities},
            "It reads no segmentation masks. Remove them, or train with GR00T's own script.",
        )
        refuse_robot_choice(options, "GR00T's checkpoint serves all its datasets alike. Remove it.")
        if not (options.config or listed.dataset_paths):
            raise ingest.ConfigError("There is no dataset. Give --dataset-path or --ingest.config.")
        views = self.modalities["video"].modality_keys
        entries = [_dataset_entry(path, views) for path in listed.dataset_paths]
        batch_size = training.global_batch_size // training.num_gpus
        base = settings.base_config(options, {"datasets": entries}, batch_size, data.seed)
        given = settings.with_streams(base, self._windows(), options)
        _refuse_processor_settings(given)

        tree = settings.as_tree(given)
        tree["sample"]["fps"] = given.sample.fps or "native"
        from_task = _use_tasks_as_text(tree, self.language)
        prompts = [dataset.prompts for dataset in given.mixture.datasets]
        self.step_fields = batches.StepFields(self.modalities, from_task, prompts)
        self._sizes = _split_by_size(tree, [f"video.{view}" for view in views])
        self._all_frames = settings.with_padded_windows(ingest.parse_config(tree))

        datasets, steps = tree["mixture"]["datasets"], self.modalities["action"].delta_indices
        for dataset in datasets:  # In GR00T, no action chunk is padded.
            dataset["drop_last"] = max(dataset.get("drop_last", 0), max(steps) - min(steps))
        is_weighted = any(dataset.get("weight") is not None for dataset in datasets)
        has_alpha = data.ds_weights_alpha is not None
        refuse(
            {"--ds-weights-alpha beside the datasets' weights": is_weighted and has_alpha},
            "Remove one or the other.",
        )
        self.has_stock_weights = has_alpha or not (is_weighted or options.config)
        config = ingest.parse_config(tree)
        needs_weights = self.has_stock_weights and len(datasets) > 1
        weights = _stock_weights(config, data) if needs_weights else {}
        self.config, self._options = config.replace(weights), options
        self.to_record = given.replace(weights)  # This one can be given as --ingest.config.
        self._described = ingest.describe(self.config)
        self.datasets: list[dict[str, Any]] = self._described["datasets"]
        self.dataset_statistics = functools.cache(self._compute_statistics)  # By dataset index.

    def require_servable(self) -> None:
        """Refuses what changes the inputs or the actions, as GR00T's processor cannot repeat it."""
        has_size = any(stream.size for stream in (self.config.sample.streams or {}).values())
        require_stock_serving(self.config, self._options, {"a camera's size": has_size})

    def merged_statistics(self) -> statistics.Statistics:
        """Merges the statistics of all datasets that have a share."""
        shares = {i: d["share"] for i, d in enumerate(self.datasets) if d["share"]}
        if len(shares) > 1:
            numbers = _without_cameras(self._all_frames)
            statistics.check_units(numbers, self.modalities)
        return statistics.merge([*map(self.dataset_statistics, shares)], [*shares.values()])

    def uses_all_frames(self, index: int) -> bool:
        """Tells whether a dataset's statistics count each stored frame once."""
        single = _single_dataset(self._all_frames, index)
        if single.mixture.frame_weight or single.mixture.datasets[0].frame_weight:
            return False
        return bool(ingest.describe(single)["frames"] == self.datasets[index]["stored_frames"])

    def example_samples(self) -> list[Sample]:
        """Returns random samples with every dataset's frame sizes, and texts of two lengths."""
        examples = [self._noise_sample(sizes, "Text") for sizes in self._sizes]
        return [*examples, self._noise_sample(self._sizes[0], "A text of another length")]

    def _compute_statistics(self, index: int) -> statistics.Statistics:
        frames = _without_cameras(_single_dataset(self._all_frames, index))
        samples = _without_cameras(_single_dataset(self.config, index))
        return statistics.compute(frames, samples, self.modalities)

    def _windows(self) -> settings.Windows:
        windows: dict[str, list[int] | None] = {
            f"{modality}.{key}": self.modalities[modality].delta_indices
            for modality in ("video", "state", "action")
            for key in self.modalities[modality].modality_keys
        }
        return windows if self.language == "task" else windows | {self.language: None}

    def _noise_sample(self, cameras: dict[str, str], text: str) -> Sample:
        """Makes a random sample. `cameras` has the stream whose frame size each camera gets."""
        random, shapes = np.random.default_rng(0), self._described["shapes"]
        sample: Sample = {
            name: random.uniform(size=shapes[name])
            for name, kind in self._described["streams"].items()
            if kind == "number"
        }
        sample |= {k: random.integers(0, 256, shapes[v], np.uint8) for k, v in cameras.items()}
        return sample | {self.language: text, "task": text, "dataset_index": 0}


def _dataset_entry(path: str, views: list[str]) -> Tree:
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


def _refuse_processor_settings(config: ingest.Config) -> None:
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


def _use_tasks_as_text(tree: Tree, language: str) -> list[bool]:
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


def _single_dataset(config: ingest.Config, index: int) -> ingest.Config:
    """Returns the config with one dataset, and without the streams that are only for others."""
    sources, streams = config.mixture.datasets[index].sources, config.sample.streams or {}
    kept = {name: s for name, s in streams.items() if name in sources or not s.optional}
    return settings.single_dataset(config, index).replace({"sample.streams": kept})


def _without_cameras(config: ingest.Config) -> ingest.Config:
    """Removes the cameras for computing statistics, unless the user's code may need them.

    They also stay with `whole_windows`, since their windows then help to select the frames.
    """
    if config.sample.hook or config.sample.transforms or config.sample.whole_streams():
        return config
    kept = {k: s for k, s in (config.sample.streams or {}).items() if not k.startswith("video.")}
    return settings.replace_streams(config, kept)


def _split_by_size(tree: Tree, cameras: list[str]) -> list[dict[str, str]]:
    """Gives a camera an optional stream for each frame size, if the datasets have several.

    A stream has one size, and only GR00T's processor may resize. This edits `tree` in place.

    Returns:
        Each distinct mapping from cameras to streams that some dataset has.
    """
    datasets = tree["mixture"]["datasets"]
    plain = settings.without_rules(ingest.parse_config(tree)).replace({"sample.transforms": []})
    singles = (_single_dataset(plain, index) for index in range(len(datasets)))
    shapes = [ingest.describe(single, split="all")["shapes"] for single in singles]
    streams, mappings = tree["sample"]["streams"], [{c: c for c in cameras} for _ in datasets]
    for camera in cameras:
        names = [
            "{}{}{}x{}".format(camera, batches.SIZE_SEPARATOR, *s[camera][-2:]) for s in shapes
        ]
        if len(set(names)) > 1:
            stream = streams.pop(camera)
            streams |= {name: stream | {"source": None, "optional": True} for name in names}
            for dataset, name, mapping in zip(datasets, names, mappings, strict=True):
                sources = dataset.setdefault("sources", {})
                sources[name] = sources.pop(camera, None) or stream.get("source") or camera
                mapping[camera] = name
    return list({tuple(mapping.values()): mapping for mapping in mappings}.values())


def _stock_weights(config: ingest.Config, data: Any) -> dict[str, float]:
    """Returns the weights that GR00T derives from its shard counts, for `Config.replace`."""
    alpha, changes = 1 if data.ds_weights_alpha is None else data.ds_weights_alpha, {}
    for index, dataset in enumerate(ingest.describe(config)["datasets"]):
        pieces = dataset["episodes"] * int(1 / data.episode_sampling_rate)
        shards = min(math.ceil(dataset["frames"] / data.shard_size), pieces)
        changes[f"mixture.datasets.{index}.weight"] = shards**alpha
    return changes
