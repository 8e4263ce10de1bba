"""Turns a torch-style sampler into validated indices."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, SupportsIndex

import numpy as np

from ingest.arrays import Ints
from ingest.errors import ConfigError

# Yields indices or, as a batch sampler does, lists of them.
Sampler = Iterable[SupportsIndex] | Iterable[Sequence[SupportsIndex]]
_MAX_ITERATOR_LENGTH = 10_000_000
_MIN_TO_COMPARE = 16  # Fewer indices than this may be equal on two ranks by chance.


class SamplerIndices:
    """The indices of one iteration of a sampler.

    A sampler with a length is run immediately, in the process that seeded it. One without may be
    endless, so it is sent to the graph and run there.
    """

    def __init__(self, sampler: Sampler, frames: int, batch_size: int) -> None:
        self._frames, self.batch_size = frames, batch_size
        self.block_size = batch_size
        self.splits_first_blocks = False  # See `work._PARTS`.
        self.replicas: int = getattr(sampler, "num_replicas", 1)  # As in a DistributedSampler.
        self.total: int | None = None
        self._sampler: Iterable[Any] = sampler
        if isinstance(sampler, Sized | Iterator):
            limit = None if isinstance(sampler, Sized) else _MAX_ITERATOR_LENGTH + 1
            self._sampler = indices = self._validate(itertools.islice(self._flatten(), limit))
            self.total = len(indices)
            if self.total == limit:
                raise ConfigError(
                    f"The sampler is an iterator of over {_MAX_ITERATOR_LENGTH:,} indices. Pass an "
                    "object with __iter__ instead, which may be endless."
                )

    def digest(self) -> str | None:
        """Returns a digest of the indices, or None if they are unknown or too few to compare."""
        if isinstance(self._sampler, np.ndarray) and len(self._sampler) >= _MIN_TO_COMPARE:
            return hashlib.sha256(self._sampler.tobytes()).hexdigest()
        return None

    def chunks(self, count: int) -> Iterator[Ints]:
        """Yields the indices, `count` at a time."""
        lazy = self._flatten()
        for start in itertools.count(0, count):
            if isinstance(self._sampler, np.ndarray):
                indices = self._sampler[start : start + count]
            else:
                indices = self._validate(itertools.islice(lazy, count))
            if not len(indices):
                return
            yield indices

    def _flatten(self) -> Iterator[Any]:
        """Yields single indices, also from a batch sampler."""
        last = self.batch_size
        for item in self._sampler:
            if not isinstance(item, list | tuple):
                yield item
                continue
            if last != self.batch_size or len(item) > self.batch_size:
                raise ConfigError(
                    f"The batch sampler's batches are not of loader.batch_size "
                    f"({self.batch_size}). Set the two alike."
                )
            last = len(item)
            yield from item

    def _validate(self, items: Iterable[Any]) -> Ints:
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
