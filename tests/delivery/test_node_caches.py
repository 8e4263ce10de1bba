"""The caches of four nodes, each with room for 30% of the frames, add up to one."""

import numpy as np
import pytest

import ingest
from ingest.storage.cache.note import read_holding, write_holding
from tests.delivery.ranks import cached_shares, job
from tests.servers import Proxy
from tests.support import TOP, config_for, marked_episode, write_marked

pytestmark = pytest.mark.slow
LOSSLESS = ingest.Encoding(
    "libx264rgb", crf=0, pixel_format="rgb24", options={"preset": "ultrafast"}
)


def with_small_caches(dataset, lengths, height=32):
    size = 0.3 * sum(lengths) * height * 96 * 3 / 2**30
    return config_for(dataset, {TOP: {}}, passes=1, batch_size=8, frame_cache_gb=size)


@pytest.fixture
def caches(tmp_path):
    return [tmp_path / f"node-{number}" for number in range(5)]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Every shard ends within an episode."""
    root, lengths = tmp_path_factory.mktemp("nodes") / "marked", [150, 201, 170, 190, 140]
    return with_small_caches(write_marked(root, lengths), lengths)


@pytest.mark.parametrize(("version", "per_file"), [("v2.1", 1), ("v3.0", 2)])
def test_a_remote_dataset_is_fetched_about_once_and_then_cached(s3, caches, version, per_file):
    """It has 64 videos, of noise, so that they outweigh the metadata as real ones do."""
    random, root = np.random.default_rng(0), s3.root / "nodes" / version
    lengths = [(8 + episode % 5) // per_file for episode in range(64 * per_file)]
    episodes = (
        marked_episode(number, length) | {TOP: random.integers(0, 256, (length, 64, 96, 3), "u1")}
        for number, length in enumerate(lengths)
    )
    files = {"episodes_per_data_file": per_file, "episodes_per_video_file": per_file}
    ingest.write_dataset(root, episodes, 30, version=version, encoding=LOSSLESS, **files)
    stored = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
    with Proxy(s3.port) as proxy:
        dataset = {"path": f"s3://nodes/{version}", "storage_options": s3.options(proxy.port)}
        with job(with_small_caches(dataset, lengths, 64), caches[:4]) as loaders:
            cached_shares(loaders)
            assert min(cached_shares(loaders)) >= 0.95
        assert proxy.bytes <= 1.3 * stored  # With all metadata, and HTTP's headers.


@pytest.mark.parametrize("resumes", [True, False])
def test_nodes_keep_their_frames_in_any_order_and_if_one_is_lost_or_added(config, caches, resumes):
    a, b, c, d, new = caches
    with job(config, [a, b, c, d]) as loaders:
        cached_shares(loaders)
        state = loaders[0].state_dict() if resumes else None
    with job(config, [d, b, c], state) as loaders:  # A quarter of their samples were a's.
        assert min(cached_shares(loaders)) >= 0.7
    with job(config.replace({"loader.seed": 7}), [c, a, d, b]) as loaders:
        assert min(cached_shares(loaders)) >= 0.95
    with job(config, [new, b, a, d, c], state) as loaders:
        assert min(cached_shares(loaders)[1:]) >= 0.95


def test_caches_that_are_full_of_other_shards_recover(config, caches):
    with job(config, caches[:4]) as loaders:
        cached_shares(loaders)
    for cache, holding in zip(
        caches[:4], [read_holding(str(c)) for c in caches[3::-1]], strict=True
    ):
        write_holding(str(cache), holding)
    # A worker needs some blocks to tell which frames are no longer read.
    with job(config.replace({"loader.block_size": 8}), caches[:4]) as loaders:
        shares = [np.mean(cached_shares(loaders)) for _ in range(3)]
    assert shares[0] < 0.5 and shares[-1] >= 0.95
