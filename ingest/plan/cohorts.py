"""Divides a dataset's frames into cohorts.

The episodes that were added between two starts of a run form a *cohort*, which is mixed as if it
were a separate dataset. So the earlier episodes keep their order and their progress.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Ints
from ingest.catalog import DatasetEntry
from ingest.catalog.selection import Selection
from ingest.hashing import hash64
from ingest.plan.interleave import Interleave
from ingest.plan.state import DatasetState, DataState, GopRuns


@dataclass(frozen=True)
class Division:
    """How a cohort is divided among several shards."""

    turns: Interleave
    episode_index: Ints  # By slot.
    stretch: int  # So many consecutive episode numbers stay together.

    def line(self, episode_slot: Ints) -> Ints:
        """Returns the order in which ranges of frames are cut into shards.

        It is random, but depends on the episodes' numbers alone, so that later runs have it too.
        """
        return np.argsort(hash64(self.episode_index[episode_slot] // self.stretch), kind="stable")


@dataclass(frozen=True)
class Cohort:
    name: str  # Its key in `DataState.datasets`.
    dataset: int  # The dataset's number in the config.
    selection: Selection
    state: DatasetState
    start: int = 0  # Episodes below this number belong to an earlier cohort.
    division: Division | None = None  # None if any shard may get any of its frames.

    @property
    def turns(self) -> Interleave | None:
        return self.division.turns if self.division else None


def new_cohort(
    dataset: DatasetEntry, number: int, selection: Selection, gop_runs: GopRuns
) -> Cohort:
    state = DatasetState(
        fingerprint=selection.fingerprint(dataset.episodes),
        gop_runs=gop_runs,
        gop_offset=_gop_offset(dataset, gop_runs.gop),
        end=end_of(dataset, selection),
    )
    return Cohort(_cohort_name(dataset, number), dataset.number, selection, state)


def split_as_saved(
    dataset: DatasetEntry, selection: Selection, saved: DataState
) -> tuple[list[Cohort], Selection]:
    """Gives each saved cohort as many frames as it had. Returns them, and the frames left over."""
    cohorts: list[Cohort] = []
    while (name := _cohort_name(dataset, len(cohorts))) in saved.datasets:
        frames = saved.frames_of(name)
        own, selection = selection.split_after(selection.frames if frames is None else frames)
        state = saved.datasets[name]
        if state.end is None:
            state = state.model_copy(update={"end": end_of(dataset, own)})
        start = cohorts[-1].state.end or 0 if cohorts else 0
        cohorts.append(Cohort(name, dataset.number, own, state, start))
    return cohorts, selection


def split_by_episode(
    dataset: DatasetEntry, selection: Selection, cohorts: Sequence[Cohort]
) -> tuple[list[Selection], Selection]:
    """Returns the frames that lie in each cohort's episodes, and those of later episodes."""
    parts = []
    for cohort in cohorts:
        is_own = dataset.episodes.index[selection.episode_slot] < (cohort.state.end or 0)
        parts.append(selection.subset(is_own))
        selection = selection.subset(~is_own)
    return parts, selection


def are_as_saved(dataset: DatasetEntry, cohorts: Sequence[Cohort]) -> bool:
    """Tells whether each cohort has the frames and weights that its state was saved with."""
    return all(c.selection.fingerprint(dataset.episodes) == c.state.fingerprint for c in cohorts)


def end_of(dataset: DatasetEntry, selection: Selection) -> int:
    """Returns one more than the number of the last selected episode."""
    return int(dataset.episodes.index[selection.episode_slot[-1]]) + 1 if selection.frames else 0


def _cohort_name(dataset: DatasetEntry, number: int) -> str:
    return f"{dataset.name} (added episodes {number})" if number else dataset.name


def _gop_offset(dataset: DatasetEntry, gop: int) -> int:
    """Returns the most common camera lag, modulo the GOP, so that GOP runs suit most cameras."""
    videos = [key for key, camera in dataset.cameras.items() if camera.is_video]
    offsets = Counter(dataset.camera_lag.get(key, 0) % gop for key in videos)
    return max(sorted(offsets), key=offsets.__getitem__, default=0)
