"""What the first byte of each unit of an H.264 packet says about its frame."""

from collections.abc import Iterator


def length_bytes(header: bytes) -> int:
    """The size of the length before each unit, from an MP4's header; 0 if it is not H.264."""
    _, found, setup = header.partition(b"avcC\x01")
    return (setup[3] & 3) + 1 if found and len(setup) > 3 else 0


def is_disposable(packet: memoryview, prefix: int) -> bool:
    """Whether no other frame refers to it (nal_ref_idc is 0)."""
    return not any(unit & 0x60 for unit in _units(packet, prefix))


def is_idr(packet: memoryview, prefix: int) -> bool:
    """Whether it is a keyframe that closes the GOP before it."""
    return any(unit & 0x1F == 5 for unit in _units(packet, prefix))


def _units(packet: memoryview, prefix: int) -> Iterator[int]:
    at = 0
    while at + prefix < len(packet):
        yield packet[at + prefix]
        at += prefix + int.from_bytes(packet[at : at + prefix], "big")
