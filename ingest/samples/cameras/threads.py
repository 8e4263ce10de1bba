"""Spreads the work of one block over threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")


class BlockCancelled(Exception):
    """The block was abandoned half made, since nobody will read it."""


class BlockThreads:
    """A thread pool that queues nothing.

    Python finishes every queued call before it exits. Here the caller hands out one call at a time,
    so an exit, an error or a cancelled block waits only for the calls that are running.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count, "ingest-decode") if count > 1 else None
        self._is_closed = False

    def for_each(self, function: Callable[[T], object], items: Iterable[T]) -> None:
        """Calls `function` on each item. Only the calling thread iterates `items`.

        Raises:
            BlockCancelled: The pool was closed.
        """
        if self._pool is None:
            for item in items:
                function(item)
            return
        running: set[Future[object]] = set()
        try:
            for item in items:
                if len(running) == self.count:
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    for future in done:
                        future.result()
                try:
                    running.add(self._pool.submit(function, item))
                except RuntimeError as error:
                    if "shutdown" not in str(error):  # The system may be out of threads.
                        raise
                    if self._is_closed:
                        raise BlockCancelled from None
                    # All pools refuse work once the main thread has ended, though another thread
                    # may go on training.
                    function(item)
        finally:
            wait(running)
        for future in running:
            future.result()

    def close(self) -> None:
        """Lets the threads end after their current calls, and does not wait for that."""
        self._is_closed = True
        if self._pool:
            self._pool.shutdown(wait=False)
