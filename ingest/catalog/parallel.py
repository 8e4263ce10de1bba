"""Runs work that reads for each dataset of a mixture: in threads, with retries."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import pyarrow as pa

from ingest.config import Config
from ingest.errors import IngestError
from ingest.storage.files import Store
from ingest.storage.retries import retrying

T = TypeVar("T")
# One event for each `for_each_dataset` that the current call is within. It is set when that ends.
_ended: ContextVar[tuple[threading.Event, ...]] = ContextVar("ended", default=())


def io_map(config: Config) -> Callable[..., Iterator[Any]]:
    """Returns a `map` for reads. It uses threads for remote data, as they only slow a disk down."""
    remote = any(Store(dataset.path).is_remote for dataset in config.mixture.datasets)
    threads = config.loader.read_threads or (32 if remote else 1)
    if remote:  # Arrow gives an S3 client only as many connections as it has I/O threads, or 25.
        pa.set_io_thread_count(max(threads, pa.io_thread_count()))
    return ThreadPoolExecutor(threads).map if threads > 1 else map


def for_each_dataset(config: Config, work: Callable[[int], T]) -> list[T]:
    """Calls `work(number)` for each dataset, and retries it while the storage fails."""
    ended, context = threading.Event(), copy_context()
    context.run(_ended.set, (*_ended.get(), ended))

    def task(number: int) -> T:
        return context.copy().run(retrying(config.loader.retry_s), work, number)

    try:
        return list(io_map(config)(task, range(len(config.mixture.datasets))))
    finally:
        ended.set()


def raise_if_cancelled() -> None:
    """Raises `CancelledError` if the `for_each_dataset` around this call has ended.

    So Ctrl-C, which only the main thread receives, also stops the rules that others evaluate.
    """
    if any(event.is_set() for event in _ended.get()):
        raise CancelledError


@contextmanager
def naming_dataset(name: str) -> Iterator[None]:
    """Prefixes the message of any `IngestError` with the dataset's name."""
    try:
        yield
    except IngestError as error:
        raise error.with_context(f"Dataset {name!r}: ") from None
