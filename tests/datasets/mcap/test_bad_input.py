"""A bag that cannot be used is named, with its episode and a remedy, and costs no other."""

import struct
import tracemalloc

import numpy as np
import pytest
from mcap.reader import make_reader

import ingest
from ingest.config import limits
from tests.datasets.mcap.support import SKIP, STATE, TOP, counting_joints, opened, read
from tests.formats import mcap
from tests.support import assert_shows_its_row, marked_frames

STAMPS = mcap.times(10, 30)


def chunks_of(path):
    with open(path, "rb") as file:
        return make_reader(file).get_summary().chunk_indexes


def overwrite(path, at, data):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(data)


def assert_costs_episode_1(root, message, streams=mcap.STREAMS):
    with pytest.raises(ingest.DataError, match=f"episode 1: .*{message}"):
        read(root, streams)
    assert set(read(root, streams, SKIP)["episode_index"]) == {0, 2}


@pytest.mark.parametrize("tail", [b"", bytes(5000)])
@pytest.mark.parametrize(
    "options", [{"chunk_size": 4000}, {"compression": "lz4", "chunk_size": 4000}]
)
def test_the_whole_chunks_of_a_dead_recorder_are_used(tmp_path, options, tail):
    folder = mcap.write_rosbag2(tmp_path / "run", *mcap.marked_topics(0, 60), **options)
    last = folder / "run_1.mcap"
    cut = chunks_of(last)[4]
    last.write_bytes(last.read_bytes()[: cut.chunk_start_offset + 200] + tail)
    with pytest.raises(ingest.DataError, match=r"episode 0: .*run_1\.mcap is truncated.*Copy it"):
        read(folder)
    (folder / "metadata.yaml").unlink()
    found = read(folder)
    whole = sum(stamp < cut.message_start_time for stamp in mcap.times(60, 30))
    assert 30 < whole <= len(found["top"]) <= whole + 1
    assert_shows_its_row(found, "top")
    (warning,) = opened(folder).warnings
    assert "run_1.mcap has no end: its recorder died" in warning


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda whole: whole[:300], "is truncated before the end of its first chunk"),
        (lambda whole: b"", "is truncated"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        (lambda whole: whole[:200] + whole[1200:], "is truncated or damaged"),
    ],
)
def test_a_file_without_a_whole_chunk(tmp_path, content, message):
    path = mcap.write_bags(tmp_path, [10] * 3) / "episode_1.mcap"
    path.write_bytes(content(path.read_bytes()))
    assert_costs_episode_1(tmp_path, rf"episode_1\.mcap {message}")


@pytest.mark.parametrize(
    "options", [{"compression": "none"}, {"use_chunking": False, "enable_data_crcs": True}]
)
def test_a_wrong_checksum(tmp_path, options):
    path = mcap.write_bags(tmp_path, [10] * 3, **options) / "episode_1.mcap"
    overwrite(path, path.read_bytes().index(b"JFIF") + 300, b"\x55\xaa")
    assert_costs_episode_1(tmp_path, r"episode_1\.mcap .*wrong checksum.*copy it again")


@pytest.mark.parametrize("compression", ["zstd", "lz4"])
def test_a_chunk_never_unpacks_past_the_limit(tmp_path, monkeypatch, compression):
    blank = mcap.camera(mcap.CAMERA, np.zeros((1, 2000, 2000, 3), np.uint8), STAMPS[:1], "rgb8")
    path = mcap.write_bag(tmp_path / "a.mcap", blank, compression=compression)
    monkeypatch.setattr(limits, "CHUNK_BYTES", 1 << 20)
    with pytest.raises(ingest.DataError, match=r"a\.mcap unpacks to 12,0.*over the limit of 1 MiB"):
        opened(path, TOP)
    overwrite(path, chunks_of(path)[0].chunk_start_offset + 25, struct.pack("<Q", 1000))
    tracemalloc.start()
    with pytest.raises(ingest.DataError, match="more than the 1,000 bytes that it declares"):
        opened(path, TOP)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20


def changed(topic, **fields):
    topic[4].fields.update(fields)
    return topic


def frames(size=32):
    return marked_frames(1, 10)[:, :size]


@pytest.mark.parametrize(
    ("topic", "message"),
    [
        (lambda: counting_joints(STAMPS, "/joint_state"), "has no message of .*Did you mean"),
        (lambda: counting_joints(STAMPS, names=mcap.JOINTS[:2]), "lacks gripper"),
        (
            lambda: changed(counting_joints(STAMPS), position=[1.0]),
            "1 values for 3 names in message 4",
        ),
        (lambda: changed(counting_joints(STAMPS), name=["a", "a", "b"]), "lists a name twice"),
        (lambda: changed(counting_joints(STAMPS), name=[]), "in some messages and not in others"),
    ],
)
def test_joints_that_are_missing_or_do_not_fit_their_names(tmp_path, topic, message):
    mcap.write_bags(tmp_path, [10] * 3)
    mcap.write_bag(tmp_path / "episode_1.mcap", topic(), mcap.camera(mcap.CAMERA, frames(), STAMPS))
    assert_costs_episode_1(tmp_path, rf"episode_1\.mcap.*{message}.*exclude_episodes", STATE)
    assert_shows_its_row(read(tmp_path, TOP), "top")


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([2] * 4 + [3] * 6, "from 2 to 3 in message 4"), ([3] * 10, "has 3 values")],
)
def test_a_changed_length(tmp_path, lengths, message):
    for episode, some in enumerate([[2] * 10, lengths, [2] * 10]):
        mcap.write_bag(
            tmp_path / f"{episode}.mcap",
            mcap.floats("/a", map(np.ones, some), STAMPS),
            counting_joints(STAMPS),
        )
    assert_costs_episode_1(tmp_path, rf"1\.mcap, '/a\.data' .*{message}", {"/a.data": {}})


@pytest.mark.parametrize("form", ["jpeg", "rgb8", "h264"])
def test_a_changed_picture_size(tmp_path, form):
    mcap.write_bags(tmp_path, [10] * 3, form=form)
    halves = (frames()[:5], STAMPS[:5]), (frames(16)[5:], STAMPS[5:])
    topics = [mcap.camera(mcap.CAMERA, *half, form) for half in halves]
    mcap.write_bag(tmp_path / "episode_1.mcap", *topics, counting_joints(STAMPS))
    assert_costs_episode_1(tmp_path, r"episode_1\.mcap, .* message 5 96×16 pixels.* 96×32", TOP)
    assert len(read(tmp_path, STATE)["state"]) == 30


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ("../b0/b0_0.mcap", "leads outside"),
        ("{root}/b0/b0_0.mcap", "leads outside"),
        ("b1/../../b0/b0_0.mcap", "leads outside"),
        ("b1_7.mcap", "is missing"),
        ("[", "does not list a bag's files"),
    ],
)
def test_a_metadata_file_that_lists_other_files(tmp_path, listed, message):
    for episode in range(3):
        mcap.write_rosbag2(tmp_path / f"b{episode}", counting_joints(STAMPS))
    path = tmp_path / "b1/metadata.yaml"
    path.write_text(path.read_text().replace("b1_1.mcap", listed.format(root=tmp_path)))
    assert_costs_episode_1(tmp_path, rf"b1/metadata\.yaml .*{message}.*ros2 bag reindex", STATE)


@pytest.mark.parametrize("values", [[0.5, "NaN", 1.5], ["n/a", "open", True]])
def test_a_field_that_changes_between_text_and_numbers_is_a_fault_of_its_own(tmp_path, values):
    listed = [{"grip": value, "count": n} for n, value in enumerate(values)]
    bag = mcap.write_json_bag(tmp_path / "a.mcap", arm=listed)
    assert read(bag, {"arm.count": {}})["arm.count"].tolist() == [0, 1, 2]
    with pytest.raises(ingest.DataError, match=r"'arm\.grip' changes between text and numbers"):
        read(bag, {"arm.grip": {}})


@pytest.mark.parametrize(("odd", "dtype"), [(0.4, "float64"), ("open", "string")])
def test_a_type_that_differs_between_bags_is_widened_or_refused(tmp_path, odd, dtype):
    for number, value in enumerate([True, True, odd, 0.5, 0.5]):
        mcap.write_json_bag(tmp_path / f"{number}.mcap", grip=[{"data": value}])
    with pytest.raises(ingest.DataError, match=f"2.mcap, 'grip.data' is {dtype}, and bool in"):
        read(tmp_path, {"grip.data": {}}, episodes=[0, 1, 2])
    found = read(tmp_path, {"grip.data": {}}, episodes=[0, 3, 4])
    assert found["grip.data"].tolist() == [1, 0.5, 0.5]


def test_another_programs_metadata_file_is_ignored(tmp_path):
    (mcap.write_bags(tmp_path, [4, 4]) / "metadata.yaml").write_text("notes: [")
    assert len(read(tmp_path)["top"]) == 8


def test_a_clock_that_jumps_by_years(tmp_path):
    mcap.write_bags(tmp_path, [10] * 3)
    mcap.write_bag(tmp_path / "episode_1.mcap", counting_joints([1, 2, 3, *STAMPS]))
    assert_costs_episode_1(
        tmp_path, r"episode_1\.mcap spans 1,700,000,000 s, over the limit", STATE
    )


def test_random_damage_gives_an_error_of_ours_or_samples(tmp_path):
    options = {"compression": "none", "enable_crcs": False, "chunk_size": 1000}
    random, refused = np.random.default_rng(0), 0
    for encoding in ("ros2", "protobuf"):
        topics = mcap.marked_topics(0, 6, form="h264")
        whole = mcap.write_bag(
            tmp_path / "a.mcap", *topics, encoding=encoding, **options
        ).read_bytes()
        for trial in range(30):
            damaged = np.frombuffer(whole, np.uint8).copy()
            damaged[random.integers(8, len(whole) * 2 // 3, 3)] = random.integers(0, 256, 3)
            (path := tmp_path / f"{encoding}{trial}.mcap").write_bytes(damaged)
            try:
                read(path)
            except ingest.IngestError:
                refused += 1
    assert 10 < refused < 60
