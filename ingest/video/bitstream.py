"""Parses what a packet says about its frame and about the codec's setup, without decoding it.

`prefix` is `Codec.nal_length_size`: the bytes of the length before each unit, or 0 for start codes.
"""

import itertools
import re
from collections.abc import Iterator

from ingest.video.track import Codec

_START_CODE = re.compile(b"\0\0\1")
_SLICE, _IDR_SLICE, _SEI, _SEQUENCE_SET, _DELIMITER, _FILLER = 1, 5, 6, 7, 9, 12
_HIGH_PROFILES = (100, 110, 122, 244, 44)  # Only these state a chroma format.
# The NAL unit types of slices, and those of video, sequence and picture parameter sets.
_NAL_TYPES = {"h264": (range(1, 6), (7, 8)), "hevc": (range(32), (32, 33, 34))}
_AV1_SEQUENCE_HEADER, _AV1_TEMPORAL_DELIMITER = 1, 2
_MPEG4_PICTURE_CODES = (b"\0\0\1\xb3", b"\0\0\1\xb6")  # A group of pictures, and a picture.


def is_disposable(packet: memoryview, prefix: int) -> bool:
    """Returns whether it is plainly a frame that no other refers to (nal_ref_idc is 0).

    A zeroed packet also has no such bit set, so anything malformed counts as a reference frame.
    """
    headers, size = set(), 0
    for header, unit in nal_units(packet, prefix):
        if header not in (_SLICE, _SEI, _DELIMITER, _FILLER):
            return False
        headers.add(header)
        size += int.from_bytes(unit[:prefix], "big") + prefix
    return _SLICE in headers and (not prefix or size == len(packet))


def is_open_gop(keyframe: memoryview, codec: Codec) -> bool:
    """Returns whether it is H.264 and no IDR frame, so that it leaves the GOP before it open."""
    headers = (header for header, _ in nal_units(keyframe, codec.nal_length_size))
    return codec.name == "h264" and all(header & 0x1F != _IDR_SLICE for header in headers)


def is_monochrome(codec: Codec) -> bool:
    """Returns whether it is H.264 without chroma, which FFmpeg decodes to a colour format."""
    if codec.name != "h264":
        return False
    # In an avcC record, the first sequence parameter set follows 6 bytes, with a length of 2.
    prefix, skipped = (2, 6) if codec.nal_length_size else (0, 0)
    for header, unit in nal_units(memoryview(codec.extradata)[skipped:], prefix):
        if header & 0x1F == _SEQUENCE_SET and len(fields := unit[(prefix or 3) + 1 :]) > 4:
            # After profile, constraints and level come the set's ID and chroma_format_idc, as
            # Exp-Golomb codes. The code of 0 is a single 1.
            bits = f"{int.from_bytes(fields[3:5], 'big'):016b}"
            return fields[0] in _HIGH_PROFILES and bits[2 * bits.find("1") + 1 :].startswith("1")
    return False


def nal_units(packet: memoryview, prefix: int) -> Iterator[tuple[int, memoryview]]:
    """Yields each H.264 or HEVC unit's first byte, and the unit with its length or start code."""
    if not prefix:
        starts = (match.start() for match in _START_CODE.finditer(packet))
        for start, stop in itertools.pairwise(itertools.chain(starts, [len(packet)])):
            if stop > start + 3:
                yield packet[start + 3], packet[start:stop]
        return
    at = 0
    while at + prefix < len(packet):
        size = prefix + int.from_bytes(packet[at : at + prefix], "big")
        if size > prefix:
            yield packet[at + prefix], packet[at : at + size]
        at += size


def find_setup(packet: memoryview, codec: Codec) -> bytes:
    """Returns the codec setup that a packet carries, or no bytes.

    A file that was joined from unlike encodings has one header, so each part brings its own setup:
    H.264's and HEVC's parameter sets, AV1's sequence header, or MPEG-4's object layer. A decoder
    keeps the last one that it saw, even through a reset.
    """
    if codec.name in _NAL_TYPES:
        return _nal_parameter_sets(packet, codec)
    if codec.name == "av1":
        return _av1_sequence_header(packet)
    return _mpeg4_headers(packet) if codec.name == "mpeg4" else b""


def setup_outlasts_keyframes(codec: Codec) -> bool:
    """Returns whether a keyframe of this codec may rely on the setup in an earlier packet."""
    return codec.name in _NAL_TYPES


def _nal_parameter_sets(packet: memoryview, codec: Codec) -> bytes:
    """Returns the parameter sets that come before the picture in an H.264 or HEVC packet."""
    found, (slices, parameter_sets) = b"", _NAL_TYPES[codec.name]
    for header, unit in nal_units(packet, codec.nal_length_size):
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
