"""Finds the episodes in which two cameras have each other's keys.

In such an episode, each of the two is unlike itself in most episodes, and like the other. That is
judged by how it looks and, since two wrists' cameras look alike, by the joints that it moves with.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d

from ingest.arrays import Floats
from ingest.sync.motion import SIZE, Pictures

FEWEST_EPISODES = 3
_CELL = 8
_CLOSER = 0.6  # With the keys exchanged, the distances shrink to this share or less.


@dataclass(frozen=True)
class Signature:
    """One camera in one episode."""

    look: Floats  # The mean colour of each cell, and how much the cell varies.
    joints: Floats  # For each joint, the correlation of its speed with the picture's.

    @classmethod
    def of(cls, colour: Floats, pictures: Pictures, motion: Floats, joints: Floats) -> "Signature":
        """`colour` is the mean picture, [channels, *SIZE]. The last two are each side's motion."""
        some = pictures[:: max(len(pictures) // 256, 1)]
        planes = np.concatenate([colour, 2 * some.std(axis=0)[None]])
        cells = planes.reshape(-1, SIZE[0] // _CELL, _CELL, SIZE[1] // _CELL, _CELL).mean((2, 4))
        speeds = np.column_stack([np.linalg.norm(motion, axis=1), np.abs(joints)])
        speeds = gaussian_filter1d(speeds, 3, axis=0)
        speeds = (speeds - speeds.mean(axis=0)) / (speeds.std(axis=0) + 1e-9)
        return cls(cells.ravel(), speeds[:, 0] @ speeds[:, 1:] / len(speeds))


def find_swaps(episodes: Mapping[int, Mapping[str, Signature]]) -> list[tuple[int, str, str]]:
    """Each episode that has two cameras swapped, with their keys."""
    if len(episodes) < FEWEST_EPISODES:
        return []
    found = []
    for first, second in itertools.combinations(next(iter(episodes.values())), 2):
        pairs = [(cameras[first], cameras[second]) for cameras in episodes.values()]
        if pairs[0][0].look.shape != pairs[0][1].look.shape:  # Colour, and depth.
            continue
        by_look, look_ratio = _crossed(np.array([[a.look, b.look] for a, b in pairs]), 1.0)
        by_joints, _ = _crossed(np.array([[a.joints, b.joints] for a, b in pairs]), 0.5)
        is_swapped = by_look | (by_joints & (look_ratio < 1.1))
        found += [(episode, first, second) for episode in itertools.compress(episodes, is_swapped)]
    return found


def _crossed(values: Floats, least: float) -> tuple[np.ndarray, Floats]:
    """Which episodes of [episodes, 2, numbers] fit far better with their two exchanged.

    Also by what factor that changes their distance from the usual, which has to be `least` or more.
    """
    usual = np.median(values, axis=0)
    straight = np.linalg.norm(values - usual, axis=2)
    crossed = np.linalg.norm(values[:, ::-1] - usual, axis=2)
    ratio = (crossed.sum(axis=1) + 1e-9) / (straight.sum(axis=1) + 1e-9)
    stands_out = straight.sum(axis=1) > 1.5 * np.median(straight.sum(axis=1))
    are_both_closer = ((crossed[:, ::-1] < straight) & (straight > least)).all(axis=1)
    return (ratio < _CLOSER) & stands_out & are_both_closer, ratio
