"""Walks an MCAP file's records, and reads messages' bytes by their place in it.

The `mcap` library parses the records. Its readers are not used: they unpack a chunk of any size,
and do not tell where a message lies.
"""

import io
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import lz4.frame
import zstandard
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.records import Channel, Chunk, DataEnd, Metadata, Schema
from mcap.writer import MCAP0_MAGIC

from ingest.arrays import Ints
from ingest.config import limits
from ingest.datasets.recordings.source import require_unpacked_size
from ingest.errors import DataError
from ingest.storage.cache.tables import MemoryCache
from ingest.storage.files import File
from ingest.storage.read_ahead import ReadAhead
from ingest.video.clips import read_ranges

_HEAD = struct.Struct("<BQ")  # A record's opcode and length.
_MESSAGE = struct.Struct("<HIqQ")  # Its channel, sequence number, log time and time of publishing.
_CHUNK_FIELDS_BYTES = 40  # Before the records of a chunk that names no compression.
_COMPRESSIONS = ("", "zstd", "lz4")
_PARSED = {Opcode.SCHEMA: Schema, Opcode.CHANNEL: Channel, Opcode.METADATA: Metadata}
_MALFORMED = McapError, struct.error, UnicodeDecodeError, OverflowError
_BLOCK_BYTES = 4 << 20
_GAP_BYTES = 32 << 10  # To read so much more costs less than a second read.
NO_CHUNK = -1
# The cameras of one row, and neighbouring rows, are read in turn and mostly lie in one chunk.
_unpacked = MemoryCache(16 << 20)


class PackedChunk(NamedTuple):
    """Where a compressed chunk's data lies in its file."""

    offset: int
    size: int
    unpacked_size: int
    compression: int  # An index into `_COMPRESSIONS`.


class Message(NamedTuple):
    channel: Channel
    schema: Schema | None
    log_time: int
    data: bytes
    chunk: int  # An index into `Walk.chunks`, or `NO_CHUNK` if its bytes lie in the file as is.
    offset: int  # Of `data`, in the unpacked chunk or else in the file.


class Walk:
    """One pass over a file's data section. It needs no index and no summary.

    Attributes:
        is_finished: Whether the file has its end, which a recorder writes when it stops.
        chunks: The compressed chunks so far.
        metadata: The metadata records so far, by name.
    """

    def __init__(self, file: File) -> None:
        self._file, self._stream, size = file, ReadAhead(file), len(MCAP0_MAGIC)
        if self._stream.read_at(0, size) != MCAP0_MAGIC:
            raise file.damaged("MCAP", "it does not start as one")
        self.is_finished = file.size > size and file.read(file.size - size, size) == MCAP0_MAGIC
        self.chunks: list[PackedChunk] = []
        self.metadata: dict[str, dict[str, str]] = {}
        self._schemas: dict[int, Schema] = {}
        self._channels: dict[int, Channel] = {}

    def messages(self) -> Iterator[Message]:
        """Yields the messages in the file's order. An unfinished file ends at its last whole one.

        Raises:
            DataError: The file is damaged.
        """
        at, checksum = len(MCAP0_MAGIC), zlib.crc32(MCAP0_MAGIC)
        while True:
            head = self._stream.read_at(at, _HEAD.size)
            opcode, length = _HEAD.unpack(head) if len(head) == _HEAD.size else (0, 0)
            start, stop = at + _HEAD.size, at + _HEAD.size + length
            if not opcode or stop > self._file.size:  # A power cut leaves zeros at the end.
                if self.is_finished or not self._is_tail(start, opcode):
                    raise self._file.damaged("MCAP", f"no whole record starts at byte {at:,}")
                return
            if opcode == Opcode.FOOTER:
                raise self._file.damaged("MCAP", "its data section has no end")
            if opcode not in (*_PARSED, Opcode.CHUNK, Opcode.MESSAGE, Opcode.DATA_END):
                for block in range(at, stop, _BLOCK_BYTES):  # An attachment may be of any size.
                    data = self._stream.read_at(block, min(_BLOCK_BYTES, stop - block))
                    checksum = zlib.crc32(data, checksum)
                at = stop
                continue
            require_unpacked_size(length, f"the record at byte {at:,} of {self._file.label}")
            body = self._stream.read_at(start, length)
            try:
                if opcode == Opcode.DATA_END:
                    stated = _parse(DataEnd, body).data_section_crc
                    return _require_checksum(self._file, "its data", stated, checksum)
                if opcode != Opcode.CHUNK:
                    yield from self._record(opcode, body, 0, length, NO_CHUNK, start)
                elif (opened := self._open_chunk(body, start)) is None:
                    return
                else:
                    yield from self._records_in(*opened)
            except _MALFORMED:
                reason = f"the record at byte {at:,} is malformed"
                raise self._file.damaged("MCAP", reason) from None
            at, checksum = stop, zlib.crc32(body, zlib.crc32(head, checksum))

    def _is_tail(self, start: int, opcode: int) -> bool:
        """Returns whether a broken record may be where a dying recorder stopped."""
        return bool(opcode) or not self._stream.read_at(start, _BLOCK_BYTES).strip(b"\0")

    def _open_chunk(self, body: bytes, start: int) -> tuple[bytes, int, int] | None:
        """Returns a chunk's records, its number and their offset. None for a half-written one."""
        chunk = _parse(Chunk, body)
        if chunk.compression not in _COMPRESSIONS:
            raise DataError(
                f"{self._file.label} has a chunk compressed with {chunk.compression!r}. Write it "
                "again with zstd, lz4 or no compression."
            )
        offset = start + _CHUNK_FIELDS_BYTES + len(chunk.compression)
        code = _COMPRESSIONS.index(chunk.compression)
        packed = PackedChunk(offset, len(chunk.data), chunk.uncompressed_size, code)
        what = f"the chunk at byte {offset:,}"
        require_unpacked_size(packed.unpacked_size, f"{what} of {self._file.label}")
        try:
            data = _unpack(self._file, packed, chunk.data) if code else chunk.data
            if chunk.uncompressed_crc:
                _require_checksum(self._file, what, chunk.uncompressed_crc, zlib.crc32(data))
        except DataError:
            if self.is_finished or not (
                body.endswith(b"\0") and self._is_tail(start + len(body), 0)
            ):
                raise
            return None
        if not code:
            return data, NO_CHUNK, offset
        self.chunks.append(packed)
        return data, len(self.chunks) - 1, 0

    def _records_in(self, data: bytes, chunk: int, offset: int) -> Iterator[Message]:
        at = 0
        while at < len(data):
            opcode, length = _HEAD.unpack_from(data, at)
            start, at = at + _HEAD.size, at + _HEAD.size + length
            if not opcode or at > len(data):
                raise McapError
            yield from self._record(opcode, data, start, at, chunk, offset)

    def _record(
        self, opcode: int, data: bytes, start: int, stop: int, chunk: int, offset: int
    ) -> Sequence[Message]:
        """Handles the record in `data[start:stop]`. Returns it if it is a message."""
        if opcode == Opcode.MESSAGE:
            number, _, log_time, _ = _MESSAGE.unpack_from(data, start)
            channel, start = self._channels.get(number), start + _MESSAGE.size
            if channel is None or start > stop or log_time < 0:
                raise McapError
            schema = self._schemas.get(channel.schema_id)
            return [Message(channel, schema, log_time, data[start:stop], chunk, offset + start)]
        if opcode in _PARSED:
            record = _parse(_PARSED[Opcode(opcode)], data[start:stop])
            if opcode == Opcode.METADATA:
                self.metadata.setdefault(record.name, {}).update(record.metadata)
            else:
                (self._schemas if opcode == Opcode.SCHEMA else self._channels)[record.id] = record
        return ()


def read_places(file: File, chunks: Ints, places: Sequence[Sequence[int]]) -> list[bytes]:
    """Reads the bytes at each (chunk, offset, size). The scan has verified their checksums."""
    plain = [(offset, offset + size) for chunk, offset, size in places if chunk == NO_CHUNK]
    found, data, held = iter(read_ranges(file, plain, _GAP_BYTES)), memoryview(b""), NO_CHUNK
    result = []
    for chunk, offset, size in places:
        if chunk not in (NO_CHUNK, held):
            data, held = _cached_chunk(file, PackedChunk(*map(int, chunks[chunk]))), chunk
        # It is a copy, so that a picture does not keep its whole chunk in memory.
        result.append(bytes(next(found) if chunk == NO_CHUNK else data[offset : offset + size]))
    return result


def _cached_chunk(file: File, chunk: PackedChunk) -> memoryview:
    def read() -> memoryview:
        return memoryview(_unpack(file, chunk, file.read(chunk.offset, chunk.size)))

    return _unpacked.get((file.store.run_id, file.version(), chunk.offset), read)


def _unpack(file: File, chunk: PackedChunk, packed: bytes) -> bytes:
    """Unpacks a chunk, but never more than its declared size, whatever its own header says."""
    what, size = f"the chunk at byte {chunk.offset:,}", chunk.unpacked_size
    try:
        if _COMPRESSIONS[chunk.compression] == "lz4":
            data: bytes = lz4.frame.LZ4FrameDecompressor().decompress(packed, size + 1)
        else:
            unpacker = zstandard.ZstdDecompressor()
            data = unpacker.stream_reader(packed, len(packed) + 1, True).read(size + 1)
    except (zstandard.ZstdError, RuntimeError) as error:
        raise file.damaged("MCAP", f"{what} does not unpack: {error}") from None
    if len(data) != size:
        amount = "more" if len(data) > size else "less"
        limit = f", and the limit is {limits.CHUNK_BYTES >> 20} MiB" * (len(data) > size)
        reason = f"{what} unpacks to {amount} than the {size:,} bytes that it declares{limit}"
        raise file.damaged("MCAP", reason)
    return data


def _parse(kind: Any, body: bytes) -> Any:
    return kind.read(ReadDataStream(io.BytesIO(body)))


def _require_checksum(file: File, what: str, stated: int, found: int) -> None:
    if stated not in (0, found):  # 0 means that the writer computed none.
        raise file.damaged("MCAP", f"{what} has a wrong checksum")
