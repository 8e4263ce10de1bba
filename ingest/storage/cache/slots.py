"""A file of equal slots, each of which is read back exactly as it was written, or not at all.

The file starts with a digest for each slot, and the slots follow. A digest covers the slot's bytes,
its number, and the version of what they were made from. So a write that was cut short, a damaged
file and a changed source all read as an empty slot. Nothing has to be locked or flushed for that.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

# Anything that has contiguous bytes, such as `bytes` or an array. Python 3.12 calls it a Buffer.
Buffer = Any
_DIGEST_BYTES = 16
_EMPTY = bytes(_DIGEST_BYTES)
_PAGE_BYTES = 4096


@dataclass(frozen=True)
class SlotFile:
    """A cache entry of `slots` slots of `slot_bytes` each. Slots of another `version` are empty."""

    path: Path
    version: str
    slots: int
    slot_bytes: int

    @property
    def size(self) -> int:
        return self._offset(self.slots)

    def read_ahead(self, slots: Iterable[int]) -> None:
        """Asks the kernel to prefetch slots, since a disk is faster at many reads than at one."""
        if not hasattr(os, "posix_fadvise"):  # macOS lacks it.
            return
        with suppress(OSError), open(self.path, "rb", buffering=0) as file:
            descriptor = file.fileno()
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            digests = file.read(self.slots * _DIGEST_BYTES)
            for slot in slots:
                if digests[slot * _DIGEST_BYTES : (slot + 1) * _DIGEST_BYTES] != _EMPTY:
                    start = self._offset(slot)
                    os.posix_fadvise(descriptor, start, self.slot_bytes, os.POSIX_FADV_WILLNEED)

    def read_into(self, wanted: Iterable[tuple[int, Buffer]]) -> set[int]:
        """Fills each buffer from the slot with its number, and returns the numbers it could fill.

        The buffers of the other slots are either untouched, or set to zeros.
        """
        found: set[int] = set()
        with suppress(OSError), open(self.path, "rb", buffering=0) as file:
            digests = file.read(self.slots * _DIGEST_BYTES)
            for slot, buffer in wanted:
                digest = digests[slot * _DIGEST_BYTES : (slot + 1) * _DIGEST_BYTES]
                if digest == _EMPTY:
                    continue
                view = memoryview(buffer).cast("B")
                with suppress(OSError):
                    os.preadv(file.fileno(), [view], self._offset(slot))
                if self._digest(slot, view) == digest:
                    found.add(slot)
                else:
                    view[:] = bytes(len(view))
        return found

    def write(self, contents: Iterable[tuple[int, Buffer]]) -> None:
        """Fills slots of a file that exists. If the disk refuses, they stay empty."""
        with suppress(OSError), open(self.path, "r+b", buffering=0) as file:
            for slot, buffer in contents:
                os.pwrite(file.fileno(), buffer, self._offset(slot))
                os.pwrite(file.fileno(), self._digest(slot, buffer), slot * _DIGEST_BYTES)

    def _digest(self, slot: int, content: Buffer) -> bytes:
        name = f"{self.path.parent.name}/{self.path.name}|{self.version}|{slot}"
        return xxhash.xxh3_128_digest(content, xxhash.xxh3_64_intdigest(os.fsencode(name)))

    def _offset(self, slot: int) -> int:
        """Returns where a slot starts.

        Large slots are aligned to pages, or writing one would first read its neighbours' pages.
        """
        unit = _PAGE_BYTES if self.slot_bytes >= 16 * _PAGE_BYTES else 1
        return _round_up(self.slots * _DIGEST_BYTES, unit) + slot * _round_up(self.slot_bytes, unit)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
