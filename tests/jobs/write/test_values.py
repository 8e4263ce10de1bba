"""`write_dataset` stores what it is given, or refuses it before it writes anything."""

import io
import json
import os
import weakref
from unittest.mock import Mock

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import ingest
from tests.support import (
    TOP,
    assert_shows_its_row,
    config_for,
    data_file,
    in_order,
    marked_episode,
    marked_frames,
)

ACTION = np.zeros((3, 2), np.float32)
NOISE = np.random.default_rng(0).integers(0, 2**16, (3, 6, 8, 3), np.uint16)
RGB = NOISE.astype(np.uint8)


def encoded(frames, kind="PNG"):
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, kind)
    return [file.getvalue() for file in files]


def written(tmp_path, value, key="x"):
    ingest.write_dataset(root := tmp_path / "d", [{"action": ACTION, key: value}], 30)
    return root


def stored(root, key="x"):
    return pq.read_table(data_file(root))[key].to_pylist()


def declared(root, key="x"):
    return json.loads((root / "meta/info.json").read_text())["features"][key]


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_image_files_are_embedded_unchanged(tmp_path, kind, version):
    files = [encoded(marked_frames(episode, 4), kind) for episode in range(2)]
    ingest.write_dataset(root := tmp_path / "d", [{TOP: own} for own in files], 30, version=version)
    assert [entry["bytes"] for entry in stored(root, TOP)][:4] == files[0]
    found = in_order(config_for(root))
    assert found[TOP].shape == (8, 3, 32, 96)
    assert_shows_its_row(found)
    mean = json.loads((root / "meta/stats.json").read_text())[TOP]["mean"]
    np.testing.assert_allclose(mean, np.full((3, 1, 1), found[TOP].mean() / 255), atol=0.01)


@pytest.mark.parametrize(
    "form",
    [np.array, lambda own: np.array(own, object), lambda own: map(memoryview, own)],
    ids=["fixed width", "objects", "buffers"],
)
def test_image_files_in_other_containers(tmp_path, form):
    files = encoded(RGB, "JPEG")
    assert [entry["bytes"] for entry in stored(written(tmp_path, form(files)))] == files


@pytest.mark.parametrize(
    ("frames", "kind"),
    [(RGB[..., 0], "PNG"), (NOISE[..., 0], "PNG"), (np.float32(NOISE[..., 0] / 7), "TIFF")],
)
def test_image_files_of_one_channel_keep_their_values(tmp_path, frames, kind):
    found = in_order(config_for(written(tmp_path, encoded(frames, kind))))
    np.testing.assert_array_equal(found["x"], frames[:, None])


ARRAYS = {
    "float images": np.float32(NOISE / 2**16),
    "16-bit images": NOISE,
    "depth": NOISE[..., 0],
    "RGBA": np.concatenate([RGB, RGB[..., :1]], -1),
    "channels first": RGB.transpose(0, 3, 1, 2),
    "float16": np.float16([0.1, 2, 3]),
    "big-endian": np.array([[1.5, 2], [3, 4], [5, 6]], ">f4"),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_other_arrays_are_stored_as_numbers(tmp_path, array):
    root = written(tmp_path, array)
    assert (stored(root), declared(root)["dtype"]) == (array.tolist(), array.dtype.name)
    np.testing.assert_array_equal(in_order(config_for(root))["x"], array)


TEXTS, WALL = ["a\0b", "c\0", "拿起"], [1763000000.25, 1763000000.5, 0.1]
WHOLE = {
    "text": (TEXTS, TEXTS, "string"),
    "an array of text": (np.array(["a\0b", "c", ""]), ["a\0b", "c", ""], "string"),
    "float64": (WALL, WALL, "float64"),
    "int64": ([2**63 - 1, -(2**63), 0], [2**63 - 1, -(2**63), 0], "int64"),
    "uint64": ([2**64 - 1, 1, 0], [2**64 - 1, 1, 0], "uint64"),
    "integers and floats": ([1, 0.5, True], [1, 0.5, 1], "float64"),
    "numbers as objects": (np.array([1, 2, 3], object), [1, 2, 3], "int64"),
    "one boolean": (True, [True] * 3, "bool"),
    "one NumPy float": (np.float32(0.5), [0.5] * 3, "float32"),
    "one text": ("abc", ["abc"] * 3, "string"),
    "a generator": (([n, -n] for n in range(3)), [[0, 0], [1, -1], [2, -2]], "int64"),
    "a tensor": (torch.ones(3, dtype=torch.bfloat16, requires_grad=True), [1] * 3, "float32"),
}


@pytest.mark.parametrize(("value", "expected", "dtype"), WHOLE.values(), ids=WHOLE)
def test_values_are_stored_whole(tmp_path, value, expected, dtype):
    root = written(tmp_path, value)
    assert (stored(root), declared(root)["dtype"]) == (expected, dtype)


JPEGS = encoded(RGB, "JPEG")
REFUSED = {
    "other bytes": ("x", [b"a\0b"] * 3, "row 0 of 'x' holds bytes.*np.frombuffer"),
    "one bytes": ("x", b"abc", "holds bytes"),
    "a cut image": ("x", [*JPEGS[:2], JPEGS[2][:-20]], "row 2 of 'x'.*truncated"),
    "images of two sizes": ("x", [*JPEGS[:2], *encoded(RGB[:1, :4])], r"row 2 .* \[4, 8, 3\]"),
    "two images a row": ("x", [JPEGS[:2]] * 3, "not one image file per frame"),
    "a palette": ("x", [Image.fromarray(RGB[0]).quantize()] * 3, "mode P"),
    "a huge integer": ("x", [2**64, 0, 0], "over 64 bits"),
    "integers of no one type": ("x", [2**63 + 1, -1, 0], "float64 would round"),
    "a big integer among floats": ("x", [[2**53 + 1, 0.5]] * 3, "float64 would round"),
    "numbers and text": ("x", [1, "a", 2.5], "mixes numbers with text"),
    "None": ("x", [1.0, None, 2.0], "NoneType"),
    "masked": ("x", np.ma.masked_equal([1, 2, 3], 2), "masked"),
    "complex": ("x", np.ones(3, complex), "complex128"),
    "long double": ("x", np.ones(3, np.longdouble), "up to 64 bits"),
    "dates": ("x", np.zeros(3, "datetime64[ns]"), "datetime64"),
    "records": ("x", np.zeros(3, "i4,f4"), "holds a value of the type"),
    "a dict": ("x", {"a": 1, "b": 2, "c": 3}, "holds a dict"),
    "a set": ("x", {1, 2, 3}, "of the type set"),
    "a surrogate": ("x", ["\udc80"] * 3, "not valid Unicode"),
    "ragged": ("x", [[1], [1, 2], [3]], r"ragged.*\[1\] and \[2\]"),
    "too short": ("x", [1, 2], "'action': 3, 'x': 2"),
    "no width": ("x", np.zeros((3, 0)), "no values"),
    "a task as bytes": ("task", b"abc", "Decode text"),
    "a task as numbers": ("task", [1, 2, 3], "'task' needs one text"),
    "timestamps as text": ("timestamp", ["0"] * 3, "'timestamp' needs one number"),
    **{
        key: (key, [7, 8, 9], f"'{key}' is numbered by the writer")
        for key in ("index", "frame_index", "episode_index", "task_index")
    },
}


@pytest.mark.parametrize(("key", "value", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_stored_whole_is_refused(tmp_path, key, value, message):
    with pytest.raises(ingest.DataError, match=f"Episode 0: .*{message}"):
        written(tmp_path, value, key)
    assert not (tmp_path / "d").exists()


def test_standard_columns_may_be_given_as_the_writer_numbers_them(tmp_path):
    assert stored(written(tmp_path, range(3), "frame_index"), "frame_index") == [0, 1, 2]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"x": 1}, r"'x' is int64 \[1\], but in episode 0 it is absent"),
        ({"x": 1}, {}, "'x' is absent"),
        ({"x": ACTION}, {"x": np.zeros((3, 2))}, "float64.*float32"),
        ({"x": RGB}, {"x": JPEGS}, "image.*video"),
    ],
)
def test_episodes_must_have_the_same_features(tmp_path, first, second, message):
    episodes = ({"action": ACTION} | own for own in (first, second))
    with pytest.raises(ingest.DataError, match=f"Episode 1: .*{message}"):
        ingest.write_dataset(tmp_path / "d", episodes, 30, version="v2.1")
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_generator_may_reuse_its_arrays(tmp_path, version):
    def episodes():
        buffers = marked_episode(0, 4)
        for number in range(3):
            for key, value in marked_episode(number, 4).items():
                buffers[key][:] = value
            yield buffers

    ingest.write_dataset(tmp_path, episodes(), 30, version=version, episodes_per_video_file=2)
    found = in_order(config_for(tmp_path))
    assert found["action"][:, 0].tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert_shows_its_row(found)


@pytest.mark.parametrize(
    "frames",
    [RGB[..., ::-1], list(RGB), list(map(Image.fromarray, RGB)), torch.from_numpy(RGB)],
    ids=["a reversed view", "arrays", "Pillow", "a tensor"],
)
def test_a_lossless_encoding_keeps_every_pixel(tmp_path, frames):
    lossless = ingest.Encoding("libx264rgb", crf=0, pixel_format="rgb24")
    ingest.write_dataset(tmp_path, [{TOP: frames}], 30, encoding=lossless)
    found = in_order(config_for(tmp_path))[TOP]
    np.testing.assert_array_equal(found.transpose(0, 2, 3, 1), np.stack(list(frames)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": {"action": ACTION}}, "a list or a generator"),
        ({"episodes": 3}, "a list or a generator"),
        ({"episodes": iter([])}, "no episodes"),
        ({"episodes": [ACTION]}, "Episode 0: .*Give a dict"),
        ({"episodes": [{"task": "push"}]}, "one row per frame"),
        *(({"episodes": [{key: RGB}]}, "Rename it") for key in (0, "", "a\\b", "a" * 256)),
        *(({"fps": fps}, "positive fps") for fps in ("30", None, np.inf)),
        ({"episodes_per_data_file": 0}, "positive integers"),
        ({"encoding": "libx264"}, "ingest.Encoding"),
    ],
)
def test_wrong_arguments_are_named(tmp_path, arguments, message):
    with pytest.raises(ingest.IngestError, match=message):
        ingest.write_dataset(tmp_path / "d", **{"episodes": [{"x": ACTION}], "fps": 30} | arguments)
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize(
    "encoding",
    [*map(ingest.Encoding, ["no-such-codec", "aac", "libx264"]), ingest.Encoding(pixel_format="x")],
)
def test_a_video_that_cannot_be_encoded_names_the_codec_and_writes_nothing(tmp_path, encoding):
    odd_sides = np.zeros((2, 5, 5, 3), np.uint8)
    with pytest.raises(ingest.SetupError, match=f"Cannot encode with {encoding.codec}"):
        ingest.write_dataset(tmp_path, [{"camera": odd_sides}], 30, encoding=encoding)
    assert not any(tmp_path.iterdir())
    remedy = ingest.Encoding(pixel_format="yuv444p")
    ingest.write_dataset(tmp_path, [{"camera": odd_sides}], 30, encoding=remedy)
    assert ingest.dataset(tmp_path)[1]["camera"].shape == (3, 5, 5)


def test_av1_encoding_leaves_the_callers_scheduling_policy_alone(tmp_path):
    before, frames = os.sched_getscheduler(0), np.zeros((2, 64, 64, 3), np.uint8)
    ingest.write_dataset(tmp_path, [{TOP: frames}], 30, encoding=ingest.Encoding("libsvtav1"))
    assert os.sched_getscheduler(0) == before


@pytest.mark.parametrize("encoder", ["libsvtav1", "libaom-av1"])
def test_info_names_the_codec_and_not_its_encoder(tmp_path, monkeypatch, encoder):
    # Only some builds of PyAV have libaom.
    monkeypatch.setattr("ingest.jobs.write.dataset.VideoWriter", lambda *_: Mock(frames=0))
    ingest.write_dataset(tmp_path, [{TOP: RGB}], 30, encoding=ingest.Encoding(encoder))
    info = json.loads((tmp_path / "meta/info.json").read_text())
    assert info["features"][TOP]["info"]["video.codec"] == "av1"


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_facts_go_into_the_episode_table(tmp_path, version):
    facts = [
        {"success": np.True_, "score": 1},
        {"score": 0.5, "tags": ("a", "é")},
        {"success": False},
    ]
    episodes = ({"action": ACTION, "facts": own} for own in facts)
    ingest.write_dataset(tmp_path, episodes, 30, version=version)
    assert "facts" not in pq.read_table(data_file(tmp_path)).column_names
    for rule, episode in ("success", 0), ("score < 1 AND tags[2] = 'é'", 1), ("NOT success", 2):
        found = in_order(config_for({"path": tmp_path, "where": rule}))
        assert found["episode_index"].tolist() == [episode] * 3


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"score": "high"}, "'score' is string, but in earlier episodes it is double"),
        ({"length": 3}, "cannot have the fact 'length'"),
        ({"stats/x": 3}, "cannot have the fact"),
        ({"robot": {"arms": 2}}, "'robot' is of the type struct"),
        ({"notes": [1, "a"]}, "'notes' cannot be stored"),
    ],
)
def test_a_late_error_leaves_nothing(tmp_path, facts, message):
    episodes = [{TOP: RGB, "facts": own} for own in ({"score": 0.5}, {}, facts)]
    with pytest.raises(ingest.DataError, match=f"Episode 2: .*{message}"):
        ingest.write_dataset(tmp_path / "a/b", episodes, 30, episodes_per_video_file=1)
    assert not any(tmp_path.iterdir())


def test_each_episode_is_let_go_before_the_next_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr("ingest.jobs.write.meta._BATCH_ENTRIES", 2)
    monkeypatch.setattr("ingest.jobs.write.meta._GROUP_BATCHES", 2)
    given = []

    def watched(number):
        assert not any(reference() is not None for reference in given)
        episode = marked_episode(number, 3)
        given.extend(weakref.ref(episode[key]) for key in (TOP, "action"))
        ordered = dict(sorted(episode.items(), reverse=bool(number % 2)))
        return ordered | {"facts": {"number": number}}

    ingest.write_dataset(tmp_path, map(watched, range(7)), 30, episodes_per_data_file=3)
    found = in_order(config_for({"path": tmp_path, "where": "number = episode_index"}))
    assert found["action"][:, 0].tolist() == np.repeat(range(7), 3).tolist()
    assert_shows_its_row(found)


def test_the_generators_own_error_is_passed_on(tmp_path):
    def episodes():
        yield {TOP: RGB}
        raise FileNotFoundError("episode_1.hdf5")

    with pytest.raises(FileNotFoundError):
        ingest.write_dataset(tmp_path, episodes(), 30)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("fps", [29.9995, 30000 / 1001, 29.97003, 12.3456789, 0.0004])
def test_frames_keep_to_their_rows_at_any_rate(tmp_path, fps):
    ingest.write_dataset(tmp_path, [{"camera": np.zeros((400, 2, 2, 3), np.uint8)}], fps)
    with av.open(str(next(tmp_path.rglob("*.mp4")))) as video:
        assert [*video.decode()][-1].time == pytest.approx(399 / fps, abs=1e-6)
    assert ingest.dataset(tmp_path)[399]["frame_index"] == 399
