"""Finds the samples in which a plain delta spans the point where an angle wraps.

Nothing declares a dimension an angle, so its values have to show it. They lie within one turn, in
radians or in degrees, and are smooth but for jumps of almost exactly that turn.

A rotation vector wraps by changing its sign at a length of π, and a quaternion may at any time.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ingest.arrays import Ints

Array = NDArray[Any]
TURNS = {"radians": 2 * math.pi, "degrees": 360.0}
# These are in turns.
_REACH = 1.02  # A command may overshoot the end of the range a little.
_LEAST_SLACK, _MOST_SLACK = 1 / 50, 1 / 8  # By how much a wrap's jump may miss a whole turn.
_USUAL_STEP = 1 / 10  # What moves further than this in most rows is noise, and no angle.
# Each form's width, its length where it flips, and by how much it may miss that length.
FLIPPING = {"a rotation vector": (3, math.pi, 0.15), "a quaternion": (4, 1.0, 1e-3)}


def suspects(steps: Array, current: Array, turn: float) -> tuple[Ints, Ints]:
    """Lists the samples and dimensions that may span a wrap, cheaply enough for every block.

    Args:
        steps: [samples, steps, dimensions] of the stream, before the subtraction.
        current: [samples, dimensions] that are subtracted.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        is_far = np.abs(steps - current[:, None]) > turn / 2
        if not is_far.any():
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        sample, dim = np.nonzero(is_far.any(axis=1) & (np.abs(current) <= _REACH * turn))
        path = np.column_stack([current[sample, dim], steps[sample, :, dim]])
        jumps = (np.abs(np.diff(path)) > turn / 2).any(axis=1)
        is_suspect = jumps & ~(np.abs(path) > _REACH * turn).any(axis=1)
    return sample[is_suspect], dim[is_suspect]


def opposed(steps: Array, current: Array) -> Ints:
    """Lists the samples that may span a quaternion's flip. The arguments are as for `suspects`."""
    width, length, slack = FLIPPING["a quaternion"]
    sample, start = np.nonzero(np.abs(_lengths(current, width) - length) < slack)
    if not len(sample):
        return sample
    dims = start[:, None] + np.arange(width)
    own, reference = steps[sample[:, None], :, dims], current[sample[:, None], dims]
    return sample[(np.einsum("ndt,nd->nt", own, reference) < 0).any(axis=1)]


def flips(own: Array, reference: Array, form: str) -> list[int]:
    """Lists the first dimension of each rotation of this form that changes its sign.

    Args:
        own: [rows, dimensions] of the stream, in one episode.
        reference: The same of the stream that is subtracted.
    """
    width, length, slack = FLIPPING[form]
    before = np.concatenate([own[:-1], reference[:-1], reference])
    after = np.concatenate([own[1:], reference[1:], own])
    with np.errstate(invalid="ignore"):
        is_far = (np.abs(before - after) > 0.9 * length) & (np.abs(before + after) < 0.1 * length)
    row, start = np.nonzero(is_far)  # Some number of each flip is like these.
    start = np.clip(start[:, None] - np.arange(width), 0, own.shape[1] - width).ravel()
    if not len(row) or own.shape[1] < width:
        return []
    at = row.repeat(width)[:, None], start[:, None] + np.arange(width)
    pair = np.stack([before[at], after[at]])
    misses = _lengths(pair.sum(axis=0), width)[:, 0]
    is_flip = (np.abs(_lengths(pair, width)[..., 0] - length) < slack).all(axis=0)
    is_flip &= misses < _USUAL_STEP * length
    # One number alone that changes its sign is a gripper, or an angle for `windings`.
    is_flip &= (pair.prod(axis=0) < -((_LEAST_SLACK * length) ** 2)).sum(axis=1) > 1
    found: list[int] = []
    for first in dict.fromkeys(start[is_flip][np.argsort(misses[is_flip])].tolist()):
        old, new = (values[:, first : first + width] for values in (before, after))
        moves = np.fmin(_lengths(old + new, width), _lengths(old - new, width))
        is_smooth = np.nanmedian(moves) < _USUAL_STEP * length
        if is_smooth and all(abs(first - other) >= width for other in found):
            found.append(first)
    return found


def _lengths(values: Array, width: int) -> Array:
    """Returns the Euclidean length of each `width` neighbours along the last axis."""
    if values.shape[-1] < width:
        return values[..., :0]
    windows = sliding_window_view(values, width, axis=-1)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(np.sqrt(np.einsum("...w,...w->...", windows, windows)))


def windings(own: Array, reference: Array, turn: float) -> tuple[Ints, Ints] | None:
    """Counts the turns to add to each row of one dimension, and of its reference, to unwrap both.

    Rows that are NaN are passed over. Returns None unless the two are one angle that wraps.
    """
    counts = [_count_wraps(series, turn) for series in (own, reference)]
    gaps = (own - reference) / turn + counts[0] - counts[1]
    if not len(gaps := gaps[np.isfinite(gaps)]):
        return None
    wraps = bool(counts[0].any() or counts[1].any())
    # The two may start on either side of the wrap, and may never cross it.
    usual = float(np.median(gaps))
    offset = round(usual)
    if abs(usual - offset) > (_MOST_SLACK if wraps else _LEAST_SLACK):
        offset = 0
    # If one jumps and the other travels the whole way after it, then the jump was real.
    if not (wraps or offset) or np.abs(gaps - offset).max() > 0.75:
        return None
    return counts[0] - offset, counts[1]


def _count_wraps(series: Array, turn: float) -> Ints:
    counts = np.zeros(len(series), np.int64)
    rows = np.flatnonzero(np.isfinite(series))
    values = series[rows].astype(np.float64) / turn
    steps = np.diff(values)
    is_jump = np.abs(steps) > 0.5
    if not is_jump.any() or max(np.ptp(values), np.abs(values).max()) > _REACH:
        return counts
    levels = np.unique(values)
    is_switch = len(levels) == 2 and 0 in levels  # Such as a gripper's open and closed.
    misses = np.abs(steps - np.rint(steps))
    if is_switch or np.median(misses) > _USUAL_STEP:
        return counts
    slack = np.clip(3 * misses[~is_jump].max(initial=0), _LEAST_SLACK, _MOST_SLACK)
    counts[rows[1:]] = np.where(is_jump & (misses <= slack), -np.sign(steps), 0)
    return np.cumsum(counts)
