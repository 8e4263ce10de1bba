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
_AV1_SEQUENCE_HEADER, _AV1_TEMPORAL_DELIMITER = 1, 2
_MPEG4_PICTURE_CODES = (b"\0\0\1\xb3", b"\0\0\1\xb6")  # A group of pictures, and a picture.


@functools.lru_cache(256)
def finder(codec: Codec) -> Finder:
    """Returns a function that gives the setup in a packet of this codec, or no bytes."""
    finders: dict[str, Finder] = {
        "h264": functools.partial(_h264_sets, prefix=codec.nal_length_size),
        "hevc": functools.partial(_hevc_sets, prefix=codec.nal_length_size),
        "av1": _av1_sequence_header,
        "mpeg4": _mpeg4_headers,
    }
    return finders.get(codec.name, lambda packet: b"")


def outlast_keyframes(codec: Codec) -> bool:
    """Whether a keyframe of this codec may rely on the setup in an earlier packet."""
    return codec.name in ("h264", "hevc")


def _h264_sets(packet: memoryview, prefix: int) -> bytes:
    found = b""
    for header, unit in avc.units(packet, prefix):
        kind = header & 0x1F
        if 1 <= kind <= 5:  # The picture has begun.
            break
        if kind in (7, 8):  # A sequence or picture parameter set.
            found += unit
    return found


def _hevc_sets(packet: memoryview, prefix: int) -> bytes:
    found = b""
    for header, unit in avc.units(packet, prefix):
        kind = header >> 1 & 0x3F
        if kind < 32:  # The picture has begun.
            break
        if kind in (32, 33, 34):  # A video, sequence or picture parameter set.
            found += unit
    return found


def _av1_sequence_header(packet: memoryview) -> bytes:
    """It is a packet's first unit, or follows a delimiter of two bytes."""
    if len(packet) > 2 and packet[0] >> 3 == _AV1_TEMPORAL_DELIMITER:
        packet = packet[2:]
    if len(packet) < 2 or packet[0] >> 3 != _AV1_SEQUENCE_HEADER:
        return b""
    return bytes(packet[: 2 + packet[1]])


def _mpeg4_headers(packet: memoryview) -> bytes:
    head = bytes(packet[:256])
    starts = [head.index(code) for code in _MPEG4_PICTURE_CODES if code in head]
    return head[: min(starts, default=0)]
