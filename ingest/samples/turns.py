"""Lets a worker's two threads take turns at its one CPU."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """Two blocks that decoded at once would both finish late, and use a core that is not theirs.

    In an ordered stream the earlier block goes first, even if the later one is read sooner, since
    the trainer cannot use the later one until it has the earlier.

    But a block may be stuck, in a user's hook for instance. So the other waits for its turn only
    twice as long as a block usually takes, and then goes ahead anyway.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_taken = False
        self._places: dict[int, int] = {}  # Of the blocks that are in line, by their threads.
        self._usual_s = 0.05  # Per sample. This is a generous guess, until there is a measurement.

    @contextmanager
    def in_line(self, place: int) -> Iterator[None]:
        """Meanwhile, threads that have a later place wait for this one."""
        with self._changed:
            self._places[threading.get_ident()] = place
        try:
            yield
        finally:
            with self._changed:
                del self._places[threading.get_ident()]
                self._changed.notify_all()

    @contextmanager
    def take(self, samples: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(self._is_my_turn, 0.2 + 2 * self._usual_s * samples)
            has_turn, self._is_taken = not self._is_taken, True
        start = time.perf_counter()
        try:
            yield
            self._usual_s = min((time.perf_counter() - start) / max(samples, 1), 2 * self._usual_s)
        finally:
            if has_turn:
                with self._changed:
                    self._is_taken = False
                    self._changed.notify_all()

    def _is_my_turn(self) -> bool:
        place = self._places.get(threading.get_ident())
        is_first = place is None or place == min(self._places.values())
        return is_first and not self._is_taken
