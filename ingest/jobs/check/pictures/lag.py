"""Estimates a camera's lag from the scores of `matching.py`, or says why it cannot."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Floats
from ingest.jobs.check.pictures.matching import (
    LAGS,
    MAX_LAG,
    MAX_SCORED_LAG,
    PARTS,
    find_peak,
    standardise,
)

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


def estimate_lag(scores: Floats) -> Lag:
    """Estimates the lag from [parts, LAGS] scores, whose parts are of an episode or a dataset."""
    total = scores.sum(axis=0)
    peak = find_peak(total)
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
    return standardise(np.nan_to_num(scores) / np.sqrt(np.where(counts, counts, np.nan)))


def is_outlier(scores: Floats, lag: Lag, usual: float) -> bool:
    """Returns whether an episode's lag clearly differs from the `usual` one, in frames."""
    if lag.exact is None or abs(lag.exact - usual) < 0.85:
        return False
    total = scores.sum(axis=0)
    return bool(total[find_peak(total)] - np.interp(usual, LAGS, total) >= _OUTLIER_MARGIN)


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
    is_clear = path_scores.sum() >= max(_MIN_DRIFT_SCORE, total[find_peak(total)] + _DRIFT_MARGIN)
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
    peak = find_peak(total)
    before, best, after = total[peak - 1 : peak + 2]
    offset = 0.5 * (after - before) / max(2 * best - before - after, 1e-9)
    return float(LAGS[peak] + np.clip(offset, -0.5, 0.5))


def _standard_error(scores: Floats) -> float:
    """Returns the larger of two errors, in frames: from the peak's width, and by jackknife."""
    total = scores.sum(axis=0)
    peak = find_peak(total)
    curvature = (2 * total[peak] - total[peak - 2] - total[peak + 2]) / 4
    by_width = 1 / math.sqrt(max(curvature * total[peak], 1e-9))
    estimates = [_interpolate_peak(total - part) for part in scores]
    return max(by_width, float(np.std(estimates)) * math.sqrt(len(scores) - 1))
