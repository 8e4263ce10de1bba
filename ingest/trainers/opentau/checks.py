"""Refuses an OpenTau run whose checkpoint would normalise or serve wrongly."""

import logging
from typing import Any

import ingest
from ingest.trainers.launcher import refuse
from ingest.trainers.options import Options
from ingest.trainers.serving import NO_SERVING, centre_crops, refuse_unservable

logger = logging.getLogger("ingest")
ALLOW_UNLIKE_UNITS = {
    role: f"sample.streams.{role}.allow_unlike_units=true" for role in ("state", "actions")
}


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


def check_serving(config: ingest.Config, options: Options) -> None:
    """Refuses `sample.transforms` that also change a sample outside training, as a crop does."""
    refuse(
        {f"--ingest.serve={options.serve}": options.serve not in (None, NO_SERVING)},
        "OpenTau's checkpoint serves all its datasets. Choose one there, with dataset_repo_id.",
    )
    is_fixed = options.serve != NO_SERVING and centre_crops(config) != {}
    refuse_unservable(config, options, {"sample.transforms that also run in validation": is_fixed})
