"""The consumer's side of a running graph, which yields its blocks to `delivery/`."""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.data import DataIterator
from ray.exceptions import RayActorError, RayError

from ingest.errors import LostWorkerError
from ingest.graph.cluster import health, interpreter_exit, ray_internals
from ingest.graph.cluster.failures import unwrap_error
from ingest.graph.messages import Event, ExecutionKey, Status
from ingest.graph.tables import to_block
from ingest.samples.block import Block
from ingest.samples.demand import Demand
from ingest.samples.report import Report

_END_OF_DATA, _STOPPED = object(), object()
_SHUTDOWN_TIMEOUT_S = 5.0


class Execution:
    """A running Ray dataset as a `BlockSource`. It starts at once, and can be iterated once.

    One queue, the inbox, merges all that the consumer waits for: blocks from a thread that iterates
    the dataset, the coordinator's answers to polls, errors, and markers for the end.
    """

    prefetches = True

    def __init__(
        self,
        iterator: DataIterator,
        coordinator: ActorHandle,
        key: ExecutionKey | None,
        stall_timeout_s: float,
    ) -> None:
        """Starts iterating. `coordinator` and `key` are None if `ingest.stream` was not used."""
        self._coordinator, self._key, self._timeout_s = coordinator, key, stall_timeout_s
        self._is_run_by_ingest = key is not None and key.is_run_by_ingest
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._block_slot = threading.Semaphore(1)  # The inbox holds one block at most.
        self._stopped, self.demand = False, Demand()
        self._ray_failure: LostWorkerError | None = None  # Once set, no actor may be called.
        health.on_failure(self._on_ray_failure)
        if key and not self._is_run_by_ingest:
            ray.get(coordinator.subscribe.remote(key.channel))
        self._thread = threading.Thread(target=self._receive_blocks, args=[iterator], daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        """Whether the graph still has its workers."""
        return not self._stopped and self._thread.is_alive()

    @property
    def workers(self) -> int:
        """0, since the pool of a dataset that the user built may be in another process."""
        return 0

    @property
    def max_workers(self) -> int:
        return 0

    def __iter__(self) -> Iterator[Block]:
        """Yields the blocks. An `IngestError` that Ray has wrapped is raised unwrapped."""
        try:
            yield from self._read_inbox()
        except Exception as error:
            if self._stopped:
                return
            if cause := self._ray_failure or unwrap_error(error):
                raise cause from None
            if isinstance(error, RayActorError):
                raise LostWorkerError(
                    "A process of the stream was lost, and Ray could not restart it. Resume from "
                    f"the data state. Ray says: {str(error).strip().splitlines()[-1]}"
                ) from error
            raise

    def stop(self) -> None:
        """Ends the iteration and frees the workers. Thread-safe.

        A dataset that is split among several consumers runs on until all of them have stopped.
        """
        if self._stopped:
            return
        self._stopped = True
        self._block_slot.release()
        self._inbox.put(_STOPPED)
        if self._key and self._is_run_by_ingest and ray.is_initialized() and not self._ray_failure:
            with suppress(RayError):
                self._coordinator.stop.remote(self._key.channel)
        if self._thread is not threading.current_thread():
            self._thread.join(_SHUTDOWN_TIMEOUT_S)

    def _interrupt(self) -> None:
        """Wakes both threads at the interpreter's exit, without waiting for a worker's answer."""
        self._stopped = True
        self._block_slot.release()
        self._inbox.put(_STOPPED)
        ray_internals.interrupt_executors()

    def _on_ray_failure(self, error: LostWorkerError) -> None:
        """Wakes the consumer with `error`. It is called when Ray's GCS or raylet has died."""
        self._ray_failure = error
        self._inbox.put(error)

    def _receive_blocks(self, iterator: DataIterator) -> None:
        """Moves blocks from Ray's iterator to the inbox, in a thread, until the end or `stop`.

        Closing that iterator is what makes Ray shut down the graph and its workers.
        """
        try:
            batches = iterator.iter_batches(
                batch_size=None, prefetch_batches=0, batch_format="pyarrow"
            )
            with (
                interpreter_exit.delayed(self._interrupt, _SHUTDOWN_TIMEOUT_S),
                closing(iter(batches)) as tables,
            ):
                for table in tables:
                    self._block_slot.acquire()
                    if self._stopped:
                        break
                    self._inbox.put(to_block(table))
            self._inbox.put(_END_OF_DATA)
        except BaseException as error:
            self._inbox.put(error)

    def _read_inbox(self) -> Iterator[Block]:
        """Yields the workers' blocks, and the coordinator's events as blocks without samples.

        One poll of the coordinator is always outstanding, and it returns every few seconds. Each
        answer is the occasion to check for a stall.

        Raises:
            LostWorkerError: The coordinator reports a stall, or nothing has arrived for too long.
        """
        poll, last_progress, no_block_since_poll = self._start_poll(), time.monotonic(), False
        while (message := self._inbox.get()) is not _END_OF_DATA:
            if message is _STOPPED:
                return
            if isinstance(message, BaseException):
                raise message
            if isinstance(message, Block):
                self._block_slot.release()
                yield message
                last_progress, no_block_since_poll = time.monotonic(), False
                continue
            if self._ray_failure:
                raise self._ray_failure
            status: Status = message.result()
            poll = self._start_poll()
            yield from _events_to_blocks(status.events)
            # After a user's `limit`, Ray ends the workers on purpose while blocks still arrive. So
            # in a user's dataset, lost workers are an error only once the blocks stop too.
            if status.stall_error and (self._is_run_by_ingest or no_block_since_poll):
                raise status.stall_error
            if status.events or (status.is_idle and self._is_run_by_ingest):
                last_progress = time.monotonic()
            if time.monotonic() - last_progress > self._timeout_s:
                raise LostWorkerError(
                    f"No block has come for {self._timeout_s:g} s. The workers, or an operator of "
                    "your own, may wait for CPUs, which `ray status` shows on a cluster. If they "
                    "are only slow to start, raise loader.stall_timeout_s."
                )
            no_block_since_poll = True
        if self._key:  # The last events are in the outstanding poll, or still in the coordinator.
            self._coordinator.interrupt_poll.remote(self._key.channel)
            final_poll = self._coordinator.poll.remote(self._key.channel, self._timeout_s, False)
            for reference in (poll, final_poll):
                yield from _events_to_blocks(ray.get(reference).events)

    def _start_poll(self) -> "ray.ObjectRef | None":
        """Starts a long poll of the coordinator, if any. Its future enters the inbox when done."""
        if self._key is None:
            return None
        poll = self._coordinator.poll.remote(self._key.channel, self._timeout_s, True)
        poll.future().add_done_callback(self._inbox.put)
        return poll


def _events_to_blocks(events: list[Event]) -> Iterator[Block]:
    """Yields a block without samples for each report or epoch size, and raises any error."""
    for event in events:
        if event.error:
            raise event.error
        if event.report or event.epoch_size is not None:
            report = Report.model_validate_json(event.report or "{}")
            yield Block({}, report, event.epoch, event.epoch_size)
