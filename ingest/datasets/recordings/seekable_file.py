"""Lets a format's library read a stored file."""

import io
import os
from typing import Any

import cachetools

from ingest.storage.files import File

# Libraries read headers a few bytes at a time, and a request costs far more than its bytes.
_LOCAL_BLOCK_BYTES, _REMOTE_BLOCK_BYTES, _BLOCKS = 8 << 10, 128 << 10, 8


class SeekableFile(io.RawIOBase):
    """A read-only file object over a `File`. Like any, it serves one thread at a time."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self._block_bytes = _REMOTE_BLOCK_BYTES if file.store.is_remote else _LOCAL_BLOCK_BYTES
        self._blocks: Any = cachetools.LRUCache(_BLOCKS)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"the file is {self._file.size} bytes long")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        count = left if size is None or size < 0 else min(size, left)
        if count >= self._block_bytes:
            data = self._file.read(self._position, count)
        else:
            number, start = divmod(self._position, self._block_bytes)
            data = self._block(number)[start : start + count] if count else b""
            if len(data) < count:
                data += self._block(number + 1)[: count - len(data)]
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)

    def _block(self, number: int) -> bytes:
        if number not in self._blocks:
            self._blocks[number] = self._file.read(number * self._block_bytes, self._block_bytes)
        block: bytes = self._blocks[number]
        return block
