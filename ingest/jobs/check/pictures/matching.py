"""Scores how well a camera's motion matches the joints' at each lag.

Nobody knows how a joint moves the pixels, and that changes with the pose. But for a few seconds it
is about linear. Two scores build on that, and are added:

- *Fit*: how much of the pictures' motion in a window is a linear function of the joints'
  velocities. It needs only smooth motion, and ignores the joints that the camera does not see.
- *Likeness*: whether rows that accelerate alike in the joints do so in the pictures too. It needs
  some jerks, and copes with a camera that moves far between frames.

At lag n, the joints' row r meets the pictures' row r + n.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter1d

from ingest.arrays import Floats

FARTHEST = 90  # Lags are scored up to so many rows. The far ones show what chance gives.
LAGS = np.arange(-FARTHEST, FARTHEST + 1)
REACH = 20  # The largest lag that can be an answer.
PARTS = 8  # Of an episode, each of which has scores of its own.
FEWEST_ROWS = 48
_PEAK_WIDTH = 8

_FIT_WINDOWS, _FIT_MARGIN, _FIT_DIRECTIONS = (32, 64, 128), 12, 4
_NEIGHBOURS, _LIKENESS_WINDOW, _EDGE = 20, 40, 3
# Gaussian widths in rows. What is faster than the first is noise, such as a codec's flicker, and
# what is slower than the second is no acceleration.
_FAST, _SLOW = 0.7, 3.0


def match(pictures: Floats, joints: Floats) -> tuple[Floats, Floats]:
    """Two arrays of [PARTS, LAGS], from each side's motion. Lags of over half its length are NaN.

    The first is the surer. The second is from short windows, so it follows a lag that changes.
    Summed over the parts, chance has a spread of 1 in each.
    """
    is_scored = np.abs(LAGS) <= len(joints) // 2
    views = [_likeness(pictures, joints), *(_fit(pictures, joints, size) for size in _FIT_WINDOWS)]
    likeness, short, middle, long = (
        in_units_of_chance(np.where(is_scored, view, np.nan)) for view in views
    )
    return in_units_of_chance(likeness + middle + long), in_units_of_chance(likeness + short)


def in_units_of_chance(scores: Floats) -> Floats:
    """Scales [parts, LAGS] by the spread of their sum at the lags that are far from its peak."""
    total = scores.sum(axis=0)
    far = total[np.abs(LAGS - LAGS[peak_of(total)]) > _PEAK_WIDTH]
    return np.asarray(scores / (np.sqrt(np.nanmean(far**2)) + 1e-9))


def peak_of(scores: Floats) -> int:
    """Where among LAGS the best score within reach is."""
    return int(np.nanargmax(np.where(np.abs(LAGS) <= REACH, scores, np.nan)))


def _fit(pictures: Floats, joints: Floats, size: int) -> Floats:
    count, scores = len(joints), np.zeros((PARTS, len(LAGS)))
    size = min(size, count - 2 * _FIT_MARGIN)
    pictures, joints = _smoothed(pictures, 1), _smoothed(joints, 1)
    taper = np.hanning(size + 2)[1:-1] ** 0.25

    def centred(windows: Floats) -> Floats:
        """From [..., numbers, rows] to [..., rows, numbers]."""
        return np.swapaxes((windows - windows.mean(axis=-1, keepdims=True)) * taper, -1, -2)

    # The joints go round at the ends, so that each window has a score at every lag.
    joint_windows = sliding_window_view(np.concatenate([joints, joints[: size - 1]]), size, axis=0)
    least_energy = 0.1 * size * float(joints.var(axis=0).sum())
    bases: dict[int, Floats] = {}  # By the start of the joints' window.
    last = count - _FIT_MARGIN - size
    starts = np.linspace(_FIT_MARGIN, last, 1 + -(-6 * (last - _FIT_MARGIN) // size)).astype(int)
    for start in starts.tolist():
        directions, sizes, _ = np.linalg.svd(centred(pictures[start : start + size].T), False)
        directions, sizes = directions[:, :_FIT_DIRECTIONS], sizes[:_FIT_DIRECTIONS]
        if sizes[0] < 1e-6:
            continue
        partners = ((start - LAGS) % count).tolist()
        new = sorted(set(partners) - bases.keys())
        bases |= zip(new, _bases(centred(joint_windows[new]), least_energy), strict=True)
        bases = {at: bases[at] for at in partners}
        along = directions.T @ np.stack([bases[at] for at in partners])
        explained = np.sum(along**2, axis=-1)
        # The logarithm of what is left over, since 99% explained says far more than 90%.
        own = -np.log(1.01 - explained) @ (sizes / sizes.sum())
        share = np.bincount(_parts(count)[start : start + size], taper**4, PARTS)
        scores += np.outer(share / share.sum(), own - own.mean())
    return scores


def _bases(windows: Floats, least_energy: float) -> Floats:
    """For each window, orthogonal columns that span the joints' velocities.

    The columns of faint motions are shorter.
    """
    energies, axes = np.linalg.eigh(np.swapaxes(windows, 1, 2) @ windows)
    ridge = 1e-3 * (energies.sum(axis=1, keepdims=True) + least_energy) + 1e-12
    return np.asarray(windows @ axes / np.sqrt(energies + ridge)[:, None])


def _likeness(picture_motion: Floats, joint_motion: Floats) -> Floats:
    pictures, joints = _table(picture_motion), _table(joint_motion)
    padded = np.pad(pictures, ((FARTHEST, FARTHEST), (0, 0)))
    picture_energy, joint_energy = np.sum(padded**2, axis=1), np.sum(joints**2, axis=1)
    scores, overlap, parts = np.zeros((PARTS, len(LAGS))), np.zeros(len(LAGS)), _parts(len(joints))
    for column, lag in enumerate(LAGS):
        shifted = slice(FARTHEST + lag, FARTHEST + lag + len(joints))
        scores[:, column] = np.bincount(parts, np.sum(padded[shifted] * joints, axis=1), PARTS)
        overlap[column] = picture_energy[shifted] @ joint_energy
    return np.asarray(scores / np.sqrt(overlap + 0.05 * overlap.max() + 1e-12))


def _table(motion: Floats) -> Floats:
    """[rows, neighbours]: how alike each row's acceleration is to that of each row after it."""
    size, changes = _LIKENESS_WINDOW, _smoothed(motion, _FAST) - _smoothed(motion, _SLOW)
    lengths = np.linalg.norm(changes, axis=1, keepdims=True)
    if lengths.max() < 1e-6:
        return np.zeros((len(motion), _NEIGHBOURS))
    # No single jerk may decide, and the faint noise of a pause must not count as motion.
    changes /= (lengths + max(np.quantile(lengths, 0.4), 0.1 * lengths.mean())) ** 0.7
    least_energy = 0.1 * size * np.mean(np.sum(changes**2, axis=1))
    padded, taper = np.pad(changes, ((size, size), (0, 0))), np.sqrt(np.hanning(size + 2)[1:-1])
    table = np.zeros((len(padded), _NEIGHBOURS))
    rows, offsets = np.nonzero(np.add.outer(range(size), range(_NEIGHBOURS)) < size)
    for start, window in enumerate(sliding_window_view(padded, size, axis=0)):
        products = (window * taper).T @ (window * taper)
        ridge = 0.02 * (np.trace(products) + least_energy)
        # This makes each direction of motion count alike, however large it looks to the camera.
        whitened = np.linalg.solve(products + ridge * np.eye(size), products)
        table[start + rows, offsets] += whitened[rows, rows + offsets]
    table = table[size:-size]
    table -= _smoothed(table, 2 * _SLOW)
    # Both sides have the same ends, so these would match at lag 0 whatever happened between them.
    table[np.add.outer(range(len(table)), range(_NEIGHBOURS)) >= len(table) - _EDGE] = 0
    table[:_EDGE] = 0
    return table


def _parts(count: int) -> np.ndarray:
    return np.arange(count) * PARTS // count


def _smoothed(values: Floats, width: float) -> Floats:
    return np.asarray(gaussian_filter1d(values, width, axis=0))
