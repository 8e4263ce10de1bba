"""Tells a source of blocks when the trainer waits for it."""

import threading
import time


class Demand:
    """A clock that runs while the trainer waits on an empty prefetch queue. Thread-safe."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiter: threading.Thread | None = None
        self._since, self._past_s, self._is_closed = 0.0, 0.0, False

    @property
    def wait_s(self) -> float:
        """The seconds that the trainer has waited so far, including a wait in progress."""
        with self._changed:
            return self._past_s + (time.monotonic() - self._since if self._waiter else 0.0)

    def start_waiting(self) -> None:
        """Records that the calling thread is about to block until a batch is ready."""
        with self._changed:
            self.stop_waiting()
            self._waiter, self._since = threading.current_thread(), time.monotonic()
            self._changed.notify_all()

    def stop_waiting(self) -> None:
        """Records that the wait, if there is one, is over."""
        with self._changed:
            self._past_s, self._waiter = self.wait_s, None

    def next_waiter(self) -> threading.Thread | None:
        """Blocks until a thread waits for a batch, and returns it. Returns None after `close`."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiter or self._is_closed)
            return None if self._is_closed else self._waiter

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
