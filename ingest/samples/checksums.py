"""Checksums of finished samples, by which `show` proves that it has rebuilt what a step saw.

Sample logs store them, so a change here needs a new version of that format.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import xxhash

from ingest.arrays import Ints
from ingest.samples.numbers.transforms import Values

# With a `map_sample`, this column has the checksums of what that function was given.
BEFORE_MAP = "ingest.checksum"
_ID_COLUMNS = "dataset_index", "episode_index", "frame_index"
_NOT_COVERED = BEFORE_MAP, "episode_row"
# Reading every pixel would cost a good part of what a cached frame does. So a picture of over
# `_WHOLE_VALUES` values is represented by up to `_LINES` of its rows, and a window by as many
# of its pictures.
_WHOLE_VALUES, _LINES = 1024, 4
_HALF, _ODD = np.uint64(32), np.uint64(0x9E3779B97F4A7C15)


class Checksum(NamedTuple):
    """The checksum of a batch, in two parts of 8 hexadecimal digits."""

    frames: str  # Of each sample's dataset, episode and frame.
    values: str  # Of all that the samples hold.

    @classmethod
    def of(cls, checksums: Ints) -> "Checksum":
        """Combines the `sample_checksums` of a batch."""
        halves = np.ascontiguousarray(checksums, "<i8").view("<u4")
        frames, values = halves[1::2].tobytes(), halves[::2].tobytes()
        return cls(xxhash.xxh32_hexdigest(frames), xxhash.xxh32_hexdigest(values))


def sample_checksums(columns: Values) -> Ints:
    """Returns 64 bits for each sample: the high half for which frame it is, the low for its values.

    They depend neither on the other samples, nor on the columns' order or layout in memory.
    """
    names = sorted(name for name in columns if name not in _NOT_COVERED)
    frames = np.zeros(count := len(columns[names[0]]), np.uint64)
    if not count:
        return frames.view(np.int64)
    for name in (name for name in names if name in _ID_COLUMNS and columns[name].ndim == 1):
        frames = (frames + columns[name].astype(np.uint64)) * _ODD
    rows = np.concatenate([_as_bytes(columns[name]) for name in names], axis=1)
    values = np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, count)
    checksums: Ints = (frames >> _HALF << _HALF | values >> _HALF).view(np.int64)
    return checksums


def _as_bytes(column: np.ndarray) -> np.ndarray:
    """Returns [samples, bytes]: what is hashed of a column."""
    count = len(column)
    if column.dtype.kind in "OU":
        # Ray turns a window of texts into an array of arrays.
        texts = np.concatenate(list(column)) if isinstance(column[0], np.ndarray) else column
        column = np.fromiter(map(_text_hash, texts.tolist()), np.uint32, len(texts))
    elif (column.ndim > 3 or column.dtype == np.uint8) and column.size > count * _WHOLE_VALUES:
        strides = [math.ceil(length / _LINES) for length in column.shape[1:-1]]
        column = column[(slice(None), *(slice(stride // 2, None, stride) for stride in strides))]
    return np.ascontiguousarray(column).reshape(count, column.size // count).view(np.uint8)


@functools.lru_cache(maxsize=4096)
def _text_hash(text: object) -> int:
    return xxhash.xxh32_intdigest(str(text).encode(errors="replace"))
