"""Pairs an episode's rows with its video's frames, or refuses the episode whole."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ingest.catalog import Member
from ingest.errors import DataError
from ingest.formats import timestamps
from ingest.formats.episodes import Floats, Ints, Placement
from ingest.read.files import Video


class SyncError(DataError):
    """Timestamps are off. `settings` for the dataset would pass this episode; empty if none can."""

    settings: Mapping[str, object] = {}
    deviation_s = 0.0


@dataclass(frozen=True)
class Footage:
    """The frames of one camera's file that belong to one episode."""

    label: str
    first: int
    seconds: Floats  # From the episode's first frame.
    rounding: float  # How far the file's clock may have moved a frame's time.


def find_footage(video: Video, member: Member, key: str, row: int) -> Footage:
    track, fps = video.track, member.info.fps
    rows = int(member.episodes.length[row])
    first, stop = _span(video, member.episodes.videos[key], row, rows, fps)
    pts = track.frame_pts[first:stop]
    seconds = (pts - pts[:1]) / track.timescale
    rate = 1 / float(np.median(np.diff(seconds))) if len(pts) > 1 else fps
    uneven = (track.timescale / fps) % 1 > 1e-9
    rounding = min(1 / track.timescale, 1e-3) if uneven else 0.0
    by_row = member.config.align == "row"
    other_rate = abs(1 / rate - 1 / fps) > 0.01 / fps + rounding
    if len(pts) < rows or (len(pts) > rows if by_row else other_rate):
        found = (
            f"{video.file.label} has {len(pts)} frames of it at {rate:.4g} fps, for {rows} rows at "
            f"{fps:g} fps. "
        )
        if len(pts) != rows:
            needs = "align: row needs one frame per row. " if by_row else ""
            raise DataError(f"{found}{needs}Restore the video, or encode it again.")
        error = SyncError(f"{found}Set align: row on this dataset to pair row n with frame n.")
        error.settings = {"align": "row"}
        raise error
    return Footage(video.file.label, first, seconds, rounding)


def _span(video: Video, place: Placement, row: int, rows: int, fps: float) -> tuple[int, int]:
    pts, timescale = video.track.frame_pts, video.track.timescale
    counted = int(place.offset[row])
    all_there = place.file_length[row] == len(pts)
    if place.start_s is None:
        if place.file_length[row] == rows:
            return 0, len(pts)
        if all_there:
            return counted, counted + rows
        raise DataError(
            f"{video.file.label} is shared by episodes of {place.file_length[row]} rows in all, "
            f"but has {len(pts)} frames. Correct video_path in meta/info.json."
        )

    def frame_at(seconds: float) -> int:
        return int(np.searchsorted(pts, pts[0] + math.ceil((seconds - 0.5 / fps) * timescale)))

    def time_of(frame: int) -> float:
        return float(pts[frame] - pts[0]) / timescale

    start_s = float(place.start_s[row])
    end_s = start_s + rows / fps if place.end_s is None else float(place.end_s[row])
    if not -1 < start_s <= end_s < 1e9:
        raise DataError(f"the episode table puts it at {start_s} to {end_s} s. Correct the table.")
    # from_timestamp is a sum of rounded durations. Where the file has exactly the frames of its
    # episodes, counting them is exact, and the two only have to agree to within a frame.
    if all_there:
        if abs(time_of(counted) - start_s) >= 0.999 / fps:
            raise DataError(
                f"the episode table starts it at {start_s:.4f} s in {video.file.label}, but the "
                f"episodes before it there end at {time_of(counted):.4f} s. Correct from_timestamp."
            )
        if end_s > time_of(counted + rows - 1) + 0.001 / fps:
            return counted, counted + rows
    elif place.file_length[row] > len(pts):
        # If the table does not say which episode lost frames, all after it would be shifted.
        # Episodes are encoded one by one, so none is if each still starts on a keyframe.
        together = place.rows_in_file_of(row)
        starts = [frame_at(s) for s in place.start_s[together] if 0 <= s < time_of(-1)]
        packets = video.track.frame_packet[starts]
        told = place.end_s is not None and place.end_s[together].max() < time_of(-1) + 1.5 / fps
        on_keyframes = video.track.gop > 1 and (video.track.packet_entry[packets] == packets).all()
        if len(together) > 1 and not (told or on_keyframes):
            raise DataError(
                f"{video.file.label} has {len(pts)} frames for episodes of "
                f"{place.file_length[row]} rows in all, and it is unknown which lost some. "
                "Restore it."
            )
    return frame_at(start_s), frame_at(end_s)


def pair_frames(member: Member, seconds: Floats, footage: Mapping[str, Footage]) -> dict[str, Ints]:
    """Checks the timestamps, and gives each row's frame in each camera's file."""
    fps, tolerance_s = member.info.fps, member.tolerance_s
    step = None if member.skip_timestamp_check else timestamps.worst_step(seconds, fps, tolerance_s)
    frames, problem, needed_s = {}, None, 0.0
    for key, shot in footage.items():
        if member.config.align == "row":
            frames[key] = shot.first + np.arange(len(seconds))
            continue
        middles = (shot.seconds[1:] + shot.seconds[:-1]) / 2
        nearest = np.searchsorted(middles, seconds)
        frames[key] = shot.first + nearest
        slack = timestamps.rounding(seconds) + shot.rounding
        # However wide the tolerance, a row may not lie where the episode has no video.
        outside = ~((seconds > slack - 1 / fps) & (seconds < shot.seconds[-1] + 1 / fps - slack))
        miss = timestamps.worst(
            seconds, shot.seconds[nearest], np.where(outside, -1e9, tolerance_s + slack)
        )
        if miss and (size := math.inf if outside.any() else miss.size) > needed_s:
            problem, needed_s = _explain_miss(miss, shot, size, member), size
    if step:
        problem = timestamps.explain_step(step, fps, tolerance_s)
    if problem is None:
        return frames
    by_row = bool(footage) and all(len(shot.seconds) == len(seconds) for shot in footage.values())
    raise _refusal(problem, step.size if step else 0.0, needed_s, by_row, member)


def _explain_miss(miss: timestamps.Deviation, shot: Footage, size: float, member: Member) -> str:
    start = f"row {miss.row} has the timestamp {miss.found:.6f} s"
    if size == math.inf:
        return (
            f"{start}, beyond the episode's video in {shot.label} ({len(shot.seconds)} frames, "
            f"0 to {shot.seconds[-1]:.6f} s), so the episode is refused whole."
        )
    skipped = " skip_timestamp_check does not skip this." if member.skip_timestamp_check else ""
    return (
        f"{start}, {miss.size:.4g} s from the nearest frame, at {miss.expected:.6f} s in "
        f"{shot.label} (tolerance_s is {member.tolerance_s:g}).{skipped}"
    )


def _refusal(
    problem: str, step_s: float, match_s: float, by_row: bool, member: Member
) -> SyncError:
    """The error, with the settings that would pass."""
    settings: dict[str, object] = {}
    realign = by_row and match_s > 0 and (step_s > 0 or match_s > 0.5 / member.info.fps)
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
        remedy = f"It passes with {listed} on mixture.datasets.{member.number}."
        if realign:
            remedy += " The video has one frame per row, and align: row pairs row n with frame n."
        elif by_row and member.config.align != "row":
            remedy += " If row n was recorded with frame n, set align: row too."
    error = SyncError(f"{problem} {remedy}")
    error.settings, error.deviation_s = settings, max(step_s, 0 if realign else match_s)
    return error
