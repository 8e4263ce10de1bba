"""The gate and its ledger, called directly."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from ingest.graph import gate, ledger
from ingest.graph.chapters import CHAPTERS, chapter_length, chapters_for
from ingest.graph.messages import Address, Meeting, Notice
from ingest.plan.ranges import Ranges
from ingest.plan.samplers import SamplerIndices
from ingest.plan.shards import RankShard
from ingest.plan.work import PlannedWork

ENDLESS = PlannedWork(RankShard(10, None, Ranges()))
OWN = Address("run", "run")


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(ledger, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    return now


def listed(is_ordered):
    book = ledger.Ledger(ENDLESS, 4, is_ordered)
    book.record(list(book.pull()))
    return book


def test_the_source_is_held_until_the_workers_are_near(monkeypatch):
    monkeypatch.setattr(gate, "_CHAPTER_WAIT_S", 0)

    async def run():
        own = gate.Gate()
        await own.open(OWN, ENDLESS, 4, False)
        assert [await own.chapter(OWN, n) for n in (0, 1, 2, 0)] == [
            range(4),
            range(4, 8),
            None,
            range(4),
        ]
        for ticket in range(4):
            await own.begin(OWN, ticket, "worker")
        assert await own.chapter(OWN, 2) == range(8, 12)
        for _ in range(2):
            await own.finish(OWN, 0, Notice(0, "{}"))
        assert len((await own.news("run", 60, False)).notices) == 1
        await own.stop("run")
        assert await own.begin(OWN, 4, "worker") == "stop"

    asyncio.run(run())


def test_ranks_on_two_gates_start_together_at_each_iteration(monkeypatch):
    monkeypatch.setattr(gate, "_CHAPTER_WAIT_S", 0.01)

    async def run():
        first, second = gate.Gate(), gate.Gate()
        meeting = Meeting(SimpleNamespace(meet=SimpleNamespace(remote=first.meet)), "all", 2)
        for iteration in "ab":
            address = Address("rank", iteration)
            await second.open(address, ENDLESS, 4, False, meeting)
            await second.open(address, ENDLESS, 4, False, meeting)  # As when Ray retries the task.
            assert await second.chapter(address, 0) is None
            await first.open(address, ENDLESS, 4, False, meeting)
            for own in (first, second):
                while (tickets := await own.chapter(address, 0)) is None:
                    pass
                assert tickets == range(4)

    asyncio.run(run())


@pytest.mark.parametrize(("is_ordered", "starts"), [(False, [0, 10, 0]), (True, [30, 10, 30])])
def test_a_retried_ticket_gets_the_same_block(is_ordered, starts):
    book = listed(is_ordered)
    assert [book.begin(ticket, "worker").start for ticket in (3, 1, 3)] == starts


@pytest.mark.parametrize(("count", "starts"), [(20, [0, 10, None]), (40, [0, 10, 20])])
def test_the_tickets_of_an_abandoned_epoch_serve_the_next(count, starts):
    book = listed(True)
    book.begin(0, "worker")
    book.take_up(SamplerIndices(range(count), 100, 10).work(epoch=1))
    specs = [book.begin(ticket, "worker") for ticket in (0, 1, 2, 3)]
    assert [spec and spec.start for spec in specs] == [None, *starts]
    book.record(list(book.pull()))
    assert book.epoch_size == count and book.specs is None


def test_a_worker_hears_at_once_of_the_next_epoch(monkeypatch):
    monkeypatch.setattr(gate, "HEARTBEAT_S", 1000)

    async def run():
        own = gate.Gate()
        await own.open(OWN, ENDLESS, 4, True)
        listening = asyncio.create_task(own.epoch_after(OWN, 0))
        await own.chapter(OWN, 0)
        assert not listening.done()
        await own.refill(OWN, SamplerIndices(range(30), 100, 10).work(epoch=1))
        assert await listening == 1

    asyncio.run(run())


def test_a_chapter_that_is_being_listed_takes_nothing_from_the_next_epoch():
    book = ledger.Ledger(ENDLESS, 4, True)
    under_way = book.pull()
    book.take_up(SamplerIndices(range(30), 100, 10).work(epoch=1))
    assert [spec.epoch for spec in under_way] == [0] * 4
    assert [spec.start for spec in book.pull()] == [0, 10, 20]


def test_a_lost_worker_is_noticed_while_others_deliver(clock):
    book = listed(False)
    book.begin(0, "lost")
    clock[0] += 40
    book.hear("other")
    assert book.trouble(900) is None
    clock[0] += 10
    assert "no room to restart" in str(book.trouble(900))
    book.begin(0, "restarted")
    assert book.trouble(900) is None


def test_a_block_that_hangs_is_noticed_and_a_paused_trainer_is_not(clock):
    book = listed(False)
    book.begin(0, "worker")
    clock[0] += 1000
    book.hear("worker")
    assert "over 900 s" in str(book.trouble(900))
    book.finish(0)
    assert book.trouble(900) is None


def test_one_graph_lasts_for_26_million_blocks():
    ends = itertools.accumulate(range(CHAPTERS), lambda n, _: n + chapter_length(n, 64), initial=0)
    assert max(ends) > 26_000_000
    assert [chapters_for(blocks, 64) for blocks in (0, 64, 65, None)] == [1, 1, 2, CHAPTERS]
