"""Tells the stored numbers that float32 flattens from those that it only rounds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# From here up, float32 values lie 1/128 or more apart. Below, the cast loses nothing that a robot
# measures, in any of its units.
LARGE = 2.0**16
_JITTER = 1e-3  # A smaller step is the noise of something that stands still.


def first_flattened(stored: NDArray[Any]) -> tuple[int, int] | None:
    """Finds the row and column of a value that float32 cannot tell from the next one in time.

    Args:
        stored: [rows, columns] of one episode, in their stored type.
    """
    with np.errstate(over="ignore"):
        cast = stored.astype(np.float32)
    is_large = np.isfinite(cast) & (np.abs(cast) >= LARGE)
    is_changed = is_large & (cast.astype(np.longdouble) != stored.astype(np.longdouble))
    for column in np.flatnonzero(is_changed.any(axis=0)).tolist():
        rows = is_large[:, column]
        steps = np.abs(np.diff(stored[rows, column].astype(np.longdouble)))
        step = np.median(steps[steps > 0]) if steps.any() else 0
        spacing = np.median(np.spacing(np.abs(cast[rows, column])))
        if spacing > step and (step >= _JITTER or spacing >= 1):
            return int(is_changed[:, column].argmax()), column
    return None
