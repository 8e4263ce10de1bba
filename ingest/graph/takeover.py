"""Makes the first blocks in the trainer's process, until the graph's workers take over.

Ray and its workers need many seconds to start, and the first batch needs a fraction of one. So a
thread makes blocks in the plan's order, while another starts the graph *on hold*: its workers come
up, but get no work. When they are ready, this process keeps the next few blocks for itself, and
releases the graph on all the blocks after those:

    this process:   0a 0b 1  2  3 | 4  5              0a is only one batch.
    the graph:      starting …    | 6  7  8  9 …      Delivered after 5, by when some are ready.

Nothing here imports Ray.
"""

import functools
import itertools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from typing import Protocol

from ingest import node_limits
from ingest.errors import LostWorkerError
from ingest.graph.cluster import interpreter_exit
from ingest.graph.cluster.address import has_cluster
from ingest.graph.growth import worker_limit
from ingest.plan.work import BlockSpec, Start, Work
from ingest.samples.block import Block, PersistentSource
from ingest.samples.demand import Demand
from ingest.samples.in_process import make_block
from ingest.samples.maker import BlockCancelled, BlockMaker
from ingest.samples.pipeline import Pipeline
from ingest.samples.user_code import has_user_code, private_copy, separate_generators

logger = logging.getLogger("ingest")
_MAX_THREADS = 4  # More would mostly wait for the GIL, and take it from the trainer.
_RELEASE_S = 1.0  # About how long Ray takes to move the first tokens and blocks through a graph.
_POLL_S, _SHUTDOWN_TIMEOUT_S = 0.05, 5.0


class HeldGraph(PersistentSource, Protocol):
    """A graph whose workers start, but make nothing until it is released."""

    @property
    def is_ready(self) -> bool:
        """Whether its workers are up, or it has failed."""

    @property
    def is_running(self) -> bool:
        """Whether it has not been stopped."""

    def release(self, work: Work, start: Start) -> None:
        """Lets the workers make the blocks of `work` from `start` on."""


# Takes the first block, from which it learns a finished sample's size, and whether workers decode.
StartGraph = Callable[[Block], HeldGraph]


def local_pipeline(pipeline: Pipeline, work: Work) -> Pipeline | None:
    """Returns a copy for this process, or None if that could not make the workers' blocks."""
    loader = pipeline.catalog.config.loader
    if loader.runtime_env or loader.decode_device != "cpu" or not work.is_repeatable:
        return None
    try:
        return private_copy(pipeline)
    except Exception:  # Ray may have a serializer for it, and otherwise explains what is wrong.
        return None


class Takeover:
    """A `PersistentSource` of this process's blocks, in the plan's order, and then of a graph's."""

    prefetches = True

    def __init__(
        self,
        pipeline: Pipeline,
        work: Work,
        block_size: int,
        world_size: int,
        start_graph: StartGraph,
        is_persistent: bool = False,
    ) -> None:
        """Starts on `work`, in blocks of up to `block_size` samples. The graph starts later."""
        self.demand = Demand()
        self._pipeline, self._loader = pipeline, pipeline.catalog.config.loader
        self._start_graph, self._is_persistent = start_graph, is_persistent
        self._has_user_code = has_user_code(pipeline)
        self._threads = min(_MAX_THREADS, node_limits.cores_for_rank(world_size))
        self._worker_limit = functools.partial(worker_limit, pipeline.catalog)
        # The fields below are guarded by this condition.
        self._changed = threading.Condition()
        self._work = work
        self._specs = iter(pipeline.urgent_tasks(work, block_size))
        self._block_size, self._next = block_size, Start(work.epoch, 0)
        self._recent: deque[float] = deque(maxlen=1024)  # When the latest blocks were begun.
        self._graph: HeldGraph | None = None
        self._is_starting = self._is_released = self._has_taken_over = self._is_stopped = False
        # It holds blocks, then an error or None. Each block is made for one release of `_requests`.
        self._inbox: queue.SimpleQueue[Block | BaseException | None] = queue.SimpleQueue()
        self._requests = threading.Semaphore(0 if self._has_user_code else 1)
        self._busy_since: float | None = None
        self._needs_workers = False  # Whether this process will make no more blocks.
        self._thread = threading.Thread(target=self._make_blocks, name="ingest-first", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return not self._is_stopped

    @property
    def workers(self) -> int:
        return self._graph.workers if self._graph and self._has_taken_over else 0

    @property
    def max_workers(self) -> int:
        return self._graph.max_workers if self._graph else 0

    def __iter__(self) -> Iterator[Block]:
        while (block := self._next_block()) is not None:
            yield block
        if self._graph and self._is_released and not self._is_stopped:
            self._graph.demand, self._has_taken_over = self.demand, True
            yield from self._graph

    def start_epoch(self, work: Work) -> bool:
        """Switches to `work`. Returns False if a new source is needed for it."""
        with self._changed:
            self._work = work
            if self._graph and self._is_released:
                self._specs = iter(())
                return self._graph.start_epoch(work)
            if not work.is_repeatable:
                return False
            self._specs = iter(self._pipeline.urgent_tasks(work, self._block_size))
            self._next = Start(work.epoch, 0)
            self._changed.notify_all()
            return True

    def stop(self) -> None:
        """Ends the iteration, and stops the graph even if it is still starting. Thread-safe."""
        self._end_threads()
        if self._graph:
            self._graph.stop()
        if self._thread is not threading.current_thread():
            self._thread.join(_SHUTDOWN_TIMEOUT_S)

    def _end_threads(self) -> None:
        """Makes the consumer and both threads end soon. It does not block."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        self.demand.close()
        self._requests.release()
        self._inbox.put(None)

    def _next_block(self) -> Block | None:
        """Returns this process's next block, or None after its last. Raises if one hangs."""
        self._requests.release()
        timeout_s = self._loader.stall_timeout_s
        while True:
            try:
                message = self._inbox.get(timeout=1.0)
            except queue.Empty:
                if (since := self._busy_since) and time.monotonic() - since > timeout_s:
                    raise LostWorkerError.for_hung_block(timeout_s) from None
                continue
            if isinstance(message, BaseException):
                raise message
            return message

    # This process's blocks.

    def _make_blocks(self) -> None:
        """Makes each block that is requested, in a thread, until the graph has the rest."""
        pipeline = self._pipeline
        try:
            maker = BlockMaker(
                pipeline.catalog,
                pipeline.transforms,
                pipeline.map_sample,
                uses_caches=True,
                threads=self._threads,
                logs_skips=False,
            )
            # A thread that is inside a decoder when the interpreter exits can abort the process.
            with closing(maker), interpreter_exit.delayed(self._end_threads, _SHUTDOWN_TIMEOUT_S):
                while self._wait_for_turn() and (spec := self._next_spec()):
                    if (block := self._make_block(maker, spec)) is not None:
                        self._start_graph_if_due(block)
                        self._inbox.put(block)
                    else:
                        self._requests.release()
            self._inbox.put(None)
        except BaseException as error:
            self._inbox.put(error)

    def _wait_for_turn(self) -> bool:
        """Blocks until another block may be made. Returns False if none is to be.

        The user's code shares the global random generators with the trainer, and may not be
        thread-safe. So it runs only while the main thread waits for this very block. If another
        thread waits, the main one may be training, and everything is left to the workers.
        """
        self._requests.acquire()
        if not self._has_user_code or self._is_released:
            return not self._is_stopped
        if not self._needs_workers:
            if (waiter := self.demand.next_waiter()) in (None, threading.main_thread()):
                return waiter is not None
            self._needs_workers = True
        self._start_graph_once(Block({}))
        with self._changed:
            self._changed.wait_for(lambda: self._is_released or self._is_stopped)
        return False

    def _next_spec(self) -> BlockSpec | None:
        """Returns this process's next block. Between a sampler's epochs, it waits for one."""
        with self._changed:
            while not self._is_stopped:
                if spec := next(self._specs, None):
                    self._next = Start(spec.epoch, spec.stop)
                    self._recent.append(time.monotonic())
                    return spec
                if self._is_released or not self._is_persistent:
                    break
                self._changed.wait()
        return None

    def _make_block(self, maker: BlockMaker, spec: BlockSpec) -> Block | None:
        """Returns the block, or None if it is no longer wanted or is left to the workers."""
        self._busy_since = time.monotonic()
        try:
            with separate_generators() if self._has_user_code else nullcontext():
                return make_block(
                    self._pipeline,
                    maker,
                    spec,
                    lambda: spec.epoch >= self._work.epoch and not self._is_stopped,
                )
        except BlockCancelled:
            return None
        except ImportError:
            # A cluster's workers may have packages that this process lacks.
            if self._is_starting or not (self._has_user_code and has_cluster()):
                raise
            with self._changed:
                if spec.epoch >= self._work.epoch:
                    self._next = Start(spec.epoch, spec.start)
            self._needs_workers = True
            return None
        finally:
            self._busy_since = None

    # The graph.

    def _start_graph_if_due(self, block: Block) -> None:
        """Starts the graph after the first block, with which it would compete for the GIL."""
        if self._worker_limit() >= 1:
            self._start_graph_once(block)

    def _start_graph_once(self, block: Block) -> None:
        if not self._is_starting:
            self._is_starting = True
            arguments = [deque([block])]  # The thread takes it out, so as not to keep it alive.
            threading.Thread(
                target=self._hand_over, args=arguments, name="ingest-start", daemon=True
            ).start()

    def _hand_over(self, first_block: deque[Block]) -> None:
        """Starts the graph, in a thread, and releases it once its workers are ready."""
        try:
            graph = self._start_graph(first_block.pop())
            with self._changed:
                self._graph = graph
            with interpreter_exit.delayed(self._end_threads):
                self._wait_until_ready(graph)
                with self._changed:
                    if not self._is_stopped:
                        self._release(graph)
                if self._is_stopped:
                    graph.stop()
        except Exception as error:
            self._inbox.put(error)

    def _wait_until_ready(self, graph: HeldGraph) -> None:
        """Blocks until the workers are up or this source is stopped.

        If that takes long it warns, or raises if no block can come without them.
        """
        timeout_s = self._loader.stall_timeout_s
        deadline, has_warned = time.monotonic() + timeout_s, False
        while not (graph.is_ready or self._is_stopped):
            is_late = time.monotonic() > deadline
            if is_late and self._needs_workers:
                raise LostWorkerError(
                    f"No decode workers have started in {timeout_s:g} s. They may wait for CPUs, "
                    "which `ray status` shows on a cluster. If they are only slow to start, raise "
                    "loader.stall_timeout_s."
                )
            if is_late and not has_warned:
                has_warned = True
                logger.warning(
                    "Warning: No decode workers have started in %g s, so this process still makes "
                    "all samples. They may wait for CPUs, which `ray status` shows on a cluster.",
                    timeout_s,
                )
            time.sleep(_POLL_S)

    def _release(self, graph: HeldGraph) -> None:
        """Keeps the blocks that last until the graph has made some, and gives it all later ones."""
        # A worker needs as long for one block as this process does for one per thread. With the
        # user's code nothing is made ahead, so the trainer would wait for those blocks too.
        since = time.monotonic() - _RELEASE_S
        count = self._threads + sum(begun > since for begun in self._recent)
        kept = list(itertools.islice(self._specs, 0 if self._has_user_code else count))
        graph.release(self._work, Start(kept[-1].epoch, kept[-1].stop) if kept else self._next)
        self._specs, self._is_released = iter(kept), True
        self._changed.notify_all()
