"""The caches of four nodes, each with room for 30% of the frames, add up to one."""

import numpy as np
import pytest

import ingest
from tests.delivery.ranks import cached_shares, job
from tests.servers import Proxy
from tests.support import TOP, config_for, marked_episode, write_marked

pytestmark = pytest.mark.slow
LENGTHS = [10 + episode % 5 for episode in range(96)]


def with_small_caches(dataset):
    size = 0.3 * sum(LENGTHS) * 32 * 96 * 3 / 2**30
    return config_for(dataset, {TOP: {}}, passes=1, batch_size=8, frame_cache_gb=size)


@pytest.fixture
def caches(tmp_path):
    return [tmp_path / f"node-{number}" for number in range(5)]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return with_small_caches(write_marked(tmp_path_factory.mktemp("nodes") / "marked", LENGTHS))


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_remote_dataset_is_fetched_about_once_and_then_cached(s3, caches, version):
    random, root = np.random.default_rng(0), s3.root / "nodes" / version
    episodes = (
        marked_episode(number, length) | {TOP: random.integers(0, 256, (length, 32, 96, 3), "u1")}
        for number, length in enumerate(LENGTHS)
    )
    per_file = {"episodes_per_data_file": 2, "episodes_per_video_file": 2}
    ingest.write_dataset(root, episodes, 30, version=version, **per_file)
    stored = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
    with Proxy(s3.port) as proxy:
        dataset = {"path": f"s3://nodes/{version}", "storage_options": s3.options(proxy.port)}
        with job(with_small_caches(dataset), caches[:4]) as loaders:
            cached_shares(loaders)
            assert min(cached_shares(loaders)) >= 0.95
        print(proxy.bytes / stored)
        assert proxy.bytes <= 1.3 * stored  # With all metadata, and HTTP's headers.


def test_nodes_keep_their_frames_in_any_order_and_when_one_is_lost_or_added(config, caches):
    a, b, c, d, new = caches
    with job(config, [a, b, c, d]) as loaders:
        cached_shares(loaders)
        state = loaders[0].state_dict()
    with job(config.replace({"loader.seed": 7}), [c, a, d, b]) as loaders:
        assert min(cached_shares(loaders)) >= 0.95
    with job(config, [d, b, c], state) as loaders:  # A quarter of their samples were a's.
        assert min(cached_shares(loaders)) >= 0.7
    with job(config, [new, b, a, d, c], state) as loaders:
        assert min(cached_shares(loaders)[1:]) >= 0.95


def test_caches_that_are_full_of_other_frames_recover(config, caches):
    with job(config.replace({"loader.shards": 1}), caches[:4]) as loaders:
        cached_shares(loaders)
    with job(config, caches[:4]) as loaders:
        shares = [np.mean(cached_shares(loaders)) for _ in range(4)]
    print(shares)
    assert shares[0] < 0.5 and shares[-1] >= 0.95
