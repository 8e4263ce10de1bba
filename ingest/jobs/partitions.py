"""Splits a dataset's episodes among the tasks of a job, and estimates how long each takes."""

import math

import numpy as np

from ingest.catalog import DatasetEntry

# These costs decide only whether a job starts Ray, so their order of magnitude is enough.
_LOCAL_FILE_S, _REMOTE_FILE_S = 0.003, 0.15  # To find and read an episode's part of one file.
_ROW_S = 2e-5
PIXEL_S = 1e-8  # To decode one.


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


def estimate_seconds(dataset: DatasetEntry, episodes: int, rows: int, decoded: int) -> float:
    """Estimates one core's time to read so many rows, and decode so many frames of each camera."""
    file_s = _REMOTE_FILE_S if dataset.store.is_remote else _LOCAL_FILE_S
    pixels = sum(math.prod(camera.shape[-2:]) for camera in dataset.cameras.values())
    files = episodes * (1 + len(dataset.cameras))
    return files * file_s + rows * _ROW_S + decoded * pixels * PIXEL_S
