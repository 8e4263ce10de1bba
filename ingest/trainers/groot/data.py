"""A GR00T run's data: the streams of its modality config, its mixture, and their statistics."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import Sample, SampleMapper, TrainerLoader, kept_generators, unpack
from ingest.trainers.groot import settings as groot_config
from ingest.trainers.groot import statistics as groot_statistics
from ingest.trainers.groot.batches import AsStep, Collated, Collation, Modalities, Processed
from ingest.trainers.groot.statistics import Statistics
from ingest.trainers.launcher import refuse
from ingest.trainers.options import Options
from ingest.trainers.serving import NO_SERVING, centre_crops, refuse_unservable
from ingest.trainers.settings import as_tree

logger = logging.getLogger("ingest")


class Data:
    """`config` is ours for the samples of a GR00T `Config`, whose datasets have one embodiment."""

    def __init__(self, config: Any, options: Options) -> None:
        data, training = config.data, config.training
        (listed,) = data.datasets
        self.tag: str = listed.embodiment_tag
        self.modalities: Modalities = data.modality_configs[self.tag]
        refuse(
            {"a modality config with 'mask'": "mask" in self.modalities},
            "It reads no segmentation masks. Remove them, or train with GR00T's own script.",
        )
        refuse(
            {f"--ingest.serve={options.serve}": options.serve not in (None, NO_SERVING)},
            "GR00T's checkpoint serves all its datasets alike. Remove it.",
        )
        if not (options.config or listed.dataset_paths):
            raise ingest.ConfigError("There is no dataset. Give --dataset-path or --ingest.config.")
        views = self.modalities["video"].modality_keys
        by_flags = [groot_config.as_groot_reads(path, views) for path in listed.dataset_paths]
        batch_size = training.global_batch_size // training.num_gpus
        base = settings.base_config(options, {"datasets": by_flags}, batch_size, data.seed)
        given = settings.with_streams(base, self._windows(), options)
        groot_config.refuse_groots_own(given)

        tree = as_tree(given)
        tree["sample"]["fps"] = given.sample.fps or "native"
        from_task = groot_config.text_from_task(tree, self.modalities["language"].modality_keys[0])
        prompts = [dataset.prompts for dataset in given.mixture.datasets]
        self.as_step = AsStep(self.modalities, from_task, prompts)
        self._sizes = groot_config.split_by_size(tree, [f"video.{view}" for view in views])
        self._all_frames = ingest.parse_config(tree)

        datasets, steps = tree["mixture"]["datasets"], self.modalities["action"].delta_indices
        for dataset in datasets:  # In GR00T, no action chunk is padded.
            dataset["drop_last"] = max(dataset.get("drop_last", 0), max(steps) - min(steps))
        is_weighted = any(dataset.get("weight") is not None for dataset in datasets)
        has_alpha = data.ds_weights_alpha is not None
        refuse(
            {"--ds-weights-alpha beside the datasets' weights": is_weighted and has_alpha},
            "Remove one or the other.",
        )
        self.has_groots_weights = has_alpha or not (is_weighted or options.config)
        weights = []
        if self.has_groots_weights and len(datasets) > 1:
            weights = groot_config.weights_by_shards(ingest.parse_config(tree), data)
        self.config = ingest.parse_config(tree, weights)
        self.to_record = ingest.parse_config(given, weights)  # It serves as --ingest.config.
        self._described = ingest.describe(self.config)
        self.datasets: list[dict[str, Any]] = self._described["datasets"]
        self._of_datasets: dict[int, Statistics] = {}

    def require_servable(self, options: Options) -> None:
        """Refuses what changes the inputs or the actions, as GR00T's processor cannot repeat it."""
        if options.serve == NO_SERVING:
            return
        config, names = self.config, self.config.mixture.names()
        rescaled = [names[at] for at, own in enumerate(config.mixture.datasets) if own.rescale]
        others = {
            "a camera's size": any(own.size for own in (config.sample.streams or {}).values()),
            "sample.transforms that crop, or that are not random": centre_crops(config) != {},
            "a rescale of every dataset": len(rescaled) == len(self.datasets),
        }
        refuse_unservable(config, options, others)
        if rescaled:
            logger.warning(
                "Warning: The checkpoints take and give the units of the datasets without a "
                "rescale. To serve the robot of %s, convert its state and its actions yourself.",
                " or ".join(map(repr, rescaled)),
            )

    def statistics(self) -> Statistics:
        """Those of all datasets that have a share."""
        shares = {n: own["share"] for n, own in enumerate(self.datasets) if own["share"]}
        if len(shares) > 1:
            groot_statistics.check_units(
                groot_config.for_numbers(self._all_frames), self.modalities
            )
        return groot_statistics.merged(list(map(self.statistics_of, shares)), [*shares.values()])

    def statistics_of(self, number: int) -> Statistics:
        if number not in self._of_datasets:
            frames, samples = (
                groot_config.for_numbers(ingest.parse_config(groot_config.only(config, number)))
                for config in (self._all_frames, self.config)
            )
            found = groot_statistics.of_dataset(frames, samples, self.modalities)
            self._of_datasets[number] = found
        return self._of_datasets[number]

    def uses_all_frames(self, number: int) -> bool:
        """Whether a dataset's statistics count each stored frame once."""
        alone = ingest.parse_config(groot_config.only(self._all_frames, number))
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
        process = Processed(processor, step, self.as_step)
        with kept_generators():
            examples = [process(self._noise(sizes)) for sizes in self._sizes]
            examples.append(process(self._noise(self._sizes[0], "A text of another length")))
        collation = Collation(processor.collator, examples)
        in_workers = SampleMapper(Collated(process, collation), self.config.loader.seed)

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
        language = self.modalities["language"].modality_keys[0]
        return sample | {language: text, "task": text, "dataset_index": 0}
