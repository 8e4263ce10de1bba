"""The first blocks in this process and the graph's takeover, with a stand-in for the graph."""

import gc
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
import torch

import ingest
from ingest.delivery.collate import make_collate
from ingest.graph import takeover
from ingest.graph.growth import training_sources, worker_limit
from ingest.graph.loader import start_blocks
from ingest.plan.work import PlannedWork, Tasks
from ingest.samples import memory
from ingest.samples.demand import Demand
from ingest.samples.pipeline import Pipeline
from ingest.samples.user_code import has_user_code
from tests.support import (
    NUMBERS,
    TOP,
    LocalBlocks,
    config_for,
    data_file,
    edit_column,
    joined,
    samples,
    wait_until,
    with_entry,
)


class FakeGraph:
    """A held graph that is ready when the test says so, and then works like `LocalBlocks`."""

    workers = max_workers = 2
    prefetches = True

    def __init__(self, pipeline, work, plan, world_size, *, is_persistent, first_block):
        self.is_ready = self.is_stopped = False
        self.demand, self.blocks, self.plan = Demand(), None, plan
        self._pipeline, self._is_persistent = pipeline, is_persistent
        if first_block is None:
            self.release(work, (0, 0))

    @property
    def is_running(self):
        return not self.is_stopped

    def release(self, work, start):
        tasks = Tasks(work, self.plan.block_size, start)
        self.blocks = LocalBlocks(self._pipeline, tasks, is_persistent=self._is_persistent)

    def start_epoch(self, work):
        return self.blocks.start_epoch(Tasks(work, self.plan.block_size))

    def __iter__(self):
        return (block for block in self.blocks if len(block))

    def stop(self):
        self.is_stopped = True
        if self.blocks:
            self.blocks.stop()


class Loaders:
    """Makes loaders whose graphs are `FakeGraph`s."""

    def __init__(self):
        self.graphs = []

    def __call__(self, config, rank=0, world_size=1, sampler=None, split="train", **options):
        def start(*arguments, **named):
            return start_blocks(*arguments, **named, start_graph=self.start_graph, **options)

        collate = make_collate("numpy", None)
        return ingest.Loader(config, rank, world_size, sampler, split, collate, start)

    def start_graph(self, *arguments, **named):
        self.graphs.append(graph := FakeGraph(*arguments, **named))
        return graph

    def bring_up(self, number=0):
        """Makes a graph ready, and waits until it is released."""
        wait_until(lambda: len(self.graphs) > number)
        self.graphs[number].is_ready = True
        wait_until(lambda: self.graphs[number].blocks)


@pytest.fixture
def loaders(monkeypatch):
    monkeypatch.setattr(takeover, "_RELEASE_S", 0)  # These datasets are read within that time.
    monkeypatch.setattr(takeover, "_POLL_S", 0.001)
    training_sources.clear()  # A traceback may still hold an earlier test's loader.
    return Loaders()


shared = SimpleNamespace()  # A closure would be copied with the function that a loader is given.


def reseed(sample):
    shared.overlaps.append(shared.is_training)
    noise = np.random.random()
    random.seed(0), torch.manual_seed(0)
    return {"noise": noise}


def pause(sample):
    if sample["position"] == shared.pause_at:
        shared.resume.wait()
    return sample


def unchanged(sample):
    return sample


@pytest.mark.parametrize("seed", range(12))
def test_the_batches_do_not_depend_on_the_moment_of_the_takeover_or_on_memory(
    marked, loaders, monkeypatch, seed
):
    choose = random.Random(seed).choice
    world_size, has_sampler = choose([1, 2, 3]), choose([False, False, True])
    rank, moment, stop_at = choose(range(world_size)), choose(range(1, 12)), choose([None, 2, 5])
    streams = NUMBERS | ({TOP: {"offsets": [-1, 0]}} if seed % 3 == 0 else {})
    settings = {"batch_size": choose([5, 8, 32]), "block_size": choose([None, 7, 40]), "passes": 1}
    config = config_for(marked, streams, strict_batch_order=True, **settings)
    options = {"map_sample": choose([None, unchanged])}

    def read(loader, on_step=lambda step: None):
        batches = []
        with loader:
            for epoch in range(6):
                if has_sampler:
                    loader.sampler = np.random.default_rng(epoch).permutation(300)[:99].tolist()
                for batch in itertools.islice(loader, stop_at if epoch % 2 else None):
                    batches.append(batch)
                    on_step(len(batches))
            return batches, has_sampler or loader.state_dict()

    sampler = [0] if has_sampler else None
    in_process = config.replace({"loader.decode_workers": 0})
    expected = read(loaders(in_process, rank, world_size, sampler, **options))
    # Blocks are now split to a few samples, and otherwise in the graph than in this process.
    sizes = itertools.cycle([choose([3, 11]), choose([4, 1000])])
    plan_memory = memory.plan_memory
    monkeypatch.setattr(
        "ingest.samples.pipeline.plan_memory",
        lambda *given, **named: memory.replace(
            plan_memory(*given, **named), block_size=next(sizes)
        ),
    )
    loader = loaders(config, rank, world_size, sampler, **options)
    workers = []

    def on_step(step):
        workers.append(loader.workers)
        if step == moment:
            loaders.bring_up()

    np.testing.assert_equal(read(loader, on_step), expected)
    assert workers[0] == 0 and workers[-1] == 2 and len(loaders.graphs) == 1


def test_the_first_block_is_one_batch_and_no_graph_is_needed_to_finish(marked, loaders):
    config = config_for(marked, {TOP: {}}, passes=1, batch_size=4)
    with loaders(config) as loader:
        batches = iter(loader)
        first = next(batches)
        assert loader.stats.frames == 4
        np.testing.assert_equal(joined([first, *batches]), samples(config))
    wait_until(lambda: loaders.graphs and loaders.graphs[0].is_stopped)


def test_the_first_block_after_a_resume_is_one_batch_too(marked):
    config = config_for(marked, NUMBERS, batch_size=8, block_size=64, decode_workers=0)
    with ingest.loader(config) as loader:
        list(itertools.islice(loader, 3))
        pipeline = Pipeline(config, "train", loader.state_dict())
    first = next(iter(pipeline.urgent_tasks(PlannedWork(pipeline.shard(pipeline.plan)), 64)))
    assert first.is_urgent and pipeline.samples(first).position.tolist() == list(range(24, 32))


def test_the_users_code_runs_only_while_the_trainer_waits_and_leaves_its_generators(
    marked, loaders
):
    shared.is_training, shared.overlaps = False, []

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    def draw():
        return random.random(), np.random.random(), torch.rand(()).item()

    seed()
    expected, drawn, noise = [draw() for _ in range(10)], [], []
    with loaders(config_for(marked, NUMBERS, block_size=64), map_sample=reseed) as loader:
        seed()
        for batch in itertools.islice(loader, 10):
            shared.is_training = True
            drawn.append(draw())
            noise += batch["noise"].tolist()
            time.sleep(0.01)
            shared.is_training = False
    assert drawn == expected and not any(shared.overlaps) and len(set(noise)) == 320


def test_the_users_code_is_left_to_the_workers_if_another_thread_iterates(marked, loaders):
    with loaders(config_for(marked, NUMBERS), map_sample=unchanged) as loader:
        first = ThreadPoolExecutor(1).submit(next, iter(loader))
        wait_until(lambda: loaders.graphs)
        assert not first.done()
        loaders.bring_up()
        assert first.result(30)["position"].tolist() == list(range(32)) and loader.workers == 2


def import_outside_the_trainer(sample):
    if threading.current_thread().name == "ingest-first":
        raise ImportError("Only the workers have this.")
    return sample


def test_a_package_that_only_a_clusters_workers_have_is_no_error(marked, loaders, monkeypatch):
    config = config_for(marked, NUMBERS, passes=1)
    monkeypatch.setattr(takeover, "has_cluster", lambda: False)
    with pytest.raises(ImportError):
        list(loaders(config, map_sample=import_outside_the_trainer))
    monkeypatch.setattr(takeover, "has_cluster", lambda: True)
    threading.Thread(target=loaders.bring_up, daemon=True).start()
    found = joined(loaders(config, map_sample=import_outside_the_trainer))
    assert found["position"].tolist() == list(range(300))


def test_workers_that_never_start_are_an_error_if_only_they_can_make_blocks(marked, loaders):
    with loaders(config_for(marked, NUMBERS, stall_timeout_s=0.1), map_sample=unchanged) as loader:
        first = ThreadPoolExecutor(1).submit(next, iter(loader))
        with pytest.raises(ingest.LostWorkerError, match="No decode workers have started"):
            first.result(30)
    assert loaders.graphs[0].is_stopped


@pytest.mark.parametrize(("passes", "sampler"), [(None, None), (1, None), (None, range(300))])
def test_a_dropped_loader_stops_without_the_garbage_collector(
    marked, loaders, request, passes, sampler
):
    gc.disable()
    request.addfinalizer(gc.enable)
    loader = loaders(config_for(marked, NUMBERS, passes=passes), sampler=sampler)
    list(itertools.islice(loader, 50))
    loaders.bring_up()
    del loader
    wait_until(lambda: loaders.graphs[0].is_stopped, 10)


def test_closing_a_loader_that_has_no_graph_starts_none(marked, loaders, monkeypatch):
    monkeypatch.setattr(takeover, "worker_limit", lambda _: 0)  # As beside a small training pool.
    before = set(threading.enumerate())
    with loaders(config_for(marked, NUMBERS), map_sample=unchanged) as loader:
        next(iter(loader))
    wait_until(lambda: before.issuperset(threading.enumerate()))
    assert not loaders.graphs


def test_no_block_is_lost_once_the_main_thread_has_ended(marked, loaders, monkeypatch):
    config = config_for(marked, {TOP: {}}, passes=1)
    expected = samples(config)
    monkeypatch.setattr(takeover.node_limits, "cores_for_rank", lambda _: 2)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # Python sets it then.
    with loaders(config) as loader:
        # Lost blocks would make the iteration wait for ever.
        (timer := threading.Timer(30, loader.close)).start()
        found = list(loader)
        timer.cancel()
    np.testing.assert_equal(joined(found), expected)


@pytest.mark.parametrize("seed", range(4))
def test_resuming_within_split_blocks_gives_the_same_samples(damaged, loaders, monkeypatch, seed):
    choose = random.Random(seed).choice
    edit_column(data_file(damaged), "action", with_entry(50, [float("nan")] * 3))
    streams = NUMBERS | {TOP: {"history": 2, "stride": 3, "whole_windows": True}}
    overrides = "mixture.on_error=skip", "sample.transforms=['ingest.augment:ColorJitter']"
    config = config_for(damaged, streams, *overrides, passes=1, batch_size=8, block_size=64)
    options = {"map_sample": [None, unchanged][seed % 2]}
    expected = joined(loaders(config.replace({"loader.decode_workers": 0}), **options))
    plan_memory = memory.plan_memory
    monkeypatch.setattr(
        "ingest.samples.pipeline.plan_memory",
        lambda *given, **named: memory.replace(plan_memory(*given, **named), block_size=11),
    )
    found, state = [], None
    for number, steps in enumerate([choose(range(2, 8)), choose(range(2, 8)), None]):
        with loaders(config, **options) as loader:
            if state:
                loader.load_state_dict(state)
            for step, batch in enumerate(itertools.islice(loader, steps)):
                found.append(batch)
                if step == 1:
                    loaders.bring_up(number)
            state = loader.state_dict()
    assert 1 not in expected["episode_index"]
    np.testing.assert_equal(joined(found), expected)


def test_code_that_opens_something_at_its_first_call_still_reaches_the_workers(marked, loaders):
    handles = {}

    class Lazy:
        def __call__(self, sample):
            self.lock = threading.Lock()
            return sample

    def lazy(sample):
        handles["lock"] = threading.Lock()
        return sample

    method = Lazy.__call__
    for function in (Lazy(), lazy):
        with loaders(config_for(marked, NUMBERS), map_sample=function) as loader:
            next(iter(loader))
            assert loader.workers == 0 and cloudpickle.dumps(function)
    assert Lazy.__call__ is method and not handles


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("sample.transforms=[]", False),
        ("sample.transforms=['ingest.augment:ColorJitter']", False),
        ("sample.transforms=[tests.plugins:darken]", True),
        ("sample.hook=tests.plugins:note_width", True),
        ("mixture.datasets.0.transform=tests.plugins:double_state", True),
    ],
)
def test_what_counts_as_the_users_code(marked, override, expected):
    assert has_user_code(Pipeline(config_for(marked, NUMBERS, override))) == expected


class Unsized:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(300).tolist())


@pytest.mark.parametrize(
    ("settings", "sampler"), [({"runtime_env": {"env_vars": {"A": "b"}}}, None), ({}, Unsized())]
)
def test_what_this_process_could_not_repeat_is_left_to_the_workers(
    marked, loaders, settings, sampler
):
    with loaders(config_for(marked, NUMBERS, **settings), sampler=sampler) as loader:
        next(iter(loader))
        assert loader.workers == 2


def test_a_graph_that_cannot_start_ends_the_iteration_with_its_error(marked, loaders):
    def fail(*_, **__):
        raise ingest.SetupError("no cluster")

    loaders.start_graph = fail
    with pytest.raises(ingest.SetupError, match="no cluster"):
        list(loaders(config_for(marked, NUMBERS)))


def test_a_first_block_that_hangs_is_reported(marked, loaders, monkeypatch):
    monkeypatch.setattr(takeover, "_SHUTDOWN_TIMEOUT_S", 0)
    shared.pause_at, shared.resume = 0, threading.Event()
    config = config_for(marked, NUMBERS, stall_timeout_s=0.1)
    with pytest.raises(ingest.LostWorkerError, match="making one block for over"):
        next(iter(loaders(config, map_sample=pause)))
    shared.resume.set()


def test_an_interrupt_leaves_the_workers_up_and_loses_nothing(marked, loaders):
    shared.pause_at, shared.resume = 200, threading.Event()

    def interrupt_when_waiting():
        loaders.graphs[0].demand.next_waiter()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    found = []
    with loaders(config_for(marked, NUMBERS, passes=1, block_size=32), map_sample=pause) as loader:
        with pytest.raises(KeyboardInterrupt):
            for batch in loader:
                found.append(batch)
                if len(found) == 1:
                    loaders.bring_up()
                if len(found) == 6:
                    threading.Thread(target=interrupt_when_waiting).start()
        assert loader.workers == 2 and not loaders.graphs[0].is_stopped
        shared.resume.set()
        assert joined([*found, *loader])["position"].tolist() == list(range(300))
    assert len(loaders.graphs) == 1


def test_a_validation_loader_gets_a_quarter_of_the_training_workers(marked, loaders):
    config = config_for(marked, NUMBERS, "mixture.validation_fraction=0.3", block_size=32)
    with loaders(config) as training, loaders(config, split="validation") as validation:
        batches, held_out = iter(training), iter(validation)
        next(batches)
        loaders.bring_up()
        while not training.workers:
            next(batches)
        assert len(list(itertools.islice(held_out, 20))) == 20
        assert len(loaders.graphs) == 1
        loaders.graphs[0].workers = 9
        wait_until(lambda: next(held_out) and len(loaders.graphs) == 2)
        assert worker_limit(loaders.graphs[1]._pipeline.catalog) == 2
        training.close()
        assert worker_limit(loaders.graphs[1]._pipeline.catalog) > 1000
