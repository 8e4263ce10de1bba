"""Which frames of a video file are each episode's, where the episode table gives times.

The table and the file are two accounts of one fact. They are compared for a whole file at once,
because one wrong entry casts doubt on its neighbours: when a tool points the episodes of two files
at the second of them, every entry looks right by itself.

    file-000   a a a b b          table:  a  file-001  0 to 3       c  file-001  0 to 4
    file-001   c c c c d d d              b  file-001  3 to 5       d  file-001  4 to 7

So where a file's entries cannot all be true, an entry is believed only on further evidence.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Floats, Ints
from ingest.catalog import DatasetEntry
from ingest.datasets.file_cache import FileCache
from ingest.datasets.lerobot.prepared import read_origin
from ingest.errors import AmbiguousDataError, DataError
from ingest.video.video import Video

_NEARBY_FILES = 8  # How far to look, by file number, for a file that no entry points to.
_DROPPED_FRAMES = 4.5  # Up to so many may have been dropped, and match an episode by chance.
_REMEDY = "Correct from_timestamp, to_timestamp and the file numbers in the episode table."


@dataclass
class Spans:
    """The episodes of one video file, by their slots in the episode table."""

    frames: dict[int, tuple[int, int]] = field(default_factory=dict)  # First, and one past last.
    faults: dict[int, DataError] = field(default_factory=dict)
    # How long after its start an episode's first frame comes, if it starts between two frames.
    lead_s: dict[int, float] = field(default_factory=dict)
    unclaimed: int = 0  # Frames beyond the last entry, which may belong between the entries.

    @property
    def nbytes(self) -> int:
        return 200 * (len(self.frames) + len(self.faults) + len(self.lead_s))


def find_spans(files: FileCache, dataset: DatasetEntry, key: str, episode_slot: int) -> Spans:
    """The spans in the file that holds this episode's frames of the camera `key`."""
    entries = _Entries(files, dataset, key, episode_slot)
    try:
        return entries.spans()
    except DataError as error:
        return Spans(faults=dict.fromkeys(entries.episode_slots.tolist(), error))


class _Entries:
    """What the table says of one file. Times are in seconds from the file's first frame."""

    def __init__(
        self, files: FileCache, dataset: DatasetEntry, key: str, episode_slot: int
    ) -> None:
        self._files, self._dataset, self._placement = files, dataset, dataset.episodes.videos[key]
        self._video = video = dataset.source.video(files, key, episode_slot)
        self._file = self._placement.numbers_of(episode_slot)
        self.episode_slots = episode_slots = self._placement.slots_in(self._file)
        self._length = dataset.episodes.length[episode_slots]
        self._step = 1 / dataset.info.fps  # Between rows. The video's own step may be shorter.
        self._times = (video.track.frame_pts - video.track.frame_pts[0]) / video.track.timescale
        self._frame_step = min(video.track.frame_step_s or self._step, self._step)
        self._duration = self._duration_of(video)
        self._start, self._end = self._stated(episode_slots)

    def spans(self) -> Spans:
        self._choose_clock()
        self._refuse_shifted_files()
        if self._length.sum() == len(self._times) and not self._dataset.config.episodes_overlap:
            return self._by_counting()
        believed = self._without_overlaps()
        # A slower camera's last frame may end up to one of its own steps before the rows do.
        slack = max(self._frame_step / 2, self._video.track.frame_step_s - self._step / 2)
        if self._end[believed].max() > self._duration + slack:
            self._require_a_lost_end()
        spans = Spans()
        firsts, stops = self._frame_at(self._start), self._frame_at(self._end)
        for at in np.flatnonzero(believed):
            spans.frames[int(self.episode_slots[at])] = int(firsts[at]), int(stops[at])
        leads = self._times[np.minimum(firsts, len(self._times) - 1)] - self._start
        is_late = leads > self._frame_step / 2
        spans.lead_s = dict(zip(self.episode_slots[is_late].tolist(), leads[is_late], strict=True))
        for episode_slot in self.episode_slots[~believed].tolist():
            spans.faults[episode_slot] = DataError(
                f"its place in {self._label} is another's. {_REMEDY}"
            )
        if spare := len(self._times) - int(stops[believed].max()):
            self._refuse_a_better_file()
            is_packed = (stops - firsts)[believed].sum() + spare == len(self._times)
            if is_packed and not read_origin(self._dataset.store):
                spans.unclaimed = spare
        return spans

    def _choose_clock(self) -> None:
        """A file's clock may start late. LeRobot's two decoders then read a time differently."""
        track = self._video.track
        origin = track.frame_pts[0] / track.timescale
        clock, half = self._dataset.config.video_clock, self._frame_step / 2
        if origin < half or (clock is None and self._start.min() < origin - half):
            return
        if clock is None and (prepared := read_origin(self._dataset.store)):
            clock = prepared.video_clock
        overrun = self._end.max() - self._duration
        if clock is None and not half < overrun < origin + half:
            raise either_clock(self._label, "the episode table's times", origin, self._frame_step)
        if clock != "first_frame":
            self._start, self._end = self._start - origin, self._end - origin

    def _by_counting(self) -> Spans:
        """The file has exactly the frames of its episodes, so counting them is exact.

        from_timestamp is a sum of rounded durations, and only has to agree to within a frame. If
        one does not, the entries do not tell the episodes' order, and the recorder's is assumed.
        """
        last = len(self._times) - 1
        for firsts in (
            self._placement.offset[self.episode_slots],
            np.cumsum(self._length) - self._length,
        ):
            counted = self._times[np.minimum(firsts, last)]
            agrees = (np.abs(counted - self._start) < 0.999 * self._step) | (self._length == 0)
            if agrees.all():
                break
        spans, stops = Spans(), firsts + self._length
        is_short = self._end <= self._times[np.maximum(stops - 1, 0)] + 0.001 * self._step
        stops = np.where(is_short, self._frame_at(self._end), stops)
        for at, episode_slot in enumerate(self.episode_slots.tolist()):
            if agrees[at]:
                spans.frames[episode_slot] = int(firsts[at]), int(stops[at])
            else:
                spans.faults[episode_slot] = DataError(
                    f"the episode table starts it at {self._start[at]:.4f} s in {self._label}, but "
                    f"the episodes before it there end at {counted[at]:.4f} s. {_REMEDY}"
                )
        return spans

    def _without_overlaps(self) -> NDArray[np.bool_]:
        """Which entries to believe: all, if none overlap.

        Otherwise the user must have excluded enough of them that the rest fill the file exactly,
        and no unused file may have as many frames.
        """
        everything = np.ones(len(self.episode_slots), bool)
        pairs = self._overlaps(everything)
        if not pairs or self._dataset.config.episodes_overlap:
            return everything
        believed = self._dataset.episodes.requested(self._dataset.config)[self.episode_slots]
        believed |= ~np.isin(np.arange(len(self.episode_slots)), pairs)
        frames = len(self._times)
        if (
            self._length[believed].sum() == frames
            and not self._overlaps(believed)
            and all(len(video.track.frame_pts) != frames for video in self._unused_videos())
        ):
            return believed
        first, second = (self._describe(at) for at in pairs[0])
        raise DataError(
            f"the episode table gives the same frames of {self._label} to {first} and {second}, "
            f"so it is believed for none of the episodes {self._episodes}. {_REMEDY} Only if "
            "these episodes were cut from shared footage, set episodes_overlap: true."
        )

    def _overlaps(self, among: NDArray[np.bool_]) -> list[tuple[int, int]]:
        """Pairs of entries that share at least a row's time."""
        pairs, furthest = [], None
        for at in np.flatnonzero(among)[np.argsort(self._start[among], kind="stable")].tolist():
            if furthest is not None:
                shared = min(self._end[furthest], self._end[at]) - self._start[at]
                if shared >= 0.999 * self._step:
                    pairs.append((furthest, at))
            if furthest is None or self._end[at] > self._end[furthest]:
                furthest = at
        return pairs

    def _require_a_lost_end(self) -> None:
        """Entries lie past the file's end. That is harmless to the others only if it lost its end.

        Had it lost frames in the middle, or were it another file, the other episodes would be
        shifted. Recorders encode each episode alone, so an unshifted one starts on a keyframe.
        A file that ends exactly where one of its episodes does is evidence too.
        """
        track = self._video.track
        inside = self._frame_at(self._start)
        packets = track.frame_packet[inside[inside < len(self._times)]]
        on_keyframes = track.gop > 1 and (track.packet_entry[packets] == packets).all()
        ends_with_episode = (np.abs(self._end - self._duration) < self._frame_step / 2).any()
        lost_frames = (self._end.max() - self._duration) / self._frame_step
        if len(self.episode_slots) == 1 or (
            (on_keyframes or (ends_with_episode and lost_frames > _DROPPED_FRAMES))
            and self._start.min() < self._step
            and not any(self._is_skipped(file) for file in self._unlisted_files())
            and not self._unused_videos()
        ):
            self._refuse_a_better_file()
            return
        raise DataError(
            f"{self._label} has {len(self._times)} frames for episodes of {self._length.sum()} "
            f"rows in all, and ends at {self._duration:.4f} s, before "
            f"{self._describe(int(self._end.argmax()))}. It is unknown which of the episodes "
            f"{self._episodes} it holds whole. Restore the file, or correct the episode table."
        )

    def _refuse_a_better_file(self) -> None:
        """The entries do not end where this file does. They may describe a neighbour instead."""
        for file in self._nearby_files():
            video = self._video_of(file)
            if video is None:
                continue
            duration, own = self._duration_of(video), self._placement.slots_in(file)
            fits = np.abs(self._end - duration) < self._frame_step / 2
            if len(own):  # Its own entries have to fit it worse than ours do.
                is_filled = abs(self._stated(own)[1].max() - duration) < 1.5 * self._step
                fits &= (self._end == self._end.max()) & (not is_filled)
            if fits.any():
                raise DataError(
                    f"the episode table puts the episodes {self._episodes} in {self._label}, which "
                    f"they do not fit, but {self._describe(int(fits.argmax()))} ends exactly "
                    f"with {video.file.label}. {_REMEDY}"
                )

    def _refuse_shifted_files(self) -> None:
        """Episodes of equal lengths fit any file, so file numbers that are all too high show only
        in an early file that is unused, and a last one that is missing.
        """
        store, exists = self._dataset.store, self._dataset.source.has_video
        unused = [
            f for f in self._unlisted_files() if self._is_skipped(f) and exists(self._name(f))
        ]
        if unused and not exists(
            last := self._placement.file(int(self._placement.slots_in({})[-1]))
        ):
            raise DataError(
                f"the episode table uses nothing of {store.label(self._name(unused[0]))}, and "
                f"points to {store.label(last)}, which is missing, so the episodes "
                f"{self._episodes} may not be in {self._label}. {_REMEDY}"
            )

    def _nearby_files(self, reach: int = 1) -> list[dict[str, int]]:
        """The numbers of the files before and after this one, and of the first in its chunk."""
        if not self._file:
            return []
        *_, counter = self._file  # The template's last placeholder counts the files.
        own = self._file[counter]
        numbers = {0, *range(max(0, own - reach), own + reach + 1)} - {own}
        return [self._file | {counter: number} for number in sorted(numbers)]

    def _unlisted_files(self) -> list[dict[str, int]]:
        nearby = self._nearby_files(_NEARBY_FILES)
        return [file for file in nearby if not len(self._placement.slots_in(file))]

    def _is_skipped(self, file: dict[str, int]) -> bool:
        return list(file.values()) < list(self._file.values())

    def _unused_videos(self) -> list[Video]:
        return [video for file in self._unlisted_files() if (video := self._video_of(file))]

    def _video_of(self, file: dict[str, int]) -> Video | None:
        """None if it is absent or is no video, and so says nothing."""
        try:
            return self._dataset.source.video_named(self._files, self._name(file))
        except DataError:
            return None

    def _name(self, file: dict[str, int]) -> str:
        return self._placement.template.fill(self._placement.key, file)

    def _stated(self, episode_slots: Ints) -> tuple[Floats, Floats]:
        assert self._placement.start_s is not None and self._placement.end_s is not None
        start, end = self._placement.start_s[episode_slots], self._placement.end_s[episode_slots]
        by_length = start + self._dataset.episodes.length[episode_slots] * self._step
        return start, np.where(np.isnan(end), by_length, end)

    def _duration_of(self, video: Video) -> float:
        pts = video.track.frame_pts
        last = float(pts[-1] - pts[0]) / video.track.timescale
        return last + (video.track.frame_step_s or self._step)

    def _frame_at(self, seconds: Floats) -> Ints:
        return np.searchsorted(self._times, seconds - self._frame_step / 2)

    def _describe(self, at: int) -> str:
        episode = self._dataset.episodes.index[self.episode_slots[at]]
        return f"episode {episode} ({self._start[at]:.4f} to {self._end[at]:.4f} s)"

    @property
    def _episodes(self) -> str:
        numbers = self._dataset.episodes.index[self.episode_slots].tolist()
        return ", ".join(map(str, numbers[:12])) + (", …" if len(numbers) > 12 else "")

    @property
    def _label(self) -> str:
        return self._video.file.label


def either_clock(label: str, what: str, origin_s: float, frame_step_s: float) -> DataError:
    return AmbiguousDataError(
        f"the clock of {label} starts at {origin_s:.4f} s, and {what} may count on that clock or "
        f"from its first frame, which is {origin_s / frame_step_s:.0f} frames apart. Say which on "
        "this dataset: video_clock: file, or video_clock: first_frame."
    )
