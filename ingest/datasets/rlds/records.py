"""Finds a TFRecord file's records, and the lists in a `tf.train.Example`.

A record is its length in 8 bytes, a checksum of those, the Example, and a checksum of that. The
Example is walked here, since protobuf's parser copies every value and tells the offset of none.
"""

import struct
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager

import google_crc32c

from ingest.datasets.unreadable import unreadable
from ingest.errors import DataError
from ingest.storage.files import File
from ingest.storage.read_ahead import ReadAhead

Span = tuple[int, int]  # A start and a stop, in bytes.
BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3  # The fields of a `tf.train.Feature`.
UNSET = 0, (0, 0)  # The kind and the place of a list that is absent.
_RECORD_BYTES = 2 << 30  # Protobuf can neither write nor parse a larger message.
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_VARINT, _LENGTH_DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # Protobuf's wire types.


class _Budget:
    """Bounds the bytes of the records that all threads hold. A larger one is held alone."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held, self._changed = limit, 0, threading.Condition()

    @contextmanager
    def hold(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._held or self._held + size <= self._limit)
            self._held += size
        try:
            yield
        finally:
            with self._changed:
                self._held -= size
                self._changed.notify_all()


_BUDGET = _Budget(512 << 20)


def read_records(file: File) -> Generator[tuple[int | None, bytes | DataError], None, None]:
    """Yields each record's offset, and its Example or its fault. Close the iterator after use.

    The offset is None for a last fault, after which no record can be found.
    """
    read, at, number = ReadAhead(file, exact=not file.store.is_remote).read_at, 0, 0
    while at < file.size or not number:
        header, place = read(at, _HEADER.size), f"record {number}, at byte {at:,},"
        size, checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        if len(header) == _HEADER.size and checksum != _masked_crc(header[:8]):
            yield None, unreadable(file, "TFRecord", f"the length of {place} has a wrong checksum")
            return
        start = at + _HEADER.size
        at, number = start + size + _CHECKSUM.size, number + 1
        if size > _RECORD_BYTES:
            problem = f"{place} has {size:,} bytes, over the limit of {_RECORD_BYTES:,}"
            yield start, DataError(f"In {file.label}, {problem}. Write it as shorter episodes.")
            continue
        if at > file.size:
            yield None, file.damaged("TFRecord", f"{place} goes past the file's end")
            return
        with _BUDGET.hold(size):
            record = read(start, size)
            if _CHECKSUM.pack(_masked_crc(record)) == read(start + size, _CHECKSUM.size):
                yield start, record
            else:
                yield start, file.damaged("TFRecord", f"{place} has a wrong checksum")
            del record


def example_lists(record: bytes) -> dict[str, tuple[int, Span]]:
    """Returns the kind and the place of each list, by key.

    Raises:
        ValueError: It is not an Example.
    """
    lists = {}
    for features in values_of(record, (0, len(record))):
        for entry in values_of(record, features):
            parts = dict(_fields(record, entry))
            key = record[slice(*parts.get(1, (0, 0)))].decode()
            lists[key] = [UNSET, *_fields(record, parts.get(2, (0, 0)))][-1]
    return lists


def values_of(data: bytes, message: Span) -> list[Span]:
    """Returns the places of a message's first field: a list's strings, or its packed numbers."""
    return [span for number, span in _fields(data, message) if number == 1]


def _fields(data: bytes, message: Span) -> Iterator[tuple[int, Span]]:
    """Yields the number of each field of a protobuf message, and the place of its value."""
    at, stop = message
    while at < stop:
        tag, start = _varint(data, at)
        if (wire_type := tag & 7) == _LENGTH_DELIMITED:
            size, start = _varint(data, start)
            at = start + size
        elif wire_type == _VARINT:
            at = _varint(data, start)[1]
        elif wire_type in _FIXED_BYTES:
            at = start + _FIXED_BYTES[wire_type]
        else:
            raise ValueError(f"byte {at:,} starts no field")
        if at > stop:
            raise ValueError(f"the field at byte {start:,} goes past its message's end")
        yield tag >> 3, (start, at)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Returns a variable-length integer, and the offset after it."""
    value = shift = 0
    for byte in data[at : at + 10]:
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return value, at
    raise ValueError(f"the integer before byte {at:,} has no end")


def _masked_crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
