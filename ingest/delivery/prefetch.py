"""Runs a generator a few items ahead of its consumer, in a thread."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Generic, TypeVar

from ingest.samples.demand import Demand

T = TypeVar("T")
# A signal that comes just before a lock blocks does not wake it, and is handled only afterwards.
_SIGNAL_CHECK_S = 0.5


class OnDemand(Generic[T]):
    """A stand-in for `Prefetcher` with no thread: it makes each item when that is asked for."""

    depth = 0
    was_interrupted = False  # An interrupt ends the generator, so nothing can continue after it.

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
        has_room: Callable[[Sequence[T]], bool],
        interrupt: Callable[[], None],
        demand: Demand,
    ) -> None:
        """Starts the thread.

        Args:
            has_room: Takes the items that are ready, and returns whether to make another.
            interrupt: Called by `close`, to wake `items` if it is blocked.
            demand: Records when the consumer waits.
        """
        self._has_room, self._interrupt, self._demand = has_room, interrupt, demand
        self._changed = threading.Condition()
        self._ready: deque[T] = deque()
        self._closed = False
        # Whether a KeyboardInterrupt ended the last `next` while it waited, so no item was lost.
        self.was_interrupted = False
        self._end: BaseException | None = None  # What to raise after the last item.
        self._thread = threading.Thread(target=self._produce, args=[items], daemon=True)
        self._thread.start()

    @property
    def depth(self) -> int:
        """The number of items that are ready."""
        return len(self._ready)

    def __next__(self) -> T:
        """Blocks until an item is ready, and returns it."""
        with self._changed:
            self.was_interrupted = False
            if not (self._ready or self._end):
                self._wait()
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

    def _wait(self) -> None:
        """Waits, with the lock held, for an item or the end."""
        try:
            self._demand.start_waiting()
            while not (self._ready or self._end):
                self._changed.wait(_SIGNAL_CHECK_S)
        except KeyboardInterrupt:
            self.was_interrupted = True
            raise
        finally:
            self._demand.stop_waiting()

    def _produce(self, items: Generator[T, None, None]) -> None:
        """Fills the queue, in the thread, until the items end or fail, or `close` is called."""
        end: BaseException = StopIteration()
        try:
            with closing(items):
                for item in items:
                    with self._changed:
                        if not self._closed:
                            self._ready.append(item)
                        del item  # Or it would stay in memory while the next one is made.
                        # This is recorded before the consumer wakes, so that the source never takes
                        # it for waiting when an item is ready.
                        self._demand.stop_waiting()
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: self._has_room(self._ready))
                    if self._closed:
                        return
        except BaseException as error:
            end = error
        with self._changed:
            self._end = self._end or end
            self._changed.notify_all()
