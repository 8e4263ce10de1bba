"""A GR00T run's data: the streams of its modality config, its mixture, and their statistics."""

from collections.abc import Callable
from typing import Any

import numpy as np

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import Sample, SampleMapper, TrainerLoader, preserve_generators, unpack
from ingest.trainers.groot import batches, edits, statistics
from ingest.trainers.launcher import refuse
from ingest.trainers.options import Options
from ingest.trainers.serving import refuse_robot_choice, require_stock_serving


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
        entries = [edits.dataset_entry(path, views) for path in listed.dataset_paths]
        batch_size = training.global_batch_size // training.num_gpus
        base = settings.base_config(options, {"datasets": entries}, batch_size, data.seed)
        given = settings.with_streams(base, self._windows(), options)
        edits.refuse_processor_settings(given)

        tree = settings.as_tree(given)
        tree["sample"]["fps"] = given.sample.fps or "native"
        from_task = edits.use_tasks_as_text(tree, self.language)
        prompts = [dataset.prompts for dataset in given.mixture.datasets]
        self.step_fields = batches.StepFields(self.modalities, from_task, prompts)
        self._sizes = edits.split_by_size(tree, [f"video.{view}" for view in views])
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
        self.has_stock_weights = has_alpha or not (is_weighted or options.config)
        config = ingest.parse_config(tree)
        needs_weights = self.has_stock_weights and len(datasets) > 1
        weights = edits.stock_weights(config, data) if needs_weights else {}
        self.config, self._options = config.replace(weights), options
        self.to_record = given.replace(weights)  # This one can be given as --ingest.config.
        self._described = ingest.describe(self.config)
        self.datasets: list[dict[str, Any]] = self._described["datasets"]
        self._statistics: dict[int, statistics.Statistics] = {}

    def require_servable(self) -> None:
        """Refuses what changes the inputs or the actions, as GR00T's processor cannot repeat it."""
        has_size = any(stream.size for stream in (self.config.sample.streams or {}).values())
        require_stock_serving(self.config, self._options, {"a camera's size": has_size})

    def merged_statistics(self) -> statistics.Statistics:
        """Merges the statistics of all datasets that have a share."""
        shares = {i: d["share"] for i, d in enumerate(self.datasets) if d["share"]}
        if len(shares) > 1:
            numbers = edits.without_cameras(self._all_frames)
            statistics.check_units(numbers, self.modalities)
        return statistics.merge([*map(self.dataset_statistics, shares)], [*shares.values()])

    def dataset_statistics(self, index: int) -> statistics.Statistics:
        if index not in self._statistics:
            frames, samples = (
                edits.without_cameras(edits.single_dataset(config, index))
                for config in (self._all_frames, self.config)
            )
            self._statistics[index] = statistics.compute(frames, samples, self.modalities)
        return self._statistics[index]

    def uses_all_frames(self, index: int) -> bool:
        """Tells whether a dataset's statistics count each stored frame once."""
        single = edits.single_dataset(self._all_frames, index)
        if single.mixture.frame_weight or single.mixture.datasets[0].frame_weight:
            return False
        return bool(ingest.describe(single)["frames"] == self.datasets[index]["stored_frames"])

    def loader_factory(self, processor: Any, step: Any) -> Callable[..., TrainerLoader]:
        """Returns a function like `ingest.loader`, for batches as GR00T's collator makes them.

        Args:
            processor: GR00T's, with its statistics set.
            step: Makes a `VLAStepData` of this embodiment.

        Raises:
            SetupError: The collator gives other batches than we would make in its place.
        """
        process = batches.ProcessSample(processor, step, self.step_fields)
        with preserve_generators():
            examples = [process(self._noise_sample(sizes)) for sizes in self._sizes]
            examples.append(process(self._noise_sample(self._sizes[0], "A text of another length")))
        collator = batches.SplitCollator(processor.collator, examples)
        mapper = SampleMapper(batches.WorkerTransform(process, collator), self.config.loader.seed)

        def make_loader(config: ingest.Config, **arguments: Any) -> TrainerLoader:
            ours = ingest.loader(config, map_sample=mapper, **arguments)
            return TrainerLoader(ours, lambda batch: collator.join(unpack(batch)))

        return make_loader

    def _windows(self) -> settings.Windows:
        windows: dict[str, list[int] | None] = {
            f"{modality}.{key}": self.modalities[modality].delta_indices
            for modality in ("video", "state", "action")
            for key in self.modalities[modality].modality_keys
        }
        return windows if self.language == "task" else windows | {self.language: None}

    def _noise_sample(self, cameras: dict[str, str], text: str = "Text") -> Sample:
        """Makes a random sample. `cameras` has the stream whose frame size each camera gets."""
        random, shapes = np.random.default_rng(0), self._described["shapes"]
        sample: Sample = {
            name: random.uniform(size=shapes[name])
            for name, kind in self._described["streams"].items()
            if kind == "number"
        }
        sample |= {k: random.integers(0, 256, shapes[v], np.uint8) for k, v in cameras.items()}
        return sample | {self.language: text, "task": text, "dataset_index": 0}
