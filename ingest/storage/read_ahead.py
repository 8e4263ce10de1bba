"""Serves a parser's many small reads from a few large ones."""

import io

from ingest.storage.files import File

_FIRST_BYTES, _MOST_BYTES = 32 << 10, 4 << 20


class ReadAhead(io.RawIOBase):
    """A seekable stream over a `File`, for one thread.

    The buffer doubles with each refill. So a parser that wants only a header reads little, and one
    that walks the whole file sends few requests.
    """

    def __init__(self, file: File) -> None:
        self.file, self._position = file, 0
        self._start, self._buffer, self._refill_bytes = 0, b"", _FIRST_BYTES // 2

    def read_at(self, offset: int, count: int) -> bytes:
        """Reads up to `count` bytes from `offset`; fewer only at the end of the file."""
        stop = min(offset + count, self.file.size)
        if stop <= offset:
            return b""
        end = self._start + len(self._buffer)
        if offset < self._start or stop > end:
            self._refill_bytes = min(2 * self._refill_bytes, _MOST_BYTES)
            if self._start <= offset <= end:  # The parser may look back at what it has just read.
                kept = self._buffer[min(offset - end, -_MOST_BYTES) :]
            else:
                kept, end = b"", offset
            self._buffer = kept + self.file.read(end, max(stop - end, self._refill_bytes))
            self._start = end - len(kept)
        return self._buffer[offset - self._start : stop - self._start]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self.file.size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self.read_at(self._position, self.file.size if size < 0 else size)
        self._position += len(data)
        return data
