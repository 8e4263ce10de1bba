"""Converts the configs that older releases saved."""

from contextlib import suppress
from typing import Any


def current_model_path(path: str) -> str:
    """Returns the import path that a `train.model` has now."""
    return "ingest.training.policy:ChunkPolicy" if path == "train.policy:ChunkPolicy" else path


def keep_validation_split(tree: Any) -> None:
    """Edits a run's config.json from release 0.1, which saved `grew_at` as a list, or not at all.

    What is malformed is left alone, for the schema to report.
    """
    with suppress(KeyError, TypeError):
        mixture = tree["mixture"]
        for dataset in mixture["datasets"] if mixture["validation_fraction"] else ():
            has_every_setting = all(key in dataset for key in ("tactile", "align", "drop_first"))
            if has_every_setting and dataset.get("grew_at", []) == []:
                dataset["grew_at"] = [0]
