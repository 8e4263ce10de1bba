"""A loader's counters cover the samples that were delivered, however blocks are cut."""

import itertools

import numpy as np
import pytest

import ingest
from ingest.delivery.stats import Stats
from ingest.graph import tables
from ingest.samples.report import Report
from tests.support import TOP, config_for, data_file, edit_column, local_loader, with_entry


@pytest.mark.parametrize(("batch_size", "block_size"), [(4, 128), (7, 20), (32, 5)])
@pytest.mark.parametrize("has_pool", [False, True])
def test_frames_are_those_of_the_delivered_samples(damaged, batch_size, block_size, has_pool):
    edit_column(data_file(damaged), "timestamp", with_entry(46, 9.0))
    settings = {"batch_size": batch_size, "block_size": block_size, "decode_workers": 0}
    streams = {TOP: {"offsets": [-1, 0]}}
    config = config_for(damaged, streams, "mixture.on_error=skip", passes=1, **settings)
    with local_loader(config) if has_pool else ingest.loader(config, format="numpy") as loader:
        for _ in range(2):
            for _ in loader:
                stats = loader.stats
                assert stats.cached_frames <= stats.frames == 2 * stats.samples
    assert stats.cached_frames == stats.frames == 2 * 240 and "frames=480" in repr(stats)


def test_a_block_s_time_counts_as_its_samples_are_delivered():
    stats = Stats()
    for seconds, sizes in [(10.0, [10, 40, 50]), (30.0, [25, 75])]:
        before = stats.stage_s.get("read", 0)
        stats.add_report(Report(samples=100, seconds={"read": seconds}))
        stats.add_report(Report())  # As the coordinator's events are.
        for size, done in zip(sizes, itertools.accumulate(sizes), strict=True):
            stats.samples += size
            assert stats.stage_s["read"] == pytest.approx(before + seconds * done / 100)


def test_the_pieces_of_a_table_share_its_costs():
    report = Report(seconds={"read": 8.0}, frames=16, cached_frames=8)
    table = tables.with_metadata(tables.to_table({"position": np.arange(8)}), 0, report)
    found = tables.to_block(table.slice(0, 2)).report
    assert found == Report(samples=2, seconds={"read": 2.0}, frames=4, cached_frames=2)
