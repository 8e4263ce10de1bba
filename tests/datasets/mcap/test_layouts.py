"""What bags hold, in each encoding and layout, comes out as it went in."""

import base64
import json
import pickle
import struct
from dataclasses import replace

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap.writer import IndexType, Writer
from mcap_ros2.decoder import DecoderFactory

import ingest
from ingest.catalog import open_catalog
from ingest.catalog.probe import probe_gops
from ingest.datasets.mcap import source
from ingest.storage.files import File
from tests.datasets.mcap.support import (
    STATE,
    TOP,
    config_of,
    counting_camera,
    counting_joints,
    opened,
    read,
)
from tests.formats import mcap
from tests.support import assert_shows_its_row, marked_frames, read_marks, wait_until

NO_SUMMARY = dict.fromkeys(
    ["repeat_channels", "repeat_schemas", "use_statistics", "use_summary_offsets"], False
) | {"index_types": IndexType.NONE}
COLOURS = np.random.default_rng(0).integers(0, 256, (4, 6, 10, 3), np.uint8)


def assert_marked(found, lengths):
    expected = [[episode, row] for episode, length in enumerate(lengths) for row in range(length)]
    assert found["state"][:, :2].tolist() == expected
    np.testing.assert_allclose(found["actions"] - found["state"], [[0, 0, 1]] * sum(lengths), 1e-5)
    assert_shows_its_row(found, "top")


@pytest.mark.parametrize(
    ("encoding", "form", "options"),
    [
        ("ros2", "jpeg", {"chunk_size": 4000}),
        ("ros2", "h264", {"compression": "lz4", "chunk_size": 1000}),
        ("ros2", "bgr8", {"use_chunking": False, "enable_data_crcs": True}),
        ("protobuf", "png", {"compression": "none", "chunk_size": 2000, **NO_SUMMARY}),
        ("protobuf", "h264", {"use_chunking": False, **NO_SUMMARY}),
        ("protobuf", "rgb8", {"enable_crcs": False, "enable_data_crcs": True}),
    ],
)
def test_a_folder_of_bags(tmp_path, encoding, form, options):
    found = read(mcap.write_bags(tmp_path, [23, 12], form=form, encoding=encoding, **options))
    assert_marked(found, [23, 12])
    assert found["task"].tolist() == ["task 0"] * 23 + ["task 1"] * 12


def test_split_bags_are_one_episode_each_in_natural_order(tmp_path):
    for episode, name in enumerate(["day/bag_2", "day/bag_10"]):
        topics = mcap.marked_topics(episode, 25, form="h264", x264="repeat-headers=1")
        facts = {"success": str(bool(episode)), "task": "stack"}
        folder = mcap.write_rosbag2(tmp_path / name, *topics, splits=4, custom_data=facts)
    listing = folder / "metadata.yaml"  # As Foxy writes it, and as Windows saves it.
    text = listing.read_text().replace("- bag_10", "- bag_10/bag_10").replace("\n", "\r\n")
    listing.write_text(text, "utf-8-sig")
    assert_marked(read(tmp_path), [25, 25])
    found = read(tmp_path, where="episodes.success")
    assert set(found["episode_index"]) == {1} and set(found["task"]) == {"stack"}
    assert len(read(folder)["top"]) == 25


def test_a_fact_that_is_text_in_any_bag_stays_as_written(tmp_path):
    for number, (success, score) in enumerate([("true", "1"), ("false", "0.5"), ("unknown", "2")]):
        metadata = {"episode": {"success": success, "score": score}}
        topic = counting_joints(mcap.times(1, 30))
        mcap.write_bag(tmp_path / f"{number}.mcap", topic, metadata=metadata)
    for where in ("success <> 'false'", "score >= 1"):
        assert read(tmp_path, STATE, where=where)["episode_index"].tolist() == [0, 2]


def test_finished_files_that_are_named_like_splits_are_episodes(tmp_path):
    assert_marked(read(mcap.write_bags(tmp_path / "episode", [5, 6])), [5, 6])


@pytest.mark.parametrize("encoding", ["ros2", "protobuf"])
def test_raw_images_follow_their_encoding(tmp_path, encoding):
    deep = COLOURS[..., 0].astype(np.uint16) * 200
    grey = COLOURS[..., 1]
    cases = dict.fromkeys(["rgb8", "bgr8", "rgba8", "bgra8"], (COLOURS, COLOURS)) | {
        "mono8": (grey, grey[..., None].repeat(3, 3)),
        "16UC1": (deep.astype(">u2") if encoding == "ros2" else deep, deep[..., None]),
        "mono16": (deep, deep[..., None]),
        "32FC1": (np.float32(grey / 4), 250.0 * grey[..., None]),  # Metres become millimetres.
    }
    topics = [
        mcap.camera(f"/{form}", stored, mcap.times(4, 30), form, padding=6)
        for form, (stored, _) in cases.items()
    ]
    found = read(mcap.write_bag(tmp_path / "a.mcap", *topics, encoding=encoding), None)
    for form, (_, expected) in cases.items():
        np.testing.assert_array_equal(found[f"/{form}"], expected.transpose(0, 3, 1, 2), form)


def test_yuv_images_are_converted(tmp_path):
    red = {"yuv422_yuy2": [81, 90, 81, 240], "yuv422": [90, 81, 240, 81]}
    size = {"height": 5, "width": 8, "step": 16}
    topics = [
        mcap.messages(f"/{e}", "raw", [size | {"encoding": e, "data": bytes(v * 20)}], [mcap.START])
        for e, v in red.items()
    ]
    found = read(mcap.write_bag(tmp_path / "a.mcap", *topics), None)
    for encoding in red:
        np.testing.assert_allclose(found[f"/{encoding}"][0].mean((1, 2)), [255, 0, 0], atol=3)


def test_compressed_images_follow_their_format(tmp_path):
    def topic(name, stated, files):
        fields = [{"format": stated, "data": data} for data in files]
        return mcap.messages(name, "compressed", fields, mcap.times(4, 30))

    def pngs(frames, header=b""):
        return [header + mcap.image_file(frame, "png") for frame in frames]

    deep, header = COLOURS[..., 0].astype(np.uint16) + 300, struct.pack("<iff", 0, 1000, -100)
    bag = mcap.write_bag(
        tmp_path / "a.mcap",
        topic("/plain", "rgb8; png compressed bgr8", pngs(COLOURS)),
        topic("/swapped", "rgb8; png compressed rgb8", pngs(COLOURS[..., ::-1])),
        topic("/whole", "16UC1; compressedDepth png", pngs(deep, header)),
        topic("/inverse", "32FC1; compressedDepth", pngs(deep, header)),
    )
    found = read(bag, None)
    for key in ("/plain", "/swapped"):
        np.testing.assert_array_equal(found[key], COLOURS.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(found["/whole"][:, 0], deep)
    np.testing.assert_allclose(found["/inverse"][:, 0], 1e6 / (deep + 100.0), 1e-6)


def test_bags_may_store_one_camera_in_unlike_ways(tmp_path):
    for episode, form in enumerate(["bgr8", "bgr8", "rgb8", "png"]):
        topic = mcap.camera(mcap.CAMERA, COLOURS, mcap.times(4, 30), form)
        mcap.write_bag(tmp_path / f"{episode}.mcap", topic)
    expected = np.tile(COLOURS.transpose(0, 3, 1, 2), (4, 1, 1, 1))
    np.testing.assert_array_equal(read(tmp_path, TOP)["top"], expected)
    stated = read(tmp_path, TOP, pictures={mcap.CAMERA: {"channels": "bgr", "rotate": 180}})
    np.testing.assert_array_equal(stated["top"], expected[..., ::-1, ::-1])


def test_video_that_starts_before_its_first_keyframe(tmp_path):
    stamps = mcap.times(40, 30)
    topics = counting_camera(stamps, "h264")[3:], counting_joints(stamps)[3:]
    found = read(mcap.write_bag(tmp_path / "a.mcap", *topics), TOP | STATE)
    assert read_marks(found["top"])[:, 0].tolist() == found["state"][:, 0].tolist()
    assert found["state"][:, 0].tolist() == list(range(10, 40))


@pytest.mark.parametrize("decoder", ["pyav", pytest.param("torchcodec", marks=pytest.mark.slow)])
def test_video_with_b_frames_and_parameter_sets_only_at_its_start(tmp_path, decoder):
    frames, stamps = marked_frames(0, 30)[:, :30, :94], mcap.times(30, 30)
    packets = mcap.h264_packets(frames, x264="bframes=3:b-adapt=0:cqm=jvt")
    sets, _, _ = packets[0][0].partition(b"\0\0\1\x06")
    sets = sets.rstrip(b"\0")
    parts = [(sets, 0), *((data.removeprefix(sets), number) for data, number in packets)]
    logged = [stamps[0], *stamps]
    topic = [
        mcap.Message(mcap.CAMERA, "video", {"format": "h264", "data": data}, stamps[n], log + 10**8)
        for (data, n), log in zip(parts, logged, strict=True)
    ]
    bag = mcap.write_rosbag2(tmp_path / "bag", topic, splits=3)
    found = read(bag, TOP, f"loader.decoder={decoder}")
    assert found["top"].shape == (30, 3, 30, 94)
    assert_shows_its_row(found, "top")
    in_decoding_order = [replace(message, stamp=message.log_time) for message in topic]
    with pytest.raises(ingest.DataError, match="has B-frames, but no stamps"):
        read(mcap.write_bag(tmp_path / "b.mcap", in_decoding_order, counting_joints(stamps)), TOP)


def test_joints_are_matched_by_name(tmp_path):
    values, stamps = np.arange(60.0).reshape(20, 3), mcap.times(20, 30)
    mcap.write_bag(tmp_path / "0.mcap", mcap.joints("/joint_states", values, stamps, seed=1))
    turned = mcap.joints("/joint_states", values[:, ::-1], stamps, mcap.JOINTS[::-1], seed=2)
    mcap.write_bag(tmp_path / "1.mcap", turned, encoding="protobuf")
    arm = mcap.joints("/joint_states", values[:, 1::-1], stamps, ("elbow", "shoulder"), seed=3)
    hand = mcap.joints("/joint_states", values[::2, 2:], stamps[::2], ("gripper",))
    mcap.write_rosbag2(tmp_path / "2", arm, hand, splits=3)
    held = np.column_stack([values[:, :2], values[::2, 2].repeat(2)])
    np.testing.assert_array_equal(read(tmp_path, STATE)["state"], np.vstack([values, values, held]))
    for excluded in ([], [0]):
        names = opened(tmp_path, STATE, exclude_episodes=excluded).bindings["state"].names
        assert tuple(name.text for name in names) == mcap.JOINTS


def test_a_list_with_a_message_for_each_name_is_matched_by_name(tmp_path):
    dynamic, models, stamps = [], [], mcap.times(4, 30)
    for n, step in enumerate([1, -1, 1, -1]):
        names, values = ["a", "b"][::step], [n, 10 + n][::step]
        interfaces = {"interface_names": ["position", "velocity"][::step]}
        listed = [interfaces | {"values": [value, -value][::step]} for value in values]
        dynamic.append({"joint_names": names, "interface_values": listed})
        models.append({"name": names, "pose": [{"position": {"x": value}} for value in values]})
    bag = mcap.write_bag(
        tmp_path / "a.mcap",
        mcap.messages("/joints", "dynamic", dynamic, stamps),
        mcap.messages("/models", "models", models, stamps),
    )
    found = read(bag, None)
    assert found["/joints.interface_values.a.values"].tolist() == [[n, -n] for n in range(4)]
    assert found["/models.pose"][:, [0, 7]].tolist() == [[n, 10 + n] for n in range(4)]


def test_fields_are_named_after_a_dot(tmp_path):
    stamps = mcap.times(3, 30)
    poses = [{"pose": {"position": {"y": n}, "orientation": {"w": 1}}} for n in range(3)]
    topics = mcap.messages("/tcp", "pose", poses, stamps), mcap.floats("/grip", np.eye(3), stamps)
    bag = mcap.write_bag(tmp_path / "a.mcap", *topics)
    assert list(opened(bag, None).bindings) == ["/tcp.pose", "/grip.data", "timestamp"]
    keys = "/tcp.pose", "/tcp.pose.position", "/tcp.pose.position.y", "/grip"
    found = read(bag, {key: {} for key in keys})
    expected = [[0, 2, 0, 0, 0, 0, 1], [0, 2, 0], 2, [0, 0, 1]]
    assert [found[key][2].tolist() for key in keys] == expected


def test_json_messages_and_a_topic_that_cannot_be_read(tmp_path):
    with open(path := tmp_path / "a.mcap", "wb") as file:
        (writer := Writer(file)).start()
        camera, arm = (writer.register_channel(topic, "json", 0) for topic in ("/cam", "/arm"))
        other = writer.register_channel("/old", "ros1", 0)
        for number, time in enumerate(mcap.times(4, 30)):
            data = base64.b64encode(mcap.image_file(COLOURS[number], "png")).decode()
            joints = [{"name": "a", "position": number}, {"name": "b", "position": 0.5}]
            messages = {
                camera: {"format": "png", "data": data},
                arm: {"joints": joints[:: (-1) ** number], "moving": number > 1},
                other: {},
            }
            for channel, message in messages.items():
                writer.add_message(channel, time, json.dumps(message).encode(), time)
        writer.add_attachment(0, 0, "robot.urdf", "text/xml", b"<robot/>")
        writer.finish()
    found = read(path, None)
    np.testing.assert_array_equal(found["/cam"], COLOURS.transpose(0, 3, 1, 2))
    assert found["/arm.joints.position"].tolist() == [[number, 0.5] for number in range(4)]
    assert found["/arm.moving"].tolist() == [False, False, True, True]
    with pytest.raises(ingest.ConfigError, match="messages in ros1, with no schema"):
        read(path, {"/old": {}})


def test_a_text_topic_gives_the_task(tmp_path):
    stamps = mcap.times(60, 30)
    bag = mcap.write_bag(
        tmp_path / "a.mcap",
        counting_joints(stamps),
        mcap.text("/task", ["tidy up"], stamps[-1:]),
        mcap.text("/step", ["reach", "grasp"], [stamps[0], stamps[40]]),
    )
    assert set(read(bag, STATE, task="unused", max_age_s=0.1)["task"]) == {"tidy up"}
    for named in ("/step", "/step.data"):
        found = read(bag, STATE | {"step": {"source": named}}, task=named, max_age_s=0.1)
        assert found["task"].tolist() == found["step"].tolist() == ["reach"] * 40 + ["grasp"] * 20
    with pytest.raises(ingest.ConfigError, match="Did you mean '/step"):
        read(bag, STATE, task="/steps")


@pytest.mark.parametrize(("first", "task"), [(None, None), (None, "wait"), ("n/a", "wait")])
def test_only_some_rows_may_lack_an_instruction(tmp_path, first, task):
    stamps = mcap.times(90, 30)
    texts, sent = [first, "reach", "grasp"], [stamps[0], stamps[30], stamps[60]]
    topic = mcap.text("/task", texts[not first :], sent[not first :])
    bag = mcap.write_bag(tmp_path / "a.mcap", counting_joints(stamps), topic)
    expected = np.repeat([task or "", "reach", "grasp"], 30).tolist()
    assert read(bag, STATE, task=task)["task"].tolist() == expected


@pytest.mark.parametrize(
    ("texts", "expected"),
    [({"/planner/task": "idle", "/instruction": "pick"}, "pick"), ({"/task": ""}, "stated")],
)
def test_the_task_among_several_candidates(tmp_path, texts, expected):
    stamps, metadata = mcap.times(3, 30), {"episode": {"task": "stated"}}
    topics = [mcap.text(topic, [text], stamps[:1]) for topic, text in texts.items()]
    bag = mcap.write_bag(tmp_path / "a.mcap", *topics, counting_joints(stamps), metadata=metadata)
    assert set(read(bag, STATE)["task"]) == {expected}


def test_without_fps_the_slowest_cameras_rate_is_suggested(tmp_path):
    topics = counting_camera(mcap.times(8, 15)), counting_joints(mcap.times(50, 100))
    with pytest.raises(ingest.ConfigError, match="Set fps") as raised:
        opened(mcap.write_bag(tmp_path / "a.mcap", *topics), TOP, fps=None)
    assert raised.value.settings == {"fps": 15}


def test_talker_equals_what_the_library_reads(data):
    path = data / "raw/talker.mcap"
    with open(path, "rb") as file:
        reader = make_reader(file, decoder_factories=[DecoderFactory()])
        listed = [(m.log_time, d.data) for *_, m, d in reader.iter_decoded_messages("/topic")]
    found = read(path, {"/topic.data": {}, "/rosout.msg": {}}, fps=10)
    rows = listed[0][0] + found["frame_index"] * 10**8
    expected = [[text for time, text in listed if time <= row][-1] for row in rows]
    assert found["/topic.data"].tolist() == expected
    assert list(dict.fromkeys(expected)) == [text for _, text in listed]
    assert found["/rosout.msg"].tolist()[0] == f"Publishing: '{expected[0]}'"


@pytest.mark.parametrize(
    ("form", "compression", "gop"),
    [("jpeg", "zstd", range(2, 6)), ("jpeg", "none", [1]), ("h264", "zstd", [10])],
)
def test_a_bag_is_scanned_once_and_a_sample_costs_its_chunk(
    tmp_path, monkeypatch, form, compression, gop
):
    root = mcap.write_bags(tmp_path, [200], form=form, compression=compression, chunk_size=4000)
    config = config_of(root, mcap.STREAMS, "loader.frame_cache_gb=0")
    assert probe_gops(open_catalog(config))[0] in gop
    monkeypatch.delattr(source, "scan_file")
    dataset, sizes, original = pickle.loads(pickle.dumps(ingest.dataset(config))), [], File.read
    monkeypatch.setattr(File, "read", lambda *call: sizes.append(call[2]) or original(*call))
    assert read_marks(dataset[137]["top"])[0] == 137
    assert 0 < sum(sizes) < 8000 < (root / "episode_0.mcap").stat().st_size / 3


def test_a_replaced_bag_or_another_rate_misses_the_caches(tmp_path):
    root, cache = mcap.write_bags(tmp_path / "bags", [12]), f"loader.cache_dir={tmp_path}/cache"
    assert_shows_its_row(read(root, TOP, cache), "top")
    assert read_marks(read(root, TOP, cache, fps=10)["top"])[:, 0].tolist() == [0, 3, 6, 9]
    mcap.write_bag(root / "episode_0.mcap", *mcap.marked_topics(5, 12))
    assert set(read_marks(read(root, TOP, cache)["top"])[:, 1]) == {5}


def test_on_object_storage(s3):
    root = s3.root / "bags/my robot"
    mcap.write_rosbag2(root / "a", *mcap.marked_topics(0, 25, form="h264"), chunk_size=2000)
    mcap.write_bag(root / "b.mcap", *mcap.marked_topics(1, 12, form="h264"), compression="none")
    wait_until(lambda: s3.store("bags").exists("my robot/b.mcap"))
    assert_marked(read("s3://bags/my robot", storage_options=s3.options()), [25, 12])
    assert len(read("s3://bags/my robot/b.mcap", storage_options=s3.options())["top"]) == 12
