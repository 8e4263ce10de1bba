"""Reads the compressed packets from which the wanted frames are decoded."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ingest.arrays import Ints
from ingest.video import avc, parameter_sets
from ingest.video.track import Codec
from ingest.video.video import Video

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
        return _is_open(self.codec, self.packets[0][0])


@dataclass(frozen=True)
class InBandSetup:
    """The parameter sets in one keyframe of a joined file. They hold for the packets after it."""

    packet: int
    units: bytes  # Empty if it has none.
    is_open_gop: bool

    @classmethod
    def read(cls, video: Video, frame: int) -> "InBandSetup":
        """Reads the parameter sets of the keyframe from which `frame` is decoded."""
        track = video.track
        packet = int(track.packet_entry[track.frame_packet[frame]])
        offset, size = int(track.packet_offset[packet]), int(track.packet_size[packet])
        data = memoryview(video.file.read(offset, size))
        return cls(packet, parameter_sets.finder(track.codec)(data), _is_open(track.codec, data))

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
        setup_in = parameter_sets.finder(track.codec)
        for clip in clips:
            data, pts, is_key = clip.packets[0]
            if not setup_in(data):
                clip.packets[0] = memoryview(setup.units + data), pts, is_key
    return clips


def _is_open(codec: Codec, keyframe: memoryview) -> bool:
    return codec.name == "h264" and not avc.is_idr(keyframe, codec.nal_length_size)


def _clips(video: Video, entries: Ints, packets: Ints) -> list[Clip]:
    """Reads from each of `entries` to its packet, and merges the ranges that overlap."""
    track = video.track
    spans: list[tuple[int, int, dict[int, list[int]]]] = []
    columns = (entries, packets, track.packet_pts[packets])
    for entry, packet, pts, index in sorted(
        zip(*(c.tolist() for c in columns), range(len(packets)), strict=True)
    ):
        if not spans or entry > spans[-1][1]:
            spans.append((entry, packet, {}))
        first, last, wanted = spans[-1]
        spans[-1] = first, max(last, packet), wanted
        wanted.setdefault(pts, []).append(index)

    packet_ranges = []
    for first, last, _ in spans:
        part = slice(first, last + 1)
        arrays = track.packet_offset, track.packet_size, track.packet_pts, track.packet_entry
        rows = list(zip(*(array[part].tolist() for array in arrays), strict=True))
        # Frames that show before the first keyframe need the GOP before, and nothing needs them.
        packet_ranges.append(
            [
                (offset, offset + size, pts, entry == number)
                for number, (offset, size, pts, entry) in enumerate(rows, first)
                if entry >= first
            ]
        )
    extents = [(min(p[0] for p in ranges), max(p[1] for p in ranges)) for ranges in packet_ranges]
    clips = []
    for (_, _, wanted), ranges, (at, data) in zip(
        spans, packet_ranges, _fetch(video, extents), strict=True
    ):
        cut = [(data[start - at : stop - at], pts, key) for start, stop, pts, key in ranges]
        clips.append(Clip(video.file.label, track.codec, track.timescale, cut, wanted))
    return clips


def _fetch(video: Video, extents: list[tuple[int, int]]) -> list[tuple[int, memoryview]]:
    """Returns, for each byte range, the offset and the content of a buffer that covers it."""
    gap = _GAP_BYTES if video.file.store.is_remote else 0
    requests: list[list[int]] = []  # Start, stop, and the number of ranges covered.
    for start, stop in extents:
        if requests and requests[-1][0] <= start <= requests[-1][1] + gap:
            requests[-1][1:] = max(requests[-1][1], stop), requests[-1][2] + 1
        else:
            requests.append([start, stop, 1])
    buffers = []
    for start, stop, count in requests:
        buffers += [(start, memoryview(video.file.read(start, stop - start)))] * count
    return buffers
