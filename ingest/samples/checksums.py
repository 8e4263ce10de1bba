"""Checksums of finished samples, by which `show` proves that it has rebuilt what a step saw.

Sample logs store them, so a change here needs a new version of that format.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import xxhash

from ingest.arrays import Ints
from ingest.hashing import Keys, hash64, text_key
from ingest.samples.numbers.transforms import Values

# With a `map_sample`, this column has the checksums of what that function was given.
BEFORE_MAP = "ingest.checksum"
_ID_COLUMNS = "dataset_index", "episode_index", "frame_index"
_NOT_COVERED = BEFORE_MAP, "episode_row"
# Reading every pixel would cost a good part of what a cached frame does. So a picture of over
# `_WHOLE_VALUES` values is represented by a grid of `_GRID` points along each axis.
_WHOLE_VALUES, _GRID = 1024, 8
_HALF = np.uint64(32)


class Checksum(NamedTuple):
    """The checksum of a batch, in two parts of 8 hexadecimal digits."""

    frames: str  # Of each sample's dataset, episode and frame.
    values: str  # Of everything else in the samples.

    @classmethod
    def of(cls, checksums: Ints) -> "Checksum":
        """Combines the `sample_checksums` of a batch."""
        halves = checksums.astype("<i8").view("<u4")
        return cls(*(xxhash.xxh32_hexdigest(halves[at::2].tobytes()) for at in (1, 0)))


def sample_checksums(columns: Values) -> Ints:
    """Returns 64 bits for each sample: the high half for which frame it is, the low for its values.

    They depend neither on the other samples, nor on the columns' order or layout in memory.
    """
    sums = np.zeros((2, len(next(iter(columns.values())))), np.uint64)
    for name, column in columns.items():
        if name not in _NOT_COVERED and column.size:
            words = _as_words(column)
            sums[int(name not in _ID_COLUMNS)] += words @ _weights(name, words.shape[1])
    frames, values = hash64(sums) >> _HALF
    checksums: Ints = (frames << _HALF | values).view(np.int64)
    return checksums


def _as_words(column: np.ndarray) -> np.ndarray:
    """Returns [samples, words]: unsigned integers of at most 32 bits."""
    count = len(column)
    if column.dtype.kind in "OU":
        # Ray turns a window of texts into an array of arrays.
        texts = np.concatenate(list(column)) if isinstance(column[0], np.ndarray) else column
        hashes = [xxhash.xxh32_intdigest(str(text).encode(errors="replace")) for text in texts]
        return np.array(hashes, np.uint32).reshape(count, -1)
    is_picture = column.ndim > 3 or column.dtype == np.uint8
    if is_picture and column[0].size > _WHOLE_VALUES:
        strides = (math.ceil(length / _GRID) for length in column.shape[1:])
        column = column[(slice(None), *(slice(stride // 2, None, stride) for stride in strides))]
    return np.ascontiguousarray(column).reshape(count, -1).view(f"u{min(column.itemsize, 4)}")


@functools.lru_cache(maxsize=1024)
def _weights(name: str, count: int) -> Keys:
    """Returns an odd random multiplier for each word of a column."""
    return hash64(text_key(name), np.arange(count)) | np.uint64(1)
