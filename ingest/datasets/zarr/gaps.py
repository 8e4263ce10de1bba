"""Finds the chunks of an array that are not stored, and tells whether they were left out.

Zarr reads such a chunk as the fill value, whether its writer left it out or a copy lost it. Here it
counts as left out only if the array holds numbers, its writer leaves chunks out, and the data makes
that likely: it is flags, counts or one number a row, or rows of the fill value lie next to a gap.
"""

import math
import socket
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.datasets.zarr.arrays import ZarrArray
from ingest.datasets.zarr.members import Inventory
from ingest.datasets.zarr.metadata import Metadata
from ingest.errors import DataError

_EDGES = 8  # So many edges of gaps are looked at.


@dataclass(frozen=True)
class Stock:
    """What one listing of an array's files says about the episodes."""

    version: str
    host: str  # Where the files were listed. Another node may have a later copy of them.
    newest_ns: int
    has_gaps: NDArray[np.bool_]  # By episode.
    is_left_out: bool  # Whether a chunk that is not stored stands for the fill value.

    @property
    def nbytes(self) -> int:
        return self.has_gaps.nbytes


def take_stock(
    array: ZarrArray, metadata: Metadata, inventory: Inventory, ends: Ints, is_camera: bool
) -> Stock:
    file = metadata.file_shape
    tiles = math.prod(-(-a // b) for a, b in zip(metadata.shape[1:], file[1:], strict=True))
    numbers, counts = np.unique(inventory.first_indices, return_counts=True)
    whole = numbers[counts >= tiles]
    first, stop = np.append(0, ends[:-1]) // file[0], -(-ends // file[0])
    has_gaps = whole.searchsorted(stop) - whole.searchsorted(first) < stop - first
    is_left_out = (
        metadata.omits_chunks
        and not is_camera
        and (
            metadata.dtype.kind != "f"
            or math.prod(metadata.shape[1:]) == 1
            or not len(numbers)
            # A shard's own index says which of its chunks were left out.
            or (metadata.sharding is not None and not has_gaps.any())
            or _has_fill_beside_gaps(array, metadata, whole, file[0])
        )
    )
    host = socket.gethostname()
    return Stock(inventory.version, host, inventory.newest_ns, has_gaps, is_left_out)


def _has_fill_beside_gaps(array: ZarrArray, metadata: Metadata, whole: Ints, rows: int) -> bool:
    """Returns whether a stored chunk next to a gap has a row of the fill value."""
    total = metadata.shape[0]
    is_after = (whole > 0) & ~np.isin(whole - 1, whole)
    is_before = (whole < (total - 1) // rows) & ~np.isin(whole + 1, whole)
    for number in whole[is_after | is_before][:_EDGES].tolist():
        with suppress(DataError):
            values = array.read(min(number * rows, total), min((number + 1) * rows, total))
            is_fill = (values == metadata.fill) | (np.isnan(values) & np.isnan(metadata.fill))
            if is_fill.all(axis=tuple(range(1, values.ndim))).any():
                return True
    return False
