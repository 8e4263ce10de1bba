"""The six datasets that other people, or LeRobot itself, recorded."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from torchcodec.decoders import VideoDecoder

import ingest
from tests.support import assert_shows_its_row, config_for, in_order, read_marks, samples

TACTILE_CAMERAS = [
    "head",
    "left_wrist",
    "right_wrist",
    "left_tactile_0",
    "left_tactile_1",
    "right_tactile_left",
    "right_tactile_right",
]


def with_windows(root, windows):
    streams = {name: {} for name in ingest.describe(config_for(root))["streams"]}
    return in_order(config_for(root, streams | {"action": {"horizon": 8}} | windows))


def assert_equals_reference(found, path):
    for key, expected in (reference := np.load(path)).items():
        values = found[key][reference["index"]]
        if key == "observation.images.side":
            values = values.astype(np.float32) / 255
        assert values.dtype == expected.dtype or values.dtype == object, key
        np.testing.assert_array_equal(values, expected, key)


def test_tactile_equals_lerobot_bit_for_bit(data):
    head = "observation.images.head"
    windows = {"observation.state": {"offsets": [-2, 0]}, head: {"offsets": [-3, 0]}}
    found = with_windows(data / "tactile", windows)
    assert found["index"].tolist() == list(range(236))
    assert_equals_reference(found, data / "expected/tactile.npz")
    earlier = read_marks(found[head][:, 0])[:, 0]
    np.testing.assert_array_equal(earlier, np.maximum(found["frame_index"] - 3, 0))
    found[head] = found[head][:, 1]
    for number, camera in enumerate(TACTILE_CAMERAS):
        assert_shows_its_row(found, f"observation.images.{camera}", number)


def test_tactile_false_keeps_three_cameras(data):
    streams = ingest.describe(config_for({"path": data / "tactile", "tactile": False}))["streams"]
    cameras = [name.split(".")[-1] for name, kind in streams.items() if kind == "rgb"]
    assert cameras == TACTILE_CAMERAS[:3]


def test_rgbd_equals_lerobot_and_all_189_come(data, each_decoder):
    found = with_windows(data / "rgbd", {"observation.images.front": {"offsets": [-3, 0]}})
    assert found["index"].tolist() == list(range(189))
    assert_equals_reference(found, data / "expected/rgbd.npz")
    np.testing.assert_array_equal(
        read_marks(found["observation.images.front"][:, 1])[:, 0], found["frame_index"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key", "settings"),
    [
        ("g1", "observation.images.cam_high", {}),
        ("piper", "observation.images.wrist", {}),
        ("cr5", "observation.images.top", {"tolerance_s": 0.11, "align": "row"}),
        ("gr1", "observation.images.ego_view", {"align": "row"}),
    ],
)
def test_frames_equal_a_plain_decoders(data, each_decoder, name, key, settings):
    found = samples(
        config_for({"path": data / name, "episodes": [0], **settings}, {key: {}, "action": {}}), 40
    )
    decoder = VideoDecoder(min(path for path in (data / name).rglob("*.mp4") if key in path.parts))
    np.testing.assert_array_equal(
        found[key], decoder.get_frames_at(found["frame_index"].tolist()).data
    )
    stored = pq.read_table(min((data / name).glob("data/*/*.parquet")))["action"].to_pylist()
    np.testing.assert_array_equal(found["action"], np.float32(stored)[found["frame_index"]])


def test_cr5_is_refused_with_the_settings_that_pass(data):
    message = r"'cr5', episode 0: row 2 .* 0\.102 s off .* tolerance_s: 0\.11 and align: row"
    with pytest.raises(ingest.DataError, match=message):
        samples(config_for(data / "cr5"))
    with pytest.raises(
        ingest.DataError, match=r"beyond the episode's video.*refused whole.*align: row"
    ):
        samples(config_for({"path": data / "cr5", "tolerance_s": 0.5}))


def test_cr5_streams_beside_g1_while_g1_stays_strict(data, copy_of):
    from tests.support import data_file, edit_column, with_entry

    g1 = {
        "path": copy_of("g1"),
        "episodes": [0],
        "rename": {"observation.images.cam_high": "observation.images.top"},
    }
    cr5 = {"path": data / "cr5", "tolerance_s": 0.11, "align": "row"}
    streams = {"observation.images.top": {"size": [32, 32]}, "action": {"pad_to": 32}}
    assert set(samples(config_for([g1, cr5], streams), 64)["dataset_index"]) == {0, 1}
    edit_column(data_file(g1["path"]), "timestamp", with_entry(9, 0.301))
    with pytest.raises(ingest.DataError, match="'g1', episode 0: row"):
        samples(config_for([g1, cr5], streams), 64)


def test_gr1(data):
    with pytest.raises(ingest.DataError, match=r"egoview.*is missing.*sample\.streams"):
        samples(config_for(data / "gr1"))
    with pytest.raises(ingest.DataError, match="align: row"):
        samples(config_for(data / "gr1", {"video.ego_view": {}}), 8)
    streams = {
        "arms": {"source": ["state.right_arm", {"key": "state.left_arm", "indices": [0]}]},
        **{key: {} for key in ("observation.state", "next.done", "annotation.human.validity")},
    }
    found = in_order(config_for(data / "gr1", streams))
    np.testing.assert_array_equal(found["arms"], found["observation.state"][:, [*range(22, 29), 0]])
    assert found["frame_index"][:417].tolist() == [*range(416), 0]
    assert [found[key].dtype.name for key in streams] == ["float32", "float32", "bool", "object"]
    assert found["annotation.human.validity"][0] == "valid"
    assert found["task"][0] == "pick the pear from the counter and place it in the plate"


def test_pipers_task_comes_from_the_pandas_index(data):
    (task,) = set(samples(config_for(data / "piper", {"action": {}}))["task"])
    assert task == pq.read_table(data / "piper/meta/tasks.parquet")["__index_level_0__"][0].as_py()
