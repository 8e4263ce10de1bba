"""Parses the headers of an H.264 packet's NAL units.

`prefix` is `Codec.nal_length_size`: the bytes of the length before each unit, or 0 for start codes.
"""

import itertools
import re
from collections.abc import Iterator

from ingest.video.track import Codec

_START_CODE = re.compile(b"\0\0\1")
_SLICE, _IDR_SLICE, _SEI, _SEQUENCE_SET, _DELIMITER, _FILLER = 1, 5, 6, 7, 9, 12
_HIGH_PROFILES = (100, 110, 122, 244, 44)  # Only these state a chroma format.


def is_disposable(packet: memoryview, prefix: int) -> bool:
    """Returns whether it is plainly a frame that no other refers to (nal_ref_idc is 0).

    A zeroed packet also has no such bit set, so anything malformed counts as a reference frame.
    """
    headers, size = set(), 0
    for header, unit in units(packet, prefix):
        if header not in (_SLICE, _SEI, _DELIMITER, _FILLER):
            return False
        headers.add(header)
        size += int.from_bytes(unit[:prefix], "big") + prefix
    return _SLICE in headers and (not prefix or size == len(packet))


def is_idr(packet: memoryview, prefix: int) -> bool:
    """Returns whether it is a keyframe that closes the GOP before it."""
    return any(header & 0x1F == _IDR_SLICE for header, _ in units(packet, prefix))


def is_monochrome(codec: Codec) -> bool:
    """Returns whether it is H.264 without chroma, which FFmpeg decodes to a colour format."""
    if codec.name != "h264":
        return False
    # In an avcC record, the first sequence parameter set follows 6 bytes, with a length of 2.
    prefix, skipped = (2, 6) if codec.nal_length_size else (0, 0)
    for header, unit in units(memoryview(codec.extradata)[skipped:], prefix):
        if header & 0x1F == _SEQUENCE_SET and len(fields := unit[(prefix or 3) + 1 :]) > 4:
            # After profile, constraints and level come the set's ID and chroma_format_idc, as
            # Exp-Golomb codes. The code of 0 is a single 1.
            bits = f"{int.from_bytes(fields[3:5], 'big'):016b}"
            return fields[0] in _HIGH_PROFILES and bits[2 * bits.find("1") + 1 :].startswith("1")
    return False


def units(packet: memoryview, prefix: int) -> Iterator[tuple[int, memoryview]]:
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
