"""Finds the samples in which a plain delta spans the point where an angle wraps.

Nothing declares a dimension an angle, so its values have to show it. They lie within one turn, in
one of the units of `TURNS`, and are smooth but for jumps of almost exactly that turn.

A rotation vector wraps by changing its sign at a length of π, and a quaternion may at any time.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ingest.arrays import Ints

Array = NDArray[Any]
# The size of a full turn, with its unit. LeRobot calibrates a joint that turns freely to ±100.
TURNS = {2 * math.pi: "radians", 200.0: "-100..100", 360.0: "degrees"}
TURNS |= {2.0**bits: f"encoder ticks ({2**bits} to a turn)" for bits in range(10, 21)}
# These are in turns.
_MAX_RANGE = 1.02  # A command may overshoot the end of the range a little.
_MIN_TOLERANCE, _MAX_TOLERANCE = 1 / 50, 1 / 8  # By how much a wrap's jump may miss a whole turn.
_MAX_MEDIAN_STEP = 1 / 10  # What moves further than this in most rows is noise, and no angle.
# Each form's width, its length where it flips, and by how much it may miss that length.
FLIPPING = {"a rotation vector": (3, math.pi, 0.15), "a quaternion": (4, 1.0, 1e-3)}


def turns_in(steps: Array, current: Array) -> list[float]:
    """Lists the turns that some delta is large enough to span. The arguments are as below."""
    with np.errstate(invalid="ignore", over="ignore"):
        largest = np.fmax.reduce(np.abs(steps - current[:, None]), axis=None, initial=0)
    return [turn for turn in TURNS if largest > turn / 2]


def suspects(steps: Array, current: Array, turn: float) -> Ints:
    """Lists the samples that may span a wrap, cheaply enough for every block.

    Args:
        steps: [samples, steps, dimensions] of the stream, before the subtraction.
        current: [samples, dimensions] that are subtracted.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        is_far = np.abs(steps - current[:, None]) > turn / 2
        sample, dim = np.nonzero(is_far.any(axis=1) & (np.abs(current) <= _MAX_RANGE * turn))
        path = np.column_stack([current[sample, dim], steps[sample, :, dim]])
        jumps = (np.abs(np.diff(path)) > turn / 2).any(axis=1)
        is_suspect = jumps & ~(np.abs(path) > _MAX_RANGE * turn).any(axis=1)
    return sample[is_suspect]


def flip_suspects(steps: Array, current: Array) -> Ints:
    """Lists the samples that may span a quaternion's flip. The arguments are as for `suspects`."""
    width, length, tolerance = FLIPPING["a quaternion"]
    sample, start = np.nonzero(np.abs(_norms(current, width) - length) < tolerance)
    if not len(sample):
        return sample
    dims = start[:, None] + np.arange(width)
    target, reference = steps[sample[:, None], :, dims], current[sample[:, None], dims]
    return sample[(np.einsum("ndt,nd->nt", target, reference) < 0).any(axis=1)]


def find_flips(target: Array, reference: Array, form: str) -> list[int]:
    """Lists the first dimension of each rotation of this form that changes its sign.

    Args:
        target: [rows, dimensions] of the stream, in one episode.
        reference: The same of the stream that is subtracted.
    """
    width, length, tolerance = FLIPPING[form]
    before = np.concatenate([target[:-1], reference[:-1], reference])
    after = np.concatenate([target[1:], reference[1:], target])
    with np.errstate(invalid="ignore"):
        is_far = (np.abs(before - after) > 0.9 * length) & (np.abs(before + after) < 0.1 * length)
    row, start = np.nonzero(is_far)  # Some number of each flip is like these.
    start = np.clip(start[:, None] - np.arange(width), 0, target.shape[1] - width).ravel()
    if not len(row) or target.shape[1] < width:
        return []
    at = row.repeat(width)[:, None], start[:, None] + np.arange(width)
    pair = np.stack([before[at], after[at]])
    errors = _norms(pair.sum(axis=0), width)[:, 0]
    is_flip = (np.abs(_norms(pair, width)[..., 0] - length) < tolerance).all(axis=0)
    is_flip &= errors < _MAX_MEDIAN_STEP * length
    # One number alone that changes its sign is a gripper, or an angle for `unwrap_counts`.
    is_flip &= (pair.prod(axis=0) < -((_MIN_TOLERANCE * length) ** 2)).sum(axis=1) > 1
    found: list[int] = []
    for first in dict.fromkeys(start[is_flip][np.argsort(errors[is_flip])].tolist()):
        old, new = (values[:, first : first + width] for values in (before, after))
        moves = np.fmin(_norms(old + new, width), _norms(old - new, width))
        is_smooth = np.nanmedian(moves) < _MAX_MEDIAN_STEP * length
        if is_smooth and all(abs(first - other) >= width for other in found):
            found.append(first)
    return found


def _norms(values: Array, width: int) -> Array:
    """Returns the Euclidean length of each `width` neighbours along the last axis."""
    if values.shape[-1] < width:
        return values[..., :0]
    windows = sliding_window_view(values, width, axis=-1)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(np.sqrt(np.einsum("...w,...w->...", windows, windows)))


def unwrap_counts(target: Array, reference: Array, turn: float) -> tuple[Ints, Ints] | None:
    """Counts the turns to add to each row of one dimension, and of its reference, to unwrap both.

    Rows that are NaN are passed over. Returns None unless the two are one angle that wraps.
    """
    both = np.concatenate([target, reference])
    if turn > 360 and (np.floor(both) < both).any():  # Ticks are integers.
        return None
    counts = [_count_wraps(series, turn) for series in (target, reference)]
    gaps = (target - reference) / turn + counts[0] - counts[1]
    if not len(gaps := gaps[np.isfinite(gaps)]):
        return None
    wraps = bool(counts[0].any() or counts[1].any())
    # The two may start on either side of the wrap, and may never cross it.
    median_gap = float(np.median(gaps))
    offset = round(median_gap)
    if abs(median_gap - offset) > (_MAX_TOLERANCE if wraps else _MIN_TOLERANCE):
        offset = 0
    # If one jumps and the other travels the whole way after it, then the jump was real.
    if not (wraps or offset) or np.abs(gaps - offset).max() > 0.75:
        return None
    return counts[0] - offset, counts[1]


def _count_wraps(series: Array, turn: float) -> Ints:
    """Returns, for each row, the signed number of wraps so far. It is 0 if this is no angle."""
    counts = np.zeros(len(series), np.int64)
    rows = np.flatnonzero(np.isfinite(series))
    values = series[rows].astype(np.float64) / turn
    steps = np.diff(values)
    is_jump = np.abs(steps) > 0.5
    if not is_jump.any() or max(np.ptp(values), np.abs(values).max()) > _MAX_RANGE:
        return counts
    levels = np.unique(values)
    # Two levels are a gripper's open and closed, unless they are the two sides of ±π or ±180°.
    is_switch = len(levels) == 2 and (0 in levels or TURNS[turn] not in ("radians", "degrees"))
    errors = np.abs(steps - np.rint(steps))
    if is_switch or np.median(errors) > _MAX_MEDIAN_STEP:
        return counts
    tolerance = np.clip(3 * errors[~is_jump].max(initial=0), _MIN_TOLERANCE, _MAX_TOLERANCE)
    counts[rows[1:]] = np.where(is_jump & (errors <= tolerance), -np.sign(steps), 0)
    return np.cumsum(counts)
