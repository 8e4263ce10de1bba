"""Reads rows of a stored array: their own bytes if it is not compressed, or else their chunks."""

import io
import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.config import limits
from ingest.datasets.chunked.codecs import Buffer, Packing, Step
from ingest.datasets.recordings.source import require_unpacked_size
from ingest.errors import DataError
from ingest.storage.files import File, changed_in_use

_GAP_BYTES = 8 << 10  # Pieces that lie so near each other are read together,
_REQUEST_BYTES = 16 << 20  # up to so many bytes.
_LATE_ROW_BYTES = 64 << 10  # A larger row is read from a disk only when it is needed.
_MAX_TILES = 1 << 16


class Piece(NamedTuple):
    """Where a chunk is stored, and the steps that unpack it."""

    file: File
    offset: int
    size: int
    steps: tuple[Step, ...] = ()


class Batch(NamedTuple):
    """Some rows that are unpacked together."""

    length: int
    unpack: Callable[[], NDArray[Any]]


class StoredArray(ABC):
    """An array whose first axis counts rows. Thread-safe.

    Args:
        label: Names it in messages, with its file.
        key: Its feature's key.
    """

    nbytes = 0  # What it counts as in the memory cache.
    rows_per_chunk = 1  # So many rows have to be unpacked together.

    def __init__(self, label: str, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.label, self.key, self.shape, self.dtype = label, key, shape, dtype

    @abstractmethod
    def fetch(self, rows: Ints) -> list[Batch]:
        """Reads ascending, distinct rows, and leaves them packed."""

    @abstractmethod
    def require_stored(self, start: int, stop: int) -> None:
        """Raises if some of these rows were never written, or have been lost."""

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Reads and unpacks consecutive rows."""
        size = (stop - start) * math.prod(self.shape[1:]) * self.dtype.itemsize
        if size > limits.TABLE_BYTES:
            raise DataError(
                f"{self.label} has {size:,} bytes for one episode, over the limit of "
                f"{limits.TABLE_BYTES:,}. Leave it out of sample.streams."
            )
        parts = [batch.unpack() for batch in self.fetch(np.arange(start, stop))]
        if not parts:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def missing(self, start: int, stop: int, cause: str) -> DataError:
        """Returns the error for rows that are not stored."""
        return DataError(
            f"{self.label} lacks its rows {start:,} to {min(stop, self.shape[0]) - 1:,}: {cause}. "
            "Restore the data. If the writer left them out because they are all the fill value, "
            f"set format_args: {{sparse: [{self.key}]}} on this dataset."
        )

    def damaged(self, row: int, reason: object) -> DataError:
        return DataError(
            f"{self.label} is damaged at row {row:,} ({str(reason).strip().rstrip('.')}). "
            "Download or copy it again."
        )


class ChunkedArray(StoredArray):
    """An array on a regular grid of chunks.

    A *slab* is the chunks that hold the same rows. It has several if they are tiles of a picture.

    Args:
        fill: What a chunk that is not stored stands for. With None, such a chunk is an error.
        is_wrapped: Whether chunks need steps beyond those of `packing`, as in a zip file.
    """

    def __init__(
        self,
        label: str,
        key: str,
        shape: tuple[int, ...],
        packing: Packing,
        fill: Any = None,
        is_wrapped: bool = False,
    ) -> None:
        super().__init__(label, key, shape, packing.dtype)
        self.packing, self.fill, chunk = packing, fill, packing.shape
        self.grid = tuple(-(-side // part) for side, part in zip(shape, chunk, strict=True))
        self.tile_count = math.prod(self.grid[1:])
        self._row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self._is_plain = chunk[1:] == shape[1:] and not (
            packing.steps or packing.axes or is_wrapped
        )
        if not self._is_plain:
            self.rows_per_chunk = chunk[0]
            require_unpacked_size(packing.nbytes * self.tile_count, f"A chunk of {label}")
        if self.tile_count > _MAX_TILES:
            raise DataError(
                f"{label} has each row in {self.tile_count:,} chunks, over the limit of "
                f"{_MAX_TILES:,}. Write the file again with larger chunks."
            )

    @abstractmethod
    def pieces(self, slab: int) -> list[Piece | None]:
        """Locates a slab's chunks, in C order. None stands for one that is not stored."""

    @abstractmethod
    def why_missing(self, slab: int, tile: int) -> str:
        """Returns a clause about a chunk that is not stored."""

    def require_stored(self, start: int, stop: int) -> None:
        for slab in range(start // self.packing.shape[0], -(-stop // self.packing.shape[0])):
            self._checked_pieces(slab)

    def fetch(self, rows: Ints) -> list[Batch]:
        length = self.packing.shape[0]
        slabs = [
            (slab, [row % length for row in some], self._checked_pieces(slab))
            for slab, some in itertools.groupby(rows.tolist(), lambda row: row // length)
        ]
        if self._is_plain:
            return self._fetch_plain(slabs)
        stored = read_pieces([piece for *_, pieces in slabs for piece in pieces if piece])
        batches = []
        for slab, some, pieces in slabs:
            chunks = [piece and (next(stored), piece.steps) for piece in pieces]
            batches.append(Batch(len(some), partial(self._unpack, slab, some, chunks)))
        return batches

    def _checked_pieces(self, slab: int) -> list[Piece | None]:
        pieces, first = self.pieces(slab), slab * self.packing.shape[0]
        for tile, piece in enumerate(pieces):
            if piece is None:
                if self.fill is None:
                    stop = first + self.packing.shape[0]
                    raise self.missing(first, stop, self.why_missing(slab, tile))
            elif piece.offset + piece.size > piece.file.size:
                raise self.damaged(first, f"{piece.file.label} ends too early")
            elif self._is_plain and piece.size != self.packing.nbytes:
                found = f"{piece.size:,} bytes in place of {self.packing.nbytes:,}"
                raise self.damaged(first, f"its chunk has {found}")
            elif not self._is_plain and piece.size > 2 * self.packing.room + (1 << 20):
                raise self.damaged(first, f"its chunk has {piece.size:,} bytes, which is too many")
        return pieces

    def _fetch_plain(self, slabs: list[tuple[int, list[int], list[Piece | None]]]) -> list[Batch]:
        """Reads only the rows' own bytes, with a batch for each run of consecutive rows."""
        size, runs = self._row_bytes, list[tuple[int, Piece | None]]()
        is_late = size > _LATE_ROW_BYTES and not any(
            piece.file.store.is_remote for *_, (piece,) in slabs if piece
        )
        for _, some, (piece,) in slabs:
            for start, count in [(row, 1) for row in some] if is_late else _runs(some):
                part = piece and Piece(piece.file, piece.offset + start * size, count * size)
                runs.append((count, part))
        parts = [part for _, part in runs if part]
        contents = map(_read_later, parts) if is_late else read_pieces(parts)
        return [Batch(n, partial(self._view, n, part and next(contents))) for n, part in runs]

    def _view(self, count: int, content: Buffer) -> NDArray[Any]:
        if content is None:
            return np.full((count, *self.shape[1:]), self.fill, self.dtype)
        data = content() if callable(content) else content
        return np.frombuffer(data, self.dtype).reshape(count, *self.shape[1:])

    def _unpack(self, slab: int, rows: list[int], chunks: list[Any]) -> NDArray[Any]:
        """Returns some rows of a slab. They keep none of its other rows in memory."""
        packing = self.packing
        try:
            if packing.shape[1:] == self.shape[1:] and chunks[0]:
                values = packing.unpack(*chunks[0])
                return values if len(rows) == len(values) else values[rows]
            values, wanted = np.empty((len(rows), *self.shape[1:]), self.dtype), np.array(rows)
            for (place, part), chunk in zip(self._tiles, chunks, strict=True):
                values[place] = packing.unpack(*chunk).take(wanted, 0)[part] if chunk else self.fill
        except ValueError as error:
            if type(error) is not ValueError and not isinstance(error, UnicodeError):
                raise
            raise self.damaged(slab * packing.shape[0], error) from None
        return values

    @cached_property
    def _tiles(self) -> list[tuple[tuple[slice, ...], ...]]:
        """For each chunk of a slab: its place in a row, and the part of it that lies inside."""
        axes = [
            [(slice(at, at + part), slice(side - at)) for at in range(0, side, part)]
            for side, part in zip(self.shape[1:], self.packing.shape[1:], strict=True)
        ]
        every_row = slice(None), slice(None)
        return [tuple(zip(every_row, *tile, strict=True)) for tile in itertools.product(*axes)]


def read_pieces(pieces: Sequence[Piece]) -> Iterator[Buffer]:
    """Reads all the pieces now, with one request for those that lie together in a file."""
    contents: list[Buffer] = [None] * len(pieces)
    order = sorted(range(len(pieces)), key=lambda at: (id(pieces[at].file), pieces[at].offset))
    spans: list[tuple[File, int, list[int]]] = []
    end = 0
    for at in order:
        file, offset, size, _ = pieces[at]
        is_near = spans and spans[-1][0] is file and 0 <= offset - end <= _GAP_BYTES
        if not (is_near and offset + size - spans[-1][1] <= _REQUEST_BYTES):
            spans.append((file, offset, []))
        spans[-1][2].append(at)
        end = offset + size
    for file, start, members in spans:
        last = pieces[members[-1]]
        data = memoryview(file.read(start, last.offset + last.size - start))
        for at in members:
            contents[at] = data[pieces[at].offset - start :][: pieces[at].size]
    return iter(contents)


def _read_later(piece: Piece) -> Callable[[], Buffer]:
    """Lets the kernel start reading a local piece, and returns the function that gets it."""
    file, offset, size, _ = piece
    path = file.store.path(file.name)
    with suppress(OSError, AttributeError), io.FileIO(path) as opened:  # macOS lacks the call.
        os.posix_fadvise(opened.fileno(), offset, size, os.POSIX_FADV_WILLNEED)

    def read() -> Buffer:
        # `File.read` gives bytes, which are read-only, so that torch would need a copy.
        content = np.empty(size, np.uint8)
        with file.store.translate_errors(file.name), open(path, "rb") as opened:
            opened.seek(offset)
            count = opened.readinto(content.data)
        file.read(offset, 1)  # This raises if the file has changed.
        if count < size:
            raise changed_in_use(file.label)
        return content

    return read


def _runs(rows: list[int]) -> list[tuple[int, int]]:
    """Returns the start and the length of each run of consecutive rows."""
    if rows[-1] - rows[0] < len(rows):
        return [(rows[0], len(rows))]
    groups = itertools.groupby(enumerate(rows), lambda item: item[1] - item[0])
    return [(run[0][1], len(run)) for run in (list(group) for _, group in groups)]
