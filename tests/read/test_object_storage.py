import shutil
import threading

import fsspec.implementations.dirfs
import numpy as np
import pyarrow.fs
import pytest

import ingest
from ingest.formats import storage
from tests.servers import Proxy
from tests.support import TOP, config_for, in_order, wait_until


@pytest.fixture(scope="module")
def bucket(s3, marked):
    shutil.copytree(marked, s3.root / "robots/my data/marked")
    wait_until(
        lambda: storage.Store("s3://robots/my data/marked", s3.options()).exists("meta/info.json")
    )
    return "s3://robots/my data/marked"


def test_s3_gives_the_same_samples(s3, bucket, marked):
    found = in_order(config_for({"path": bucket, "storage_options": s3.options()}))
    np.testing.assert_equal(found, in_order(config_for(marked)))
    with pytest.raises(ingest.DataError, match=r"s3://robots/none has no meta/info\.json"):
        ingest.describe(config_for({"path": "s3://robots/none", "storage_options": s3.options()}))


@pytest.mark.parametrize("retry_s", [60, 0])
def test_failing_reads_are_retried_and_never_skipped(s3, bucket, retry_s):
    from ingest.blocks.maker import BlockMaker, steps_for
    from ingest.blocks.report import Report
    from ingest.catalog import open_catalog
    from ingest.plan.plan import Plan

    with Proxy(s3.port) as proxy:
        entry = {"path": bucket, "storage_options": s3.options(proxy.port)}
        catalog = open_catalog(
            config_for(entry, {TOP: {}}, "mixture.on_error=skip", retry_s=retry_s)
        )
        maker, block = BlockMaker(catalog, steps_for(catalog)), Plan(catalog, [2]).samples(0, 64)
        proxy.failing = True
        if retry_s:
            threading.Timer(3, setattr, [proxy, "failing", False]).start()
            assert maker.make(block, Report())["position"].tolist() == list(range(64))
        else:
            with pytest.raises(ingest.StorageError, match="Cannot read s3://robots"):
                maker.make(block, Report())


@pytest.mark.parametrize("scheme", ["gs", "hf"])
def test_other_schemes_reach_their_libraries(marked, tmp_path, monkeypatch, scheme):
    """Each library is replaced by a local folder, so this covers only how we call it."""
    shutil.copytree(marked, tmp_path / ("datasets/me/set" if scheme == "hf" else "me/set"))
    given = {}

    def gcs(**options):
        given.update(options)
        return pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())

    def hub(**options):
        given.update(options)
        return fsspec.implementations.dirfs.DirFileSystem(str(tmp_path), target_protocol="file")

    monkeypatch.setattr("pyarrow.fs.GcsFileSystem", gcs)
    monkeypatch.setattr("huggingface_hub.HfFileSystem", hub)
    found = in_order(
        config_for({"path": f"{scheme}://me/set", "name": "marked", "storage_options": {"a": 1}})
    )
    np.testing.assert_equal(found, in_order(config_for(marked)))
    assert given["a"] == 1
