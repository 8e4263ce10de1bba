"""Lets Ctrl-C, which only the main thread receives, stop rules that other threads evaluate."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
_cancelled: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancelled", default=())


@contextmanager
def cancellable(work: Callable[[int], T]) -> Iterator[Callable[[int], T]]:
    """Wraps `work` for a thread pool. Rules that still run when the block is left are cancelled."""
    event, outer = threading.Event(), _cancelled.get()

    def wrapped(number: int) -> T:
        token = _cancelled.set((*outer, event))
        try:
            return work(number)
        finally:
            _cancelled.reset(token)

    try:
        yield wrapped
    finally:
        event.set()


def raise_if_cancelled() -> None:
    """Raises `CancelledError` if the `cancellable` block around this call has been left."""
    if any(event.is_set() for event in _cancelled.get()):
        raise CancelledError
