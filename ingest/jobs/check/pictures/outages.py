"""Finds the stretches in which a camera is black or frozen while the robot moves.

A still picture alone is no fault: the camera may not see the joints that move. It is frozen if the
picture jumps when the stretch ends, or if those same joints move it in the rest of the episode.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import nnls

from ingest.arrays import Floats
from ingest.jobs.check.pictures.motion import SIZE, Pictures
from ingest.jobs.faults import BLACK_LEVEL, row_ranges

_MIN_SECONDS, _MIN_ROWS = 0.3, 6
# The next three are in grey levels.
_MIN_NOISE, _MAX_NOISE = 2.5, 8.0  # How much a codec changes a picture that is repeated.
_SENSOR_NOISE = 0.1  # A mean change above this shows that a camera is live.
_JUMP = 2.5  # A jump is so many times larger than the changes around it.


@dataclass(frozen=True)
class Outage:
    """The rows `start:stop` of the analysed pictures, in which a camera is black or frozen."""

    kind: Literal["black", "frozen"]
    start: int
    stop: int


def find_outages(pictures: Pictures, joints: Floats, fps: float, lag: int) -> list[Outage]:
    """Returns a camera's outages, given the `joints`' velocities and its estimated `lag`."""
    min_rows = max(_MIN_ROWS, round(_MIN_SECONDS * fps))
    halves = pictures.reshape(-1, SIZE[0] // 2, 2, SIZE[1] // 2, 2).mean((2, 4), dtype=np.float32)
    small = halves.reshape(len(pictures), -1)
    shown = np.clip(np.arange(len(joints)) - lag, 0, len(joints) - 1)
    speeds = np.abs(gaussian_filter1d(joints, 1, axis=0))[shown]
    speed = np.linalg.norm(speeds, axis=1)
    is_moving = speed > 0.25 * np.quantile(speed, 0.75) + 1e-6

    def robot_moves(start: int, stop: int) -> bool:
        inner = is_moving[start + 1 : stop - 2]
        return bool(inner.sum() >= min(len(inner) / 2, max(fps, 2 * _MIN_ROWS)))

    is_black = small.max(axis=1) < BLACK_LEVEL
    black = row_ranges(is_black)
    found = [Outage("black", a, b) for a, b in black if b - a >= min_rows and robot_moves(a, b)]

    steps = np.abs(np.diff(small, axis=0))
    noise = float(np.clip(0.1 * np.quantile(steps.max(axis=1), 0.9), _MIN_NOISE, _MAX_NOISE))
    change, largest = steps.mean(axis=1), steps.max(axis=1)
    for start, stop in _static_stretches(small, noise, min_rows):
        at_start, at_end = start <= 1, stop >= len(small) - 1
        # A recorder that shifts its footage repeats the first or the last frame a few times.
        is_padding = (at_start or at_end) and stop - start < 2 * min_rows
        if is_black[start] or is_padding or not robot_moves(start, stop):
            continue
        if at_end:
            stops_at_once = largest[max(start - 2, 0) : start].max(initial=0) > 2 * noise
            min_correlation = 0.3 if stops_at_once else 0.6
            has_sensor_noise = np.quantile(change[start:stop], 0.75) > _SENSOR_NOISE
            is_frozen = not has_sensor_noise and (
                at_start or _should_have_moved(change, speeds, start, stop, min_correlation)
            )
        else:  # An object that comes into view does so gradually, and a frozen picture jumps.
            around = np.r_[stop - 4 : stop - 2, stop : min(stop + 3, len(change))]
            jumps = any(
                series[stop - 1] > _JUMP * series[around].max() for series in (change, largest)
            )
            is_frozen = largest[stop - 1] > 3 * noise and (
                jumps or _should_have_moved(change, speeds, start, stop, 0.3)
            )
        if is_frozen:
            found.append(Outage("frozen", start, stop))
    return sorted(found, key=lambda outage: outage.start)


def _static_stretches(pictures: NDArray[Any], noise: float, min_rows: int) -> list[tuple[int, int]]:
    """Returns the long stretches in which each pixel stays within `noise` of its first value."""
    starts, first, steps = [0], 0, np.abs(np.diff(pictures, axis=0)).max(axis=1)
    for row in range(1, len(pictures)):
        if np.abs(pictures[row] - pictures[first]).max() > noise:
            # A keyframe of another quality shifts a picture that has been quite still, but little.
            was_still = row - starts[-1] > 3 and steps[row - 4 : row - 1].max() < noise / 2
            if not (was_still and noise / 3 < steps[row - 1] < 2.5 * noise):
                starts.append(row)
            first = row
    stretches = zip(starts, [*starts[1:], len(pictures)], strict=True)
    return [(start, stop) for start, stop in stretches if stop - start >= min_rows]


def _should_have_moved(
    change: NDArray[Any], speeds: Floats, start: int, stop: int, min_correlation: float
) -> bool:
    """Returns whether the joints' motion in `start:stop` should have changed the picture.

    It fits each joint's effect on the rest of the episode, where the fit must reach
    `min_correlation`.
    """
    elsewhere = np.r_[: max(start - 2, 0), stop + 2 : len(change)]
    smooth = gaussian_filter1d(change.astype(np.float64), 1)[elsewhere]
    if len(elsewhere) < 20 or not smooth.std():
        return False
    effects, _ = nnls(speeds[elsewhere], smooth, maxiter=100 * speeds.shape[1])
    expected = speeds @ effects
    if (
        not expected[elsewhere].std()
        or np.corrcoef(expected[elsewhere], smooth)[0, 1] < min_correlation
    ):
        return False
    # A camera that has the robot in view only now and then is often still when it should not be.
    is_busy = expected[elsewhere] >= np.median(expected[elsewhere])
    is_reliable = np.mean(smooth[is_busy] < 0.25 * expected[elsewhere][is_busy]) < 0.1
    within = expected[start + 1 : stop - 2].mean()
    is_far_less = within > max(0.5 * smooth.mean(), 15 * change[start : stop - 1].mean())
    return bool(is_reliable and is_far_less)
