"""Reads the headers of an H.264 stream that has no container, to index it without decoding it."""

import re
from typing import NamedTuple

from ingest.video.bitstream import nal_units

_SLICE, _IDR_SLICE, _SEQUENCE_SET, _PICTURE_SET = 1, 5, 7, 8
_B_SLICE = 1
_WITH_CHROMA_FORMAT = (100, 110, 122, 244, 44, 83, 86, 118, 128, 138, 139, 134, 135)  # Profiles.
_ESCAPE = re.compile(b"\0\0\3")
COUNTER_BITS = 16  # The most that a frame's number has.


class Header(NamedTuple):
    """What a packet's first slice says about its frame."""

    is_key: bool  # It is an IDR frame.
    is_reference: bool
    is_bidirectional: bool
    counter: int  # `COUNTER_BITS` bits, which start with frame_num. Its width is in the `Setup`.


class Setup(NamedTuple):
    """What a sequence parameter set says about the frames after it."""

    height: int
    width: int
    counter_bits: int  # The width of frame_num, or 0 if that need not rise by one at a time.


class _Bits:
    """The bits of a NAL unit's body. Reading past them raises `ValueError`."""

    def __init__(self, body: memoryview) -> None:
        data = _ESCAPE.sub(b"\0\0", body)
        self._bits, self._at = f"{int.from_bytes(data, 'big'):0{8 * len(data)}b}", 0

    def take(self, count: int) -> int:
        self._at += count
        return int(self._bits[self._at - count : self._at].ljust(count, "0"), 2)

    def code(self) -> int:
        """Reads an unsigned Exp-Golomb code."""
        zeros = self._bits.index("1", self._at) - self._at
        return self.take(2 * zeros + 1) - 1


class HeaderReader:
    """Reads packets in Annex B's form, in decoding order."""

    def __init__(self) -> None:
        self._sets: dict[int, bytes] = {}

    @property
    def parameter_sets(self) -> bytes:
        """The latest of both kinds, or no bytes. A stream may state them only once."""
        is_complete = len(self._sets) == 2
        return self._sets[_SEQUENCE_SET] + self._sets[_PICTURE_SET] if is_complete else b""

    def read(self, packet: bytes) -> Header | None:
        """Returns None for a packet without a frame. Raises `ValueError` for a malformed one."""
        sets, found, units = dict[int, bytes](), None, 0
        for header, unit in nal_units(memoryview(packet), 0):
            kind, units = header & 0x1F, units + 1
            if kind in (_SEQUENCE_SET, _PICTURE_SET):
                sets[kind] = sets.get(kind, b"") + unit
            elif kind in (_SLICE, _IDR_SLICE):
                bits = _Bits(unit[4:20])
                _, slice_type, _ = bits.code(), bits.code(), bits.code()
                kinds = kind == _IDR_SLICE, bool(header & 0x60), slice_type % 5 == _B_SLICE
                found = Header(*kinds, bits.take(COUNTER_BITS))
                break
        if packet and not (units and packet.startswith(b"\0\0")):
            raise ValueError("H.264 without Annex B's start codes")
        self._sets |= sets
        return found


def parse_setup(parameter_sets: bytes) -> Setup:
    """Parses the first sequence parameter set. Raises `ValueError` if it is malformed."""
    bits = _Bits(next(nal_units(memoryview(parameter_sets), 0))[1][4:])
    profile, _, _, chroma = bits.take(8), bits.take(16), bits.code(), 1
    has_planes = False
    if profile in _WITH_CHROMA_FORMAT:
        chroma = bits.code()
        has_planes = chroma == 3 and bool(bits.take(1))
        bits.code(), bits.code(), bits.take(1)  # The bit depths, and whether it is lossless.
        for number in range((12 if chroma == 3 else 8) * bits.take(1)):
            _skip_scaling_list(bits, (16 if number < 6 else 64) * bits.take(1))
    counter_bits, order_type = bits.code() + 4, bits.code()
    if order_type == 0:
        bits.code()
    elif order_type == 1:
        bits.take(1), bits.code(), bits.code()
        for _ in range(bits.code()):
            bits.code()
    _, allows_gaps = bits.code(), bits.take(1)
    columns, rows, is_progressive = bits.code() + 1, bits.code() + 1, bits.take(1)
    bits.take(2 - is_progressive)
    left, right, top, bottom = [bits.code() for _ in range(4)] if bits.take(1) else [0] * 4
    height = (16 * rows - (2 if chroma == 1 else 1) * (top + bottom)) * (2 - is_progressive)
    width = 16 * columns - (2 if chroma in (1, 2) else 1) * (left + right)
    if counter_bits > COUNTER_BITS or min(height, width) <= 0:
        raise ValueError("a malformed sequence parameter set")
    is_counted = is_progressive and not (allows_gaps or has_planes)
    return Setup(height, width, counter_bits if is_counted else 0)


def _skip_scaling_list(bits: _Bits, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = bits.code()
        scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
        if not scale:
            return
