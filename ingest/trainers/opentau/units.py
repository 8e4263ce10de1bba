"""Refuses an OpenTau run that would pool the statistics of datasets in unlike units."""

import logging
from typing import Any

import ingest
from ingest.trainers.options import Options

logger = logging.getLogger("ingest")
ALLOW_UNLIKE_UNITS = {
    role: f"sample.streams.{role}.allow_unlike_units=true" for role in ("state", "actions")
}


def check_units(cfg: Any, meta: Any, options: Options) -> None:
    """Checks each set of datasets that OpenTau pools: those of one robot type and control mode.

    A resumed run has its statistics already, so it only gets a warning.
    """
    if getattr(cfg.policy, "norm_stats_override_path", None):
        return
    for norm_key, names in meta.norm_key_to_dataset_names.items():
        for role, allowed in ALLOW_UNLIKE_UNITS.items():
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
