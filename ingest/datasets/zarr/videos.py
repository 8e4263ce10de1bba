"""The videos that Diffusion Policy's recorder keeps beside a buffer: videos/EPISODE/CAMERA.mp4.

Each starts with its episode, has the camera's own rate, and runs on until the recorder is stopped.
"""

import re

import numpy as np

from ingest.datasets.chunked.features import Declaration
from ingest.datasets.pictures import FrameTimes
from ingest.datasets.videos import EpisodeVideo
from ingest.errors import DataError
from ingest.storage.files import File, Store
from ingest.video.containers import read_track

_PREFIX = "camera_"  # As Diffusion Policy names them in a converted buffer.


def declare_videos(store: Store, episode_count: int) -> dict[str, Declaration]:
    """Declares the cameras that the first or the last episode has."""
    entries = [e for at in {0, episode_count - 1} for e in store.entries(f"videos/{at}")]
    numbers = {int(e.base_name[:-4]) for e in entries if re.fullmatch(r"\d+\.mp4", e.base_name)}
    return {f"{_PREFIX}{number}": {"dtype": "video", "shape": None} for number in sorted(numbers)}


def video_name(episode: int, key: str) -> str:
    return f"videos/{episode}/{key.removeprefix(_PREFIX)}.mp4"


def rows_per_gop(file: File, fps: float) -> int:
    track = read_track(file)
    step_s = np.median(np.diff(track.frame_pts)) / track.timescale if track.gop > 1 else 0
    return max(1, round(track.gop * float(step_s) * fps))


def frame_times(found: EpisodeVideo, rows: int, fps: float) -> FrameTimes:
    """Returns when a video's frames were recorded, or raises if it ends before the last row."""
    track, label = found.video.track, found.video.file.label
    seconds = (track.frame_pts - track.frame_pts[:1]) / track.timescale
    counts = f"{label} has {len(seconds):,} frames, for {rows:,} rows at {fps:g} fps."
    if not len(seconds) or seconds[-1] < (rows - 1.5) / fps:
        raise DataError(f"{counts} It ends before they do. Restore the video.")
    return FrameTimes(label, seconds, 1 / fps, min(1 / track.timescale, 1e-3), 0.0, counts, False)
