"""RLDS datasets, as an independent writer and the real Bridge files have them."""

import gzip
import io
import json
import pickle
import struct

import numpy as np
import pytest
from PIL import Image
from tfrecord import TFRecordWriter

from ingest.catalog import open_catalog
from ingest.datasets.file_cache import FileCache
from ingest.datasets.rlds import source as rlds_source
from ingest.errors import ConfigError, DataError
from ingest.plan.plan import Plan
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.build import build_transforms
from ingest.samples.report import Report
from ingest.storage.files import File
from tests.formats.rlds import (
    CAMERAS,
    Images,
    Tensor,
    image_file,
    read_examples,
    rlds_episode,
    shard_files,
    write_marked_rlds,
    write_rlds,
)
from tests.servers import Proxy
from tests.support import assert_shows_its_row, config_for, edit_json, in_order, marked_frames

CAMERA = CAMERAS[0]
LENGTHS = [4, 1, 33, 5, 3]
RANDOM = np.random.default_rng(0)


def config(root, streams=None, *overrides, **settings):
    return config_for({"path": root, "fps": 5} | settings, streams, *overrides)


def source_of(root, **settings):
    return open_catalog(config(root, **settings)).datasets[0].source


def episodes_of(found):
    return np.unique(found["episode_index"]).tolist()


def with_steps(number, length, **steps):
    episode = rlds_episode(number, length)
    episode["steps"] |= steps
    return episode


def step_features(tree):
    steps = tree["featuresDict"]["features"]["steps"]
    return steps["sequence"]["feature"]["featuresDict"]["features"]


def test_the_real_bridge_files_equal_what_tfrecord_reads(data):
    root = data / "raw/bridge"
    found, (shard,) = in_order(config(root)), shard_files(root)
    examples = read_examples(shard)
    keys = [key for key in examples[0] if key.startswith("steps/")]
    assert len(examples) == 25 and len(keys) == 13
    for key in keys:
        stored, ours = np.concatenate([e[key] for e in examples]), found[key.removeprefix("steps/")]
        if "image" in key:
            stored = np.moveaxis([np.array(Image.open(io.BytesIO(file))) for file in stored], 3, 1)
        elif "instruction" in key:
            stored = np.char.decode(stored)
            assert found["task"].tolist() == stored.tolist()
        np.testing.assert_array_equal(ours, stored.reshape(ours.shape), key)
    kept = in_order(config(root / "1.0.0", where="has_language and split = 'train'"))
    expected = [n for n, e in enumerate(examples) if e["episode_metadata/has_language"][0]]
    assert episodes_of(kept) == expected
    with pytest.raises(DataError, match=r"episode 25: .*val\.tfrecord-00000-of-00001 is missing"):
        source_of(root, format_args={"split": "all"})


@pytest.mark.parametrize("template", ["{SPLIT}/{DATASET}.{FILEFORMAT}-{SHARD_INDEX}", None])
def test_samples_show_their_rows_in_the_latest_version(tmp_path, template):
    root = tmp_path / "größe 1"
    write_marked_rlds(root, [2], version="1.9.0")
    options = {"template": template} if template else {}
    write_marked_rlds(root, LENGTHS, CAMERAS, version="1.10.0", **options)
    streams = {
        "first": {"source": CAMERAS[0]},
        "second": {"source": CAMERAS[1]},
        "actions": {"source": "action", "horizon": 2},
    }
    found = in_order(config(root, streams))
    episode, frame = found["episode_index"], found["frame_index"]
    assert np.bincount(episode).tolist() == LENGTHS
    assert_shows_its_row(found, "first")
    assert_shows_its_row(found, "second", 1)
    following = np.minimum(frame + 1, np.take(LENGTHS, episode) - 1)
    np.testing.assert_array_equal(found["actions"][:, 1, :2], np.c_[episode, following])
    assert found["task"].tolist() == [f"task {n}" for n in (episode + frame // 30) % 3]


@pytest.fixture
def splits(tmp_path):
    """Its episodes are marked with their numbers in the dataset, where `train` comes first."""
    numbers = {"val": [5, 6], "train": range(5), "test": [7]}
    episodes = {name: [rlds_episode(n, 2) for n in some] for name, some in numbers.items()}
    return write_rlds(tmp_path / "splits", episodes)


@pytest.mark.parametrize(
    ("split", "where", "expected"),
    [
        (None, None, [0, 1, 2, 3, 4]),
        ("val", None, [5, 6]),
        (["test", "train[1:3]", "train[2:4]"], None, [1, 2, 3, 7]),
        ("train[:40%]+val[-1:]", None, [0, 1, 6]),
        ("all", "split <> 'train'", [5, 6, 7]),
        ("all", "episode_id > 3 and file_path like '%6.npy'", [6]),
    ],
)
def test_only_train_is_read_unless_other_splits_are_chosen(splits, split, where, expected):
    found = in_order(config(splits, format_args={"split": split}, where=where))
    assert episodes_of(found) == expected
    assert_shows_its_row(found, CAMERA)


@pytest.mark.parametrize(
    ("split", "message"),
    [("vall", "Did you mean 'val'"), ("train[9:]", "no episodes"), (3, "Give a split's name")],
)
def test_a_wrong_split_is_refused(splits, split, message):
    with pytest.raises(ConfigError, match=message):
        source_of(splits, format_args={"split": split})


def test_a_held_out_split_is_never_the_default(tmp_path):
    source_of(write_rlds(tmp_path / "a", {"demos": [rlds_episode(0, 2)]}))
    with pytest.raises(ConfigError, match=r"format_args: \{split: test\}"):
        source_of(write_rlds(tmp_path / "b", {"test": [rlds_episode(0, 2)]}))


def test_tensors_of_every_type_and_encoding(tmp_path):
    tensors = {"wide": Tensor(np.full(3, 1763000000.25), "bytes")}
    for dtype in ("bool", "uint8", "int8", "int32", "uint32", "int64", "float16", "float64"):
        values = RANDOM.integers(-(2**63), 2**63, (3, 2, 3)) >> RANDOM.integers(0, 63, (3, 2, 3))
        values = RANDOM.normal(size=(3, 2, 3)) if "float" in dtype else values
        for encoding in ("none", "bytes", "zlib"):
            tensors[f"{dtype}_{encoding}"] = Tensor(values.astype(dtype), encoding)
    steps = {
        "a": {"b/c": tensors},
        "timestamp": np.int64([7, 8, 9]),
        "note": [b"", b"\xc3\xa9", b"x"],
    }
    root = write_rlds(tmp_path, [{"steps": steps}])
    streams = {name: {"source": f"a/b/c/{name}"} for name in tensors}
    streams["wide"]["float_dtype"] = "float64"
    streams |= {"stamp": {"source": "steps/timestamp"}, "note": {}}
    found = in_order(config(root, streams))
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(found[name], tensor.values.astype(found[name].dtype), name)
    assert found["wide"][0] == 1763000000.25 and found["bool_zlib"].dtype == bool
    assert found["stamp"].tolist() == [7, 8, 9] and found["note"].tolist() == ["", "é", "x"]


def test_colour_and_depth_in_every_form(tmp_path):
    colour = RANDOM.integers(0, 256, (4, 16, 20, 3), np.uint8)
    millimetres = RANDOM.integers(0, 2**16, (4, 16, 20, 1), np.uint16)
    metres = RANDOM.random((4, 16, 20, 1), np.float32)
    cameras = {
        "png": (colour, Images(colour, "png")),
        "open_size": (colour, Images(colour, "png", (-1, -1, 3))),
        "in_strings": (colour, [image_file(frame, "png") for frame in colour]),
        "plain": (colour, colour),
        "packed": (colour, Tensor(colour, "zlib")),
        "uint16_png": (millimetres, Images(millimetres, "png")),
        "float_png": (metres, Images(metres, "png")),
        "integers": (millimetres, millimetres.astype(np.int64)),
        "depth_static": (metres, metres[..., 0]),
        "raw": (metres, Tensor(metres, "bytes")),
    }
    episode = {"steps": {key: stored for key, (_, stored) in cameras.items()}}
    root = write_rlds(tmp_path, [episode, episode])
    found = in_order(config(root, frame_ranges={0: [[1, 2], [3, 4]]}))
    for key, (frames, _) in cameras.items():
        expected = frames[[1, 3, 0, 1, 2, 3]].transpose(0, 3, 1, 2)
        np.testing.assert_array_equal(found[key], expected, key)


def padded(text):
    return np.frombuffer(text.encode().ljust(64, b"\0"), np.uint8).astype(np.int32)


@pytest.mark.parametrize(
    ("steps", "others", "settings"),
    [
        ({"observation": {"natural_language_instruction": [b"push \xc3\xa9"] * 2}}, {}, {}),
        ({"observation": {"instruction": [padded("push é")] * 2}}, {}, {}),
        ({"language_instruction": ["", " "], "language_instruction_2": ["push é"] * 2}, {}, {}),
        ({}, {"episode_metadata": {"language_instruction": "push é"}}, {}),
        ({"language_instruction": ["", ""]}, {}, {"task": "push é"}),
        (
            {"language_instruction": ["a", "b"], "goal": ["push é"] * 2},
            {},
            {"format_args": {"task_key": "goal"}},
        ),
    ],
)
def test_the_instruction_is_found_wherever_it_is_kept(tmp_path, steps, others, settings):
    root = write_rlds(tmp_path, [{"steps": {"action": np.zeros((2, 3)), **steps}, **others}])
    assert in_order(config(root, **settings))["task"].tolist() == ["push é"] * 2


def test_facts_keep_their_names_unless_those_are_taken(tmp_path):
    metadata = {"split": "theirs", "goal": np.float32([1, 2]), "blob": b"\xff", "success": False}
    episode = rlds_episode(0, 2) | {"episode_metadata": metadata, "success": True}
    source = source_of(write_rlds(tmp_path, [episode | {"aspects": {"env": 3}}]))
    (facts,) = source.episode_facts().drop_columns(["file", "length", "episode_index"]).to_pylist()
    assert facts == {
        "split": "train",
        "episode_metadata/split": "theirs",
        "success": True,
        "episode_metadata/success": False,
        "goal": [1, 2],
        "blob": None,
        "aspects/env": 3,
    }


def test_a_float32_fact_equals_the_number_that_was_written(tmp_path):
    scores = [{"episode_metadata": {"score": np.float32(score)}} for score in (0.1, 0.7, 0.9)]
    root = write_rlds(tmp_path, [rlds_episode(n, 1) | score for n, score in enumerate(scores)])
    assert episodes_of(in_order(config(root, where="score >= 0.7"))) == [1, 2]


def test_unsupported_features_are_left_out_unless_asked_for(tmp_path):
    odd = {"points": Tensor(np.zeros((2, 5)), shape=(-1,)), "blob": [b"\x80\x04"] * 2}
    root = write_rlds(tmp_path, [with_steps(0, 2, **odd)])
    audio = {"pythonClassName": "audio_feature.Audio", "audio": {}}
    edit_json(root / "1.0.0/features.json", lambda tree: step_features(tree).update(sound=audio))
    found = in_order(config(root))
    assert "action" in found and not found.keys() & {"points", "blob", "sound"}
    for key, kind in (("points", r"float64 \[None\]"), ("blob", "binary"), ("sound", "Audio")):
        with pytest.raises(ConfigError, match=f"{key}.*{kind}.*cannot be delivered"):
            in_order(config(root, {key: {}}))


def oldest_form(node):
    """Converts a feature to the form from before features.json was a protobuf message."""
    if "featuresDict" in node:
        content = {k: oldest_form(v) for k, v in node["featuresDict"]["features"].items()}
    elif "sequence" in node:
        content = {"feature": oldest_form(node["sequence"]["feature"]), "length": None}
    elif content := node.get("tensor") or node.get("image") or {}:
        shape = list(map(int, content["shape"].get("dimensions", ())))
        content = {"shape": shape, "dtype": content["dtype"]}
    return {"type": node["pythonClassName"], "content": content}


def wrapped_message(tree):
    steps = tree["featuresDict"]["features"]["steps"]
    sequence = oldest_form(steps)["content"]
    steps["jsonFeature"] = {"json": json.dumps(sequence)}
    del steps["sequence"]
    content = json.dumps(tree["featuresDict"])
    proto = "tensorflow_datasets.FeaturesDict"
    return {"type": tree["pythonClassName"], "content": content, "proto_cls": proto}


@pytest.mark.parametrize("convert", [oldest_form, wrapped_message])
def test_older_metadata_gives_the_same_samples(tmp_path, convert):
    root = write_marked_rlds(tmp_path, [3, 2]) / "1.0.0"
    expected, path = in_order(config(root)), root / "features.json"
    text = json.dumps(convert(json.loads(path.read_text())), indent=1)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    edit_json(root / "dataset_info.json", lambda info: info.pop("fileFormat"))
    edit_json(root / "dataset_info.json", lambda info: info["splits"][0].pop("filepathTemplate"))
    np.testing.assert_equal(in_order(config(root)), expected)


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def second_record(content):
    return 16 + struct.unpack_from("<Q", content)[0]


def header(size):
    return (length := struct.pack("<Q", size)) + TFRecordWriter.masked_crc(length)


def with_first_record(content, record):
    rest = content[second_record(content) :]
    return header(len(record)) + record + TFRecordWriter.masked_crc(record) + rest


# The change to the shard of episodes 2 and 3, the episodes that it loses, and the message.
DAMAGE = {
    "missing": (lambda _: None, [2, 3], r"is missing.*split: 'train\[:2\]'"),
    "empty": (lambda _: b"", [2, 3], "is empty"),
    "truncated": (lambda c: c[:-9], [3], "truncated.*record 1.*past the file's end.*Download"),
    "cut_in_a_header": (lambda c: c[: second_record(c) + 5], [3], "truncated"),
    "cut_between_records": (lambda c: c[: second_record(c)], [3], "holds 1 episode, but.*lists 2"),
    "too_many_records": (lambda c: c + c, [2, 3], "holds 4 episodes, but.*lists 2"),
    "flipped_bit": (lambda c: flipped(c, 500), [2], "record 0.*wrong checksum.*Download"),
    "flipped_length": (lambda c: flipped(c, second_record(c)), [3], "length of record 1.*checksum"),
    "huge": (lambda c: c[: second_record(c)] + header(1 << 40), [3], "over the limit"),
    "no_example": (lambda c: with_first_record(c, b"\x0a\x7fabc"), [2], "record 0.*cannot be read"),
    "gzip": (gzip.compress, [2, 3], "holds gzip data.*Unpack it"),
    "pointer": (lambda _: b"version https://git-lfs.github.com/spec/v1\n", [2, 3], "git lfs pull"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_shard_loses_only_its_own_episodes(tmp_path, kind):
    change, lost, message = DAMAGE[kind]
    shard = shard_files(root := write_marked_rlds(tmp_path / "a", [2] * 6))[1]
    content = change(shard.read_bytes())
    shard.unlink() if content is None else shard.write_bytes(content)
    with pytest.raises(DataError, match=f"episode {lost[0]}: .*{shard.name}") as raised:
        in_order(config(root))
    assert raised.match(message)
    skipping = config(root, None, "mixture.on_error=skip")
    for found in map(in_order, [config(root, exclude_episodes=lost), skipping]):
        assert episodes_of(found) == [n for n in range(6) if n not in lost]
        assert_shows_its_row(found, CAMERA)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"action": np.zeros((2, 3), np.float32)}, "action.*2 steps, but .* have 3"),
        ({"action": np.zeros((4, 2), np.float32)}, "action.*8 values are not 3 steps"),
        ({"action": np.zeros((3, 3), np.int32)}, "action.*stored as another type"),
        ({"language_instruction": ["a", "b"]}, "3 steps, but 2 of .*instruction"),
        (
            {"observation": {"image_0": Images(marked_frames(1, 4)), "state": np.zeros((3, 3))}},
            "image_0.*4 steps, but .* have 3",
        ),
    ],
)
def test_lists_of_unlike_lengths_are_named(tmp_path, steps, message):
    root = write_rlds(tmp_path, [rlds_episode(0, 3), with_steps(1, 3, **steps), rlds_episode(2, 3)])
    with pytest.raises(DataError, match=r"episode 1: .*record 1 of .*00000-of-00002") as raised:
        in_order(config(root))
    assert raised.match(message)
    assert episodes_of(in_order(config(root, None, "mixture.on_error=skip"))) == [0, 2]


@pytest.mark.parametrize(
    ("side", "message"), [(2, "takes 16 bytes, but a step has more"), (1 << 13, "over the limit")]
)
def test_a_zlib_tensor_never_unpacks_past_its_shape_or_the_limit(tmp_path, side, message):
    bomb = Tensor(np.zeros((3, 1 << 18), np.float32), "zlib", (side, side))
    root = write_rlds(tmp_path, [with_steps(0, 3, bomb=bomb)])
    source = open_catalog(config(root, {"action": {}})).datasets[0].source
    with pytest.raises(DataError, match=message):
        source.read(FileCache(source.loader), 0, ["bomb"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"filepathTemplate": "../{SHARD_INDEX}"}, "outside the dataset"),
        ({"filepathTemplate": "/{SHARD_INDEX}"}, "outside the dataset"),
        ({"name": "../..", "filepathTemplate": "{SPLIT}/{SHARD_INDEX}"}, "outside the dataset"),
        ({"filepathTemplate": "{SPLIT.upper}"}, "other placeholders"),
        ({"filepathTemplate": "{SPLIT}"}, "the same name"),
        ({"shardLengths": [str(10**15)]}, "must add up"),
        ({"shardLengths": None}, "lists no episodes"),
    ],
)
def test_a_faulty_split_is_refused(tmp_path, change, message):
    root = write_marked_rlds(tmp_path, [1, 1, 1])
    edit_json(root / "1.0.0/dataset_info.json", lambda info: info["splits"][0].update(change))
    with pytest.raises(DataError, match=f"dataset_info.json.*{message}"):
        source_of(root)


def test_bytes_that_are_damaged_after_the_scan_are_noticed(tmp_path, monkeypatch):
    (shard,) = shard_files(root := write_marked_rlds(tmp_path / "a", [3]))
    source, content, (example,) = source_of(root), shard.read_bytes(), read_examples(shard)
    for stored in (example[f"steps/{CAMERA}"][1], example["steps/action"].tobytes()):
        content = flipped(content, content.index(stored) + len(stored) - 20)
    monkeypatch.setattr(File, "read", lambda _, offset, count: content[offset : offset + count])
    files, camera = FileCache(source.loader), source.info.features[CAMERA]
    assert len(source.pictures(files, 0, camera, np.array([0, 2]))) == 2
    with pytest.raises(DataError, match="wrong checksum"):
        source.pictures(files, 0, camera, np.array([1]))
    with pytest.raises(DataError, match="wrong checksum"):
        source.read(files, 0, ["action"])


def test_a_shard_is_scanned_once_for_each_version(tmp_path, monkeypatch):
    scanned, scan = [], rlds_source.scan_shard
    monkeypatch.setattr(rlds_source, "scan_shard", lambda f, s: scanned.append(f) or scan(f, s))
    root = write_marked_rlds(tmp_path / "a", [2, 2, 2])
    for settings in ({}, {"fps": 10, "format_args": {"split": "all"}}):
        in_order(config(root, **settings), reuses_cache=True)
    assert len(scanned) == 2
    write_marked_rlds(root, [3, 1, 4])
    found = in_order(config(root), reuses_cache=True)
    assert np.bincount(found["episode_index"]).tolist() == [3, 1, 4]
    assert_shows_its_row(found, CAMERA)


def test_on_object_storage_a_sample_costs_its_own_bytes(s3):
    noise = RANDOM.integers(0, 256, (100, 64, 64, 3), np.uint8)
    episodes = [rlds_episode(n, 100, CAMERAS, noise, "png") for n in range(4)]
    root = write_rlds(s3.root / "rlds/noise", episodes)
    stored = sum(shard.stat().st_size for shard in shard_files(root))
    with Proxy(s3.port) as proxy:
        streams = {"camera": {"source": CAMERA}, "action": {}}
        remote = config("s3://rlds/noise", streams, storage_options=s3.options(proxy.port))
        open_catalog(remote)
        assert stored < proxy.bytes < 1.05 * stored
        proxy.bytes = 0
        catalog = pickle.loads(pickle.dumps(open_catalog(remote)))
        maker = BlockMaker(catalog, build_transforms(catalog))
        found = maker.make(Plan(catalog, [1]).samples(0, 8), Report())
        assert proxy.bytes < 8 * noise[0].nbytes + 150_000 < stored / 35  # With JSON and headers.
    np.testing.assert_array_equal(found["camera"], np.moveaxis(noise[found["frame_index"]], 3, 1))
    np.testing.assert_array_equal(found["action"][:, 0], found["episode_index"])
