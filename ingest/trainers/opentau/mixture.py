"""Opens OpenTau's mixture together with an ingest config of the same datasets.

Either is made from the other: with `--ingest.config`, our datasets replace OpenTau's.
"""

import copy
import logging
import posixpath
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow.fs as pafs

import ingest
from ingest.trainers import settings
from ingest.trainers.launcher import refuse
from ingest.trainers.opentau.internals import members_of
from ingest.trainers.options import STATE_FILE, Options

logger = logging.getLogger("ingest")
_ALLOW_UNLIKE_UNITS = {
    role: f"sample.streams.{role}.allow_unlike_units=true" for role in ("state", "actions")
}
_SAMPLE_SETTINGS = "sample.transforms", "sample.whole_windows"  # OpenTau has neither itself.
_UNSUPPORTED = ["sources", "delta_dims", "transform", "rescale", "poses"]
_UNSUPPORTED += ["group", "norm_stats", "task_from", "task", "fps"]


def open_mixtures(cfg: Any, options: Options) -> tuple[Any, Any, ingest.Config, Options]:
    """Opens OpenTau's datasets.

    Returns:
        Its training mixture, its validation mixture or None, our config for the same datasets, and
        the options with those of the checkpoint that is resumed.
    """
    if cfg.resume:
        options = options.resumed(Path(cfg.checkpoint_path, STATE_FILE))
    mixture, batch_size = cfg.dataset_mixture, cfg.dataloader_batch_size
    refuse(
        {
            "VQA datasets": any(dataset.vqa for dataset in mixture.datasets),
            "dataset_mixture.pair_episodes": mixture.pair_episodes,
            "image_resample_strategy=linear": mixture.image_resample_strategy == "linear",
        },
        "Remove that from the mixture, or train it with opentau-train.",
    )
    if options.config:
        config = _replace_datasets(mixture, _base_config(options, None, batch_size, cfg.seed))
    train, held_out = _make_splits(cfg, needs_videos=not options.config)
    check_units(cfg, train.meta, options)
    if not options.config:
        entries = [member.config_entry() for member in members_of(train, with_empty=True)]
        config = _base_config(options, {"datasets": entries}, batch_size, cfg.seed)
    return train, held_out, config, options


def reopen(tree: dict[str, Any], config: ingest.Config) -> Any:
    """Opens the training mixture of an encoded OpenTau config, where `config` has its datasets."""
    import draccus
    from opentau.configs.train import TrainPipelineConfig

    cfg = draccus.decode(TrainPipelineConfig, tree)
    entries, datasets = cfg.dataset_mixture.datasets, config.mixture.datasets
    if len(entries) == len(datasets):  # Ours lacks any that has no training frame.
        for entry, dataset in zip(entries, datasets, strict=True):
            entry.root = _copy_tables(dataset, config)
    return _make_splits(cfg, needs_videos=False)[0]


def _make_splits(cfg: Any, needs_videos: bool) -> tuple[Any, Any]:
    from opentau.datasets import factory

    # OpenTau wants each video on the disk, but only the tables of a URL's dataset are copied there.
    no_files: Any = patch.object(factory.LeRobotDataset, "get_episodes_file_paths", lambda _: [])
    with nullcontext() if needs_videos else no_files:
        return as_splits(factory.make_dataset_mixture(cfg))


def check_units(cfg: Any, meta: Any, options: Options) -> None:
    """Refuses unlike units among datasets that OpenTau pools: by robot type and control mode.

    A resumed run has its statistics already, so it only gets a warning.
    """
    if getattr(cfg.policy, "norm_stats_override_path", None):
        return
    for norm_key, names in meta.norm_key_to_dataset_names.items():
        for role, allowed in _ALLOW_UNLIKE_UNITS.items():
            stats = [meta.per_dataset_stats[meta.dataset_name_to_index[n]][role] for n in names]
            if allowed in options.overrides or not (conflict := ingest.unlike_units(stats)):
                continue
            *pair, dim = conflict
            ranges = ((stats[n]["min"][dim], stats[n]["max"][dim], names[n]) for n in pair)
            small, large = (f"{low:.4g} to {high:.4g} in {name!r}" for low, high, name in ranges)
            message = (
                f"Dimension {dim} of {role!r} is {small}, but {large}. These look like unlike "
                f"units, and OpenTau would pool them in the statistics of {norm_key!r}, which "
                "flattens the smaller values. For statistics of its own, give one dataset another "
                "robot_type or control_mode, in the entry of dataset_mixture.datasets whose "
                f"repo_id is its name. If the pooling is meant, add --ingest.{allowed}."
            )
            if not cfg.resume:
                raise ingest.ConfigError(message)
            logger.warning("Warning: %s", message)


def as_splits(made: Any) -> tuple[Any, Any]:
    """Converts the result of `make_dataset_mixture` to (training, validation or None)."""
    return made if isinstance(made, tuple) else (made, None)


def _base_config(options: Options, mixture: Any, batch_size: int, seed: int) -> ingest.Config:
    """Calls `settings.base_config`, and refuses the settings that OpenTau's config replaces."""
    config = settings.base_config(options, mixture, batch_size, seed)
    datasets, sample = config.mixture.datasets, config.sample
    for dataset in datasets if options.config else ():
        _require_lerobot_files(dataset, config, options)
    used = {f"a dataset's {key}": any(getattr(d, key) for d in datasets) for key in _UNSUPPORTED}
    given = {f"sample.{key}": value for key, value in sample}
    refuse(
        {
            **used,
            **{path: value for path, value in given.items() if path not in _SAMPLE_SETTINGS},
            "--ingest.sample": any(
                override.startswith("sample.") and not override.startswith(_SAMPLE_SETTINGS)
                for override in set(options.overrides) - set(_ALLOW_UNLIKE_UNITS.values())
            ),
            "a validation split of its own": config.mixture.has_validation,
        },
        "OpenTau's own config says what a sample holds, and which ones are held out.",
    )
    return config


def _require_lerobot_files(
    dataset: ingest.DatasetConfig, config: ingest.Config, options: Options
) -> None:
    """Refuses other formats, since OpenTau reads each dataset's metadata and rows itself."""
    is_other = dataset.format not in (None, "lerobot")
    if not (is_other or dataset.path.startswith("hf://")):
        filesystem, root = _open_folder(dataset, config)
        found = filesystem.get_file_info([root, posixpath.join(root, "meta/info.json")])
        is_other = found[0].type != pafs.FileType.NotFound and not found[1].is_file
    if is_other:
        command = shlex.join(["ingest", "prepare", str(options.config), "--out", "prepared"])
        raise ingest.ConfigError(
            f"OpenTau reads LeRobot's files itself, and the dataset {dataset.folder!r} has none. "
            f"Convert it with `{command}`, and list the new folder in its place."
        )


def _open_folder(dataset: ingest.DatasetConfig, config: ingest.Config) -> tuple[Any, str]:
    options = config.mixture.storage_options | (dataset.storage_options or {})
    return ingest.filesystem(dataset.path, options)


def _replace_datasets(mixture: Any, config: ingest.Config) -> ingest.Config:
    """Puts our datasets into OpenTau's mixture, and returns the config with what they inherit.

    Each takes its other settings from OpenTau's entry of the same name, or else from the first.
    """
    tree, by_name = settings.as_tree(config), {d.repo_id: d for d in reversed(mixture.datasets)}
    first, entries = next(iter(mixture.datasets), None), []
    for dataset, name, ours in zip(
        config.mixture.datasets, config.mixture.names(), tree["mixture"]["datasets"], strict=True
    ):
        template = by_name.get(name) or first
        if template is None or not template.data_features_name_mapping:
            raise ingest.ConfigError(
                f"OpenTau does not know which features of {name!r} are its cameras, state and "
                "actions. Give the first entry of dataset_mixture.datasets, or one whose repo_id "
                "is that name, a data_features_name_mapping."
            )
        stored = {used: key for key, used in dataset.rename.items()}
        entry = copy.copy(template)
        if name not in by_name:  # These describe the other entry's robot.
            entry.robot_type = entry.control_mode = entry.revision = None
        elif "tolerance_s" not in ours and template.tolerance_s is not None:
            ours["tolerance_s"] = template.tolerance_s
        entry.repo_id, entry.root = name, _copy_tables(dataset, config)
        entry.episodes = dataset.episodes and list(dataset.episodes)
        entry.excluded_episodes = list(dataset.exclude_episodes) or None
        entry.skip_timestamp_check = True  # Our workers check timestamps, by the ingest config.
        mapping = template.data_features_name_mapping
        entry.data_features_name_mapping = {role: stored.get(k, k) for role, k in mapping.items()}
        ours |= {"name": name, "rename": {}}
        entries.append(entry)
    weights = [dataset.weight for dataset in config.mixture.datasets]
    mixture.datasets, mixture.weights = entries, None if None in weights else weights
    tree["mixture"].setdefault("tolerance_s", mixture.tolerance_s)
    tree["mixture"].setdefault("skip_timestamp_check", mixture.skip_timestamp_check)
    return ingest.parse_config(tree)


def _copy_tables(dataset: ingest.DatasetConfig, config: ingest.Config) -> str:
    """Returns a local folder with the dataset's meta/ and data/, copied once per machine."""
    if "://" not in dataset.path:
        return dataset.path
    filesystem, root = _open_folder(dataset, config)
    label = f"{dataset.path}@{dataset.commit}" if dataset.commit else dataset.path
    return str(ingest.cached_copy(filesystem, root, ["meta", "data"], config.loader, label=label))
