"""`bench` against sources whose true rate is known, on a simulated clock."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import ingest
from ingest.cli import text
from ingest.delivery.collate import make_collate
from ingest.jobs import bench
from ingest.samples.block import Block
from ingest.samples.demand import Demand
from ingest.samples.report import Report
from tests.support import NUMBERS, TOP, config_for


class Pool:
    """Workers that each finish two blocks every `period_s`, one worker `lag_s` after another."""

    prefetches = False

    def __init__(self, workers, period_s, lag_s, size, blocks=None):
        self.workers = self.max_workers = workers
        self.now, self.demand, self.stop = 0.0, Demand(), lambda: None
        self._period_s, self._lag_s, self._size, self._blocks = period_s, lag_s, size, blocks

    def __iter__(self):
        columns = dict.fromkeys(("dataset_index", "episode_index"), np.zeros(self._size, int))
        for number in itertools.islice(itertools.count(), self._blocks):
            turn, worker = divmod(number // 2, self.workers)
            self.now = 30 + turn * self._period_s + worker * self._lag_s
            yield Block(columns, Report(samples=self._size, seconds={"read": self._size / 100}))


def measured(monkeypatch, pool, size, seconds):
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: pool.now))
    with ingest.Batches(pool, 8, make_collate("numpy", None)) as batches:
        return bench.measure(batches, size, seconds)


@pytest.mark.parametrize("workers", [1, 2, 7])
@pytest.mark.parametrize(("period_s", "lag_s"), [(0.5, 0), (9, 0), (9, 1.2), (100, 3)])
@pytest.mark.parametrize("seconds", [1, 20])
def test_bursts_and_slow_sources_give_the_true_rate(monkeypatch, workers, period_s, lag_s, seconds):
    found = measured(monkeypatch, Pool(workers, period_s, lag_s, 32), 32, seconds)
    assert found["samples_per_s"] == pytest.approx(2 * 32 * workers / period_s)
    assert found["samples_per_s"] == pytest.approx(8 / found["wait_s"]["mean"])
    assert found["stage_ms"] == {"read": pytest.approx(10)}
    assert not found["includes_start_up"] and seconds <= found["seconds"] < seconds + period_s


def test_a_stream_that_ends_in_its_first_burst_includes_the_start(monkeypatch):
    found = measured(monkeypatch, Pool(2, 9, 0, 32, blocks=3), 32, 20)
    assert found["includes_start_up"] and (found["samples"], found["seconds"]) == (96, 30)
    assert found["samples_per_s"] == pytest.approx(8 / found["wait_s"]["mean"])


clock = SimpleNamespace(now=0.0)


def take_a_second(sample):
    clock.now += 1
    return sample


@pytest.mark.parametrize("seconds", [1, 200])
@pytest.mark.parametrize("batch_size", [4, 32, 64])
def test_a_slow_source_in_this_process(marked, monkeypatch, batch_size, seconds):
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    settings = {"decode_workers": 0, "batch_size": batch_size, "block_size": 32}
    config = config_for(marked, NUMBERS, f"sample.hook={__name__}:take_a_second", **settings)
    assert ingest.bench(config, seconds=seconds)["samples_per_s"] == 1


@pytest.mark.parametrize("passes", [None, 1])
@pytest.mark.parametrize("streams", [NUMBERS, {TOP: {}}])
def test_the_printed_figures_agree(marked, streams, passes):
    settings = {"decode_workers": 0, "batch_size": 4, "block_size": 20, "passes": passes}
    found = ingest.bench(config_for(marked, streams, **settings), seconds=0.2)
    assert found["samples"] / found["seconds"] == pytest.approx(4 / found["wait_s"]["mean"])
    assert found["shares"] == {"marked": 1}
    assert ("Frame cache" in text.bench(found)) == (TOP in streams)
