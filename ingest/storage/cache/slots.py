"""A file of equal slots, each of which is read back exactly as it was written, or not at all.

The file starts with a digest for each slot, and the slots follow. A digest covers the slot's bytes,
its number, and the version of what they were made from. So a write that was cut short, a damaged
file and a changed source all read as an empty slot. Nothing has to be locked or flushed for that.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

# Anything that has contiguous bytes, such as `bytes` or an array. Python 3.12 calls it a Buffer.
Buffer = Any
_DIGEST_BYTES = 16
_EMPTY = bytes(_DIGEST_BYTES)
_PAGE_BYTES = 4096
_CAN_ADVISE = hasattr(os, "posix_fadvise")  # macOS lacks it.


@dataclass(frozen=True, eq=False)
class SlotFile:
    """A cache entry of `slots` slots of `slot_bytes` each. Slots of another `version` are empty."""

    path: Path
    version: str
    slots: int
    slot_bytes: int

    @property
    def size(self) -> int:
        return self.offset(self.slots)

    def written(self, slots: Iterable[int], *, reads_ahead: bool = False) -> list[int]:
        """Returns those of `slots` that have a digest. Only a read shows if they are valid.

        With `reads_ahead` the kernel prefetches them, since a disk is faster at many reads than at
        one.
        """
        try:
            descriptor, digests = self._open(is_random=True)
        except OSError:
            return []
        try:
            found = [slot for slot in slots if _entry(digests, slot) != _EMPTY]
            for slot in found if reads_ahead and _CAN_ADVISE else ():
                os.posix_fadvise(
                    descriptor, self.offset(slot), self.slot_bytes, os.POSIX_FADV_WILLNEED
                )
            return found
        except OSError:
            return []
        finally:
            os.close(descriptor)

    def read_into(self, wanted: Iterable[tuple[int, Buffer]]) -> set[int]:
        """Fills each buffer from the slot with its number, and returns the numbers it could fill.

        The buffers of the other slots are either untouched, or set to zeros.
        """
        found: set[int] = set()
        try:
            descriptor, digests = self._open()
        except OSError:
            return found
        try:
            for slot, buffer in wanted:
                if (digest := _entry(digests, slot)) == _EMPTY:
                    continue
                try:
                    os.preadv(descriptor, [buffer], self.offset(slot))
                    is_valid = self.digest(slot, buffer) == digest
                except OSError:
                    is_valid = False
                if is_valid:
                    found.add(slot)
                else:
                    view = memoryview(buffer).cast("B")
                    view[:] = bytes(len(view))
        finally:
            os.close(descriptor)
        return found

    def write(self, contents: Iterable[tuple[int, Buffer]]) -> None:
        """Fills slots of a file that exists. If the disk refuses, they stay empty."""
        with SlotWriter() as writer:
            for slot, buffer in contents:
                writer.write(self, slot, buffer)

    def digest(self, slot: int, content: Buffer) -> bytes:
        return xxhash.xxh3_128_digest(
            content, xxhash.xxh3_64_intdigest(b"%b%d" % (self._name, slot))
        )

    def offset(self, slot: int) -> int:
        """Returns where a slot starts."""
        first, step = self._layout
        return first + slot * step

    def _open(self, is_random: bool = False) -> tuple[int, bytes]:
        """Opens the file for reading. Returns its descriptor and its digests."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            if is_random and _CAN_ADVISE:  # Or the kernel would read on into unwanted slots.
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            return descriptor, os.pread(descriptor, self.slots * _DIGEST_BYTES, 0)
        except OSError:
            os.close(descriptor)
            raise

    @cached_property
    def _name(self) -> bytes:
        return os.fsencode(f"{self.path.parent.name}/{self.path.name}|{self.version}|")

    @cached_property
    def _layout(self) -> tuple[int, int]:
        """Where the first slot starts, and how far apart the slots are.

        Large slots are aligned to pages, or writing one would first read its neighbours' pages.
        """
        unit = _PAGE_BYTES if self.slot_bytes >= 16 * _PAGE_BYTES else 1
        return _round_up(self.slots * _DIGEST_BYTES, unit), _round_up(self.slot_bytes, unit)


class SlotWriter:
    """Fills slots that become readable only when its `with` block ends without an exception.

    Their bytes go to the disk at once, and only their digests are held back.
    """

    def __init__(self) -> None:
        self._descriptors: dict[SlotFile, int] = {}
        self._digests: list[tuple[int, bytes, int]] = []  # Each with its descriptor and offset.
        self.was_refused = False  # Whether the disk failed a write. Later ones are not tried.

    def write(self, file: SlotFile, slot: int, content: Buffer) -> None:
        """Writes a slot of a file that exists."""
        if self.was_refused:
            return
        try:
            if (descriptor := self._descriptors.get(file)) is None:
                descriptor = self._descriptors[file] = os.open(file.path, os.O_WRONLY)
            os.pwrite(descriptor, content, file.offset(slot))
        except FileNotFoundError:  # The cache was cleared.
            return
        except OSError:
            self.was_refused = True
            return
        self._digests.append((descriptor, file.digest(slot, content), slot * _DIGEST_BYTES))

    def __enter__(self) -> "SlotWriter":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            for descriptor, digest, offset in () if error_type else self._digests:
                os.pwrite(descriptor, digest, offset)
        except OSError:
            self.was_refused = True
        finally:
            for descriptor in self._descriptors.values():
                with suppress(OSError):
                    os.close(descriptor)


def _entry(digests: bytes, slot: int) -> bytes:
    return digests[slot * _DIGEST_BYTES : (slot + 1) * _DIGEST_BYTES]


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
