"""What a loader publishes through `ray.util.metrics`. Ray itself is replaced here."""

import sys
import threading
from collections import defaultdict
from types import SimpleNamespace

import pytest

import ingest
from ingest.graph import metrics
from tests.support import NUMBERS, TOP, config_for, data_file, edit_column, wait_until, with_entry


@pytest.fixture
def published(monkeypatch):
    """The metrics' values, by rank and split, and then by name."""
    values = defaultdict(dict)

    class Metric:
        def __init__(self, name, description, tag_keys):
            self.name = name.removeprefix("ingest_")

        def set(self, value, tags):
            values[tags["rank"], tags["split"]][self.name] = value

        def inc(self, value, tags):
            assert value > 0  # Ray raises otherwise.
            self.set(values[tags["rank"], tags["split"]].get(self.name, 0) + value, tags)

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: True))
    monkeypatch.setitem(
        sys.modules, "ray.util.metrics", SimpleNamespace(Counter=Metric, Gauge=Metric)
    )
    monkeypatch.setattr(metrics, "_PERIOD_S", 0.02)
    return values


def test_the_totals_span_epochs_and_the_cache_share_is_recent(published, damaged):
    edit_column(data_file(damaged), "timestamp", with_entry(46, 9.0))
    config = config_for(damaged, {TOP: {}}, "mixture.on_error=skip", passes=1, decode_workers=0)
    threads, waited, shown = set(threading.enumerate()), 0, published["0", "all"]
    with ingest.loader(config, split="all", format="numpy") as loader:
        for epoch in (1, 2):
            assert sum(len(batch["position"]) for batch in loader) == 240
            waited += loader.stats.wait_s
            wait_until(lambda: shown.get("samples") == 240 * epoch)  # noqa: B023
    assert shown == {
        "samples": 480,
        "wait_seconds": pytest.approx(waited, abs=0.01),
        "skipped_samples": 120,
        "cache_share": 1,
        "queue_depth": 0,
        "decode_workers": 0,
    }
    assert "ingest-metrics" not in {thread.name for thread in set(threading.enumerate()) - threads}


def test_a_wait_shows_while_it_lasts(published, marked):
    def stall(sample):
        wait_until(lambda: published["1", "train"].get("wait_seconds", 0) > 0.1, 10)
        return sample

    config = config_for(marked, NUMBERS, decode_workers=0)
    with ingest.loader(config, rank=1, world_size=2, format="numpy", map_sample=stall) as loader:
        next(iter(loader))
    assert published["1", "train"]["skipped_samples"] == 0
    assert "cache_share" not in published["1", "train"]
