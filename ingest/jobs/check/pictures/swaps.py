"""Finds the episodes in which two cameras have each other's keys.

Two cameras differ in much the same way in every episode, even where the scene changes for both. In
a swapped episode that difference points the other way. It is judged by the cameras' colours, by
where their pictures vary and, since two wrists' cameras look alike, by the joints they move with.
"""

import itertools
from collections.abc import Mapping

import numpy as np
from scipy.ndimage import gaussian_filter1d

from ingest.arrays import Floats
from ingest.jobs.check.pictures.motion import Pictures, cell_means

MIN_EPISODES = 3
Signature = dict[str, Floats]  # The features of one camera in one episode, by cue.
_CELL = 8
# By cue: two cameras that usually differ by less than this are alike in it.
_MIN_DIFFERENCE = {"colour": 20.0, "variation": 1.5, "joints": 0.4}
_MIN_COSINE = 0.5  # The minimum cosine between a typical episode's difference and the usual one.


def camera_signature(
    colour: Floats, pictures: Pictures, motion: Floats, joints: Floats
) -> Signature:
    """Returns what tells a camera apart from the others in one episode.

    `colour` is the mean picture, [channels, *SIZE]. `motion` and `joints` are from `motion.py`.
    """
    variation = pictures[:: max(len(pictures) // 256, 1)].std(axis=0)
    speeds = np.column_stack([np.linalg.norm(motion, axis=1), np.abs(joints)])
    speeds = gaussian_filter1d(speeds, 3, axis=0)
    speeds = (speeds - speeds.mean(axis=0)) / (speeds.std(axis=0) + 1e-9)
    return {
        "colour": cell_means(colour, _CELL).ravel(),
        "variation": np.log(cell_means(variation, _CELL).ravel() + 2),
        "joints": speeds[:, 0] @ speeds[:, 1:] / len(speeds),  # Correlations of the speeds.
    }


def find_swaps(episodes: Mapping[int, tuple[Signature, Signature]]) -> list[int]:
    """Returns the episodes in which two cameras are swapped, given their signatures in each."""
    pairs = list(episodes.values())
    if len(pairs) < MIN_EPISODES or len({signature["colour"].shape for signature in pairs[0]}) > 1:
        return []
    votes = np.array(
        [
            _votes(np.array([first[cue] - second[cue] for first, second in pairs]), minimum)
            for cue, minimum in _MIN_DIFFERENCE.items()
        ]
    )
    return list(itertools.compress(episodes, votes.sum(axis=0) < 0))


def _votes(differences: Floats, minimum: float) -> Floats:
    """Returns for each episode 1 if its difference is the usual one, -1 if reversed, or else 0."""
    count, lengths = len(differences), np.linalg.norm(differences, axis=1) + 1e-9
    directions = differences / lengths[:, None]
    # With the minority's signs flipped, each episode is compared with the sum of the others.
    signs = np.sign(directions @ np.linalg.svd(directions, full_matrices=False)[2][0])
    signs *= np.sign(signs.sum())
    turned = directions * signs[:, None]
    usual = turned.sum(axis=0) - turned
    cosines = np.sum(directions * usual, axis=1) / (np.linalg.norm(usual, axis=1) + 1e-9)
    typical, length = np.median(np.abs(cosines)), np.median(lengths)
    is_clear = (np.abs(cosines) > 0.6 * typical) & (np.abs(np.log(lengths / length)) < 1)
    # If the usual direction is an accident, many episodes lie across it or against it.
    are_most_usual = np.count_nonzero(is_clear & (cosines > 0)) >= 0.6 * count
    if typical < _MIN_COSINE or length < minimum or not are_most_usual:
        return np.zeros(count)
    return np.asarray(np.sign(cosines) * is_clear)
