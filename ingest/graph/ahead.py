"""Runs a generator a few items ahead of its consumer, in a thread."""

import queue
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Ahead(Generic[T]):
    def __init__(
        self, items: Generator[T, None, None], depth: int, interrupt: Callable[[], None]
    ) -> None:
        """`interrupt` makes `items` stop waiting for its next one."""
        self._interrupt = interrupt
        self._queue: queue.Queue[Any] = queue.Queue(depth)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._fill, args=[items], daemon=True)
        self._thread.start()

    @property
    def depth(self) -> int:
        return self._queue.qsize()

    def __next__(self) -> T:
        if self._closed.is_set():
            raise StopIteration
        item: T | BaseException = self._queue.get()
        if isinstance(item, BaseException):
            self.close()
            raise item
        return item

    def close(self) -> None:
        self._closed.set()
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
                for item in items:
                    self._queue.put(item)
                    if self._closed.is_set():
                        return
        except BaseException as error:
            end = error
        self._queue.put(end)
