"""Tracks the queued, in-flight and finished blocks of one execution, and workers' heartbeats."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Iterator

from ingest.errors import LostWorkerError
from ingest.graph import read_tasks
from ingest.plan.work import BlockSpec, Tasks

HEARTBEAT_S = 5.0
_WORKER_LOST_S = 45.0  # A worker without a heartbeat for this long counts as lost.
# Finished blocks to remember. Ray runs a task again if its node dies before its output is read.
_MAX_FINISHED = 8192


class BlockTracker:
    """Assigns blocks to tokens, and detects stalls. Only the coordinator's event loop uses it.

    A token is a numbered row that the source emits, one for each block. Ray Data turns it into one
    task for a worker. A block is *queued* when its token is issued, *in flight* once a worker has
    started it, and then *finished*. Tokens and blocks both count from 0 within the execution.

    In an ordered graph, token n gets block n. Otherwise tokens of several read tasks arrive
    interleaved, so each gets the oldest queued block. A retried token gets the same block again.
    """

    def __init__(self, work: Tasks, min_tokens: int, is_ordered: bool) -> None:
        """Starts to track `work`. A read task gets at least `min_tokens`, unless the work ends."""
        self.token_ranges: list[range] = []  # The tokens issued so far, by read task.
        self.is_fetching = False  # Whether a thread is iterating the result of `next_specs`.
        self.last_active = time.monotonic()
        self._min_tokens, self._is_ordered = min_tokens, is_ordered
        self._tokens_issued = 0
        self._queued: dict[int, BlockSpec] = {}  # By block number.
        self._next_block = 0  # One past the highest block number that has been started.
        self._first_started_at: float | None = None
        self._assigned: dict[int, BlockSpec] = {}  # By token.
        # Each token's worker and start time. In an ordered graph, a token that a later one has
        # overtaken is listed too, with no worker, so that its loss is noticed.
        self._in_flight: dict[int, tuple[str | None, float]] = {}
        self._finished: OrderedDict[int, None] = OrderedDict()  # Tokens, the oldest first.
        self._heartbeats: dict[str, float] = {}  # The time of each worker's latest.
        self.replace_work(work)

    def replace_work(self, work: Tasks) -> None:
        """Switches to the blocks of `work`, and abandons what is left of earlier epochs."""
        self.epoch, self.epoch_size = work.epoch, 0  # The size counts the samples queued so far.
        self.is_size_unknown = work.max_blocks is None  # To the consumer, until it is told.
        # The blocks that have no token yet. It becomes None when there are no more.
        self.remaining: Iterator[BlockSpec] | None = iter(work)
        # An abandoned epoch may have left thousands of tokens, and discarding each costs a task. So
        # they are reused for the new blocks. Not for work of unknown length, though: iterating
        # that runs the user's sampler, which could block the event loop.
        if work.max_blocks is not None:
            for number, spec in zip(sorted(self._queued), self.remaining, strict=False):
                self._queued[number] = spec
                self.epoch_size += spec.stop - spec.start

    def has_read_tasks_for(self, work: Tasks) -> bool:
        """Returns whether the source has enough unused read tasks to emit all of `work`'s tokens.

        A graph has `MAX_READ_TASKS` for its whole life, of which two are kept spare. An epoch
        counts as at most three quarters of them, even if it is longer or its length is unknown.
        """
        limit = read_tasks.MAX_READ_TASKS
        needed = read_tasks.count_read_tasks(work.max_blocks, self._min_tokens)
        return len(self.token_ranges) + min(needed, limit * 3 // 4) + 2 < limit

    @property
    def is_idle(self) -> bool:
        """Whether every block of the current work is finished."""
        return self.remaining is None and not self._queued and not self._in_flight

    @property
    def needs_tokens(self) -> bool:
        """Whether so few blocks are queued that another read task should emit its tokens.

        Ray drains one read task at a limited rate. So the faster the workers have been, the more
        read tasks' worth of blocks may be queued: enough for twice their average rate.
        """
        elapsed_s = time.monotonic() - (self._first_started_at or 0.0)
        blocks_per_s = self._next_block / max(elapsed_s, 1.0)
        extra_tasks = min(
            read_tasks.MAX_CONCURRENT_TASKS - 1, 2 * blocks_per_s / read_tasks.TOKENS_PER_TASK_PER_S
        )
        return len(self._queued) <= self._min_tokens + extra_tasks * self._next_task_size

    @property
    def _next_task_size(self) -> int:
        """How many tokens the next read task can hold."""
        return read_tasks.tokens_in_next_task(self._tokens_issued, self._min_tokens)

    def next_specs(self) -> Iterator[BlockSpec]:
        """Returns the next read task's blocks, lazily. Iterating them may run a slow sampler."""
        return itertools.islice(self.remaining or (), self._next_task_size)

    def enqueue(self, specs: list[BlockSpec]) -> None:
        """Queues the blocks that `next_specs` gave, and issues their tokens to the next read task.

        Fewer blocks than a read task can hold mean that the work is exhausted.
        """
        if len(specs) < self._next_task_size:
            self.remaining = None
        self.token_ranges.append(range(self._tokens_issued, self._tokens_issued + len(specs)))
        self._queued.update(enumerate(specs, self._tokens_issued))
        self._tokens_issued += len(specs)
        self.epoch_size += sum(spec.stop - spec.start for spec in specs)

    def record_heartbeat(self, worker: str) -> None:
        self._heartbeats[worker] = self.last_active = time.monotonic()

    def start_block(self, token: int, worker: str) -> BlockSpec | None:
        """Assigns a block to `token`, and records that `worker` is making it.

        Returns:
            The block, or None if it belongs to an epoch that the consumer has abandoned.

        Raises:
            LostWorkerError: Ray has retried a token so old that its block is forgotten.
        """
        self.record_heartbeat(worker)
        now = self.last_active
        self._first_started_at = self._first_started_at or now
        if token not in self._assigned:
            number = token if self._is_ordered else self._next_block
            if number not in self._queued:
                raise LostWorkerError("A block was lost long after it was made. Resume the stream.")
            self._assigned[token] = self._queued.pop(number)
            overtaken = range(self._next_block, number)
            self._in_flight |= dict.fromkeys(overtaken, (None, now))
            self._next_block = max(self._next_block, number + 1)
        self._in_flight[token] = worker, now
        spec = self._assigned[token]
        return spec if spec.epoch >= self.epoch else None

    def finish_block(self, token: int) -> bool:
        """Marks a token's block as finished. Returns False if it already was, as after a retry."""
        self._in_flight.pop(token, None)
        if token in self._finished:
            return False
        self._finished[token] = None
        if len(self._finished) > _MAX_FINISHED:
            oldest, _ = self._finished.popitem(last=False)
            self._assigned.pop(oldest, None)
        return True

    def stall_error(self, stall_timeout_s: float) -> LostWorkerError | None:
        """Returns the error for the consumer to raise if a block will never arrive, or else None.

        There are two cases. A block *hangs* if its worker sends heartbeats, but has been on it for
        over `stall_timeout_s`. Workers are *lost* if heartbeats have stopped, either from the
        worker of an in-flight block or from all workers while blocks are queued. A trainer that
        only pauses causes neither, since idle workers go on sending heartbeats.
        """
        now = time.monotonic()
        silences_s = []
        if self._heartbeats and self._queued:
            silences_s.append(now - max(self._heartbeats.values()))
        for worker, started_at in self._in_flight.values():
            silence_s = now - (self._heartbeats[worker] if worker else started_at)
            if worker and silence_s < 2 * HEARTBEAT_S and now - started_at > stall_timeout_s:
                return LostWorkerError.for_hung_block(stall_timeout_s)
            silences_s.append(silence_s)
        lost_s = min(_WORKER_LOST_S, max(stall_timeout_s, 2 * HEARTBEAT_S))
        if max(silences_s, default=0) > lost_s:
            return LostWorkerError(
                f"Decode workers were lost, and the cluster has had no room to restart them for "
                f"{lost_s:g} s. Resume from the data state, which fits the pool to what is left."
            )
        return None
