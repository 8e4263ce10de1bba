"""Finds which frames of a video file are each episode's, where the episode table gives times.

The table and the file are two accounts of one fact. They are compared for a whole file at once,
because one wrong entry casts doubt on its neighbours: when a tool points the episodes of two files
at the second of them, every entry looks right by itself.

    file-000   a a a b b          table:  a  file-001  0 to 3       c  file-001  0 to 4
    file-001   c c c c d d d              b  file-001  3 to 5       d  file-001  4 to 7

So where a file's entries cannot all be true, an entry is trusted only on further evidence.
"""

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Floats, Ints
from ingest.datasets.file_cache import FileCache
from ingest.datasets.lerobot.episodes import Placement
from ingest.datasets.lerobot.prepared import read_origin
from ingest.datasets.timestamps import ambiguous_clock
from ingest.datasets.videos import Spans, VideoFileSource
from ingest.errors import DataError, abridged
from ingest.video.track import Video

_NEARBY_FILES = 8  # How far to look, by file number, for a file that no entry points to.
_DROPPED_FRAMES = 4.5  # Up to so many may have been dropped, and match an episode by chance.
_REMEDY = "Correct from_timestamp, to_timestamp and the file numbers in the episode table."


class FileEntries:
    """The episode table's entries for `video`, which is where `placement` puts one episode.

    Times are in seconds from the file's first frame.
    """

    def __init__(
        self,
        files: FileCache,
        source: VideoFileSource,
        placement: Placement,
        slot: int,
        video: Video,
    ) -> None:
        self._files, self._source, self._placement, self._video = files, source, placement, video
        self._file = placement.numbers_of(slot)
        self._slots = placement.slots_in(self._file)
        self._length = source.episodes.length[self._slots]
        self._step = 1 / source.info.fps  # Between rows. The video's own step may be shorter.
        self._times = (video.track.frame_pts - video.track.frame_pts[0]) / video.track.timescale
        self._frame_step = min(video.track.frame_step_s or self._step, self._step)
        self._duration = self._duration_of(video)
        self._start, self._end = self._stated(self._slots)
        self._label = video.file.label  # These two are for messages.
        self._episodes = abridged(source.episodes.index[self._slots], 12)

    def spans(self) -> Spans:
        """Finds the spans of all episodes in the file. A fault of the file is each one's."""
        try:
            return self._find_spans()
        except DataError as error:
            return Spans(faults=dict.fromkeys(self._slots.tolist(), error))

    def _find_spans(self) -> Spans:
        self._choose_clock()
        self._refuse_shifted_files()
        if self._length.sum() == len(self._times) and not self._source.config.episodes_overlap:
            return self._by_counting()
        trusted = self._without_overlaps()
        # A slower camera's last frame may end up to one of its own steps before the rows do.
        slack = max(self._frame_step / 2, self._video.track.frame_step_s - self._step / 2)
        if self._end[trusted].max() > self._duration + slack:
            self._require_truncated_end()
        spans = Spans()
        firsts, stops = self._frame_at(self._start), self._frame_at(self._end)
        for at in np.flatnonzero(trusted):
            spans.frames[int(self._slots[at])] = int(firsts[at]), int(stops[at])
        leads = self._times[np.minimum(firsts, len(self._times) - 1)] - self._start
        is_late = leads > self._frame_step / 2
        spans.lead_s = dict(zip(self._slots[is_late].tolist(), leads[is_late], strict=True))
        overlap = DataError(f"its place in {self._label} is another's. {_REMEDY}")
        spans.faults = dict.fromkeys(self._slots[~trusted].tolist(), overlap)
        if spare := len(self._times) - int(stops[trusted].max()):
            self._refuse_if_neighbour_fits()
            is_packed = (stops - firsts)[trusted].sum() + spare == len(self._times)
            if is_packed and not read_origin(self._source.store):
                spans.unclaimed = spare
        return spans

    def _choose_clock(self) -> None:
        """Shifts the stated times, if they count on a file's clock that starts late.

        LeRobot's two decoders read such a time differently.
        """
        track = self._video.track
        origin = track.frame_pts[0] / track.timescale
        clock, half = self._source.config.video_clock, self._frame_step / 2
        if origin < half or (clock is None and self._start.min() < origin - half):
            return
        if clock is None and (prepared := read_origin(self._source.store)):
            clock = prepared.video_clock
        overrun = self._end.max() - self._duration
        if clock is None and not half < overrun < origin + half:
            raise ambiguous_clock(
                self._label, "the episode table's times", origin, self._frame_step
            )
        if clock != "first_frame":
            self._start, self._end = self._start - origin, self._end - origin

    def _by_counting(self) -> Spans:
        """Finds the spans by counting, in a file that has exactly the frames of its episodes.

        from_timestamp is a sum of rounded durations, and only has to agree to within a frame. If
        one does not, the entries do not tell the episodes' order, and the recorder's is assumed.
        """
        last = len(self._times) - 1
        for firsts in self._placement.offset[self._slots], np.cumsum(self._length) - self._length:
            counted = self._times[np.minimum(firsts, last)]
            agrees = (np.abs(counted - self._start) < 0.999 * self._step) | (self._length == 0)
            if agrees.all():
                break
        spans, stops = Spans(), firsts + self._length
        is_short = self._end <= self._times[np.maximum(stops - 1, 0)] + 0.001 * self._step
        stops = np.where(is_short, self._frame_at(self._end), stops)
        for at, episode_slot in enumerate(self._slots.tolist()):
            if agrees[at]:
                spans.frames[episode_slot] = int(firsts[at]), int(stops[at])
            else:
                spans.faults[episode_slot] = DataError(
                    f"the episode table starts it at {self._start[at]:.4f} s in {self._label}, but "
                    f"the episodes before it there end at {counted[at]:.4f} s. {_REMEDY}"
                )
        return spans

    def _without_overlaps(self) -> NDArray[np.bool_]:
        """Returns which entries to trust: all, if none overlap.

        Otherwise the user must have excluded enough of them that the rest fill the file exactly,
        and no unused file may have as many frames.
        """
        everything = np.ones(len(self._slots), bool)
        pairs = self._overlaps(everything)
        if not pairs or self._source.config.episodes_overlap:
            return everything
        trusted = self._source.episodes.requested(self._source.config)[self._slots]
        trusted |= ~np.isin(np.arange(len(self._slots)), pairs)
        frames = len(self._times)
        if (
            self._length[trusted].sum() == frames
            and not self._overlaps(trusted)
            and all(len(video.track.frame_pts) != frames for video in self._unused_videos())
        ):
            return trusted
        first, second = (self._describe(at) for at in pairs[0])
        raise DataError(
            f"the episode table gives the same frames of {self._label} to {first} and {second}, "
            f"so it is believed for none of the episodes {self._episodes}. {_REMEDY} Only if "
            "these episodes were cut from shared footage, set episodes_overlap: true."
        )

    def _overlaps(self, among: NDArray[np.bool_]) -> list[tuple[int, int]]:
        """Returns the pairs of entries that share at least a row's time."""
        pairs, furthest = [], None
        for at in np.flatnonzero(among)[np.argsort(self._start[among], kind="stable")].tolist():
            if furthest is not None:
                shared = min(self._end[furthest], self._end[at]) - self._start[at]
                if shared >= 0.999 * self._step:
                    pairs.append((furthest, at))
            if furthest is None or self._end[at] > self._end[furthest]:
                furthest = at
        return pairs

    def _require_truncated_end(self) -> None:
        """Raises unless entries lie past the file's end only because the file lost its end.

        Had it lost frames in the middle, or were it another file, the other episodes would be
        shifted. Recorders encode each episode alone, so an unshifted one starts on a keyframe. A
        file that ends exactly where one of its episodes does is evidence too.
        """
        track = self._video.track
        inside = self._frame_at(self._start)
        packets = track.frame_packet[inside[inside < len(self._times)]]
        on_keyframes = track.gop > 1 and (track.packet_entry[packets] == packets).all()
        ends_with_episode = (np.abs(self._end - self._duration) < self._frame_step / 2).any()
        lost_frames = (self._end.max() - self._duration) / self._frame_step
        if len(self._slots) == 1 or (
            (on_keyframes or (ends_with_episode and lost_frames > _DROPPED_FRAMES))
            and self._start.min() < self._step
            and not self._skipped_files()
            and not self._unused_videos()
        ):
            self._refuse_if_neighbour_fits()
            return
        raise DataError(
            f"{self._label} has {len(self._times)} frames for episodes of {self._length.sum()} "
            f"rows in all, and ends at {self._duration:.4f} s, before "
            f"{self._describe(int(self._end.argmax()))}. It is unknown which of the episodes "
            f"{self._episodes} it holds whole. Restore the file, or correct the episode table."
        )

    def _refuse_if_neighbour_fits(self) -> None:
        """Raises if the entries, which do not end where this file does, fit a neighbouring file."""
        for file in self._nearby_files():
            video = self._video_of(file)
            if video is None:
                continue
            duration, its_slots = self._duration_of(video), self._placement.slots_in(file)
            fits = np.abs(self._end - duration) < self._frame_step / 2
            if len(its_slots):  # That file's entries have to fit it worse than ours do.
                is_filled = abs(self._stated(its_slots)[1].max() - duration) < 1.5 * self._step
                fits &= (self._end == self._end.max()) & (not is_filled)
            if fits.any():
                raise DataError(
                    f"the episode table puts the episodes {self._episodes} in {self._label}, which "
                    f"they do not fit, but {self._describe(int(fits.argmax()))} ends exactly "
                    f"with {video.file.label}. {_REMEDY}"
                )

    def _refuse_shifted_files(self) -> None:
        """Raises if the table's file numbers seem to be all too high.

        Episodes of equal lengths fit any file, so that shows only in an early file that is unused,
        and a last one that is missing.
        """
        store, exists = self._source.store, self._source.has_video
        unused = list(filter(exists, map(self._name, self._skipped_files())))
        last = self._placement.file(int(self._placement.slots_in({})[-1])) if unused else None
        if last and not exists(last):
            raise DataError(
                f"the episode table uses nothing of {store.label(unused[0])}, and "
                f"points to {store.label(last)}, which is missing, so the episodes "
                f"{self._episodes} may not be in {self._label}. {_REMEDY}"
            )

    def _nearby_files(self, reach: int = 1) -> list[dict[str, int]]:
        """Returns the numbers of the files around this one, and of the first in its chunk."""
        if not self._file:
            return []
        *_, counter = self._file  # The template's last placeholder counts the files.
        current = self._file[counter]
        numbers = {0, *range(max(0, current - reach), current + reach + 1)} - {current}
        return [self._file | {counter: number} for number in sorted(numbers)]

    def _unlisted_files(self) -> list[dict[str, int]]:
        """Returns the numbers of the nearby files that no entry points to."""
        nearby = self._nearby_files(_NEARBY_FILES)
        return [file for file in nearby if not len(self._placement.slots_in(file))]

    def _skipped_files(self) -> list[dict[str, int]]:
        """Returns those of the unlisted files that come before this one."""
        return [f for f in self._unlisted_files() if list(f.values()) < list(self._file.values())]

    def _unused_videos(self) -> list[Video]:
        return [video for file in self._unlisted_files() if (video := self._video_of(file))]

    def _video_of(self, file: dict[str, int]) -> Video | None:
        """Opens a file by its numbers. Returns None if it is absent or is no video."""
        try:
            return self._source.indexed_video(self._files, self._name(file))
        except DataError:
            return None

    def _name(self, file: dict[str, int]) -> str:
        return self._placement.template.fill(self._placement.key, file)

    def _stated(self, episode_slots: Ints) -> tuple[Floats, Floats]:
        """Returns the entries' starts and ends. A missing end follows from the length."""
        assert self._placement.start_s is not None and self._placement.end_s is not None
        start, end = self._placement.start_s[episode_slots], self._placement.end_s[episode_slots]
        by_length = start + self._source.episodes.length[episode_slots] * self._step
        return start, np.where(np.isnan(end), by_length, end)

    def _duration_of(self, video: Video) -> float:
        pts = video.track.frame_pts
        last = float(pts[-1] - pts[0]) / video.track.timescale
        return last + (video.track.frame_step_s or self._step)

    def _frame_at(self, seconds: Floats) -> Ints:
        return np.searchsorted(self._times, seconds - self._frame_step / 2)

    def _describe(self, at: int) -> str:
        episode = self._source.episodes.index[self._slots[at]]
        return f"episode {episode} ({self._start[at]:.4f} to {self._end[at]:.4f} s)"
