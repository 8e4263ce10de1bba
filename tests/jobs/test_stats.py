import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ingest
from ingest.statistics.quantiles import Histogram, QuantileSearch
from tests.jobs.support import config_for
from tests.support import (
    NUMBERS,
    TOP,
    command_here,
    data_file,
    edit_column,
    in_order,
    saved,
    with_entry,
    write_marked,
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    arrays(
        np.float32,
        st.tuples(st.integers(1, 300), st.integers(1, 3)),
        elements=st.floats(-1e6, 1e6, width=32),
    )
)
def test_quantiles_are_exact(values):
    def count(within):
        return Histogram.of(values[::2], within) + Histogram.of(values[1::2], within)

    search = QuantileSearch(count(None), values.shape[1])
    found = search.finish(count(search.bins))
    expected = np.quantile(values.astype(np.float64), [0.01, 0.99], axis=0)
    np.testing.assert_allclose([found["q01"], found["q99"]], expected, rtol=1e-9, atol=1e-7)


def test_stats_measure_what_enters_normalising_and_open_no_video(damaged, tmp_path):
    other = write_marked(tmp_path / "other", [300, 400, 30], cameras=())
    shutil.rmtree(damaged / "videos")
    numbers = NUMBERS | {"actions": NUMBERS["actions"] | {"delta": "state", "delta_dims": [1]}}
    datasets = [
        {"path": damaged, "group": "arm/1", "transform": "tests.plugins:double_state"},
        {"path": other, "group": "arm/1", "drop_first": 5},
        {"path": other, "name": "alone"},
    ]
    streams = {
        key: stream | {"normalize": "zscore", "pad_to": 8} for key, stream in numbers.items()
    }
    config = config_for(
        datasets, streams | {TOP: {"optional": True}}, f"sample.norm_stats={tmp_path / 'stats'}"
    )
    result = command_here("stats", saved(config, tmp_path), "--json")
    assert result.exit_code == 0, result.stderr
    assert list(json.loads(result.stdout)["groups"]) == ["arm/1", "alone"]
    written = json.loads((tmp_path / "stats/arm%2F1/norm_stats.json").read_text())["norm_stats"]
    entering = in_order(config_for(datasets[:2], numbers))
    for name in numbers:
        x = entering[name].reshape(-1, 3).astype(np.float64)
        expected = {
            "mean": x.mean(0),
            "std": x.std(0),
            "min": x.min(0),
            "max": x.max(0),
            "count": len(x),
        }
        for key, value in (
            expected | {"q01": np.quantile(x, 0.01, 0), "q99": np.quantile(x, 0.99, 0)}
        ).items():
            np.testing.assert_allclose(written[name][key], value, rtol=1e-9, err_msg=key)
    found = in_order(config_for(datasets[:2], streams, f"sample.norm_stats={tmp_path / 'stats'}"))
    np.testing.assert_allclose(found["actions"].std((0, 1)), [1] * 3 + [0] * 5, atol=1e-3)


def test_stats_refuse_nans_and_keep_a_supplied_file(damaged, tmp_path):
    (given_file := tmp_path / "theirs.json").write_text('{"norm_stats": {"state": {"mean": [0]}}}')
    with pytest.raises(ingest.ConfigError, match="would be lost"):
        ingest.stats(config_for(damaged, NUMBERS), given_file)
    edit_column(data_file(damaged), "observation.state", with_entry(46, [float("nan")] * 3))
    with pytest.raises(ingest.DataError, match=r"episode 1: 'state' is NaN .* row 5"):
        ingest.stats(config_for(damaged, NUMBERS), tmp_path / "out")


def test_stats_leave_out_validation_and_skipped_episodes(damaged, tmp_path):
    edit_column(data_file(damaged), "timestamp", with_entry(46, 9.0))
    config = config_for(
        damaged, NUMBERS, "mixture.on_error=skip", "mixture.validation_fraction=0.2"
    )
    found = ingest.stats(config, tmp_path / "all.json")["groups"]["all"]["norm_stats"]
    assert found["state"]["count"] == len(in_order(config)["state"]) < 300 - 60 + 1


@pytest.mark.parametrize("has_normalize", [False, True])
@pytest.mark.parametrize("folder", [None, "stats", "./stats/", "elsewhere"])
def test_stats_ask_only_for_missing_settings(marked, tmp_path, monkeypatch, folder, has_normalize):
    monkeypatch.chdir(tmp_path)
    streams = {"action": {"normalize": "zscore"} if has_normalize else {}}
    config = config_for(marked, streams, f"sample.norm_stats={folder or 'null'}")
    printed = command_here("stats", saved(config, tmp_path), "--out=stats").stdout
    is_set = folder in ("stats", "./stats/")
    assert (f"set sample.norm_stats to {tmp_path}/stats." in printed) != is_set
    assert ("No stream has normalize" in printed) != has_normalize
    assert ("normalises action with these" in printed) == (is_set and has_normalize)


@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_some_groups_get_the_same_files_without_reading_the_others(
    marked, damaged, tmp_path, on_error
):
    entries = [{"path": damaged, "name": "old"}, {"path": marked, "name": "new", "drop_first": 5}]
    config = config_for(entries, NUMBERS, f"mixture.on_error={on_error}")
    ingest.stats(config, tmp_path / "all")
    edit_column(data_file(damaged), "action", lambda rows: [None] * len(rows))
    assert list(ingest.stats(config, tmp_path / "some", groups=["new"])["groups"]) == ["new"]
    whole, some = ((tmp_path / f"{f}/new/norm_stats.json").read_text() for f in ("all", "some"))
    assert whole == some
    with pytest.raises(ingest.ConfigError, match="Did you mean 'new'"):
        ingest.stats(config, tmp_path / "some", groups=["neww"])
