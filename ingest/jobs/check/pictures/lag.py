"""Estimates a camera's lag, by scoring how well its motion matches the joints' at each lag.

How a joint moves the pixels is unknown, and changes with the pose. But over a few seconds it is
nearly linear. Two scores build on that, and are added:

- *Fit*: how much of the pictures' motion in a window is a linear function of the joints'
  velocities. It needs only smooth motion, and ignores the joints that the camera does not see.
- *Similarity*: whether rows with similar joint accelerations are similar in the pictures too. It
  needs some jerks, and copes with a camera that moves far between frames.

At lag n, the joints' row r is compared with the pictures' row r + n.
"""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter1d

from ingest.arrays import Floats

MAX_SCORED_LAG = 90  # In rows. The lags beyond MAX_LAG measure the noise of the scores.
LAGS = np.arange(-MAX_SCORED_LAG, MAX_SCORED_LAG + 1)
MAX_LAG = 20  # The largest lag that is reported.
PARTS = 8  # An episode is cut into so many parts, which are scored separately.
MIN_MATCHED_ROWS = 48
_PEAK_WIDTH = 8

_FIT_WINDOWS, _FIT_MARGIN, _FIT_DIRECTIONS = (32, 64, 128), 12, 4
_NEIGHBOURS, _SIMILARITY_WINDOW, _EDGE = 20, 40, 3
# Gaussian widths in rows. What is faster than the first is noise, such as a codec's flicker, and
# what is slower than the second is no acceleration.
_FAST, _SLOW = 0.7, 3.0
_smooth = partial(gaussian_filter1d, axis=0)  # Over the rows.

# Scores are standardised, so that unrelated motion gives a standard deviation of 1.
_MIN_SCORE = 4.5  # A lag with this score has a confidence of one half.
_USUAL_LAG, _PENALTY_PER_FRAME = 8, 0.2  # A larger lag is rare, so it needs a higher score.
_MIN_DRIFT_SCORE, _MIN_END_SCORE = 6.0, 3.0
# A drift must beat a steady lag, and an episode's lag that of the others, by these margins.
_DRIFT_MARGIN, _OUTLIER_MARGIN = 1.25, 3.0
_SECOND_PEAK = 0.7  # Another peak with this fraction of the best score makes the lag ambiguous.
_MAX_ERROR = 0.6  # The largest standard error of an estimate, in frames.
# A camera that repeats frames is half a frame late, so the rounding must not flip at 0.5.
_ROUNDS_UP_FROM = 0.4


@dataclass(frozen=True)
class Lag:
    """How many frames a camera is late. A camera that is early has a negative lag."""

    exact: float | None  # None if it cannot be estimated.
    confidence: float = 0.0  # From 0 to 1, and at least one half if there is a lag.
    reason: str | None = None  # Why it cannot be estimated.

    @property
    def frames(self) -> int | None:
        return None if self.exact is None else math.floor(self.exact + 1 - _ROUNDS_UP_FROM)


def match(pictures: Floats, joints: Floats) -> tuple[Floats, Floats]:
    """Scores each lag, from the [rows, features] motion of the pictures and of the joints.

    Returns two standardised [PARTS, LAGS] arrays. The first is the more reliable. The second uses
    short windows, so it can follow a lag that changes. Lags of over half the episode's length are
    NaN.
    """
    is_scored = np.abs(LAGS) <= len(joints) // 2
    views = [
        _similarity(pictures, joints),
        *(_fit(pictures, joints, size) for size in _FIT_WINDOWS),
    ]
    similarity, short, middle, long = (
        _standardise(np.where(is_scored, view, np.nan)) for view in views
    )
    return _standardise(similarity + middle + long), _standardise(similarity + short)


def _standardise(scores: Floats) -> Floats:
    """Divides [parts, LAGS] scores by the RMS of their sum at the lags far from its peak."""
    total = scores.sum(axis=0)
    far = total[np.abs(LAGS - LAGS[_find_peak(total)]) > _PEAK_WIDTH]
    return np.asarray(scores / (np.sqrt(np.nanmean(far**2)) + 1e-9))


def _find_peak(scores: Floats) -> int:
    """Returns the index in LAGS of the best score within MAX_LAG."""
    return int(np.nanargmax(np.where(np.abs(LAGS) <= MAX_LAG, scores, np.nan)))


def _fit(pictures: Floats, joints: Floats, size: int) -> Floats:
    """Returns the [PARTS, LAGS] fit scores, from windows of `size` rows."""
    count, scores = len(joints), np.zeros((PARTS, len(LAGS)))
    size = min(size, count - 2 * _FIT_MARGIN)
    pictures, joints = _smooth(pictures, 1), _smooth(joints, 1)
    taper = np.hanning(size + 2)[1:-1] ** 0.25

    def centred(windows: Floats) -> Floats:
        """Centres and tapers [..., features, rows], and returns [..., rows, features]."""
        return np.swapaxes((windows - windows.mean(axis=-1, keepdims=True)) * taper, -1, -2)

    # The joints wrap around at the ends, so that each window has a score at every lag.
    joint_windows = sliding_window_view(np.concatenate([joints, joints[: size - 1]]), size, axis=0)
    min_energy = 0.1 * size * float(joints.var(axis=0).sum())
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
        bases |= zip(new, _bases(centred(joint_windows[new]), min_energy), strict=True)
        bases = {at: bases[at] for at in partners}
        along = directions.T @ np.stack([bases[at] for at in partners])
        explained = np.sum(along**2, axis=-1)
        # This takes the logarithm of the residual, since 99% explained says far more than 90%.
        fit = -np.log(1.01 - explained) @ (sizes / sizes.sum())
        weights = np.bincount(_parts(count)[start : start + size], taper**4, PARTS)
        scores += np.outer(weights / weights.sum(), fit - fit.mean())
    return scores


def _bases(windows: Floats, min_energy: float) -> Floats:
    """Returns orthogonal columns that span the joints' velocities in each window.

    The columns of faint motions are shorter.
    """
    energies, axes = np.linalg.eigh(np.swapaxes(windows, 1, 2) @ windows)
    ridge = 1e-3 * (energies.sum(axis=1, keepdims=True) + min_energy) + 1e-12
    return np.asarray(windows @ axes / np.sqrt(energies + ridge)[:, None])


def _similarity(picture_motion: Floats, joint_motion: Floats) -> Floats:
    """Returns the [PARTS, LAGS] correlation of the two sides' self-similarity tables."""
    pictures, joints = _self_similarity(picture_motion), _self_similarity(joint_motion)
    padded = np.pad(pictures, ((MAX_SCORED_LAG, MAX_SCORED_LAG), (0, 0)))
    picture_energy, joint_energy = np.sum(padded**2, axis=1), np.sum(joints**2, axis=1)
    scores, overlap, parts = np.zeros((PARTS, len(LAGS))), np.zeros(len(LAGS)), _parts(len(joints))
    for column, lag in enumerate(LAGS):
        shifted = slice(MAX_SCORED_LAG + lag, MAX_SCORED_LAG + lag + len(joints))
        scores[:, column] = np.bincount(parts, np.sum(padded[shifted] * joints, axis=1), PARTS)
        overlap[column] = picture_energy[shifted] @ joint_energy
    return np.asarray(scores / np.sqrt(overlap + 0.05 * overlap.max() + 1e-12))


def _self_similarity(motion: Floats) -> Floats:
    """Returns [rows, neighbours]: how similar each row's acceleration is to the next rows'."""
    size, changes = _SIMILARITY_WINDOW, _smooth(motion, _FAST) - _smooth(motion, _SLOW)
    lengths = np.linalg.norm(changes, axis=1, keepdims=True)
    if lengths.max() < 1e-6:
        return np.zeros((len(motion), _NEIGHBOURS))
    # No single jerk may decide, and the faint noise of a pause must not count as motion.
    changes /= (lengths + max(np.quantile(lengths, 0.4), 0.1 * lengths.mean())) ** 0.7
    min_energy = 0.1 * size * np.mean(np.sum(changes**2, axis=1))
    padded, taper = np.pad(changes, ((size, size), (0, 0))), np.sqrt(np.hanning(size + 2)[1:-1])
    table = np.zeros((len(padded), _NEIGHBOURS))
    rows, offsets = np.nonzero(np.add.outer(range(size), range(_NEIGHBOURS)) < size)
    for start, window in enumerate(sliding_window_view(padded, size, axis=0)):
        products = (window * taper).T @ (window * taper)
        ridge = 0.02 * (np.trace(products) + min_energy)
        # This makes each direction of motion count alike, however large it looks to the camera.
        whitened = np.linalg.solve(products + ridge * np.eye(size), products)
        table[start + rows, offsets] += whitened[rows, rows + offsets]
    table = table[size:-size]
    table -= _smooth(table, 2 * _SLOW)
    # Both sides have the same ends, so these would match at lag 0 whatever happened between them.
    table[np.add.outer(range(len(table)), range(_NEIGHBOURS)) >= len(table) - _EDGE] = 0
    table[:_EDGE] = 0
    return table


def _parts(count: int) -> np.ndarray:
    """Returns the part that each of `count` rows belongs to."""
    return np.arange(count) * PARTS // count


def estimate_lag(scores: Floats) -> Lag:
    """Estimates the lag from [parts, LAGS] scores, whose parts are of an episode or a dataset."""
    total = scores.sum(axis=0)
    peak = _find_peak(total)
    # A peak that only one part supports may be an event of every episode, such as a first jerk.
    rest = (total[peak] - scores[:, peak].max()) / math.sqrt(max(1 - 1 / len(scores), 0.5))
    penalty = _PENALTY_PER_FRAME * max(abs(LAGS[peak]) - _USUAL_LAG, 0)
    score = min(total[peak], 1.25 * rest) - penalty
    confidence = 0.5 + 0.5 * math.tanh((score - _MIN_SCORE) / 1.5)
    reason = None
    if score < _MIN_SCORE:
        reason = "the motion is too weak, too regular, or too unlike the joints'"
    elif abs(LAGS[peak]) == MAX_LAG:
        reason = f"the best match is {MAX_LAG} or more frames away"
    elif _has_second_peak(total, peak):
        reason = "several lags match about equally well"
    elif _standard_error(scores) > _MAX_ERROR:
        reason = "the motion is too slow, or the lag is not steady"
    if reason:
        return Lag(None, round(min(confidence, 0.4), 2), reason)
    return Lag(round(_interpolate_peak(total), 2), round(confidence, 2))


def pool_scores(episodes: Collection[Floats]) -> Floats:
    """Joins episodes' scores, with one part for each episode if there are three or more."""
    parts = [s.sum(axis=0, keepdims=True) if len(episodes) > 2 else s for s in episodes]
    scores = np.concatenate(parts)
    counts = np.isfinite(scores).sum(axis=0)
    return _standardise(np.nan_to_num(scores) / np.sqrt(np.where(counts, counts, np.nan)))


def is_outlier(scores: Floats, lag: Lag, usual: float) -> bool:
    """Returns whether an episode's lag clearly differs from the `usual` one, in frames."""
    if lag.exact is None or abs(lag.exact - usual) < 0.85:
        return False
    total = scores.sum(axis=0)
    return bool(total[_find_peak(total)] - np.interp(usual, LAGS, total) >= _OUTLIER_MARGIN)


def estimate_drift(scores: Floats) -> tuple[int, int] | None:
    """Returns an episode's first and last lag, if a slope or a step fits much better than none."""
    parts, candidates = np.arange(PARTS), range(-MAX_LAG, MAX_LAG + 1)
    ends = np.array(
        [pair for pair in itertools.product(candidates, candidates) if abs(pair[0] - pair[1]) > 1]
    )
    shapes = np.array([(parts + 0.5) / PARTS, *(parts >= step for step in range(2, PARTS - 1))])
    paths = np.rint(ends[:, :1] + np.diff(ends) * shapes[:, None]).astype(int)
    along = scores[parts, paths + MAX_SCORED_LAG]  # [shapes, ends, parts]
    shape, best = np.unravel_index(np.nanargmax(along.sum(axis=2)), along.shape[:2])
    path_scores, total = along[shape, best], scores.sum(axis=0)
    # Both ends must score well, or an end without motion would get an arbitrary lag.
    change = int(np.argmax(shapes[shape] >= 0.5))
    weaker = min(
        path_scores[:change].sum() / math.sqrt(change),
        path_scores[change:].sum() / math.sqrt(PARTS - change),
    )
    is_clear = path_scores.sum() >= max(_MIN_DRIFT_SCORE, total[_find_peak(total)] + _DRIFT_MARGIN)
    if is_clear and weaker * math.sqrt(PARTS) >= _MIN_END_SCORE:
        return int(ends[best, 0]), int(ends[best, 1])
    return None


def _has_second_peak(total: Floats, peak: int) -> bool:
    """Returns whether a score outside the peak's half-height width is nearly as high."""
    scores = np.nan_to_num(total)
    hill = np.cumsum(scores < total[peak] / 2)
    return bool((scores[hill != hill[peak]] > _SECOND_PEAK * total[peak]).any())


def _interpolate_peak(total: Floats) -> float:
    """Returns the lag at the top of the parabola through the best score and its neighbours."""
    peak = _find_peak(total)
    before, best, after = total[peak - 1 : peak + 2]
    offset = 0.5 * (after - before) / max(2 * best - before - after, 1e-9)
    return float(LAGS[peak] + np.clip(offset, -0.5, 0.5))


def _standard_error(scores: Floats) -> float:
    """Returns the larger of two errors, in frames: from the peak's width, and by jackknife."""
    total = scores.sum(axis=0)
    peak = _find_peak(total)
    curvature = (2 * total[peak] - total[peak - 2] - total[peak + 2]) / 4
    by_width = 1 / math.sqrt(max(curvature * total[peak], 1e-9))
    estimates = [_interpolate_peak(total - part) for part in scores]
    return max(by_width, float(np.std(estimates)) * math.sqrt(len(scores) - 1))
