"""Runs a generator a few items ahead of its consumer, in a thread."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Generic, TypeVar

T = TypeVar("T")


class OnDemand(Generic[T]):
    """A stand-in for `Prefetcher` with no thread: it makes each item when that is asked for."""

    depth = 0

    def __init__(self, items: Iterator[T], interrupt: Callable[[], None]) -> None:
        self._items, self._interrupt = items, interrupt

    def __next__(self) -> T:
        return next(self._items)

    def close(self) -> None:
        self._items = iter(())
        self._interrupt()


class Prefetcher(Generic[T]):
    """Iterates a generator in a thread. Its exception is raised after the items before it."""

    def __init__(
        self,
        items: Generator[T, None, None],
        max_depth: int,
        interrupt: Callable[[], None],
        warm_up_s: float,
    ) -> None:
        """Starts the thread.

        Args:
            max_depth: The thread pauses while more items than this are ready.
            interrupt: Called by `close`, to wake `items` if it is blocked.
            warm_up_s: The first item is held back until the queue is full, for at most this long.
        """
        self._max_depth, self._interrupt, self._warm_up_s = max_depth, interrupt, warm_up_s
        self._changed = threading.Condition()
        self._ready: deque[T] = deque()
        self._first_at: float | None = None  # When the first item came.
        self._is_warm = self._closed = False
        self._end: BaseException | None = None  # What to raise after the last item.
        self._thread = threading.Thread(target=self._produce, args=[items], daemon=True)
        self._thread.start()

    @property
    def depth(self) -> int:
        """The number of items that are ready."""
        return len(self._ready)

    def __next__(self) -> T:
        """Blocks until an item is ready, and returns it. The first call waits for the warm-up."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._end)
            if not self._is_warm and self._first_at is not None:
                left_s = self._first_at + self._warm_up_s - time.monotonic()
                self._changed.wait_for(lambda: self.depth > self._max_depth or self._end, left_s)
                self._is_warm = True
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()
            end = self._end
        self.close()
        raise end or StopIteration

    def close(self) -> None:
        """Ends the iteration, even for a consumer that waits in another thread. Thread-safe."""
        with self._changed:
            self._closed, self._end = True, StopIteration()
            self._ready.clear()
            self._changed.notify_all()
        self._interrupt()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=5)

    def _produce(self, items: Generator[T, None, None]) -> None:
        """Fills the queue, in the thread, until the items end or fail, or `close` is called."""
        end: BaseException = StopIteration()
        try:
            with closing(items):
                for item in items:
                    with self._changed:
                        if not self._closed:
                            self._ready.append(item)
                        self._first_at = self._first_at or time.monotonic()
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: self.depth <= self._max_depth)
                    if self._closed:
                        return
        except BaseException as error:
            end = error
        with self._changed:
            self._end = self._end or end
            self._changed.notify_all()
