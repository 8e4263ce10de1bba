"""An openpi config's data: which features it takes, its transforms, and its statistics."""

import copy
import dataclasses
import functools
import logging
import tempfile
from collections.abc import Callable, Sequence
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

logger = logging.getLogger("ingest")
_NORMALISED = "state", "actions"
MAX_FRAMES = 1 << 18  # For the statistics, since openpi's transforms run on one frame at a time.
_STATISTICS = "mean", "std", "q01", "q99"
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
        self.config = settings.with_streams(base, windows, options, self._unread(list(windows)))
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
        from openpi import transforms
        from openpi.training.data_loader import transform_dataset

        data = self.data_config
        before_model = dataclasses.replace(data, model_transforms=transforms.Group())
        normalised = transform_dataset(_Echo(), before_model, skip_norm_stats=skip_norm_stats)
        # openpi normalises padding too, which would make targets far outside the real ones' range.
        first = WithoutPadding(normalised.__getitem__, data.action_sequence_keys, ["actions"], 0)
        chain = transforms.compose([first, *data.model_transforms.inputs])
        finish = AsLeRobot(chain, list(self._cameras), data.prompt_from_task)
        config = (
            self.config if shuffle else ingest.parse_config(self.config, ["loader.shuffle=false"])
        )
        in_workers = InWorkers(finish, config.loader.seed)
        return TrainerLoader(ingest.loader(config, map_sample=in_workers, **arguments), unpack)

    def require_statistics(self, reuse: Path | None = None) -> None:
        """Computes them for a mixture, or if openpi has found none. A run keeps them in `reuse`."""
        from openpi.shared import normalize

        config, found = self._train_config, self.data_config.norm_stats
        if reuse and config.resume and (reuse / "norm_stats.json").exists():
            found = normalize.load(reuse)
        elif reuse and self._options.config:
            found = self.compute_statistics(reuse)
        else:
            if found is None:
                assets = config.data.assets.assets_dir
                refuse(
                    {f"assets_dir={assets}": assets},
                    f"It holds no statistics for {self.data_config.asset_id!r}. Correct or "
                    "remove it.",
                )
                found = self.compute_statistics(config.assets_dirs / self.data_config.asset_id)
            if reuse:
                _save(found, reuse)
        asset_id = self.data_config.asset_id or "mixture"
        self.data_config = dataclasses.replace(
            self.data_config, norm_stats=found, asset_id=asset_id
        )

    def compute_statistics(self, folder: Path, max_frames: int = MAX_FRAMES) -> dict[str, Any]:
        """Writes `folder`/norm_stats.json, of what the repack and data transforms give."""
        from openpi import transforms
        from openpi.shared import normalize

        data = self.data_config
        chain = transforms.compose([*data.repack_transforms.inputs, *data.data_transforms.inputs])
        measured = measure(
            self.config, chain, list(self._cameras), data.prompt_from_task, max_frames
        )
        _save({key: normalize.NormStats(**own) for key, own in measured.items()}, folder)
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
        return self._repacked() or list(
            config.sample.streams or settings.streams_by_dataset(config)[0]
        )

    def _unread(self, keys: list[str]) -> set[str]:
        """Lists the features that are not known to reach the model."""
        actions = self.data_config.action_sequence_keys
        read = self._repacked() or [k for k in keys if k in actions or k.endswith(_NORMALISED)]
        return set(keys) - set(read)

    def _repacked(self) -> list[str]:
        from openpi.transforms import RepackTransform

        first = next(iter(self.data_config.repack_transforms.inputs), None)
        if not isinstance(first, RepackTransform):
            return []
        taken = (key.removesuffix("_is_pad") for key in flatten(first.structure).values())
        return [key for key in dict.fromkeys(taken) if key not in _NOT_STREAMS]


def measure(
    config: ingest.Config,
    chain: Callable[[Sample], Sample],
    cameras: list[str],
    prompt_from_task: bool,
    max_frames: int,
) -> dict[str, dict[str, np.ndarray]]:
    """Computes the statistics of the state and the actions that `chain` makes of the samples."""
    streams = list(config.sample.streams or ())
    real = WithoutPadding(functools.partial(_to_normalise, chain), streams, _NORMALISED, np.nan)
    finish = InWorkers(AsLeRobot(real, cameras, prompt_from_task), config.loader.seed)
    found = unpack(ingest.pooled_statistics(config, map_sample=finish, max_frames=max_frames))
    return {key: {name: np.array(found[key][name]) for name in _STATISTICS} for key in _NORMALISED}


def _to_normalise(chain: Callable[[Sample], Sample], item: Sample) -> Sample:
    place = f"episode {item['episode_index']}, frame {item['frame_index']}"
    result = chain(item)
    for key in _NORMALISED:
        if not np.isfinite(np.asarray(result[key])).all():
            raise ingest.DataError(
                f"After openpi's transforms, {key!r} is NaN or infinite in {place}, so it has no "
                "statistics. Correct the transforms, or exclude the episode."
            )
    return {key: np.asarray(result[key], np.float64) for key in _NORMALISED}


def _save(statistics: dict[str, Any], folder: Path) -> None:
    from openpi.shared import normalize

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Ranks may write it at once.
        normalize.save(scratch, statistics)
        Path(scratch, "norm_stats.json").replace(folder / "norm_stats.json")


@dataclasses.dataclass(frozen=True)
class WithoutPadding:
    """Runs `chain`, and sets to `fill` the dimensions of its `results` that come from `pad_to`.

    openpi's transforms drop our masks, and may move dimensions. So a padded sample runs a second
    time with other padding in its `streams`, and the dimensions that then differ are no data.
    """

    chain: Callable[[Sample], Sample]
    streams: Sequence[str]
    results: Sequence[str]
    fill: float

    def __call__(self, item: Sample) -> Sample:
        masks = {key: item.get(f"{key}_dim_mask") for key in self.streams}
        padding = {key: ~mask for key, mask in masks.items() if mask is not None and not mask.all()}
        if not padding:
            return self.chain(item)
        other = copy.deepcopy(item)  # The transforms write into their inputs.
        for shift, (key, is_padding) in enumerate(padding.items(), 1):
            other[key][..., is_padding] += shift  # Unlike shifts, so that no delta cancels them.
        with kept_generators():
            shifted = self.chain(other)
        result = self.chain(item)
        for key in self.results:
            values = np.asarray(result[key])
            differs = (values != np.asarray(shifted[key])).reshape(-1, values.shape[-1]).any(0)
            # More would mean that a transform mixes padding into real dimensions, or is random.
            if differs.sum() <= max(int(is_padding.sum()) for is_padding in padding.values()):
                result[key] = np.where(differs, values.dtype.type(self.fill), values)
        return result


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
