"""Translates LeRobot's flags into an ingest config, and presents a mixture as one dataset.

Here and in the other modules, `cfg` is LeRobot's `TrainPipelineConfig`, `meta` its
`LeRobotDatasetMetadata`, and `config` is ours.
"""

import logging
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ingest
from ingest.trainers import settings
from ingest.trainers.launcher import refuse
from ingest.trainers.lerobot import policies, releases
from ingest.trainers.lerobot.statistics import camera_statistics, may_change_numbers, set_statistics
from ingest.trainers.options import Options

logger = logging.getLogger("ingest")
_NUMERIC_DTYPES = "float", "int", "uint", "bool"
_LEROBOT_FOLDERS = "meta", ".cache/huggingface"  # A download may have stopped halfway.
# Before LeRobot 0.7 the script makes a stock sampler of a mixture, which is never read. It is shown
# one episode of this length: more frames than a policy drops, yet few, since it lists them all.
_SAMPLER_FRAMES = 10_000


@dataclass(frozen=True)
class Mixture:
    """A stand-in for a `LeRobotDataset`, with the attributes that the training script reads."""

    config: ingest.Config
    meta: Any
    num_frames: int
    num_episodes: int
    statistics: dict[str, Any]  # Of the numeric streams, as lists.
    camera_masks: dict[str, str]  # From `policies.camera_masks`.
    image_transforms: Any = None
    episodes = absolute_to_relative_idx = None  # The stock sampler takes these.

    def __len__(self) -> int:
        return _SAMPLER_FRAMES


def open_mixture(cfg: Any, options: Options) -> tuple[Mixture, Mixture | None]:
    """Opens the training split of `--ingest.config`, and the validation split if there is one."""
    from lerobot.datasets.factory import ImageTransforms

    all_frames = _mixture_config(cfg, options)
    config = all_frames.replace(
        {
            f"mixture.datasets.{index}.{key}": max(count, getattr(dataset, key))
            for index, dataset in enumerate(all_frames.mixture.datasets)
            for key, count in policies.dropped_frames(cfg).items()
        }
    )
    keys = list(config.sample.streams or ()) or _shared_features(config)
    _require_lerobot_names(keys)
    unread = policies.unread_features(cfg, keys)
    one_step = settings.with_streams(
        settings.without_windows(config), dict.fromkeys(keys), options, unread
    )
    described = ingest.describe(one_step)
    policies.require_mixture_support(cfg, described["datasets"], config.sample.fps)
    meta = _make_metadata(cfg, one_step, described)
    absent = {
        key: dataset["name"] for dataset in described["datasets"] for key in dataset["absent"]
    }
    masks = policies.camera_masks(cfg, meta, absent)
    meta.stats = camera_statistics(cfg, meta)
    # Frames at which the policy starts no sample are still its targets, so they count.
    measured = config_for_policy(all_frames, cfg, meta, options)
    statistics = set_statistics(cfg, meta, measured, options)
    augmentation = cfg.dataset.image_transforms
    augments = augmentation.enable and augmentation.backend == "dataloader"
    transforms = ImageTransforms(augmentation) if augments else None
    counted = one_step
    if measured.sample.whole_streams():  # Then the policy's windows decide which frames are used.
        counted = config_for_policy(config, cfg, meta, options)
        described = ingest.describe(counted)
    frames, episodes = described["frames"], described["episodes"]
    train = Mixture(config, meta, frames, episodes, statistics, masks, transforms)
    if not config.mixture.has_validation:
        return train, None
    held_out = ingest.describe(counted, split="validation")
    return train, Mixture(config, meta, held_out["frames"], held_out["episodes"], statistics, masks)


def config_for_dataset(
    cfg: Any, dataset: Any, options: Options, drops_frames: bool = True
) -> ingest.Config:
    """Builds the config of one `LeRobotDataset`, which accepts every fault that LeRobot does."""
    entry = {"path": str(dataset.root), "name": dataset.repo_id, "episodes": dataset.episodes}
    entry |= policies.dropped_frames(cfg) if drops_frames else {}
    entry |= settings.applied_pictures(dataset.meta.features)
    # LeRobot's tolerance only matches a row to its frame. It does not check the rows' spacing.
    mixture = {"datasets": [entry], "tolerance_s": cfg.tolerance_s, "skip_timestamp_check": "warn"}
    config, meta = settings.base_config(options, mixture, cfg.batch_size, cfg.seed), dataset.meta
    shapes = {key: tuple(meta.features[key]["shape"]) for key in meta.camera_keys}
    declared = {key: (shape[:2], shape[1:]) for key, shape in shapes.items()}  # HWC or CHW.
    config = config_for_policy(config, cfg, meta, options)
    return settings.with_stored_sizes(config, meta, (dataset.episodes or [0])[0], declared)


def config_for_policy(
    config: ingest.Config, cfg: Any, meta: Any, options: Options
) -> ingest.Config:
    """Adds the policy's windows, and drops the cameras and the text that it does not read."""
    seconds = releases.delta_timestamps(cfg, meta)
    unused = policies.unused_cameras(cfg, meta)
    wants_metres = cfg.dataset.depth_output_unit == "m" and set(meta.depth_keys) - unused
    refuse({"--dataset.depth_output_unit=m": wants_metres}, "It gives depth in millimetres.")
    unread = policies.unread_features(cfg, meta.features) - {*meta.camera_keys}
    may_read_text = cfg.is_reward_model_training or may_change_numbers(config)
    if not (options.config or may_read_text):
        text = {k for k in unread if not meta.features[k]["dtype"].startswith(_NUMERIC_DTYPES)}
        unused |= text - cfg.rename_map.keys() - settings.overridden_streams(options, text)
    keys = [k for k, f in meta.features.items() if k not in unused and f["dtype"] != "language"]
    windows = {k: [round(s * meta.fps) for s in seconds[k]] if k in seconds else None for k in keys}
    return settings.with_streams(config, windows, options, unread)


def _mixture_config(cfg: Any, options: Options) -> ingest.Config:
    """Loads `--ingest.config`, and applies LeRobot's tolerance and validation split to it."""
    refuse(
        {
            "--dataset.episodes": cfg.dataset.episodes is not None,
            "--dataset.exclude_episodes": cfg.dataset.exclude_episodes,
        },
        "With --ingest.config, list them there, for each dataset.",
    )
    config = settings.base_config(options, None, cfg.batch_size, cfg.seed)
    if "tolerance_s" not in config.mixture.model_fields_set:
        config = config.replace({"mixture.tolerance_s": cfg.tolerance_s})
    if not cfg.dataset.eval_split:
        return config
    # LeRobot evaluates only with this flag, so it is allowed beside an equal split in the config.
    fraction = config.mixture.validation_fraction
    refuse(
        {"--dataset.eval_split": fraction not in (0, cfg.dataset.eval_split)},
        f"The ingest config has validation_fraction: {fraction}. Make the two equal.",
    )
    return config.replace({"mixture.validation_fraction": cfg.dataset.eval_split})


def refuse_other_formats(root: str | Path | None) -> None:
    """Refuses a `--dataset.root` of other recordings, into which LeRobot would try to download."""
    path = Path(root or "").expanduser()
    if not root or not path.exists() or any((path / name).exists() for name in _LEROBOT_FOLDERS):
        return
    if path.is_file() or any(path.glob("[!.]*")):
        raise ingest.ConfigError(
            f"--dataset.root={root} is no LeRobot dataset, as it has no meta/. To train on HDF5, "
            "Zarr, RLDS or MCAP, list it in --ingest.config. Or convert it: "
            + shlex.join(["ingest", "prepare", str(root), "--out", "prepared"])
        )


def _require_lerobot_names(keys: list[str]) -> None:
    if unusable := [key for key in keys if "/" in key]:
        raise ingest.ConfigError(
            f"LeRobot allows no / in a feature's name, as in {unusable[0]!r}. List the policy's "
            "inputs in sample.streams as observation.state and observation.images.NAME, and its "
            "target as action, each with its source. Or convert the data with `ingest prepare`."
        )


def _shared_features(config: ingest.Config) -> list[str]:
    """Returns the features of all datasets. Raises if some lack a camera, a state or an action."""
    by_dataset = [described["streams"] for described in settings.describe_stored(config)]
    kinds = {key: kind for streams in by_dataset for key, kind in streams.items()}
    cameras = {key for key, kind in kinds.items() if kind in settings.CAMERA_KINDS}
    shared = [key for key in kinds if all(key in streams for streams in by_dataset)]
    if missing := sorted({"action", "observation.state", *cameras} & kinds.keys() - set(shared)):
        raise ingest.ConfigError(
            f"Only some of the datasets have {missing}. List the policy's inputs and `action` in "
            "sample.streams, or rename features to match. `ingest check` suggests the lines."
        )
    if others := [key for key in kinds if key not in shared]:
        logger.warning("Warning: Only some datasets have %s, so they are left out.", others)
    return shared


def _make_metadata(cfg: Any, config: ingest.Config, described: dict[str, Any]) -> Any:
    """Makes a `LeRobotDatasetMetadata` whose features are the mixture's streams."""
    import pandas as pd
    from lerobot.datasets.factory import LeRobotDatasetMetadata

    features: dict[str, dict[str, Any]] = {}
    for key, kind in described["streams"].items():
        shape, dtype = tuple(described["shapes"][key]), described["dtypes"][key]
        if kind in settings.CAMERA_KINDS:
            features[key] = {
                "dtype": "video",
                "shape": (*shape[1:], shape[0]),
                "names": ["height", "width", "channels"],
                "info": {"is_depth_map": kind == "depth"},
            }
        else:
            dtype = "string" if kind == "string" else dtype
            names = _joint_names(key, shape[0], config, described) if len(shape) == 1 else None
            features[key] = {"dtype": dtype, "shape": shape or (1,), "names": names}
    rate = config.sample.fps
    fps = rate if isinstance(rate, float) else described["datasets"][0]["fps"]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "mixture")
        meta = LeRobotDatasetMetadata.create(cfg.dataset.repo_id, round(fps), features, root=root)
    robots = dict.fromkeys(d["robot_type"] for d in described["datasets"] if d["robot_type"])
    totals = {"total_frames": described["frames"], "total_episodes": described["episodes"]}
    releases.set_info(meta, **totals, robot_type=" + ".join(robots) or None)
    meta.tasks = pd.DataFrame({"task_index": range(len(described["tasks"]))}, described["tasks"])
    meta.episodes = {"dataset_from_index": [0], "dataset_to_index": [_SAMPLER_FRAMES]}
    return meta


def _joint_names(
    key: str, width: int, config: ingest.Config, described: dict[str, Any]
) -> list[str] | None:
    """Returns the names of a stream's dimensions if the datasets agree on them."""
    seen: dict[int, tuple[str, str]] = {}  # By dimension, its name and the first dataset with it.
    for dataset, entry in zip(described["datasets"], config.mixture.datasets, strict=True):
        names = () if entry.transform else dataset["names"].get(key, ())  # It may move dimensions.
        for dim, name in ((dim, name) for dim, name in enumerate(names) if name):
            first, first_dataset = seen.setdefault(dim, (name, dataset["name"]))
            if first.lower() != name.lower():
                logger.warning(
                    "Warning: Dimension %d of %r is named %r in %r, but %r in %r. So the policy "
                    "gets no joint names, by which some find the gripper.",
                    *(dim, key, first, first_dataset, name, dataset["name"]),
                )
                return None
    return [seen[dim][0] if dim in seen else f"dim_{dim}" for dim in range(width)] if seen else None
