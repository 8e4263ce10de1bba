"""An openpi config's data: which features it takes, and its transforms."""

import dataclasses
import io
from typing import Any

import av
import numpy as np
import pyarrow.parquet as pq

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import Sample, SampleMapper, flatten, unpack
from ingest.trainers.launcher import refuse
from ingest.trainers.openpi.samples import (
    NORMALISED,
    AsLeRobot,
    AsServed,
    Chain,
    WithoutPadding,
    to_normalise,
    without_absent,
)
from ingest.trainers.options import Options
from ingest.trainers.serving import NO_SERVING

_NOT_STREAMS = "task", "index", "episode_index", "frame_index", "task_index"


class Data:
    """`data_config` is openpi's own, and `config` is ours for the same samples."""

    def __init__(self, train_config: Any, options: Options, batch_size: int) -> None:
        self.train_config, self.options = train_config, options
        data = self.data_config = train_config.data.create(
            train_config.assets_dirs, train_config.model
        )
        refuse(
            {"rlds_data_dir": data.rlds_data_dir, "repo_id='fake'": data.repo_id == "fake"},
            "It reads LeRobot datasets. Choose a config that has one.",
        )
        meta = None if options.config else _downloaded(data.repo_id)
        own = meta and {"datasets": [{"path": str(meta.root), "name": meta.repo_id}]}
        base = settings.base_config(options, own, batch_size, train_config.seed)
        keys = self._repacked() or list(base.sample.streams or self._features(base))
        horizon = range(train_config.model.action_horizon)
        windows = {key: horizon if key in data.action_sequence_keys else None for key in keys}
        # As the user gave it, without the sizes that only make up for wrong metadata.
        self.config = self.given = settings.with_streams(base, windows, options, self._unread(keys))
        described = ingest.describe(self.config)
        self.cameras = [key for key, kind in described["streams"].items() if kind == "rgb"]
        if meta:
            self.config = _with_stored_sizes(self.config, meta, described["shapes"])

    def transform(self, skip_norm_stats: bool = False) -> SampleMapper:
        """Returns the `map_sample` that runs all of openpi's transforms."""
        from openpi import transforms
        from openpi.training.data_loader import transform_dataset

        data = self.data_config
        before_model = dataclasses.replace(
            data, repack_transforms=self.repacking(), model_transforms=transforms.Group()
        )
        normalised = transform_dataset(_Echo(), before_model, skip_norm_stats=skip_norm_stats)
        # openpi normalises padding too, which would make targets far outside the real ones' range.
        first = WithoutPadding(normalised.__getitem__, data.action_sequence_keys, ["actions"], 0)
        found = {} if skip_norm_stats else data.norm_stats
        widths = {key: found[key].mean.shape[-1] for key in NORMALISED if key in found}
        return self._in_workers(transforms.compose([first, *data.model_transforms.inputs]), widths)

    def loader(
        self, config: ingest.Config, skip_norm_stats: bool, **arguments: Any
    ) -> ingest.Loader:
        """`config` is this data's, or a part of it. `arguments` are for `ingest.loader`."""
        return ingest.loader(config, map_sample=self.transform(skip_norm_stats), **arguments)

    def measure(self, config: ingest.Config, max_frames: int) -> dict[str, dict[str, np.ndarray]]:
        """Computes the statistics of the state and the actions, as `Normalize` gets them."""
        from openpi import transforms

        steps = [*self.repacking().inputs, *self.data_config.data_transforms.inputs]
        chain = to_normalise(transforms.compose(steps), list(config.sample.streams or ()))
        in_workers = self._in_workers(chain, {})
        found = unpack(
            ingest.pooled_statistics(config, map_sample=in_workers, max_frames=max_frames)
        )
        return {key: {name: np.array(v) for name, v in found[key].items()} for key in NORMALISED}

    def _in_workers(self, chain: Chain, widths: dict[str, int]) -> SampleMapper:
        streams = self.config.sample.streams or {}
        is_served = self.options.serve != NO_SERVING
        padded = [key for key, stream in streams.items() if stream.pad_to and is_served]
        optional = [key for key in self.cameras if streams[key].optional]
        served = AsServed(chain, self.config.mixture.names(), optional, padded, widths)
        finish = AsLeRobot(served, self.cameras, self.data_config.prompt_from_task)
        return SampleMapper(finish, self.config.loader.seed)

    def repacking(self) -> Any:
        """The repack transforms, after which a sample has no key for a camera that it lacks."""
        group = self.data_config.repack_transforms
        if not any(stream.optional for stream in (self.config.sample.streams or {}).values()):
            return group
        steps, at = list(group.inputs), int(bool(self._repacked()))
        return dataclasses.replace(group, inputs=[*steps[:at], without_absent, *steps[at:]])

    def _features(self, config: ingest.Config) -> list[str]:
        """With no repacking, the transforms may take any feature."""
        return list(settings.streams_by_dataset(config)[0])

    def _unread(self, keys: list[str]) -> set[str]:
        """Lists the features that are not known to reach the model."""
        actions = self.data_config.action_sequence_keys
        read = self._repacked() or [k for k in keys if k in actions or k.endswith(NORMALISED)]
        return set(keys) - set(read)

    def _repacked(self) -> list[str]:
        from openpi.transforms import RepackTransform

        first = next(iter(self.data_config.repack_transforms.inputs), None)
        if not isinstance(first, RepackTransform):
            return []
        made = (*_NOT_STREAMS, "prompt") if self.data_config.prompt_from_task else _NOT_STREAMS
        taken = (key.removesuffix("_is_pad") for key in flatten(first.structure).values())
        return [key for key in dict.fromkeys(taken) if key not in made]


def stored_sources(config: ingest.Config, number: int, stream: str) -> list[tuple[str, Any]]:
    """Returns the stored keys that make up a stream in one dataset, each with its indices."""
    dataset = config.mixture.datasets[number]
    sources = dataset.sources.get(stream) or (config.sample.streams or {})[stream].source
    stored = {new: old for old, new in dataset.rename.items()}
    pairs = [(own.key, own.indices) for own in sources] if sources else [(stream, None)]
    return [(stored.get(key, key), indices) for key, indices in pairs]


def _downloaded(repo_id: str) -> Any:
    """Returns a dataset's metadata, once all its files are on this machine."""
    from lerobot.common.datasets.lerobot_dataset import LeRobotDatasetMetadata

    meta = LeRobotDatasetMetadata(repo_id)
    files = [meta.get_data_file_path(number) for number in meta.episodes]
    files += [meta.get_video_file_path(n, key) for n in meta.episodes for key in meta.video_keys]
    if not all((meta.root / file).is_file() for file in files):
        meta.pull_from_repo()
    return meta


def _with_stored_sizes(config: ingest.Config, meta: Any, shapes: dict[str, Any]) -> ingest.Config:
    """Gives cameras the size of their first frame, as openpi never looks at the declared one."""
    tree, episode = settings.as_tree(config), min(meta.episodes)
    for key, stream in tree["sample"]["streams"].items():
        if key not in meta.camera_keys or stream.get("size") or stream.get("source"):
            continue
        try:
            with av.open(_first_file(meta, episode, key)) as file:
                size = [file.streams.video[0].height, file.streams.video[0].width]
        except (av.FFmpegError, OSError, ValueError, LookupError, TypeError):
            continue  # The loader explains a damaged file.
        if all(size) and size != list(shapes[key][-2:]):
            stream["size"] = size
    return ingest.parse_config(tree)


def _first_file(meta: Any, episode: int, camera: str) -> str | io.BytesIO:
    if camera in meta.video_keys:
        return str(meta.root / meta.get_video_file_path(episode, camera))
    rows = pq.read_table(meta.root / meta.get_data_file_path(episode), columns=[camera])
    return io.BytesIO(rows[camera][0].as_py()["bytes"])


class _Echo:
    """A dataset whose sample is its index. Wrapped by openpi, it is the chain of transforms."""

    def __getitem__(self, sample: Sample) -> Sample:
        return sample
