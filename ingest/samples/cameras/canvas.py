"""The arrays that a block's camera frames are drawn on."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from ingest.catalog import Column
from ingest.samples.numbers.transforms import Values
from ingest.samples.read.reader import EpisodeSlice
from ingest.samples.recycling import Recycler

_SPARES = 2  # For each camera: as many as a worker has blocks in flight.


class Canvases:
    """A pool of camera arrays, whose memory is reused once nothing refers to it. Thread-safe.

    With `is_channels_last`, each pixel's channels lie together in memory, as decoders produce them
    and Pillow takes them. For a function that gets full-size frames, transposing them twice would
    cost more than decoding them.
    """

    def __init__(self, columns: Mapping[str, Column], is_channels_last: bool) -> None:
        self._columns, self.is_channels_last = columns, is_channels_last
        self._recyclers = {name: Recycler(_SPARES) for name in columns}

    def take(self, count: int) -> Values:
        """Returns an array of [count, ..., C, H, W] for each camera.

        They may hold an earlier block's frames, until `zero_uncached` has run.
        """
        cameras = {}
        for name, column in self._columns.items():
            *steps, channels, height, width = column.shape
            empty = self._recyclers[name].empty
            if self.is_channels_last:
                frames = empty((count, *steps, height, width, channels), column.dtype)
                cameras[name] = np.moveaxis(frames, -1, -3)
            else:
                cameras[name] = empty((count, *column.shape), column.dtype)
        return cameras


def zero_uncached(cameras: Values, episode_slices: Sequence[EpisodeSlice]) -> None:
    """Zeroes every frame that the cache has not filled, between reading and decoding.

    A camera that a dataset lacks stays that way, and no sample can show an earlier block's frame.
    """
    for name, camera in cameras.items():
        is_blank = np.ones((len(camera), math.prod(camera.shape[1:-3])), bool)
        for episode_slice in episode_slices:
            for request in episode_slice.requests:
                if request.stream == name and not episode_slice.error:
                    is_blank[episode_slice.block_rows] = False
                    is_blank.flat[[*chain.from_iterable(request.missing.values())]] = True
        for index in np.argwhere(is_blank.reshape(camera.shape[:-3])).tolist():
            camera[tuple(index)].fill(0)
