"""Converts the config files that older releases saved."""

from contextlib import suppress
from typing import Any


def upgrade_in_place(tree: Any, *, is_run_config: bool) -> None:
    """Upgrades a parsed file. What is malformed is left alone, for the schema to report.

    `is_run_config` says that the file is a config.json, as `ingest train` saves with a run.
    """
    with suppress(KeyError, TypeError):
        if tree["train"]["model"] == "train.policy:ChunkPolicy":
            tree["train"]["model"] = "ingest.training.policy:ChunkPolicy"
    with suppress(KeyError, TypeError):
        if is_run_config and tree["mixture"]["validation_fraction"]:
            for dataset in tree["mixture"]["datasets"]:
                _keep_validation_split(dataset)


def _keep_validation_split(dataset: dict[str, Any]) -> None:
    """Keeps the split of a run of release 0.1, which saved `grew_at` as a list, or not at all."""
    has_every_setting = all(key in dataset for key in ("tactile", "align", "drop_first"))
    if has_every_setting and dataset.get("grew_at", []) == []:
        dataset["grew_at"] = [0]
