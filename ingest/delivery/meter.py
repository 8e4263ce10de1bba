"""A reader's running totals, for monitors that show them outside the process."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from ingest.delivery.rank import find_rank
from ingest.delivery.receipts import Receipts
from ingest.samples.report import Report


class Meter:
    """Totals that only grow, unlike `Stats`. The trainer's thread writes, and any thread reads."""

    def __init__(self, split: str, receipts: Receipts) -> None:
        self.split, self._receipts = split, receipts
        self.samples = self.skipped = self.queue_depth = self.workers = 0
        self.frames = 0, 0  # All that have been made, and those that came from the frame cache.
        self._waits: tuple[float, float | None] = 0.0, None  # Past ones, and the current's start.

    @property
    def rank(self) -> int:
        origin = self._receipts.origin
        return origin.rank if origin else find_rank().number or 0

    @property
    def wait_s(self) -> float:
        """The time that the trainer has waited, up to now if it is still waiting."""
        total, since = self._waits
        return total if since is None else total + time.perf_counter() - since

    def start_waiting(self) -> None:
        self._waits = self._waits[0], time.perf_counter()

    def stop_waiting(self) -> float:
        """Ends a wait, and returns its length."""
        before, self._waits = self._waits[0], (self.wait_s, None)
        return self._waits[0] - before

    def add_report(self, report: Report) -> None:
        self.frames = self.frames[0] + report.frames, self.frames[1] + report.cached_frames
        self.skipped += sum(len(skipped.positions) for skipped in report.skipped)


# Each is entered with a reader's meter when the reader starts, and left when it is closed.
monitors: list[Callable[[Meter], AbstractContextManager[None]]] = []
