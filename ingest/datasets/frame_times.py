"""Gives the times of an episode's video frames, and checks their number against its rows."""

import numpy as np

from ingest.arrays import Ints
from ingest.datasets.info import Info
from ingest.datasets.pictures import FrameTimes
from ingest.errors import AmbiguousDataError, DataError
from ingest.video.track import Video


def frame_times(
    video: Video,
    frames: range,
    rows: int,
    info: Info,
    *,
    by_row: bool,
    lead_s: float,
    origin_s: float,
) -> FrameTimes:
    """Returns the times of the `frames` of a file that belong to an episode of so many `rows`.

    `by_row` stands for `align: row`. `lead_s` is the time from the episode's start to its first
    frame, which counts only for a camera that is slower than the rows.

    Raises:
        DataError: The number and the rate of the frames cannot be those of these rows.
    """
    track, fps = video.track, info.fps
    pts = track.frame_pts[frames.start : frames.stop]
    seconds = (pts - pts[:1]) / track.timescale
    rate = 1 / float(np.median(np.diff(seconds))) if len(pts) > 1 else fps
    if len(pts) == 1 < rows and track.frame_step_s:
        rate = 1 / track.frame_step_s
    rounding = _rounding(pts, track.timescale, fps)
    counts = (
        f"{video.file.label} has {len(pts)} frames of it at {rate:.4g} fps, for {rows} rows at "
        f"{fps:g} fps."
    )
    other_rate = abs(1 / rate - 1 / fps) > 0.01 / fps + rounding
    is_faster = (
        other_rate and len(pts) > rows and abs(seconds[-1] + 1 / rate - rows / fps) < 1 / fps
    )
    is_slower = other_rate and rate < fps
    if is_slower:
        seconds += lead_s
    # A slower camera's next frame may have been due just as the last row was recorded.
    reach_s = 1 / rate + 0.5 / fps if is_slower else 1 / fps
    # Fewer frames than rows will do if they last as long. The tolerance then decides, row by row.
    is_sparse = 0 < len(pts) < rows and abs(seconds[-1] - (rows - 1) / fps) < reach_s - 0.1 / fps
    fits = is_sparse or is_faster or (len(pts) >= rows and not other_rate)
    if len(pts) == rows and not (by_row or fits):
        raise DataError(
            f"{counts} Set align: row on this dataset to pair row n with frame n."
        ).with_fix({"align": "row"})
    if len(pts) != rows and by_row and fits:
        raise DataError(
            f"{counts} align: row needs one frame per row. Set align: timestamp on this dataset "
            "to give each row its nearest frame."
        )
    if len(pts) != rows and not fits:
        remedy = "Restore the video, or encode it again."
        if other_rate:
            remedy = (
                f"They last unlike times. Correct fps in {info.declared_in}, or the video's rate."
            )
        raise DataError(f"{counts} {remedy}")
    return FrameTimes(video.file.label, seconds, reach_s, rounding, origin_s, counts, is_faster)


def _rounding(pts: Ints, timescale: int, fps: float) -> float:
    """Returns how far the file's clock may have moved a frame's time, in seconds.

    Matroska keeps whole milliseconds, and they stay so on the finer clock of a repacked file.
    """
    milliseconds = (pts - pts[:1]) * 1000 / timescale
    in_milliseconds = (np.abs(milliseconds - np.rint(milliseconds)) <= 1000 / timescale).all()
    if in_milliseconds and (1000 / fps) % 1 > 1e-9:
        return 1e-3 + (1 / timescale if timescale > 1000 else 0.0)
    return min(1 / timescale, 1e-3) if (timescale / fps) % 1 > 1e-9 else 0.0


def ambiguous_clock(label: str, what: str, origin_s: float, frame_step_s: float) -> DataError:
    """Returns the error for times, named by `what`, that fit two readings of a video's clock."""
    return AmbiguousDataError(
        f"the clock of {label} starts at {origin_s:.4f} s, and {what} may count on that clock or "
        f"from its first frame, which is {origin_s / frame_step_s:.0f} frames apart. Say which on "
        "this dataset: video_clock: file, or video_clock: first_frame."
    )
