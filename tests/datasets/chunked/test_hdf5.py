"""HDF5 recordings give what h5py reads, in each layout and however their arrays are stored."""

import io
import json
import pickle
import posixpath

import h5py
import imagecodecs
import numpy as np
import pytest
from PIL import Image

from ingest.catalog import open_catalog
from ingest.catalog.probe import probe_gops
from ingest.datasets.file_cache import FileCache
from ingest.errors import ConfigError, DataError
from tests.datasets.chunked.support import LENGTHS, assert_right, config_of, opened
from tests.formats import hdf5
from tests.support import config_for, in_order, marked_frames, read_marks

TOP, VIEW = "observations/images/top", "obs/agentview_image"


def rewrite(path, key, change=lambda values: values, **storage):
    with h5py.File(path, "a") as file:
        values = change(file.pop(key)[()])
        file.create_dataset(key, data=values, **storage)


def test_facts_compare_as_they_were_written(tmp_path):
    root = hdf5.write_aloha(tmp_path, LENGTHS)
    for episode, success in enumerate([True, 1, 0, True]):
        with h5py.File(root / f"episode_{episode}.hdf5", "a") as file:
            file.attrs.update(success=success, score=np.float32(0.6 if episode == 3 else 0.7))
    assert_right(config_of(root, None, where="success AND score >= 0.7"), [9, 21, 0, 0])


@pytest.mark.parametrize(
    ("storage", "gop"),
    [
        ({}, 1),
        ({"chunks": None}, 1),
        ({"chunks": (4, 32, 96, 3), "maxshape": (None, 32, 96, 3)}, 1),
        ({"compression": "lzf"}, 1),
        ({"chunks": (1, 20, 50, 2)}, 1),
        ({"chunks": (5, 9, 40, 1), "maxshape": (None, 32, 96, 3), "compression": "gzip"}, 5),
        ({"compression": "gzip", "shuffle": True, "fletcher32": True}, 1),
        ({"compression": "gzip", "scaleoffset": 0}, 1),
        ({"jpeg": "padded"}, 1),
        ({"jpeg": "strings"}, 1),
        ({"jpeg": "variable"}, 1),
        ({"jpeg": "variable", "compression": "gzip"}, 1),
    ],
    ids=str,
)
def test_aloha(tmp_path, storage, gop):
    config = config_of(hdf5.write_aloha(tmp_path, LENGTHS, ("top", "wrist"), **storage), TOP)
    found = assert_right(config)
    with h5py.File(tmp_path / "episode_3.hdf5") as file:
        frames, actions = file[TOP][()], file["action"][()]
    if "jpeg" in storage:
        frames = np.stack([Image.open(io.BytesIO(bytes(row))) for row in frames])
    np.testing.assert_array_equal(found["top"][-12:], frames.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(found["action"][-12:], actions)
    assert probe_gops(open_catalog(config, "train")) == [gop]
    assert "compress_len" not in opened(config).info.features
    assert bool(opened(config).source.picture_hints) == ("jpeg" in storage)


def test_noise_that_a_filter_skips_and_frames_that_are_read_late(tmp_path):
    def noise(episode, length, camera):
        return np.random.default_rng(episode).integers(256, size=(length, 200, 300, 3), dtype="u1")

    for name, storage in {"lzf": {"compression": "lzf"}, "plain": {"chunks": None}}.items():
        root = hdf5.write_aloha(tmp_path / name, [3], frames=noise, **storage)
        found = in_order(config_of(root, TOP))["top"]
        np.testing.assert_array_equal(found, noise(0, 3, 0).transpose(0, 3, 1, 2))


def test_files_count_in_natural_order_through_nested_folders(tmp_path):
    lengths = [2] * 12
    hdf5.write_aloha(tmp_path, lengths, name="día {0}/take/episode_{0}.H5")
    (tmp_path / "día 0/take/._episode_0.H5").write_bytes(b"macOS")
    assert_right(config_of(tmp_path, TOP), lengths)
    assert_right(config_of(tmp_path / "día 0/take/episode_0.H5", TOP), [2])


def test_other_recorders_jpegs_are_not_taken_for_bgr(tmp_path):
    with h5py.File(hdf5.write_aloha(tmp_path, [2], jpeg="strings") / "episode_0.hdf5", "a") as file:
        del file.attrs["compress"]
    assert not opened(config_of(tmp_path, TOP)).source.picture_hints


def test_aloha_states_no_rate(tmp_path):
    with pytest.raises(ConfigError, match="usually 50"):
        opened(config_of(hdf5.write_aloha(tmp_path, [2]), TOP, fps=None))


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}], ids=str)
def test_robomimic(tmp_path, storage):
    lengths = [*LENGTHS, *[2] * 8]
    masks = {"train": [0, 1, 10], "valid": [2], "none": []}
    path = hdf5.write_robomimic(tmp_path / "image.hdf5", lengths, masks=masks, **storage)
    assert_right(config := config_of(path, VIEW, "actions", fps=None), lengths)
    assert opened(config).info.fps == 20
    where = "mask_train AND NOT mask_none AND env_name = 'Lift' AND demo != 'demo_1'"
    found = in_order(config_of(path, None, "actions", where=where))
    assert {*found["episode_index"]} == {0, 10}
    # `states` varies in width, and is no default stream.
    assert {"actions", VIEW, "obs/joint_pos", "dones"} <= in_order(config_for(path)).keys()


def test_libero(tmp_path):
    tasks = {"open the drawer": LENGTHS[:2], "put the bowl away": LENGTHS[2:]}
    root, camera = hdf5.write_libero(tmp_path, tasks), "obs/agentview_rgb"
    hint = opened(config_of(root, camera, "actions")).source.picture_hints[camera]
    assert hint.settings.flip == "vertical" and not hint.is_stated
    pictures = {camera: {"flip": "vertical"}}
    found = assert_right(config_of(root, camera, "actions", fps=None, pictures=pictures))
    assert found["task"].tolist() == ["open the drawer"] * 30 + ["put the bowl away"] * 13


def test_isaac_lab(tmp_path):
    path = hdf5.write_isaac_lab(tmp_path / "generated.hdf5", LENGTHS)
    config = config_of(path, "obs/table_cam", "actions", fps=None)
    assert_right(config)
    info = opened(config).info
    assert info.fps == 20
    assert "states/articulation/robot/joint_position" in info.features
    assert not [key for key in info.features if key.startswith("initial_state")]
    assert_right(config_of(path, None, "actions", where="success"), [9, 0, 1, 0])


def test_depth_and_other_forms_of_pictures(tmp_path):
    frames, depth = marked_frames(0, 4), hdf5.marked_depth(0, 4)
    with h5py.File(hdf5.write_aloha(tmp_path, [4]) / "episode_0.hdf5", "a") as file:
        colours = {
            "first": frames.transpose(0, 3, 1, 2),
            "alpha": np.concatenate([frames, np.full_like(frames[..., :1], 255)], 3),
            "unit": frames / np.float32(255),
            "doubles": frames.astype(">f8"),
        }
        depths = {"mm": depth, "m": depth[..., None] / np.float32(1000), "big": depth.astype(">u2")}
        file.update(colours | depths)
        file["png"] = np.array([imagecodecs.png_encode(frame) for frame in depth], "S")
        file["colored_points"] = np.zeros((4, 512, 6), np.float32)
        file["image_features"] = np.zeros((4, 49, 64), np.float32)
        file["ragged"] = np.array([np.ones(n) for n in range(4)], h5py.vlen_dtype("f8"))
    found = in_order(config_for({"path": tmp_path, "fps": 10}))
    for key in colours:
        np.testing.assert_array_equal(found[key], frames.transpose(0, 3, 1, 2))
    for key, values in (depths | {"png": depth}).items():
        np.testing.assert_array_equal(found[key], values.reshape(4, 1, 32, 96))
    assert found["colored_points"].shape == (4, 512, 6)
    assert found["image_features"].shape == (4, 49, 64)
    assert "ragged" not in found


def test_instructions_and_other_columns(tmp_path):
    root = hdf5.write_aloha(tmp_path, [3] * 5)
    with h5py.File(root / "episode_0.hdf5", "a") as file:
        file.attrs["instruction"] = np.bytes_("plie le linge, ça va".encode())
    with h5py.File(root / "episode_1.hdf5", "a") as file:
        file["language_raw"] = ["wipe"]
    with h5py.File(root / "episode_2.hdf5", "a") as file:
        file["language_instruction"] = ["reach", "grasp", "reach"]
    with h5py.File(root / "episode_3.hdf5", "a") as file:
        file.attrs["ep_meta"] = json.dumps({"lang": "pour"})
    for path in root.iterdir():
        with h5py.File(path, "a") as file:
            file["timestamp"], file["held"] = [1.5, 2.5, 4.0], [True, False, True]
            file["alias"], file["loop"] = h5py.SoftLink("/action"), file["/"]
    streams = {"time": {"source": "/timestamp"}, "held": {}, "alias": {}}
    found = in_order(config_for({"path": root, "fps": 10, "task": "fold"}, streams))
    assert found["task"].reshape(5, 3)[:, :2].tolist() == [
        ["plie le linge, ça va"] * 2,
        ["wipe"] * 2,
        ["reach", "grasp"],
        ["pour"] * 2,
        ["fold"] * 2,
    ]
    assert found["time"][:3].tolist() == [1.5, 2.5, 4.0]
    assert found["held"][:3].tolist() == [True, False, True]
    assert found["alias"][-1, :2].tolist() == [4, 2]


def test_episodes_at_the_root_with_a_last_observation_and_a_user_block(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=512, libver="latest") as file:
        for episode, length in enumerate(LENGTHS):
            group = file.create_group(f"traj_{episode}")
            group["actions"] = hdf5.marked_numbers(episode, length, 3)[1]
            group.create_dataset("rgb", data=marked_frames(episode, length + 1), compression="gzip")
    assert_right(config_of(path, "rgb", "actions", format_args={"trim": True}))


def test_a_chunk_is_unpacked_once_with_the_cache_and_a_rewritten_file_is_read_anew(
    tmp_path, monkeypatch
):
    path = hdf5.write_robomimic(tmp_path / "a.hdf5", [600], chunks=(40, 32, 96, 3), compression=1)
    config, calls, decode = config_of(path, VIEW, "actions"), [], imagecodecs.deflate_decode
    monkeypatch.setattr(
        imagecodecs, "deflate_decode", lambda *a, **k: calls.append(1) or decode(*a, **k)
    )
    assert_right(config.replace({"loader.run_length": 4}), [600], reuses_cache=True)
    assert len(calls) == 15
    rewrite(path, f"data/demo_0/{VIEW}", lambda frames: frames[::-1])
    assert read_marks(in_order(config, reuses_cache=True)["top"])[0, 0] == 599


def test_a_worker_gets_a_few_bytes_for_each_episode(tmp_path):
    sizes = []
    for count in (20, 200):
        path = hdf5.write_robomimic(tmp_path / f"{count}.hdf5", [2] * count, ())
        config = config_of(path, None, "actions")
        sizes.append(len(sent := pickle.dumps(opened(config).source)))
    assert (sizes[1] - sizes[0]) / 180 < 120
    assert (
        pickle.loads(sent).read(FileCache(config.loader), 199, ["actions"])["actions"][0, 0] == 199
    )


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}], ids=str)
def test_an_array_that_can_grow_only_in_width(tmp_path, storage):
    values = np.arange(1, 25, dtype="f4").reshape(4, 6)
    storage = storage | {"maxshape": (4, None), "chunks": (1, 3)}
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("action", data=values, **storage)
        file.create_dataset("force", (4, 6), "f4", **storage)[:2] = values[:2]
    np.testing.assert_array_equal(in_order(config_of(tmp_path, None))["action"], values)
    with pytest.raises(DataError, match="lacks its rows 2 to 2"):
        in_order(config_of(tmp_path, None, "force"))
    found = in_order(config_of(tmp_path, None, "force", format_args={"sparse": ["force"]}))
    np.testing.assert_array_equal(found["action"], values * [[1], [1], [0], [0]])


@pytest.mark.parametrize(
    "groups",
    [
        ["data/demo_0", "data/demo_0_mirrored", "data/demo_1", "data/extra"],
        ["0", "1", "2", "10"],
        ["data/2024-05-01", "data/2024-05-02", "data/2024-05-10", "data/2024-06-01"],
        ["trial_1", "trial_2", "trial_2b", "trial_10"],
        ["lift/demo_2", "lift/demo_10", "pour/demo_0", "pour/demo_1"],
    ],
    ids=lambda groups: groups[1],
)
def test_episodes_of_other_names(tmp_path, groups):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for episode, (name, length) in enumerate(zip(groups, LENGTHS, strict=True)):
            file[f"{name}/actions"] = hdf5.marked_numbers(episode, length, 3)[1]
            file[f"{name}/rgb"] = marked_frames(episode, length)
        file[f"{posixpath.dirname(groups[0])}/stats/actions"] = np.zeros((2, 3))
        file["limits/actions"] = file["limits/rgb"] = np.zeros((2, 3))
    assert_right(config_of(tmp_path, "rgb", "actions"))


def test_the_groups_of_two_robots_are_one_episode(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["robot0/action"] = file["robot1/action"] = hdf5.marked_numbers(0, 4, 3)[1]
    assert_right(config_of(tmp_path, None, "robot1/action"), [4])


@pytest.mark.parametrize(
    ("arrays", "tasks"),
    [
        ({"language_instruction": ["reach", "grasp", "lift", "rest"]}, ["reach", "grasp", "lift"]),
        ({"language_instruction": [""]}, ["wipe"] * 3),
        ({"task": ["WipeEnv-v2"]}, ["wipe"] * 3),
        ({"task": "WipeEnv-v2"}, ["wipe"] * 3),
    ],
    ids=["with a last observation", "blank", "array", "single value"],
)
def test_an_instruction_in_both_an_array_and_an_attribute(tmp_path, arrays, tasks):
    with h5py.File(hdf5.write_aloha(tmp_path, [3]) / "episode_0.hdf5", "a") as file:
        file.update(arrays)
        file.attrs["instruction"] = "wipe"
    assert in_order(config_of(tmp_path, None, format_args={"trim": True}))["task"].tolist() == tasks


def test_robosuites_rate_a_note_among_the_masks_and_long_doubles(tmp_path):
    path = hdf5.write_robomimic(tmp_path / "demo.hdf5", [2], masks={"train": [0]})
    with h5py.File(path, "a") as file:
        del file["data"].attrs["env_args"]
        file["data"].attrs["env_info"] = json.dumps({"env_name": "Lift", "control_freq": 10})
        file["mask/note"], file["data/demo_0/time"] = "by seed", np.ones(2, np.longdouble)
    config = config_for({"path": path, "where": "mask_train"})
    assert opened(config).info.fps == 10
    assert len(in_order(config)["actions"]) == 2


def test_a_link_to_a_file_of_metadata_is_passed_over(tmp_path):
    with h5py.File(hdf5.write_aloha(tmp_path, [3]) / "episode_0.hdf5", "a") as file:
        file["meta"] = h5py.ExternalLink("calibration", "/")
    assert_right(config_of(tmp_path, TOP), [3])
