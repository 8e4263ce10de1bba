"""The base of sources that keep cameras in video files, whether or not episodes share a file."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from ingest.arrays import Ints
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import Info
from ingest.datasets.pictures import KEPT_FRAMES, Footage, FrameTimes, Gops, Pictures
from ingest.datasets.source import DatasetSource
from ingest.errors import DataError
from ingest.storage.files import File
from ingest.storage.read_ahead import ReadAhead
from ingest.video import bitstream
from ingest.video.clips import InBandSetup, read_clips
from ingest.video.containers import read_track
from ingest.video.track import Video

_SAMPLED_PACKETS = 1000  # Of a video that has to be read through to be indexed.
_SHORT_GOP = 4  # Decoding so few frames again costs less than opening another episode.
_SPARE_FRAMES = (
    "The spare frames are taken to be at the end. If some are at the start, rows get frames that "
    "are too early, and nothing in the dataset tells which is so."
)


@dataclass(frozen=True)
class VideoPlace:
    """Where the metadata puts one camera's frames of one episode."""

    name: str  # Of the file.
    first_row: int  # The total length of the episodes that come before it in the file.
    file_rows: int  # The total length of all episodes in the file.


@dataclass
class Spans:
    """Which frames of one video file are each episode's, by `episode_slot`."""

    frames: dict[int, tuple[int, int]] = field(default_factory=dict)  # Start and stop.
    faults: dict[int, DataError] = field(default_factory=dict)
    # How long after its start an episode's first frame comes, if it starts between two frames.
    lead_s: dict[int, float] = field(default_factory=dict)
    unclaimed: int = 0  # Frames beyond the last episode, which may belong between the episodes.
    is_whole_file: bool = False  # Then the rows' timestamps may count on the file's clock.

    @property
    def nbytes(self) -> int:
        return 200 * (len(self.frames) + len(self.faults) + len(self.lead_s))


@dataclass(frozen=True)
class EpisodeVideo:
    """One camera's frames of one episode, located in their file."""

    place: VideoPlace
    video: Video
    spans: Spans
    frames: range  # They count the frames of the file.
    lead_s: float  # From the episode's start to its first frame.
    setup: InBandSetup | None


class VideoFileSource(DatasetSource):
    """A source that may have cameras in video files. A subclass reads its other cameras."""

    @abstractmethod
    def video_place(self, episode_slot: int, key: str) -> VideoPlace:
        """Returns where an episode's video is, without reading anything."""

    def has_video(self, name: str) -> bool:
        return self.store.exists(name)

    def open_video(self, name: str, files: FileCache | None = None) -> File:
        """Opens a video file. `files` may have a copy of it on this node."""
        return files.open(self.store, name) if files else File(self.store, name)

    def indexed_video(self, files: FileCache, name: str) -> Video:
        """Returns a video file with the index of its packets, which stays cached."""
        return files.memory.get(
            (self.store.run_id, name), lambda: files.index_video(self.open_video(name, files))
        )

    def find_spans(
        self, files: FileCache, episode_slot: int, key: str, place: VideoPlace, video: Video
    ) -> Spans:
        """Finds an episode's frames in its file, by laying the file's episodes end to end."""
        length, count = int(self.episodes.length[episode_slot]), len(video.track.frame_pts)
        if place.file_rows == length:
            return Spans({episode_slot: (0, count)}, is_whole_file=True)
        if place.file_rows != count:
            raise DataError(
                f"{video.file.label} is shared by episodes of {place.file_rows} rows in all, but "
                f"has {count} frames. Correct video_path in {self.info.declared_in}, or give each "
                "episode's from_timestamp."
            )
        return Spans({episode_slot: (place.first_row, place.first_row + length)})

    def locate(self, files: FileCache, episode_slot: int, key: str) -> EpisodeVideo:
        """Opens an episode's video file, and finds the episode in it."""
        place = self.video_place(episode_slot, key)
        video = self.indexed_video(files, place.name)
        if video.track.hides_its_end:
            # Some muxers end the edit list where the last frame starts. If the rows need exactly
            # the frames that it hides, those were not cut off on purpose.
            cache_key = self.store.run_id, "whole", place.name
            whole = files.memory.get(cache_key, video.with_hidden_end)
            if len(whole.track.frame_pts) == place.file_rows:
                video = whole
        spans = self.find_spans(files, episode_slot, key, place, video)
        if fault := spans.faults.get(episode_slot):
            raise fault.with_context("")  # A copy, as the cached one would gather tracebacks.
        frames = range(*spans.frames[episode_slot])
        setup = _setup_in_force(files, video, spans, frames.start)
        return EpisodeVideo(place, video, spans, frames, spans.lead_s.get(episode_slot, 0.0), setup)

    def footage(self, files: FileCache, episode_slot: int, camera: Feature) -> Footage:
        if not camera.is_video:
            return super().footage(files, episode_slot, camera)
        found = self.locate(files, episode_slot, camera.key)
        video, frames = found.video, found.frames
        rows, track = int(self.episodes.length[episode_slot]), video.track
        times, warning = _frame_times(found, rows, self.info, self.config.align == "row"), None
        if len(frames) > rows and not times.is_faster:
            warning = f"{times.counts} {_SPARE_FRAMES}"
        elif found.spans.unclaimed:
            warning = (
                f"{times.label} has {len(track.frame_pts)} frames, for episodes of "
                f"{found.place.file_rows} rows in all. {_SPARE_FRAMES}"
            )
        # The parameter sets in force affect the pixels, so they count as part of the file.
        version = f"{video.file.version()}|{found.setup}"
        identity = video.file.name, frames.start
        gops = self._gops(found, episode_slot, camera.key)
        return Footage(len(frames), identity, version, track.gop, times, warning, gops)

    def _gops(self, found: EpisodeVideo, episode_slot: int, key: str) -> Gops | None:
        """Finds an episode's GOPs, and the episodes of its file that share the outer two."""
        track, frames = found.video.track, found.frames
        if track.gop == 1 or not frames:
            return None
        start = max(0, frames.start - KEPT_FRAMES)
        entries = track.packet_entry[track.frame_packet[start : frames.stop + KEPT_FRAMES]]
        before, own, after = np.split(entries, [frames.start - start, frames.stop - start])
        bounds = np.flatnonzero(np.diff(own, prepend=-1, append=-1))
        if track.gop <= _SHORT_GOP:
            return Gops(bounds)
        rows_per_frame = self.episodes.length[episode_slot] / len(frames)

        def neighbours(step: int, shared_frames: int) -> Iterator[int]:
            slot, rows = episode_slot + step, shared_frames * rows_per_frame
            with suppress(DataError):  # A faulty entry does not say where its episode is.
                while rows > 0 and 0 <= slot < len(self.episodes.length):
                    if self.episodes.length[slot]:
                        if self.video_place(slot, key).name != found.place.name:
                            return
                        yield slot
                    slot, rows = slot + step, rows - self.episodes.length[slot]

        earlier = neighbours(-1, int((before == own[0]).sum()))
        later = neighbours(1, int((after == own[-1]).sum()))
        return Gops(bounds, tuple(earlier), tuple(later))

    def clips(self, files: FileCache, episode_slot: int, key: str, frames: Ints) -> Pictures:
        """Implements `pictures` for a video: reads only the packets that the frames need."""
        found = self.locate(files, episode_slot, key)
        return read_clips(found.video, found.frames.start + frames, found.setup)

    def probe_gop(self, episode_slot: int, camera: Feature) -> int:
        if not camera.is_video:
            return super().probe_gop(episode_slot, camera)
        file = self.open_video(self.video_place(episode_slot, camera.key).name)
        return read_track(file, _SAMPLED_PACKETS).gop

    def picture_size(
        self, files: FileCache, episode_slot: int, camera: Feature
    ) -> tuple[int, int] | None:
        if not camera.is_video:
            return super().picture_size(files, episode_slot, camera)
        return _frame_size(self.open_video(self.video_place(episode_slot, camera.key).name))


def video_files_of(source: DatasetSource) -> VideoFileSource:
    """Returns the source, for a job that copies its video files whole."""
    if not isinstance(source, VideoFileSource):
        raise DataError(f"{source.store.location} has no video files to copy. Leave out its depth.")
    return source


def _frame_times(found: EpisodeVideo, rows: int, info: Info, by_row: bool) -> FrameTimes:
    """Returns the times of an episode's frames. `by_row` stands for `align: row`.

    Raises:
        DataError: The number and the rate of the frames cannot be those of so many `rows`.
    """
    track, label, fps = found.video.track, found.video.file.label, info.fps
    pts = track.frame_pts[found.frames.start : found.frames.stop]
    seconds = (pts - pts[:1]) / track.timescale
    rate = 1 / float(np.median(np.diff(seconds))) if len(pts) > 1 else fps
    if len(pts) == 1 < rows and track.frame_step_s:
        rate = 1 / track.frame_step_s
    rounding = _rounding(pts, track.timescale, fps)
    counts = (
        f"{label} has {len(pts)} frames of it at {rate:.4g} fps, for {rows} rows at {fps:g} fps."
    )
    other_rate = abs(1 / rate - 1 / fps) > 0.01 / fps + rounding
    is_faster = (
        other_rate and len(pts) > rows and abs(seconds[-1] + 1 / rate - rows / fps) < 1 / fps
    )
    is_slower = other_rate and rate < fps
    if is_slower:
        seconds += found.lead_s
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
    origin_s = track.frame_pts[0] / track.timescale if found.spans.is_whole_file else 0.0
    return FrameTimes(label, seconds, reach_s, rounding, origin_s, counts, is_faster)


def _rounding(pts: Ints, timescale: int, fps: float) -> float:
    """Returns how far the file's clock may have moved a frame's time, in seconds.

    Matroska keeps whole milliseconds, and they stay so on the finer clock of a repacked file.
    """
    milliseconds = (pts - pts[:1]) * 1000 / timescale
    in_milliseconds = (np.abs(milliseconds - np.rint(milliseconds)) <= 1000 / timescale).all()
    if in_milliseconds and (1000 / fps) % 1 > 1e-9:
        return 1e-3 + (1 / timescale if timescale > 1000 else 0.0)
    return min(1 / timescale, 1e-3) if (timescale / fps) % 1 > 1e-9 else 0.0


def _setup_in_force(files: FileCache, video: Video, spans: Spans, first: int) -> InBandSetup | None:
    """Returns the codec setup that the episode's part of a joined file brought with it, if any.

    Files are joined between episodes, and the tools that keep each part's setup also put one in
    the file's first packet. So a file without that is spared the search.
    """
    if not (first and bitstream.setup_outlasts_keyframes(video.track.codec)):
        return None

    def carried_at(frame: int) -> InBandSetup:
        cache_key = video.file.store.run_id, "setup", video.file.name, frame
        return files.memory.get(cache_key, lambda: InBandSetup.read(video, frame))

    if not carried_at(0).units:
        return None
    starts = {0, *(start for start, _ in spans.frames.values() if start <= first)}
    setup = next(setup for setup in map(carried_at, sorted(starts, reverse=True)) if setup.units)
    # Some files repeat their one setup in every keyframe. An open GOP is then no start of a part.
    return carried_at(0) if setup.is_open_gop and setup.units == carried_at(0).units else setup


def _frame_size(file: File) -> tuple[int, int] | None:
    """Decodes a video's first frame, and returns its height and width as it is shown."""
    import av

    containers = {"format_whitelist": "mov,matroska,avi"}
    with (
        suppress(av.FFmpegError, IndexError),
        av.open(ReadAhead(file), "r", container_options=containers) as container,
    ):
        for frame in container.decode(video=0):
            is_turned = round(frame.rotation / 90) % 2
            return (frame.width, frame.height) if is_turned else (frame.height, frame.width)
    return None
