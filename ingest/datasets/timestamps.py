"""Compares timestamps with the expected times, for both reading and writing."""

import math
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Floats
from ingest.errors import AmbiguousDataError, DataError


@dataclass(frozen=True)
class Deviation:
    """A row whose time is not the expected one. In seconds; `found` may be NaN."""

    row: int
    expected: float
    found: float

    @property
    def size(self) -> float:
        gap = abs(self.found - self.expected)
        return gap if math.isfinite(gap) else math.inf


def rounding(seconds: Floats) -> Floats:
    """Returns how far storing each time may have moved it. Past 1,024 s, float32 exceeds 1e-4."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = seconds.astype(np.float32)
        # A float64 column often holds values that were float32 once.
        was_narrow = np.array_equal(narrow, seconds, equal_nan=True)
        step = np.spacing(np.abs(narrow if was_narrow else seconds))
    return step.astype(np.float64) + 1e-9


def worst(found: Floats, expected: Floats, allowed: Floats) -> Deviation | None:
    """Returns the row that is furthest past its allowance, if any is. A NaN counts as furthest."""
    with np.errstate(invalid="ignore"):
        excess = np.abs(found - expected) - allowed
    row = int(np.argmax(np.where(np.isfinite(found), excess, np.nan)))
    return None if excess[row] <= 0 else Deviation(row, float(expected[row]), float(found[row]))


def worst_step(seconds: Floats, fps: float, tolerance_s: float) -> Deviation | None:
    """Returns the row whose step from the row before is furthest from 1/fps, if that is too far."""
    first = seconds[0] if np.isfinite(seconds[0]) else 0.0
    slack = rounding(seconds)
    allowed = tolerance_s + np.maximum(slack, np.append(0.0, slack[:-1]))
    return worst(seconds, np.append(first, seconds[:-1] + 1 / fps), allowed)


def explain_step(step: Deviation, fps: float, tolerance_s: float) -> str:
    """Returns a sentence that describes a result of `worst_step`."""
    where = f"row {step.row} has the timestamp {step.found:.6f} s where {step.expected:.6f} s"
    if step.size == math.inf:
        return f"{where} was expected."
    return (
        f"{where} was expected: a step {step.size:.4g} s off 1/{fps:g} s "
        f"(tolerance_s is {tolerance_s:g})."
    )


def passing_tolerance(deviation_s: float) -> float:
    """Returns `deviation_s` rounded up to two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(deviation_s)) - 1)
    return float(f"{math.ceil(deviation_s / unit) * unit:.2g}")


def ambiguous_clock(label: str, what: str, origin_s: float, frame_step_s: float) -> DataError:
    """Returns the error for times, named by `what`, that fit two readings of a video's clock."""
    return AmbiguousDataError(
        f"the clock of {label} starts at {origin_s:.4f} s, and {what} may count on that clock or "
        f"from its first frame, which is {origin_s / frame_step_s:.0f} frames apart. Say which on "
        "this dataset: video_clock: file, or video_clock: first_frame."
    )
