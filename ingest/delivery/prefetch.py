"""Runs a generator a few items ahead of its consumer, in a thread."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Generic, TypeVar

T = TypeVar("T")


class OnDemand(Generic[T]):
    """Has a `Prefetcher`'s interface, and runs the generator in its consumer's thread."""

    depth = 0

    def __init__(self, items: Iterator[T], interrupt: Callable[[], None]) -> None:
        self._items, self._interrupt = items, interrupt

    def __next__(self) -> T:
        return next(self._items)

    def close(self) -> None:
        self._items = iter(())
        self._interrupt()


class Prefetcher(Generic[T]):
    def __init__(
        self,
        items: Generator[T, None, None],
        depth: int,
        interrupt: Callable[[], None],
        head_start_s: float,
    ) -> None:
        """`interrupt` makes `items` stop waiting for its next one.

        The first item is held until `depth` more are ready, for at most `head_start_s`.
        """
        self._depth, self._interrupt, self._head_start_s = depth, interrupt, head_start_s
        self._changed = threading.Condition()
        self._ready: deque[T] = deque()
        self._first_at: float | None = None  # When the first item came.
        self._started = self._closed = False
        self._end: BaseException | None = None  # What to raise after the last item.
        self._thread = threading.Thread(target=self._fill, args=[items], daemon=True)
        self._thread.start()

    @property
    def depth(self) -> int:
        return len(self._ready)

    def __next__(self) -> T:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._end)
            if not self._started and self._first_at is not None:
                left_s = self._first_at + self._head_start_s - time.monotonic()
                self._changed.wait_for(lambda: self.depth > self._depth or self._end, left_s)
                self._started = True
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()
            end = self._end
        self.close()
        raise end or StopIteration

    def close(self) -> None:
        """Ends the iteration, also for a consumer that is waiting in another thread."""
        with self._changed:
            self._closed, self._end = True, StopIteration()
            self._ready.clear()
            self._changed.notify_all()
        self._interrupt()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=5)

    def _fill(self, items: Generator[T, None, None]) -> None:
        end: BaseException = StopIteration()
        try:
            with closing(items):
                for item in items:
                    with self._changed:
                        if not self._closed:
                            self._ready.append(item)
                        self._first_at = self._first_at or time.monotonic()
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: self.depth <= self._depth)
                    if self._closed:
                        return
        except BaseException as error:
            end = error
        with self._changed:
            self._end = self._end or end
            self._changed.notify_all()
