"""The frames of one camera that are one episode's, and whether they can be its rows'."""

from dataclasses import dataclass

import numpy as np

from ingest.arrays import Floats, Ints
from ingest.catalog import DatasetEntry
from ingest.datasets.file_cache import FileCache
from ingest.errors import DataError
from ingest.samples.read.spans import Spans, find_spans
from ingest.video import parameter_sets
from ingest.video.clips import InBandSetup
from ingest.video.video import Video


@dataclass(frozen=True)
class EpisodeFrames:
    """The frames of one camera's file that belong to one episode."""

    label: str
    first: int
    seconds: Floats  # From the episode's start, which is usually its first frame.
    reach_s: float  # A row this far past the last frame is beyond the video.
    rounding: float  # How far the file's clock may have moved a frame's time.
    # The first frame's time on the file's clock, where the episode has the file to itself.
    origin_s: float
    counts: str  # A sentence that gives the numbers and rates of frames and of rows.
    is_faster: bool  # The rows are a thinned choice of the frames.
    warning: str | None
    setup: InBandSetup | None


def find_episode_frames(
    files: FileCache, dataset: DatasetEntry, key: str, episode_slot: int
) -> EpisodeFrames:
    video, placement = dataset.source.video(files, key, episode_slot), dataset.episodes.videos[key]
    track, fps, rows = video.track, dataset.info.fps, int(dataset.episodes.length[episode_slot])
    spans = _counted_span(video, dataset, key, episode_slot)
    if spans is None:
        cache_key = dataset.number, "spans", key, video.file.name
        spans = files.memory.get(cache_key, lambda: find_spans(files, dataset, key, episode_slot))
    if fault := spans.faults.get(episode_slot):
        raise fault.with_context("")  # A copy, as the cached one would gather tracebacks.
    first, stop = spans.frames[episode_slot]
    pts = track.frame_pts[first:stop]
    seconds = (pts - pts[:1]) / track.timescale
    rate = 1 / float(np.median(np.diff(seconds))) if len(pts) > 1 else fps
    if len(pts) == 1 < rows and track.frame_step_s:
        rate = 1 / track.frame_step_s
    rounding = _rounding(pts, track.timescale, fps)
    counts = (
        f"{video.file.label} has {len(pts)} frames of it at {rate:.4g} fps, for {rows} rows at "
        f"{fps:g} fps."
    )
    by_row = dataset.config.align == "row"
    other_rate = abs(1 / rate - 1 / fps) > 0.01 / fps + rounding
    is_faster = (
        other_rate and len(pts) > rows and abs(seconds[-1] + 1 / rate - rows / fps) < 1 / fps
    )
    is_slower = other_rate and rate < fps
    if is_slower:
        seconds += spans.lead_s.get(episode_slot, 0.0)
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
            remedy = "They last unlike times. Correct fps in meta/info.json, or the video's rate."
        raise DataError(f"{counts} {remedy}")
    return EpisodeFrames(
        label=video.file.label,
        first=first,
        seconds=seconds,
        reach_s=reach_s,
        rounding=rounding,
        origin_s=track.frame_pts[0] / track.timescale
        if _is_alone(dataset, key, episode_slot)
        else 0.0,
        counts=counts,
        is_faster=is_faster,
        warning=_warning(
            video,
            spans,
            placement.file_length[episode_slot],
            counts,
            len(pts) > rows and not is_faster,
        ),
        setup=_setup_in_force(files, dataset, video, spans, first),
    )


def _is_alone(dataset: DatasetEntry, key: str, episode_slot: int) -> bool:
    placement = dataset.episodes.videos[key]
    return (
        placement.start_s is None
        and placement.file_length[episode_slot] == dataset.episodes.length[episode_slot]
    )


def _counted_span(video: Video, dataset: DatasetEntry, key: str, episode_slot: int) -> Spans | None:
    """The episode's span where the table gives no times, as in v2. Otherwise None."""
    placement, frames = dataset.episodes.videos[key], len(video.track.frame_pts)
    if placement.start_s is not None:
        return None
    if _is_alone(dataset, key, episode_slot):
        return Spans({episode_slot: (0, frames)})
    if placement.file_length[episode_slot] != frames:
        raise DataError(
            f"{video.file.label} is shared by episodes of "
            f"{placement.file_length[episode_slot]} rows in all, "
            f"but has {frames} frames. Correct video_path in meta/info.json, or give each "
            "episode's from_timestamp."
        )
    first = int(placement.offset[episode_slot])
    return Spans({episode_slot: (first, first + int(dataset.episodes.length[episode_slot]))})


def _rounding(pts: Ints, timescale: int, fps: float) -> float:
    """Matroska keeps whole milliseconds, and they stay so on the finer clock of a repacked file."""
    milliseconds = (pts - pts[:1]) * 1000 / timescale
    in_milliseconds = (np.abs(milliseconds - np.rint(milliseconds)) <= 1000 / timescale).all()
    if in_milliseconds and (1000 / fps) % 1 > 1e-9:
        return 1e-3 + (1 / timescale if timescale > 1000 else 0.0)
    return min(1 / timescale, 1e-3) if (timescale / fps) % 1 > 1e-9 else 0.0


def _warning(
    video: Video, spans: Spans, file_rows: int, counts: str, has_spare: bool
) -> str | None:
    if not (has_spare or spans.unclaimed):
        return None
    if not has_spare:
        frames = len(video.track.frame_pts)
        counts = f"{video.file.label} has {frames} frames, for episodes of {file_rows} rows in all."
    return (
        f"{counts} The spare frames are taken to be at the end. If some are at the start, rows get "
        "frames that are too early, and nothing in the dataset tells which is so."
    )


def _setup_in_force(
    files: FileCache, dataset: DatasetEntry, video: Video, spans: Spans, first: int
) -> InBandSetup | None:
    """The codec setup that the episode's part of a joined file brought with it, if any.

    Files are joined between episodes, and the tools that keep each part's setup also put one in
    the file's first packet. So a file without that is spared the search.
    """
    if not (first and parameter_sets.outlast_keyframes(video.track.codec)):
        return None

    def carried_at(frame: int) -> InBandSetup:
        cache_key = dataset.number, "setup", video.file.name, frame
        return files.memory.get(cache_key, lambda: InBandSetup.read(video, frame))

    if not carried_at(0).units:
        return None
    starts = {0, *(start for start, _ in spans.frames.values() if start <= first)}
    setup = next(setup for setup in map(carried_at, sorted(starts, reverse=True)) if setup.units)
    # Some files repeat their one setup in every keyframe. An open GOP is then no start of a part.
    return carried_at(0) if setup.is_open_gop and setup.units == carried_at(0).units else setup
