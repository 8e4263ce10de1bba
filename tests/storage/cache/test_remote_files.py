"""A remote file's bytes are fetched once per node."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ingest
from ingest.storage.files import Store
from tests.samples.test_frame_cache import Run, bytes_below, flip_bits
from tests.servers import Proxy
from tests.support import TOP, config_for, ffmpeg_over, wait_until

CHUNK = 128 << 10


@pytest.fixture(scope="module")
def roots(s3, tmp_path_factory):
    """Two copies on S3 of a dataset with a video of several chunks. The second may be changed."""
    noise = np.random.default_rng(0)
    episodes = [{TOP: noise.integers(0, 255, (20, 96, 96, 3), np.uint8)} for _ in range(8)]
    ingest.write_dataset(root := tmp_path_factory.mktemp("noise") / "d", episodes, 30)
    return [shutil.copytree(root, s3.root / f"noise/{number}") for number in range(2)]


@pytest.fixture
def remote(s3, roots, request, monkeypatch):
    """One of `roots`, by default the first, with a config and a proxy that counts."""
    monkeypatch.setattr("ingest.storage.cached_files._CHUNK_BYTES", CHUNK)
    root = roots[getattr(request, "param", 0)]
    name = root.relative_to(s3.root)
    wait_until(lambda: Store(f"s3://{name}", s3.options()).exists("meta/info.json"))
    with Proxy(s3.port) as proxy:
        entry = {"path": f"s3://{name}", "storage_options": s3.options(proxy.port)}
        yield root, config_for(entry, {TOP: {}}, frame_cache_gb=0), proxy


def from_disk(root):
    return Run(config_for(root, {TOP: {}}, frame_cache_gb=0)).next_pass()


def test_two_workers_fetch_each_byte_once_and_then_nothing(remote):
    root, config, proxy = remote
    workers, expected = [Run(config), Run(config)], from_disk(root)
    proxy.bytes = proxy.requests = 0
    with ThreadPoolExecutor(2) as threads:
        for found in threads.map(Run.next_pass, workers):
            np.testing.assert_equal(found, expected)
    assert bytes_below(root) > 4 * CHUNK
    assert proxy.bytes < 1.1 * bytes_below(root) and proxy.requests < 40
    proxy.requests = 0
    np.testing.assert_equal(workers[0].next_pass(), expected)
    assert proxy.requests == 0


def test_what_does_not_fit_is_read_by_range(remote, cache_dir):
    root, config, _ = remote
    run = Run(ingest.parse_config(config, [f"loader.cache_dir_gb={4 * CHUNK / 2**30}"]))
    for _ in range(2):
        np.testing.assert_equal(run.next_pass(), from_disk(root))
    assert CHUNK < bytes_below(cache_dir) <= 3 * CHUNK


@pytest.mark.parametrize("damage", [flip_bits, shutil.rmtree])
def test_a_damaged_copy_is_fetched_again(remote, cache_dir, damage):
    root, config, proxy = remote
    (run := Run(config)).next_pass()
    damage(cache_dir)
    np.testing.assert_equal(run.next_pass(), from_disk(root))
    proxy.requests = 0
    run.next_pass()
    assert proxy.requests == 0


@pytest.mark.parametrize("remote", [1], indirect=True)
def test_an_object_that_was_replaced_is_fetched_again(s3, remote):
    root, config, _ = remote
    config = ingest.parse_config(config, ["loader.frame_cache_gb=1"])
    before = Run(config).next_pass()
    (video,) = root.glob("videos/*/*/*.mp4")
    size = video.stat().st_size
    ffmpeg_over(video, "-vf", "negate", "-crf", 40)
    os.truncate(video, size)  # The same size, with other pixels.
    os.utime(video, (1e9, 1e9))
    store = Store(config.mixture.datasets[0].path, s3.options())
    wait_until(lambda: store.info(video.relative_to(root).as_posix()).mtime_ns == 10**18)
    np.testing.assert_equal(after := Run(config).next_pass(), from_disk(root))
    assert (after[TOP] != before[TOP]).any()
