"""A running graph, as a source of blocks: its tables, merged with the gate's news."""

import queue
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import psutil
import ray
from ray.data import DataContext, DataIterator
from ray.exceptions import RayActorError, RayError

from ingest.delivery.rank import find_rank
from ingest.errors import LostWorkerError
from ingest.graph.build import Graph, build
from ingest.graph.cluster import health
from ingest.graph.cluster.allowance import cores_of
from ingest.graph.cluster.failures import unwrap_error
from ingest.graph.cluster.pool import plan_pool
from ingest.graph.cluster.resources import look_at_cluster
from ingest.graph.cluster.start import connect_rank, is_own_ray
from ingest.graph.gate import shared_gate
from ingest.graph.messages import Address, News, Notice
from ingest.graph.tables import to_block
from ingest.plan.work import Work
from ingest.samples.block import Block
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report

_END, _STOP = object(), object()
_SHUTDOWN_S = 5.0
# Executions of this process whose workers hold CPUs, or are about to.
_reserving: "weakref.WeakSet[Execution]" = weakref.WeakSet()


def start(
    pipeline: Pipeline,
    work: Work,
    block_size: int,
    world_size: int = 1,
    *,
    is_refillable: bool = False,
    context: DataContext | None = None,
) -> "Execution":
    """Starts a graph for one of `world_size` ranks, with its share of what is free now.

    Ranks that start at different moments would race for CPUs, so with several, none reserves any.
    Each then sees the same CPUs free, and gets the same share.
    """
    # A loader that one rank reads alone still shares the machine with the other ranks.
    world_size = max(world_size, find_rank().world_size)
    connect_rank(world_size)
    pool = plan_pool(
        look_at_cluster(world_size),
        pipeline.catalog.config.loader,
        sharers=1 if is_own_ray() else world_size,
        may_reserve=world_size == 1 and not _reserving,
        max_blocks=None if is_refillable else work.max_blocks,
    )
    cores = cores_of(psutil.Process()) if is_own_ray() else None
    graph = Graph(pipeline, work, block_size, pool, shared_gate(), cores)
    return run(graph, context or DataContext.get_current(), is_refillable=is_refillable)


def run(graph: Graph, context: DataContext, *, is_refillable: bool = False) -> "Execution":
    """Starts a graph that this process alone will read, with no operator of the user's after it."""
    name = uuid.uuid4().hex
    address = Address(name, name, is_refillable)
    timeout_s = graph.pipeline.catalog.config.loader.stall_timeout_s
    execution = Execution(build(graph, address, context).iterator(), graph.gate, address, timeout_s)
    execution.workers = graph.pool.size
    if graph.pool.cpus:
        _reserving.add(execution)
    return execution


class Execution:
    """Iterate it once. Ray's errors come out as ours, where one of ours is behind them."""

    workers = 0  # That its pool starts with, if the graph is ours.

    def __init__(
        self, tables: DataIterator, gate: Any, address: Address | None, stall_timeout_s: float
    ) -> None:
        """`address` is None for a dataset that is not one of our streams, and so has no gate."""
        self._gate, self._address, self._timeout_s = gate, address, stall_timeout_s
        self._is_own = address is not None and address.has_own_reader
        self._arrivals: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._room = threading.Semaphore(1)  # For one table that has not been taken yet.
        self._stopped = False
        self._loss: LostWorkerError | None = None  # Once Ray has died, the gate's handle is void.
        health.on_loss(self._note_loss)
        if address and not self._is_own:
            ray.get(gate.listen.remote(address.channel))
        self._pump = threading.Thread(target=self._pass_on, args=[tables], daemon=True)
        self._pump.start()

    def __iter__(self) -> Iterator[Block]:
        try:
            yield from self._blocks()
        except Exception as error:
            if self._stopped:
                return
            if cause := self._loss or unwrap_error(error):
                raise cause from None
            if isinstance(error, RayActorError):
                raise LostWorkerError(
                    "A process of the stream was lost, and Ray could not restart it. Resume from "
                    f"the data state. Ray says: {str(error).strip().splitlines()[-1]}"
                ) from error
            raise

    def refill(self, work: Work) -> bool:
        """Gives the graph another epoch. False if it cannot take one, or has been lost."""
        with suppress(RayActorError):
            return not self._loss and ray.get(self._gate.refill.remote(self._address, work))
        return False

    def stop(self) -> None:
        """From any thread. A graph that others read too goes on until they have all stopped."""
        if self._stopped:
            return
        self._stopped = True
        _reserving.discard(self)
        self._room.release()
        self._arrivals.put(_STOP)
        if self._address and self._is_own and ray.is_initialized() and not self._loss:
            with suppress(RayError):
                self._gate.stop.remote(self._address.channel)
        if self._pump is not threading.current_thread():
            self._pump.join(_SHUTDOWN_S)

    def _note_loss(self, error: LostWorkerError) -> None:
        self._loss = error
        self._arrivals.put(error)

    def _pass_on(self, source: DataIterator) -> None:
        """Runs in a thread. Leaving Ray's iterator is what ends the graph and its workers."""
        try:
            tables = source.iter_batches(
                batch_size=None, prefetch_batches=0, batch_format="pyarrow"
            )
            with closing(iter(tables)) as arriving:
                for table in arriving:
                    self._room.acquire()
                    if self._stopped:
                        break
                    self._arrivals.put(to_block(table))
            self._arrivals.put(_END)
        except BaseException as error:
            self._arrivals.put(error)
        finally:
            _reserving.discard(self)

    def _blocks(self) -> Iterator[Block]:
        news, waiting_since, is_starved = self._listen(), time.monotonic(), False
        while (arrival := self._arrivals.get()) is not _END:
            if arrival is _STOP:
                return
            if isinstance(arrival, BaseException):
                raise arrival
            if isinstance(arrival, Block):
                self._room.release()
                yield arrival
                waiting_since, is_starved = time.monotonic(), False
                continue
            if self._loss:
                raise self._loss
            heard: News = arrival.result()
            news = self._listen()
            yield from _as_blocks(heard.notices)
            # Behind a user's `limit`, the workers are gone on purpose while blocks still arrive.
            if heard.trouble and (self._is_own or is_starved):
                raise heard.trouble
            if heard.notices or (heard.is_idle and self._is_own):
                waiting_since = time.monotonic()
            self._refuse_to_wait_longer(waiting_since)
            is_starved = True
        if self._address:  # The last notices may be in the answer that is under way, or after it.
            self._gate.nudge.remote(self._address.channel)
            for last in (
                news,
                self._gate.news.remote(self._address.channel, self._timeout_s, False),
            ):
                yield from _as_blocks(ray.get(last).notices)

    def _listen(self) -> Any:
        if self._address is None:
            return None
        news = self._gate.news.remote(self._address.channel, self._timeout_s, True)
        news.future().add_done_callback(self._arrivals.put)
        return news

    def _refuse_to_wait_longer(self, since: float) -> None:
        if time.monotonic() - since > self._timeout_s:
            raise LostWorkerError(
                f"No block has come for {self._timeout_s:g} s. The workers, or an operator of your "
                "own, may wait for CPUs, which `ray status` shows on a cluster. If they are only "
                "slow to start, raise loader.stall_timeout_s."
            )


def _as_blocks(notices: list[Notice]) -> Iterator[Block]:
    for notice in notices:
        if notice.error:
            raise notice.error
        if notice.report or notice.epoch_size is not None:
            report = Report.model_validate_json(notice.report or "{}")
            yield Block({}, report, notice.epoch, notice.epoch_size)
