"""The coordinator: a small async actor that paces the source and reports to the consumer.

Ray Data's backpressure counts bytes, so it would let an endless source of tiny rows run ahead
without limit. Instead, each read task of the source asks the coordinator for its tokens (numbered
rows, one for each block), and gets them only when the workers are running short. The coordinator
also carries what a block cannot: skipped samples, errors, and the request to stop.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import ray
from ray.actor import ActorHandle
from ray.exceptions import GetTimeoutError, RayError

from ingest.errors import IngestError
from ingest.graph.messages import Event, ExecutionKey, Status
from ingest.graph.tracker import HEARTBEAT_S, BlockTracker
from ingest.plan.work import BlockSpec, Tasks

# Every long poll has a timeout, so that a caller that dies leaves no waiting call behind.
_TOKENS_TIMEOUT_S, _POLL_TIMEOUT_S = 120.0, 5.0
_EXPIRY_S = 3600.0  # The state of an execution that is inactive for this long is deleted.
_PING_TIMEOUT_S, _LATE_WORKERS_S = 0.5, 10.0
_SHUTDOWN_S = 10.0
_MAX_EVENTS = 10_000  # Bounds the queue of a dataset that nobody polls.
_coordinators: dict[str, ActorHandle] = {}  # By node and Ray job.


@dataclass
class _Channel:
    """The state of one Ray dataset: its executions, and the events for its consumers."""

    trackers: dict[str, BlockTracker] = field(default_factory=dict)  # By execution, newest last.
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=_MAX_EVENTS))
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    ignored: set[str] = field(default_factory=set)  # Executions from before `subscribe`.
    ready_workers: int = 0  # Of a held graph.
    is_released: bool = False
    source_watch: "asyncio.Task[None] | None" = None  # The event loop keeps only a weak reference.
    stopped_at: float | None = None
    last_active: float = field(default_factory=time.monotonic)

    def notify_all(self) -> None:
        """Makes every call of `wait_for` check its condition again."""
        self.changed.set()
        self.changed = asyncio.Event()

    def add_event(self, event: Event) -> None:
        self.events.append(event)
        self.notify_all()

    async def wait_for(self, condition: Callable[[], object], timeout_s: float) -> None:
        """Waits until `condition()` is true or the timeout has passed. Neither case raises."""
        self.last_active = started = time.monotonic()
        while not condition() and (left_s := started + timeout_s - time.monotonic()) > 0:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.changed.wait(), left_s)


class Coordinator:
    """The actor. It serves many graphs at once, and keeps a `BlockTracker` for each execution.

    A token is a numbered row that the source emits, and that becomes one task for a worker. The
    consumer is the process that iterates the dataset.
    """

    def __init__(self) -> None:
        self._channels: defaultdict[str, _Channel] = defaultdict(_Channel)

    async def ping(self) -> None:
        """Returns at once, to show that the actor is alive."""

    # Called by the source.

    async def register(
        self, key: ExecutionKey, work: Tasks, min_tokens: int, is_ordered: bool
    ) -> None:
        """Starts to track an execution.

        The source's first read task calls it. A second call, as when Ray retries that task, does
        nothing. `min_tokens` and `is_ordered` are arguments of `BlockTracker`.
        """
        self._delete_expired()
        channel = self._channels[key.channel]
        if key.execution not in channel.trackers:
            channel.trackers[key.execution] = BlockTracker(work, min_tokens, is_ordered)
            channel.notify_all()

    async def watch_source(self, key: ExecutionKey, source: ActorHandle) -> None:
        """Kills a held graph's source if that graph is stopped before its release.

        Ray may leave such a source running. It gets `_SHUTDOWN_S` to end it in an orderly way.
        """
        channel = self._channels[key.channel]

        async def watch() -> None:
            while not (channel.is_released or channel.stopped_at):
                await channel.changed.wait()
            if not channel.is_released:
                await asyncio.sleep(_SHUTDOWN_S)
                with suppress(RayError, ValueError):  # It has ended by now.
                    await asyncio.to_thread(ray.kill, source)

        channel.source_watch = asyncio.create_task(watch())

    async def get_tokens(self, key: ExecutionKey, task: int) -> range | None:
        """Returns the tokens that read task number `task` should emit, one for each block.

        This is the source's backpressure: it blocks until all earlier read tasks have their tokens
        and the workers need more. A retried task gets the same tokens again. The range is empty if
        the work has ended. None means that there is no answer yet, and the task should ask again.
        """
        channel = self._channels[key.channel]

        def can_answer() -> bool:
            """Returns whether this task has its tokens already, or should be issued them now."""
            tracker = channel.trackers.get(key.execution)
            if tracker is None or channel.stopped_at:
                return bool(channel.stopped_at)
            tracker.last_active = time.monotonic()
            is_next_task = task == len(tracker.token_ranges) and not tracker.is_fetching
            if not is_next_task:
                return task < len(tracker.token_ranges)
            if tracker.remaining is None:  # A persistent graph saves the task for the next epoch.
                return not key.is_persistent
            return tracker.needs_tokens and (channel.is_released or not key.is_held)

        await channel.wait_for(can_answer, _TOKENS_TIMEOUT_S)
        if channel.stopped_at:  # Any token yields a row that wakes the consumer to end the graph.
            return range(1)
        if not can_answer():
            return None
        tracker = channel.trackers[key.execution]
        if task == len(tracker.token_ranges):
            await self._issue_tokens(channel, tracker, key)
        return tracker.token_ranges[task] if task < len(tracker.token_ranges) else None

    async def has_remaining_work(self, key: ExecutionKey) -> bool:
        """Returns whether the execution may still have blocks for which no token was issued."""
        return self._channels[key.channel].trackers[key.execution].remaining is not None

    # Called by the workers. `worker` is a name that is unique to the calling actor.

    async def worker_ready(self, key: ExecutionKey) -> None:
        """Records that a worker of a held graph has started, and has imported what it needs."""
        channel = self._channels[key.channel]
        channel.ready_workers += 1
        channel.notify_all()

    async def start_block(
        self, key: ExecutionKey, token: int, worker: str
    ) -> BlockSpec | Literal["drop", "stop"]:
        """Returns the block that the worker should make for this token, and marks it in flight.

        Returns "drop" instead if the consumer has abandoned that block's epoch, and "stop" if the
        consumer has stopped the graph.
        """
        channel = self._channels[key.channel]
        if channel.stopped_at:
            return "stop"
        tracker = channel.trackers[key.execution]
        spec = tracker.start_block(token, worker)
        if tracker.remaining is not None and tracker.needs_tokens:
            channel.notify_all()  # A read task may be waiting in `get_tokens`.
        return spec or "drop"

    async def finish_block(self, key: ExecutionKey, token: int, event: Event | None) -> None:
        """Marks a token's block as finished, and queues the worker's event for the consumer.

        If Ray has run the task twice, only the first event is kept, so that no skip counts twice.
        """
        channel = self._channels[key.channel]
        is_first_time = channel.trackers[key.execution].finish_block(token)
        if event and is_first_time and key.execution not in channel.ignored:
            channel.add_event(event)

    async def heartbeat(self, key: ExecutionKey, worker: str) -> bool:
        """Records that a worker is alive. Returns False if the worker should kill itself.

        That is so if its graph was stopped over a heartbeat ago, and Ray has not ended it since.
        """
        channel = self._channels[key.channel]
        channel.last_active = now = time.monotonic()
        if tracker := channel.trackers.get(key.execution):
            tracker.record_heartbeat(worker)
        return not (channel.stopped_at and now - channel.stopped_at > HEARTBEAT_S)

    async def wait_for_next_epoch(self, key: ExecutionKey, epoch: int) -> int:
        """Returns the consumer's epoch once it is past `epoch`, or when a heartbeat is due."""
        channel = self._channels[key.channel]
        tracker = channel.trackers.get(key.execution)
        await channel.wait_for(lambda: tracker and tracker.epoch > epoch, HEARTBEAT_S)
        return tracker.epoch if tracker else epoch

    # Called by the consumer.

    async def wait_for_workers(self, key: ExecutionKey, count: int) -> bool:
        """Returns True once a held graph's source and `count` workers are up, or it has stopped.

        If only some workers come, it waits a little for the others. False means: ask again.
        """
        channel = self._channels[key.channel]

        def has(workers: int) -> bool:
            is_up = key.execution in channel.trackers and channel.ready_workers >= workers
            return is_up or channel.stopped_at is not None

        await channel.wait_for(lambda: has(1), _TOKENS_TIMEOUT_S)
        if has(1):
            await channel.wait_for(lambda: has(count), _LATE_WORKERS_S)
        return has(1)

    async def release(self, key: ExecutionKey, work: Tasks) -> None:
        """Lets a held graph make `work`, which is what its consumer has left of the original."""
        channel = self._channels[key.channel]
        if tracker := channel.trackers.get(key.execution):
            tracker.replace_work(work)
        channel.is_released = True
        channel.notify_all()

    async def start_epoch(self, key: ExecutionKey, work: Tasks) -> bool:
        """Gives a persistent graph a sampler's next epoch, in place of what is left of the last.

        Returns False if the caller has to start a new graph instead, because this one has not
        registered yet or has too few read tasks left.
        """
        channel = self._channels[key.channel]
        tracker = channel.trackers.get(key.execution)
        if tracker is None or not tracker.has_read_tasks_for(work):
            return False
        tracker.replace_work(work)
        channel.notify_all()
        return True

    async def subscribe(self, channel_name: str) -> None:
        """Makes `poll` ignore a dataset's executions so far, such as one that found its schema."""
        channel = self._channels[channel_name]
        channel.ignored = set(channel.trackers)
        channel.events.clear()

    async def poll(self, channel_name: str, stall_timeout_s: float, wait: bool) -> Status:
        """Returns a dataset's new events, and whether its latest execution is stalled or idle.

        The events are removed, so each goes to one consumer only. With `wait`, it blocks for a few
        seconds if there are none.
        """
        channel = self._channels[channel_name]
        if wait:
            await channel.wait_for(lambda: channel.events or channel.stopped_at, _POLL_TIMEOUT_S)
        events = list(channel.events)
        channel.events.clear()
        trackers = [t for name, t in channel.trackers.items() if name not in channel.ignored]
        if not trackers:
            return Status(events)
        return Status(events, trackers[-1].stall_error(stall_timeout_s), trackers[-1].is_idle)

    async def interrupt_poll(self, channel_name: str) -> None:
        """Makes a waiting `poll` return now, by queuing an empty event."""
        self._channels[channel_name].add_event(Event(0))

    async def stop(self, channel_name: str) -> None:
        """Stops all executions of a dataset: no further block is started."""
        channel = self._channels[channel_name]
        channel.stopped_at = channel.stopped_at or time.monotonic()
        for tracker in channel.trackers.values():
            tracker.remaining = None
        channel.notify_all()

    async def _issue_tokens(
        self, channel: _Channel, tracker: BlockTracker, key: ExecutionKey
    ) -> None:
        """Queues the next read task's blocks, and appends their tokens to `tracker.token_ranges`.

        The blocks are fetched in a thread, since that may run the user's sampler. If the consumer
        starts another epoch meanwhile, they are discarded and no tokens are issued.
        """
        epoch, tracker.is_fetching = tracker.epoch, True
        try:
            specs = await asyncio.to_thread(list, tracker.next_specs())
        except IngestError as error:  # The sampler gave a bad index.
            if not key.is_run_by_ingest:  # There may be no consumer that polls for events.
                raise
            channel.add_event(Event(epoch, error=error))
            specs = []
        finally:
            tracker.is_fetching = False
            channel.notify_all()
        if tracker.epoch == epoch:
            tracker.enqueue(specs)
            if key.is_persistent and tracker.remaining is None and tracker.is_size_unknown:
                channel.add_event(Event(epoch, epoch_size=tracker.epoch_size))

    def _delete_expired(self) -> None:
        """Deletes the executions and channels that have been inactive for `_EXPIRY_S`."""
        cutoff = time.monotonic() - _EXPIRY_S
        for name, channel in list(self._channels.items()):
            channel.trackers = {k: t for k, t in channel.trackers.items() if t.last_active > cutoff}
            if channel.last_active < cutoff:
                del self._channels[name]


def get_coordinator(node: str | None = None) -> ActorHandle:
    """Returns this process's coordinator on the node with that id, by default the current node.

    It starts the actor on first use, and again if the actor has died.
    """
    context = ray.get_runtime_context()
    node = node or context.get_node_id()
    key = f"{node}/{context.get_job_id()}"
    if key not in _coordinators or _is_dead(_coordinators[key]):
        actor = ray.remote(Coordinator).options(
            num_cpus=0,
            enable_task_events=False,
            max_concurrency=100_000,
            scheduling_strategy="DEFAULT",  # Keeps it out of a trainer's placement group.
            label_selector={"ray.io/node-id": node},
        )
        _coordinators[key] = actor.remote()
    return _coordinators[key]


def _is_dead(coordinator: ActorHandle) -> bool:
    """Returns whether a ping fails. A timeout does not count, as the actor may be starting."""
    try:
        ray.get(coordinator.ping.remote(), timeout=_PING_TIMEOUT_S)
    except RayError as error:
        return not isinstance(error, GetTimeoutError)
    return False
