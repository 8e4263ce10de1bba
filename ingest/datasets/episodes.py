"""A dataset's episodes, as one set of arrays."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.config import DatasetConfig


@dataclass(frozen=True)
class EpisodeTable:
    """All of a dataset's episodes, sorted by `index`.

    An `episode_slot` is an index into these arrays. It differs from the episode's number, `index`,
    where episodes have been deleted: those numbered 0, 2 and 5 have the slots 0, 1 and 2.

    A faulty entry is recorded and not refused here, since the config may leave its episode out.
    """

    index: Ints
    length: Ints  # In rows. 0 for the slots in `faults`.
    first_frame: Ints  # Dataset-wide. It stands in for an absent `index` column.
    task_lists: list[tuple[str, ...]]  # The distinct lists of tasks that episodes have.
    task_list: Ints  # Each episode's index into `task_lists`.
    faults: dict[int, str]  # By slot: why the episode's length is unknown.
    # By a camera's key, or by "" for the rows: the slots for which the metadata names no file.
    unplaced: Mapping[str, Collection[int]]
    unfinished_slots: Ints  # The episodes in the files that `skip_unfinished_files` skipped.
    unfinished_files: list[str]

    def tasks_of(self, episode_slot: int) -> tuple[str, ...]:
        return self.task_lists[self.task_list[episode_slot]]

    def requested(self, config: DatasetConfig) -> NDArray[np.bool_]:
        """Returns whether the dataset's settings include each episode, in either split."""
        is_requested = ~np.isin(self.index, config.exclude_episodes)
        if config.episodes is not None:
            is_requested &= np.isin(self.index, config.episodes)
        is_requested[self.unfinished_slots] = False
        return is_requested
