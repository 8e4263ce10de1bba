"""The coordinator and its block tracker, called directly."""

import asyncio
from types import SimpleNamespace

import pytest

from ingest.graph import coordinator, read_tasks, tracker
from ingest.graph.coordinator import Coordinator
from ingest.graph.messages import Event, ExecutionKey
from ingest.graph.tracker import BlockTracker
from ingest.plan.ranges import Ranges
from ingest.plan.rank_shard import RankShard
from ingest.plan.samplers import SamplerIndices
from ingest.plan.work import PlannedWork, SamplerWork, Tasks

ENDLESS = PlannedWork(RankShard(10, None, Ranges()))
KEY = ExecutionKey("run", "run")


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(tracker, "time", SimpleNamespace(monotonic=lambda: now[0]))
    return now


def sampled(count, epoch=1):
    """Returns a sampler's epoch of `count` indices, in blocks of 10."""
    return SamplerWork(SamplerIndices(range(count), count, 10), epoch)


def with_four_blocks_queued(is_ordered):
    blocks = BlockTracker(ENDLESS, 4, is_ordered)
    blocks.enqueue(list(blocks.next_specs()))
    return blocks


def test_the_source_waits_until_the_workers_run_short(monkeypatch):
    monkeypatch.setattr(coordinator, "_TOKENS_TIMEOUT_S", 0)

    async def run():
        actor = Coordinator()
        await actor.register(KEY, ENDLESS, 4, False)
        tokens = [await actor.get_tokens(KEY, task) for task in (0, 1, 2, 0)]
        assert tokens == [range(4), range(4, 8), None, range(4)]
        for token in range(4):
            await actor.start_block(KEY, token, "worker")
        assert await actor.get_tokens(KEY, 2) == range(8, 12)
        for _ in range(2):
            await actor.finish_block(KEY, 0, Event(0, "{}"))
        assert len((await actor.poll("run", 60, False)).events) == 1
        await actor.stop("run")
        assert await actor.start_block(KEY, 4, "worker") == "stop"

    asyncio.run(run())


def test_a_held_graph_reports_its_workers_and_then_makes_what_it_is_released_on(monkeypatch):
    monkeypatch.setattr(coordinator, "_TOKENS_TIMEOUT_S", 0)
    key = ExecutionKey("run", "run", is_held=True)

    async def run():
        actor = Coordinator()
        await actor.worker_ready(key)
        assert not await actor.wait_for_workers(key, 1)  # The source is not up yet.
        await actor.register(key, ENDLESS, 4, False)
        waiting = asyncio.create_task(actor.wait_for_workers(key, 2))
        await asyncio.sleep(0.01)
        assert not waiting.done() and await actor.get_tokens(key, 0) is None
        await actor.worker_ready(key)
        assert await waiting
        await actor.release(key, Tasks(ENDLESS, 6, (0, 23)))
        specs = [await actor.start_block(key, n, "worker") for n in await actor.get_tokens(key, 0)]
        assert [(s.start, s.stop) for s in specs] == [(23, 26), (26, 30), (30, 36), (36, 40)]

    asyncio.run(run())


@pytest.mark.parametrize(("is_ordered", "starts"), [(False, [0, 10, 0]), (True, [30, 10, 30])])
def test_a_retried_token_gets_the_same_block(is_ordered, starts):
    blocks = with_four_blocks_queued(is_ordered)
    assert [blocks.start_block(token, "worker").start for token in (3, 1, 3)] == starts


@pytest.mark.parametrize(("count", "starts"), [(20, [0, 10, None]), (40, [0, 10, 20])])
def test_the_tokens_of_an_abandoned_epoch_serve_the_next(count, starts):
    blocks = with_four_blocks_queued(True)
    blocks.start_block(0, "worker")
    blocks.replace_work(sampled(count))
    specs = [blocks.start_block(token, "worker") for token in (0, 1, 2, 3)]
    assert [spec and spec.start for spec in specs] == [None, *starts]
    blocks.enqueue(list(blocks.next_specs()))
    assert blocks.epoch_size == count and blocks.remaining is None


def test_a_worker_learns_of_the_next_epoch_at_once(monkeypatch):
    monkeypatch.setattr(coordinator, "HEARTBEAT_S", 1000)

    async def run():
        actor = Coordinator()
        await actor.register(KEY, ENDLESS, 4, True)
        waiting = asyncio.create_task(actor.wait_for_next_epoch(KEY, 0))
        await actor.get_tokens(KEY, 0)
        assert not waiting.done()
        await actor.start_epoch(KEY, sampled(30))
        assert await waiting == 1

    asyncio.run(run())


def test_a_fetch_in_progress_takes_no_block_of_the_next_epoch():
    blocks = BlockTracker(ENDLESS, 4, True)
    in_progress = blocks.next_specs()
    blocks.replace_work(sampled(30))
    assert [spec.epoch for spec in in_progress] == [0] * 4
    assert [spec.start for spec in blocks.next_specs()] == [0, 10, 20]


def test_a_lost_worker_is_detected_while_others_deliver(clock):
    blocks = with_four_blocks_queued(False)
    blocks.start_block(0, "lost")
    clock[0] += 40
    blocks.record_heartbeat("other")
    assert blocks.stall_error(900) is None
    clock[0] += 10
    assert "no room to restart" in str(blocks.stall_error(900))
    blocks.start_block(0, "restarted")
    assert blocks.stall_error(900) is None


def test_a_block_that_hangs_is_a_stall_and_a_paused_trainer_is_not(clock):
    blocks = with_four_blocks_queued(False)
    blocks.start_block(0, "worker")
    clock[0] += 1000
    blocks.record_heartbeat("worker")
    assert "over 900 s" in str(blocks.stall_error(900))
    blocks.finish_block(0)
    assert blocks.stall_error(900) is None


@pytest.mark.parametrize("count", [1, 4, 5, 160, 1000])
def test_the_read_tasks_of_finite_work_get_a_token_for_every_block(count):
    """Ray is told the number of tasks in advance, so one too few would drop blocks silently."""
    blocks = BlockTracker(sampled(10 * count), 4, True)
    for _ in range(read_tasks.count_read_tasks(count, 4)):
        blocks.enqueue(list(blocks.next_specs()))
    assert [token for tokens in blocks.token_ranges for token in tokens] == list(range(count))
    assert blocks.token_ranges[-1]


def test_an_epoch_is_refused_before_the_read_tasks_run_out():
    key = ExecutionKey("run", "run", is_persistent=True)

    async def run():
        actor, epoch = Coordinator(), 0
        assert not await actor.start_epoch(key, sampled(10))  # The graph is not up yet.
        await actor.register(key, sampled(10, epoch), 4, True)
        while True:  # Each epoch has one block, and uses one read task.
            (token,) = await actor.get_tokens(key, epoch)
            assert (await actor.start_block(key, token, "worker")).epoch == epoch
            epoch += 1
            if not await actor.start_epoch(key, sampled(10, epoch)):
                return epoch

    assert read_tasks.MAX_READ_TASKS - 10 < asyncio.run(run()) < read_tasks.MAX_READ_TASKS
