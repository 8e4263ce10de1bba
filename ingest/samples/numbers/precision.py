"""Finds stored values that the cast to float32 would flatten, and not merely round."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

# From here up, float32 values lie 1/128 or more apart, which is coarse in any of a robot's units.
LARGE = 2.0**16
# Below this are radians and metres, which float32 resolves to a millionth.
_SMALL = 8.0
_JITTER = 1e-3  # A smaller step is the noise of something that stands still.
_GEODETIC = re.compile(r"latitude|longitude|gps|gnss|\b(lat|lon|lng)\b", re.IGNORECASE)


def find_flattened_large(stored: NDArray[Any]) -> tuple[int, int] | None:
    """Finds a large value, such as a Unix time, that float32 cannot tell from the next one.

    Args:
        stored: [rows, columns] of one episode, in their stored type.

    Returns:
        The value's row and column, or None.
    """
    with np.errstate(over="ignore"):
        cast = stored.astype(np.float32)
    is_large = np.isfinite(cast) & (np.abs(cast) >= LARGE)
    is_changed = is_large & (cast.astype(np.longdouble) != stored.astype(np.longdouble))
    for column in np.flatnonzero(is_changed.any(axis=0)).tolist():
        rows = is_large[:, column]
        step = _median_step(stored[rows, column])
        spacing = np.median(np.spacing(np.abs(cast[rows, column])))
        if spacing > step and (step >= _JITTER or spacing >= 1):
            return int(is_changed[:, column].argmax()), column
    return None


def find_flattened_drift(stored: NDArray[Any], label: str) -> tuple[int, int] | None:
    """Finds a value under `LARGE`, such as a latitude, whose motion float32 cannot resolve.

    A column counts if it crosses several float32 values, in steps that are smaller than their
    spacing. A joint that stands still crosses none, and one that moves takes larger steps.
    Coordinates on the Earth count in any case, since float32 rounds them to about a metre.

    Args:
        stored: [rows, columns] of one episode, in float64.
        label: The names of the feature and its dimensions.

    Returns:
        The value's row and column, or None.
    """
    low, high = np.fmin.reduce(stored), np.fmax.reduce(stored)
    size = np.maximum(-low, high)
    for column in np.flatnonzero((size >= _SMALL) & (size < LARGE)).tolist():
        values, spacing = stored[:, column], np.spacing(np.float32(size[column]))
        is_slow = 2 < (high[column] - low[column]) / spacing < len(values)
        if (is_slow and _median_step(values) < spacing) or _GEODETIC.search(label):
            is_changed = np.isfinite(values) & (values.astype(np.float32) != values)
            if is_changed.any():
                return int(is_changed.argmax()), column
    return None


def _median_step(values: NDArray[Any]) -> float:
    """Returns the median change from row to row, among the rows where there is one."""
    steps = np.abs(np.diff(values.astype(np.longdouble)))
    return float(np.median(steps[steps > 0])) if (steps > 0).any() else 0.0
