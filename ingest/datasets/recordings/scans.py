"""Scans a file for what its format does not index, once for each node and version of the file."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ingest.datasets.file_cache import FileCache
from ingest.storage.files import File

_MAPPED_BYTES = 64 << 10  # A mapping takes little memory, but a process may hold only so many.


@dataclass(frozen=True)
class Scan:
    """What a scan found in one file."""

    summary: Any  # Small, and plain JSON: it comes back with lists for tuples, and text for keys.
    # Numbers of any shape, such as each picture's offset. They come back read-only.
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    nbytes: int = 0  # The memory that it counts as, once it has been kept.


def scan_once(files: FileCache, file: File, key: str, scan: Callable[[File], Scan]) -> Scan:
    """Returns a file's scan from the node's cache, or else makes it while other processes wait.

    `key` has all that the result depends on, besides the file.
    """
    table, is_mapped = files.scans.get(file, key, lambda: _to_table(scan(file)))
    header = table.schema.metadata[b"scan"]
    summary, layouts = json.loads(header)
    arrays = {}
    for name, (dtype, shape) in layouts.items():
        content = table[name][0].as_buffer()
        arrays[name] = np.frombuffer(content, dtype, math.prod(shape)).reshape(shape)
        arrays[name].flags.writeable = False
    return Scan(summary, arrays, 8 * len(header) + (_MAPPED_BYTES if is_mapped else table.nbytes))


def _to_table(scan: Scan) -> pa.Table:
    """Returns a table of one row, with a column for the bytes of each array."""
    arrays = {name: np.asarray(array) for name, array in scan.arrays.items()}
    assert not any(array.dtype.hasobject or array.dtype.names for array in arrays.values())
    layouts = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    columns = {name: pa.array([a.tobytes()], pa.large_binary()) for name, a in arrays.items()}
    return pa.table(columns, metadata={"scan": json.dumps([scan.summary, layouts])})
