"""Finds the messages of an H.264 topic that can be decoded, and cuts them into clips."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from ingest.arrays import Flags, Ints
from ingest.datasets.sync import SECOND, usual_interval
from ingest.video import h264
from ingest.video.clips import Clip, merge_ranges
from ingest.video.track import Codec, CodecParameters

_UNSPECIFIED_COLORSPACE = 2  # The stream's own headers then decide.


@dataclass(frozen=True)
class Packets:
    """A topic's decodable frames, in decoding order."""

    messages: Ints  # Their numbers in the topic.
    pts: Ints  # Nanoseconds from the first, made distinct.
    entry: Ints  # The index of the keyframe from which each is decoded.
    setup: Ints  # An index into `codecs`.
    codecs: list[Codec]
    interval: int | None  # The usual time between frames, of which the unusable ones count too.

    @property
    def nbytes(self) -> int:
        return 4 * self.messages.nbytes

    def clips(
        self, label: str, wanted: Ints, read: Callable[[Ints], Sequence[bytes]]
    ) -> list[Clip]:
        """Returns the clips that hold the packets `wanted`. `read` takes messages' numbers."""
        spans = merge_ranges(zip(self.entry[wanted].tolist(), wanted.tolist(), strict=True), 0)
        needed = np.concatenate([np.arange(first, last + 1) for first, last, _ in spans])
        data, clips = iter(read(self.messages[needed])), []
        for first, last, members in spans:
            times = self.pts[first : last + 1].tolist()
            packets = [(memoryview(next(data)), pts, not at) for at, pts in enumerate(times)]
            shown: dict[int, list[int]] = {}
            for member in members:
                shown.setdefault(int(self.pts[wanted[member]]), []).append(member)
            clips.append(Clip(label, self.codecs[self.setup[first]], SECOND, packets, shown))
        return clips


def decodable(headers: Ints, setups: Sequence[bytes], log: Ints, times: Ints) -> Packets:
    """Leaves out the frames before the first keyframe, and those from a lost one to the next.

    A decoder would make a picture of the latter too, a wrong one, and report nothing.

    Raises:
        ValueError: No frame can be used. The text is the rest of a sentence about the topic.
    """
    stated = np.where(headers[:, 4] >= 0, np.arange(len(headers)), 0)
    setup = headers[np.maximum.accumulate(stated), 4]  # A later file may repeat none.
    is_reordered = bool(headers[:, 2].any())
    order = np.argsort(log if is_reordered else times, kind="stable")
    order = order[(headers[order, 3] >= 0) & (setup[order] >= 0)]
    if is_reordered and (np.diff(times[order]) >= 0).all():
        raise ValueError("has B-frames, but no stamps that give the order in which they show")
    is_key, setup, at = headers[order, 0] > 0, setup[order], np.arange(len(order))
    if not is_key.any():
        raise ValueError("has no keyframe with its parameter sets, so no frame can be decoded")
    parsed = [h264.parse_setup(one) for one in setups]
    bits = np.array([one.counter_bits for one in parsed])[setup]
    is_broken = _follows_a_loss(headers[order], bits, times[order], is_reordered)
    entry = np.maximum.accumulate(np.where(is_key, at, -1))
    is_kept = entry > np.maximum.accumulate(np.where(is_broken & ~is_key, at, -1))
    messages, entry = order[is_kept], (np.cumsum(is_kept) - 1)[entry[is_kept]]
    shown = np.argsort(times[messages], kind="stable")
    pts = times[messages] - times[messages].min() + np.argsort(shown)
    depth = int((shown - np.arange(len(shown))).max())
    codecs = [
        Codec("h264", sets, depth, parameters=_parameters(one))
        for sets, one in zip(setups, parsed, strict=True)
    ]
    return Packets(messages, pts, entry, setup[is_kept], codecs, usual_interval(times[order]))


def _follows_a_loss(headers: Ints, bits: Ints, times: Ints, is_reordered: bool) -> np.ndarray:
    """Returns whether frames are missing just before each one, by their numbers and times."""
    numbers, modulus = headers[:, 3] >> (h264.COUNTER_BITS - bits), 1 << bits
    skipped = (np.diff(numbers) - headers[:-1, 1]) % modulus[1:] != 0
    # The numbers wrap, and start again at a keyframe, so they hide some losses. Times do not.
    interval = usual_interval(times)
    if interval and is_reordered:
        latest = np.maximum.accumulate(times)[:-1]
        # A B-frame shows before a frame that precedes it in the stream, unless that one is lost.
        skipped |= (headers[1:, 2] > 0) & (times[1:] > latest)
        # Enough frames may be missing for the numbers to have started again among them.
        missing = _missing_between(latest, times[1:], times, interval)
        skipped |= (numbers[1:] - 1) % modulus[1:] < missing
    elif interval:
        missing = np.rint(np.diff(times) / interval).astype(np.int64) - 1
        skipped |= (missing > 1) & (missing % modulus[1:] == 0) & (bits[1:] > 0)
        skipped |= _hides_a_keyframe(is_key := headers[:, 0] > 0, missing)
        if not _is_regular(is_key):  # A keyframe may then have come at any time.
            skipped |= ((numbers[1:] - 1) % modulus[1:] < missing) & (bits[1:] > 0)
    return np.append(False, skipped)


def _missing_between(starts: Ints, ends: Ints, times: Ints, interval: int) -> Ints:
    """Returns how many frames were due between each start and its end, but are not in `times`."""
    shown = np.sort(times)
    present = shown.searchsorted(ends, "right") - shown.searchsorted(starts, "right")
    missing: Ints = np.rint((ends - starts) / interval).astype(np.int64) - present
    return np.where(ends > starts, missing, 0)


def _is_regular(is_key: Flags) -> bool:
    """Returns whether most GOPs, and at least two, have the same length."""
    counts = np.unique(np.diff(np.flatnonzero(is_key)), return_counts=True)[1]
    return bool(counts.max(initial=0) > max(1, counts.sum() / 2))


def _hides_a_keyframe(is_key: Flags, missing: Ints) -> Flags:
    """Returns whether a keyframe was due among the frames that are `missing` after each one."""
    keys = np.flatnonzero(is_key)
    gop = median_low(np.diff(keys).tolist() or [len(is_key)])
    bounds, own = np.r_[0, keys, len(is_key)], np.cumsum(is_key)[:-1]
    place, length = np.arange(len(missing)) - bounds[own], np.diff(bounds)[own]
    # A GOP of the usual length has only paused, unless it has lost whole GOPs.
    is_whole = (missing > 1) & (missing % gop == 0)
    is_hidden: Flags = is_whole | ((place % gop + missing >= gop) & (length != gop))
    return is_hidden


def _parameters(setup: h264.Setup) -> CodecParameters:
    return CodecParameters(setup.width, setup.height, 0, None, 0, _UNSPECIFIED_COLORSPACE, 0, 0.0)
