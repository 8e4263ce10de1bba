"""Reads chosen columns and row groups of a parquet file, and turns columns into arrays."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ingest.datasets.features import Feature
from ingest.datasets.json_files import UnfinishedFileError
from ingest.datasets.unreadable import unreadable
from ingest.errors import DataError
from ingest.storage.files import File
from ingest.storage.read_ahead import ReadAhead

# Skipping fewer bytes than this saves less than another request costs.
_GAP_BYTES = 256 << 10
_MAGIC = b"PAR1"


def is_unfinished(file: File) -> bool:
    """Returns whether a parquet file lacks the footer, which its writer adds on closing it."""
    begun = _MAGIC.startswith(file.read(0, len(_MAGIC)))
    return begun and (file.size < 12 or file.read(file.size - len(_MAGIC), len(_MAGIC)) != _MAGIC)


def _leaf_count(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(i).type) for i in range(kind.num_fields)) or 1


class ParquetFile:
    """A parquet file whose footer has been parsed. Thread-safe."""

    def __init__(self, file: File) -> None:
        self.file = file
        start = max(0, file.size - _GAP_BYTES)
        tail = file.read(start, _GAP_BYTES)
        if not tail[len(_MAGIC) :].endswith(_MAGIC) and is_unfinished(file):
            raise UnfinishedFileError(
                f"{file.label} is truncated: it has no footer. If it is a copy that was cut short, "
                "copy it again. If its recorder died before closing it, its rows are lost, and "
                "skip_unfinished_files: true on this dataset reads the other episodes."
            )
        self._whole = tail if start == 0 else None
        with self._translate_errors():
            self._metadata = self._open(start, tail, None).metadata
            fields = self._metadata.schema.to_arrow_schema()
        # Parquet stores a nested column as several leaves. This names each leaf's column.
        self._leaf_columns = [f.name for f in fields for _ in range(_leaf_count(f.type))]
        self.columns = frozenset(self._leaf_columns)
        self.num_row_groups: int = self._metadata.num_row_groups
        self.num_rows: int = self._metadata.num_rows

    @property
    def nbytes(self) -> int:
        """Roughly the memory held; a parsed footer is many times its stored size."""
        return len(self._whole or b"") + 1024 * len(self._leaf_columns) * (self.num_row_groups + 1)

    def groups_of(self, episode: int) -> list[int]:
        """Returns the row groups that may hold the episode."""
        low, high = self._episode_bounds
        return list(map(int, np.flatnonzero((low <= episode) & (episode <= high))))

    def size_of(self, columns: Sequence[str], groups: Sequence[int]) -> int:
        """Returns the uncompressed bytes of some columns of some row groups."""
        return sum(chunk.total_uncompressed_size for chunk in self._chunks(columns, groups))

    def read(
        self, columns: Sequence[str], groups: Sequence[int] | None = None, limit: int | None = None
    ) -> pa.Table:
        """Reads `columns` of some row groups or of all, unless they are over `limit` bytes."""
        start, data = (0, self._whole) if self._whole else self._fetch(columns, groups or ())
        groups = range(self.num_row_groups) if groups is None else groups
        if limit and (size := self.size_of(columns, groups)) > limit:
            raise DataError(
                f"{self.file.label} holds {size:,} bytes, over the limit of {limit:,} for such a "
                "file. Split the dataset."
            )
        with self._translate_errors():
            reader = self._open(start, data, self._metadata).reader
            return reader.read_row_groups(groups, self._leaves_of(columns), use_threads=False)

    def _open(self, start: int, data: bytes, metadata: pq.FileMetaData | None) -> pq.ParquetFile:
        whole = len(data) == self.file.size
        source = pa.BufferReader(data) if whole else ReadAhead(self.file, start, data, exact=True)
        return pq.ParquetFile(source, metadata=metadata, pre_buffer=False)

    def _leaves_of(self, columns: Sequence[str]) -> list[int]:
        # pyarrow matches by prefix, so that "action" would also select "action.joints".
        return [i for i, column in enumerate(self._leaf_columns) if column in columns]

    def _chunks(self, columns: Sequence[str], groups: Sequence[int]) -> list[Any]:
        """Returns the metadata of the column chunks."""
        leaves = self._leaves_of(columns)
        return [group.column(i) for group in map(self._metadata.row_group, groups) for i in leaves]

    def _fetch(self, columns: Sequence[str], groups: Sequence[int]) -> tuple[int, bytes]:
        """Returns an offset and the bytes from there that cover some columns of row groups.

        It returns no bytes if much that is unwanted lies between them.
        """
        spans = [
            (chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size)
            for chunk in self._chunks(columns, groups)
        ]
        start = min((offset for offset, _ in spans), default=0)
        count = max((offset + size for offset, size in spans), default=0) - start
        if count > sum(size for _, size in spans) + _GAP_BYTES:
            return 0, b""
        return start, self.file.read(start, count)

    @functools.cached_property
    def _episode_bounds(self) -> NDArray[np.float64]:
        """The lowest and the highest `episode_index` of each row group, as [2, groups]."""
        bounds = np.tile([[-np.inf], [np.inf]], self.num_row_groups)
        for leaf in self._leaves_of(["episode_index"])[:1]:
            for group in range(self.num_row_groups):
                stats = self._metadata.row_group(group).column(leaf).statistics
                if stats is not None and stats.has_min_max and not isinstance(stats.min, str):
                    bounds[:, group] = stats.min, stats.max
        return bounds

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise unreadable(self.file, "parquet", error) from None


def to_array(column: pa.ChunkedArray, feature: Feature) -> NDArray[Any]:
    """Copies a number or string column into an array of [rows, *feature.shape]."""
    values = _flattened(column, feature)
    return _cast(values, feature, feature.dtype).reshape(len(column), *feature.shape)


def to_stored_array(column: pa.ChunkedArray, feature: Feature) -> NDArray[Any]:
    """Works like `to_array`, but widens the type where `feature.dtype` would lose stored values.

    That is float64 for floats that are stored as float64 or as integers of over 16 bits, and uint64
    for integers of which some are beyond int64.
    """
    values, dtype = _flattened(column, feature), feature.dtype
    kind = values.type
    if dtype == "float32" and (
        kind == pa.float64() or (pa.types.is_integer(kind) and kind.bit_width > 16)
    ):
        dtype = "float64"
    elif dtype == "int64" and kind == pa.uint64() and (pc.max(values).as_py() or 0) >= 2**63:
        dtype = "uint64"
    return _cast(values, feature, dtype).reshape(len(column), *feature.shape)


def nesting_levels(column: pa.ChunkedArray) -> list[pa.Array]:
    """Returns a column, its lists' entries, their entries and so on, as plain Arrow types."""
    levels, values = [], column.combine_chunks()
    while True:
        values = getattr(values, "storage", values)
        levels.append(values.dictionary_decode() if pa.types.is_dictionary(values.type) else values)
        if not hasattr(levels[-1].type, "value_type"):
            return levels
        values = levels[-1].flatten()


def _flattened(column: pa.ChunkedArray, feature: Feature) -> pa.Array:
    """Returns all of a column's values in row order, after checking its shape."""
    shape, levels, declared = [], nesting_levels(column), list(feature.shape or [1])
    for values in levels:
        if values.null_count:
            raise DataError(f"{feature.key!r} has null values. Fill them in, or drop the episode.")
        if values is levels[-1]:
            break
        extremes = pc.min_max(pc.list_value_length(values))
        shortest, longest = extremes["min"].as_py(), extremes["max"].as_py()
        if shortest != longest:
            raise DataError(
                f"{feature.key!r} is declared with shape {declared}, but its "
                f"rows hold from {shortest} to {longest} values. Rewrite it at one width."
            )
        shape.append(longest)
    if (shape or [1]) != declared:
        raise DataError(
            f"{feature.key!r} is declared with shape {declared}, but is stored with shape "
            f"{shape or [1]}. Correct its shape in {feature.declared_in}, or rewrite the file."
        )
    return values


def to_column(values: NDArray[Any]) -> pa.Array:
    """Converts an array of [rows, ...] to a column, with a level of lists for each further axis."""
    column = pa.array(values.ravel(), pa.string() if values.dtype.kind in "OU" else None)
    for side in reversed(values.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, side)
    return column


def _cast(values: pa.Array, feature: Feature, dtype: str) -> NDArray[Any]:
    kind = values.type
    if feature.kind == "string":
        if pa.types.is_string(kind) or pa.types.is_large_string(kind):
            return np.array(values.to_pylist(), object)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        stored = values.to_numpy(zero_copy_only=False)
        with np.errstate(invalid="ignore"):
            array: NDArray[Any] = stored.astype(dtype)
        if array.dtype.kind == "f" or np.array_equal(array, stored):
            return array
        raise DataError(
            f"{feature.key!r} is declared as {feature.declared['dtype']} in {feature.declared_in}, "
            f"but is stored as {kind}, with values that {dtype} cannot hold. Give it a type that "
            "holds all episodes' values."
        )
    # Binary columns often hold pickles, which would run code if they were loaded.
    raise DataError(
        f"{feature.key!r} is declared as {feature.declared['dtype']}, but is stored as {kind}. "
        f"Correct its dtype in {feature.declared_in}, or rewrite the column. Binary is never "
        "unpickled."
    )
