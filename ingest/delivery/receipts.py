"""Remembers which batches a trainer has taken since its last step, for a sample log."""

from dataclasses import dataclass
from typing import NamedTuple

from ingest.arrays import Ints
from ingest.samples.pipeline import Pipeline

_BATCHES_BEFORE_LOG = 8  # A script may look at so many before it starts a log.


@dataclass(eq=False)
class Receipt:
    """What a sample log needs to know of one batch. Each array has an entry per sample."""

    epoch: int
    positions: Ints
    checksums: Ints  # Of the samples as they were delivered.
    before_map: Ints  # Of what `map_sample` was given. It is empty if there is none.
    indices: Ints | None = None  # The sampler's, if there is one.


class Origin(NamedTuple):
    """What a batch's positions refer to."""

    pipeline: Pipeline
    rank: int
    world_size: int


class Receipts:
    """The receipts of one loader's batches, until a sample log takes them.

    Batches are made ahead of time, before anybody can have asked for a log. So the first ones get
    checksums in any case, and the later ones only if a log has claimed the receipts by then.
    """

    def __init__(self, is_wanted: bool = True) -> None:
        self.is_wanted = is_wanted  # Whether batches get checksums. The prefetch thread reads it.
        self.origin: Origin | None = None
        self._is_claimed = False
        self._delivered: list[Receipt] = []
        self._peeked: list[Receipt] = []  # At most one, which counts if no other batch is taken.

    def start(self, origin: Origin) -> None:
        """Says where the next batches come from. Those from elsewhere were not trained on."""
        if origin != self.origin:
            self.origin, self._delivered, self._peeked = origin, [], []

    def claim(self) -> None:
        """Keeps the receipts for a log. The latest batch may be in use, and the others are not."""
        self.is_wanted = self._is_claimed = True
        self._delivered, self._peeked = [], self._delivered[-1:]

    def add(self, receipt: Receipt | None) -> None:
        """Records that the trainer has got a batch. After a peek, it may get the same one again."""
        if receipt and self.is_wanted and [receipt] != self._delivered[-1:]:
            self._delivered.append(receipt)
            if not self._is_claimed and len(self._delivered) > _BATCHES_BEFORE_LOG:
                self.is_wanted, self._delivered = False, []

    def mark_peeked(self, receipt: Receipt | None) -> None:
        """Records that a batch was the only one of its iterator, and so probably no step's."""
        if [receipt] == self._delivered[-1:]:
            self._peeked = [self._delivered.pop()]

    def take(self, count: int | None = None) -> list[Receipt]:
        """Removes and returns the oldest `count` receipts, or by default all."""
        taken = self._delivered[:count]
        del self._delivered[:count]
        peeked, self._peeked = self._peeked, []
        return taken or peeked
