"""Tells the user, in one line, which frames have changed since a data state was saved."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ingest.catalog import Catalog, DatasetEntry
from ingest.errors import counted
from ingest.plan.changes import keeps_weights
from ingest.plan.frame_sets import frame_set
from ingest.plan.matching import Match
from ingest.plan.records import read_episodes
from ingest.plan.state import DataState, SelectionRecord

_MAX_DATASETS, _MAX_EPISODES = 3, 5


def describe_changes(
    catalog: Catalog, matches: Sequence[Match], records: Mapping[str, SelectionRecord]
) -> str | None:
    """Returns the line, or None if nothing has changed. `records` are of the frames now."""
    pairs = zip(catalog.datasets, matches, strict=True)
    changed = [(dataset, found) for dataset, found in pairs if found.before or found.added_episodes]
    sentences = [
        f"Dataset {dataset.name!r} resumes {' and '.join(_effects(catalog, found))}: "
        f"{'; '.join(_causes(dataset, found, records[dataset.name]))}."
        for dataset, found in changed[:_MAX_DATASETS]
    ]
    if more := len(changed[_MAX_DATASETS:]):
        sentences.append(f"The frames of {counted(more, 'more dataset')} have changed too.")
    if changed and not any(_is_reweighted(catalog, found) for _, found in changed):
        sentences.append("The other frames keep their progress.")
    return " ".join(sentences) or None


def _effects(catalog: Catalog, found: Match) -> list[str]:
    left, joined = 0, found.cohorts[-1].selection.frames if found.added_episodes else 0
    for cohort in found.cohorts:
        if before := found.before.get(cohort.name):
            then, now = frame_set(before.selection), frame_set(cohort.selection)
            left, joined = left + len(then - now), joined + len(now - then)
    effects = [f"without {counted(left, 'frame')}"] if left else []
    effects += [f"with {counted(joined, 'more frame')}"] if joined else []
    is_reweighted = not effects or (not joined and _is_reweighted(catalog, found))
    return [*effects, "with new weights"] if is_reweighted else effects


def _is_reweighted(catalog: Catalog, found: Match) -> bool:
    return catalog.follows_frame_weights and any(
        (before.selection.is_weighted or after.selection.is_weighted)
        and after.selection.frames
        and not keeps_weights(before, after)
        for after in found.cohorts
        if (before := found.before.get(after.name))
    )


def _causes(dataset: DatasetEntry, found: Match, now: SelectionRecord) -> Iterator[str]:
    index, then, grown = dataset.episodes.index, found.record, found.added_episodes
    if then:  # The newest cohort may have episodes that were there, but had no selected frames.
        grown = int(np.count_nonzero(index[dataset.selection.episode_slots] >= then.end))
    if grown:
        yield f"it has grown by {counted(grown, 'episode')}"
    if not then:
        return
    was_used = read_episodes(then, dataset).is_used
    is_used = dataset.episodes.requested(dataset.config) & (index < then.end)
    for flags, verb in ((was_used & ~is_used, "left out"), (is_used & ~was_used, "taken in")):
        if len(numbers := index[np.flatnonzero(flags)]):
            listed = ", ".join(map(str, numbers[:_MAX_EPISODES]))
            listed += f" and {more:,} more" if (more := len(numbers[_MAX_EPISODES:])) else ""
            yield (
                f"episodes {listed} are {verb}"
                if numbers[1:].size
                else f"episode {listed} is {verb}"
            )
    for rule in sorted(then.rules.keys() | now.rules.keys()):
        if then.rules.get(rule) != now.rules.get(rule):
            yield f"{rule} is now {' '.join(now.rules.get(rule, 'not set').split())}"
    if then.margins != now.margins:
        yield "episodes now lose their first {} and last {} frames".format(*now.margins)
    if then.inputs != now.inputs and then.rules == now.rules:
        yield "its side tables, frame_ranges or unreadable episodes differ"


def describe_shards(catalog: Catalog, state: DataState) -> str | None:
    """Returns a warning if the config asks for other shards than the run has."""
    loader, shards = catalog.config.loader, state.mix.shards or 1
    if loader.shards in (None, shards) or not loader.shuffle:
        return None
    return (
        f"Warning: loader.shards is {loader.shards}, but the run keeps the {shards} that it began "
        "with, since its order depends on that. Only a new run takes another number."
    )
