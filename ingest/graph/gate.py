"""The gate: one small actor that paces a graph's source, and brings its reader the workers' news.

Ray Data's backpressure counts bytes, so it would let a source of tiny rows run ahead for ever.
Here the source asks the gate for each chapter, and is answered once the workers are near it. The
gate also carries what a block cannot: samples that were skipped, errors, and the order to stop.
"""

import asyncio
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import ray
from ray.exceptions import GetTimeoutError, RayError

from ingest.errors import IngestError
from ingest.graph.ledger import HEARTBEAT_S, Ledger
from ingest.graph.messages import Address, Meeting, News, Notice
from ingest.plan.work import BlockSpec, Work

# No call waits for longer than these, so a caller that has died leaves nothing behind.
_CHAPTER_WAIT_S, _NEWS_WAIT_S = 120.0, 5.0
_FORGET_S = 3600.0
_PING_S = 0.5
_MOST_NOTICES = 10_000  # For a stream that nobody listens to.
Order = Literal["drop", "stop"]
_gates: dict[str, Any] = {}


@dataclass
class _Channel:
    ledgers: dict[str, Ledger] = field(default_factory=dict)  # By execution, the newest last.
    notices: deque[Notice] = field(default_factory=lambda: deque(maxlen=_MOST_NOTICES))
    waiters: set[asyncio.Future[None]] = field(default_factory=set)
    earlier: set[str] = field(default_factory=set)  # Executions from before the reader came.
    meeting: asyncio.Future[None] | None = None  # Done once all the other ranks have started.
    stopped_at: float | None = None
    last_used: float = field(default_factory=time.monotonic)

    def wake(self) -> None:
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)

    def post(self, notice: Notice) -> None:
        self.notices.append(notice)
        self.wake()

    async def wait(self, is_ready: Callable[[], object], most_s: float) -> None:
        self.last_used = started = time.monotonic()
        while not is_ready() and (left_s := started + most_s - time.monotonic()) > 0:
            self.waiters.add(waiter := asyncio.get_running_loop().create_future())
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(waiter, left_s)
            self.waiters.remove(waiter)


class Gate:
    def __init__(self) -> None:
        self._channels: defaultdict[str, _Channel] = defaultdict(_Channel)
        self._arrivals: Counter[str] = Counter()  # By meeting.

    async def ping(self) -> None:
        """Returns at once, to show that the gate is alive."""

    async def open(
        self,
        address: Address,
        work: Work,
        shortest_chapter: int,
        is_ordered: bool,
        meeting: Meeting | None = None,
    ) -> None:
        """For the source, before its first chapter."""
        self._forget_the_unused()
        channel = self._channels[address.channel]
        if address.execution not in channel.ledgers:
            channel.ledgers[address.execution] = Ledger(work, shortest_chapter, is_ordered)
            if meeting:
                all_have_come = meeting.gate.meet.remote(meeting.name, meeting.ranks)
                channel.meeting = asyncio.ensure_future(all_have_come)
                channel.meeting.add_done_callback(lambda _: channel.wake())
            channel.wake()

    async def meet(self, name: str, ranks: int) -> None:
        """For a rank's gate: returns once all ranks have come. They meet anew at each iteration."""
        self._arrivals[name] += 1
        awaited = ranks * math.ceil(self._arrivals[name] / ranks)
        channel = self._channels[name]
        if self._arrivals[name] == awaited:
            channel.wake()
        await channel.wait(lambda: self._arrivals[name] >= awaited, _FORGET_S)

    async def chapter(self, address: Address, number: int) -> range | None:
        """For the source: a chapter's tickets. None means to ask again."""
        channel = self._channels[address.channel]

        def may_answer() -> bool:
            book = channel.ledgers.get(address.execution)
            if book is None or channel.stopped_at:
                return bool(channel.stopped_at)
            book.last_heard = time.monotonic()
            if number != len(book.chapters) or book.is_listing:
                return number < len(book.chapters)
            if book.specs is None:
                return not address.is_refillable
            return book.wants_a_chapter and (channel.meeting is None or channel.meeting.done())

        await channel.wait(may_answer, _CHAPTER_WAIT_S)
        if channel.stopped_at:  # Any ticket will do to wake the reader, which then ends the graph.
            return range(1)
        if not may_answer():
            return None
        book = channel.ledgers[address.execution]
        if number == len(book.chapters):
            await self._list_chapter(channel, book, address)
        return book.chapters[number] if number < len(book.chapters) else None

    async def refill(self, address: Address, work: Work) -> bool:
        """For the reader. False if the graph is not up yet, or has too few chapters left."""
        channel = self._channels[address.channel]
        book = channel.ledgers.get(address.execution)
        if book is None or not book.has_room_for(work):
            return False
        book.take_up(work)
        channel.wake()
        return True

    async def begin(self, address: Address, ticket: int, worker: str) -> BlockSpec | Order:
        """For a worker: the block to make for this ticket, or an order to make none."""
        channel = self._channels[address.channel]
        if channel.stopped_at:
            return "stop"
        book = channel.ledgers[address.execution]
        spec = book.begin(ticket, worker)
        if book.specs is not None and book.wants_a_chapter:
            channel.wake()
        return spec or "drop"

    async def finish(self, address: Address, ticket: int, notice: Notice | None) -> None:
        channel = self._channels[address.channel]
        is_first_time = channel.ledgers[address.execution].finish(ticket)
        if notice and is_first_time and address.execution not in channel.earlier:
            channel.post(notice)

    async def heartbeat(self, address: Address, worker: str) -> bool:
        """For a worker. False once its graph should long have ended."""
        channel = self._channels[address.channel]
        channel.last_used = time.monotonic()
        if book := channel.ledgers.get(address.execution):
            book.hear(worker)
        return not (channel.stopped_at and channel.last_used - channel.stopped_at > HEARTBEAT_S)

    async def epoch_after(self, address: Address, known: int) -> int:
        """For a worker: the reader's epoch, once that is a later one or a heartbeat is due."""
        channel = self._channels[address.channel]
        book = channel.ledgers.get(address.execution)
        await channel.wait(lambda: book and book.epoch > known, HEARTBEAT_S)
        return book.epoch if book else known

    async def listen(self, name: str) -> None:
        """For a reader, before it runs a dataset that may have run before, as for its schema."""
        channel = self._channels[name]
        channel.earlier = set(channel.ledgers)
        channel.notices.clear()

    async def news(self, name: str, stall_timeout_s: float, wait: bool) -> News:
        """For a reader. Each notice goes to one reader only."""
        channel = self._channels[name]
        if wait:
            await channel.wait(lambda: channel.notices or channel.stopped_at, _NEWS_WAIT_S)
        notices = list(channel.notices)
        channel.notices.clear()
        if current := [b for name, b in channel.ledgers.items() if name not in channel.earlier]:
            newest = current[-1]
            return News(notices, newest.trouble(stall_timeout_s), newest.is_idle)
        return News(notices)

    async def nudge(self, name: str) -> None:
        """Makes a waiting call of `news` return now."""
        self._channels[name].post(Notice(0))

    async def stop(self, name: str) -> None:
        channel = self._channels[name]
        channel.stopped_at = channel.stopped_at or time.monotonic()
        for book in channel.ledgers.values():
            book.specs = None
        channel.wake()

    async def _list_chapter(self, channel: _Channel, book: Ledger, address: Address) -> None:
        epoch, book.is_listing = book.epoch, True
        try:
            specs = await asyncio.to_thread(list, book.pull())
        except IngestError as error:  # A sampler gave a bad index.
            if not address.has_own_reader:
                raise
            channel.post(Notice(epoch, error=error))
            specs = []
        finally:
            book.is_listing = False
            channel.wake()
        if book.epoch == epoch:  # Otherwise the reader has moved on meanwhile.
            book.record(specs)
            if address.is_refillable and book.specs is None:
                channel.post(Notice(epoch, epoch_size=book.epoch_size))

    def _forget_the_unused(self) -> None:
        oldest = time.monotonic() - _FORGET_S
        for name, channel in list(self._channels.items()):
            channel.ledgers = {k: b for k, b in channel.ledgers.items() if b.last_heard > oldest}
            if channel.last_used < oldest:
                del self._channels[name]


def shared_gate(node: str | None = None) -> Any:
    """Returns this process's gate on a node, by default its own. A dead one is replaced."""
    context = ray.get_runtime_context()
    node = node or context.get_node_id()
    key = f"{node}/{context.get_job_id()}"
    if key not in _gates or _is_dead(_gates[key]):
        actor = ray.remote(Gate).options(
            num_cpus=0,
            enable_task_events=False,
            max_concurrency=100_000,
            scheduling_strategy="DEFAULT",  # Not in a trainer's placement group.
            label_selector={"ray.io/node-id": node},
        )
        _gates[key] = actor.remote()
    return _gates[key]


def _is_dead(gate: Any) -> bool:
    try:
        ray.get(gate.ping.remote(), timeout=_PING_S)
    except RayError as error:
        return not isinstance(error, GetTimeoutError)  # It may still be starting.
    return False
