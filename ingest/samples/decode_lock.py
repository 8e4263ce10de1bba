"""A lock that lets only one of a worker's two threads decode at a time."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class DecodeLock:
    """A lock with priorities and a timeout, since a worker has two threads but one CPU.

    Two blocks that decoded at once would both finish late, and would use another worker's core. If
    blocks are ordered, the earlier one goes first even if the later one is read sooner, since the
    trainer needs the earlier one first.

    A block may be stuck, in a user's hook for instance. So the other waits for only twice the time
    that a block usually takes, and then proceeds without the lock.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_held = False
        self._priorities: dict[int, int] = {}  # Block numbers, by thread id.
        self._sample_s = 0.05  # Seconds per sample: a generous guess, until it is measured.

    @contextmanager
    def priority(self, number: int) -> Iterator[None]:
        """Gives this thread, within the context, priority over threads with a higher `number`."""
        with self._changed:
            self._priorities[threading.get_ident()] = number
        try:
            yield
        finally:
            with self._changed:
                del self._priorities[threading.get_ident()]
                self._changed.notify_all()

    @contextmanager
    def hold(self, samples: int) -> Iterator[None]:
        """Holds the lock to decode `samples` samples, or proceeds without it after a timeout."""
        with self._changed:
            self._changed.wait_for(self._can_acquire, 0.2 + 2 * self._sample_s * samples)
            acquired, self._is_held = not self._is_held, True
        start = time.perf_counter()
        try:
            yield
            self._sample_s = min(
                (time.perf_counter() - start) / max(samples, 1), 2 * self._sample_s
            )
        finally:
            if acquired:
                with self._changed:
                    self._is_held = False
                    self._changed.notify_all()

    def _can_acquire(self) -> bool:
        """Returns whether the lock is free, and no thread has priority over this one."""
        number = self._priorities.get(threading.get_ident())
        is_first = number is None or number == min(self._priorities.values())
        return is_first and not self._is_held
