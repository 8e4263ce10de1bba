"""Decides which cohorts are divided among the shards, and in what stretches."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ingest.catalog import Catalog, DatasetEntry
from ingest.plan.cohorts import Cohort, Division
from ingest.plan.interleave import Interleave, first_turn
from ingest.plan.matching import Match

# Where episodes share files, a stretch has about so many frames. Remote files are fetched in chunks
# of a few episodes, and the chunks at a stretch's ends are fetched by two nodes.
_SHARED_FILE_FRAMES = 16_384
_UNDIVIDED_SHARE = 0.05  # The most that undivided cohorts may add to a shard's frames.


def divide(catalog: Catalog, matches: Sequence[Match], shards: int, depth: int) -> list[Match]:
    """Gives the cohorts their `division`. A saved one keeps its stretches, which fix its order."""
    cohorts = [cohort for found in matches for cohort in found.cohorts]
    undivided = _too_small(cohorts, shards)

    def divided(cohort: Cohort) -> Cohort:
        dataset, stretch = catalog.datasets[cohort.dataset], cohort.state.stretch
        if stretch is None:
            stretch = 0 if cohort.name in undivided else _episodes_per_stretch(dataset)
        turns = Interleave(shards, depth, first_turn(cohort.name, shards))
        return replace(
            cohort,
            state=cohort.state.model_copy(update={"stretch": stretch}),
            division=Division(turns, dataset.episodes.index, stretch) if stretch else None,
        )

    return [
        replace(
            found,
            cohorts=[divided(cohort) for cohort in found.cohorts],
            before={name: divided(cohort) for name, cohort in found.before.items()},
        )
        for found in matches
    ]


def _too_small(cohorts: Sequence[Cohort], shards: int) -> set[str]:
    """Returns the smallest cohorts with fewer episodes than shards, as far as they fit anywhere."""
    room, names = _UNDIVIDED_SHARE * sum(c.selection.frames for c in cohorts) / shards, set()
    for cohort in sorted(cohorts, key=lambda cohort: cohort.selection.frames):
        if cohort.selection.frames > room:
            break
        if len(cohort.selection.episode_slots) < shards:
            room -= cohort.selection.frames
            names.add(cohort.name)
    return names


def _episodes_per_stretch(dataset: DatasetEntry) -> int:
    """Returns a power of two, so that it seldom changes as the dataset grows."""
    if not dataset.source.shares_files:
        return 1
    length = max(1.0, dataset.episodes.length.sum() / max(1, len(dataset.episodes.length)))
    return 1 << max(0, round(math.log2(_SHARED_FILE_FRAMES / length)))
