"""Serves a parser's many small reads from a few large ones."""

import io

from ingest.storage.files import File

_FIRST_BYTES, _MAX_BYTES = 32 << 10, 4 << 20


class ReadAhead(io.RawIOBase):
    """A buffered, seekable file object over a `File`, for pyarrow and PyAV. Not thread-safe.

    The buffer doubles with each refill, so a parser that wants only a header reads little, and one
    that walks the whole file sends few requests. Reads go through `File`, which tells a failing
    store from a damaged file, as the parsers cannot.
    """

    def __init__(self, file: File, start: int = 0, data: bytes = b"", exact: bool = False) -> None:
        """Starts with `data`, from byte `start`, in the buffer. With `exact`, it never refills."""
        self.file, self._position, self._exact = file, 0, exact
        self._start, self._buffer, self._refill_bytes = start, data, _FIRST_BYTES // 2

    def read_at(self, offset: int, count: int) -> bytes:
        """Reads up to `count` bytes from `offset`; fewer only at the end of the file."""
        stop = min(offset + count, self.file.size)
        if stop <= offset:
            return b""
        end = self._start + len(self._buffer)
        if offset < self._start or stop > end:
            if self._exact:
                return self.file.read(offset, count)
            self._refill_bytes = min(2 * self._refill_bytes, _MAX_BYTES)
            if self._start <= offset <= end:  # The parser may look back at what it has just read.
                kept = self._buffer[min(offset - end, -_MAX_BYTES) :]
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
