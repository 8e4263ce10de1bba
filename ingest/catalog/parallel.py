"""Runs work that reads for each dataset of a mixture: in threads, with retries, once a node."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import pyarrow as pa
import xxhash

from ingest.catalog.catalog import Catalog
from ingest.config import Config
from ingest.errors import IngestError
from ingest.storage.files import Store
from ingest.storage.once_per_node import once_per_node
from ingest.storage.retries import retrying

logger = logging.getLogger("ingest")
T = TypeVar("T")
# One event for each `for_each_dataset` that the current call is within. It is set when that ends.
_ended: ContextVar[tuple[threading.Event, ...]] = ContextVar("ended", default=())
# Ranks may differ in these settings, which opening does not read.
_PER_RANK: Any = {"sample": {"transforms"}, "loader": {"seed", "batch_size"}, "train": True}


def _is_remote(config: Config) -> bool:
    return any(Store(dataset.path).is_remote for dataset in config.mixture.datasets)


def io_map(config: Config) -> Callable[..., Iterator[Any]]:
    """Returns a `map` for reads. It uses threads for remote data, as they only slow a disk down."""
    remote = _is_remote(config)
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


def shared_by_ranks(subject: Config | Catalog, work: Callable[[], T], *arguments: object) -> T:
    """Returns the result of `work`, which only one of the node's ranks runs.

    `work` may read the storage. Apart from that, it must depend only on `subject` and `arguments`.
    Every rank logs its warnings, since many trainers show only those of rank 0.
    """
    config = subject.config if isinstance(subject, Catalog) else subject
    has_run = False

    def key() -> object:
        opened = [
            (
                d.store.run_id,
                [*d.bindings],
                xxhash.xxh3_64_digest(d.selection.episode_slots.tobytes()),
            )
            for d in (subject.datasets if isinstance(subject, Catalog) else ())
        ]
        settings = config.model_dump(exclude=_PER_RANK)
        return settings, os.getcwd(), opened, arguments, logger.isEnabledFor(logging.WARNING)

    def run() -> tuple[T, list[tuple[int, str]]]:
        nonlocal has_run
        has_run, logged = True, []

        def note(record: logging.LogRecord) -> bool:
            logged.append((record.levelno, record.getMessage()))
            return True

        logger.addFilter(note)
        try:
            return work(), logged
        finally:
            logger.removeFilter(note)

    # A rank that is too late for local files finds them in the page cache.
    result, messages = once_per_node(run, key, config.loader.stall_timeout_s, _is_remote(config))
    for level, message in () if has_run else messages:
        logger.log(level, "%s", message)
    return result


def for_each_dataset_once(config: Config, work: Callable[[int], T], *arguments: object) -> list[T]:
    """Does what `for_each_dataset` does, as `shared_by_ranks` runs it."""
    return shared_by_ranks(config, lambda: for_each_dataset(config, work), *arguments)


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
