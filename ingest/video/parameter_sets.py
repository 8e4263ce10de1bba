"""Finds the codec setup that a packet carries in itself, which replaces the file header's.

A file that was joined from unlike encodings has one header, so each part brings its own setup:
H.264's and HEVC's parameter sets, AV1's sequence header, or MPEG-4's object layer. A decoder
keeps the last one that it saw, even through a reset.
"""

import functools
from collections.abc import Callable

from ingest.video import avc
from ingest.video.track import Codec

Finder = Callable[[memoryview], bytes]
# The NAL unit types of slices, and those of video, sequence and picture parameter sets.
_NAL_TYPES = {"h264": (range(1, 6), (7, 8)), "hevc": (range(32), (32, 33, 34))}
_AV1_SEQUENCE_HEADER, _AV1_TEMPORAL_DELIMITER = 1, 2
_MPEG4_PICTURE_CODES = (b"\0\0\1\xb3", b"\0\0\1\xb6")  # A group of pictures, and a picture.


@functools.lru_cache(256)
def finder(codec: Codec) -> Finder:
    """Returns a function that gives the setup in a packet of this codec, or no bytes."""
    if codec.name in _NAL_TYPES:
        return functools.partial(_nal_parameter_sets, codec=codec)
    finders: dict[str, Finder] = {"av1": _av1_sequence_header, "mpeg4": _mpeg4_headers}
    return finders.get(codec.name, lambda packet: b"")


def outlast_keyframes(codec: Codec) -> bool:
    """Returns whether a keyframe of this codec may rely on the setup in an earlier packet."""
    return codec.name in _NAL_TYPES


def _nal_parameter_sets(packet: memoryview, codec: Codec) -> bytes:
    """Returns the parameter sets that come before the picture in an H.264 or HEVC packet."""
    found, (slices, parameter_sets) = b"", _NAL_TYPES[codec.name]
    for header, unit in avc.units(packet, codec.nal_length_size):
        kind = header & 0x1F if codec.name == "h264" else header >> 1 & 0x3F
        if kind in slices:
            break
        if kind in parameter_sets:
            found += unit
    return found


def _av1_sequence_header(packet: memoryview) -> bytes:
    """Returns the sequence header, which is a packet's first unit or follows a delimiter."""
    if len(packet) > 2 and packet[0] >> 3 == _AV1_TEMPORAL_DELIMITER:
        packet = packet[2:]
    if len(packet) < 2 or packet[0] >> 3 != _AV1_SEQUENCE_HEADER:
        return b""
    return bytes(packet[: 2 + packet[1]])


def _mpeg4_headers(packet: memoryview) -> bytes:
    """Returns what comes before the picture in an MPEG-4 packet."""
    head = bytes(packet[:256])
    starts = [head.index(code) for code in _MPEG4_PICTURE_CODES if code in head]
    return head[: min(starts, default=0)]
