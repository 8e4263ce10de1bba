"""Runs a generator a few items ahead of its consumer, in a thread."""

import queue
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Ahead(Generic[T]):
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
        self._interrupt = interrupt
        self._started = threading.Event()
        self._head_start = threading.Timer(head_start_s, self._started.set)
        self._head_start.daemon = True
        self._queue: queue.Queue[Any] = queue.Queue(depth)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._fill, args=[items], daemon=True)
        self._thread.start()

    @property
    def depth(self) -> int:
        return self._queue.qsize()

    def __next__(self) -> T:
        self._started.wait()
        if self._closed.is_set():
            raise StopIteration
        item: T | BaseException = self._queue.get()
        if isinstance(item, BaseException):
            self.close()
            raise item
        return item

    def close(self) -> None:
        self._closed.set()
        self._head_start.cancel()
        self._started.set()
        self._interrupt()
        with suppress(queue.Empty):
            while True:
                self._queue.get_nowait()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=5)

    def _fill(self, items: Generator[T, None, None]) -> None:
        end: BaseException = StopIteration()
        try:
            with closing(items):
                for before, item in enumerate(items):
                    if before == 0:
                        self._head_start.start()
                    elif before == self._queue.maxsize:
                        self._started.set()
                    self._queue.put(item)
                    if self._closed.is_set():
                        return
        except BaseException as error:
            end = error
        self._started.set()
        self._queue.put(end)
