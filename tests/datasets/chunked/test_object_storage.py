"""On object storage, a sample costs its own bytes or chunk, and threads wait side by side."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ingest.datasets.file_cache import FileCache
from ingest.errors import StorageError
from ingest.storage.files import File
from tests.datasets.chunked.support import assert_right, config_of, opened
from tests.formats import hdf5
from tests.formats import zarr as buffers
from tests.servers import Proxy
from tests.support import marked_frames

TOP, VIEW = "observations/images/top", "obs/agentview_image"
LENGTHS = [150, 3]
WRITERS = {
    "aloha": (TOP, "action", lambda path, **frames: hdf5.write_aloha(path, LENGTHS, **frames)),
    "jpeg": (
        TOP,
        "action",
        lambda path, **frames: hdf5.write_aloha(path, LENGTHS, jpeg="variable", **frames),
    ),
    "a.hdf5": (
        VIEW,
        "actions",
        lambda path, **frames: hdf5.write_robomimic(path, LENGTHS, **frames),
    ),
    "a.zarr": (
        "img",
        "action",
        lambda path, **frames: buffers.write_diffusion_policy(path, LENGTHS, chunk=4, **frames),
    ),
    "a.zarr.zip": (
        "camera0_rgb",
        "robot0_eef_pos",
        lambda path, **frames: buffers.write_umi(path, LENGTHS, **frames),
    ),
}


def noisy_frames(episode, length, camera):
    """Returns marked frames with noise below the marks, so that they do not compress."""
    noise = np.random.default_rng(episode).integers(256, size=(length, 64, 96, 3), dtype="u1")
    return np.concatenate([marked_frames(episode, length, camera), noise], 1)


@pytest.fixture(scope="module")
def bucket(s3):
    (root := s3.root / "arrays").mkdir()
    for name, (_, _, write) in WRITERS.items():
        write(root / name, frames=noisy_frames)
    hdf5.write_robomimic(root / "many.hdf5", [2] * 20, compression="gzip")
    return root


@pytest.mark.parametrize("name", WRITERS)
def test_a_frame_costs_its_own_bytes(s3, bucket, name):
    camera, action, _ = WRITERS[name]
    with Proxy(s3.port) as proxy:
        options = s3.options(proxy.port)
        config = config_of(f"s3://arrays/{name}", camera, action, storage_options=options)
        dataset, files = opened(config), FileCache(config.loader)
        source, feature, before = dataset.source, dataset.cameras[camera], proxy.bytes
        source.read(files, 0, [action])
        source.pictures(files, 0, feature, np.array([20]))
        first = proxy.bytes - before
        source.pictures(files, 0, feature, np.array([100]))
        second = proxy.bytes - before - first
    frame_bytes = 96 * 96 * 3
    assert first < 10 * frame_bytes
    assert second < {"a.zarr": 4, "jpeg": 4}.get(name, 1.2) * frame_bytes
    assert_right(config.replace({"mixture.datasets.0.storage_options": s3.options()}), LENGTHS)


@pytest.mark.parametrize("page_bytes", [512, 32 << 10])
def test_a_file_of_many_demos(s3, bucket, monkeypatch, page_bytes):
    """With small pages, HDF5 is stopped in the middle of many headers."""
    monkeypatch.setattr("ingest.datasets.hdf5.file._PAGE_BYTES", page_bytes)
    monkeypatch.setattr("ingest.datasets.hdf5.file._recent_pages", {})
    config = config_of("s3://arrays/many.hdf5", VIEW, "actions", storage_options=s3.options())
    facts = opened(config).source.episode_facts()
    assert facts["num_samples"].to_pylist() == [2] * 20
    assert_right(config, [2] * 20)


def test_no_request_is_waited_for_under_h5pys_lock(s3, bucket, monkeypatch):
    config = config_of("s3://arrays/aloha", TOP, storage_options=s3.options())
    source, files, read = opened(config).source, FileCache(config.loader), File.read
    barrier, waited = threading.Barrier(2), set()

    def read_together(file, offset, count):
        if file.name not in waited:
            waited.add(file.name)
            barrier.wait(20)
        return read(file, offset, count)

    monkeypatch.setattr("ingest.datasets.hdf5.file._recent_pages", {})
    monkeypatch.setattr(File, "read", read_together)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda slot: source.read(files, slot, ["action"])["action"], [0, 1])
        assert [len(actions) for actions in found] == LENGTHS

    def fail(*_):
        raise StorageError("The connection was reset.")

    monkeypatch.setattr("ingest.datasets.hdf5.file._recent_pages", {})
    monkeypatch.setattr(File, "read", fail)
    with pytest.raises(StorageError):  # It is retried, where damage would be skipped.
        source.read(files, 0, ["action"])
