"""From the scores of `matching.py` to a lag, or to "cannot tell"."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Floats
from ingest.jobs.check.pictures.matching import (
    FARTHEST,
    LAGS,
    PARTS,
    REACH,
    in_units_of_chance,
    peak_of,
)

# Scores are in units of what chance gives.
_SURE = 4.5  # The least score of an answer, which has a confidence of one half.
_USUAL_LAG, _DOUBT_PER_FRAME = 8, 0.2  # A larger lag is rare, so it needs a higher score.
_SURE_OF_A_DRIFT, _SURE_OF_ITS_ENDS = 6.0, 3.0
# By how much a drift has to beat a steady lag, and an episode's own lag the other episodes'.
_GAIN_OF_A_DRIFT, _GAIN_OF_ANOTHER_LAG = 1.25, 3.0
_RIVAL = 0.7  # Another peak with this share of the best score leaves the lag open.
_MOST_ERROR = 0.6  # In frames: the standard error that an answer may have.
# Cameras that repeat frames are late by just half a frame, so rounding does not tip over there.
_ROUNDS_UP_FROM = 0.4


@dataclass(frozen=True)
class Lag:
    """How many frames a camera is late. A camera that is early has a negative lag."""

    exact: float | None  # None if it cannot be told.
    confidence: float = 0.0  # From 0 to 1, and at least one half if there is a lag.
    reason: str | None = None  # Why there is none.

    @property
    def frames(self) -> int | None:
        return None if self.exact is None else math.floor(self.exact + 1 - _ROUNDS_UP_FROM)


def lag_of(scores: Floats) -> Lag:
    """`scores` are [parts, LAGS]: those of an episode's parts, or of a dataset's episodes."""
    total = scores.sum(axis=0)
    peak = peak_of(total)
    # What only one part supports may be an event that all episodes have, such as a first jerk.
    rest = (total[peak] - scores[:, peak].max()) / math.sqrt(max(1 - 1 / len(scores), 0.5))
    doubt = _DOUBT_PER_FRAME * max(abs(LAGS[peak]) - _USUAL_LAG, 0)
    score = min(total[peak], 1.25 * rest) - doubt
    confidence = 0.5 + 0.5 * math.tanh((score - _SURE) / 1.5)
    reason = None
    if score < _SURE:
        reason = "the motion is too weak, too regular, or too unlike the joints'"
    elif abs(LAGS[peak]) == REACH:
        reason = f"the best match is {REACH} or more frames away"
    elif _has_rival(total, peak):
        reason = "several lags match about equally well"
    elif _standard_error(scores) > _MOST_ERROR:
        reason = "the motion is too slow, or the lag is not steady"
    if reason:
        return Lag(None, round(min(confidence, 0.4), 2), reason)
    return Lag(round(_between_frames(total), 2), round(confidence, 2))


def pooled(episodes: Collection[Floats]) -> Floats:
    """Scores whose parts are whole episodes. Of fewer than three, the parts stay as they are."""
    parts = [s.sum(axis=0, keepdims=True) if len(episodes) > 2 else s for s in episodes]
    scores = np.concatenate(parts)
    counts = np.isfinite(scores).sum(axis=0)
    return in_units_of_chance(np.nan_to_num(scores) / np.sqrt(np.where(counts, counts, np.nan)))


def differs(scores: Floats, own: Lag, others: float) -> bool:
    """Whether an episode's lag is clearly not the one that the other episodes have."""
    if own.exact is None or abs(own.exact - others) < 0.85:
        return False
    total = scores.sum(axis=0)
    return bool(total[peak_of(total)] - np.interp(others, LAGS, total) >= _GAIN_OF_ANOTHER_LAG)


def drift_of(scores: Floats) -> tuple[int, int] | None:
    """An episode's lag at its start and at its end, if a slope or a step fits far better."""
    parts, reach = np.arange(PARTS), range(-REACH, REACH + 1)
    ends = np.array(
        [pair for pair in itertools.product(reach, reach) if abs(pair[0] - pair[1]) > 1]
    )
    shapes = np.array([(parts + 0.5) / PARTS, *(parts >= step for step in range(2, PARTS - 1))])
    paths = np.rint(ends[:, :1] + np.diff(ends) * shapes[:, None]).astype(int)
    along = scores[parts, paths + FARTHEST]  # [shapes, ends, parts]
    shape, best = np.unravel_index(np.nanargmax(along.sum(axis=2)), along.shape[:2])
    own, total = along[shape, best], scores.sum(axis=0)
    # Both ends have to be borne out, or an end that has no motion would get any lag at all.
    change = int(np.argmax(shapes[shape] >= 0.5))
    weaker = min(
        own[:change].sum() / math.sqrt(change), own[change:].sum() / math.sqrt(PARTS - change)
    )
    is_clear = own.sum() >= max(_SURE_OF_A_DRIFT, total[peak_of(total)] + _GAIN_OF_A_DRIFT)
    if is_clear and weaker * math.sqrt(PARTS) >= _SURE_OF_ITS_ENDS:
        return int(ends[best, 0]), int(ends[best, 1])
    return None


def _has_rival(total: Floats, peak: int) -> bool:
    """Whether a score is nearly as high beyond the slopes of the peak, down to half its height."""
    scores = np.nan_to_num(total)
    hill = np.cumsum(scores < total[peak] / 2)
    return bool((scores[hill != hill[peak]] > _RIVAL * total[peak]).any())


def _between_frames(total: Floats) -> float:
    """The top of the parabola through the best score and its neighbours."""
    peak = peak_of(total)
    before, best, after = total[peak - 1 : peak + 2]
    offset = 0.5 * (after - before) / max(2 * best - before - after, 1e-9)
    return float(LAGS[peak] + np.clip(offset, -0.5, 0.5))


def _standard_error(scores: Floats) -> float:
    """The larger of two: by the peak's width, and by leaving out each part in turn."""
    total = scores.sum(axis=0)
    peak = peak_of(total)
    curvature = (2 * total[peak] - total[peak - 2] - total[peak + 2]) / 4
    by_width = 1 / math.sqrt(max(curvature * total[peak], 1e-9))
    answers = [_between_frames(total - own) for own in scores]
    return max(by_width, float(np.std(answers)) * math.sqrt(len(scores) - 1))
