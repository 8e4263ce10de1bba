"""Asks h5py where an array's bytes lie. Its rows are then read by byte range, without h5py."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.datasets.chunked.array import Batch, ChunkedArray, Piece, StoredArray
from ingest.datasets.chunked.codecs import SPARE_BYTES, Packing, run_steps, step_for
from ingest.datasets.hdf5.file import Hdf5File, find, leads_outside
from ingest.datasets.recordings.source import require_unpacked_size
from ingest.errors import DataError, SetupError
from ingest.storage.files import File

# By their numbers in the HDF Group's registry.
_FILTERS = {
    1: "zlib",
    2: "shuffle",
    3: "fletcher32",
    307: "bz2",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4h5",
    32015: "zstd",
}
_NEVER_WRITTEN = "they were never written"
_REFERENCE_BYTES = 16  # What a chunk holds for each value of variable length.
_TRIED_CHUNKS = 1 << 20


def open_array(file: File, dataset: h5py.Dataset, key: str, is_sparse: bool = False) -> StoredArray:
    """Returns an array that outlives the open file. `is_sparse` allows rows that are not stored."""
    label = f"{dataset.name!r} in {file.label}"
    settings = require_own_storage(dataset, label)
    layout, shape, dtype = settings.get_layout(), dataset.shape, dataset.dtype
    if not shape:
        raise DataError(f"{label} is a single value. Give it a row for each step.")
    filters = [settings.get_filter(at) for at in range(settings.get_nfilters())]
    # A flag such as `dones` is often created empty, and then written only where it is set.
    is_flag = math.prod(shape[1:]) == 1 and dtype.kind in "biu"
    fill = None
    if (is_sparse or is_flag) and dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
        fill = dataset.fillvalue
    is_direct = (
        math.prod(shape)
        and _is_stored_as_in_memory(dataset)
        and layout != h5py.h5d.COMPACT
        and all(number in _FILTERS for number, *_ in filters)
        # Some releases of HDF5 leave a user block out of a chunk's offset.
        and not (layout == h5py.h5d.CHUNKED and _has_user_block(dataset))
        and not _is_mislisted(dataset)
    )
    if not is_direct:
        return _LibraryArray(file, dataset, label, key, filters, fill is not None)
    codecs = [(_FILTERS[number], {"elementsize": dtype.itemsize}) for number, *_ in filters]
    packing = Packing.of(dataset.chunks or shape, dtype, codecs)
    return _DirectArray(file, dataset, label, key, packing, fill)


def require_own_storage(dataset: h5py.Dataset, label: str) -> h5py.h5p.PropDCID:
    """Raises if an array's values lie in other files. Returns its creation properties."""
    settings = dataset.id.get_create_plist()
    if settings.get_layout() == h5py.h5d.VIRTUAL:
        raise leads_outside(f"{label} is a virtual dataset")
    if settings.get_external_count():
        raise leads_outside(f"{label} has external storage")
    return settings


def _has_user_block(dataset: h5py.Dataset) -> bool:
    return bool(h5py.h5i.get_file_id(dataset.id).get_create_plist().get_userblock())


def _is_mislisted(dataset: h5py.Dataset) -> bool:
    """Returns whether HDF5 may list the chunks at wrong places, though it reads them correctly.

    It does so in its newer file format, if only one axis is unlimited and that is not the first.
    """
    return bool(dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None)


def _stored_chunks(dataset: h5py.Dataset, grid: Sequence[int]) -> Ints:
    """Returns the numbers of the stored chunks, without HDF5's list of them."""
    if dataset.id.get_num_chunks() == (count := math.prod(grid)):
        return np.arange(count)
    numbers = []
    for number in range(min(count, _TRIED_CHUNKS)):
        with suppress(OSError, RuntimeError):
            dataset.id.read_direct_chunk(_corner(number, grid, dataset.chunks))
            numbers.append(number)
    return np.array(numbers, np.int64)


def _corner(number: int, grid: Sequence[int], chunk: Sequence[int]) -> tuple[int, ...]:
    return tuple(np.multiply(np.unravel_index(number, grid), chunk).tolist())


def _is_stored_as_in_memory(dataset: h5py.Dataset) -> bool:
    stored, dtype = dataset.id.get_type(), dataset.dtype
    if dtype.kind == "S":
        return bool(stored.get_strpad() != h5py.h5t.STR_SPACEPAD)
    return dtype.kind in "biuf" and bool(stored == h5py.h5t.py_create(dtype, logical=True))


class _ChunkTable:
    """An array's stored chunks, sorted by their place in the grid."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        shape, chunk = dataset.shape, dataset.chunks
        grid = [-(-side // part) for side, part in zip(shape, chunk or shape, strict=True)]
        self.rows, self.tiles = (chunk or shape)[0], math.prod(grid[1:])
        self.numbers: Ints
        self.places: Ints  # Each row has the mask of the filters skipped, the offset and the size.
        if chunk and _is_mislisted(dataset):
            self.numbers, self.places = _stored_chunks(dataset, grid), np.zeros((0, 3), np.int64)
        elif chunk:
            found: list[int] = []
            dataset.id.chunk_iter(lambda info: found.extend(info[0] + info[1:]))
            table = np.array(found, np.int64).reshape(-1, len(shape) + 3)
            table = table[(table[:, :-3] < shape).all(axis=1)]
            numbers = np.ravel_multi_index(tuple((table[:, :-3] // chunk).T), grid)
            self.numbers, order = np.unique(numbers, return_index=True)
            self.places = table[order, -3:]
        else:
            size = dataset.id.get_storage_size()
            self.numbers = np.zeros(min(size, 1), np.int64)
            self.places = np.array(
                [[0, dataset.id.get_offset() or 0, size]] if size else [], np.int64
            )
        self.is_complete = len(self.numbers) == math.prod(grid)

    def first_gap(self, start: int, stop: int) -> int | None:
        """Returns where the first slab starts that has some of these rows, and lacks a chunk."""
        if self.is_complete or stop <= start:
            return None
        first, end = start // self.rows * self.tiles, -(-stop // self.rows) * self.tiles
        stored = self.numbers[slice(*self.numbers.searchsorted([first, end]))]
        whole = int((stored == first + np.arange(len(stored))).sum())
        return None if whole == end - first else (first + whole) // self.tiles * self.rows


class _DirectArray(ChunkedArray):
    """An array that is read by byte range. A contiguous one counts as a single chunk."""

    def __init__(
        self, file: File, dataset: h5py.Dataset, label: str, key: str, packing: Packing, fill: Any
    ) -> None:
        super().__init__(label, key, dataset.shape, packing, fill)
        self._file, self._table = file, _ChunkTable(dataset)
        self.nbytes = self._table.numbers.nbytes + self._table.places.nbytes + 500 * self.tile_count

    def pieces(self, slab: int) -> list[Piece | None]:
        table, first, steps = self._table, slab * self.tile_count, self.packing.steps
        some = slice(first, first + self.tile_count)
        if not table.is_complete:
            some = slice(*table.numbers.searchsorted([some.start, some.stop]))
        pieces: list[Piece | None] = [None] * self.tile_count
        for number, (mask, offset, size) in zip(
            table.numbers[some].tolist(), table.places[some].tolist(), strict=True
        ):
            applied = tuple(_unmasked(steps, mask)) if mask else steps
            pieces[number - first] = Piece(self._file, offset, size, applied)
        return pieces

    def why_missing(self, slab: int, tile: int) -> str:
        return _NEVER_WRITTEN

    def require_stored(self, start: int, stop: int) -> None:
        if self.fill is None and (row := self._table.first_gap(start, stop)) is not None:
            raise self.missing(row, row + self._table.rows, _NEVER_WRITTEN)


class _LibraryArray(StoredArray):
    """An array that only h5py can read, such as one of values of variable length."""

    def __init__(
        self,
        file: File,
        dataset: h5py.Dataset,
        label: str,
        key: str,
        filters: Sequence[Any],
        is_sparse: bool,
    ) -> None:
        super().__init__(label, key, dataset.shape, dataset.dtype)
        self._file, self._path, self._is_sparse = file, dataset.name, is_sparse
        self._table = _ChunkTable(dataset) if math.prod(self.shape) else None
        self._filters, self._chunk = filters, dataset.chunks or ()
        if self._table:
            self.nbytes = self._table.numbers.nbytes + self._table.places.nbytes
        item_bytes = max(dataset.id.get_type().get_size(), _REFERENCE_BYTES * self.dtype.hasobject)
        self._item_bytes = item_bytes
        if self._table and filters:
            self.rows_per_chunk = 1 if self.dtype.hasobject else self._table.rows
            size = math.prod(self._chunk) * item_bytes * self._table.tiles
            require_unpacked_size(size, f"A chunk of {label}")

    def require_stored(self, start: int, stop: int) -> None:
        table = None if self._is_sparse else self._table
        if table and (row := table.first_gap(start, stop)) is not None:
            raise self.missing(row, row + table.rows, _NEVER_WRITTEN)

    def fetch(self, rows: Ints) -> list[Batch]:
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(rows) else []
        batches = []
        with Hdf5File(self._file) as opened:
            for run in runs:
                start, stop = int(run[0]), int(run[-1]) + 1
                self.require_stored(start, stop)
                values = opened.run(partial(self._read, start, stop))
                batches.append(Batch(len(run), partial(np.asarray, values)))
        return batches

    def _read(self, start: int, stop: int, root: h5py.Group) -> NDArray[Any]:
        dataset = find(root, self._path, self._file.label)
        for number, _, _, name in self._filters:
            if not h5py.h5z.filter_avail(number):
                raise SetupError(
                    f"{self.label} needs HDF5's filter {number} ({name.decode(errors='replace')}). "
                    "Set HDF5_PLUGIN_PATH to its folder on every node, or write the file with gzip."
                )
        if self._filters and self._table:
            self._require_bounded(dataset, self._table, start, stop)
        values: NDArray[Any] = dataset[start:stop]
        return values

    def _require_bounded(
        self, dataset: h5py.Dataset, table: _ChunkTable, start: int, stop: int
    ) -> None:
        """Unpacks the rows' chunks as far as we can, since HDF5 would do so without a limit."""
        room = 2 * math.prod(self._chunk) * self._item_bytes + SPARE_BYTES
        options, steps = {"elementsize": self._item_bytes}, []
        for number, *_ in reversed(self._filters):
            if number not in _FILTERS:
                break
            steps.append(step_for(_FILTERS[number], options, self._chunk, self.dtype))
        grid = [-(-side // part) for side, part in zip(self.shape, self._chunk, strict=True)]
        slabs = np.array([start // table.rows, -(-stop // table.rows)])
        for number in table.numbers[slice(*table.numbers.searchsorted(slabs * table.tiles))]:
            corner = _corner(number, grid, self._chunk)
            mask, data = dataset.id.read_direct_chunk(corner)
            try:
                run_steps(data, _unmasked(steps, mask >> len(self._filters) - len(steps)), room)
            except ValueError as error:
                raise self.damaged(corner[0], error) from None


def _unmasked(steps: Sequence[Any], mask: int) -> list[Any]:
    """Leaves out the filters that a chunk skipped, as when they did not make it smaller."""
    return [step for at, step in enumerate(steps, 1) if not mask >> len(steps) - at & 1]
