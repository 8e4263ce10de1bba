"""One mixture in two configs: OpenTau's as ours, or with `--ingest.config` ours as OpenTau's."""

import copy
from contextlib import ExitStack
from typing import Any
from unittest import mock

import ingest
from ingest.trainers import settings
from ingest.trainers.launcher import refuse
from ingest.trainers.opentau.checks import ALLOW_UNLIKE_UNITS, check_units
from ingest.trainers.opentau.internals import members_of
from ingest.trainers.options import Options

_OPENTAUS_OWN = (
    "sources",
    "delta_dims",
    "transform",
    "rescale",
    "group",
    "norm_stats",
    "task_from",
    "poses",
    "format",
)


def open_mixtures(cfg: Any, options: Options) -> tuple[Any, ingest.Config]:
    """OpenTau's mixture, or its two with validation, and our config for the same datasets."""
    from opentau.datasets import factory
    from opentau.datasets.lerobot_dataset import LeRobotDataset

    own = cfg.dataset_mixture
    refuse(
        {
            "VQA datasets": any(dataset.vqa for dataset in own.datasets),
            "dataset_mixture.pair_episodes": own.pair_episodes,
            "image_resample_strategy=linear": own.image_resample_strategy == "linear",
        },
        "Remove that from the mixture, or train it with opentau-train.",
    )
    with ExitStack() as stack:
        if options.config:
            config = _checked(
                settings.base_config(options, None, cfg.dataloader_batch_size, cfg.seed), options
            )
            config = _replace_datasets(own, config)
            # OpenTau wants each video on the disk, where a URL's dataset has only its tables.
            stack.enter_context(
                mock.patch.object(LeRobotDataset, "get_episodes_file_paths", lambda _: [])
            )
        found = factory.make_dataset_mixture(cfg)
    train = found[0] if isinstance(found, tuple) else found
    check_units(cfg, train.meta, options)
    if not options.config:
        entries = [member.entry() for member in members_of(train, with_empty=True)]
        config = settings.base_config(
            options, {"datasets": entries}, cfg.dataloader_batch_size, cfg.seed
        )
    return found, _checked(config, options)


def _checked(config: ingest.Config, options: Options) -> ingest.Config:
    datasets, sample = config.mixture.datasets, config.sample
    refuse(
        {
            **{
                f"a dataset's {key}": any(getattr(d, key) for d in datasets)
                for key in _OPENTAUS_OWN
            },
            **{f"sample.{key}": value for key, value in sample if key != "transforms"},
            "--ingest.sample": any(
                override.startswith("sample.") and not override.startswith("sample.transforms")
                for override in set(options.overrides) - set(ALLOW_UNLIKE_UNITS.values())
            ),
            "a validation split of its own": config.mixture.has_validation,
        },
        "OpenTau's own config says what a sample holds, and which ones are held out.",
    )
    return config


def _replace_datasets(mixture: Any, config: ingest.Config) -> ingest.Config:
    """Puts our datasets into OpenTau's mixture. Returns the config with what they inherit from it.

    Each takes its other settings from OpenTau's entry of the same name, or else from the first.
    """
    from opentau.configs.default import DatasetConfig

    tree, by_name = settings.as_tree(config), {d.repo_id: d for d in reversed(mixture.datasets)}
    first, entries = next(iter(mixture.datasets), None), []
    for dataset, name, ours in zip(
        config.mixture.datasets, config.mixture.names(), tree["mixture"]["datasets"], strict=True
    ):
        model = by_name.get(name) or first
        if model is None or not model.data_features_name_mapping:
            raise ingest.ConfigError(
                f"OpenTau does not know which features of {name!r} are its cameras, state and "
                "actions. Give the first entry of dataset_mixture.datasets, or one whose repo_id "
                "is that name, a data_features_name_mapping."
            )
        stored = {used: key for key, used in dataset.rename.items()}
        entry: DatasetConfig = copy.copy(model)
        if name not in by_name:  # These describe the other entry's robot.
            entry.robot_type = entry.control_mode = entry.revision = None
        elif "tolerance_s" not in ours and model.tolerance_s is not None:
            ours["tolerance_s"] = model.tolerance_s
        entry.repo_id, entry.root = name, _local_tables(dataset, config)
        entry.episodes = dataset.episodes and list(dataset.episodes)
        entry.excluded_episodes = list(dataset.exclude_episodes) or None
        entry.skip_timestamp_check = True  # We check each block, by this dataset's own settings.
        mapping = model.data_features_name_mapping
        entry.data_features_name_mapping = {role: stored.get(k, k) for role, k in mapping.items()}
        ours |= {"name": name, "rename": {}}
        entries.append(entry)
    weights = [dataset.weight for dataset in config.mixture.datasets]
    mixture.datasets, mixture.weights = entries, None if None in weights else weights
    tree["mixture"].setdefault("tolerance_s", mixture.tolerance_s)
    tree["mixture"].setdefault("skip_timestamp_check", mixture.skip_timestamp_check)
    return ingest.parse_config(tree)


def _local_tables(dataset: ingest.DatasetConfig, config: ingest.Config) -> str:
    """A folder with the dataset's meta/ and data/. Those of a URL are copied once per machine."""
    if "://" not in dataset.path:
        return dataset.path
    options = config.mixture.storage_options | (dataset.storage_options or {})
    filesystem, root = ingest.filesystem(dataset.path, options)
    label = f"{dataset.path}@{dataset.commit}" if dataset.commit else dataset.path
    return str(ingest.cached_copy(filesystem, root, ["meta", "data"], config.loader, label=label))
