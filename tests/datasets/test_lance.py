import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ingest
from ingest.storage.files import Store
from tests.servers import Proxy
from tests.support import NUMBERS, TOP, config_for, edit_json, in_order, wait_until

STREAMS = NUMBERS | {TOP: {"offsets": [-1, 0]}}


def as_lance(source, root, order=None):
    """A copy of a v3.0 dataset in the layout that LeRobot's converter writes."""
    import lance  # Late, since it warns at each fork of this process from then on.

    shutil.copytree(source / "meta", root / "meta")
    edit_json(root / "meta/info.json", lambda info: info.update(storage_format="lance"))
    frames = pa.concat_tables(map(pq.read_table, sorted(source.glob("data/*/*.parquet"))))
    frames = frames.rename_columns([name.replace(".", "_") for name in frames.column_names])
    lance.write_dataset(frames if order is None else frames.take(order), root / "frames.lance")
    files = sorted(source.glob("videos/*/*/*.mp4"), reverse=True)
    columns = {
        "video_key": [file.parent.parent.name for file in files],
        "chunk_index": [0] * len(files),
        "file_index": [int(file.stem.removeprefix("file-")) for file in files],
    }
    blobs = lance.blob_array([file.read_bytes() for file in files])
    videos = pa.table(columns).append_column(lance.blob_field("video_bytes"), blobs)
    lance.write_dataset(videos, root / "videos.lance", data_storage_version="2.2")
    return root


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key in expected.keys() - {"position"}:  # The order goes by the dataset's name.
        np.testing.assert_array_equal(found[key], expected[key])


@pytest.mark.parametrize("order", [None, np.arange(300)[::-1]], ids=["in order", "reversed"])
def test_lance_gives_the_samples_that_parquet_gives(marked, tmp_path, order):
    root, rule = as_lance(marked, tmp_path / "a", order), "mixture.where=action[2] % 3 = 0"
    expected = in_order(config_for(marked, STREAMS, rule))
    for _ in ("decoded", "cached"):
        assert_same(in_order(config_for(root, STREAMS, rule), reuses_cache=True), expected)


def test_lance_is_read_from_s3(marked, s3):
    root = as_lance(marked, s3.root / "lance/a")
    wait_until(lambda: Store("s3://lance/a", s3.options()).exists("videos.lance"))
    with Proxy(s3.port) as proxy:  # It gives a range the status that Lance insists on.
        entry = {"path": "s3://lance/a", "storage_options": s3.options(proxy.port)}
        found = in_order(config_for(entry, STREAMS), reuses_cache=True)
    assert_same(found, in_order(config_for(root, STREAMS)))


def test_lance_is_checked_and_prepared(marked, tmp_path):
    config = config_for(root := as_lance(marked, tmp_path / "a"), STREAMS)
    assert ingest.check(config, deep=True).usable
    prepared = ingest.load_config(ingest.prepare(config, tmp_path / "out")["config"])
    np.testing.assert_array_equal(in_order(prepared)["actions"], in_order(config)["actions"])
    pytest.importorskip("lance").dataset(root / "videos.lance").delete("file_index = 1")
    faults = ingest.check(config).datasets[0].faults
    assert {fault.episode for fault in faults} == {3, 4, 5} and "has no row" in faults[0].message
    shutil.rmtree(root / "frames.lance")
    with pytest.raises(ingest.DataError, match=r"frames.lance is missing"):
        ingest.describe(config)


def test_lance_is_streamed_by_workers(marked, tmp_path, cluster):
    config = config_for(as_lance(marked, tmp_path / "a"), STREAMS, passes=1, decode_workers=1)
    batches = ingest.batches(ingest.stream(config), config, format="numpy")
    assert sorted(index for batch in batches for index in batch["index"]) == list(range(300))
