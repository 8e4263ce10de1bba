import shutil
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pyarrow.fs
import pytest

import ingest
from ingest.storage import filesystems
from ingest.storage.files import Store
from tests.servers import Proxy
from tests.support import TOP, config_for, in_order, samples, wait_until


@pytest.fixture(scope="module")
def bucket(s3, marked):
    shutil.copytree(marked, s3.root / "robots/my data/marked")
    wait_until(lambda: Store("s3://robots/my data/marked", s3.options()).exists("meta/info.json"))
    return "s3://robots/my data/marked"


def test_s3_gives_the_same_samples(s3, bucket, marked):
    found = in_order(config_for({"path": bucket, "storage_options": s3.options()}))
    np.testing.assert_equal(found, in_order(config_for(marked)))
    with pytest.raises(ingest.DataError, match=r"s3://robots/none has no meta/info\.json"):
        ingest.describe(config_for({"path": "s3://robots/none", "storage_options": s3.options()}))


@pytest.mark.usefixtures("s3_fails_at_once")
@pytest.mark.parametrize("retry_s", [60, 0])
def test_failing_reads_are_retried_and_never_skipped(s3, bucket, retry_s, monkeypatch):
    from ingest.catalog import open_catalog
    from ingest.plan.plan import Plan
    from ingest.samples.maker import BlockMaker
    from ingest.samples.numbers.build import build_transforms
    from ingest.samples.report import Report

    with Proxy(s3.port) as proxy:
        entry = {"path": bucket, "storage_options": s3.options(proxy.port)}
        catalog = open_catalog(
            config_for(entry, {TOP: {}}, "mixture.on_error=skip", retry_s=retry_s)
        )
        maker, block = (
            BlockMaker(catalog, build_transforms(catalog)),
            Plan(catalog, [2]).samples(0, 64),
        )
        proxy.failing = True
        if retry_s:

            def recover(seconds):
                proxy.failing = False

            # The outage ends at our first pause.
            monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=recover))
            assert maker.make(block, Report())["position"].tolist() == list(range(64))
        else:
            with pytest.raises(ingest.StorageError, match="Cannot read s3://robots"):
                maker.make(block, Report())


@pytest.fixture
def stand_in(marked, tmp_path, monkeypatch):
    """Replaces pyarrow's cloud clients with a folder, and records how they were made."""
    shutil.copytree(marked, tmp_path / "bucket/set")
    given = {}

    def client(**options):
        given.update(options, io_threads=pyarrow.io_thread_count())
        return pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())

    monkeypatch.setattr("pyarrow.fs.GcsFileSystem", client)
    monkeypatch.setattr("pyarrow.fs.S3FileSystem", client)
    monkeypatch.setattr("pyarrow.fs.resolve_s3_region", {"bucket": "eu-north-1"}.get)
    filesystems._create.cache_clear()
    yield given
    filesystems._create.cache_clear()


@pytest.mark.parametrize(
    ("options", "seconds"),
    [({}, 15), ({"retry_time_limit": 3}, 3), ({"retry_time_limit": timedelta(minutes=1)}, 60)],
)
def test_google_storage_gives_up_soon(marked, stand_in, options, seconds):
    entry = {"path": "gs://bucket/set", "name": "marked", "storage_options": options}
    np.testing.assert_equal(samples(config_for(entry)), samples(config_for(marked)))
    assert stand_in["retry_time_limit"] == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("options", "region"),
    [({}, "eu-north-1"), ({"region": "own"}, "own"), ({"endpoint_override": "127.0.0.1:1"}, None)],
)
def test_s3_finds_the_buckets_region_and_has_a_connection_per_thread(stand_in, options, region):
    entry = {"path": "s3://bucket/set", "storage_options": options}
    assert ingest.describe(config_for(entry, read_threads=70))["frames"] == 300
    assert stand_in.get("region") == region and stand_in["io_threads"] >= 70
