"""A torch-style sampler as blocks of checked indices."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from ingest.errors import ConfigError
from ingest.hashing import Ints

_LONGEST_ITERATOR = 10_000_000


class SamplerBlocks:
    """Yields (position, indices).

    A sampler with a length is run at once and here, where the caller seeded it. One without may be
    endless, so it travels to the source task and is run there.
    """

    def __init__(self, sampler: Iterable[Any], frames: int, batch_size: int) -> None:
        self._frames, self._batch_size = frames, batch_size
        self.size = batch_size
        self.total: int | None = None
        self._sampler = sampler
        if isinstance(sampler, Sized | Iterator):
            limit = None if isinstance(sampler, Sized) else _LONGEST_ITERATOR + 1
            self._sampler = indices = self._checked(itertools.islice(self._flat(), limit))
            self.total = len(indices)
            if self.total == limit:
                raise ConfigError(
                    f"The sampler is an iterator of over {_LONGEST_ITERATOR:,} indices. Pass an "
                    "object with __iter__ instead, which may be endless."
                )

    def __iter__(self) -> Iterator[tuple[int, Ints]]:
        lazy = self._flat()
        for start in itertools.count(0, self.size):
            if isinstance(self._sampler, np.ndarray):
                indices = self._sampler[start : start + self.size]
            else:
                indices = self._checked(itertools.islice(lazy, self.size))
            if not len(indices):
                return
            yield start, indices

    def _flat(self) -> Iterator[Any]:
        last = self._batch_size
        for item in self._sampler:
            if not isinstance(item, list | tuple):
                yield item
                continue
            if last != self._batch_size or len(item) > self._batch_size:
                raise ConfigError(
                    f"The batch sampler's batches are not of loader.batch_size "
                    f"({self._batch_size}). Set the two alike."
                )
            last = len(item)
            yield from item

    def _checked(self, items: Iterable[Any]) -> Ints:
        try:
            indices = np.fromiter((item.__index__() for item in items), np.int64)
        except (AttributeError, TypeError, OverflowError) as error:
            raise ConfigError(f"A sampler must yield whole numbers: {error}.") from None
        if len(outside := indices[(indices < 0) | (indices >= self._frames)]):
            raise ConfigError(
                f"The sampler gave the index {outside[0]}, but {self._frames} frames are selected. "
                f"Build it over range({self._frames}), the 'frames' of ingest.describe(config)."
            )
        return indices
