"""`check` warns of numbers that never change, jump or lie far out, and ranks the episodes."""

import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.ndimage import gaussian_filter1d

import ingest
from tests.jobs.support import WITHOUT_RAY, config_for
from tests.support import command_here, edit_column, in_order, saved

STATE = "observation.state"
ROBOTS = {"g1": {}, "piper": {}, "cr5": {"tolerance_s": 0.11}, "gr1": {}}


def arm(seed, length=120):
    """Four joints that move smoothly, one that is unused, and a gripper that snaps shut."""
    noise = np.random.default_rng(seed).normal(size=(length + 41, 6))
    path = gaussian_filter1d(noise, 6, axis=0)[20:-20].astype(np.float32) * 3
    path[:, 4], path[:, 5] = 0.5, 100 * (np.arange(length + 1) > length // 2)
    return {STATE: path[:-1].copy(), "action": path[1:].copy()}


@pytest.fixture
def written(tmp_path):
    def write(episodes, name="d"):
        ingest.write_dataset(tmp_path / name, episodes, 30)
        return tmp_path / name

    return write


def warnings(report):
    return [(w.episode, w.kind) for w in report.datasets[0].warnings]


def numbers_of(data, name, **stream):
    entry = {"path": data / name, **ROBOTS[name]}
    return config_for(entry, {STATE: stream, "action": stream | {"horizon": 4}})


@pytest.mark.parametrize("name", ROBOTS)
def test_untouched_recordings_raise_no_alarm(data, name):
    for method in (None, "quantile"):
        report = ingest.check(numbers_of(data, name, normalize=method))
        assert report.usable and not warnings(report)
        assert report.datasets[0].ranking[0]["score"] < 0.7


@pytest.mark.parametrize("name", ROBOTS)
def test_a_spike_in_a_recording_ranks_first(copy_of, name):
    root = copy_of(name)
    file = sorted(root.glob("data/*/*.parquet"))[-1]
    table = pq.read_table(file)
    actions, episode = np.array(table["action"].to_pylist()), table["episode_index"][77].as_py()
    actions[77, 2] += 2 * np.median(np.sort(np.ptp(actions, axis=0))[-6:])
    edit_column(file, "action", lambda _: actions.tolist())
    report = ingest.check(numbers_of(root.parent, name))
    assert warnings(report) == [(episode, "jump")]
    assert "in frame 77," in report.datasets[0].warnings[0].message
    assert report.most_unusual()[0]["episode_index"] == episode


@pytest.mark.parametrize("count", [1, 2, 3, 12])
def test_grippers_and_unused_joints_are_no_warning(written, count):
    episodes = [arm(seed) for seed in range(count)]
    for episode in episodes[1:]:  # The gripper is used only once.
        episode["action"][:, 5] = episode[STATE][:, 5] = 0
    report = ingest.check(config_for(written(episodes)))
    assert not warnings(report)
    assert report.datasets[0].constant["action"] == {"dimensions": [4], "width": 6}


def test_each_trait_ranks_its_episode(written, monkeypatch):
    monkeypatch.setattr("ingest.jobs.check.numbers.baseline._MAX_EPISODES", 12)
    episodes = [arm(seed) for seed in range(24)]
    episodes[3]["action"][50, 4] = 40
    episodes[5][STATE][60:, 1] += 4
    episodes[7]["action"][:, 0] += 12
    episodes[9]["action"][:] = episodes[9]["action"][0]
    episodes[11]["action"][:, :4] += np.random.default_rng(0).normal(size=(120, 4)) * 0.04
    for values in episodes[13].values():
        values[30:] = values[30]
    episodes[15], episodes[17] = arm(15, 480), arm(17, 30)
    report = ingest.check(config_for(written(episodes)))
    assert warnings(report) == [(3, "jump"), (5, "jump"), (7, "outlier"), (9, "constant")]
    ranked = report.rankings["d"].to_pylist()
    reasons = {3: "jump", 5: "jump", 7: "outlier", 9: "constant"}
    assert {row["episode_index"]: row["reason"] for row in ranked[:4]} == reasons
    reasons = {11: "jerk", 13: "idle", 15: "long", 17: "short"}
    assert {row["episode_index"]: row["reason"] for row in ranked[4:8]} == reasons
    assert ranked[0]["episode_index"] == 3
    titles = re.findall("<h3>(.*)</h3>", report.to_html())
    assert titles[0] == "State and action of episode 3: jump" and titles[3:] == ["All episodes"]
    assert [row["score"] >= 1 for row in ranked] == [True] * 4 + [False] * 20


def test_a_glitch_in_every_episode_is_one_finding(written):
    episodes = [arm(seed) for seed in range(6)]
    for at, episode in enumerate(episodes):
        episode[STATE][10 + at, 2] = 65535
    report = ingest.check(config_for(written(episodes)))
    (finding,) = report.findings(report.datasets[0])
    assert finding.line.startswith("warning: all 6 episodes, jump: ")


def test_only_rows_that_reach_a_sample_count(written):
    episodes = [arm(seed) for seed in range(4)]
    episodes[1]["action"][-2, 0] = 50
    episodes[2]["action"][-1, 0] = np.nan
    entry = {"path": written(episodes), "drop_last": 4}
    assert not warnings(ingest.check(config_for(entry, {"action": {"horizon": 3}})))
    assert warnings(ingest.check(config_for(entry, {"action": {"horizon": 4}}))) == [(1, "jump")]


def test_actions_that_never_change_are_a_fault(written):
    dead = {"action": np.full((40, 3), 2000.0), STATE: np.ones((40, 3))}
    result = command_here("check", written([dead] * 3), WITHOUT_RAY)
    assert result.exit_code == 1 and "no faults" not in result.stdout
    assert "constant: 'action' never changes: it is the same in all 120 frames" in result.stdout
    assert result.stdout.startswith("d: 3 episodes, 120 frames, 1 fault, 1 warning")


@pytest.mark.parametrize("method", ["zscore", "quantile", "minmax"])
def test_the_largest_normalised_value_is_the_loaders(written, tmp_path, method):
    episodes = [arm(seed) for seed in range(8)]
    episodes[2]["action"][70, 1] = -9
    entries = [
        {"path": written(episodes[:5], "a"), "weight": 3, "validation_episodes": [4]},
        {"path": written(episodes[5:], "b"), "weight": 1, "frame_weight": "1 + frame_index"},
    ]
    actions = {"horizon": 5, "delta": STATE, "delta_dims": [0, 1], "pad_to": 8, "normalize": method}
    streams = {STATE: {"history": 9, "normalize": method}, "action": actions}
    entries = [entry | {"group": "arm"} for entry in entries]
    config = config_for(entries, streams, f"sample.norm_stats={tmp_path}/stats")
    before = ingest.check(config)
    assert before.usable and before.needs_statistics and not (tmp_path / "stats").exists()
    ingest.stats(config)
    after, found = ingest.check(config), in_order(config, split="all")
    for report in (before, after):
        for name in streams:
            peaks = report.datasets[0].largest_normalised[name]
            largest = np.abs(found[name][found["dataset_index"] == 0]).max()
            assert abs(peaks[0]["value"]) == pytest.approx(largest, rel=1e-3)
        if method != "minmax":
            assert [peaks[0][key] for key in ("episode", "frame", "dimension")] == [2, 70, 1]


def test_unlike_scales(written, tmp_path):
    radians = written([{"action": arm(seed)["action"][:, :4]} for seed in range(3)], "radians")
    ticks = written([{"action": arm(seed)["action"][:, :4] * 650} for seed in range(3)], "ticks")
    report = ingest.check(config_for([{"path": p, "group": "arm"} for p in (radians, ticks)]))
    assert report.usable and "unlike units" in report.mixture_warnings[0]
    assert not ingest.check(config_for([radians, ticks])).mixture_warnings

    streams = {"action": {"normalize": "zscore"}}
    ingest.stats(config_for(radians, streams), file := tmp_path / "radians.json")
    borrowing = ingest.check(config_for({"path": ticks, "norm_stats": str(file)}, streams))
    assert warnings(borrowing) == [(None, "normalised")]


def test_the_printed_lines_use_the_ranking(written, tmp_path):
    episodes = [arm(seed) for seed in range(5)]
    episodes[3]["action"][9, 0] = 30
    root, folder = written(episodes), tmp_path / "my: ranks"
    file = saved(config_for({"path": root, "exclude_episodes": [0]}), tmp_path)
    text = command_here("check", file, "--ranking", folder).stdout
    assert re.search(r"length\n  d +3 .* jump ", text)
    lines = "".join(f"    {line}\n" for line in re.findall("^  (?:tables|where):.*", text, re.M))
    file.write_text(file.read_text().replace("sample:", f"{lines}sample:"))
    assert set(in_order(ingest.load_config(file))["episode_index"]) == {1, 2, 4}
    result = json.loads(command_here("check", file, "--json").stdout)
    assert not result["datasets"][0]["warnings"] and result["ranking"][0]["score"] < 1

    table = (folder / "d.csv").read_text()
    with pytest.raises(ingest.ConfigError, match="as a side table"):
        command_here("check", file, "--ranking", folder)
    (tmp_path / "d.csv").write_text("episode_index,success\n")
    with pytest.raises(ingest.ConfigError, match="is not a ranking"):
        command_here("check", file, "--ranking", tmp_path)
    assert (folder / "d.csv").read_text() == table
