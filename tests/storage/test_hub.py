"""A dataset on the Hub stays at one commit, and is read within the Hub's quotas."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ingest
from ingest.catalog import open_catalog
from ingest.plan.plan import Plan
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.build import build_transforms
from ingest.samples.report import Report
from ingest.storage.files import File, Store
from ingest.storage.hub import HubPath
from tests.hub import REPOSITORY, Hub
from tests.support import (
    NUMBERS,
    TOP,
    assert_shows_its_row,
    config_for,
    in_order,
    joined,
    local_loader,
    marked_episode,
    stacked,
    video_file,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def versions(tmp_path):
    """Two datasets with files of the same names and lengths. A state's first entry is 0, or 50."""
    for first in (0, 50):
        ingest.write_dataset(tmp_path / str(first), [marked_episode(first, 40)], 30)
    return tmp_path / "0", tmp_path / "50"


@pytest.fixture
def hub(versions):
    with Hub() as hub:
        hub.first = hub.push(versions[0])
        yield hub


def on(hub, path=f"hf://{REPOSITORY}", streams=NUMBERS, **entry):
    entry |= {"path": path, "name": "robot", "storage_options": hub.options}
    return config_for(entry, streams, passes=1, batch_size=8, decode_workers=1)


@pytest.mark.parametrize("path", ["hf://{}", "hf://datasets/{}/", "hf://{}@main"])
def test_the_hub_gives_the_same_samples(hub, versions, path):
    found = in_order(on(hub, path.format(REPOSITORY), None))
    np.testing.assert_equal(
        found, in_order(config_for({"path": versions[0], "name": "robot"}, batch_size=8))
    )


def test_a_path_may_name_one_file(hub, versions):
    store = Store(f"hf://{REPOSITORY}/meta/info.json", hub.options).pin_commit(None)
    assert store.read("", 1 << 20) == (versions[0] / "meta/info.json").read_bytes()
    assert HubPath.parse(store.location).url("", None, "").endswith("/main/meta/info.json")


def test_a_push_during_a_run_changes_nothing(hub, versions):
    catalog = open_catalog(on(hub))
    hub.push(versions[1])
    block = BlockMaker(catalog, build_transforms(catalog)).make(
        Plan(catalog, [1]).samples(0, 40), Report()
    )
    assert set(block["state"][:, 0]) == {0}
    assert set(in_order(on(hub))["state"][:, 0]) == {50}


def test_a_resumed_run_and_its_later_epochs_read_the_saved_commit(hub, versions):
    state = json.loads(json.dumps(ingest.loader(on(hub)).state_dict()))
    assert state["commits"]["robot"]["commit"] == hub.first
    second = hub.push(versions[1])
    with local_loader(on(hub)) as loader:
        loader.load_state_dict(state)
        assert set(joined([*loader, *loader])["state"][:, 0]) == {0}
    for config, commit in ((on(hub), hub.first), (on(hub, commit=second), second)):
        assert ingest.pin_commits(config, state).mixture.datasets[0].commit == commit
    assert ingest.describe(on(hub))["datasets"][0]["commit"] == second


def test_prepare_does_not_join_two_commits(hub, versions, tmp_path):
    ingest.prepare(on(hub), tmp_path / "out")
    hub.push(versions[1])
    with pytest.raises(ingest.ConfigError, match="prepared from other data"):
        ingest.prepare(on(hub), tmp_path / "out")


def test_what_the_hub_lacks_is_named(hub):
    for config, words in (
        (on(hub, "hf://lab/other"), "no dataset 'lab/other' that you may read"),
        (on(hub, f"hf://{REPOSITORY}@v9"), "no revision 'v9'"),
        (on(hub, commit="a" * 40), "Set this dataset's commit"),
    ):
        with pytest.raises(ingest.ConfigError, match=words):
            ingest.describe(config)


def test_a_bucket_gives_the_same_samples_and_its_new_content_to_the_next_run(hub, versions):
    config = on(hub, f"hf://buckets/{REPOSITORY}", None)
    for folder in versions:
        hub.push(folder)
        expected = in_order(config_for({"path": folder, "name": "robot"}, batch_size=8))
        np.testing.assert_equal(in_order(config, reuses_cache=True), expected)
    with pytest.raises(ingest.ConfigError, match="no bucket 'lab/other' that you may read"):
        ingest.describe(on(hub, "hf://buckets/lab/other"))


def video_on(hub, versions):
    store = Store(f"hf://{REPOSITORY}", hub.options).pin_commit(None)
    path = video_file(versions[0])
    return File(store, path.relative_to(versions[0]).as_posix()), path.read_bytes()


def test_reads_of_one_file_run_at_once_and_spend_no_quota(hub, versions):
    file, content = video_on(hub, versions)
    hub.before_sending = threading.Barrier(32, timeout=60).wait
    with ThreadPoolExecutor(32) as threads:
        pieces = list(threads.map(lambda at: file.read(10 * at, 10), range(32)))
    assert b"".join(pieces) == content[:320]
    assert hub.requests == {"api": 1, "resolvers": 1, "cdn": 32}
    assert not hub.tokens_sent_to_cdn


def test_an_address_that_expired_is_asked_for_again(hub, versions):
    file, content = video_on(hub, versions)
    hub.signature = "second"
    assert file.read(5, 20) + file.read(25, 20) == content[5:45]
    assert hub.requests["resolvers"] == 2


def test_a_spent_quota_is_waited_for_whatever_retry_s_says(hub, versions, caplog):
    hub.quotas, hub.window_s = {"api": 4, "resolvers": 4}, 1
    config = ingest.parse_config(on(hub, streams={TOP: {}}), ["loader.retry_s=0"])
    assert_shows_its_row(in_order(config, reuses_cache=True))
    assert 0 < hub.requests["refused"] < 20
    assert "quota is spent" in caplog.text


def test_a_later_run_fetches_no_data_again(hub):
    config = ingest.parse_config(on(hub, streams={TOP: {}}), ["loader.frame_cache_gb=0"])
    first, later = ingest.dataset(config), ingest.dataset(config)
    first.__getitems__(range(40))
    hub.requests.clear()
    assert_shows_its_row(stacked(later.__getitems__(range(40))))
    assert not hub.requests


def test_the_workers_of_a_node_share_an_address_also_when_chunks_do_not_fit(hub, monkeypatch):
    monkeypatch.setattr("ingest.storage.cached_files._METADATA_FRACTION", 1)
    catalog = open_catalog(
        ingest.parse_config(on(hub, streams={TOP: {}}), ["loader.frame_cache_gb=0"])
    )
    block = Plan(catalog, [1]).samples(0, 40)
    for signature in ("first", "second"):
        hub.signature = signature
        hub.requests.clear()
        for _ in range(4):
            worker = BlockMaker(catalog, build_transforms(catalog), uses_caches=True)
            assert_shows_its_row(worker.make(block, Report()))
        assert hub.requests["resolvers"] == 2 and hub.requests["cdn"] >= 8  # Two files.
