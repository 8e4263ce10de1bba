"""Replay buffers give what zarr reads, in both versions and however their arrays are stored."""

import shutil
import zipfile

import imagecodecs.numcodecs
import numcodecs
import numpy as np
import pytest
import zarr

from ingest.catalog import open_catalog
from ingest.catalog.probe import probe_gops
from tests.datasets.chunked.support import LENGTHS, assert_right, config_of, opened
from tests.formats import zarr as buffers
from tests.support import config_for, ffmpeg, in_order, marked_frames, read_marks

needs_v3 = pytest.mark.skipif(not buffers.HAS_V3, reason="zarr 2 cannot write version 3")
ROWS = sum(LENGTHS)


def test_the_real_pusht(data):
    config = config_for({"path": (path := data / "raw/pusht.zarr"), "fps": 10})
    found, stored = in_order(config), zarr.open_group(str(path), mode="r")
    assert np.bincount(found["episode_index"]).tolist() == [161, 118, 141, 159]
    np.testing.assert_array_equal(found["img"], stored["data/img"][:].transpose(0, 3, 1, 2))
    for key in ("action", "state", "keypoint"):
        np.testing.assert_array_equal(found[key], stored[f"data/{key}"][:])
    np.testing.assert_array_equal(found["n_contacts"], stored["data/n_contacts"][:, 0])
    assert probe_gops(open_catalog(config, "train")) == [161]


@pytest.mark.parametrize(
    ("storage", "gop"),
    [
        ({}, 16),
        ({"dtype": "float32", "chunk": 50}, 21),
        ({"compressor": None}, 1),
        ({"compressor": None, "order": "F"}, 16),
        ({"compressor": numcodecs.LZ4(), "chunks": (5, 20, 50, 2)}, 5),
        ({"compressor": numcodecs.GZip(), "filters": [numcodecs.Delta("u1")]}, 16),
        ({"compressor": numcodecs.Zlib(), "filters": [numcodecs.Fletcher32()]}, 16),
        pytest.param({"version": 3}, 16, marks=needs_v3),
        pytest.param({"version": 3, "chunk": 2, "shards": (8, 32, 96, 3)}, 2, marks=needs_v3),
    ],
    ids=str,
)
def test_diffusion_policy(tmp_path, storage, gop):
    root = buffers.write_diffusion_policy(tmp_path / "a.zarr", LENGTHS, **storage)
    found = assert_right(config := config_of(root, "img"))
    np.testing.assert_array_equal(
        found["top"], buffers.joined_frames(LENGTHS).transpose(0, 3, 1, 2)
    )
    assert probe_gops(open_catalog(config, "train")) == [gop]
    assert_right(config_of(buffers.zipped(root, tmp_path / "a.zarr.zip"), "img"))


@needs_v3
def test_the_other_codecs_and_names_of_version_3(tmp_path):
    from zarr import codecs

    root = buffers.write_diffusion_policy(tmp_path, LENGTHS, (), version=3)
    values = np.random.default_rng(0).normal(size=(ROWS, 2, 3)).astype("f4")
    forms = {
        "turned": {"filters": [codecs.TransposeCodec(order=(1, 2, 0))]},
        "big": {"serializer": codecs.BytesCodec(endian="big"), "compressors": None},
        "checked": {"compressors": [codecs.BloscCodec(), codecs.Crc32cCodec()]},
        "dotted": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
        "nested/first": {"shards": {"shape": (16, 2, 3), "index_location": "start"}},
    }
    for key, options in forms.items():
        buffers.add_array(root, f"data/{key}", values, 8, **options)
    texts = np.array(["lift", "turn é"] * 22, np.dtypes.StringDType())[:ROWS]
    buffers.add_array(root, "data/instruction", texts, 8)
    found = in_order(config_for({"path": root, "fps": 10}))
    for key in forms:
        np.testing.assert_array_equal(found[key], values)
    assert found["task"].tolist() == texts.tolist()


def test_umi(tmp_path):
    path = buffers.write_umi(tmp_path / "cups.zarr.zip", LENGTHS)
    found = assert_right(config_of(path, "camera0_rgb", "robot0_eef_pos"))
    stored = zarr.open_group(zarr.storage.ZipStore(path, mode="r"), mode="r")["data/camera0_rgb"]
    np.testing.assert_array_equal(found["top"], stored[:].transpose(0, 3, 1, 2))


def test_jpeg_2000_in_a_zipped_folder(tmp_path):
    numcodecs.register_codec(codec := imagecodecs.numcodecs.Jpeg2k)
    root = buffers.write_diffusion_policy(tmp_path / "a", LENGTHS, chunks=1, compressor=codec())
    path = buffers.zipped(root, tmp_path / "a.zip", "data/my a.zarr/", zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/data/my a.zarr/meta/episode_ends/._.zarray", "")
    assert_right(config_of(path, "img"))


def test_floats_to_1_with_the_channels_first_and_a_dark_frame(tmp_path):
    root = buffers.write_diffusion_policy(tmp_path, LENGTHS, ())
    frames = np.random.default_rng(0).integers(256, size=(ROWS, 3, 32, 40), dtype="u1")
    frames[5] //= 255
    for key, values in {"unit": frames / np.float32(255), "whole": frames.astype("f4")}.items():
        buffers.add_array(root, f"data/{key}", values, 8)
        np.testing.assert_array_equal(in_order(config_of(root, key))["top"], frames)


def test_arrays_in_meta_are_episode_facts(tmp_path):
    root = buffers.write_diffusion_policy(tmp_path, LENGTHS)
    buffers.add_array(root, "meta/success", np.array([True, False, False, True]))
    buffers.add_array(root, "meta/task", np.array(["a", "b", "c", "push"]))
    found = assert_right(config_of(root, "img", where="success"), [9, 0, 0, 12])
    assert found["task"][-1] == "push"


def test_a_real_robots_videos_and_timestamps(tmp_path):
    root = buffers.write_diffusion_policy(tmp_path / "replay_buffer.zarr", lengths := [9, 12], ())
    buffers.add_array(root, "data/timestamp", 1.7e9 + np.arange(21) / 10)
    for episode, length in enumerate(lengths):
        (folder := tmp_path / f"videos/{episode}").mkdir(parents=True)
        (raw := folder / "raw").write_bytes(marked_frames(episode, 3 * length + 11).tobytes())
        form = "-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "96x32", "-r", 30
        ffmpeg(*form, "-i", raw, "-pix_fmt", "yuv420p", "-g", 15, folder / "1.mp4")
    found = in_order(config := config_of(tmp_path, "camera_1", fps=None))
    assert opened(config).info.fps == 10
    assert probe_gops(open_catalog(config, "train")) == [5]
    np.testing.assert_array_equal(
        read_marks(found["top"])[:, :2], found["action"][:, 1::-1] * [3, 1]
    )


def test_a_chunk_that_is_replaced_is_read_anew(tmp_path):
    config = config_of(root := buffers.write_diffusion_policy(tmp_path / "a", LENGTHS), "img")
    assert_right(config, reuses_cache=True)
    shutil.copy(root / "data/img/1.0.0.0", root / "data/img/0.0.0.0")
    assert read_marks(in_order(config, reuses_cache=True)["top"])[0].tolist() == [7, 1, 0]


@needs_v3
@pytest.mark.filterwarnings("ignore:.*Zarr")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", ["T", "U5", "S5"])
def test_text_that_zarr_3_left_out_is_the_fill_value(tmp_path, version, dtype):
    root = buffers.write_diffusion_policy(tmp_path, [4], (), version=version)
    texts = np.array(["wait", "wait", "lift", "wait"], dtype)
    options = {"fill_value": texts[0], "config": {"write_empty_chunks": False}}
    buffers.add_array(root, "data/instruction", texts, 2, **options)
    assert in_order(config_of(root, None))["task"].tolist() == ["wait", "wait", "lift", "wait"]


@needs_v3
@pytest.mark.filterwarnings("ignore:.*Zarr")
@pytest.mark.parametrize("endian", ["little", "big"])
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_a_filter_of_version_3_in_any_byte_order(tmp_path, endian, dtype):
    root = buffers.write_diffusion_policy(tmp_path, [4], (), version=3)
    scaled = {"offset": 0, "scale": 2, "dtype": dtype, "astype": "<i2"}
    options = {
        "filters": [{"name": "numcodecs.fixedscaleoffset", "configuration": scaled}],
        "serializer": zarr.codecs.BytesCodec(endian=endian),
    }
    buffers.add_array(root, "data/force", np.arange(4).astype(dtype), **options)
    assert in_order(config_of(root, None, "force"))["action"].tolist() == [0, 1, 2, 3]
