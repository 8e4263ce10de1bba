"""A faulty HDF5 file is named, with the episode and the remedy, and never leads to another file."""

import os
import zlib
from contextlib import closing

import h5py
import numpy as np
import pytest

import ingest
from ingest.datasets.file_cache import FileCache
from ingest.errors import ConfigError, DataError
from tests.datasets.chunked.support import LENGTHS, assert_refused, assert_right, config_of, opened
from tests.datasets.chunked.test_hdf5 import TOP, VIEW, rewrite
from tests.formats import hdf5
from tests.support import in_order, marked_frames


@pytest.fixture
def root(tmp_path):
    return hdf5.write_aloha(tmp_path / "aloha", LENGTHS)


def flip_a_byte(path, key):
    with h5py.File(path) as file:
        chunk = file[key].id.get_chunk_info(0)
    with open(path, "r+b") as file:
        file.seek(at := chunk.byte_offset + chunk.size // 2)
        os.pwrite(file.fileno(), bytes([file.read(1)[0] ^ 16]), at)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: data[:96] + bytes(len(data) - 96), "damaged"),
    ],
    ids=["cut", "empty", "pointer", "zeroed"],
)
def test_a_damaged_file(root, damage, words):
    (path := root / "episode_0.hdf5").write_bytes(damage(path.read_bytes()))
    assert_refused(config_of(root, TOP), 0, str(path), words)
    with pytest.raises(DataError, match=words):
        opened(config_of(path, TOP))


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [
        (TOP, lambda values: values[:-1], "has 20 rows, but the episode has 21 steps"),
        (TOP, lambda values: np.concatenate([values, values[:1]]), "trim: true"),
        (TOP, lambda values: values[..., 0], "uint8 [32, 96], where other episodes have"),
        ("action", lambda values: values[:, :7], "float32 [7], where other episodes have"),
        ("action", lambda values: values.astype("S9"), "where other episodes have"),
    ],
    ids=["short", "long", "grey", "narrow", "text"],
)
def test_an_array_unlike_the_others(root, key, change, words):
    rewrite(root / "episode_1.hdf5", key, change)
    assert_refused(config_of(root, TOP), 1, "episode_1.hdf5", key, words)


def test_an_array_that_one_demo_lacks(tmp_path):
    with h5py.File(path := hdf5.write_robomimic(tmp_path / "a.hdf5", LENGTHS), "a") as file:
        del file[f"data/demo_0/{VIEW}"]
    assert_refused(config_of(path, VIEW, "actions"), 0, "a.hdf5", f"/data/demo_0/{VIEW}")
    assert_right(config_of(path, None, "actions"))


@pytest.mark.parametrize("chunks", [None, (1, 32, 96, 3), (4, 16, 96, 3)], ids=str)
def test_frames_that_were_never_written(root, chunks):
    with h5py.File(root / "episode_1.hdf5", "a") as file:
        frames = file.pop(TOP)[()]
        stored = file.create_dataset(TOP, frames.shape, frames.dtype, chunks=chunks)
        if chunks:
            stored[:16] = frames[:16]
    assert_refused(config_of(root, TOP), 1, "episode_1.hdf5", "never written", f"sparse: [{TOP}]")
    found = in_order(config_of(root, TOP, format_args={"sparse": [TOP]}))
    assert not found["top"][9 + 16 : 30].any()


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}], ids=str)
def test_a_flag_that_was_written_only_where_it_is_set(root, storage):
    with h5py.File(path := root / "episode_1.hdf5", "a") as file:
        file.create_dataset("done", (21,), "u1", chunks=(4,), **storage)[-1] = 1
    assert in_order(config_of(path, None, "done"))["action"].tolist() == [0] * 20 + [1]


@pytest.mark.parametrize("key", [TOP, "action"])
@pytest.mark.parametrize("storage", [{"fletcher32": True}, {"compression": "gzip"}], ids=str)
def test_a_wrong_checksum(root, key, storage):
    rewrite(path := root / "episode_2.hdf5", key, **storage)
    flip_a_byte(path, key)
    assert_refused(config_of(root, TOP), 2, "episode_2.hdf5", "damaged at row 0")


@pytest.mark.parametrize("kept", [0, 0.98])
def test_a_jpeg_that_padding_completes(tmp_path, kept):
    root = hdf5.write_aloha(tmp_path, LENGTHS, jpeg="padded")
    with h5py.File(root / "episode_2.hdf5", "a") as file:
        file[TOP][0, int(kept * file["compress_len"][0, 0]) :] = 0
    assert_refused(config_of(root, TOP), 2, "episode_2.hdf5", "damaged at row 0")


@pytest.mark.parametrize("more", [{}, {"scaleoffset": 0}], ids=str)
def test_a_chunk_that_unpacks_past_its_size(root, more):
    rewrite(path := root / "episode_2.hdf5", TOP, chunks=(1, 32, 96, 3), compression=1, **more)
    with h5py.File(path, "a") as file:
        file[TOP].id.write_direct_chunk((0, 0, 0, 0), zlib.compress(bytes(8 << 20)))
    assert_refused(config_of(root, TOP), 2, "episode_2.hdf5", "does not unpack to its declared")


def test_a_chunk_over_the_limit(root):
    with h5py.File(root / "episode_1.hdf5", "a") as file:
        del file[TOP]
        sizes = {"maxshape": (None, 32, 96, 3), "chunks": (100_000, 32, 96, 3)}
        file.create_dataset(TOP, (21, 32, 96, 3), "u1", compression=1, **sizes)
    assert_refused(config_of(root, TOP), 1, "episode_1.hdf5", "over the limit of 512 MiB")


def link_outside(kind, file, outside):
    """Makes the camera's array lead to the file `outside`, which has the same frames."""
    frames = file.pop(TOP)[()]
    with h5py.File(outside, "w") as other:
        other["images/top"] = frames
    if kind == "external link":
        file[TOP] = h5py.ExternalLink(outside, "images/top")
    elif kind == "soft link":
        file["other"], file[TOP] = (
            h5py.ExternalLink(outside, "/"),
            h5py.SoftLink("/other/images/top"),
        )
    elif kind == "external storage":
        outside.write_bytes(frames.tobytes())
        file.create_dataset(TOP, frames.shape, "u1", external=[(outside, 0, frames.nbytes)])
    else:
        layout = h5py.VirtualLayout(frames.shape, "u1")
        layout[:] = h5py.VirtualSource(outside, "images/top", frames.shape)
        file.create_virtual_dataset(TOP, layout)


@pytest.mark.parametrize("kind", ["external link", "soft link", "external storage", "virtual"])
def test_nothing_is_read_from_another_file(root, tmp_path, kind):
    with h5py.File(path := root / "episode_0.hdf5", "a") as file:
        link_outside(kind, file, tmp_path / "outside.hdf5")
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file[TOP], marked_frames(0, 9))
    assert_refused(config_of(root, TOP), 0, "episode_0.hdf5", kind.replace("soft", "external"))
    with pytest.raises(DataError, match="nothing is read from another file"):
        opened(config_of(path, TOP))
    assert_right(config_of(path, None), [9])


def test_a_symbolic_link_is_followed_and_a_broken_one_keeps_its_number(root, tmp_path):
    (path := root / "episode_1.hdf5").symlink_to(target := path.rename(tmp_path / "outside.hdf5"))
    assert_right(config_of(root, TOP))
    target.unlink()
    assert_refused(config_of(root, TOP), 1, "episode_1.hdf5")


def test_a_resume_refuses_demos_of_one_length_that_were_renumbered(tmp_path):
    hdf5.write_robomimic(path := tmp_path / "a.hdf5", [8, 8, 8])
    config = config_of(path, VIEW, "actions").replace({"loader.decode_workers": 0})
    with closing(ingest.loader(config)) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with h5py.File(path, "r+") as file:
        file.move("data/demo_0", "data/demo_3")
    with pytest.raises(ConfigError, match="has changed"), closing(ingest.loader(config)) as loader:
        loader.load_state_dict(state)
        next(iter(loader))


def test_files_of_unlike_rates(tmp_path):
    hdf5.write_robomimic(tmp_path / "a.hdf5", LENGTHS[:3])
    hdf5.write_robomimic(tmp_path / "b.hdf5", LENGTHS[3:], fps=10, first_episode=3)
    assert_refused(config_of(tmp_path, VIEW, "actions", fps=None), 3, "b.hdf5", "at 10 fps")


def test_a_file_that_is_replaced_during_a_run(root):
    dataset = opened(config := config_of(root, TOP))
    files, camera = FileCache(config.loader), dataset.cameras[TOP]
    dataset.source.pictures(files, 1, camera, np.array([0]))
    hdf5.write_aloha(root, [9, 22])
    with pytest.raises(DataError, match="changed while it was in use"):
        dataset.source.pictures(files, 1, camera, np.array([1]))
    with pytest.raises(DataError, match="changed while it was in use"):
        dataset.source.read(files, 1, ["action"])


@pytest.mark.parametrize(
    "arguments", [{"sparse": "action"}, {"sparse": ["actoin"]}, {"white": "1"}, {"trim": "no"}]
)
def test_wrong_format_args(root, arguments):
    with pytest.raises(ConfigError, match=f"format_args.{min(arguments)}"):
        opened(config_of(root, TOP, format_args=arguments))


@pytest.mark.parametrize(
    ("several", "one"),
    [
        ({"meta/episode_ends": [2, 4]}, {"meta/episode_ends": [4]}),
        (
            {"timeouts": [0, 1, 0, 1], "terminals": [0] * 4},
            {"timeouts": [0] * 4, "terminals": [0, 0, 1, 1]},
        ),
    ],
    ids=["ends", "flags"],
)
def test_arrays_that_join_several_episodes(tmp_path, several, one):
    for name, arrays in {"several.h5": several, "one.h5": one}.items():
        with h5py.File(tmp_path / name, "w") as file:
            file.update(arrays | {"action": hdf5.marked_numbers(0, 4, 3)[1]})
    with pytest.raises(
        DataError, match=f"several.h5 joins several episodes.*{next(iter(several))}"
    ):
        opened(config_of(tmp_path / "several.h5", None))
    assert_right(config_of(tmp_path / "one.h5", None), [4])


def test_rows_past_num_samples(tmp_path):
    with h5py.File(path := hdf5.write_robomimic(tmp_path / "a.hdf5", LENGTHS), "a") as file:
        file["data/demo_1"].attrs["num_samples"] = 15
    assert_refused(config_of(path, VIEW, "actions"), 1, "15 steps", "num_samples", "trim: true")
    assert_right(config_of(path, VIEW, "actions", format_args={"trim": True}), [9, 15, 1, 12])


@pytest.mark.parametrize(("usual", "odd"), [("u2", "f4"), ("f4", "u2")])
def test_depth_in_metres_among_millimetres(root, usual, odd):
    for episode, length in enumerate(LENGTHS):
        with h5py.File(root / f"episode_{episode}.hdf5", "a") as file:
            file["depth"] = hdf5.marked_depth(episode, length, usual if episode else odd)
    with pytest.raises(DataError, match=r"episode_0\.hdf5 has .*its unit may differ"):
        in_order(config_of(root, "depth"))
    assert len(in_order(config_of(root, "depth", exclude_episodes=[0]))["top"]) == 34


def test_a_damaged_demo_spares_the_others(tmp_path):
    with h5py.File(path := hdf5.write_robomimic(tmp_path / "a.hdf5", LENGTHS)) as file:
        header = h5py.h5o.get_info(file["data/demo_0"].id).addr
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes(16), header)
    assert_refused(config_of(path, VIEW, "actions"), 0, "a.hdf5", "damaged")
