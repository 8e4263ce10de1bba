"""Locates the chunks of a Zarr array: each in a file of its own, or several in a shard."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.datasets.chunked.array import ChunkedArray, Piece
from ingest.datasets.chunked.codecs import Packing, UnknownCodecError
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import parsing
from ingest.datasets.recordings.source import require_unpacked_size
from ingest.datasets.zarr.members import Members
from ingest.datasets.zarr.metadata import Metadata, Sharding
from ingest.errors import DataError

_ABSENT = 2**64 - 1  # A shard's index has this for a chunk that is not stored.


@dataclass(frozen=True)
class _Shard:
    whole: Piece | None
    index: NDArray[np.uint64]  # The offset and the size of each chunk, by its place in the shard.

    @property
    def nbytes(self) -> int:
        return self.index.nbytes


class ZarrArray(ChunkedArray):
    """An array of a buffer, at `path` below its root group.

    Args:
        is_sparse: Whether a chunk that is not stored stands for the fill value.
        newest_ns: A local file that was written after this time has changed during the run.
    """

    def __init__(
        self,
        files: FileCache,
        members: Members,
        path: str,
        key: str,
        metadata: Metadata,
        is_sparse: bool = False,
        newest_ns: int = 0,
    ) -> None:
        label, fill = members.label(path), metadata.fill if is_sparse else None
        try:
            with parsing(label):
                packing = Packing.of(metadata.chunk, metadata.dtype, metadata.codecs, metadata.axes)
        except UnknownCodecError as error:
            raise DataError(
                f"{label} is packed with the codec {str(error)!r}, which is not run, and nothing "
                "is ever unpickled. Write the array again with Blosc or Zstandard."
            ) from None
        is_wrapped = members.is_wrapped and not metadata.sharding
        super().__init__(label, key, metadata.shape, packing, fill, is_wrapped)
        self._files, self._members, self._path = files, members, path
        self._metadata, self._newest_ns = metadata, newest_ns
        self._cache_key = object()

    def pieces(self, slab: int) -> list[Piece | None]:
        return [self._piece((slab, *tile)) for tile in self._cells]

    def why_missing(self, slab: int, tile: int) -> str:
        name = self._members.label(self._name(self._split((slab, *self._cells[tile]))[0]))
        return f"{name} is missing" + (", or lacks them" if self._metadata.sharding else "")

    @cached_property
    def _cells(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*map(range, self.grid[1:])))

    @cached_property
    def _per_file(self) -> tuple[int, ...]:
        """How many chunks a file holds along each axis."""
        metadata = self._metadata
        return tuple(a // b for a, b in zip(metadata.file_shape, metadata.chunk, strict=True))

    def _split(self, cell: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """Returns the indices of a chunk's file, and the chunk's in that file."""
        return tuple(zip(*map(divmod, cell, self._per_file), strict=True))

    def _name(self, indices: tuple[int, ...]) -> str:
        metadata = self._metadata
        return f"{self._path}/{metadata.prefix}{metadata.separator.join(map(str, indices))}"

    def _piece(self, cell: tuple[int, ...]) -> Piece | None:
        if not (sharding := self._metadata.sharding):
            found = self._members.locate(self._name(cell), self._newest_ns)
            return found and found._replace(steps=found.steps + self.packing.steps)
        outer, inner = self._split(cell)
        load = partial(self._open_shard, sharding, outer)
        shard = self._files.memory.get((self._cache_key, outer), load)
        if shard.whole is None:
            return None
        offset, size = shard.index[inner].tolist()
        if offset == size == _ABSENT:
            return None
        if offset + size > shard.whole.size:
            raise self.damaged(cell[0] * self.packing.shape[0], "its shard ends too early")
        return Piece(shard.whole.file, shard.whole.offset + offset, size, self.packing.steps)

    def _open_shard(self, sharding: Sharding, outer: tuple[int, ...]) -> _Shard:
        if (whole := self._members.locate(name := self._name(outer), self._newest_ns)) is None:
            return _Shard(None, np.zeros(0, np.uint64))
        whole, row = self._members.unwrapped(whole, name), outer[0] * sharding.shape[0]
        checksums = [codec for codec in sharding.index_codecs if codec[0] != "bytes"]
        if any(name != "crc32c" for name, _ in checksums):
            raise DataError(f"{self.label} packs its shards' indexes. Write it again without that.")
        is_big = ("bytes", {"endian": "big"}) in sharding.index_codecs
        dtype: np.dtype[Any] = np.dtype(">u8" if is_big else "<u8")
        packing = Packing.of((*self._per_file, 2), dtype, checksums)
        size = 16 * math.prod(self._per_file) + 4 * len(checksums)
        require_unpacked_size(size, f"The index of a shard of {self.label}")
        if size > whole.size:
            raise self.damaged(row, "its shard ends too early")
        start = 0 if sharding.is_index_first else whole.size - size
        data = whole.file.read(whole.offset + start, size)
        try:
            return _Shard(whole, packing.unpack(data, packing.steps))
        except ValueError as error:
            raise self.damaged(row, f"in its shard's index, {error}") from None
