"""Converts the data states that older releases saved.

Their runs keep the order that they began with, which `MixSpec.shards` marks as None. Besides:

upgrade_keys           They had no `epoch` outside a loader's section.
possible_records       They did not record how a dataset's frames were selected.
last_round             They dealt a finite plan's last round in whole batches.
upgrade_fingerprints   They rounded float64 columns to float32 before `frame_weight` saw them.
with_saved_split       They chose the validation split in another way, which such a run keeps.
"""

import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ingest.catalog import Catalog, DatasetEntry, open_dataset
from ingest.catalog.selection import Selection
from ingest.config import Config
from ingest.errors import ConfigError
from ingest.plan.cohorts import split_as_saved
from ingest.plan.records import record_selection
from ingest.plan.state import VERSION, DataState, SelectionRecord

logger = logging.getLogger("ingest")
_MAX_GUESSES, _MAX_GUESSES_WITH_RULES = 256, 16  # Each guess with rules evaluates them.


def upgrade_keys(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Converts a state of version 1 or 2. One of release 0.1 has no top-level `epoch`."""
    if saved.get("version", 1) not in (1, 2):
        return saved
    if "epoch" in saved:
        return {**saved, "version": VERSION}
    return {
        **saved,
        "version": VERSION,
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


def rules_of(catalog: Catalog, dataset: DatasetEntry) -> dict[str, str]:
    """Returns what `DatasetState.rules` would have recorded of the current settings."""
    rules = catalog.config.mixture.rules(dataset.config)
    if dataset.camera_lag:
        rules["camera_lag"] = str(dict(sorted(dataset.camera_lag.items())))
    if any(margins := dataset.window_margins):
        rules["whole_windows"] = f"{margins.first} frames back and {margins.last} ahead"
    return rules


def possible_records(
    catalog: Catalog, dataset: DatasetEntry, rules: dict[str, str]
) -> Iterator[SelectionRecord]:
    """Yields guesses at the settings of a state that has only their `rules` and a fingerprint.

    They undo what users most often add: left-out episodes, and margins. A wrong guess does no harm,
    since its frames do not have the fingerprint.
    """
    rules = {key: rules[key] for key in ("drop_idle", "where", "frame_weight") if key in rules}
    now, excluded = dataset.config, dataset.config.exclude_episodes
    exclusions = itertools.chain(
        [excluded, ()],
        (excluded[:count] for count in range(len(excluded) - 1, 0, -1)[:4]),
        itertools.chain.from_iterable(
            itertools.combinations(excluded, count) for count in range(len(excluded) - 1, 0, -1)
        ),
    )
    others = itertools.product(
        dict.fromkeys([now.episodes, None]),
        dict.fromkeys([now.drop_first, 0]),
        dict.fromkeys([now.drop_last, 0]),
    )
    keys, variants = ("episodes", "drop_first", "drop_last"), list(others)
    guesses = (
        dict(zip(keys, variant, strict=True), exclude_episodes=exclusion)
        for exclusion in exclusions
        for variant in variants
    )
    for guess in itertools.islice(guesses, _MAX_GUESSES_WITH_RULES if rules else _MAX_GUESSES):
        entry = replace(dataset, config=now.model_copy(update=guess))
        record = record_selection(catalog, entry, None)
        yield record.model_copy(update={"rules": rules, "unweighted": None})


def upgrade_fingerprints(catalog: Catalog, saved: DataState) -> DataState:
    """Replaces each fingerprint that differs from today's only by the rounding of its weights."""
    datasets = dict(saved.datasets)
    for dataset in catalog.datasets:
        if dataset.selection.weights is None or dataset.name in saved.selections:
            continue
        for cohort in split_as_saved(dataset, dataset.selection, saved)[0]:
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
