"""Refuses an OpenTau run whose checkpoint would normalise or serve wrongly."""

import logging
from typing import Any

import numpy as np

import ingest
from ingest.trainers import settings
from ingest.trainers.launcher import refuse
from ingest.trainers.opentau_samples import Member
from ingest.trainers.options import Options

logger = logging.getLogger("ingest")
ALLOW_UNLIKE_UNITS = {
    role: f"sample.streams.{role}.allow_unlike_units=true" for role in ("state", "actions")
}
_TRIED_SAMPLES = 4  # Of each dataset.


def check_units(cfg: Any, meta: Any, options: Options) -> None:
    """OpenTau pools the statistics of datasets with one robot type and control mode.

    A resumed run has its statistics already, so it only gets a warning.
    """
    if getattr(cfg.policy, "norm_stats_override_path", None):
        return
    for row, names in meta.norm_key_to_dataset_names.items():
        for role, allowed in ALLOW_UNLIKE_UNITS.items():
            own = [meta.per_dataset_stats[meta.dataset_name_to_index[n]][role] for n in names]
            if allowed in options.overrides or not (found := ingest.unlike_units(own)):
                continue
            *pair, at = found
            small, large = (
                f"{own[n]['min'][at]:.4g} to {own[n]['max'][at]:.4g} in {names[n]!r}" for n in pair
            )
            message = (
                f"Dimension {at} of {role!r} is {small}, but {large}. These look like unlike "
                f"units, and OpenTau would pool them in the statistics of {row!r}, which flattens "
                "the smaller values. For statistics of its own, give one dataset another "
                "robot_type or control_mode, in the entry of dataset_mixture.datasets whose "
                f"repo_id is its name. If the pooling is meant, add --ingest.{allowed}."
            )
            if not cfg.resume:
                raise ingest.ConfigError(message)
            logger.warning("Warning: %s", message)


def check_transforms(config: ingest.Config, members: list[Member]) -> None:
    """Refuses `sample.transforms` that also change a sample outside training, as a crop does.

    `config` is the loader's, with a dataset for each of the members.
    """
    if not config.sample.transforms:
        return
    tree = settings.as_tree(config)
    for dataset, member in zip(tree["mixture"]["datasets"], members, strict=True):
        dataset["validation_episodes"] = list(member.dataset.episodes)
    served, plain = (
        ingest.dataset(ingest.parse_config(tree, overrides), split="validation")
        for overrides in ([], ["sample.transforms=[]"])
    )
    count = min(len(plain), _TRIED_SAMPLES * len(config.mixture.datasets))
    for index in np.linspace(0, len(plain) - 1, count).astype(int).tolist():
        changed, stored = served[index], plain[index]
        is_same = all(np.array_equal(changed[key], stored[key]) for key in stored)
        refuse(
            {"sample.transforms that also run in validation and serving": not is_same},
            "OpenTau's tools would serve the checkpoint without them. Keep only random "
            "augmentations that change no size, or use OpenTau's own image_transforms.",
        )
