"""Converts the data states that older releases saved. No other module knows how they differ.

upgrade_keys           They had no `epoch` outside a loader's section.
last_round             They dealt a finite plan's last round in whole batches.
upgrade_fingerprints   They rounded float64 columns to float32 before `frame_weight` saw them.
with_saved_split       They chose the validation split in another way, which such a run keeps.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from ingest.catalog import Catalog, DatasetEntry, open_dataset
from ingest.catalog.selection import Selection
from ingest.config import Config
from ingest.errors import ConfigError
from ingest.plan.cohorts import match_saved_cohorts, rules_of
from ingest.plan.state import DataState

logger = logging.getLogger("ingest")


def upgrade_keys(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds the keys that a state of release 0.1 lacks. Such a state has no top-level `epoch`."""
    if "epoch" in saved:
        return saved
    return {
        **saved,
        "epoch": (saved.get("loader") or {}).get("epoch", 0),
        "grew_at": {name: [0] for name in saved.get("datasets", ())} | saved.get("grew_at", {}),
    }


def last_round(
    loader: Mapping[str, Any], state: DataState, batch_size: int
) -> tuple[int, ...] | None:
    """Returns the bounds of the ranks' blocks in the last round, if that was dealt unevenly.

    A state that covers only some ranks cannot be dealt again, as it does not say what the others
    have delivered. So each rank has to finish the very block that it had.
    """
    world_size, block_size = loader["world_size"], loader["block_size"]
    if loader.get("even_tail") or not block_size or not (total := state.mixer().total):
        return None
    size = total % (block_size * world_size)
    batches_each, spare = divmod(-(-size // batch_size), world_size)
    batches_before = (batches_each * rank + min(rank, spare) for rank in range(world_size + 1))
    return tuple(min(total - size + count * batch_size, total) for count in batches_before)


def upgrade_fingerprints(catalog: Catalog, saved: DataState) -> DataState:
    """Replaces each fingerprint that differs from today's only by the rounding of its weights."""
    datasets = dict(saved.datasets)
    for dataset in catalog.datasets:
        if dataset.selection.weights is None:
            continue
        for cohort in match_saved_cohorts(dataset, saved)[0]:
            state, current = cohort.state, cohort.selection.fingerprint(dataset.episodes)
            if (
                state.fingerprint != current
                and state.rules == rules_of(catalog, dataset)
                and state.fingerprint == _float32_fingerprint(catalog, dataset, cohort.selection)
            ):
                datasets[cohort.name] = state.model_copy(update={"fingerprint": current})
    return saved.model_copy(update={"datasets": datasets})


def _float32_fingerprint(catalog: Catalog, dataset: DatasetEntry, cohort: Selection) -> str | None:
    """Returns the cohort's fingerprint with rounded columns, or None if that changes its frames."""
    try:
        rounded = open_dataset(
            catalog.config, dataset.number, dataset.name, catalog.split, as_float32=True
        )
    except ConfigError:  # Rounding leaves no frames, or makes a weight unusable.
        return None
    old = rounded.selection.subset(np.isin(rounded.selection.episode_slot, cohort.episode_slot))
    is_same = np.array_equal(old.frame_indices(), cohort.frame_indices())
    return old.fingerprint(dataset.episodes) if is_same else None


def with_saved_split(config: Config, saved: DataState, *, warn: bool) -> Config:
    """Sets `grew_at` on each dataset whose validation split was first chosen by release 0.1."""
    if not config.mixture.validation_fraction:
        return config
    changes, is_unstated = {}, False
    for number, name in enumerate(config.mixture.names()):
        dataset = config.mixture.datasets[number]
        if starts := saved.grew_at.get(name):
            changes[f"mixture.datasets.{number}.grew_at"] = sorted(
                {*starts, *(dataset.grew_at or ())}
            )
            is_unstated |= not dataset.grew_at and dataset.validation_episodes is None
    if warn and is_unstated:
        logger.warning(
            "Warning: This run keeps the validation split of release 0.1, which only its data "
            "state knows. Read its validation split with ingest.pin_commits(config, state)."
        )
    return config.replace(changes)


def split_to_save(catalog: Catalog) -> dict[str, list[int]]:
    """Returns `DataState.grew_at`. It ends with where any episodes that are added will start."""
    return {
        dataset.name: sorted({*dataset.config.grew_at, int(dataset.episodes.index[-1]) + 1})
        for dataset in catalog.datasets
        if dataset.config.grew_at and len(dataset.episodes.index)
    }
