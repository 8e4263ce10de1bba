"""Reads the compressed packets from which the wanted frames are decoded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ingest.arrays import Ints
from ingest.storage.files import File
from ingest.video import bitstream
from ingest.video.track import Codec, Track, Video

# Nearby clips of a remote file share a request, at the cost of at most this many unused bytes.
_GAP_BYTES = 128 << 10
_PREROLL_PACKETS = 16  # The most that H.264 may hold back.


@dataclass(frozen=True)
class Clip:
    """Packets in decoding order, from a keyframe to the last one that a wanted frame needs."""

    label: str
    codec: Codec
    timescale: int  # Ticks of pts per second.
    packets: list[tuple[memoryview, int, bool]]  # Data, pts, and whether it is a keyframe.
    wanted: dict[int, list[int]]  # By pts: the frame's indices among those that were requested.

    @cached_property
    def starts_on_open_gop(self) -> bool:
        """Whether it is H.264 whose first keyframe is no IDR frame."""
        return bitstream.is_open_gop(self.packets[0][0], self.codec)


@dataclass(frozen=True)
class InBandSetup:
    """The parameter sets in one keyframe of a joined file. They hold for the packets after it."""

    packet: int
    units: bytes  # Empty if it has none.
    is_open_gop: bool

    @classmethod
    def read(cls, video: Video, frame: int) -> "InBandSetup":
        """Reads the parameter sets of the keyframe from which `frame` is decoded."""
        track, codec = video.track, video.track.codec
        packet = int(track.packet_entry[track.frame_packet[frame]])
        offset, size = int(track.packet_offset[packet]), int(track.packet_size[packet])
        data = memoryview(video.file.read(offset, size))
        return cls(packet, bitstream.find_setup(data, codec), bitstream.is_open_gop(data, codec))

    @property
    def nbytes(self) -> int:
        return len(self.units)


def read_clips(video: Video, frames: Ints, setup: InBandSetup | None) -> list[Clip]:
    """Reads the clips that hold `frames`, which count the shown frames of the file."""
    track = video.track
    packets = track.frame_packet[frames]
    entries = track.packet_entry[packets]
    clips = _clips(video, entries, packets)
    if any(clip.starts_on_open_gop for clip in clips):
        # Started on an open GOP, FFmpeg drops the frames of a clip that ends soon after.
        preroll = np.maximum(entries - _PREROLL_PACKETS, setup.packet if setup else 0)
        clips = _clips(video, track.packet_entry[preroll], packets)
    if setup:
        for clip in clips:
            data, pts, is_key = clip.packets[0]
            if not bitstream.find_setup(data, track.codec):
                clip.packets[0] = memoryview(setup.units + data), pts, is_key
    return clips


def _clips(video: Video, entries: Ints, packets: Ints) -> list[Clip]:
    """Reads from each of `entries` to its packet, and merges the ranges that overlap."""
    track, wanted_pts = video.track, video.track.packet_pts[packets].tolist()
    spans = merge_ranges(zip(entries.tolist(), packets.tolist(), strict=True), gap=0)
    listed = [_list_packets(track, first, last) for first, last, _ in spans]
    extents = [(min(p[0] for p in ranges), max(p[1] for p in ranges)) for ranges in listed]
    clips = []
    for span, data in enumerate(read_ranges(video.file, extents)):
        at = extents[span][0]
        cut = [(data[start - at : stop - at], pts, key) for start, stop, pts, key in listed[span]]
        wanted: dict[int, list[int]] = {}
        for index in spans[span][2]:
            wanted.setdefault(wanted_pts[index], []).append(index)
        clips.append(Clip(video.file.label, track.codec, track.timescale, cut, wanted))
    return clips


def read_ranges(file: File, ranges: Sequence[tuple[int, int]], gap: int = 0) -> list[memoryview]:
    """Reads each (start, stop). Those at most `gap` apart, or more if remote, share a read."""
    found = [memoryview(b"")] * len(ranges)
    for at, end, members in merge_ranges(ranges, _GAP_BYTES if file.store.is_remote else gap):
        data = memoryview(file.read(at, end - at))
        for member in members:
            found[member] = data[ranges[member][0] - at : ranges[member][1] - at]
    return found


def _list_packets(track: Track, first: int, last: int) -> list[tuple[int, int, int, bool]]:
    """Returns each packet's start and stop in the file, its pts, and whether it is a keyframe."""
    arrays = track.packet_offset, track.packet_size, track.packet_pts, track.packet_entry
    rows = zip(*(array[first : last + 1].tolist() for array in arrays), strict=True)
    # Frames that show before the first keyframe need the GOP before, and nothing needs them.
    return [
        (offset, offset + size, pts, entry == number)
        for number, (offset, size, pts, entry) in enumerate(rows, first)
        if entry >= first
    ]


def merge_ranges(ranges: Iterable[tuple[int, int]], gap: int) -> list[tuple[int, int, list[int]]]:
    """Joins ranges at most `gap` apart. Returns each union's ends, and the indices of its parts."""
    unions: list[tuple[int, int, list[int]]] = []
    for index, (start, end) in sorted(enumerate(ranges), key=lambda item: item[1]):
        is_near = unions and start <= unions[-1][1] + gap
        first, last, parts = unions.pop() if is_near else (start, end, [])
        parts.append(index)
        unions.append((first, max(last, end), parts))
    return unions
