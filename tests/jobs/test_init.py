"""`init` writes a config that `check` passes and that gives the right samples."""

import json
import os
import shlex
import shutil

import numpy as np
import pytest

import ingest
from tests.jobs.support import WITHOUT_RAY
from tests.support import (
    assert_shows_its_row,
    command_here,
    data_file,
    edit_column,
    edit_json,
    in_order,
    marked_frames,
    with_entry,
    write_marked,
)

PREFIX = "observation.images."


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def robot(root, fps=30, cameras="top", width=3, episodes=2, scale=1, names=None, **columns):
    """Writes a robot whose action is its next state. Frames show their camera's number."""
    recorded = []
    for number in range(episodes):
        time = np.arange(13)[:, None] / 5 + number
        state = np.float32(scale * np.sin(time + np.arange(width)))
        episode = {"observation.state": state[:-1], "action": state[1:]} | columns
        for at, camera in enumerate(cameras.split()):
            episode[PREFIX + camera] = marked_frames(number, 12, at)
        recorded.append({key: value for key, value in episode.items() if value is not None})
    ingest.write_dataset(root, recorded, fps, version="v2.1")
    for key in ("observation.state", "action") if names else ():
        edit_json(root / "meta/info.json", lambda i, k=key: i["features"][k].update(names=names))
    return root


def initialised(*paths, overrides=()):
    """Runs `init`, and returns its result and the config, which passes `check`."""
    result = ingest.init(paths, overrides=[WITHOUT_RAY, *overrides], force=True)
    config = ingest.load_config(result["out"])
    ingest.stats(config)
    report = ingest.check(config)
    assert report.usable, report.to_dict()
    assert ingest.training.refusal(config) is None
    return result, config


def sources(result):
    return {
        d["name"]: {stream: keys[0].removeprefix(PREFIX) for stream, keys in d["sources"].items()}
        for d in result["datasets"]
    }


def test_unlike_robots_become_one_mixture(tmp_path):
    robot(tmp_path / "all/aloha", 50, "cam_right_wrist cam_high cam_left_wrist head_depth", 6)
    robot(tmp_path / "all/arm", 10, "wrist front", 3, episodes=1, scale=57)
    robot(tmp_path / "all/blind", 30, "", 4)
    result, config = initialised("all")
    numbers = {"state": "observation.state", "actions": "action"}
    wrists = {"left_wrist": "cam_left_wrist", "right_wrist": "cam_right_wrist"}
    assert sources(result) == {
        "aloha": {"scene": "cam_high", **wrists, **numbers},
        "arm": {"scene": "front", "left_wrist": "wrist", **numbers},
        "blind": numbers,
    }
    assert (config.sample.fps, result["streams"]["actions"]) == (10, [10, 6])
    found = in_order(config)
    assert (found["scene_mask"] == (found["dataset_index"] < 2)).all()
    assert_shows_its_row({k: v[found["scene_mask"]] for k, v in found.items()}, "scene", 1)
    for number in range(3):
        state = found["state"][found["dataset_index"] == number, :3]
        np.testing.assert_allclose(state.std(axis=0), 1, atol=0.01)
    assert set(in_order(config, split="validation")["dataset_index"]) == {0, 2}


def test_relative_actions_are_not_skipped(tmp_path):
    deltas = np.random.default_rng(0).normal(size=(12, 3))
    paths = robot(tmp_path / "slow", 10, ""), robot(tmp_path / "fast", 30, "", action=deltas)
    assert initialised(*paths)[1].sample.fps == "native"


def test_a_spike_does_not_make_actions_look_relative(tmp_path):
    spiked = np.sin(np.arange(1, 101)[:, None] / 5 + np.arange(3))
    columns = {"observation.state": np.roll(spiked, 1, axis=0), "action": spiked}
    spiked[40] = 500
    ingest.write_dataset(tmp_path / "fast", [columns], 30)
    assert initialised(robot(tmp_path / "slow", 10, ""), "fast")[1].sample.fps == 10


def test_a_black_camera_is_not_used(tmp_path):
    robot(tmp_path / "a", cameras="side", **{PREFIX + "top": np.zeros_like(marked_frames(0, 12))})
    result, _ = initialised("a")
    assert sources(result)["a"]["scene"] == "side"
    assert "scene_2" not in result["streams"] and "black" in result["datasets"][0]["notices"][0]


def test_warnings_are_counted_as_check_counts_them(tmp_path):
    frames = marked_frames(0, 12).copy()
    frames[6:] = 0
    robot(tmp_path / "a", cameras="", episodes=3, **{PREFIX + "top": frames})
    result, config = initialised("a")
    assert len(ingest.check(config).datasets[0].warnings) == 3
    assert result["datasets"][0]["warnings"] == 1 and "scene" in result["streams"]


def test_a_camera_without_files_is_not_read_under_the_others_name(tmp_path):
    robot(tmp_path / "a", cameras="top wrist")
    shutil.rmtree(robot(tmp_path / "b", cameras="top wrist") / f"videos/chunk-000/{PREFIX}wrist")
    result, config = initialised("a", "b")
    assert "wrist" not in sources(result)["b"] and "wrist" in result["datasets"][1]["notices"][0]
    found = in_order(config)
    assert (found["wrist_mask"] == (found["dataset_index"] == 0)).all()


@pytest.mark.parametrize("damaged", [2, 4])
def test_a_camera_that_does_not_decode_costs_no_episodes(tmp_path, damaged):
    root = robot(tmp_path / "a", cameras="top wrist", episodes=4)
    for file in sorted(root.glob("videos/*/*wrist/*.mp4"))[:damaged]:
        content = bytearray(file.read_bytes())
        start = content.index(b"mdat") + 4
        size = int.from_bytes(content[start - 8 : start - 4], "big") - 8
        content[start : start + size] = bytes(size)
        file.write_bytes(content)
    (summary,) = initialised("a")[0]["datasets"]
    assert (summary["episodes"], list(summary["sources"])) == (4, ["scene", "state", "actions"])
    assert ".mp4" in summary["notices"][0]


def test_a_partial_download_keeps_its_cameras_and_loses_episodes(tmp_path):
    root = robot(tmp_path / "a", cameras="top wrist", episodes=4)
    for file in root.glob("videos/*/*/*[03].mp4"):
        file.unlink()
    result, config = initialised("a")
    assert {"scene", "wrist"} <= sources(result)["a"].keys()
    assert config.mixture.datasets[0].exclude_episodes == (0, 3)
    assert set(in_order(config)["episode_index"]) == {2}


def test_the_settings_that_check_needs_are_included(tmp_path):
    root = write_marked(tmp_path / "a", [12] * 3)
    edit_column(data_file(root), "timestamp", lambda t: [s * 1.1 for s in t])
    edit_column(data_file(root), "action", with_entry(0, [np.nan] * 3))
    _, config = initialised(root, overrides=["sample.streams.actions.horizon=2"])
    entry = config.mixture.datasets[0]
    assert (entry.align, entry.camera_lag) == ("row", {}) and entry.tolerance_s > 0.003
    found = in_order(config)
    assert_shows_its_row(found, "scene")
    assert found["actions"].shape[1:] == (2, 3) and np.isfinite(found["actions"]).all()


def test_one_robot_shares_statistics_and_an_order_unless_its_units_differ(tmp_path):
    robot(tmp_path / "a", cameras="", names=["left", "right", "gripper"])
    robot(tmp_path / "b", cameras="", names=["right", "left", "gripper"])
    for name, scale in (("c", 1), ("d", 57)):
        robot(tmp_path / name, cameras="", width=2, scale=scale, names=["elbow", "gripper"])
    _, config = initialised(".")
    a, b, c, d = config.mixture.datasets
    assert a.group and a.group == b.group and c.group is d.group is None
    assert b.sources["actions"][0].indices == b.sources["state"][0].indices == (1, 0, 2)
    assert not (a.sources or c.sources or d.sources)


def test_nested_folders_odd_names_and_unusable_datasets(tmp_path, monkeypatch):
    odd = "it's #1: [a], {b} é\nx"
    for folder in ("lab/day 1/run", "lab/day 2/run", f"lab/{odd}", "lab/x=1/1e3", "lab/.old/run"):
        robot(tmp_path / folder, cameras="")
    (tmp_path / "lab/day 1/loop").symlink_to(tmp_path / "lab")
    shutil.rmtree(robot(tmp_path / "lab/no\nrows") / "data")
    shutil.rmtree(robot(tmp_path / "lab/no meta") / "meta")
    robot(tmp_path / "lab/no action", action=None)
    output = command_here("init", "lab/", "lab/x=1", "--out", "my mix/a.yaml", WITHOUT_RAY).stdout
    text = (tmp_path / "my mix/a.yaml").read_text()
    assert "for 4 of 7 datasets" in output
    assert output.count("Left out: ") == text.count("# Left out: ") == 3
    assert shlex.split(output.splitlines()[-1]) == ["ingest", "train", "my mix/a.yaml"]
    monkeypatch.chdir(tmp_path / "lab")
    config = ingest.load_config(tmp_path / "my mix/a.yaml")
    assert config.mixture.names() == ["day 1-run", "day 2-run", odd, "1e3"]
    assert config.train.run_dir == str(tmp_path / "my mix/runs/a")
    assert len(ingest.stats(config)["groups"]) == 4


def test_a_bucket_is_searched_and_its_keys_stay_out_of_the_file(s3, tmp_path):
    for folder in ("first/arm", "second arm"):
        robot(s3.root / "for-init/lab" / folder)
    options = f"mixture.storage_options={json.dumps(s3.options())}"
    output = command_here("init", "s3://for-init", options, WITHOUT_RAY).stdout
    assert "dummy" not in output + (tmp_path / "mix.yaml").read_text()
    assert "secret_key given again" in output
    config = ingest.load_config("mix.yaml", [options])
    assert config.mixture.datasets[1].path == "s3://for-init/lab/second arm"
    assert set(ingest.stats(config)["groups"]) == {"arm", "second arm"}


def test_a_column_of_another_name_can_be_given(tmp_path):
    robot(tmp_path / "a", action=None, u=np.random.default_rng(0).normal(size=(12, 2)))
    with pytest.raises(ingest.ConfigError, match=r"datasets\.0\.sources\.actions=KEY"):
        ingest.init("a")
    assert not (tmp_path / "mix.yaml").exists()
    result, _ = initialised("a", overrides=["mixture.datasets.0.sources.actions=u"])
    assert sources(result)["a"]["actions"] == "u"


def test_nothing_is_overwritten_or_resumed_unasked(tmp_path):
    robot(tmp_path / "a", cameras="")
    (file := tmp_path / "mix.yaml").write_text("mine")
    (tmp_path / "runs/mix").mkdir(parents=True)
    with pytest.raises(ingest.ConfigError, match="--force"):
        ingest.init("a")
    with pytest.raises(ingest.DataError, match="Nothing exists"):
        ingest.init(["a", "typo"], force=True)
    (tmp_path / "b" / os.fsdecode(b"\xff")).mkdir(parents=True)
    with pytest.raises(ingest.DataError, match="not UTF-8"):
        ingest.init(".", force=True)
    assert file.read_text() == "mine"
    result = json.loads(command_here("init", "a", "--force", "--json").stdout)
    assert ingest.load_config(file).train.run_dir == result["run_dir"] == f"{tmp_path}/runs/mix-2"
