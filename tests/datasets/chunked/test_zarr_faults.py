"""A faulty replay buffer is named, with the episode and the remedy, and runs no code."""

import json
import os
import pickle
import struct
import zipfile

import imagecodecs
import numcodecs
import numpy as np
import pytest

from ingest.datasets.file_cache import FileCache
from ingest.errors import DataError, IngestError
from tests.datasets.chunked.support import LENGTHS, assert_refused, assert_right, config_of, opened
from tests.datasets.chunked.test_zarr import ROWS, needs_v3
from tests.formats import zarr as buffers
from tests.support import config_for, edit_json, in_order

ONLY_ROW = "data/img/30.0.0.0"  # That of episode 2.


@pytest.fixture
def root(tmp_path):
    """A buffer with a chunk for each row, as zarr 2 writes it."""
    root = buffers.write_diffusion_policy(tmp_path / "a.zarr", LENGTHS, chunk=1)
    for attributes in root.rglob(".zattrs"):
        attributes.unlink()
    return root


@pytest.mark.parametrize("name", [ONLY_ROW, "data/action/30.0"])
def test_a_missing_chunk(root, tmp_path, name):
    (root / name).unlink()
    for path in (root, buffers.zipped(root, tmp_path / "a.zarr.zip")):
        assert_refused(config_of(path, "img"), 2, str(path), name, "is missing", "sparse")
    found = in_order(config_of(root, "img", format_args={"sparse": ["img", "action"]}))
    assert not found["top" if "img" in name else "action"][30].any()


def test_a_number_that_is_lost_from_an_array_that_zarr_2_copied(root):
    buffers.add_array(root, "data/width", np.full((ROWS, 1), 0.08, "f4"), 1)
    # As `zarr.copy` leaves it, with which Diffusion Policy and UMI save a buffer.
    stated = json.loads((path := root / "data/width/.zarray").read_text())
    path.write_text(json.dumps(stated, indent=4, sort_keys=True))
    (root / "data/width/.zattrs").write_text("{}")
    (root / "data/width/30.0").unlink()
    with pytest.raises(DataError, match=r"episode 2.*width/30\.0 is missing"):
        in_order(config_of(root, None, "width"))


@needs_v3
@pytest.mark.parametrize("version", [2, 3])
def test_numbers_that_zarr_3_left_out_are_the_fill_value(tmp_path, version):
    root = buffers.write_diffusion_policy(tmp_path, LENGTHS, chunk=1, version=version)
    force = np.float32(np.arange(ROWS)[:, None] > [30, 31])
    arrays = {"force": force, "reward": force[:, 0], "idle": 0 * force}
    for key, values in arrays.items():
        options = {"config": {"write_empty_chunks": False}, "attributes": {"unit": "N"}}
        buffers.add_array(root, f"data/{key}", values, 4, **options)
    found = in_order(config_for({"path": root, "fps": 10}))
    for key, values in arrays.items():
        np.testing.assert_array_equal(found[key], values)
    # Nothing next to this chunk suggests that the robot's action was zero.
    (root / "data/action" / ("30.0" if version == 2 else "c/30/0")).unlink()
    assert_refused(config_of(root, "img"), 2, "is missing")


@needs_v3
@pytest.mark.parametrize("storage", [{}, {"shards": (8, 32, 96, 3)}], ids=str)
def test_black_frames_that_zarr_3_left_out_need_the_users_word(tmp_path, storage):
    frames = buffers.joined_frames(LENGTHS)
    frames[0, -1], frames[30] = 255, 0
    root = buffers.write_diffusion_policy(tmp_path, LENGTHS, (), version=3)
    buffers.add_array(root, "data/img", frames, 1, config={"write_empty_chunks": False}, **storage)
    assert_refused(config_of(root, "img"), 2, "rows 30 to 30", "sparse: [img]")
    found = in_order(config_of(root, "img", format_args={"sparse": ["img"]}))
    np.testing.assert_array_equal(found["top"], frames.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: b"",
        lambda data: buffers.BLOSC.encode(bytes(100)),
        lambda data: buffers.BLOSC.encode(bytes(8 << 20)),
    ],
    ids=["cut", "empty", "smaller", "larger"],
)
def test_a_damaged_chunk(root, damage):
    (path := root / ONLY_ROW).write_bytes(damage(path.read_bytes()))
    assert_refused(config_of(root, "img"), 2, "a.zarr/data/img", "damaged at row 30")


@pytest.mark.parametrize("name", ["jpegxl", "jpeg2k", "png", "jpeg"])
def test_an_image_larger_than_its_chunk(root, name):
    codec, encode = {"id": f"imagecodecs_{name}"}, getattr(imagecodecs, f"{name}_encode")
    edit_json(root / "data/img/.zarray", lambda array: array.update(compressor=codec))
    for row, frame in enumerate(buffers.joined_frames(LENGTHS)):
        (root / f"data/img/{row}.0.0.0").write_bytes(encode(frame.repeat(1 + (row == 30), 0)))
    assert_refused(config_of(root, "img"), 2, "damaged at row 30")


def test_a_damaged_zip_file(tmp_path):
    root = buffers.write_diffusion_policy(tmp_path / "a", LENGTHS, chunk=1, compressor=None)
    with zipfile.ZipFile(path := buffers.zipped(root, tmp_path / "a.zarr.zip")) as archive:
        offset = archive.getinfo(ONLY_ROW).header_offset
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"\x07", offset + 500)
    assert_refused(config_of(path, "img"), 2, "a.zarr.zip", "checksum")
    os.truncate(path, offset)
    with pytest.raises(DataError, match=r"a\.zarr\.zip is truncated"):
        opened(config_of(path, "img"))


@pytest.mark.parametrize(
    ("ends", "words"),
    [
        (LENGTHS, "has episode 2 start at 21 and end at 1"),
        ([9, 30, 31], "ends at 31, but the arrays have 43 rows"),
        ([9.5, 43], "end at 9.5"),
        ([[9, 43]], r"is int64 \[1, 2\]"),
    ],
    ids=str,
)
def test_episode_ends_that_do_not_fit(root, ends, words):
    buffers.add_array(root, "meta/episode_ends", np.array(ends))
    with pytest.raises(DataError, match=f"episode_ends.*{words}"):
        opened(config_of(root, "img"))


def test_a_recorder_that_died_between_its_arrays(root):
    buffers.add_array(root, "meta/episode_ends", np.array([9, 30, 31, 50]))
    assert_refused(config_of(root, "img"), 3, "episode_ends has it end at row 50")
    buffers.add_array(root, "meta/episode_ends", np.array([9, 30, 31]))
    buffers.add_array(root, "data/img", buffers.joined_frames(LENGTHS[:3]), 4)
    with pytest.raises(DataError, match="action has 43 rows, but the episodes have 31 steps"):
        in_order(config_of(root, "img"))
    assert_right(config_of(root, "img", format_args={"trim": True}), LENGTHS[:3])


@pytest.mark.parametrize("trim", [False, True])
def test_a_final_observation_after_each_episode(root, trim):
    buffers.add_array(root, "data/img", buffers.joined_frames([n + 1 for n in LENGTHS]), 4)
    with pytest.raises(DataError, match="img has 47 rows for 43 steps, which is one more for each"):
        in_order(config_of(root, "img", format_args={"trim": trim}))


@pytest.mark.parametrize("scale", [-1, 1 / 500, np.nan])
def test_floats_on_another_scale(root, scale):
    frames = buffers.joined_frames(LENGTHS).astype("f4")
    frames[30] *= scale
    buffers.add_array(root, "data/img", frames, 8)
    assert_refused(config_of(root, "img"), 2, "in row 30", "from 0 to 255")


class _MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("dtype", ["|O", "<f4"])
@pytest.mark.parametrize("place", ["filters", "compressor"])
def test_nothing_is_unpickled(root, tmp_path, dtype, place):
    codec = numcodecs.Pickle().get_config()
    changes = {"dtype": dtype, "compressor": None, place: [codec] if place == "filters" else codec}
    edit_json(root / "data/state/.zarray", lambda array: array.update(changes))
    for chunk in (root / "data/state").glob("*.0"):
        chunk.write_bytes(pickle.dumps(_MakesFolder(tmp_path / "ran")))
    with pytest.raises(IngestError, match="unpickled"):
        in_order(config_of(root, "img", "state"))
    assert_right(config_of(root, "img"))
    assert not (tmp_path / "ran").exists()


def test_sizes_over_the_limits(root):
    edit_json(root / "data/img/.zarray", lambda array: array.update(chunks=[10**5, 32, 96, 3]))
    with pytest.raises(DataError, match="over the limit of 512 MiB"):
        opened(config_of(root, "img"))
    text = {"dtype": "|O", "shape": [ROWS], "chunks": [ROWS], "filters": [{"id": "vlen-utf8"}]}
    edit_json(root / "data/state/.zarray", lambda array: array.update(text, compressor=None))
    (root / "data/state/0").write_bytes(struct.pack("<I", 2**31 - 1))
    with pytest.raises(DataError, match="items in place of 43"):
        in_order(config_of(root, None, "state"))


def test_a_link_to_a_whole_buffer_is_followed(root, tmp_path):
    (tmp_path / "subset").mkdir()
    (tmp_path / "subset/replay_buffer.zarr").symlink_to(root)
    assert_right(config_of(tmp_path / "subset", "img"))


def test_a_symbolic_link_or_a_zip_path_that_leads_outside(root, tmp_path):
    (path := root / ONLY_ROW).symlink_to(path.rename(outside := tmp_path / "outside"))
    assert_refused(config_of(root, "img"), 2, ONLY_ROW, "follow_symlinks")
    assert_right(config_of(root, "img", format_args={"follow_symlinks": True}))
    path.unlink()
    with zipfile.ZipFile(zipped := buffers.zipped(root, tmp_path / "a.zarr.zip"), "a") as archive:
        (link := zipfile.ZipInfo(ONLY_ROW)).external_attr = 0o120777 << 16
        archive.writestr(link, str(outside))
        archive.write(root / "data/state/.zarray", "state")
        archive.writestr("data/../../up/.zarray", archive.read("state"))
    assert_refused(config_of(zipped, "img"), 2, "damaged at row 30")
    assert not [key for key in opened(config_of(zipped, "img")).info.features if "up" in key]


def test_a_buffer_that_is_replaced_during_a_run(root, monkeypatch):
    dataset = opened(config := config_of(root, "img"))
    buffers.write_diffusion_policy(root, LENGTHS[::-1], chunk=1)
    with pytest.raises(DataError, match="changed while it was in use"):
        dataset.source.pictures(FileCache(config.loader), 1, dataset.cameras["img"], np.array([0]))
    # Another node's own copy may well have been made later.
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert dataset.source.pictures(
        FileCache(config.loader), 1, dataset.cameras["img"], np.array([0])
    )
