"""Checks that a container's elements follow each other to the end of the file.

FFmpeg's demuxers skip damaged elements without an error. The packets that they lose would shift the
later episodes, or be missed by frames that refer to them. Each check raises `ValueError`.
"""

import struct
from collections.abc import Callable, Iterator

from ingest.storage.read_ahead import ReadAhead

_SEGMENT, _CLUSTER, _BLOCK_GROUP = 0x18538067, 0x1F43B675, 0xA0
# The IDs of all else that Matroska allows in a file, a segment, a cluster and a block group.
_LEAVES = {0x1A45DFA3, 0xEC, 0xBF}
_LEAVES |= {0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1254C367, 0x1043A770, 0x1941A469}
_LEAVES |= {0xE7, 0xA3, 0xA7, 0xAB, 0x5854}
_LEAVES |= {0xA1, 0x75A1, 0x9B, 0xFA, 0xFB, 0xA4, 0x75A2}


def boxes(read: Callable[[int, int], bytes], end: int) -> Iterator[tuple[str, int, int]]:
    """Yields each MP4 box's name, and the start and end of its content."""
    at = 0
    while at + 8 <= end:
        size, name = struct.unpack(">I4s", read(at, 8))
        start = at + 8
        if size == 1:
            (size,), start = struct.unpack(">Q", read(start, 8)), start + 8
        size = size or end - at
        if size < 8 or at + size > end:
            raise ValueError(f"a box at byte {at:,} claims {size:,} bytes of {end:,}")
        yield name.decode("latin-1"), start, at + size
        at += size


def check_fragments(stream: ReadAhead) -> None:
    """Checks the top-level boxes of a fragmented MP4."""
    for name, start, _ in boxes(stream.read_at, stream.file.size):
        # A fragment's index begins with an `mfhd`, which shows even if the index's name is damaged.
        is_index = stream.read_at(start + 4, 4) == b"mfhd"
        if not (name.isascii() and name.isprintable()) or is_index != (name == "moof"):
            raise ValueError(f"it has no valid box before byte {start:,}")


def check_matroska(stream: ReadAhead) -> None:
    """Checks the EBML elements of a Matroska or WebM file, down to its blocks."""
    at, end = 0, stream.file.size
    while at < end:
        head = stream.read_at(at, 16).ljust(16, b"\0")
        id_bytes = 9 - head[0].bit_length()  # Leading zeros give a number's length.
        size_bytes = 9 - head[id_bytes].bit_length()
        element, unknown = int.from_bytes(head[:id_bytes], "big"), (1 << 7 * size_bytes) - 1
        size = int.from_bytes(head[id_bytes : id_bytes + size_bytes], "big") & unknown
        is_parent, start = element in (_SEGMENT, _CLUSTER, _BLOCK_GROUP), at + id_bytes + size_bytes
        if size_bytes > 8 or not (is_parent or element in _LEAVES):
            raise ValueError(f"it has no valid element at byte {at:,}")
        # A recorder that cannot seek leaves the sizes of parents unknown.
        if start + size > end and not (is_parent and size == unknown):
            raise ValueError(f"an element at byte {at:,} claims {size:,} bytes of {end:,}")
        if element == _SEGMENT and size not in (0, unknown):
            end = start + size  # Padding may follow.
        at = start if is_parent else start + size


def check_avi(stream: ReadAhead) -> None:
    """Checks the RIFF chunks of an AVI file, down to its packets."""
    at, end, riff_end = 0, stream.file.size, 0
    while at + 8 <= end:
        name, size = struct.unpack("<4sI", stream.read_at(at, 8))
        if name == b"RIFF":
            riff_end = at + 8 + size
        elif at == riff_end:  # Padding may follow.
            return
        is_parent = name in (b"RIFF", b"LIST")
        if not name.replace(b" ", b"").isalnum():
            raise ValueError(f"it has no valid chunk at byte {at:,}")
        if at + 8 + size > end and not (is_parent and size == 0xFFFFFFFF):
            raise ValueError(f"a chunk at byte {at:,} claims {size:,} bytes of {end:,}")
        at += 12 if is_parent else 8 + size + size % 2
