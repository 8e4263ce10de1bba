"""Splits a dataset's episodes among the tasks of a job."""

import numpy as np

from ingest.catalog import DatasetEntry


def partition_episodes(dataset: DatasetEntry, max_frames: int) -> list[list[int]]:
    """Splits the selected episode slots, in order, into lists of at most about `max_frames`.

    A small dataset gets smaller partitions, so that it still keeps several workers busy.
    """
    episode_slots = dataset.selection.episode_slots
    lengths = dataset.episodes.length[episode_slots]
    target = min(max_frames, max(int(lengths.sum()) // 8, 500))
    partition = (np.cumsum(lengths) - lengths) // target
    parts = np.split(episode_slots, np.flatnonzero(np.diff(partition)) + 1)
    return [part.tolist() for part in parts if len(part)]


def count_frames(dataset: DatasetEntry, episode_slots: list[int]) -> int:
    """Counts the stored frames of some episodes, whether or not they are selected."""
    return int(dataset.episodes.length[episode_slots].sum())
