"""Lets Ctrl-C, which only the main thread receives, stop rules that other threads evaluate."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


@contextmanager
def cancellable(work: Callable[[int], T]) -> Iterator[Callable[[int], T]]:
    """Wraps `work` for a thread pool. Rules that still run when the block is left are cancelled."""
    event = threading.Event()

    def wrapped(number: int) -> T:
        token = _cancelled.set(event)
        try:
            return work(number)
        finally:
            _cancelled.reset(token)

    try:
        yield wrapped
    finally:
        event.set()


def raise_if_cancelled() -> None:
    if (event := _cancelled.get()) and event.is_set():
        raise CancelledError
