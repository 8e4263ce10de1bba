"""Builds the ingest config and the chain of transforms for an openpi config."""

import dataclasses
import functools
from typing import Any

import numpy as np

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import Sample, SampleMapper, flatten, unpack
from ingest.trainers.launcher import refuse
from ingest.trainers.openpi import samples
from ingest.trainers.openpi.samples import NORMALISED, AsLeRobot, AsServed, WithoutPadding
from ingest.trainers.options import NO_SERVING, Options

_NOT_STREAMS = "task", "index", "episode_index", "frame_index", "task_index"


class TrainingData:
    """A run's data: openpi's `data_config`, and our `config` for the same samples."""

    def __init__(self, train_config: Any, options: Options, batch_size: int) -> None:
        self.train_config, self.options = train_config, options
        data = self.data_config = train_config.data.create(
            train_config.assets_dirs, train_config.model
        )
        refuse(
            {"rlds_data_dir": data.rlds_data_dir, "repo_id='fake'": data.repo_id == "fake"},
            "Choose a config for a LeRobot dataset. To train it on RLDS, add --ingest.config.",
        )
        meta = None if options.config else _download(data.repo_id)
        mixture = meta and {"datasets": [{"path": str(meta.root), "name": meta.repo_id}]}
        base = settings.base_config(options, mixture, batch_size, train_config.seed)
        keys = self._repacked_keys() or list(base.sample.streams or ())
        # With no repacking, the transforms may read any feature.
        keys = keys or list(settings.describe_stored(base)[0]["streams"])
        horizon = range(train_config.model.action_horizon)
        windows = {key: horizon if key in data.action_sequence_keys else None for key in keys}
        self.given = settings.with_streams(base, windows, options, self._unread_keys(keys))
        self.config = self.given  # Only `config` gets sizes that make up for wrong metadata.
        described = ingest.describe(self.config)
        self.cameras = [key for key, kind in described["streams"].items() if kind == "rgb"]
        self.camera_sizes = [dataset["camera_sizes"] for dataset in described["datasets"]]
        if meta:
            # A camera that is read from another one is not resized, as serving would not repeat it.
            streams = self.config.sample.streams or {}
            sizes = self.camera_sizes[0]
            declared = {
                k: [tuple(sizes[k])] for k in sizes if k in streams and not streams[k].source
            }
            self.config = settings.with_stored_sizes(
                self.config, meta, min(meta.episodes), declared
            )

    def make_mapper(self, skip_norm_stats: bool = False) -> SampleMapper:
        """Returns the `map_sample` that runs all of openpi's transforms."""
        from openpi import transforms
        from openpi.training.data_loader import transform_dataset

        data = self.data_config
        before_model = dataclasses.replace(
            data, repack_transforms=self.repack_transforms(), model_transforms=transforms.Group()
        )
        normalised = transform_dataset(
            _IdentityDataset(), before_model, skip_norm_stats=skip_norm_stats
        )
        # openpi normalises padding too, which would make targets far outside the real ones' range.
        first = WithoutPadding(normalised.__getitem__, data.action_sequence_keys, ["actions"], 0)
        stats = {} if skip_norm_stats else data.norm_stats
        widths = {key: stats[key].mean.shape[-1] for key in NORMALISED if key in stats}
        return self._wrap(transforms.compose([first, *data.model_transforms.inputs]), widths)

    def make_loader(
        self,
        config: ingest.Config,
        format: Any,
        skip_norm_stats: bool = False,
        all_ranks: bool = False,
    ) -> ingest.Loader:
        """Makes a loader of `self.config` or a variant of it, by default for this rank alone."""
        ranks: dict[str, Any] = {} if all_ranks else {"rank": 0, "world_size": 1}
        mapper = self.make_mapper(skip_norm_stats)
        return ingest.loader(config, map_sample=mapper, format=format, **ranks)

    def measure(self, config: ingest.Config, max_frames: int) -> dict[str, dict[str, np.ndarray]]:
        """Computes the statistics of the state and the actions, as `Normalize` gets them."""
        from openpi import transforms

        steps = [*self.repack_transforms().inputs, *self.data_config.data_transforms.inputs]
        numbers = functools.partial(samples.finite_numbers, transforms.compose(steps))
        # Padding becomes NaN, which the statistics leave out.
        chain = WithoutPadding(numbers, list(config.sample.streams or ()), NORMALISED, np.nan)
        mapper = self._wrap(chain, {})
        stats = unpack(ingest.pooled_statistics(config, map_sample=mapper, max_frames=max_frames))
        return {key: {name: np.array(v) for name, v in stats[key].items()} for key in NORMALISED}

    def _wrap(self, chain: samples.Chain, widths: dict[str, int]) -> SampleMapper:
        """Wraps a chain so that it gets our samples in the form that it expects."""
        streams = self.config.sample.streams or {}
        is_served = self.options.serve != NO_SERVING
        padded = [key for key, stream in streams.items() if stream.pad_to and is_served]
        optional = [key for key in self.cameras if streams[key].optional]
        served = AsServed(chain, self.config.mixture.names(), optional, padded, widths)
        transform = AsLeRobot(served, self.cameras, self.data_config.prompt_from_task)
        return SampleMapper(transform, self.config.loader.seed)

    def repack_transforms(self) -> Any:
        """Returns openpi's repack transforms, with a step that removes absent cameras."""
        group = self.data_config.repack_transforms
        if not any(stream.optional for stream in (self.config.sample.streams or {}).values()):
            return group
        steps, i = list(group.inputs), int(bool(self._repacked_keys()))
        return dataclasses.replace(group, inputs=[*steps[:i], samples.without_absent, *steps[i:]])

    def _unread_keys(self, keys: list[str]) -> set[str]:
        """Lists the features that are not known to reach the model."""
        actions = self.data_config.action_sequence_keys
        read = self._repacked_keys() or [k for k in keys if k in actions or k.endswith(NORMALISED)]
        return set(keys) - set(read)

    def _repacked_keys(self) -> list[str]:
        """Lists the stored features that the first repack transform reads, if there is one."""
        from openpi.transforms import RepackTransform

        first = next(iter(self.data_config.repack_transforms.inputs), None)
        if not isinstance(first, RepackTransform):
            return []
        generated = (*_NOT_STREAMS, "prompt") if self.data_config.prompt_from_task else _NOT_STREAMS
        taken = (key.removesuffix("_is_pad") for key in flatten(first.structure).values())
        return [key for key in dict.fromkeys(taken) if key not in generated]


def _download(repo_id: str) -> Any:
    """Downloads a dataset's missing files, and returns its metadata."""
    from lerobot.common.datasets.lerobot_dataset import LeRobotDatasetMetadata

    meta = LeRobotDatasetMetadata(repo_id)
    files = [meta.get_data_file_path(number) for number in meta.episodes]
    files += [meta.get_video_file_path(n, key) for n in meta.episodes for key in meta.video_keys]
    if not all((meta.root / file).is_file() for file in files):
        meta.pull_from_repo()
    return meta


class _IdentityDataset:
    """A dataset that returns its index, so that indexing openpi's wrapper runs the transforms."""

    def __getitem__(self, sample: Sample) -> Sample:
        return sample
