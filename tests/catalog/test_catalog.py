import shutil
import subprocess
import sys

import numpy as np
import pytest

import ingest
from tests.support import (
    NUMBERS,
    TOP,
    assert_shows_its_row,
    config_for,
    edit_json,
    in_order,
    samples,
    saved,
    write_marked,
)

TACTILE = ["left_tactile_0", "right_tactile_left"]


@pytest.fixture(scope="module")
def gripper(tmp_path_factory):
    cameras = [TOP, *(f"observation.images.{key}" for key in TACTILE)]
    return write_marked(tmp_path_factory.mktemp("c") / "gripper", [9, 8], 15, cameras, width=5)


def test_describe_gives_shapes_without_ray_or_torch(marked, tmp_path):
    streams = {
        "top": {"source": TOP, "size": [20, 30], "offsets": [-1, 0]},
        "actions": {"source": "action", "horizon": 5, "pad_to": 8},
    }
    config = config_for(marked, streams)
    found = ingest.describe(config)
    assert (found["frames"], found["episodes"], found["fps"]) == (300, 7, 30)
    assert found["tasks"] == ["task 0", "task 1", "task 2"]
    made = samples(config, 3)
    assert found["shapes"] == {key: value.shape[1:] for key, value in made.items()}
    assert found["dtypes"] == {k: v.dtype.name.replace("object", "str") for k, v in made.items()}
    assert (found["shapes"]["top"], found["shapes"]["actions"]) == ((2, 3, 20, 30), (5, 8))
    script = (
        "import ingest, sys; ingest.describe(ingest.load_config(sys.argv[1])); print(*sys.modules)"
    )
    loaded = subprocess.check_output(
        [sys.executable, "-c", script, saved(config, tmp_path)], text=True
    )
    assert not {"ray", "torch"} & set(loaded.split())


@pytest.mark.parametrize("streams", [None, {}])
def test_no_streams_means_everything(marked, streams):
    found = ingest.describe(config_for(marked, streams))["streams"]
    assert set(found) == {TOP, "observation.state", "action", "timestamp"}


def test_tactile_off_opens_neither_spelling(gripper, tmp_path):
    root = shutil.copytree(gripper, tmp_path / "g")
    for folder in root.glob("videos/*tactile*"):
        shutil.rmtree(folder)
    found = samples(config_for({"path": root, "tactile": False}))
    assert [key for key in found if "images" in key] == [TOP]
    with pytest.raises(ingest.DataError, match=r"tactile.*file-000.mp4 is missing"):
        ingest.stream(config_for(root))


@pytest.mark.parametrize("key", TACTILE)
def test_a_needed_camera_that_is_switched_off_is_refused(gripper, key):
    config = config_for(
        {"path": gripper, "tactile": False}, {"touch": {"source": f"observation.images.{key}"}}
    )
    with pytest.raises(ingest.ConfigError, match=f"'gripper'.*{key}.*tactile: false"):
        ingest.stream(config)


@pytest.mark.parametrize(
    ("entry", "streams", "message"),
    [
        ({}, {"acton": {}}, "needs 'acton'.*Did you mean 'action'"),
        ({}, {"action": {"pad_to": 2}}, "3 wide, over its pad_to of 2, and is never cut"),
        ({}, {"action": {"size": [4, 4]}}, "size does not apply"),
        ({}, {TOP: {"pad_to": 4}}, "pad_to does not apply"),
        ({}, {"task": {"source": "action"}}, "'task' twice"),
        ({}, {"a": {"source": {"key": "action", "indices": [3]}}}, "which is 3 wide"),
        ({}, {TOP: {"size": [8192, 8192], "horizon": 9}}, "over the limit of 1 GiB"),
        ({"episodes": [1, 70]}, None, r"episodes lists \[70\], but it has 7 episodes, 0 to 6"),
        ({"rename": {"acton": "a"}}, None, "Did you mean 'action'"),
        ({"rename": {"action": "observation.state"}}, None, "rename gives both"),
        ({"drop_first": 64}, None, "no frames are left"),
        ({"frame_ranges": {0: [[5, 42]]}}, None, "which has 41 frames"),
        ({"sources": {"stat": "action"}}, NUMBERS, "Did you mean 'state'"),
    ],
)
def test_what_cannot_work_is_refused_from_metadata(marked, entry, streams, message):
    with pytest.raises(ingest.ConfigError, match=message):
        ingest.describe(config_for({"path": marked, **entry}, streams))


def test_unlike_datasets_need_a_decision(marked, gripper):
    both, action = [marked, gripper], {"action": {"horizon": 3, "pad_to": 8}}
    with pytest.raises(
        ingest.ConfigError, match=r"'marked' at 30 fps and 'gripper' at 15.*sample\.fps"
    ):
        ingest.describe(config_for(both, action))
    with pytest.raises(
        ingest.ConfigError, match=r"\(3,\) in 'marked'.*pad_to|\(5,\) in 'gripper'.*pad_to"
    ):
        ingest.describe(config_for(both, {"action": {}}))
    with pytest.raises(ingest.ConfigError, match=r"'marked' lacks.*tactile"):
        ingest.describe(config_for(both))


@pytest.mark.parametrize(
    ("fps", "at_30", "at_15"),
    [
        ("native", [0, 1, 2, 3], [0, 1, 2, 3]),
        (15, [0, 2, 4, 6], [0, 1, 2, 3]),
        (30, [0, 1, 2, 3], [0, 0, 1, 2]),
    ],
)
def test_windows_across_rates(marked, gripper, fps, at_30, at_15):
    streams = {"action": {"horizon": 4, "pad_to": 8}}
    found = in_order(config_for([marked, gripper], streams, f"sample.fps={fps}"))
    assert [found["action"][i, :, 1].tolist() for i in (0, 300)] == [at_30, at_15]
    assert found["action_dim_mask"][[0, 300]].sum(1).tolist() == [3, 5]
    assert not found["action"][:300, :, 3:].any()


def test_rename_sources_and_optional_cameras(marked, gripper):
    touch = f"observation.images.{TACTILE[0]}"
    joined = [{"key": "action", "indices": [1, 0]}, "timestamp"]
    datasets = [
        {"path": marked, "episodes": [3], "rename": {TOP: "front"}},
        {"path": gripper, "sources": {"front": TOP, "state": joined}},
    ]
    streams = {"front": {}, "state": {"source": "observation.state"}, touch: {"optional": True}}
    found = in_order(config_for(datasets, streams))
    assert_shows_its_row(found, "front")
    assert found[f"{touch}_mask"].tolist() == [False] * 37 + [True] * 17
    assert not found[touch][:37].any()
    assert_shows_its_row({key: value[37:] for key, value in found.items()}, touch, 1)
    np.testing.assert_allclose(found["state"][-1], [7, 1, 7 / 15])


def test_kept_frames_limit_samples_but_not_windows(marked):
    entry = {
        "path": marked,
        "episodes": [0, 1, 2, 3],
        "exclude_episodes": [0],
        "drop_first": 3,
        "drop_last": 30,
    }
    entry["frame_ranges"] = {1: [[27, 40], [0, 5], [4, 6]]}
    found = in_order(config_for(entry, NUMBERS | {TOP: {}}))
    kept = list(zip(found["episode_index"].tolist(), found["frame_index"].tolist(), strict=True))
    assert kept == [(1, f) for f in (3, 4, 5, 27, 28, 29)] + [(3, f) for f in (3, 4, 5, 6)]
    assert found["actions"][-1, :, 1].tolist() == [6, 7, 8, 9]
    assert_shows_its_row(found)


def test_the_validation_split_is_whole_episodes_and_stable(marked):
    def episodes(split, *overrides):
        config = config_for(marked, NUMBERS, "mixture.validation_fraction=0.3", *overrides)
        return set(in_order(config, split=split)["episode_index"].tolist())

    held = episodes("validation")
    assert len(held) == 2
    assert episodes("train") == set(range(7)) - held
    assert episodes("validation", "loader.seed=9") == held
    assert episodes("validation", f"mixture.datasets.0.exclude_episodes=[{min(held)}]") == {
        max(held)
    }
    assert any(episodes("validation", f"mixture.validation_seed={s}") != held for s in (1, 2))


def test_a_dataset_listed_twice_holds_out_the_same_episodes(marked, gripper):
    lone = {"path": gripper, "episodes": [0], "sources": {"action": "timestamp"}}
    datasets = [marked, {"path": marked, "episodes": [0, 1, 3, 4]}, lone]
    config = config_for(datasets, {"action": {"pad_to": 4}}, "mixture.validation_fraction=0.4")
    train, held = (in_order(config, split=split) for split in ("train", "validation"))
    assert not set(train["episode_index"][train["dataset_index"] < 2]) & set(held["episode_index"])
    assert 2 in train["dataset_index"] and 2 not in held["dataset_index"]


@pytest.mark.parametrize(
    "template",
    [
        "../marked/data/x.parquet",
        "/etc/x",
        "data/../../x",
        "s3://b/x",
        "{file_index.real}",
        "{file_index:9999999d}",
        "{}",
    ],
)
def test_a_template_cannot_lead_outside(damaged, template):
    edit_json(damaged / "meta/info.json", lambda info: info.update(data_path=template))
    with pytest.raises(ingest.DataError, match="path template"):
        ingest.describe(config_for(damaged))


def test_oversized_metadata_is_refused_unread(damaged):
    with (damaged / "meta/info.json").open("ab") as file:
        file.truncate(1 << 33)
    with pytest.raises(ingest.DataError, match="over the limit"):
        ingest.describe(config_for(damaged))
