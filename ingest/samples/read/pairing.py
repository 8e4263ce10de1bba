"""Pairs an episode's rows with its video's frames, or refuses the episode whole.

Two checks apply. Neighbouring rows must be 1/fps apart, and each row must have a frame of its own
episode near its timestamp, both to within `tolerance_s`. At 10 fps, with a tolerance of 0.02 s:

    frames at    0.0    0.1    0.2    0.3
    rows at      0.0    0.11   0.2    0.3     Passes. Row 1 gets frame 1, which is 0.01 s away.
    rows at      0.0    0.1    0.24   0.3     Refused. A step is 0.04 s off, and so is row 2.
    rows at      0.5    0.6    0.7    0.8     Refused at any tolerance: they lie past the video.

`skip_timestamp_check` skips only the first check. `align: row` replaces the second, and gives row n
the frame n.
"""

import math
from collections.abc import Mapping

import numpy as np

from ingest.arrays import Floats, Ints
from ingest.catalog import DatasetEntry
from ingest.datasets import timestamps
from ingest.datasets.pictures import Footage, FrameTimes
from ingest.errors import DataError

# How near a row must be to a faster video's frame, whatever the tolerance: the next one is close.
_EXACT_S = 1e-3


class SyncError(DataError):
    """Timestamps are off, by at most `deviation_s`."""

    deviation_s = 0.0


def pair_frames(
    dataset: DatasetEntry, stored: Floats, footage: Mapping[str, Footage]
) -> dict[str, Ints]:
    """Checks an episode's `stored` timestamps. Returns each row's frame, for cameras with times.

    Raises:
        SyncError: A check failed. It names the settings that would pass.
    """
    fps, tolerance_s = dataset.info.fps, dataset.tolerance_s
    step = None if dataset.skip_timestamp_check else timestamps.worst_step(stored, fps, tolerance_s)
    frames, problem, needed_s = {}, None, 0.0
    timed = {key: found.times for key, found in footage.items() if found.times}
    for key, times in timed.items():
        if dataset.config.align == "row":
            frames[key] = np.arange(len(stored))
            continue
        seconds = stored - _clock_start(dataset, stored, times)
        middles = (times.seconds[1:] + times.seconds[:-1]) / 2
        slack = timestamps.rounding(seconds) + times.rounding
        nearest = np.searchsorted(middles, seconds - slack)  # Of two as near, the earlier.
        frames[key] = nearest
        slack += np.where(nearest != np.searchsorted(middles, seconds), slack, 0.0)
        if times.is_faster and timestamps.worst(seconds, times.seconds[nearest], _EXACT_S + slack):
            raise DataError(
                f"{times.counts} The rows' timestamps do not each name one of those frames. "
                "Encode the video again at the rows' rate."
            )
        # However wide the tolerance, a row may not lie where the episode has no video.
        end_s = times.seconds[-1] + times.reach_s
        outside = ~((seconds > slack - 1 / fps) & (seconds < end_s - slack))
        miss = timestamps.worst(
            seconds, times.seconds[nearest], np.where(outside, -1e9, tolerance_s + slack)
        )
        if miss and (size := math.inf if outside.any() else miss.size) > needed_s:
            problem, needed_s = _explain_miss(miss, times, size, dataset, len(stored)), size
    if step:
        problem = timestamps.explain_step(step, fps, tolerance_s)
    if problem is None:
        return frames
    by_row = bool(timed) and all(len(times.seconds) == len(stored) for times in timed.values())
    raise _sync_error(problem, step.size if step else 0.0, needed_s, by_row, dataset)


def uneven_steps(dataset: DatasetEntry, stored: Floats) -> str | None:
    """Returns the warning that `skip_timestamp_check: warn` gives in place of a refusal."""
    if dataset.skip_timestamp_check != "warn":
        return None
    step = timestamps.worst_step(stored, dataset.info.fps, dataset.tolerance_s)
    return timestamps.explain_step(step, dataset.info.fps, dataset.tolerance_s) if step else None


def _clock_start(dataset: DatasetEntry, seconds: Floats, times: FrameTimes) -> float:
    """Returns the timestamp of the first frame: 0, unless the rows count on the file's clock."""
    clock, half = dataset.config.video_clock, 0.5 / dataset.info.fps
    if times.origin_s < half or clock == "first_frame":
        return 0.0
    if clock == "file":
        return times.origin_s
    overrun = seconds[-1] - times.seconds[-1]
    if not (seconds[0] > times.origin_s - half and overrun < times.origin_s + half):
        return 0.0
    if overrun < half:
        what = "the rows' timestamps"
        raise timestamps.ambiguous_clock(times.label, what, times.origin_s, 2 * half)
    return times.origin_s


def _explain_miss(
    miss: timestamps.Deviation, times: FrameTimes, size: float, dataset: DatasetEntry, rows: int
) -> str:
    start = f"row {miss.row} has the timestamp {miss.found:.6f} s"
    if size == math.inf:
        return (
            f"{start}, beyond the episode's video in {times.label} ({len(times.seconds)} frames, "
            f"0 to {times.seconds[-1]:.6f} s), so the episode is refused whole."
        )
    skipped = " skip_timestamp_check does not skip this." if dataset.skip_timestamp_check else ""
    frames = len(times.seconds)
    counts = f" It has {frames} frames of this episode, for {rows} rows." if frames < rows else ""
    return (
        f"{start}, {miss.size:.4g} s from the nearest frame, at {miss.expected:.6f} s in "
        f"{times.label} (tolerance_s is {dataset.tolerance_s:g}).{counts}{skipped}"
    )


def _sync_error(
    problem: str, step_s: float, match_s: float, by_row: bool, dataset: DatasetEntry
) -> SyncError:
    """Returns the error for a failed check, with the settings that would pass."""
    settings: dict[str, object] = {}
    realign = by_row and match_s > 0 and (step_s > 0 or match_s > 0.5 / dataset.info.fps)
    needed_s = step_s if realign else max(step_s, match_s)
    if 0 < needed_s < math.inf:
        settings["tolerance_s"] = timestamps.passing_tolerance(needed_s)
    elif step_s == math.inf and (realign or not match_s):
        settings["skip_timestamp_check"] = True
    if realign:
        settings["align"] = "row"
    remedy = "Correct the timestamps."
    if settings:
        listed = " and ".join(f"{key}: {str(value).lower()}" for key, value in settings.items())
        remedy = f"It passes with {listed} on mixture.datasets.{dataset.number}."
        if realign:
            remedy += " The video has one frame per row, and align: row pairs row n with frame n."
        elif by_row and dataset.config.align != "row":
            remedy += " If row n was recorded with frame n, set align: row too."
    error = SyncError(f"{problem} {remedy}").with_fix(settings)
    error.deviation_s = max(step_s, 0 if realign else match_s)
    return error
