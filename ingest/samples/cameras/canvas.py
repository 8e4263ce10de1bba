"""The zeroed arrays that a block's camera frames are drawn on."""

import math
import weakref
from collections import deque
from collections.abc import Mapping

import numpy as np

from ingest.catalog import Column
from ingest.samples.numbers.transforms import Values

_SPARES = 2  # For each camera: as many as a worker has blocks in flight.


class Canvases:
    """A pool of camera arrays. Thread-safe.

    A block's frames are tens or hundreds of MB, which the system is slow to allocate. So an array's
    memory is reused, once nothing refers to that array or to any view of it.

    With `is_channels_last`, each pixel's channels lie together in memory, as decoders produce them
    and Pillow takes them. For a function that gets full-size frames, transposing them twice would
    cost more than decoding them.
    """

    def __init__(self, columns: Mapping[str, Column], is_channels_last: bool) -> None:
        self._columns, self.is_channels_last = columns, is_channels_last
        self._spare = {name: deque[np.ndarray](maxlen=_SPARES) for name in columns}

    def take(self, count: int) -> Values:
        """Returns zeros of [count, ..., C, H, W] for each camera."""
        cameras = {}
        for name, column in self._columns.items():
            flat = self._zeros(name, count * math.prod(column.shape), column.dtype)
            *steps, channels, height, width = column.shape
            if self.is_channels_last:
                frames = flat.reshape(count, *steps, height, width, channels)
                cameras[name] = np.moveaxis(frames, -1, -3)
            else:
                cameras[name] = flat.reshape(count, *column.shape)
        return cameras

    def _zeros(self, name: str, size: int, dtype: str) -> np.ndarray:
        spare = self._spare[name]
        try:
            memory = spare.pop()
        except IndexError:
            memory = None
        if memory is not None and memory.size == size:
            memory.fill(0)
        else:
            memory = np.zeros(size, dtype)
        # A plain view would not do: views of it would refer straight to `memory`, and outlive it.
        lent = np.frombuffer(memory.data, dtype)
        weakref.finalize(lent, spare.append, memory)
        return lent
