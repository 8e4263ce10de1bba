"""An openpi config's data: which features it takes, its transforms, and its statistics."""

import copy
import dataclasses
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import (
    InWorkers,
    Sample,
    TrainerLoader,
    as_tensors,
    flatten,
    kept_generators,
    unpack,
)
from ingest.trainers.launcher import refuse
from ingest.trainers.options import Options
from ingest.trainers.statistics import MOST_FRAMES, require_finite, weighed_samples

logger = logging.getLogger("ingest")
_NORMALISED = "state", "actions"
_STATISTICS_BATCH = 1024
_NOT_STREAMS = "prompt", "task", "index", "episode_index", "frame_index", "task_index"


class Data:
    """`data_config` is openpi's own, and `config` is ours for the same samples."""

    def __init__(self, train_config: Any, options: Options, batch_size: int) -> None:
        self._train_config, self._options = train_config, options
        data = self.data_config = train_config.data.create(
            train_config.assets_dirs, train_config.model
        )
        refuse(
            {"rlds_data_dir": data.rlds_data_dir, "repo_id='fake'": data.repo_id == "fake"},
            "It reads LeRobot datasets. Choose a config that has one.",
        )
        own = None if options.config else {"datasets": [self._downloaded()]}
        base = settings.base_config(options, own, batch_size, train_config.seed)
        horizon = range(train_config.model.action_horizon)
        windows = {k: horizon if k in data.action_sequence_keys else None for k in self._keys(base)}
        self.config = settings.with_streams(base, windows, options)
        described = ingest.describe(self.config)
        self._cameras = {
            key: described["shapes"][key]
            for key, kind in described["streams"].items()
            if kind == "rgb"
        }

    def metadata(self) -> Any:
        from lerobot.common.datasets.lerobot_dataset import LeRobotDatasetMetadata

        return LeRobotDatasetMetadata(self.data_config.repo_id)

    def loader(self, shuffle: bool, skip_norm_stats: bool, **arguments: Any) -> TrainerLoader:
        """Batches after all of openpi's transforms. `arguments` are for `ingest.loader`."""
        from openpi.training.data_loader import transform_dataset

        chain = transform_dataset(_Echo(), self.data_config, skip_norm_stats=skip_norm_stats)
        finish = AsLeRobot(
            chain.__getitem__, list(self._cameras), self.data_config.prompt_from_task
        )
        config = (
            self.config if shuffle else ingest.parse_config(self.config, ["loader.shuffle=false"])
        )
        in_workers = InWorkers(finish, config.loader.seed)
        return TrainerLoader(ingest.loader(config, map_sample=in_workers, **arguments), unpack)

    def require_statistics(self, reuse: Path | None = None) -> None:
        """Computes them if openpi has found none. A mixture has its own, kept in `reuse`."""
        from openpi.shared import normalize

        config = self._train_config
        if self._options.config and reuse:
            is_kept = config.resume and (reuse / "norm_stats.json").exists()
            found = normalize.load(reuse) if is_kept else self.compute_statistics(reuse)
        elif self.data_config.norm_stats is None:
            refuse(
                {f"assets_dir={config.data.assets.assets_dir}": config.data.assets.assets_dir},
                f"It holds no statistics for {self.data_config.asset_id!r}. Correct or remove it.",
            )
            found = self.compute_statistics(config.assets_dirs / self.data_config.asset_id)
        else:
            return
        asset_id = self.data_config.asset_id or "mixture"
        self.data_config = dataclasses.replace(
            self.data_config, norm_stats=found, asset_id=asset_id
        )

    def compute_statistics(self, folder: Path, most: int = MOST_FRAMES) -> dict[str, Any]:
        """Writes `folder`/norm_stats.json. The transforms get black frames, so no video is read."""
        from openpi import transforms
        from openpi.shared import normalize

        data, streams = self.data_config, self.config.sample.streams or {}
        chain = transforms.compose([*data.repack_transforms.inputs, *data.data_transforms.inputs])
        finish = AsLeRobot(chain, list(self._cameras), data.prompt_from_task)
        black = {key: np.zeros(shape, np.uint8) for key, shape in self._cameras.items()}
        windows = {key: stream.window for key, stream in streams.items() if key not in black}
        numbers = settings.numbers_only(settings.with_streams(self.config, windows, Options()))
        running = {key: normalize.RunningStats() for key in _NORMALISED}
        waiting: list[Sample] = []

        def count_waiting() -> None:
            for key in _NORMALISED if waiting else ():
                values = np.stack([np.asarray(sample[key], np.float64) for sample in waiting])
                require_finite(key, values)
                running[key].update(values)
            waiting.clear()

        for sample, count in weighed_samples(numbers, most):
            result = finish(sample | black)
            waiting += [{key: result[key] for key in _NORMALISED}] * count
            if len(waiting) >= _STATISTICS_BATCH:
                count_waiting()
        count_waiting()
        found = {key: running[key].get_statistics() for key in _NORMALISED}
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Ranks may write it at once.
            normalize.save(scratch, found)
            Path(scratch, "norm_stats.json").replace(folder / "norm_stats.json")
        logger.warning("The statistics are in %s.", folder / "norm_stats.json")
        return dict(normalize.load(folder))

    def _downloaded(self) -> dict[str, Any]:
        meta = self.metadata()
        files = [meta.get_data_file_path(number) for number in meta.episodes]
        files += [
            meta.get_video_file_path(n, key) for n in meta.episodes for key in meta.video_keys
        ]
        if not all((meta.root / file).is_file() for file in files):
            meta.pull_from_repo()
        return {"path": str(meta.root), "name": meta.repo_id}

    def _keys(self, config: ingest.Config) -> list[str]:
        """The features that the repacking takes. With none, the transforms may take any."""
        from openpi.transforms import RepackTransform

        first = next(iter(self.data_config.repack_transforms.inputs), None)
        if not isinstance(first, RepackTransform):
            return list(config.sample.streams or settings.streams_by_dataset(config)[0])
        taken = (key.removesuffix("_is_pad") for key in flatten(first.structure).values())
        return [key for key in dict.fromkeys(taken) if key not in _NOT_STREAMS]


class _Echo:
    """A dataset whose sample is its index. Wrapped by openpi, it is the chain of transforms."""

    def __getitem__(self, sample: Sample) -> Sample:
        return sample


@dataclasses.dataclass
class AsLeRobot:
    """Gives openpi's transforms a sample as LeRobot would.

    LeRobot's frames are floats in 0..1, and openpi's own transforms at once make them bytes again.
    So the bytes are passed as they are, if a trial on noise shows that this gives the same result.
    """

    chain: Callable[[Sample], Sample]
    cameras: list[str]
    prompt_from_task: bool
    takes_bytes: bool | None = None

    def __call__(self, sample: Sample) -> Sample:
        if self.takes_bytes is None:
            self.takes_bytes = self._try_bytes(sample)
        return self._run(sample, self.takes_bytes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs in a worker, where JAX must leave the trainer's GPU alone."""
        import jax

        jax.config.update("jax_platforms", "cpu")
        vars(self).update(state)

    def _run(self, sample: Sample, as_bytes: bool) -> Sample:
        item = as_tensors(sample)
        if not as_bytes:
            item |= {key: item[key].float() / 255 for key in self.cameras}
        if self.prompt_from_task:
            item["prompt"] = item["task"]
        return self.chain(item)

    def _try_bytes(self, sample: Sample) -> bool:
        random = np.random.default_rng(0)
        noise = {k: random.integers(0, 256, sample[k].shape, np.uint8) for k in self.cameras}

        def result(as_bytes: bool) -> dict[Any, np.ndarray]:
            with kept_generators():
                found = self._run(copy.deepcopy(sample | noise), as_bytes)
            return {path: np.asarray(value) for path, value in flatten(found).items()}

        expected = result(False)
        try:
            found = result(True)
        except Exception:  # Whatever a user's transform makes of bytes, floats are the remedy.
            return False
        return found.keys() == expected.keys() and all(
            found[path].dtype == value.dtype and np.array_equal(found[path], value)
            for path, value in expected.items()
        )
