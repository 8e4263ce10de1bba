"""The ranges and the counts that `describe` reports."""

import json

import numpy as np
import pytest

import ingest
from ingest.cli import text
from ingest.samples import ranges
from tests.support import (
    NUMBERS,
    TOP,
    config_for,
    data_file,
    edit_column,
    edit_json,
    in_order,
    samples,
    with_entry,
    write_marked,
)


def described(config):
    found = ingest.describe(config, samples=9, memory=True, ranges=True)
    found = json.loads(json.dumps(found, allow_nan=False))
    return found["datasets"], " ".join(text.describe(found).split())


def test_ranges_are_of_the_kept_frames_whatever_the_stored_statistics_say(damaged):
    key, names = "observation.state", ["episode", "frame", "noise"]
    edit_json(damaged / "meta/info.json", lambda info: info["features"][key].update(names=names))
    edit_json(damaged / "meta/stats.json", lambda stats: stats[key].update(max=[99] * 3))
    streams = {"state": {"source": [{"key": key, "indices": [2, 1]}, "index", "action"]}, TOP: {}}
    entry = {"path": damaged, "exclude_episodes": [6], "drop_first": 3, "where": "frame_index < 50"}
    config = config_for(entry | {"validation_episodes": [4]}, streams)
    (found,), printed = described(config)
    values, dimensions = in_order(config)["state"], found["dimensions"]["state"]
    assert list(found["dimensions"]) == ["state"]
    assert [d["name"] for d in dimensions] == ["noise", "frame", None, None, None, None]
    assert [d["min"] for d in dimensions] == values.min(0).tolist()
    assert [d["max"] for d in dimensions] == values.max(0).tolist()
    assert found["ranges_of"] == {"episodes": 4, "frames": len(values), "before": []}
    assert "as stored, in all kept frames" in printed and "1 frame 3 to 49" in printed


def test_odd_values(tmp_path):
    episode = {
        "clock": np.array([2**60 + 1, 2**60 + 2]),
        "seconds": np.array([1.7e9, 1.7e9 + 0.5]),
        "pose": np.arange(8.0).reshape(2, 2, 2),
        "gaps": np.array([[np.nan, np.inf], [np.nan, 5]]),
        "success": True,
    }
    ingest.write_dataset(tmp_path / "d", [episode], 30)
    entry = {"path": tmp_path / "d", "rescale": {"pose": {"scale": 2}}}
    (found,), printed = described(config_for(entry, {key: {} for key in episode}))
    assert {k: [(d["min"], d["max"]) for d in v] for k, v in found["dimensions"].items()} == {
        "clock": [(2**60 + 1, 2**60 + 2)],
        "seconds": [(1.7e9, 1.7e9 + 0.5)],
        "pose": [(0, 6), (1, 7)],
        "gaps": [(None, None), (5, 5)],
        "success": [(1, 1)],
    }
    assert "1700000000 to 1700000000.5" in printed and "5, constant" in printed
    assert "before its rescale" in printed


def test_a_range_of_some_episodes_says_so(damaged, monkeypatch):
    edit_column(data_file(damaged), "action", with_entry(46, None))
    (found,), printed = described(config_for(damaged, NUMBERS))
    assert found["ranges_of"]["frames"] == 300 - 60 and "in 6 of its 7 episodes" in printed
    monkeypatch.setattr(ranges, "_BUDGET_S", -1)
    entries = [{"path": damaged, "exclude_episodes": [1]}] * 70
    datasets, printed = described(config_for(entries, NUMBERS))
    assert {dataset["ranges_of"]["episodes"] for dataset in datasets} == {1}
    assert printed.count("in 1 of its 6 episodes") == 20 and "seen 0.00054 times" in printed


def test_no_rows_are_read_unless_ranges_are_asked_for(marked, monkeypatch):
    monkeypatch.setattr("ingest.catalog.catalog.read_rows", None)
    assert "dimensions" not in ingest.describe(config_for(marked))["datasets"][0]


@pytest.mark.parametrize("asked", [100, 450, 10_000])
def test_times_seen_in_a_finite_run(marked, tmp_path, asked):
    other = write_marked(tmp_path / "other", [50], cameras=())
    entries = [{"path": path, "weight": w} for path, w in [(marked, 1), (other, 0), (other, 1)]]
    config = config_for(entries, NUMBERS, passes=2, shuffle=False)
    delivered = samples(config)["dataset_index"][:asked]
    found = ingest.describe(config, samples=asked)
    seen = [d["times_seen"]["mean"] * d["frames"] for d in found["datasets"]]
    assert found["samples"] == len(delivered)
    assert seen == pytest.approx(np.bincount(delivered, minlength=3))
