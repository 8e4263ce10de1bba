"""Gives LeRobot's flags their meaning as an ingest config, and shows it a mixture as a dataset."""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import av

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import Batch, SampleMapper, TrainerLoader, unpack
from ingest.trainers.launcher import refuse
from ingest.trainers.lerobot import policies as lerobot_policies
from ingest.trainers.lerobot import releases as lerobot_releases
from ingest.trainers.lerobot import statistics as lerobot_statistics
from ingest.trainers.lerobot.batches import Augment, Form, LanguageColumns, TaskNumbers
from ingest.trainers.options import Options

logger = logging.getLogger("ingest")
_CAMERA_KINDS = "rgb", "depth"
_LANGUAGE_COLUMNS = {"language_persistent", "language_events"}
_NUMBERS = "float", "int", "uint", "bool"


@dataclass(frozen=True)
class Mixture:
    """Stands in for a `LeRobotDataset`, as far as the training script looks at one."""

    config: ingest.Config
    meta: Any
    num_frames: int
    num_episodes: int
    statistics: dict[str, Any]  # Of the streams of numbers, as lists.
    camera_masks: dict[str, str]  # From `lerobot_policies.camera_masks`.
    image_transforms: Any = None


def open_mixture(cfg: Any, options: Options) -> tuple[Mixture, Mixture | None]:
    """The training split of `--ingest.config`, and the validation split if there is one."""
    from lerobot.datasets.factory import ImageTransforms

    whole = _mixture_config(cfg, options)
    config = _with_dropped_frames(whole, cfg)
    keys = list(config.sample.streams or ()) or _shared_features(config)
    unread = lerobot_policies.unread(cfg, keys)
    plain = settings.with_streams(
        settings.without_windows(config), dict.fromkeys(keys), options, unread
    )
    described = ingest.describe(plain)
    datasets = described["datasets"]
    with_language = [own["name"] for own in datasets if _LANGUAGE_COLUMNS & {*own["features"]}]
    lerobot_policies.refuse_what_needs_one_dataset(cfg, with_language)
    if not isinstance(config.sample.fps, float):
        lerobot_policies.require_one_rate(cfg, {float(own["fps"]) for own in datasets})
    meta = _metadata(cfg, plain, described)
    absent = {key: own["name"] for own in datasets for key in own["absent"]}
    masks = lerobot_policies.camera_masks(cfg, meta, absent)
    meta.stats = lerobot_statistics.camera_statistics(cfg, meta)
    # Frames at which the policy starts no sample are still its targets, so they count.
    measured = for_policy(whole, cfg, meta, options)
    statistics = lerobot_statistics.set_statistics(cfg, meta, measured, options)
    augmentation = cfg.dataset.image_transforms
    is_ours = augmentation.enable and augmentation.backend == "dataloader"
    transforms = ImageTransforms(augmentation) if is_ours else None
    frames, episodes = described["frames"], described["episodes"]
    train = Mixture(config, meta, frames, episodes, statistics, masks, transforms)
    if not config.mixture.has_validation:
        return train, None
    held_out = ingest.describe(plain, split="validation")
    return train, Mixture(config, meta, held_out["frames"], held_out["episodes"], statistics, masks)


def for_dataset(
    cfg: Any, dataset: Any, options: Options, drops_frames: bool = True
) -> ingest.Config:
    """The config for one `LeRobotDataset`. It accepts the irregularities that LeRobot does."""
    entry = {"path": str(dataset.root), "name": dataset.repo_id, "episodes": dataset.episodes}
    entry |= lerobot_policies.dropped_frames(cfg) if drops_frames else {}
    # LeRobot's tolerance only matches a row to its frame.
    own = {"datasets": [entry], "tolerance_s": cfg.tolerance_s, "skip_timestamp_check": "warn"}
    config = settings.base_config(options, own, cfg.batch_size, cfg.seed)
    config = for_policy(config, cfg, dataset.meta, options)
    tree = settings.as_tree(config)
    for key, stream in tree["sample"]["streams"].items():
        if key in dataset.meta.camera_keys and not stream.get("size"):
            declared, size = dataset.meta.features[key]["shape"], _stored_size(dataset, key)
            if size and size not in (list(declared[:2]), list(declared[1:])):
                stream["size"] = size  # LeRobot never looks at the declared one.
    return ingest.parse_config(tree)


def _stored_size(dataset: Any, camera: str) -> list[int] | None:
    """Returns the height and width of a camera's first frame, or None if its file is damaged."""
    if camera not in dataset.meta.video_keys:
        return list(dataset.hf_dataset.select_columns(camera)[0][camera].shape[-2:])
    path = dataset.root / dataset.meta.get_video_file_path((dataset.episodes or [0])[0], camera)
    try:
        with av.open(str(path)) as file:
            return next(([own.height, own.width] for own in file.streams.video), None)
    except av.FFmpegError:  # The loader explains it.
        return None


def for_policy(config: ingest.Config, cfg: Any, meta: Any, options: Options) -> ingest.Config:
    """The config with the policy's windows, less the cameras and the text that it does not take."""
    seconds = lerobot_releases.delta_timestamps(cfg, meta)
    unused = lerobot_policies.unused_cameras(cfg, meta)
    wants_metres = cfg.dataset.depth_output_unit == "m" and set(meta.depth_keys) - unused
    refuse(
        {"--dataset.depth_output_unit=m": wants_metres},
        "It gives depth in millimetres.",
    )
    unread = lerobot_policies.unread(cfg, meta.features) - {*meta.camera_keys}
    may_read_text = cfg.is_reward_model_training or lerobot_statistics.has_user_code(config)
    if not (options.config or may_read_text):
        others = {key for key in unread if not meta.features[key]["dtype"].startswith(_NUMBERS)}
        unused |= others - cfg.rename_map.keys() - settings.overridden_streams(options, others)
    keys = [k for k, f in meta.features.items() if k not in unused and f["dtype"] != "language"]
    windows = {k: [round(s * meta.fps) for s in seconds[k]] if k in seconds else None for k in keys}
    return settings.with_streams(config, windows, options, unread)


def loader_for(config: ingest.Config, dataset: Any, **arguments: Any) -> TrainerLoader:
    """Batches as `dataset` would give them. `arguments` are for `ingest.loader`."""
    meta, streams = dataset.meta, config.sample.streams or {}
    cameras = [key for key in meta.camera_keys if key in streams]
    colour = [key for key in cameras if key not in meta.depth_keys]
    is_mixture = isinstance(dataset, Mixture)
    as_bytes = meta.video_keys if lerobot_releases.takes_bytes() else ()
    form = Form(
        squeezed=[k for k in meta.video_keys if k in streams and len(streams[k].window or ()) == 1],
        floats=[key for key in colour if key not in as_bytes],
        ours=[
            "position",
            "episode_row",
            *([] if is_mixture else ["dataset_index"]),
            # Some policies would take it for one more camera.
            *(f"{key}_mask" for key in cameras if streams[key].optional),
        ],
        masks={k: v for k, v in dataset.camera_masks.items() if k in streams} if is_mixture else {},
        padding={
            key: lerobot_statistics.padding(key, own)
            for key, own in (dataset.statistics if is_mixture else {}).items()
            if key in streams and streams[key].pad_to == len(own["mean"])
        },
    )
    first: Callable[[Batch], Batch] = form
    if dataset.image_transforms is not None:
        augment = Augment(replace(form, batch_axes=0), colour, dataset.image_transforms)
        first, arguments["map_sample"] = unpack, SampleMapper(augment, config.loader.seed)
    loader = ingest.loader(config, **arguments)
    if not (is_mixture or meta.has_language_columns):
        return TrainerLoader(loader, first)
    last = TaskNumbers(meta) if is_mixture else LanguageColumns(dataset)
    return TrainerLoader(loader, lambda batch: last(first(batch)))


def _mixture_config(cfg: Any, options: Options) -> ingest.Config:
    refuse(
        {
            "--dataset.episodes": cfg.dataset.episodes is not None,
            "--dataset.exclude_episodes": cfg.dataset.exclude_episodes,
        },
        "With --ingest.config, list them there, for each dataset.",
    )
    config = settings.base_config(options, None, cfg.batch_size, cfg.seed)
    tree = settings.as_tree(config)
    mixture = tree["mixture"]
    mixture.setdefault("tolerance_s", cfg.tolerance_s)
    if cfg.dataset.eval_split:
        # LeRobot evaluates only with this flag, so it may stand beside a split in the config.
        own = config.mixture.validation_fraction
        refuse(
            {"--dataset.eval_split": own not in (0, cfg.dataset.eval_split)},
            f"The ingest config has validation_fraction: {own}. Make the two equal.",
        )
        mixture["validation_fraction"] = cfg.dataset.eval_split
    return ingest.parse_config(tree)


def _with_dropped_frames(config: ingest.Config, cfg: Any) -> ingest.Config:
    tree = settings.as_tree(config)
    for dataset in tree["mixture"]["datasets"]:
        for key, count in lerobot_policies.dropped_frames(cfg).items():
            dataset[key] = max(count, dataset.get(key, 0))
    return ingest.parse_config(tree)


def _shared_features(config: ingest.Config) -> list[str]:
    """With no streams listed: what all datasets have. A camera must not go missing unnoticed."""
    by_dataset = settings.streams_by_dataset(config)
    kinds = {key: kind for streams in by_dataset for key, kind in streams.items()}
    needed = {"action", "observation.state"} | {k for k in kinds if kinds[k] in _CAMERA_KINDS}
    shared = [key for key in kinds if all(key in streams for streams in by_dataset)]
    if missing := sorted(needed & kinds.keys() - set(shared)):
        raise ingest.ConfigError(
            f"Only some of the datasets have {missing}. List the policy's inputs and `action` in "
            "sample.streams, or rename features to match. `ingest check` suggests the lines."
        )
    if others := [key for key in kinds if key not in shared]:
        logger.warning("Warning: Only some datasets have %s, so they are left out.", others)
    return shared


def _metadata(cfg: Any, config: ingest.Config, described: dict[str, Any]) -> Any:
    import pandas as pd
    from lerobot.datasets.factory import LeRobotDatasetMetadata

    features: dict[str, dict[str, Any]] = {}
    for key, kind in described["streams"].items():
        shape, dtype = tuple(described["shapes"][key]), described["dtypes"][key]
        if kind in _CAMERA_KINDS:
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
    robots = dict.fromkeys(own["robot_type"] for own in described["datasets"] if own["robot_type"])
    lerobot_releases.set_info(
        meta,
        total_frames=described["frames"],
        total_episodes=described["episodes"],
        robot_type=" + ".join(robots) or None,
    )
    meta.tasks = pd.DataFrame({"task_index": range(len(described["tasks"]))}, described["tasks"])
    return meta


def _joint_names(
    key: str, width: int, config: ingest.Config, described: dict[str, Any]
) -> list[str] | None:
    """Returns the names of a stream's dimensions if the datasets agree on them."""
    named = {
        own["name"]: own["names"][key]
        for own, entry in zip(described["datasets"], config.mixture.datasets, strict=True)
        if any(own["names"].get(key, ())) and not entry.transform  # That may move dimensions.
    }
    found: dict[int, tuple[str, str]] = {}
    for dataset, names in named.items():
        for at, name in ((at, name) for at, name in enumerate(names) if name):
            first, holder = found.setdefault(at, (name, dataset))
            if first.lower() != name.lower():
                logger.warning(
                    "Warning: Dimension %d of %r is named %r in %r, but %r in %r. So the policy "
                    "gets no joint names, by which some find the gripper.",
                    *(at, key, first, holder, name, dataset),
                )
                return None
    return [found[at][0] if at in found else f"dim_{at}" for at in range(width)] if found else None
